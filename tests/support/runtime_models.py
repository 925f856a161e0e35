"""Scalar models of the formulas that depend on the runtime, in Python numbers. They use no heliajax code."""

import functools
import math
import struct
from fractions import Fraction

INT32_MAX = 2**31 - 1


def to_float32(x):
    return struct.unpack("f", struct.pack("f", x))[0]


def clamp(x, low, high):
    return min(max(x, low), high)


def saturate(x, bits):
    return clamp(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def round_half_away(x):
    magnitude = math.floor(abs(x))
    magnitude += 2 * (abs(x) - magnitude) >= 1
    return magnitude if x >= 0 else -magnitude


@functools.cache
def quantize_multiplier(real):
    fraction, shift = math.frexp(real)
    multiplier = round_half_away(fraction * 2**31)
    return (2**30, shift + 1) if multiplier == 2**31 else (multiplier, shift)


def requantize(x, multiplier, shift, rounding="double"):
    if rounding == "single":
        return (x * multiplier + 2 ** (30 - shift)) >> (31 - shift)
    product = ((x << max(shift, 0)) * multiplier + 2**30) >> 31
    if shift >= 0:
        return product
    magnitude = (abs(product) + 2 ** (-shift - 1)) >> -shift
    return magnitude if product >= 0 else -magnitude


def quantize_by_reciprocal(x, scale, zero_point, bits):
    return saturate(round_half_away(to_float32(x * to_float32(1 / scale))) + zero_point, bits)


def quantize_by_division(x, scale, zero_point, bits):
    return saturate(round_half_away(to_float32(x / scale)) + zero_point, bits)


def compute_hard_swish_int16(inputs, input_scale, output_scale, runtime, rounding):
    if runtime == "helia_rt":
        three, six = (int(to_float32(to_float32(limit / input_scale) + 0.5)) for limit in (3, 6))
    else:
        three, six = (round_half_away(limit / input_scale) for limit in (3, 6))

    def compute_product(x, prescale):
        return x * ((clamp(x + three, 0, six) + 2**prescale // 2) >> prescale)

    def fits_int32(prescale):
        if runtime == "helia_rt":
            return 32767 * six >> prescale <= INT32_MAX
        return all(-(2**31) <= compute_product(x, prescale) <= INT32_MAX for x in range(32767, -32769, -1))

    prescale = next(filter(fits_int32, range(32)))
    multiplier, shift = quantize_multiplier(input_scale * input_scale / (6 * output_scale) * 2**prescale)
    return [saturate(requantize(compute_product(x, prescale), multiplier, shift, rounding), 16) for x in inputs]


REAL_FUNCTIONS = {
    "hard_swish": lambda x: x * (clamp(x + 3, 0, 6) / 6),
    "logistic": lambda x: 1 / (1 + math.exp(-x)) if x > -700 else 0,
    "tanh": math.tanh,
}


def compute_table_entry(op, x, input_scale, input_zero_point, output_scale, output_zero_point):
    real = REAL_FUNCTIONS[op]((x - input_zero_point) * input_scale)
    return saturate(round(real / output_scale + output_zero_point), 8)


def compute_rescaled_relu6(x, input_scale, input_zero_point, output_scale, output_zero_point, bits):
    rescaled = requantize(x - input_zero_point, *quantize_multiplier(input_scale / output_scale))
    return saturate(clamp(rescaled, 0, round(6 / output_scale)) + output_zero_point, bits)


def compute_rounded_mean(total, count, ratio):
    """Returns heliaAOT's mean of `count` values that sum to `total`, without zero points."""
    multiplier, shift = quantize_multiplier(ratio)
    candidates = (((multiplier << bits) + count // 2) // count for bits in range(min(32, 31 + shift) + 1))
    extra_bits, folded = max((bits, value) for bits, value in enumerate(candidates) if value <= INT32_MAX)
    return requantize(total, folded, shift - extra_bits)


def compute_comparison_keys(a, b, a_qparams, b_qparams, is_normalized):
    """Returns the two integers that an int16 comparison compares. Each of the qparams is (scale, zero point)."""
    divisor, left_shift = 1, 8
    if is_normalized:
        divisor = 2 * max(a_qparams[0], b_qparams[0])
        left_shift = 14 if a_qparams[1] or b_qparams[1] else 15
    pairs = (a, a_qparams), (b, b_qparams)
    return [requantize((x - zero) << left_shift, *quantize_multiplier(scale / divisor)) for x, (scale, zero) in pairs]


@functools.cache
def make_softmax_table(function, start, stop):
    def sample(index):
        return 32768 * function(start + index * (stop - start) / 512)

    table = []
    for index in range(512):
        knot = round(sample(index))
        interpolated = round((knot + round(sample(index + 1))) / 2)
        table.append(saturate(knot - round((interpolated - round(sample(index + 0.5))) / 2), 16))
    return [*table, saturate(round(sample(512)), 16)]


def _invert_one_plus(x):
    return 1 / (1 + x)


def interpolate(table, x):
    index, fraction = divmod(x + 32768, 128)
    return table[index] + (((table[index + 1] - table[index]) * fraction + 64) >> 7)


def compute_softmax_int16(row, scale):
    multiplier, shift = quantize_multiplier(scale / (10 / 65535))
    differences = [saturate(requantize(x - max(row), multiplier, shift) + 32767, 16) for x in row]
    exponentials = [interpolate(make_softmax_table(math.exp, -10, 0), x) for x in differences]
    total = sum(exponentials)
    headroom = 32 - total.bit_length()
    normalized = ((total << (headroom - 1)) + 2**13) >> 14
    reciprocal = interpolate(make_softmax_table(_invert_one_plus, 0, 1), saturate(normalized - 98304, 16))
    return [saturate(((x * reciprocal >> (30 - headroom)) + 1) >> 1, 16) for x in exponentials]


def compute_outer_rsqrt_knots(input_scale, output_scale):
    """Returns the entries of heliaAOT's int16 RSQRT table for the inputs 0 and 32768."""
    lowest, highest = -32768 * input_scale, to_float32(32767 * input_scale)
    highest_output = to_float32(32767 * output_scale)
    inverse_scale = to_float32(65536 / to_float32(highest_output + 32768 * output_scale))
    spacing = to_float32(highest - lowest) / 512

    def sample(x):
        x = to_float32(x)
        return round(to_float32((to_float32(1 / math.sqrt(x)) if x > 0 else highest_output) * inverse_scale))

    origin = to_float32(lowest + 256 * spacing)
    interpolated = round(to_float32(sample(origin) + sample(origin + spacing)) / 2)
    correction = round(to_float32(interpolated - sample(origin + spacing / 2)) / 2)
    return saturate(sample(origin) - correction, 16), saturate(sample(highest), 16)


def compute_tablefree_sqrt(x, scale, magic, first_constant, second_constant):
    if x <= 0:
        return 0
    radicand = to_float32(x * 2**-14 * scale)
    (bits,) = struct.unpack("I", struct.pack("f", radicand))
    (estimate,) = struct.unpack("f", struct.pack("I", magic - (bits >> 1)))
    refined = to_float32(estimate * to_float32(to_float32(radicand * estimate) * estimate + first_constant))
    root = to_float32(radicand * refined)
    return min(int(to_float32(root * to_float32(root * refined + second_constant))), 32767)


def resize_exactly(image, size, align_corners, half_pixel_centers):
    """Resizes a list of rows bilinearly, in rational arithmetic."""

    def list_taps(index, input_length, output_length):
        if align_corners:
            position = Fraction(index * (input_length - 1), max(output_length - 1, 1))
        else:
            offset = Fraction(half_pixel_centers, 2)
            position = (index + offset) * input_length / output_length - offset
        lower, weight = divmod(clamp(position, 0, input_length - 1), 1)
        return (lower, 1 - weight), (min(lower + 1, input_length - 1), weight)

    def compute_pixel(y, x):
        rows, columns = list_taps(y, len(image), size[0]), list_taps(x, len(image[0]), size[1])
        return round_half_away(sum(image[i][j] * u * v for i, u in rows for j, v in columns))

    return [[compute_pixel(y, x) for x in range(size[1])] for y in range(size[0])]
