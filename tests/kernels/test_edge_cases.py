"""Clamps, offsets and ties that few vectors or random cases reach."""

import inspect

import jax
import numpy as np
import pytest

from heliajax import Target, kernels
from heliajax.kernels import lowering, reduction, resize
from heliajax.kernels.accumulate import Requantizer
from tests.support import integers, vectors

UNIT_SCALE = {"multiplier": 2**30, "shift": 1}
CLAMPING_KERNEL_VECTORS = [
    path
    for path in sorted(vectors.SUBSET_DIRECTORY.glob("*.npz"))
    if "activation_min" in inspect.signature(getattr(kernels, path.stem[4:], lambda: None)).parameters
]


@pytest.mark.parametrize("path", CLAMPING_KERNEL_VECTORS, ids=lambda path: path.stem)
def test_narrower_activation_range_clamps_reference_vectors_at_both_ends(path):
    target = Target(core="portable")
    cases = [
        (case, result[""])
        for case in vectors.read_cases(path).values()
        if (result := vectors.get_expected(case, target))
    ]
    case, unclamped = max(cases, key=lambda entry: len(np.unique(entry[1])))
    low, high = np.unique(unclamped)[[1, -2]].astype(np.int32)
    narrowed = vectors.get_arguments(case) | {"activation_min": low, "activation_max": high}
    np.testing.assert_array_equal(vectors.BINDINGS[path.stem](narrowed, target)[""], unclamped.clip(low, high))


@pytest.mark.parametrize(("kernel", "dtype"), [(kernels.svdf_s8, np.int8), (kernels.svdf_state_s16_s8, np.int16)])
def test_svdf_clamps_its_state_and_its_output(kernel, dtype):
    scaling = {f"{side}_{name}": value for side in ("input", "output") for name, value in UNIT_SCALE.items()}
    limits = {"input_activation_min": -5, "input_activation_max": 6}
    limits |= {"output_activation_min": -3, "output_activation_max": 4}
    x, state = np.int8([[-9], [2], [9]]), np.zeros((3, 1, 1), dtype)
    y, state = kernel(x, state, np.int8([[1]]), np.ones((1, 1), dtype), rank=1, **scaling, **limits)
    assert (state.ravel().tolist(), y.ravel().tolist()) == ([-5, 2, 6], [-3, 2, 4])


def test_fully_connected_layer_adds_both_offsets():
    y = kernels.fully_connected_s8(np.int8([1, 2]), np.int8([[3, 4]]), **UNIT_SCALE, input_offset=1, filter_offset=-1)
    assert y.tolist() == [2 * 2 + 3 * 3]


@pytest.mark.parametrize("padding", [(1, 0), (0, 1)])
def test_transpose_convolution_cuts_its_padding_from_the_top_and_the_left(padding):
    filter = np.arange(9, dtype=np.int8).reshape(1, 3, 3, 1)
    y = kernels.transpose_conv_wrapper_s8(
        np.ones((1, 1, 1, 1), np.int8), filter, **UNIT_SCALE, padding=padding, output_shape=(1, 2, 2, 1)
    )
    np.testing.assert_array_equal(y, filter[:, padding[0] :, padding[1] :][:, :2, :2])


@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("shifts", [[-1, -2, -4], [0, -1, -3], [0, 1, 2]], ids=["right", "mixed", "left"])
def test_bounded_requantization_breaks_ties_of_both_signs(shifts, rounding):
    accumulators, multiplier = np.arange(-70, 71, dtype=np.int32)[:, None], np.full(3, 2**30, np.int32)
    with jax.enable_x64(True):
        actual = jax.jit(lambda x: lowering.requantize(x, multiplier, np.int32(shifts), Target(rounding), 70))(
            accumulators
        )
    assert actual.tolist() == [[integers.requantize(x, 2**30, s, rounding) for s in shifts] for x in range(-70, 71)]


@pytest.mark.parametrize(("diff_min", "expected"), [(-1, [59, -59]), (0, [127, -128])])
def test_softmax_keeps_a_difference_that_equals_diff_min(diff_min, expected):
    # The scale is 1, so the probabilities, in units of 1/256, are e / (1 + e) and 1 / (1 + e).
    assert kernels.softmax_s8(np.int8([1, 0]), multiplier=2**30, shift=27, diff_min=diff_min).tolist() == expected


def test_mean_rounds_its_multiplier_down():
    # The sum is so large that the last bit of the multiplier, 2**31 / 3, decides the result.
    x, requantizer = np.int32([[2**29, 0, 0]]), Requantizer(np.int32(2**30), np.int32(2), 0, Target())
    with jax.enable_x64(True):
        actual = reduction.compute_mean(x, 0, 1, False, requantizer)
    assert actual.tolist() == [integers.requantize(2**29, 2**31 // 3, 1)]


def test_nearest_resize_rounds_ties_up():
    x = np.int8([10, 20, 30]).reshape(1, 1, 3, 1)
    assert resize.resize_nearest(x, (1, 5), True, False).ravel().tolist() == [10, 20, 20, 30, 30]


def test_pad_applies_pre_and_post_padding_per_axis():
    y = kernels.pad_s8(np.int8([[1]]), pre_pad=(1, 0), post_pad=(0, 2), pad_value=7)
    assert y.tolist() == [[7, 7, 7], [1, 7, 7]]
