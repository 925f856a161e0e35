"""Simulates quantization in a float graph, for bias correction and for the error of single layers."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.graph import Graph, Node
from heliajax.graph.float_evaluation import NodeFunction, evaluate_float_graph
from heliajax.nn.importing.nodes import dequantize_constant, get_input_index
from heliajax.nn.quantizers import quantize_weights
from heliajax.nn.weighted import has_channel_scales
from heliajax.ops.activation import apply_activation
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import Grid
from heliajax.quant.array_types import Array

type LayerArrays = dict[int, Array]
"""An array for each layer, by the index of the layer's output."""

_MAX_SAMPLES = 512
_MAX_TENSOR_VALUES = 2**23


class _Result(NamedTuple):
    outputs: list[Array]
    channel_means: LayerArrays
    bias_corrections: LayerArrays


def fake_quantize(x: Array, grid: Grid) -> Array:
    """Returns `x` rounded and clipped as `grid` would, as floats."""
    """Rounds and clips `x` in floats. Ties go to even, unlike in `Grid.quantize`.

    This affects only bias corrections and error estimates, but another rule would change exported biases.
    """
    zero_point = np.asarray(grid.zero_point, np.float32)
    return (x / grid.scale).round().clip(grid.low - zero_point, grid.high - zero_point) * grid.scale


def compute_mean_shrinkage(row_count: int) -> float:
    """Returns the weight to give to the mean of `row_count` rows. A small sample's mean has high variance."""
    return row_count / (row_count + 8)


def compute_bias_correction(y: Array, expected_mean: Array) -> Array:
    """Returns the addend that moves the mean of each channel of `y` to `expected_mean`."""
    rows = y.reshape(-1, y.shape[-1])
    return (expected_mean - rows.mean(0)) * compute_mean_shrinkage(len(rows))


class Simulation:
    """Runs a float graph on evenly spaced calibration samples, with selected layers rounded and clipped.

    The selection is an argument of one compiled function. `grids` holds the quantization parameters of each
    computed float tensor, by index.

    Attributes:
        samples: The samples in use, for each input.
        float_filters: The filter of each weighted layer.
        output_indices: The tensors on which the error is measured, one for each output.
    """

    def __init__(self, graph: Graph, grids: Mapping[int, Grid], samples: Sequence[np.ndarray]) -> None:
        self.graph = graph
        self.grids = dict(grids)
        self.weighted_nodes = {node.outputs[0]: node for node in graph.nodes if node.op in WEIGHTED_OPERATORS}
        largest_size = max(math.prod(graph.tensors[index].shape) for index in grids)
        sample_count = max(min(len(samples[0]), _MAX_SAMPLES, _MAX_TENSOR_VALUES // largest_size), 1)
        rows = np.linspace(0, len(samples[0]) - 1, sample_count).astype(int)
        self.samples = [jnp.asarray(x[rows]) for x in samples]
        # An index has no squared error, so the error is measured on the scores that it is selected from.
        scores = {node.outputs[0]: get_input_index(node) for node in graph.nodes if node.op in ("argmax", "argmin")}
        self.output_indices = [scores.get(index, index) for index in graph.outputs]
        self._evaluate_compiled = jax.jit(self._evaluate_graph)
        self.float_filters: LayerArrays = {
            index: dequantize_constant(graph.tensors[get_input_index(node, 1)])
            for index, node in self.weighted_nodes.items()
        }
        zero_means: LayerArrays = {
            index: np.zeros(graph.tensors[index].shape[-1], np.float32) for index in self.weighted_nodes
        }
        self._float_result = self._simulate_layers((), {}, zero_means)

    @property
    def float_outputs(self) -> list[Array]:
        """The float value of each tensor in `output_indices`."""
        return self._float_result.outputs

    def evaluate_floats(self) -> dict[int, np.ndarray]:
        """Returns the float value of each tensor in `grids`, by index."""

        @jax.jit
        def evaluate(samples: list[jax.Array]) -> LayerArrays:
            values = evaluate_float_graph(self.graph, samples)
            return {index: values[index] for index in self.grids}

        return jax.device_get(evaluate(self.samples))

    def quantize_filters(self, filter_bits: Mapping[int, int], fitted: LayerArrays) -> LayerArrays:
        """Returns the dequantized filter of each layer in `filter_bits`. `fitted` replaces float filters."""
        float_filters = self.float_filters | fitted

        def quantize_filter(index: int, weights: Array) -> Array:
            node = self.weighted_nodes[index]
            bits = filter_bits[index]
            input_grid = self.grids[get_input_index(node)]
            axis = WEIGHTED_OPERATORS[node.op].channel_axis
            per_channel = has_channel_scales(node.op, input_grid.bits, bits)
            return quantize_weights(weights, input_grid, None, bits=bits, axis=axis, per_channel=per_channel).real

        @jax.jit
        def quantize_all(filters: LayerArrays) -> LayerArrays:
            return {index: quantize_filter(index, weights) for index, weights in filters.items()}

        return quantize_all({index: float_filters[index] for index in filter_bits})

    def compute_bias_corrections(self, filters: LayerArrays, means: LayerArrays) -> LayerArrays:
        """Returns the addend of each bias that restores the layer's mean, once earlier layers are corrected.

        The mean to restore is that in `means`, or else the float graph's.
        """
        return self._simulate_layers(self.grids, filters, self._float_result.channel_means | means).bias_corrections

    def simulate_layer(self, index: int, filters: LayerArrays) -> list[Array]:
        """Returns the outputs when only the layer `index` is quantized, with its filter from `filters` if any."""
        own_filter = {index: filters[index]} if index in filters else {}
        return self._simulate_layers([index], own_filter, self._float_result.channel_means).outputs

    def measure_error(self, index: int, filters: LayerArrays) -> float:
        """Returns the squared error of the outputs over their power, when only the layer `index` is quantized."""
        errors = []
        for output, float_output in zip(self.simulate_layer(index, filters), self.float_outputs, strict=True):
            actual = np.asarray(output, np.float64)
            expected = np.asarray(float_output, np.float64)
            errors.append(np.square(actual - expected).sum() / max(np.square(expected).sum(), 1e-30))
        return float(np.mean(errors))

    def _simulate_layers(self, indices: Collection[int], filters: LayerArrays, expected_means: LayerArrays) -> _Result:
        is_quantized = {index: index in indices for index in self.grids}
        result = self._evaluate_compiled(self.samples, is_quantized, self.float_filters | filters, expected_means)
        return jax.device_get(result)

    def _evaluate_graph(
        self, samples: list[Array], is_quantized: LayerArrays, filters: LayerArrays, expected_means: LayerArrays
    ) -> _Result:
        means: LayerArrays = {}
        corrections: LayerArrays = {}

        def quantize_if_selected(index: int, x: Array) -> Array:
            if index not in self.grids:
                return x
            return jnp.where(is_quantized[index], fake_quantize(x, self.grids[index]), x)

        def evaluate_layer(node: Node, compute: NodeFunction, operands: list[Array]) -> Array:
            index = node.outputs[0]
            if node.op not in WEIGHTED_OPERATORS:
                return quantize_if_selected(index, compute(*operands))
            x, _, bias = operands
            y = compute(x, filters[index], bias, activation=None)
            means[index] = y.reshape(-1, y.shape[-1]).mean(0)
            corrections[index] = compute_bias_correction(y, expected_means[index]) * is_quantized[index]
            activated = apply_activation(y + corrections[index], node.attributes.get("activation"))
            return quantize_if_selected(index, activated)

        inputs = list(map(quantize_if_selected, self.graph.inputs, samples))
        values = evaluate_float_graph(self.graph, inputs, evaluate_layer)
        return _Result([values[index] for index in self.output_indices], means, corrections)
