"""SVDF: a filter over features, then one over time. A call is one time step, and the state is explicit.

As in the C function, and unlike in every other kernel, `input_offset` is the zero point itself, not its negative.
"""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.kernels.accumulate import (
    LIMIT_S8,
    LIMIT_S16,
    OUTPUT_OFFSET,
    Requantizer,
    clamp_activation,
    compute_accumulator_bound,
)
from heliajax.kernels.fully_connected import accumulate_matmul
from heliajax.quant.argument_checks import INT8, INT16, INT32, MULTIPLIER, SHIFT, device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.target import DEFAULT_TARGET, Target

_SHARED_SPECS = {
    **dict.fromkeys(("input", "weights_feature"), INT8),
    **dict.fromkeys(("input_multiplier", "output_multiplier"), MULTIPLIER),
    **dict.fromkeys(("input_shift", "output_shift"), SHIFT),
    **dict.fromkeys(("input_offset", "output_offset"), OUTPUT_OFFSET),
    **dict.fromkeys(("output_activation_min", "output_activation_max"), LIMIT_S8),
    "bias": INT32,
}


def compute_features(x: Array, weights: Array, zero_point: ArrayLike, requantizer: Requantizer) -> jax.Array:
    """Returns each filter's new state entry as unclamped int32 `[N, F]`, from `x[N, K]` and `weights[F, K]`."""
    accumulators = accumulate_matmul(x, weights, -as_array(zero_point))
    return requantizer(accumulators, None, compute_accumulator_bound(x, weights.shape[-1]))


def append_to_state(state: Array, entry: Array) -> jax.Array:
    """Drops the oldest time step of `state[N, F, T]`, and appends `entry[N, F]` as the newest."""
    require(
        state.shape[:-1] == entry.shape,
        f"the state has shape {state.shape}; it must be (batch, filters, memory) with (batch, filters) = {entry.shape}",
    )
    return jnp.concatenate([state[..., 1:], entry[..., None]], axis=-1)


def accumulate_over_time(state: Array, weights: Array, rank: int) -> Array:
    """Sums `state * weights` over time and over each group of `rank` filters. Integer sums wrap at 32 bits."""
    require(
        weights.shape == state.shape[-2:],
        f"weights_time has shape {weights.shape}; the state needs (filters, memory) = {state.shape[-2:]}",
    )
    filter_count, memory_size = weights.shape
    require(rank > 0 and filter_count % rank == 0, f"rank is {rank}; it must divide the {filter_count} filters")
    dtype = np.int32 if state.dtype.kind == "i" else state.dtype
    products = state.astype(dtype) * weights.astype(dtype)
    per_unit = products.reshape(*state.shape[:-2], filter_count // rank, rank * memory_size)
    return per_unit.sum(-1, dtype=dtype)


@device_function(
    **_SHARED_SPECS, state=INT8, weights_time=INT8, input_activation_min=LIMIT_S8, input_activation_max=LIMIT_S8
)
def svdf_s8(
    input: Array,
    state: Array,
    weights_feature: Array,
    weights_time: Array,
    bias: Array | None = None,
    *,
    rank: int,
    input_multiplier: ArrayLike,
    input_shift: ArrayLike,
    output_multiplier: ArrayLike,
    output_shift: ArrayLike,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    input_activation_min: ArrayLike = -128,
    input_activation_max: ArrayLike = 127,
    output_activation_min: ArrayLike = -128,
    output_activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> tuple[jax.Array, jax.Array]:
    """Returns the int8 output `[N, F / rank]` and the next int8 state, from `input[N, K]` and `state[N, F, T]`.

    The weights are `weights_feature[F, K]` and `weights_time[F, T]`, and the bias is int32 `[F / rank]`.
    """
    entry = compute_features(
        input, weights_feature, input_offset, Requantizer(input_multiplier, input_shift, 0, target)
    )
    next_state = append_to_state(state, clamp_activation(entry, input_activation_min, input_activation_max, np.int8))
    accumulators = accumulate_over_time(next_state, weights_time, rank)
    unclamped = Requantizer(output_multiplier, output_shift, output_offset, target)(accumulators, bias)
    return clamp_activation(unclamped, output_activation_min, output_activation_max, np.int8), next_state


@device_function(
    **_SHARED_SPECS, state=INT16, weights_time=INT16, input_activation_min=LIMIT_S16, input_activation_max=LIMIT_S16
)
def svdf_state_s16_s8(
    input: Array,
    state: Array,
    weights_feature: Array,
    weights_time: Array,
    bias: Array | None = None,
    *,
    rank: int,
    input_multiplier: ArrayLike,
    input_shift: ArrayLike,
    output_multiplier: ArrayLike,
    output_shift: ArrayLike,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    input_activation_min: ArrayLike = -32768,
    input_activation_max: ArrayLike = 32767,
    output_activation_min: ArrayLike = -128,
    output_activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> tuple[jax.Array, jax.Array]:
    """Computes `svdf_s8` with an int16 state and int16 `weights_time`."""
    entry = compute_features(
        input, weights_feature, input_offset, Requantizer(input_multiplier, input_shift, 0, target)
    )
    next_state = append_to_state(state, clamp_activation(entry, input_activation_min, input_activation_max, np.int16))
    accumulators = accumulate_over_time(next_state, weights_time, rank)
    unclamped = Requantizer(output_multiplier, output_shift, output_offset, target)(accumulators, bias)
    return clamp_activation(unclamped, output_activation_min, output_activation_max, np.int8), next_state
