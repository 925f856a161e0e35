"""Resource variables in files, and the independence of samples in a stateful model."""

import jax
import numpy as np
import pytest

import heliajax as hj
from heliajax import Grid, HeliajaxError
from heliajax.formats.tflite.schema import schema
from tests.support.boards import build_delay_line
from tests.support.fuzz_models import pack_model
from tests.support.graphs import REFERENCE, Builder
from tests.support.tflite_micro import MODELS, assert_same, run_tflite_micro

QPARAMS = Grid.of(0.1, 3)


@pytest.mark.parametrize(("initial_value", "first_outputs"), [(np.int8([[-7, 9]]), [-7, 9]), (None, [3, 3])])
def test_variable_starts_from_initial_value_or_zero_point(initial_value, first_outputs):
    model = build_delay_line(initial_value)
    x = np.int8([[10], [20], [30], [40]])
    expected = np.int8([*first_outputs, 10, 20])[:, None]
    assert_same(model.stream(x), expected)
    assert_same(jax.jit(model.stream)(x), expected)
    assert_same(run_tflite_micro(model, x, stream=True), expected)
    assert model(x).ravel().tolist() == first_outputs[:1] * 4


def test_step_is_pure_function_of_state():
    state, (y,) = build_delay_line(None).step([np.int8([[1, 2]])], [np.int8([[5]])])
    assert state[0].tolist() == [[2, 5]]
    assert y.tolist() == [[1]]


def test_saving_rejects_variable_used_as_operand():
    builder = Builder()
    x = builder.add_input((1, 2), QPARAMS)
    history = builder.add_tensor((1, 2), QPARAMS, variable=True)
    builder.add_call("assign_variable", history, builder.add_call("maximum", history, x))
    with pytest.raises(HeliajaxError, match="t1: only read_variable and assign_variable"):
        hj.Model(builder.build_graph()).to_bytes()


def test_loading_rejects_handle_used_as_model_output():
    model = schema.ModelT.InitFromPackedBuf(build_delay_line(None).to_bytes(), 0)
    main = model.subgraphs[0]
    main.outputs = [index for index, tensor in enumerate(main.tensors) if tensor.type == schema.TensorType.RESOURCE]
    with pytest.raises(HeliajaxError, match="only read_variable and assign_variable"):
        hj.load(pack_model(model))


@pytest.mark.parametrize("name", ["lstm_s8", "svdf_s8", "streaming_conv_s8"])
def test_state_is_reset_between_samples_and_carried_in_stream(name):
    model = hj.load(MODELS / "converted" / f"{name}.tflite", target=REFERENCE)
    sample = np.random.default_rng(0).integers(-128, 128, (1, *model.inputs[0].shape), np.int8)
    x = sample.repeat(2, axis=0)
    independent = jax.tree.leaves(model(x))[0]
    streamed = jax.tree.leaves(model.stream(x))[0]
    assert_same(independent[0], independent[1])
    assert_same(independent[0], streamed[0])
    assert not np.array_equal(streamed[0], streamed[1])
