"""Compares each lowering, for the CPU and for accelerators, with a direct implementation of its formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from heliajax import Target
from heliajax.kernels import float_products, lowering
from heliajax.kernels.lowering import layout
from heliajax.kernels.window import Window

# Image, filter[O, KH, KW, C / groups], stride, dilation, padding. Each row selects a different code path.
CONVOLUTIONS = {
    "one pixel at a time": ((2, 5, 6, 32), (32, 3, 3, 32), (1, 1), (1, 1), "SAME"),
    "tiled output, odd width": ((2, 6, 11, 3), (8, 3, 3, 3), (1, 1), (2, 1), "SAME"),
    "strided, unused input": ((1, 8, 18, 8), (5, 3, 4, 8), (2, 3), (1, 1), "VALID"),
    "stride above kernel size": ((2, 7, 7, 16), (32, 1, 2, 16), (2, 3), (1, 1), "SAME"),
    "dilated": ((2, 6, 12, 4), (6, 2, 3, 4), (1, 2), (1, 3), "SAME"),
    "many channels": ((1, 5, 5, 64), (16, 3, 3, 64), (2, 1), (1, 2), "SAME"),
    "many taps": ((2, 1, 90, 2), (4, 1, 70, 2), (1, 1), (1, 1), "SAME"),
    "one column": ((2, 13, 1, 6), (7, 4, 1, 6), (2, 1), (1, 1), "SAME"),
    "groups": ((2, 4, 5, 6), (9, 2, 2, 2), (1, 1), (1, 1), "SAME"),
    "large groups": ((1, 3, 3, 144), (4, 2, 2, 72), (1, 1), (1, 1), "VALID"),
    "depthwise": ((4, 5, 6, 32), (32, 3, 3, 1), (1, 1), (1, 1), "SAME"),
    "depthwise by rows": ((2, 7, 6, 5), (10, 2, 3, 1), (2, 1), (1, 2), "SAME"),
    "depthwise, strided": ((2, 9, 10, 6), (6, 3, 4, 1), (2, 3), (2, 2), "VALID"),
    "depthwise, many taps": ((2, 8, 9, 3), (3, 6, 7, 1), (1, 2), (1, 1), "SAME"),
}


@pytest.fixture(params=["cpu", "accelerator"])
def backend(request, monkeypatch):
    monkeypatch.setattr(layout, "is_cpu_backend", lambda: request.param == "cpu")
    monkeypatch.setattr(layout, "MIN_OPTIMIZED_SIZE", 1)


def draw_codes(shape, dtype, seed):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def convolve_directly(x, filter, window):
    """Convolves by gathering patches, in the type and array library of `x`."""
    xp = np if isinstance(x, np.ndarray) else jnp
    height, width = window.output
    top, left = window.padding
    groups = x.shape[3] // filter.shape[3]
    x = xp.pad(x, ((0, 0), (top, 100), (left, 100), (0, 0)))
    rows = np.arange(height)[:, None] * window.stride[0] + np.arange(window.size[0]) * window.dilation[0]
    columns = np.arange(width)[:, None] * window.stride[1] + np.arange(window.size[1]) * window.dilation[1]
    patches = x[:, rows][:, :, :, columns].reshape(len(x), *rows.shape, *columns.shape, groups, -1)
    sums = xp.einsum("nhywxgc,goyxc->nhwgo", patches, filter.reshape(groups, -1, *filter.shape[1:]))
    return sums.reshape(len(x), height, width, -1)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_integer_convolution_matches_reference_with_constant_and_traced_weights(name, backend):
    image_shape, shape, *geometry = CONVOLUTIONS[name]
    window = Window.of(image_shape, shape[1:3], *geometry)
    int8_x = draw_codes(image_shape, np.int8, 0)
    int16_x = draw_codes(image_shape, np.int16, 1)
    filter = draw_codes(shape, np.int8, 2)

    def convolve_both_widths(int8_x, int16_x, traced_filter, offset):
        int8_sums = lowering.convolve(int8_x, traced_filter, offset, window)
        int16_sums = lowering.convolve(int16_x, filter, 0, window, use_int64=True)
        return int8_sums, int16_sums

    with jax.enable_x64(True):
        int8_sums, int16_sums = jax.jit(convolve_both_widths)(int8_x, int16_x, filter, np.int32(128))
    int64_filter = filter.astype(np.int64)
    np.testing.assert_array_equal(int8_sums, convolve_directly(int8_x.astype(np.int64) + 128, int64_filter, window))
    np.testing.assert_array_equal(int16_sums, convolve_directly(int16_x.astype(np.int64), int64_filter, window))


@pytest.mark.parametrize("row_count", [1, 4, 32])
def test_product_of_two_column_concatenation_and_constant_weights_matches_numpy(row_count):
    """Without the barrier in `products.dot`, XLA in JAX 0.12.2 fails to compile this for the CPU."""
    parts = [draw_codes((row_count, 2), np.int8, seed) for seed in range(3)]
    weights = draw_codes((5, 6), np.int8, 3)

    def multiply_concatenation(parts):
        return lowering.matmul(jnp.concatenate(parts, axis=1), weights)

    expected = np.concatenate(parts, axis=1).astype(np.int32) @ weights.T.astype(np.int32)
    np.testing.assert_array_equal(jax.jit(multiply_concatenation)(parts), expected, strict=True)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_float_convolution_and_gradients_match_reference(name, monkeypatch):
    monkeypatch.setattr(layout, "MIN_OPTIMIZED_SIZE", 1)
    image_shape, shape, *geometry = CONVOLUTIONS[name]
    window = Window.of(image_shape, shape[1:3], *geometry)
    output_shape = (image_shape[0], *window.output, shape[0])
    # Small integers make every order of summation exact.
    x = (draw_codes(image_shape, np.int8, 0) >> 4).astype(np.float32)
    filter = (draw_codes(shape, np.int8, 1) >> 4).astype(np.float32)
    cotangent = (draw_codes(output_shape, np.int8, 2) >> 4).astype(np.float32)

    def compute_output_and_gradients(convolution, x, filter):
        y, backward = jax.vjp(functools.partial(convolution, window=window), x, filter)
        return y, *backward(cotangent)

    compiled = jax.jit(compute_output_and_gradients, static_argnums=0)
    actual = compiled(float_products.convolve, x, filter)
    expected = compiled(convolve_directly, x, filter)
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_values, expected_values)


def requantize_directly(x, multiplier, shift, rounding):
    """Requantizes with Python's unbounded integers."""
    if rounding == "single":
        return (x * multiplier + 2 ** (30 - shift)) >> (31 - shift)
    right_shift = max(-shift, 0)
    high_word = (x * 2 ** max(shift, 0) * multiplier + 2**30) >> 31
    magnitude = (abs(high_word) + 2**right_shift // 2) >> right_shift
    return int(np.sign(high_word)) * magnitude


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(4, 31), st.integers(-31, 2), st.sampled_from(["double", "single"]), st.integers(0, 99))
def test_requantize_matches_reference_with_and_without_bound(bits, min_shift, rounding, seed):
    rng = np.random.default_rng(seed)
    bound = 2**bits - 1
    shift = np.minimum(rng.integers(min_shift, min_shift + 8, 16), min(31 - bits, 30)).astype(np.int32)
    # Power-of-two multipliers and sums with trailing zero bits give ties.
    multiplier = np.where(np.arange(16) % 2, 2**30, rng.integers(2**30, 2**31, 16)).astype(np.int32)
    sums = rng.integers(-bound, bound, (64, 16), endpoint=True)
    sums[:32] = (sums[:32] >> bits // 2 << bits // 2).clip(-bound)
    sums[0], sums[1] = bound, -bound
    python_integers = [array.astype(object) for array in (sums, multiplier, shift)]
    expected = np.vectorize(requantize_directly)(*python_integers, rounding)
    for limit in (bound, None):
        with jax.enable_x64(True):
            requantize = functools.partial(lowering.requantize, target=Target(rounding), bound=limit)
            actual = jax.jit(lambda x, f=requantize: f(x, multiplier, shift))(sums.astype(np.int32))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("combine", "reference"), [(lax.add, np.sum), (lax.max, np.max), (lax.min, np.min)])
def test_per_channel_reduction_matches_numpy(combine, reference, backend):
    a, b = (draw_codes((6, 5, 3), np.int8, seed).astype(np.float32) for seed in range(2))
    actual = jax.jit(lambda a, b: lowering.reduce_per_channel(jnp.multiply, a, b, channels=3, combine=combine))(a, b)
    np.testing.assert_array_equal(actual, reference(a * b, (0, 1)))


def test_control_dependency_changes_no_bit():
    x = np.float32([-0.0, np.nan, np.inf, 1e-40, 3])
    result = jax.jit(lowering.add_control_dependency)(np.float32([np.nan]), x)
    np.testing.assert_array_equal(np.asarray(result).view(np.int32), x.view(np.int32))


@pytest.mark.parametrize("size", [(2, 2), (3, 5), (9, 40), (2, 33)])
@pytest.mark.parametrize(("combine", "reference", "identity"), [(lax.add, np.sum, 0), (lax.max, np.max, -128)])
def test_window_reduction_matches_numpy(size, combine, reference, identity, backend):
    x = draw_codes((2, 9, 40, 3), np.int8, 0)
    window = Window.of(x.shape, size, (2, 1), (1, 1), "VALID")
    actual = jax.jit(lambda x: lowering.reduce_windows(x, window, combine, identity, np.int32))(x)
    windows = np.lib.stride_tricks.sliding_window_view(x, size, (1, 2))
    np.testing.assert_array_equal(actual, reference(windows, (4, 5))[:, ::2])


@pytest.mark.parametrize("largest", [1, 127, 2039, 3000])
def test_division_by_counts_is_exact_around_every_multiple(largest):
    counts = np.arange(max(largest - 15, 1), largest + 1, dtype=np.int32)[None, :, None]
    multiples = np.arange(130, dtype=np.int32)[:, None, None, None] * counts
    x = (multiples - np.int32([0, 1])).clip(0)
    with jax.enable_x64(True):
        actual = jax.jit(lambda x: lowering.divide_by_counts(x, counts, 129 * largest))(x)
    np.testing.assert_array_equal(actual, x // counts)


@pytest.mark.parametrize(("size", "stride"), [((2, 2), (2, 2)), ((3, 4), (2, 1)), ((1, 2), (2, 3))])
@pytest.mark.parametrize(("combine", "identity"), [(lax.add, 0.0), (lax.max, -np.inf)])
def test_pool_gradient_matches_reduce_window(size, stride, combine, identity):
    x = np.random.default_rng(0).permutation(2 * 7 * 8 * 3).reshape(2, 7, 8, 3).astype(np.float32) - 100
    window = Window.of(x.shape, size, stride, (1, 1), "SAME")
    pool = functools.partial(lowering.pool_floats, window=window, combine=combine)

    def pool_with_lax(x):
        return lax.reduce_window(x, identity, combine, (1, *size, 1), (1, *stride, 1), "SAME")

    def compute_gradient(function):
        return jax.jit(jax.grad(lambda x: (function(x) ** 2).sum()))(x)

    np.testing.assert_array_equal(compute_gradient(pool), compute_gradient(pool_with_lax))


def test_tied_maxima_share_the_gradient():
    x = np.float32([1, 1, 0, 2]).reshape(1, 1, 4, 1)
    window = Window.of((1, 1, 4, 1), (1, 2), (1, 2))
    gradient = jax.grad(lambda x: lowering.pool_floats(x, window, lax.max).sum())(x)
    assert gradient.ravel().tolist() == [0.5, 0.5, 0, 1]
