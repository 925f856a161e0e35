"""Rewrites the nodes whose integers depend on whether the runtime derives multipliers in float32 or in float64.

A node is rewritten only if some input shows the difference, and only into nodes that give its integers on every
input under both derivations. Both are checked exhaustively, so a node with over 2**16 combinations of inputs stays.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from heliajax import ops
from heliajax.errors import HeliajaxError
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.ir import Graph, Node, Tensor
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.runtimes import Multipliers

_MAX_INPUT_BITS = 16

# Changes of the output scale, in units of its last float32 bit, that can undo the rounding of a quotient.
_SCALE_OFFSETS = (1, -1, 2, -2, 3, -3, 4, -4)

type _Rewrite = Callable[[GraphBuilder, Node], None]
"""Appends nodes that write the output of the original node."""


def _add_product(
    builder: GraphBuilder, source: int | None, factor: float, output: int, activation: str | None = None
) -> None:
    """Appends a MUL of tensor `source` by `factor`, which is the constant's scale. MUL derives in float64."""
    template = builder.tensors[output]
    grid = Grid.of(abs(factor) or 1, 0, 8 * template.dtype.itemsize)
    data = np.array([np.sign(factor)], template.dtype)
    constant = builder.add_tensor(Tensor(f"{template.name}/factor", data.shape, data.dtype, grid, data))
    builder.nodes.append(Node("mul", (source, constant), (output,), {"activation": activation}))


def _add_rectifier(builder: GraphBuilder, node: Node) -> None:
    """Appends RELU as a MUL with a fused activation."""
    _add_product(builder, node.inputs[0], 1, node.outputs[0], "relu")


def _add_two_slopes(builder: GraphBuilder, node: Node) -> None:
    """Appends LEAKY_RELU or ABS as the larger or smaller of `x` and a multiple of `x`."""
    (output,) = node.outputs
    negative_slope = node.attributes.get("alpha", -1)
    shape = builder.tensors[output].shape
    sides = tuple(builder.add_tensor_like(output, side, shape) for side in ("positive", "negative"))
    for side, slope in zip(sides, (1, negative_slope), strict=True):
        _add_product(builder, node.inputs[0], slope, side)
    builder.nodes.append(Node("maximum" if negative_slope <= 1 else "minimum", sides, (output,)))


def _add_negated_sum(builder: GraphBuilder, node: Node) -> None:
    """Appends SUB as an ADD of the negated subtrahend, whose mirrored zero point keeps it from saturating."""
    subtrahend = builder.base.get_operands(node)[1]
    assert subtrahend is not None and subtrahend.grid is not None
    grid = Grid.of(subtrahend.grid.scale, -1 - subtrahend.grid.zero_point, subtrahend.grid.bits)
    name = f"{builder.base.get_node_name(node)}/negated"
    negated = builder.add_tensor(Tensor(name, subtrahend.shape, subtrahend.dtype, grid))
    _add_product(builder, node.inputs[1], -1, negated)
    builder.nodes.append(Node("add", (node.inputs[0], negated), node.outputs, node.attributes))


def _add_with_offset_scale(builder: GraphBuilder, node: Node, scale_offset: int) -> None:
    """Appends `node` at a slightly different output scale, and a QUANTIZE that restores the scale."""
    (output,) = node.outputs
    tensor = builder.tensors[output]
    assert tensor.grid is not None
    scale = (np.asarray(tensor.grid.scale).view(np.int32) + np.int32(scale_offset)).view(np.float32)
    grid = replace(tensor.grid, scale=np.asarray(scale))
    intermediate = builder.add_tensor(replace(tensor, name=f"{tensor.name}/{node.op}", grid=grid))
    builder.nodes.append(Node(node.op, node.inputs, (intermediate,), node.attributes))
    builder.nodes.append(Node("requantize", (intermediate,), (output,)))


_OFFSET_REWRITES = tuple(functools.partial(_add_with_offset_scale, scale_offset=offset) for offset in _SCALE_OFFSETS)

# The candidate rewrites of each operator whose multipliers are float32 quotients on older runtimes, the cheapest first.
_REWRITES: dict[str, tuple[_Rewrite, ...]] = {
    "relu": (_add_rectifier,),
    "leaky_relu": (*_OFFSET_REWRITES, _add_two_slopes),
    "abs": (*_OFFSET_REWRITES, _add_two_slopes),
    "sub": (_add_negated_sum,),
    **dict.fromkeys(("hard_swish", "rsqrt", "div"), _OFFSET_REWRITES),
}


def _evaluate_all_inputs(tensors: Sequence[Tensor], nodes: Sequence[Node], node: Node, target: Target) -> np.ndarray:
    """Returns the output of `node` that `nodes` compute for every combination of its operands' values."""
    operand_indices = dict.fromkeys(index for index in node.inputs if index is not None)
    limits = [np.iinfo(tensors[index].dtype) for index in operand_indices]
    axes = [np.arange(limit.min, limit.max + 1).astype(limit.dtype) for limit in limits]
    values: dict[int, np.ndarray] = dict(zip(operand_indices, map(np.ravel, np.meshgrid(*axes)), strict=True))
    for step in nodes:
        indices = [index for index in step.inputs if index is not None]
        arrays = [np.asarray(values.get(index, tensors[index].data)) for index in indices]
        operands = [tensors[index].holding(x, target) for index, x in zip(indices, arrays, strict=True)]
        result: QArray = getattr(ops, step.op)(*operands, out=tensors[step.outputs[0]].grid, **step.attributes)
        values[step.outputs[0]] = np.asarray(result.codes)
    return values[node.outputs[0]]


def _find_rewrite(graph: Graph, node: Node, target: Target, is_safe: Callable[[Graph], bool]) -> _Rewrite | None:
    """Returns a rewrite that is exact under both derivations, or `None` if `node` needs none or has none."""
    if node.op not in _REWRITES:
        return None
    if sum(8 * tensor.dtype.itemsize for tensor in graph.get_operands(node) if tensor) > _MAX_INPUT_BITS:
        return None
    expected = _evaluate_all_inputs(graph.tensors, [node], node, target)
    targets = [replace(target, multipliers=multipliers) for multipliers in get_args(Multipliers)]

    def is_exact(tensors: Sequence[Tensor], nodes: Sequence[Node]) -> bool:
        try:
            return all(np.array_equal(_evaluate_all_inputs(tensors, nodes, node, other), expected) for other in targets)
        except HeliajaxError:
            return False

    if is_exact(graph.tensors, [node]):
        return None
    for rewrite in _REWRITES[node.op]:
        candidate = GraphBuilder(graph)
        rewrite(candidate, node)
        if is_exact(candidate.tensors, candidate.nodes) and is_safe(candidate.build_graph()):
            return rewrite
    return None


def make_multipliers_portable(
    graph: Graph, target: Target, is_safe: Callable[[Graph], bool] = lambda graph: True
) -> Graph:
    """Returns a graph with the integers of `graph` under `target`, and under either derivation where possible.

    `is_safe` takes a graph of the nodes of one rewrite, and returns whether they may be used.
    """
    if target.variants.precomputes_in_float64:
        # A compiler that derives the parameters on the host has no revision with float32.
        return graph
    builder = GraphBuilder(graph)
    for node in graph.nodes:
        if rewrite := _find_rewrite(graph, node, target, is_safe):
            rewrite(builder, node)
        else:
            builder.nodes.append(node)
    return builder.build_graph()
