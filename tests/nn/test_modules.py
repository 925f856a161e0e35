"""Each module against its float counterpart, and its saved model against TFLite Micro."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax.graph.parameters import derive_layer_parameters
from tests.support.tflite_micro import run_tflite_micro
from tests.support.training import (
    Composite,
    assert_close,
    assert_exported_exactly,
    compute_weighted_sum,
    make_normal_data,
)

nn = hj.nn
pytestmark = pytest.mark.filterwarnings("error::heliajax.errors.DefectWarning")


class Branches(nnx.Module):
    """Several layers on one input, so that one compilation serves them all."""

    def __init__(self, bits, layers, **options):
        self.input, self.layers = nn.Quantize(bits=bits, **options), nnx.Dict(layers)

    def __call__(self, x, perturbations=None):
        """Adds `perturbations[name]` to the input of each branch, so that each has its own input gradient."""
        x = self.input(x)
        outputs = {}
        for name, layer in self.layers.items():
            outputs[name] = layer(replace(x, values=x.values + perturbations[name]) if perturbations else x)
        return outputs


def compute_values_and_gradients(net, functions, x):
    """Returns (actual, expected) outputs and (actual, expected) input gradients by branch, in training mode."""
    definition, state = nnx.split(net)

    def compute_quantized_loss(perturbations, state, x):
        net = nnx.merge(definition, state, copy=True)
        outputs = {name: y.dequantize() for name, y in net(x, perturbations).items()}
        return sum(map(compute_weighted_sum, outputs.values())), (outputs, nnx.state(net))

    def compute_float_loss(perturbations, x):
        outputs = {name: function(x + perturbations[name]) for name, function in functions.items()}
        return sum(map(compute_weighted_sum, outputs.values())), outputs

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def differentiate_losses(state, x):
        perturbations = dict.fromkeys(functions, jnp.zeros_like(x))
        actual = jax.grad(compute_quantized_loss, has_aux=True)(perturbations, state, x)
        expected = jax.grad(compute_float_loss, has_aux=True)(perturbations, x)
        return actual, expected

    actual, expected = jax.device_get(differentiate_losses(state, x))
    gradients, (outputs, state) = actual
    float_gradients, float_outputs = expected
    nnx.update(net, state)
    return (outputs, float_outputs), (gradients, float_gradients)


def check_branches(bits, cases, x, tolerance=0.05, gradient_tolerance=0.15, **options):
    """Checks each (layer, float function) pair for close values and gradients, and for an exact export.

    Returns the converted model.
    """
    layers = {name: layer for name, (layer, _) in cases.items()}
    functions = {name: function for name, (_, function) in cases.items()}
    net = Branches(bits, layers, **options)
    (outputs, float_outputs), (gradients, float_gradients) = compute_values_and_gradients(net, functions, x)
    for name in cases:
        assert_close(outputs[name], float_outputs[name], tolerance, name)
        assert_close(gradients[name], float_gradients[name], gradient_tolerance, f"the gradient of {name}")
    with_saturated_and_zero_rows = np.concatenate([x, 50 * x[:2], 0 * x[:1]])
    return assert_exported_exactly(net, with_saturated_and_zero_rows, run_model=False)


@pytest.mark.parametrize("bits", [8, 16])
def test_activations_match_float_functions(bits):
    cases = {
        "relu": (nn.ReLU(), jax.nn.relu),
        "relu6": (nn.ReLU6(), jax.nn.relu6),
        "functions": (Composite(lambda x: nn.relu6(nn.relu(x))), jax.nn.relu6),
        "clip": (Composite(lambda x: nn.clip(x, -2, 3)), lambda x: jnp.clip(x, -2, 3)),
        "leaky_relu": (nn.LeakyReLU(0.2), lambda x: jax.nn.leaky_relu(x, 0.2)),
        "prelu": (nn.PReLU(12, -0.3), lambda x: jax.nn.leaky_relu(x, -0.3)),
        "hard_swish": (nn.HardSwish(), jax.nn.hard_swish),
        "hard_sigmoid": (nn.HardSigmoid(), jax.nn.hard_sigmoid),
        "silu": (nn.SiLU(), jax.nn.silu),
        "gelu": (nn.GELU(), jax.nn.gelu),
        "sigmoid": (nn.Sigmoid(), jax.nn.sigmoid),
        "tanh": (nn.Tanh(), jnp.tanh),
        "abs": (nn.Abs(), jnp.abs),
        "softmax": (nn.Softmax(), jax.nn.softmax),
    }
    if bits == 8:
        cases |= {"elu": (nn.ELU(), jax.nn.elu), "log_softmax": (nn.LogSoftmax(), jax.nn.log_softmax)}
    check_branches(bits, cases, 2.5 * make_normal_data(32, 12), gradient_tolerance=0.25)


@pytest.mark.parametrize("bits", [8, 16])
def test_arithmetic_joining_and_shape_layers_match_float_functions(bits):
    def make_shared_case(function):
        return Composite(function), function

    ramp, paddings = np.linspace(-1, 2, 4, dtype=np.float32), ((0, 0), (2, 1), (0, 1))
    cases = {
        "sub": (Composite(lambda x, f: f(x, x[:, :1]), nn.Sub()), lambda x: x - x[:, :1]),
        "mul": (Composite(lambda x, f: f(x, nn.constant(ramp, x)), nn.Mul()), lambda x: x * ramp),
        "matmul": (Composite(lambda x, f: f(x, x), nn.MatMul(transpose_b=True)), lambda x: x @ x.mT),
        "sum": (nn.Sum(1), lambda x: x.sum(1)),
        "requantize": (nn.Requantize(bits=24 - bits), lambda x: x),
        "concatenate": (
            Composite(lambda x: nn.concatenate([nn.tanh(x), *[x] * 11], 1)),
            lambda x: jnp.concatenate([jnp.tanh(x), *[x] * 11], 1),
        ),
        "stack": (Composite(lambda x: nn.stack([x, nn.tanh(x)])), lambda x: jnp.stack([x, jnp.tanh(x)], 1)),
        "maximum": (Composite(lambda x: nn.maximum(x, nn.sigmoid(x))), lambda x: jnp.maximum(x, jax.nn.sigmoid(x))),
        "pad": (
            Composite(lambda x: nn.pad(x, paddings, constant_values=1)),
            lambda x: jnp.pad(x, paddings, constant_values=1),
        ),
        "upsample": (nn.Upsample(3), lambda x: jnp.repeat(x, 3, 1)),
        "index": make_shared_case(lambda x: x[:, -1, None, 1:]),
        "reverse": make_shared_case(lambda x: x[..., ::-2, :3].transpose(0, 2, -2)),
    }
    if bits == 8:
        cases |= {
            "reflect": (Composite(lambda x: nn.pad(x, paddings, "reflect")), lambda x: jnp.pad(x, paddings, "reflect")),
            "bilinear": (nn.Upsample(2, "bilinear"), lambda x: jax.image.resize(x, (16, 12, 4), "linear")),
        }
    check_branches(bits, cases, make_normal_data(16, 6, 4))


@pytest.mark.parametrize(
    ("bits", "shape", "size", "strides", "padding"),
    [(8, (5, 4), (4, 3), (2, 2), "SAME"), (16, (5, 4), (2, 3), (3, 1), "VALID"), (8, (7,), (5,), (2,), "SAME")],
)
def test_transpose_convolution_matches_flax_and_avoids_defects(bits, shape, size, strides, padding):
    flax = nnx.ConvTranspose(3, 5, size, strides, padding=padding, rngs=nnx.Rngs(0))
    layer = nn.ConvTranspose(3, 5, size, strides, padding=padding, activation="relu6", rngs=nnx.Rngs(0))
    layer.kernel[...] = flax.kernel[...] = flax.kernel[...] * np.float32([1, 2, 1, 3, 0.5])
    model = check_branches(
        bits, {"y": (layer, lambda x: jax.nn.relu6(flax(x)))}, make_normal_data(4, *shape, 3), gradient_tolerance=0.25
    )
    assert not model.defects


@pytest.mark.parametrize("bits", [8, 16])
def test_norms_match_flax(bits):
    rngs = nnx.Rngs(0)
    cases = {
        "layer": (nn.LayerNorm(16), nnx.LayerNorm(16, rngs=rngs)),
        "batch": (nn.BatchNorm(16), lambda x: jax.nn.standardize(x, (0, 1))),
    }
    for norm in cases["layer"]:
        norm.scale[...], norm.bias[...] = jnp.linspace(-1, 2, 16), jnp.linspace(0, 1, 16)
    if bits == 8:
        cases["rms"] = nn.RMSNorm(16), nnx.RMSNorm(16, rngs=rngs)
    check_branches(bits, cases, (make_normal_data(8, 3, 16) + 0.5) * np.float32([[0.5], [1], [2]]))


@pytest.mark.parametrize(("bits", "causal"), [(8, False), (16, True)])
def test_attention_matches_flax(bits, causal):
    layer = nn.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))
    flax = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    for name in ("query", "key", "value", "out"):
        kernel = getattr(layer, name).kernel
        kernel[...] = getattr(flax, name).kernel[...].reshape(kernel.shape)
    mask = np.tri(10, dtype=bool)[None, None] if causal else None
    cases = {"y": (Composite(lambda x, f: f(x, is_causal=causal), layer), lambda x: flax(x, mask=mask))}
    x = make_normal_data(4, 10, 8)
    model = check_branches(bits, cases, x, tolerance=0.08)
    changed = np.concatenate([x[:, :6], -x[:, 6:]], 1)
    first, second = (run_tflite_micro(model, model.inputs[0].quantize(x))[:, :6] for x in (x, changed))
    assert np.array_equal(first, second) == causal


def assert_same_multipliers(model):
    """Asserts that each layer's multipliers are the same whether a runtime derives them in float32 or float64."""
    for node in model.graph.nodes:
        from_float32, from_float64 = (
            derive_layer_parameters(model.graph, node, hj.Target(multipliers=dtype)) for dtype in ("float32", "float64")
        )
        np.testing.assert_equal(from_float32.multipliers, from_float64.multipliers)


@pytest.mark.parametrize("bits", [8, 16])
def test_lstm_matches_flax(bits):
    layer = nn.LSTM(3, 5, rngs=nnx.Rngs(0))
    cell = nnx.OptimizedLSTMCell(3, 5, rngs=nnx.Rngs(0))
    cell.dense_i.kernel[...], cell.dense_h.kernel[...] = layer.kernel[...], layer.recurrent_kernel[...]
    cell.dense_h.bias[...] = layer.bias[...]

    def run_flax_cell(x):
        zeros = jnp.zeros((len(x), 5))
        _, outputs = jax.lax.scan(lambda state, frame: cell(state, frame), (zeros, zeros), x.swapaxes(0, 1))
        return outputs.swapaxes(0, 1)

    model = check_branches(
        bits, {"y": (layer, run_flax_cell)}, make_normal_data(6, 9, 3), target=hj.Target(core="reference")
    )
    assert_same_multipliers(model)


def test_svdf_is_a_projection_and_a_causal_filter():
    layer = nn.SVDF(5, 3, 4, rank=2, activation="relu", rngs=nnx.Rngs(0))
    layer.bias[...] = jnp.float32([0.5, -0.2, 0])
    kernel, taps, bias = layer.kernel[...], layer.time_kernel[...], layer.bias[...]

    def compute_svdf(x):
        features = jnp.pad(x @ kernel, ((0, 0), (3, 0), (0, 0)))
        filtered = sum(features[:, m : m + 7] * taps[m] for m in range(4))
        return jax.nn.relu(filtered.reshape(-1, 7, 3, 2).sum(-1) + bias)

    model = check_branches(8, {"y": (layer, compute_svdf)}, make_normal_data(8, 7, 5), gradient_tolerance=0.25)
    assert_same_multipliers(model)


def test_softmax_over_many_classes_triggers_no_defect():
    x = make_normal_data(4, 600)
    x[0, 0] = 9
    model = check_branches(8, {"y": (nn.Softmax(), jax.nn.softmax)}, x, tolerance=0.2, gradient_tolerance=0.2)
    assert not model.defects


@pytest.mark.parametrize(
    ("bits", "scale", "is_requantized"),
    [(8, 2.0**-40, True), (8, 2.0**-26, True), (8, 2.0**-26 * (1 + 2.0**-23), False), (16, 2.0**-30, False)],
)
def test_softmax_of_tiny_logits_is_uniform_and_exported_exactly(bits, scale, is_requantized):
    functions = [nn.softmax, nn.log_softmax] if bits == 8 else [nn.softmax]
    branches = Composite(lambda x: [function(x) for function in functions])
    net = nnx.Sequential(nn.Quantize(bits=bits, range=hj.Grid.of(scale, 0, bits)), branches)
    x = np.float32([[-128, 127, 0, 50]]) * np.float32(scale)
    for y, expected in zip(net(x), [1 / 4, np.log(1 / 4)], strict=False):
        np.testing.assert_allclose(y.dequantize(), expected, atol=float(y.scale))
    model = assert_exported_exactly(net, x)
    assert any(node.op == "requantize" for node in model.graph.nodes) == is_requantized


def test_network_with_tiny_logits_trains_and_converts():
    head = nn.Linear(6, 4, kernel_init=nnx.initializers.normal(1e-9), rngs=nnx.Rngs(0))
    net, x = nnx.Sequential(nn.Quantize(), head, Composite(lambda x: nn.softmax(x, beta=0.5))), make_normal_data(8, 6)
    gradients = nnx.jit(nnx.grad(lambda net: compute_weighted_sum(net(x).dequantize())))(net)
    expected = jax.grad(lambda kernel: compute_weighted_sum(jax.nn.softmax(0.5 * x @ kernel)))(head.kernel[...])
    assert_close(gradients["layers"][1]["kernel"][...], expected, 0.1)
    model = assert_exported_exactly(net, x)
    np.testing.assert_array_equal(model(model.inputs[0].quantize(x)), 256 // 4 - 128)


def test_embed_looks_up_rows():
    net, indices = nn.Embed(7, 4, rngs=nnx.Rngs(0)), np.int32([[0, 6, 2], [3, 3, 1]])
    assert_close(net(indices).dequantize(), net.embedding[...][indices], 0.02)
    assert_exported_exactly(net, indices)


def test_dropout_zeroes_codes_in_training_and_leaves_nothing_in_the_model():
    net, x = (
        nnx.Sequential(nn.Quantize(), nn.Dropout(0.25, rngs=nnx.Rngs(0)), nn.Flatten()),
        3 + make_normal_data(64, 8, 8) / 2,
    )

    def sum_outputs(net, x):
        y = net(x).dequantize()
        return y.sum(), y

    gradient, y = nnx.jit(nnx.grad(sum_outputs, argnums=1, has_aux=True))(net, x)
    kept = np.asarray(y != 0).reshape(x.shape)
    assert 0.72 < kept.mean() < 0.78
    assert_close(y, (x * kept / 0.75).reshape(y.shape), 0.01)
    assert_close(gradient, kept / 0.75, 1e-5)
    assert [node.op for node in assert_exported_exactly(net, x).graph.nodes] == ["reshape"]
