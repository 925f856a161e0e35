"""Trains a 1-D U-Net to remove noise and baseline drift from synthetic pulse signals, not from sensor recordings."""

import numpy as np
from common import export_and_compare, parse_options, train_network
from flax import nnx

import heliajax as hj

SIGNAL_LENGTH = 128


def generate_signals(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns noisy and clean pulse trains, each float32 `[count, SIGNAL_LENGTH, 1]`."""
    rng = np.random.default_rng(seed)
    parameters = rng.uniform(low=[20, 0, 0.6, -0.5], high=[45, 45, 1.4, 0.5], size=(count, 4))
    period, phase, pulse_height, drift_height = np.split(parameters, 4, axis=1)

    time = np.arange(SIGNAL_LENGTH)
    distance_to_pulse = (time + phase) % period - period / 2
    clean = pulse_height * np.exp(-((distance_to_pulse / 2.5) ** 2))
    drift = drift_height * np.sin(time / 40 + phase)
    noisy = clean + drift + rng.normal(0, 0.2, clean.shape)
    return noisy[..., None].astype(np.float32), clean[..., None].astype(np.float32)


class UNet(nnx.Module):
    def __init__(self, activation_bits: int, weight_bits: int, rngs: nnx.Rngs) -> None:
        layer_options = {"batch_norm": True, "activation": "relu", "rngs": rngs}
        self.input = hj.nn.Quantize(bits=activation_bits)
        self.encode = hj.nn.Conv(1, 8, (5,), weight_bits=weight_bits, **layer_options)
        self.down = hj.nn.Conv(8, 16, (5,), strides=2, weight_bits=weight_bits, **layer_options)
        self.middle = hj.nn.Conv(16, 16, (3,), kernel_dilation=4, weight_bits=weight_bits, **layer_options)
        # The device has no 4-bit transpose convolution.
        self.up = hj.nn.ConvTranspose(16, 8, (4,), strides=2, **layer_options)
        self.decode = hj.nn.Conv(16, 1, (5,), weight_bits=weight_bits, rngs=rngs)

    def __call__(self, signal: np.ndarray) -> hj.QArray:
        skip = self.encode(self.input(signal))
        x = self.middle(self.down(skip))
        x = hj.nn.concatenate([skip, self.up(x)])
        return self.decode(x)


def compute_mean_squared_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return ((actual - expected) ** 2).mean()


def main(arguments: list[str] | None = None) -> tuple[float, int]:
    """Returns the fraction of the squared error removed, and how many output integers differ from TFLite Micro's."""
    options = parse_options(__doc__, "sensor_unet", 300, arguments)
    train_noisy, train_clean = generate_signals(2048, seed=0)
    test_noisy, test_clean = generate_signals(128, seed=1)

    net = UNet(options.activation_bits, options.weight_bits, nnx.Rngs(0))
    train_network(net, train_noisy, train_clean, compute_mean_squared_error, options.steps)
    denoised, differing_count = export_and_compare(net, test_noisy, options.out)

    error_before = compute_mean_squared_error(test_noisy, test_clean)
    error_after = compute_mean_squared_error(denoised, test_clean)
    removed_fraction = 1 - error_after / error_before
    print(f"Share of the squared error removed from {len(test_noisy)} new synthetic signals: {removed_fraction:.1%}")
    return removed_fraction, differing_count


if __name__ == "__main__":
    main()
