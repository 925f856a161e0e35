"""Translates Flax's arguments for sliding windows to the device's. A 1-D input is an image of one row."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from heliajax import ops
from heliajax.errors import require, require_choice
from heliajax.kernels.window import Pair, Window
from heliajax.quant import QArray

type Sizes = int | Sequence[int]
type Padding = str | int | Sequence[int | tuple[int, int]]


def _parse_sizes(name: str, value: Sizes | None, rank: int) -> Pair:
    """Returns `(height, width)` for one integer or one per axis. `None` means 1, and so does a missing height."""
    sizes = np.asarray(1 if value is None else value)
    require(
        sizes.shape in ((), (rank,)) and sizes.dtype.kind in "iu" and (sizes >= 1).all(),
        f"{name} is {value}; it must be an integer of 1 or more, or {rank} of them",
    )
    lengths = np.broadcast_to(sizes, rank).tolist()
    return (lengths[0] if rank == 2 else 1), lengths[-1]


def _parse_padding(padding: Padding, rank: int, causal_length: int) -> str | tuple[Pair, ...]:
    """Returns `"SAME"`, `"VALID"`, or (before, after) for the height and the width."""
    if isinstance(padding, str):
        name = padding.upper()
        require_choice("padding", name, ("SAME", "VALID", "CAUSAL") if rank == 1 else ("SAME", "VALID"))
        return ((0, 0), (causal_length, 0)) if name == "CAUSAL" else name
    per_axis = [padding] * rank if isinstance(padding, int) else padding
    pairs = [(sides, sides) if isinstance(sides, int) else sides for sides in per_axis]
    require(
        len(pairs) == rank and all(len(pair) == 2 and min(pair) >= 0 for pair in pairs),
        f"padding is {padding}; it must be a name, or (before, after) for each of {rank} axes",
    )
    if rank == 1:
        pairs.insert(0, (0, 0))
    return tuple((before, after) for before, after in pairs)


class SlidingWindow(NamedTuple):
    """A window over `rank` spatial axes, 1 or 2. Each pair is (height, width).

    `padding` is `"SAME"`, `"VALID"`, or (before, after) for the height and the width.
    """

    rank: int
    size: Pair
    stride: Pair
    dilation: Pair
    padding: str | tuple[Pair, ...]

    @classmethod
    def from_flax(cls, size: Sizes, strides: Sizes | None, dilation: Sizes | None, padding: Padding) -> Self:
        """Checks and converts Flax's arguments. An integer `size` is a 1-D window."""
        rank = np.size(size)
        require(rank in (1, 2), f"the window has size {size}; the device has only 1-D and 2-D windows")
        size = _parse_sizes("the window size", size, rank)
        dilation = _parse_sizes("kernel_dilation", dilation, rank)
        paddings = _parse_padding(padding, rank, causal_length=(size[1] - 1) * dilation[1])
        return cls(rank, size, _parse_sizes("strides", strides, rank), dilation, paddings)

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The spatial shape of the kernel in Flax, with `rank` elements."""
        return self.size[-self.rank :]

    def get_image_shape(self, x: QArray) -> tuple[int, ...]:
        """Returns the NHWC shape of `x[..., *spatial, channels]`, with its leading axes merged."""
        axes = "length" if self.rank == 1 else "height, width"
        require(x.ndim > self.rank, f"the input has shape {x.shape}; it must be (batch, {axes}, channels)")
        batch_size = math.prod(x.shape[: -self.rank - 1])
        return (batch_size, *x.shape[-3:]) if self.rank == 2 else (batch_size, 1, *x.shape[-2:])

    def find_padding_name(self, image_shape: tuple[int, ...]) -> str | None:
        """Returns `"VALID"` or `"SAME"` if it gives the same windows as `padding` on this NHWC shape."""
        if isinstance(self.padding, str):
            return self.padding
        if not np.any(self.padding):
            return "VALID"
        (top, bottom), (left, right) = self.padding
        padded_shape = (1, top + image_shape[1] + bottom, left + image_shape[2] + right, 1)
        explicit = Window.of(padded_shape, self.size, self.stride, self.dilation, "VALID")
        same = Window.of(image_shape, self.size, self.stride, self.dilation, "SAME")
        return "SAME" if same.padding == (top, left) and same.output == explicit.output else None

    def apply_operator(self, x: QArray, operator: Callable[[QArray, str], QArray]) -> QArray:
        """Calls `operator(image, padding_name)` on `x`, after a PAD operator if the padding has no name."""
        image_shape = self.get_image_shape(x)
        padding_name = self.find_padding_name(image_shape)
        # The scopes name the reshaped and padded tensors, so that the operator's result gets the layer's own name.
        with jax.named_scope("input"):
            image = x if x.shape == image_shape else x.reshape(image_shape)
            if padding_name is None:
                assert not isinstance(self.padding, str)
                image = ops.pad(image, margins=((0, 0), *self.padding, (0, 0)))
        y = operator(image, padding_name or "VALID")
        output_shape = (*x.shape[: -self.rank - 1], *y.shape[-self.rank - 1 :])
        with jax.named_scope("output"):
            return y if y.shape == output_shape else y.reshape(output_shape)
