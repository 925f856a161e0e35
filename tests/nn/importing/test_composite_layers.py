"""Masks, pads, tables and standard deviations stay close to the source, train, and run exactly on TFLite Micro."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import call_jitted, make_normal_data

TARGET = hj.Target(core="reference")
CAUSAL = np.tri(6, dtype=bool)
BANDED = CAUSAL & ~np.tri(6, k=-3, dtype=bool)
WEIGHTS = 0.5 * make_normal_data(4, 4, seed=1)


def import_and_track_ranges(source, x, **options):
    """Returns the SNR in dB and the model of the imported network, after its ranges have followed the data."""
    network = hj.nn.from_float(source, x, target=TARGET, **options)
    hj.nn.unfreeze(network)
    network.train()
    call_jitted(network, x)
    network.eval()
    model = hj.convert(network)
    outputs = run_tflite_micro(model, model.inputs[0].quantize(x))
    assert_same(network(x).codes, outputs)
    expected = np.asarray(jax.jit(lambda x: source(x))(x))
    error = model.outputs[0].dequantize(outputs) - expected
    return 10 * np.log10(np.square(expected).sum() / np.square(error).sum()), model


def list_operators(model):
    return [node.op for node in model.graph.nodes]


def attend(x, apply_mask):
    return jax.nn.softmax(apply_mask(jnp.einsum("nqc,nkc->nqk", x @ WEIGHTS, x) / 2)) @ x


@pytest.mark.parametrize(
    ("apply_mask", "bits", "min_snr_db"),
    [(lambda s: s + np.where(CAUSAL, 0, -1e9), 8, 27), (lambda s: jnp.where(BANDED, s, -np.inf), 16, 38)],
)
def test_masked_attention_is_accurate_and_ignores_later_frames(apply_mask, bits, min_snr_db):
    x = make_normal_data(32, 6, 4)
    snr_db, model = import_and_track_ranges(lambda x: attend(x, apply_mask), x, bits=bits)
    assert snr_db > min_snr_db
    changed = np.concatenate([x[:, :3], -x[:, 3:]], axis=1)
    outputs, changed_outputs = (run_tflite_micro(model, model.inputs[0].quantize(frames)) for frames in (x, changed))
    assert_same(changed_outputs[:, :3], outputs[:, :3])


@pytest.mark.parametrize("bits", [8, 16])
def test_attention_softmax_subtracts_no_maximum(bits):
    x = make_normal_data(32, 3, 2, 4)
    snr_db, model = import_and_track_ranges(lambda x: jax.nn.dot_product_attention(x, x, x), x, bits=bits)
    assert snr_db > 27
    assert not {"reduce_max", "sub"} & set(list_operators(model))


@pytest.mark.parametrize(
    "source",
    [
        lambda x: nnx.max_pool(jnp.pad(x, ((0, 0), (1, 1), (0, 0)), constant_values=np.finfo("f").min), (3,), (2,)),
        lambda x: jnp.pad(x, ((0, 0), (2, 0), (0, 0)), constant_values=300.0).min(1),
        lambda x: jnp.where(CAUSAL, x, -np.inf).max(2),
    ],
)
def test_value_that_an_extremum_ignores_takes_no_part_in_a_range(source):
    assert import_and_track_ranges(source, make_normal_data(32, 6, 6))[0] > 35


def test_pad_value_that_reaches_the_output_is_in_range():
    def source(x):
        return nnx.max_pool(jnp.pad(x, ((0, 0), (2, 0), (0, 0)), constant_values=-20.0), (2,), (2,))

    x = make_normal_data(8, 4, 2)
    np.testing.assert_allclose(hj.nn.from_float(source, x)(x).dequantize(), source(x), atol=0.1)


def test_statistics_pooling_keeps_small_deviations():
    x = make_normal_data(32, 20, 4) * np.float32([0.2, 1, 1, 1]) + 0.5
    x[0] = 0
    snr_db, model = import_and_track_ranges(lambda x: jnp.concatenate([x.mean(1), x.std(1)], -1), x)
    assert snr_db > 35
    outputs = model.outputs[0].dequantize(run_tflite_micro(model, model.inputs[0].quantize(x)))
    np.testing.assert_allclose(outputs[:, 4], x[..., 0].std(1), atol=0.02)


def compute_mish(x):
    return x * np.tanh(np.log1p(np.exp(x)))


@pytest.mark.parametrize(
    ("source", "function", "qparams", "runtime"),
    [
        (jax.nn.mish, compute_mish, hj.Grid.of(1 / 32, 5), "tflm_2026_10"),
        (jax.nn.mish, compute_mish, hj.Grid.of(1 / 32, 5), "helia_aot"),
        (jnp.log, np.log, hj.Grid.of(1 / 64, -128), "tflm_2026_10"),
        (lambda x: x * jnp.log(x), lambda x: x * np.log(x + 1e-300), hj.Grid.of(1 / 64, -128), "tflm_2026_10"),
    ],
)
def test_table_holds_the_rounded_function_of_every_int8_value(source, function, qparams, runtime):
    inputs = np.arange(-128, 128, dtype=np.int8).reshape(16, 4, 4)
    x = np.asarray(qparams.dequantize(inputs))
    network = hj.nn.from_float(source, x[1:], input_range=qparams, target=hj.Target(runtime=runtime))
    model = hj.convert(network)
    output = model.outputs[0]
    with np.errstate(divide="ignore"):
        expected = np.round(function(x.astype(np.float64)) / output.scale) + output.zero_point
    expected = expected.clip(-128, 127).astype(np.int8)
    assert_same(run_tflite_micro(model, inputs), expected)
    assert_same(network(inputs).codes, expected)
    assert ("cast" in list_operators(model)) == (runtime != "helia_aot")


def test_table_has_the_gradient_of_its_function_and_follows_its_range():
    x = make_normal_data(64, 4)
    network = hj.nn.from_float(jax.nn.softplus, x, input_range=(-8, 8))
    gradient = jax.jit(jax.grad(lambda x: network(x).dequantize().sum()))(x / 2)
    np.testing.assert_allclose(gradient, 1 / (1 + np.exp(-x / 2)), atol=0.01)
    assert import_and_track_ranges(lambda x: jnp.exp(x @ WEIGHTS / 2), x)[0] > 30


@pytest.mark.parametrize("runtime", ["tflm_2026_10", "helia_aot"])
def test_causal_network_with_a_table_streams(runtime):
    x = make_normal_data(4, 6, 4)
    convolution = nnx.Conv(4, 3, 2, padding="CAUSAL", rngs=nnx.Rngs(0))
    network = hj.nn.from_float(lambda x: convolution(jax.nn.softplus(x)), x, target=hj.Target(runtime=runtime))
    window_model, streaming_model = hj.convert(network), hj.convert(network, streaming=True)
    frames = window_model.inputs[0].quantize(x[:1])
    streamed = run_tflite_micro(streaming_model, frames[0][:, None], stream=True)
    assert_same(streamed.ravel(), run_tflite_micro(window_model, frames).ravel())
