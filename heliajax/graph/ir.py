"""Tensors, nodes and graphs. All are immutable: a pass builds a new graph."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np

from heliajax.errors import DTypeError, HeliajaxError
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.tracing import get_array_namespace, is_concrete

type Shape = tuple[int, ...]


def make_constant_grid(scale: ArrayLike, zero_point: ArrayLike, bits: int, axis: int | None, signed: bool) -> Grid:
    """Returns `Grid.of` these arguments, except that a scale may be 0, as converters write for constant zeros."""
    scales = np.asarray(scale, np.float32)
    return replace(Grid.of(np.where(scales == 0, 1, scales), zero_point, bits, axis, signed), scale=scales)


@dataclass(frozen=True, eq=False)
class Tensor:
    """One tensor of a model. `Model.inputs` and `Model.outputs` hold these.

    Attributes:
        name: The tensor's name in the `.tflite` file. It can be empty or repeated; `Graph.names` is unique.
        shape: The shape in one invocation.
        dtype: The NumPy dtype of the elements. int4 elements have dtype int8.
        grid: The quantization parameters as NumPy arrays, or `None` for floats, booleans and plain integers.
        data: The value of a constant or the initial value of a variable, of shape `shape`. int4 is unpacked.
        variable: Whether the tensor keeps its value from one invocation to the next.
        shape_signature: `shape` with -1 for each axis that the converter left dynamic, or `None`.
        target: The build whose QUANTIZE `quantize` follows. A `Model` sets it on its inputs.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> from heliajax.graph import Tensor
        >>> tensor = Tensor("x", (3,), np.dtype(np.int8), hj.Grid.of(0.5, 10))
        >>> codes = tensor.quantize([-1.0, 0.0, 100.0])
        >>> codes.tolist()
        [8, 10, 127]
        >>> tensor.dequantize(codes).tolist()
        [-1.0, 0.0, 58.5]
    """

    name: str
    shape: Shape
    dtype: np.dtype
    grid: Grid | None = None
    data: np.ndarray | None = field(default=None, repr=False)
    variable: bool = False
    shape_signature: Shape | None = field(default=None, repr=False)
    target: Target | None = field(default=None, repr=False)

    @property
    def constant(self) -> bool:
        """Whether the value is the same in every invocation."""
        return self.data is not None and not self.variable

    @property
    def nbytes(self) -> int:
        """The size on the device in bytes, with int4 elements packed two to a byte."""
        bits = self.grid.bits if self.grid else 8 * self.dtype.itemsize
        return (math.prod(self.shape) * bits + 7) // 8

    @property
    def scale(self) -> Array | None:
        """The float32 scale, a scalar or one per channel. `None` if the tensor is not quantized."""
        return self.grid.scale if self.grid else None

    @property
    def zero_point(self) -> Array | None:
        """The int32 quantized value of real 0, in the shape of `scale`. `None` if the tensor is not quantized."""
        return self.grid.zero_point if self.grid else None

    def quantize(self, x: ArrayLike) -> Array:
        """Converts real values to this tensor's representation, as the device's QUANTIZE does.

        Args:
            x: Real values of any shape.

        Returns:
            An array of the shape of `x` and of this tensor's dtype. For a float tensor, `x` is only cast.

        Raises:
            HeliajaxError: The tensor holds booleans or integers and has no quantization parameters.
        """
        values = x if isinstance(x, jax.Array) else np.asarray(x)
        if self.grid:
            return self.grid.quantize(np.asarray(values) if is_concrete(values) else values, self.target)
        if self.dtype.kind != "f":
            raise HeliajaxError(f"{self.name} holds plain {self.dtype} values and has no scale to quantize to")
        return values.astype(self.dtype)

    def dequantize(self, codes: ArrayLike) -> Array:
        """Converts values in this tensor's representation to real values.

        Args:
            codes: An array of any shape and of this tensor's dtype.

        Returns:
            `scale * (codes - zero_point)` as float32. If the tensor is not quantized, `codes` is only cast.

        Raises:
            DTypeError: `codes` has another dtype than the tensor.
        """
        values = get_array_namespace(codes).asarray(codes)
        if values.dtype != self.dtype:
            raise DTypeError(f"{self.name} holds {self.dtype}, but these values are {values.dtype}")
        return self.grid.dequantize(values) if self.grid else values.astype(np.float32)

    def holding(self, contents: Array, target: Target) -> QArray | Array:
        """Wraps a value of this tensor as an operand for the functions of `heliajax.ops`.

        Args:
            contents: An array of this tensor's dtype.
            target: The build of the device library that the operators are to match.

        Returns:
            A `QArray` of `contents` with this tensor's quantization parameters, or `contents` if it has none.

        Raises:
            DTypeError: The tensor is quantized and `contents` has another dtype.
        """
        return QArray(contents, self.grid, target=target) if self.grid else contents


@dataclass(frozen=True, eq=False)
class Node:
    """One call of an operator.

    Attributes:
        op: The operator's name, a key of `ops.OPERATORS`.
        inputs: The tensor index of each operand, or `None` for an absent optional operand.
        outputs: The tensor index of each result.
        attributes: The operator's static keyword arguments, except `out`.
        attribute_tensors: The tensor index of each attribute that the `.tflite` file stores as a tensor.
            Saving the model reuses these tensors.
        version: The operator's version in the `.tflite` file that it was read from. Saving the model keeps it.
    """

    op: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    attribute_tensors: Mapping[str, int] = field(default_factory=dict)
    version: int | None = None


@dataclass(frozen=True)
class Signature:
    """A named entry point of a model: the tensor index of each named argument and result."""

    key: str
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    def remap_indices(self, new_indices: Mapping[int, int]) -> "Signature":
        """Returns the signature with each tensor index replaced, omitting those that `new_indices` lacks."""

        def remap_entries(entries: Mapping[str, int]) -> dict[str, int]:
            return {name: new_indices[index] for name, index in entries.items() if index in new_indices}

        return Signature(self.key, remap_entries(self.inputs), remap_entries(self.outputs))


@dataclass(frozen=True, eq=False)
class Graph:
    """The tensors of a model and the nodes that compute them.

    Attributes:
        tensors: All tensors. Every other field refers to a tensor by its index here.
        nodes: The operator calls in execution order.
        inputs: The tensor index of each model input.
        outputs: The tensor index of each model output.
        name: The name of the subgraph in the `.tflite` file.
        description: The description in the `.tflite` file.
        metadata: The name and bytes of each metadata entry in the `.tflite` file.
        signatures: The named entry points.
    """

    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = "main"
    description: str = ""
    metadata: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    signatures: tuple[Signature, ...] = ()

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """A unique name for each tensor: its own, with its index appended where that is empty or repeated."""
        declared_names = {tensor.name for tensor in self.tensors}
        unique_names: dict[str, None] = {}
        for index, tensor in enumerate(self.tensors):
            name = tensor.name
            while not name or name in unique_names or (name != tensor.name and name in declared_names):
                name = f"{name or 'tensor'}_{index}"
            unique_names[name] = None
        return tuple(unique_names)

    @functools.cached_property
    def variables(self) -> tuple[int, ...]:
        """The indices of the tensors that hold state."""
        return tuple(index for index, tensor in enumerate(self.tensors) if tensor.variable)

    @functools.cached_property
    def constants(self) -> Mapping[int, np.ndarray]:
        """The data of each constant, by tensor index."""
        tensors = enumerate(self.tensors)
        return {index: tensor.data for index, tensor in tensors if tensor.data is not None and not tensor.variable}

    def get_node_name(self, node: Node) -> str:
        """Returns the name of `node`, which is that of its first output, or of its first input if it has none."""
        indices = [index for index in (*node.outputs, *node.inputs) if index is not None]
        return self.names[indices[0]] if indices else node.op

    def get_operands(self, node: Node) -> list[Tensor | None]:
        """Returns the input tensors of `node`, with `None` for an absent optional input."""
        return [None if index is None else self.tensors[index] for index in node.inputs]

    def remove_dead_code(self) -> Self:
        """Returns the graph without the nodes and tensors that no output or variable depends on. Indices change."""
        live_tensors = {*self.inputs, *self.outputs}
        live_nodes = []
        variables = set(self.variables)
        for node in reversed(self.nodes):
            if live_tensors.intersection(node.outputs) or variables.intersection(node.inputs):
                live_tensors.update(index for index in (*node.inputs, *node.outputs) if index is not None)
                live_nodes.append(node)
        new_indices = {old: new for new, old in enumerate(sorted(live_tensors))}

        def remap_node(node: Node) -> Node:
            inputs = tuple(None if index is None else new_indices[index] for index in node.inputs)
            outputs = tuple(new_indices[index] for index in node.outputs)
            return Node(node.op, inputs, outputs, node.attributes, version=node.version)

        return replace(
            self,
            tensors=tuple(self.tensors[index] for index in new_indices),
            nodes=tuple(map(remap_node, reversed(live_nodes))),
            inputs=tuple(new_indices[index] for index in self.inputs),
            outputs=tuple(new_indices[index] for index in self.outputs),
            signatures=tuple(signature.remap_indices(new_indices) for signature in self.signatures),
        )
