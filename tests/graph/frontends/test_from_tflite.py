"""The shapes that the float frontend gives to a file for any batch size."""

from unittest import mock

import jax
import numpy as np
import pytest

from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.frontends.from_tflite import import_float_graph


def make_dynamic_graph(op, input_count, declared_shape, **attributes):
    x = Tensor("x", (1, 6), np.dtype(np.float32), shape_signature=(-1, 6))
    y = Tensor("y", declared_shape, np.dtype(np.float32), shape_signature=(-1, *declared_shape[1:]))
    return Graph((x, y), (Node(op, (0,) * input_count, (1,), attributes),), (0,), (1,))


@pytest.mark.parametrize(
    ("graph", "expected_shape", "is_traced"),
    [
        (make_dynamic_graph("tanh", 1, (1, 6)), (1, 6), False),
        (make_dynamic_graph("reshape", 1, (1, 2, 3), shape=(-1, 2, 3)), (1, 2, 3), False),
        (make_dynamic_graph("reshape", 1, (1, 3), shape=(-1, 3)), (2, 3), True),
        (make_dynamic_graph("concatenate", 2, (1, 6), axis=0), (2, 6), True),
    ],
)
def test_operator_is_traced_only_if_its_declared_shape_can_be_wrong(graph, expected_shape, is_traced):
    with mock.patch.object(jax, "eval_shape", wraps=jax.eval_shape) as eval_shape:
        (output,) = import_float_graph(graph).outputs
    assert (output.shape, eval_shape.called) == (expected_shape, is_traced)
