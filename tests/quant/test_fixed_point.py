"""The integer primitives against Python's integers, over their documented ranges."""

import functools
import math
from fractions import Fraction

import jax
import numpy as np
import pytest

from heliajax import HeliajaxError, Target, quant
from tests.support import integers
from tests.support.integers import (
    INT32_MAX,
    INT32_MIN,
    assert_matches_reference,
    saturate,
    shift_right_ties_away,
    shift_right_ties_up,
    wrap_integer,
)

INT32_RANGE, INT16_RANGE, EXPONENT_RANGE = (INT32_MIN, INT32_MAX), (-32768, 32767), (0, 31)
REQUANTIZE_RANGES = [INT32_RANGE, (INT32_MIN + 1, INT32_MAX), (-31, 30)]


def multiply_q31(a, b):
    return saturate(shift_right_ties_up(a * b, 31))


def exp_on_negative_values(val):
    quarter = val % 2**24 - 2**24
    x = 32 * quarter + 2**28
    square, base = multiply_q31(x, x), round(2**31 * math.exp(-1 / 8))
    series = (
        multiply_q31(shift_right_ties_away(multiply_q31(square, square), 2) + multiply_q31(square, x), round(2**31 / 3))
        + square
    )
    result = base + multiply_q31(base, x + shift_right_ties_away(series, 1))
    for k in range(7):
        if (quarter - val) >> (24 + k) & 1:
            result = multiply_q31(result, round(2**31 * math.exp(-(2 ** (k - 2)))))
    return result if val else INT32_MAX


def one_over_one_plus_x(val):
    half = (val + 2**31) // 2
    x = round(2**29 * 48 / 17) + multiply_q31(half, round(-(2**29) * 32 / 17))
    for _ in range(3):
        x += saturate(4 * multiply_q31(x, 2**29 - multiply_q31(half, x)))
    return saturate(2 * x)


def make_packer(width):
    return lambda *lanes: wrap_integer(sum(v % 2**width * 2 ** (width * i) for i, v in enumerate(lanes)))


def select_bits(mask, a, b):
    return wrap_integer(sum(((a if mask >> i & 1 else b) >> i & 1) << i for i in range(32)))


REFERENCES = {
    "doubling_high_mult": (multiply_q31, [INT32_RANGE, INT32_RANGE]),
    "doubling_high_mult_no_sat": (
        lambda a, b: wrap_integer(shift_right_ties_up(a * b, 31)),
        [INT32_RANGE, INT32_RANGE],
    ),
    "divide_by_power_of_two": (shift_right_ties_away, [INT32_RANGE, EXPONENT_RANGE]),
    "nonneg_divide_by_pot_s32": (shift_right_ties_away, [(0, INT32_MAX), EXPONENT_RANGE]),
    "mult_by_power_of_two": (lambda x, e: saturate(x * 2**e), [INT32_RANGE, EXPONENT_RANGE]),
    "reduce_multiplier": (integers.reduce_multiplier, [INT32_RANGE]),
    "requantize_s64": (integers.requantize_s64, [(-(2**47), 2**47 - 1), (-32767, 32767), (-31, 7)]),
    "exp_on_negative_values": (exp_on_negative_values, [(INT32_MIN, 0)]),
    "one_over_one_plus_x_for_x_in_0_1": (one_over_one_plus_x, [(0, INT32_MAX)]),
    "sqrdmulh_s16": (lambda a, b: saturate(shift_right_ties_up(a * b, 15), 16), [INT16_RANGE, INT16_RANGE], np.int16),
    "sqdmulh_s16": (
        lambda a, b: saturate(math.trunc(Fraction(a * b, 2**15)), 16),
        [INT16_RANGE, INT16_RANGE],
        np.int16,
    ),
    "sat_lshift_s16": (lambda x, s: saturate(x * 2 ** max(s, 0), 16), [INT16_RANGE, (-100, 100)], np.int16),
    "divide_by_power_of_two_s16": (shift_right_ties_away, [INT16_RANGE, (0, 15)], np.int16),
    "left_shift": (lambda s: s if s > 0 else 0, [INT32_RANGE]),
    "right_shift": (lambda s: 0 if s > 0 else -s, [(INT32_MIN + 1, INT32_MAX)]),
    "mask_if_zero": (lambda x: ~0 if x == 0 else 0, [INT32_RANGE]),
    "mask_if_non_zero": (lambda x: ~0 if x != 0 else 0, [INT32_RANGE]),
    "select_using_mask": (select_bits, [INT32_RANGE] * 3),
    "select_if_non_zero": (
        lambda x, r, bits, s: multiply_q31(r, x) if bits & 2**s else r,
        [INT32_RANGE, INT32_RANGE, INT32_RANGE, (0, 30)],
    ),
    "round_up": (lambda x, m: math.trunc(Fraction(x + m - 1, m)) * m, [(-(2**30), 2**30), (1, 2**30)]),
    "nn_round": (lambda s: 2**s // 2, [(0, 30)]),
    "pack_s8x4_32x1": (make_packer(8), [INT32_RANGE] * 4),
    "pack_q15x2_32x1": (make_packer(16), [INT32_RANGE] * 2),
    "size_mul": (
        lambda a, f: a * f if a >= 0 and 0 <= f <= INT32_MAX and a * f <= INT32_MAX else -1,
        [(-1, INT32_MAX), (-(2**63) + 1, 2**63 - 1)],
    ),
    "size_add": (lambda a, b: a + b if a >= 0 and a + b <= INT32_MAX else -1, [(-1, INT32_MAX), (0, 2**63 - 1)]),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_primitive_matches_python_integers(name):
    assert_matches_reference(getattr(quant, name), *REFERENCES[name])


@pytest.mark.parametrize("name", REFERENCES)
def test_primitive_matches_under_jit_and_vmap_without_x64(name):
    reference, ranges = REFERENCES[name][:2]
    rng = np.random.default_rng(0)
    columns = [
        integers.draw_integers(rng, max(low, INT32_MIN), min(multiply_q31, INT32_MAX), 64).astype(np.int32)
        for low, multiply_q31 in ranges
    ]
    expected = [reference(*map(int, row)) for row in zip(*columns, strict=True)]
    assert jax.jit(jax.vmap(getattr(quant, name)))(*columns).tolist() == expected


@pytest.mark.parametrize("rounding", ["double", "single"])
def test_requantize_matches_python_integers(rounding):
    function = functools.partial(quant.requantize, target=Target(rounding))
    assert_matches_reference(function, functools.partial(integers.requantize, rounding=rounding), REQUANTIZE_RANGES)


@pytest.mark.parametrize(
    ("function", "product"),
    [(quant.requantize_mve, lambda x: x // 2**31), (quant.requantize_mve_pred, lambda x: shift_right_ties_up(x, 31))],
)
def test_helium_requantize_matches_python_integers(function, product):
    def single(val, multiplier, shift):
        right = max(-shift, 1)
        return shift_right_ties_up(product(wrap_integer(val * 2 ** (shift + right)) * multiplier), right)

    assert_matches_reference(function, integers.requantize, REQUANTIZE_RANGES)
    assert_matches_reference(
        functools.partial(function, target=Target("single", runtime="tflm_2026_10")), single, REQUANTIZE_RANGES
    )


def test_rounding_modes_break_ties_differently():
    assert quant.requantize([1, -2, 5, -6], 2**30, -1).tolist() == [1, -1, 2, -2]
    assert quant.requantize([1, -2, 5, -6], 2**30, -1, target=Target("single")).tolist() == [0, 0, 1, -1]


def test_widening_adds_the_offset_and_wraps():
    def widen(src, offset):
        return quant.q7_to_q15_with_offset(src.astype(np.int8), offset)

    assert_matches_reference(
        widen, lambda src, offset: wrap_integer(src + offset, 16), [(-128, 127), INT16_RANGE], np.int16
    )


@pytest.mark.parametrize("transform", [lambda f, **_: f, jax.jit])
def test_int4_packs_low_nibble_first_across_rows(transform):
    weights = np.array([[1, -2, -8], [7, 0, -1], [3, 4, -5]], np.int8)
    assert np.asarray(transform(quant.pack_int4)(weights)).tobytes().hex() == "e178f0430b"
    data = np.frombuffer(bytes.fromhex("e178f0430b"), np.int8)
    np.testing.assert_array_equal(transform(quant.unpack_int4, static_argnums=1)(data, (3, 3)), weights, strict=True)


@pytest.mark.parametrize("b", [-32768, -32767, -12345, -1, 0, 1, 3, 16384, 32767])
def test_sqdmulh_truncates_every_int16_value_toward_zero(b):
    a = np.arange(-32768, 32768)
    expected = np.minimum(np.sign(a * b) * (np.abs(a * b) // 32768), 32767)
    np.testing.assert_array_equal(quant.sqdmulh_s16(a, b), expected.astype(np.int16), strict=True)


def test_sqrt_error_is_at_most_one_and_rare():
    value = np.arange(-4, 32768)
    for scale in np.float32([1e-30, 0.37, 1, 1000.5, 32767, 1e5, 3e38]):
        numerator, denominator = float(scale).as_integer_ratio()
        expected = [min(math.isqrt(max(v, 0) * numerator // denominator), 32767) for v in value.tolist()]
        error = np.asarray(quant.sqrt_s16_tablefree_element(value, scale)) - np.array(expected)
        assert np.abs(error).max() <= 1
        assert np.mean(error != 0) < 0.01
        assert not error[:5].any()


def test_sqrt_error_counts_are_unchanged():
    value = np.arange(1, 32768)
    error = np.asarray(quant.sqrt_s16_tablefree_element(value, 32767)) - np.sqrt(value * 32767.0).astype(int)
    assert ((error > 0).sum(), (error < 0).sum()) == (111, 62)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("requantize", (1, 2**30, 31), r"requantize: shift holds 31; it must lie in \[-31, 30\]"),
        ("requantize", (1, INT32_MIN, 0), "multiplier holds -2147483648"),
        ("requantize", (2**31, 1, 0), "val holds 2147483648"),
        ("requantize", (2**70, 1, 0), "val holds 1180591620717411303424"),
        ("requantize", (1.5, 1, 0), "val is float64; it must be int32"),
        ("requantize", (None, 1, 0), "val is None"),
        ("requantize", ([1, 2], [1, 2, 3], 0), "do not broadcast"),
        ("requantize_s64", (2**47, 1, 0), "val holds"),
        ("requantize_s64", (1, 2**30, 0), "reduced_multiplier holds"),
        ("requantize_s64", (1, 1, 8), "shift holds 8"),
        ("divide_by_power_of_two", (1, 32), "exponent holds 32"),
        ("divide_by_power_of_two_s16", (1, 16), "exponent holds 16"),
        ("nonneg_divide_by_pot_s32", (-1, 1), "dividend holds -1"),
        ("mult_by_power_of_two", (1, -1), "exp holds -1"),
        ("exp_on_negative_values", (1,), "val holds 1"),
        ("one_over_one_plus_x_for_x_in_0_1", (-1,), "val holds -1"),
        ("sqrdmulh_s16", (32768, 1), "a holds 32768"),
        ("sqrt_s16_tablefree_element", (1, -2.0), "scale is -2.0"),
        ("round_up", (1, 0), "multiple holds 0"),
        ("size_add", (1, -1), "addend holds -1"),
        ("pack_int4", ([8],), "codes holds 8"),
        ("unpack_int4", ([0], (3,)), "take 2 bytes, not 1"),
    ],
)
def test_invalid_argument_is_rejected_eagerly_and_under_jit(name, arguments, message):
    for transform in (lambda f: f, jax.jit):
        with pytest.raises(HeliajaxError, match=message):
            transform(lambda: getattr(quant, name)(*arguments))()


def test_concrete_argument_is_checked_when_another_is_traced():
    with pytest.raises(HeliajaxError, match="shift holds -32"):
        jax.jit(lambda val: quant.requantize(val, 2**30, -32))(1)
