"""What the vectors leave open: default geometry, `vmap`, the reference core and bad arguments."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heliajax import HeliajaxError, Target, kernels
from heliajax.kernels.softmax import EXP_LUT, ONE_BY_ONE_LUT
from tests.support import vectors

UNIT_SCALE = {"multiplier": 2**30, "shift": 1}
pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


@settings(max_examples=8, derandomize=True, deadline=None)
@given(size=pairs, taps=pairs, stride=pairs, padding=st.sampled_from(["SAME", "VALID"]))
def test_transpose_convolution_scatters_each_input_over_its_taps(size, taps, stride, padding):
    rng = np.random.default_rng(0)
    x, filter = rng.integers(-2, 3, (*size, 2), np.int8), rng.integers(-1, 2, (3, *taps, 2), np.int8)
    full = np.zeros((*(n * s + k for n, s, k in zip(size, stride, taps, strict=True)), 3), int)
    for iy, ix, ky, kx in np.ndindex(*size, *taps):
        full[iy * stride[0] + ky, ix * stride[1] + kx] += filter[:, ky, kx] @ (x[iy, ix] + 1)
    crop = [
        slice(max(k - s, 0) // 2, max(k - s, 0) // 2 + n * s) if padding == "SAME" else slice((n - 1) * s + k)
        for n, s, k in zip(size, stride, taps, strict=True)
    ]
    actual = kernels.transpose_conv_wrapper_s8(
        x[None], filter, **UNIT_SCALE, input_offset=1, stride=stride, padding=padding
    )
    np.testing.assert_array_equal(actual[0], full[tuple(crop)])


@pytest.mark.parametrize(
    "name", ["convolve_wrapper_s16", "transpose_conv_wrapper_s8", "softmax_s16", "svdf_s8", "lstm_unidirectional_s16"]
)
def test_vmap_matches_python_loop(name):
    case = vectors.get_arguments(next(iter(vectors.read_cases(vectors.SUBSET_DIRECTORY / f"arm_{name}.npz").values())))
    inputs = np.stack([case["input"], ~case["input"]])

    def run_kernel(x):
        return vectors.BINDINGS[f"arm_{name}"](case | {"input": x}, Target())[""]

    np.testing.assert_array_equal(jax.jit(jax.vmap(run_kernel))(inputs), [run_kernel(x) for x in inputs])


def test_default_softmax_tables_match_tflite_micro_checksums():
    assert (EXP_LUT.sum(), ONE_BY_ONE_LUT.sum()) == (1694030, 11653643)


@pytest.mark.parametrize(("core", "expected"), [("reference", 32767), ("portable", -32768)])
def test_64_bit_result_past_30_bits_wraps_only_on_the_device(core, expected):
    x, filter = np.int16([0]), np.int8([[0]])
    assert kernels.fully_connected_s16(x, filter, [3 * 2**29], **UNIT_SCALE, target=Target(core=core)) == expected


IMAGE, ROWS = np.zeros((1, 2, 2, 3), np.int8), np.zeros((2, 3), np.int8)
GATE = kernels.LstmGate(ROWS, np.zeros((2, 2), np.int8), 2**30, 0, 2**30, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.fully_connected_s16(ROWS, ROWS, **UNIT_SCALE), "input is int8; it must be int16"),
        (lambda: kernels.fully_connected_s16([0], [[0]], multiplier=1, shift=8), r"shift holds 8.*\[-31, 7\]"),
        (lambda: kernels.fully_connected_s4(ROWS, ROWS, filter_shape=(2, 3), **UNIT_SCALE), "take 3 bytes, not 6"),
        (lambda: kernels.transpose_conv_wrapper_s8(IMAGE, IMAGE[..., :2], **UNIT_SCALE), r"\(O, KH, KW, C\)"),
        (lambda: kernels.batch_matmul_s8(np.zeros((3, 2, 3), np.int8), IMAGE[0], **UNIT_SCALE), "do not broadcast"),
        (lambda: kernels.pad_s8(ROWS, pre_pad=(1, -1), post_pad=(0, 0)), "pre_pad is"),
        (lambda: kernels.activation_s16([0], type="relu"), "one of 'SIGMOID', 'TANH'"),
        (lambda: kernels.softmax_s16([0], **UNIT_SCALE, exp_lut=[0]), "513 entries"),
        (lambda: kernels.lstm_calculate_gate_s8_s16(ROWS, ROWS, gate=GATE), r"hidden state has shape \(2, 3\)"),
        (lambda: kernels.lstm_calculate_gate_s8_s16(ROWS, gate={}), "must be an LstmGate"),
    ],
)
def test_error_names_invalid_argument(call, message):
    with pytest.raises(HeliajaxError, match=message):
        call()
