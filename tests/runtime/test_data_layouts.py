"""The keys, file names and text tables that a data set is read from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import heliajax as hj
from heliajax.formats import text_table
from heliajax.graph import Graph, Node, Tensor
from heliajax.runtime.datasets import Dataset
from tests.support.classifier import build_classifier, compute_scores, draw_samples

X, LABELS = draw_samples(12)
Y = compute_scores(X)
CLASSES = ["walk", "sit down", "run"]
NAMES = np.array(CLASSES)[LABELS]


def make_model(input_shapes, output_count=1):
    """Returns a model whose outputs have the shape and dtype of its first input, as an autoencoder's do."""
    shapes = [*input_shapes, *[input_shapes[0]] * output_count]
    tensors = tuple(Tensor(f"t{i}", shape, np.dtype(np.int8), hj.Grid.of(0.5)) for i, shape in enumerate(shapes))
    outputs = tuple(range(len(input_shapes), len(shapes)))
    nodes = tuple(Node("relu", (0,), (index,)) for index in outputs)
    return hj.Model(Graph(tensors, nodes, tuple(range(len(input_shapes))), outputs))


AUTOENCODER = make_model([(1, 5)])


def assert_reads(model, data, expected, **options):
    """Asserts that `data` gives exactly the arrays `expected` by canonical key, and returns the data set."""
    dataset = Dataset(model, data, **options)
    batches = list(dataset.read_batches(5))
    actual = {key: np.concatenate([batch.arrays[key] for batch in batches]) for key in dataset.keys}
    assert actual.keys() == expected.keys()
    for key, x in expected.items():
        np.testing.assert_array_equal(actual[key].reshape(x.shape), x, strict=key != "labels")
    return dataset


def write_files(directory, files):
    for name, x in files.items():
        if name.endswith(".npy"):
            np.save(directory / name, x)
        elif name.endswith(".npz"):
            np.savez(directory / name, x)
        else:
            np.savetxt(directory / name, x, "%s", ",")
    return directory


def write_table(directory, rows, header=None, delimiter=","):
    lines = [delimiter.join(map(str, row)) for row in rows]
    path = directory / "table.csv"
    path.write_text("\n".join([header, *lines] if header else lines), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "keys",
    ["x y", "X Y", "X_test y_test", "testX testY", "arr_0 arr_1", "images labels", "features targets", "input_0 y"],
)
@pytest.mark.parametrize("values", [LABELS, np.eye(3, dtype=np.float32)[LABELS], np.eye(3, dtype=np.int8)[LABELS]])
def test_conventional_keys_give_inputs_and_labels(tmp_path, keys, values):
    np.savez(tmp_path / "data.npz", **dict(zip(keys.split(), (X, values), strict=True)))
    assert_reads(build_classifier(), tmp_path / "data.npz", {"input_0": X, "labels": values})


@pytest.mark.parametrize("keys", ["x y", "arr_0 arr_1", "input output", "input_0 expected", "x scores"])
@pytest.mark.parametrize("values", [Y, Y * np.float32(2)])
def test_array_that_matches_output_is_read_as_expected_output(keys, values):
    data = dict(zip(keys.split(), (X, values), strict=True))
    dataset = assert_reads(build_classifier(), data, {"input_0": X, "output_0": values})
    assert f"{keys.split()[1]} is read as output_0" in dataset.notes


def test_single_score_distinguishes_labels_from_regression_targets():
    model, binary = build_classifier(outputs=1), LABELS % 2
    assert_reads(model, {"x": X, "y": binary}, {"input_0": X, "labels": binary})
    assert_reads(model, {"x": X, "y": np.float32(binary)}, {"input_0": X, "labels": binary})
    assert_reads(model, {"x": X, "y": np.float32(binary / 2)}, {"input_0": X, "output_0": np.float32(binary / 2)})
    with pytest.raises(hj.HeliajaxError, match="could be labels or quantized outputs"):
        Dataset(model, {"x": X, "y": np.int8(binary)})


def test_test_split_is_preferred_and_unused_arrays_are_reported():
    data = {"x_train": ~X, "y_train": 2 - LABELS, "x_test": X, "y_test": LABELS, "logits": Y, "rate": 16000}
    dataset = assert_reads(build_classifier(), data, {"input_0": X, "labels": LABELS})
    assert dataset.ignored_arrays == {"logits": ((3,), np.int8), "rate": None}


def test_several_inputs_and_outputs_are_read_by_position_or_tensor_name():
    model = make_model([(1, 5), (1, 3)], output_count=2)
    expected = {"input_0": X, "input_1": Y, "output_0": ~X, "output_1": X // 2}
    for keys in ("arr_0 arr_1 arr_2 arr_3", "t0 t1 t2 t3", "x0 x1 y0 y1"):
        assert_reads(model, dict(zip(keys.split(), expected.values(), strict=True)), expected)
    with pytest.raises(hj.HeliajaxError, match="found y, but the model has 2 outputs"):
        Dataset(model, {"t0": X, "t1": Y, "y": X})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": X, "images": X}, "x, images, which could each be input_0"),
        ({"x": X, "x_test": X}, "several could be the inputs"),
        ({"x": X, "expected": X, "output": X}, "which could each be output_0"),
        ({"output": X}, "inputs need the keys input_0"),
        ({"arr_0": X, "arr_1": X, "arr_2": X}, "3 unnamed arrays"),
        ((X, ~X), "could be two batches or inputs and expected values"),
    ],
)
def test_ambiguous_batch_is_rejected(data, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        Dataset(AUTOENCODER, data)


def test_flat_rows_are_reshaped_but_transposed_samples_are_rejected():
    model, x = make_model([(1, 2, 3)]), X.reshape(10, 2, 3)
    assert_reads(model, x.reshape(10, 6), {"input_0": x})
    with pytest.raises(hj.HeliajaxError, match=r"must be \(N, 2, 3\) or \(N, 6\)"):
        Dataset(model, x.transpose(0, 2, 1))


@pytest.mark.parametrize(
    "files",
    [
        {"input.npy": X, "output.npy": ~X},
        {"x.npy": X, "y.npy": ~X},
        {"arr_0.npy": X, "arr_1.npy": ~X},
        {"inputs.npz": X, "outputs.npz": ~X},
        {"x.csv": X, "expected.txt": ~X},
        {"x_train.npy": X // 2, "y_train.npy": X // 3, "x_test.npy": X, "y_test.npy": ~X},
        {f"{name}_{i}.npy": x[i] for name, x in (("input", X), ("output", ~X)) for i in range(len(X))},
    ],
)
def test_directory_of_inputs_and_expected_outputs_is_read_by_file_name(tmp_path, files):
    dataset = assert_reads(AUTOENCODER, write_files(tmp_path, files), {"input_0": X, "output_0": ~X})
    assert set(dataset.source_paths) == {tmp_path / name for name in files}
    assert_reads(AUTOENCODER, tmp_path, {"input_0": X}, read_expected=False)


@pytest.mark.parametrize(
    "names",
    [
        "a.npy b.npy",
        "a.csv b.csv",
        "input.npy result.npy",
        "x.npy board.npy host.npy",
        "kws_in.npy kws_out.npy kws_float.npy",
        "output_0.npy output_1.npy",
        "x_0.npy x_1.npy y_0.npy",
        "x.npy y.csv",
    ],
)
def test_directory_that_may_hold_expected_outputs_is_not_run_as_shards(tmp_path, names):
    write_files(tmp_path, dict.fromkeys(names.split(), X))
    with pytest.raises(hj.HeliajaxError):
        Dataset(AUTOENCODER, tmp_path)


@pytest.mark.parametrize(
    ("model", "names"),
    [(AUTOENCODER, "x_0.npy x_1.npy"), (AUTOENCODER, "class_0.npy class_1.npy"), (build_classifier(), "a.csv b.csv")],
)
def test_directory_of_inputs_is_read_as_shards(tmp_path, model, names):
    write_files(tmp_path, dict(zip(names.split(), (X[:7], X[7:]), strict=True)))
    assert_reads(model, tmp_path, {"input_0": X})


def test_source_paths_include_label_file_and_files_behind_numpy_load(tmp_path):
    write_files(tmp_path, {"x.npy": X, "truth.npy": LABELS, "archive.npz": X})
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    dataset = Dataset(build_classifier(), mapped, labels=tmp_path / "truth.npy")
    assert dataset.source_paths == (tmp_path / "x.npy", tmp_path / "truth.npy")
    with np.load(tmp_path / "archive.npz") as archive:
        assert Dataset(build_classifier(), archive).source_paths == (tmp_path / "archive.npz",)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    delimiter=st.sampled_from([",", ", ", ";", "\t", " "]),
    preamble=st.sampled_from(["", "\ufeff", "Recording of 8 January\n\n", "# exported\n"]),
    label_column=st.integers(0, 5),
    is_real=st.booleans(),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_table_with_label_column_is_read(tmp_path_factory, delimiter, preamble, label_column, is_real, line_end):
    features = X * np.float32(0.25) if is_real else X
    rows = [["x", "y", "z", "roll", "pitch"], *features.tolist()]
    for row, label in zip(rows, ["Label", *LABELS], strict=True):
        row.insert(label_column, label)
    text = line_end.join(delimiter.join(map(str, row)) for row in rows)
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes((preamble + (text.replace(".", ",") if delimiter == ";" else text)).encode())
    assert_reads(build_classifier(), path, {"input_0": features, "labels": LABELS})


def test_tables_of_numpy_and_pandas_are_read(tmp_path):
    np.savetxt(tmp_path / "numpy.txt", np.column_stack([X, LABELS]), header="a b c d e target")
    dataset = assert_reads(build_classifier(), tmp_path / "numpy.txt", {"input_0": X, "labels": LABELS})
    assert "input_0 is read as quantized values" in dataset.notes
    assert_reads(build_classifier(), write_table(tmp_path, X, "0,1,2,3,4"), {"input_0": X})
    indexed_rows = [[index, *row] for index, row in enumerate(X)]
    assert_reads(build_classifier(), write_table(tmp_path, indexed_rows, ",0,1,2,3,4"), {"input_0": X})


def test_named_text_columns_are_skipped(tmp_path):
    rows = [[f'"clip {index}, left"', *row, label] for index, (row, label) in enumerate(zip(X, LABELS, strict=True))]
    assert_reads(
        build_classifier(), write_table(tmp_path, rows, "file,a,b,c,d,e,label"), {"input_0": X, "labels": LABELS}
    )


def test_output_columns_are_read_as_expected_outputs(tmp_path):
    path = write_table(tmp_path, np.hstack([X, Y]), "a,b,c,d,e,output_0,output_1,output_2")
    assert_reads(build_classifier(), path, {"input_0": X, "output_0": Y})


@pytest.mark.parametrize(
    ("rows", "header"),
    [
        (LABELS[:, None], None),
        (LABELS[None], None),
        (LABELS[:, None], "activity"),
        (NAMES[:, None], None),
        (NAMES[:, None], "label"),
        ([[f"{index}.wav", name] for index, name in enumerate(NAMES)], "file,class"),
    ],
)
def test_label_file_holds_class_numbers_or_names(tmp_path, rows, header):
    path = write_table(tmp_path, rows, header)
    assert_reads(build_classifier(), X, {"input_0": X, "labels": LABELS}, labels=path, classes=CLASSES)


def test_class_names_need_matching_classes():
    assert_reads(build_classifier(), (X, NAMES.astype("S")), {"input_0": X, "labels": LABELS}, classes=CLASSES)
    with pytest.raises(hj.HeliajaxError, match="the label 'run' is not among the classes walk, sit down, jog"):
        list(Dataset(build_classifier(), (X, NAMES), classes=["walk", "sit down", "jog"]).read_batches())
    with pytest.raises(hj.HeliajaxError, match="distinct class names"):
        Dataset(build_classifier(), (X, NAMES), classes=["walk", "walk", "run"])


def test_whole_numbers_outside_dtype_or_with_decimal_point_are_real_values(tmp_path):
    assert_reads(
        build_classifier(), write_table(tmp_path, [[1.0, 2, 3, 4, 5]]), {"input_0": np.float32([1, 2, 3, 4, 5])}
    )
    pixels = Tensor("pixels", (1, 2), np.dtype(np.int8), hj.Grid.of(1.0, -128))
    model = hj.Model(Graph((pixels,), (), (0,), (0,)))
    (batch,) = Dataset(model, write_table(tmp_path, [[0, 255]])).read_batches()
    assert batch.inputs[0].tolist() == [[[-128, 127]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no rows"),
        ("1,2,3,4,5", r"could be quantized int8 values \(-128 to 127\) or real values \(-64 to 63.5\)"),
        ("0,50,100,200,255", "neither quantized .* apply the preprocessing"),
        ("1.5,2,3,4,5,1", "a row has 6 features, but the model takes 5"),
        ("time,a,b,c,d,e\n1.5,2,3,4,5,1", r"6 features \(time, a"),
        ("a,b,c,d,label\n1.5,2,3,4,1", "a row has 4 features"),
        ("1.5,2,3,4\n1.5,2,3,4,5", "line 1 has 4 values, but line 2 has 5"),
        ("1.5,2,,4,5\n1.5,2,3,4,5", "line 1, column 3: '' is not a number"),
        ("#N/A,2,3,4,5\n1.5,2,3,4,5", "line 1, column 1: '#N/A' is not a number"),
        ("1.5,2,3,4,5\n1.5,?,3,4,5", r"line 2, column 2: '\?' is not a number"),
        ("1,250;2;3;4;5", "line 1: the comma in '1,250' may be a decimal or a thousands separator"),
        ("1.5,2,3,4,5\nnan,2,3,4,5", "holds NaN in sample 1"),
        ("1\0,\0002\0", "not UTF-8 text"),
    ],
)
def test_invalid_or_ambiguous_table_is_rejected(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(hj.HeliajaxError, match=message):
        list(Dataset(build_classifier(), tmp_path / "table.csv").read_batches())


def test_text_size_limit_applies_to_file_and_to_directory(tmp_path, monkeypatch):
    write_files(tmp_path, {"part1.csv": X, "part2.csv": X})
    monkeypatch.setattr(text_table, "MAX_TEXT_BYTES", (tmp_path / "part1.csv").stat().st_size)
    assert Dataset(build_classifier(), tmp_path / "part1.csv").total == len(X)
    with pytest.raises(hj.HeliajaxError, match="but the limit is"):
        Dataset(build_classifier(), tmp_path)
    with pytest.raises(hj.HeliajaxError, match="but the limit is"):
        Dataset(build_classifier(), write_table(tmp_path, [*X, *X]))
