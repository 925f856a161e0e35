"""Model files that `load` must reject, and its error messages."""

import contextlib
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import heliajax as hj
from heliajax import Grid, HeliajaxError
from heliajax.formats.tflite.schema import schema
from tests.support.graphs import Builder
from tests.support.tflite_micro import MODELS

GRID = Grid.of(0.1, 3)

pytestmark = pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")


def serialize_graph(builder):
    return hj.Model(builder.build_graph()).to_bytes()


def edit_file(data, edit):
    model, builder = schema.ModelT.InitFromPackedBuf(data, 0), flatbuffers.Builder(0)
    edit(model)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def make_relu_file():
    builder = Builder()
    builder.add_call("relu", builder.add_input((1, 4), GRID), out=GRID)
    return serialize_graph(builder)


def test_invalid_shapes_types_and_scales_are_listed_with_their_layers():
    builder = Builder()
    x, x_int16 = builder.add_input((1, 4), GRID), builder.add_input((1, 4), Grid.of(0.1, 0, 16))
    builder.add_node("relu", [x], [builder.add_tensor((1, 5), GRID)])
    builder.add_node("elu", [x_int16], [builder.add_tensor((1, 4), x_int16.grid)])
    builder.add_node("concatenate", [x, x], [builder.add_tensor((1, 8), Grid.of(0.5, 3))], axis=1)
    builder.add_node(
        "gather", [x, builder.add_constant((1,), "int32", data=[4])], [builder.add_tensor((1, 1), GRID)], axis=1
    )
    with pytest.raises(HeliajaxError) as error:
        hj.load(serialize_graph(builder))
    headline, shape, width, scale, index = str(error.value).split("\n  ")
    assert "cannot run exactly" in headline
    assert shape == "t2: relu: the result has shape (1, 4), but the output is declared as (1, 5)"
    assert width == "t3: elu: heliaRT has no int16 kernel for this operator"
    assert scale.startswith("t4: concatenate:") and "scale 0.5" in scale and "requantize" in scale
    assert index == "t6: gather: an index is 4; it must be at least 0 and below 4"


def test_unknown_float_and_ill_typed_operators_are_listed_together():
    builder = Builder()
    x = builder.add_input((1, 4), GRID)
    builder.add_call("abs", x, out=GRID)
    builder.add_node("relu", [builder.add_call("dequantize", x)], [builder.add_tensor((1, 4), "float32")])
    builder.add_node("elu", [x], [builder.add_tensor((1, 4), Grid.of(0.1, 0, 16))])

    def edit(model):
        model.operatorCodes[0].builtinCode = model.operatorCodes[0].deprecatedBuiltinCode = schema.BuiltinOperator.EXP

    with pytest.raises(HeliajaxError, match=r"(?s)part of this model is float.*t1: EXP.*t3: relu.*t4: elu"):
        hj.load(edit_file(serialize_graph(builder), edit))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: setattr(t.quantization, "scale", [0.0]), "tensor t0: scale is 0.0; it must be positive"),
        (lambda t: setattr(t.quantization, "zeroPoint", [300]), "tensor t0: zero point is 300"),
        (lambda t: setattr(t, "type", schema.TensorType.FLOAT16), "t1: RELU: tensor t0: the type is FLOAT16"),
        (lambda t: setattr(t, "shape", [-1, 4]), "every length must be known"),
        (lambda t: setattr(t, "shape", [2**20, 2**20]), "tensor t0: .* the limit is"),
        (lambda t: setattr(t, "buffer", 9), "refers to buffer 9"),
        (lambda t: setattr(t, "quantization", None), "t1: relu: input is int8 with no scale"),
    ],
)
def test_invalid_tensor_is_named(edit, cause):
    with pytest.raises(HeliajaxError, match=cause):
        hj.load(edit_file(make_relu_file(), lambda model: edit(model.subgraphs[0].tensors[0])))


def test_computed_attribute_is_rejected_with_workaround():
    builder = Builder()
    x = builder.add_input((1, 4), GRID)
    builder.add_call("shape", x)
    builder.add_call("fill", builder.add_constant((), GRID), shape=(1, 4))
    graph = builder.build_graph()
    data = edit_file(serialize_graph(builder), lambda model: setattr(model.subgraphs[0].operators[1], "inputs", [1, 2]))
    with pytest.raises(HeliajaxError, match=f"{graph.names[3]}: FILL: shape is computed.*fixed batch size"):
        hj.load(data)


@pytest.mark.parametrize("length", [0, 7, 8, 100, 1000, -40])
def test_truncated_file_is_named(length, tmp_path):
    path = tmp_path / "cut.tflite"
    path.write_bytes((MODELS / "converted" / "conv1d_s8.tflite").read_bytes()[:length])
    with pytest.raises(HeliajaxError, match=r"cut\.tflite: .*(truncated|not a \.tflite file)"):
        hj.load(path)


MUTATED_MODELS = ["streaming_conv_s8", "slices_s8", "split_pack_unpack_s8", "pad_s8", "gather_s8", "space_batch_s8"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(MUTATED_MODELS), st.integers(0, 2**32))
def test_damaged_file_is_rejected_or_round_trips(name, seed):
    rng, data = np.random.default_rng(seed), bytearray((MODELS / "converted" / f"{name}.tflite").read_bytes())
    data[rng.integers(len(data))] = rng.choice([0, 1, 2, 255, rng.integers(256)])
    model = None
    with contextlib.suppress(HeliajaxError):
        model = hj.load(data)
    if model:
        assert len(hj.load(model.to_bytes()).graph.nodes) == len(model.graph.nodes)


def test_memory_plan_is_kept_only_if_tensor_count_matches():
    graph = hj.load(make_relu_file()).graph
    for tensor_count, expected_count in ((2, 1), (3, 0)):
        plan = ("OfflineMemoryAllocation", np.int32([0, 0, tensor_count, *[-1] * tensor_count]).tobytes())
        assert hj.load(hj.Model(replace(graph, metadata=(plan,))).to_bytes()).graph.metadata == (plan,) * expected_count


def test_out_of_range_index_input_is_rejected():
    builder = Builder()
    builder.add_call("gather", builder.add_constant((5, 2), GRID), builder.add_input((1, 3), "int32"))
    with pytest.raises(HeliajaxError, match="t1 holds the index 5 in sample 0; t2 takes 0 to 4"):
        hj.load(serialize_graph(builder))(np.int32([[0, 1, 5]]))


def test_int64_inputs_keep_their_width():
    builder = Builder()
    builder.add_call("greater", builder.add_input((1,), "int64"), builder.add_constant((1,), "int64", data=[2**32]))
    assert hj.load(serialize_graph(builder))(np.int64([2**33, 5])).tolist() == [True, False]
