"""Computes the metrics of each batch of a validation, and summarizes their total."""

from collections.abc import Sequence

import numpy as np

from heliajax.errors import prefix_errors
from heliajax.runtime.datasets import Batch
from heliajax.runtime.model import Model
from heliajax.runtime.runner import Runner
from heliajax.tools.validation import classification
from heliajax.tools.validation.classification import ClassPredictor, compute_macro_average
from heliajax.tools.validation.error_metrics import ErrorMetrics
from heliajax.tools.validation.metrics import MAX_EXAMPLES, MetricAccumulator, MetricKey
from heliajax.tools.validation.references import Reference
from heliajax.tools.validation.result import Comparison, Validation
from heliajax.tools.validation.saturation import SaturationMeter, count_values_at_bounds

_SATURATION_BATCH_SIZE = 256


class Scorer:
    """Runs a model and its references, and measures accuracy, errors and saturation.

    Args:
        total_count: The number of samples, or `None` if it is not known in advance.

    Attributes:
        is_sequential: Whether state carries between batches, so that they must be scored in order on one process.
    """

    def __init__(
        self,
        model: Model,
        references: Sequence[Reference],
        predictor: ClassPredictor,
        *,
        total_count: int | None,
        top_k: int | None,
        saturation_samples: int,
        stream: bool,
    ) -> None:
        self._model = model
        self._references = references
        self._total_count = total_count
        self._scores_index = predictor.output_index
        self._top_k = top_k
        self._predictor = predictor
        self._error_metrics = {
            (reference_index, index): ErrorMetrics(model.graph, index, reference_index, reference.kind == "given")
            for reference_index, reference in enumerate(references)
            for index in reference.output_indices
        }
        self._saturation_meter = SaturationMeter(model.graph, saturation_samples)
        # Each entry is the levels and then the inputs of samples that wait for the saturation meter.
        self._pending_samples: list[tuple[np.ndarray, ...]] = []
        self._runner = Runner(model, stream, count_values_at_bounds if saturation_samples else None)
        self.is_sequential = self._runner.sequential or any(reference.is_sequential for reference in references)

    def score_batch(self, batch: Batch) -> MetricAccumulator:
        """Returns the metrics of one batch."""
        metrics = MetricAccumulator()
        metrics.sums["samples",] = batch.count
        labels = None
        if "labels" in batch.arrays:
            labels = self._predictor.decode_labels(batch.arrays["labels"], batch.start)
        outputs = [np.asarray(output) for output in self._run_model(batch, metrics)]
        predictions = self._predictor.predict_classes(outputs[self._scores_index])

        def count_mismatches(key: MetricKey, first: np.ndarray, second: np.ndarray) -> None:
            is_mismatch = first != second
            sample_indices = batch.start + np.flatnonzero(is_mismatch.any(1))
            metrics.sums[key] = int(np.count_nonzero(is_mismatch))
            metrics.examples[key] = sample_indices[:MAX_EXAMPLES].tolist()

        if labels is not None:
            classification.accumulate_confusion(metrics, labels, predictions)
            count_mismatches(("incorrect",), labels, predictions)
            if self._top_k:
                metrics.sums["top_k",] = self._predictor.count_top_k(self._top_k, outputs[self._scores_index], labels)

        for reference_index, reference in enumerate(self._references):
            for index, expected in zip(reference.output_indices, reference.compute_outputs(batch), strict=True):
                error_metrics = self._error_metrics[reference_index, index]
                with prefix_errors(reference.name):
                    error_metrics.accumulate_errors(metrics, batch.start, outputs[index], expected)
                if index == self._scores_index:
                    reference_predictions = self._predictor.predict_classes(expected)
                    count_mismatches(("changed", reference_index), predictions, reference_predictions)
                    if labels is not None:
                        count_mismatches(("incorrect", reference_index), labels, reference_predictions)
        return metrics

    def _run_model(self, batch: Batch, metrics: MetricAccumulator) -> Sequence[object]:
        """Returns the outputs. Samples selected for the saturation meter are queued until they fill a batch."""
        is_selected, levels = self._saturation_meter.select_samples(batch.start, batch.count, self._total_count)
        if levels.size and (self._runner.sequential or is_selected.all()):
            outputs, bound_counts = self._runner.run_with_probe(batch.inputs)
            self._saturation_meter.accumulate_counts(metrics, levels, bound_counts[is_selected])
            return outputs
        if levels.size:
            selected_inputs = [array[is_selected] for array in batch.inputs]
            self._pending_samples.append((levels, *selected_inputs))
        pending_count = sum(len(entry[0]) for entry in self._pending_samples)
        if pending_count >= _SATURATION_BATCH_SIZE:
            metrics.merge(self.score_pending_samples())
        return self._runner(batch.inputs)

    def score_pending_samples(self) -> MetricAccumulator:
        """Returns the saturation counts of the queued samples, and empties the queue."""
        metrics = MetricAccumulator()
        if not self._pending_samples:
            return metrics
        levels, *inputs = map(np.concatenate, zip(*self._pending_samples, strict=True))
        self._pending_samples.clear()
        if len(levels) == 1:
            # A batch of one would compile a separate program.
            inputs = [array.repeat(2, axis=0) for array in inputs]
        _, bound_counts = self._runner.run_with_probe(inputs)
        self._saturation_meter.accumulate_counts(metrics, levels, bound_counts[: len(levels)])
        return metrics

    def summarize_metrics(self, metrics: MetricAccumulator, class_names: Sequence[str]) -> Validation:
        """Returns the measurements for the total of all batches, with no checks applied."""
        sample_count = metrics.sums["samples",]
        prediction_count = sample_count * self._predictor.predictions_per_sample
        correct_count = accuracy = top_k_accuracy = confusion = None
        class_scores = []
        if ("incorrect",) in metrics.sums:
            correct_count = prediction_count - metrics.sums["incorrect",]
            accuracy = correct_count / prediction_count
            class_scores = classification.compute_class_scores(metrics, self._predictor, class_names)
            confusion = classification.build_confusion_matrix(metrics, len(class_scores))
        if self._top_k:
            top_k_accuracy = metrics.sums["top_k",] / prediction_count
        comparisons = [
            self._summarize_comparison(metrics, reference_index, prediction_count)
            for reference_index in range(len(self._references))
        ]
        saturation_sample_count, saturation = self._saturation_meter.summarize_saturation(metrics, sample_count)
        return Validation(
            target=self._model.target,
            samples=sample_count,
            decisions=prediction_count,
            accuracy=accuracy,
            correct=correct_count,
            top_k=self._top_k,
            top_k_accuracy=top_k_accuracy,
            macro_f1=compute_macro_average(score.f1 for score in class_scores),
            mean_iou=compute_macro_average(score.iou for score in class_scores),
            classes=class_scores,
            confusion=confusion,
            first_wrong=metrics.examples.get(("incorrect",), []),
            comparisons=comparisons,
            saturation_samples=saturation_sample_count,
            saturation=saturation,
            state=self._runner.state_mode,
            defects=list(self._model.defects),
        )

    def _summarize_comparison(
        self, metrics: MetricAccumulator, reference_index: int, prediction_count: int
    ) -> Comparison:
        reference = self._references[reference_index]
        changed_count = metrics.sums.get(("changed", reference_index))
        incorrect_count = metrics.sums.get(("incorrect", reference_index))
        deviations = [
            self._error_metrics[reference_index, index].summarize_errors(metrics) for index in reference.output_indices
        ]
        return Comparison(
            name=reference.name,
            kind=reference.kind,
            decisions_changed=changed_count,
            changed=None if changed_count is None else changed_count / prediction_count,
            accuracy=None if incorrect_count is None else (prediction_count - incorrect_count) / prediction_count,
            first_changed=metrics.examples.get(("changed", reference_index), []),
            outputs=deviations,
        )
