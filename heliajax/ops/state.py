"""Resource variables: state that a model reads and writes with operators of its own."""

from typing import overload

from heliajax.errors import require
from heliajax.ops.checks import require_one_grid, require_same_dtype
from heliajax.ops.decorators import custom_operator, data_movement_operator
from heliajax.ops.registry import ALL_DTYPES
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array


@overload
def read_variable(variable: QArray, *, out: Grid | None = None) -> QArray: ...
@overload
def read_variable(variable: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=ALL_DTYPES, access_pattern="other")
def read_variable(variable: Array, *, out: Grid | None = None) -> Array:
    """Reads a resource variable, which in a graph is a `Tensor` with `variable=True`.

    Args:
        variable: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 6 at most.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The contents of `variable`.

    Raises:
        DTypeError: An operand has an unsupported type.
    """
    return variable


@overload
def assign_variable(variable: QArray, value: QArray) -> QArray: ...
@overload
def assign_variable(variable: Array, value: Array) -> Array: ...
@custom_operator(
    lambda variable, value: value, updates=(0,), dtypes=ALL_DTYPES, access_pattern="other", output_scale="same"
)
def assign_variable(variable: QArray | Array, value: QArray | Array) -> QArray | Array:
    """Writes a resource variable. In a graph, its node has no outputs.

    Args:
        variable: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 6 at most.
        value: Tensor with the shape, type, scale and zero point of `variable`.

    Returns:
        The variable's new contents, which are `value`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    require_same_dtype(variable, value)
    require(variable.shape == value.shape, f"the value has shape {value.shape}; the variable has {variable.shape}")
    if isinstance(variable, QArray) and isinstance(value, QArray):
        require_one_grid(variable.grid, value.grid)
    return value
