import jax.numpy as jnp
import numpy as np
import pytest

from heliajax import HeliajaxError, ops
from tests.support.calls import assert_gradient, assert_matches_micro, draw_activations, draw_grid


@pytest.mark.parametrize(("bits", "adjoint"), [(8, True), (16, False)])
def test_broadcast_product_matches_micro(bits, adjoint):
    rng = np.random.default_rng(0)
    a = draw_activations(rng, (2, 1, 9, 5) if adjoint else (2, 1, 5, 9), bits)
    b = draw_activations(rng, (3, 4, 9) if adjoint else (3, 9, 4), bits)
    out = draw_grid(rng, bits, 2.0)
    assert_matches_micro(
        ops.batch_matmul, (a, b), input_count=2, check_loaded=True, out=out, adj_x=adjoint, adj_y=adjoint
    )


def test_gradient_matches_float_and_is_zero_when_clamped():
    rng = np.random.default_rng(0)
    operands = draw_activations(rng, (2, 9, 5), 8), draw_activations(rng, (9, 4), 8)
    out = draw_grid(rng, 8, 1.0)
    assert_gradient(ops.batch_matmul, lambda a, b: jnp.einsum("bkm,kn->bmn", a, b), operands, out=out, adj_x=True)


def test_mismatched_contraction_lengths_are_rejected():
    rng = np.random.default_rng(0)
    a = draw_activations(rng, (2, 3), 8)
    b = draw_activations(rng, (2, 3), 8)
    with pytest.raises(HeliajaxError, match="lengths 3 and 2"):
        ops.batch_matmul(a, b, out=draw_grid(rng, 8, 1.0))
