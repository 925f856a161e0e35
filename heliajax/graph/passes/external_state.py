"""Turns the resource variables of a streaming graph into inputs and outputs."""

from dataclasses import replace

from heliajax.errors import require
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.ir import Graph


def externalize_state(graph: Graph) -> Graph:
    """Returns `graph` with an input `state_<i>` and an output `next_state_<i>` for each variable, after its own.

    Raises:
        HeliajaxError: An operator holds its own state, or a variable is not read once and assigned once.
    """
    builder = GraphBuilder(graph)
    accesses: dict[int | None, list[str]] = {index: [] for index in graph.variables}
    current_values: dict[int | None, int] = {}
    next_values: dict[int | None, int | None] = {}
    for node in graph.nodes:
        for index in accesses.keys() & node.inputs:
            accesses[index].append(node.op)
        if node.op == "read_variable":
            current_values[node.inputs[0]] = node.outputs[0]
        elif node.op == "assign_variable":
            next_values[node.inputs[0]] = node.inputs[1]
        else:
            builder.nodes.append(node)

    inputs, outputs = {}, {}
    for position, variable in enumerate(current_values | accesses):
        assert variable is not None
        require(
            accesses[variable] == ["read_variable", "assign_variable"],
            f"{graph.names[variable]} is state that {' and '.join(accesses[variable])} keeps on the device;"
            " convert with external_state=False",
        )
        next_value = next_values[variable]
        assert next_value is not None
        inputs[f"state_{position}"] = current_values[variable]
        outputs[f"next_state_{position}"] = next_value
    interface_names = {graph.names[index] for index in (*graph.inputs, *graph.outputs)}
    for name, index in (inputs | outputs).items():
        require(name not in interface_names, f"the module has an input or output named {name}; rename it")
        builder.update_tensor(index, name=name)
    signatures = tuple(
        replace(signature, inputs={**signature.inputs, **inputs}, outputs={**signature.outputs, **outputs})
        for signature in graph.signatures
    )
    return builder.build_graph(
        inputs=(*graph.inputs, *inputs.values()), outputs=(*graph.outputs, *outputs.values()), signatures=signatures
    )
