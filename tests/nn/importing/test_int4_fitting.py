"""4-bit weights from `from_float` are fitted to their layer's output, and reach the saved file unchanged."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax

import heliajax as hj
from heliajax.graph import Node
from heliajax.nn.importing import weight_solver
from heliajax.nn.importing.weight_solver import LayerCall, solve_filter
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import make_normal_data

FULLY_CONNECTED = Node("fully_connected", (0, 1, 2), (3,))


def make_correlated_data(*shape, seed=0):
    common = make_normal_data(shape[0], *(1,) * (len(shape) - 1), seed=seed + 10)
    return np.asarray(common + 0.2 * make_normal_data(*shape, seed=seed))


def round_to_nearest(weights, axes):
    scale = np.abs(weights).max(axes, keepdims=True) / 7
    return np.round(weights / scale) * scale


def assert_int4(weights, axes):
    np.testing.assert_allclose(weights, round_to_nearest(weights, axes), rtol=1e-5, atol=1e-9)


def solve_matrix(weights, x, residuals=None, per_channel=True):
    residuals = np.zeros((len(x), len(weights))) if residuals is None else residuals
    return solve_filter(weights, [LayerCall(FULLY_CONNECTED, x, residuals, np.ones_like(residuals))], per_channel)


@pytest.mark.parametrize(
    ("op", "filter_shape", "groups"),
    [("conv_2d", (4, 3, 2, 4), 1), ("conv_2d", (4, 3, 2, 2), 2), ("depthwise_conv_2d", (1, 3, 2, 8), 4)],
)
def test_solver_reproduces_a_convolution_from_its_outputs(op, filter_shape, groups):
    """The starting filter is 0, so the result depends on the order of every patch's features."""
    channel_axis = 0 if op == "conv_2d" else 3
    expected = np.random.default_rng(0).integers(-7, 8, filter_shape).astype(np.float32)
    np.moveaxis(expected, channel_axis, 0)[:, 0, 0, 0] = 7
    x = np.asarray(make_normal_data(64, 7, 6, 4))
    layouts = ("NHWC", "OHWI" if op == "conv_2d" else "IHWO", "NHWC")
    y = lax.conv_general_dilated(x, expected, (2, 1), "SAME", None, (1, 2), layouts, groups)
    importance = np.where(y > 0, 1, 0.5) if groups > 1 else np.ones(y.shape)
    node = Node(op, (0, 1, 2), (3,), {"stride": (2, 1), "dilation": (1, 2), "padding": "SAME"})
    actual = solve_filter(np.zeros_like(expected), [LayerCall(node, x, np.asarray(y), importance)], True)
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_solver_is_near_the_optimum_of_an_exhaustive_search():
    weights, x = np.asarray(make_normal_data(8, 3, seed=1)), make_correlated_data(2048, 3)
    covariance = np.cov(x.T)
    codes = np.array([row for row in itertools.product(range(-7, 8), repeat=3) if max(map(abs, row)) == 7])
    projections = (weights @ covariance @ codes.T) ** 2 / np.einsum("ci,ij,cj->c", codes, covariance, codes)
    optimum = np.trace(weights @ covariance @ weights.T) - projections.max(1).sum()
    errors = solve_matrix(weights, x) - weights
    assert np.trace(errors @ covariance @ errors.T) < 2 * optimum


@pytest.mark.parametrize("per_channel", [True, False])
def test_result_does_not_depend_on_the_memory_limit(per_channel, monkeypatch):
    weights, x = np.asarray(make_normal_data(64, 40, seed=1)), make_correlated_data(64, 40)
    expected = solve_matrix(weights, x, per_channel=per_channel)
    assert_int4(expected, 1 if per_channel else None)
    monkeypatch.setattr(weight_solver, "_MAX_ARRAY_VALUES", 2**16)
    assert np.isclose(solve_matrix(weights, x, per_channel=per_channel), expected).mean() > 0.95


@pytest.mark.parametrize("x", [np.zeros((8, 64)), make_normal_data(1, 64), make_normal_data(16, 64)])
def test_scarce_calibration_data_does_not_overfit(x):
    weights = np.array(make_normal_data(16, 64, seed=1))
    weights[3] = 0
    actual = solve_matrix(weights, np.asarray(x), 0.1 * make_normal_data(len(x), 16, seed=2) * (weights[:, 0] != 0))
    assert not actual[3].any()
    # Rounding normal weights to nearest gives about 0.1.
    assert np.linalg.norm(actual - weights) < 0.15 * np.linalg.norm(weights)


def test_layer_above_the_size_limit_keeps_its_float_filter():
    weights = np.asarray(make_normal_data(2, 4097))
    assert_same(solve_matrix(weights, np.ones((2, 4097))), weights)


def test_outputs_of_low_importance_do_not_bias_the_fit():
    weights, x = np.float32([[7, -3, 2], [1, 7, -5]]), np.asarray(make_normal_data(256, 3))
    is_clamped = x @ weights.T < 0
    call = LayerCall(FULLY_CONNECTED, x, np.where(is_clamped, x[:, :2] * 4, 0), np.where(is_clamped, 1e-4, 1))
    np.testing.assert_allclose(solve_filter(weights, [call], True), weights, rtol=0.01)


def test_saved_model_has_fitted_weights_with_less_error_on_new_data():
    conv, head = nnx.Conv(4, 8, (3, 3), rngs=nnx.Rngs(0)), nnx.Linear(8, 4, rngs=nnx.Rngs(1))

    def apply_network(x, transform=lambda kernel, axes: kernel):
        kernel = transform(conv.kernel[...], (0, 1, 2))
        features = lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return jax.nn.relu(features).mean((1, 2)) @ transform(head.kernel[...], None)

    net = hj.nn.from_float(apply_network, make_correlated_data(256, 5, 5, 4), weight_bits=4)
    model = hj.convert(net)
    x = make_correlated_data(256, 5, 5, 4, seed=1)
    codes = run_tflite_micro(model, model.inputs[0].quantize(x))
    assert_same(net(x).codes, codes)
    filter = model.graph.get_operands(model.graph.nodes[0])[1]
    np.testing.assert_allclose(filter.dequantize(filter.data), np.moveaxis(net.layers[0].kernel[...], -1, 0), 1e-5)
    error = np.linalg.norm(model.outputs[0].dequantize(codes) - apply_network(x))
    assert error < 0.3 * np.linalg.norm(apply_network(x, round_to_nearest) - apply_network(x))


def test_shared_kernel_is_fitted_once_and_8_bit_kernel_is_unchanged():
    shared, head = make_normal_data(8, 8, seed=1) / 3, make_normal_data(8, 2, seed=2)
    x = make_correlated_data(64, 8)
    source = lambda x: jax.nn.relu(jax.nn.relu(x @ shared) @ shared) @ head  # noqa: E731
    net = hj.nn.from_float(source, x, weight_bits={"*": 4, "fully_connected_2": 8})
    first, second, last = net.layers
    assert first.kernel is second.kernel
    assert_int4(np.asarray(first.kernel[...]), None)
    assert_same(last.kernel[...], head)
