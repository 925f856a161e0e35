"""Arithmetic on sizes, shapes and indices, on concrete and on traced values."""

import itertools
import math
import re

import jax
import numpy as np
import pytest

from heliajax import HeliajaxError, quant


def test_middle_block_requires_contiguous_reduced_axes_before_unreduced_ones():
    cases = list(
        itertools.product(itertools.product((1, 2), (1, 3), (1, 5), (1, 7)), itertools.product((0, 1), repeat=4))
    )
    mapped = jax.jit(jax.vmap(quant.reduce_get_middle_block_from_arrays))(*np.array(cases).swapaxes(0, 1))
    for (dims, axes), *traced in zip(cases, *map(np.asarray, mapped), strict=True):
        sizes = [n for n in dims if n > 1]
        match = re.fullmatch("(0*)(1+)(0+)", "".join(str(a) for n, a in zip(dims, axes, strict=True) if n > 1))
        for found, *block in (quant.reduce_get_middle_block_from_arrays(dims, axes), traced):
            assert found == bool(match)
            if match:
                assert block == [math.prod(sizes[slice(*match.span(group))]) for group in (1, 2, 3)]


def test_static_shapes_give_python_conditions_inside_jit():
    @jax.jit
    def count_if_shapes_differ(x, y):
        return quant.cmsis_nn_shape_product(x.shape) if quant.check_broadcast_required(x.shape, y.shape) else 0

    assert count_if_shapes_differ(np.zeros((1, 2, 3, 4)), np.zeros((1, 2, 1, 4))) == 24
    assert count_if_shapes_differ(np.zeros((1, 2, 3, 4)), np.zeros((1, 2, 3, 4))) == 0
    assert quant.cmsis_nn_shape_product(()) == 1


def test_shapes_can_be_traced():
    dims = np.array([[1, 2, 3, 4], [5, 6, 7, 8]])
    assert quant.cmsis_nn_dim_at((5, 6, 7, 8), 2) == 7
    assert jax.vmap(quant.cmsis_nn_dim_at)(dims, np.array([3, 0])).tolist() == [4, 5]
    assert jax.vmap(quant.cmsis_nn_shape_product)(dims).tolist() == [24, 1680]
    assert jax.vmap(quant.check_broadcast_required, (0, None))(dims, dims[0]).tolist() == [False, True]


def test_size_overflow_propagates():
    size = 1
    for factor in (65536, 65536, 65536, 65536, 0):
        size = quant.size_mul(size, factor)
    assert size == quant.size_add(size, 1) == -1


@pytest.mark.parametrize(("align_corners", "half_pixel_centers"), list(itertools.product((False, True), repeat=2)))
def test_nearest_neighbours_follow_float32_arithmetic(align_corners, half_pixel_centers):
    rows = [(i, n, m) for n in range(1, 30) for m in range(2, 30) for i in range(m)]
    index, size, outputs = np.array(rows, np.int32).T
    scale = np.float32(size - align_corners) / np.float32(outputs - align_corners)
    offset = np.float32(0.5 * half_pixel_centers)
    position = ((np.float32(index) + offset) * scale).astype(np.float64)
    expected = np.minimum(np.floor(position + 0.5 * align_corners), size - 1).astype(np.int32)

    def compute_indices(*arrays):
        return quant.get_nearest_neighbor(*arrays, offset, align_corners, half_pixel_centers)

    for function in (compute_indices, jax.jit(jax.vmap(compute_indices))):
        np.testing.assert_array_equal(function(index, size, scale), expected, strict=True)


def test_only_half_pixel_centers_clamp_negative_indices():
    assert quant.get_nearest_neighbor(0, 4, 1.0, -0.5) == -1
    assert quant.get_nearest_neighbor(0, 4, 1.0, -0.5, half_pixel_centers=True) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quant.cmsis_nn_dim_at((1, 2, 3, 4), 4), "index holds 4"),
        (lambda: quant.check_broadcast_required((1, 2), (1, 2)), "must hold four values"),
        (lambda: quant.cmsis_nn_shape_product((65536, 65536)), "more than 4294967295 elements"),
        (lambda: quant.cmsis_nn_shape_product((2, -1)), "shape holds -1"),
        (lambda: quant.get_nearest_neighbor(0, 0, 1.0), "input_size holds 0"),
    ],
)
def test_invalid_shapes_are_rejected(call, message):
    with pytest.raises(HeliajaxError, match=message):
        call()
