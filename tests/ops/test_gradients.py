"""Gradients of the rectifiers, roots, reductions and data movement, against independent float references."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from heliajax import Grid, ops
from tests.support.calls import assert_gradient, make_qarray

RNG = np.random.default_rng(0)
# Distinct codes that avoid the zero point, so that there are no ties and no non-differentiable points.
CODES = RNG.permutation(np.setdiff1d(np.arange(-128, 128), [5]))
X = make_qarray(CODES[:96].reshape(2, 4, 3, 4), 0.041, 5)
Y = make_qarray(CODES[96:192].reshape(2, 4, 3, 4), 0.041, 5)
POSITIVE = make_qarray(np.arange(-127, 128), 0.02, -128)
NARROW_GRID = Grid.of(0.01, -20)
INDICES = np.int32([[1, 3], [0, 2], [1, 3]])
MASK = RNG.random(X.shape) < 0.5

SATURATING = [
    (ops.requantize, lambda x: x, [X], {}),
    (ops.relu, lambda x: x * (x > 0), [X], {}),
    (ops.leaky_relu, lambda x: jnp.maximum(x, 0.3 * x), [X], {"alpha": 0.3}),
    (ops.prelu, lambda x, a: x.clip(0) + a * x.clip(None, 0), [X, make_qarray([20, -40, 70, 5], 0.01)], {}),
    (ops.elu, lambda x: x.clip(0) + jnp.exp(x.clip(None, 0)) - 1, [X], {}),
    (ops.hard_swish, lambda x: x * (x / 6 + 0.5).clip(0, 1), [X], {}),
    (ops.abs, lambda x: jnp.maximum(x, -x), [X], {}),
    (ops.sqrt, lambda x: x**0.5, [POSITIVE], {}),
    (ops.rsqrt, lambda x: x**-0.5, [POSITIVE], {}),
    (ops.mean, lambda x: (x[:, 0] + x[:, 1] + x[:, 2] + x[:, 3]) / 4, [X], {"axis": 1}),
    (ops.sum, lambda x: x @ np.ones(4, np.float32), [X], {"axis": -1}),
    (
        ops.cumsum,
        lambda x: x @ np.tri(4, k=-1, dtype=np.float32),
        [make_qarray(X.codes, 0.02)],
        {"axis": 3, "exclusive": True, "reverse": True},
    ),
]


@pytest.mark.parametrize(
    ("op", "reference", "operands", "attributes"), SATURATING, ids=lambda x: getattr(x, "__name__", "")
)
def test_gradient_matches_float_and_is_zero_when_saturated(op, reference, operands, attributes):
    assert_gradient(op, reference, operands, out=NARROW_GRID, **attributes)


def make_reference(rearrange):
    """Returns a float reference from `rearrange`, a NumPy function of the flat indices of `X`. Index -1 gives 0."""
    indices = rearrange(np.arange(X.codes.size).reshape(X.shape))
    return lambda x: jnp.append(x, 0)[indices]


def split_phases(x):
    return [x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]


PADDINGS = ((0, 0), (1, 2), (2, 0), (0, 1))
SQUARE = make_qarray(X.codes.reshape(2, 4, 4, 3), 0.041, 5)
BLOCKS = make_qarray(X.codes.reshape(4, 2, 2, 6), 0.041, 5)


def interleave_phases(parts):
    batch, height, width, channels = parts[0].shape
    image = jnp.zeros((batch, 2 * height, 2 * width, channels))
    for index, part in enumerate(parts):
        image = image.at[:, index // 2 :: 2, index % 2 :: 2].set(part)
    return image


NON_SATURATING = {
    "relu6": (ops.relu6, lambda x: jnp.where((x > 0) & (x < 6), x, 0), [make_qarray(X.codes, 0.083, 5)]),
    "l2_normalization": (ops.l2_normalization, lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), [X]),
    "maximum": (ops.maximum, lambda a, b: jnp.where(a > b, a, b), [X, Y]),
    "minimum": (ops.minimum, lambda a, b: jnp.where(a < b, a, b), [X, Y]),
    "select": (lambda a, b: ops.select(MASK, a, b), lambda a, b: a * MASK + b * ~MASK, [X, Y]),
    "reduce_max": (lambda x: ops.reduce_max(x, axis=1), lambda x: jnp.sort(x, 1)[:, -1], [X]),
    "reduce_min": (lambda x: ops.reduce_min(x, axis=1), lambda x: jnp.sort(x, 1)[:, 0], [X]),
    "concatenate": (lambda *xs: ops.concatenate(*xs, axis=1), lambda *xs: jnp.hstack(xs), [X, Y]),
    "pack": (lambda *xs: ops.pack(*xs, axis=0), lambda *xs: jnp.array(xs), [X, Y]),
    "unpack": (lambda x: ops.unpack(x, axis=2)[1], lambda x: x[:, :, 1], [X]),
    "split": (lambda x: ops.split(x, count=2, axis=-1)[1], lambda x: x[..., 2:], [X]),
    "split_v": (lambda x: ops.split_v(x, sizes=(1, -1), axis=1)[1], lambda x: x[:, 1:], [X]),
    "pad": (
        lambda x: ops.pad(x, margins=PADDINGS),
        make_reference(lambda i: np.pad(i, PADDINGS, constant_values=-1)),
        [X],
    ),
    "padv2": (
        lambda x, value: ops.padv2(x, value, margins=PADDINGS),
        lambda x, value: jnp.pad(x - value, PADDINGS) + value,
        [X, make_qarray(9, 0.041, 5)],
    ),
    "mirror_pad": (
        lambda x: ops.mirror_pad(x, margins=PADDINGS),
        make_reference(lambda i: np.pad(i, PADDINGS, "reflect")),
        [X],
    ),
    "reshape": (lambda x: ops.reshape(x, shape=(-1, 6)), make_reference(lambda i: i.reshape(16, 6)), [X]),
    "squeeze": (lambda x: ops.squeeze(ops.expand_dims(x, axis=2)), lambda x: x, [X]),
    "transpose": (lambda x: ops.transpose(x, permutation=(3, 2, 1, 0)), make_reference(lambda i: i.T), [X]),
    "reverse": (lambda x: ops.reverse(x, axis=1), make_reference(lambda i: i[:, ::-1]), [X]),
    "tile": (lambda x: ops.tile(x, multiples=(1, 2, 1, 1)), make_reference(lambda i: np.hstack([i, i])), [X]),
    "broadcast_to": (
        lambda x: ops.broadcast_to(x, shape=(2, *X.shape)),
        make_reference(lambda i: np.array([i, i])),
        [X],
    ),
    "fill": (lambda x: ops.fill(x, shape=(2, 3)), lambda x: x * np.ones((2, 3), np.float32), [make_qarray(9, 0.1)]),
    "slice": (lambda x: ops.slice(x, begin=(1, 0, 1, 0), size=(1, 2, -1, 4)), lambda x: x[1:, :2, 1:], [X]),
    "dynamic_slice": (lambda x: ops.dynamic_slice(x, np.int32([1, 0, 0, 0]), size=(1, 4, 3, 4)), lambda x: x[1:], [X]),
    "strided_slice": (
        lambda x: ops.strided_slice(x, begin=(0, 3, 0, 1), end=(2, 0, 3, 4), strides=(1, -2, 1, 2)),
        make_reference(lambda i: i[:, 3:0:-2, :, 1::2]),
        [X],
    ),
    "gather": (lambda x: ops.gather(x, INDICES, axis=1), make_reference(lambda i: i[:, INDICES]), [X]),
    "gather_nd": (lambda x: ops.gather_nd(x, INDICES), make_reference(lambda i: i[INDICES[:, 0], INDICES[:, 1]]), [X]),
    "embedding_lookup": (lambda x: ops.embedding_lookup(INDICES[:, 0], x), make_reference(lambda i: i[[1, 0, 1]]), [X]),
    "scatter_nd": (
        lambda x: ops.scatter_nd(np.int32([[2], [0]]), x, shape=(3, 4, 3, 4)),
        make_reference(lambda i: np.array([i[1], np.full_like(i[0], -1), i[0]])),
        [X],
    ),
    "dynamic_update_slice": (
        lambda x, y: ops.dynamic_update_slice(x, y, np.int32([1, 0, 0, 0])),
        lambda x, y: jnp.concatenate([x[:1], y]),
        [X, make_qarray(Y.codes[:1], 0.041, 5)],
    ),
    "space_to_depth": (
        lambda x: ops.space_to_depth(x, block=2),
        lambda x: jnp.concatenate(split_phases(x), 3),
        [SQUARE],
    ),
    "depth_to_space": (lambda x: ops.depth_to_space(x, block=2), lambda x: interleave_phases(jnp.split(x, 4, 3)), [X]),
    "space_to_batch_nd": (
        lambda x: ops.space_to_batch_nd(x, block=(2, 2), margins=((0, 0), (0, 1))),
        lambda x: jnp.concatenate(split_phases(jnp.pad(x, ((0, 0), (0, 0), (0, 1), (0, 0))))),
        [X],
    ),
    "batch_to_space_nd": (
        lambda x: ops.batch_to_space_nd(x, block=(2, 2), crops=((1, 0), (0, 0))),
        lambda x: interleave_phases(jnp.split(x, 4))[:, 1:],
        [BLOCKS],
    ),
    "resize_nearest_neighbor": (
        lambda x: ops.resize_nearest_neighbor(x, size=(8, 5)),
        make_reference(lambda i: i.repeat(2, 1)[:, :, [0, 0, 1, 1, 2]]),
        [X],
    ),
    "resize_bilinear": (
        lambda x: ops.resize_bilinear(x, size=(7, 8), half_pixel_centers=True),
        lambda x: jax.image.resize(x, (2, 7, 8, 4), "linear"),
        [X],
    ),
    "variables": (lambda x: ops.read_variable(ops.assign_variable(Y, x)), lambda x: x, [X]),
}


@pytest.mark.parametrize("name", NON_SATURATING)
def test_non_saturating_operator_has_float_gradient(name):
    assert_gradient(*NON_SATURATING[name], saturates=False)


@pytest.mark.parametrize("op", [ops.sqrt, ops.rsqrt, ops.l2_normalization])
def test_root_of_zero_has_finite_gradient(op):
    zeros = make_qarray([0, 0], 0.1)
    out = None if op is ops.l2_normalization else NARROW_GRID

    def sum_outputs(values):
        return op(replace(zeros, values=values), out=out).values.sum()

    gradient = jax.jit(jax.grad(sum_outputs))(jnp.zeros(2))
    assert np.isfinite(gradient).all()


def test_quantize_passes_gradient_only_inside_its_range():
    gradient = jax.grad(lambda x: ops.dequantize(ops.quantize(x, out=Grid.of(0.1))).sum())
    assert gradient(np.float32([-13, -12.8, 0.03, 12.7, 13])).tolist() == [0, 1, 1, 1, 0]
