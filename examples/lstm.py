"""Trains an LSTM that reads scikit-learn's 8x8 digits row by row.

TFLite Micro's Python package runs the reference LSTM kernel, which saturates at a different step than the device's.
To be compared with it, this network trains for `core="reference"`. For a board, leave `target` at its default.
"""

import numpy as np
from common import compute_cross_entropy, export_and_score, load_digit_splits, parse_options, train_network
from flax import nnx

import heliajax as hj


class RowClassifier(nnx.Module):
    def __init__(self, activation_bits: int, weight_bits: int, rngs: nnx.Rngs) -> None:
        self.input = hj.nn.Quantize(bits=activation_bits, target=hj.Target(core="reference"))
        # The device has no 4-bit LSTM.
        self.lstm = hj.nn.LSTM(8, 32, rngs=rngs)
        self.head = hj.nn.Linear(32, 10, weight_bits=weight_bits, rngs=rngs)

    def __call__(self, rows: np.ndarray) -> hj.QArray:
        hidden_states = self.lstm(self.input(rows))
        return self.head(hidden_states[:, -1])


def main(arguments: list[str] | None = None) -> tuple[float, int]:
    """Returns the test accuracy, and how many output integers differ from TFLite Micro's."""
    options = parse_options(__doc__, "lstm", 600, arguments)
    train_images, test_images, train_labels, test_labels = load_digit_splits()
    # Map the pixels from [0, 16] to [-1, 1].
    train_inputs = train_images / 8 - 1
    test_inputs = test_images / 8 - 1

    net = RowClassifier(options.activation_bits, options.weight_bits, nnx.Rngs(0))
    train_network(net, train_inputs, train_labels, compute_cross_entropy, options.steps)
    return export_and_score(net, test_inputs, test_labels, options.out, "held-back digits")


if __name__ == "__main__":
    main()
