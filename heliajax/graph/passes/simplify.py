"""Removal of nodes that do not change any value."""

from collections.abc import Hashable
from dataclasses import replace

import jax
import numpy as np

from heliajax.graph.builder import GraphBuilder
from heliajax.graph.interpreter import call_operator, get_written_indices
from heliajax.graph.ir import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from heliajax.quant import Target

# The operators, besides those of the category "data_movement", that give the same result in every build.
_BUILD_INDEPENDENT_OPERATORS = ("concatenate", "pad", "padv2", "add_int32", "sub_int32", "mul_int32", "div_int32")
_COPYING_OPERATORS = ("squeeze", "expand_dims", "slice", "strided_slice", "pad", "pack", "unpack", "concatenate")
# An operator takes about this many bytes of flash, which folding it may spend on a larger constant.
_OPERATOR_FLASH_BYTES = 64


def _has_same_qparams(first: Tensor, second: Tensor) -> bool:
    return first.grid is not None and first.grid.same_as(second.grid)


def remove_redundant_nodes(graph: Graph) -> Graph:
    """Merges consecutive reshapes, and removes no-op reshapes, no-op requantizations and unused tensors."""
    reshape_sources: dict[int, int] = {}
    aliases: dict[int | None, int] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(aliases.get(index, index) for index in node.inputs))
        if node.op in ("reshape", "requantize") and (source := node.inputs[0]) is not None:
            output = node.outputs[0]
            if node.op == "reshape":
                source = reshape_sources[output] = reshape_sources.get(source, source)
                node = replace(node, inputs=(source,), attributes={"shape": graph.tensors[output].shape})
            before, after = graph.tensors[source], graph.tensors[output]
            is_no_op = before.shape == after.shape and _has_same_qparams(before, after)
            if is_no_op and output not in graph.outputs:
                aliases[output] = source
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)).remove_dead_code()


def _copies_all_elements_in_order(graph: Graph, node: Node) -> bool:
    """Returns whether `node` at most changes the shape, as a slice of a whole tensor does."""
    if node.op not in _COPYING_OPERATORS or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    source, output = graph.get_operands(node)[0], graph.tensors[node.outputs[0]]
    if (
        source is None
        or source.nbytes != output.nbytes
        or not (source.grid is None or source.grid.same_as(output.grid))
    ):
        return False
    return all(stride > 0 for stride in node.attributes.get("strides", ()))


def canonicalize_reshapes(graph: Graph) -> Graph:
    """Turns each node that only changes a shape into a reshape, and bypasses one before a fully connected layer.

    A reshape merges with its neighbours, and every runtime can run it in place.
    """
    sources: dict[int | None, int] = {}
    nodes = []
    for node in graph.nodes:
        output_shape = graph.tensors[node.outputs[0]].shape if node.outputs else ()
        if _copies_all_elements_in_order(graph, node):
            node = Node("reshape", node.inputs, node.outputs, {"shape": output_shape})
        if node.op == "reshape" and (source := node.inputs[0]) is not None:
            before, after = graph.tensors[source], graph.tensors[node.outputs[0]]
            if 2 <= len(before.shape) <= 4 and not before.variable and _has_same_qparams(before, after):
                sources[node.outputs[0]] = sources.get(source, source)
        elif node.op == "fully_connected" and len(output_shape) == 2 and node.inputs[0] in sources:
            inputs = (sources[node.inputs[0]], *node.inputs[1:])
            node = replace(node, inputs=inputs, attributes={**node.attributes, "keepdims": False})
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _can_fold(builder: GraphBuilder, node: Node) -> bool:
    """Returns whether `node` has a constant result that is the same in every build and costs no more flash."""
    if set(node.outputs) & set(builder.base.outputs):
        return False
    if node.op == "shape":
        return True
    if OPERATORS[node.op].category != "data_movement" and node.op not in _BUILD_INDEPENDENT_OPERATORS:
        return False
    operands = [builder.tensors[index] for index in node.inputs if index is not None]
    growth = sum(builder.tensors[index].nbytes for index in node.outputs) - sum(x.nbytes for x in operands)
    return all(operand.constant for operand in operands) and growth <= _OPERATOR_FLASH_BYTES


def _get_data_or_zeros(tensor: Tensor) -> np.ndarray:
    return np.zeros(tensor.shape, tensor.dtype) if tensor.data is None else tensor.data


def fold_constants(graph: Graph, target: Target) -> Graph:
    """Replaces the nodes that move constants or compute with shapes by their results."""
    builder = GraphBuilder(graph)
    for node in graph.nodes:
        if not _can_fold(builder, node):
            builder.nodes.append(node)
            continue
        values = [None if index is None else _get_data_or_zeros(builder.tensors[index]) for index in node.inputs]
        with jax.enable_x64(True):
            results = call_operator(graph, node, values, target)
        for index, result in zip(node.outputs, results, strict=True):
            builder.update_tensor(index, data=np.asarray(result))
    return builder.build_graph()


def _get_type_key(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tensors with the same shape, dtype and quantization parameters."""
    arrays, structure = jax.tree.flatten(tensor.grid)
    return tensor.shape, tensor.dtype, structure, tuple(np.asarray(array).tobytes() for array in arrays)


def merge_duplicates(graph: Graph) -> Graph:
    """Keeps the first of equal constants, and the first of nodes that compute the same from the same tensors."""
    # A constant that is an LSTM's initial state becomes a variable in the file.
    states = {index for node in graph.nodes for index in get_written_indices(node)[len(node.outputs) :]}
    states.update(graph.variables)
    aliases: dict[int | None, int] = {}
    first_indices: dict[Hashable, int] = {}
    for index, data in graph.constants.items():
        if index not in states:
            aliases[index] = first_indices.setdefault((_get_type_key(graph.tensors[index]), data.tobytes()), index)

    first_nodes: dict[Hashable, Node] = {}
    nodes = []
    for node in graph.nodes:
        node = replace(node, inputs=tuple(aliases.get(index, index) for index in node.inputs))
        nodes.append(node)
        if states.isdisjoint(node.inputs):
            output_types = tuple(_get_type_key(graph.tensors[index]) for index in node.outputs)
            attributes = tuple(sorted((name, repr(value)) for name, value in node.attributes.items()))
            first_node = first_nodes.setdefault((node.op, node.inputs, attributes, output_types), node)
            aliases.update(zip(node.outputs, first_node.outputs, strict=True))
    return replace(graph, nodes=tuple(nodes)).remove_dead_code()
