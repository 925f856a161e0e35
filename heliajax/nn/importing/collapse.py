"""Measures a quantized network against its float graph, and explains an output that has collapsed."""

import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from heliajax.graph import Graph, Node
from heliajax.nn.importing.channel_rescaling import DEAD_CHANNEL_RATIO, IMBALANCE_RATIO
from heliajax.nn.importing.conversion_report import ConversionReport, OutputReport, compute_snr_db
from heliajax.nn.importing.network import Network
from heliajax.nn.importing.nodes import index_producers, inherits_scale
from heliajax.nn.importing.simulation import LayerArrays, Simulation
from heliajax.ops import OPERATORS
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import QArray

# A channel that is 0 more often than this is a unit that rarely fires, whose few values may be arbitrarily small.
_MAX_ZERO_FRACTION = 0.9
_MAX_LISTED_RANGES = 8
# The simulated errors explain a measured one if their upper bound comes within this factor of it.
_SIMULATION_MARGIN = 4
_TIE_RATIO = 0.9
_LAYOUT_OPERATORS = ("reshape", "transpose", "concatenate", "requantize")


def _has_own_channel_magnitudes(graph: Graph, node: Node | None) -> bool:
    """Returns whether each channel may be another quantity, unlike the classes of a softmax or pooled features."""
    if node is None or node.op in WEIGHTED_OPERATORS:
        return True
    has_constant = any(
        tensor and tensor.constant and math.prod(tensor.shape) > 1 for tensor in graph.get_operands(node)
    )
    return node.op in ("add", "sub", "mul") and has_constant


def _label_quantities(graph: Graph, index: int) -> np.ndarray:
    """Returns labels from 0 in the shape of a tensor. Elements with one label are judged together."""
    producers = index_producers(graph)
    next_label = itertools.count()

    def label_tensor(index: int) -> np.ndarray:
        node = producers.get(index)
        shape = graph.tensors[index].shape
        if node and node.op in _LAYOUT_OPERATORS:
            operands = [label_tensor(operand) for operand in node.inputs if operand is not None]
            move_elements = OPERATORS[node.op].real
            assert move_elements is not None
            return np.asarray(move_elements(*operands, **node.attributes))
        label_count = shape[-1] if shape and _has_own_channel_magnitudes(graph, node) else 1
        labels = np.fromiter(next_label, np.int32, label_count)
        return np.broadcast_to(labels if shape else labels[0], shape)

    return label_tensor(index)


def _list_rounding_ancestors(graph: Graph, index: int) -> list[int]:
    """Returns the inputs and the outputs of the layers that round on which a tensor depends, in order of execution."""
    ancestors = {index}
    rounding_indices = []
    for node in reversed(graph.nodes):
        if node.outputs[0] in ancestors:
            ancestors.update(operand for operand in node.inputs if operand is not None)
            if not inherits_scale(graph, node):
                rounding_indices.append(node.outputs[0])
    return [*(index for index in graph.inputs if index in ancestors), *reversed(rounding_indices)]


class _OutputComparison:
    """The float values `expected` of the tensor `index` and the dequantized `actual`, both `(samples, *shape)`."""

    def __init__(self, graph: Graph, index: int, expected: np.ndarray, actual: np.ndarray) -> None:
        self.graph = graph
        self.index = index
        self.expected = expected
        self._power = np.square(expected, dtype=np.float64).mean(0)
        self.error_power = np.square(actual - expected, dtype=np.float64).mean(0)
        self.snr_db = float(compute_snr_db(self._power.mean(), self.error_power.mean()))
        # Only the order of the scores of an `argmax` matters, so their small channels do not.
        self.element_snr_db = self._measure_quantities() if index in graph.outputs else np.array(np.inf)
        self.worst_snr_db = min(self.snr_db, float(self.element_snr_db.min()))

    def _measure_quantities(self) -> np.ndarray:
        """Returns for each element the signal-to-noise ratio of its quantity."""
        labels = _label_quantities(self.graph, self.index)
        sizes = np.bincount(labels.ravel())

        def average(values: np.ndarray) -> np.ndarray:
            return np.bincount(labels.ravel(), np.ravel(values)) / sizes

        power = average(self._power)
        deviation = np.sqrt(average(self.expected.var(0, np.float64)))
        is_live = deviation > DEAD_CHANNEL_RATIO * np.abs(self.expected).max()
        is_live &= average((self.expected == 0).mean(0)) <= _MAX_ZERO_FRACTION
        # A channel that varies as much as the others is small only by chance, and is judged against their power.
        is_distinct = is_live & (deviation * IMBALANCE_RATIO < deviation.max())
        reference = np.where(is_distinct, power, np.maximum(power, np.median(power[is_live]) if is_live.any() else 0))
        return np.where(is_live, compute_snr_db(reference, average(self.error_power)), np.inf)[labels]

    def build_report(self) -> OutputReport:
        channel_count = np.atleast_1d(self._power).shape[-1]
        power, error = (np.reshape(x, (-1, channel_count)).sum(0) for x in (self._power, self.error_power))
        channel_snr_db = np.where(power > 0, compute_snr_db(power, error), np.nan)
        return OutputReport(self.graph.names[self.index], self.snr_db, tuple(channel_snr_db.tolist()))

    def select_collapsed(self, min_snr_db: float) -> np.ndarray:
        """Returns which elements are below `min_snr_db`: all, if only the output as a whole is."""
        is_collapsed = np.broadcast_to(self.element_snr_db < min_snr_db, self.expected.shape[1:])
        return is_collapsed if is_collapsed.any() else ~is_collapsed


def _describe_channels(is_selected: np.ndarray) -> str:
    """Names the selected elements by their indices on the axis that narrows them down most, such as `channels 0-2`."""
    is_selected = np.atleast_1d(is_selected)
    axes = range(is_selected.ndim)
    selections = {axis: is_selected.any(tuple(other for other in axes if other != axis)) for axis in reversed(axes)}
    axis = min(selections, key=lambda axis: selections[axis].mean())
    if selections[axis].all():
        return "all channels"
    indices = np.flatnonzero(selections[axis])
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(ranges) > _MAX_LISTED_RANGES:
        ranges[_MAX_LISTED_RANGES:] = ["..."]
    suffix = "" if axis == axes[-1] else f" of axis {axis}"
    return f"{'channels' if len(indices) > 1 else 'channel'} {', '.join(ranges)}{suffix}"


class Measurement:
    """Compares the integer outputs of a network with the float graph's, on the samples of its simulation.

    `filter_bits` and `fitted` are the arguments of `Simulation.quantize_filters` for the network's filters.
    """

    def __init__(
        self, simulation: Simulation, network: Network, filter_bits: Mapping[int, int], fitted: LayerArrays
    ) -> None:
        self.simulation = simulation
        self.graph = simulation.graph
        self.network = network
        self.filter_bits = filter_bits
        self.fitted = fitted
        indices = simulation.output_indices
        triples = zip(indices, simulation.float_outputs, self._compute_quantized(indices), strict=True)
        self.comparisons = [_OutputComparison(self.graph, index, np.asarray(x), y) for index, x, y in triples]
        self.worst_snr_db = min(comparison.worst_snr_db for comparison in self.comparisons)

    def build_report(self, rescaled_layers: tuple[str, ...]) -> ConversionReport:
        outputs = tuple(comparison.build_report() for comparison in self.comparisons)
        return ConversionReport(outputs, len(self.simulation.samples[0]), rescaled_layers)

    def describe_collapse(self, min_snr_db: float) -> str:
        """Returns the error message for the worst output, which is below `min_snr_db`."""
        comparison = min(self.comparisons, key=lambda comparison: comparison.worst_snr_db)
        is_collapsed = comparison.select_collapsed(min_snr_db)
        float_values = self.simulation.evaluate_floats()
        index, is_due_to_weights = self._find_cause(comparison, is_collapsed, float_values)
        node = index_producers(self.graph).get(index)
        layer = f"the {node.op} layer" if node else "the input"
        if is_due_to_weights:
            finding, remedy = self._explain_weights(index)
        else:
            finding, remedy = self._explain_range(index, node, float_values[index])
        return (
            f"the output {self.graph.names[comparison.index]!r} has a signal-to-noise ratio of"
            f" {comparison.worst_snr_db:.1f} dB in {_describe_channels(is_collapsed)}, below min_snr_db={min_snr_db:g}"
            f"\n  cause: {layer} {self.graph.names[index]!r}: {finding}"
            f"\n  remedy: {remedy}"
            "\n  to accept the result, lower min_snr_db or pass None"
        )

    def _compute_quantized(self, indices: Sequence[int]) -> list[np.ndarray]:
        """Returns the network's dequantized tensors `indices`, each as `(samples, *shape)`."""
        results = jax.device_get(self.network._compute_tensors(self.simulation.samples, indices))
        arrays = [np.asarray(y.grid.dequantize(y.codes) if isinstance(y, QArray) else y) for y in results]
        return [y.reshape(len(y), *self.graph.tensors[index].shape) for y, index in zip(arrays, indices, strict=True)]

    def _find_cause(
        self, comparison: _OutputComparison, is_collapsed: np.ndarray, float_values: Mapping[int, np.ndarray]
    ) -> tuple[int, bool]:
        """Returns the tensor whose layer adds the most error, and whether its weights add more than its range."""
        simulation = self.simulation
        position = self.comparisons.index(comparison)
        filters = simulation.quantize_filters(self.filter_bits, self.fitted)

        def simulate_error(index: int, filters: LayerArrays) -> float:
            difference = np.asarray(simulation.simulate_layer(index, filters)[position]) - comparison.expected
            return np.square(difference, dtype=np.float64).mean(0)[is_collapsed].sum()

        indices = _list_rounding_ancestors(self.graph, comparison.index)
        errors = {index: simulate_error(index, filters) for index in indices}
        max_error = max(errors.values())
        if max_error * len(indices) * _SIMULATION_MARGIN >= comparison.error_power[is_collapsed].sum():
            # The operands of a concatenation have its range, and so its error: the later layer is the cause.
            index = next(index for index in reversed(indices) if errors[index] >= _TIE_RATIO * max_error)
            return index, index in filters and 2 * simulate_error(index, {}) < errors[index]
        # The simulation does not round constant operands or the intermediate values of a kernel.
        relative_errors = [
            np.square(y - float_values[index], dtype=np.float64).sum()
            / max(np.square(float_values[index], dtype=np.float64).sum(), 1e-300)
            for index, y in zip(indices, self._compute_quantized(indices), strict=True)
        ]
        return indices[np.diff(relative_errors, prepend=0).argmax()], False

    def _explain_weights(self, index: int) -> tuple[str, str]:
        """Returns the finding and the remedy for a layer whose weights cause a collapse."""
        bits = self.filter_bits[index]
        finding = f"{bits} bits do not resolve its weights"
        if bits == 4:
            return finding, f"give it 8-bit weights, with {self.graph.names[index]!r}: 8 in weight_bits"
        return finding, "bring its input channels, and its output channels, to similar magnitudes in the source"

    def _explain_range(self, index: int, node: Node | None, values: np.ndarray) -> tuple[str, str]:
        """Returns the finding and the remedy for a tensor whose range causes a collapse."""
        grid = self.simulation.grids[index]
        finding = f"its values reach {np.abs(values).max():.3g} and share a scale of {grid.scale:.3g}"
        deviation = values.std(0, np.float64)
        is_unresolved = (deviation > 0) & (deviation < grid.scale)
        if is_unresolved.any():
            finding += f", which exceeds the standard deviation of {_describe_channels(is_unresolved)}"
        if node is None:
            remedy = "normalize each channel before the model, give the channels as separate inputs, or fix input_range"
        elif node.op == "lstm":
            return finding, "pass fuse=False: the device's LSTM saturates each term of a gate at 8"
        elif node.op == "concatenate":
            remedy = "return the operands of the concatenation as separate outputs, or give them similar magnitudes"
        else:
            remedy = "give its values and constants similar magnitudes in the source, or split it into several layers"
        return finding, remedy if grid.bits == 16 else f"{remedy}; or pass bits=16"
