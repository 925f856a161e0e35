"""Times heliajax, TFLite Micro and LiteRT on the same cores, each with its fastest settings.

    python benchmarks/inference.py MODEL.tflite ...

LiteRT is timed at several batch sizes, both as one interpreter on all cores and as one interpreter per core. TFLite
Micro's Python package has no batches and no threads, so it runs as one process per core.
"""

import multiprocessing
import os
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

CORE_COUNT = len(os.sched_getaffinity(0))
ROUND_SECONDS = 0.1
LITERT_TASK_SECONDS = 0.02
BATCH_BYTES = 2**23
MIN_BATCH_SIZE = 256
MAX_BATCH_SIZE = 2**14


class Timings(NamedTuple):
    """Seconds per sample, except for `first_result`: the seconds from loading a model to its first output."""

    batched: float
    in_jit: float
    peers: list[float]  # TFLite Micro, LiteRT, and LiteRT with XNNPACK
    single_sample: float
    tflite_micro_single_sample: float
    first_result: float


def measure_call(function):
    """Returns the seconds per call of `function`: the fastest of five rounds of about ROUND_SECONDS each."""
    function()
    call_count = max(int(ROUND_SECONDS / timeit.timeit(function, number=1)), 1)
    return min(timeit.repeat(function, number=call_count, repeat=5)) / call_count


def generate_integers(shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def measure_tflite_micro(path, sample):
    """Returns the seconds per sample in this process, and the output for `sample`."""
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**25)

    def run_sample():
        interpreter.set_input(sample, 0)
        interpreter.invoke()
        return interpreter.get_output(0)

    output = run_sample()
    return measure_call(run_sample), output


def measure_tflite_micro_processes(path, sample):
    """Returns the seconds per sample with one process on each core."""
    with ProcessPoolExecutor(CORE_COUNT, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(measure_tflite_micro, [path] * CORE_COUNT, [sample] * CORE_COUNT))
    samples_per_second = sum(1 / seconds for seconds, _ in results)
    return 1 / samples_per_second


def make_litert_runner(path, sample, batch_size, thread_count, use_xnnpack):
    """Returns a function that invokes a new LiteRT interpreter `call_count` times on one batch."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    resolver = OpResolverType.AUTO if use_xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver, num_threads=thread_count)
    input_details = interpreter.get_input_details()[0]
    output_details = interpreter.get_output_details()[0]
    batch = generate_integers((batch_size, *sample.shape[1:]), sample.dtype)
    interpreter.resize_tensor_input(input_details["index"], batch.shape)
    interpreter.allocate_tensors()

    def run_batches(call_count):
        for _ in range(call_count):
            interpreter.set_tensor(input_details["index"], batch)
            interpreter.invoke()
            output = interpreter.get_tensor(output_details["index"])
        if len(output) != batch_size * output_details["shape"][0]:
            raise RuntimeError("the model has a fixed batch size")

    return run_batches


def measure_litert_configuration(path, sample, batch_size, thread_count, use_xnnpack):
    """Returns the seconds per sample with enough interpreters of `thread_count` threads to use every core."""
    runner_count = CORE_COUNT // thread_count
    runners = [make_litert_runner(path, sample, batch_size, thread_count, use_xnnpack) for _ in range(runner_count)]
    runners[0](1)
    batch_seconds = timeit.timeit(lambda: runners[0](1), number=1)
    call_count = max(int(LITERT_TASK_SECONDS / batch_seconds), 1)

    with ThreadPoolExecutor(runner_count) as pool:
        seconds = measure_call(lambda: list(pool.map(lambda runner: runner(call_count), runners)))
    return seconds / (runner_count * call_count * batch_size)


def measure_litert(path, sample, use_xnnpack):
    """Returns the seconds per sample of the fastest configuration, or NaN if LiteRT cannot run the model."""
    batch_sizes = (1, 8, 64, 512) if sample.size < 1000 else (1, 8, 32)
    durations = []
    for batch_size in batch_sizes:
        try:
            durations += [
                measure_litert_configuration(path, sample, batch_size, thread_count, use_xnnpack)
                for thread_count in {1, CORE_COUNT}
            ]
        except RuntimeError:
            break
    return min(durations, default=float("nan"))


def measure_model(path):
    """Times every runtime on the model at `path`, and asserts that heliajax and TFLite Micro agree on one sample."""
    # Imported here so that the TFLite Micro processes do not load JAX.
    import jax

    import heliajax as hj

    start_time = time.perf_counter()
    model = hj.load(path, target=hj.Target(core="reference"))
    tensor = model.inputs[0]
    single_input = generate_integers((1, *tensor.shape), tensor.dtype)
    outputs = model(single_input)
    first_result = time.perf_counter() - start_time
    single_sample = measure_call(lambda: model(single_input))

    batch_size = min(max(BATCH_BYTES // tensor.nbytes, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    batch = generate_integers((batch_size, *tensor.shape), tensor.dtype)
    batched = measure_call(lambda: model(batch)) / batch_size

    jitted_model = jax.jit(model)
    device_batch = jax.device_put(batch)
    in_jit = measure_call(lambda: jax.block_until_ready(jitted_model(device_batch))) / batch_size

    sample = single_input[0]
    tflite_micro_parallel = measure_tflite_micro_processes(path, sample)
    tflite_micro_single_sample, expected = measure_tflite_micro(path, sample)
    first_output = outputs[0] if isinstance(outputs, tuple) else outputs
    np.testing.assert_array_equal(first_output[0], expected)

    peers = [
        tflite_micro_parallel,
        measure_litert(path, sample, use_xnnpack=False),
        measure_litert(path, sample, use_xnnpack=True),
    ]
    return Timings(batched, in_jit, peers, single_sample, tflite_micro_single_sample, first_result)


def format_row(model_name, timings):
    cells = [model_name, f"{1e6 * timings.batched:.3g}", f"{1e6 * timings.in_jit:.3g}"]
    for seconds in timings.peers:
        decimals = 0 if seconds > 1e-4 else 2
        cells.append(f"{1e6 * seconds:.{decimals}f} ({seconds / timings.batched:.3g}x)")

    single_sample_ratio = timings.tflite_micro_single_sample / timings.single_sample
    cells.append(f"{1e6 * timings.single_sample:.0f}")
    cells.append(f"{1e6 * timings.tflite_micro_single_sample:.0f} ({single_sample_ratio:.3g}x)")
    cells.append(f"{timings.first_result:.1f} s")
    return f"| {' | '.join(cells)} |"


def main(paths):
    import jax

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {CORE_COUNT} cores. Times are µs per sample.")
    print("A ratio is the peer's time over heliajax's.\n")
    print(
        "| Model | heliajax | In `jit` | TFLM | LiteRT | XNNPACK | One per call | TFLM, one per call | First result |"
    )
    print("|---" * 9 + "|")

    ratios = []
    for path in map(Path, paths):
        timings = measure_model(path)
        ratios.append([seconds / timings.batched for seconds in timings.peers])
        print(format_row(path.stem, timings), flush=True)

    geometric_means = np.exp(np.nanmean(np.log(ratios), axis=0))
    mean_cells = " | ".join(f"{mean:.3g}x" for mean in geometric_means)
    print(f"| Geometric mean | | | {mean_cells} | | | |")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1:])
