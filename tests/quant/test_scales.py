"""From scales to multipliers, against exact fractions."""

import math
from fractions import Fraction

import jax
import numpy as np
import pytest

from heliajax.quant.scales import quantize_multiplier, round_half_away

eager_and_traced = pytest.mark.parametrize(
    "transform", [lambda function: function, jax.jit], ids=["concrete", "traced"]
)


def compute_exact_multiplier(real):
    fraction, shift = math.frexp(real)
    multiplier = math.floor(Fraction(fraction) * 2**31 + Fraction(1, 2))
    multiplier, shift = (2**30, shift + 1) if multiplier == 2**31 else (multiplier, shift)
    return (0, 0) if shift < -31 else (multiplier, shift)


@eager_and_traced
def test_multiplier_rounds_to_nearest_with_ties_up(transform):
    multipliers = np.array([2**30, 2**30 + 1, 1518500249, 2**31 - 2, 2**31 - 1])
    ties = np.outer((multipliers + 0.5) / 2**31, 2.0 ** np.array([-33, -32, -31, -7, 0, 12])).ravel()
    reals = np.concatenate([ties, np.nextafter(ties, 0), np.random.default_rng(0).lognormal(-5, 4, 100)])
    with jax.enable_x64(True):
        actual = np.transpose(transform(quantize_multiplier)(reals))
    np.testing.assert_array_equal(actual, [compute_exact_multiplier(real) for real in reals])


@eager_and_traced
def test_halves_round_away_from_zero(transform):
    x = np.float32([0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 2**23 + 1])
    assert transform(round_half_away)(x).tolist() == [1, -1, 2, 3, -3, 0, 2**23 + 1]
