"""Trains a depthwise-separable CNN for keyword spotting on synthetic spectrograms, not on recorded speech.

Each of the eight classes is a pair of tones with its own pitch slope and spacing. Onset, pitch and noise are random.
"""

import numpy as np
from common import compute_cross_entropy, export_and_score, parse_options, train_network
from flax import nnx

import heliajax as hj

FRAME_COUNT = 49
BAND_COUNT = 10
CLASS_COUNT = 8


def generate_spectrograms(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 spectrograms `[count, FRAME_COUNT, BAND_COUNT, 1]` and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASS_COUNT, size=count)
    slope = labels[:, None, None] % 4 - 1.5
    spacing = 2 + 2 * (labels[:, None, None] // 4)

    center_frame = rng.uniform(14, 34, (count, 1, 1))
    time = (np.arange(FRAME_COUNT)[:, None] - center_frame) / 10
    pitch = rng.uniform(2.5, 3.5, (count, 1, 1)) + slope * time
    band_offset = np.arange(BAND_COUNT) - pitch
    lower_tone = np.exp(-(band_offset**2))
    upper_tone = np.exp(-((band_offset - spacing) ** 2))

    envelope = np.exp(-(time**2))
    noise = rng.normal(0, 0.25, (count, FRAME_COUNT, BAND_COUNT))
    energy = (lower_tone + upper_tone) * envelope + noise
    return energy[..., None].astype(np.float32), labels


class DSCNN(nnx.Module):
    def __init__(
        self, activation_bits: int, weight_bits: int, rngs: nnx.Rngs, channels: int = 32, block_count: int = 2
    ) -> None:
        layer_options = {"batch_norm": True, "activation": "relu", "weight_bits": weight_bits, "rngs": rngs}
        self.input = hj.nn.Quantize(bits=activation_bits)
        self.stem = hj.nn.Conv(1, channels, (10, 4), strides=2, **layer_options)
        self.blocks = nnx.List()
        for _ in range(block_count):
            depthwise = hj.nn.DepthwiseConv(channels, (3, 3), **layer_options)
            pointwise = hj.nn.Conv(channels, channels, (1, 1), **layer_options)
            self.blocks.append(nnx.Sequential(depthwise, pointwise))
        self.pool = hj.nn.Mean(axis=(1, 2))
        self.dropout = hj.nn.Dropout(0.1, rngs=rngs)
        self.head = hj.nn.Linear(channels, CLASS_COUNT, weight_bits=weight_bits, rngs=rngs)

    def __call__(self, spectrogram: np.ndarray) -> hj.QArray:
        x = self.stem(self.input(spectrogram))
        for block in self.blocks:
            x = block(x)
        x = self.dropout(self.pool(x))
        return self.head(x)


def main(arguments: list[str] | None = None) -> tuple[float, int]:
    """Returns the test accuracy, and how many output integers differ from TFLite Micro's."""
    options = parse_options(__doc__, "keyword_spotting", 300, arguments)
    train_inputs, train_labels = generate_spectrograms(4096, seed=0)
    test_inputs, test_labels = generate_spectrograms(256, seed=1)

    net = DSCNN(options.activation_bits, options.weight_bits, nnx.Rngs(0))
    train_network(net, train_inputs, train_labels, compute_cross_entropy, options.steps)
    return export_and_score(net, test_inputs, test_labels, options.out, "new synthetic words")


if __name__ == "__main__":
    main()
