"""What `convert` captures, and what it rejects."""

import inspect
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import assert_exported_exactly, call_jitted, make_normal_data

X = make_normal_data(8, 6)


class Net(nnx.Module):
    """A `Quantize` and a `Linear`, whose forward pass is `body(self, x)`."""

    def __init__(self, body, **options):
        self.input, self.body = hj.nn.Quantize(**options), body
        self.layer = hj.nn.Linear(6, 6, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.body(self, x)


def make_calibrated_net(body, **options):
    net = Net(body, **options)
    net.layer(net.input(X))
    net.eval()
    return net


def call_in_scan(net, x):
    initial = net.layer(net.input(x))
    return jax.lax.scan(lambda carry, _: (net.layer(carry), None), initial, length=2)[0]


def call_in_jit_and_remat(net, x):
    x = call_jitted(net.layer, net.input(x))
    x = nnx.remat(lambda layer, x: layer(x))(net.layer, x)
    return net.layer(x)


@pytest.mark.parametrize("body", [call_in_jit_and_remat, call_in_scan])
def test_shared_layer_is_captured_through_transforms_and_stored_once(body):
    model = assert_exported_exactly(make_calibrated_net(body), X)
    assert [node.op for node in model.graph.nodes] == ["fully_connected"] * 3
    assert len({node.inputs[1] for node in model.graph.nodes}) == 1


def test_model_has_the_modules_outputs_and_target():
    def body(net, x):
        y = net.layer(net.input(x))
        return y, y.reshape(-1, 3, 2).reshape(-1, 2, 3).dequantize()

    target = hj.Target(core="reference")
    net = make_calibrated_net(body, target=target)
    model = hj.convert(net, X)
    assert model.target == target
    assert [node.op for node in model.graph.nodes] == ["fully_connected", "reshape", "dequantize"]
    assert model.outputs[0].name == "layer"
    first, second = net(X)
    assert_same((first.codes, second), run_tflite_micro(model, model.inputs[0].quantize(X)))


def test_edited_codes_are_rejected_with_the_source_line():
    def body(net, x):
        quantized = net.input(x)
        return net.layer(replace(quantized, codes=-quantized.codes))

    line = inspect.getsourcelines(body)[1] + 2
    with pytest.raises(hj.HeliajaxError, match=f"test_conversion.py:{line}: neg"):
        hj.convert(make_calibrated_net(body), X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda net, x: net.input(x * 2), "float preprocessing.*\n.*mul"),
        (lambda net, x: net.input(x).dequantize() + 1, "add"),
        (
            lambda net, x: net.layer(replace(net.input(x), grid=hj.Grid.of(0.5))),
            "layer: the scale of its input was edited",
        ),
        (lambda net, x: hj.ops.quantize(x, out=hj.Grid.of(abs(x).max())), "abs|reduce_max"),
        (lambda net, x: net.input(X), "output 0 does not depend on the input"),
    ],
)
def test_unsupported_computation_is_rejected(body, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.convert(make_calibrated_net(body), X)


@pytest.mark.parametrize("call", [lambda layer, x: layer(x), call_jitted])
def test_module_in_training_mode_or_without_data_is_rejected(call):
    net = Net(lambda net, x: call(net.input, x))
    with pytest.raises(hj.HeliajaxError, match=r"input: the layer is in training mode; call eval\(\)"):
        hj.convert(net, X)
    net.eval()
    with pytest.raises(hj.HeliajaxError, match=r"input: .* has no range"):
        hj.convert(net, X)


def test_dropout_in_training_mode_is_rejected():
    net = nnx.Sequential(hj.nn.Quantize(range=(-3, 3)), hj.nn.Dropout(0.5, rngs=nnx.Rngs(0)))
    net.layers[0].eval()
    with pytest.raises(hj.HeliajaxError, match="Dropout: the layer is in training mode"):
        hj.convert(net, X)


def test_non_finite_parameters_are_rejected():
    net = make_calibrated_net(lambda net, x: net.layer(net.input(x)))
    net.layer.kernel[...] = net.layer.kernel[...].at[0, 0].set(np.nan)
    with pytest.raises(hj.HeliajaxError, match="NaN"):
        hj.convert(net, X)
