"""`Model`: an immutable integer graph that runs on batches."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from heliajax.device.defects import Finding, find_defects
from heliajax.errors import DTypeError, require
from heliajax.formats.atomic_file import StrPath, write_atomically
from heliajax.graph import Graph, Tensor, interpreter
from heliajax.quant import QArray, Target
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.quant.tracing import is_concrete
from heliajax.runtime.batching import Arrays
from heliajax.runtime.input_checks import check_input_values, count_samples, describe_input, omits_unit_axis
from heliajax.runtime.program import Program

type Outputs = Any
"""An `Array` for a model with one output, otherwise a tuple of them. A union would force a check on every caller."""


class Model:
    """A quantized model that computes the device's integers. `load` and `convert` create one.

    An input has shape `(N, *shape)`, or `(N, *shape[1:])` if the model's `shape` starts with 1. In the
    second form, outputs whose shape starts with 1 omit that axis too. Concrete inputs give NumPy
    arrays. The methods also work inside `jax.jit` and `jax.vmap`, where values cannot be checked.

    Args:
        graph: The tensors and operators.
        target: The build to match.
        source_path: The file that `graph` was read from.

    Attributes:
        graph: The tensors and operators.
        target: The build being matched.
        inputs: The input `Tensor`s, with `name`, `shape`, `dtype`, `scale`, `zero_point`, `quantize` and `dequantize`.
        outputs: The output `Tensor`s.
        source_path: The absolute path of the file that the model was loaded from, or `None`.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.float32([[-1.0, 0.0, 1.0]])
        >>> network = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> _ = network(x)  # Sets the activation ranges.
        >>> network.eval()
        >>> model = hj.convert(network, x)
        >>> y = model(model.inputs[0].quantize(x))
        >>> y.shape, y.dtype
        ((1, 2), dtype('int8'))
    """

    def __init__(self, graph: Graph, target: Target = DEFAULT_TARGET, source_path: Path | None = None) -> None:
        self.graph = graph
        self.target = target
        self.source_path = source_path
        self.inputs = tuple(replace(graph.tensors[index], target=target) for index in graph.inputs)
        self.outputs = tuple(graph.tensors[index] for index in graph.outputs)
        self._program = Program(graph, target, graph.outputs)

    def __repr__(self) -> str:
        signature = f"({_format_types(self.inputs)}) -> ({_format_types(self.outputs)})"
        return f"<Model {signature}, {len(self.graph.nodes)} operators, {self.target}>"

    def __reduce__(self) -> tuple:
        return Model, (self.graph, self.target, self.source_path)

    def __call__(self, *inputs: ArrayLike) -> Outputs:
        """Runs N independent samples, each from the initial state.

        Args:
            *inputs: For each input tensor, an array of its dtype with shape `(N, *shape)` or `(N, *shape[1:])`.

        Returns:
            The output with a leading axis of length N, or a tuple of them if the model has several.

        Raises:
            DTypeError: An input does not have its tensor's dtype. Arrays are never cast.
            HeliajaxError: The number of inputs or a shape is incorrect, or an input holds NaN or an index out of range.
        """
        arrays, drop_unit_axis = self._prepare_inputs(inputs)
        outputs = self._program.run_batch(arrays)
        return _unwrap_single(self._reshape_results(self.graph.outputs, outputs, drop_unit_axis))

    def trace(self, *inputs: ArrayLike) -> dict[str, Array]:
        """Runs N independent samples and keeps the intermediate tensors.

        Args:
            *inputs: For each input tensor, an array of its dtype with shape `(N, *shape)` or `(N, *shape[1:])`.

        Returns:
            Every input and computed tensor by name, in order of execution, each with a leading axis of length N.

        Raises:
            HeliajaxError: An input is invalid, as for a call.
        """
        arrays, drop_unit_axis = self._prepare_inputs(inputs)
        results = self._trace_program.run_batch(arrays)
        results = self._reshape_results(self._traced_indices, results, drop_unit_axis)
        return {self.graph.names[index]: x for index, x in zip(self._traced_indices, results, strict=True)}

    def stream(self, *inputs: ArrayLike) -> Outputs:
        """Runs N time steps from the initial state, and carries the state from each invocation to the next.

        Args:
            *inputs: For each input tensor, an array of its dtype with shape `(N, *shape)` or `(N, *shape[1:])`.

        Returns:
            The output with a leading time axis of length N, or a tuple of them if the model has several.

        Raises:
            HeliajaxError: An input is invalid, as for a call.
        """
        if not self.graph.variables:
            return self(*inputs)
        arrays, drop_unit_axis = self._prepare_inputs(inputs)
        outputs = self._program.run_sequence(arrays)
        return _unwrap_single(self._reshape_results(self.graph.outputs, outputs, drop_unit_axis))

    def initial_state(self) -> Arrays:
        """Returns the state of a new interpreter, for `step`.

        Returns:
            One array for each variable tensor, with its shape and dtype. Empty for a stateless model.
        """
        return interpreter.get_initial_state(self.graph)

    def step(self, state: Arrays, inputs: Sequence[Array]) -> tuple[Arrays, Arrays]:
        """Runs one invocation as a pure function.

        Args:
            state: The result of `initial_state`, or the state from the previous step.
            inputs: One array for each input tensor, with exactly its shape and dtype.

        Returns:
            The new state, and a tuple of the outputs in the model's own shapes.

        Raises:
            HeliajaxError: A shape or dtype is incorrect, or an input holds NaN or an index out of range.
        """
        variables = [self.graph.tensors[index] for index in self.graph.variables]
        actual = _format_types([*state, *inputs])
        expected = _format_types([*variables, *self.inputs])
        require(actual == expected, f"the state and inputs are {actual}; they must be {expected}")
        if is_concrete(inputs):
            check_input_values(self.graph, [np.asarray(x)[None] for x in inputs])
        return self._program.run_step(tuple(state), tuple(inputs))

    @functools.cached_property
    def defects(self) -> list[Finding]:
        """The layers on which the target's library would not compute these integers. `repair` rewrites most."""
        return find_defects(self.graph, self.target)

    def to_bytes(self) -> bytes:
        """Serializes the model.

        Returns:
            The contents of a `.tflite` file, with the model's names, signatures and metadata.
        """
        from heliajax.formats.tflite.writer import encode_graph

        return encode_graph(self.graph)

    def save(self, path: StrPath) -> None:
        """Writes the model as a `.tflite` file, atomically.

        Args:
            path: The file to create or replace.

        Raises:
            OSError: The file cannot be written. An existing file is left unchanged.
        """
        data = self.to_bytes()
        with write_atomically(path) as file:
            file.write(data)

    @functools.cached_property
    def _traced_indices(self) -> tuple[int, ...]:
        computed = [index for node in self.graph.nodes for index in node.outputs]
        return tuple(dict.fromkeys([*self.graph.inputs, *computed]))

    @functools.cached_property
    def _trace_program(self) -> Program:
        return Program(self.graph, self.target, self._traced_indices)

    def _prepare_inputs(self, inputs: Sequence[ArrayLike]) -> tuple[list[Array], bool]:
        """Checks `inputs`. Returns them as `(N, *shape)`, and whether the results omit their leading unit axis."""
        arrays = [_as_array(position, x) for position, x in enumerate(inputs)]
        for position, (tensor, x) in enumerate(zip(self.inputs, arrays, strict=False)):
            _check_dtype(position, tensor, x)
        sample_count = count_samples(self.inputs, arrays, allow_empty=True)
        check_input_values(self.graph, arrays)
        reshaped = [x.reshape(sample_count, *tensor.shape) for tensor, x in zip(self.inputs, arrays, strict=True)]
        return reshaped, omits_unit_axis(self.inputs, arrays)

    def _reshape_results(self, tensor_indices: Sequence[int], results: Arrays, drop_unit_axis: bool) -> Arrays:
        if not drop_unit_axis:
            return results
        shapes = (self.graph.tensors[index].shape for index in tensor_indices)
        return tuple(x[:, 0] if shape[:1] == (1,) else x for x, shape in zip(results, shapes, strict=True))


def _as_array(position: int, x: ArrayLike) -> Array:
    if isinstance(x, QArray):
        raise DTypeError(f"input {position} is a QArray; pass its codes")
    return x if isinstance(x, jax.Array) else np.asarray(x)


def _check_dtype(position: int, tensor: Tensor, x: Array) -> None:
    if x.dtype == tensor.dtype:
        return
    can_quantize = x.dtype.kind == "f" and tensor.grid is not None
    advice = f"; pass model.inputs[{position}].quantize(x)" if can_quantize else ", and arrays are never cast"
    raise DTypeError(f"{describe_input(position, tensor)} is {x.dtype}, but the model takes {tensor.dtype}{advice}")


def _format_types(arrays: Iterable[Array | Tensor]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in arrays)


def _unwrap_single(arrays: Arrays) -> Outputs:
    return arrays[0] if len(arrays) == 1 else arrays
