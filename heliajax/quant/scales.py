"""The derivation of the device's multipliers from real scales, with the runtime's own precision.

These functions compute with NumPy when their arguments are concrete (a loaded model) and with JAX when they are traced
(training), and give the same bits either way. To combine their float64 results under a trace, use `enable_x64`.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import enable_x64, get_array_namespace, is_concrete


@enable_x64
def convert_to_float64(x: ArrayLike) -> Array:
    """Converts `x` to float64, with no gradient."""
    if is_concrete(x):
        return np.asarray(x, np.float64)
    return lax.stop_gradient(as_array(x)).astype(np.float64)


@enable_x64
def round_to_float32_precision(x: ArrayLike) -> Array:
    """Rounds `x` to float32 precision, ties to even, and returns it as float64.

    A sum, product, quotient or square root of float32 values, computed in float64 and passed through this,
    equals the float32 operation, and no compiler can fuse or approximate it.
    """
    if is_concrete(x):
        with np.errstate(over="ignore"):
            return convert_to_float64(np.asarray(x).astype(np.float32))
    return lax.reduce_precision(convert_to_float64(x), exponent_bits=8, mantissa_bits=23)


@enable_x64
def narrow_to_float32(x: ArrayLike) -> Array:
    """Converts float64 `x` to float32, by a rounding that XLA cannot remove when the result is widened again."""
    return round_to_float32_precision(x).astype(np.float32)


def round_intermediate(x: Array, target: Target) -> Array:
    """Rounds an intermediate float64 result of a multiplier's derivation to the precision `target.multipliers`."""
    return round_to_float32_precision(x) if target.multipliers == "float32" else x


@enable_x64
def divide_float64(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns the correctly rounded float64 quotient `a / b`."""
    dividend, divisor = convert_to_float64(a), convert_to_float64(b)
    if not is_concrete(dividend, divisor):
        # Without the barrier, XLA multiplies by a reciprocal.
        dividend, divisor = lax.optimization_barrier(jnp.broadcast_arrays(dividend, divisor))
    return dividend / divisor


@enable_x64
def round_half_away(x: ArrayLike) -> Array:
    """Rounds the floats `x` to whole numbers, ties away from zero, as C's `round` does."""
    if not is_concrete(x):
        return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)
    values = np.asarray(x)
    truncated = np.trunc(values)
    with np.errstate(invalid="ignore"):
        return truncated + np.sign(values) * (np.abs(values - truncated) >= 0.5)


@enable_x64
def divide_and_round(x: Array, scale: Array) -> Array:
    """Returns float32 `round(x / scale)`: a correctly rounded float32 division, then ties away from zero.

    The float64 product with the reciprocal is within 2**-52 of the quotient, and a quotient of
    float32 values is never within 2**-49 of a float32 rounding boundary.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        quotient = convert_to_float64(x) * (1 / convert_to_float64(scale))
        return round_half_away(quotient.astype(np.float32))


@enable_x64
def multiply_by_reciprocal_and_round(x: Array, scale: Array) -> Array:
    """Returns float32 `round(x * (1 / scale))`: two correctly rounded float32 operations, then ties away from zero."""
    with np.errstate(over="ignore", invalid="ignore"):
        reciprocal = round_to_float32_precision(1 / convert_to_float64(scale))
        return round_half_away((convert_to_float64(x) * reciprocal).astype(np.float32))


@enable_x64
def quantize_multiplier(real: ArrayLike, *, target: Target = DEFAULT_TARGET) -> tuple[Array, Array]:
    """Returns the Q0.31 multiplier in [2**30, 2**31) and the shift with `real ~ multiplier * 2**(shift - 31)`.

    Both are int32. The multiplier rounds to nearest, ties away from zero. A magnitude below 2**-32 gives (0, 0),
    and single rounding caps the shift at 30. A negative `real` gives a negative multiplier.

    Examples:
        >>> [int(part) for part in quantize_multiplier(0.25)]
        [1073741824, -1]
    """
    real = convert_to_float64(real)
    xp = get_array_namespace(real)
    if is_concrete(real):
        require(np.isfinite(np.asarray(real)).all(), "the scales give a multiplier that is not finite")
    bits = real.view(np.int64) if is_concrete(real) else lax.bitcast_convert_type(real, np.int64)
    significand = (bits & (2**52 - 1)) + 2**52
    # The multiplier keeps 31 of the significand's 53 bits. A positive one that rounds to 2**31 is halved.
    multiplier = (significand + 2**21) >> 22
    carry = (multiplier >> 31) * (bits >= 0)
    multiplier = multiplier >> carry
    biased_exponent = (bits >> 52) & 0x7FF
    shift = biased_exponent - 1022 + carry
    multiplier = xp.where(bits < 0, -multiplier, multiplier)
    if target.rounding == "single":
        multiplier = xp.where(shift > 30, 2**31 - 1, multiplier)
        shift = xp.minimum(shift, 30)
    underflows = shift < -31
    multiplier = xp.where(underflows, 0, multiplier).astype(np.int32)
    shift = xp.where(underflows, 0, shift).astype(np.int32)
    return multiplier, shift
