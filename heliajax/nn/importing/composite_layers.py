"""The layers of a float network that are not a single operator with an observed range."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from heliajax import ops
from heliajax.graph import Graph, Node
from heliajax.graph.passes.max_subtraction import find_max_subtractions
from heliajax.nn.gru import GRU
from heliajax.nn.importing.layers import ObservedLayer, Operands
from heliajax.nn.importing.neutral_padding import find_neutral_pads
from heliajax.nn.importing.nodes import get_input_index
from heliajax.nn.importing.sample_axis import Operand, apply_to_merged_batch, map_samples
from heliajax.nn.lookup_table import apply_lookup_table
from heliajax.nn.lstm import LSTM
from heliajax.nn.ranges import Range
from heliajax.ops.min_scales import compute_min_scale
from heliajax.quant import QArray
from heliajax.quant.array_types import Array


class LookupTableLayer(ObservedLayer):
    """An elementwise function as a table, which follows the ranges of its input and its output."""

    def _apply_with_range(
        self, output_range: Range, operands: Operands, first: QArray, sample_count: int | None
    ) -> Operand:
        function = self.node.attributes["function"]
        if output_range.tracking:
            # An input that rounds to a pole saturates, and takes no part in the range.
            output_range.observe(jnp.nan_to_num(function(first.real), posinf=0, neginf=0))
        return apply_lookup_table(first, function, output_range.grid(self.bits))


class NeutralPadLayer(ObservedLayer):
    """A pad whose value only a maximum or a minimum reads. The value saturates, and takes no part in the range."""

    def _compute_float_results(self, operands: Operands, constants: Operands, sample_count: int | None) -> Array:
        assert isinstance(operands[0], QArray)
        return operands[0].real


class InverseRootLayer(ObservedLayer):
    """An inverse square root. Its result for 0 saturates, and takes no part in the range."""

    def _compute_float_results(self, operands: Operands, constants: Operands, sample_count: int | None) -> Array:
        assert isinstance(operands[0], QArray)
        return lax.rsqrt(jnp.maximum(operands[0].real, operands[0].scale))


class MaxSubtractionLayer(ObservedLayer):
    """Subtracts the row's maximum from int8 logits.

    While the bounds of the range are both 0, the result has the scale of the logits. The subtraction is then exact,
    and `convert` removes it. Other bounds, as a checkpoint may hold, apply as in any layer.
    """

    def _apply_with_range(
        self, output_range: Range, operands: Operands, first: QArray, sample_count: int | None
    ) -> Operand:
        has_bounds = jnp.any(output_range.bounds[...])
        if output_range.tracking:
            output_range.observe(has_bounds * self._compute_float_results(operands, [None, None], sample_count))
        own_grid = output_range.grid(8, compute_min_scale("sub", *operands))
        scale = jnp.where(has_bounds, own_grid.scale, lax.stop_gradient(first.scale))
        zero_point = jnp.where(has_bounds, own_grid.zero_point, np.int32(own_grid.high))
        out = replace(own_grid, scale=scale, zero_point=zero_point)
        return map_samples(lambda *sample: [ops.sub(*sample, out=out)], operands, sample_count)[0]


class LstmLayer(LSTM):
    """`LSTM` with the parameters of a node, called as the layers of `heliajax.nn.importing.layers` are."""

    def __init__(self, graph: Graph, node: Node) -> None:
        kernel, recurrent_kernel, bias = (graph.constants[get_input_index(node, position)] for position in (1, 2, 3))
        super().__init__(
            len(kernel),
            len(recurrent_kernel),
            cell_range=node.attributes["cell_range"],
            kernel_init=lambda *_: jnp.asarray(kernel),
            recurrent_kernel_init=lambda *_: jnp.asarray(recurrent_kernel),
            rngs=nnx.Rngs(0),
        )
        self.bias = nnx.Param(jnp.asarray(bias))
        self.cell_clip = min(node.attributes["cell_clip"] or np.inf, self.cell_clip)
        self.name = graph.get_node_name(node)

    def __call__(self, operands: Operands, sample_count: int | None) -> list[Operand]:  # type: ignore[override]
        assert isinstance(operands[0], QArray)
        return [apply_to_merged_batch(super().__call__, operands[0], sample_count)]


class GruLayer(GRU):
    """`GRU` with the parameters of a node, called as the layers of `heliajax.nn.importing.layers` are."""

    def __init__(self, graph: Graph, node: Node) -> None:
        kernel, recurrent_kernel, *biases = (graph.constants[get_input_index(node, index)] for index in range(1, 5))
        super().__init__(
            len(kernel),
            len(recurrent_kernel),
            kernel_init=lambda *_: jnp.asarray(kernel),
            recurrent_kernel_init=lambda *_: jnp.asarray(recurrent_kernel),
            rngs=nnx.Rngs(0),
        )
        self.bias, self.recurrent_bias = (nnx.Param(jnp.asarray(bias)) for bias in biases)
        self.name = graph.get_node_name(node)

    def __call__(self, operands: Operands, sample_count: int | None) -> list[Operand]:  # type: ignore[override]
        assert isinstance(operands[0], QArray)
        return [apply_to_merged_batch(super().__call__, operands[0], sample_count)]


class LayerFactory:
    """Creates the layers of a float graph, other than its convolutions and fully connected layers."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.neutral_pads = find_neutral_pads(graph)
        self.max_subtractions = find_max_subtractions(graph)
        self.recurrent_layers: dict[tuple[int | None, ...], LstmLayer | GruLayer] = {}

    def create_layer(self, node: Node, output_range: Range | None, bits: int) -> ObservedLayer | LstmLayer | GruLayer:
        """Returns the layer of `node`, whose output has `bits` bits."""
        if node.op in ("lstm", "gru"):
            layer = LstmLayer(self.graph, node) if node.op == "lstm" else GruLayer(self.graph, node)
            # A cell that is scanned twice shares its parameters.
            first = self.recurrent_layers.setdefault(node.inputs[1:3], layer)
            layer.kernel, layer.recurrent_kernel = first.kernel, first.recurrent_kernel
            return layer
        layer_class = ObservedLayer
        if node.op == "lookup_table":
            layer_class = LookupTableLayer
        elif node.op == "rsqrt":
            layer_class = InverseRootLayer
        elif node in self.neutral_pads:
            layer_class = NeutralPadLayer
        elif node in self.max_subtractions and output_range is not None and bits == 8:
            layer_class = MaxSubtractionLayer
            output_range.bounds[...] = jnp.zeros(2, np.float32)
        return layer_class(self.graph, node, output_range, bits)
