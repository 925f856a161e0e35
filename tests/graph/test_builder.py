"""`GraphBuilder` keeps the indices of existing tensors, and names and shares new ones."""

from dataclasses import replace

import numpy as np
import pytest

from heliajax.graph import Graph, Tensor
from heliajax.graph.builder import GraphBuilder
from heliajax.quant import Grid

X = Tensor("x", (2,), np.dtype(np.int8), Grid.of(0.5))
BASE = Graph((replace(X, name="y"), X), (), (1,), (0,))


@pytest.mark.parametrize(
    ("duplicate_suffix", "expected"), [("count", ["x_1", "x_2"]), ("index", ["x_2", "x_3"]), (None, ["x", "x"])]
)
def test_duplicate_names_get_the_chosen_suffix(duplicate_suffix, expected):
    builder = GraphBuilder(BASE, duplicate_suffix)
    assert [builder.add_tensor(X), builder.add_tensor(X)] == [2, 3]
    graph = builder.build_graph()
    assert [tensor.name for tensor in graph.tensors] == ["y", "x", *expected]
    assert (graph.inputs, graph.outputs) == ((1,), (0,))


def test_constants_are_shared_only_if_data_and_quantization_parameters_are_equal():
    constant = replace(X, data=np.int8([1, 2]))
    constants = [
        constant,
        replace(constant, name="copy", data=np.int8([1, 2])),
        replace(constant, data=np.int8([1, 3])),
        replace(constant, grid=Grid.of(0.25)),
        replace(constant, grid=Grid.of(0.5, bits=4)),
    ]
    builder = GraphBuilder()
    assert [builder.add_shared_constant(tensor) for tensor in constants] == [0, 0, 1, 2, 3]
