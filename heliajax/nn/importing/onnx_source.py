"""An ONNX file as a source of `from_float`."""

from collections.abc import Collection, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from heliajax.errors import HeliajaxError, require
from heliajax.nn.importing.function_source import (
    DeclaredShape,
    FunctionSource,
    describe_shape_mismatch,
    matches_shape,
    require_extra,
)

type ChannelsLast = bool | Collection[str]
"""Whether to move axis 1 of every input and output to the end, or the names of those for which to do so."""


def _select_channels_last(channels_last: ChannelsLast, names: Sequence[str]) -> set[str]:
    if isinstance(channels_last, bool):
        return set(names) if channels_last else set()
    selected = [channels_last] if isinstance(channels_last, str) else channels_last
    is_valid = isinstance(selected, Collection) and all(name in names for name in selected)
    require(is_valid, f"channels_last is {channels_last!r}; it must be True, False or some of {list(names)}")
    return set(selected)


def _convert_input(name: str, declared: DeclaredShape, x: jax.Array, is_channels_last: bool) -> jax.Array:
    """Returns a batch of one sample in the `declared` shape of an ONNX input, whose first axis need not be a batch."""
    moved = (*declared[:1], *declared[2:], *declared[1:2])
    expected, other = (moved, declared) if is_channels_last else (declared, moved)
    tensor = x[0] if x.ndim > len(declared) > 0 else x
    if not declared or matches_shape(tensor.shape, expected):
        return jnp.moveaxis(tensor, -1, 1) if is_channels_last and tensor.ndim > 2 else tensor

    message = describe_shape_mismatch(name, x.shape, expected)
    if matches_shape(tensor.shape, other):
        remedy = "move the samples' channels last" if is_channels_last else "set channels_last=True"
        raise HeliajaxError(f"{message}; {remedy}")
    if matches_shape(tensor.shape[1:], expected[1:]):
        raise HeliajaxError(f"{message}; export the model with a batch size of 1, or a dynamic one")
    raise HeliajaxError(message)


def _convert_output(y: jax.Array, is_channels_last: bool) -> jax.Array:
    """Returns an ONNX output as a batch of one sample. The indices from ArgMax or ArgMin have no channels to move."""
    if is_channels_last and y.ndim > 2 and y.dtype.kind == "f":
        y = jnp.moveaxis(y, 1, -1)
    return y if y.shape[:1] == (1,) else y[None]


def read_onnx_source(data: bytes, directory: Path | None, channels_last: ChannelsLast) -> FunctionSource:
    """Returns the network in an ONNX file.

    Args:
        data: The contents of the file.
        directory: The directory that holds the file's external data, or `None` if the file has no path.
        channels_last: The inputs and outputs that have their channels last in the function.
    """
    require_extra("onnx")
    from heliajax.formats.onnx.interpreter import get_scope_node_name, run_onnx_model
    from heliajax.formats.onnx.reader import read_onnx_model

    model = read_onnx_model(data, directory)
    input_names = tuple(declared.name for declared in model.inputs)
    output_names = tuple(declared.name for declared in model.graph.output)
    moved_names = _select_channels_last(channels_last, input_names + output_names)

    def run_sample(*inputs: jax.Array) -> list[jax.Array]:
        tensors = [
            _convert_input(name, shape, x, name in moved_names)
            for (name, shape), x in zip(model.inputs, inputs, strict=True)
        ]
        outputs = run_onnx_model(model, tensors)
        return [_convert_output(y, name in moved_names) for name, y in zip(output_names, outputs, strict=True)]

    def run_batch(*inputs: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
        if len(inputs[0]) == 1:
            outputs = run_sample(*inputs)
        else:
            # The file may fix the batch size at 1.
            outputs = [y[:, 0] for y in jax.vmap(run_sample)(*(x[:, None] for x in inputs))]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return FunctionSource(run_batch, len(input_names), input_names, output_names, get_scope_name=get_scope_node_name)
