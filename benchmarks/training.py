"""Times one training step of heliajax beside float Flax, Qwix and TensorFlow Model Optimization.

    python benchmarks/training.py [--tensorflow PYTHON] [--batch-size N] [NETWORK ...]

Qwix is timed if it is installed. PYTHON is an interpreter that has `tensorflow-model-optimization`.
Memory is what XLA allocates for the compiled step, apart from its arguments.
"""

import argparse
import subprocess
import time
import timeit
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from networks import NETWORKS

import heliajax as hj


class Measurement(NamedTuple):
    step_milliseconds: float
    compile_seconds: float = np.nan
    mebibytes: float = np.nan


class FloatConv(nnx.Module):
    def __init__(self, in_features, out_features, kernel_size, stride, *, batch_norm, activation=None, rngs, **options):
        self.conv = nnx.Conv(
            in_features, out_features, kernel_size, stride, use_bias=not batch_norm, rngs=rngs, **options
        )
        self.norm = nnx.BatchNorm(out_features, rngs=rngs) if batch_norm else None
        self.activation = activation

    def __call__(self, x):
        x = self.conv(x) if self.norm is None else self.norm(self.conv(x))
        return nnx.relu(x) if self.activation else x


class ResidualBlock(nnx.Module):
    def __init__(self, conv, add, in_features, out_features, kernel_size, stride, rngs):
        self.first = conv(in_features, out_features, kernel_size, stride, batch_norm=True, activation="relu", rngs=rngs)
        self.second = conv(out_features, out_features, kernel_size, 1, batch_norm=True, rngs=rngs)
        self.skip = conv(in_features, out_features, (1, 1), stride, batch_norm=False, rngs=rngs) if stride > 1 else None
        self.add = add

    def __call__(self, x):
        return self.add(self.second(self.first(x)), x if self.skip is None else self.skip(x))


def build_network(name, is_quantized):
    layers, batch_shape, class_count = NETWORKS[name]
    rngs = nnx.Rngs(0)
    conv = hj.nn.Conv if is_quantized else FloatConv
    modules = []
    in_features = batch_shape[-1]
    for kind, out_features, kernel_size, stride in layers:
        if kind == "block":
            add = hj.nn.Add(activation="relu") if is_quantized else lambda a, b: nnx.relu(a + b)
            modules.append(ResidualBlock(conv, add, in_features, out_features, kernel_size, stride, rngs))
        else:
            options = {"feature_group_count": in_features if kind == "depthwise" else 1, "activation": "relu"}
            modules.append(conv(in_features, out_features, kernel_size, stride, batch_norm=True, rngs=rngs, **options))
        in_features = out_features
    if not is_quantized:
        return nnx.Sequential(*modules, lambda x: x.mean((1, 2)), nnx.Linear(in_features, class_count, rngs=rngs))
    head = [hj.nn.Mean((1, 2)), hj.nn.Linear(in_features, class_count, rngs=rngs), hj.QArray.dequantize]
    return nnx.Sequential(hj.nn.Quantize(), *modules, *head)


def quantize_with_qwix(network, x):
    import qwix

    rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
    return qwix.quantize_model(network, qwix.OdmlQatProvider([rule]), x)


def draw_batch(name, batch_size=None):
    _, batch_shape, class_count = NETWORKS[name]
    batch_size = batch_size or batch_shape[0]
    rng = np.random.default_rng(0)
    x = rng.normal(size=(batch_size, *batch_shape[1:])).astype(np.float32)
    return jax.device_put((x, rng.integers(class_count, size=batch_size)))


def make_training_step(network):
    """Returns one Adam step as a function of (state leaves, x, labels), and the initial leaves."""
    graph_definition, state = nnx.split((network, nnx.Optimizer(network, optax.adam(1e-3), wrt=nnx.Param)))
    initial_leaves, treedef = jax.tree.flatten(state)

    def compute_loss(network, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(network(x), labels).mean()

    def run_step(leaves, x, labels):
        network, optimizer = nnx.merge(graph_definition, jax.tree.unflatten(treedef, leaves))
        optimizer.update(network, nnx.grad(compute_loss)(network, x, labels))
        return jax.tree.leaves(nnx.state((network, optimizer)))

    return run_step, initial_leaves


def measure_training(network, x, labels):
    run_step, leaves = make_training_step(network)
    start = time.perf_counter()
    compiled = jax.jit(run_step).lower(leaves, x, labels).compile()
    compile_seconds = time.perf_counter() - start

    def update_leaves():
        leaves[:] = jax.block_until_ready(compiled(leaves, x, labels))

    step_seconds = np.median(timeit.repeat(update_leaves, number=1, repeat=20)[3:])
    return Measurement(1e3 * step_seconds, compile_seconds, compiled.memory_analysis().temp_size_in_bytes / 2**20)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    peer_or_batch = parser.add_mutually_exclusive_group()
    peer_or_batch.add_argument("--tensorflow", metavar="PYTHON")
    peer_or_batch.add_argument("--batch-size", type=int)
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Network | Framework | ms per step | Time over heliajax's | Seconds to compile | MiB |")
    print("|---" * 6 + "|")
    for name in arguments.networks:
        x, labels = draw_batch(name, arguments.batch_size)
        rows = {
            "heliajax": measure_training(build_network(name, True), x, labels),
            "float Flax": measure_training(build_network(name, False), x, labels),
        }
        if find_spec("qwix"):
            rows["Qwix"] = measure_training(quantize_with_qwix(build_network(name, False), x), x, labels)
        if arguments.tensorflow:
            command = [arguments.tensorflow, Path(__file__).with_name("training_tensorflow.py"), name]
            rows["TFMOT"] = Measurement(float(subprocess.check_output(command, text=True).split()[-1]))
        for framework, row in rows.items():
            ratio = row.step_milliseconds / rows["heliajax"].step_milliseconds
            cells = f"{row.step_milliseconds:.2f} | {ratio:.2f} | {row.compile_seconds:.1f} | {row.mebibytes:.1f}"
            print(f"| {name} | {framework} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
