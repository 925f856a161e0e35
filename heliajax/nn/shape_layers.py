"""Layers and functions that rearrange, pad or drop quantized values without requantizing them."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax import ops
from heliajax.errors import prefix_errors, require, require_choice
from heliajax.nn.basic import quantize_constant
from heliajax.nn.capturing import reject_capture_in_training
from heliajax.nn.layer import Layer, require_quantized, use_layer_name
from heliajax.nn.quantizers import multiply_scale
from heliajax.nn.spatial import Sizes
from heliajax.quant import QArray, straight_through
from heliajax.quant.argument_checks import make_hashable
from heliajax.quant.array_types import Array

_RESIZE_METHODS = ("nearest", "bilinear")


class Flatten(Layer):
    """Merges all axes after the batch axis.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[[1], [3], [2], [6]]]))
        >>> hj.nn.Flatten()(x).shape
        (1, 4)
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Flattens each sample.

        Args:
            x: `QArray` of shape `(batch, ...)`.

        Returns:
            `QArray` of shape `(batch, features)`, with the quantization parameters of `x`.

        Raises:
            DTypeError: `x` is not a `QArray`.
        """
        require_quantized(x)
        return x.reshape(x.shape[0], -1)


def pad(x: QArray, pad_width: Sequence[tuple[int, int]], mode: str = "constant", constant_values: float = 0) -> QArray:
    """Pads `x` as `jnp.pad` does.

    Args:
        x: int8 or int16 `QArray` of any shape.
        pad_width: `(before, after)` for every axis, including the batch axis.
        mode: `"constant"`, or for int8 also `"reflect"` or `"symmetric"`.
        constant_values: The real value of constant padding. It saturates at the range of `x`.

    Returns:
        The padded `QArray`, with the quantization parameters of `x`.

    Raises:
        DTypeError: `x` is not a `QArray`, or is int16 in a mode that needs int8.
        HeliajaxError: `mode` or `pad_width` is not valid.
    """
    require_quantized(x)
    require_choice("mode", mode, ("constant", "reflect", "symmetric"))
    paddings = make_hashable(pad_width)
    if mode != "constant":
        return ops.mirror_pad(x, margins=paddings, mode=mode)
    if constant_values == 0:
        return ops.pad(x, margins=paddings)
    fill_value = quantize_constant(constant_values, x.grid, x.target, x.exact)
    return ops.padv2(x, fill_value, margins=paddings)


def resize(x: QArray, size: Sizes, method: str = "nearest") -> QArray:
    """Resizes the spatial axes, with the pixel positions of `jax.image.resize` and no antialiasing.

    Args:
        x: int8 or int16 `QArray` of shape `(batch, height, width, channels)` or `(batch, length, channels)`.
        size: The new `(height, width)` or length.
        method: `"nearest"`, or for int8 also `"bilinear"`.

    Returns:
        `QArray` of shape `(batch, *size, channels)`, with the quantization parameters of `x`.

    Raises:
        DTypeError: `x` is not a `QArray`, or is int16 with `"bilinear"`.
        HeliajaxError: `method` is not valid, or `size` does not have one integer per spatial axis.
    """
    require_quantized(x)
    require_choice("method", method, _RESIZE_METHODS)
    lengths = make_hashable(np.ravel(size))
    require(
        x.ndim in (3, 4) and len(lengths) == x.ndim - 2 and all(isinstance(length, int) for length in lengths),
        f"size is {size} for the shape {x.shape}; give an integer for each of its 1 or 2 spatial axes",
    )
    op = ops.resize_nearest_neighbor if method == "nearest" else ops.resize_bilinear
    if x.ndim == 4:
        return op(x, size=(lengths[0], lengths[1]), half_pixel_centers=True)
    return op(x[:, None], size=(1, lengths[0]), half_pixel_centers=True)[:, 0]


class Upsample(Layer):
    """Enlarges the spatial axes by an integer factor, with `resize`.

    Args:
        factor: An integer, or one per spatial axis.
        method: `"nearest"`, or for int8 also `"bilinear"`.

    Raises:
        HeliajaxError: `method` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[[1], [3], [2], [6]]]))
        >>> hj.nn.Upsample(2)(x).shape
        (1, 8, 1)
    """

    def __init__(self, factor: Sizes = 2, method: str = "nearest") -> None:
        require_choice("method", method, _RESIZE_METHODS)
        self.factor = make_hashable(factor)
        self.method = method

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Upsamples `x`.

        Args:
            x: int8 or int16 `QArray` of shape `(batch, height, width, channels)` or `(batch, length, channels)`.

        Returns:
            `QArray` with each spatial length multiplied by `factor`, and the quantization parameters of `x`.

        Raises:
            DTypeError: `x` is not a `QArray`, or is int16 with `"bilinear"`.
            HeliajaxError: `factor` does not match the number of spatial axes.
        """
        require_quantized(x)
        require(np.size(self.factor) in (1, x.ndim - 2), f"factor is {self.factor}, but the input has shape {x.shape}")
        size = np.multiply(x.shape[1:-1], self.factor).tolist()
        return resize(x, size, self.method)


class Dropout(nnx.Dropout):
    """`nnx.Dropout` for a `QArray`. It adds no operator to the converted model.

    Args:
        rate: The probability of dropping a value, in [0, 1).
        broadcast_dims: The axes that share one mask.
        deterministic: Whether to pass the input through unchanged. `eval()` sets it.
        rng_collection: The name of the random stream.
        rngs: The random streams.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> dropout = hj.nn.Dropout(0.5, rngs=nnx.Rngs(0))
        >>> float(dropout(x).scale / x.scale)
        2.0
    """

    # The input is a `QArray`, where the base class takes a float array.
    def __call__(  # type: ignore[override]
        self,
        x: QArray,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> QArray:
        """Sets random values to 0, and divides the scale by `1 - rate`. The other integers stay as they are.

        Args:
            x: int8 or int16 `QArray` of any shape.
            deterministic: Overrides the attribute of that name.
            rngs: Overrides the random streams of the constructor.

        Returns:
            `QArray` with the shape and bit width of `x`.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: `rate` is not in [0, 1).
        """
        require_quantized(x)
        if deterministic is None:
            deterministic = self.deterministic
        if deterministic or self.rate == 0:
            return x
        with prefix_errors("Dropout"):
            reject_capture_in_training(True)
            require(0 < self.rate < 1, f"rate is {self.rate}; it must be at least 0 and below 1")
        factors = super().__call__(jnp.ones(x.shape, np.float32), deterministic=False, rngs=rngs)
        grid = multiply_scale(x.grid, 1 / (1 - self.rate))
        values: Array = x.real * factors
        codes = jnp.where(factors > 0, x.codes, x.zero_point.astype(x.dtype))
        if x.exact:
            values = straight_through(grid.dequantize(codes), values)
        return replace(x, codes=codes, grid=grid, values=values)
