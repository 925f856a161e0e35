import math
import re
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import heliajax as hj
from heliajax.graph import Graph, Node, Tensor
from heliajax.tools.validation.metrics import compute_mean, sum_exactly
from tests.support.classifier import (
    BIAS,
    WEIGHTS,
    build_classifier,
    build_delay_model,
    compute_real_scores,
    compute_scores,
    draw_samples,
)
from tests.support.tflite_micro import assert_same, run_tflite_micro

X, LABELS = draw_samples()
Y = compute_scores(X)
REAL = (X * 0.5 + np.random.default_rng(1).uniform(-0.2, 0.2, X.shape)).astype(np.float32)


def test_expected_scores_match_tflite_micro():
    assert_same(run_tflite_micro(build_classifier(), X), Y)


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(float), np.eye(3, dtype=np.float32)[LABELS]])
def test_classification_metrics_match_scikit_learn(labels):
    result, predictions = hj.validate(build_classifier(), (X, labels), top_k=2, batch_size=64), Y.argmax(1)
    assert (result.samples, result.accuracy) == (300, metrics.accuracy_score(LABELS, predictions))
    assert result.confusion == metrics.confusion_matrix(LABELS, predictions).tolist()
    assert [score.recall for score in result.classes] == metrics.recall_score(
        LABELS, predictions, average=None
    ).tolist()
    assert [score.precision for score in result.classes] == metrics.precision_score(
        LABELS, predictions, average=None
    ).tolist()
    assert [score.f1 for score in result.classes] == metrics.f1_score(LABELS, predictions, average=None).tolist()
    assert result.macro_f1 == pytest.approx(metrics.f1_score(LABELS, predictions, average="macro"))
    assert result.mean_iou is None
    assert result.top_k_accuracy == metrics.top_k_accuracy_score(LABELS, Y - 0.1 * np.arange(3), k=2)
    assert result.first_wrong == np.flatnonzero(predictions != LABELS)[:10].tolist()


def test_segmentation_iou_and_f1_match_scikit_learn(tmp_path):
    """Class 3 is labelled but never predicted, class 4 is predicted but never labelled, and class 5 never occurs."""
    tensors = tuple(Tensor(name, (1, 4, 4, 6), X.dtype, hj.Grid.of(1.0)) for name in ("x", "y"))
    model = hj.Model(Graph(tensors, (Node("reshape", (0,), (1,), {"shape": (1, 4, 4, 6)}),), (0,), (1,)))
    rng = np.random.default_rng(0)
    predictions = rng.choice([0, 1, 2, 4], (9, 4, 4))
    labels = rng.integers(0, 4, (9, 4, 4))
    result = hj.validate(model, (np.eye(6, dtype=np.int8)[predictions], labels), batch_size=4)

    pixels = labels.ravel(), predictions.ravel()
    assert [score.iou for score in result.classes] == [*metrics.jaccard_score(*pixels, average=None), None]
    assert [score.f1 for score in result.classes] == [*metrics.f1_score(*pixels, average=None), None]
    assert result.mean_iou == pytest.approx(metrics.jaccard_score(*pixels, average="macro"))
    assert result.macro_f1 == pytest.approx(metrics.f1_score(*pixels, average="macro"))
    result.save_report(tmp_path / "report.html")
    assert f"<b>{result.mean_iou:.2%}</b>mean IoU" in (tmp_path / "report.html").read_text("utf-8")


def test_single_score_is_thresholded_at_zero_or_one_half():
    assert hj.validate(build_classifier(outputs=1), (X, Y[:, 0] > 0)).accuracy == 1
    graph = build_classifier(outputs=1).graph
    probability = Tensor("p", (1, 1), X.dtype, hj.Grid.of(1 / 256, -128))
    nodes = (*graph.nodes, Node("logistic", (3,), (4,)))
    model = hj.Model(replace(graph, tensors=(*graph.tensors, probability), nodes=nodes, outputs=(4,)))
    assert hj.validate(model, (X, Y[:, 0] > 0)).accuracy == 1


def test_integer_output_is_the_class():
    graph = build_classifier().graph
    tensors, nodes = (Tensor("class", (1,), BIAS.dtype),), (Node("argmax", (3,), (4,), {"axis": 1}),)
    model = hj.Model(replace(graph, tensors=graph.tensors + tensors, nodes=graph.nodes + nodes, outputs=(3, 4)))
    assert hj.validate(model, (X, LABELS), scores=1).confusion == metrics.confusion_matrix(LABELS, Y.argmax(1)).tolist()


def test_expected_outputs_must_be_equal_unless_max_error_is_set():
    incorrect = Y.copy()
    incorrect[217, 1] ^= 2
    assert hj.validate(build_classifier(), {"input_0": X, "output_0": Y}).passed
    result = hj.validate(build_classifier(), data := {"input_0": X, "output_0": incorrect}, batch_size=100)
    assert result.failures == ["output_0 differs from the given outputs in 1 of 900 values, first in sample 217"]
    assert result.comparisons[0].outputs[0].histogram[:4] == [899, 0, 1, 0]
    assert [hj.validate(build_classifier(), data, max_error=limit).passed for limit in (3.9, 4)] == [False, True]


def build_float_model_bytes():
    constants = {"w": WEIGHTS.astype(np.float32), "b": np.float32(0.5) * BIAS.astype(np.float32)}
    graph = build_classifier().graph
    tensors = tuple(Tensor(t.name, t.shape, np.dtype(np.float32), data=constants.get(t.name)) for t in graph.tensors)
    return hj.Model(Graph(tensors, graph.nodes, graph.inputs, graph.outputs)).to_bytes()


@pytest.mark.parametrize("form", ["given", "function", "file"])
def test_errors_against_float_reference_match_numpy(form):
    expected = compute_real_scores(REAL)
    data = {"input_0": REAL, "labels": LABELS} | ({"output_0": expected} if form == "given" else {})
    against = {"given": (), "function": compute_real_scores, "file": build_float_model_bytes()}[form]
    result = hj.validate(build_classifier(), data, against=against)
    (comparison,), errors = result.comparisons, 2.0 * Y - expected
    deviation = comparison.outputs[0]
    error_metrics = abs(errors).max(), abs(errors).mean(), errors.std(mean=0), abs(errors).max() / 2
    assert (deviation.max_error, deviation.mean_error, deviation.rms_error, deviation.max_steps) == pytest.approx(
        error_metrics, 1e-4
    )
    assert deviation.snr_db == pytest.approx(10 * np.log10((expected**2).sum() / (errors**2).sum()), 1e-4)
    assert deviation.differing_values == (abs(errors) > 1).sum()
    assert comparison.decisions_changed == (expected.argmax(1) != Y.argmax(1)).sum()
    assert comparison.accuracy == (expected.argmax(1) == LABELS).mean()
    # Expected outputs must agree. Without a threshold, another reference is only measured.
    assert result.verdict == ("failed" if form == "given" else "measured only")
    assert hj.validate(build_classifier(), data, against=against, max_error=abs(errors).max() + 0.01).passed


def test_predictions_that_change_with_the_target_are_counted():
    x = X // 32
    single, double = compute_scores(x, "single"), compute_scores(x)
    changed = np.flatnonzero(single.argmax(1) != double.argmax(1))
    result = hj.validate(build_classifier(), x, against=hj.Target(rounding="single"), max_changed=0)
    (comparison,) = result.comparisons
    assert (comparison.decisions_changed, comparison.first_changed) == (len(changed), changed[:10].tolist())
    assert comparison.outputs[0].differing_values == (single != double).sum()
    assert len(result.failures) == 1


def test_another_model_is_compared_in_real_values():
    finer = build_classifier(scale=0.5)
    (comparison,) = hj.validate(build_classifier(), X // 8, against=finer.to_bytes()).comparisons
    accumulators = (X // 8).astype(int) @ WEIGHTS.T + BIAS
    assert (comparison.kind, comparison.outputs[0].max_error) == (
        "model",
        abs(2.0 * compute_scores(X // 8) - 0.5 * accumulators).max(),
    )


def test_saturation_counts_qmin_and_qmax_but_not_activation_limits():
    qvalues = (X.astype(int) @ WEIGHTS.T + BIAS).clip(-128, 127)
    result = hj.validate(build_classifier(scale=0.5), X, max_saturation=0.1)
    inputs, layer = result.saturation
    assert (inputs.op, inputs.low, inputs.high) == ("input", (X == -128).mean(), (X == 127).mean())
    assert (layer.low, layer.high) == ((qvalues == -128).mean(), (qvalues == 127).mean())
    assert layer.saturated == np.isin(qvalues, [-128, 127]).mean()
    assert [failure.split()[0] for failure in result.failures] == ["scores"]
    clamped = hj.validate(build_classifier(scale=6 / 127, activation="relu6"), X).saturation[1]
    assert clamped.high > 0.3
    assert clamped.saturated == 0


def test_saturation_is_sampled_across_all_the_data():
    x = np.zeros((20000, 5), np.int8)
    x[15000:] = 127
    result = hj.validate(build_classifier(), x, saturation_samples=400)
    assert 200 <= result.saturation_samples <= 400
    assert result.saturation[0].high == pytest.approx(0.25, abs=0.02)


def test_result_does_not_depend_on_batch_size():
    noisy = (compute_real_scores(REAL) * np.random.default_rng(2).lognormal(0, 9, Y.shape)).astype(np.float32)
    data = {"input_0": REAL, "labels": LABELS, "output_0": noisy}
    expected = hj.validate(build_classifier(), data, saturation_samples=50)
    for batch_size in (1, 7, 299):
        assert hj.validate(build_classifier(), data, saturation_samples=50, batch_size=batch_size) == expected
    loader = ({key: x[start : start + 11] for key, x in data.items()} for start in range(0, 300, 11))
    assert hj.validate(build_classifier(), loader, saturation_samples=50, batch_size=16) == expected


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e300, 1e300), max_size=30))
def test_sums_of_floats_are_exact(values):
    total = sum_exactly(np.array(values, np.float64))
    assert compute_mean(total, 1) == math.fsum(values)
    assert compute_mean(total, 7) == float(sum(map(Fraction, values), Fraction()) / 7)


@pytest.mark.parametrize("batch_size", [37, 256, None])
def test_stream_carries_state_across_batches(batch_size):
    previous = np.concatenate([np.zeros_like(X[:1]), X[:-1]])
    assert_same(hj.run(build_delay_model(), X, stream=True, batch_size=batch_size)["output_0"], previous)
    data = {"input_0": X, "output_0": previous}
    assert hj.validate(build_delay_model(), data, stream=True, batch_size=batch_size, saturation_samples=3).passed
    assert not hj.run(build_delay_model(), X, batch_size=batch_size)["output_0"].any()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X, LABELS + 1), {}, r"the label of sample \d+ is 3; it must be a whole number from 0 to 2"),
        ((X, LABELS - 1), {}, "is -1"),
        ((X, LABELS + 0.5), {}, "whole number"),
        ((X, np.ones((300, 3))), {}, "sample 0 is not one-hot"),
        ((X, np.ones((300, 2))), {}, "a sample has 2 labels"),
        ({"input_0": X, "lables": LABELS}, {}, "holds lables, .* name it labels"),
        ({"input_0": X, "output_0": Y * np.nan}, {}, "output_0 of sample 0 is not finite"),
        (X, {"min_accuracy": 0.5}, "needs labels"),
        (X, {"max_error": 0}, "needs outputs"),
        (X, {"max_error": math.inf}, "must be finite"),
        (X, {"max_changed": 0}, "needs outputs"),
        (X, {"max_saturation": 0, "saturation_samples": 0}, "needs samples"),
        ((X, LABELS), {"min_accuracy": 90}, "a fraction from 0 to 1"),
        ((X, LABELS), {"min_accuracy": math.nan}, "a fraction from 0 to 1"),
        ((X, LABELS), {"classes": ["a", "b"]}, "2 names for 3 classes"),
        (X, {"scores": 1}, "there is no output 1"),
        (X, {"against": build_classifier(outputs=1)}, "the reference's outputs have shapes"),
        (X, {"against": lambda x: x}, "gives shapes"),
    ],
)
def test_invalid_data_and_options_are_rejected(data, options, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.validate(build_classifier(), data, **options)


def test_report_is_self_contained_and_escapes_names(tmp_path):
    markup = '"><script>alert(1)</script>'
    result = hj.validate(
        build_classifier(markup), (REAL, LABELS), against=compute_real_scores, classes=[markup] * 3, max_saturation=0
    )
    result.save_report(tmp_path / "report.html", markup)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|src=|href=|url\(|@import", page)
    assert f"{result.accuracy:.2%}" in page
    assert "Confusion matrix" in page and "Histogram of errors" in page
