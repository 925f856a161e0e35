import numpy as np
import pytest

import heliajax as hj
from heliajax.runtime.datasets import Dataset
from tests.support.classifier import build_classifier, draw_samples

X, LABELS = draw_samples(25)


def read_samples(data, size=7, **options):
    batches = list(Dataset(build_classifier(), data, **options).read_batches(size))
    assert [batch.start for batch in batches] == list(range(0, size * len(batches), size))
    inputs = np.concatenate([batch.inputs[0] for batch in batches])
    return inputs, np.concatenate([batch.arrays["labels"] for batch in batches])


def write_one_file(directory):
    np.savez_compressed(directory / "a.npz", input_0=X[:, None], labels=LABELS, notes=np.array([{}]))
    return directory / "a.npz"


def write_shards(directory):
    for index in range(13):
        rows = slice(2 * index, 2 * index + 2)
        np.savez(directory / f"part{index}.npz", input_0=X[rows], labels=LABELS[rows])
    np.savez(directory / "part99.npz", input_0=X[:0], labels=LABELS[:0])
    (directory / "._part1.npz").write_text("left by macOS")
    (directory / "README.txt").write_text("not data")
    return directory


def write_file_per_sample(directory):
    for index in range(25):
        np.savez(directory / f"{index}.npz", input_0=X[index], labels=LABELS[index])
    return directory


def write_file_per_key(directory):
    np.save(directory / "input_0.npy", np.asfortranarray(X))
    np.save(directory / "labels.npy", LABELS.astype(">u2"))
    return directory


def generate_reused_buffer(directory):
    buffer = np.empty((5, 5), np.int8)
    for start in range(0, 25, 5):
        buffer[:] = X[start : start + 5]
        yield [buffer, LABELS[start : start + 5].tolist()]


SOURCES = [
    *(write_one_file, write_shards, write_file_per_sample, write_file_per_key, generate_reused_buffer),
    lambda _: (X, LABELS),
    lambda _: {"input_0": X * 0.5 + 0.1, "labels": LABELS[:, None]},
    lambda _: [((X[:9],), LABELS[:9]), ({"input_0": X[9:]}, LABELS[9:])],
]


@pytest.mark.parametrize("source", SOURCES)
def test_every_layout_gives_same_samples_in_order(tmp_path, source):
    x, labels = read_samples(source(tmp_path))
    np.testing.assert_array_equal(x, X[:, None], strict=True)
    np.testing.assert_array_equal(labels[:, 0], LABELS)


def test_limit_applies_to_inputs_and_separate_labels(tmp_path):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", LABELS)
    x, labels = read_samples(tmp_path / "x.npy", labels=tmp_path / "y.npy", limit=10)
    assert (x[:, 0].tolist(), labels[:, 0].tolist()) == (X[:10].tolist(), LABELS[:10].tolist())


def test_loader_is_read_only_up_to_limit():
    def generate_forever():
        while True:
            yield X, LABELS

    assert len(read_samples(generate_forever(), limit=60)[0]) == 60


def test_unselected_batches_are_not_read(tmp_path):
    np.savez(tmp_path / "a.npz", input_0=X, labels=LABELS)
    batches = list(Dataset(build_classifier(), tmp_path / "a.npz").read_batches(4, lambda index: index % 2 == 1))
    assert [bool(batch.inputs) for batch in batches] == [False, True] * 3 + [False]
    assert batches[3].inputs[0][:, 0].tolist() == X[12:16].tolist()
    assert batches[3].arrays["labels"][:, 0].tolist() == LABELS[12:16].tolist()


def test_floats_round_half_away_and_saturate():
    (batch,) = Dataset(build_classifier(), np.array([[0.25, -0.25, 1e300, -np.inf, 0.2]] * 2)).read_batches()
    assert batch.inputs[0][0, 0].tolist() == [1, -1, 127, -128, 0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"mfcc": X}, "found mfcc; the model's inputs need the keys input_0"),
        ({"input_0": X, "input_1": X}, "found input_1, but the model has only input_0, output_0"),
        (X.astype(np.int16), "input_0 is int16; the model needs int8 codes or real values"),
        (X.astype(np.uint8), "input_0 is uint8"),
        (X.T, r"input_0 has shape \(5, 25\); for N samples it must be \(N, 5\)"),
        ((X, LABELS[1:]), "there are 25 samples but 24 labels"),
        ((X, LABELS.astype(str)), "the labels are text"),
        ({"input_0": X, "output_0": X[1:, :3]}, "input_0 holds 25 samples but output_0 holds 24"),
        ([(X, LABELS), X], r"batch 1: found input_0 \(int8\), but batch 0 holds"),
        ([(X, LABELS, LABELS)], "batch 0: found 3 items"),
        ([{"input_0": [[1.0], [2.0, 3.0]]}], "batch 0: .*not an array"),
        ((X, LABELS * 1j), "labels is complex"),
        (X[:0], "no samples"),
        (3, "give a path, arrays or batches"),
    ],
)
def test_invalid_data_is_rejected_with_cause(data, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        list(Dataset(build_classifier(), data).read_batches())


def test_invalid_shard_is_named_before_any_sample_is_read(tmp_path):
    np.savez(write_shards(tmp_path) / "part50.npz", input_0=X[:, :4], labels=LABELS)
    with pytest.raises(hj.HeliajaxError, match=r"part50\.npz: input_0 has shape"):
        Dataset(build_classifier(), tmp_path)
