"""Ties and special values, where tools commonly differ from the runtime."""

import numpy as np
import pytest

import heliajax as hj
from heliajax import Grid, Target, ops
from tests.support.calls import make_qarray
from tests.support.graphs import REFERENCE, Builder
from tests.support.tflite_micro import assert_same, run_tflite_micro


def test_quantize_divides_in_float32_and_rounds_ties_away_from_zero():
    x = np.float32([0.65, 1.05, 0.25, -0.25, 0.05])
    assert ops.quantize(x, out=Grid.of(0.1), target=REFERENCE).codes.tolist() == [6, 10, 3, -3, 1]


@pytest.mark.parametrize("bits", [8, 16])
def test_quantize_matches_micro_around_every_tie(bits):
    builder = Builder()
    grid = Grid.of(0.0371, -9 if bits == 8 else 0, bits)
    ties = ((np.arange(grid.low - 20, grid.high + 20) + 0.5) * grid.scale).astype(np.float32)
    above = np.nextafter(ties, np.float32(np.inf))
    below = np.nextafter(ties, np.float32(-np.inf))
    x = np.stack([ties, above, below])
    quantized = builder.add_call("quantize", builder.add_input(ties.shape, "float32"), out=grid)
    builder.add_call("dequantize", quantized)
    model = hj.Model(builder.build_graph(), REFERENCE)
    assert_same(model(x), run_tflite_micro(model, x))


@pytest.mark.parametrize(("rounding", "expected"), [("double", [1, -1, 2, -2]), ("single", [0, 0, 1, -1])])
def test_ties_of_quarter_multiplier_follow_rounding_mode(rounding, expected):
    x = make_qarray([1, -2, 5, -6], 1.0, target=Target(rounding))
    out = Grid.of(4.0)
    assert ops.requantize(x, out=out).codes.tolist() == expected
    assert ops.leaky_relu(x, out=out, alpha=1.0).codes.tolist() == expected
    assert ops.prelu(x, make_qarray(1, 1.0, target=x.target), out=out).codes.tolist() == expected
    assert ops.sum(x.reshape(4, 1), out=out, axis=1).codes.tolist() == expected


def test_single_rounding_keeps_full_product_of_extreme_input():
    codes = [2**31 - 1, -(2**31), 2**31 - 2**17, 2**17, -(2**17)]
    x = make_qarray(codes, 3 * 2.0**-18, bits=32, target=Target("single"))
    expected = [(3 * code + 2**17) >> 18 for code in codes]
    assert ops.requantize(x, out=Grid.of(1.0, 0, 16)).codes.tolist() == expected


@pytest.mark.parametrize(("rounding", "expected"), [("double", [-1, 1]), ("single", [0, 1])])
def test_bilinear_tie_follows_rounding_mode(rounding, expected):
    x = make_qarray([[[[0, 0], [-1, 1]]]], 1.0, target=Target(rounding))
    assert ops.resize_bilinear(x, size=(1, 4)).codes[0, 0, 1].tolist() == expected


def test_padding_value_is_zero_point():
    assert ops.pad(make_qarray([1, 2], 0.1, -7), margins=((1, 1),)).codes.tolist() == [-7, 1, 2, -7]
    image = make_qarray([[[1], [2], [3]]], 0.1, -7)
    assert ops.space_to_batch_nd(image, block=(2,), margins=((0, 1),)).codes.ravel().tolist() == [1, 3, 2, -7]
