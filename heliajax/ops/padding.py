"""Padding. `margins` holds `(before, after)` for each axis."""

from typing import overload

import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require, require_choice
from heliajax.ops.checks import require_one_grid, require_same_dtype, require_symmetric
from heliajax.ops.decorators import data_movement_operator, same_scale_operator
from heliajax.ops.registry import INT8_FLOAT32, NUMERIC
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, ArrayLike

type Paddings = tuple[tuple[int, int], ...]


def require_paddings(margins: Paddings, ndim: int) -> None:
    """Raises unless `margins` holds a non-negative pair for each of `ndim` axes."""
    require(
        np.shape(margins) == (ndim, 2) and np.min(margins, initial=0) >= 0,
        f"the margins are {margins}; they must be (before, after), both 0 or more, for each of {ndim} axes",
    )


def pad_array(x: Array, fill: ArrayLike = 0, *, margins: Paddings) -> Array:
    """Pads an unquantized array with `fill`."""
    require_paddings(margins, x.ndim)
    fill_value = jnp.asarray(fill).astype(x.dtype).reshape(())
    return lax.pad(x, fill_value, [(before, after, 0) for before, after in margins])


@overload
def pad(x: QArray, *, margins: Paddings, out: Grid | None = None) -> QArray: ...
@overload
def pad(x: Array, *, margins: Paddings, out: Grid | None = None) -> Array: ...
@same_scale_operator(pad_array, dtypes=NUMERIC, access_pattern="pad", max_rank=5, is_float_importable=True)
def pad(x: QArray | Array, *, margins: Paddings, out: Grid | None = None) -> Array:
    """Pads with real zeros, so a quantized tensor is padded with its zero point.

    Args:
        x: int8 or int16 `QArray`, or int32 or float32 array, of rank 5 at most.
        margins: The padding `(before, after)` of each axis.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The padded tensor.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    if out is not None:
        require_symmetric(out=out)
    return pad_array(get_codes(x), 0 if out is None else out.zero_point, margins=margins)


@overload
def padv2(x: QArray, value: QArray, *, margins: Paddings, out: Grid | None = None) -> QArray: ...
@overload
def padv2(x: Array, value: Array, *, margins: Paddings, out: Grid | None = None) -> Array: ...
@same_scale_operator(
    pad_array, dtypes=NUMERIC, access_pattern="pad", max_rank=5, is_float_importable=True, joins_operands=True
)
def padv2(x: QArray | Array, value: QArray | Array, *, margins: Paddings, out: Grid | None = None) -> Array:
    """Pads with a given value.

    Args:
        x: int8 or int16 `QArray`, or int32 or float32 array, of rank 5 at most.
        value: A single element with the type, scale and zero point of `x`.
        margins: The padding `(before, after)` of each axis.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The padded tensor.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    require_same_dtype(x, value)
    require(value.size == 1, f"the value has shape {value.shape}; it must be a single element")
    # The device does not compare the int16 scales of a file.
    is_input_grid = isinstance(x, QArray) and out is x.grid
    if out is not None and isinstance(value, QArray) and (out.bits == 8 or is_input_grid):
        require_one_grid(value.grid, out)
    return pad_array(get_codes(x), get_codes(value), margins=margins)


@overload
def mirror_pad(x: QArray, *, margins: Paddings, mode: str = "reflect", out: Grid | None = None) -> QArray: ...
@overload
def mirror_pad(x: Array, *, margins: Paddings, mode: str = "reflect", out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=INT8_FLOAT32, access_pattern="pad", is_float_importable=True)
def mirror_pad(x: Array, *, margins: Paddings, mode: str = "reflect", out: Grid | None = None) -> Array:
    """Pads with the mirror image of the tensor.

    Args:
        x: int8 `QArray` or float32 array of rank 6 at most.
        margins: The padding `(before, after)` of each axis.
        mode: `"symmetric"` repeats the edge element and `"reflect"` does not.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The padded tensor.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    require_choice("mode", mode, ("reflect", "symmetric"))
    require_paddings(margins, x.ndim)
    max_paddings = np.subtract(x.shape, 1 if mode == "reflect" else 0)
    is_within_one_image = np.all(np.max(margins, 1) <= max_paddings)
    require(
        is_within_one_image,
        f"the margins {margins} exceed the one mirror image of shape {x.shape} that the device takes",
    )
    return jnp.pad(x, margins, mode)
