"""Trains an ordinary Flax CNN on scikit-learn's digits, quantizes it, and fits it into less flash."""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import heliajax as hj

BATCH_SIZE = 64
FLASH_BUDGET = 9000
OUTPUT_DIRECTORY = Path("out/from_float")


class CNN(nnx.Module):
    """An ordinary float network, with no heliajax layers."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.hidden = nnx.Linear(256, 32, rngs=rngs)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images: np.ndarray) -> jax.Array:
        x = nnx.relu(self.norm(self.conv(images / 16)))
        x = nnx.max_pool(x, (2, 2), (2, 2))
        x = nnx.relu(self.hidden(x.reshape(len(x), -1)))
        return self.head(x)


@nnx.jit
def run_train_step(net: nnx.Module, optimizer: nnx.Optimizer, images: np.ndarray, labels: np.ndarray) -> None:
    def compute_loss(net: nnx.Module) -> jax.Array:
        y = net(images)
        logits = y.dequantize() if isinstance(y, hj.QArray) else y
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer.update(net, nnx.grad(compute_loss)(net))


def train_network(
    net: nnx.Module, images: np.ndarray, labels: np.ndarray, learning_rate: float, step_count: int
) -> None:
    schedule = optax.cosine_decay_schedule(learning_rate, step_count)
    optimizer = nnx.Optimizer(net, optax.adam(schedule), wrt=nnx.Param)
    net.train()
    for batch in np.random.default_rng(0).integers(len(images), size=(step_count, BATCH_SIZE)):
        run_train_step(net, optimizer, images[batch], labels[batch])
    net.eval()


def main() -> dict[str, float]:
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, test_size=0.25, random_state=0)
    source = CNN(nnx.Rngs(0))
    train_network(source, train_x, train_y, learning_rate=0.01, step_count=400)
    accuracies = {"float": np.mean(source(test_x).argmax(-1) == test_y)}
    print(f"float: {accuracies['float']:.2%} of {len(test_y)} held-out digits")

    def save_and_score(name: str, net: hj.nn.Network) -> None:
        model = hj.convert(net)
        path = OUTPUT_DIRECTORY / f"{name}.tflite"
        model.save(path)
        predictions = model(model.inputs[0].quantize(test_x)).argmax(-1)
        accuracies[name] = np.mean(predictions == test_y)
        print(f"{path}: {accuracies[name]:.2%}, {len(model.to_bytes()):,} bytes")

    # With no training step, this is post-training quantization.
    calibration = train_x[:256]
    save_and_score("int8", hj.nn.from_float(source, calibration))

    table = hj.nn.sensitivity(source, calibration)
    weight_bits = hj.nn.fit_flash(table, FLASH_BUDGET)
    print(table)
    print(f"To fit {FLASH_BUDGET:,} bytes: {weight_bits}")
    net = hj.nn.from_float(source, calibration, weight_bits=weight_bits)
    train_network(net, train_x, train_y, learning_rate=3e-4, step_count=100)
    save_and_score("mixed", net)
    return accuracies


if __name__ == "__main__":
    main()
