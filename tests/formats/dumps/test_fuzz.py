"""Mutated dumps load or give a heliajax error. `HELIAJAX_FUZZ_FILES` sets the number of files."""

import io
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from heliajax import Grid, HeliajaxError
from heliajax.formats.dumps import read_dump
from heliajax.graph import Graph, Node, Tensor
from tests.support.boards import build_chain_graph

resource = pytest.importorskip("resource")

FILE_COUNT = int(os.environ.get("HELIAJAX_FUZZ_FILES", 1500))
# Regression seeds above the default count: a NUL in a .npy header, on which NumPy's tokenizer raises.
REGRESSION_SEEDS = (27394,)
MEMORY_LIMIT_BYTES = 2**29
FRAGMENTS = [
    *(bytes([byte]) for byte in b'\0\n\r\t ,;:=|"#[](){}-.e\xff'),
    *(
        b"0x",
        b"nan",
        b"1e999",
        b"9" * 45,
        b"output_0",
        b"input_0",
        b"tensor_",
        b"/*",
        b"\x1b[",
        b"\xff\xfe",
        b"12:00:01",
    ),
    *("\u0663".encode(), "\u00b2".encode(), b"\xff\xff\xff\x7f", b"true"),
]


def encode_arrays(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def list_seed_files():
    x, y = np.arange(12, dtype=np.int8).reshape(4, 3), np.arange(8, dtype=np.int8).reshape(4, 2)
    table = "sample,input_0[0],input_0[1],input_0[2],output_0[0],output_0[1]\n0,12,-7,100,-128,127\n1,3,44,-90,5,-6\n"
    return [
        ("a.log", b"[00:00:01.000,000] <inf> app: input_0: 1, 2, 3\nms: 4\noutput_0[2] = {-128,\n 127}; // done\n"),
        ("a.log", b"0x2000 <y>: 0x80 0x7f\n0x2002: 0x05 0xfa\n"),
        ("a.log", b"I (7) app: output[0][1] = 5\nI (8) app: output[0][0] = -6\n"),
        ("a.txt", b"Scores: 0.003906, 0.996094 (12 ms)\n"),
        ("a.csv", table.encode()),
        ("a.csv", table.replace(",", ";").encode("utf-16")),
        ("a.csv", b'tensor,v0,v1,v2\ninput_0,1,"2,0",(3)\noutput_0,4,5,\n'),
        ("a.csv", b",0,1\n0,-128,127\n1,5,-6\n"),
        ("a.bin", y.tobytes()),
        ("a.npy", encode_arrays(np.save, y)),
        ("a.npz", encode_arrays(np.savez, input_0=x, output_0=y)),
        ("a.npz", encode_arrays(np.savez_compressed, input_0=x, output_0=y)),
    ]


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4, 8])):
        start = rng.randrange(len(data) + 1)
        span = slice(start, start + rng.choice([0, 1, 1, 2, 4, 20]))
        repeat_count = rng.choice([2, 3, 50, 5000]) if len(data) < 10_000 else 1
        data[span] = rng.choice([b"", rng.randbytes(len(data[span])), rng.choice(FRAGMENTS), data[span] * repeat_count])
    return data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data


def fuzz_reader(directory):
    """Runs in a separate process with a memory limit. Prints the number of files that loaded."""
    tensors = Tensor("q", (1, 3), np.dtype("int8"), Grid.of(1 / 256, -128)), Tensor("y", (1, 2), np.dtype("float32"))
    float_graph = Graph(tensors, (Node("dequantize", (0,), (1,)),), (0,), (1,))
    graphs = [build_chain_graph(), build_chain_graph(), build_chain_graph(bits=16), float_graph]
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_LIMIT_BYTES,) * 2)
    warnings.simplefilter("error")
    originals, loaded = list_seed_files(), 0
    for seed in (*REGRESSION_SEEDS, *range(FILE_COUNT)):
        rng = random.Random(seed)
        name, data = rng.choice(originals)
        (directory / name).write_bytes(mutate_bytes(data, rng))
        try:
            read_dump(rng.choice(graphs), directory / name, rng.choice(["decimal", "decimal", "unsigned", "hex"]))
            loaded += 1
        except HeliajaxError:
            pass
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    print(loaded)


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory use from /proc")
def test_mutated_dumps_load_or_are_rejected(tmp_path):
    command = [sys.executable, "-m", "tests.formats.dumps.test_fuzz", tmp_path]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=120 + FILE_COUNT / 20
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert FILE_COUNT / 20 < int(process.stdout) < FILE_COUNT * 0.9


if __name__ == "__main__":
    fuzz_reader(Path(sys.argv[1]))
