"""Minimum, maximum and clamp, with the device's treatment of NaN and of the two zeros.

Each result is one of the operands, bit for bit, and takes its gradient from that operand.
"""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import DTypeError, require
from heliajax.quant.argument_checks import (
    FLOAT16,
    ArraySpec,
    elementwise_function,
    has_explicit_dtype,
    require_broadcast,
)
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.floats import get_bits, get_magnitude_bits, is_nan
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import enable_x64, is_concrete

# Bit patterns of float16, read as int16.
_QUIET_NAN_BIT = 0x200
_NEGATIVE_ZERO = -(2**15)


def _compute_sort_key(x: ArrayLike) -> jax.Array:
    """Returns integers that are ordered as the floats `x` are. Both zeros give 0."""
    return jnp.where(get_bits(x) < 0, -get_magnitude_bits(x), get_magnitude_bits(x))


def _is_less(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns C's `a < b`. Floats are compared by their bits, since XLA treats a float32 subnormal as zero."""
    if as_array(a).dtype.kind != "f":
        return jnp.asarray(a) < b
    return (_compute_sort_key(a) < _compute_sort_key(b)) & ~is_nan(a) & ~is_nan(b)


def _convert_operands(**operands: ArrayLike) -> list[Array]:
    """Returns the operands in their one explicit dtype. If none has one, that is int32 or float32."""
    dtypes = {str(as_array(x).dtype) for x in operands.values() if has_explicit_dtype(x)}
    if len(dtypes) > 1:
        raise DTypeError(f"the operands are {' and '.join(sorted(dtypes))}; they must have one type")
    if not dtypes:
        are_integers = all(jnp.asarray(x).dtype.kind == "i" for x in operands.values())
        dtypes = {"int32" if are_integers else "float32"}
    require_broadcast(**operands)
    spec = ArraySpec(dtypes.pop())
    return [spec.check_argument(name, x) for name, x in operands.items()]


@jax.jit
def _select_min(a: Array, b: Array) -> jax.Array:
    return jnp.where(_is_less(a, b), a, b)


@jax.jit
def _select_max(a: Array, b: Array) -> jax.Array:
    return jnp.where(_is_less(b, a), a, b)


@jax.jit
def _select_clamped(x: Array, high: Array, low: Array) -> jax.Array:
    return _select_max(_select_min(x, high), low)


@enable_x64
def min(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns `a < b ? a : b` for integers or floats of one type. A NaN on either side gives `b`."""
    return _select_min(*_convert_operands(a=a, b=b))


@enable_x64
def max(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns `a > b ? a : b` for integers or floats of one type. A NaN on either side gives `b`."""
    return _select_max(*_convert_operands(a=a, b=b))


@enable_x64
def clamp(x: ArrayLike, high: ArrayLike, low: ArrayLike) -> jax.Array:
    """Returns `max(min(x, high), low)`. **The high bound comes first**, and a NaN gives the high bound."""
    return _select_clamped(*_convert_operands(x=x, high=high, low=low))


def _is_signalling_nan(x: ArrayLike) -> jax.Array:
    return is_nan(x) & (get_bits(x) & _QUIET_NAN_BIT == 0)


def _is_less_with_signed_zeros(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns `a < b` for float16, with -0 below +0."""
    return _is_less(a, b) | ((get_bits(a) == _NEGATIVE_ZERO) & (get_bits(b) == 0))


def _select_number(a: ArrayLike, b: ArrayLike, prefers_a: jax.Array) -> jax.Array:
    """Selects as IEEE minNum and maxNum do: a quiet NaN gives the other operand, and a signalling NaN gives NaN."""
    is_invalid = _is_signalling_nan(a) | _is_signalling_nan(b)
    selected = jnp.where(prefers_a | is_nan(b), a, b)
    return jnp.where(is_invalid, np.float16(np.nan), selected)


@elementwise_function(a=FLOAT16, b=FLOAT16)
def min_f16h(a: ArrayLike, b: ArrayLike, *, target: Target = DEFAULT_TARGET) -> jax.Array:
    """Returns the smaller float16.

    On the M55 this is VMINNM: a quiet NaN gives the other operand, and -0 is below +0. On other cores it is `min`.
    """
    if target.core != "m55":
        return min(a, b)
    return _select_number(a, b, _is_less_with_signed_zeros(a, b))


@elementwise_function(a=FLOAT16, b=FLOAT16)
def max_f16h(a: ArrayLike, b: ArrayLike, *, target: Target = DEFAULT_TARGET) -> jax.Array:
    """Returns the larger float16.

    On the M55 this is VMAXNM: a quiet NaN gives the other operand, and +0 is above -0. On other cores it is `max`.
    """
    if target.core != "m55":
        return max(a, b)
    return _select_number(a, b, _is_less_with_signed_zeros(b, a))


@elementwise_function(x=FLOAT16, y=FLOAT16)
def propagate_nan_f16h(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Returns float16 `x`, with its payload, where it is NaN, and `y` elsewhere."""
    return jnp.where(is_nan(x), x, y)


@elementwise_function(x=FLOAT16, high=FLOAT16, low=FLOAT16)
def clamp_f16h(x: ArrayLike, high: ArrayLike, low: ArrayLike) -> jax.Array:
    """Applies `clamp` to float16. **The high bound comes first**, and a NaN gives the high bound."""
    return clamp(x, high, low)


@elementwise_function(x=FLOAT16, low=FLOAT16, high=FLOAT16)
def _clamp_propagate_nan_f16h(x: ArrayLike, low: ArrayLike, high: ArrayLike, target: Target) -> jax.Array:
    clamped = min_f16h(max_f16h(x, low, target=target), high, target=target)
    return propagate_nan_f16h(x, clamped)


def clamp_propagate_nan_f16h(
    x: ArrayLike, low: ArrayLike, high: ArrayLike, *, target: Target = DEFAULT_TARGET
) -> jax.Array:
    """Clamps float16 `x` to [low, high] and leaves NaN unchanged. **The low bound comes first.**"""
    result = _clamp_propagate_nan_f16h(x, low, high, target)
    if is_concrete(low, high):
        is_ordered = np.all(np.asarray(low) <= np.asarray(high))
        require(is_ordered, "clamp_propagate_nan_f16h: low is not at or below high; low is first")
    return result


@elementwise_function(x=FLOAT16)
def abs_f16h(x: ArrayLike) -> jax.Array:
    """Returns float16 `x` with its sign bit cleared."""
    return jnp.abs(x)
