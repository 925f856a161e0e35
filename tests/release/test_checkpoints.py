"""The checkpoints and model files of release 0.1.0 still open, and give the integers that they gave then."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import heliajax as hj
from tests.support.release_fixtures import NETWORK_BUILDERS, RELEASES
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import call_jitted

RELEASE = RELEASES / "0.1.0"
each_network = pytest.mark.parametrize("name", NETWORK_BUILDERS)

# An LSTM now has five intermediates, and three operands of a SLICE for each of its two states.
ADDED_TENSOR_COUNTS = {"lstm": 11}

# Loading any LSTM warns that some runtimes drop its state.
pytestmark = pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")


@each_network
def test_restored_checkpoint_gives_stored_integers_and_tensor_names(name):
    stored = np.load(RELEASE / name / "samples.npz")
    network = NETWORK_BUILDERS[name](nnx.Rngs(1))
    with ocp.StandardCheckpointer() as checkpointer:
        # Orbax raises if either the checkpoint or the network has a key that the other lacks.
        nnx.update(network, checkpointer.restore(RELEASE / name / "checkpoint", nnx.state(network)))
    network.eval()
    assert_same(call_jitted(network, stored["floats"]).codes, stored["output_0"])

    model = hj.convert(network, stored["floats"])
    assert_same(model.inputs[0].quantize(stored["floats"]), stored["input_0"])
    assert_same(run_tflite_micro(model, stored["input_0"]), stored["output_0"])
    stored_names = hj.load(RELEASE / name / "model.tflite").graph.names
    names = hj.load(hj.convert(network, stored["floats"], optimize=False).to_bytes()).graph.names
    assert names[: len(stored_names)] == stored_names
    assert len(names) - len(stored_names) == ADDED_TENSOR_COUNTS.get(name, 0)
    assert {model.graph.get_node_name(node) for node in model.graph.nodes} <= set(names)


@each_network
def test_model_file_gives_stored_integers(name):
    stored = np.load(RELEASE / name / "samples.npz")
    assert_same(hj.load(RELEASE / name / "model.tflite")(stored["input_0"]), stored["output_0"])
