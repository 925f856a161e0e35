"""A user's kernel transform and weight quantizer reach the saved file, and `Network.trace` has gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax.quant import straight_through
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import make_normal_data, run_sgd_step

X = make_normal_data(16, 5, 3)
WEIGHTS = make_normal_data(3, 4, seed=1)


class Mask(nnx.Module):
    def __init__(self, shape):
        self.mask = nnx.Variable(jnp.ones(shape).at[0].set(0))

    def __call__(self, kernel):
        return kernel * self.mask[...]


class Ternary(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.float32(0.25))

    def __call__(self, weights, bits, per_channel):
        scaled = weights / self.scale[...]
        return straight_through(jnp.round(scaled).clip(-1, 1), scaled), self.scale[...]


def build_network(kind):
    """Returns a network and its weighted layer."""
    rngs = nnx.Rngs(0)
    if kind == "imported":
        net = hj.nn.from_float(lambda x: x @ WEIGHTS, X)
        return net, net["fully_connected"]
    if kind == "conv":
        layer = hj.nn.Conv(3, 4, 3, batch_norm=True, rngs=rngs, kernel_init=nnx.initializers.normal(0.3))
    else:
        layer = hj.nn.Linear(3, 4, weight_bits=4, rngs=rngs)
    return nnx.Sequential(hj.nn.Quantize(), layer), layer


@pytest.mark.parametrize("kind", ["conv", "linear", "imported"])
def test_hooks_train_and_reach_the_saved_file(kind):
    net, layer = build_network(kind)
    layer.kernel_transform = Mask(layer.kernel.shape)
    layer.weight_quantizer = Ternary()
    initial = np.array(layer.kernel[...])
    run_sgd_step(net, X, rate=0.01)
    assert_same(layer.kernel[0], initial[0])
    assert (layer.kernel[1:] != initial[1:]).any()
    assert layer.weight_quantizer.scale[...] != 0.25

    net.eval()
    model = hj.convert(net, X)
    (node,) = (node for node in model.graph.nodes if node.op != "reshape")
    codes = np.moveaxis(model.graph.get_operands(node)[1].data, 0, -1).reshape(initial.shape)
    expected = np.round(np.array(layer.kernel[...] / layer.weight_quantizer.scale[...])).clip(-1, 1)
    expected[0] = 0
    assert_same(codes, expected.astype(np.int8))
    assert_same(net(X).codes, run_tflite_micro(model, model.inputs[0].quantize(X)))


@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        ("kernel_transform", lambda kernel: kernel.T, r"kernel_transform returned shape \(4, 3\)"),
        ("weight_quantizer", lambda weights, *_: weights, r"must return \(codes, scale\)"),
        ("weight_quantizer", lambda weights, *_: (weights.T, 1.0), r"codes of shape \(4, 3\)"),
        (
            "weight_quantizer",
            lambda weights, *_: (weights, np.ones(4)),
            r"scale of shape \(4,\); this layer takes \(\)",
        ),
        ("weight_quantizer", lambda weights, *_: (weights * 0 + 8, 1.0), "magnitude 8; 4 bits allow 7"),
        ("weight_quantizer", lambda weights, *_: (weights, -1.0), "finite and not negative"),
    ],
)
def test_invalid_result_of_a_hook_is_rejected(name, hook, message):
    net, layer = build_network("linear")
    setattr(layer, name, hook)
    with pytest.raises(hj.HeliajaxError, match=message):
        net(X)


def test_trace_has_the_integers_of_the_saved_model_and_their_gradients():
    x = X[:, 0]
    net = hj.nn.from_float(lambda x: jnp.tanh(x @ WEIGHTS) @ WEIGHTS.T, x)
    model = hj.convert(net)
    values = net.trace(x)
    expected = model.trace(model.inputs[0].quantize(x))
    assert list(values)[1:] == net.names
    for actual, codes in zip(values.values(), expected.values(), strict=True):
        assert_same(actual.codes, codes)

    gradients = nnx.jit(nnx.grad(lambda net: net.trace(x)["fully_connected"].dequantize().mean()))(net)["layers"]
    np.testing.assert_allclose(gradients[0]["bias"][...], 0.25, atol=0.04)
    assert not gradients[2]["kernel"][...].any()


def test_jit_may_close_over_a_network_and_its_inputs():
    net, _ = build_network("imported")
    assert_same(jax.jit(lambda: net(X).codes)(), net(X).codes)
