"""The activations that the device fuses into an operator, as a clamp of its output."""

import jax.numpy as jnp
import numpy as np

from heliajax.errors import require_choice
from heliajax.quant import Grid, Target
from heliajax.quant.array_types import Array
from heliajax.quant.scales import divide_float64
from heliajax.quant.tracing import enable_x64, get_array_namespace

ACTIVATIONS: dict[str | None, tuple[float, float]] = {
    None: (-np.inf, np.inf),
    "relu": (0.0, np.inf),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
}
"""The real interval to which each fused activation clamps."""


def _get_real_limits(activation: str | None) -> tuple[float, float]:
    require_choice("activation", activation, ACTIVATIONS)
    return ACTIVATIONS[activation]


@enable_x64
def _round_limit_in_float64(limit: float, out: Grid) -> Array:
    """Returns the unclamped int32 value of a real `limit`, from a float64 quotient with ties to even."""
    return divide_float64(limit, out.scale).clip(-(2**30), 2**30).round().astype(np.int32) + out.zero_point


def _quantize_limit(limit: float, out: Grid, type_limit: int, target: Target) -> Array:
    if not np.isfinite(limit):
        return np.asarray(type_limit, np.int32)
    is_precomputed = target.variants.precomputes_in_float64
    unclamped = _round_limit_in_float64(limit, out) if is_precomputed else out.nearest(np.float32(limit))
    return get_array_namespace(out).clip(unclamped, out.low, out.high)


def compute_activation_limits(out: Grid, activation: str | None, target: Target) -> tuple[Array, Array]:
    """Returns the lowest and highest output value as int32: the kernels' `activation_min` and `activation_max`."""
    low, high = _get_real_limits(activation)
    return _quantize_limit(low, out, out.low, target), _quantize_limit(high, out, out.high, target)


def apply_activation(values: Array, activation: str | None) -> Array:
    """Applies a fused activation to floats."""
    low, high = _get_real_limits(activation)
    if activation is None:
        return values
    return jnp.where(values <= low, low, jnp.where(values >= high, high, values))
