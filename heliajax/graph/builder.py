"""Incremental construction of a `Graph`."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax

from heliajax.graph.ir import Graph, Node, Tensor

_EMPTY_GRAPH = Graph((), (), (), ())


class GraphBuilder:
    """Builds a graph from a new list of nodes, on the tensors of a base graph and on new tensors.

    The tensors of the base graph keep their indices.

    Args:
        base: The graph whose tensors, inputs, outputs, signatures and metadata the result starts from.
        duplicate_suffix: What is appended to the name of a new tensor if that name is in use: the count of
            duplicates so far, the tensor's index, or nothing. The names are written to exported files.
    """

    def __init__(self, base: Graph = _EMPTY_GRAPH, duplicate_suffix: Literal["count", "index", None] = "count") -> None:
        self.base = base
        self.tensors = list(base.tensors)
        self.nodes: list[Node] = []
        self._duplicate_suffix = duplicate_suffix
        self._used_names = set(base.names)
        self._duplicate_counts: Counter[str] = Counter()
        self._constant_indices: dict[Hashable, int] = {}

    def add_tensor(self, tensor: Tensor) -> int:
        """Appends `tensor` and returns its index."""
        index = len(self.tensors)
        name = tensor.name
        while self._duplicate_suffix and name in self._used_names:
            if self._duplicate_suffix == "index":
                name = f"{name}_{index}"
            else:
                self._duplicate_counts[tensor.name] += 1
                name = f"{tensor.name}_{self._duplicate_counts[tensor.name]}"
        self._used_names.add(name)
        self.tensors.append(replace(tensor, name=name))
        return index

    def add_shared_constant(self, tensor: Tensor) -> int:
        """Returns the index of an equal constant that this method added earlier, or else appends `tensor`."""
        arrays, structure = jax.tree.flatten((tensor.data, tensor.grid))
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
        key = (tensor.shape, tensor.dtype, structure, digest)
        if key not in self._constant_indices:
            self._constant_indices[key] = self.add_tensor(tensor)
        return self._constant_indices[key]

    def add_tensor_like(self, index: int, role: str, shape: Sequence[int], **fields: Any) -> int:
        """Appends a tensor with the dtype and quantization parameters of tensor `index`, named `<its name>/<role>`."""
        template = self.tensors[index]
        return self.add_tensor(Tensor(f"{template.name}/{role}", tuple(shape), template.dtype, template.grid, **fields))

    def add_data_movement(self, op: str, inputs: Sequence[int], shape: Sequence[int], /, **attributes: Any) -> int:
        """Appends a node whose output is quantized like its first input, and returns the output's index."""
        output = self.add_tensor_like(inputs[0], op, shape)
        self.nodes.append(Node(op, tuple(inputs), (output,), attributes))
        return output

    def update_tensor(self, index: int, **fields: Any) -> None:
        """Replaces `fields` of tensor `index`."""
        self.tensors[index] = replace(self.tensors[index], **fields)

    def build_graph(self, **fields: Any) -> Graph:
        """Returns the base graph with this builder's tensors and nodes, and with `fields` replaced."""
        return replace(self.base, tensors=tuple(self.tensors), nodes=tuple(self.nodes), **fields)
