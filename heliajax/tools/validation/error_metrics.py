"""Measures the error of a model's outputs against a reference."""

import math
from dataclasses import dataclass

import numpy as np

from heliajax.errors import HeliajaxError
from heliajax.graph import Graph
from heliajax.tools.validation.classification import get_output_qparams
from heliajax.tools.validation.metrics import MAX_EXAMPLES, MetricAccumulator, MetricKey, compute_mean, sum_exactly

LAST_BIN = 16
"""The histogram's last bin counts the errors of this many LSBs and more."""


@dataclass(frozen=True)
class Deviation:
    """The errors of one output against one reference. Errors are absolute, in real units.

    Attributes:
        output: The index of the output.
        differing_values: The number of values that are unequal or, against real values, more than half an LSB away.
        max_steps: `max_error` in LSBs, that is, divided by the output's scale.
        snr_db: The ratio of the reference's power to the error's, against real values.
        histogram: The number of values whose error rounds to 0, 1, 2... LSBs.
        first_differing: The indices of the first samples with a differing value.
    """

    output: int
    values: int
    differing_values: int
    differing_samples: int
    max_error: float
    mean_error: float
    rms_error: float
    max_steps: float
    snr_db: float | None
    histogram: list[int]
    first_differing: list[int]


class ErrorMetrics:
    """Measures one output against one reference.

    Errors are summed within each sample and then exactly across samples, so batching does not affect the result.

    Args:
        is_expected: Whether the reference holds this model's expected outputs. A float output must then be equal.
    """

    def __init__(self, graph: Graph, output_index: int, reference_index: int, is_expected: bool) -> None:
        self._output_index = output_index
        self._key: MetricKey = ("output", reference_index, output_index)
        self._tensor = graph.tensors[graph.outputs[output_index]]
        qparams = get_output_qparams(graph, output_index)
        self._scale = float(qparams.scale) if qparams else 1.0
        self._requires_equality = is_expected and self._tensor.grid is None

    def accumulate_errors(
        self, metrics: MetricAccumulator, start_index: int, actual: np.ndarray, expected: np.ndarray
    ) -> None:
        """Adds the errors of the batch that starts at sample `start_index`."""
        key = self._key
        actual = actual.reshape(len(actual), -1)
        expected = expected.reshape(len(actual), -1)
        if expected.dtype.kind == "f":
            self._require_finite(start_index, actual, expected)
            row_indices = np.arange(len(actual))
            errors = expected.astype(np.float64)
            metrics.sums[*key, "signal_energy"] = sum_exactly(np.square(errors).sum(1))
            errors -= np.asarray(self._tensor.dequantize(actual))
        else:
            # Equal rows add no error, and are usually the majority.
            row_indices = np.flatnonzero((actual != expected).any(1))
            errors = (expected[row_indices].astype(np.float64) - actual[row_indices]) * self._scale
        np.abs(errors, out=errors)

        # Ties round down: a real value halfway between two quantized values agrees with both.
        bin_indices = np.minimum(np.ceil(errors / self._scale - 0.5), LAST_BIN).astype(np.uint8)
        is_differing = errors > 0 if self._requires_equality else bin_indices > 0
        differing_samples = start_index + row_indices[is_differing.any(1)]

        metrics.sums[*key, "values"] = actual.size
        metrics.sums[*key, "differing_values"] = int(np.count_nonzero(is_differing))
        metrics.sums[*key, "differing_samples"] = len(differing_samples)
        metrics.sums[*key, "absolute_error"] = sum_exactly(errors.sum(1))
        metrics.sums[*key, "error_energy"] = sum_exactly(np.square(errors).sum(1))
        for bin_index, count in enumerate(np.bincount(bin_indices.ravel()).tolist()[1:], start=1):
            metrics.sums[*key, "bin", bin_index] = count
        metrics.maxima[key] = float(errors.max(initial=0))
        metrics.examples[key] = differing_samples[:MAX_EXAMPLES].tolist()

    def _require_finite(self, start_index: int, actual: np.ndarray, expected: np.ndarray) -> None:
        is_finite = (np.isfinite(expected) & np.isfinite(actual)).all(1)
        if not is_finite.all():
            sample_index = start_index + is_finite.argmin()
            raise HeliajaxError(f"output_{self._output_index} of sample {sample_index} is not finite")

    def summarize_errors(self, metrics: MetricAccumulator) -> Deviation:
        """Returns the errors of all accumulated samples."""
        key = self._key
        value_count = metrics.sums[*key, "values"]
        signal_energy = metrics.sums[*key, "signal_energy"]
        error_energy = metrics.sums[*key, "error_energy"]
        snr_db = None
        if signal_energy and error_energy:
            snr_db = 10 * (math.log10(signal_energy) - math.log10(error_energy))
        error_bins = [metrics.sums[*key, "bin", bin_index] for bin_index in range(1, LAST_BIN + 1)]
        return Deviation(
            output=self._output_index,
            values=value_count,
            differing_values=metrics.sums[*key, "differing_values"],
            differing_samples=metrics.sums[*key, "differing_samples"],
            max_error=metrics.maxima[key],
            mean_error=compute_mean(metrics.sums[*key, "absolute_error"], value_count),
            rms_error=math.sqrt(compute_mean(error_energy, value_count)),
            max_steps=metrics.maxima[key] / self._scale,
            snr_db=snr_db,
            histogram=[value_count - sum(error_bins), *error_bins],
            first_differing=metrics.examples[key],
        )
