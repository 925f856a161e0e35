"""float32 and float16 arithmetic with every rounding explicit.

XLA fuses multiplies with adds, may skip a narrowing, and flushes float32 subnormals. So values are held in float64,
where each of them is normal, and subnormals are converted through their bit patterns. One float64 operation followed
by `FloatFormat.round` equals the narrow operation. Call these with 64-bit types available.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.quant.array_types import Array, ArrayLike, as_array


def get_bits(x: ArrayLike) -> jax.Array:
    """Returns the bit patterns of the floats `x`, as signed integers of the same width."""
    integer_type = np.dtype(f"i{as_array(x).dtype.itemsize}")
    return lax.bitcast_convert_type(lax.stop_gradient(x), integer_type)


def get_magnitude_bits(x: ArrayLike) -> jax.Array:
    """Returns the bit patterns of `abs(x)`, which are ordered as the values are."""
    bits = get_bits(x)
    return bits & np.iinfo(bits.dtype).max


def is_nan(x: ArrayLike) -> jax.Array:
    """Returns where `x` is NaN, by its bit pattern."""
    infinity = np.array(np.inf, as_array(x).dtype)
    return get_magnitude_bits(x) > get_bits(infinity)


class FloatFormat(NamedTuple):
    """The number format of a floating-point unit.

    Attributes:
        dtype: float32 or float16.
        flushes_subnormals: Whether subnormal operands and results become a zero of their sign.
    """

    dtype: type[np.floating]
    flushes_subnormals: bool = False

    @property
    def smallest_normal(self) -> float:
        """The smallest positive normal number."""
        return 2.0 ** np.finfo(self.dtype).minexp

    @property
    def subnormal_spacing(self) -> float:
        """The distance between consecutive subnormal numbers."""
        return self.smallest_normal * 2.0 ** -np.finfo(self.dtype).nmant

    def round_constant(self, value: float) -> float:
        """Returns the number of this format nearest to `value`."""
        return float(self.dtype(value))

    def widen(self, x: Array) -> jax.Array:
        """Converts `x` from this format to float64, with no gradient."""
        spacing = 0.0 if self.flushes_subnormals else self.subnormal_spacing
        subnormal = get_magnitude_bits(x).astype(np.float64) * spacing
        subnormal = jnp.where(get_bits(x) < 0, -subnormal, subnormal)
        normal = lax.stop_gradient(x).astype(np.float32).astype(np.float64)
        is_subnormal = get_magnitude_bits(x) < 2 ** np.finfo(self.dtype).nmant
        return jnp.where(is_subnormal, subnormal, normal)

    def round_normal(self, x: Array) -> jax.Array:
        """Rounds as `round` does, more cheaply, an `x` that is zero or cannot be subnormal."""
        info = np.finfo(self.dtype)
        return lax.reduce_precision(x, info.nexp, info.nmant)

    def round(self, x: Array) -> jax.Array:
        """Rounds float64 `x` to this format's precision, ties to even. As on Arm, flushing precedes rounding."""
        if self.flushes_subnormals:
            subnormal = jnp.copysign(0.0, x)
        else:
            subnormal = jnp.round(x * (1 / self.subnormal_spacing)) * self.subnormal_spacing
        return jnp.where(jnp.abs(x) < self.smallest_normal, subnormal, self.round_normal(x))

    def narrow(self, x: Array) -> jax.Array:
        """Rounds float64 `x` as `round` does, and converts it to `dtype`."""
        normal_bits = get_bits(self.round_normal(x).astype(np.float32).astype(self.dtype))
        sign_bit = np.iinfo(normal_bits.dtype).min
        inverse_spacing = 0.0 if self.flushes_subnormals else 1 / self.subnormal_spacing
        significand = jnp.round(jnp.abs(x) * inverse_spacing).astype(np.int32).astype(normal_bits.dtype)
        subnormal_bits = jnp.where(jnp.signbit(x), significand | sign_bit, significand)
        bits = jnp.where(jnp.abs(x) < self.smallest_normal, subnormal_bits, normal_bits)
        return lax.bitcast_convert_type(bits, self.dtype)
