"""Fits the 4-bit layers of a float graph to its activations, one layer at a time."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from heliajax.graph import Node
from heliajax.graph.float_evaluation import NodeFunction, evaluate_float_graph
from heliajax.nn.importing.nodes import get_input_index
from heliajax.nn.importing.simulation import LayerArrays, Simulation, compute_bias_correction, fake_quantize
from heliajax.nn.importing.weight_solver import LayerCall, solve_filter
from heliajax.nn.weighted import has_channel_scales
from heliajax.ops.activation import apply_activation
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant.array_types import Array

# An error in an output that a ReLU clamps matters only if it lifts the output above 0.
_CLAMPED_IMPORTANCE = 0.02


class FittedLayers(NamedTuple):
    """The result of `fit_int4_layers`.

    Attributes:
        filters: Float filters that 4 bits hold exactly.
        means: The mean of each output channel before the activation that gives the least error after it.
    """

    filters: LayerArrays
    means: LayerArrays


def _compute_importance(node: Node, outputs: np.ndarray) -> np.ndarray:
    """Returns a factor on the squared error of each output: small where a fused ReLU makes the float output 0."""
    is_clamped = (outputs == 0) & (node.attributes.get("activation") in ("relu", "relu6"))
    return np.where(is_clamped, np.float32(_CLAMPED_IMPORTANCE), np.float32(1))


def _solve_calls(simulation: Simulation, calls: Sequence[LayerCall]) -> np.ndarray:
    node = calls[0].node
    filter = np.asarray(simulation.float_filters[node.outputs[0]])
    return solve_filter(filter, calls, per_channel=has_channel_scales(node.op, 8, 4))


def fit_int4_layers(
    simulation: Simulation, filter_bits: Mapping[int, int], *, is_isolated: bool = False
) -> FittedLayers:
    """Fits each layer to which `filter_bits` gives 4, on the inputs that the quantized layers before it compute.

    With `is_isolated`, and for a filter that several layers share, the inputs are the float graph's. A filter that
    an 8-bit layer shares is not fitted.
    """
    graph = simulation.graph
    fitted = FittedLayers({}, {})
    users: dict[tuple[str, int], list[int]] = defaultdict(list)
    for index, node in simulation.weighted_nodes.items():
        users[node.op, get_input_index(node, 1)].append(index)
    int4_users = [indices for indices in users.values() if all(filter_bits[index] == 4 for index in indices)]
    if not int4_users:
        return fitted
    float_values = simulation.evaluate_floats()

    def get_float_call(index: int) -> LayerCall:
        node = simulation.weighted_nodes[index]
        residuals = np.broadcast_to(np.float32(0), float_values[index].shape)
        return LayerCall(
            node, float_values[get_input_index(node)], residuals, _compute_importance(node, float_values[index])
        )

    sequential_indices = {indices[0] for indices in int4_users if len(indices) == 1 and not is_isolated}
    for indices in int4_users:
        if indices[0] not in sequential_indices:
            fitted.filters.update(dict.fromkeys(indices, _solve_calls(simulation, list(map(get_float_call, indices)))))
    if not sequential_indices:
        return fitted
    rounded_filters = simulation.quantize_filters(filter_bits, fitted.filters)

    def round_tensor(index: int, x: Array) -> Array:
        # A padding value near the limit of float32 overflows before it is clipped.
        with np.errstate(over="ignore"):
            return fake_quantize(np.asarray(x), simulation.grids[index]) if index in simulation.grids else x

    def evaluate_layer(node: Node, compute: NodeFunction, operands: list[Array]) -> Array:
        index = node.outputs[0]
        if node.op not in WEIGHTED_OPERATORS:
            return round_tensor(index, compute(*operands))
        x, float_filter, bias = operands
        compute_linear: NodeFunction = functools.partial(compute, activation=None)
        if node.op != "fully_connected":
            # A convolution is many primitives, each of which would be compiled separately.
            compute_linear = jax.jit(compute_linear)

        def apply_filter(x: Array, filter: Array) -> np.ndarray:
            return np.asarray(compute_linear(np.asarray(x), np.asarray(filter), bias))

        expected = apply_filter(float_values[get_input_index(node)], float_filter)
        importance = _compute_importance(node, float_values[index])
        if index in sequential_indices:
            call = LayerCall(node, np.asarray(x), expected - apply_filter(x, float_filter), importance)
            fitted.filters[index] = _solve_calls(simulation, [call])
        y = apply_filter(x, fitted.filters.get(index, rounded_filters[index]))
        row_axes = tuple(range(y.ndim - 1))
        mean_error = np.average((y - expected).astype(np.float64), row_axes, importance)
        fitted.means[index] = (y.mean(row_axes, np.float64) - mean_error).astype(np.float32)
        corrected = y + compute_bias_correction(y, fitted.means[index])
        return round_tensor(index, apply_activation(corrected, node.attributes.get("activation")))

    evaluate_float_graph(graph, list(map(round_tensor, graph.inputs, simulation.samples)), evaluate_layer)
    return fitted
