"""Stores each distinct attribute, such as a shape or an axis, in one tensor of a `.tflite` file."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from heliajax.formats.tflite.binding import AttributeTensor
from heliajax.formats.tflite.operator_bindings import BINDINGS
from heliajax.graph import Graph, Tensor
from heliajax.graph.builder import GraphBuilder

_SLOTS_BY_OP = {
    binding.op: [slot for slot in binding.inputs or () if isinstance(slot, AttributeTensor)] for binding in BINDINGS
}


def _get_value_key(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, np.asarray(tensor.data).tobytes()


def share_attribute_tensors(graph: Graph, original: Graph) -> Graph:
    """Returns `graph` with one tensor for each distinct attribute that the file stores as a tensor.

    The tensor takes the shortest name that the value has in `original`, or that the writer would give it.
    """
    users: defaultdict[Hashable, list[tuple[int, str, Tensor]]] = defaultdict(list)
    for position, node in enumerate(graph.nodes):
        for slot in _SLOTS_BY_OP[node.op]:
            if slot.attribute in node.attributes:
                tensor = slot.build_tensor(graph.get_node_name(node), node.attributes[slot.attribute])
                users[_get_value_key(tensor)].append((position, slot.attribute, tensor))
    original_names = defaultdict(list)
    for node in original.nodes:
        for index in filter(original.constants.__contains__, node.attribute_tensors.values()):
            original_names[_get_value_key(original.tensors[index])].append(original.tensors[index].name)

    builder = GraphBuilder(graph)
    builder.nodes = list(graph.nodes)
    for key, entries in users.items():
        tensors = [tensor for _, _, tensor in entries]
        name = min(original_names[key] or [tensor.name for tensor in tensors], key=len)
        index = builder.add_tensor(replace(tensors[0], name=name))
        for position, attribute, _ in entries:
            node = builder.nodes[position]
            builder.nodes[position] = replace(node, attribute_tensors={**node.attribute_tensors, attribute: index})
    return builder.build_graph()
