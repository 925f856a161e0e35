"""Execution of a float graph on a batch of samples."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from heliajax.graph.float_operators import FLOAT_OPERATORS
from heliajax.graph.interpreter import run_graph
from heliajax.graph.ir import Graph, Node
from heliajax.quant.array_types import Array

type NodeFunction = Callable[..., Array]
"""Computes one node on a batch of operands. Keyword arguments override the node's attributes."""


def _compute_node(graph: Graph, node: Node, *operands: Array, **attributes: Any) -> Array:
    float_function = FLOAT_OPERATORS[node.op].real
    assert float_function, f"{node.op} is not an operator of float graphs"
    function = functools.partial(float_function, **{**node.attributes, **attributes})
    batch_axes = tuple(None if tensor is None or tensor.constant else 0 for tensor in graph.get_operands(node))
    return jax.vmap(function, batch_axes)(*operands)


def evaluate_float_graph(
    graph: Graph,
    inputs: Sequence[Array],
    interceptor: Callable[[Node, NodeFunction, list[Array]], Array] | None = None,
) -> Mapping[int, Array]:
    """Returns every tensor of a float graph by index. Inputs and computed tensors have shape `(samples, *shape)`.

    Args:
        graph: A graph from `legalize_expression`.
        inputs: A batch for each input of the graph.
        interceptor: Called as `interceptor(node, function, operands)` in place of `function(*operands)`, so that
            it can change the operands or the result of each node.
    """

    def evaluate_node(node: Node, values: list[Array | None]) -> list[Array]:
        function = functools.partial(_compute_node, graph, node)
        operands = [value for value in values if value is not None]
        return [interceptor(node, function, operands) if interceptor else function(*operands)]

    values: dict[int, Array] = dict(graph.constants)
    values.update(zip(graph.inputs, inputs, strict=True))
    with jax.default_matmul_precision("float32"):
        return run_graph(graph, values, evaluate_node)
