import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import heliajax as hj
from heliajax.formats import npz_reader
from heliajax.formats.npz_reader import read_arrays, read_headers
from heliajax.formats.npz_writer import encode_npz, stream_npz

DTYPES = arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes()
WRITERS = [np.save, np.savez, np.savez_compressed]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(arrays.arrays(DTYPES, arrays.array_shapes()), st.sampled_from("CF"), st.sampled_from(WRITERS), st.integers(0, 5))
def test_numpy_files_are_read_whole_and_by_rows(tmp_path_factory, x, order, save, start):
    path = tmp_path_factory.getbasetemp() / ("saved.npy" if save is np.save else "saved.npz")
    x = np.asarray(x, order=order)
    save(path, **{"arr" if save is np.save else "input_0": x})
    native, start = x.astype(x.dtype.newbyteorder("=")), start % len(x)
    np.testing.assert_array_equal(read_arrays(path)["input_0"], native, strict=True)
    with read_headers(path)["input_0"].open_rows() as read_rows:
        np.testing.assert_array_equal(read_rows(start, len(x)), native[start:], strict=True)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", input_0=np.array([CreatesFileWhenUnpickled(tmp_path / "unpickled")]))
    with pytest.raises(hj.HeliajaxError, match=r"a\.npz: input_0: the array holds pickled"):
        read_arrays(tmp_path / "a.npz")
    assert not (tmp_path / "unpickled").exists()


def test_header_larger_than_file_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "|i1", "fortran_order": False, "shape": (2**40,)})
    with pytest.raises(hj.HeliajaxError, match="truncated"):
        read_arrays(tmp_path / "a.npz")


def test_read_arrays_enforces_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(npz_reader, "MAX_WHOLE_BYTES", 150)
    np.savez_compressed(tmp_path / "a.npz", a=np.zeros(100, np.int8), b=np.zeros(100, np.int8))
    with pytest.raises(hj.HeliajaxError, match="200 bytes; the limit is 150"):
        read_arrays(tmp_path / "a.npz")


def test_npy_file_with_appended_arrays_is_rejected(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, np.arange(3))
        np.save(file, np.arange(3))
    with pytest.raises(hj.HeliajaxError, match="bytes follow the array"):
        read_arrays(tmp_path / "a.npy")


def test_flipped_bit_in_archive_is_detected(tmp_path):
    np.savez(path := tmp_path / "a.npz", input_0=np.zeros(20000, np.int8))
    data = bytearray(path.read_bytes())
    data[15000] ^= 1
    path.write_bytes(data)
    with pytest.raises(hj.HeliajaxError, match="damaged"), read_headers(path)["input_0"].open_rows() as read_rows:
        read_rows(0, 9000), read_rows(9000, 20000)


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits require Linux")
def test_mutated_files_load_or_are_rejected():
    command = [sys.executable, "-m", "tests.support.fuzz_arrays", "1500"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("loaded") == result.stdout.count("rejected") == 2


@pytest.mark.parametrize("compress", [False, True])
def test_writers_produce_identical_bytes_that_numpy_reads(tmp_path, compress):
    x = np.arange(24, dtype=np.int16).reshape(6, 4)
    (tmp_path / "a.npz").write_bytes(encode_npz({"file": x.T, "a/b": x > 3}, compress=compress))
    batches = [{"file": x.T[rows], "a/b": x[rows] > 3} for rows in (slice(1), slice(1, 6))]
    assert stream_npz(tmp_path / "b.npz", batches, compress=compress) == 6
    with np.load(tmp_path / "b.npz") as written:
        np.testing.assert_array_equal(written["file"], x.T, strict=True)
        np.testing.assert_array_equal(written["a/b"], x > 3, strict=True)
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()
