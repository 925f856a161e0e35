"""Chooses the range of each activation that gives the least squared error on the calibration data."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.graph import Graph, Node
from heliajax.graph.float_evaluation import evaluate_float_graph
from heliajax.graph.float_operators import run_float_lstm
from heliajax.graph.passes.pattern_matching import NUMPY_ACTIVATIONS
from heliajax.nn.importing.neutral_padding import find_neutral_pads
from heliajax.nn.importing.nodes import (
    Consumers,
    Producers,
    get_input_index,
    has_free_scale,
    index_consumers,
    index_producers,
    inherits_scale,
)
from heliajax.nn.probabilities import compute_min_logit_scale
from heliajax.quant.array_types import Array

type Bounds = tuple[float, float]

_BIN_COUNT = 4096
_MAX_CHUNK_VALUES = 2**22
_MAX_LOGIT_VALUES = 2**16
# The candidate bounds, as fractions of the extremes.
_CLIP_FRACTIONS = np.geomspace(1, 1 / 64, 120)
_VALUE_PRESERVING_OPERATORS = ("reshape", "transpose", "requantize")
_SOFTMAX_OPERATORS = ("softmax", "masked_softmax")

# The limits of the range of an LSTM's cell state. The lower one is the default of `nn.LSTM`.
_MIN_CELL_RANGE = 16
_MAX_CELL_RANGE = 1024

# int16 can spare one bit for values that the calibration data did not reach.
_INT16_HEADROOM = 2


class _Activations:
    """Iterates over `(tensor index, float values)` for the tensors `indices`, one chunk of samples at a time."""

    def __init__(self, graph: Graph, samples: Sequence[np.ndarray], indices: Sequence[int]) -> None:
        self.graph = graph
        self.samples = samples
        self.indices = indices
        self.sample_count = len(samples[0])
        values_per_sample = sum(math.prod(graph.tensors[index].shape) for index in indices)
        chunk_count = math.ceil(self.sample_count * values_per_sample / _MAX_CHUNK_VALUES)
        self.chunk_size = math.ceil(self.sample_count / chunk_count)
        # The value of a neutral pad takes no part in the range.
        unpadded = {node.outputs[0]: get_input_index(node) for node in find_neutral_pads(graph)}

        def evaluate_chunk(*inputs: jax.Array) -> dict:
            values = evaluate_float_graph(graph, inputs)
            return {index: values[unpadded.get(index, index)] for index in indices}

        self._evaluate_chunk = jax.jit(evaluate_chunk)

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, self.sample_count, self.chunk_size):
            # The last chunk repeats its last sample, so that one compilation serves all chunks.
            rows = np.arange(start, start + self.chunk_size)
            inputs = [x.take(rows, 0, mode="clip") for x in self.samples]
            for index, values in self._evaluate_chunk(*inputs).items():
                yield index, np.asarray(values)[: self.sample_count - start]


def _compute_int8_scale(low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    return np.maximum(high - low, 1e-30) / 255


def _get_activation(consumer: Node | None, extremes: Mapping[int, Bounds], index: int) -> Callable[..., np.ndarray]:
    """Returns the function after which the error of the tensor `index` is measured."""
    if consumer is None or consumer.op != "lookup_table":
        return NUMPY_ACTIVATIONS.get(consumer.op, np.asarray) if consumer else np.asarray
    points = np.linspace(*extremes[index], _BIN_COUNT + 1)
    values = jax.jit(consumer.attributes["function"])(points.astype(np.float32))
    saturated = np.nan_to_num(values).clip(*extremes[consumer.outputs[0]])
    return lambda x: np.interp(x, points, saturated)


def _search_histogram_bounds(
    counts: np.ndarray, extremes: Bounds, activation: Callable[..., np.ndarray]
) -> tuple[Bounds, float]:
    """Returns the best bounds for a histogram, and their error as measured after `activation`."""
    edges = np.linspace(*extremes, _BIN_COUNT + 1)
    centers = (edges[1:] + edges[:-1]) / 2
    slopes = np.diff(activation(edges)) / np.diff(edges)
    rounding_gain = (counts * np.square(slopes)).sum()
    lows, highs = (extreme * _CLIP_FRACTIONS[:, None] for extreme in extremes)
    low_clip_errors = np.square(activation(np.maximum(centers, lows)) - activation(centers)) @ counts
    high_clip_errors = np.square(activation(np.minimum(centers, highs)) - activation(centers)) @ counts
    # Uniform rounding noise has the variance scale**2 / 12.
    rounding_errors = rounding_gain * _compute_int8_scale(lows, highs.T) ** 2 / 12
    errors = low_clip_errors[:, None] + high_clip_errors + rounding_errors
    low_index, high_index = np.unravel_index(errors.argmin(), errors.shape)
    return (lows[low_index].item(), highs[high_index].item()), errors.min()


def _search_logit_bounds(logits: np.ndarray, extremes: Bounds, beta: float) -> Bounds:
    """Returns the best bounds for the rows `logits` of a softmax, in which masked elements are minus infinity.

    Clipping the largest logits would create ties.
    """

    def compute_softmax(x: np.ndarray) -> np.ndarray:
        powers = np.exp(beta * (x - x.max(-1, keepdims=True)))
        return powers / powers.sum(-1, keepdims=True)

    p = compute_softmax(logits)
    # The squared norm of the Jacobian, diag(p) - p p^T, summed over rows.
    rounding_gain = beta**2 * ((p**2).sum() - 2 * (p**3).sum() + np.square((p**2).sum(-1)).sum())
    lows = extremes[0] * _CLIP_FRACTIONS[::3]
    high = extremes[1]
    mask_addend = np.where(np.isfinite(logits), 0, -np.inf)
    clip_errors = [np.square(compute_softmax(np.maximum(logits, low) + mask_addend) - p).sum() for low in lows]
    rounding_errors = rounding_gain * _compute_int8_scale(lows, high) ** 2 / 12
    return float(lows[np.argmin(clip_errors + rounding_errors)]), high


def _find_sole_consumer(graph: Graph, consumers: Consumers, index: int) -> Node | None:
    """Returns the only node that computes with a tensor, or `None` if there are several or the tensor is an output."""
    if len(consumers[index]) != 1 or index in graph.outputs:
        return None
    (node,) = consumers[index]
    return _find_sole_consumer(graph, consumers, node.outputs[0]) if node.op in _VALUE_PRESERVING_OPERATORS else node


def _find_scale_source(graph: Graph, producers: Producers, index: int) -> int:
    """Returns the tensor from which the tensor `index` inherits its scale, which may be itself."""
    while (node := producers.get(index)) and inherits_scale(graph, node):
        index = get_input_index(node)
    return index


def _holds_softmax_rows(graph: Graph, producers: Producers, index: int, consumer: Node | None) -> bool:
    """Returns whether `consumer` is a softmax along the last axis of the tensor `index`."""
    if consumer is None or consumer.op not in _SOFTMAX_OPERATORS:
        return False
    source = get_input_index(consumer)
    while source != index and producers[source].op != "transpose":
        source = get_input_index(producers[source])
    return source == index and graph.tensors[index].shape[-1:] == graph.tensors[consumer.outputs[0]].shape[-1:]


def _mask_logits(graph: Graph, softmax: Node | None, logits: np.ndarray) -> np.ndarray:
    """Returns a batch of `logits` with minus infinity where `softmax` masks them."""
    if softmax is None or softmax.op != "masked_softmax":
        return logits
    shape = graph.tensors[softmax.outputs[0]].shape
    return np.where(graph.constants[get_input_index(softmax, 1)], logits.reshape(-1, *shape), -np.inf)


def _measure_extremes(activations: _Activations) -> dict[int, Bounds]:
    """Returns the minimum and the maximum of each tensor, extended to include 0."""
    extremes = dict.fromkeys(activations.indices, (0.0, 0.0))
    for index, values in activations:
        low = float(values.min())
        high = float(values.max())
        name = activations.graph.names[index]
        require(math.isfinite(high - low), f"{name} is NaN or infinity on the calibration data")
        extremes[index] = min(extremes[index][0], low), max(extremes[index][1], high)
    return extremes


def _search_clipped_bounds(
    activations: _Activations, extremes: Mapping[int, Bounds], sole_consumers: Mapping[int, Node | None]
) -> dict[int, Bounds]:
    """Returns the int8 bounds with the least error for each tensor in `sole_consumers`."""
    graph = activations.graph
    producers = index_producers(graph)
    logit_rows: dict[int, list[np.ndarray]] = {
        index: [] for index in sole_consumers if _holds_softmax_rows(graph, producers, index, sole_consumers[index])
    }
    histograms = {index: np.zeros(_BIN_COUNT) for index in sole_consumers if index not in logit_rows}
    unclipped_errors = dict.fromkeys(graph.inputs, 0.0)
    for index, values in activations:
        if index in logit_rows:
            values = _mask_logits(graph, sole_consumers[index], values)
            stride = math.ceil(values[0].size * activations.sample_count / _MAX_LOGIT_VALUES)
            logit_rows[index].append(values.reshape(-1, values.shape[-1])[::stride])
        elif index in histograms:
            low, high = extremes[index]
            # Zero is exact in every range.
            nonzero = values[values != 0]
            positions = (nonzero - np.float32(low)) * np.float32(_BIN_COUNT / (high - low))
            bins = positions.astype(np.intp).clip(0, _BIN_COUNT - 1)
            histograms[index] += np.bincount(bins, minlength=_BIN_COUNT)
            if index in unclipped_errors:
                scale = _compute_int8_scale(low, high)
                scaled = nonzero / scale
                unclipped_errors[index] += np.square((scaled - scaled.round()) * scale).sum()

    bounds = {}
    for index, consumer in sole_consumers.items():
        if consumer and index in logit_rows:
            logits = np.concatenate(logit_rows[index]).astype(np.float64)
            bounds[index] = _search_logit_bounds(logits, extremes[index], consumer.attributes.get("beta", 1.0))
        else:
            activation = _get_activation(consumer, extremes, index)
            best_bounds, error = _search_histogram_bounds(histograms[index], extremes[index], activation)
            # Pixels and sensor counts are already multiples of the scale of their full range.
            is_already_quantized = unclipped_errors.get(index, np.inf) < error / 2
            bounds[index] = extremes[index] if is_already_quantized else best_bounds
    return bounds


def _apply_operator_limits(graph: Graph, tensor_bits: Mapping[int, int], bounds: dict[int, Bounds]) -> None:
    """Adjusts `bounds` in place for the outputs of `rsqrt` and the inputs of softmax."""
    producers = index_producers(graph)
    for node in graph.nodes:
        if node.op == "rsqrt":
            # A constant row has a huge inverse root, which multiplies only zeros. No other exceeds that of one LSB.
            source = _find_scale_source(graph, producers, get_input_index(node))
            input_scale = bounds.get(source, (0, 1))[1] / 2**15
            output = node.outputs[0]
            bounds[output] = 0.0, min(bounds[output][1], max(input_scale, 1e-30) ** -0.5)
    for node in graph.nodes:
        if node.op in ("softmax", "log_softmax"):
            # An untrained network can have logits too small for the device. Widening them here saves a `requantize`.
            source = _find_scale_source(graph, producers, get_input_index(node))
            if source in bounds and tensor_bits[source] == 8:
                low, high = bounds[source]
                min_scale = compute_min_logit_scale(node.attributes.get("beta", 1.0))
                bounds[source] = low, max(high, low + 255 * min_scale)


def calibrate_bounds(graph: Graph, tensor_bits: Mapping[int, int], samples: Sequence[np.ndarray]) -> dict[int, Bounds]:
    """Returns the bounds of each input and of each tensor with a free scale, by tensor index."""
    producers = index_producers(graph)
    consumers = index_consumers(graph)
    indices = [*graph.inputs, *(node.outputs[0] for node in graph.nodes if has_free_scale(graph, node))]
    sole_consumers = {index: _find_sole_consumer(graph, consumers, index) for index in indices}
    activations = _Activations(graph, samples, indices)
    extremes = _measure_extremes(activations)
    bounds = dict(extremes)

    # Clipping an output could tie its largest values.
    output_sources = {_find_scale_source(graph, producers, index) for index in graph.outputs}
    clippable = {}
    for index, (low, high) in bounds.items():
        if tensor_bits[index] == 16:
            bounds[index] = low * _INT16_HEADROOM, high * _INT16_HEADROOM
        elif index not in output_sources and low < high:
            clippable[index] = sole_consumers[index]
    if clippable:
        bounds |= _search_clipped_bounds(activations, extremes, clippable)
    _apply_operator_limits(graph, tensor_bits, bounds)

    # A tensor that is only concatenated or padded takes the result's range, which avoids rounding it twice.
    neutral_pads = find_neutral_pads(graph)
    for index in reversed(indices):
        consumer = sole_consumers[index]
        if consumer is None or consumer.outputs[0] not in bounds:
            continue
        is_copied = consumer.op == "concatenate" or consumer in neutral_pads
        if is_copied and tensor_bits[consumer.outputs[0]] == tensor_bits[index]:
            bounds[index] = bounds[consumer.outputs[0]]
    return bounds


def _measure_cell_state(graph: Graph, node: Node, samples: Sequence[np.ndarray]) -> float:
    """Returns the largest magnitude of the cell state of the LSTM `node` on the calibration data."""
    kernel, recurrent_kernel, bias = (graph.constants[get_input_index(node, position)] for position in (1, 2, 3))

    def run_step(state: tuple[Array, Array], frame: Array) -> tuple[tuple[Array, Array], Array]:
        _, hidden, cell = run_float_lstm(
            frame[:, None], kernel, recurrent_kernel, bias, node.attributes["cell_clip"], state
        )
        return (hidden, cell), jnp.abs(cell).max()

    @jax.jit
    def measure_chunk(x: Array) -> Array:
        frames = x.reshape(-1, *x.shape[2:]).swapaxes(0, 1)
        zeros = jnp.zeros((frames.shape[1], len(recurrent_kernel)), np.float32)
        state: tuple[Array, Array] = (zeros, zeros)
        return jax.lax.scan(run_step, state, frames)[1].max()

    return max(float(measure_chunk(x)) for _, x in _Activations(graph, samples, [get_input_index(node)]))


def calibrate_cell_ranges(graph: Graph, samples: Sequence[np.ndarray]) -> Graph:
    """Returns `graph` with the attribute `cell_range` of `nn.LSTM` on each LSTM node."""

    def add_cell_range(node: Node) -> Node:
        # The cell state grows by less than 1 in each step.
        step_count = graph.tensors[node.outputs[0]].shape[1]
        limit = min(step_count, node.attributes["cell_clip"] or math.inf)
        if limit > _MIN_CELL_RANGE:
            limit = min(limit, _INT16_HEADROOM * _measure_cell_state(graph, node, samples))
        cell_range = 2 ** math.ceil(math.log2(np.clip(limit, _MIN_CELL_RANGE, _MAX_CELL_RANGE)))
        return replace(node, attributes={**node.attributes, "cell_range": cell_range})

    return replace(graph, nodes=tuple(add_cell_range(node) if node.op == "lstm" else node for node in graph.nodes))
