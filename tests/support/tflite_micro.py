"""Runs whole models on the TFLite Micro Python runtime, the test oracle, and compares outputs."""

import os
from pathlib import Path

import numpy as np
import pytest

MODELS = Path(os.environ.get("HELIAJAX_MODELS", Path(__file__).parents[1] / "data" / "models"))


def create_interpreter(data, keep_tensors=False):
    """Returns a TFLite Micro interpreter for the file `data`. With `keep_tensors`, no intermediate is overwritten."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    configs = runtime.InterpreterConfig
    config = configs.kPreserveAllTensors if keep_tensors else configs.kAllocationRecording
    return runtime.Interpreter.from_bytes(data, arena_size=2**25, intrepreter_config=config)


def run_tflite_micro(model, *inputs, stream=False, data=None):
    """Returns TFLite Micro's outputs for the saved `model`, or for the file `data`, shaped as `model(*inputs)` is."""
    tflite_micro = create_interpreter(data or model.to_bytes())
    sample_outputs = []
    for sample in zip(*map(np.asarray, inputs), strict=True):
        if not stream:
            tflite_micro.reset()
        for index, (x, tensor) in enumerate(zip(sample, model.inputs, strict=True)):
            tflite_micro.set_input(np.array(x).reshape(tensor.shape), index)
        tflite_micro.invoke()
        shapes = [tensor.shape for tensor in model.outputs]
        sample_outputs.append([tflite_micro.get_output(index).reshape(shape) for index, shape in enumerate(shapes)])
    outputs = [np.stack(samples) for samples in zip(*sample_outputs, strict=True)]
    omits_unit_axis = any(np.ndim(x) == len(tensor.shape) for x, tensor in zip(inputs, model.inputs, strict=True))
    if omits_unit_axis:
        outputs = [y[:, 0] if y.shape[1:2] == (1,) else y for y in outputs]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _draw_samples(rng, shape, dtype):
    if dtype.kind == "f":
        return rng.normal(size=shape).astype(dtype)
    if dtype.kind == "b":
        return rng.normal(size=shape) > 0
    qmin, qmax = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = rng.integers(qmin, qmax, shape, dtype, endpoint=True)
    x[:1] = qmin
    x[1:2] = qmax
    x[2:3] = rng.choice([qmin, qmax], x[2:3].shape)
    return x


def draw_random_inputs(model, count, seed=0):
    """Returns `count` samples per input. For integers, the first three are all minima, all maxima, and a mix."""
    rng = np.random.default_rng(seed)
    return [_draw_samples(rng, (count, *tensor.shape), tensor.dtype) for tensor in model.inputs]


def assert_same(actual, expected):
    """Asserts equal shapes, types and values, for two arrays or two tuples of arrays."""
    actual_arrays = actual if isinstance(actual, tuple) else (actual,)
    expected_arrays = expected if isinstance(expected, tuple) else (expected,)
    for actual_array, expected_array in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_array_equal(np.asarray(actual_array), np.asarray(expected_array), strict=True)
