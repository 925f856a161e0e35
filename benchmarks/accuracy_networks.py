"""The Fashion-MNIST networks of accuracy.py, and each one as a plain JAX function for post-training quantization."""

from typing import Any

import jax
from flax import nnx
from jax import lax

import heliajax as hj


class ResidualBlock(nnx.Module):
    """Two 3x3 convolutions and a shortcut, which is a 1x1 convolution if the block has a stride."""

    def __init__(self, in_features: int, out_features: int, stride: int, **options: Any) -> None:
        self.first = hj.nn.Conv(in_features, out_features, (3, 3), stride, activation="relu", **options)
        self.second = hj.nn.Conv(out_features, out_features, (3, 3), **options)
        self.shortcut = hj.nn.Conv(in_features, out_features, (1, 1), stride, **options) if stride > 1 else None
        self.add = hj.nn.Add(activation="relu")

    def __call__(self, x: hj.QArray) -> hj.QArray:
        return self.add(self.second(self.first(x)), x if self.shortcut is None else self.shortcut(x))


def build_separable_network(seed: int, bits: int = 8, weight_bits: int = 8) -> nnx.Sequential:
    rngs = nnx.Rngs(seed)
    options: dict[str, Any] = {"batch_norm": True, "activation": "relu", "weight_bits": weight_bits, "rngs": rngs}
    return nnx.Sequential(
        hj.nn.Quantize(bits=bits),
        hj.nn.Conv(1, 16, (3, 3), 2, **options),
        hj.nn.DepthwiseConv(16, (3, 3), **options),
        hj.nn.Conv(16, 32, (1, 1), **options),
        hj.nn.DepthwiseConv(32, (3, 3), 2, **options),
        hj.nn.Conv(32, 64, (1, 1), **options),
        hj.nn.Mean((1, 2)),
        hj.nn.Linear(64, 10, weight_bits=weight_bits, rngs=rngs),
    )


def build_residual_network(seed: int, bits: int = 8, weight_bits: int = 8) -> nnx.Sequential:
    rngs = nnx.Rngs(seed)
    options: dict[str, Any] = {"batch_norm": True, "weight_bits": weight_bits, "rngs": rngs}
    return nnx.Sequential(
        hj.nn.Quantize(bits=bits),
        hj.nn.Conv(1, 16, (3, 3), 2, activation="relu", **options),
        ResidualBlock(16, 16, 2, **options),
        ResidualBlock(16, 16, 1, **options),
        ResidualBlock(16, 32, 2, **options),
        hj.nn.Mean((1, 2)),
        hj.nn.Linear(32, 10, weight_bits=weight_bits, rngs=rngs),
    )


NETWORKS = {"separable": build_separable_network, "residual": build_residual_network}


def apply_in_floats(layer: Any, x: jax.Array) -> jax.Array:
    """Evaluates a network above, or one of its layers, with JAX's float operations and its running statistics."""
    match layer:
        case nnx.Sequential():
            for sublayer in layer.layers:
                x = apply_in_floats(sublayer, x)
            return x
        case ResidualBlock():
            shortcut = x if layer.shortcut is None else apply_in_floats(layer.shortcut, x)
            return jax.nn.relu(apply_in_floats(layer.second, apply_in_floats(layer.first, x)) + shortcut)
        case hj.nn.Conv():
            product = lax.conv_general_dilated(
                x,
                layer.kernel[...],
                layer.window.stride,
                "SAME",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=layer.feature_group_count,
            )
            factor, bias = layer.norm.compute_affine()
            y = product * factor + bias
            return jax.nn.relu(y) if layer.activation else y
        case hj.nn.Mean():
            return x.mean((1, 2))
        case hj.nn.Linear():
            return x @ layer.kernel[...] + layer.bias[...]
        case hj.nn.Quantize():
            return x
    raise TypeError(f"{type(layer).__name__} has no float form")
