"""Converts the bytes of a `.tflite` file to a graph. Float graphs are read too, although `load` rejects them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.formats.tflite import resources
from heliajax.formats.tflite.binding import Binding
from heliajax.formats.tflite.limits import Totals, check_node_size, check_subgraph_size
from heliajax.formats.tflite.lstm import lift_cleared_states
from heliajax.formats.tflite.operator_bindings import BINDINGS, FLOAT_BINDINGS
from heliajax.formats.tflite.operator_reader import read_node
from heliajax.formats.tflite.schema import DTYPES, decode_text, get_builtin_name, get_entry, schema, to_list
from heliajax.formats.tflite.tensor_reader import get_buffer, read_tensor
from heliajax.formats.tflite.unpacking import unpack_model
from heliajax.graph import Graph, Signature, Tensor


class _Subgraph(NamedTuple):
    """A subgraph without its unreadable operators, an error message for each of those, and its resource variables."""

    graph: Graph
    errors: list[str]
    variables: resources.ResourceVariables


def _read_tensors(model: schema.ModelT, subgraph: schema.SubGraphT) -> tuple[list[Tensor], dict[int, str]]:
    """Returns the tensors, with a placeholder for each unreadable one, and the error messages by tensor index."""
    tensors, errors = [], {}
    for index, tensor in enumerate(to_list(subgraph.tensors)):
        name = decode_text(tensor.name)
        try:
            with prefix_errors(f"tensor {name or index}"):
                tensors.append(read_tensor(model, tensor))
        except HeliajaxError as error:
            tensors.append(Tensor(name, (), DTYPES["INT8"]))
            errors[index] = str(error)
    return tensors, errors


def _read_subgraph(model: schema.ModelT, subgraph_index: int, totals: Totals, bindings: Sequence[Binding]) -> _Subgraph:
    subgraph = get_entry(model.subgraphs, subgraph_index, "subgraph")
    variables = resources.lift_variables(model, subgraph)
    check_subgraph_size(subgraph, totals)
    tensors, tensor_errors = _read_tensors(model, subgraph)

    nodes, errors = [], []
    used_indices: set[int] = set()
    tap_count = 0
    for position, operator in enumerate(to_list(subgraph.operators)):
        builtin = get_builtin_name(model, operator)
        output_indices = to_list(operator.outputs)
        name = get_entry(tensors, output_indices[0], "tensor").name if output_indices else ""
        indices = to_list(operator.inputs) + output_indices
        used_indices.update(indices)
        operand_errors = [tensor_errors[index] for index in indices if index in tensor_errors]
        try:
            require(not operand_errors, "; ".join(operand_errors))
            node = read_node(builtin, operator, tensors, bindings)
            tap_count += check_node_size(node, tensors)
            code = get_entry(model.operatorCodes, operator.opcodeIndex, "operator code")
            nodes.append(replace(node, version=code.version))
        except HeliajaxError as error:
            errors.append(f"{name or f'operator {position}'}: {builtin}: {error}")
    totals.add_count("filter taps in all", tap_count)
    errors += [message for index, message in tensor_errors.items() if index not in used_indices]

    inputs, outputs = tuple(to_list(subgraph.inputs)), tuple(to_list(subgraph.outputs))
    for index in inputs + outputs:
        get_entry(tensors, index, "tensor")
    graph = Graph(tuple(tensors), tuple(nodes), inputs, outputs, decode_text(subgraph.name))
    resources.require_indirect_access(graph, variables.handles)
    return _Subgraph(lift_cleared_states(graph), errors, variables)


def _read_tensor_map(entries: Sequence[schema.TensorMapT] | None, graph: Graph) -> dict[str, int]:
    indices = {decode_text(entry.name): entry.tensorIndex for entry in to_list(entries)}
    for index in indices.values():
        get_entry(graph.tensors, index, "tensor")
    return indices


def _read_signature(signature: schema.SignatureDefT, graph: Graph) -> Signature:
    inputs = _read_tensor_map(signature.inputs, graph)
    outputs = _read_tensor_map(signature.outputs, graph)
    return Signature(decode_text(signature.signatureKey), inputs, outputs)


def _require_uncompressed(model: schema.ModelT) -> None:
    """Raises if the file uses either form of TFLite Micro's compression of constants."""
    has_tables = any(decode_text(entry.name) == "COMPRESSION_METADATA" for entry in to_list(model.metadata))
    has_decoder = any(decode_text(code.customCode) == "TFLM_DECODE" for code in to_list(model.operatorCodes))
    require(
        not (has_tables or has_decoder),
        "this is a compressed model, whose weights are indices into tables; use the file from before the compression",
    )


def decode_graph(data: bytes, floats: bool = False) -> tuple[Graph, list[str]]:
    """Reads the graph of a `.tflite` file.

    Args:
        data: The contents of the file.
        floats: Whether to read the operators that only a float model may have.

    Returns:
        The graph without the operators that cannot be read, and an error message for each of those.

    Raises:
        HeliajaxError: The file is damaged or compressed, or exceeds a limit.
    """
    model = unpack_model(data)
    _require_uncompressed(model)
    totals = Totals()
    bindings = FLOAT_BINDINGS if floats else BINDINGS
    graph, errors, variables = _read_subgraph(model, 0, totals, bindings)
    require(graph.inputs and graph.outputs, "the model must have an input and an output")

    for index in variables.initializer_subgraphs:
        try:
            initializer = _read_subgraph(model, index, totals, bindings)
            require(not initializer.errors, "; ".join(initializer.errors))
            initial_values = resources.compute_initial_values(initializer.graph, initializer.variables)
            graph = resources.set_initial_values(graph, variables, initial_values)
        except HeliajaxError as error:
            errors.append(f"subgraph {index}: CALL_ONCE: {error}")

    metadata = [(decode_text(entry.name), bytes(get_buffer(model, entry.buffer))) for entry in to_list(model.metadata)]
    signatures = [_read_signature(entry, graph) for entry in to_list(model.signatureDefs) if entry.subgraphIndex == 0]
    description = decode_text(model.description)
    return replace(graph, description=description, metadata=tuple(metadata), signatures=tuple(signatures)), errors
