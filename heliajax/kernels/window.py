"""The geometry of a sliding window."""

from typing import NamedTuple

from heliajax.errors import require, require_choice

Pair = tuple[int, int]


def _is_pair(value: object, minimum: int) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and min(value) >= minimum


def _compute_extent(size: int, dilation: int) -> int:
    """Returns the number of input positions from the first tap to the last, inclusive."""
    return (size - 1) * dilation + 1


def _resolve_padding(input_size: int, extent: int, stride: int, padding: int | str) -> tuple[int, int]:
    """Returns the leading padding and the output size along one axis."""
    if not isinstance(padding, str):
        return padding, (input_size + 2 * padding - extent) // stride + 1
    last_start = input_size - 1 if padding == "SAME" else input_size - extent
    output_size = last_start // stride + 1
    total_padding = max((output_size - 1) * stride + extent - input_size, 0)
    return total_padding // 2, output_size


class Window(NamedTuple):
    """A sliding window over an NHWC image. Every field is (height, width).

    Output `o` and tap `k` read position `o * stride - padding + k * dilation`. As in the device's
    API, `padding` is top and left only, and the output size determines the bottom and right padding.
    """

    size: Pair
    stride: Pair
    dilation: Pair
    padding: Pair
    output: Pair

    @classmethod
    def of(
        cls,
        image_shape: tuple[int, ...],
        size: tuple[int, ...],
        stride: Pair = (1, 1),
        dilation: Pair = (1, 1),
        padding: Pair | str = (0, 0),
        output_shape: tuple[int, ...] | None = None,
    ) -> "Window":
        """Returns the window of `size` over an image of the NHWC shape `image_shape`.

        `padding` is `"SAME"` (the smaller half goes first), `"VALID"`, or the top and left padding.
        Without the NHWC `output_shape`, the latter is repeated at the bottom and right.
        """
        require(
            len(image_shape) == 4, f"the input has shape {image_shape}; it must be (batch, height, width, channels)"
        )
        for name, pair in {"the window size": size, "stride": stride, "dilation": dilation}.items():
            require(_is_pair(pair, 1), f"{name} is {pair}; it must be (height, width), both 1 or more")
        if isinstance(padding, str):
            require_choice("padding", padding, ("SAME", "VALID"))
        else:
            message = f"padding is {padding}; it must be 'SAME', 'VALID' or (top, left), both 0 or more"
            require(_is_pair(padding, 0), message)
        input_size = image_shape[1:3]
        extent = tuple(map(_compute_extent, size, dilation))
        axis_paddings: tuple[int | str, ...] = (padding, padding) if isinstance(padding, str) else padding
        (top, height), (left, width) = map(_resolve_padding, input_size, extent, stride, axis_paddings)
        if output_shape is not None:
            require(len(output_shape) == 4, f"output_shape is {output_shape}; it must be NHWC")
            height, width = output_shape[1:3]
        require(min(height, width) >= 1, f"a window that spans {extent} does not fit an image of {input_size}")
        return cls((size[0], size[1]), stride, dilation, (top, left), (height, width))

    def get_paddings(self, image_shape: tuple[int, ...]) -> tuple[Pair, Pair]:
        """Returns the (top, bottom) and (left, right) padding of an NHWC shape. Unused input gives a negative one."""

        def compute_padding(axis: int) -> Pair:
            extent = _compute_extent(self.size[axis], self.dilation[axis])
            padded_size = (self.output[axis] - 1) * self.stride[axis] + extent
            return self.padding[axis], padded_size - image_shape[1 + axis] - self.padding[axis]

        return compute_padding(0), compute_padding(1)
