"""Imports a float network as a trainable quantized module."""

import numbers
from collections.abc import Mapping
from typing import Self

import jax
import numpy as np
from flax import nnx

from heliajax.errors import HeliajaxError, require
from heliajax.graph import Node
from heliajax.graph.float_operators import FLOAT_OPERATORS
from heliajax.nn.basic import Quantize
from heliajax.nn.importing.bit_widths import assign_activation_bits, resolve_weight_bits
from heliajax.nn.importing.channel_rescaling import rescale_channels
from heliajax.nn.importing.collapse import Measurement
from heliajax.nn.importing.composite_layers import LayerFactory
from heliajax.nn.importing.int4_fitting import FittedLayers, fit_int4_layers
from heliajax.nn.importing.layers import WeightedLayer, create_range
from heliajax.nn.importing.network import ImportedLayer, Network
from heliajax.nn.importing.nodes import get_input_index
from heliajax.nn.importing.onnx_source import ChannelsLast
from heliajax.nn.importing.range_calibration import calibrate_bounds, calibrate_cell_ranges
from heliajax.nn.importing.selection import PerLayer
from heliajax.nn.importing.simulation import Simulation
from heliajax.nn.importing.sources import CalibrationData, FloatNetwork, FloatSource, read_float_network
from heliajax.nn.ranges import Range
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import Grid, Target
from heliajax.quant.target import DEFAULT_TARGET

type FixedRange = tuple[float, float] | Grid | None
type InputRange = FixedRange | list[FixedRange]

# Rescaling changes the meaning of intermediate tensors. So a result that `min_snr_db` accepts is replaced only if it
# is below this ratio, and rescaling gains at least this much.
_RESCALING_THRESHOLD_DB = 25
_MIN_RESCALING_GAIN_DB = 10


class CalibratedGraph:
    """A float graph with a bit width and a range for each activation."""

    def __init__(self, network: FloatNetwork, bits: PerLayer, input_range: InputRange, target: Target) -> None:
        self.network = network
        self.target = target
        self._bits = bits
        self._input_range = input_range
        graph = calibrate_cell_ranges(network.graph, network.samples)
        self.graph, self.tensor_bits = assign_activation_bits(graph, bits, network.locations)
        self.fixed_ranges = _resolve_input_ranges(input_range, self.graph.inputs)
        self.bounds = calibrate_bounds(self.graph, self.tensor_bits, network.samples)
        self.simulation = Simulation(self.graph, self._compute_grids(), network.samples)

    @classmethod
    def from_source(
        cls,
        source: FloatSource,
        calibration: CalibrationData,
        bits: PerLayer,
        input_range: InputRange,
        target: Target,
        channels_last: ChannelsLast = False,
        fuse: bool = True,
    ) -> Self:
        """Reads and calibrates a source. The arguments are those of `from_float`."""
        require(isinstance(target, Target), f"target is {target!r}; it must be a heliajax.Target")
        has_int16 = 16 in (bits.values() if isinstance(bits, Mapping) else [bits])
        network = read_float_network(
            source, calibration, int16_activations=has_int16, channels_last=channels_last, fuse=fuse
        )
        return cls(network, bits, input_range, target)

    def rescale_channels(self) -> "tuple[CalibratedGraph, tuple[str, ...]] | None":
        """Returns an equivalent graph with balanced channels and the layers that differ, or `None` if none would."""
        float_values = self.simulation.evaluate_floats()
        peaks = {index: np.abs(x).max(tuple(range(x.ndim - 1))) for index, x in float_values.items()}
        graph, names = rescale_channels(self.network.graph, peaks, self.tensor_bits)
        if not names:
            return None
        locations = {name: name for name in names} | self.network.locations
        network = self.network._replace(graph=graph, locations=locations)
        return CalibratedGraph(network, self._bits, self._input_range, self.target), names

    def _create_range(self, index: int) -> Range:
        if index in self.fixed_ranges:
            return Range(fixed=self.fixed_ranges[index])
        return create_range(*self.bounds[index], frozen=True)

    def _compute_grids(self) -> dict[int, Grid]:
        """Returns the quantization parameters of each computed float tensor, by index."""
        bits = self.tensor_bits
        grids = {index: jax.device_get(self._create_range(index).grid(bits[index])) for index in self.bounds}
        for node in self.graph.nodes:
            index = node.outputs[0]
            if index not in grids and self.graph.tensors[index].dtype.kind == "f":
                fixed_grids = FLOAT_OPERATORS[node.op].fixed_grids
                grids[index] = fixed_grids[bits[index]] if fixed_grids else grids[get_input_index(node)]
        return grids

    def resolve_filter_bits(self, weight_bits: PerLayer) -> dict[int, int]:
        """Returns the width of each weighted layer's filter, by the index of the layer's output."""
        requested = resolve_weight_bits(self.graph, weight_bits, self.tensor_bits.__getitem__)
        return {index: requested.get(self.graph.names[index], 8) for index in self.simulation.weighted_nodes}

    def quantize_and_measure(self, weight_bits: PerLayer) -> tuple[Network, Measurement]:
        """Returns the module with fitted weights of these widths, and its comparison with the float graph."""
        filter_bits = self.resolve_filter_bits(weight_bits)
        fitted = fit_int4_layers(self.simulation, filter_bits)
        network = self.build_network(filter_bits, fitted)
        return network, Measurement(self.simulation, network, filter_bits, fitted.filters)

    def build_network(self, filter_bits: Mapping[int, int], fitted: FittedLayers) -> Network:
        """Returns the module with these widths and with corrected biases. `fitted` replaces filters and means."""
        graph = self.graph
        filters = self.simulation.quantize_filters(filter_bits, fitted.filters)
        corrections = self.simulation.compute_bias_corrections(filters, fitted.means)
        shared_kernels: dict[tuple[str, int], nnx.Variable] = {}
        factory = LayerFactory(graph)

        def build_layer(node: Node) -> ImportedLayer:
            index = node.outputs[0]
            if node.op not in WEIGHTED_OPERATORS:
                output_range = self._create_range(index) if index in self.bounds else None
                return factory.create_layer(node, output_range, self.tensor_bits[index])
            layer = WeightedLayer(graph, node, self._create_range(index), filter_bits[index])
            assert layer.bias is not None, "a float graph gives every weighted layer a bias"
            layer.bias[...] = jax.device_put(np.asarray(layer.bias[...]) + corrections[index])
            if index in fitted.filters:
                channel_axis = WEIGHTED_OPERATORS[node.op].channel_axis
                layer.kernel[...] = jax.device_put(np.moveaxis(np.asarray(fitted.filters[index]), channel_axis, -1))
            layer.kernel = shared_kernels.setdefault((node.op, get_input_index(node, 1)), layer.kernel)
            return layer

        def build_quantizer(index: int) -> Quantize:
            quantizer = Quantize(bits=self.tensor_bits[index], target=self.target, range=self._create_range(index))
            quantizer.name = graph.names[index]
            return quantizer

        quantizers = [build_quantizer(index) for index in graph.inputs]
        layers = [build_layer(node) for node in graph.nodes]
        return Network(graph, quantizers, layers, self.target, self.network.output_tree, self.network.output_names)


def _resolve_input_ranges(input_range: InputRange, input_indices: tuple[int, ...]) -> dict[int, FixedRange]:
    """Returns the range of each input that `input_range` fixes, by tensor index."""
    input_count = len(input_indices)
    # A list of numbers is one `[low, high]`.
    is_per_input = isinstance(input_range, list) and not all(map(np.isscalar, input_range))
    entries: list = input_range if isinstance(input_range, list) and is_per_input else [input_range] * input_count
    require(len(entries) == input_count, f"input_range has {len(entries)} entries for {input_count} inputs")
    return {index: entry for index, entry in zip(input_indices, entries, strict=True) if entry is not None}


def from_float(
    source: FloatSource,
    calibration: CalibrationData,
    *,
    bits: PerLayer = 8,
    weight_bits: PerLayer = 8,
    input_range: InputRange = None,
    channels_last: ChannelsLast = False,
    fuse: bool = True,
    target: Target = DEFAULT_TARGET,
    min_snr_db: float | None = 10.0,
) -> Network:
    """Quantizes a float network. Convert the result as it is, or train it first.

    Batch norms, biases and activations are folded into the layers before them. Each range has the
    least squared error on the calibration data, and stays frozen until `unfreeze`. Each bias is
    corrected for the mean error of its layer, and 4-bit weights are chosen for the least error in
    their layer's output. The result is then measured against the source: print its `report`.

    Args:
        source: A float NNX module or one of its methods, a JAX function of batches, a Keras 3 model, or a float
            `.tflite`, `.keras` or `.onnx` file as a path or bytes. The source is not changed, and is read in
            inference mode.
        calibration: Typical float inputs, 2 GiB at most: an array of shape `(N, *sample_shape)`, or an iterable
            of such batches. For several inputs, each batch is a tuple, or a dictionary by input name.
        bits: The width of activations, 8 or 16: one number, or a mapping from layer names. A name may be the
            start of a path, or a pattern with `*`.
        weight_bits: The width of weights, 8 or 4, in the same forms as `bits`.
        input_range: `(low, high)` or a `Grid` that fixes the scale of the inputs, or a list with one such entry
            or `None` for each input.
        channels_last: For an ONNX file, whether to move axis 1 of the inputs and outputs to the end, or the names
            of those for which to do so. The calibration data then has that layout too.
        target: The build of the device library to match.
        fuse: Whether a scan of an LSTM or GRU cell becomes one layer, and a mask part of the softmax or the maximum
            after it. Otherwise every scan is unrolled, and a mask is an ordinary operand.
            `False` also turns off the rescaling of channels, which may add layers.
        min_snr_db: The lowest signal-to-noise ratio to accept for an output or an output channel on the
            calibration data, in dB. `None` accepts any result.

    Returns:
        A module in `eval()` mode that takes floats and returns `QArray`s.

    Raises:
        DTypeError: The calibration data is not float.
        HeliajaxError: The calibration data is empty, not finite or of the wrong shape; an option is invalid; the
            device cannot run some operations, which are listed with their source lines and alternatives; or the
            result is below `min_snr_db`, and the message names the layer, the channels and the remedy.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> source = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
        >>> net = hj.nn.from_float(source, x)
        >>> np.allclose(net(x).dequantize(), source(x), atol=0.05)
        True
    """
    is_number = isinstance(min_snr_db, numbers.Real) and not isinstance(min_snr_db, bool) and not np.isnan(min_snr_db)
    require(is_number or min_snr_db is None, f"min_snr_db is {min_snr_db!r}; it must be a number of decibels, or None")
    threshold_db = -np.inf if min_snr_db is None else float(min_snr_db)
    calibrated = CalibratedGraph.from_source(source, calibration, bits, input_range, target, channels_last, fuse)
    network, measurement = calibrated.quantize_and_measure(weight_bits)
    rescaled_names: tuple[str, ...] = ()
    snr_db = measurement.worst_snr_db
    may_rescale = fuse and snr_db < max(_RESCALING_THRESHOLD_DB, threshold_db)
    if may_rescale and (rescaling := calibrated.rescale_channels()):
        rescaled, names = rescaling
        other_network, other_measurement = rescaled.quantize_and_measure(weight_bits)
        other_snr_db = other_measurement.worst_snr_db
        if other_snr_db >= snr_db + _MIN_RESCALING_GAIN_DB or snr_db < threshold_db <= other_snr_db:
            network, measurement, rescaled_names = other_network, other_measurement, names
    if measurement.worst_snr_db < threshold_db:
        raise HeliajaxError(measurement.describe_collapse(threshold_db))
    network.report = measurement.build_report(rescaled_names)
    return network
