"""The straight-through estimator and the saturation mask, by which integers get a gradient."""

import jax
import jax.numpy as jnp

from heliajax.quant.array_types import Array


@jax.custom_jvp
def straight_through(exact: Array, twin: Array) -> Array:
    """Returns the float array `exact` with the tangent of `twin`, its differentiable surrogate.

    Both have the same shape and type. XLA removes the computation of `twin` from the forward pass.
    """
    return exact


@straight_through.defjvp
def _straight_through_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    _, surrogate_tangent = tangents
    return straight_through(*primals), surrogate_tangent


def find_unsaturated(clamped: Array, unclamped: Array) -> Array:
    """Returns the saturation mask: true where a clamp left the integer unchanged, even at the end of the range."""
    return clamped == unclamped


def mask_surrogate(is_unsaturated: Array, surrogate: Array) -> jax.Array:
    """Returns `surrogate` where `is_unsaturated` holds, and a constant, which has no gradient, elsewhere."""
    return jnp.where(is_unsaturated, surrogate, 0)
