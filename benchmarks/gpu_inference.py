"""Times inference on a GPU beside the same network in float32 JAX, and checks its integers against the CPU's.

    python benchmarks/gpu_inference.py [MODEL.tflite ...]

Without arguments it builds the networks of `networks.py` with random weights, which needs no LiteRT.
"""

import sys
import tempfile
import timeit
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
from float_peer import build_float_function
from networks import NETWORKS
from training import build_network

import heliajax as hj

INPUT_BYTES = 2**28
MAX_SAMPLES = 2**17
SMALL_BATCH = 32
CHECKED_SAMPLES = 256


def measure_seconds(function, *arguments):
    """Returns the median time of a call, after one call that compiles."""
    times = timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=8)
    return np.median(times[1:])


def build_model(name):
    network = build_network(name, True)
    network.layers.pop()
    x = np.random.default_rng(0).normal(size=NETWORKS[name][1]).astype(np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        hj.nn.calibrate(network, [x])
        network.eval()
        return hj.convert(network, x[:1], optimize=False)


def draw_inputs(model):
    (tensor,) = model.inputs
    sample_count = min(1 << (INPUT_BYTES // tensor.nbytes).bit_length() - 1, MAX_SAMPLES)
    random_bytes = np.random.default_rng(0).bytes(sample_count * tensor.nbytes)
    return np.frombuffer(random_bytes, tensor.dtype).reshape(sample_count, *tensor.shape)


def assert_matches_cpu(model, inputs, outputs):
    """Compares samples spread over the batch that was timed."""
    step = len(inputs) // CHECKED_SAMPLES
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(model)(inputs[::step])
    for actual, reference in zip(jax.tree.leaves(outputs), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(actual[::step], reference, strict=True)


def measure_float_seconds(model, sample_count):
    """Returns the time per sample of the float32 network, at the better of two batch sizes."""
    function = jax.jit(jax.vmap(build_float_function(model.graph)))
    largest = max(np.prod(tensor.shape) for tensor in model.graph.tensors if not tensor.constant)
    batch_size = min(1 << int(2**28 // largest).bit_length() - 1, sample_count)
    x = jax.random.normal(jax.random.key(0), (batch_size, *model.inputs[0].shape))
    return min(measure_seconds(function, batch) / len(batch) for batch in (x, x[: batch_size // 8]))


def measure_validation_seconds(model, inputs, outputs):
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory) / "input_0.npy", inputs)
        for index, output in enumerate(jax.tree.leaves(outputs)):
            np.save(Path(directory) / f"output_{index}.npy", output)
        return min(timeit.repeat(lambda: hj.validate(model, directory), number=1, repeat=2))


def print_row(name, model):
    inputs = draw_inputs(model)
    jitted, device_inputs = jax.jit(model), jax.device_put(inputs)
    outputs = jax.device_get(jitted(device_inputs))
    assert_matches_cpu(model, inputs, outputs)
    device_seconds = measure_seconds(jitted, device_inputs) / len(inputs)
    float_seconds = measure_float_seconds(model, len(inputs))
    host_seconds = measure_seconds(model, inputs) / len(inputs)
    # validate sorts the files of a directory with natsort, which a bare image lacks.
    disk_seconds = measure_validation_seconds(model, inputs, outputs) / len(inputs) if find_spec("natsort") else np.nan
    small_seconds = measure_seconds(model, inputs[:SMALL_BATCH])
    rates = [f"{1 / seconds:,.0f}" for seconds in (device_seconds, float_seconds, host_seconds, disk_seconds)]
    cells = [name, *rates, f"{float_seconds / device_seconds:.2f}", f"{1e6 * small_seconds:,.0f}"]
    print("| " + " | ".join(cells) + " |", flush=True)


def main(paths):
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Rates are samples per second.\n")
    columns = ["Model", "Data on the GPU", "float32 JAX", "Data on the host", "validate from disk"]
    columns += ["Speed over float32", f"µs per call of {SMALL_BATCH} samples"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for path in paths:
        print_row(Path(path).stem, hj.load(path))
    for name in () if paths else NETWORKS:
        print_row(name, build_model(name))


if __name__ == "__main__":
    main(sys.argv[1:])
