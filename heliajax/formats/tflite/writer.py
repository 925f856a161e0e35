"""Converts a graph to the bytes of a `.tflite` file. Tensors keep their indices."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np

from heliajax.formats.tflite import resources
from heliajax.formats.tflite.binding import AttributeTensor, Binding
from heliajax.formats.tflite.lstm import INTERMEDIATES, lower_lstms
from heliajax.formats.tflite.memory_plan import MEMORY_PLAN_KEY, is_valid_memory_plan, read_schedule
from heliajax.formats.tflite.operator_bindings import BINDINGS
from heliajax.formats.tflite.schema import IDENTIFIER, VERSION, register_opcode, schema
from heliajax.formats.tflite.vector_sharing import SharingBuilder
from heliajax.formats.tflite.versions import compute_operator_version
from heliajax.graph import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from heliajax.quant import pack_int4

_BINDING_BY_OP = {binding.op: binding for binding in BINDINGS}


class _AlignedBuffer(schema.BufferT):
    """A buffer aligned to 16 bytes, which the schema specifies and the generated Python code omits."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, 0 if self.data is None else len(self.data))
        return super().Pack(builder)


def _add_buffer(buffers: list[schema.BufferT], data: bytes) -> int:
    """Appends a buffer that holds `data` and returns its index."""
    buffers.append(_AlignedBuffer(np.frombuffer(data, np.uint8)))
    return len(buffers) - 1


def _write_tensor(buffers: list[schema.BufferT], tensor: Tensor) -> schema.TensorT:
    """Returns the table of `tensor`, and adds the data of a constant to `buffers`."""
    qparams = tensor.grid
    is_int4 = qparams is not None and qparams.bits == 4
    table = schema.TensorT(
        shape=np.array(tensor.shape, np.int32),
        type=getattr(schema.TensorType, "INT4" if is_int4 else tensor.dtype.name.upper()),
        name=tensor.name,
        isVariable=tensor.variable,
        shapeSignature=tensor.shape_signature and list(tensor.shape_signature),
        hasRank=True,
    )
    if tensor.constant:
        values = np.asarray(tensor.data)
        data = np.asarray(pack_int4(values) if is_int4 else values).tobytes()
        # An empty constant gets one byte, because a tensor with an empty buffer is read as an activation.
        table.buffer = _add_buffer(buffers, data or b"\0")
    if qparams is not None:
        table.quantization = schema.QuantizationParametersT(
            scale=np.ravel(qparams.scale).astype(np.float32),
            zeroPoint=np.ravel(qparams.zero_point).astype(np.int64),
            quantizedDimension=(qparams.axis or 0) % max(len(tensor.shape), 1),
        )
    return table


def _write_options(binding: Binding, graph: Graph, node: Node) -> dict[str, Any]:
    """Returns the keyword arguments of `schema.OperatorT` that hold the options table."""
    if binding.options is None:
        return {}
    options = getattr(schema, binding.options + "T")()
    for attribute, option in binding.fields.items():
        for name, value in zip(option.names, option.encode(node.attributes[attribute]), strict=True):
            setattr(options, name, value)
    outputs = [graph.tensors[index] for index in node.outputs]
    for name, derive_value in binding.derived.items():
        setattr(options, name, derive_value(graph.get_operands(node), outputs, node.attributes))
    # The schema has two unions of options tables, because one union is limited to 255 members.
    if hasattr(schema.BuiltinOptions, binding.options):
        return {"builtinOptions": options, "builtinOptionsType": getattr(schema.BuiltinOptions, binding.options)}
    return {"builtinOptions2": options, "builtinOptions2Type": getattr(schema.BuiltinOptions2, binding.options)}


def _write_attribute_tensor(slot: AttributeTensor, graph: Graph, node: Node, tensors: list[Tensor]) -> int:
    """Returns the index of the tensor that holds an attribute: the one it was read from if valid, or a new one."""
    value = node.attributes[slot.attribute]
    index = node.attribute_tensors.get(slot.attribute)
    if index is not None and (slot.redundant or np.array_equal(np.asarray(tensors[index].data), value)):
        return index
    tensors.append(slot.build_tensor(graph.get_node_name(node), value))
    return len(tensors) - 1


def _add_default_attributes(node: Node) -> Node:
    defaults = OPERATORS[node.op].attribute_defaults
    defaults = {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}
    return replace(node, attributes={**defaults, **node.attributes})


def _write_operator(model: schema.ModelT, graph: Graph, node: Node, tensors: list[Tensor]) -> schema.OperatorT:
    """Returns the table of `node`, and appends to `tensors` the attributes that are stored as tensors."""
    binding = _BINDING_BY_OP[node.op]
    node = _add_default_attributes(node)
    inputs: list[int | None] = []
    for slot in binding.inputs or range(len(node.inputs)):
        if isinstance(slot, AttributeTensor):
            inputs.append(_write_attribute_tensor(slot, graph, node, tensors))
        elif slot is not None and slot < len(node.inputs):
            inputs.append(node.inputs[slot])
        else:
            inputs.append(None)
    # TFLite Micro crashes if this operator lists its bias as absent.
    if binding.builtin == "DEPTHWISE_CONV_2D" and inputs[-1] is None:
        inputs.pop()
    version = node.version or compute_operator_version(binding.builtin, graph, node)
    intermediates = [node.attribute_tensors[key] for key in INTERMEDIATES if key in node.attribute_tensors]
    return schema.OperatorT(
        opcodeIndex=register_opcode(model, binding.builtin, version),
        inputs=[-1 if index is None else index for index in inputs],
        outputs=list(node.outputs),
        intermediates=intermediates or None,
        **_write_options(binding, graph, node),
    )


def _write_tensor_map(indices: Mapping[str, int]) -> list[schema.TensorMapT]:
    return [schema.TensorMapT(name, index) for name, index in indices.items()]


def encode_graph(graph: Graph) -> bytes:
    """Returns the `.tflite` file of `graph`. The same graph gives the same bytes."""
    graph = lower_lstms(graph)
    # Buffer 0 is empty by convention: every tensor without data refers to it.
    buffers = [schema.BufferT()]
    model = schema.ModelT(VERSION, operatorCodes=[], description=graph.description, buffers=buffers)
    tensors = list(graph.tensors)
    operators = [_write_operator(model, graph, node, tensors) for node in graph.nodes]
    tensor_tables = [_write_tensor(buffers, tensor) for tensor in tensors]
    model.subgraphs = [schema.SubGraphT(tensor_tables, list(graph.inputs), list(graph.outputs), operators, graph.name)]
    resources.lower_variables(model, graph, functools.partial(_write_tensor, buffers))
    # A pass that edits the graph leaves its memory plan behind, under which the device could overwrite live tensors.
    model.metadata = [
        schema.MetadataT(name, _add_buffer(buffers, data))
        for name, data in graph.metadata
        if name != MEMORY_PLAN_KEY or is_valid_memory_plan(data, read_schedule(model))
    ]
    model.signatureDefs = [
        schema.SignatureDefT(_write_tensor_map(signature.inputs), _write_tensor_map(signature.outputs), signature.key)
        for signature in graph.signatures
    ]
    constant_size = sum(tensor.nbytes for tensor in tensors if tensor.constant)
    builder = SharingBuilder(constant_size + 2**16)
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())
