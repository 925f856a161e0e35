"""The networks behind `tests/data/release`, and the script that writes the fixtures of a new release.

From the root of the release's checkout, run `python -m tests.support.release_fixtures VERSION`. Never rewrite the
fixtures of an earlier release: they stand for files that users have. The stored integers come from TFLite Micro.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import heliajax as hj
from tests.support.manual import extract_manual
from tests.support.tflite_micro import run_tflite_micro
from tests.support.training import make_normal_data, run_sgd_step

RELEASES = Path(__file__).parents[1] / "data" / "release"
INPUT_SHAPE = (6, 3)


def build_conv_network(rngs):
    network = nnx.Sequential(
        hj.nn.Quantize(),
        hj.nn.Conv(3, 4, 3, padding="CAUSAL", batch_norm=True, activation="relu", weight_bits=4, rngs=rngs),
        hj.nn.Mean(1),
        hj.nn.Linear(4, 3, rngs=rngs),
    )
    hj.nn.learn_steps(network.layers[3])
    return network


class FloatNetwork(nnx.Module):
    """Has operators with weights, with an observed output range and with a fixed one."""

    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 3, 3, rngs=rngs)
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        features = nnx.relu(self.conv(x)) + x
        return nnx.tanh(self.head(features.mean(1)))


def build_from_float_network(rngs):
    return hj.nn.from_float(FloatNetwork(rngs), make_normal_data(16, *INPUT_SHAPE))


def build_from_model_network(rngs):
    return hj.nn.from_model(hj.load(RELEASES / "0.1.0" / "conv" / "model.tflite"))


NETWORK_BUILDERS = {
    "conv": build_conv_network,
    "layer_norm": lambda rngs: nnx.Sequential(hj.nn.Quantize(), hj.nn.LayerNorm(3)),
    "attention": lambda rngs: nnx.Sequential(hj.nn.Quantize(), hj.nn.MultiHeadAttention(2, 3, 4, rngs=rngs)),
    "lstm": lambda rngs: nnx.Sequential(hj.nn.Quantize(), hj.nn.LSTM(3, 2, rngs=rngs)),
    "from_float": build_from_float_network,
    "from_model": build_from_model_network,
}


def write_network_fixture(name, directory):
    """Trains a network, and writes its checkpoint, its model file, and samples with their outputs."""
    network = NETWORK_BUILDERS[name](nnx.Rngs(0))
    x = make_normal_data(8, *INPUT_SHAPE)
    for _ in range(20):
        run_sgd_step(network, x)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", jax.device_get(nnx.state(network)))
    network.eval()
    model = hj.convert(network, x)
    model.save(directory / "model.tflite")
    qvalues = model.inputs[0].quantize(x)
    np.savez(directory / "samples.npz", floats=x, input_0=qvalues, output_0=run_tflite_micro(model, qvalues))


def write_fixtures(directory):
    for name in NETWORK_BUILDERS:
        write_network_fixture(name, directory / name)
    hj.export_vectors(hj.load(directory / "conv" / "model.tflite"), directory / "vectors", samples=2)
    (directory / "manual.json").write_text(json.dumps(extract_manual(Path.cwd()), indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures(RELEASES / sys.argv[1])
