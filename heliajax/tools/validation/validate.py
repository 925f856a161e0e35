"""Validates a model on a data set of any size."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from heliajax.errors import require
from heliajax.formats.atomic_file import StrPath
from heliajax.graph.saturation import find_saturation_targets
from heliajax.quant.array_types import Array
from heliajax.runtime.datasets import Data, Dataset
from heliajax.runtime.loading import Source
from heliajax.runtime.model import Model
from heliajax.runtime.runner import resolve_model
from heliajax.tools import pipeline
from heliajax.tools.multihost import gather_messages
from heliajax.tools.validation.checks import Thresholds, apply_checks
from heliajax.tools.validation.class_names import read_class_names
from heliajax.tools.validation.classification import ClassPredictor
from heliajax.tools.validation.ignored_keys import require_no_ignored_references
from heliajax.tools.validation.metrics import MetricAccumulator
from heliajax.tools.validation.references import Against, build_references
from heliajax.tools.validation.result import Validation
from heliajax.tools.validation.scorer import Scorer


def validate(
    model: Model | Source,
    data: Data,
    *,
    labels: Array | Sequence[int] | StrPath | None = None,
    against: Against | Sequence[Against] = (),
    min_accuracy: float | None = None,
    max_error: float | None = None,
    max_changed: float | None = None,
    max_saturation: float | None = None,
    scores: int = 0,
    classes: Sequence[str] | StrPath = (),
    top_k: int | None = None,
    saturation_samples: int = 2048,
    stream: bool = False,
    limit: int | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> Validation:
    """Measures the accuracy, errors and saturation of `model` on `data` in bounded memory, and gives a verdict.

    Batches are divided among local devices and, after `jax.distributed.initialize`, among processes. Each process
    passes the same arguments and gets the whole result, which does not depend on batch size, devices or processes.

    Args:
        model: A `Model`, or the path or bytes of a `.tflite` file, which is loaded for the default target.
        data: A data file or a directory of them; one batch; or an iterable of batches. A batch is an array of shape
            `(N, *sample_shape)`, a tuple of the inputs and then the labels, or a mapping with `input_0`...,
            `output_0`... and `labels`. Float inputs are quantized as on the device. Expected outputs must equal the
            model's; real values must be within half an LSB of a quantized output.
        labels: `(N, ...)` class indices or one-hot rows, or a file of them, for data that has no labels.
        against: A reference or a list of references: a `Target`, a `Model`, a quantized or float `.tflite` file, a
            function of float batches, or a Flax NNX or `hj.nn` module, of which a copy runs in eval mode.
        min_accuracy: The lowest accuracy that passes, from 0 to 1.
        max_error: The largest error of any value against any reference, in real units.
        max_changed: The largest fraction of predictions that may differ from any reference.
        max_saturation: The largest fraction of any layer's values that may saturate.
        scores: The index of the output that predicts the class.
        classes: The class names, or the path of a file that lists them.
        top_k: Also count the labels that are among this many of the highest scores.
        saturation_samples: The approximate maximum number of samples to measure saturation on; 0 disables it.
        stream: Treat the samples as time steps, and carry the model's state from each to the next.
        limit: Stop after this many samples.
        batch_size: The number of samples in memory at once.
        progress: Show a progress bar if standard error is a terminal.

    Returns:
        The measurements and the verdict. `passed` is true only if something was compared and agreed, and if the
        model has no defect that is certain to occur on its target.

    Raises:
        HeliajaxError: If the data does not fit the model, if it holds labels or expected outputs under a key that is
            not read, or if a threshold is out of range or has nothing to apply to.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
        >>> network = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(4, 3, rngs=nnx.Rngs(0)))
        >>> _ = network(x)
        >>> network.eval()
        >>> model = hj.convert(network, x[:1])
        >>> hj.validate(model, x, against=network, max_error=0).verdict
        'passed'
        >>> hj.validate(model, x).verdict
        'nothing compared'
    """
    require(saturation_samples >= 0, f"saturation_samples is {saturation_samples}; it must be 0 or more")
    thresholds = Thresholds(min_accuracy, max_error, max_changed, max_saturation)
    model = resolve_model(model)
    predictor = ClassPredictor(model.graph, scores)
    class_names = _resolve_class_names(classes, predictor.class_count)
    dataset = Dataset(model, data, labels=labels, limit=limit, classes=class_names)
    require_no_ignored_references(model, dataset)
    has_labels = "labels" in dataset.keys
    require(top_k is None or (has_labels and top_k > 0), "top-k accuracy needs labels, and a k of 1 or more")

    against_items: Sequence[object] = against if isinstance(against, list | tuple) else [against]
    references = build_references(model, dataset, against_items, stream)
    scorer = Scorer(
        model,
        references,
        predictor,
        total_count=dataset.total,
        top_k=top_k,
        saturation_samples=saturation_samples,
        stream=stream,
    )
    thresholds.require_measurements(
        has_labels=has_labels,
        has_reference=bool(references),
        has_reference_scores=any(scores in reference.output_indices for reference in references),
        measures_saturation=saturation_samples > 0 and bool(find_saturation_targets(model.graph)),
    )
    source_paths = (*dataset.source_paths, *_get_source_paths([model, classes, *against_items]))

    metrics = _score_dataset(scorer, dataset, batch_size, progress)
    # A loader can add keys in any batch.
    require_no_ignored_references(model, dataset)
    result = apply_checks(scorer.summarize_metrics(metrics, class_names), model.graph, thresholds, scores)
    ignored_keys = sorted(dataset.ignored_arrays)
    return replace(result, data_notes=list(dataset.notes), ignored_keys=ignored_keys, _source_paths=source_paths)


def _score_dataset(scorer: Scorer, dataset: Dataset, batch_size: int | None, progress: bool) -> MetricAccumulator:
    """Returns the metrics of all samples, from all processes."""
    total = MetricAccumulator()
    job = pipeline.Job(scorer.score_batch, MetricAccumulator.to_bytes, MetricAccumulator.from_bytes)
    is_divisible = not scorer.is_sequential
    with closing(pipeline.compute_batches(dataset, job, batch_size, progress, is_divisible)) as batch_metrics:
        for metrics in batch_metrics:
            total.merge(metrics)
    own_message = scorer.score_pending_samples().to_bytes()
    for message in gather_messages(own_message) if is_divisible else [own_message]:
        total.merge(MetricAccumulator.from_bytes(message))
    return total


def _resolve_class_names(classes: Sequence[str] | StrPath, class_count: int | None) -> list[str]:
    if isinstance(classes, str | os.PathLike):
        names = read_class_names(Path(classes).expanduser(), class_count)
    else:
        names = [str(name) for name in classes]
    if names and class_count is not None:
        require(
            len(names) == class_count,
            f"there are {len(names)} names for {class_count} classes, from {names[0]!r} to {names[-1]!r};"
            " give exactly one name for each class",
        )
    return names


def _get_source_paths(arguments: Iterable[object]) -> list[Path]:
    """Returns the absolute path of each argument that is a path, or a model loaded from one."""
    paths = []
    for argument in arguments:
        if isinstance(argument, Model) and argument.source_path is not None:
            paths.append(argument.source_path)
        elif isinstance(argument, str | os.PathLike):
            paths.append(Path(argument).expanduser().resolve())
    return paths
