"""Cases in which quantization tools commonly give different results in training and on the device."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from tests.support.tflite_micro import run_tflite_micro
from tests.support.training import (
    assert_close,
    assert_exported_exactly,
    call_jitted,
    copy_state,
    make_normal_data,
    run_sgd_step,
)

nn = hj.nn
X = make_normal_data(8, 12, 8)


@pytest.mark.parametrize(
    ("bits", "make_layer"),
    [
        (8, lambda **options: nn.Linear(8, 8, weight_bits=4, **options)),
        (16, lambda **options: nn.DepthwiseConv(4, 3, depth_multiplier=2, **options)),
        (8, lambda **options: nn.ConvTranspose(8, 8, 2, 2, **options)),
    ],
    ids=["linear", "depthwise", "transpose"],
)
def test_batch_norm_trains_with_degenerate_scales_and_zero_variance(bits, make_layer):
    layer = make_layer(batch_norm=True, rngs=nnx.Rngs(0))
    layer.norm.scale[...] = jnp.float32([1, -1, 0, 1e-9, 1, -0.3, 0, 2])
    layer.kernel[...] *= np.arange(8) != 4
    net, x = nnx.Sequential(nn.Quantize(bits=bits), layer), X[..., : layer.in_features]
    losses = [run_sgd_step(net, x, 0.3) for _ in range(20)]
    assert all(np.isfinite(leaf).all() for leaf in copy_state(net))
    assert losses[-1] < 0.7 * losses[0]
    assert np.all(abs(layer.norm.scale[...][np.int32([2, 3, 6])]) > 1e-6)
    assert_exported_exactly(net, x, run_model=False)


def test_convolution_with_a_device_defect_is_exported_without_it():
    net = nnx.Sequential(nn.Quantize(), nn.Conv(8, 4, 5, 2, rngs=nnx.Rngs(0)))
    call_jitted(net, X)
    model = assert_exported_exactly(net, X, run_model=False)
    assert not hj.load(model.to_bytes()).defects
    assert [node.attributes["padding"] for node in model.graph.nodes if node.op == "conv_2d"] == ["VALID"]


def test_causal_dilated_convolution_ignores_later_inputs():
    net = nnx.Sequential(nn.Quantize(), nn.Conv(8, 4, 3, padding="CAUSAL", kernel_dilation=4, rngs=nnx.Rngs(0)))
    call_jitted(net, X)
    model = assert_exported_exactly(net, X, run_model=False)
    changed = X * np.where(np.arange(12) == 2, -1, 1)[:, None]
    original_output, changed_output = (run_tflite_micro(model, model.inputs[0].quantize(x)) for x in (X, changed))
    assert np.flatnonzero((original_output != changed_output).any((0, 2))).tolist() == [2, 6, 10]


def test_depthwise_scales_with_a_multiplier_are_per_output_channel():
    gains = np.float32([1, 100, 0.01, 10])
    layer = nn.DepthwiseConv(2, 3, depth_multiplier=2, rngs=nnx.Rngs(0))
    reference = nnx.Conv(2, 4, 3, feature_group_count=2, rngs=nnx.Rngs(0))
    layer.kernel[...] = reference.kernel[...] = reference.kernel[...] * gains
    net, x = nnx.Sequential(nn.Quantize(bits=16), layer), X[..., :2]
    assert_close(call_jitted(net, x).dequantize() / gains, reference(x) / gains, 0.2)
    model = assert_exported_exactly(net, x, run_model=False)
    filter = next(tensor for tensor in model.graph.tensors if tensor.constant)
    np.testing.assert_allclose(filter.scale, abs(reference.kernel[...]).max((0, 1)) / 127, rtol=1e-6)
