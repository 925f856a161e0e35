"""An exported LSTM starts every invocation from zero, on runtimes that keep its state too."""

import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax.formats.tflite.resolver import list_builtins
from tests.support.litert import run_litert
from tests.support.release_fixtures import RELEASES
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import Composite, call_jitted, make_normal_data, run_sgd_step

pytestmark = pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")

X = make_normal_data(8, 6, 3)
STATEFUL_FILE = RELEASES / "0.1.0" / "lstm" / "model.tflite"


@pytest.fixture(scope="module")
def model():
    network = nnx.Sequential(hj.nn.Quantize(), hj.nn.LSTM(3, 2, rngs=nnx.Rngs(0)))
    call_jitted(network, X)
    network.eval()
    return hj.convert(network, X)


def test_tflite_micro_needs_no_reset_between_invocations(model):
    x = model.inputs[0].quantize(X)
    expected = run_tflite_micro(model, x)
    assert_same(run_tflite_micro(model, x, stream=True), expected)
    assert_same(hj.load(model.to_bytes()).stream(x), expected)


def test_file_without_clearing_keeps_its_state():
    stateful = hj.load(STATEFUL_FILE)
    x = stateful.inputs[0].quantize(X)
    assert (stateful.stream(x) != stateful(x)).any()
    assert_same(run_tflite_micro(stateful, x, stream=True), stateful.stream(x))


def test_litert_needs_no_reset_between_invocations(model):
    x = model.inputs[0].quantize(X)
    outputs = run_litert(model.to_bytes(), np.concatenate([x, x]))[:, 0]
    assert_same(outputs[: len(x)], outputs[len(x) :])
    assert np.abs(outputs[: len(x)].astype(int) - model(x)).max() <= 2


def test_loaded_model_has_one_layer_and_saves_same_bytes(model):
    loaded = hj.load(model.to_bytes())
    assert [node.op for node in loaded.graph.nodes] == ["unidirectional_sequence_lstm"]
    assert loaded.to_bytes() == model.to_bytes()
    assert list_builtins(model.to_bytes()) == ["SLICE", "UNIDIRECTIONAL_SEQUENCE_LSTM"]
    assert hj.inspect(loaded)["state_bytes"] == 2 + 2 * 2


def test_fine_tuning_has_same_parameters_and_still_clears_state(model):
    def list_keys(network):
        return [key for key, _ in nnx.to_flat_state(nnx.state(network))]

    network = hj.nn.from_model(model.to_bytes())
    assert list_keys(network) == list_keys(hj.nn.from_model(STATEFUL_FILE))
    run_sgd_step(network, X, 1.0)
    tuned = hj.convert(network)
    x = model.inputs[0].quantize(X)
    expected = run_tflite_micro(tuned, x, stream=True)
    assert (expected != model(x)).any()
    assert_same(call_jitted(network, x).codes, expected)


def test_reference_outputs_hold_zero_initial_state(model, tmp_path):
    hj.export_vectors(model, tmp_path, X, samples=2)
    samples = np.load(tmp_path / "samples.npz")
    assert_same(samples["output_0"], run_tflite_micro(model, samples["input_0"], stream=True))
    assert hj.diff(model, {"output_0": samples["output_0"]}, inputs=tmp_path).matches


def test_nonzero_initial_state_is_rejected_by_layer(model):
    *parameters, hidden, cell = model.graph.get_operands(model.graph.nodes[0])[1:]

    def apply_lstm(x, quantize):
        operands = [tensor.holding(tensor.data, hj.Target()) for tensor in (*parameters, hidden)]
        return hj.ops.unidirectional_sequence_lstm(quantize(x), *operands, cell.holding(cell.data + 1, hj.Target()))[0]

    network = Composite(apply_lstm, hj.nn.Quantize(range=(-3, 3)))
    network.eval()
    with pytest.raises(hj.HeliajaxError, match="unidirectional_sequence_lstm: the initial state is not 0"):
        hj.convert(network, X)
