"""Writes models with random weights and realistic sizes, for the architectures that MLPerf Tiny lacks.

python benchmarks/make_models.py OUTPUT_DIRECTORY
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from flax import nnx
from networks import KWS

import heliajax as hj
from heliajax import nn

TARGET = hj.Target(core="reference")
CLASS_COUNT = 12


def build_keyword_spotter(rngs, activation_bits=8, weight_bits=8):
    layers = [nn.Quantize(bits=activation_bits, target=TARGET)]
    in_channels = 1
    for kind, out_channels, kernel_size, stride in KWS:
        group_count = in_channels if kind == "depthwise" else 1
        options = {"activation": "relu", "feature_group_count": group_count, "weight_bits": weight_bits}
        layers.append(nn.Conv(in_channels, out_channels, kernel_size, stride, rngs=rngs, **options))
        in_channels = out_channels
    return nnx.Sequential(*layers, nn.Mean((1, 2)), nn.Linear(in_channels, CLASS_COUNT, rngs=rngs))


def build_lstm_classifier(rngs):
    return nnx.Sequential(
        nn.Quantize(target=TARGET),
        nn.LSTM(40, 96, rngs=rngs),
        nn.LSTM(96, 96, rngs=rngs),
        lambda x: x[:, -1],
        nn.Linear(96, CLASS_COUNT, rngs=rngs),
    )


def build_decoder(rngs):
    return nnx.Sequential(
        nn.Quantize(target=TARGET),
        nn.ConvTranspose(64, 48, (3, 3), 2, activation="relu", rngs=rngs),
        nn.ConvTranspose(48, 24, (3, 3), 2, activation="relu", rngs=rngs),
        nn.ConvTranspose(24, 3, (3, 3), 2, activation="relu", rngs=rngs),
    )


class EncoderBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.Sequential(nn.LayerNorm(64), nn.MultiHeadAttention(4, 64, rngs=rngs))
        self.feed_forward = nnx.Sequential(
            nn.LayerNorm(64),
            nn.Linear(64, 128, activation="relu", rngs=rngs),
            nn.Linear(128, 64, rngs=rngs),
        )
        self.add_attention = nn.Add()
        self.add_feed_forward = nn.Add()

    def __call__(self, x):
        x = self.add_attention(x, self.attention(x))
        return self.add_feed_forward(x, self.feed_forward(x))


def build_transformer(rngs):
    return nnx.Sequential(
        nn.Quantize(target=TARGET),
        nn.Linear(40, 64, rngs=rngs),
        EncoderBlock(rngs),
        EncoderBlock(rngs),
        nn.Mean(1),
        nn.Linear(64, CLASS_COUNT, rngs=rngs),
    )


# The function that builds each model, and the shape of one sample.
MODELS = {
    "kws_16x8": (partial(build_keyword_spotter, activation_bits=16), (49, 10, 1)),
    "kws_int4": (partial(build_keyword_spotter, weight_bits=4), (49, 10, 1)),
    "lstm": (build_lstm_classifier, (49, 40)),
    "transpose_conv": (build_decoder, (8, 8, 64)),
    "attention": (build_transformer, (49, 40)),
}


def main(output_directory):
    for name, (build_network, sample_shape) in MODELS.items():
        net = build_network(nnx.Rngs(0))
        inputs = np.random.default_rng(0).normal(size=(8, *sample_shape)).astype(np.float32)
        nn.calibrate(net, [inputs])
        net.eval()
        hj.convert(net, inputs).save(output_directory / f"{name}.tflite")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
