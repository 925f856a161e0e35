"""Minimum, maximum and clamp, on every float16 against each kind of other operand."""

import jax
import numpy as np
import pytest

from heliajax import HeliajaxError, Target, quant
from tests.support import integers

ALL_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16)
SPECIAL_VALUES = np.uint16([0, 0x8000, 1, 0x8001, 0x3C00, 0xC500, 0x7C00, 0xFC00, 0x7E01, 0x7C01]).view(np.float16)[
    :, None
]
SCALAR = Target(core="m4")
pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def assert_bits_equal(actual, expected):
    unsigned = f"u{expected.itemsize}"
    np.testing.assert_array_equal(np.asarray(actual).view(unsigned), expected.view(unsigned), strict=True)


@pytest.mark.parametrize(
    ("a", "b"), [(ALL_FLOAT16, SPECIAL_VALUES), (SPECIAL_VALUES, ALL_FLOAT16)], ids=["first", "second"]
)
class TestEveryFloat16:
    def test_scalar_min_max_match_ordered_comparison(self, a, b):
        assert_bits_equal(quant.min_f16h(a, b, target=SCALAR), np.where(a < b, a, b))
        assert_bits_equal(quant.max_f16h(a, b, target=SCALAR), np.where(a > b, a, b))

    def test_m55_min_max_match_ieee_min_num_and_max_num(self, a, b):
        signalling = [np.isnan(x) & (x.view(np.uint16) & 0x200 == 0) for x in (a, b)]
        nan = signalling[0] | signalling[1] | (np.isnan(a) & np.isnan(b))
        for function, reference, sign in [
            (quant.min_f16h, np.fmin, np.bitwise_or),
            (quant.max_f16h, np.fmax, np.bitwise_and),
        ]:
            zeros = sign(a.view(np.uint16), b.view(np.uint16)).view(np.float16)
            actual = np.asarray(function(a, b))
            np.testing.assert_array_equal(np.isnan(actual), nan)
            assert_bits_equal(actual[~nan], np.where((a == 0) & (b == 0), zeros, reference(a, b))[~nan])

    def test_nan_propagates_with_its_payload(self, a, b):
        assert_bits_equal(quant.propagate_nan_f16h(a, b), np.where(np.isnan(a), a, b))


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.jit(jax.vmap(f))], ids=["eager", "vmap"])
def test_clamp_variants_differ_in_nan_handling_and_bound_order(transform):
    clamped = ALL_FLOAT16.clip(np.float16(-1.5), np.float16(6))
    assert_bits_equal(
        transform(lambda x: quant.clamp_f16h(x, 6, -1.5))(ALL_FLOAT16),
        np.where(np.isnan(ALL_FLOAT16), np.float16(6), clamped),
    )
    for target in (Target(), SCALAR):
        actual = transform(lambda x, target=target: quant.clamp_propagate_nan_f16h(x, -1.5, 6, target=target))(
            ALL_FLOAT16
        )
        assert_bits_equal(actual, np.where(np.isnan(ALL_FLOAT16), ALL_FLOAT16, clamped))


def test_abs_clears_the_sign():
    assert_bits_equal(quant.abs_f16h(ALL_FLOAT16), (ALL_FLOAT16.view(np.uint16) & 0x7FFF).view(np.float16))


def test_min_max_clamp_accept_integers():
    def with_int32_arguments(function):
        return lambda *columns: function(*(column.astype(np.int32) for column in columns))

    int32_range = (integers.INT32_MIN, integers.INT32_MAX)
    integers.assert_matches_reference(with_int32_arguments(quant.min), min, [int32_range] * 2)
    integers.assert_matches_reference(with_int32_arguments(quant.max), max, [int32_range] * 2)
    integers.assert_matches_reference(
        with_int32_arguments(jax.jit(quant.clamp)), lambda x, high, low: max(min(x, high), low), [int32_range] * 3
    )
    assert quant.clamp([-9, 2, 9], 5, -5).tolist() == [-5, 2, 5]
    assert quant.clamp([-9, 2, 9], 5.5, -5).tolist() == [-5, 2, 5.5]


def test_max_preserves_int64():
    assert quant.max(np.int64([2**40, -(2**40)]), 0).tolist() == [2**40, 0]


def test_max_distinguishes_float32_subnormals_from_zero():
    tiny = np.float32([1e-45, -1e-45])
    assert_bits_equal(jax.jit(quant.max)(tiny, 0.0), np.float32([1e-45, 0]))


def test_gradient_flows_to_selected_operand():
    x = np.float16([-2, 1, 7])
    assert jax.grad(lambda x: quant.clamp_propagate_nan_f16h(x, 0, 6).sum())(x).tolist() == [0, 1, 0]
    assert jax.grad(lambda x: quant.abs_f16h(x).sum())(x).tolist() == [-1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quant.clamp_propagate_nan_f16h(ALL_FLOAT16, 6, 0), "low is first"),
        (lambda: quant.min_f16h(np.float32(1), 0), "a is float32; it must be float16"),
        (lambda: quant.min(np.int8(1), np.int16(1)), "int16 and int8"),
        (lambda: quant.min(np.int8(1), 300), "holds 300"),
        (lambda: quant.min([1, 2], [1, 2, 3]), "do not broadcast"),
    ],
)
def test_invalid_operands_are_rejected(call, message):
    with pytest.raises(HeliajaxError, match=message):
        call()
