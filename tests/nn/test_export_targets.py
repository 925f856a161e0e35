"""An export runs on its runtime, records its target, and gives the same integers on older revisions."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax.graph.passes.portable_multipliers import make_multipliers_portable
from heliajax.graph.passes.requantization import expand_requantizations
from heliajax.ops.fixed_qparams import PROBABILITY_S16, UNIT_S16
from tests.support.classifier import run_command, run_command_json
from tests.support.graphs import Builder
from tests.support.litert import assert_litert_runs
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import assert_close, call_jitted, make_normal_data

AOT = hj.Target(runtime="helia_aot")
X = 2 * make_normal_data(32, 12)


def calibrate_network(layer, x=X, **options):
    """Returns a network in eval() mode, and its output in training mode."""
    network = nnx.Sequential(hj.nn.Quantize(**options), layer)
    y = call_jitted(network, x)
    network.eval()
    return network, y


@pytest.mark.parametrize(
    ("bits", "layer", "function"),
    [
        (8, hj.nn.LayerNorm(12), lambda x: jax.nn.standardize(x, epsilon=1e-6)),
        (16, hj.nn.Softmax(), jax.nn.softmax),
    ],
    ids=["layer_norm", "softmax"],
)
def test_width_change_for_helia_aot_goes_through_float_and_matches_training(bits, layer, function):
    network, y = calibrate_network(layer, bits=bits, target=AOT)
    assert_close(y.dequantize(), function(X), 0.05)
    model = hj.load(hj.convert(network, X).to_bytes())
    assert model.target == AOT
    assert {"dequantize", "quantize"} <= {node.op for node in model.graph.nodes}
    assert_same(model(model.inputs[0].quantize(X)), y.codes)
    assert_litert_runs(model)


@pytest.mark.parametrize(("input_bits", "output_bits"), [(8, 16), (16, 8)])
def test_requantize_for_helia_aot_equals_float32_arithmetic_on_every_input(input_bits, output_bits):
    grids = {8: hj.Grid.of(0.0371, -9), 16: hj.Grid.of(0.0371 / 130, 0, 16)}
    source, out = grids[input_bits], grids[output_bits]
    codes = np.arange(source.low, source.high + 1).astype(source.dtype)
    reals = (codes.astype(np.int32) - source.zero_point).astype(np.float32) * source.scale
    scaled = (reals * (np.float32(1) / out.scale)).astype(np.float64)
    expected = np.clip(np.trunc(scaled + np.copysign(0.5, scaled)) + out.zero_point, out.low, out.high)
    actual = jax.jit(lambda codes: hj.ops.requantize(hj.QArray(codes, source, target=AOT), out=out).codes)(codes)
    assert_same(actual, expected.astype(out.dtype))


@pytest.mark.parametrize("rounding", ["double", "single"])
def test_probability_conversion_for_litert_keeps_every_integer(rounding):
    builder = Builder()
    builder.add_call("requantize", builder.add_input((1, 2**16), PROBABILITY_S16), out=UNIT_S16)
    original = hj.Model(builder.build_graph())
    target = hj.Target(rounding)
    expanded = hj.Model(expand_requantizations(original.graph, target), target)
    inputs = list_all_inputs(original)
    assert_same(expanded(*inputs), run_tflite_micro(original, *inputs))
    assert_same(run_tflite_micro(expanded, *inputs), run_tflite_micro(original, *inputs))
    assert_litert_runs(expanded)


def test_layer_that_runtime_lacks_is_rejected_by_name():
    network, _ = calibrate_network(hj.nn.ELU(), target=AOT)
    with pytest.raises(hj.HeliajaxError, match=r"layers\.1: elu: heliaAOT has no kernel"):
        hj.convert(network, X)


RECORDED = hj.Target(runtime="tflm", rounding="double", core="m4")


@pytest.fixture(scope="module")
def recorded_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recorded") / "model.tflite"
    hj.convert(calibrate_network(hj.nn.Tanh(), target=RECORDED)[0], X).save(path)
    return path


def test_functions_use_recorded_target_unless_given_one(recorded_path):
    assert hj.load(recorded_path).target == RECORDED
    assert hj.load(recorded_path, target=hj.Target()).target == hj.Target()
    assert hj.repair(recorded_path).model.target == RECORDED
    assert hj.inspect(recorded_path)["target"] == vars(RECORDED)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), RECORDED),
        (("--rounding", "single"), replace(RECORDED, rounding="single")),
        (("--runtime", "helia_rt"), hj.Target()),
    ],
)
def test_command_options_override_recorded_target(recorded_path, options, expected, tmp_path):
    assert run_command_json("inspect", recorded_path, *options)["target"] == vars(expected)
    np.save(tmp_path / "x.npy", X)
    vectors = ("vectors", recorded_path, "-o", tmp_path / "vectors", "--data", tmp_path / "x.npy", "-n", "1")
    assert run_command_json(*vectors, *options)["target"] == vars(expected)


def test_converting_again_replaces_recorded_target(recorded_path):
    model = hj.convert(hj.nn.from_model(hj.load(recorded_path, target=hj.Target())))
    assert [key for key, _ in model.graph.metadata].count("heliajax_target") == 1
    assert hj.load(model.to_bytes()).target == hj.Target()


@pytest.mark.parametrize("data", [b"\xff", b"[]", b'{"runtime": "future"}', b'{"runtime": []}', 10**5 * b"["])
def test_damaged_record_is_rejected_unless_target_is_given(recorded_path, data, tmp_path):
    path = tmp_path / "damaged.tflite"
    hj.Model(replace(hj.load(recorded_path).graph, metadata=(("heliajax_target", data),))).save(path)
    with pytest.raises(hj.HeliajaxError, match=r"heliajax_target cannot be read .* pass target="):
        hj.load(path)
    assert hj.load(path, target=RECORDED).target == RECORDED
    assert run_command("inspect", path, "--runtime", "tflm").exit_code == 0


def list_all_inputs(model):
    limits = [np.iinfo(tensor.dtype) for tensor in model.inputs]
    axes = [np.arange(limit.min, limit.max + 1).astype(limit.dtype) for limit in limits]
    return [x.reshape(1, -1) for x in np.meshgrid(*axes)]


@pytest.mark.parametrize(
    ("op", "bits", "input_scales", "output_scale"),
    [
        ("relu", 16, [7.63237476348877e-05], 7.906556129455566e-05),
        ("leaky_relu", 8, [0.060150146484375], 0.04339599609375),
        ("leaky_relu", 16, [8.675456047058105e-05], 8.681416511535645e-05),
        ("abs", 16, [0.00016117095947265625], 7.560849189758301e-05),
        ("rsqrt", 16, [9.009242057800293e-05], 0.003215789794921875),
        ("sub", 8, [0.0589447021484375, 0.0559844970703125], 0.05511474609375),
    ],
)
def test_rewritten_node_keeps_its_integers_under_both_derivations(op, bits, input_scales, output_scale):
    builder = Builder()
    operands = [
        builder.add_input((1, 2**16 if bits == 16 or op == "sub" else 256), hj.Grid.of(scale, 0, bits))
        for scale in input_scales
    ]
    attributes = {"alpha": 0.2} if op == "leaky_relu" else {}
    builder.add_call(op, *operands, out=hj.Grid.of(output_scale, 0, bits), **attributes)
    original = hj.Model(builder.build_graph())
    inputs = list_all_inputs(original)
    if op == "rsqrt":
        # A negative input fails the invocation.
        inputs = [np.maximum(inputs[0], 0)]
    expected = run_tflite_micro(original, *inputs)
    older = hj.Target(multipliers="float32")
    assert (hj.Model(original.graph, older)(*inputs) != expected).any()

    rewritten = hj.Model(make_multipliers_portable(original.graph, hj.Target()), older)
    assert_same(run_tflite_micro(rewritten, *inputs), expected)
    assert_same(rewritten(*inputs), expected)
    assert_litert_runs(rewritten)


@pytest.mark.parametrize(("rounding", "multipliers"), [("double", "float32"), ("single", "float64")])
def test_exported_int16_activation_keeps_integers_of_module(rounding, multipliers):
    network, _ = calibrate_network(hj.nn.LeakyReLU(0.2, range=(-1.3, 5.9)), bits=16, target=hj.Target(rounding))
    model = hj.convert(network, X)
    x = np.resize(list_all_inputs(model)[0], (2**16 // 12 + 1, 12))
    older = hj.load(model.to_bytes(), target=hj.Target(rounding, multipliers=multipliers))
    assert_same(older(x), call_jitted(network, model.inputs[0].dequantize(x)).codes)


def test_bounded_lstm_gives_same_integers_under_both_saturations():
    def count_differences(bound_recurrent):
        lstm = hj.nn.LSTM(3, 8, bound_recurrent=bound_recurrent, rngs=nnx.Rngs(0))
        lstm.kernel[...] *= 10
        lstm.recurrent_kernel[...] *= 40
        x = make_normal_data(8, 6, 3)
        network, y = calibrate_network(lstm, x)
        model = hj.convert(network, x)
        # The reference kernels saturate the recurrent term, and heliaRT only the sum.
        return np.count_nonzero(run_tflite_micro(model, model.inputs[0].quantize(x)) != y.codes)

    assert count_differences(False) > 0
    assert count_differences(True) == 0
