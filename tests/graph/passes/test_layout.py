"""The exported graph of a float network has no reshape or transpose that cancels, and keeps the module's integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import heliajax as hj
from heliajax import ops
from heliajax.graph.frontends.capture import capture_graph
from heliajax.graph.passes.layout import optimize_layouts
from heliajax.runtime.model import Model
from tests.support.tflite_micro import assert_same, draw_random_inputs, run_tflite_micro
from tests.support.training import make_normal_data


def convolve_channels_first(x, size, seed):
    spatial_rank = x.ndim - 2
    kernel = make_normal_data(4, x.shape[1], *(size,) * spatial_rank, seed=seed) / 4
    return lax.conv(x, kernel, (1,) * spatial_rank, "SAME")


def apply_gated_block(x):
    features = jax.nn.relu(convolve_channels_first(x.transpose(0, 3, 1, 2), 3, 1))
    gate = jax.nn.sigmoid(convolve_channels_first(features.mean((2, 3), keepdims=True), 1, 2))
    return convolve_channels_first(features * gate, 1, 3).transpose(0, 2, 3, 1)


def apply_classifier(x):
    x = x.transpose(0, 2, 1)
    features = jnp.concatenate([x, convolve_channels_first(x, 3, 1)], 1)
    features = jnp.pad(features, ((0, 0), (0, 0), (1, 0)))[:, 1:, ::2]
    features = jnp.where(features > 0, features, make_normal_data(6, 1) * features)
    return features.reshape(len(x), -1) @ make_normal_data(24, 2)


def embed_patches(x):
    features = convolve_channels_first(x.transpose(0, 3, 1, 2), 1, 1)
    return features.reshape(len(x), 4, -1).transpose(0, 2, 1)


def apply_residual_blocks(x):
    for seed in range(3):
        kernel = make_normal_data(3, 3, 3, seed=seed) / 3
        x = x + lax.conv_general_dilated(x, kernel, (1,), [(2, 0)], dimension_numbers=("NWC", "WIO", "NWC"))
    return x


@pytest.mark.parametrize(
    ("source", "shape", "max_reshape_count"),
    [
        (apply_gated_block, (5, 6, 3), 0),
        (apply_classifier, (7, 3), 2),
        (apply_residual_blocks, (8, 3), 2),
        (embed_patches, (2, 3, 3), 1),
    ],
)
def test_export_has_no_transpose_and_the_integers_of_the_module(source, shape, max_reshape_count):
    x = make_normal_data(8, *shape)
    network = hj.nn.from_float(source, x)
    model = hj.convert(network)
    operators = [node.op for node in model.graph.nodes]
    assert "transpose" not in operators
    assert operators.count("reshape") <= max_reshape_count
    assert_same(run_tflite_micro(model, model.inputs[0].quantize(x)), network(x).codes)


def test_residual_network_streams_after_its_reshapes_are_removed():
    x = make_normal_data(8, 8, 3)
    network = hj.nn.from_float(apply_residual_blocks, x)
    window_model, streaming_model = hj.convert(network), hj.convert(network, streaming=True)
    frames = window_model.inputs[0].quantize(x[:1])
    streamed = run_tflite_micro(streaming_model, frames[0][:, None], stream=True)
    assert_same(streamed.ravel(), run_tflite_micro(window_model, frames).ravel())


QPARAMS = hj.Grid.of(0.1, 3)


def apply_random_operator(x, earlier, rng):
    axis = int(rng.integers(x.ndim))
    match rng.integers(9):
        case 0 | 1:
            return ops.transpose(x, permutation=tuple(rng.permutation(x.ndim).tolist()))
        case 2 if x.ndim < 5:
            return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])
        case 3 if x.ndim < 5 and x.size % 2 == 0 and rng.integers(2):
            return x.reshape(1, 2, 1, -1, 1)
        case 3 if axis and rng.integers(2):
            return x.reshape(*x.shape[: axis - 1], -1, *x.shape[axis + 1 :])
        case 3:
            return ops.concatenate(x, x, axis=axis)
        case 4:
            return ops.pad(x, margins=tuple((int(other == axis), 0) for other in range(x.ndim)))
        case 5 if x.ndim < 5:
            return x[(slice(None),) * axis + (slice(None, None, 2),)]
        case 6 if x.ndim < 5:
            return ops.reduce_max(x, axis=(axis,), keepdims=x.ndim < 3 or bool(rng.integers(2)))
        case 7:
            constant = rng.integers(-20, 20, x.shape[axis:], np.int8)
            return ops.sub(x, hj.QArray(constant, QPARAMS), out=QPARAMS)
        case _:
            return ops.add(x, next(other for other in earlier if other.shape == x.shape), out=QPARAMS)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**16))
def test_random_graph_keeps_its_integers(seed):
    def run_network(floats):
        rng = np.random.default_rng(seed)
        tensors = [ops.quantize(floats, out=QPARAMS)]
        for _ in range(8):
            tensors.append(apply_random_operator(tensors[-1], tensors, rng))
        return tensors[-1], tensors[int(rng.integers(1, 9))]

    graph, target = capture_graph(run_network, [jax.ShapeDtypeStruct((2, 3, 3), np.float32)])
    original, optimized = Model(graph, target), Model(optimize_layouts(graph), target)
    inputs = draw_random_inputs(original, 2)
    assert_same(run_tflite_micro(optimized, *inputs), run_tflite_micro(original, *inputs))
