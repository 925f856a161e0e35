"""Generates and mutates candidate inputs for a graph."""

import math

import numpy as np

from heliajax.graph import Graph

# The device's 64-bit accumulators have 48 significant bits.
_MAX_ACCUMULATOR = 2**47 - 1


class InputGenerator:
    """Generates samples as rows of fractions of each input's range, in [0, 1]. A row concatenates all inputs.

    Attributes:
        rng: The source of all randomness.
        row_size: The number of values in one sample.
    """

    def __init__(self, graph: Graph, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self._graph = graph
        self._input_sizes = [math.prod(graph.tensors[index].shape) for index in graph.inputs]
        self.row_size = sum(self._input_sizes)
        zero_fractions = [self._compute_zero_fraction(index) for index in graph.inputs]
        self._zero_row = np.repeat(zero_fractions, self._input_sizes)

    def generate_extremes(self) -> np.ndarray:
        """Returns three rows: all minimum, all maximum, and a random mix of the two."""
        mixed_row = self.rng.integers(0, 2, self.row_size)
        return np.stack([np.zeros(self.row_size), np.ones(self.row_size), mixed_row])

    def generate_uniform(self, row_count: int) -> np.ndarray:
        """Returns uniformly distributed rows."""
        return self.rng.random((row_count, self.row_size))

    def generate_noise(self, row_count: int) -> np.ndarray:
        """Returns rows of piecewise-constant noise with a random run length, center and amplitude each.

        Trained networks often saturate on uniform noise, which hides rounding differences.
        """
        rng = self.rng
        per_row = (row_count, 1)
        # Half of the rows have runs of 1. In the others the run length is log-uniform.
        run_exponents = rng.random(per_row) * rng.integers(0, 2, per_row)
        run_lengths = (self.row_size**run_exponents).astype(int)
        run_indices = np.arange(self.row_size) // run_lengths
        noise = np.take_along_axis(self.generate_uniform(row_count), run_indices, axis=1) - 0.5
        centers = np.where(rng.random(per_row) < 0.5, self._zero_row, rng.random(per_row))
        amplitudes = 2.0 ** rng.integers(-6, 4, per_row)
        dither = (self.generate_uniform(row_count) - 0.5) / 128
        return (centers + amplitudes * noise + dither).clip(0, 1)

    def mutate_rows(self, parents: np.ndarray) -> np.ndarray:
        """Returns `parents` with a random offset added to a contiguous or scattered subset of each row."""
        rng = self.rng
        row_count = len(parents)
        per_row = (row_count, 1)
        mutated_fractions = (self.row_size + 1.0) ** -rng.random(per_row)
        positions = np.arange(self.row_size) / self.row_size
        contiguous_mask = (positions - rng.random(per_row)) % 1 < mutated_fractions
        use_contiguous = rng.random(per_row) < 0.5
        scattered_mask = self.generate_uniform(row_count) < mutated_fractions
        mask = np.where(use_contiguous, contiguous_mask, scattered_mask)

        use_independent_offsets = rng.random(per_row) < 0.7
        offsets = np.where(use_independent_offsets, self.generate_uniform(row_count), rng.random(per_row)) - 0.5
        amplitudes = 2.0 ** rng.integers(-5, 5, per_row)
        return (parents + mask * offsets * amplitudes).clip(0, 1)

    def decode_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        """Returns the samples of each input, `(len(rows), *shape)` in the input's type."""
        split_indices = np.cumsum(self._input_sizes)[:-1]
        inputs = []
        for index, fractions in zip(self._graph.inputs, np.split(rows, split_indices, axis=1), strict=True):
            tensor = self._graph.tensors[index]
            if tensor.dtype.kind == "f":
                values = self._decode_floats(index, fractions)
            else:
                values = _decode_integers(tensor.dtype, fractions)
            inputs.append(values.astype(tensor.dtype).reshape(len(rows), *tensor.shape))
        return inputs

    def _compute_zero_fraction(self, index: int) -> float:
        """Returns the fraction that represents the real value 0 in tensor `index`."""
        qparams = self._graph.tensors[index].grid
        if qparams is None:
            return 0.5
        return (int(qparams.zero_point) - qparams.low) / (qparams.high - qparams.low)

    def _decode_floats(self, index: int, fractions: np.ndarray) -> np.ndarray:
        graph = self._graph
        quantizer = next((node for node in graph.nodes if node.op == "quantize" and index in node.inputs), None)
        qparams = graph.tensors[quantizer.outputs[0]].grid if quantizer else None
        if qparams is None:
            return 16 * fractions - 8
        # Multiples of half an LSB, so that every other value is a tie, up to 2 LSB past either end of the range.
        qvalues = qparams.low - 2 + fractions * (qparams.high - qparams.low + 4)
        half_lsb_values = np.rint(2 * qvalues) / 2
        return (half_lsb_values - qparams.zero_point) * qparams.scale


def _decode_integers(dtype: np.dtype, fractions: np.ndarray) -> np.ndarray:
    if dtype.kind == "b":
        minimum, maximum = 0, 1
    else:
        minimum = max(np.iinfo(dtype).min, -_MAX_ACCUMULATOR - 1)
        maximum = min(np.iinfo(dtype).max, _MAX_ACCUMULATOR)
    values = np.floor(minimum + fractions * (maximum - minimum + 1))
    return np.minimum(values, maximum)
