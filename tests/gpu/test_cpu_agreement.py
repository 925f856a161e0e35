"""A GPU computes the same integers as the CPU. These tests need neither TFLite Micro nor LiteRT."""

import jax
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from tests.support.differential import OPERATOR_NAMES, build_random_graph
from tests.support.training import call_jitted, make_normal_data, run_sgd_step

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU")


def assert_devices_agree(function, *arguments):
    actual = jax.tree.leaves(function(*arguments))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(function(*jax.device_get(arguments)))
    assert {device.platform for device in actual[0].devices()} != {"cpu"}
    assert {device.platform for device in expected[0].devices()} == {"cpu"}
    for gpu_array, cpu_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(gpu_array, cpu_array, strict=True)


@pytest.mark.parametrize("seed", range(3 * len(OPERATOR_NAMES)))
def test_random_graph_matches_cpu(seed):
    builder = build_random_graph(seed)
    if not builder.nodes:
        pytest.skip("the operator rejected the random scales")
    target = hj.Target(rounding=("double", "single")[seed // len(OPERATOR_NAMES) % 2])
    model = hj.Model(builder.build_graph(), target)
    with jax.enable_x64(any(tensor.dtype.itemsize == 8 for tensor in builder.inputs)):
        assert_devices_agree(jax.jit(model.stream), *builder.samples)


@pytest.mark.parametrize(("bits", "weight_bits"), [(8, 8), (8, 4), (16, 8)])
def test_network_trained_on_gpu_matches_its_export_on_cpu(bits, weight_bits):
    options = {"batch_norm": True, "activation": "relu", "weight_bits": weight_bits, "rngs": nnx.Rngs(0)}
    network = nnx.Sequential(
        hj.nn.Quantize(bits=bits),
        hj.nn.Conv(3, 16, (3, 3), **options),
        hj.nn.DepthwiseConv(16, (3, 3), strides=2, **options),
        hj.nn.Conv(16, 32, (1, 1), **options),
        hj.nn.Mean((1, 2)),
        hj.nn.Linear(32, 10, **options),
    )
    x = make_normal_data(256, 16, 16, 3)
    losses = [run_sgd_step(network, x) for _ in range(20)]
    assert losses[-1] < losses[0]
    network.eval()
    actual = call_jitted(network, x).codes
    with jax.default_device(jax.devices("cpu")[0]):
        model = hj.convert(network, x[:1], optimize=False)
        expected = jax.jit(lambda x: model(model.inputs[0].quantize(x)))(x)
    assert {device.platform for device in expected.devices()} == {"cpu"}
    np.testing.assert_array_equal(actual, expected, strict=True)
