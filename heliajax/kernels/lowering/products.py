"""Matrix products as int8 dots, which both CPUs and tensor cores compute fast."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.lowering.layout import add_barrier, map_flattened_rows, materialize, materialize_transpose
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.tracing import get_array_namespace, is_concrete

MAX_INT32_TERMS = 2**17 - 1
"""A sum of this many products of two int8 values cannot overflow int32."""


def get_accumulator_dtype(use_int64: bool) -> type[np.integer]:
    """Returns the type of the accumulators."""
    return np.int64 if use_int64 else np.int32


def _split_bytes(x: Array) -> list[tuple[Array, int]]:
    """Returns int8 byte planes with their left shifts. The planes of an int16 array sum to `x - 128`."""
    if x.dtype == np.int8:
        return [(x, 0)]
    x = materialize(x)
    return [((x >> 8).astype(np.int8), 8), ((x ^ 128).astype(np.int8), 0)]


def _get_plane_bias(x: Array) -> int:
    """Returns `x` minus the sum of its byte planes."""
    return 128 if x.dtype == np.int16 else 0


def multiply_byte_planes(
    multiply: Callable[[Array, Array], jax.Array], lhs: Array, rhs: Array, use_int64: bool
) -> jax.Array:
    """Extends a bilinear int8 function, `multiply`, to int16 operands by summing over their byte planes."""
    terms = [
        multiply(lhs_plane, rhs_plane).astype(get_accumulator_dtype(use_int64)) << (lhs_shift + rhs_shift)
        for (lhs_plane, lhs_shift), (rhs_plane, rhs_shift) in itertools.product(_split_bytes(lhs), _split_bytes(rhs))
    ]
    return sum(terms[1:], terms[0])


def _widen(x: ArrayLike, use_int64: bool) -> Array:
    return get_array_namespace(x).asarray(x).astype(get_accumulator_dtype(use_int64))


def compute_plane_offset(x: Array, offset: ArrayLike, use_int64: bool) -> Array:
    """Returns what to add to the sum of the byte planes of `x` to get `x + offset`."""
    return _widen(offset, use_int64) + _get_plane_bias(x)


def sum_weights(weights: Array, axis: int | tuple[int, ...], use_int64: bool) -> Array:
    """Sums `weights` over `axis`, while tracing if they are concrete."""
    return get_array_namespace(weights).asarray(weights).sum(axis, dtype=get_accumulator_dtype(use_int64))


def dot(lhs: Array, rhs: Array) -> jax.Array:
    """Returns `lhs @ rhs.mT`, in int32 for int8 operands."""
    dtype = np.int32 if lhs.dtype == np.int8 else lhs.dtype
    if rhs.ndim > 2:
        return jnp.matmul(lhs, materialize_transpose(rhs), preferred_element_type=dtype)
    rows = lhs.reshape(math.prod(lhs.shape[:-1]), lhs.shape[-1])
    if is_concrete(rhs):
        # XLA splits the dot of a concatenation and a constant into one dot per part. Each writes int32 accumulators,
        # and in JAX 0.12.2 an int8 part of two columns fails to compile for the CPU.
        rows = add_barrier(rows)
    columns = materialize_transpose(rhs) if len(rows) >= 16 else rhs.T
    return lax.dot(rows, columns, preferred_element_type=dtype).reshape(*lhs.shape[:-1], len(rhs))


def matmul(
    lhs: Array, rhs: Array, lhs_offset: ArrayLike = 0, rhs_offset: ArrayLike = 0, *, use_int64: bool = False
) -> jax.Array:
    """Returns `(lhs + lhs_offset) @ (rhs + rhs_offset).mT` for int8 or int16 `(..., M, K)` and `(..., N, K)`.

    Each offset multiplies the row sums of the other operand, so the dot itself stays in int8.
    """
    depth = lhs.shape[-1]
    if use_int64 and depth > MAX_INT32_TERMS:
        first, second = (
            matmul(lhs[..., half], rhs[..., half], lhs_offset, rhs_offset, use_int64=True)
            for half in (slice(None, depth // 2), slice(depth // 2, None))
        )
        return first + second

    lhs_plane_offset = compute_plane_offset(lhs, lhs_offset, use_int64)
    rhs_plane_offset = compute_plane_offset(rhs, rhs_offset, use_int64)
    rhs_sums = sum_weights(rhs, -1, use_int64) + depth * _widen(rhs_offset, use_int64)
    accumulators = multiply_byte_planes(dot, lhs, rhs, use_int64)
    if rhs.ndim == 2:
        accumulators = map_flattened_rows(jnp.add, accumulators, lhs_plane_offset * rhs_sums)
    else:
        accumulators += lhs_plane_offset * rhs_sums[..., None, :]
    if is_concrete(rhs_plane_offset) and rhs_plane_offset == 0:
        return accumulators
    lhs_plane_sums = sum_weights(lhs, -1, use_int64) - depth * _get_plane_bias(lhs)
    return accumulators + rhs_plane_offset * lhs_plane_sums[..., None]
