"""Measures the throughput and peak memory of `validate` on a file, beside a direct model call on samples in memory.

    python benchmarks/validation.py MODEL.tflite [--samples 1000000] [--float] [--compress]

A tenth of the random samples and then all of them are validated, each in a new process, with labels and the default
options. The file is written to the temporary directory, so it is probably read from the page cache. Compilation is
not timed. Peak memory is read from /proc, which requires Linux.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import heliajax as hj
from heliajax.formats.npz_writer import stream_npz

BATCH_SIZE = 10_000


def generate_inputs(model, sample_count, rng):
    """Returns random quantized values for each input of `model`."""
    return [
        rng.integers(tensor.grid.low, tensor.grid.high, (sample_count, *tensor.shape), tensor.dtype, endpoint=True)
        for tensor in model.inputs
    ]


def generate_batches(model, sample_count, dequantize):
    """Yields dicts of random inputs and labels, with `sample_count` samples in total."""
    rng = np.random.default_rng(0)
    for start in range(0, sample_count, BATCH_SIZE):
        batch_size = min(BATCH_SIZE, sample_count - start)
        batch = {}
        for index, values in enumerate(generate_inputs(model, batch_size, rng)):
            batch[f"input_{index}"] = model.inputs[index].dequantize(values) if dequantize else values
        batch["labels"] = rng.integers(0, 2, batch_size)
        yield batch


def measure_throughput(function, sample_count):
    """Returns the samples per second of one call of `function`."""
    start_time = time.perf_counter()
    function()
    return sample_count / (time.perf_counter() - start_time)


def read_peak_megabytes():
    status = Path("/proc/self/status").read_text()
    kilobytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1])
    return kilobytes / 1024


def measure_validation(model_path, data_path, sample_count):
    """Returns the samples per second of `validate`, and the peak resident megabytes of this process."""
    # Compilation allocates memory, so both data set sizes must compile.
    jax.config.update("jax_enable_compilation_cache", False)
    model = hj.load(model_path)
    hj.validate(model, data_path, limit=5000)
    throughput = measure_throughput(lambda: hj.validate(model, data_path), sample_count)
    return throughput, read_peak_megabytes()


def measure_direct_call(model_path, sample_count):
    """Returns the median samples per second of three calls of the model."""
    model = hj.load(model_path)
    inputs = generate_inputs(model, sample_count, np.random.default_rng(0))
    warmup_inputs = [values[:BATCH_SIZE] for values in inputs]
    model(*warmup_inputs)
    return statistics.median(measure_throughput(lambda: model(*inputs), sample_count) for _ in range(3))


def call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--float", action="store_true", help="store real values, which must be quantized")
    parser.add_argument("--compress", action="store_true")
    options = parser.parse_args()

    baseline = call_in_new_process(measure_direct_call, options.model, options.samples // 10)
    print(f"bare model: {baseline:,.0f} samples/s")

    peaks = []
    for sample_count in (options.samples // 10, options.samples):
        with tempfile.TemporaryDirectory() as directory:
            data_path = Path(directory) / "data.npz"
            batches = generate_batches(hj.load(options.model), sample_count, dequantize=options.float)
            stream_npz(data_path, batches, compress=options.compress)
            throughput, peak = call_in_new_process(measure_validation, options.model, data_path, sample_count)
        peaks.append(peak)
        speed = f"{throughput:,.0f} samples/s ({throughput / baseline:.0%} of bare)"
        print(f"validate, {sample_count:,} samples: {speed}, {peak:.0f} MB")
    print(f"peak memory for ten times the samples: {peaks[1] / peaks[0] - 1:+.1%}")


if __name__ == "__main__":
    main()
