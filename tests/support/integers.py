"""The fixed-point primitives in Python's unbounded integers, and a comparison with them."""

import math
from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def wrap_integer(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def saturate(x, bits=32):
    return max(-(2 ** (bits - 1)), min(x, 2 ** (bits - 1) - 1))


def shift_right_ties_up(x, exponent):
    return math.floor(Fraction(x, 2**exponent) + Fraction(1, 2))


def shift_right_ties_away(x, exponent):
    return shift_right_ties_up(x, exponent) if x >= 0 else -shift_right_ties_up(-x, exponent)


def requantize(val, multiplier, shift, rounding="double"):
    if rounding == "single":
        return wrap_integer(shift_right_ties_up(val * multiplier, 31 - shift))
    return shift_right_ties_away(
        shift_right_ties_up(wrap_integer(val * 2 ** max(shift, 0)) * multiplier, 31), max(-shift, 0)
    )


def reduce_multiplier(multiplier):
    return min(shift_right_ties_up(multiplier, 16), 32767)


def requantize_s64(val, reduced_multiplier, shift):
    return wrap_integer(wrap_integer(val * reduced_multiplier // 2 ** (14 - shift)) + 1) // 2


def draw_integers(rng, low, high, size):
    """Draws integers in [low, high]: the limits, powers of two and their neighbours, all magnitudes, uniform values."""
    uniform = rng.integers(low, high, size, endpoint=True)
    width = max(abs(low), abs(high)).bit_length()
    near_powers = rng.choice([-1, 1], size) * 2 ** rng.integers(0, min(width, 62) + 1, size) + rng.integers(-1, 2, size)
    candidates = [uniform, uniform >> rng.integers(0, width + 1, size), near_powers, rng.choice([low, high], size)]
    return np.choose(rng.integers(0, 4, size), candidates).clip(low, high)


def assert_matches_reference(function, reference, ranges, dtype=np.int32):
    """Requires `function` to equal `reference` elementwise, on arguments drawn from the inclusive `ranges`."""

    @settings(max_examples=15, deadline=None, derandomize=True, database=None)
    @given(st.tuples(*(st.integers(*limits) for limits in ranges)), st.integers(0, 2**32))
    def compare_on_examples(first_row, seed):
        rng = np.random.default_rng(seed)
        columns = [np.append(x, draw_integers(rng, *limits, 255)) for x, limits in zip(first_row, ranges, strict=True)]
        expected = np.array([reference(*map(int, row)) for row in zip(*columns, strict=True)], dtype)
        np.testing.assert_array_equal(np.asarray(function(*columns)), expected, strict=True)

    compare_on_examples()
