"""Replaces the requantizations that a runtime has no QUANTIZE for with operators that give the same integers."""

from dataclasses import replace

import numpy as np

from heliajax.graph.builder import GraphBuilder
from heliajax.graph.ir import Graph, Node, Tensor
from heliajax.ops.conversion import requantizes_through_float
from heliajax.ops.fixed_qparams import PROBABILITY_S16, UNIT_S16
from heliajax.quant import Grid, Target


def _add_float_conversion(builder: GraphBuilder, node: Node, output: Tensor) -> None:
    """Appends the DEQUANTIZE and QUANTIZE that `ops.requantize` computes between int8 and int16 for heliaAOT."""
    floats = builder.add_tensor(Tensor(f"{output.name}/float", output.shape, np.dtype(np.float32)))
    builder.nodes += [Node("dequantize", node.inputs, (floats,)), Node("quantize", (floats,), node.outputs)]


def _add_probability_conversion(builder: GraphBuilder, node: Node, output: Tensor) -> None:
    """Appends nodes that read int16 probabilities without their zero point, as `p - 0.5`, and add 0.5.

    LiteRT has no QUANTIZE between int16 tensors with a zero point. Both forms halve the value, and round ties up.
    """
    centered_grid = Grid.of(PROBABILITY_S16.scale, 0, 16)
    centered = builder.add_tensor(replace(output, name=f"{output.name}/centered", grid=centered_grid))
    half = builder.add_tensor_like(node.outputs[0], "half", (1,), data=np.array([2**14], np.int16))
    builder.nodes.append(Node("reshape", node.inputs, (centered,), {"shape": output.shape}))
    builder.nodes.append(Node("add", (centered, half), node.outputs))


def expand_requantizations(graph: Graph, target: Target) -> Graph:
    """Returns `graph` without the QUANTIZE nodes that the runtime of `target`, or LiteRT, would reject."""
    builder = GraphBuilder(graph)
    for node in graph.nodes:
        source = graph.get_operands(node)[0] if node.op == "requantize" else None
        if source is None:
            builder.nodes.append(node)
            continue
        output = graph.tensors[node.outputs[0]]
        if requantizes_through_float(source.dtype, output.dtype, target):
            _add_float_conversion(builder, node, output)
        elif PROBABILITY_S16.same_as(source.grid) and UNIT_S16.same_as(output.grid):
            _add_probability_conversion(builder, node, output)
        else:
            builder.nodes.append(node)
    return builder.build_graph()
