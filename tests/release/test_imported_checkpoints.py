"""Checkpoints that release 0.1.0 wrote of float networks restore whole, although the export now has fewer operators.

The fixtures hold the state of `from_float(build_source(nnx.Rngs(0)), floats)` after three training steps with unfrozen
ranges, and the outputs of its model on TFLite Micro.
"""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import heliajax as hj
from tests.support.release_fixtures import RELEASES
from tests.support.tflite_micro import assert_same, run_tflite_micro

SOURCES = {
    "from_float_attention": (lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs), {}),
    "from_float_lstm": (lambda rngs: nnx.RNN(nnx.OptimizedLSTMCell(4, 2, rngs=rngs)), {"fuse": False}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_restored_checkpoint_gives_stored_integers(name):
    build_source, options = SOURCES[name]
    directory = RELEASES / "0.1.0" / name
    stored = np.load(directory / "samples.npz")
    network = hj.nn.from_float(build_source(nnx.Rngs(1)), stored["floats"], **options)
    with ocp.StandardCheckpointer() as checkpointer:
        # Orbax raises if either the checkpoint or the network has a key that the other lacks.
        nnx.update(network, checkpointer.restore(directory / "checkpoint", nnx.state(network)))
    assert_same(network(stored["floats"]).codes, stored["output_0"])
    assert_same(run_tflite_micro(hj.convert(network), stored["input_0"]), stored["output_0"])
