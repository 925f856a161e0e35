"""Builds a quantized result from integers and attaches the gradient of its float surrogate.

A result carries float `values` if an operand does. If an operand is not `exact` (float mode), the result
is the float function's, and its integers are rounded from that.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels import lowering
from heliajax.ops.activation import compute_activation_limits
from heliajax.quant import Grid, QArray, Target, straight_through
from heliajax.quant.array_types import Array
from heliajax.quant.gradients import find_unsaturated, mask_surrogate


def get_codes(x: Any) -> Any:
    """Returns the quantized values of a `QArray`, and any other operand unchanged."""
    return x.codes if isinstance(x, QArray) else x


def get_dequantized(x: Any) -> Any:
    """Returns the dequantized values of a `QArray` with their gradient, and any other operand unchanged.

    The floats are recomputed from the integers, so that `jax.checkpoint` saves integers for the backward pass.
    """
    if not isinstance(x, QArray):
        return x
    if x.exact and x.values is not None:
        return straight_through(x.grid.dequantize(x.codes), x.values)
    return x.real


def is_differentiable(operands: tuple) -> bool:
    """Returns whether any operand carries float values."""
    return any(isinstance(x, QArray) and x.values is not None for x in operands)


def is_float_mode(operands: tuple) -> bool:
    """Returns whether any operand has quantization disabled."""
    return any(isinstance(x, QArray) and not x.exact for x in operands)


def evaluate_surrogate(surrogate: Callable[..., Any], operands: tuple, attributes: dict[str, Any]) -> Any:
    """Applies `surrogate` to the dequantized operands. The backward pass saves integers, a quarter of the memory."""

    def apply_surrogate(*operands: Any) -> Any:
        return surrogate(*map(get_dequantized, operands), **attributes)

    return jax.checkpoint(apply_surrogate, prevent_cse=True)(*operands)


def make_float_mode_result(values: Array, out: Grid, target: Target) -> QArray:
    """Returns the float-mode result that holds `values` without rounding them."""
    return QArray(out.quantize(values), out, values, target, exact=False)


def clamp_to_activation_range(
    unclamped: Array, out: Grid, activation: str | None, target: Target
) -> tuple[Array, Array]:
    """Clamps int32 `unclamped` to the activation range. Returns the result and a mask of the unchanged elements."""
    low, high = lowering.hoist_loop_invariants(*compute_activation_limits(out, activation, target))
    codes = jnp.minimum(jnp.maximum(unclamped, low), high)
    return lowering.materialize_rows(codes.astype(out.dtype)), find_unsaturated(codes, unclamped)


def attach_gradient(codes: Array, is_unchanged: Array, out: Grid, surrogate: Array, target: Target) -> QArray:
    """Returns `codes` with the tangent of `surrogate` where `is_unchanged` holds, and a zero tangent elsewhere.

    A learned output scale gets the gradient of Learned Step Size Quantization: the rounding error in LSBs
    inside the range, and the quantized value outside it.
    """
    scale, zero_point = out.along(codes.ndim)
    in_range = mask_surrogate(is_unchanged, surrogate)
    centered = codes.astype(np.float32) - zero_point.astype(np.float32)
    scale_gradient = lax.stop_gradient(centered - in_range / scale)
    values = straight_through(out.dequantize(codes), in_range + scale * scale_gradient)
    return QArray(codes, out, values, target)


def clamp_and_attach_gradient(
    unclamped: Array, out: Grid, activation: str | None, surrogate: Array | None, target: Target
) -> QArray:
    """Clamps int32 `unclamped` to the activation range. Unclamped elements get the tangent of `surrogate`, if any."""
    codes, is_unchanged = clamp_to_activation_range(unclamped, out, activation, target)
    if surrogate is None:
        return QArray(codes, out, None, target)
    surrogate, codes, is_unchanged = lowering.materialize_residual(surrogate, codes, is_unchanged)
    return attach_gradient(codes, is_unchanged, out, surrogate, target)
