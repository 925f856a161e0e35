"""`run_graph` passes each node its operands and stores its outputs and updated variables."""

import numpy as np

from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.interpreter import run_graph

TENSORS = tuple(Tensor(f"t{index}", (), np.dtype(np.int32)) for index in range(5))


def test_nodes_run_in_order_and_see_updated_variables():
    nodes = (Node("neg", (0, None, 4), (2,)), Node("assign_variable", (1, 2), ()), Node("read_variable", (1,), (3,)))
    initial_values = {0: "x", 1: "state"}

    def describe_call(node, operands):
        return [f"{node.op}({', '.join(map(str, operands))})"]

    values = run_graph(Graph(TENSORS, nodes, (0,), (3,)), initial_values, describe_call)
    assert values[3] == "read_variable(assign_variable(state, neg(x, None, None)))"
    assert initial_values == {0: "x", 1: "state"}
