"""Float networks, however they are written, become the device's operators and compute the same function."""

import inspect

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import heliajax as hj
from tests.support.legalization import legalize_and_verify, legalize_function
from tests.support.training import make_normal_data

IMAGE, SIGNAL, VECTOR = (6, 5, 4), (9, 4), (4,)
KERNEL_2D, KERNEL_1D, MATRIX, CHANNELS = (
    make_normal_data(3, 3, 4, 4, seed=1),
    make_normal_data(3, 4, 4, seed=2),
    make_normal_data(4, 4, seed=3),
    make_normal_data(4, seed=4),
)
NEAR_ONE = np.float32([0.8, 1.0, -1.3, 1.5])


def convolve(x, kernel=KERNEL_2D, padding="SAME", strides=(1, 1), **options):
    numbers = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NWC", "WIO", "NWC")
    strides = strides[: x.ndim - 2]
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=numbers, **options)


def apply_batch_norm(x):
    return (x - CHANNELS) * (lax.rsqrt(CHANNELS * CHANNELS + 1) * NEAR_ONE) + CHANNELS[::-1]


def apply_channels_first_block(x):
    x = x.transpose(0, 3, 1, 2)
    y = jax.nn.relu(
        lax.conv(x, KERNEL_2D.transpose(3, 2, 0, 1), (1, 1), "SAME") * CHANNELS[:, None, None] + CHANNELS[:, None, None]
    )
    y = lax.reduce_window(x + y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return y.transpose(0, 2, 3, 1)


def apply_unstable_softmax(x):
    return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)


ACTIVATIONS = {
    "relu": [jax.nn.relu, lambda x: jnp.maximum(0, x), lambda x: jnp.where(x > 0, x, 0), lambda x: x * (x > 0)],
    "relu6": [jax.nn.relu6, lambda x: jnp.clip(x, 0, 6), lambda x: lax.clamp(0.0, x, 6.0)],
    "add+relu_n1_to_1": [jax.nn.hard_tanh],
    "leaky_relu": [jax.nn.leaky_relu, lambda x: jnp.maximum(x, 0.2 * x)],
    "prelu": [lambda x: jnp.where(x >= 0, x, CHANNELS * x), lambda x: jax.nn.relu(x) - CHANNELS * jax.nn.relu(-x)],
    "elu": [jax.nn.elu],
    "abs": [lambda x: jnp.maximum(x, -x)],
    "logistic": [jax.nn.sigmoid, lambda x: 1 / (1 + jnp.exp(-x))],
    "tanh": [jnp.tanh, lambda x: (jnp.exp(2 * x) - 1) / (jnp.exp(2 * x) + 1)],
    "hard_swish": [jax.nn.hard_swish, lambda x: x * jnp.clip(x / 6 + 0.5, 0, 1)],
    "logistic mul": [jax.nn.silu],
    "add+relu6 mul": [jax.nn.hard_sigmoid],
    "softmax": [jax.nn.softmax, apply_unstable_softmax, lambda x: jax.nn.softmax(x / 3)],
    "log_softmax": [jax.nn.log_softmax, lambda x: x - jax.nn.logsumexp(x, -1, keepdims=True)],
    "lookup_table": [
        jax.nn.softplus,
        jax.nn.mish,
        jax.nn.soft_sign,
        jax.nn.log_sigmoid,
        jax.nn.selu,
        lambda x: jnp.log(1 + x * x),
        lambda x: 2**x - jnp.sin(3 * x) ** 9,
        lambda x: abs(x) ** 0.3,
        lambda x: jnp.where(x > 0.5, jnp.round(x), 0),
    ],
    # These are close to an activation of the device, but must not match it.
    "mul+relu6 mul": [lambda x: jnp.clip(x, 0, 1000)],
    "relu mul": [lambda x: jax.nn.relu(x) * 1.001],
}


@pytest.mark.parametrize(("expected", "function"), [(op, f) for op, fs in ACTIVATIONS.items() for f in fs])
def test_each_formulation_of_an_activation_becomes_its_operator(expected, function):
    assert legalize_and_verify(function, VECTOR) == expected


@pytest.mark.parametrize("approximate", [True, False])
def test_gelu_becomes_a_logistic_gate_within_its_error_bound(approximate):
    assert "logistic mul" in legalize_and_verify(lambda x: jax.nn.gelu(x, approximate), SIGNAL, tolerance=1e-4)


POOL = {"window_shape": (3, 3), "strides": (2, 2), "padding": "SAME"}
LAYERS = {
    "batch norm": (lambda x: jax.nn.relu(apply_batch_norm(convolve(x) + CHANNELS)), IMAGE, "conv_2d+relu"),
    "norm after relu": (lambda x: apply_batch_norm(jax.nn.relu(convolve(x))), IMAGE, "conv_2d+relu depthwise_conv_2d"),
    "norm before a product": (lambda x: (x * NEAR_ONE + CHANNELS) @ MATRIX, VECTOR, "fully_connected"),
    "uneven scales": (
        lambda x: (x * np.float32([1, 1, 1, 300])) @ MATRIX,
        SIGNAL,
        "reshape depthwise_conv_2d reshape fully_connected",
    ),
    "input scale": (lambda x: convolve(x / 255), IMAGE, "conv_2d"),
    "input shift, valid": (lambda x: convolve((x - 0.3) / 0.2, padding="VALID"), IMAGE, "conv_2d"),
    "input shift, padded": (lambda x: convolve((x - 0.3) / 0.2), IMAGE, "add conv_2d"),
    "norm before groups": (
        lambda x: convolve(x * NEAR_ONE + CHANNELS, KERNEL_2D[:, :, :2], "VALID", feature_group_count=2),
        IMAGE,
        "conv_2d",
    ),
    "norm before depthwise": (
        lambda x: convolve(x * NEAR_ONE + CHANNELS, make_normal_data(3, 3, 1, 8), "VALID", feature_group_count=4),
        IMAGE,
        "depthwise_conv_2d",
    ),
    "norm after a pool": (
        lambda x: nnx.max_pool(convolve(x), (2, 2)) * abs(CHANNELS) + CHANNELS,
        IMAGE,
        "conv_2d max_pool_2d",
    ),
    "negative norm after a pool": (
        lambda x: nnx.max_pool(convolve(x), (2, 2)) * NEAR_ONE,
        IMAGE,
        "conv_2d max_pool_2d depthwise_conv_2d",
    ),
    "relu after a pool": (lambda x: jax.nn.relu(nnx.max_pool(convolve(x), **POOL)), IMAGE, "conv_2d+relu max_pool_2d"),
    "a shared result": (lambda x: (y := convolve(x)) + jax.nn.relu(y), IMAGE, "conv_2d relu add"),
    "residual": (lambda x: jax.nn.relu6(x + convolve(x)), IMAGE, "conv_2d add+relu6"),
    "gate": (
        lambda x: convolve(x * jax.nn.hard_sigmoid(x.mean((1, 2)) @ MATRIX)[:, None, None]),
        IMAGE,
        "mean fully_connected+relu6 reshape mul conv_2d",
    ),
    "explicit padding": (lambda x: convolve(x, padding=((1, 1), (1, 1)), strides=(2, 2)), IMAGE, "pad conv_2d"),
    "padding that is SAME": (
        lambda x: convolve(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), padding="VALID"),
        IMAGE,
        "conv_2d",
    ),
    "channels first": (apply_channels_first_block, IMAGE, "conv_2d+relu add max_pool_2d"),
    "causal residual": (
        lambda x: (
            (y := jax.nn.relu(convolve(x, KERNEL_1D)))
            + convolve(jnp.pad(y, ((0, 0), (4, 0), (0, 0))), KERNEL_1D, "VALID", rhs_dilation=(2,))
        ),
        SIGNAL,
        "reshape conv_2d+relu pad conv_2d add reshape",
    ),
    "average that counts padding": (lambda x: nnx.avg_pool(x, **POOL), IMAGE, "pad average_pool_2d"),
    "average that does not": (lambda x: nnx.avg_pool(x, **POOL, count_include_pad=False), IMAGE, "average_pool_2d"),
    "1-D average": (
        lambda x: nnx.avg_pool(x, (3,), (2,), "SAME", count_include_pad=False),
        SIGNAL,
        "reshape average_pool_2d reshape",
    ),
    "padded maximum": (lambda x: nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))), IMAGE, "padv2 max_pool_2d"),
    "mean": (lambda x: x.sum((1, 2), keepdims=True) / 30, IMAGE, "mean"),
    "pool of the whole image": (lambda x: nnx.avg_pool(x, (6, 5)).reshape(len(x), -1), IMAGE, "mean"),
    "sum": (lambda x: x.sum(1), SIGNAL, "sum"),
    "maximum": (lambda x: x.max(1), SIGNAL, "reduce_max"),
    "flatten": (
        lambda x: jax.nn.relu(convolve(x).reshape(len(x), -1)) @ make_normal_data(120, 3),
        IMAGE,
        "conv_2d+relu reshape fully_connected",
    ),
    "weights first": (lambda x: jnp.einsum("oc,ntc->not", MATRIX[:3], x), SIGNAL, "fully_connected transpose"),
    "softmax over time": (lambda x: jax.nn.softmax(x, 1), SIGNAL, "transpose softmax transpose"),
    "layer norm": (
        lambda x: linen.LayerNorm().apply({"params": {"scale": CHANNELS, "bias": CHANNELS}}, x),
        SIGNAL,
        "mean sub squared_difference mean add rsqrt mul reshape depthwise_conv_2d reshape",
    ),
    "unit length": (lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), VECTOR, "mul sum rsqrt mul"),
    "guarded unit length": (
        lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
        VECTOR,
        "mul sum rsqrt mul",
    ),
    "standard deviation": (lambda x: x.std(1, keepdims=True), SIGNAL, "mean squared_difference mean rsqrt mul"),
    "table after a bias": (lambda x: jnp.exp(-(x @ MATRIX + CHANNELS) / 9), VECTOR, "fully_connected lookup_table"),
    "constant choice": (lambda x: jnp.where(np.arange(9)[:, None] < 4, x, jnp.tanh(x)), SIGNAL, "tanh mul mul add"),
    "nearest": (lambda x: jax.image.resize(x, (len(x), 12, 10, 4), "nearest"), IMAGE, "resize_nearest_neighbor"),
    "bilinear": (lambda x: jax.image.resize(x, (len(x), 20, 4), "linear"), SIGNAL, "reshape resize_bilinear reshape"),
    "indexing": (lambda x: x[:, np.array([3, 0, 3])][:, -1, ::2], SIGNAL, "gather strided_slice reshape"),
    "gated halves": (jax.nn.glu, SIGNAL, "slice slice logistic mul"),
    "eleven parts": (lambda x: jnp.concatenate([x] * 11, -1), VECTOR, "concatenate concatenate"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_fold_into_the_fewest_operators(name):
    function, shape, expected = LAYERS[name]
    assert legalize_and_verify(function, shape) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.repeat(x, 2, 1),
        lambda x: jnp.tile(x, (1, 2, 1))[:, ::-1],
        lambda x: jnp.stack([x, -x], -1),
        lambda x: jnp.pad(x, ((0, 0), (2, 1), (0, 0)), "reflect"),
        lambda x: jnp.pad(x, ((0, 0), (2, 1), (0, 1)), constant_values=0.5),
        lambda x: x[:, np.array([1, 2]), np.array([3, 0])],
        lambda x: 1 - x**3 / CHANNELS,
        lambda x: x * lax.rsqrt(1 + abs(x)) ** 2,
        lambda x: x @ x.swapaxes(1, 2),
        lambda x: linen.GroupNorm(2).apply({"params": {"scale": CHANNELS, "bias": CHANNELS}}, x),
        lambda x: linen.RMSNorm().apply({"params": {"scale": CHANNELS}}, x),
        jax.vmap(jax.checkpoint(lambda x: MATRIX @ x[0])),
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 2), (1, 1, 2), "VALID"),
        lambda x: lax.scan(lambda h, t: (jnp.tanh(h @ MATRIX + t),) * 2, x[:, 0], x.swapaxes(0, 1)[:3])[1].swapaxes(
            0, 1
        ),
    ],
)
def test_data_movement_and_products_preserve_the_function(function):
    legalize_and_verify(function, SIGNAL)


CAUSAL = np.tri(SIGNAL[0], dtype=bool)
FIRST_ROW_MASKED = np.tri(SIGNAL[0], k=-1, dtype=bool)


@pytest.mark.parametrize(
    ("compute_weights", "expected"),
    [
        (lambda s: jax.nn.softmax(s + np.where(CAUSAL, 0, -100)), ""),
        (lambda s: jax.nn.softmax((s + np.where(CAUSAL, 0, -np.inf)) / 3), ""),
        (lambda s: jax.nn.softmax(s * CAUSAL - 1e4 * ~CAUSAL), ""),
        (lambda s: jax.nn.softmax(jnp.where(~CAUSAL, np.finfo("f").min, s)), ""),
        (lambda s: jax.nn.softmax(s, where=CAUSAL), ""),
        (lambda s: jax.nn.softmax(jnp.where(CAUSAL, s, -1e9), axis=1), "mul"),
        (lambda s: jax.nn.softmax(jnp.pad(s, ((0, 0), (0, 0), (0, 2)), constant_values=-1e9)), "pad"),
        (lambda s: jax.nn.softmax(s + np.where(CAUSAL, -np.arange(9), -1e9)), "mul add"),
        (lambda s: jax.nn.softmax(s + np.where(FIRST_ROW_MASKED, 0, -1e9)), "mul"),
    ],
)
def test_each_formulation_of_a_mask_becomes_a_masked_softmax(compute_weights, expected):
    operators = legalize_and_verify(lambda x: compute_weights(x @ x.swapaxes(1, 2) / 16), SIGNAL).split()
    assert operators.count("masked_softmax") == 1
    other_operators = [op for op in operators if op not in ("batch_matmul", "masked_softmax", "reshape", "transpose")]
    assert " ".join(other_operators) == expected


@pytest.mark.parametrize("options", [{"is_causal": True}, {"local_window_size": (2, 1)}])
def test_mask_of_library_attention_becomes_a_masked_softmax(options):
    operators = legalize_and_verify(lambda x: jax.nn.dot_product_attention(x, x, x, **options), (5, 2, 4)).split()
    assert set(operators) == {"batch_matmul", "masked_softmax", "reshape", "transpose"}


def test_large_bias_that_cancels_its_input_is_not_a_mask():
    offsets = np.float32([0, 300, 0, -300])
    operators = legalize_and_verify(
        lambda x: jax.nn.softmax(jnp.maximum(x, offsets) @ np.eye(4) - offsets), VECTOR, 1e-4
    )
    assert operators == "maximum fully_connected softmax"


def test_hard_swish_is_expanded_for_int16_activations():
    assert (
        legalize_and_verify(lambda x: jax.nn.hard_swish(x) @ MATRIX, VECTOR, int16_activations=True)
        == "add+relu6 mul fully_connected"
    )


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 5), st.integers(1, 3), st.integers(1, 2), st.integers(-1, 5), st.integers(0, 5), st.booleans())
def test_any_convolution_with_bias_becomes_one_weighted_operator(size, stride, dilation, before, after, transposed):
    spacing = {"lhs_dilation": (stride,)} if transposed else {"strides": (stride,)}
    kernel = make_normal_data(size, 4, 4)
    ops = legalize_and_verify(
        lambda x: convolve(x, kernel, [(before, after)], rhs_dilation=(dilation,), **spacing) + CHANNELS, (11, 4)
    )
    assert set(ops.split()) - {"reshape", "pad", "slice"} == {
        "transpose_conv" if transposed and stride > 1 else "conv_2d"
    }


def test_each_unsupported_operation_is_listed_with_its_line_and_an_alternative():
    def network(x):
        x = jnp.sort(x)
        return abs(x @ MATRIX) ** CHANNELS

    line = inspect.getsourcelines(network)[1]
    with pytest.raises(hj.HeliajaxError) as caught:
        legalize_function(network, VECTOR)
    assert f"test_legalization.py:{line + 1}: sort: the device cannot sort; use max" in str(caught.value)
    assert f"test_legalization.py:{line + 2}: pow: " in str(caught.value)
    assert "use scalars for the other operands" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.where(x > x[:, :1], x, 0), "gt: a choice between elements"),
        (lambda x: x.astype(np.int32), "convert_element_type: a network computes on floats only"),
        (lambda x: x / (1 + abs(x[:, :1])), r"div: .*x \* rsqrt\(y\) \*\* 2"),
        (lambda x: jax.image.resize(x, (1, 9, 9, 4), "cubic"), "resize: .*'nearest'"),
        (
            lambda x: lax.conv(x[None], make_normal_data(1, 1, 2, 2, 2), (1, 1, 1), "SAME"),
            "conv_general_dilated: .*one or two axes",
        ),
        (lambda x: lax.while_loop(lambda y: y.sum() < 1, lambda y: y + 1, x), "while: .*scan"),
        (lambda x: x + np.float32([0, -np.inf, 0, 0]), "add: a constant operand holds NaN or infinity"),
        (lambda x: convolve(lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 1), (0, 0, 0), (0, 0, 0)])), "pad: .*between elements"),
        (lambda x: x.argmax(-1) * 2, "argmax: an index cannot be computed with"),
        (lambda x: jnp.ones(3), "output 0 does not depend on the input"),
    ],
)
def test_unsupported_operation_is_rejected(function, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        legalize_function(function, IMAGE)
