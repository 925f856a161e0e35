"""Each formula that depends on the runtime equals its scalar model, with concrete scales and with traced ones."""

import operator
from dataclasses import replace

import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import heliajax as hj
from heliajax import Grid, QArray, Target, ops
from heliajax.errors import DTypeError
from heliajax.graph import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from heliajax.quant import transcendental
from tests.support import runtime_models as models
from tests.support.runtime_models import to_float32

HELIA_RT, HELIA_AOT, TFLM = (Target(runtime=name) for name in ("helia_rt", "helia_aot", "tflm"))


def make_operand(codes, scale, zero_point=0, bits=8, target=HELIA_AOT):
    grid = Grid.of(scale, zero_point, bits)
    return QArray(np.asarray(codes, grid.dtype), grid, target=target)


def list_values(bits):
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def assert_computes(expected, op, *operands, **attributes):
    """Compares `expected` with a call, whose scales are traced, and with the operator on concrete scales."""

    def apply_with_concrete_scales(*all_codes):
        traced_operands = [replace(x, codes=codes) for x, codes in zip(operands, all_codes, strict=True)]
        return OPERATORS[op.__name__].exact(*traced_operands, **attributes)

    with jax.enable_x64(any(x.dtype == np.int64 for x in operands)):
        concrete_result = jax.jit(apply_with_concrete_scales)(*(x.codes for x in operands))
    for result in (op(*operands, **attributes), concrete_result):
        np.testing.assert_array_equal(getattr(result, "codes", result), expected)


@pytest.mark.parametrize(("bits", "scale", "zero_point"), [(8, 0.0123, -1), (16, 3.1e-5, 0), (16, 0.0123, 0)])
def test_quantize_multiplies_by_reciprocal_only_on_helium_with_helia_core(bits, scale, zero_point):
    scale, grid = to_float32(scale), Grid.of(scale, zero_point, bits)
    ties = ((np.array(list_values(bits)) + 0.5) * scale).astype(np.float32)
    by_reciprocal = [models.quantize_by_reciprocal(x, scale, zero_point, bits) for x in ties.tolist()]
    by_division = [models.quantize_by_division(x, scale, zero_point, bits) for x in ties.tolist()]
    assert by_reciprocal != by_division
    cases = [
        (HELIA_RT, by_reciprocal),
        (HELIA_AOT, by_reciprocal),
        (TFLM, by_division),
        (Target(core="m4"), by_division),
    ]
    for target, expected in cases:
        module = hj.nn.Quantize(bits=bits, target=target, range=grid)
        model = hj.Model(Graph((Tensor("x", (1,), grid.dtype, grid),), (), (0,), (0,)), target)
        assert module(ties).codes.tolist() == expected
        assert model.inputs[0].quantize(ties).tolist() == expected
    assert grid.quantize(ties).tolist() == by_division


def test_helium_quantize_saturates_infinity_and_maps_nan_to_zero_point():
    x = np.float32([np.nan, np.inf, -np.inf, 3e38])
    assert ops.quantize(x, out=Grid.of(0.01, 5), target=HELIA_RT).codes.tolist() == [5, 127, -128, 127]


# The runtimes choose different prescales for 8e-5, and round 3 / scale differently for 1.7e-7.
@pytest.mark.parametrize("scales", [(3.1e-4, 2.9e-4), (2**-12, 2**-11), (8e-5, 7e-5), (2e-5, 9e-6), (1.7e-7, 1e-7)])
@pytest.mark.parametrize("target", [HELIA_RT, HELIA_AOT, Target("single")], ids=["helia_rt", "helia_aot", "single"])
def test_int16_hard_swish_matches_model(target, scales):
    input_scale, output_scale = map(to_float32, scales)
    expected = models.compute_hard_swish_int16(
        list_values(16), input_scale, output_scale, target.runtime, target.rounding
    )
    x = make_operand(list_values(16), input_scale, 0, 16, target)
    assert_computes(expected, ops.hard_swish, x, out=Grid.of(output_scale, 0, 16))


@pytest.mark.parametrize("op", ["hard_swish", "logistic", "tanh"])
def test_helia_aot_int8_tables_match_model(op):
    rng = np.random.default_rng(0)
    # With these first scales, hard swish meets exact ties.
    for scale, zero_point in [(0.25, 0), (8.0, 127), *zip(rng.uniform(0.005, 0.1, 3), (-128, -7, 30), strict=True)]:
        scale = to_float32(scale)
        out = OPERATORS[op].fixed_grids.get(8) or Grid.of(2 * scale, -33)
        output_qparams = out.scale.item(), out.zero_point.item()
        expected = [models.compute_table_entry(op, x, scale, zero_point, *output_qparams) for x in list_values(8)]
        assert_computes(expected, getattr(ops, op), make_operand(list_values(8), scale, zero_point), out=out)


@pytest.mark.parametrize(
    ("bits", "input_qparams", "output_qparams"), [(8, (0.07, 11), (6 / 255, -128)), (16, (4e-4, 0), (2.3e-4, 0))]
)
def test_only_helia_aot_relu6_requantizes(bits, input_qparams, output_qparams):
    input_qparams, output_qparams = ((to_float32(scale), zero) for scale, zero in (input_qparams, output_qparams))
    expected = [models.compute_rescaled_relu6(x, *input_qparams, *output_qparams, bits) for x in list_values(bits)]
    x, out = make_operand(list_values(bits), *input_qparams, bits), Grid.of(*output_qparams, bits)
    assert_computes(expected, ops.relu6, x, out=out)
    scale, zero_point = input_qparams
    clamped = np.clip(x.codes, zero_point, zero_point + round(6 / scale))
    assert_computes(clamped, ops.relu6, replace(x, target=HELIA_RT), out=out)


# 6 / 2.4 is a tie in float32 but 2.4999999 in float64, and 1 / 2 is a tie in both.
@pytest.mark.parametrize(
    ("activation", "scale", "helia_rt_limits", "helia_aot_limits"),
    [("relu6", 2.4, [3, 6], [3, 5]), ("relu_n1_to_1", 2.0, [2, 4], [3, 3])],
)
def test_helia_aot_rounds_activation_limits_in_float64_to_even(activation, scale, helia_rt_limits, helia_aot_limits):
    for target, expected in [(HELIA_RT, helia_rt_limits), (HELIA_AOT, helia_aot_limits)]:
        x = make_operand([-100, 100], scale, target=target)
        assert_computes(expected, ops.add, x, x, out=Grid.of(scale, 3), activation=activation)


@pytest.mark.parametrize(("count", "output_scale"), [(6, 0.01), (7, 0.0077), (49, 0.0061), (64, 0.013), (100, 0.01)])
def test_helia_aot_mean_matches_model_for_every_int8_sum(count, output_scale):
    totals = np.arange(-128 * count, 127 * count + 1)
    rows = (totals[:, None] + np.arange(count)) // count
    ratio = to_float32(0.01) / to_float32(output_scale)
    means = (models.compute_rounded_mean(total + 3 * count, count, ratio) for total in totals.tolist())
    expected = [models.saturate(mean + 5, 8) for mean in means]
    assert_computes(expected, ops.mean, make_operand(rows, 0.01, -3), out=Grid.of(output_scale, 5), axis=1)


@pytest.mark.parametrize("target", [HELIA_RT, HELIA_AOT], ids=["helia_rt", "helia_aot"])
@pytest.mark.parametrize("all_qparams", [((1e-4, 0), (1e-4, 0)), ((3e-4, 0), (2.9999e-4, 0)), ((1e-3, 1), (1e-3, -1))])
def test_int16_comparisons_match_model(target, all_qparams):
    a_qparams, b_qparams = ((to_float32(scale), zero_point) for scale, zero_point in all_qparams)
    a = np.array(list_values(16))
    b = np.clip(a + np.random.default_rng(0).integers(-3, 4, a.size), -32768, 32767)
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    keys = np.array([models.compute_comparison_keys(*pair, a_qparams, b_qparams, target == HELIA_RT) for pair in pairs])
    operands = make_operand(a, *a_qparams, 16, target), make_operand(b, *b_qparams, 16, target)
    relations = {"equal": "eq", "not_equal": "ne", "greater": "gt", "greater_equal": "ge", "less": "lt"}
    for op, relation in (relations | {"less_equal": "le"}).items():
        assert_computes(getattr(operator, relation)(*keys.T), getattr(ops, op), *operands)


@pytest.mark.parametrize(
    ("op", "function", "target"),
    [
        (ops.reduce_max, np.max, HELIA_RT),
        (ops.reduce_min, np.min, HELIA_RT),
        (ops.argmax, np.argmax, HELIA_AOT),
        (ops.argmin, np.argmin, HELIA_AOT),
    ],
)
def test_int16_extrema_run_only_where_the_runtime_has_them(op, function, target):
    codes = np.random.default_rng(0).permutation(list_values(16)).reshape(-1, 4)
    assert_computes(function(codes, axis=1), op, make_operand(codes, 0.1, 0, 16, target), axis=1)
    with pytest.raises(DTypeError, match="int16"):
        op(make_operand(codes, 0.1, 0, 16, TFLM), axis=1)


def test_helia_aot_int16_softmax_matches_model_for_every_difference():
    scale = to_float32(1.6e-4)
    rows = [[x, 32767] for x in list_values(16)]
    expected = [models.compute_softmax_int16(row, scale) for row in rows]
    assert_computes(expected, ops.softmax, make_operand(rows, scale, 0, 16))
    assert ops.softmax(make_operand(rows, scale, 0, 16, HELIA_RT)).codes.tolist() != expected


def run_litert_rsqrt(codes, input_grid, output_grid):
    tensors = tuple(Tensor("", codes.shape, grid.dtype, grid) for grid in (input_grid, output_grid))
    model = hj.Model(Graph(tensors, (Node("rsqrt", (0,), (1,), {}),), (0,), (1,)))
    interpreter = Interpreter(model_content=model.to_bytes())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], codes)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).tolist()


@pytest.mark.parametrize("scales", [(1e-4, 1e-3), (2**-10, 2**-12), (3.3e-3, 1.1e-5), (7.7e-6, 0.04)])
def test_helia_aot_int16_rsqrt_interpolates_table_of_litert(scales):
    input_scale, output_scale = map(to_float32, scales)
    x, out = make_operand(range(32768), input_scale, 0, 16), Grid.of(output_scale, 0, 16)
    first, last = models.compute_outer_rsqrt_knots(input_scale, output_scale)
    table = [*[None] * 256, first, *run_litert_rsqrt(x.codes[128::128].copy(), x.grid, out), last]
    assert_computes([models.interpolate(table, value) for value in range(32768)], ops.rsqrt, x, out=out)


def test_helia_aot_int8_rsqrt_ignores_build_flags():
    x, out = make_operand(range(-128, 128), 0.25, -128, target=Target(core="reference")), Grid.of(1 / 127.3, -128)
    expected = ops.rsqrt(x, out=out).codes
    assert_computes(expected, ops.rsqrt, replace(x, target=replace(HELIA_AOT, rounding="single")), out=out)


@pytest.mark.parametrize("scales", [(1e-3, 1.8e-4), (2**-8, 2**-12)])
def test_helia_aot_int16_sqrt_matches_model(scales):
    input_scale, output_scale = map(to_float32, scales)
    scale = to_float32(input_scale / output_scale**2)
    magic = int(transcendental.SQRT_S16_TABLEFREE_MAGIC)
    constants = map(to_float32, (transcendental.SQRT_S16_TABLEFREE_K0, transcendental.SQRT_S16_TABLEFREE_K1))
    parameters = (scale, magic, *constants)
    expected = [models.compute_tablefree_sqrt(x, *parameters) for x in list_values(16)]
    assert_computes(
        expected, ops.sqrt, make_operand(list_values(16), input_scale, 0, 16), out=Grid.of(output_scale, 0, 16)
    )


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("align_corners", "half_pixel_centers"), [(False, False), (True, False), (False, True)])
def test_helia_aot_resizes_at_exact_positions(bits, align_corners, half_pixel_centers):
    image = np.random.default_rng(0).choice(list_values(bits), (5, 7))
    options = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    for size in [(13, 14), (1, 3)]:
        expected = np.array(models.resize_exactly(image.tolist(), size, **options))
        x = make_operand(image[None, ..., None], 0.1, 0, bits)
        assert_computes(expected[None, ..., None], ops.resize_bilinear, x, size=size, **options)


@pytest.mark.parametrize("op", [ops.conv_2d, ops.fully_connected])
def test_helia_aot_uses_int64_accumulators_without_int64_bias(op):
    multiplier, shift = models.quantize_multiplier(to_float32(0.0031))
    accumulators = [101 * x for x in list_values(16)]
    with_int32 = [models.requantize(x, multiplier, shift) for x in accumulators]
    with_int64 = [((x * ((multiplier + 2**15) >> 16) >> (14 - shift)) + 1) >> 1 for x in accumulators]
    assert with_int32 != with_int64
    is_convolution = op is ops.conv_2d
    shape = (65536, 1, 1, 1) if is_convolution else (-1, 1)
    for target, expected in [(HELIA_RT, with_int32), (HELIA_AOT, with_int64)]:
        x = make_operand(np.reshape(list_values(16), shape), 1.0, 0, 16, target)
        weights = make_operand(np.full((1,) * len(shape), 101), 0.0031, target=target)
        biases = [] if is_convolution else [make_operand([0], 0.0031, 0, 32, target)]
        assert_computes(np.reshape(expected, shape), op, x, weights, *biases, out=Grid.of(1.0, 0, 16))


@pytest.mark.parametrize(
    ("op", "function", "bits", "target"),
    [
        (ops.hard_swish, jax.nn.hard_swish, 16, HELIA_RT),
        (ops.hard_swish, jax.nn.hard_swish, 8, HELIA_AOT),
        (ops.relu6, jax.nn.relu6, 8, HELIA_AOT),
        (ops.sqrt, jax.numpy.sqrt, 16, HELIA_AOT),
        (ops.rsqrt, jax.lax.rsqrt, 16, HELIA_AOT),
    ],
)
def test_variant_has_gradient_of_float_function_and_none_where_it_saturates(op, function, bits, target):
    grid, out = Grid.of(8 / 2 ** (bits - 1), 0, bits), Grid.of(2 / 2 ** (bits - 1), 0, bits)
    x = np.float32([0.125, 0.5, 1.25, 5.0])

    def sum_outputs(x):
        return op(ops.quantize(x, out=grid, target=target), out=out).values.sum()

    is_saturated = function(x) > 2
    assert is_saturated.any()
    expected = np.where(is_saturated, 0, jax.vmap(jax.grad(function))(x))
    np.testing.assert_allclose(jax.jit(jax.grad(sum_outputs))(x), expected, rtol=1e-5)


@pytest.mark.parametrize("runtime", ["helia_rt", "helia_aot", "tflm", "tflm_2026_10"])
def test_helium_single_rounding_matches_runtime(runtime):
    target = Target("single", runtime=runtime)
    # 3 * 2**29 * 2**-31 / 2 is 0.375. A first rounding to 1 makes it a tie, which goes up.
    assert hj.quant.requantize_mve_pred(1, 3 * 2**29, -1, target=target) == (runtime == "tflm_2026_10")
    # The left shift by 3 gives 2**32, which wraps to 0 or saturates to 2**31 - 1.
    assert hj.quant.requantize_mve(2**29, 2**30, 2, target=target) == (2**29 if runtime == "tflm" else 0)


@pytest.mark.parametrize(("target", "expected"), [(HELIA_RT, 20000), (TFLM, 12767)])
def test_only_current_upstream_saturates_lstm_term_before_adding(target, expected):
    arguments = np.int8([[100]]), np.int8([[100]]), None, np.int16([[-20000]])
    result = hj.kernels.vec_mat_mul_result_acc_s8_s16(*arguments, multiplier=2**30, shift=3, target=target)
    assert result.item() == expected


@pytest.mark.parametrize(("target", "expected"), [(HELIA_RT, -32768), (TFLM, 32767)])
def test_only_current_upstream_narrows_int64_result_after_rounding(target, expected):
    x, weights = np.int16([[0]]), np.int8([[0]])
    assert hj.kernels.fully_connected_s16(x, weights, [3 * 2**29], multiplier=2**30, shift=1, target=target) == expected


# -67.5 / 9 is a tie. Current TFLite Micro gave -8 on an emulated Cortex-M55.
@pytest.mark.parametrize(("runtime", "expected"), [("tflm", -8), ("helia_rt", -7)])
def test_only_current_upstream_caps_normalization_of_dividend(runtime, expected):
    target = Target("double", runtime=runtime)
    dividend, divisor = make_operand([-1], 67.5, target=target), make_operand([9], 1.0, target=target)
    assert_computes([expected], ops.div, dividend, divisor, out=Grid.of(1.0))
