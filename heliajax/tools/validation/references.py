"""Builds the references that a model is compared with: expected outputs, targets, models, modules and functions."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

import jax
import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.graph import Tensor
from heliajax.graph.validation import validate_graph
from heliajax.quant import QArray, Target
from heliajax.runtime.datasets import Batch, Dataset, get_input_converter
from heliajax.runtime.loading import Source, describe_source, load, read_graph, read_model_bytes
from heliajax.runtime.model import Model
from heliajax.runtime.runner import Runner

type Against = Model | Target | Source | Callable[..., object]
type ReferenceKind = Literal["given", "target", "model", "float"]


@dataclass(frozen=True)
class Reference:
    """A source of outputs to compare with.

    Attributes:
        kind: `"given"` in the data, another `"target"`, another quantized `"model"`, or `"float"`.
        output_indices: The outputs that the reference provides.
        compute_outputs: Returns those outputs for a batch, quantized as the model's are or as real values.
        is_sequential: Whether state carries from batch to batch.
    """

    name: str
    kind: ReferenceKind
    output_indices: Sequence[int]
    compute_outputs: Callable[[Batch], Sequence[np.ndarray]]
    is_sequential: bool = False


def build_references(model: Model, dataset: Dataset, against: Sequence[object], stream: bool) -> list[Reference]:
    """Returns a reference for the expected outputs in `dataset`, if any, and one for each item of `against`."""
    references = [_build_reference(model, item, stream) for item in against]
    output_indices = [index for index in range(len(model.outputs)) if f"output_{index}" in dataset.keys]
    if not output_indices:
        return references

    def get_expected_outputs(batch: Batch) -> list[np.ndarray]:
        return [batch.arrays[f"output_{index}"] for index in output_indices]

    return [Reference("the given outputs", "given", output_indices, get_expected_outputs), *references]


def _build_reference(model: Model, against: object, stream: bool) -> Reference:
    if isinstance(against, Target):
        return _build_target_reference(model, against, stream)
    if isinstance(against, Model):
        return _build_model_reference("the other model", "model", model, against, stream)
    if callable(against):
        return _build_callable_reference(model, against, stream)
    if isinstance(against, str | os.PathLike | bytes | bytearray | memoryview):
        return _build_file_reference(model, against, stream)
    raise HeliajaxError(
        f"against is {type(against).__name__}; it must be a Model, a .tflite file, a Target, a module or a function"
    )


def _build_target_reference(model: Model, target: Target, stream: bool) -> Reference:
    changes = [f"{key}={value}" for key, value in asdict(target).items() if value != getattr(model.target, key)]
    name = ", ".join(changes) or "the same target"
    errors = validate_graph(model.graph, target)
    require(not errors, "\n  ".join([f"the model cannot run with {name}:", *errors]))
    return _build_model_reference(name, "target", model, Model(model.graph, target), stream)


def _build_file_reference(model: Model, source: Source, stream: bool) -> Reference:
    name = describe_source(source)
    with prefix_errors(name):
        graph, _ = read_graph(source)
    is_quantized = any(tensor.grid and not tensor.constant for tensor in graph.tensors)
    if is_quantized:
        return _build_model_reference(name, "model", model, load(source, target=model.target), stream)

    from heliajax.tools.validation.litert import LiteRTFunction

    with prefix_errors(name):
        _require_same_shapes("inputs", model.inputs, [graph.tensors[index] for index in graph.inputs])
        _require_same_shapes("outputs", model.outputs, [graph.tensors[index] for index in graph.outputs])
        function = LiteRTFunction(read_model_bytes(source), stream)
    return _build_function_reference(name, model, function, is_sequential=stream and bool(graph.variables))


def _build_callable_reference(model: Model, function: Callable[..., object], stream: bool) -> Reference:
    """Builds the reference for a function, a Flax module or a module's bound method."""
    # Flax is slow to import, and no other kind of reference needs it.
    from flax import nnx

    from heliajax.nn import Network

    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__self__", function)
    if not isinstance(module, nnx.Module):
        return _build_function_reference(name, model, function)

    # In training mode a call would use batch statistics and dropout, and would update the caller's module.
    module_copy = nnx.clone(module)
    module_copy.eval()
    if stream and isinstance(module_copy, Network) and module_copy.graph.variables:
        # A call of a Network starts from reset state; its integer graph can carry state across batches.
        with prefix_errors(name):
            network_model = Model(module_copy.captured(), module_copy.target)
        return _build_model_reference(name, "model", model, network_model, stream)
    method_name = "__call__" if module is function else name
    return _build_function_reference(name, model, getattr(module_copy, method_name))


def _build_model_reference(name: str, kind: ReferenceKind, model: Model, other: Model, stream: bool) -> Reference:
    """Builds the reference for a quantized model. Tensors that are quantized differently go through real values."""
    with prefix_errors(name):
        _require_same_shapes("inputs", model.inputs, other.inputs)
        _require_same_shapes("outputs", model.outputs, other.outputs)
    runner = Runner(other, stream)

    def convert_input(batch: Batch, index: int) -> np.ndarray:
        tensor, other_tensor = model.inputs[index], other.inputs[index]
        shape = (batch.count, *other_tensor.shape)
        if _has_same_encoding(tensor, other_tensor):
            return batch.inputs[index].reshape(shape)
        real_values = _to_real_values(tensor, batch.arrays[f"input_{index}"]).astype(np.float32)
        return get_input_converter(other_tensor)(real_values.reshape(shape))

    def compute_outputs(batch: Batch) -> list[np.ndarray]:
        inputs = [convert_input(batch, index) for index in range(len(model.inputs))]
        outputs = [np.asarray(output) for output in runner(inputs)]
        for index, (tensor, other_tensor) in enumerate(zip(model.outputs, other.outputs, strict=True)):
            if not _has_same_encoding(tensor, other_tensor):
                outputs[index] = _to_real_values(other_tensor, outputs[index]).astype(np.float32)
        return outputs

    return Reference(name, kind, range(len(model.outputs)), compute_outputs, runner.sequential)


def _build_function_reference(
    name: str, model: Model, function: Callable[..., object], is_sequential: bool = False
) -> Reference:
    """Builds the reference for a function of unquantized inputs. The batch axis replaces a leading axis of 1."""

    def compute_outputs(batch: Batch) -> list[np.ndarray]:
        inputs = []
        for index, tensor in enumerate(model.inputs):
            real_values = _to_real_values(tensor, batch.arrays[f"input_{index}"])
            inputs.append(real_values[:, 0] if tensor.shape[:1] == (1,) else real_values)
        with prefix_errors(name):
            results = function(*inputs)
        leaves = jax.tree.leaves(results, is_leaf=lambda value: isinstance(value, QArray))
        outputs = [np.asarray(leaf.real if isinstance(leaf, QArray) else leaf, np.float32) for leaf in leaves]
        actual_shapes = [output.shape for output in outputs]
        expected_shapes = [(batch.count, *tensor.shape) for tensor in model.outputs]
        require(
            _squeeze_shapes(actual_shapes) == _squeeze_shapes(expected_shapes),
            f"{name} gives shapes {actual_shapes} for {batch.count} samples; the model gives {expected_shapes}",
        )
        return outputs

    return Reference(name, "float", range(len(model.outputs)), compute_outputs, is_sequential)


def _require_same_shapes(role: str, tensors: Sequence[Tensor], reference_tensors: Sequence[Tensor]) -> None:
    shapes = [tensor.shape for tensor in tensors]
    reference_shapes = [tensor.shape for tensor in reference_tensors]
    require(
        _squeeze_shapes(shapes) == _squeeze_shapes(reference_shapes),
        f"the reference's {role} have shapes {reference_shapes}, but the model's have {shapes}",
    )


def _squeeze_shapes(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    return [[length for length in shape if length != 1] for shape in shapes]


def _to_real_values(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Dequantizes `array` if it holds quantized values of `tensor`."""
    if tensor.grid and array.dtype.kind != "f":
        return np.asarray(tensor.dequantize(array))
    return array


def _has_same_encoding(first: Tensor, second: Tensor) -> bool:
    """Returns whether equal contents of the two tensors represent equal real values."""
    if first.grid and second.grid:
        return first.grid.same_as(second.grid)
    return first.grid is None and second.grid is None and first.dtype == second.dtype
