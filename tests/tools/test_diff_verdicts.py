"""`diff` reports a match only if it compared a board's values, all of them, for the intended target."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import heliajax as hj
from heliajax import HeliajaxError, Target
from heliajax.graph import Graph, Node, Tensor
from heliajax.tools.diff import compare_dump
from tests.support.boards import build_quarter_model, build_running_sum

SINGLE_ROUNDING = Target(rounding="single")
# A sixteenth of these inputs, in two steps of a quarter, depends on the rounding.
TIE_INPUTS = np.int8([[1, -8, 20, -24]])
SINGLE_ROUNDING_OUTPUTS, DOUBLE_ROUNDING_OUTPUTS = np.int8([[0, 0, 1, -1]]), np.int8([[1, -1, 2, -2]])


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "vectors"
    hj.export_vectors(build_quarter_model(), directory, TIE_INPUTS, target=SINGLE_ROUNDING)
    return directory


@pytest.mark.parametrize("name", [".", "samples.npz", "golden.npz", "layers.npz", "golden_selftest.c"])
def test_exported_vectors_are_rejected_as_a_dump(vectors, name):
    link = Path(f"link{Path(name).suffix}")
    link.symlink_to(vectors / name)
    for dump in (vectors / name, link):
        with pytest.raises(HeliajaxError, match="holds the reference"):
            hj.diff(build_quarter_model(), dump)


def test_exported_vectors_are_rejected_through_a_hard_link_a_directory_or_numpy(vectors):
    Path("board").mkdir()
    Path("board/dump.npz").hardlink_to(vectors / "samples.npz")
    with np.load(vectors / "layers.npz") as archive:
        for dump in ("board", "board/dump.npz", {"output_0": vectors / "golden.npz"}, archive):
            with pytest.raises(HeliajaxError, match="holds the reference"):
                hj.diff(build_quarter_model(), dump, inputs=vectors)


@pytest.mark.parametrize(("op", "bits", "runtime"), [("sqrt", 8, "helia_aot"), ("hard_swish", 16, "helia_rt")])
def test_operator_of_one_runtime_is_exported_and_compared(op, bits, runtime):
    qparams, target = hj.Grid.of(0.01, 0, bits), Target(runtime=runtime)
    tensors = tuple(Tensor(name, (1, 4), qparams.dtype, qparams) for name in "xy")
    model = hj.Model(Graph(tensors, (Node(op, (0,), (1,), {}),), (0,), (1,)), target)
    hj.export_vectors(model, "vectors", np.array([[0, 4, 25, 100]], qparams.dtype))
    with np.load("vectors/samples.npz") as samples:
        inputs, outputs = samples["input_0"], samples["output_0"]
    result = hj.diff(model.to_bytes(), {"output_0": outputs}, inputs="vectors")
    assert (result.matches, result.target) == (True, target)
    with pytest.raises(HeliajaxError, match=f"y: {op}: TFLite Micro"):
        compare_dump(model.to_bytes(), {"x": inputs, "y": outputs}, None, None, "decimal", {"runtime": "tflm"})


def test_board_file_inside_the_vectors_directory_is_compared(vectors):
    DOUBLE_ROUNDING_OUTPUTS.tofile(vectors / "output_0.bin")
    assert not hj.diff(build_quarter_model(), vectors / "output_0.bin", inputs=vectors).matches


@pytest.mark.parametrize("name", [".", "golden.npz"])
def test_target_comes_from_the_manifest(vectors, name):
    for model in (
        build_quarter_model(),
        build_quarter_model().to_bytes(),
        hj.Model(build_quarter_model().graph, SINGLE_ROUNDING),
    ):
        result = hj.diff(model, {"output_0": SINGLE_ROUNDING_OUTPUTS}, inputs=vectors / name)
        assert (result.matches, result.target) == (True, SINGLE_ROUNDING)
    result = hj.diff(build_quarter_model(), {"output_0": DOUBLE_ROUNDING_OUTPUTS}, inputs=vectors / name)
    assert [variant.target for variant in result.explanations] == [Target(), Target(runtime="helia_aot")]


@pytest.mark.parametrize(
    ("target", "message"),
    [(Target(), "rounding is 'double', but .* for 'single'"), (Target("single", "m4"), "core is 'm4', but")],
)
def test_explicit_target_that_conflicts_with_the_manifest_is_rejected(vectors, target, message):
    with pytest.raises(HeliajaxError, match=message):
        hj.diff(hj.Model(build_quarter_model().graph, target), {"output_0": SINGLE_ROUNDING_OUTPUTS}, inputs=vectors)


def test_verdict_states_the_compared_values_and_the_target(vectors):
    for outputs in (SINGLE_ROUNDING_OUTPUTS, DOUBLE_ROUNDING_OUTPUTS):
        result = hj.diff(build_quarter_model(), {"output_0": outputs}, inputs=vectors)
        assert "Compared: 4 values of y in 1 sample.\nTarget: rounding single, core m55" in str(result)
        report = json.loads(json.dumps(result.as_json()))
        assert (report["compared"], report["values"], report["samples"], report["state"]) == (["y"], 4, 1, None)
        assert report["target"]["rounding"] == "single"


@pytest.mark.parametrize(("stream", "state", "last_sum"), [(False, "reset", [3, 4]), (True, "carried", [4, 6])])
def test_verdict_states_whether_state_was_reset_or_carried(stream, state, last_sum):
    hj.export_vectors(build_running_sum(), "vectors", np.int8([[1, 2], [3, 4]]), stream=stream)
    for inputs in ("vectors", "vectors/samples.npz"):
        result = hj.diff(build_running_sum(), {"output_0": np.int8([[1, 2], last_sum])}, inputs=inputs)
        assert (result.matches, result.as_json()["state"]) == (True, state)
        assert f"State: {state}" in str(result)


def test_ignored_values_that_fit_a_tensor_prevent_a_match():
    inputs = {"input_0": np.int8([[16, 32, 48, 64]])}
    Path("board.log").write_text("dnese: 9 9 9 9\noutput_0: 1 2 3 4")
    with pytest.raises(HeliajaxError, match=r"line 1: 4 numbers under 'dnese'.* were not compared"):
        hj.diff(build_quarter_model(), "board.log", inputs=inputs)
    Path("board.log").write_text("dnese: 9 9 9 9\noutput_0: 1 2 3 5")
    assert not hj.diff(build_quarter_model(), "board.log", inputs=inputs).matches
    Path("board.log").write_text("version: 1 2 3\nInput shape: 1, 1, 1, 4\noutput_0: 1 2 3 4")
    result = hj.diff(build_quarter_model(), "board.log", inputs=inputs)
    assert result.matches
    assert "Not compared: board.log: line 1: 3 numbers under 'version'" in str(result)


def test_outputs_among_the_inputs_are_reported_as_not_compared():
    inputs = {"input_0": np.int8([[16, 32, 48, 64]]), "dense": np.int8([[9, 9, 9, 9]])}
    result = hj.diff(build_quarter_model(), {"output_0": np.int8([[1, 2, 3, 4]])}, inputs=inputs)
    assert result.skipped == ("dense in --inputs, which supplies only inputs",)


def test_nan_input_is_rejected():
    qparams = hj.Grid.of(0.5, 0)
    tensors = Tensor("x", (1, 2), np.dtype("float32")), Tensor("y", (1, 2), qparams.dtype, qparams)
    model = hj.Model(Graph(tensors, (Node("quantize", (0,), (1,)),), (0,), (1,)))
    assert hj.diff(model, {"x": np.float32([1, 0]), "y": np.int8([2, 0])}).matches
    with pytest.raises(HeliajaxError, match="NaN"):
        hj.diff(model, {"x": np.float32([1, np.nan]), "y": np.int8([2, 0])})


def test_directory_with_two_exports_supplies_the_inputs_of_the_given_model():
    hj.export_vectors(build_running_sum(), "firmware", np.int8([[1, 2]]), name="first")
    hj.export_vectors(build_quarter_model(), "firmware", TIE_INPUTS, name="second", target=SINGLE_ROUNDING)
    assert hj.diff(build_running_sum(), {"output_0": np.int8([[1, 2]])}, inputs="firmware").matches
    assert hj.diff(build_quarter_model(), {"output_0": SINGLE_ROUNDING_OUTPUTS}, inputs="firmware").matches
    for dump in ("firmware/second_selftest.c", "firmware/second_vectors/samples.npz"):
        with pytest.raises(HeliajaxError, match="holds the reference"):
            hj.diff(build_quarter_model(), dump)


def join_values(values, separator=" ", template="{}"):
    return separator.join(template.format(value) for value in values)


def format_samples(tensors, format_row):
    """Returns the lines that `format_row(label, sample_index, values)` gives for each sample of each tensor."""
    sample_count = len(tensors["y"])
    rows = [(label, sample, values[sample]) for sample in range(sample_count) for label, values in tensors.items()]
    return "\n".join(format_row(*row) for row in rows)


def format_wide_table(tensors):
    header = ",".join(f"{label}[{index}]" for label in tensors for index in range(4))
    return "\n".join([header, *(join_values(row, ",") for row in np.hstack(list(tensors.values())))])


def format_reversed_elements(label, sample, row):
    return "\n".join(f"{label}[{index}] = {row[index]}" for index in (3, 2, 1, 0))


def format_wrapped_row(label, sample, row):
    return f"12:00:0{sample}.5 {label}: {join_values(row[:3])}\n12:00:0{sample}.6 {row[3]}"


def format_hex_row(label, sample, row):
    return f"{label} = {{{join_values(row.view(np.uint8), ', ', '0x{:02x}')}}};"


ROW_FORMATS = {
    "log": lambda label, sample, row: f"{label}: {join_values(row)}",
    "wrapped_log": format_wrapped_row,
    "indexed_log": format_reversed_elements,
    "c_array": format_hex_row,
    "unsigned": lambda label, sample, row: f"{label}: {join_values(row.view(np.uint8))}",
    "hex": lambda label, sample, row: f"{label}:\n0000: {join_values(row.view(np.uint8), ' ', '{:02x}')}",
    "long_table": lambda label, sample, row: f"{sample},{label},{join_values(row, ',')}",
}
FILE_WRITERS = {
    "npy": np.save,
    "bin": lambda path, values: values.tofile(path),
    "csv": lambda path, values: np.savetxt(path, values, "%d", ","),
}


def write_dump(directory, layout, tensors):
    """Returns the `dump` argument for `tensors` in `layout`."""
    if layout == "dict":
        return tensors
    if layout == "npz":
        np.savez(directory / "dump.npz", **tensors)
        return directory / "dump.npz"
    if layout in FILE_WRITERS:
        for label, values in tensors.items():
            FILE_WRITERS[layout](directory / f"{label}.{layout}", values)
        return directory
    if layout == "json":
        text = json.dumps({label: values.tolist() for label, values in tensors.items()})
    elif layout == "wide_table":
        text = format_wide_table(tensors)
    else:
        header = "sample,tensor,v0,v1,v2,v3\n" if layout == "long_table" else "Booting\n"
        text = header + format_samples(tensors, ROW_FORMATS[layout])
    (directory / "dump.txt").write_text(text)
    return directory / "dump.txt"


@pytest.mark.parametrize("layout", ["dict", "npz", "json", "wide_table", *FILE_WRITERS, *ROW_FORMATS])
@settings(max_examples=3, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32))
def test_changing_any_dumped_value_turns_a_match_into_a_mismatch(tmp_path_factory, layout, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp(layout)
    # Multiples of 16 divide exactly, so the expected values need no rounding rule.
    outputs = rng.integers(-8, 8, (2, 4), np.int8)
    tensors = {"dense": 4 * outputs, "y": outputs}
    options = {"inputs": {"input_0": 16 * outputs}, "notation": layout if layout in ("unsigned", "hex") else "decimal"}
    result = hj.diff(build_quarter_model(), write_dump(directory, layout, tensors), **options)
    assert (result.matches, result.values) == (True, 16)

    label, sample, index = rng.choice(["dense", "y"]), rng.integers(2), rng.integers(4)
    tensors[label].view(np.uint8)[sample, index] ^= rng.integers(1, 256, dtype=np.uint8)
    [mismatch] = hj.diff(build_quarter_model(), write_dump(directory, layout, tensors), **options).mismatches
    assert (mismatch.name, mismatch.count, mismatch.sample, mismatch.index) == (label, 1, sample, (0, index))
