"""Brings channels of very different magnitude to a common one, without changing what a float graph computes.

A small input channel of a weighted layer is multiplied by a power of two where it is produced, and the weights that
read it are divided by the same factor. The graph's inputs and outputs keep their values.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.builder import GraphBuilder
from heliajax.nn.importing.nodes import dequantize_constant, get_input_index, index_consumers, index_producers
from heliajax.ops.weighted import WEIGHTED_OPERATORS

DEAD_CHANNEL_RATIO = 2.0**-23
"""A channel that varies by less than this fraction of its tensor's largest value is constant in float32."""

IMBALANCE_RATIO = 16
"""A channel that is this many times smaller than the largest one has lost half of the bits of int8."""

# For these, f(a * x) = a * f(x) with any a > 0 for each channel.
_HOMOGENEOUS_OPERATORS = ("relu", "leaky_relu", "max_pool_2d", "average_pool_2d", "resize_nearest_neighbor")
_REDUCTION_OPERATORS = ("mean", "sum", "reduce_max", "reduce_min")


class RescaledGraph(NamedTuple):
    """A float graph, and the names of its new layers and of the layers whose outputs are rescaled."""

    graph: Graph
    names: tuple[str, ...]


class _Rescaler:
    """Edits a copy of a graph. `peaks` holds the largest magnitude of each channel, by tensor index."""

    def __init__(self, graph: Graph, peaks: Mapping[int, np.ndarray], tensor_bits: Mapping[int, int]) -> None:
        self.graph = graph
        self.peaks = peaks
        self.tensor_bits = tensor_bits
        self.builder = GraphBuilder(graph)
        self.producers = index_producers(graph)
        self.consumers = index_consumers(graph)
        self.use_counts = Counter(index for node in graph.nodes for index in node.inputs)
        self.inputs = {node: list(node.inputs) for node in graph.nodes}
        self.inserted_before: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        self.rescaled_indices: list[int] = []

    def balance_tensor(self, index: int) -> None:
        """Rescales a tensor for the weighted layers that read it, if its channels are imbalanced."""
        peaks = self.peaks[index]
        is_live = peaks > DEAD_CHANNEL_RATIO * peaks.max()
        ratios = np.divide(peaks.max(), peaks, out=np.ones_like(peaks), where=is_live)
        readers = [node for node in self.consumers[index] if self._can_absorb_input(node, index)]
        if ratios.max() < IMBALANCE_RATIO or not readers:
            return
        factors = 2 ** np.floor(np.log2(ratios))
        is_exclusive = len(readers) == len(self.consumers[index]) and index not in self.graph.outputs
        applied = self._scale_in_place(index, factors) if is_exclusive else None
        if applied is None and self.tensor_bits[index] == 16:
            # The small channels of an int16 tensor still have enough bits, but 8-bit weights could not balance them.
            product = self._insert_product(index, factors, readers[0])
            for reader in readers:
                self.inputs[reader][0] = product
            applied = factors
        if applied is not None:
            for reader in readers:
                self._divide_filter(reader, applied)

    def build_graph(self) -> RescaledGraph:
        for node in self.graph.nodes:
            self.builder.nodes += [*self.inserted_before[node], replace(node, inputs=tuple(self.inputs[node]))]
        graph = self.builder.build_graph()
        return RescaledGraph(graph, tuple(graph.names[index] for index in sorted(self.rescaled_indices)))

    def _has_private_constants(self, node: Node) -> bool:
        """Returns whether all operands but the first are constants, and no other layer trains the second."""
        are_constant = all(tensor and tensor.constant for tensor in self.graph.get_operands(node)[1:])
        return are_constant and (node.op not in WEIGHTED_OPERATORS or self.use_counts[node.inputs[1]] == 1)

    def _can_absorb_input(self, node: Node, index: int) -> bool:
        if node.op not in WEIGHTED_OPERATORS or not self._has_private_constants(node):
            return False
        filter_depth = self.graph.tensors[get_input_index(node, 1)].shape[-1]
        return node.op != "fully_connected" or filter_depth == self.graph.tensors[index].shape[-1]

    def _multiply_constant(self, node: Node, position: int, factors: np.ndarray) -> None:
        index = self.inputs[node][position]
        assert index is not None
        tensor = self.builder.tensors[index]
        data = (dequantize_constant(tensor) * factors).astype(np.float32)
        self.inputs[node][position] = self.builder.add_tensor(Tensor(tensor.name, data.shape, data.dtype, data=data))

    def _divide_filter(self, node: Node, input_factors: np.ndarray) -> None:
        """Compensates the filter of `node` for a factor on each of its input channels."""
        shape = self.graph.tensors[get_input_index(node, 1)].shape
        if node.op == "depthwise_conv_2d":
            divisors = np.repeat(input_factors, shape[-1] // len(input_factors))
        else:
            group_factors = input_factors.reshape(-1, shape[-1])
            divisors = np.repeat(group_factors, shape[0] // len(group_factors), 0)
            divisors = divisors.reshape(shape[0], *(1,) * (len(shape) - 2), shape[-1])
        self._multiply_constant(node, 1, 1 / divisors)

    def _insert_product(self, index: int, factors: np.ndarray, consumer: Node) -> int:
        """Adds a `mul` of a tensor and `factors` before `consumer`, and returns the index of its output."""
        data = np.asarray(factors, np.float32)
        constant = self.builder.add_tensor_like(index, "factors", data.shape, data=data)
        product = self.builder.add_tensor_like(index, "rescaled", self.graph.tensors[index].shape)
        self.inserted_before[consumer].append(Node("mul", (index, constant), (product,)))
        self.rescaled_indices.append(product)
        return product

    def _scale_operand(self, node: Node, position: int, factors: np.ndarray) -> np.ndarray | None:
        """As `_scale_in_place`, for an operand that may have other readers."""
        index = get_input_index(node, position)
        is_exclusive = self.use_counts[index] == 1 and index not in self.graph.outputs
        return self._scale_in_place(index, factors) if is_exclusive else None

    def _scale_in_place(self, index: int, factors: np.ndarray) -> np.ndarray | None:
        """Edits the producers of a tensor to multiply its channels by at most `factors`.

        Returns:
            The factors that were applied, or `None` if no layer can absorb them and nothing was edited.
        """
        node = self.producers.get(index)
        if node is None or node.attributes.get("activation") not in (None, "relu"):
            return None
        applied = self._scale_output(node, factors)
        if applied is not None:
            self.rescaled_indices.append(index)
        return applied

    def _scale_output(self, node: Node, factors: np.ndarray) -> np.ndarray | None:
        input_shape = self.graph.tensors[get_input_index(node)].shape
        last_axis = len(input_shape) - 1
        if node.op in WEIGHTED_OPERATORS and self._has_private_constants(node):
            filter_rank = len(self.graph.tensors[get_input_index(node, 1)].shape)
            trailing_axes = (1,) * (filter_rank - 1 - WEIGHTED_OPERATORS[node.op].channel_axis)
            self._multiply_constant(node, 1, factors.reshape(-1, *trailing_axes))
            self._multiply_constant(node, 2, factors)
            return factors
        if node.op == "concatenate" and node.attributes["axis"] in (-1, last_axis):
            return self._scale_concatenation(node, factors)
        if node.op == "reshape" and input_shape and len(factors) % input_shape[-1] == 0:
            # Flattening repeats the channels.
            repeated = factors.reshape(-1, input_shape[-1])
            applied = self._scale_operand(node, 0, repeated.min(0))
            return None if applied is None else np.tile(applied, len(repeated))
        keeps_channels = (
            node.op in _HOMOGENEOUS_OPERATORS
            or (node.op in _REDUCTION_OPERATORS and not np.isin(node.attributes["axis"], (-1, last_axis)).any())
            or (node.op == "pad" and not any(node.attributes["margins"][-1]))
        )
        return self._scale_operand(node, 0, factors) if keeps_channels else None

    def _scale_concatenation(self, node: Node, factors: np.ndarray) -> np.ndarray:
        """Scales each operand in place, or else by one `mul` with a scalar, which changes only its scale."""
        widths = [tensor.shape[-1] for tensor in self.graph.get_operands(node) if tensor]
        all_applied = []
        for position, requested in enumerate(np.split(factors, np.cumsum(widths)[:-1])):
            index = get_input_index(node, position)
            applied = self._scale_operand(node, position, requested)
            if applied is None and self.graph.tensors[index].constant:
                self._multiply_constant(node, position, requested)
                applied = requested
            elif applied is None:
                # The largest channel has the smallest factor, apart from the dead ones.
                applied = np.full_like(requested, requested[self.peaks[index].argmax()])
                if applied[0] > 1:
                    self.inputs[node][position] = self._insert_product(index, applied[:1], node)
            all_applied.append(applied)
        return np.concatenate(all_applied)


def rescale_channels(graph: Graph, peaks: Mapping[int, np.ndarray], tensor_bits: Mapping[int, int]) -> RescaledGraph:
    """Balances the input channels of each weighted layer where that is possible. Tensors keep their indices.

    Args:
        graph: A float graph.
        peaks: The largest magnitude of each channel of each computed float tensor, by tensor index.
        tensor_bits: The bit width of each computed tensor, by tensor index.
    """
    rescaler = _Rescaler(graph, peaks, tensor_bits)
    for index in dict.fromkeys(get_input_index(node) for node in graph.nodes if node.op in WEIGHTED_OPERATORS):
        rescaler.balance_tensor(index)
    return rescaler.build_graph()
