"""Fine-tunes a deployed `.tflite` digit classifier on images shifted by one pixel, and keeps its interface."""

from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import heliajax as hj

BATCH_SIZE = 64
OUTPUT_DIRECTORY = Path("out/from_model")


@nnx.jit
def run_train_step(net: nnx.Module, optimizer: nnx.Optimizer, images: np.ndarray, labels: np.ndarray) -> None:
    def compute_loss(net: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(net(images).dequantize(), labels).mean()

    optimizer.update(net, nnx.grad(compute_loss)(net))


def train_network(
    net: nnx.Module, images: np.ndarray, labels: np.ndarray, learning_rate: float, step_count: int = 400
) -> None:
    schedule = optax.cosine_decay_schedule(learning_rate, step_count)
    optimizer = nnx.Optimizer(net, optax.adam(schedule), wrt=nnx.Param)
    for batch in np.random.default_rng(0).integers(len(images), size=(step_count, BATCH_SIZE)):
        run_train_step(net, optimizer, images[batch], labels[batch])


def write_deployed_model(path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """Trains and saves the model to start from. A quantized file from Keras or PyTorch works too."""
    rngs = nnx.Rngs(0)
    features = hj.nn.Linear(64, 64, activation="relu", rngs=rngs)
    features.name = "features"
    head = hj.nn.Linear(64, 10, rngs=rngs)
    head.name = "head"
    net = nnx.Sequential(hj.nn.Quantize(), features, head)
    train_network(net, images, labels, learning_rate=0.01)
    net.eval()
    hj.convert(net, images).save(path)


def main() -> tuple[float, float]:
    digits = load_digits()
    images = (digits.images / 16).astype(np.float32)
    original = images.reshape(-1, 64)
    shifted = np.roll(images, 1, axis=2).reshape(-1, 64)
    original_x, _, train_x, test_x, train_y, test_y = train_test_split(original, shifted, digits.target, random_state=0)
    write_deployed_model(OUTPUT_DIRECTORY / "deployed.tflite", original_x, train_y)

    model = hj.load(OUTPUT_DIRECTORY / "deployed.tflite")
    net = hj.nn.from_model(model, frozen=["head"])
    train_network(net, train_x, train_y, learning_rate=0.01)
    tuned = hj.convert(net)
    tuned.save(OUTPUT_DIRECTORY / "tuned.tflite")

    # The scales of the input and the output are unchanged, so both models take the same quantized inputs.
    codes = model.inputs[0].quantize(test_x)
    before = np.mean(model(codes).argmax(-1) == test_y)
    after = np.mean(tuned(codes).argmax(-1) == test_y)
    print(f"Accuracy on {len(test_y)} held-out shifted digits: {before:.2%} before, {after:.2%} after")
    print(f"Wrote {OUTPUT_DIRECTORY / 'tuned.tflite'}")
    return before, after


if __name__ == "__main__":
    main()
