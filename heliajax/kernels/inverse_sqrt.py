"""The fixed-point inverse square root, and the TFLite Micro reference kernels that use it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.lowering import hoist_loop_invariants
from heliajax.quant.array_types import Array
from heliajax.quant.fixed_point import (
    INT32_MAX,
    divide_by_power_of_two,
    doubling_high_mult,
    mult_by_power_of_two,
    requantize,
)
from heliajax.quant.target import Target
from heliajax.quant.tracing import enable_x64

INVERSE_SQRT_FRACTION_BITS = 20
"""The number of fractional bits in the table of `get_inverse_sqrt_table`."""

_ONE_Q3_28 = 2**28
_THREE_HALVES_Q3_28 = 3 << 27
_SQRT_HALF_Q0_31 = round(2**30.5)


def compute_inverse_sqrt_multiplier(x: Array) -> tuple[jax.Array, jax.Array]:
    """Returns the Q0.31 multiplier and the shift of `1 / sqrt(x)`, for int32 `x >= 0`. 0 is treated as 1.

    `x` is normalized to [2**27, 2**29) by a power of 4. Five Newton iterations in Q3.28 follow, starting from 1.
    """
    bit_pair_count = (lax.clz(x) - 1) // 2 - 1
    normalized = jnp.where(bit_pair_count < 0, x >> 2, x << (2 * jnp.maximum(bit_pair_count, 0)))
    half_input = divide_by_power_of_two(normalized >> 1, 1)

    def refine_estimate(_: jax.Array, estimate: jax.Array) -> jax.Array:
        square = doubling_high_mult(estimate, estimate)
        cube = mult_by_power_of_two(doubling_high_mult(square, estimate), 6)
        refined_q6_25 = doubling_high_mult(_THREE_HALVES_Q3_28, estimate) - doubling_high_mult(half_input, cube)
        return mult_by_power_of_two(refined_q6_25, 3)

    estimate = lax.fori_loop(0, 5, refine_estimate, jnp.full_like(x, _ONE_Q3_28))
    inverse_sqrt = doubling_high_mult(estimate, _SQRT_HALF_Q0_31)
    shift = bit_pair_count - 11
    multiplier = jnp.where(x <= 1, INT32_MAX, inverse_sqrt << jnp.maximum(shift, 0))
    return multiplier, jnp.where(x <= 1, 0, jnp.minimum(shift, 0))


@functools.cache
def get_inverse_sqrt_table(target: Target) -> np.ndarray:
    """Returns the table of `2**20 / sqrt(i)` for each `i` below 2**15, rounded as the device rounds it."""

    def compute_table() -> jax.Array:
        multiplier, shift = compute_inverse_sqrt_multiplier(jnp.arange(2**15, dtype=np.int32))
        return requantize(1, multiplier, shift + INVERSE_SQRT_FRACTION_BITS, target=target)

    # Compiled explicitly, so that the table is concrete even under a trace.
    return np.asarray(jax.jit(enable_x64(compute_table)).lower().compile()())


def l2_normalize(x: Array, target: Target) -> jax.Array:
    """Divides int32 `x`, whose zero point is 0, by the L2 norm of its last axis. The result is unclamped Q0.7."""
    sum_of_squares = (x * x).sum(-1, dtype=np.int32, keepdims=True)
    multiplier, shift = hoist_loop_invariants(*compute_inverse_sqrt_multiplier(sum_of_squares))
    return requantize(x, multiplier, shift + 7, target=target)
