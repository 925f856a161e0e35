"""A float JAX or Flax function rejects a `QArray` and names its replacement."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax.quant.jax_guard import EQUIVALENTS

IMAGE = hj.QArray(np.ones((1, 4, 4, 2), np.int8), hj.Grid.of(0.5))
CASES = [
    (jax.nn.relu, "relu"),
    (nnx.relu, "relu"),
    (jax.jit(lambda x: nnx.relu(x)), "relu"),
    (jax.nn.relu6, "relu6"),
    (jax.nn.sigmoid, "sigmoid"),
    (jax.nn.softmax, "softmax"),
    (jax.nn.log_softmax, "log_softmax"),
    (jax.nn.gelu, "GELU"),
    (jax.nn.silu, "SiLU"),
    (jax.nn.elu, "ELU"),
    (jax.nn.leaky_relu, "LeakyReLU"),
    (jax.nn.hard_sigmoid, "HardSigmoid"),
    (jax.nn.hard_swish, "HardSwish"),
    (jnp.tanh, "tanh"),
    (jax.lax.tanh, "tanh"),
    (jnp.abs, "Abs"),
    (jnp.mean, "Mean"),
    (jnp.sum, "Sum"),
    (lambda x: jnp.add(x, x), "Add"),
    (lambda x: jnp.matmul(x, jnp.ones((2, 2))), "MatMul"),
    (lambda x: jnp.maximum(x, x), "maximum"),
    (lambda x: jnp.clip(x, 0, 1), "clip"),
    (lambda x: jnp.pad(x, 1), "pad"),
    (lambda x: jnp.concatenate([x, x]), "concatenate"),
    (lambda x: jnp.stack([x, x]), "stack"),
    (lambda x: jax.image.resize(x, (1, 8, 8, 2), "bilinear"), "resize"),
    (lambda x: nnx.max_pool(x, (2, 2)), "max_pool"),
    (lambda x: nnx.avg_pool(x, (2, 2)), "avg_pool"),
    (lambda x: nnx.Linear(2, 2, rngs=nnx.Rngs(0))(x), "Linear"),
    (lambda x: nnx.Conv(2, 2, (1, 1), rngs=nnx.Rngs(0))(x), "Conv"),
    (lambda x: nnx.BatchNorm(2, rngs=nnx.Rngs(0))(x), "BatchNorm"),
    (lambda x: nnx.LayerNorm(2, rngs=nnx.Rngs(0))(x), "LayerNorm"),
    (lambda x: nnx.Dropout(0.5, rngs=nnx.Rngs(0))(x), "Dropout"),
]


@pytest.mark.parametrize(("function", "equivalent"), CASES, ids=[name for _, name in CASES])
def test_float_function_names_its_equivalent(function, equivalent):
    with pytest.raises(hj.HeliajaxError, match=rf"heliajax\.nn\.{equivalent}\b"):
        function(IMAGE)


@pytest.mark.parametrize("function", [jnp.exp, jnp.asarray, lambda x: jnp.reshape(x, -1)])
def test_function_without_equivalent_suggests_dequantize(function):
    with pytest.raises(hj.HeliajaxError, match=r"equivalent in heliajax\.nn.*dequantize"):
        function(IMAGE)


def test_every_equivalent_exists():
    assert [name for name in EQUIVALENTS.values() if not hasattr(hj.nn, name)] == []


def test_transforms_and_introspection_accept_a_qarray():
    assert not hasattr(IMAGE, "__jax_array__")
    assert repr(IMAGE).startswith("QArray(codes=array(")
    assert jax.jit(lambda x: x)(IMAGE).shape == IMAGE.shape
    assert jax.device_put(IMAGE).ndim == 4
