"""A pass means that something was compared and agreed."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import heliajax as hj
from heliajax.graph import Graph, Node, Tensor
from tests.support.classifier import (
    build_classifier,
    build_delay_model,
    compute_real_scores,
    compute_scores,
    draw_samples,
    run_command,
    run_command_json,
)
from tests.support.tflite_micro import MODELS

pytestmark = pytest.mark.filterwarnings("ignore::heliajax.errors.DefectWarning")

X, LABELS = draw_samples(12)
Y = compute_scores(X)
CLASSES = Y.argmax(1).astype(np.int32)


def append_output(node, tensor, keep_scores):
    """Returns the classifier with one more operator, whose result is the last output."""
    graph = build_classifier().graph
    outputs = (3, 4) if keep_scores else (4,)
    return hj.Model(replace(graph, tensors=(*graph.tensors, tensor), nodes=(*graph.nodes, node), outputs=outputs))


FLOAT_OUTPUT_MODEL = append_output(Node("dequantize", (3,), (4,)), Tensor("real", (1, 3), np.dtype(np.float32)), False)
CLASS_OUTPUT_MODEL = append_output(Node("argmax", (3,), (4,), {"axis": 1}), Tensor("class", (1,), CLASSES.dtype), True)
PROBABILITY = Tensor("probability", (1, 3), X.dtype, hj.Grid.of(1 / 256, -128))
PROBABILITY_OUTPUT_MODEL = append_output(Node("logistic", (3,), (4,)), PROBABILITY, True)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_classifier().save("model.tflite")


def write_npz(input_key, output_key):
    def write_data(expected):
        np.savez("data.npz", **{input_key: X, output_key: expected})
        return "data.npz"

    return write_data


def write_npy_directory(input_key, output_key):
    def write_data(expected):
        Path("data").mkdir(exist_ok=True)
        np.save(f"data/{input_key}.npy", X)
        np.save(f"data/{output_key}.npy", expected)
        return "data"

    return write_data


def split_batches(expected):
    return [{"input_0": X[i : i + 4], "output_0": expected[i : i + 4]} for i in range(0, len(X), 4)]


def write_shards(expected):
    Path("shards").mkdir(exist_ok=True)
    for index, batch in enumerate(split_batches(expected)):
        np.savez(f"shards/part{index}.npz", **batch)
    return "shards"


def write_csv_directory(expected):
    Path("tables").mkdir(exist_ok=True)
    np.savetxt("tables/input_0.csv", X, "%d", ",")
    np.savetxt("tables/output_0.csv", expected, "%.9e" if expected.dtype.kind == "f" else "%d", ",")
    return "tables"


LAYOUTS = {
    "mapping": lambda expected: {"input_0": X, "output_0": expected},
    "mapping with expected": lambda expected: {"input_0": X, "expected": expected},
    "loader": lambda expected: iter(split_batches(expected)),
    "npz": write_npz("input_0", "output_0"),
    "npz with x and y": write_npz("x", "y"),
    "npz with x_test and y_test": write_npz("x_test", "y_test"),
    "npz with arr_0 and arr_1": write_npz("arr_0", "arr_1"),
    "npy directory": write_npy_directory("input_0", "output_0"),
    "npy directory with input and output": write_npy_directory("input", "output"),
    "shards": write_shards,
    "csv directory": write_csv_directory,
}
ENCODINGS = {
    "int8": (build_classifier(), Y),
    "float32 for int8": (build_classifier(), np.float32(2) * Y),
    "float64 for int8": (build_classifier(), 2.0 * Y),
    "float32": (FLOAT_OUTPUT_MODEL, np.float32(2) * Y),
    "float64 for float32": (FLOAT_OUTPUT_MODEL, 2.0 * Y),
}
property_settings = settings(
    max_examples=8, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
@property_settings
@given(index=st.integers(0, Y.size - 1), bit_mask=st.integers(1, 127))
def test_changing_one_expected_value_turns_a_pass_into_a_failure(layout, encoding, index, bit_mask):
    model, expected = ENCODINGS[encoding]
    assert hj.validate(model, LAYOUTS[layout](expected), saturation_samples=0).passed

    changed = expected.copy()
    changed_qvalue = int(Y.flat[index]) ^ bit_mask
    changed.flat[index] = 2.0 * changed_qvalue if expected.dtype.kind == "f" else changed_qvalue
    result = hj.validate(model, LAYOUTS[layout](changed), saturation_samples=0)
    assert result.failures == [
        f"output_0 differs from the given outputs in 1 of {Y.size} values, first in sample {index // 3}"
    ]
    assert not result.passed


@pytest.mark.parametrize("is_real", [False, True])
@property_settings
@given(index=st.integers(0, 4 * 24 - 1))
def test_changing_one_expected_value_in_flat_rows_fails(is_real, index):
    tensors = tuple(Tensor(name, (1, 2, 3, 4), X.dtype, hj.Grid.of(0.5)) for name in ("x", "y"))
    nodes = (Node("reshape", (0,), (1,), {"shape": (1, 2, 3, 4)}),)
    identity = hj.Model(Graph(tensors, nodes, (0,), (1,)))
    rows = np.arange(4 * 24, dtype=np.int8).reshape(4, 24)
    expected = rows * 0.5 if is_real else rows.copy()
    assert hj.validate(identity, {"input_0": rows, "output_0": expected}, saturation_samples=0).passed
    expected.flat[index] += 1
    assert hj.validate(identity, {"input_0": rows, "output_0": expected}, saturation_samples=0).verdict == "failed"


@property_settings
@given(index=st.integers(0, len(X) - 1), offset=st.integers(1, 2))
def test_changing_one_label_in_a_text_file_fails(index, offset):
    np.savetxt("features.csv", X, "%d", ",")
    labels = CLASSES.copy()
    for expected_verdict in ("passed", "failed"):
        np.savetxt("labels.txt", labels, "%d")
        result = hj.validate(
            build_classifier(), "features.csv", labels="labels.txt", min_accuracy=1, saturation_samples=0
        )
        assert result.verdict == expected_verdict
        labels[index] = (labels[index] + offset) % 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_real_values_must_be_within_half_an_lsb_of_int8_and_equal_to_float32(dtype):
    def get_verdict(model, error):
        return hj.validate(model, {"input_0": X, "output_0": (2.0 * Y + error).astype(dtype)}).verdict

    assert [get_verdict(build_classifier(), error) for error in (-1, 1, 1.01)] == ["passed", "passed", "failed"]
    assert [get_verdict(FLOAT_OUTPUT_MODEL, error) for error in (0, 0.01)] == ["passed", "failed"]


@pytest.mark.parametrize(
    "extra", [{"board": ~Y}, {"tflm": 2.0 * Y}, {"device": Y.astype(int)}, {"expected_max": Y.max(1)}], ids="".join
)
def test_ignored_array_that_may_hold_expected_outputs_is_rejected(extra):
    data = {"input_0": X, "labels": CLASSES}
    (key,) = extra
    np.savez("data.npz", **data, **extra)
    for source in ("data.npz", data | extra, iter([data, data | extra])):
        with pytest.raises(hj.HeliajaxError, match=key):
            hj.validate(build_classifier(), source, min_accuracy=1)
    assert hj.validate(build_classifier(), data | {f"_{key}": extra[key]}, min_accuracy=1).passed


@pytest.mark.parametrize("key", ["expected", "output", "y", "y_test"])
def test_second_set_of_expected_outputs_is_rejected(key):
    with pytest.raises(hj.HeliajaxError, match=f"holds {key}, which would not be compared"):
        hj.validate(build_classifier(), {"input_0": X, "output_0": Y, key: ~Y})


def test_other_ignored_keys_are_listed():
    data = {"input_0": X, "output_0": Y, "ids": np.arange(len(X)), "filenames": ["a.wav"] * len(X)}
    result = hj.validate(build_classifier(), data)
    assert (result.passed, result.ignored_keys) == (True, ["filenames", "ids"])


@pytest.mark.parametrize("threshold", [{"max_changed": 0}, {"max_error": 4}], ids=str)
@pytest.mark.parametrize("model", [CLASS_OUTPUT_MODEL, PROBABILITY_OUTPUT_MODEL], ids=["class", "probability"])
def test_threshold_for_one_output_does_not_relax_another(model, threshold):
    second_output = model(X)[1]
    data = {"input_0": X, "output_0": Y, "output_1": second_output}
    assert hj.validate(model, data, **threshold).passed
    (failure,) = hj.validate(model, data | {"output_1": second_output ^ 1}, **threshold).failures
    assert failure.startswith("output_1 differs")


@pytest.mark.parametrize("threshold", [{"max_changed": 0.5}, {"max_error": 1000}], ids=str)
def test_threshold_for_another_reference_does_not_relax_expected_outputs(threshold):
    data = {"input_0": X, "output_0": Y ^ 1}
    assert hj.validate(build_classifier(), data, **threshold).passed
    assert hj.validate(build_classifier(), data, against=compute_real_scores, **threshold).verdict == "failed"


@pytest.mark.parametrize(
    ("arrays", "verdict", "exit_code", "subject"),
    [
        ({}, "nothing compared", 2, None),
        ({"labels": (CLASSES + 1) % 3}, "measured only", 0, "predictions against the labels"),
        ({"labels": CLASSES}, "passed", 0, "predictions against the labels"),
        ({"output_0": Y}, "passed", 0, "output_0 against the given outputs"),
        ({"output_0": ~Y}, "failed", 1, "output_0 against the given outputs"),
    ],
)
def test_every_form_of_the_verdict_states_its_comparison_and_target(arrays, verdict, exit_code, subject):
    np.savez("data.npz", input_0=X, **arrays)
    arguments = "validate", "model.tflite", "data.npz", "--core", "m4"
    invocation = run_command(*arguments, "--report", "report.html")
    document = run_command_json(*arguments)
    result = hj.validate(hj.load("model.tflite", target=hj.Target(core="m4")), "data.npz")

    assert invocation.exit_code == exit_code
    assert (document["verdict"], document["passed"]) == (verdict, verdict == "passed")
    assert document["target"]["core"] == "m4"
    assert [check["subject"] for check in document["checks"]] == ([subject] if subject else [])
    report_body = Path("report.html").read_text("utf-8").partition("<body>")[2]
    for text in (invocation.stdout.lower(), report_body.lower(), repr(result)):
        assert verdict in text
        assert ("passed" in text) == (verdict == "passed")
        assert "12 samples for target rounding=double, core=m4" in text
        assert subject is None or subject in text


@pytest.mark.parametrize(
    ("model_name", "core", "stream", "defect_id", "verdict"),
    [
        ("conv2d_grouped_s16", "m55", False, "R3", "failed"),
        ("conv2d_grouped_s16", "reference", False, None, "passed"),
        ("lstm_s8", "m55", False, "R17", "passed"),
        ("lstm_s8", "m55", True, "R17", "failed"),
        ("div_s8", "m55", False, "R16", "passed"),
    ],
)
def test_certain_defects_fail_and_all_defects_are_reported(model_name, core, stream, defect_id, verdict):
    model = hj.load(MODELS / "converted" / f"{model_name}.tflite", target=hj.Target(core=core, runtime="tflm"))
    data = {f"input_{i}": np.ones((2, *tensor.shape), tensor.dtype) for i, tensor in enumerate(model.inputs)}
    result = hj.validate(model, data, against=model, max_error=0, stream=stream, saturation_samples=0)
    result.save_report("report.html")

    assert result.verdict == verdict
    defects = json.loads(json.dumps(result.to_dict()))["defects"]
    assert defects == [asdict(finding) for finding in model.defects]
    assert [defect["defect"] for defect in defects] == ([defect_id] if defect_id else [])
    assert (f"({defect_id})" in Path("report.html").read_text("utf-8")) == bool(defect_id)


@pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")
def test_fixed_defect_fails_only_if_nothing_is_compared():
    model = hj.load(MODELS / "converted" / "conv2d_grouped_s16.tflite", target=hj.Target(runtime="helia_rt"))
    x = np.ones((2, *model.inputs[0].shape), np.int16)
    (failure,) = hj.validate(model, x, saturation_samples=0).failures
    assert "(R3); only before" in failure
    assert hj.validate(model, x, against=model, max_error=0, saturation_samples=0).passed


def test_verdict_states_whether_state_was_reset_or_carried():
    build_delay_model().save("delay.tflite")
    np.savez("data.npz", input_0=X, output_0=np.zeros_like(X))
    assert run_command_json("validate", "delay.tflite", "data.npz")["state"] == "reset"
    assert "state reset before each sample" in run_command("validate", "delay.tflite", "data.npz").stdout
    result = hj.validate(build_delay_model(), "data.npz", stream=True)
    assert (result.state, result.verdict) == ("carried", "failed")
    assert "state carried between samples" in repr(result)
    assert hj.validate(build_classifier(), X, stream=True).state is None


class TrainingModeClassifier(nnx.Module):
    """Computes `compute_real_scores` in eval mode only."""

    def __init__(self):
        self.norm = nnx.BatchNorm(3, epsilon=0, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.dropout(self.norm(compute_real_scores(x)))

    def predict(self, x):
        return self(x)


def test_reference_module_runs_as_a_copy_in_eval_mode():
    module = TrainingModeClassifier()
    function, *others = hj.validate(
        build_classifier(), X, against=[compute_real_scores, module, module.predict]
    ).comparisons
    assert [other.outputs for other in others] == [function.outputs] * 2
    assert not module.norm.mean[...].any()
    assert not module.norm.use_running_average
    assert not module.dropout.deterministic


def test_quantized_module_and_network_equal_their_model():
    x = X * np.float32(0.5)
    module = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(5, 3, rngs=nnx.Rngs(0)))
    module(x)
    module.eval()
    model = hj.convert(module, x[:1])
    module.train()
    state_before = jax.tree.map(np.array, nnx.state(module))
    assert hj.validate(model, 3 * x, against=[module, hj.nn.from_model(model)], max_error=0).passed
    jax.tree.map(np.testing.assert_array_equal, nnx.state(module), state_before)


def test_stateful_network_carries_state_across_batches():
    network = hj.nn.from_model(build_delay_model())
    assert hj.validate(build_delay_model(), X, against=network, stream=True, batch_size=4, max_error=0).passed


@pytest.mark.parametrize("name", ["model.tflite", "other.tflite", "shards/part1.npz", "labels.npy", "classes.txt"])
def test_report_does_not_overwrite_an_input(name, tmp_path, monkeypatch):
    build_classifier().save("other.tflite")
    write_shards(Y)
    np.save("labels.npy", LABELS)
    Path("classes.txt").write_text("a\nb\nc\n")
    os.link(name, "link.html")
    original = Path(name).read_bytes()

    options = "--labels", "labels.npy", "--classes", "classes.txt", "--against", "other.tflite"
    assert run_command("validate", "model.tflite", "shards", *options, "--report", name).exit_code == 2
    result = hj.validate("model.tflite", "shards", labels="labels.npy", classes="classes.txt", against="other.tflite")
    monkeypatch.chdir("shards")
    for path in (tmp_path / name, tmp_path / "link.html"):
        with pytest.raises(hj.HeliajaxError, match="would overwrite the input"):
            result.save_report(path)
    assert (tmp_path / name).read_bytes() == original


def test_report_beside_the_shards_can_be_rewritten():
    arguments = "validate", "model.tflite", write_shards(Y), "--report", "shards/report.html"
    assert [run_command(*arguments).exit_code for _ in range(2)] == [0, 0]
