"""Reads the arguments of `from_float`: the source as a float graph, and the calibration data as arrays."""

import contextlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax.errors import TraceContextError
from jax.tree_util import PyTreeDef

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.graph import Graph
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.float_evaluation import evaluate_float_graph
from heliajax.graph.frontends.from_jaxpr import import_function
from heliajax.graph.frontends.from_tflite import import_float_graph
from heliajax.graph.frontends.jaxpr_walker import Equation
from heliajax.graph.interface_names import list_input_keys, list_leaf_names
from heliajax.graph.passes.legalization import legalize_expression
from heliajax.nn.importing.calibration_data import CalibrationData, read_calibration
from heliajax.nn.importing.function_source import FloatFunction, FunctionSource
from heliajax.nn.importing.jax_source import read_jax_source
from heliajax.nn.importing.keras_source import is_keras_layer, load_keras_file, read_keras_source
from heliajax.nn.importing.network import translate_signatures
from heliajax.nn.importing.onnx_source import ChannelsLast, read_onnx_source
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant.array_types import Array
from heliajax.runtime.input_checks import count_samples
from heliajax.runtime.loading import Source, describe_source, read_graph, read_model_bytes
from heliajax.runtime.model import Model

type FloatSource = FloatFunction | Source

_FILE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)
_OPERATORS_WITH_WEIGHTS = (*WEIGHTED_OPERATORS, "lstm")
_VERIFIED_SAMPLE_COUNT = 4
# Far above the rounding error of bfloat16, and far below the effect of batch statistics or a dropout mask.
_RELATIVE_TOLERANCE = 0.03
_ALREADY_QUANTIZED = "this model is already quantized; fine-tune it with heliajax.nn.from_model"
_EXPORT_FROM_PYTORCH = "export the model with torch.onnx.export and pass the .onnx file"
_CHANNELS_LAST_NEEDS_ONNX = "channels_last applies to an ONNX file only; transpose the inputs in the source instead"


class FloatNetwork(NamedTuple):
    """A float graph with its calibration samples.

    Attributes:
        graph: The graph of one invocation.
        locations: The origin of each layer in the source, by name, for error messages.
        output_tree: The tree structure of a function's outputs. `None` for a `.tflite` file.
        samples: An array `(N, *shape)` for each input of the graph.
        output_names: The name of each output in the converted model. If empty, outputs are named after their layers.
    """

    graph: Graph
    locations: dict[str, str]
    output_tree: PyTreeDef | None
    samples: list[np.ndarray]
    output_names: tuple[str, ...] = ()


def _read_float_tflite(data: bytes) -> Graph:
    graph, unsupported = read_graph(data, floats=True)
    require(not unsupported, "\n  ".join(["the device cannot run these operators:", *unsupported]))
    require(not any(tensor.grid and not tensor.constant for tensor in graph.tensors), _ALREADY_QUANTIZED)
    for index in graph.inputs:
        tensor = graph.tensors[index]
        require(tensor.dtype == np.float32, f"the input {tensor.name} is {tensor.dtype}; all inputs must be float32")
    return graph


def _read_file(source: Source, channels_last: ChannelsLast) -> Graph | FunctionSource:
    """Returns the network in a `.tflite`, `.onnx` or `.keras` file, which is recognized by its first bytes."""
    data = read_model_bytes(source)
    is_tflite = data[4:8] == b"TFL3"
    # The first field of an ONNX model is its IR version.
    if not is_tflite and data.startswith(b"\x08"):
        directory = Path(source).parent if isinstance(source, str | os.PathLike) else None
        return read_onnx_source(data, directory, channels_last)
    if not is_tflite:
        is_hdf5 = data.startswith(b"\x89HDF")
        require(not is_hdf5, "this is an HDF5 file; load it with keras.saving.load_model and pass the model")
        require(data.startswith(b"PK"), "this is not a .tflite, .onnx or .keras file")
        # A PyTorch checkpoint is a ZIP archive too.
        require(b"/data.pkl" not in data[:1024], f"this is a PyTorch checkpoint; {_EXPORT_FROM_PYTORCH}")
    require(channels_last is False, _CHANNELS_LAST_NEEDS_ONNX)
    return _read_float_tflite(data) if is_tflite else read_keras_source(load_keras_file(data))


def _read_object(source: object, channels_last: ChannelsLast) -> FunctionSource:
    """Returns the network that a model or a function in memory computes."""
    require(not isinstance(source, Model), _ALREADY_QUANTIZED)
    is_keras = is_keras_layer(source)
    is_pytorch = any(base.__module__.startswith("torch.") for base in type(source).__mro__)
    require(is_keras or not is_pytorch, f"the source is a PyTorch {type(source).__name__}; {_EXPORT_FROM_PYTORCH}")
    if not callable(source):
        expected = "an NNX module, a JAX function, a Keras model, or a float .tflite, .keras or .onnx file"
        raise HeliajaxError(f"the source is {type(source).__name__}; it must be {expected}")
    require(channels_last is False, _CHANNELS_LAST_NEEDS_ONNX)
    return read_keras_source(source) if is_keras else read_jax_source(source)


def _bind_keys(source: FunctionSource, keys: tuple[str, ...]) -> FunctionSource:
    """Returns `source` with inputs named `keys`. It gets them as keywords if it needs several arguments."""

    def call_with_keys(*inputs: jax.Array) -> object:
        arguments = dict(zip(keys, inputs, strict=True))
        return source.function(**arguments) if source.input_count > 1 else source.function(arguments)

    return replace(source, function=call_with_keys, input_names=keys)


def _verify_graph(graph: Graph, function: FloatFunction, batch: list[np.ndarray]) -> None:
    """Raises unless `graph`, which runs one sample at a time, gives the outputs of `function` for `batch`."""

    @jax.jit
    def evaluate_both(*inputs: jax.Array) -> tuple[list[Array], list[Array]]:
        values = evaluate_float_graph(graph, [x[:, None] for x in inputs])
        with jax.default_matmul_precision("float32"):
            return [values[index] for index in graph.outputs], jax.tree.leaves(function(*inputs))

    graph_outputs, source_outputs = jax.device_get(evaluate_both(*batch))
    for position, (actual, expected) in enumerate(zip(graph_outputs, source_outputs, strict=True)):
        has_sample_axis = actual.shape[1:2] == (1,) and actual[:, 0].shape == expected.shape
        require(has_sample_axis, f"output {position} has shape {expected.shape}; its first axis must be the samples")
        expected = expected.astype(np.float64)
        require(np.isfinite(expected).all(), f"output {position} is NaN or infinity on the calibration data")
        tolerance = _RELATIVE_TOLERANCE * np.linalg.norm(expected) + 1e-6
        require(
            actual.dtype.kind != "f" or np.linalg.norm(actual[:, 0] - expected) <= tolerance,
            f"output {position} for one sample depends on the others in its batch, or is random, and the device runs"
            " samples one by one; put batch norm and dropout in inference mode, and reduce over no batch axis",
        )


def _name_layers_by_location(graph: Graph, locations: Mapping[str, str]) -> tuple[Graph, dict[str, str]]:
    """Names each node after the layer of the source that it is located in. Returns the graph and its locations.

    If a layer has several nodes, they are named `<layer>/<operator>`, except for a single one that has weights.
    """
    layer_names = dict.fromkeys(graph.nodes, "")
    consumer_names: dict[int | None, str] = {}
    for node in reversed(graph.nodes):
        # A node that a rewrite rule created may have no location of its own.
        layer_names[node] = locations[graph.get_node_name(node)] or consumer_names.get(node.outputs[0], node.op)
        consumer_names |= dict.fromkeys(node.inputs, layer_names[node])
    node_counts = Counter(layer_names.values())
    weighted_counts = Counter(name for node, name in layer_names.items() if node.op in _OPERATORS_WITH_WEIGHTS)
    builder = GraphBuilder()
    new_indices = {index: builder.add_tensor(graph.tensors[index]) for index in graph.inputs}
    for node, name in layer_names.items():
        is_main_node = node_counts[name] == 1 or (node.op in _OPERATORS_WITH_WEIGHTS and weighted_counts[name] == 1)
        for index in node.outputs:
            tensor = replace(graph.tensors[index], name=name if is_main_node else f"{name}/{node.op}")
            new_indices[index] = builder.add_tensor(tensor)
    tensors = tuple(
        builder.tensors[new_indices[index]] if index in new_indices else tensor
        for index, tensor in enumerate(graph.tensors)
    )
    renamed = replace(graph, tensors=tensors)
    return renamed, {renamed.get_node_name(node): name for node, name in layer_names.items()}


def _import_function_source(
    source: FunctionSource, batch: list[np.ndarray], int16_activations: bool, fuse: bool
) -> FloatNetwork:
    """Returns the float graph of a traced source, without samples."""
    if source.input_names or len(batch) < source.input_count:
        message = f"the source takes {source.input_count} inputs, but each calibration batch has {len(batch)}"
        require(len(batch) == (len(source.input_names) or source.input_count), message)

    def get_location(equation: Equation) -> str:
        return source.get_scope_name(equation.scope) if source.get_scope_name else equation.source

    shapes = [(1, *x.shape[1:]) for x in batch]
    try:
        expression, output_tree = import_function(
            source.function, shapes, source.get_layer_name, get_location, fuse=fuse
        )
    except TraceContextError:
        raise HeliajaxError("the function changes a module's state; call eval() on it, or pass the module") from None
    for value, name in zip(expression.inputs, source.input_names, strict=False):
        value.name = name
    graph, locations = legalize_expression(expression, int16_activations=int16_activations, fuse=fuse)
    if source.get_scope_name:
        graph, locations = _name_layers_by_location(graph, locations)
    _verify_graph(graph, source.function, [x[:_VERIFIED_SAMPLE_COUNT] for x in batch])
    output_keys = list_leaf_names(jax.tree.unflatten(output_tree, graph.outputs), "output")
    return FloatNetwork(graph, locations, output_tree, [], output_keys or source.output_names)


def _import_tflite_graph(original: Graph, int16_activations: bool, fuse: bool) -> FloatNetwork:
    """Returns the float graph of a `.tflite` file, without samples."""
    graph, locations = legalize_expression(import_float_graph(original), int16_activations=int16_activations, fuse=fuse)
    return FloatNetwork(replace(graph, signatures=translate_signatures(graph, original)), locations, None, [])


def read_float_network(
    source: FloatSource,
    calibration: CalibrationData,
    *,
    int16_activations: bool,
    channels_last: ChannelsLast = False,
    fuse: bool = True,
) -> FloatNetwork:
    """Returns the float graph of a module, a function or a file, with its checked calibration samples."""
    with prefix_errors(describe_source(source)) if isinstance(source, _FILE_TYPES) else contextlib.nullcontext():
        if isinstance(source, _FILE_TYPES):
            opened = _read_file(source, channels_last)
        else:
            opened = _read_object(source, channels_last)
        if isinstance(opened, Graph):
            batches, _ = read_calibration(calibration, len(opened.inputs), list_input_keys(opened))
            network = _import_tflite_graph(opened, int16_activations, fuse)
        else:
            batches, keys = read_calibration(calibration, opened.input_count, opened.input_names)
            if keys and not opened.input_names:
                opened = _bind_keys(opened, keys)
            network = _import_function_source(opened, batches[0], int16_activations, fuse)

    samples = [np.concatenate(arrays) for arrays in zip(*batches, strict=True)]
    tensors = [network.graph.tensors[index] for index in network.graph.inputs]
    with prefix_errors("calibration"):
        sample_count = count_samples(tensors, samples)
    samples = [x.reshape(sample_count, *tensor.shape) for x, tensor in zip(samples, tensors, strict=True)]
    return network._replace(samples=samples)
