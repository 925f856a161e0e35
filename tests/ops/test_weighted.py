import jax
import numpy as np
import pytest
from jax import lax

import heliajax as hj
from heliajax import Grid, HeliajaxError, Target, kernels, ops, quant
from tests.support.calls import (
    assert_gradient,
    assert_matches_micro,
    draw_activations,
    draw_bias,
    draw_grid,
    draw_weights,
    make_qarray,
    serialize_call,
    set_target,
)

LAYOUT = {"dimension_numbers": ("NHWC", "OHWI", "NHWC")}
# The operator, its input and filter shapes, the axis of output channels, its attributes and its float reference.
LAYERS = {
    "conv": (
        ops.conv_2d,
        (2, 6, 5, 4),
        (6, 3, 2, 2),
        0,
        {"stride": (2, 1), "dilation": (1, 2)},
        lambda x, w: lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), feature_group_count=2, **LAYOUT),
    ),
    "depthwise": (
        ops.depthwise_conv_2d,
        (2, 6, 5, 3),
        (1, 2, 3, 6),
        3,
        {"stride": (1, 2)},
        lambda x, w: lax.conv_general_dilated(x, w.swapaxes(0, 3), (1, 2), "SAME", feature_group_count=3, **LAYOUT),
    ),
    # The padding, 1, is no multiple of the stride.
    "transpose": (
        ops.transpose_conv,
        (2, 3, 4, 3),
        (6, 5, 3, 3),
        0,
        {"stride": (2, 3), "output_shape": (2, 6, 12, 6)},
        lambda x, w: jax.linear_transpose(
            lambda y: lax.conv_general_dilated(y, w.swapaxes(0, 3), (2, 3), "SAME", **LAYOUT),
            np.zeros((2, 6, 12, 6), np.float32),
        )(x)[0],
    ),
    "fully_connected": (ops.fully_connected, (2, 9, 21), (6, 21), 0, {}, lambda x, w: x @ w.T),
}


def draw_call(name, bits=8, weight_bits=8, bias_bits=32):
    rng = np.random.default_rng(bits + weight_bits)
    op, input_shape, filter_shape, axis, attributes, _ = LAYERS[name]
    x = draw_activations(rng, input_shape, bits)
    if (name, weight_bits) == ("fully_connected", 4):
        axis = None
    filter = draw_weights(rng, filter_shape, 1.0, weight_bits, axis)
    bias = None if bias_bits is None else draw_bias(rng, 6, x, filter, bias_bits)
    out = draw_grid(rng, bits, 1.5)
    return op, (x, filter, bias), attributes | {"out": out}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "bits", "weight_bits", "bias_bits"),
    [
        *((name, 8, 8, 32) for name in LAYERS),
        *((name, 16, 8, 64) for name in LAYERS),
        *((name, 8, 4, 32) for name in LAYERS if name != "transpose"),
        *((name, 16, 8, 32) for name in ("conv", "fully_connected")),
        ("transpose", 16, 8, 16),
    ],
)
def test_every_width_matches_micro(name, bits, weight_bits, bias_bits):
    op, operands, attributes = draw_call(name, bits, weight_bits, bias_bits)
    activation = "relu6" if bits == 8 else None
    assert_matches_micro(op, operands, check_loaded=bias_bits == 64, activation=activation, **attributes)


@pytest.mark.parametrize("name", LAYERS)
def test_gradient_matches_float_and_is_zero_when_clamped(name):
    op, operands, attributes = draw_call(name)
    float_product = LAYERS[name][-1]
    assert_gradient(op, lambda x, w, b: float_product(x, w) + b, operands, activation="relu", **attributes)


@pytest.mark.parametrize(("name", "device_uses_int32"), [("conv", True), ("fully_connected", False)])
def test_declared_type_of_absent_bias_affects_micro_but_not_device(name, device_uses_int32):
    op, operands, attributes = draw_call(name, 16, bias_bits=None)
    int64_codes = assert_matches_micro(op, operands, int32_bias=False, **attributes).codes
    int32_codes = assert_matches_micro(op, operands, int32_bias=True, **attributes).codes
    assert (int64_codes != int32_codes).any()
    device = op(*set_target(Target(), *operands), int32_bias=not device_uses_int32, **attributes)
    np.testing.assert_array_equal(device.codes, int32_codes if device_uses_int32 else int64_codes)


def test_same_padding_puts_odd_column_last():
    x = make_qarray(np.reshape([1, 2, 4, 8], (1, 1, 4, 1)), 1.0)
    filter = make_qarray(np.ones((1, 1, 3, 1)), 1.0)
    assert ops.conv_2d(x, filter, out=Grid.of(1.0), stride=(1, 2)).codes.ravel().tolist() == [7, 12]


@pytest.mark.parametrize(
    ("multipliers", "axis", "expected"), [("float64", None, 104), ("float32", None, 105), ("float32", 0, 104)]
)
def test_float32_multipliers_round_product_of_per_tensor_scales(multipliers, axis, expected):
    scale = np.full(() if axis is None else 2, 0.0059)
    operands = (
        make_qarray([[0]], 0.0833),
        make_qarray([[0], [0]], scale, axis=axis),
        make_qarray([61874] * 2, 0.0833 * scale, 0, 32, axis),
    )
    y = ops.fully_connected(*set_target(Target(multipliers=multipliers), *operands), out=Grid.of(0.291))
    assert y.codes.tolist() == [[expected] * 2]


def test_int4_pointwise_rounding_on_m55_depends_on_pixels_per_call():
    # The kernel rounds differently after its last block of four pixels: in all 3 pixels of one image,
    # but only in the last 2 of 6 when one call has both images.
    target = Target("single", runtime="tflm_2026_10")
    out = Grid.of(4.0)
    x = make_qarray(np.ones((2, 1, 3, 1)), 1.0, target=target)
    filter = make_qarray(np.ones((1, 1, 1, 1)), 1.0, bits=4, target=target)
    per_image = ops.conv_2d(x, filter, out=out)
    assert per_image.codes.ravel().tolist() == [1] * 6
    model = hj.load(serialize_call(ops.conv_2d, (x, filter), per_image), target=target)
    whole_batch = model(x.codes[None])[0]
    assert whole_batch.ravel().tolist() == [0, 0, 0, 0, 1, 1]
    arguments = {"filter_shape": filter.shape, "multiplier": 2**30, "shift": -1, "target": target}
    kernel_result = kernels.convolve_wrapper_s4(x.codes, quant.pack_int4(filter.codes), **arguments)
    np.testing.assert_array_equal(kernel_result, whole_batch)


@pytest.mark.parametrize(
    ("name", "widths", "message"),
    [
        ("depthwise", (16, 8, 32), "bias is int32; beside an int16 input it must be int64"),
        ("transpose", (8, 4, 32), "no int4 transpose"),
        ("conv", (16, 4, 64), "int4 weights with int16"),
    ],
)
def test_unsupported_widths_are_rejected(name, widths, message):
    op, operands, attributes = draw_call(name, *widths)
    with pytest.raises(HeliajaxError, match=message):
        op(*operands, **attributes)


def test_bias_with_wrong_scale_is_rejected():
    x = make_qarray([[1]], 0.5)
    filter = make_qarray([[1]], 0.5)
    bias = make_qarray([1], 0.5, bits=32)
    with pytest.raises(HeliajaxError, match=r"bias has scale 0\.5; it must be the input's times the weights', 0\.25"):
        ops.fully_connected(x, filter, bias, out=Grid.of(1.0))
