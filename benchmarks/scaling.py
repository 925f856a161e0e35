"""Measures how time and memory grow with the number of samples and of layers. Each row runs in a new process."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import heliajax as hj
from heliajax.graph import Graph, Node, Tensor

SAMPLE_SHAPE = (1, 12, 12, 32)
FILTER_SHAPE = (32, 3, 3, 32)
# The layer count and the sample count of each row.
CASES = [(20, 5000), (20, 50000), (200, 5000)]


def build_convolution_chain(layer_count):
    """Returns the `.tflite` bytes of a model with `layer_count` 3x3 convolutions in sequence."""
    rng = np.random.default_rng(0)
    dtype = np.dtype(np.int8)
    activation_qparams = hj.Grid.of(0.1)
    weight_qparams = hj.Grid.of(8e-4)
    attributes = {"stride": (1, 1), "dilation": (1, 1), "padding": "SAME", "activation": None}

    tensors = [Tensor("input", SAMPLE_SHAPE, dtype, activation_qparams)]
    nodes = []
    for layer_index in range(layer_count):
        input_index = len(tensors) - 1
        weights_index = input_index + 1
        output_index = input_index + 2
        weights = rng.integers(-127, 128, FILTER_SHAPE, dtype)
        tensors.append(Tensor(f"w{layer_index}", FILTER_SHAPE, dtype, weight_qparams, weights))
        tensors.append(Tensor(f"y{layer_index}", SAMPLE_SHAPE, dtype, activation_qparams))
        nodes.append(Node("conv_2d", (input_index, weights_index, None), (output_index,), attributes))

    graph = Graph(tuple(tensors), tuple(nodes), inputs=(0,), outputs=(len(tensors) - 1,))
    return hj.Model(graph).to_bytes()


def measure_case(layer_count, sample_count):
    """Returns the table row for one case."""
    model_bytes = build_convolution_chain(layer_count)
    inputs = np.ones((sample_count, *SAMPLE_SHAPE), np.int8)

    start_time = time.perf_counter()
    model = hj.load(model_bytes, target=hj.Target(core="reference"))
    model(inputs[:2])
    compile_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    outputs = model(inputs)
    run_seconds = time.perf_counter() - start_time

    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    overhead_mebibytes = (peak_bytes - inputs.nbytes - outputs.nbytes) / 2**20
    return f"| {layer_count} | {sample_count} | {compile_seconds:.1f} | {run_seconds:.2f} | {overhead_mebibytes:.0f} |"


def main():
    print("| Layers | Samples | Load and compile, s | Run, s | Peak MiB beyond the data |\n|---|---|---|---|---|")
    for layer_count, sample_count in CASES:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure_case, layer_count, sample_count).result(), flush=True)


if __name__ == "__main__":
    main()
