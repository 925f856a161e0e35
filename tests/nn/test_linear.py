"""The weighted layers against their float counterparts in Flax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from tests.support.training import (
    assert_close,
    assert_exported_exactly,
    call_jitted,
    compute_weighted_sum,
    make_normal_data,
)

CONVOLUTIONS = {
    "strided": (4, 6, (3, 2), {"strides": (2, 1)}),
    "grouped": (4, 6, (3, 3), {"feature_group_count": 2, "padding": ((2, 0), (0, 1)), "kernel_dilation": (1, 2)}),
    "depthwise": (4, 8, (3, 3), {"feature_group_count": 4, "strides": 2}),
    "causal": (4, 5, (3,), {"padding": "CAUSAL", "kernel_dilation": 4}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_with_batch_norm_matches_flax_values_and_gradients(name):
    *sizes, options = CONVOLUTIONS[name]
    layer = hj.nn.Conv(*sizes, batch_norm=True, **options, rngs=nnx.Rngs(0))
    conv = nnx.Conv(*sizes, use_bias=False, **options, rngs=nnx.Rngs(0))
    norm = nnx.BatchNorm(sizes[1], rngs=nnx.Rngs(0))
    conv.kernel[...] = layer.kernel[...]
    norm.scale[...] = layer.norm.scale[...] = jnp.linspace(-1, 2, sizes[1])
    x = make_normal_data(6, *(9,) * len(sizes[2]), 4) + 1

    @nnx.jit
    def compute_gradients(net, x):
        def compute_loss(net, x):
            y = net(x)
            y = y.dequantize() if isinstance(y, hj.QArray) else y
            return compute_weighted_sum(y), y

        return nnx.grad(compute_loss, argnums=(0, 1), has_aux=True)(net, x)

    (gradients, input_gradient), y = compute_gradients(nnx.Sequential(hj.nn.Quantize(), layer), x)
    (flax_gradients, flax_input_gradient), expected = compute_gradients(nnx.Sequential(conv, norm), x)
    assert_close(y, expected)
    assert_close(input_gradient, flax_input_gradient)
    assert_close(gradients["layers"][1]["kernel"][...], flax_gradients["layers"][0]["kernel"][...], 0.05)
    norm_gradients = gradients["layers"][1]["norm"]
    for parameter in ("scale", "bias"):
        assert_close(norm_gradients[parameter][...], flax_gradients["layers"][1][parameter][...], 0.1)


def test_eval_after_one_batch_matches_training_eagerly_and_under_jit():
    net = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(7, 5, batch_norm=True, activation="relu", rngs=nnx.Rngs(0)))
    x = make_normal_data(32, 7)
    trained = net(x)
    assert trained.zero_point == -128
    assert_exported_exactly(net, x)
    assert_close(net(x).dequantize(), trained.dequantize(), 0.002)
    np.testing.assert_array_equal(net(x).codes, call_jitted(net, x).codes)


def test_bias_is_preserved_with_tiny_weights():
    layer = hj.nn.Linear(
        7, 3, kernel_init=nnx.initializers.normal(1e-9), bias_init=jax.nn.initializers.ones, rngs=nnx.Rngs(0)
    )
    net, x = nnx.Sequential(hj.nn.Quantize(), layer), make_normal_data(8, 7)
    call_jitted(net, x)
    model = assert_exported_exactly(net, x)
    output = model(model.inputs[0].quantize(x))
    np.testing.assert_allclose(model.outputs[0].dequantize(output), 1, atol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x, rngs: hj.nn.Conv(8, 4, (3, 3), rngs=rngs)(x),
            r"Conv: the input has shape \(2, 5, 5, 3\).* must be 8",
        ),
        (lambda x, rngs: hj.nn.Conv(3, 4, (7, 7), padding="VALID", rngs=rngs)(x), "Conv: a window that spans"),
        (
            lambda x, rngs: hj.nn.Linear(3, 4, rngs=rngs)(x.dequantize()),
            "Linear: the input is a float32 array.*Quantize",
        ),
        (lambda x, rngs: hj.nn.Quantize()(x.codes), "Quantize: the input is int8; it must be float"),
        (lambda x, rngs: hj.nn.Quantize()(3), "Quantize: the input is int; it must be float"),
        (lambda x, rngs: hj.nn.Conv(3, 4, (3, 3), 1.5, rngs=rngs), "strides is 1.5; it must be an integer"),
        (lambda x, rngs: hj.nn.Add()(x, x.reshape(2, 75)), "Add: shapes .* do not broadcast"),
        (lambda x, rngs: hj.nn.Mean(4)(x), "Mean: axis is 4, but the input has 4 axes"),
        (lambda x, rngs: hj.nn.Conv(3, 4, (3, 3), padding="CAUSAL", rngs=rngs), "padding is 'CAUSAL'"),
        (lambda x, rngs: hj.nn.Conv(3, 4, (3, 3, 3), rngs=rngs), "only 1-D and 2-D"),
        (lambda x, rngs: hj.nn.Conv(3, 4, 3, feature_group_count=2, rngs=rngs), "feature_group_count is 2"),
        (lambda x, rngs: hj.nn.Linear(3, 4, activation="gelu", rngs=rngs), "activation is 'gelu'"),
        (lambda x, rngs: hj.nn.max_pool(x, (2, 2), padding=2), "only 'SAME' or 'VALID'"),
    ],
)
def test_error_names_the_layer_and_the_cause(call, message):
    x = hj.ops.quantize(make_normal_data(2, 5, 5, 3), out=hj.Grid.of(0.1))
    with pytest.raises(hj.HeliajaxError, match=message):
        call(x, nnx.Rngs(0))
