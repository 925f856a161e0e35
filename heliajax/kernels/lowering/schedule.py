"""The order of operations in a training step on the CPU, where lower peak memory means higher speed.

XLA's scheduler follows data dependencies only. Without extra ones it keeps each layer's accumulators until the
backward pass, and each layer's cotangent until the optimizer reads the weight gradient.
"""

from typing import Any

import jax
import numpy as np
from jax import lax

from heliajax.kernels.lowering import layout
from heliajax.kernels.lowering.layout import add_barrier
from heliajax.quant.array_types import Array


def _bitcast_to_integer(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.int32) if x.dtype == np.float32 else x


def add_control_dependency(predecessor: Array, x: Array) -> Array:
    """Returns `x` bit for bit, available only after `predecessor`. Both are float32 or integers."""
    if not layout.is_cpu_backend() or not predecessor.size:
        return x
    first_element = _bitcast_to_integer(predecessor[(0,) * predecessor.ndim])
    opaque_zero = first_element.astype(np.int32) & add_barrier(np.int32(0))
    bits = _bitcast_to_integer(x)
    return lax.bitcast_convert_type(bits | add_barrier(opaque_zero).astype(bits.dtype), x.dtype)


@jax.custom_jvp
def materialize_residual(surrogate: Array, codes: Array, residual: Array) -> tuple[Array, Array, Array]:
    """Returns its arguments. If `surrogate` is differentiated, `residual` is computed before anything reads `codes`."""
    return surrogate, codes, residual


@materialize_residual.defjvp
def _materialize_residual_jvp(primals: tuple[Array, Array, Array], tangents: tuple) -> tuple[Any, Any]:
    surrogate, codes, residual = primals
    residual = add_barrier(residual)
    codes = add_barrier(add_control_dependency(residual, codes))
    return materialize_residual(surrogate, codes, residual), tangents
