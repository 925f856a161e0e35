"""Trains a custom layer that is built from the device's matrix product and requantization.

The layer is a gated unit, `(x @ A + a) * (x @ B + b)`, which no single TFLite operator computes. One function
serves both uses: with `Trainable` parameters it has a gradient, and with plain integers it makes the same
calls as the firmware.

    python examples/custom_layer.py
"""

import jax
import numpy as np
import optax

from heliajax import kernels, quant

INPUT_SCALE = 1 / 127
WEIGHT_SCALE = 1 / 64
BIAS_SCALE = INPUT_SCALE * WEIGHT_SCALE
HIDDEN_SCALE = 1 / 8192
OUTPUT_SCALE = 1 / 64
HIDDEN_MULTIPLIER, HIDDEN_SHIFT = quant.quantize_multiplier(BIAS_SCALE / HIDDEN_SCALE)
OUTPUT_MULTIPLIER, OUTPUT_SHIFT = quant.quantize_multiplier(HIDDEN_SCALE**2 / OUTPUT_SCALE)


def apply_gated_unit(parameters, x):
    """Maps int8 `x[N, K]` to int8 `[N, U]`. The rows of the `[2 * U, K]` weights alternate between A and B."""
    accumulators = kernels.mat_mult_nt_t_s8_s32(x, parameters["weights"]) + parameters["bias"]
    requantized = quant.requantize(accumulators, HIDDEN_MULTIPLIER, HIDDEN_SHIFT)
    hidden = quant.saturate(requantized, np.int16)
    values, gates = hidden[:, 0::2], hidden[:, 1::2]
    return kernels.elementwise_mul_s16_s8(values, gates, multiplier=OUTPUT_MULTIPLIER, shift=OUTPUT_SHIFT)


def quantize_parameters(parameters):
    """Returns the float `parameters` as `Trainable` integers, which pass gradients back to them."""
    return {
        "weights": quant.Trainable.of(parameters["weights"] / WEIGHT_SCALE, np.int8),
        "bias": quant.Trainable.of(parameters["bias"] / BIAS_SCALE, np.int32),
    }


def compute_loss(parameters, x, expected):
    outputs = apply_gated_unit(quantize_parameters(parameters), x)
    errors = outputs.values * OUTPUT_SCALE - expected
    return (errors**2).mean()


def main(step_count=300):
    """Returns the first loss, the last loss, and how many integers differ between training and the integer call."""
    rng = np.random.default_rng(0)
    real_inputs = rng.uniform(-1, 1, (512, 4)).astype(np.float32)
    x = quant.quantize(real_inputs, INPUT_SCALE)
    a, b, c, d = real_inputs.T
    expected = np.stack([a * b, c**2 - d**2], axis=1)

    parameters = {
        "weights": rng.normal(0, 0.3, (4, 4)).astype(np.float32),
        "bias": np.zeros(4, np.float32),
    }
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, step_count))

    @jax.jit
    def train_step(parameters, optimizer_state):
        loss, gradients = jax.value_and_grad(compute_loss)(parameters, x, expected)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, loss

    optimizer_state = optimizer.init(parameters)
    losses = []
    for _ in range(step_count):
        parameters, optimizer_state, loss = train_step(parameters, optimizer_state)
        losses.append(float(loss))

    trainable_parameters = quantize_parameters(parameters)
    integer_parameters = {name: np.asarray(value.codes) for name, value in trainable_parameters.items()}
    training_outputs = apply_gated_unit(trainable_parameters, x).codes
    integer_outputs = apply_gated_unit(integer_parameters, x)
    differing_count = int((integer_outputs != training_outputs).sum())

    print(f"loss {losses[0]:.4f} -> {losses[-1]:.6f}; {differing_count} integers differ from the plain integer call")
    return losses[0], losses[-1], differing_count


if __name__ == "__main__":
    main()
