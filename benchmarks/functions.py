"""Times each family of support functions and float activations beside a plain NumPy version.

    python benchmarks/functions.py [part of a family's name]

Each function is called without `jit`, as a user would call it, and its result is awaited. heliajax receives JAX arrays
and NumPy receives NumPy arrays. Each figure is the fastest of several calls after the first, which compiles. The two
versions must give the same bits. The exit status is 1 if heliajax is slower on any large input.
"""

import sys
import timeit
from functools import partial

import jax
import numpy as np
import numpy_functions
from numpy_functions import (
    MULTIPLIER,
    REDUCED_MULTIPLIER,
    SHIFT,
    multiply_matrices,
    requantize,
    requantize_s64,
    saturate,
)

from heliajax import Target, kernels, quant

SMALL_SIZE = 2**10
LARGE_SIZE = 2**21
REQUANTIZATION = {"multiplier": MULTIPLIER, "shift": SHIFT}
SCALAR_TARGET = Target(core="m4")
rng = np.random.default_rng(0)


def generate_integers(dtype, *shape, low=None, high=None):
    """Returns uniform integers from `low` to `high` inclusive; by default over the range of `dtype`."""
    limits = np.iinfo(dtype)
    low = limits.min if low is None else low
    high = limits.max if high is None else high
    return rng.integers(low, high, shape, dtype, endpoint=True)


def generate_matrices(size, dtype=np.int8):
    return generate_integers(dtype, size // 256, 256), generate_integers(np.int8, 64, 256)


def make_pair_generator(dtype):
    return lambda size: tuple(generate_integers(dtype, 2, size))


def generate_float32(size):
    return (rng.normal(0, 3, size).astype(np.float32),)


def generate_float16(size):
    return (rng.normal(0, 3, size).astype(np.float16),)


INPUT_WEIGHTS, HIDDEN_WEIGHTS = generate_integers(np.int8, 2, 64, 64)
LSTM_GATE = kernels.LstmGate(INPUT_WEIGHTS, HIDDEN_WEIGHTS, MULTIPLIER, SHIFT, MULTIPLIER, SHIFT)
# The NumPy version looks up the int16 sigmoid in a precomputed table.
SIGMOID_TABLE = np.asarray(kernels.activation_s16(np.arange(2**16).astype(np.int16), type="SIGMOID"))


def compute_lstm_gate(x, hidden):
    input_term = requantize(multiply_matrices(x, INPUT_WEIGHTS))
    recurrent_term = requantize(multiply_matrices(hidden, HIDDEN_WEIGHTS))
    return SIGMOID_TABLE[saturate(input_term + recurrent_term, np.int16)]


# For each family: a generator of arguments with about `size` input values, the heliajax call, and the NumPy version.
FAMILIES = {
    "requantize": (
        lambda size: (generate_integers(np.int32, size),),
        partial(quant.requantize, **REQUANTIZATION),
        lambda x: np.int32(requantize(x)),
    ),
    "requantize_s64": (
        lambda size: (generate_integers(np.int64, size, low=-(2**36), high=2**36),),
        lambda x: quant.requantize_s64(x, REDUCED_MULTIPLIER, SHIFT),
        lambda x: np.int32(requantize_s64(x)),
    ),
    "doubling_high_mult": (
        make_pair_generator(np.int32),
        quant.doubling_high_mult,
        lambda a, b: saturate(numpy_functions.doubling_high_mult(a, b), np.int32),
    ),
    "sqrdmulh_s16": (
        make_pair_generator(np.int16),
        quant.sqrdmulh_s16,
        lambda a, b: saturate((np.int32(a) * b + 2**14) >> 15, np.int16),
    ),
    "select_using_mask": (
        lambda size: tuple(generate_integers(np.int32, 3, size)),
        quant.select_using_mask,
        lambda mask, a, b: (mask & a) ^ (~mask & b),
    ),
    "pack_q15x2_32x1": (
        make_pair_generator(np.int32),
        quant.pack_q15x2_32x1,
        lambda a, b: (a & 65535) | (b << 16),
    ),
    "exp_on_negative_values": (
        lambda size: (generate_integers(np.int32, size, high=0),),
        quant.exp_on_negative_values,
        numpy_functions.exp_on_negative_values,
    ),
    "one_over_one_plus_x": (
        lambda size: (generate_integers(np.int32, size, low=0),),
        quant.one_over_one_plus_x_for_x_in_0_1,
        numpy_functions.one_over_one_plus_x,
    ),
    "sqrt_s16_tablefree_element": (
        lambda size: (generate_integers(np.int32, size, low=1, high=32767),),
        lambda x: quant.sqrt_s16_tablefree_element(x, 1000.0),
        numpy_functions.sqrt_s16_tablefree_element,
    ),
    "get_nearest_neighbor": (
        lambda size: (np.arange(size, dtype=np.int32),),
        lambda i: quant.get_nearest_neighbor(i, 10**5, 0.3, 0.5, half_pixel_centers=True),
        lambda i: np.floor((np.float32(i) + 0.5) * np.float32(0.3)).astype(np.int32).clip(0, 10**5 - 1),
    ),
    "size_mul": (
        lambda size: (
            generate_integers(np.int32, size, low=-1, high=2**17),
            generate_integers(np.int64, size, low=-1, high=2**17),
        ),
        quant.size_mul,
        numpy_functions.size_mul,
    ),
    "clamp_f16h": (generate_float16, lambda x: quant.clamp_f16h(x, 6, -1), lambda x: np.fmax(np.fmin(x, 6), -1)),
    "clamp": (
        lambda size: (generate_integers(np.int32, size),),
        lambda x: quant.clamp(x, 2**30, -1),
        lambda x: np.maximum(np.minimum(x, 2**30), -1),
    ),
    "mat_mult_nt_t_s8": (
        generate_matrices,
        partial(kernels.mat_mult_nt_t_s8, **REQUANTIZATION),
        lambda a, b: saturate(requantize(multiply_matrices(a, b)), np.int8),
    ),
    "mat_mult_nt_t_s4": (
        lambda size: (generate_matrices(size)[0], generate_integers(np.int8, 64 * 128)),
        partial(kernels.mat_mult_nt_t_s4, rhs_shape=(64, 256), **REQUANTIZATION),
        lambda a, b: saturate(requantize(multiply_matrices(a, numpy_functions.unpack_int4(b, (64, 256)))), np.int8),
    ),
    "mat_mult_nt_t_s16": (
        partial(generate_matrices, dtype=np.int16),
        partial(kernels.mat_mult_nt_t_s16, **REQUANTIZATION),
        lambda a, b: saturate(requantize_s64(multiply_matrices(a, b)), np.int16),
    ),
    "vec_mat_mult_t_s8": (
        lambda size: (generate_integers(np.int8, 256), generate_integers(np.int8, size // 256, 256)),
        partial(kernels.vec_mat_mult_t_s8, **REQUANTIZATION),
        lambda a, b: saturate(requantize(multiply_matrices(a, b)), np.int8),
    ),
    "depthwise_conv_nt_t_s8": (
        lambda size: (generate_integers(np.int8, size // 288, 9, 32), generate_integers(np.int8, 9, 32)),
        partial(kernels.depthwise_conv_nt_t_s8, **REQUANTIZATION),
        lambda a, b: saturate(requantize((np.int32(a) * b).sum(-2)), np.int8),
    ),
    "depthwise_conv_s8_planar": (
        lambda size: (generate_integers(np.int8, 1, size // 128, 16, 8), generate_integers(np.int8, 1, 3, 3, 8)),
        partial(kernels.depthwise_conv_s8_planar, **REQUANTIZATION),
        numpy_functions.depthwise_conv_s8_planar,
    ),
    "transpose_conv_row_s8_s32": (
        lambda size: (
            generate_integers(np.int8, size // 64, 64),
            generate_integers(np.int8, 16, 3, 3, 64),
            np.ones((3, size // 32 + 1, 16), np.int32),
        ),
        partial(kernels.transpose_conv_row_s8_s32, stride_x=2),
        numpy_functions.transpose_conv_row,
    ),
    "elementwise_mul_s16_s8": (
        make_pair_generator(np.int16),
        partial(kernels.elementwise_mul_s16_s8, **REQUANTIZATION),
        lambda a, b: saturate(requantize(np.int32(a) * b), np.int8),
    ),
    "softmax_common_s8": (
        lambda size: (generate_integers(np.int8, size // 16, 16),),
        partial(kernels.softmax_common_s8, multiplier=MULTIPLIER, shift=22, diff_min=-496),
        numpy_functions.softmax,
    ),
    "lstm_calculate_gate_s8_s16": (
        lambda size: tuple(generate_integers(np.int8, 2, size // 128, 64)),
        partial(kernels.lstm_calculate_gate_s8_s16, gate=LSTM_GATE),
        compute_lstm_gate,
    ),
    # A bare `x.clip(0, 6)` is faster than either, but keeps the subnormals that Helium flushes.
    "activation_f32 RELU6": (
        generate_float32,
        partial(kernels.activation_f32, type="RELU6"),
        lambda x: x.clip(0, 6) * (x >= 2.0**-126),
    ),
    "activation_f32 TANH": (
        generate_float32,
        partial(kernels.activation_f32, type="TANH", target=SCALAR_TARGET),
        numpy_functions.tanh,
    ),
    "activation_f32 SIGMOID": (
        generate_float32,
        partial(kernels.activation_f32, type="SIGMOID"),
        numpy_functions.sigmoid,
    ),
    "activation_f16 HARDSWISH": (
        generate_float16,
        partial(kernels.activation_f16, type="HARDSWISH", target=SCALAR_TARGET),
        lambda x: x * (x * np.float16(1 / 6) + 0.5).clip(0, 1),
    ),
    "hard_swish_f32": (generate_float32, kernels.hard_swish_f32, numpy_functions.hard_swish),
    "hard_swish_f16": (
        generate_float16,
        partial(kernels.hard_swish_f16, target=SCALAR_TARGET),
        numpy_functions.hard_swish,
    ),
    "prelu_f32": (generate_float32, lambda x: kernels.prelu_f32(x, 0.3), lambda x: np.where(x >= 0, x, x * 0.3)),
    "prelu_f16": (generate_float16, lambda x: kernels.prelu_f16(x, 0.3), lambda x: np.where(x >= 0, x, x * 0.3)),
}


def measure_microseconds(function, arguments, call_count):
    durations = timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=call_count)
    return 1e6 * min(durations)


def measure_family(name, size, call_count):
    """Asserts that heliajax and NumPy agree, and returns the microseconds per call of each."""
    generate_arguments, heliajax_function, numpy_function = FAMILIES[name]
    arguments = generate_arguments(size)
    actual = heliajax_function(*arguments)
    expected = numpy_function(*arguments)
    np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)

    with jax.enable_x64(True):
        device_arguments = jax.device_put(arguments)
    heliajax_time = measure_microseconds(heliajax_function, device_arguments, call_count)
    numpy_time = measure_microseconds(numpy_function, arguments, call_count)
    return heliajax_time, numpy_time


def main(name_filter=""):
    sizes = f"{SMALL_SIZE} and for {LARGE_SIZE} input values"
    print(f"JAX {jax.__version__} on {jax.default_backend()}; microseconds for {sizes}")
    print(f"{'':28}{'small':>8}{'NumPy':>8}{'large':>9}{'NumPy':>9}{'speed-up':>10}")

    slower_names = []
    for name in FAMILIES:
        if name_filter not in name:
            continue
        small_time, numpy_small_time = measure_family(name, SMALL_SIZE, call_count=50)
        large_time, numpy_large_time = measure_family(name, LARGE_SIZE, call_count=7)
        speedup = numpy_large_time / large_time
        small_cells = f"{small_time:8.0f}{numpy_small_time:8.0f}"
        large_cells = f"{large_time:9.0f}{numpy_large_time:9.0f}"
        print(f"{name:28}{small_cells}{large_cells}{speedup:9.1f}x")
        if speedup < 1:
            slower_names.append(name)

    if slower_names:
        sys.exit(f"slower than NumPy on the large input: {', '.join(slower_names)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
