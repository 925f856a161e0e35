"""`export_vectors`: the values, the generated C, and the files that it must not lose."""

import hashlib
import json
import re
import shutil
import subprocess
from dataclasses import asdict
from functools import partial

import jax
import numpy as np
import pytest

import heliajax as hj
from heliajax import Grid, HeliajaxError, Target
from tests.support.boards import (
    build_delay_line,
    build_network,
    build_quarter_model,
    build_running_sum,
    finish_model,
    rename_tensors,
)
from tests.support.defective_layers import EXAMPLES
from tests.support.graphs import Builder
from tests.support.tflite_micro import assert_same, create_interpreter, run_tflite_micro

STRICT_FLAGS = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]
UNSAFE_NAMES = ["*/ oops /* ??/\n\\", '../../up "%s" \u00e9\0', "file"]

# Returns the expected outputs from the file argv[1], with the byte at index argv[2] changed.
REPLAY_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#include "golden_selftest.h"
static unsigned char all[4096], *next = all;
static int run(void *context, int reset, const void *const inputs[], const void *outputs[]) {
    fwrite(inputs[0], 1, golden_input_bytes[0], stderr);
    fputc(reset, stderr);
    for (int i = 0; i < GOLDEN_OUTPUTS; i++) { outputs[i] = next; next += golden_output_bytes[i]; }
    return context != NULL;
}
static void print(void *context, const char *text) { (void)context; fputs(text, stdout); }
int main(int count, char **argv) {
    if (!fread(all, 1, sizeof all, fopen(argv[1], "rb"))) return 100;
    if (count > 2) all[atoi(argv[2])] ^= 1;
    return (int)golden_selftest(run, print, count > 3 ? argv : NULL);
}
"""

# The convolution that CMSIS-NN documents, computed from the headers alone. Returns the mismatch count.
CONVOLUTION_SOURCE = """
#include "layers/000_conv_2d/test_data.h"
#define C(name) GOLDEN_000_CONV_2D_##name
#define A(name) golden_000_conv_2d_##name
int main(void) {
    int mismatch_count = 0;
    for (int i = 0; i < C(DST_SIZE); i++) {
        int o = i % C(OUT_CH), column = i / C(OUT_CH) % C(OUTPUT_W), row = i / C(OUT_CH) / C(OUTPUT_W);
        int depth = C(FILTER_Y) * C(FILTER_X) * C(IN_CH), right_shift = -A(output_shift)[o];
        int64_t sum = A(biases)[o], y;
        for (int k = 0; k < depth; k++) {
            int h = row * C(STRIDE_Y) - C(PAD_Y) + k / C(IN_CH) / C(FILTER_X) * C(DILATION_Y);
            int w = column * C(STRIDE_X) - C(PAD_X) + k / C(IN_CH) % C(FILTER_X) * C(DILATION_X);
            if (h >= 0 && h < C(INPUT_H) && w >= 0 && w < C(INPUT_W))
                sum += A(weights)[o * depth + k]
                       * (A(input)[(h * C(INPUT_W) + w) * C(IN_CH) + k % C(IN_CH)] + C(INPUT_OFFSET));
        }
        y = (sum * A(output_mult)[o] + (1 << 30)) >> 31;
        y = ((y + (1 << (right_shift - 1)) - (y < 0)) >> right_shift) + C(OUTPUT_OFFSET);
        y = y < C(OUT_ACTIVATION_MIN) ? C(OUT_ACTIVATION_MIN) : y > C(OUT_ACTIVATION_MAX) ? C(OUT_ACTIVATION_MAX) : y;
        mismatch_count += y != A(output_ref)[i];
    }
    return mismatch_count;
}
"""


def find_tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def compile_program(directory, text, tmp_path):
    (tmp_path / "main.c").write_text(text)
    sources = [tmp_path / "main.c", *directory.glob("*.c")]
    subprocess.run([find_tool("gcc"), *STRICT_FLAGS, "-I", directory, *sources, "-o", tmp_path / "main"], check=True)
    return lambda *arguments: subprocess.run([tmp_path / "main", *arguments], capture_output=True)


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vectors")
    return directory, hj.export_vectors(build_network(), directory)


def test_files_hold_what_tflite_micro_computes(exported):
    directory, manifest = exported
    golden, samples, layers = (dict(np.load(directory / f"{name}.npz")) for name in ("golden", "samples", "layers"))
    assert {key: (x.shape, x.dtype) for key, x in golden.items()} == {
        "input_0": ((1, 5, 4, 2), np.int8),
        "output_0": ((1, 2), np.int8),
    }
    assert_same(samples["output_0"], run_tflite_micro(build_network(), samples["input_0"]))
    tflm = create_interpreter(build_network().to_bytes(), keep_tensors=True)
    tflm.set_input(golden["input_0"], 0)
    tflm.invoke()
    assert_same(golden["output_0"], tflm.get_output(0))
    assert list(layers) == ["input_0", "conv", "flat", "hidden", "logits"]
    for [tensor] in (layer["outputs"] for layer in manifest["layers"]):
        assert_same(layers[tensor["key"]][0], tflm.GetTensor(tensor["index"], 0)["tensor_data"])


def test_manifest_and_the_c_array_hold_the_model(exported):
    directory, manifest = exported
    array = bytes(map(int, re.findall(r"\d+", (directory / "golden_model.c").read_text().split("=")[1])))
    assert array == build_network().to_bytes()
    assert manifest == json.loads((directory / "manifest.json").read_text())
    assert manifest["model"]["sha256"] == hashlib.sha256(array).hexdigest()
    assert manifest["target"] == {"rounding": "double", "core": "m55", "multipliers": "float64", "runtime": "helia_rt"}
    assert set(manifest["samples"]) == {"searched", "random", "extreme"}


def test_search_meets_ties_and_both_limits_in_every_layer(exported):
    directory, manifest = exported
    layers, x = np.load(directory / "layers.npz"), np.load(directory / "samples.npz")["input_0"]
    # With scale 0.06 and zero point -100, ReLU6 clamps at the quantized value 0.
    assert [(layers[key].min(), layers[key].max()) for key in ("conv", "hidden")] == [(-100, 0), (-128, 127)]
    assert all(layer["samples_at"]["rounding"] for layer in manifest["layers"] if layer["operator"] != "reshape")
    single = hj.Model(build_network().graph, Target(rounding="single"))(x)
    failing_samples = np.flatnonzero((single != layers["logits"]).any((1, 2))).tolist()
    assert failing_samples[0] == 0
    assert manifest["builds"][0]["fails_on"] == failing_samples


def test_same_arguments_give_the_same_bytes_and_a_seed_changes_them(tmp_path):
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        assert len(hj.export_vectors(build_quarter_model(), tmp_path / name, seed=seed, samples=9)["samples"]) == 9
    assert read_tree(tmp_path / "a") == read_tree(tmp_path / "b")
    assert (tmp_path / "a/samples.npz").read_bytes() != (tmp_path / "c/samples.npz").read_bytes()


def test_layer_headers_suffice_to_run_the_kernel(exported, tmp_path):
    assert compile_program(exported[0], CONVOLUTION_SOURCE, tmp_path)().returncode == 0


def test_selftest_fails_on_one_changed_byte_and_diff_locates_it_in_the_log(exported, tmp_path):
    samples = np.load(exported[0] / "samples.npz")
    expected_path = tmp_path / "expected.bin"
    samples["output_0"].tofile(expected_path)
    run = compile_program(exported[0], REPLAY_SOURCE, tmp_path)
    passed = run(expected_path)
    assert (passed.returncode, passed.stderr) == (0, b"".join(x.tobytes() + b"\1" for x in samples["input_0"]))
    byte_count = samples["output_0"].size
    assert [run(expected_path, str(index)).returncode for index in range(byte_count)] == [1] * byte_count
    assert run(expected_path, "0", "fail").returncode == 255
    (tmp_path / "serial.log").write_bytes(run(expected_path, "5").stdout)
    [mismatch] = hj.diff(build_network(), tmp_path / "serial.log", inputs=exported[0]).mismatches
    assert (mismatch.count, mismatch.sample, mismatch.index) == (1, 2, (0, 1))


def test_selftest_prints_every_type_as_diff_reads_it(tmp_path):
    build = Builder()
    x = build.add_call("quantize", build.add_input((1, 20), "float32"), out=Grid.of(0.3, 0, 16))
    build.add_call("dequantize", x)
    build.add_call("equal", *[build.add_call("requantize", x, out=Grid.of(0.5, 0))] * 2)
    model = hj.Model(build.build_graph())
    hj.export_vectors(model, tmp_path / "out", samples=5)
    samples = np.load(tmp_path / "out/samples.npz")
    (tmp_path / "expected.bin").write_bytes(
        b"".join(samples[f"output_{n}"][i].tobytes() for i in range(5) for n in range(4))
    )
    process = compile_program(tmp_path / "out", REPLAY_SOURCE, tmp_path)(tmp_path / "expected.bin")
    (tmp_path / "serial.log").write_bytes(process.stdout)
    result = hj.diff(model, tmp_path / "serial.log", inputs=tmp_path / "out")
    assert (process.returncode, result.matches, len(result.compared)) == (0, True, 4)


def test_stream_resets_once(tmp_path):
    x, sums = np.array([[1, 2], [3, 4], [5, 6]], np.int8), np.array([[1, 2], [4, 6], [9, 12]], np.int8)
    hj.export_vectors(build_running_sum(), tmp_path / "out", x, stream=True)
    assert_same(np.load(tmp_path / "out/samples.npz")["output_0"][:, 0], sums)
    assert hj.diff(build_running_sum(), {"output_0": sums}, inputs=tmp_path / "out").matches
    sums.tofile(tmp_path / "expected.bin")
    process = compile_program(tmp_path / "out", REPLAY_SOURCE, tmp_path)(tmp_path / "expected.bin")
    assert (process.returncode, list(process.stderr[2::3])) == (0, [1, 0, 0])


@pytest.mark.parametrize(("initial", "expected"), [([-7, 9], [-7, 9, 10]), ([3, 3], [3, 3, 3])])
def test_initial_values_that_a_reset_would_lose_are_streamed(tmp_path, initial, expected):
    manifest = hj.export_vectors(build_delay_line(np.int8([initial])), tmp_path / "out", np.int8([[10], [20], [30]]))
    assert manifest["state"] == ("carried" if 10 in expected else "reset")
    assert np.load(tmp_path / "out/samples.npz")["output_0"].ravel().tolist() == expected


@pytest.mark.parametrize("compiler", [["gcc"], ["arm-none-eabi-gcc", "-mcpu=cortex-m55", "-mfloat-abi=hard"]])
def test_any_tensor_names_are_safe(tmp_path, compiler):
    model, directory = rename_tensors(build_quarter_model(), UNSAFE_NAMES), tmp_path / "deep/out"
    hj.export_vectors(model, directory, np.array([[1.0, -2, 5, -6]]), name="net")
    assert all(re.fullmatch(r"deep/out/[\w/]+\.\w+", path.as_posix(), re.ASCII) for path in read_tree(tmp_path))
    layers = np.load(directory / "layers.npz")
    assert list(layers) == ["input_0", "tensor_2", "tensor_3"]
    assert layers["tensor_2"].tolist() == [[[1, -1, 2, -2]]]
    assert len(hj.diff(model, dict(layers)).compared) == 2
    (tmp_path / "all.c").write_text("".join(f'#include "{path}"\n' for path in directory.rglob("*.[ch]")))
    subprocess.run([find_tool(compiler[0]), *compiler[1:], *STRICT_FLAGS, "-c", "all.c"], cwd=tmp_path, check=True)


def test_kernel_is_exported_for_provided_arguments(tmp_path):
    x = np.array([[1, -2, 5, -6]], np.int8)
    arguments = {"input": x, "filter": np.eye(4, dtype=np.int8), "bias": [0] * 4, "multiplier": 2**30, "shift": -1}
    for rounding, y in {"double": [[1, -1, 2, -2]], "single": [[0, 0, 1, -1]]}.items():
        hj.export_vectors(hj.kernels.fully_connected_s8, tmp_path, arguments, target=Target(rounding))
        assert {key: x.tolist() for key, x in np.load(tmp_path / "golden.npz").items()} == {
            "input_0": x.tolist(),
            "output_0": y,
        }
    case = tmp_path / "layers/000_fully_connected_s8"
    assert "S8_OUTPUT_MULTIPLIER 1073741824\n" in (case / "config_data.h").read_text()
    assert "const int32_t golden_000_fully_connected_s8_biases[4]" in (case / "biases_data.h").read_text()


def test_kernel_input_is_searched_for_a_rounding_tie(tmp_path):
    kernel = partial(hj.quant.requantize, multiplier=2**30, shift=-9)
    hj.export_vectors(kernel, tmp_path, {"val": jax.ShapeDtypeStruct((2,), np.int32)})
    golden = np.load(tmp_path / "golden.npz")
    assert golden["output_0"].tolist() != [(int(x) + 512) >> 10 for x in golden["input_0"]]


def test_support_function_with_a_kernel_in_its_name_gets_the_general_layout(tmp_path):
    def pool_svdf_rows(lhs):
        return lhs.max(1)

    hj.export_vectors(pool_svdf_rows, tmp_path, {"lhs": np.array([[1, 7, 2]], np.int8)})
    assert "_LHS_DIMS {1, 3}\n" in (tmp_path / "layers/000_pool_svdf_rows/config_data.h").read_text()
    assert np.load(tmp_path / "golden.npz")["output_0"].tolist() == [7]


def test_bad_arguments_are_rejected_before_anything_is_written(tmp_path):
    build = Builder()
    build.add_call("gather", build.add_constant((5, 2), Grid.of(1.0, 0)), build.add_input((3,), "int32", 0, 4))
    for source, options, message in [
        (build_quarter_model(), {"name": "my model"}, "letters, digits or underscores"),
        (build_quarter_model(), {"samples": 0}, "1 or more"),
        (build_quarter_model(), {"samples": 10**9}, "at most"),
        (build_quarter_model(), {"data": np.zeros((2, 5), np.int8)}, "shape"),
        (finish_model(build), {}, "give data"),
        (finish_model(build), {"data": np.int32([[0, 5, 1]])}, "0 to 4"),
        (build_quarter_model(), {"data": np.float32([[0, 1, np.nan, 2]])}, "NaN"),
        (lambda x: -x, {"data": {"x": np.float32([np.nan])}}, "NaN"),
        (hj.kernels.softmax_s8, {"data": {"input": np.zeros(3, np.int8)}}, "missing .*'multiplier'"),
    ]:
        with pytest.raises(HeliajaxError, match=message):
            hj.export_vectors(source, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


QUARTER_INPUTS = np.int8([[16, 32, 48, 64], [0, 16, 32, 48]])


@pytest.mark.parametrize("has_name_key", [True, False])
def test_second_model_keeps_the_first_and_both_can_be_exported_again(tmp_path, has_name_key):
    manifest = hj.export_vectors(build_quarter_model(), tmp_path, QUARTER_INPUTS, name="first")
    if not has_name_key:  # As in release 0.1.0.
        del manifest["name"], manifest["vectors_directory"]
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    first_files = read_tree(tmp_path)
    for x in (np.int8([[1, 2]]), np.int8([[3, 4]])):
        manifest = hj.export_vectors(build_running_sum(), tmp_path, x, name="second")
        assert first_files.items() <= read_tree(tmp_path).items()
        assert hj.diff(build_running_sum(), {"output_0": x}, inputs=tmp_path / "second_vectors").matches
    assert {"second_model.c", "second_selftest.c", "second_vectors/golden.npz"} <= manifest["files"].keys()
    assert all((tmp_path / layer["headers"] / "test_data.h").is_file() for layer in manifest["layers"])

    second_files = read_tree(tmp_path).items() - first_files.items()
    hj.export_vectors(build_quarter_model(), tmp_path, QUARTER_INPUTS[1:], name="first")
    assert second_files <= read_tree(tmp_path).items()
    assert hj.diff(build_quarter_model(), {"output_0": np.int8([[0, 1, 2, 3]])}, inputs=tmp_path).matches


@pytest.mark.parametrize(
    ("model_path", "data_path"),
    [("m.tflite", "out/samples.npz"), ("m.tflite", "link.npz"), ("m.tflite", "shards"), ("out/golden_model.c", None)],
)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_export_does_not_overwrite_its_inputs(tmp_path, monkeypatch, model_path, data_path, is_loaded):
    monkeypatch.chdir(tmp_path)
    build_quarter_model().save("m.tflite")
    hj.export_vectors(build_quarter_model(), "out", QUARTER_INPUTS)
    (tmp_path / "link.npz").symlink_to("out/samples.npz")
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/0.npz").hardlink_to("out/samples.npz")
    before = read_tree(tmp_path)
    source = hj.load(model_path) if is_loaded else model_path
    with pytest.raises(HeliajaxError, match="would overwrite the input"):
        hj.export_vectors(source, "out", data_path or QUARTER_INPUTS, samples=1, force=True)
    assert read_tree(tmp_path) == before


def test_model_read_from_a_c_array_is_exported_as_its_bytes(tmp_path):
    hj.export_vectors(build_quarter_model(), tmp_path / "a", QUARTER_INPUTS)
    hj.export_vectors(tmp_path / "a/golden_model.c", tmp_path / "b", QUARTER_INPUTS)
    assert (tmp_path / "a/golden_model.c").read_bytes() == (tmp_path / "b/golden_model.c").read_bytes()


@pytest.mark.parametrize(("defect", "is_data_dependent"), [("T1", False), ("P9", True)])
def test_manifest_lists_every_defect(tmp_path, defect, is_data_dependent):
    model = hj.Model(EXAMPLES[defect][0])
    inputs = np.zeros((1, *model.inputs[0].shape), model.inputs[0].dtype)
    entries = hj.export_vectors(model, tmp_path, inputs)["defects"]
    assert [(entry["defect"], entry["data_dependent"]) for entry in entries] == [(defect, is_data_dependent)]
    assert entries == [asdict(finding) for finding in model.defects]
