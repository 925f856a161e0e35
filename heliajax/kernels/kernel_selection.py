"""Selection of the device kernel that runs a layer, and hints at small changes of shape that select a faster one.

The rules follow the sources of each runtime and of its kernel library. "Faster" means that the library prefers that
kernel; nothing here was timed on a device.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from heliajax.errors import HeliajaxError, require, require_choice
from heliajax.kernels import dispatch_predicates as predicates
from heliajax.kernels.dispatch_predicates import Layer
from heliajax.quant.target import DEFAULT_TARGET, Target

REFERENCE_KERNEL = "TFLite Micro reference"

_PRECISIONS = ("s4", "s8", "s16")

# Kernels that take any shape. The library prefers all others to these.
_GENERIC_KERNELS = {
    REFERENCE_KERNEL,
    *(f"arm_convolve_{precision}" for precision in _PRECISIONS),
    *(f"arm_depthwise_conv_{precision}" for precision in _PRECISIONS),
    "arm_fully_connected_s8",
    "arm_fully_connected_per_channel_s8",
    "arm_transpose_conv_s8",
}

# Kernels that the library prefers even to the other specialized ones.
_PREFERRED_SUFFIXES = ("_fast", "_short_k", "_opt_3x3", "_c64_s1")

_MIN_COMPILED_SHORT_K_PIXELS = 8
_DEPTHWISE_SCRATCH_BYTES_PER_TAP = 4 * 124


class Hint(NamedTuple):
    """A change to a layer that selects a faster kernel.

    Attributes:
        change: A description of the change.
        kernel: The kernel or fast path that the changed layer selects.
        layer: The changed layer.
    """

    change: str
    kernel: str
    layer: Layer

    def __str__(self) -> str:
        return f"{self.change} to reach {self.kernel}"


class Route(NamedTuple):
    """The kernel that the device selects for a layer.

    Attributes:
        kernel: The C function that computes the layer, or `"TFLite Micro reference"`.
        fast_path: A faster function whose conditions on shapes the layer meets, but which is not certain to run.
        note: Why the kernel is of another family than the layer, or why the fast path is not certain.
        hints: Changes that each select a faster kernel.
    """

    kernel: str
    fast_path: str | None = None
    note: str = ""
    hints: tuple[Hint, ...] = ()

    def __str__(self) -> str:
        return f"{self.kernel} (may take {self.fast_path})" if self.fast_path else self.kernel


def _has_helia_helium_kernels(target: Target) -> bool:
    return target.record.library == "helia_core" and target.core == "m55"


def _uses_row_kernel(layer: Layer, precision: str, target: Target) -> bool:
    """Returns whether a convolution runs in the 1xN kernel. Without Helium, that kernel calls the generic one."""
    if target.core != "m55" or not predicates.is_convolve_1_x_n(layer):
        return False
    if target.record.library == "helia_core":
        if precision == "s4":
            return predicates.convolve_1_x_n_padding_supported(layer)
        return predicates.convolve_1_x_n_s8_padding_supported(layer)
    if "T2" not in target.record.fixed_defects:
        return True  # The fix added the conditions below.
    window = layer.window
    _, (left, right) = window.get_paddings(layer.input_shape)
    right = max(right, -left)
    is_balanced = right - left in (0, 1) and predicates.convolve_1_x_n_s8_padding_supported(layer)
    padded_output_count = math.ceil(left / window.stride[1]) + math.ceil(right / window.stride[1])
    return is_balanced and (precision == "s8" or (layer.depth % 2 == 0 and padded_output_count <= window.output[1]))


def _select_int16_convolution(layer: Layer, target: Target) -> Route:
    if target.record.library != "helia_core":
        return Route("arm_convolve_s16")
    has_helium = target.core == "m55"
    is_pointwise = predicates.is_convolve_1x1(layer) and predicates.is_convolve_1x1_fast(layer)
    is_small = math.prod(layer.filter_shape[1:]) < 9 and layer.window.padding == (0, 0)
    # Where both apply, the library's wrapper prefers the pointwise kernel and the compiler the other.
    if has_helium and is_pointwise and not (is_small and target.record.is_compiler):
        return Route("arm_convolve_1x1_s16_ns_np_nd")
    if has_helium and is_small:
        return Route("arm_convolve_s16_fast_small_kernel")
    has_single_channel_groups = layer.filter_shape[3] == 1 and layer.filter_shape[0] == layer.depth
    if has_single_channel_groups and (has_helium or not target.record.is_compiler):
        return Route("arm_convolve_s16_group_ch_mult_1")
    return Route("arm_convolve_s16")


def _select_pointwise_convolution(layer: Layer, precision: str, target: Target) -> Route:
    if not predicates.is_convolve_1x1_fast(layer):
        return Route(f"arm_convolve_1x1_{precision}")
    has_enough_pixels = (
        not target.record.is_compiler or math.prod(layer.input_shape[:3]) >= _MIN_COMPILED_SHORT_K_PIXELS
    )
    if precision == "s8" and _has_helia_helium_kernels(target) and layer.depth <= 16 and has_enough_pixels:
        return Route("arm_convolve_1x1_s8_short_k")
    return Route(f"arm_convolve_1x1_{precision}_fast")


def _select_convolution(layer: Layer, precision: str, target: Target) -> Route:
    window, filter_depth = layer.window, layer.filter_shape[3]
    divides_input = 0 < filter_depth <= layer.depth and layer.depth % filter_depth == 0
    require(
        divides_input and not predicates.convolve_s8_groups_invalid(layer),
        f"a filter of shape {layer.filter_shape} cannot be grouped over the input's {layer.depth} channels",
    )
    if precision == "s16":
        return _select_int16_convolution(layer, target)
    if precision == "s4" and not layer.ungrouped and target.record.library == "helia_core":
        return Route(REFERENCE_KERNEL, note="the library has no grouped int4 convolution")
    if predicates.is_convolve_1x1(layer):
        return _select_pointwise_convolution(layer, precision, target)
    if _uses_row_kernel(layer, precision, target):
        return Route(f"arm_convolve_1_x_n_{precision}")
    if precision == "s4" and target.core == "m55" and math.prod(window.size) * layer.depth % 2 == 0:
        return Route("arm_convolve_even_s4")
    if precision == "s8" and _has_helia_helium_kernels(target):
        if window.output == (1, 1) and layer.ungrouped and window.stride[1] * layer.depth % 4 == 0:
            return Route("arm_convolve_1x1_out_s8")
        if predicates.is_convolve_s8_small_cin(layer):
            return Route("arm_convolve_s8_small_cin")
        if predicates.is_convolve_s8_3x3_c16_s1(layer):
            return Route("arm_convolve_s8_3x3_c16_s1")
    return Route(f"arm_convolve_{precision}")


def _suits_3x3_depthwise_kernel(layer: Layer) -> bool:
    """Returns whether a layer of batch size 1 and channel multiplier 1 suits heliaCORE's 3x3 kernel for Helium."""
    window = layer.window
    _, height, width, depth = layer.input_shape
    has_geometry = window.size == (3, 3) and window.dilation == (1, 1) and max(window.stride) <= 2
    has_channels = 16 <= depth <= 2048 and depth % 4 == 0
    has_size = width >= 3 and window.output[0] >= 3 and math.prod(window.output) >= 16 and max(height, width) <= 4096
    last_center = (window.output[1] - 1) * window.stride[1] - window.padding[1] + 1
    return has_geometry and max(window.padding) <= 1 and has_channels and has_size and last_center < width


def _suits_planar_depthwise_kernel(layer: Layer) -> bool:
    """Returns whether heliaCORE processes one padded channel at a time, which must fit the scratch buffer."""
    window, depth = layer.window, layer.depth
    (filter_height, filter_width), dilation, (height, width) = window.size, window.dilation[1], window.output
    if not predicates.depthwise_conv_s8_planar_candidate(layer) or depth * dilation > 128 or width < 8:
        return False
    plane_width = width + (filter_width - 1) * dilation
    if layer.input_shape[1] == filter_height == height == 1 and 5 <= filter_width <= 16:
        plane_width += -plane_width % dilation
        is_profitable = depth <= 16 or width >= 24 * dilation
    else:
        max_depth = 16 if height == 1 else 8
        is_profitable = depth <= max_depth or (depth <= 2 * max_depth and width >= 2 * max_depth)
    plane_bytes = plane_width * (height + filter_height - 1) + 32
    return is_profitable and plane_bytes <= _DEPTHWISE_SCRATCH_BYTES_PER_TAP * filter_height * filter_width


def _select_helia_helium_depthwise(layer: Layer, target: Target) -> Route:
    """Selects among heliaCORE's variants of `arm_depthwise_conv_s8_opt`."""
    if _suits_3x3_depthwise_kernel(layer):
        has_fixed_shape = layer.depth == 64 and layer.window.stride[0] == 1
        return Route("arm_depthwise_conv_s8_opt_3x3" + ("_c64_s1" if has_fixed_shape else ""))
    is_planar = _suits_planar_depthwise_kernel(layer)
    if target.record.is_compiler:
        return Route("arm_depthwise_conv_s8_opt_" + ("planar" if is_planar else "channelwise"))
    if is_planar:
        note = "the kernel selects this path at run time, by the size of its scratch buffer"
        return Route("arm_depthwise_conv_s8_opt", "arm_depthwise_conv_s8_opt_planar", note)
    return Route("arm_depthwise_conv_s8_opt")


def _select_depthwise(layer: Layer, precision: str, target: Target) -> Route:
    window, output_channels = layer.window, layer.filter_shape[3]
    require(
        layer.filter_shape[0] == 1 and layer.depth > 0 and output_channels % layer.depth == 0,
        f"filter_shape is {layer.filter_shape}; it must be (1, KH, KW, a multiple of the {layer.depth} input channels)",
    )
    is_helia = target.record.library == "helia_core"
    generic = Route(f"arm_depthwise_conv_{precision}")
    threshold = predicates.CONVERT_DW_CONV_WITH_ONE_INPUT_CH_AND_OUTPUT_CH_ABOVE_THRESHOLD
    can_convert = target.record.is_compiler or (target.core == "m55" and precision == "s8")
    if can_convert and layer.depth == 1 and output_channels > threshold:
        convolution = replace(layer, filter_shape=(output_channels, *window.size, 1))
        selected = _select_convolution(convolution, precision, target)
        if selected.kernel.endswith("_short_k") and not target.record.is_compiler:
            selected = Route("arm_convolve_1x1_s8_fast")  # The library's wrapper does not have the other kernel.
        return selected._replace(note="one input channel runs as a convolution")
    if precision == "s16":
        # Upstream TFLite Micro does not call the wrapper that selects the fast kernel.
        is_fast = is_helia and target.core != "portable" and predicates.use_fast_dw_conv_s16_function(layer)
        return Route("arm_depthwise_conv_fast_s16") if is_fast else generic
    is_undilated = window.dilation == (1, 1)
    has_dilated_kernel = is_helia and precision == "s8" and predicates.dw_conv_opt_dilation_supported(layer)
    if not (layer.ungrouped and layer.input_shape[0] == 1 and (is_undilated or has_dilated_kernel)):
        return generic
    if precision == "s4":
        return Route("arm_depthwise_conv_s4_opt")
    if _has_helia_helium_kernels(target):
        return _select_helia_helium_depthwise(layer, target)
    if target.core != "m55" and window.size == (3, 3) and max(window.padding) <= 1:
        return Route("arm_depthwise_conv_3x3_s8")
    return generic if target.core == "portable" else Route("arm_depthwise_conv_s8_opt")


def _select_transpose_convolution(layer: Layer, precision: str, target: Target) -> Route:
    require(precision != "s4", "the device has no int4 transpose convolution; use int8 weights")
    require(
        len(layer.input_shape) == len(layer.filter_shape) == 4 and layer.ungrouped,
        f"the shapes are {layer.input_shape} and {layer.filter_shape}; they must be (N, H, W, C) and (O, KH, KW, C)",
    )
    # The window validates the stride. With an explicit output shape, the filter may be larger than the input.
    stride = replace(layer, output_shape=layer.input_shape).window.stride
    if precision == "s16":
        if target.record.library == "helia_core":
            return Route("arm_transpose_conv_s16")
        return Route(REFERENCE_KERNEL, note="the library has no int16 transpose convolution")
    if max(stride) <= 2 and layer.depth > predicates.REVERSE_TCOL_EFFICIENT_THRESHOLD:
        return Route("arm_convolve_s8", note="runs as a convolution of the upscaled input with the reversed filter")
    return Route("arm_transpose_conv_s8")


def _select_fully_connected(layer: Layer, precision: str, target: Target) -> Route:
    require(len(layer.filter_shape) == 2, f"filter_shape is {layer.filter_shape}; it must be (outputs, K)")
    output_rank = len(layer.output_shape or layer.input_shape)
    if precision == "s8" and output_rank > 2 and layer.filter_shape[1] % 4 == 0 and not target.record.is_compiler:
        return Route("arm_convolve_1x1_s8_fast", note="an output of three or more axes runs as a 1x1 convolution")
    return Route(f"arm_fully_connected_{precision}")


def _refine_fully_connected(selected: Route, per_channel: bool, target: Target) -> Route:
    """Returns the variant of a fully connected kernel for the layer's multipliers."""
    record = target.record
    if selected.kernel == "arm_fully_connected_s16" and per_channel and record.library == "helia_core":
        return Route(
            "arm_nn_vec_mat_mult_t_per_ch_s16" if record.is_compiler else "arm_fully_connected_per_channel_s16"
        )
    if selected.kernel != "arm_fully_connected_s8":
        return selected
    kernel = "arm_fully_connected_per_channel_s8" if per_channel else selected.kernel
    if record.is_compiler and target.core == "m55" and target.rounding == "double":
        return Route(
            kernel,
            "arm_fully_connected_per_channel_packed_s8",
            "it does if the weights are constant and every shift is negative",
        )
    return Route(kernel)


_SELECTORS: dict[str, Callable[[Layer, str, Target], Route]] = {
    "conv": _select_convolution,
    "depthwise": _select_depthwise,
    "transpose_conv": _select_transpose_convolution,
    "fully_connected": _select_fully_connected,
}


def _propose_channel_changes(kind: str, layer: Layer) -> Iterator[tuple[str, Layer]]:
    """Yields descriptions and layers whose channel counts differ from `layer`'s by at most 3, nearest first."""
    if not layer.ungrouped:
        return
    for difference in (1, -1, 2, -2, 3, -3):
        depth = layer.depth + difference
        if 2 * depth > layer.depth:
            input_shape, filter_shape = (*layer.input_shape[:-1], depth), (*layer.filter_shape[:-1], depth)
            changed = replace(layer, input_shape=input_shape, filter_shape=filter_shape)
            yield f"use {depth} input channels instead of {layer.depth}", changed
    output_channels = layer.filter_shape[0]
    aligned_channels = output_channels + -output_channels % 4
    if kind == "conv" and aligned_channels != output_channels:
        changed = replace(layer, filter_shape=(aligned_channels, *layer.filter_shape[1:]))
        yield f"use {aligned_channels} output channels instead of {output_channels}", changed


def _propose_geometry_changes(kind: str, layer: Layer) -> Iterator[tuple[str, Layer]]:
    """Yields descriptions and layers that each change one property of a convolution."""
    if kind not in ("conv", "depthwise"):
        return
    batch_size, height, width, depth = layer.input_shape
    if layer.stride != (1, 1):
        yield "use stride 1 and subsample separately", replace(layer, stride=(1, 1), output_shape=None)
    if layer.dilation != (1, 1):
        yield "use dilation 1", replace(layer, dilation=(1, 1), output_shape=None)
    if layer.window.size == (1, 1) and layer.window.padding != (0, 0):
        yield "drop the padding", replace(layer, padding=(0, 0), output_shape=None)
    elif layer.padding != "SAME":
        yield "use SAME padding", replace(layer, padding="SAME", output_shape=None)
    if width == layer.filter_shape[2] == 1 and height > 1:
        yield "put the long axis along the width", _swap_spatial_axes(layer)
    if kind == "depthwise" and not layer.ungrouped:
        yield "use channel multiplier 1", replace(layer, filter_shape=(*layer.filter_shape[:3], depth))
    if kind == "depthwise" and batch_size != 1:
        yield "use batch size 1", replace(layer, input_shape=(1, height, width, depth))


def _swap_spatial_axes(layer: Layer) -> Layer:
    batch_size, height, width, depth = layer.input_shape
    filter_count, _, _, filter_depth = layer.filter_shape
    size, stride, dilation, padding, output_size = (pair[::-1] for pair in layer.window)
    input_shape = (batch_size, width, height, depth)
    output_shape = (batch_size, *output_size, max(filter_count, filter_depth))
    return Layer(input_shape, (filter_count, *size, filter_depth), stride, dilation, padding, output_shape)


def _rank_route(selected: Route, kind: str) -> tuple[bool, bool]:
    """Returns a sort key that is larger for the routes that the library prefers for one kind of layer."""
    is_converted = kind == "transpose_conv" and selected.kernel == "arm_convolve_s8"
    is_specialized = selected.kernel not in _GENERIC_KERNELS or is_converted
    return is_specialized, selected.kernel.endswith(_PREFERRED_SUFFIXES) or selected.fast_path is not None


def _find_hints(kind: str, layer: Layer, selected: Route, precision: str, target: Target) -> tuple[Hint, ...]:
    """Returns, for each kernel that the library prefers to `selected`, the first change that selects it."""
    hints: dict[str, Hint] = {}
    for description, changed in (*_propose_channel_changes(kind, layer), *_propose_geometry_changes(kind, layer)):
        try:
            candidate = _SELECTORS[kind](changed, precision, target)
        except HeliajaxError:
            continue  # The changed window does not fit the image.
        if _rank_route(candidate, kind) > _rank_route(selected, kind):
            kernel = candidate.kernel
            if kernel == selected.kernel and candidate.fast_path:
                kernel = candidate.fast_path
            hints.setdefault(kernel, Hint(description, kernel, changed))
    return tuple(hints.values())


def route(
    kind: str, layer: Layer, *, precision: str = "s8", per_channel: bool = False, target: Target = DEFAULT_TARGET
) -> Route:
    """Selects the kernel that the target's runtime calls for a layer.

    Args:
        kind: `"conv"`, `"depthwise"`, `"transpose_conv"` or `"fully_connected"`.
        layer: The layer's shapes.
        precision: `"s8"`, `"s4"` (int4 weights) or `"s16"` (int16 activations).
        per_channel: Whether a fully connected layer has one multiplier per output.
        target: The firmware build.

    Returns:
        The kernel, with hints at changes that select a faster one.

    Raises:
        HeliajaxError: If `kind` or `precision` is unknown, or the shapes are not valid for them.

    Examples:
        >>> selected = route("conv", Layer((1, 1, 64, 7), (8, 1, 3, 7), padding="SAME"))
        >>> print(selected, selected.hints[0], sep=": ")
        arm_convolve_s8: use 8 input channels instead of 7 to reach arm_convolve_1_x_n_s8
    """
    require_choice("kind", kind, _SELECTORS)
    require(isinstance(layer, Layer), f"layer is {layer!r}; it must be a Layer(input_shape, filter_shape, ...)")
    require_choice("precision", precision, _PRECISIONS)
    selected = _SELECTORS[kind](layer, precision, target)
    if target.core == "reference":
        return Route(REFERENCE_KERNEL)
    hints = _find_hints(kind, layer, selected, precision, target)
    return _refine_fully_connected(selected, per_channel, target)._replace(hints=hints)
