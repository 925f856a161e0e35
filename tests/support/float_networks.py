"""Ordinary float Flax networks. `shape` is the shape of one input sample."""

import flax.linen as linen
import jax.numpy as jnp
import numpy as np
from flax import nnx


def perturb_parameters(module):
    """Moves the biases, scales and batch statistics of `module` off their initial values, and returns it."""
    rng = np.random.default_rng(0)
    for path, variable in nnx.to_flat_state(nnx.state(module, (nnx.Param, nnx.BatchStat))):
        if path[-1] != "kernel":
            variable[...] += jnp.asarray(rng.uniform(-0.3, 0.3, variable.shape), np.float32)
    return module


class CNN(nnx.Module):
    shape = (8, 8, 2)

    def __init__(self, rngs):
        self.conv = nnx.Conv(2, 8, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.conv(x)))
        x = nnx.avg_pool(x, (3, 3), (2, 2), "SAME")
        return self.head(self.dropout(x.reshape(x.shape[0], -1)))


class InvertedResidual(nnx.Module):
    """A depthwise-separable convolution with a gate and a skip connection."""

    shape = (6, 6, 8)

    def __init__(self, rngs):
        self.depthwise = nnx.Conv(8, 8, (3, 3), feature_group_count=8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.gate = nnx.Linear(8, 8, rngs=rngs)
        self.project = nnx.Conv(8, 8, (1, 1), rngs=rngs)

    def __call__(self, x):
        y = nnx.hard_swish(self.norm(self.depthwise(x)))
        y = y * nnx.sigmoid(self.gate(y.mean((1, 2), keepdims=True)))
        return nnx.relu(x + self.project(y))


class UNet1D(nnx.Module):
    shape = (16, 2)

    def __init__(self, rngs):
        self.down = nnx.Conv(2, 8, 3, kernel_dilation=2, padding="CAUSAL", rngs=rngs)
        self.up = nnx.ConvTranspose(8, 4, 4, 2, rngs=rngs)

    def __call__(self, x):
        skip = nnx.relu(self.down((x - 0.1) / 2))
        y = self.up(nnx.max_pool(skip, (3,), (2,), ((1, 1),)))
        return jnp.concatenate([skip, y], -1)


class Attention(nnx.Module):
    shape = (5, 8)

    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)

    def __call__(self, x):
        return x + self.attention(self.norm(x))


class LinenMLP(linen.Module):
    @linen.compact
    def __call__(self, x, extra, train=False):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(16)(x))
        logits = linen.Dense(4, name="head")(linen.relu6(x)) + extra
        return {"class": logits.argmax(-1), "probabilities": linen.softmax(logits)}
