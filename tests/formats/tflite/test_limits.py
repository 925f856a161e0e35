"""Files that are too large, small files that demand too much memory or work, and damaged files."""

import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import heliajax as hj
from heliajax import Grid, HeliajaxError
from heliajax.formats.tflite.limits import LIMITS
from heliajax.formats.tflite.schema import schema
from heliajax.graph import validation as graph_validation
from tests.support.fuzz_models import pack_model
from tests.support.graphs import Builder

ROOT = Path(__file__).parents[3]
DAMAGED_DIRECTORY = ROOT / "tests" / "data" / "damaged"
QPARAMS = Grid.of(0.1)


class SharedTable:
    """A table that is written once, however often it is listed."""

    def __init__(self, table):
        self.table, self.offset = table, None

    def Pack(self, builder):
        self.offset = self.offset or self.table.Pack(builder)
        return self.offset


def build_file(op, input_shapes, output_shape, /, **attributes):
    """Returns an unpacked file with one operator."""
    builder = Builder()
    inputs = [builder.add_tensor(shape, QPARAMS) for shape in input_shapes]
    builder.add_node(op, inputs, [builder.add_tensor(output_shape, QPARAMS)], **attributes)
    builder.inputs = inputs
    return schema.ModelT.InitFromPackedBuf(hj.Model(builder.build_graph()).to_bytes(), 0)


def repeat_first(model, field, count, **changes):
    """Applies `changes` to the first of the tensors or operators of `model`, and lists it `count` more times."""
    tables = getattr(model.subgraphs[0], field)
    vars(tables[0]).update(changes)
    tables += [SharedTable(tables[0])] * count
    return model


def build_relu(shape=(1, 4)):
    return build_file("relu", [shape], shape)


def build_convolution(shape=(1, 4, 4, 1), filter_shape=(1, 3, 3, 1), op="conv_2d", **attributes):
    return build_file(op, [shape, filter_shape], shape, padding="SAME", **attributes)


def build_with_metadata(count, size):
    model = build_relu()
    model.buffers.append(schema.BufferT(np.zeros(size, np.uint8)))
    model.metadata = [SharedTable(schema.MetadataT("m", len(model.buffers) - 1))] * count
    return model


def build_with_subgraphs(count):
    model = build_relu()
    model.subgraphs = [SharedTable(model.subgraphs[0])] * count
    return model


def build_constant_product(length):
    model = build_file("mul", [(length, 1), (1, length)], (1, 1))
    model.buffers.append(schema.BufferT(np.zeros(length, np.uint8)))
    for tensor in model.subgraphs[0].tensors[:2]:
        tensor.buffer = len(model.buffers) - 1
    return model


MANY_SCALES = schema.QuantizationParametersT(scale=np.ones(2**15, np.float32))
# A builder for each file, by a pattern that the error message must match.
OVERSIZED_FILES = {
    "16,385 operators": lambda: repeat_first(build_relu(), "operators", 2**14),
    "65,537 tensors": lambda: repeat_first(build_relu(), "tensors", 2**16 - 1),
    "65 subgraphs": lambda: build_with_subgraphs(65),
    "other tables": lambda: build_with_metadata(2**14 + 1, 1),
    "bytes of metadata": lambda: build_with_metadata(2**10, 2**18),
    "bytes of text": lambda: repeat_first(build_relu(), "tensors", 200, name="n" * 2**17),
    "scales or zero points": lambda: repeat_first(build_relu(), "tensors", 200, quantization=MANY_SCALES),
    "inputs and outputs": lambda: repeat_first(build_relu(), "operators", 200, inputs=np.zeros(2**10, np.int32)),
    "bytes in all tensors": lambda: repeat_first(build_relu((2**25,)), "tensors", 15),
    "bytes of state": lambda: repeat_first(build_relu((2**25,)), "tensors", 1, isVariable=True),
    "read and write": lambda: repeat_first(build_relu((2**25,)), "operators", 16),
    "tensor t0: found 9 axes": lambda: build_relu((1,) * 9),
    "tensor t0: found 33,554,433 elements": lambda: build_relu((2**25 + 1,)),
    "tensor t0: found 1,073,741,824 elements": lambda: build_relu((0, 2**30)),
    "65 numbers in one option": lambda: build_file("squeeze", [(1,)], (), axis=(0,) * 65),
    "MEAN: found 65 numbers": lambda: build_file("mean", [(1,)], (), axis=(0,) * 65),
    "CONV_2D: found 4,225 filter taps": lambda: build_convolution(filter_shape=(1, 65, 65, 1)),
    "CONV_2D: found 8,192 filter taps": lambda: build_convolution((1, 1, 1, 2**14), (2**13, 1, 1, 2)),
    "filter taps in all": lambda: repeat_first(build_convolution(filter_shape=(1, 64, 64, 1)), "operators", 64),
    "t2: CONV_2D: .* once padded": lambda: build_convolution(dilation=(2**15, 2**15)),
    "DEPTHWISE_CONV_2D: .* once padded": lambda: build_convolution(op="depthwise_conv_2d", stride=(1, 2**30)),
    "TRANSPOSE_CONV: .* once padded": lambda: build_convolution(
        op="transpose_conv", stride=(2**15, 2**15), output_shape=(1, 4, 4, 1)
    ),
    "MAX_POOL_2D: .* once padded": lambda: build_file(
        "max_pool_2d", [(1, 1, 1, 1)], (1, 1, 1, 1), size=(2**15, 2**15), stride=(1, 1)
    ),
    "under its windows": lambda: build_convolution((1, 2**10, 2**10, 1), (1, 32, 32, 1)),
    "RESIZE_BILINEAR: .* elements": lambda: build_file("resize_bilinear", [(1, 1, 1, 1)], (1,), size=(1, 2**30)),
    "MUL: found 4,294,967,296 elements": lambda: build_constant_product(2**16),
    "SPLIT: the operator returns 1048576 tensors": lambda: build_file("split", [(2**20,)], (1,), count=2**20, axis=0),
    "UNPACK: the operator returns 1048576 tensors": lambda: build_file("unpack", [(2**20,)], (), axis=-1),
}


@pytest.mark.parametrize("message", OVERSIZED_FILES)
def test_small_file_past_a_limit_is_rejected_before_tracing(message, monkeypatch):
    data = pack_model(OVERSIZED_FILES[message]())
    monkeypatch.setattr(graph_validation, "trace_node", lambda *_: pytest.fail("a node was traced"))
    assert len(data) < 2**19
    with pytest.raises(HeliajaxError, match=message):
        hj.load(data)


def test_tensor_at_element_limit_loads():
    assert hj.load(pack_model(build_relu((2**25,)))).outputs[0].shape == (2**25,)


def measure_peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_file_past_size_limit_is_not_read(tmp_path):
    path = tmp_path / "large.tflite"
    with path.open("wb") as file:
        file.truncate(2**27 + 1)

    def load_file():
        with pytest.raises(HeliajaxError, match=r"large\.tflite: found 134,217,729 bytes; the limit is 134,217,728"):
            hj.load(path)

    assert measure_peak_memory(load_file) < 2**22


def test_tensors_that_share_a_buffer_share_its_memory():
    model = build_relu((2**18,))
    model.buffers.append(schema.BufferT(np.zeros(2**18, np.uint8)))
    constant = schema.TensorT([2**18], schema.TensorType.INT8, buffer=len(model.buffers) - 1)
    model.subgraphs[0].tensors += [SharedTable(constant)] * 99
    data = pack_model(model)
    hj.load(data)  # Imports and caches are not part of the measurement.
    assert measure_peak_memory(lambda: hj.load(data)) < 8 * len(data)


def test_manual_states_each_limit():
    page = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    # The tables for model files have a third column, and the table for data sets does not.
    rows = re.findall(r"^\| (\w[^|]*?) \| ([\d,]+) \|.*\|$", page, re.MULTILINE)
    assert {quantity.lower(): int(limit.replace(",", "")) for quantity, limit in rows} == LIMITS


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("handle_as_operand", "only read_variable"),
        ("float_size", "must hold signed integers"),
        ("variable_per_channel", "a variable with a scale per channel"),
    ],
)
def test_damaged_file_is_rejected_with_its_cause(name, message):
    with pytest.raises(HeliajaxError, match=message):
        hj.load(DAMAGED_DIRECTORY / f"{name}.tflite")


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::heliajax.errors.DefectWarning")
@pytest.mark.parametrize("name", ["huge_bias", "huge_square", "signalling_nan"])
def test_extreme_constants_load_without_numpy_warning(name):
    assert hj.load(DAMAGED_DIRECTORY / f"{name}.tflite").graph.nodes


def test_empty_constant_is_saved_as_constant():
    saved = hj.load(DAMAGED_DIRECTORY / "empty_constant.tflite").to_bytes()
    assert hj.load(saved).graph.tensors[1].data.shape == (2, 6, 0, 6)


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits require Linux")
def test_mutated_files_load_or_are_rejected():
    command = [sys.executable, "-m", "tests.support.fuzz_models", "800"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(outcome in process.stdout for outcome in ("rejected", "loaded", "saved", "ran"))
