"""Functions whose operands must share their quantization parameters on the device.

The shared range is an operand's if it covers the others, and otherwise their union. So no value is clipped, no
range is tracked, and only the operands with other parameters cost a QUANTIZE operator.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax import ops
from heliajax.errors import DTypeError, require
from heliajax.nn.layer import Layer, require_quantized, use_layer_name
from heliajax.nn.quantizers import compute_activation_grid
from heliajax.ops.concatenation import MAX_CONCATENATED_INPUTS
from heliajax.quant import Grid, QArray


@jax.jit
def _compute_common_grid(grids: list[Grid]) -> Grid:
    """Returns the widest of `grids` if it covers the others, and otherwise a grid for the union of their ranges."""
    first = grids[0]
    scales = lax.stop_gradient(jnp.stack([grid.scale for grid in grids]))
    zero_points = jnp.stack([grid.zero_point for grid in grids])
    lows = (first.low - zero_points).astype(np.float32) * scales
    highs = (first.high - zero_points).astype(np.float32) * scales
    widest = jnp.argmax(scales)
    # Rounding loses half an LSB anyway.
    tolerance = scales[widest] / 2
    widest_covers_all = (lows[widest] - lows.min() <= tolerance) & (highs.max() - highs[widest] <= tolerance)
    union_grid = compute_activation_grid(lows.min(), highs.max(), 0.0, first.bits)
    widest_grid = Grid(scales[widest], zero_points[widest], first.bits)
    return jax.tree.map(lambda a, b: jnp.where(widest_covers_all, a, b), widest_grid, union_grid)


def _requantize_to_common_grid(arrays: Sequence[QArray]) -> list[QArray]:
    require(isinstance(arrays, list | tuple) and arrays, "arrays must be a list or tuple of one or more QArrays")
    require_quantized(*arrays)
    if len({x.bits for x in arrays}) > 1:
        raise DTypeError("the arrays mix 8 and 16 bits; use Requantize to give them one bit width")
    if all(x.grid is arrays[0].grid for x in arrays):
        return list(arrays)
    grid = _compute_common_grid([x.grid for x in arrays])
    return [ops.requantize(x, out=grid) for x in arrays]


def concatenate(arrays: Sequence[QArray], axis: int = -1) -> QArray:
    """Concatenates arrays along an existing axis.

    Args:
        arrays: A list or tuple of `QArray`s of one bit width, whose shapes differ only along `axis`.
        axis: The axis to concatenate along. The default is the channel axis.

    Returns:
        `QArray` whose range covers those of all `arrays`.

    Raises:
        DTypeError: An operand is not a `QArray`, or the bit widths differ.
        HeliajaxError: `arrays` is empty, or the shapes do not match.
    """
    result, *remaining = _requantize_to_common_grid(arrays)
    # One operator takes a limited number of inputs, the first of which is the result so far.
    for group in itertools.batched(remaining, MAX_CONCATENATED_INPUTS - 1):
        result = ops.concatenate(result, *group, axis=axis)
    return result


def stack(arrays: Sequence[QArray], axis: int = 1) -> QArray:
    """Stacks arrays along a new axis.

    Args:
        arrays: A list or tuple of `QArray`s of one shape and bit width.
        axis: The index of the new axis. The default puts it after the batch axis.

    Returns:
        `QArray` with one more axis, whose range covers those of all `arrays`.

    Raises:
        DTypeError: An operand is not a `QArray`, or the bit widths differ.
        HeliajaxError: `arrays` is empty, or the shapes differ.
    """
    return ops.pack(*_requantize_to_common_grid(arrays), axis=axis)


def maximum(a: QArray, b: QArray) -> QArray:
    """Computes the elementwise maximum.

    Args:
        a: int8 or int16 `QArray`.
        b: `QArray` of the same bit width, whose shape broadcasts with that of `a`.

    Returns:
        `QArray` of the broadcast shape, whose range covers both operands'.

    Raises:
        DTypeError: An operand is not a `QArray`, or the bit widths differ.
        HeliajaxError: The shapes do not broadcast.
    """
    return ops.maximum(*_requantize_to_common_grid([a, b]))


def minimum(a: QArray, b: QArray) -> QArray:
    """Computes the elementwise minimum.

    Args:
        a: int8 or int16 `QArray`.
        b: `QArray` of the same bit width, whose shape broadcasts with that of `a`.

    Returns:
        `QArray` of the broadcast shape, whose range covers both operands'.

    Raises:
        DTypeError: An operand is not a `QArray`, or the bit widths differ.
        HeliajaxError: The shapes do not broadcast.
    """
    return ops.minimum(*_requantize_to_common_grid([a, b]))


class Concatenate(Layer):
    """The function `concatenate` as a module.

    Args:
        axis: The axis to concatenate along. The default is the channel axis.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Concatenate()(x, x)
        >>> print(np.array(y.dequantize()).round(1))
        [-1.  0.  2. -1.  0.  2.]
    """

    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    @use_layer_name
    def __call__(self, *arrays: QArray | Sequence[QArray]) -> QArray:
        """Concatenates the arrays.

        Args:
            *arrays: `QArray`s, or lists of them, of one bit width, whose shapes differ only along `axis`.

        Returns:
            `QArray` whose range covers those of all `arrays`.

        Raises:
            DTypeError: An operand is not a `QArray`, or the bit widths differ.
            HeliajaxError: There is no array, or the shapes do not match.
        """
        flattened = jax.tree.leaves(arrays, is_leaf=lambda x: isinstance(x, QArray))
        return concatenate(flattened, self.axis)
