"""Prepares a model or a single kernel for export, so that the later steps treat both alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from heliajax.device.defects import Finding
from heliajax.errors import require
from heliajax.graph import Graph, Node
from heliajax.graph.parameters import derive_layer_parameters
from heliajax.ops import OPERATORS
from heliajax.quant import Target
from heliajax.runtime.datasets import Data, Dataset
from heliajax.runtime.input_checks import check_input_values
from heliajax.runtime.layerwise import Layerwise, require_memory_limit
from heliajax.runtime.loading import Source, load, read_model_bytes
from heliajax.runtime.model import Model
from heliajax.tools.golden.calls import Call, build_kernel_call
from heliajax.tools.golden.kernel import Kernel
from heliajax.tools.golden.search import DEFAULT_MAX_SAMPLES

MAX_C_BYTES = 2**26
"""The largest total size of the self-test's input and output arrays."""


@dataclass(frozen=True)
class Subject:
    """The model or kernel whose vectors are exported.

    Attributes:
        layers: Runs the graph one layer at a time.
        target: The build to match.
        limits: The minimum and maximum output of each layer that clamps.
        inputs: The user's samples of each input, `(N, *shape)`, or `None` to generate them.
        describe_call: Returns a layer's kernel call, from the tensors that it read and wrote for one sample.
        tflite: The model's `.tflite` file, or `None` for a kernel.
        defects: The device defects that the model triggers on `target`.
        source_paths: The files that were read. `None` stands for a model that has no file.
    """

    layers: Layerwise
    target: Target
    limits: Mapping[Node, tuple[int, int]]
    inputs: Sequence[np.ndarray] | None
    describe_call: Callable[[Node, Mapping[int, np.ndarray], Sequence[np.ndarray]], Call]
    tflite: bytes | None = None
    defects: Sequence[Finding] = ()
    source_paths: Sequence[Path | None] = ()


def prepare_kernel(function: Callable[..., Any], arguments: Data | None, target: Target | None) -> Subject:
    """Returns the subject for a kernel function and a dict of its arguments."""
    require(isinstance(arguments, Mapping | None), "for a kernel, data must be a dict of its arguments")
    kernel = Kernel(function, arguments if isinstance(arguments, Mapping) else {})
    if kernel.provided_inputs is not None:
        check_input_values(kernel.graph, kernel.provided_inputs)
    return Subject(kernel, target or kernel.target, kernel.limits, kernel.provided_inputs, kernel.describe_call)


def prepare_model(
    source: Model | Source, data: Data | None, target: Target | None, sample_count: int | None
) -> Subject:
    """Returns the subject for a model, with the first `sample_count` samples of `data`, if any."""
    if isinstance(source, Model):
        tflite = source.to_bytes()
        source_paths = [source.source_path]
        model = source if target is None or target == source.target else load(tflite, target=target)
    else:
        model = load(source, target=target)
        tflite = read_model_bytes(source)
        source_paths = [model.source_path]
    graph = model.graph
    require(graph.inputs and graph.outputs, "the model must have an input and an output")

    if data is None:
        _require_generable_inputs(model)
        inputs = None
        layers = Layerwise(graph)
    else:
        dataset = Dataset(model, data, limit=sample_count or DEFAULT_MAX_SAMPLES, read_expected=False)
        source_paths += dataset.source_paths
        inputs = _read_inputs(graph, dataset)
        layers = Layerwise(graph, len(inputs[0]))

    layer_parameters = {node: derive_layer_parameters(graph, node, model.target) for node in graph.nodes}
    limits = {node: derived.limits for node, derived in layer_parameters.items() if derived.limits}
    for node in graph.nodes:
        is_custom = OPERATORS[node.op].category == "custom"
        if is_custom and node.outputs and (qparams := graph.tensors[node.outputs[0]].grid):
            limits.setdefault(node, (qparams.low, qparams.high))

    def describe_call(node: Node, operands: Mapping[int, np.ndarray], results: Sequence[np.ndarray]) -> Call:
        return build_kernel_call(graph, node, layer_parameters[node], operands, results)

    return Subject(layers, model.target, limits, inputs, describe_call, tflite, model.defects, source_paths)


def require_exportable_size(graph: Graph, sample_count: int) -> None:
    """Raises if `sample_count` samples exceed the memory limit or `MAX_C_BYTES`."""
    require_memory_limit(graph, sample_count)
    bytes_per_sample = sum(graph.tensors[index].nbytes for index in (*graph.inputs, *graph.outputs))
    require(
        sample_count * bytes_per_sample <= MAX_C_BYTES,
        f"{sample_count} samples take over {MAX_C_BYTES >> 20} MiB as C arrays; export fewer",
    )


def _require_generable_inputs(model: Model) -> None:
    for tensor in model.inputs:
        holds_indices = tensor.grid is None and tensor.dtype.kind in "iu" and tensor.dtype.itemsize > 2
        require(
            not holds_indices, f"the input {tensor.name} holds indices or sizes, which cannot be generated; give data"
        )


def _read_inputs(graph: Graph, dataset: Dataset) -> list[np.ndarray]:
    batches = []
    for batch in dataset.read_batches():
        require_exportable_size(graph, batch.start + batch.count)
        batches.append(batch.inputs)
    return [np.concatenate(input_batches) for input_batches in zip(*batches, strict=True)]
