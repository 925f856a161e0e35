"""Assigns a bit width to the weights and the activations of each layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.graph import Graph, Node
from heliajax.graph.float_operators import FLOAT_OPERATORS
from heliajax.graph.passes.max_subtraction import remove_max_subtractions
from heliajax.nn.importing.nodes import get_input_index, index_consumers, index_producers, inherits_scale
from heliajax.nn.importing.selection import PerLayer, resolve_per_layer

INT4_OPERATORS = ("conv_2d", "depthwise_conv_2d", "fully_connected")
"""The operators that the device has for 4-bit weights."""

_LAYOUT_OPERATORS = ("reshape", "transpose", "broadcast_to")
_VARIANCE_OPERATORS = ("rsqrt", "add", "mul", "mean", "sum", "squared_difference", *_LAYOUT_OPERATORS)


def resolve_weight_bits(
    graph: Graph, weight_bits: PerLayer | None, get_tensor_bits: Callable[[int], int]
) -> dict[str, int]:
    """Returns the width of each layer that `weight_bits` selects. `get_tensor_bits` takes a tensor index."""
    if weight_bits is None:
        return {}
    layers = {graph.get_node_name(node): node for node in graph.nodes if node.op in INT4_OPERATORS}
    widths = resolve_per_layer("weight_bits", weight_bits, layers, (4, 8))
    require(widths or weight_bits != 4, "weight_bits is 4, but the model has no convolution or fully connected layer")
    int4_names = (name for name, bits in widths.items() if bits == 4)
    unsupported = [name for name in int4_names if get_tensor_bits(get_input_index(layers[name])) == 16]
    heading = "the device has no 4-bit weights beside the 16-bit inputs of these layers:"
    require(not unsupported, "\n  ".join([heading, *unsupported]))
    return widths


def _find_normalization_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes from each mean to the product with an inverse root. int8 cannot hold a variance."""
    producers = index_producers(graph)
    consumers = index_consumers(graph)

    def get_computed_inputs(node: Node) -> list[int]:
        return [index for index in node.inputs if index is not None and not graph.tensors[index].constant]

    def trace_backward(index: int, operators: tuple[str, ...]) -> list[Node]:
        """Returns the chain of `operators` that leads to a tensor, up to a node with two computed inputs."""
        node = producers.get(index)
        if node is None or node.op not in operators:
            return []
        inputs = get_computed_inputs(node)
        return [node, *trace_backward(inputs[0], operators)] if len(inputs) == 1 else [node]

    def trace_forward(index: int) -> list[Node]:
        """Returns the layout changes and products that follow a tensor, up to those with two computed inputs."""
        chain = []
        for node in consumers[index]:
            if node.op in (*_LAYOUT_OPERATORS, "mul"):
                chain.append(node)
                if len(get_computed_inputs(node)) == 1:
                    chain += trace_forward(node.outputs[0])
        return chain

    found: set[Node] = set()
    for root in graph.nodes:
        if root.op != "rsqrt":
            continue
        variance_nodes = trace_backward(root.outputs[0], _VARIANCE_OPERATORS)
        product_nodes = trace_forward(root.outputs[0])
        centering_nodes = []
        for node in (variance_nodes[-1], *product_nodes):
            for index in get_computed_inputs(node):
                centering_nodes += trace_backward(index, ("sub",))
        found.update(variance_nodes, product_nodes, centering_nodes)
        for node in (*variance_nodes, *centering_nodes):
            if node.op in ("sub", "squared_difference"):
                mean_nodes = trace_backward(get_input_index(node, 1), ("mean", *_LAYOUT_OPERATORS))
                found.update(mean_nodes[:2])
    return found


def _require_supported_width(graph: Graph, node: Node, bits: int, location: str) -> None:
    """Raises unless the device runs `node` at this width. `location` is the node's origin in the source."""
    operator = FLOAT_OPERATORS[node.op]
    zero = np.zeros((), f"int{bits}")
    operands = [np.broadcast_to(zero, tensor.shape) for tensor in graph.get_operands(node) if tensor]
    try:
        operator.require_supported(operands)
    except HeliajaxError as error:
        if zero.dtype.name in operator.dtypes:
            advice = "merge axes first"
        else:
            advice = f"give it 8 bits, with bits={{'*': 16, {graph.get_node_name(node)!r}: 8}}"
        raise HeliajaxError(f"{location}: {node.op}: {error}; {advice}") from None


def assign_activation_bits(graph: Graph, bits: PerLayer, locations: Mapping[str, str]) -> tuple[Graph, dict[int, int]]:
    """Applies the argument `bits` to a float graph. `locations` holds each layer's origin, for error messages.

    Returns:
        The graph with a `requantize` wherever the width changes, and the width of each computed tensor by index.
    """
    names = [graph.names[index] for index in graph.inputs] + [graph.get_node_name(node) for node in graph.nodes]
    requested = resolve_per_layer("bits", bits, names, (8, 16))
    # TFLite Micro has no int16 maximum. At 8 bits, `MaxSubtractionLayer` and `convert` remove the subtraction.
    graph = remove_max_subtractions(graph, lambda node, maximum_name: requested.get(maximum_name) == 16)
    normalization_nodes = _find_normalization_nodes(graph)
    consumers = index_consumers(graph)

    def get_consumer_bits(index: int) -> int:
        """Returns the largest width that is requested for a layer that computes with a tensor."""
        widths = [8]
        for node in consumers[index]:
            is_layout = node.op in _LAYOUT_OPERATORS
            widths.append(
                get_consumer_bits(node.outputs[0]) if is_layout else requested.get(graph.get_node_name(node), 8)
            )
        return max(widths)

    tensor_bits = {index: requested.get(graph.names[index]) or get_consumer_bits(index) for index in graph.inputs}
    tensors = list(graph.tensors)
    nodes: list[Node] = []
    requantized_indices: dict[int, int] = {}

    def convert_width(index: int, width: int) -> int:
        """Returns the index of the tensor's version with `width` bits, adding a `requantize` if there is none."""
        if tensor_bits.get(index, width) == width:
            return index
        if index not in requantized_indices:
            new_index = requantized_indices[index] = len(tensors)
            tensor_bits[new_index] = width
            tensors.append(replace(tensors[index], name=f"{graph.names[index]}/int{width}"))
            nodes.append(Node("requantize", (index,), (new_index,)))
        return requantized_indices[index]

    for node in graph.nodes:
        name = graph.get_node_name(node)
        follows_input = inherits_scale(graph, node) and "int16" in FLOAT_OPERATORS[node.op].dtypes
        default_width = tensor_bits.get(get_input_index(node), 8) if follows_input else 8
        width = 16 if node in normalization_nodes else requested.get(name, default_width)
        _require_supported_width(graph, node, width, locations[name])
        inputs = tuple(None if index is None else convert_width(index, width) for index in node.inputs)
        nodes.append(replace(node, inputs=inputs))
        tensor_bits[node.outputs[0]] = width

    widened_indices = {node.outputs[0] for node in normalization_nodes}
    outputs = tuple(
        convert_width(index, requested.get(graph.names[index], 8)) if index in widened_indices else index
        for index in graph.outputs
    )
    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes), outputs=outputs), tensor_bits
