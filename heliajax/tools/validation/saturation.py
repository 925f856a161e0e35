"""Measures how often each layer's quantized values are at qmin or qmax, on a subsample of the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.graph import Graph
from heliajax.graph.saturation import find_saturation_targets
from heliajax.quant.array_types import Array
from heliajax.tools.validation.metrics import MetricAccumulator

# 2**64 divided by the golden ratio. Multiplying by it spreads consecutive indices evenly (Fibonacci hashing).
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Saturation:
    """The saturation of one tensor.

    Attributes:
        low, high: The fractions of the values at qmin and at qmax.
        saturated: The fraction that was clipped. It excludes a bound that a float model has too: the real value 0
            or the limit of the layer's function.
    """

    name: str
    op: str
    low: float
    high: float
    saturated: float


def count_values_at_bounds(graph: Graph, contents: Mapping[int, Array]) -> jax.Array:
    """Returns the counts at qmin and at qmax of each measured tensor in one invocation, as one int32 vector."""
    counts = []
    for tensor_index, _, qparams, _ in find_saturation_targets(graph):
        for bound in (qparams.low, qparams.high):
            counts.append(jnp.sum(contents[tensor_index] == bound, dtype=np.int32))
    return jnp.array(counts, np.int32)


class SaturationMeter:
    """Measures saturation on at most about `max_samples` samples.

    A sample's level is the number of leading zeros in the hash of its index, so a fraction `2**-k` of all samples
    has level `k` or more. Counts are kept by level. The final subsample therefore depends only on the total number
    of samples, which a loader reveals at its end.
    """

    def __init__(self, graph: Graph, max_samples: int) -> None:
        self._graph = graph
        self._max_samples = max_samples
        self._layers = find_saturation_targets(graph)

    def _compute_min_level(self, sample_count: int) -> int:
        """Returns how often `sample_count` must be halved to leave `max_samples` or fewer."""
        return int((sample_count - 1) // self._max_samples).bit_length()

    def select_samples(self, start_index: int, count: int, total_count: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns a mask of the samples of a batch that can be in the final subsample, and their levels."""
        if not (self._max_samples and self._layers):
            return np.zeros(count, bool), np.zeros(0, int)
        min_level = self._compute_min_level(total_count or start_index + count)
        hashes = np.arange(start_index, start_index + count, dtype=np.uint64) * _HASH_MULTIPLIER
        is_selected = hashes <= np.uint64((2**64 - 1) >> min_level)
        # The top 53 bits convert to float64 exactly, so the exponent is their bit length.
        _, bit_lengths = np.frexp(hashes[is_selected] >> np.uint64(11))
        return is_selected, 53 - bit_lengths

    def accumulate_counts(self, metrics: MetricAccumulator, levels: np.ndarray, bound_counts: np.ndarray) -> None:
        """Adds the results of `count_values_at_bounds` for the selected samples."""
        for level in np.unique(levels).tolist():
            rows = bound_counts[levels == level]
            metrics.sums["saturation_samples", level] = len(rows)
            for column, count in enumerate(rows.sum(0, np.int64).tolist()):
                metrics.sums["at_bound", level, column] = count

    def summarize_saturation(self, metrics: MetricAccumulator, total_count: int) -> tuple[int, list[Saturation]]:
        """Returns the size of the subsample of `total_count` samples, and the saturation of each layer."""
        counts_by_level = metrics.select_sums("saturation_samples")
        levels = [level for (level,) in counts_by_level if level >= self._compute_min_level(total_count)]
        sample_count = sum(counts_by_level[level,] for level in levels)
        if not sample_count:
            return 0, []
        layers = []
        for layer_index, (tensor_index, op, _, (clips_low, clips_high)) in enumerate(self._layers):
            value_count = max(sample_count * math.prod(self._graph.tensors[tensor_index].shape), 1)
            low_count = sum(metrics.sums["at_bound", level, 2 * layer_index] for level in levels)
            high_count = sum(metrics.sums["at_bound", level, 2 * layer_index + 1] for level in levels)
            saturated_count = low_count * clips_low + high_count * clips_high
            layer = Saturation(
                name=self._graph.names[tensor_index],
                op=op,
                low=low_count / value_count,
                high=high_count / value_count,
                saturated=saturated_count / value_count,
            )
            layers.append(layer)
        return sample_count, layers
