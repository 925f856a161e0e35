"""Seeded mutation of `.npz` and `.npy` files: `python -m tests.support.fuzz_arrays COUNT [SEED]`.

Each file must load or give a heliajax error, within the limits on memory and time. Nothing is compiled.
"""

import io
import random
import sys
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

import heliajax as hj
from heliajax.formats.npz_reader import read_arrays
from heliajax.runtime.datasets import Dataset
from tests.support.classifier import build_classifier, compute_scores, draw_samples
from tests.support.resource_limits import limit_cpu_time, limit_memory

EXTRA_MEMORY_BYTES = 2**28
TIMEOUT_SECONDS = 2
TOKENS = [
    *(b"-1", b"0", b"True", b"9" * 12, b"9" * 30, b"1e9", b"()", b"((((((((", b"[('a','i1')]", b"None", b"{}", b"[]"),
    *(b"|O", b"<U9", b"|V0", b"|S0", b">i8", b"<f2", b"<c8", b"<M8", b"(9,9)i1", b"i1,i1", b"T", b"'", b"\\", b"#"),
    *(b"\xff" * 4, b"\0" * 4, b"\xff\xff\xff\x7f", b"\2\0", b"\3\0", b"L"),
]


def _encode_npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def _mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        anywhere = rng.randrange(len(data) + 1)
        in_header = rng.randrange(80)
        in_zip_directory = max(len(data) - rng.randrange(220), 0)
        offset = rng.choice([anywhere, in_header, in_zip_directory])
        token = rng.choice([rng.randbytes(1), rng.randbytes(1), rng.choice(TOKENS)])
        kind = rng.random()
        if kind < 0.6:
            data[offset : offset + len(token)] = token
        elif kind < 0.9:
            # Replaces a few bytes and removes padding, so that a header keeps its length.
            data[offset : offset + (cut := rng.randrange(4))] = token
            data = data.replace(b" " * (len(token) + 1), b" " * (cut + 1), 1)
        else:
            del data[offset : offset + rng.choice([1, 8, 10**6])]
    return bytes(data)


def generate_files(seed):
    """Yields files forever: a damaged `.npy`, a damaged archive, or a valid archive with a damaged member."""
    rng, (x, labels) = random.Random(seed), draw_samples(9)
    inputs = [_encode_npy(x), _encode_npy(np.asfortranarray(x)), _encode_npy(x, (2, 0)), _encode_npy(x[0])]
    others = {
        "labels": _encode_npy(labels.astype(">i4")),
        "output_0": _encode_npy(compute_scores(x).astype(np.float16)),
    }
    while True:
        members, kind = {"input_0": rng.choice(inputs), **others}, rng.randrange(3)
        if kind == 0:
            yield _mutate_bytes(members["input_0"], rng)
            continue
        if kind == 1:
            key = rng.choice(list(members))
            members[key] = _mutate_bytes(members[key], rng)
        with zipfile.ZipFile(file := io.BytesIO(), "w", rng.choice([0, zipfile.ZIP_DEFLATED])) as archive:
            for key, data in members.items():
                with archive.open(f"{key}.npy", "w", force_zip64=rng.random() < 0.5) as member:
                    member.write(data)
        yield file.getvalue() if kind == 1 else _mutate_bytes(file.getvalue(), rng)


def fuzz_readers(count, seed, directory):
    """Counts the reads, whole and in batches, that succeed and that are rejected. Any other outcome raises."""
    path, outcomes = Path(directory) / "mutated.npz", Counter()
    readers = {"whole": read_arrays, "batches": lambda path: list(Dataset(build_classifier(), path).read_batches(4))}
    for _, data in zip(range(count), generate_files(seed), strict=False):
        path.write_bytes(data)
        for name, read in readers.items():
            try:
                with limit_cpu_time(TIMEOUT_SECONDS):
                    read(path)
                outcomes[name, "loaded"] += 1
            except hj.HeliajaxError:
                outcomes[name, "rejected"] += 1
    return outcomes


if __name__ == "__main__":
    warnings.simplefilter("error")
    with tempfile.TemporaryDirectory() as directory:
        # Starts JAX's threads, which reserve address space, before the limit is set.
        Dataset(build_classifier(), draw_samples(9)[0]).batch_size  # noqa: B018
        limit_memory(EXTRA_MEMORY_BYTES)
        start = time.process_time()
        outcomes = fuzz_readers(int(sys.argv[1]), int((sys.argv[2:] or [0])[0]), directory)
        print(dict(sorted(outcomes.items())), f"in {time.process_time() - start:.0f} s")
