"""Parses and checks an ONNX file."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from heliajax.errors import HeliajaxError, require
from heliajax.formats.tflite.limits import require_within_limit

STANDARD_DOMAINS = ("", "ai.onnx")

# Earlier opsets do not broadcast as NumPy does.
_MIN_OPSET = 7
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)


class OnnxInput(NamedTuple):
    """The name of an input, and the length of each of its axes, which is `None` for a dynamic axis."""

    name: str
    shape: tuple[int | None, ...]


class OnnxModel(NamedTuple):
    """A graph without local functions or external data, and the version of the operator set that it uses."""

    graph: onnx.GraphProto
    opset: int
    inputs: list[OnnxInput]


def get_node_name(node: onnx.NodeProto) -> str:
    """Returns the name of `node`, or else the name of its first output."""
    return node.name or next(filter(None, node.output), node.op_type)


def _decode_attribute(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_attribute(element) for element in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Returns the attributes of `node` by name."""
    return {entry.name: _decode_attribute(onnx.helper.get_attribute_value(entry)) for entry in node.attribute}


def read_initializers(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Returns the constants of `graph` by name."""
    require(not graph.sparse_initializer, "the model has sparse initializers; export it with dense weights")
    constants = {}
    for tensor in graph.initializer:
        try:
            constants[tensor.name] = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise HeliajaxError(f"the initializer {tensor.name} is damaged: {error}") from None
    return constants


def _iterate_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yields the initializers and the tensor attributes of `graph` and of its subgraphs."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _iterate_tensors(attribute.g)


def _load_external_data(graph: onnx.GraphProto, directory: Path | None) -> None:
    """Loads the tensors that are stored in other files. The `onnx` package rejects paths outside `directory`."""
    byte_count = 0
    for tensor in filter(external_data_helper.uses_external_data, _iterate_tensors(graph)):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        subject = f"the tensor {tensor.name} is stored in the separate file {entries.get('location')!r}"
        if directory is None:
            raise HeliajaxError(f"{subject}; pass the path of the model, or export it with external_data=False")
        byte_count += 4 * math.prod(tensor.dims)
        require_within_limit("bytes", byte_count)
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(directory))
        except (onnx.checker.ValidationError, OSError, ValueError) as error:
            raise HeliajaxError(f"{subject}, which must be complete and next to the model: {error}") from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _read_input(value: onnx.ValueInfoProto) -> OnnxInput:
    tensor_type = value.type.tensor_type
    if tensor_type.elem_type not in _FLOAT_TYPES:
        type_name = onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower()
        raise HeliajaxError(f"the input {value.name} is {type_name}; all inputs must be float")
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor_type.shape.dim)
    return OnnxInput(value.name, shape)


def read_onnx_model(data: bytes, directory: Path | None) -> OnnxModel:
    """Parses the bytes of an ONNX file.

    Args:
        data: The contents of the file.
        directory: The directory of the file, in which its external data is. `None` forbids external data.

    Raises:
        HeliajaxError: The file is damaged or too large, its opset is not supported, or an input is not float.
    """
    try:
        model = onnx.load_model_from_string(data)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
    except (DecodeError, onnx.checker.ValidationError, RuntimeError) as error:
        raise HeliajaxError(f"the ONNX file is truncated or damaged: {error}") from None
    graph = model.graph
    opsets = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    require(graph.output and model.opset_import, "the ONNX file is truncated or damaged: it has no outputs or opset")
    max_opset = onnx.defs.onnx_opset_version()
    opset = max(opsets, default=max_opset)
    require(_MIN_OPSET <= opset <= max_opset, f"the opset is {opset}; it must be from {_MIN_OPSET} to {max_opset}")
    require_within_limit("operators", len(graph.node))
    _load_external_data(graph, directory)
    # Some exporters list the initializers as inputs too.
    constant_names = {tensor.name for tensor in graph.initializer}
    inputs = [_read_input(value) for value in graph.input if value.name not in constant_names]
    return OnnxModel(graph, opset, inputs)
