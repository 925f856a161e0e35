"""Helpers for the `prepare` functions: from ratios of scales to the kernels' multipliers and shifts."""

import numpy as np

from heliajax.kernels.accumulate import Requantizer
from heliajax.ops.registry import Prepared
from heliajax.quant import Grid, QArray, Target, quantize_multiplier
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.scales import convert_to_float64, divide_float64, round_intermediate


def make_requantizer(real_multiplier: ArrayLike, target: Target, offset: ArrayLike = 0) -> Requantizer:
    """Returns the requantizer that multiplies by the float64 `real_multiplier` and then adds `offset`."""
    multiplier, shift = quantize_multiplier(real_multiplier, target=target)
    return Requantizer(multiplier, shift, offset, target)


def prepare_output(real_multiplier: ArrayLike, out: Grid, target: Target) -> Prepared:
    """Returns the parameters of an operator whose only requantizer, `"output"`, produces values at `out`."""
    return Prepared({"output": make_requantizer(real_multiplier, target, out.zero_point)})


def compute_product_ratio(a_scale: ArrayLike, b_scale: ArrayLike, out_scale: ArrayLike, target: Target) -> Array:
    """Returns `a_scale * b_scale / out_scale`. With `multipliers="float32"` the product is rounded to float32."""
    product = round_intermediate(convert_to_float64(a_scale) * convert_to_float64(b_scale), target)
    return divide_float64(product, out_scale)


def subtract_zero_point(x: QArray) -> Array:
    """Returns the quantized values minus the zero point, as int32."""
    return x.codes.astype(np.int32) - x.zero_point
