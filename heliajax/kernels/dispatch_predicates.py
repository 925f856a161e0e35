"""The conditions on a layer's shapes under which the device library selects a specialized kernel.

Where the C function takes parameter and dimension structs, these take one `Layer`. Shapes are static
in JAX, so the results are Python values, inside `jit` and `vmap` too.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from heliajax.errors import require
from heliajax.kernels.window import Pair, Window
from heliajax.quant.argument_checks import make_hashable

REVERSE_TCOL_EFFICIENT_THRESHOLD = 16
CONVERT_DW_CONV_WITH_ONE_INPUT_CH_AND_OUTPUT_CH_ABOVE_THRESHOLD = 1


def _is_shape(value: object) -> bool:
    return isinstance(value, tuple) and len(value) > 0 and all(isinstance(size, int) and size >= 0 for size in value)


@dataclass(frozen=True)
class Layer:
    """The shapes of a weighted layer, as the kernels take them.

    Attributes:
        input_shape: NHWC, or `(..., K)` for a fully connected layer.
        filter_shape: `(O, KH, KW, C / groups)`; depthwise `(1, KH, KW, O)`; fully connected `(O, K)`.
        stride, dilation: (height, width).
        padding: `"SAME"`, `"VALID"`, or (top, left).
        output_shape: NHWC, or `None` to derive it from the other attributes.
    """

    input_shape: tuple[int, ...]
    filter_shape: tuple[int, ...]
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair | str = (0, 0)
    output_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, make_hashable(value))
        for name, shape in {"input_shape": self.input_shape, "filter_shape": self.filter_shape}.items():
            require(_is_shape(shape), f"{name} is {shape}; it must be a tuple of sizes")

    @cached_property
    def window(self) -> Window:
        """The sliding window of a convolution."""
        require(len(self.filter_shape) == 4, f"filter_shape is {self.filter_shape}; it must have four axes")
        size = self.filter_shape[1:3]
        return Window.of(self.input_shape, size, self.stride, self.dilation, self.padding, self.output_shape)

    @property
    def depth(self) -> int:
        """The number of input channels."""
        return self.input_shape[-1]

    @property
    def ungrouped(self) -> bool:
        """Whether the filter spans all input channels."""
        return self.filter_shape[-1] == self.depth


def is_convolve_1x1(layer: Layer) -> bool:
    """Returns whether the filter is 1x1, with no padding, dilation or groups."""
    window = layer.window
    return window.size == window.dilation == (1, 1) and window.padding == (0, 0) and layer.ungrouped


def is_convolve_1x1_fast(layer: Layer) -> bool:
    """Returns whether the stride is 1. It does not check `is_convolve_1x1`."""
    return layer.window.stride == (1, 1)


def _is_single_row(layer: Layer) -> bool:
    return layer.input_shape[1] == layer.window.size[0] == 1


def is_convolve_1_x_n(layer: Layer) -> bool:
    """Returns whether the layer suits the 1xN kernel.

    Input and filter have height 1, there are no groups and no dilation along the width, and `stride[1] * C` is a
    multiple of 4.
    """
    window = layer.window
    is_word_aligned = window.stride[1] * layer.depth % 4 == 0
    return _is_single_row(layer) and window.dilation[1] == 1 and is_word_aligned and layer.ungrouped


def convolve_1_x_n_s8_padding_supported(layer: Layer) -> bool:
    """Returns whether the layer has one output row and no vertical padding."""
    return layer.window.output[0] == 1 and layer.window.padding[0] == 0


def convolve_1_x_n_padding_supported(layer: Layer) -> bool:
    """Returns whether the int4 1xN kernel handles the padding.

    The right padding equals the left or is one more, both are narrower than the filter, and the filter
    is no wider than the input. The padded outputs of both sides must fit in the row; the specification
    does not say how they are counted, so this counts as upstream's kernel does.
    """
    window = layer.window
    _, (left, right) = window.get_paddings(layer.input_shape)
    padded_output_count = math.ceil(left / window.stride[1]) + math.ceil(right / window.stride[1])
    return (
        right - left in (0, 1)
        and right < window.size[1] <= layer.input_shape[2]
        and padded_output_count <= window.output[1]
        and convolve_1_x_n_s8_padding_supported(layer)
    )


def convolve_1_x_n_padded_columns(layer: Layer) -> tuple[int, int]:
    """Counts the outputs whose window starts before the input, and the other outputs whose window ends after it."""
    filter_width, stride, _, padding, output_width = (width for _, width in layer.window)
    left_count = min(math.ceil(padding / stride), output_width)
    first_right_index = (layer.input_shape[2] + padding - filter_width) // stride + 1
    right_count = max(output_width - max(first_right_index, left_count), 0)
    return left_count, right_count


def _is_dense_convolution(layer: Layer, upscaled: bool) -> bool:
    return layer.window.dilation == (1, 1) and layer.ungrouped and not upscaled


def is_convolve_s8_small_cin(layer: Layer, upscaled: bool = False) -> bool:
    """Returns whether the layer suits the kernel for 1 to 3 input channels.

    It has no groups, dilation or upscaling, `KW * C <= 16`, `KH * KW * C <= 48`, and `O` is a multiple of 4.
    """
    height, width = layer.window.size
    output_channels = layer.filter_shape[0]
    is_small = 1 <= layer.depth <= 3 and width * layer.depth <= 16 and height * width * layer.depth <= 48
    return is_small and _is_dense_convolution(layer, upscaled) and output_channels > 0 and output_channels % 4 == 0


def is_convolve_s8_3x3_c16_s1(layer: Layer, upscaled: bool = False) -> bool:
    """Returns whether the filter is 3x3 over 16 channels, with stride 1 and no groups, dilation or upscaling."""
    has_shape = layer.window.size == (3, 3) and layer.depth == 16 and layer.window.stride == (1, 1)
    return has_shape and _is_dense_convolution(layer, upscaled)


def convolve_s8_groups_invalid(layer: Layer) -> bool:
    """Returns whether `C` or `O` is not a multiple of the group count, `C // filter depth`.

    A filter depth of 0 or above `C` is not reported.
    """
    filter_depth = layer.filter_shape[-1]
    group_count = layer.depth // filter_depth if 0 < filter_depth <= layer.depth else 1
    return bool(layer.depth % group_count or layer.filter_shape[0] % group_count)


def dw_conv_opt_dilation_supported(layer: Layer) -> bool:
    """Returns whether the optimized depthwise kernel handles the dilation.

    It handles no dilation, or dilation along the width of a layer of height 1 with stride 1 and no vertical padding.
    """
    window = layer.window
    if window.dilation == (1, 1):
        return True
    is_dilated_row = _is_single_row(layer) and window.dilation[0] == 1 and window.stride == (1, 1)
    return is_dilated_row and convolve_1_x_n_s8_padding_supported(layer)


def use_fast_dw_conv_s16_function(layer: Layer) -> bool:
    """Returns whether the channel multiplier is 1, the dilation is supported, and there are fewer than 512 taps."""
    tap_count = math.prod(layer.window.size)
    return layer.ungrouped and dw_conv_opt_dilation_supported(layer) and tap_count < 512


def depthwise_conv_s8_planar_candidate(layer: Layer) -> bool:
    """Returns whether the layer has at most 32 channels and stride 1.

    These are the documented necessary conditions; the C function may test more.
    """
    return layer.depth <= 32 and layer.window.stride == (1, 1)
