"""Building blocks for `Operator.min_scale`: the smallest output scale that the device computes without overflow."""

import math
from typing import Any

from heliajax.errors import HeliajaxError, require
from heliajax.ops.registry import OPERATORS
from heliajax.quant import QArray
from heliajax.quant.array_types import Array

MAX_UNCLAMPED = 2.0**29
"""The bound on the magnitude of a requantized value before the clamp."""

MAX_GAIN = 2.0**12
"""The largest ratio of input scale to output scale. It keeps an int16 value below `MAX_UNCLAMPED`."""


def compute_min_scale(op: str, *operands: Any, **attributes: Any) -> Array | float:
    """Returns the smallest output scale for a call of `op`. Raises if the shapes let an accumulator overflow."""
    min_scale = OPERATORS[op].min_scale
    if min_scale is None:
        raise HeliajaxError(f"{op} has no output scale to choose; call it directly, without a range")
    return min_scale(*operands, **attributes)


def require_summable(count: int, largest: int) -> None:
    """Raises unless `count` terms of magnitude `largest` fit the device's 32-bit accumulator."""
    max_count = (2**31 - 1) // largest
    message = f"the layer sums {count} values, and over {max_count} could overflow; reduce in two steps"
    require(count <= max_count, message)


def get_max_magnitude(x: QArray) -> int:
    """Returns the largest distance between a quantized value and the zero point."""
    return 255 if x.bits == 8 else 2**15


def compute_requantize_min_scale(*operands: object, **_: object) -> Array:
    """Returns the smallest scale that the first quantized operand can be requantized to."""
    x = next(operand for operand in operands if isinstance(operand, QArray))
    return x.scale / MAX_GAIN


def compute_product_min_scale(a: QArray, b: QArray, **_: object) -> Array:
    """Returns the smallest output scale for one product of an element of `a` and an element of `b`."""
    product_bits = math.ceil(2 * math.log2(get_max_magnitude(a)))
    return a.scale * b.scale * (2**product_bits / MAX_UNCLAMPED)
