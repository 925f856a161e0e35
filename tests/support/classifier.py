"""A one-layer classifier with closed-form outputs, a stateful model, and helpers that run the command line."""

import functools
import json

import numpy as np
from typer.testing import CliRunner

import heliajax as hj
from heliajax.cli import app
from heliajax.graph import Graph, Node, Tensor

INT8 = np.dtype(np.int8)
WEIGHTS = np.array([[1, 0, 0, 0, 2], [0, 1, 0, -1, 0], [0, 0, 3, 1, 0]], np.int8)
BIAS = np.array([7, -3, 0], np.int32)


@functools.cache
def build_classifier(name="scores", scale=2.0, outputs=3, activation=None):
    """Builds the classifier. The input scale is 0.5 and the weight scale 1, so the default multiplier is 1/4."""
    tensors = (
        Tensor("x", (1, 5), INT8, hj.Grid.of(0.5)),
        Tensor("w", (outputs, 5), INT8, hj.Grid.of(1.0), WEIGHTS[:outputs]),
        Tensor("b", (outputs,), BIAS.dtype, hj.Grid.of(0.5, bits=32), BIAS[:outputs]),
        Tensor(name, (1, outputs), INT8, hj.Grid.of(scale)),
    )
    attributes = {"activation": activation, "keepdims": True, "int32_bias": False}
    return hj.Model(Graph(tensors, (Node("fully_connected", (0, 1, 2), (3,), attributes),), (0,), (3,)))


@functools.cache
def build_delay_model():
    """Builds a stateful model that returns its previous input, and 0 after a reset."""
    tensors = [Tensor(name, (1, 5), INT8, hj.Grid.of(0.5), variable=name == "last") for name in ("x", "last", "y")]
    nodes = Node("read_variable", (1,), (2,)), Node("assign_variable", (1, 0), ())
    return hj.Model(Graph(tuple(tensors), nodes, (0,), (2,)))


def compute_scores(x, rounding="double"):
    """Returns the default classifier's int8 outputs: the accumulators divided by 4, with single or double rounding."""
    accumulators = x.astype(int) @ WEIGHTS.T + BIAS
    if rounding == "single":
        qvalues = (accumulators + 2) // 4
    else:
        # The first halving rounds ties up, and the second rounds them away from zero.
        halved = (accumulators + 1) // 2
        qvalues = np.sign(halved) * ((abs(halved) + 1) // 2)
    return qvalues.clip(-128, 127).astype(np.int8)


def compute_real_scores(x):
    """Returns the outputs of the unquantized classifier."""
    return (x.astype(np.float64) @ WEIGHTS.T + 0.5 * BIAS).astype(np.float32)


def draw_samples(count=300, seed=0):
    """Returns int8 inputs, and labels of which about 80% equal the model's predictions."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-128, 128, (count, 5), np.int8)
    keeps_prediction = rng.random(count) < 0.7
    return x, np.where(keeps_prediction, compute_scores(x).argmax(1), rng.integers(0, 3, count))


def run_command(*arguments):
    """Runs `heliajax` in this process. An uncaught exception fails the test."""
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def run_command_json(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)
