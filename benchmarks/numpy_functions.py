"""Plain NumPy versions of the support functions, which `functions.py` times. Most are named after the C function."""

import numpy as np

from heliajax import quant

MULTIPLIER = 1518500250
REDUCED_MULTIPLIER = (MULTIPLIER + 2**15) >> 16
SHIFT = -9

EXP_MINUS_ONE_EIGHTH = 1895147668  # Q0.31
ONE_THIRD = 715827883  # Q0.31
FORTY_EIGHT_SEVENTEENTHS = 1515870810  # Q2.29
MINUS_THIRTY_TWO_SEVENTEENTHS = -1010580540  # Q2.29


def doubling_high_mult(a, b):
    return (np.int64(a) * b + 2**30) >> 31


def divide_by_power_of_two(x, exponent):
    """Rounds ties away from zero."""
    half = 1 << exponent >> 1
    return (x + half - (x < 0)) >> exponent


def requantize(x):
    return divide_by_power_of_two(doubling_high_mult(x, MULTIPLIER), -SHIFT)


def requantize_s64(x):
    return ((x * REDUCED_MULTIPLIER >> (14 - SHIFT)) + 1) >> 1


def saturate(x, dtype):
    limits = np.iinfo(dtype)
    return x.clip(limits.min, limits.max).astype(dtype)


def size_mul(a, b):
    product = np.int64(a) * b
    is_invalid = (a < 0) | (b < 0) | (product >= 2**31)
    return np.where(is_invalid, -1, product).astype(np.int32)


def multiply_matrices(lhs, rhs):
    """Returns `lhs @ rhs.T`. float64 is exact here and uses BLAS; NumPy's integer product is far slower."""
    return (lhs.astype(np.float64) @ rhs.astype(np.float64).T).astype(np.int64)


def unpack_int4(packed, shape):
    low_nibbles = (packed << 4) >> 4
    high_nibbles = packed >> 4
    return np.stack([low_nibbles, high_nibbles], -1).reshape(shape)


def exp_on_negative_values(value):
    """Maps Q5.26 to Q0.31: a Taylor series around -1/8, times a factor for each higher bit."""
    fraction = np.int64(value & (2**24 - 1)) - 2**24
    x = 32 * fraction + 2**28
    x_squared = doubling_high_mult(x, x)
    series = divide_by_power_of_two(doubling_high_mult(x_squared, x_squared), 2) + doubling_high_mult(x_squared, x)
    series = x + divide_by_power_of_two(doubling_high_mult(series, ONE_THIRD) + x_squared, 1)
    result = EXP_MINUS_ONE_EIGHTH + doubling_high_mult(EXP_MINUS_ONE_EIGHTH, series)
    for bit in range(7):
        factor = round(2**31 * np.exp(-(2.0 ** (bit - 2))))
        is_set = (fraction - value) >> (24 + bit) & 1
        result = np.where(is_set, doubling_high_mult(result, factor), result)
    return np.where(value == 0, 2**31 - 1, result).astype(np.int32)


def one_over_one_plus_x(value):
    """Maps Q0.31 to Q0.31 with three Newton-Raphson iterations."""
    half_denominator = (np.int64(value) + 2**31) >> 1
    estimate = FORTY_EIGHT_SEVENTEENTHS + doubling_high_mult(half_denominator, MINUS_THIRTY_TWO_SEVENTEENTHS)
    for _ in range(3):
        residual = 2**29 - doubling_high_mult(half_denominator, estimate)
        estimate = estimate + 4 * doubling_high_mult(estimate, residual)
    return saturate(2 * estimate, np.int32)


def softmax(x):
    exp_table = exp_on_negative_values(doubling_high_mult(-np.arange(256) << 22, MULTIPLIER))
    row_maxima = x.max(-1, keepdims=True).astype(np.int32)
    exponentials = exp_table[row_maxima - x]
    row_sums = divide_by_power_of_two(np.int64(exponentials), 12).sum(-1, keepdims=True)
    leading_zeros = 32 - np.frexp(row_sums)[1].astype(np.int64)
    reciprocals = one_over_one_plus_x((row_sums << leading_zeros) - 2**31)
    probabilities = divide_by_power_of_two(doubling_high_mult(reciprocals, exponentials), 35 - leading_zeros)
    return saturate(probabilities - 128, np.int8)


def fused_multiply_add(a, b, c):
    return (np.float64(a) * b + c).astype(np.float32)


def sqrt_s16_tablefree_element(value):
    """Refines a bit-level estimate of the inverse square root twice."""
    x = np.float32(value) * np.float32(1000 / 2**14)
    estimate = (quant.SQRT_S16_TABLEFREE_MAGIC - (x.view(np.int32) >> 1)).view(np.float32)
    refined = estimate * fused_multiply_add(x * estimate, estimate, quant.SQRT_S16_TABLEFREE_K0)
    return (x * refined * fused_multiply_add(x * refined, refined, quant.SQRT_S16_TABLEFREE_K1)).astype(np.int16)


def interpolate_table(table, position):
    table = np.float32(table.round(9))
    index = np.minimum(position.astype(np.int32), len(table) - 2)
    return table[index] + np.diff(table)[index] * (position - np.float32(index))


def tanh(x):
    table = np.tanh(np.arange(385) / 64)
    magnitude = interpolate_table(table, 64 * np.minimum(np.abs(x), 6))
    return np.copysign(np.where(np.abs(x) >= 6, 1, magnitude), x)


def sigmoid(x):
    table = np.exp2(np.arange(257) / 256)
    exponent = np.maximum(-np.abs(x), -80) * np.float32(np.log2(np.e))
    mantissa = interpolate_table(table, 256 * (exponent - np.floor(exponent)))
    exponential = np.ldexp(mantissa, np.floor(exponent).astype(np.int32))
    return np.where(x >= 0, 1, exponential) / (1 + exponential)


def hard_swish(x):
    gate = fused_multiply_add(x, np.float32(1 / 6), 0.5).clip(0, 1)
    return (x * gate).astype(x.dtype)


def transpose_conv_row(lhs, rhs, dst):
    """Adds one input row's products with a `[16, 3, 3, 64]` filter to `dst`, at stride 2."""
    products = multiply_matrices(lhs, rhs.reshape(-1, 64))
    products_by_column = products.reshape(-1, 16, 3, 3).transpose(3, 2, 0, 1)
    result = dst.copy()
    for column in range(3):
        result[:, column : column + 2 * len(lhs) : 2] += products_by_column[column]
    return result


def depthwise_conv_s8_planar(x, filter):
    """Applies a 3x3 filter with VALID padding."""
    x = x.astype(np.int32)
    height = x.shape[1] - 2
    width = x.shape[2] - 2
    accumulators = sum(
        x[:, row : row + height, column : column + width] * filter[0, row, column] for row, column in np.ndindex(3, 3)
    )
    return saturate(requantize(accumulators), np.int8)
