import jax.numpy as jnp
import numpy as np
import pytest

from heliajax import ops
from tests.support.calls import assert_gradient, assert_matches_micro, draw_activations

WINDOW = {"size": (3, 2), "stride": (2, 2), "padding": "SAME"}


@pytest.mark.parametrize("op", [ops.average_pool_2d, ops.max_pool_2d])
def test_int16_pool_matches_micro(op):
    x = draw_activations(np.random.default_rng(0), (2, 5, 7, 3), 16, 8.0)
    assert_matches_micro(op, [x], activation="relu6", **WINDOW)


@pytest.mark.parametrize(("op", "reduce"), [(ops.average_pool_2d, jnp.mean), (ops.max_pool_2d, jnp.max)])
def test_gradient_excludes_padding_and_is_zero_when_clamped(op, reduce):
    def pool_floats(x):
        rows = [[reduce(x[:, max(i - 1, 0) : i + 2, j : j + 2], (1, 2)) for j in (0, 2)] for i in (0, 2)]
        return jnp.array(rows).transpose(2, 0, 1, 3)

    x = draw_activations(np.random.default_rng(0), (8, 3, 3, 3), 16)
    assert_gradient(op, pool_floats, [x], activation="relu", **WINDOW)
