import jax.numpy as jnp
import numpy as np
import pytest

from heliajax import Grid, HeliajaxError, Target, ops
from tests.support.calls import (
    assert_gradient,
    assert_matches_micro,
    draw_activations,
    draw_grid,
    make_qarray,
    set_target,
)

REFERENCES = {
    ops.add: lambda a, b: a + b,
    ops.sub: lambda a, b: a - b,
    ops.mul: lambda a, b: a * b,
    ops.squared_difference: lambda a, b: (a - b) ** 2,
    ops.div: jnp.divide,
}
CASES = [(op, bits) for op in REFERENCES for bits in (8, 16) if (op, bits) != (ops.div, 16)]


def draw_operands(rng, bits):
    a = draw_activations(rng, (3, 1, 40), bits)
    b = draw_activations(rng, (7, 40), bits, 2.0 ** rng.uniform(-2, 1))
    b.codes[-1, -1] = b.zero_point
    return a, b


@pytest.mark.parametrize(("op", "bits"), CASES)
def test_broadcast_arithmetic_matches_micro(op, bits):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        operands = draw_operands(rng, bits)
        out = draw_grid(rng, bits, 1.0)
        assert_matches_micro(op, operands, input_count=2, check_loaded=seed == 0, out=out)


@pytest.mark.parametrize("op", REFERENCES)
def test_gradient_matches_float_and_is_zero_when_clamped(op):
    rng = np.random.default_rng(1)
    a, b = draw_operands(rng, 8)
    b.codes[b.codes == b.zero_point] += 1
    assert_gradient(op, REFERENCES[op], (a, b), out=Grid.of(0.004, 3))


def test_add_n_matches_micro_and_has_gradient_of_sum():
    rng = np.random.default_rng(0)
    codes = rng.integers(-128, 128, (3, 200))
    asymmetric = [make_qarray(row, 0.1, 25) for row in codes]
    assert_matches_micro(ops.add_n, asymmetric, input_count=3, check_loaded=True, out=Grid.of(0.17, 8))
    symmetric = [make_qarray(row, 0.1) for row in codes]
    assert_gradient(ops.add_n, lambda a, b, c: a + b + c, symmetric, out=Grid.of(0.11, 8))


@pytest.mark.parametrize(("rounding", "expected"), [("double", [1, -1, 2, -2]), ("single", [0, 0, 1, -1])])
def test_ties_follow_rounding_mode(rounding, expected):
    a, b = set_target(Target(rounding), make_qarray([1, -2, 5, -6], 0.5), make_qarray([1], 0.5))
    assert ops.mul(a, b, out=Grid.of(1.0)).codes.tolist() == expected


def test_tiny_quotient_is_zero_except_with_undefined_shift_of_reference_kernel():
    a = make_qarray([[-2], [-1], [0], [1], [2]], 0.01)
    b = make_qarray([-128, -70, 90, 127], 0.01)
    out = Grid.of(0.5, 7)
    reference_result = assert_matches_micro(ops.div, (a, b), input_count=2, out=out)
    device_result = ops.div(*set_target(Target(), a, b), out=out)
    assert (reference_result.codes != 7).any()
    assert (device_result.codes == 7).all()


def test_zero_divisor_saturates():
    a, b = set_target(Target(), make_qarray([5, -5, 0], 0.1), make_qarray([7], 0.01, 7))
    quotient = ops.div(a, b, out=Grid.of(0.1, 3))
    assert quotient.codes.tolist() == [127, -128, 3]


@pytest.mark.parametrize(
    ("op", "b", "out", "message"),
    [
        (ops.sub, make_qarray([1, 2, 3], 1.0), Grid.of(1.0), r"\(2,\) and \(3,\) do not broadcast"),
        (ops.mul, make_qarray([1], 1.0, bits=16), Grid.of(1.0), "must have one width"),
        (ops.add, make_qarray([1], 1.0), Grid.of(1e-7), "too fine"),
        (ops.add_n, make_qarray([1, 2], 2.0), Grid.of(1.0), "differ in scale"),
    ],
)
def test_unsupported_operands_are_rejected(op, b, out, message):
    with pytest.raises(HeliajaxError, match=message):
        op(make_qarray([1, 2], 1.0), b, out=out)
