"""Training a module for a few steps, and checking its saved model against TFLite Micro."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import heliajax as hj
from tests.support.litert import assert_litert_runs
from tests.support.tflite_micro import assert_same, run_tflite_micro


def make_normal_data(*shape, seed=0):
    """Returns seeded standard normal float32 values."""
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@nnx.jit
def call_jitted(net, *inputs):
    """Calls `net` under `jit`."""
    return net(*inputs)


@nnx.jit
def run_sgd_step(net, x, rate=0.05):
    """Takes one gradient step toward a fixed, arbitrary output, and returns the loss."""

    def compute_loss(net):
        y = net(x).dequantize()
        expected = jnp.sin(jnp.arange(y.size)).reshape(y.shape)
        return jnp.mean((y - expected) ** 2)

    loss, gradients = nnx.value_and_grad(compute_loss)(net)
    parameters = nnx.state(net, nnx.Param)
    nnx.update(net, jax.tree.map(lambda parameter, gradient: parameter - rate * gradient, parameters, gradients))
    return loss


def is_quantized(x):
    return isinstance(x, hj.QArray)


def compute_weighted_sum(y):
    """Sums `y` with fixed, arbitrary weights, so that each output has a different gradient."""
    return jnp.sum(y * jnp.cos(jnp.arange(y.size) * 1.7).reshape(y.shape))


def assert_close(actual, expected, tolerance=0.03, description=""):
    """Asserts that the norm of the error is below `tolerance` times the norm of `expected`."""
    assert actual.shape == expected.shape, description
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected), description


def assert_exported_exactly(net, x, run_model=True):
    """Asserts that the module in eval() and its Model give TFLite Micro's integers, and that LiteRT runs it.

    Returns the Model.
    """
    net.eval()
    model = hj.convert(net, x)
    codes = model.inputs[0].quantize(x) if model.inputs[0].grid else x
    expected = run_tflite_micro(model, codes)
    outputs = jax.tree.leaves(call_jitted(net, x), is_quantized)
    assert_same(tuple(y.codes for y in outputs), expected)
    if run_model:
        assert_same(model(codes), expected)
    assert_litert_runs(model)
    return model


class Composite(nnx.Module):
    """A module whose forward pass is `body(x, *modules)`."""

    def __init__(self, body, *modules):
        self.body, self.modules = body, nnx.List(modules)

    def __call__(self, x):
        return self.body(x, *self.modules)


def copy_state(module):
    """Returns a copy of every parameter, statistic and random key."""
    leaves = jax.tree.leaves(nnx.state(module))
    return [np.array(jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x) for x in leaves]


def assert_same_state(module, expected):
    assert_same(tuple(copy_state(module)), tuple(expected))
