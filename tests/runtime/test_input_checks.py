"""Every entry point rejects NaN and indices out of range."""

import numpy as np
import pytest

import heliajax as hj
from tests.support.graphs import Builder

GRID = hj.Grid.of(0.1, 3)
ENTRY_POINTS = {
    "call": lambda model, x, _: model(x),
    "trace": lambda model, x, _: model.trace(x),
    "stream": lambda model, x, _: model.stream(x),
    "step": lambda model, x, _: model.step((), [x[-1:]]),
    "run": lambda model, x, _: hj.run(model, x),
    "validate": lambda model, x, _: hj.validate(model, x),
    "export_vectors": lambda model, x, directory: hj.export_vectors(model, directory / "vectors", x),
}


def make_lookup_model(prepare_indices=lambda builder, x: x, dtype="int32"):
    builder = Builder()
    indices = prepare_indices(builder, builder.add_input((1, 3), dtype))
    builder.add_call("gather", builder.add_constant((5, 2), GRID), indices)
    return hj.Model(builder.build_graph())


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("index", [-1, 5])
def test_out_of_range_index_is_rejected(tmp_path, entry_point, index):
    x = np.int32([[0, 1, 4], [0, index, 4]])
    with pytest.raises(hj.HeliajaxError, match=f"holds the index {index} in sample .*takes 0 to 4"):
        ENTRY_POINTS[entry_point](make_lookup_model(), x, tmp_path)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_nan_is_rejected(tmp_path, entry_point):
    builder = Builder()
    builder.add_call("quantize", builder.add_input((1, 3), "float32"), out=GRID)
    x = np.float32([[0, 1, 2], [0, np.nan, 2]])
    with pytest.raises(hj.HeliajaxError, match=r"input 0 .*holds NaN"):
        ENTRY_POINTS[entry_point](hj.Model(builder.build_graph()), x, tmp_path)


def test_nan_is_rejected_before_quantization_with_its_sample_number():
    builder = Builder()
    builder.add_call("relu", builder.add_input((1, 3), GRID), out=GRID)
    x = np.zeros((9, 3))
    x[7, 2] = np.nan
    with pytest.raises(hj.HeliajaxError, match="holds NaN in sample 7"):
        hj.run(hj.Model(builder.build_graph()), x, batch_size=4)


def test_index_is_checked_after_cast():
    model = make_lookup_model(lambda builder, x: builder.add_call("cast", x, dtype="int32"), "float32")
    assert model(np.float32([[0, 1, 4.5]]))[-1].shape == (1, 3, 2)
    with pytest.raises(hj.HeliajaxError, match="holds the index 5 in sample 1"):
        model(np.float32([[0, 1, 4], [0, 5, 4]]))


def test_only_sliced_columns_are_checked_as_indices():
    model = make_lookup_model(lambda builder, x: builder.add_call("slice", x, begin=(0, 1), size=(1, 2)))
    assert model(np.int32([[999, 1, 4]]))[-1].shape == (1, 2, 2)
    with pytest.raises(hj.HeliajaxError, match="holds the index 999"):
        model(np.int32([[0, 999, 4]]))


def test_each_coordinate_of_gather_nd_has_its_own_range():
    builder = Builder()
    builder.add_call("gather_nd", builder.add_constant((5, 2), GRID), builder.add_input((1, 2), "int32"))
    model = hj.Model(builder.build_graph())
    assert model(np.int32([[4, 1]])).shape == (1,)
    with pytest.raises(hj.HeliajaxError, match=r"holds the index 2 in sample 0; .* takes 0 to 1"):
        model(np.int32([[4, 2]]))
