"""Rules that turn a constant mask into an operator, so that its fill value takes no part in any range."""

from typing import NamedTuple

import numpy as np

from heliajax.graph.float_operators import SATURATING_VALUE
from heliajax.graph.passes.folding import LAYOUT_OPERATORS, apply_layout, get_scale_and_shift
from heliajax.graph.passes.max_subtraction import find_row_maximum
from heliajax.graph.passes.rewriting import IsShared
from heliajax.graph.value import (
    Value,
    make_affine,
    make_broadcast,
    make_constant,
    make_elementwise,
    make_pad,
    unbroadcast_constant,
)

# How far an addend must lie below the others to count as a mask. Attention scores are of order 1, whereas the bias of
# another layer may cancel a large input.
_MIN_ATTENTION_MASK_DISTANCE = 100
_MIN_MASK_DISTANCE = 1e4

# A float32 addend of this magnitude absorbs any logit.
_MIN_ABSORBING_ADDEND = 2.0**28

# The sign of the value that each operator ignores.
_NEUTRAL_SIGNS = {"reduce_max": -1, "argmax": -1, "max_pool_2d": -1, "reduce_min": 1, "argmin": 1}


def convert_constant_select(y: Value, is_shared: IsShared) -> Value | None:
    """Turns a choice between two operands under a constant condition into products with masks."""
    if y.op not in ("select_n", "select") or len(y.args) != 3 or not y.args[0].constant:
        return None
    condition = y.args[0].array.astype(bool)
    # JAX lists the operand for false first, and TFLite that for true.
    masks = (~condition, condition) if y.op == "select_n" else (condition, ~condition)
    cases = list(zip(masks, y.args[1:], strict=True))
    shift = sum(np.where(mask, x.array, 0.0) for mask, x in cases if x.constant)
    terms = [make_affine(make_broadcast(x, y.shape), mask, shift) for mask, x in cases if not x.constant]
    return terms[0] if len(terms) == 1 else make_elementwise("add", *terms)


class _Terms(NamedTuple):
    """A value as `scale * operand + shift`, where all three have one shape and `shift` is finite."""

    operand: Value
    scale: np.ndarray
    shift: np.ndarray
    is_attention: bool


def _collect_terms(x: Value) -> _Terms:
    """Collects the constant factors and addends that lead to `x`, through layout changes and pads."""
    if x.op not in ("affine", "padv2", *LAYOUT_OPERATORS) or not all(other.constant for other in x.args[1:]):
        return _Terms(x, np.ones(x.shape), np.zeros(x.shape), x.op == "batch_matmul")
    operand, scale, shift, is_attention = _collect_terms(x.args[0])
    if x.op == "affine":
        outer_scale, outer_shift = get_scale_and_shift(x)
        scale, shift = scale * outer_scale, shift * outer_scale + outer_shift
    elif x.op == "padv2":
        margins = x.attributes["margins"]
        operand = make_pad(operand, margins)
        scale = np.pad(scale, margins, "edge")
        shift = np.pad(shift, margins, constant_values=x.args[1].array.item())
    else:
        operand = apply_layout(x, operand)
        scale, shift = (apply_layout(x, make_constant(array)).array for array in (scale, shift))
    return _Terms(operand, scale, shift.clip(-SATURATING_VALUE, SATURATING_VALUE), is_attention)


def _make_masked_operands(terms: _Terms, mask: np.ndarray) -> tuple[Value, Value]:
    """Returns the value of `terms` with harmless constants where `mask` is false, and the mask as a constant."""
    scale, shift = (np.where(mask, array, array[mask][0]) for array in (terms.scale, terms.shift))
    return make_affine(terms.operand, scale, shift), make_constant(unbroadcast_constant(mask, mask.ndim).astype(bool))


def _extract_softmax_mask(y: Value) -> Value | None:
    logits = y.args[0].args[0] if find_row_maximum(y.args[0]) else y.args[0]
    terms = _collect_terms(logits)
    distance = _MIN_ATTENTION_MASK_DISTANCE if terms.is_attention else _MIN_MASK_DISTANCE
    distance /= y.attributes.get("beta", 1.0)
    if terms.shift.min() > -distance:
        return None
    # A row that is masked throughout keeps all its elements, as it does in the source.
    row_maxima = terms.shift.max(-1, keepdims=True)
    scale = np.where(row_maxima < -_MIN_ABSORBING_ADDEND, 0, terms.scale)
    shift = terms.shift - np.where(row_maxima > -distance, 0, row_maxima)
    mask = terms.shift > row_maxima - distance
    mask |= terms.shift == row_maxima
    operands = _make_masked_operands(terms._replace(scale=scale, shift=shift), mask)
    return Value("masked_softmax", operands, y.shape, dict(y.attributes), name=y.name or "softmax")


def _extract_extremum_mask(y: Value) -> Value | None:
    x = y.args[0]
    while x.op in LAYOUT_OPERATORS:
        x = x.args[0]
    # A pad saturates without an operator.
    if x.op != "affine":
        return None
    sign = _NEUTRAL_SIGNS[y.op]
    terms = _collect_terms(y.args[0])
    mask = sign * terms.shift < _MIN_MASK_DISTANCE
    if mask.all() or not mask.any():
        return None
    return y.copy_with(make_elementwise("mask", *_make_masked_operands(terms, mask), sign=sign))


def extract_mask(y: Value, is_shared: IsShared) -> Value | None:
    """Replaces the large constants that hide elements from a softmax, a maximum or a minimum by a mask operand."""
    if y.op == "softmax":
        return _extract_softmax_mask(y)
    return _extract_extremum_mask(y) if y.op in _NEUTRAL_SIGNS else None
