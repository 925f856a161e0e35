"""Trains a small CNN on scikit-learn's digits, saves it, and checks it against TFLite Micro."""

from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import heliajax as hj

STEP_COUNT = 600
BATCH_SIZE = 64
OUTPUT_DIRECTORY = Path("out/quickstart")


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.input = hj.nn.Quantize()
        self.conv = hj.nn.Conv(1, 32, (3, 3), batch_norm=True, activation="relu", rngs=rngs)
        self.depthwise = hj.nn.DepthwiseConv(32, (3, 3), batch_norm=True, activation="relu", rngs=rngs)
        self.add = hj.nn.Add()
        self.down = hj.nn.Conv(32, 64, (3, 3), strides=2, batch_norm=True, activation="relu", rngs=rngs)
        self.pool = hj.nn.Mean(axis=(1, 2))
        self.head = hj.nn.Linear(64, 10, rngs=rngs)

    def __call__(self, images: np.ndarray) -> hj.QArray:
        x = self.conv(self.input(images))
        x = self.add(x, self.depthwise(x))
        x = self.pool(self.down(x))
        return self.head(x)


@nnx.jit
def train_step(net: Net, optimizer: nnx.Optimizer, images: np.ndarray, labels: np.ndarray) -> None:
    def compute_loss(net: Net) -> jax.Array:
        logits = net(images).dequantize()
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    gradients = nnx.grad(compute_loss)(net)
    optimizer.update(net, gradients)


def run_saved_model(path: Path, quantized_inputs: np.ndarray) -> tuple[str, np.ndarray]:
    """Runs the file at `path`, on TFLite Micro if it is installed. Returns the runtime's name and the outputs."""
    if find_spec("tflite_micro") is None:
        model = hj.load(path)
        return "heliajax.load (the tflite-micro package is not installed)", model(quantized_inputs)

    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(path))
    outputs = []
    for sample in quantized_inputs:
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0)[0])
    return "TFLite Micro", np.stack(outputs)


def main() -> None:
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    splits = train_test_split(images, digits.target, test_size=0.25, random_state=0)
    train_images, test_images, train_labels, test_labels = splits

    # Train. The forward pass computes the device's integers.
    net = Net(nnx.Rngs(0))
    learning_rate = optax.cosine_decay_schedule(0.01, STEP_COUNT)
    optimizer = nnx.Optimizer(net, optax.adam(learning_rate), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    for _ in track(range(STEP_COUNT), description="Training"):
        indices = rng.choice(len(train_images), BATCH_SIZE, replace=False)
        train_step(net, optimizer, train_images[indices], train_labels[indices])
    net.eval()
    module_outputs = np.asarray(nnx.jit(Net.__call__)(net, test_images).codes)

    # Export the model, and one input with its expected output.
    model_path = OUTPUT_DIRECTORY / "model.tflite"
    golden_path = OUTPUT_DIRECTORY / "golden.npz"
    model = hj.convert(net, test_images[:1])
    model.save(model_path)
    quantized_inputs = model.inputs[0].quantize(test_images)
    np.savez(golden_path, input_0=quantized_inputs[:1], output_0=module_outputs[:1])

    # Compare the saved file with the module.
    runtime_name, runtime_outputs = run_saved_model(model_path, quantized_inputs)
    accuracy = np.mean(runtime_outputs.argmax(-1) == test_labels)
    differing_count = np.sum(module_outputs != runtime_outputs)
    summary = f"{differing_count} of {runtime_outputs.size}"
    print(f"Accuracy on {len(test_labels)} held-back digits: {accuracy:.2%}")
    print(f"Output integers that differ between the Flax module and {runtime_name}: {summary}")
    print(f"Wrote {model_path} and {golden_path}")


if __name__ == "__main__":
    main()
