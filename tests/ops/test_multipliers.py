"""Inputs for which float32 and float64 multipliers give different results.

The expected values are those of TFLite Micro of 2026-10-09 (float32) and of 2026-10-23 (float64)."""

import numpy as np
import pytest

import heliajax as hj
from heliajax import Grid, Target
from tests.support.graphs import Builder

# Operator, bits, attributes, input scale, output scale, input code, float32 result, float64 result.
CASES = [
    ("relu", 16, {}, 0.00061, 0.000791, 14970, 11544, 11545),
    ("abs", 16, {}, 0.000677, 0.000766, -26952, 23820, 23821),
    ("leaky_relu", 16, {"alpha": 0.3}, 0.000339, 0.000706, -25084, -3613, -3614),
    ("rsqrt", 16, {}, 0.000219, 0.000675, 5074, 1405, 1406),
    ("hard_swish", 8, {}, 0.03197, 0.02853, 112, 126, 125),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_multiplier_precision_changes_result_by_one_lsb(case):
    op, bits, attributes, input_scale, output_scale, code, float32_result, float64_result = case
    builder = Builder()
    operand = builder.add_input((1,), Grid.of(input_scale, 0, bits))
    builder.add_call(op, operand, out=Grid.of(output_scale, 0, bits), **attributes)
    x = np.array([code], f"int{bits}")
    assert hj.Model(builder.build_graph(), Target(multipliers="float32"))(x).item() == float32_result
    assert hj.Model(builder.build_graph(), Target(multipliers="float64"))(x).item() == float64_result
