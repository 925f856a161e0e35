"""Shapes as tensors, and arithmetic on unquantized int32 values, which Keras leaves in a file. Overflow wraps."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.kernels.elementwise import get_broadcast_shape
from heliajax.ops.checks import require_same_dtype
from heliajax.ops.decorators import custom_operator
from heliajax.ops.registry import ALL_DTYPES
from heliajax.quant import QArray
from heliajax.quant.array_types import Array


def _get_shape(x: QArray | Array) -> Array:
    return np.array(x.shape, np.int32)


@custom_operator(_get_shape, dtypes=ALL_DTYPES, access_pattern="other")
def shape(x: QArray | Array) -> Array:
    """Returns the shape of a tensor as a tensor.

    Args:
        x: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 6 at most.

    Returns:
        The length of each axis, as `int32[rank]`.

    Raises:
        DTypeError: An operand has an unsupported type.
    """
    return _get_shape(x)


@custom_operator(dtypes=("int32", "int64"), access_pattern="other")
def broadcast_args(a: Array, b: Array) -> Array:
    """Computes the shape that two shapes broadcast to.

    Args:
        a: A shape, as an int32 or int64 vector.
        b: A shape, as a vector of the same type.

    Returns:
        A vector with the length of the longer operand.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: An operand is not a vector.
    """
    require_same_dtype(a, b)
    require(a.ndim == b.ndim == 1, f"the inputs have shapes {a.shape} and {b.shape}; they must be vectors")
    rank = max(len(a), len(b))
    padded_a = jnp.pad(a, (rank - len(a), 0), constant_values=1)
    padded_b = jnp.pad(b, (rank - len(b), 0), constant_values=1)
    return jnp.where(padded_a == 1, padded_b, padded_a)


def _int32_operator[**P](function: Callable[P, Array]) -> Callable[P, Array]:
    """Registers a binary int32 operator. It has no quantization, so it is also its own float function."""
    return custom_operator(function, dtypes=("int32",), access_pattern="elementwise")(function)


def _broadcast_operands(a: Array, b: Array) -> Sequence[Array]:
    is_quantized = isinstance(a, QArray) or isinstance(b, QArray)
    require(not is_quantized, "an int32 input has a scale; the device takes plain integers only")
    require_same_dtype(a, b)
    get_broadcast_shape(a, b)
    return jnp.broadcast_arrays(a, b)


@_int32_operator
def add_int32(a: Array, b: Array) -> Array:
    """Adds unquantized integers. Overflow wraps.

    Args:
        a: int32 array.
        b: int32 array that broadcasts with `a`.

    Returns:
        `a + b` as int32, with the broadcast shape.

    Raises:
        DTypeError: An operand is not int32.
        HeliajaxError: An operand is a `QArray`, or the shapes do not broadcast.
    """
    a, b = _broadcast_operands(a, b)
    return a + b


@_int32_operator
def sub_int32(a: Array, b: Array) -> Array:
    """Subtracts unquantized integers. Overflow wraps.

    Args:
        a: int32 array.
        b: int32 array that broadcasts with `a`.

    Returns:
        `a - b` as int32, with the broadcast shape.

    Raises:
        DTypeError: An operand is not int32.
        HeliajaxError: An operand is a `QArray`, or the shapes do not broadcast.
    """
    a, b = _broadcast_operands(a, b)
    return a - b


@_int32_operator
def mul_int32(a: Array, b: Array) -> Array:
    """Multiplies unquantized integers. Overflow wraps.

    Args:
        a: int32 array.
        b: int32 array that broadcasts with `a`.

    Returns:
        `a * b` as int32, with the broadcast shape.

    Raises:
        DTypeError: An operand is not int32.
        HeliajaxError: An operand is a `QArray`, or the shapes do not broadcast.
    """
    a, b = _broadcast_operands(a, b)
    return a * b


@_int32_operator
def div_int32(a: Array, b: Array) -> Array:
    """Divides unquantized integers, rounding toward zero.

    Args:
        a: int32 array.
        b: int32 array that broadcasts with `a`.

    Returns:
        `a / b` as int32, with the broadcast shape.

    Raises:
        DTypeError: An operand is not int32.
        HeliajaxError: An operand is a `QArray`, or the shapes do not broadcast.
    """
    a, b = _broadcast_operands(a, b)
    return lax.div(a, b)


@_int32_operator
def squared_difference_int32(a: Array, b: Array) -> Array:
    """Squares the difference of unquantized integers. Overflow wraps.

    Args:
        a: int32 array.
        b: int32 array that broadcasts with `a`.

    Returns:
        `(a - b) ** 2` as int32, with the broadcast shape.

    Raises:
        DTypeError: An operand is not int32.
        HeliajaxError: An operand is a `QArray`, or the shapes do not broadcast.
    """
    a, b = _broadcast_operands(a, b)
    return (a - b) ** 2
