"""Generated networks match TFLite Micro at any step of training."""

import os

import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from tests.support.training import assert_exported_exactly, make_normal_data, run_sgd_step

SEEDS = range(int(os.environ.get("HELIAJAX_ARCHITECTURES", 2)))


class Residual(nnx.Module):
    def __init__(self, branch, activation):
        self.branch, self.add = branch, hj.nn.Add(activation=activation)

    def __call__(self, x):
        return self.add(x, self.branch(x))


def generate_network(seed):
    """Returns a network of 1-D or 2-D layers, and the shape of its input."""
    rng, rngs = np.random.default_rng(seed), nnx.Rngs(seed)
    rank, channels = 1 + seed % 2, int(rng.choice([1, 3, 4, 8]))
    shape = (*rng.integers(12, 18, rank).tolist(), channels)

    def choose_one(*options):
        return options[rng.integers(len(options))]

    def choose_sizes(*options):
        return tuple(choose_one(*options) for _ in range(rank))

    def choose_options():
        activation = choose_one(None, "relu", "relu6", "relu_n1_to_1")
        return {
            "batch_norm": choose_one(True, True, False),
            "use_bias": choose_one(True, False),
            "activation": activation,
        }

    layers = [hj.nn.Quantize()]
    for kind in rng.permutation(["conv", "depthwise", "residual", "pool"])[:3]:
        padding = choose_one("SAME", "VALID", 1, "CAUSAL" if rank == 1 else ((0, 1), (2, 0)))
        geometry = {"strides": choose_sizes(1, 2), "kernel_dilation": choose_sizes(1, 1, 2), "padding": padding}
        if kind == "conv":
            groups = choose_one(1, 1, 2) if channels % 2 == 0 else 1
            in_channels, channels = channels, groups * choose_one(1, 3, 4)
            layer = hj.nn.Conv(
                in_channels,
                channels,
                choose_sizes(1, 2, 3),
                feature_group_count=groups,
                **geometry,
                **choose_options(),
                rngs=rngs,
            )
        elif kind == "depthwise":
            multiplier = choose_one(1, 2)
            layer = hj.nn.DepthwiseConv(
                channels, choose_sizes(2), depth_multiplier=multiplier, **geometry, **choose_options(), rngs=rngs
            )
            channels *= multiplier
        elif kind == "residual":
            layer = Residual(
                hj.nn.Conv(channels, channels, choose_sizes(1, 3), **choose_options(), rngs=rngs),
                choose_one(None, "relu"),
            )
        else:
            layer = choose_one(hj.nn.AvgPool, hj.nn.MaxPool)(choose_sizes(2, 3), choose_sizes(1), "SAME")
        layers.append(layer)
    layers += [
        hj.nn.Mean(tuple(range(1, rank + 1))),
        hj.nn.Linear(channels, choose_one(1, 5), **choose_options(), rngs=rngs),
    ]
    return nnx.Sequential(*layers, *choose_one([], [hj.nn.Softmax()])), shape


def add_degenerate_channels(net, seed):
    """Gives each layer a channel of zero weights, and batch-norm scales that are negative, zero and tiny."""
    rng = np.random.default_rng(seed)
    for _, layer in nnx.iter_modules(net):
        if isinstance(layer, hj.nn.Conv):
            channels = layer.kernel.shape[-1]
            layer.kernel[...] *= np.arange(channels) != rng.integers(channels + 1)
            if layer.norm is not None:
                layer.norm.scale[...] = rng.choice(np.float32([1, 1, -1, -0.3, 0, 1e-9]), channels)
                layer.norm.bias[...] = rng.choice(np.float32([0, 0.5, -0.2]), channels)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_network_matches_tflite_micro(seed):
    net, shape = generate_network(seed)
    add_degenerate_channels(net, seed)
    x = make_normal_data(8, *shape, seed=seed)
    step_count = 20 if seed // 2 % 2 else 1
    losses = [run_sgd_step(net, x) for _ in range(step_count)]
    assert np.isfinite(losses).all()
    assert_exported_exactly(net, np.concatenate([x, 30 * x[:2], 0 * x[:1]]))
