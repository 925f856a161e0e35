"""Constant masks, composed from the device's minimum and maximum."""

import math
from dataclasses import replace

import jax
import numpy as np

from heliajax import ops
from heliajax.graph.float_operators import SATURATING_VALUE
from heliajax.nn.basic import quantize_constant
from heliajax.nn.probabilities import softmax
from heliajax.nn.quantizers import compute_activation_grid
from heliajax.quant import QArray
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.scales import convert_to_float64

# By bit width, the logarithm of how much less all masked logits of a row weigh together than the lowest possible one.
# For int8, a larger margin would cost more in resolution than it gains.
_LOG_MARGINS = {8: 3, 16: 9}


def _limit_masked(x: QArray, mask: Array, limit: float, sign: int = -1) -> QArray:
    """Returns `x` where the constant `mask` is true, and elsewhere its minimum (`sign=1`: maximum) with `limit`."""
    limits = np.where(mask, np.float32(-sign * SATURATING_VALUE), np.float32(limit))
    quantized_limits = quantize_constant(limits, x.grid, x.target, x.exact)
    extremum = ops.minimum if sign < 0 else ops.maximum
    return extremum(x, replace(quantized_limits, values=None if x.exact else limits))


def saturate_masked(x: QArray, mask: Array, *, sign: int) -> QArray:
    """Returns `x` where the constant `mask` is true, and elsewhere the lowest (`sign=-1`) or highest value."""
    return _limit_masked(x, mask, sign * SATURATING_VALUE, sign)


def get_representable_bounds(x: QArray) -> Array:
    """Returns the lowest and the highest real value that `x` can hold."""
    return x.grid.dequantize(np.array([x.grid.low, x.grid.high], np.int32))


def compute_masked_softmax(
    scores: QArray, mask: Array, *, beta: float = 1.0, masked_logit: ArrayLike | None = None
) -> QArray:
    """Computes the softmax of `beta * scores` over the elements of the last axis where the constant `mask` is true.

    The other elements have probability 0, and their scores affect no output. They enter the device's softmax as
    `masked_logit`, to which the range is extended. By default, that is just low enough for the bit width.
    """
    low, high = get_representable_bounds(scores)
    if masked_logit is None:
        with jax.enable_x64(True):
            masked_logit = convert_to_float64(low) - (math.log(scores.shape[-1]) + _LOG_MARGINS[scores.bits]) / beta
            masked_logit = masked_logit.astype(np.float32)
    extended_grid = compute_activation_grid(masked_logit, high, 0.0, scores.bits)
    logits = saturate_masked(ops.requantize(scores, out=extended_grid), mask, sign=-1)
    return _limit_masked(softmax(logits, beta=beta), mask, 0)
