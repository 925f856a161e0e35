"""`from_model` gives a model's integers, trains, and saves a file that TFLite Micro runs exactly."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import heliajax as hj
from heliajax.graph import Graph, Node, Tensor
from heliajax.nn.importing.constants import StoredConstant
from tests.support.tflite_micro import MODELS, assert_same, draw_random_inputs, run_tflite_micro
from tests.support.training import is_quantized, make_normal_data

pytestmark = pytest.mark.filterwarnings("ignore::heliajax.errors.DefectWarning")

REFERENCE = hj.Target(core="reference")
# One model for each kind of interface, state and weight. HELIAJAX_EXHAUSTIVE=1 selects all models.
DEFAULT_MODELS = (
    "float_io_s8 gather_s8 compare_s8 split_pack_unpack_s8 conv2d_same_s16 lstm_s8 svdf_s8 streaming_conv_s8"
)
PATHS = [
    path
    for directory in ("converted", "public")
    for path in sorted((MODELS / directory).glob("*.tflite"))
    if os.environ.get("HELIAJAX_EXHAUSTIVE") or path.stem in DEFAULT_MODELS.split()
]
# Their scrambled biases hold both logits some ten million LSB below the clamp, where no gradient passes.
SATURATED_MODELS = ("keyword_svdf", "keyword_svdf_8bit")


def load_model(name):
    return hj.load(MODELS / "converted" / f"{name}.tflite", target=REFERENCE)


def flatten_outputs(outputs):
    return jax.tree.leaves(outputs, is_quantized)


def get_codes(outputs):
    return tuple(y.codes if is_quantized(y) else y for y in flatten_outputs(outputs))


def train_network(net, inputs, step_count=6):
    """Trains toward random values with Adam. Returns the outputs and the loss before training and after each step."""
    graphdef, parameters, rest = nnx.split(net, nnx.Param, ...)

    def compute_loss(parameters, rest):
        copy = nnx.merge(graphdef, parameters, rest, copy=True)
        outputs = copy(*inputs)
        float_outputs = [y.dequantize() if is_quantized(y) else y for y in flatten_outputs(outputs)]
        errors = [jnp.mean((y - make_normal_data(*y.shape[1:])) ** 2) for y in float_outputs if y.dtype.kind == "f"]
        return sum(errors), (get_codes(outputs), nnx.state(copy, nnx.Not(nnx.Param)))

    optimizer = optax.adam(1e-3)

    @jax.jit
    def run_step(parameters, rest, state):
        (value, (outputs, rest)), gradients = jax.value_and_grad(compute_loss, has_aux=True)(parameters, rest)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(parameters, updates), rest, state), outputs, value

    carry = parameters, rest, optimizer.init(parameters)
    history = []
    for _ in range(step_count + 1):
        nnx.update(net, carry[0], carry[1])
        carry, *entry = run_step(*carry)
        history.append(entry)
    return zip(*history, strict=True)


def assert_converted_outputs(net, inputs, expected):
    assert_same(run_tflite_micro(hj.convert(net), *inputs), expected)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_imported_model_matches_tflite_micro_before_and_after_training(path):
    model = hj.load(path, target=REFERENCE)
    inputs = draw_random_inputs(model, 8)
    original_bytes = model.to_bytes()
    expected = run_tflite_micro(model, *inputs, data=path.read_bytes())
    net = hj.nn.from_model(model)
    converted = hj.convert(net)
    assert_same(run_tflite_micro(converted, *inputs), expected)
    assert_same(run_tflite_micro(converted, *inputs, stream=True), run_tflite_micro(model, *inputs, stream=True))
    for actual, original in zip(converted.inputs + converted.outputs, model.inputs + model.outputs, strict=True):
        assert (actual.name, actual.shape, actual.dtype) == (original.name, original.shape, original.dtype)
        assert actual.grid.same_as(original.grid) if original.grid else actual.grid is None
    if not jax.tree.leaves(nnx.state(net, nnx.Param)):
        assert_same(get_codes(net(*inputs)), expected)
        return
    outputs, losses = train_network(net, inputs)
    assert_same(outputs[0], expected)
    assert losses[-1] < losses[0] or path.stem in SATURATED_MODELS
    assert_converted_outputs(net, inputs, outputs[-1])
    assert model.to_bytes() == original_bytes


def test_float_integer_and_qarray_inputs_give_equal_outputs():
    model = load_model("fc_per_channel_s8")
    net, x = hj.nn.from_model(model), make_normal_data(5, 40)
    codes = model.inputs[0].quantize(x)
    for form in (x, codes, hj.QArray(codes, model.inputs[0].grid)):
        assert_same(net(form).codes, run_tflite_micro(model, codes))
    with pytest.raises(hj.HeliajaxError, match="input 0 is int32; it must be float or int8 codes"):
        net(codes.astype(np.int32))
    with pytest.raises(hj.HeliajaxError, match=r"it must be \(N, 40\)"):
        hj.convert(net, x[:, :39])


def test_nan_input_is_rejected():
    net = hj.nn.from_model(load_model("fc_per_channel_s8"))
    x = np.array(make_normal_data(5, 40))
    x[3, 7] = np.nan
    for run in (net, net.stream):
        with pytest.raises(hj.HeliajaxError, match="holds NaN in sample 3"):
            run(x)


def test_out_of_range_index_is_rejected_even_if_a_jitted_function_closes_over_it():
    table = hj.QArray(np.arange(12, dtype=np.int8).reshape(4, 3), hj.Grid.of(0.5, 0))
    graph = Graph(
        tensors=(
            Tensor("indices", (1, 2), np.dtype(np.int32)),
            Tensor("table", table.shape, table.dtype, table.grid, table.codes),
            Tensor("rows", (1, 2, 3), table.dtype, table.grid),
        ),
        nodes=(Node("gather", (1, 0), (2,), {"axis": 0}),),
        inputs=(0,),
        outputs=(2,),
    )
    net = hj.nn.from_model(hj.Model(graph))
    valid = jnp.int32([[0, 3], [2, 1]])
    invalid = jnp.int32([[0, 3], [4, 1]])
    assert_same(nnx.jit(lambda net: net(valid).codes)(net), table.codes[np.asarray(valid)])
    for run in (lambda net: net(invalid), nnx.jit(lambda net: net(invalid))):
        with pytest.raises(hj.HeliajaxError, match="holds the index 4 in sample 1"):
            run(net)


def test_stream_carries_state_and_its_gradient():
    model = load_model("streaming_conv_s8")
    net, (x,) = hj.nn.from_model(model), draw_random_inputs(model, 6)

    def sum_last_output(x):
        y = net.stream(x)
        return y.dequantize()[-1].sum(), y.codes

    gradient, outputs = jax.jit(jax.grad(sum_last_output, has_aux=True))(model.inputs[0].dequantize(x))
    assert_same(outputs, run_tflite_micro(model, x, stream=True))
    assert gradient[-2].any()


def get_filters(model):
    return [model.graph.tensors[node.inputs[1]] for node in model.graph.nodes]


def test_frozen_layer_keeps_weights_while_another_trains_with_int4():
    model = load_model("fc_per_channel_s8")
    first, second = hj.nn.from_model(model).names
    net = hj.nn.from_model(model, frozen=[first], weight_bits={second: 4})
    inputs = draw_random_inputs(model, 8)
    assert not jax.tree.leaves(nnx.state(net[first], nnx.Param))
    outputs, losses = train_network(net, inputs)
    tuned = hj.convert(net)
    assert losses[-1] < losses[0]
    assert_same(run_tflite_micro(tuned, *inputs), outputs[-1])
    assert_same(get_filters(tuned)[0].data, get_filters(model)[0].data)
    assert get_filters(tuned)[1].grid.bits == 4
    assert tuned.outputs[0].grid.same_as(model.outputs[0].grid)


def get_first_conv_output(model):
    node = next(node for node in model.graph.nodes if node.op == "conv_2d")
    return model.graph.tensors[node.outputs[0]]


@pytest.mark.parametrize("ranges", ["inner", "all"])
def test_ranges_track_data_and_interface_scales_change_only_with_all(ranges):
    model = load_model("conv1d_s8")
    net = hj.nn.from_model(model, ranges=ranges)
    x = make_normal_data(8, 32, 4) * model.inputs[0].scale
    net.train()
    net(x)
    net.eval()
    tuned = hj.convert(net)
    assert_same(net(x).codes, run_tflite_micro(tuned, tuned.inputs[0].quantize(x)))
    assert get_first_conv_output(tuned).scale < 0.95 * get_first_conv_output(model).scale
    for actual, original in zip(tuned.inputs + tuned.outputs, model.inputs + model.outputs, strict=True):
        assert actual.grid.same_as(original.grid) == (ranges == "inner")


def test_network_converts_as_a_layer_of_a_larger_module():
    model, x = load_model("fc_per_channel_s8"), make_normal_data(8, 40)
    net = nnx.Sequential(hj.nn.from_model(model), hj.nn.Linear(16, 3, rngs=nnx.Rngs(0)))
    hj.nn.calibrate(net, x)
    net.eval()
    assert_same(net(x).codes, run_tflite_micro(hj.convert(net, x), model.inputs[0].quantize(x)))


def test_bias_beyond_float32_precision_is_preserved_and_changes_by_one_lsb():
    codes, grid = np.int32([2**30 - 1, -(2**24) - 1]), hj.Grid.of(2.0**-20, 0, 32)
    tensor = Tensor("bias", (2,), codes.dtype, grid, codes)
    constant = StoredConstant(tensor, trainable=True)
    assert_same(constant().codes, codes)
    constant.offset[...] = jnp.float32([5, 2.0**-20])
    assert constant().codes.tolist() == [2**30, -(2**24)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fc_per_channel_s8", {"frozen": ["typo"]}, "frozen names 'typo', which is none of the layers"),
        ("fc_per_channel_s8", {"weight_bits": 2}, "weight_bits is 2; it must be one of 4, 8"),
        ("fc_per_channel_s8", {"ranges": True}, "ranges is True"),
        ("conv2d_same_s16", {"weight_bits": 4}, "no 4-bit weights beside the 16-bit inputs"),
        ("lstm_s8", {"weight_bits": 4}, "no convolution or fully connected layer"),
    ],
)
def test_invalid_option_is_rejected(name, options, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.nn.from_model(load_model(name), **options)
