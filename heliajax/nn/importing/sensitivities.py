"""The error and the flash size of each layer, and the weight widths that fit a flash budget."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliajax.errors import require
from heliajax.graph import Graph
from heliajax.graph.float_operators import FLOAT_OPERATORS
from heliajax.nn.export_passes import build_model
from heliajax.nn.importing.bit_widths import INT4_OPERATORS
from heliajax.nn.importing.float_import import CalibratedGraph, InputRange
from heliajax.nn.importing.int4_fitting import FittedLayers, fit_int4_layers
from heliajax.nn.importing.onnx_source import ChannelsLast
from heliajax.nn.importing.selection import PerLayer
from heliajax.nn.importing.sources import CalibrationData, FloatSource
from heliajax.quant import Target
from heliajax.quant.target import DEFAULT_TARGET

_MAX_KNAPSACK_UNITS = 2**16


class Row(NamedTuple):
    """One layer's entry. An error is the outputs' squared error over their power, with all other layers in float.

    Attributes:
        name: The layer's name.
        op: The layer's operator, or `"input"`.
        error: The error with 8-bit weights, or of a layer without weights.
        error_4: The error with 4-bit weights; `None` if the device has none for this layer.
        bytes_saved: How much smaller the `.tflite` file is with 4-bit weights.
    """

    name: str
    op: str
    error: float
    error_4: float | None = None
    bytes_saved: int = 0


class Sensitivity:
    """The table that `sensitivity` returns. Print it, or iterate over its rows.

    Args:
        calibrated: The float graph with its ranges, which `sensitivity` prepares.

    Attributes:
        rows: A row for each input and for each layer that rounds, with the fields `name`, `op`, `error`,
            `error_4` and `bytes_saved`.
        size: The size of the `.tflite` file with 8-bit weights, in bytes.
    """

    def __init__(self, calibrated: CalibratedGraph) -> None:
        graph = calibrated.graph
        simulation = calibrated.simulation
        int4_widths = {
            graph.get_node_name(node): 4
            for node in graph.nodes
            if node.op in INT4_OPERATORS and calibrated.tensor_bits[node.outputs[0]] == 8
        }
        self._target = calibrated.target
        int8_bits = calibrated.resolve_filter_bits(8)
        int4_bits = calibrated.resolve_filter_bits(int4_widths)
        self._int8_graph = calibrated.build_network(int8_bits, FittedLayers({}, {})).captured()
        self._int4_graph = calibrated.build_network(int4_bits, FittedLayers({}, {})).captured()
        self.size = self.size_with(())
        int8_filters = simulation.quantize_filters(int8_bits, {})
        fitted = fit_int4_layers(simulation, int4_bits, is_isolated=True)
        int4_filters = simulation.quantize_filters(int4_bits, fitted.filters)
        self.rows = [Row(graph.names[index], "input", simulation.measure_error(index, {})) for index in graph.inputs]
        for node in graph.nodes:
            index = node.outputs[0]
            name = graph.get_node_name(node)
            if FLOAT_OPERATORS[node.op].category != "requantizing" and index not in calibrated.bounds:
                continue
            row = Row(name, node.op, simulation.measure_error(index, int8_filters))
            if name in int4_widths:
                bytes_saved = self.size - self.size_with([name])
                row = row._replace(error_4=simulation.measure_error(index, int4_filters), bytes_saved=bytes_saved)
            self.rows.append(row)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __str__(self) -> str:
        lines = [f"{'error':>9} {'at 4 bits':>9} {'bytes saved':>11}  {'operator':<18} layer"]
        for row in self.rows:
            int4_columns = "" if row.error_4 is None else f"{row.error_4:9.2e} {row.bytes_saved:11,}"
            lines.append(f"{row.error:9.2e} {int4_columns:<21}  {row.op:<18} {row.name}")
        return "\n".join([*lines, f"The file has {self.size:,} bytes with 8-bit weights."])

    def size_with(self, narrow: Collection[str]) -> int:
        """Computes the size of the `.tflite` file for one choice of weight widths.

        Args:
            narrow: The full names of the layers that get 4-bit weights. Other names have no effect.

        Returns:
            The size in bytes.
        """
        graph = _substitute_weights(self._int8_graph, self._int4_graph, narrow)
        return len(build_model(graph, self._target).to_bytes())


def _substitute_weights(graph: Graph, donor: Graph, names: Collection[str]) -> Graph:
    """Returns `graph` with the filters and biases that the layers `names` have in `donor`."""
    donor_nodes = {donor.get_node_name(node): node for node in donor.nodes}
    offset = len(graph.tensors)
    nodes = []
    for node in graph.nodes:
        name = graph.get_node_name(node)
        if name in names:
            weight_indices = (offset + index for index in donor_nodes[name].inputs[1:] if index is not None)
            node = replace(node, inputs=(node.inputs[0], *weight_indices))
        nodes.append(node)
    return replace(graph, tensors=graph.tensors + donor.tensors, nodes=tuple(nodes)).remove_dead_code()


def sensitivity(
    source: FloatSource,
    calibration: CalibrationData,
    *,
    bits: PerLayer = 8,
    input_range: InputRange = None,
    channels_last: ChannelsLast = False,
    fuse: bool = True,
    target: Target = DEFAULT_TARGET,
) -> Sensitivity:
    """Measures the error that each layer adds to a float network, and the bytes that 4-bit weights save.

    Errors are measured in float arithmetic, on at most 512 of the calibration samples, with the layer's weights
    and output quantized as in `from_float` and its bias corrected.

    Args:
        source: A float module, function or file, as for `from_float`.
        calibration: A float array of shape `(N, *sample_shape)` or an iterable of batches, as for `from_float`.
        bits: The width of activations, 8 or 16: one number, or a mapping from layer names.
        input_range: `(low, high)` or a `Grid` that fixes the scale of the inputs, or a list with one for each input.
        channels_last: The layout of an ONNX file's inputs and outputs, as for `from_float`.
        fuse: Whether LSTM and GRU scans and masks are fused, as for `from_float`.
        target: The build of the device library to match.

    Returns:
        A table with a row for each input and for each layer that rounds.

    Raises:
        HeliajaxError: `from_float` would reject the arguments.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
        >>> table = hj.nn.sensitivity(nnx.Linear(16, 16, rngs=nnx.Rngs(0)), x)
        >>> [row.op for row in table]
        ['input', 'fully_connected']
        >>> table.rows[1].error < table.rows[1].error_4
        True
    """
    return Sensitivity(CalibratedGraph.from_source(source, calibration, bits, input_range, target, channels_last, fuse))


def _solve_knapsack(rows: list[Row], required_bytes: int) -> list[str]:
    """Returns the layers with the least added error that together save `required_bytes`, or else all layers."""
    unit_bytes = math.ceil(required_bytes / _MAX_KNAPSACK_UNITS)
    required_units = math.ceil(required_bytes / unit_bytes)
    # `errors[n]` is the least error at which at least `n` units are saved.
    errors = np.append(0, np.full(required_units, np.inf))
    selections = []
    for row in rows:
        added_error = max((row.error_4 or 0) - row.error, 1e-30)
        remaining_units = np.maximum(np.arange(required_units + 1) - row.bytes_saved // unit_bytes, 0)
        errors_with_row = errors[remaining_units] + added_error
        selections.append(errors_with_row < errors)
        errors = np.minimum(errors, errors_with_row)
    if np.isinf(errors[required_units]):
        return [row.name for row in rows]
    names = []
    for row, is_selected in zip(reversed(rows), reversed(selections), strict=True):
        if is_selected[required_units]:
            names.append(row.name)
            required_units = max(required_units - row.bytes_saved // unit_bytes, 0)
    return names


def fit_flash(table: Sensitivity, budget: int) -> dict[str, int]:
    """Chooses the weight widths with the least error that fit a flash budget, assuming that layers' errors add up.

    Args:
        table: The result of `sensitivity`.
        budget: The maximum size of the whole `.tflite` file, in bytes.

    Returns:
        The `weight_bits` for `from_float`: 4 or 8 for each layer that the device has 4-bit weights for.

    Raises:
        HeliajaxError: An argument has another type, or even the smallest file exceeds `budget`. The message gives
            that file's size.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
        >>> table = hj.nn.sensitivity(nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0))), x)
        >>> hj.nn.fit_flash(table, table.size - 100)
        {'layers.0': 4}
    """
    table_type = type(table).__name__
    require(isinstance(table, Sensitivity), f"table is {table_type}; create it with heliajax.nn.sensitivity")
    require(isinstance(budget, int | np.integer), f"budget is {budget!r}; it must be an integer number of bytes")
    rows = [row for row in table if row.bytes_saved > 0]
    smallest_size = table.size_with([row.name for row in rows])
    require(smallest_size <= budget, f"budget is {budget:,} bytes, but the smallest file has {smallest_size:,}")
    names: list[str] = []
    required_bytes = 0
    # Buffers are aligned, so savings add up only to within a few bytes.
    while (excess_bytes := table.size_with(names) - budget) > 0:
        required_bytes += excess_bytes
        names = _solve_knapsack(rows, required_bytes)
    return {row.name: 4 if row.name in names else 8 for row in table if row.error_4 is not None}
