"""Predicts classes from a model's scores, and computes per-class metrics against labels."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.graph import Graph
from heliajax.quant import Grid
from heliajax.tools.validation.metrics import MetricAccumulator

MAX_CLASSES = 2**20
MAX_CONFUSION_CLASSES = 2**10
"""With more classes than this, a result has no confusion matrix."""


def get_output_qparams(graph: Graph, output_index: int) -> Grid | None:
    """Returns the quantization parameters of an output, or of the tensor that it is dequantized from."""
    tensor_index = graph.outputs[output_index]
    for node in graph.nodes:
        if node.op == "dequantize" and node.outputs == (tensor_index,) and node.inputs[0] is not None:
            return graph.tensors[node.inputs[0]].grid
    return graph.tensors[tensor_index].grid


def _is_probability(qparams: Grid | None) -> bool:
    """Returns whether `qparams` are those of a logistic output, with values from 0 to 1."""
    if qparams is None:
        return False
    max_value = float(qparams.scale) * (qparams.high - int(qparams.zero_point))
    # An int16 probability is symmetric, so only its scale identifies it.
    is_unsigned = qparams.zero_point == qparams.low or qparams.scale == 2.0**-15
    return bool(is_unsigned and max_value < 1.01)


class ClassPredictor:
    """Interprets one output of a model as class predictions.

    The prediction is the first maximum along the last axis. A single score predicts class 1 above 0.5 if it is a
    probability, and above 0 otherwise. An unquantized integer output holds the class itself.

    Attributes:
        output_index: The index of the output.
        class_count: The number of classes, or `None` if the output holds classes.
        predictions_per_sample: 1 for classification, more for segmentation.
    """

    def __init__(self, graph: Graph, output_index: int) -> None:
        output_count = len(graph.outputs)
        require(
            0 <= output_index < output_count,
            f"there is no output {output_index}; the model has {output_count}, counted from 0",
        )
        tensor = graph.tensors[graph.outputs[output_index]]
        value_count = math.prod(tensor.shape)
        require(value_count, f"output {output_index} has shape {tensor.shape}, and holds no values")
        self.output_index = output_index
        self._tensor = tensor
        self._holds_classes = tensor.grid is None and tensor.dtype.kind != "f"
        self._score_count = tensor.shape[-1] if tensor.shape and not self._holds_classes else 1
        self._threshold = 0.5 if _is_probability(get_output_qparams(graph, output_index)) else 0.0
        self.class_count = None if self._holds_classes else max(self._score_count, 2)
        self.predictions_per_sample = value_count // self._score_count

    def predict_classes(self, outputs: np.ndarray) -> np.ndarray:
        """Returns `(N, predictions_per_sample)` classes for `N` quantized or real `outputs`."""
        scores = outputs.reshape(len(outputs), self.predictions_per_sample, self._score_count)
        if self._score_count > 1:
            return scores.argmax(-1)
        if self._holds_classes:
            return scores[..., 0].astype(np.int64)
        real_scores = scores if scores.dtype.kind == "f" else np.asarray(self._tensor.dequantize(scores))
        return (real_scores[..., 0] > self._threshold).astype(np.int64)

    def decode_labels(self, labels: np.ndarray, start_index: int) -> np.ndarray:
        """Returns `(N, predictions_per_sample)` classes for `labels` that are class indices or one-hot rows.

        `start_index` is the index of the first sample, for error messages.
        """
        label_count = labels.shape[1]
        if self._score_count > 1 and label_count == self.predictions_per_sample * self._score_count:
            return self._decode_one_hot(labels, start_index)
        require(
            label_count == self.predictions_per_sample,
            f"a sample has {label_count} labels, but the output of shape {self._tensor.shape} makes"
            f" {self.predictions_per_sample} predictions; give a class index or a one-hot row for each",
        )
        max_class = (self.class_count or MAX_CLASSES) - 1
        values = labels.astype(np.float64)
        is_valid = (values >= 0) & (values <= max_class) & (values == np.floor(values))
        if not is_valid.all():
            sample_index = start_index + np.argwhere(~is_valid)[0, 0]
            raise HeliajaxError(
                f"the label of sample {sample_index} is {labels[~is_valid][0]};"
                f" it must be a whole number from 0 to {max_class}"
            )
        return labels.astype(np.int64)

    def _decode_one_hot(self, labels: np.ndarray, start_index: int) -> np.ndarray:
        rows = labels.reshape(len(labels), self.predictions_per_sample, self._score_count)
        sums_to_one = abs(rows.sum(-1, np.float64) - 1) < 0.01
        is_valid = sums_to_one & (rows >= 0).all(-1)
        if not is_valid.all():
            sample_index = start_index + np.argwhere(~is_valid)[0, 0]
            raise HeliajaxError(f"the label of sample {sample_index} is not one-hot; store expected scores as output_0")
        return rows.argmax(-1)

    def count_top_k(self, k: int, outputs: np.ndarray, labels: np.ndarray) -> int:
        """Counts the `labels` that are among the `k` highest scores. Of equal scores, the first ranks higher."""
        require(self._score_count > 1, "top-k accuracy needs an output with a score for each class")
        scores = outputs.reshape(-1, self._score_count)
        labels = labels.reshape(-1, 1)
        label_scores = np.take_along_axis(scores, labels, axis=1)
        wins_tie = (scores == label_scores) & (np.arange(self._score_count) < labels)
        ranks = ((scores > label_scores) | wins_tie).sum(axis=1)
        return int((ranks < k).sum())


@dataclass(frozen=True)
class ClassScore:
    """The metrics of one class. A metric whose denominator is 0 is `None`.

    Attributes:
        support: The number of labels of this class.
        iou: The intersection over union, if the output makes several predictions per sample (segmentation).
    """

    name: str
    support: int
    recall: float | None
    precision: float | None
    f1: float | None
    iou: float | None


def accumulate_confusion(metrics: MetricAccumulator, labels: np.ndarray, predictions: np.ndarray) -> None:
    """Counts each pair of a label and a prediction."""
    require(
        0 <= predictions.min() <= predictions.max() < MAX_CLASSES,
        f"the output holds {predictions.min()} to {predictions.max()}, which are not classes; choose another output",
    )
    pair_ids, counts = np.unique(labels * MAX_CLASSES + predictions, return_counts=True)
    for pair_id, count in zip(pair_ids.tolist(), counts.tolist(), strict=True):
        label, prediction = divmod(pair_id, MAX_CLASSES)
        metrics.sums["confusion", label, prediction] = count


def compute_class_scores(
    metrics: MetricAccumulator, predictor: ClassPredictor, class_names: Sequence[str]
) -> list[ClassScore]:
    """Returns the metrics of each class. A class without a name is named by its index."""
    pair_counts = metrics.select_sums("confusion")
    highest_class = max(max(pair) for pair in pair_counts)
    class_count = predictor.class_count or max(len(class_names), highest_class + 1)
    label_counts = [0] * class_count
    prediction_counts = [0] * class_count
    for (label, prediction), count in pair_counts.items():
        label_counts[label] += count
        prediction_counts[prediction] += count

    is_segmentation = predictor.predictions_per_sample > 1
    class_scores = []
    for index, (label_count, prediction_count) in enumerate(zip(label_counts, prediction_counts, strict=True)):
        true_positives = pair_counts.get((index, index), 0)
        union_count = label_count + prediction_count - true_positives
        class_score = ClassScore(
            name=class_names[index] if index < len(class_names) else str(index),
            support=label_count,
            recall=_divide_or_none(true_positives, label_count),
            precision=_divide_or_none(true_positives, prediction_count),
            f1=_divide_or_none(2 * true_positives, label_count + prediction_count),
            iou=_divide_or_none(true_positives, union_count) if is_segmentation else None,
        )
        class_scores.append(class_score)
    return class_scores


def build_confusion_matrix(metrics: MetricAccumulator, class_count: int) -> list[list[int]] | None:
    """Returns a row for each label and a column for each prediction, or `None` if there are too many classes."""
    if class_count > MAX_CONFUSION_CLASSES:
        return None
    matrix = [[0] * class_count for _ in range(class_count)]
    for (label, prediction), count in metrics.select_sums("confusion").items():
        matrix[label][prediction] = count
    return matrix


def compute_macro_average(values: Iterable[float | None]) -> float | None:
    """Returns the unweighted mean of a metric over the classes for which it is defined."""
    defined_values = [value for value in values if value is not None]
    return statistics.fmean(defined_values) if defined_values else None


def _divide_or_none(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None
