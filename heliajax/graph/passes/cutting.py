"""Ends a graph at chosen tensors, and finds the tensors at which its integer part ends."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from heliajax.errors import HeliajaxError, require
from heliajax.graph.interpreter import get_written_indices
from heliajax.graph.ir import Graph, Node


def _find_tensor_indices(graph: Graph, names: Sequence[str]) -> tuple[int, ...]:
    is_list_of_names = not isinstance(names, str) and all(isinstance(name, str) for name in names)
    require(is_list_of_names and names, f"outputs is {names!r}; it must be a list of one or more tensor names")
    require(len(set(names)) == len(names), f"outputs is {names!r}; each name may appear once")
    indices = {name: index for index, name in enumerate(graph.names)}
    for name in names:
        if name not in indices:
            raise HeliajaxError(f"no tensor is named {name!r}; `heliajax inspect` lists the names")
        tensor = graph.tensors[indices[name]]
        require(not (tensor.constant or tensor.variable), f"{name} is a constant or a state; it cannot be an output")
    return tuple(indices[name] for name in names)


def _find_needed_nodes(graph: Graph, outputs: Sequence[int]) -> set[Node]:
    """Returns the nodes that `outputs` depend on, in this invocation or through a variable in an earlier one."""
    writers: dict[int | None, list[Node]] = {}
    for node in graph.nodes:
        for index in get_written_indices(node):
            writers.setdefault(index, []).append(node)
    needed_nodes = set()
    pending: list[int | None] = list(outputs)
    while pending:
        for node in writers.pop(pending.pop(), ()):
            needed_nodes.add(node)
            pending += node.inputs
    return needed_nodes


def cut_graph(graph: Graph, output_names: Sequence[str]) -> Graph:
    """Returns the part of `graph` that computes the named tensors. It keeps every input, and the tensors' names."""
    outputs = _find_tensor_indices(graph, output_names)
    needed_nodes = _find_needed_nodes(graph, outputs)
    named_outputs = dict(zip(output_names, outputs, strict=True))
    return replace(
        graph,
        tensors=tuple(replace(tensor, name=name) for tensor, name in zip(graph.tensors, graph.names, strict=True)),
        nodes=tuple(node for node in graph.nodes if node in needed_nodes),
        outputs=outputs,
        signatures=tuple(replace(signature, outputs=named_outputs) for signature in graph.signatures),
    ).remove_dead_code()


def find_last_integer_tensors(graph: Graph, rejected_nodes: Collection[Node]) -> list[str]:
    """Returns the names of the tensors at which the integer part of `graph` ends.

    The list is empty if there is no integer part, or if quantized tensors are computed again after a node that is
    rejected or missing: cutting would then lose more than a tail.
    """
    reached = {None, *graph.inputs, *graph.variables, *graph.constants}
    computed: list[int] = []
    read_by_integer_part: set[int | None] = set()
    read_by_tail: set[int | None] = set(graph.outputs)
    for node in graph.nodes:
        outputs = [graph.tensors[index] for index in node.outputs]
        is_runnable = node not in rejected_nodes and reached.issuperset(node.inputs)
        if is_runnable:
            reached.update(node.outputs)
        elif any(tensor.grid for tensor in outputs) and node not in rejected_nodes:
            return []
        if is_runnable and all(tensor.dtype.kind != "f" for tensor in outputs):
            computed += node.outputs
            read_by_integer_part.update(node.inputs)
        else:
            read_by_tail.update(node.inputs)
    is_last = (index for index in computed if index in read_by_tail or index not in read_by_integer_part)
    return [graph.names[index] for index in is_last if graph.tensors[index].grid]
