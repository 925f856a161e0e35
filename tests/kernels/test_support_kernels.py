"""The support kernels beyond their vectors: whole ranges, the entries that have none, gradients and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heliajax import HeliajaxError, Target, kernels, quant
from heliajax.quant import Trainable
from tests.support import integers
from tests.support.integers import INT32_MAX, INT32_MIN, draw_integers

seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)
each_rounding = pytest.mark.parametrize("rounding", ["double", "single"])


def draw_array(rng, dtype, shape):
    return draw_integers(rng, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), shape).astype(dtype)


def to_python_integers(x):
    return np.asarray(x).astype(object)


def multiply_matrices(lhs, rhs):
    return lhs @ rhs.T


def multiply_per_channel(lhs, rhs):
    return (lhs * rhs).sum(-2)


@each_rounding
@pytest.mark.parametrize(
    ("name", "product", "lhs_type", "lhs_shape"),
    [
        ("mat_mult_nt_t_1x1_out_s8", multiply_matrices, np.int8, (3, 7)),
        ("mat_mult_kernel_s8_s16", multiply_matrices, np.int16, (2, 7)),
        ("depthwise_conv_nt_t_s8", multiply_per_channel, np.int8, (2, 3, 7, 7)),
    ],
)
@seeded
@given(st.integers(0, 2**32))
def test_int8_results_match_python_integers(name, product, lhs_type, lhs_shape, rounding, seed):
    rng = np.random.default_rng(seed)
    lhs, rhs, bias = (
        draw_array(rng, lhs_type, lhs_shape),
        draw_array(rng, np.int8, (7, 7)),
        draw_array(rng, np.int32, 7),
    )
    multiplier, shift = draw_integers(rng, INT32_MIN + 1, INT32_MAX, 7), draw_integers(rng, -31, 30, 7)
    lhs_offset, dst_offset = draw_integers(rng, -127, 128, 2).tolist()
    options = {"multiplier": multiplier, "shift": shift, "lhs_offset": lhs_offset, "dst_offset": dst_offset}
    accumulators = integers.wrap_integer(
        product(to_python_integers(lhs) + lhs_offset, to_python_integers(rhs)) + to_python_integers(bias)
    )
    expected = np.frompyfunc(integers.requantize, 4, 1)(
        accumulators, to_python_integers(multiplier), to_python_integers(shift), rounding
    )
    actual = getattr(kernels, name)(lhs, rhs, bias, **options, target=Target(rounding, runtime="tflm_2026_10"))
    np.testing.assert_array_equal(
        actual, integers.wrap_integer(expected + dst_offset).clip(-128, 127).astype(np.int8), strict=True
    )


@pytest.mark.parametrize(
    ("name", "product", "lhs_shape", "rhs_shape"),
    [
        ("mat_mult_nt_t_s16", multiply_matrices, (2, 1100), (5, 1100)),
        ("vec_mat_mult_t_per_ch_s16", multiply_matrices, (1100,), (5, 1100)),
        ("depthwise_conv_nt_t_s16", multiply_per_channel, (4, 1100, 5), (1100, 5)),
    ],
)
@seeded
@given(st.integers(0, 2**32))
def test_int16_results_match_python_integers(name, product, lhs_shape, rhs_shape, seed):
    rng = np.random.default_rng(seed)
    lhs, rhs, bias = (
        draw_array(rng, np.int16, lhs_shape),
        draw_array(rng, np.int8, rhs_shape),
        draw_integers(rng, -(2**46), 2**46, 5),
    )
    if seed % 2:
        lhs, rhs = lhs | np.int16(-32768), rhs & np.int8(127) | np.int8(64)
    multiplier, shift = draw_integers(rng, 0, INT32_MAX, 5), draw_integers(rng, -31, 7, 5)
    reduced = to_python_integers([integers.reduce_multiplier(m) for m in multiplier.tolist()])
    accumulators = product(lhs.astype(np.int64), rhs.astype(np.int64)) + bias
    expected = np.frompyfunc(integers.requantize_s64, 3, 1)(
        to_python_integers(accumulators), reduced, to_python_integers(shift)
    )
    takes_reduced = name == "vec_mat_mult_t_per_ch_s16"
    scaling = {"reduced_multiplier": reduced.astype(np.int32)} if takes_reduced else {"multiplier": multiplier}
    actual = getattr(kernels, name)(lhs, rhs, bias, **scaling, shift=shift)
    np.testing.assert_array_equal(actual, expected.clip(-32768, 32767).astype(np.int16), strict=True)


def test_per_channel_int16_product_rejects_unreduced_multiplier():
    with pytest.raises(HeliajaxError, match="reduced_multiplier holds 1073741824"):
        kernels.vec_mat_mult_t_per_ch_s16(np.int16([1]), np.int8([[1]]), reduced_multiplier=[2**30], shift=[0])


def test_planar_depthwise_is_a_depthwise_convolution():
    rng = np.random.default_rng(0)
    x, filter = draw_array(rng, np.int8, (1, 1, 9, 2)), draw_array(rng, np.int8, (1, 1, 3, 2))
    patches = np.lib.stride_tricks.sliding_window_view(to_python_integers(x) + 5, 3, axis=2)
    expected = np.frompyfunc(integers.requantize, 3, 1)(
        (patches * to_python_integers(filter[0, 0].T)).sum(-1), 2**30, -8
    )
    actual = kernels.depthwise_conv_s8_planar(x, filter, multiplier=2**30, shift=-8, input_offset=5)
    np.testing.assert_array_equal(actual, expected.astype(np.int8), strict=True)


def test_batched_int4_matmul_matches_separate_calls():
    rng = np.random.default_rng(0)
    lhs, rhs = draw_array(rng, np.int8, (4, 3, 2)) >> 3, draw_array(rng, np.int8, 16)
    options = {
        "rhs_shape": (16, 2),
        "multiplier": 1234567890,
        "shift": -1,
        "target": Target("single", runtime="tflm_2026_10"),
    }
    expected = [kernels.mat_mult_nt_t_s4(matrix, rhs, **options) for matrix in lhs]
    np.testing.assert_array_equal(kernels.mat_mult_nt_t_s4(lhs, rhs, **options), expected)


REQUANTIZATION = {"multiplier": 3 * 2**29, "shift": -6}
SCALE = 0.75 / 64
INT4 = np.arange(-8, 8).reshape(4, 4)
PACKED = {"rhs": quant.pack_int4(INT4), "rhs_shape": (4, 4)}
LHS, RHS = (np.random.default_rng(seed).integers(-20, 20, (4, 4)).astype(np.float32) for seed in (1, 2))


def scatter_row(a, b):
    dst = jnp.zeros((2, 8, 2))
    for w, r, k in np.ndindex(4, 1, 2):
        dst = dst.at[1 + r, 2 * w + k].add(b.reshape(2, 2, 4)[:, k] @ a[w])
    return dst


@pytest.mark.parametrize(
    ("kernel", "types", "formula"),
    [
        (
            lambda a, b: kernels.mat_mult_nt_t_s8(a, b, b[0], lhs_offset=3, rhs_offset=-2, **REQUANTIZATION),
            "bb",
            lambda a, b: ((a + 3) @ (b - 2).T + b[0]) * SCALE,
        ),
        (
            lambda a, b: kernels.mat_mul_core_1x_s8(a[0, :3], b, skipped_row_elements=1, **REQUANTIZATION),
            "bb",
            lambda a, b: b[:, :3] @ a[0, :3] * SCALE,
        ),
        (
            lambda a, b: kernels.mat_mult_nt_interleaved_t_even_s4(a, bias=b[0], **PACKED, **REQUANTIZATION),
            "bi",
            lambda a, b: (a @ INT4.T + b[0]) * SCALE,
        ),
        (
            lambda a, b: kernels.mat_mult_nt_t_s16(a, b, b[0], **REQUANTIZATION),
            "hb",
            lambda a, b: (a @ b.T + b[0]) * SCALE,
        ),
        (
            lambda a, b: kernels.vec_mat_mult_t_s16_s16(a[0], b, reduced_multiplier=3 * 2**13, shift=-6),
            "hh",
            lambda a, b: b @ a[0] * SCALE,
        ),
        (
            lambda a, b: kernels.vec_mat_mul_result_acc_s16(a, b, None, a, **REQUANTIZATION),
            "hb",
            lambda a, b: a @ b.T * SCALE + a,
        ),
        (
            lambda a, b: kernels.depthwise_conv_nt_t_s8(a, b, lhs_offset=3, **REQUANTIZATION),
            "bb",
            lambda a, b: ((a + 3) * b).sum(0) * SCALE,
        ),
        (lambda a, b: kernels.elementwise_mul_acc_s16(a, b, a, **REQUANTIZATION), "hh", lambda a, b: a * b * SCALE + a),
        (
            lambda a, b: kernels.transpose_conv_row_s8_s32(
                a, b.reshape(2, 1, 2, 4), np.zeros((2, 8, 2), np.int32), stride_x=2, start_row=1
            ),
            "bb",
            scatter_row,
        ),
        (
            lambda a, b: kernels.softmax_common_s8(a, multiplier=2**30, shift=23, diff_min=-248),
            "bb",
            lambda a, b: 256 * jax.nn.softmax(a / 16) - 128,
        ),
    ],
)
def test_kernel_is_exact_and_has_gradient_of_float_formula(kernel, types, formula):
    def values(a, b):
        return kernel(*map(Trainable.of, (a, b), types)).values

    def compute_vjp(function):
        y, pullback = jax.vjp(function, LHS, RHS)
        return y, pullback(jnp.arange(y.size, dtype=np.float32).reshape(y.shape))

    (y, actual), (float_result, expected) = jax.jit(lambda: (compute_vjp(values), compute_vjp(formula)))()
    np.testing.assert_array_equal(y, kernel(*map(np.ndarray.astype, (LHS, RHS), types)))
    np.testing.assert_allclose(y, float_result, atol=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_gradient_stops_only_where_the_clamp_changed_the_integer():
    def sum_outputs(bias):
        zeros = np.zeros((4, 1), np.int8)
        options = {"multiplier": 2**30, "shift": 1, "activation_min": 0, "activation_max": 6}
        return kernels.vec_mat_mult_t_s8(zeros[0], zeros, Trainable.of(bias, np.int32), **options).values.sum()

    assert jax.grad(sum_outputs)(np.float32([-1, 0, 6, 7])).tolist() == [0, 1, 1, 0]


S8, S16 = np.zeros((4, 4), np.int8), np.zeros((4, 4), np.int16)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("vec_mat_mult_t_s8", (S8[0], S8), {"lhs_offset": -128}, "vec_mat_mult_t_s8: lhs_offset holds -128"),
        ("mat_mult_nt_t_s8", (S8, S8), {"lhs_offset": [1, 2, 3, 4]}, r"lhs_offset has shape \(4,\)"),
        ("mat_mult_nt_t_s8", (S8, S8), {"activation_max": 128}, "activation_max holds 128"),
        ("mat_mult_nt_t_s8", (S8, S8), {"activation_min": 5, "activation_max": 4}, "above activation_max"),
        ("mat_mult_nt_t_s8", (S16, S8), {}, "lhs is int16; it must be int8"),
        ("mat_mult_nt_t_s8", (S8, S8[:, :3]), {}, r"\(\.\.\., K\)"),
        ("mat_mult_nt_t_s8", (S8, S8, [1, 2]), {}, "bias has shape"),
        ("mat_mult_nt_t_s8", (S8, None), {}, "rhs is None"),
        ("mat_mult_nt_t_s8", (S8, S8), {"target": "m4"}, "it must be a Target"),
        ("mat_mult_s8", (np.zeros((5, 4), np.int8), S8), {}, "1 to 4 rows"),
        ("mat_mul_core_1x_s8", (S8[0], S8), {"skipped_row_elements": 5}, "cannot skip 5"),
        ("mat_mult_nt_interleaved_t_even_s4", (S8[:, :3], S8[0]), {"rhs_shape": (2, 3)}, "an even K"),
        ("mat_mult_nt_t_s4", (S8, S8[0]), {"rhs_shape": (4, 4)}, "take 8 bytes, not 4"),
        ("mat_mult_nt_t_s16", (S16, S8), {"shift": 8}, "shift holds 8"),
        ("mat_mult_nt_t_s16", (S16, S8, [2**31] * 4), {"is_int32_bias": True}, "bias holds 2147483648"),
        ("depthwise_conv_nt_t_s8", (S8, S8[:1]), {}, r"\(K, C\)"),
        ("depthwise_conv_s8_planar", (S8[None, None], S8[None, None]), {"stride": (1, 2)}, "stride is"),
        ("depthwise_conv_s8_planar", (S8[None, None, :, :2], S8[None, None]), {}, "the same channels"),
        ("vec_mat_mul_result_acc_s8_s16", (S8, S8, None, S16[0]), {}, "lhs, rhs and dst are"),
    ],
)
def test_invalid_arguments_are_rejected(name, arguments, options, message):
    with pytest.raises(HeliajaxError, match=message):
        getattr(kernels, name)(*arguments, **REQUANTIZATION | options)


def test_row_that_overruns_ring_buffer_is_rejected():
    with pytest.raises(HeliajaxError, match=r"it needs \(1, 7, 1\)"):
        kernels.transpose_conv_row_s8_s32(S8, S8[None, None], np.zeros((1, 6, 1), np.int32))
