"""The streaming rule of an operator follows from its access pattern."""

import numpy as np

from heliajax import Grid, Model, Target
from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.passes.streaming import convert_to_streaming


def test_comparison_and_boolean_reduction_stream_frame_by_frame():
    qparams = Grid.of(0.5)
    tensors = (
        Tensor("x", (1, 4, 3), qparams.dtype, qparams),
        Tensor("threshold", (1,), qparams.dtype, qparams, np.int8([2])),
        Tensor("above", (1, 4, 3), np.dtype(bool)),
        Tensor("all_above", (1, 4), np.dtype(bool)),
    )
    nodes = (Node("greater", (0, 1), (2,)), Node("reduce_all", (2,), (3,), {"axis": (2,), "keepdims": False}))
    model = Model(convert_to_streaming(Graph(tensors, nodes, (0,), (3,)), Target(), 1))
    frames = np.int8([[3, 4, 5], [3, 2, 5], [9, 9, 9], [0, 0, 0]]).reshape(4, 1, 1, 3)
    assert np.ravel(model.stream(frames)).tolist() == [True, False, True, False]
