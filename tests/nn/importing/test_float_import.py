"""`from_float` gives a module that is close to its source, trains, and saves a file that TFLite Micro runs exactly."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flax import nnx

import heliajax as hj
from heliajax.graph.float_evaluation import evaluate_float_graph
from heliajax.graph.frontends.from_tflite import import_float_graph
from heliajax.graph.passes.legalization import legalize_expression
from heliajax.runtime.loading import read_graph
from tests.support import float_networks as networks
from tests.support.tflite_micro import MODELS, assert_same, run_tflite_micro
from tests.support.training import make_normal_data, run_sgd_step


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def convert_and_verify(net, x):
    """Asserts that TFLite Micro gives the module's integers. Returns the dequantized outputs and the model."""
    model = hj.convert(net)
    y = net(x)
    assert_same(y.codes, run_tflite_micro(model, model.inputs[0].quantize(x)))
    return model.outputs[0].dequantize(np.asarray(y.codes)), model


def run_float_module(module, x):
    module = nnx.clone(module)
    module.eval()
    return nnx.jit(type(module).__call__)(module, x)


def list_operators(model):
    return " ".join(node.op for node in model.graph.nodes if node.op != "reshape")


@pytest.mark.parametrize(
    ("network", "bits", "tolerance", "expected_operators"),
    [
        (networks.CNN, 8, 0.03, "conv_2d pad average_pool_2d fully_connected"),
        (
            networks.InvertedResidual,
            8,
            0.02,
            "depthwise_conv_2d hard_swish mean fully_connected logistic mul conv_2d add",
        ),
        (networks.UNet1D, 16, 0.006, None),
        (networks.Attention, 8, 0.03, None),
    ],
)
def test_float_module_converts_within_tolerance_and_is_not_modified(network, bits, tolerance, expected_operators):
    source = networks.perturb_parameters(network(nnx.Rngs(0)))
    x = make_normal_data(256, *network.shape)
    graphdef, state = nnx.split(nnx.clone(source))
    outputs, model = convert_and_verify(hj.nn.from_float(source, np.split(x, 4), bits=bits), x[:32])
    assert compute_relative_error(outputs, run_float_module(source, x[:32])) < tolerance
    assert model.outputs[0].grid.bits == bits
    assert expected_operators in (None, list_operators(model))
    assert nnx.graphdef(source) == graphdef
    assert repr(nnx.state(source, nnx.RngCount)) == repr(nnx.filter_state(state, nnx.RngCount))
    for variable_type in (nnx.Param, nnx.BatchStat):
        jax.tree.map(assert_same, nnx.state(source, variable_type), nnx.filter_state(state, variable_type))


def test_bit_widths_apply_by_name_and_trained_model_matches_tflite_micro():
    source = networks.perturb_parameters(networks.CNN(nnx.Rngs(0)))
    x = make_normal_data(32, *networks.CNN.shape)
    net = hj.nn.from_float(source, x, bits={"conv": 16}, weight_bits={"head": 4})
    hj.nn.unfreeze(net)
    net.train()
    losses = [run_sgd_step(net, x) for _ in range(5)]
    net.eval()
    graph = convert_and_verify(net, x)[1].graph
    operand_bits = {
        graph.get_node_name(node): [t.grid.bits for t in graph.get_operands(node)[:2]] for node in graph.nodes
    }
    assert operand_bits["conv"] == [16, 8]
    assert operand_bits["head"] == [8, 4]
    assert losses[-1] < losses[0]


@functools.cache
def make_linen_function(train=False):
    module, x = networks.LinenMLP(), (make_normal_data(2, 6), make_normal_data(2, 4))
    variables = jax.jit(module.init)(jax.random.key(0), *x)
    return lambda *xs: module.apply(variables, *xs, train=train, mutable=["batch_stats"])[0]


def test_linen_function_keeps_inputs_output_tree_and_layer_names():
    function = make_linen_function()
    xs = make_normal_data(64, 6), make_normal_data(64, 4, seed=1)
    target = hj.Target(core="m4")
    sensor_grid = hj.Grid.of(1 / 32, 3)
    net = hj.nn.from_float(function, iter([xs]), input_range=[None, sensor_grid], target=target)
    model, outputs = hj.convert(net), net(*xs)
    assert net.names == ["Dense_0", "head", "add", "argmax", "softmax"]
    assert model.target == target
    assert model.inputs[1].grid.same_as(sensor_grid)
    codes = [tensor.quantize(x) for tensor, x in zip(model.inputs, xs, strict=True)]
    assert_same((outputs["class"], outputs["probabilities"].codes), run_tflite_micro(model, *codes))
    assert compute_relative_error(outputs["probabilities"].dequantize(), jax.jit(function)(*xs)["probabilities"]) < 0.03


def test_function_with_batch_statistics_is_rejected():
    with pytest.raises(hj.HeliajaxError, match=r"depends on the others in its batch.*inference mode"):
        hj.nn.from_float(make_linen_function(train=True), [(make_normal_data(8, 6), make_normal_data(8, 4))])


def test_method_is_read_in_eval_mode_and_mutating_closure_is_rejected():
    norm, x = nnx.BatchNorm(3, rngs=nnx.Rngs(0)), make_normal_data(8, 3)
    assert hj.nn.from_float(networks.perturb_parameters(norm).__call__, x).names == ["reshape", "scale", "reshape_1"]
    mean = np.array(norm.mean[...])
    with pytest.raises(hj.HeliajaxError, match="changes a module's state"):
        hj.nn.from_float(lambda x: norm(x), x)
    assert_same(norm.mean[...], mean)


def test_bias_correction_removes_mean_error_of_int4_weights():
    weights, x = make_normal_data(32, 8), make_normal_data(512, 32, seed=1) + 4
    net = hj.nn.from_float(lambda x: x @ weights, x, weight_bits=4)
    outputs, model = convert_and_verify(net, x)
    filter = model.graph.get_operands(model.graph.nodes[0])[1]
    uncorrected = x.mean(0) @ (filter.dequantize(filter.data).T - weights)
    assert np.linalg.norm((outputs - x @ weights).mean(0)) < 0.05 * np.linalg.norm(uncorrected)


def calibrate_input_bounds(function, x):
    return hj.nn.from_float(function, x).inputs[0].range.bounds[...].tolist()


def test_calibrated_range_has_less_error_than_min_max():
    x = np.random.default_rng(0).laplace(size=(1024, 1024)).astype(np.float32)
    errors = []
    for low, high in (calibrate_input_bounds(lambda x: x * x, x), (x.min(), x.max())):
        scale = (high - low) / 255
        errors.append(np.mean((np.round(x.clip(low, high) / scale) * scale - x) ** 2))
    assert errors[0] < 0.8 * errors[1]


def test_range_ends_where_the_next_activation_saturates():
    low, high = calibrate_input_bounds(jax.numpy.tanh, 50 * make_normal_data(512, 8))
    assert 2 < -low < 5 and 2 < high < 5


def test_integer_valued_inputs_are_not_clipped():
    x = np.random.default_rng(0).normal(100, 25, (256, 1024)).round().clip(0, 255)
    x[0, 0] = 255
    assert calibrate_input_bounds(lambda x: x * x, x) == [0, 255]


def test_layer_called_twice_shares_one_kernel():
    weights = make_normal_data(4, 4)
    net = hj.nn.from_float(lambda x: jax.nn.relu(x @ weights) @ weights, make_normal_data(16, 4))
    assert net.layers[0].kernel is net.layers[1].kernel


@pytest.mark.parametrize("device_axis", [None, "devices"])
def test_tracking_range_observes_all_samples_and_passes_gradients(device_axis):
    x = make_normal_data(16, 3, 4)
    net = hj.nn.from_float(lambda x: x.sum(1), x, input_range=(-8, 8))
    output_range = net.layers[-1].range
    output_range.frozen = False
    output_range.momentum = 0.0
    output_range.axis_name = device_axis
    net.train()
    graphdef, state = nnx.split(net)

    def compute_total(x):
        copy = nnx.merge(graphdef, state, copy=True)
        return copy(x).dequantize().sum(), copy.layers[-1].range.bounds[...]

    compute_gradient = jax.grad(compute_total, has_aux=True)
    if device_axis:
        mesh = jax.sharding.Mesh(jax.devices()[:1], (device_axis,))
        sharded = jax.P(device_axis)
        compute_gradient = jax.shard_map(compute_gradient, mesh=mesh, in_specs=sharded, out_specs=(sharded, jax.P()))
    gradient, observed = jax.jit(compute_gradient)(1.5 * x)
    sums = 1.5 * x.sum(1)
    # Each of the three terms is rounded to within 16 / 255 / 2.
    np.testing.assert_allclose(observed, [sums.min(), sums.max()], atol=0.1)
    assert np.mean(gradient == 1) > 0.9


def run_float_litert(path, x):
    interpreter, rows = Interpreter(str(path)), []
    interpreter.allocate_tensors()
    for sample in x:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample[None])
        interpreter.invoke()
        rows.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0])
    return np.stack(rows)


# Keras models with random weights, converted for any batch size.
KERAS_SAMPLE_SHAPES = {
    "float": (12, 3),  # 1-D causal, depthwise and transposed convolutions, a gate, a residual and a layer norm
    "any_batch": (12, 3),  # The same with a Dense on a sequence, whose declared shapes are wrong
    "upsampling": (8, 8, 3),  # Both resizes and a PReLU
    "activations": (6, 4),  # A dilated convolution, GELU, TILE, EXP inside a sigmoid, clips and NEG
}


def get_keras_path(name):
    return Path(__file__).parents[2] / "data" / f"keras_{name}.tflite"


@pytest.mark.parametrize("name", KERAS_SAMPLE_SHAPES)
def test_float_graph_of_keras_file_matches_litert(name):
    x = make_normal_data(8, *KERAS_SAMPLE_SHAPES[name])
    original, unsupported = read_graph(get_keras_path(name), floats=True)
    graph = legalize_expression(import_float_graph(original))[0]
    folded = jax.jit(lambda x: evaluate_float_graph(graph, [x[:, None]])[graph.outputs[0]])(x)
    assert not unsupported
    np.testing.assert_allclose(
        folded[:, 0], run_float_litert(get_keras_path(name), x), atol=1e-3 if name == "activations" else 1e-5
    )


def test_keras_file_converts_within_tolerance():
    x = make_normal_data(64, *KERAS_SAMPLE_SHAPES["float"])
    path = get_keras_path("float")
    model = hj.convert(hj.nn.from_float(path, x))
    actual = model.outputs[0].dequantize(run_tflite_micro(model, model.inputs[0].quantize(x)))
    assert compute_relative_error(actual, run_float_litert(path, x)) < 0.03


def test_load_rejects_dynamic_shape_arithmetic_with_a_workaround():
    with pytest.raises(hj.HeliajaxError, match=r"REDUCE_PROD: .* fixed batch size"):
        hj.load(get_keras_path("any_batch"))


def test_logits_below_minimum_scale_give_uniform_probabilities():
    weights, x = 1e-9 * make_normal_data(3, 4), make_normal_data(16, 3)
    model = hj.convert(hj.nn.from_float(lambda x: jax.nn.softmax(x @ weights), x))
    assert (model.outputs[0].dequantize(run_tflite_micro(model, model.inputs[0].quantize(x))) == 0.25).all()


X = make_normal_data(4, 3)


@pytest.mark.parametrize(
    ("source", "calibration", "options", "message"),
    [
        (jax.nn.relu, [], {}, "no samples"),
        (jax.nn.relu, None, {}, "calibration is NoneType"),
        (jax.nn.relu, [(X, np.arange(4))], {}, "holds int64; give float inputs only, with no labels"),
        (jax.nn.relu, [X, X * np.nan], {}, "batch 1 holds NaN"),
        (jax.nn.relu, X * np.inf, {}, "batch 0 holds a value that is infinite"),
        (jax.nn.relu, np.full((4, 3), 200, np.uint8), {}, "holds uint8; give float inputs only"),
        (jax.nn.relu, [X, X[:, :2]], {}, r"batch 1 has samples of shape \[\(2,\)\]"),
        (jax.nn.relu, np.broadcast_to(X[0], (2**28, 3)), {}, "exceeds 2 GiB"),
        (jax.nn.relu, X, {"bits": 4}, "bits is 4"),
        (jax.nn.relu, X, {"bits": {"conv": 16}}, "bits names 'conv', which is none.*\n  input_0\n  relu"),
        (lambda x: jax.nn.elu(x), X, {"bits": 16}, r"test_float_import.py:\d+: elu: .*bits=\{'\*': 16, 'elu': 8\}"),
        (lambda x: x.sum(), X, {}, "its first axis must be the samples"),
        (7, X, {}, "the source is int"),
        (hj.nn.Quantize(), X, {}, "already has layers of heliajax.nn"),
        (MODELS / "converted" / "fc_per_channel_s8.tflite", X, {}, "already quantized.*from_model"),
        (MODELS / "refused" / "custom_op.tflite", X, {}, "the custom operator"),
    ],
)
def test_invalid_argument_is_rejected_with_its_cause(source, calibration, options, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.nn.from_float(source, calibration, **options)
