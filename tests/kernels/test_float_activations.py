"""What the vectors leave out: NaN, signed zeros and subnormals, every slope's input, and the derivatives."""

import math

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from heliajax import HeliajaxError, Target, kernels, nn

ALL_F16 = np.arange(2**16, dtype=np.uint16).view(np.float16)
_BITS = np.random.default_rng(0).integers(0, 2**32, 2**15, dtype=np.uint32)
# Every kind of float32; half of them are subnormal or nearly so.
SOME_F32 = np.concatenate([_BITS, _BITS & 0x81FFFFFF, np.uint32([0, 2**31, 0x7F800000, 0xFF800000])]).view(np.float32)
HELIUM, SCALAR = Target(core="m55"), Target(core="m4")
UPSTREAM_SCALAR = Target(core="m4", runtime="tflm")
ACTIVATION = {np.float16: kernels.activation_f16, np.float32: kernels.activation_f32}
each_type = pytest.mark.parametrize("x", [ALL_F16, SOME_F32], ids=["f16", "f32"])
each_code_path = pytest.mark.parametrize("target", [HELIUM, SCALAR], ids=["helium", "scalar"])
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow)")


def assert_bits_equal(actual, expected):
    actual, nan = np.asarray(actual), np.isnan(expected)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(np.isnan(actual), nan)
    np.testing.assert_array_equal(*(y[~nan].view(f"u{y.itemsize}") for y in (actual, expected)))


@each_type
def test_scalar_code_paths_match_ieee_arithmetic(x):
    float_type = x.dtype.type
    relu = np.where(x < 0, float_type(0), x)
    formulas = {
        "NONE": x,
        "RELU": relu,
        "RELU6": np.where(x > 6, float_type(6), relu),
        "LEAKY_RELU": np.where(x >= 0, x, x * float_type(0.3)),
        "HARDSWISH": x * np.clip(x * float_type(1 / 6) + float_type(0.5), 0, 1),
    }
    for name, expected in formulas.items():
        assert_bits_equal(ACTIVATION[float_type](x, name, 0.3, target=UPSTREAM_SCALAR), expected)
        if (name, float_type) != ("LEAKY_RELU", np.float16):
            assert_bits_equal(ACTIVATION[float_type](x, name, 0.3, target=SCALAR), expected)


@each_code_path
@pytest.mark.parametrize("alpha", np.float16([0.1, -2, 0, -0.0, 6e-8, 65504, np.inf]))
def test_float16_leaky_relu_of_helia_core_sums_its_two_parts(target, alpha):
    x, zero = ALL_F16, np.float16(0)
    expected = np.where(np.isnan(x), x, np.where(x > 0, x, zero) + alpha * np.where(x < 0, x, zero))
    assert_bits_equal(kernels.activation_f16(x, "LEAKY_RELU", alpha, target=target), expected)


@each_code_path
@pytest.mark.parametrize(("runtime", "table_end"), [("helia_rt", 6), ("helia_aot", 6), ("tflm", 4)])
def test_float32_tanh_interpolates_the_table_of_the_runtime(target, runtime, table_end):
    knots = np.arange(1, 450, dtype=np.float32) / 64
    samples = np.random.default_rng(0).uniform(0.001, 7, 2**15).astype(np.float32)
    x = np.concatenate([samples, knots, np.nextafter(knots, 0), np.nextafter(knots, 8)])
    table = np.float32([f"{math.tanh(index / 64):.9f}" for index in range(451)])
    index = (64 * x).astype(int)
    slope, fraction = table[index + 1] - table[index], 64 * x - np.float32(index)
    # Helium fuses the multiply-add.
    increment = slope.astype(np.float64) * fraction if target == HELIUM else slope * fraction
    is_saturated = x >= 6 if table_end == 6 else x > 4
    expected = np.where(is_saturated, 1, table[index] + increment).astype(np.float32)
    actual = kernels.activation_f32(np.stack([x, -x]), "TANH", target=Target(core=target.core, runtime=runtime))
    assert_bits_equal(actual, np.stack([expected, -expected]))


@each_type
def test_prelu_equals_ieee_arithmetic_for_every_kind_of_slope(x):
    info = np.finfo(x.dtype)
    alpha = np.array([0.3, -2, 0, -0.0, info.smallest_subnormal, info.max, np.inf, np.nan], x.dtype)
    x = np.repeat(x[:, None], len(alpha), axis=1)
    prelu = kernels.prelu_f16 if x.dtype == np.float16 else kernels.prelu_f32
    assert_bits_equal(prelu(x, alpha), np.where(x >= 0, x, x * alpha))


@each_type
@each_code_path
@pytest.mark.parametrize("name", ["NONE", "RELU", "RELU6", "LEAKY_RELU", "HARDSWISH", "TANH", "SIGMOID"])
def test_nan_input_is_returned_unchanged(x, target, name):
    y = np.asarray(ACTIVATION[x.dtype.type](x, name, 0.3, target=target))
    assert y[np.isnan(x)].tobytes() == x[np.isnan(x)].tobytes()
    assert not np.isnan(y[np.isfinite(x)]).any()


@each_type
@each_code_path
def test_tanh_keeps_every_sign_and_stays_near_the_true_value(x, target):
    y = np.asarray(ACTIVATION[x.dtype.type](x, "TANH", 0.3, target=target))
    np.testing.assert_array_equal(np.signbit(y), np.signbit(x))
    is_saturated = np.abs(x) > 4 if x.dtype == np.float16 else np.abs(x) >= 6
    assert_bits_equal(y[is_saturated], np.sign(x[is_saturated]))
    assert not y[x == 0].any()
    np.testing.assert_allclose(
        y, np.tanh(x.astype(np.float64)), rtol=0, atol=6.8e-4 if x.dtype == np.float16 else 2.4e-5
    )


def test_only_helium_flushes_and_only_in_float32():
    tiny = np.float32([1e-40, -1e-40, -0.0])
    assert_bits_equal(kernels.activation_f32(tiny, "RELU"), np.float32([0, 0, 0]))
    assert_bits_equal(kernels.activation_f32(tiny, "TANH"), np.float32([0, -0.0, -0.0]))
    assert_bits_equal(kernels.hard_swish_f32(tiny), np.float32([0, -0.0, -0.0]))
    assert_bits_equal(kernels.hard_swish_f32(tiny, target=SCALAR), tiny / 2)
    assert_bits_equal(kernels.activation_f16(np.float16([1e-7]), "relu"), np.float16([1e-7]))


@each_code_path
def test_hard_swish_has_the_values_that_the_specification_states(target):
    x = np.float32([np.nextafter(np.float32(-3), 0), -3, -1e30, 3, 1e30, np.inf, -np.inf])
    expected = np.float32([-7.4505806e-08, -0.0, -0.0, 3, 1e30, np.inf, np.nan])
    assert_bits_equal(kernels.hard_swish_f32(x, target=target), expected)


X = np.array([-7, -2, -0.5, 0.25, 2, 5, 7])
HARD_SWISH_SLOPES = np.where(np.abs(X) < 3, X / 3 + 0.5, X > 0)
SLOPES = {
    "NONE": np.ones_like(X),
    "RELU": X > 0,
    "RELU6": (X > 0) & (X < 6),
    "LEAKY_RELU": np.where(X > 0, 1, 0.25),
    "HARDSWISH": HARD_SWISH_SLOPES,
    "TANH": np.cosh(X) ** -2,
    "SIGMOID": np.cosh(X / 2) ** -2 / 4,
}


@pytest.mark.parametrize(
    ("dtype", "swish"), [(np.float32, kernels.hard_swish_f32), (np.float16, kernels.hard_swish_f16)]
)
def test_derivatives_are_those_of_the_mathematical_functions(dtype, swish):
    def apply_activations(x):
        return [*(ACTIVATION[dtype](x, name, 0.25) for name in SLOPES), swish(x)]

    for actual, expected in zip(
        jax.jit(jax.vmap(jax.jacrev(apply_activations)))(X.astype(dtype)),
        [*SLOPES.values(), HARD_SWISH_SLOPES],
        strict=True,
    ):
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, atol=np.finfo(dtype).eps * 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_float_prelu_learns_one_slope_per_channel(dtype):
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(dtype)
    slopes = np.array([0.25, -0.5, 1.5], dtype)
    layer = nn.FloatPReLU(3)
    optimizer = nnx.Optimizer(layer, optax.sgd(1.5), wrt=nnx.Param)

    @nnx.jit
    def train_step(layer, optimizer):
        gradient = nnx.grad(lambda layer: ((layer(x) - np.where(x >= 0, x, x * slopes)) ** 2).mean())(layer)
        optimizer.update(layer, gradient)

    for _ in range(40):
        train_step(layer, optimizer)
    learned = np.asarray(layer.negative_slope[...])
    np.testing.assert_allclose(learned, slopes, atol=2e-3)
    assert_bits_equal(layer(x), np.where(x >= 0, x, x * learned.astype(dtype)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.activation_f32(ALL_F16, "RELU"), "input is float16; it must be float32"),
        (lambda: kernels.activation_f16(ALL_F16, "GELU"), "type is 'GELU'; it must be one of"),
        (lambda: kernels.prelu_f32(np.zeros((2, 1), np.float32), np.zeros(3, np.float32)), "alpha has shape"),
        (lambda: nn.FloatPReLU()(np.zeros(2, np.int8)), "input is int8"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(HeliajaxError, match=message):
        call()
