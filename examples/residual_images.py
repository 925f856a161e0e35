"""Trains a residual image classifier with squeeze-and-excitation on scikit-learn's 8x8 digits."""

import numpy as np
from common import compute_cross_entropy, export_and_score, load_digit_splits, parse_options, train_network
from flax import nnx

import heliajax as hj


class ResidualBlock(nnx.Module):
    """Two convolutions, a per-channel gate and a skip connection."""

    def __init__(self, channels: int, weight_bits: int, rngs: nnx.Rngs) -> None:
        layer_options = {"weight_bits": weight_bits, "rngs": rngs}
        self.first = hj.nn.Conv(channels, channels, (3, 3), batch_norm=True, activation="relu", **layer_options)
        self.second = hj.nn.Conv(channels, channels, (3, 3), batch_norm=True, **layer_options)
        self.squeeze = hj.nn.Mean(axis=(1, 2), keepdims=True)
        self.reduce = hj.nn.Linear(channels, channels // 4, activation="relu", **layer_options)
        self.expand = hj.nn.Linear(channels // 4, channels, **layer_options)
        self.excite = hj.nn.Mul()
        self.add = hj.nn.Add(activation="relu")

    def __call__(self, x: hj.QArray) -> hj.QArray:
        features = self.second(self.first(x))
        channel_means = self.squeeze(features)
        gate_logits = self.expand(self.reduce(channel_means))
        gated_features = self.excite(features, hj.nn.sigmoid(gate_logits))
        return self.add(x, gated_features)


class ResNet(nnx.Module):
    def __init__(self, activation_bits: int, weight_bits: int, rngs: nnx.Rngs, channels: int = 24) -> None:
        layer_options = {"weight_bits": weight_bits, "rngs": rngs}
        self.input = hj.nn.Quantize(bits=activation_bits, range=(0, 16))
        self.stem = hj.nn.Conv(1, channels, (3, 3), batch_norm=True, activation="relu", **layer_options)
        self.block = ResidualBlock(channels, weight_bits, rngs)
        self.pool = hj.nn.Mean(axis=(1, 2))
        self.head = hj.nn.Linear(channels, 10, **layer_options)

    def __call__(self, images: np.ndarray) -> hj.QArray:
        x = self.stem(self.input(images))
        x = hj.nn.max_pool(x, (2, 2), strides=2)
        x = self.block(x)
        return self.head(self.pool(x))


def main(arguments: list[str] | None = None) -> tuple[float, int]:
    """Returns the test accuracy, and how many output integers differ from TFLite Micro's."""
    options = parse_options(__doc__, "residual_images", 400, arguments)
    train_images, test_images, train_labels, test_labels = load_digit_splits()
    # Add the channel axis.
    train_inputs = train_images[..., None]
    test_inputs = test_images[..., None]

    net = ResNet(options.activation_bits, options.weight_bits, nnx.Rngs(0))
    train_network(net, train_inputs, train_labels, compute_cross_entropy, options.steps)
    return export_and_score(net, test_inputs, test_labels, options.out, "held-back digits")


if __name__ == "__main__":
    main()
