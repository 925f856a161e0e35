"""Whole kernels take `Trainable`s. The integers are those of a plain call, the gradients those of float formulas."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from heliajax import Grid, HeliajaxError, QArray, Target, kernels, ops, quant
from heliajax.quant import Trainable

RNG = np.random.default_rng(0)
IMAGE_SHAPE = (2, 5, 6, 4)
CHANNEL_RATIOS = np.array([0.8, 1.1, 1.4, 0.6])


class Case(NamedTuple):
    """A kernel, the real function that it approximates before its clamp, and its operands."""

    kernel: Callable
    formula: Callable
    operands: tuple
    tolerance: float = 1.01


def draw_codes(dtype, *shape, limit=None):
    limit = limit or np.iinfo(dtype).max
    return RNG.integers(-limit, limit + 1, shape).astype(dtype)


def make_scaling(ratio, prefix=""):
    multiplier, shift = quant.quantize_multiplier(ratio)
    return {f"{prefix}multiplier": multiplier, f"{prefix}shift": shift}


def convolve_floats(x, filter, stride=(1, 1), padding="SAME", **options):
    layouts = ("NHWC", "OHWI", "NHWC")
    return lax.conv_general_dilated(
        x, filter, stride, padding, dimension_numbers=layouts, precision="highest", **options
    )


def convolve_floats_depthwise(x, filter, **options):
    return convolve_floats(x, filter.transpose(3, 1, 2, 0), feature_group_count=x.shape[3], **options)


def transpose_convolve_floats(x, filter):
    return convolve_floats(x, filter[:, ::-1, ::-1], padding=[(2, 2), (1, 1)], lhs_dilation=(2, 2))


def multiply_floats(lhs, rhs):
    return jnp.einsum("...mk,...nk->...mn", lhs, rhs, precision="highest")


def make_weighted_case(name, product, input_shape, filter_shape, **options):
    """Returns a case with offsets, a bias, a scale per channel, and outputs on both sides of the clamp."""
    is_int16, is_int4 = name.endswith("s16"), name.endswith("s4")
    input_offset, output_offset = (0, 0) if is_int16 else (17, -9)
    if not is_int16:
        options |= {"input_offset": input_offset, "output_offset": output_offset}
    ratios = CHANNEL_RATIOS * (0.1 if is_int4 else 0.006)
    x, bias = draw_codes(np.int16 if is_int16 else np.int8, *input_shape), draw_codes(np.int32, 4, limit=500)
    filter = draw_codes(np.int8, *filter_shape, limit=7 if is_int4 else None)
    kernel = functools.partial(getattr(kernels, name), **make_scaling(ratios), **options)

    def compute_real(x, filter, bias):
        return (product(x + input_offset, filter) + bias) * ratios + output_offset

    if is_int4:
        return Case(
            lambda x, bias: kernel(x, quant.pack_int4(filter), bias, filter_shape=filter_shape),
            lambda x, bias: compute_real(x, np.float32(filter), bias),
            (x, bias),
            tolerance=1.5,
        )
    # The 16x8 kernels reduce the multiplier to 16 bits.
    return Case(kernel, compute_real, (x, filter, bias), tolerance=2 if is_int16 else 1.01)


def make_weighted_cases():
    grouped = functools.partial(convolve_floats, stride=(2, 1), feature_group_count=2)
    dilated = functools.partial(convolve_floats_depthwise, rhs_dilation=(1, 2))
    for suffix in ("s8", "s4", "s16"):
        name = f"convolve_wrapper_{suffix}"
        yield name, make_weighted_case(name, grouped, IMAGE_SHAPE, (4, 3, 2, 2), stride=(2, 1), padding="SAME")
        name = f"depthwise_conv_wrapper_{suffix}"
        yield name, make_weighted_case(name, dilated, (2, 4, 6, 2), (1, 2, 3, 4), dilation=(1, 2), padding="SAME")
        name = f"fully_connected_{suffix}"
        yield name, make_weighted_case(name, multiply_floats, (9, 11), (4, 11))
    name = "transpose_conv_wrapper_s8"
    yield name, make_weighted_case(name, transpose_convolve_floats, IMAGE_SHAPE, (4, 3, 2, 4), stride=(2, 2))
    options = {"is_int32_bias": True, "padding": "SAME"}
    yield "pointwise", make_weighted_case("convolve_wrapper_s16", convolve_floats, IMAGE_SHAPE, (4, 1, 1, 4), **options)
    target = Target("single", runtime="tflm_2026_10")
    options = {"target": target, "padding": "SAME"}
    yield "int4_tail", make_weighted_case("convolve_wrapper_s4", convolve_floats, IMAGE_SHAPE, (4, 1, 3, 4), **options)


def make_cases_of_both_widths(suffix, dtype):
    def bind_kernel(name, **options):
        return functools.partial(getattr(kernels, f"{name}_{suffix}"), **options)

    def make_offsets(*names):
        return dict(zip(names, (a_offset, b_offset), strict=True)) if dtype == np.int8 else {}

    def reduce_windows(x, identity, combine):
        return lax.reduce_window(x, identity, combine, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")

    a_offset, b_offset = (5, -11) if dtype == np.int8 else (0, 0)
    ratio, left_shift = (2**-6.5, 20) if dtype == np.int8 else (2**-14.5, 15)
    input_offsets = make_offsets("input_1_offset", "input_2_offset")
    pair = (draw_codes(dtype, 6, 8), draw_codes(dtype, 8))
    yield (
        f"batch_matmul_{suffix}",
        Case(
            bind_kernel("batch_matmul", **make_scaling(ratio), **make_offsets("input_offset", "filter_offset")),
            lambda a, b: multiply_floats(a + a_offset, b + b_offset) * ratio,
            (draw_codes(dtype, 2, 1, 3, 5), draw_codes(dtype, 3, 4, 5)),
            tolerance=2,
        ),
    )
    scalings = make_scaling(0.5, "input_1_") | make_scaling(0.3, "input_2_") | make_scaling(3 / 2**left_shift)
    yield (
        f"add_{suffix}",
        Case(
            bind_kernel("elementwise_add", **scalings, **input_offsets),
            lambda a, b: 1.5 * (a + a_offset) + 0.9 * (b + b_offset),
            pair,
        ),
    )
    yield (
        f"mul_{suffix}",
        Case(
            bind_kernel("elementwise_mul", **make_scaling(2 * ratio), **input_offsets),
            lambda a, b: (a + a_offset) * (b + b_offset) * 2 * ratio,
            pair,
        ),
    )
    window = {"filter_shape": (3, 2), "stride": (2, 1), "padding": "SAME"}
    distinct_image = (RNG.permutation(240) - 120).reshape(IMAGE_SHAPE).astype(dtype)
    yield (
        f"avgpool_{suffix}",
        Case(
            bind_kernel("avgpool", **window),
            lambda x: reduce_windows(x, 0.0, lax.add) / reduce_windows(jnp.ones_like(x), 0.0, lax.add),
            (distinct_image,),
        ),
    )
    yield (
        f"max_pool_{suffix}",
        Case(bind_kernel("max_pool", **window), lambda x: reduce_windows(x, -np.inf, lax.max), (distinct_image,)),
    )


def make_other_cases():
    a, b, logits = draw_codes(np.int8, 6, 8), draw_codes(np.int8, 8), draw_codes(np.int16, 3, 7, limit=9000)
    yield "maximum", Case(kernels.maximum_s8, jnp.maximum, (a, b))
    yield "minimum", Case(kernels.minimum_s8, jnp.minimum, (a, b))
    pad = functools.partial(kernels.pad_s8, pre_pad=(1, 0), post_pad=(0, 2), pad_value=3)
    yield "pad", Case(pad, lambda x: jnp.pad(x, ((1, 0), (0, 2)), constant_values=3), (a,))
    for name, function in {"SIGMOID": jax.nn.sigmoid, "TANH": jnp.tanh}.items():
        kernel = functools.partial(kernels.activation_s16, type=name, left_shift=-1)
        yield name, Case(kernel, lambda x, function=function: 32768 * function(x / 8192), (logits,), tolerance=8)
    mean = functools.partial(kernels.mean_s8, axis=0, input_offset=4, output_offset=-2, **make_scaling(5.0))
    yield "mean", Case(mean, lambda x: 5 * (x + 4).mean(0) - 2, (a,))
    scaling = make_scaling(2**26 / 40) | {"diff_min": -248}
    softmax = functools.partial(kernels.softmax_s8, **scaling)
    yield "softmax_s8", Case(softmax, lambda x: 256 * jax.nn.softmax(x / 40) - 128, (a // 2,))
    softmax = functools.partial(kernels.softmax_s8_s16, **scaling)
    yield "softmax_s8_s16", Case(softmax, lambda x: 65536 * jax.nn.softmax(x / 40) - 32768, (a // 2,))
    softmax = functools.partial(kernels.softmax_u8, **scaling)
    yield "softmax_u8", Case(softmax, lambda x: 256 * jax.nn.softmax(x / 40), (np.uint8(a // 2 + 100),))
    softmax = functools.partial(kernels.softmax_s16, **make_scaling(65535 / 10 / 4000))
    yield "softmax_s16", Case(softmax, lambda x: 32768 * jax.nn.softmax(x / 4000), (logits,), tolerance=8)


CASES = dict(
    [
        *make_weighted_cases(),
        *make_cases_of_both_widths("s8", np.int8),
        *make_cases_of_both_widths("s16", np.int16),
        *make_other_cases(),
    ]
)


def compute_gradients(case, floats, cotangent, trainable_indices=None):
    """Returns the kernel's result for `Trainable`s of `floats`, and the gradient of each of `floats`."""

    def call_kernel(floats):
        operands = [
            Trainable.of(values, np.int32).astype(codes.dtype)
            if trainable_indices is None or index in trainable_indices
            else codes
            for index, (values, codes) in enumerate(zip(floats, case.operands, strict=True))
        ]
        result = case.kernel(*operands)
        return result.values, result

    _, backpropagate, result = jax.vjp(call_kernel, floats, has_aux=True)
    return result, backpropagate(cotangent)[0]


def assert_gradients_close(actual, expected):
    assert np.any(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", CASES)
def test_integers_are_unchanged_and_gradient_is_that_of_float_formula(name):
    case = CASES[name]
    floats = tuple(map(np.float32, case.operands))
    codes = np.asarray(case.kernel(*case.operands))
    real, limits = np.asarray(jax.jit(case.formula)(*floats)), np.iinfo(codes.dtype)
    np.testing.assert_allclose(codes, real.clip(limits.min, limits.max), atol=case.tolerance, rtol=0)
    # Next to the end of the range, the real value does not determine whether the integer was clamped.
    distance = np.minimum(real - limits.min, limits.max - real)
    cotangent = np.float32(np.random.default_rng(1).normal(size=codes.shape) * (np.abs(distance) > case.tolerance))

    result, gradients = jax.jit(functools.partial(compute_gradients, case))(floats, cotangent)

    np.testing.assert_array_equal(result.codes, codes, strict=True)
    np.testing.assert_array_equal(result.values, np.float32(codes), strict=True)
    expected = jax.jit(jax.grad(lambda floats: (case.formula(*floats) * cotangent * (distance > 0)).sum()))(floats)
    for actual_gradient, expected_gradient in zip(gradients, expected, strict=True):
        assert_gradients_close(actual_gradient, expected_gradient)


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("convolve_wrapper_s8", 1),
        ("pointwise", 0),
        ("depthwise_conv_wrapper_s16", 0),
        ("transpose_conv_wrapper_s8", 0),
        ("fully_connected_s16", 2),
        ("add_s8", 1),
        ("max_pool_s8", 0),
        ("softmax_s16", 0),
    ],
)
def test_one_trainable_operand_under_vmap_has_the_gradients_of_separate_calls(name, index):
    case = CASES[name]
    floats = tuple(map(np.float32, case.operands))
    samples = np.stack([floats[index], np.roll(floats[index], 1)])
    output_shape = jax.eval_shape(case.kernel, *case.operands).shape
    cotangent = np.float32(np.random.default_rng(1).normal(size=output_shape))

    def differentiate_sample(sample, trainable_indices=(index,)):
        operands = (*floats[:index], sample, *floats[index + 1 :])
        result, gradients = compute_gradients(case, operands, cotangent, trainable_indices)
        return result.codes, gradients[index]

    batched_codes, batched_gradients = jax.jit(jax.vmap(differentiate_sample))(samples)
    differentiate_all = jax.jit(functools.partial(differentiate_sample, trainable_indices=None))
    for sample, codes, gradient in zip(samples, batched_codes, batched_gradients, strict=True):
        expected_codes, expected_gradient = differentiate_all(sample)
        np.testing.assert_array_equal(codes, expected_codes)
        assert_gradients_close(gradient, expected_gradient)


def test_eager_convolution_has_filter_gradient():
    def compute_loss(weights):
        x, filter = np.int8([1, 2, 4, 8]).reshape(1, 1, 4, 1), Trainable.of(weights, np.int8)
        return kernels.convolve_wrapper_s8(x, filter, None, padding="VALID", **make_scaling(0.25)).values.sum()

    assert jax.grad(compute_loss)(np.ones((1, 1, 3, 1), np.float32)).ravel().tolist() == [0.75, 1.5, 3]


def test_gradient_stops_only_where_the_clamp_changed_the_integer():
    x = np.float32([-1, 0, 3, 6, 7])
    pool = functools.partial(kernels.avgpool_s8, filter_shape=(1, 1), activation_min=0, activation_max=6)
    for kernel in (kernels.relu6_s8, pool):
        gradient = jax.grad(lambda x, kernel=kernel: kernel(Trainable.of(x, np.int8)).values.sum())
        assert gradient(x.reshape(1, 1, 5, 1)).ravel().tolist() == [0, 1, 1, 1, 0]


def test_kernel_and_operator_have_the_same_gradient():
    x, filter = draw_codes(np.int8, *IMAGE_SHAPE), draw_codes(np.int8, 3, 2, 2, 4)
    scaling = make_scaling(1 / 128) | {"input_offset": -7, "output_offset": 20, "activation_min": 20}

    def sum_kernel(values):
        return kernels.convolve_wrapper_s8(Trainable(x, values), filter, padding="SAME", **scaling).values.sum()

    def sum_operator(values):
        image, weights = QArray(x, Grid.of(1.0, 7), values - 7), QArray(filter, Grid.of(1.0, 0))
        return ops.conv_2d(image, weights, out=Grid.of(128.0, 20), activation="relu").values.sum() / 128

    assert_gradients_close(*(jax.jit(jax.grad(function))(np.float32(x)) for function in (sum_kernel, sum_operator)))


@pytest.mark.parametrize("name", ["convolve_wrapper_s8", "avgpool_s8", "add_s16", "softmax_s8"])
def test_plain_call_traces_no_surrogate(name):
    case = CASES[name]
    assert "f32" not in str(jax.make_jaxpr(case.kernel)(*case.operands))


def test_packed_int4_filter_is_rejected_as_trainable():
    packed = Trainable.of(np.ones(2), np.int8)
    with pytest.raises(HeliajaxError, match="no gradient is defined"):
        kernels.fully_connected_s4(np.ones(2, np.int8), packed, filter_shape=(2, 2), **make_scaling(0.5))
