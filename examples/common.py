"""Shared by the training examples: command-line options, the digits, the training loop and the TFLite Micro check."""

import argparse
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tflite_micro.python.tflite_micro import runtime

import heliajax as hj

BATCH_SIZE = 32
REESTIMATION_BATCH_COUNT = 32
ARENA_BYTES = 2**22
# The activation bits and the weight bits for each value of --width.
BIT_WIDTHS = {"8": (8, 8), "4": (8, 4), "16": (16, 8)}

type LossFunction = Callable[[jax.Array, jax.Array], jax.Array]


def parse_options(
    description: str | None, example_name: str, default_steps: int, arguments: list[str] | None
) -> argparse.Namespace:
    """Returns the options `activation_bits`, `weight_bits`, `steps` and `out`."""
    default_path = Path("out") / example_name / "model.tflite"
    width_help = "8: int8; 4: 4-bit weights; 16: 16-bit activations"

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--width", choices=BIT_WIDTHS, default="8", help=width_help)
    parser.add_argument("--steps", type=int, default=default_steps, help="training steps")
    parser.add_argument("--out", type=Path, default=default_path, help="the file to write")
    options = parser.parse_args(arguments)
    options.activation_bits, options.weight_bits = BIT_WIDTHS[options.width]
    return options


def load_digit_splits() -> list[np.ndarray]:
    """Returns the training images, test images, training labels and test labels of scikit-learn's digits.

    The images are float32 `[N, 8, 8]`, with values from 0 to 16. A quarter of them are test images.
    """
    digits = load_digits()
    images = digits.images.astype(np.float32)
    return train_test_split(images, digits.target, test_size=0.25, random_state=0)


def compute_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def train_network(
    net: nnx.Module, inputs: np.ndarray, targets: np.ndarray, loss_function: LossFunction, step_count: int
) -> None:
    """Trains `net` with quantization from the first step, re-estimates its statistics and leaves it in eval mode."""
    learning_rate = optax.cosine_decay_schedule(0.01, step_count)
    optimizer = nnx.Optimizer(net, optax.adam(learning_rate), wrt=nnx.Param)

    @nnx.jit
    def train_step(net: nnx.Module, optimizer: nnx.Optimizer, inputs: jax.Array, targets: jax.Array) -> None:
        def compute_loss(net: nnx.Module) -> jax.Array:
            outputs = net(inputs).dequantize()
            return loss_function(outputs, targets)

        gradients = nnx.grad(compute_loss)(net)
        optimizer.update(net, gradients)

    batch_indices = np.random.default_rng(0).integers(len(inputs), size=(step_count, BATCH_SIZE))
    for indices in track(batch_indices, description="Training"):
        train_step(net, optimizer, inputs[indices], targets[indices])

    reestimation_batches = [inputs[indices] for indices in batch_indices[:REESTIMATION_BATCH_COUNT]]
    hj.nn.reestimate(net, reestimation_batches)
    net.eval()


def run_tflite_micro(path: Path, quantized_inputs: np.ndarray) -> np.ndarray:
    """Returns the quantized outputs of the model at `path` on TFLite Micro. State is reset before each sample."""
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=ARENA_BYTES)
    outputs = []
    for sample in quantized_inputs:
        interpreter.reset()
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        outputs.append(interpreter.get_output(0)[0])
    return np.stack(outputs)


def export_and_compare(net: nnx.Module, inputs: np.ndarray, path: Path) -> tuple[np.ndarray, int]:
    """Saves `net` to `path` and runs the file on TFLite Micro.

    Returns TFLite Micro's dequantized outputs, and the number of output integers that differ from those of `net`.
    """
    model = hj.convert(net, inputs[:1])
    model.save(path)
    print(f"Wrote {path}, {path.stat().st_size:,} bytes")

    runtime_outputs = run_tflite_micro(path, model.inputs[0].quantize(inputs))
    call_module = nnx.jit(type(net).__call__)
    module_outputs = np.asarray(call_module(net, inputs).codes)
    differing_count = int(np.sum(module_outputs != runtime_outputs))
    summary = f"{differing_count} of {runtime_outputs.size}"
    print(f"Output integers that differ between the Flax module and TFLite Micro: {summary}")
    return model.outputs[0].dequantize(runtime_outputs), differing_count


def export_and_score(
    net: nnx.Module, inputs: np.ndarray, labels: np.ndarray, path: Path, data_description: str
) -> tuple[float, int]:
    """Calls `export_and_compare` for a classifier. Returns its accuracy on TFLite Micro and the differing count."""
    logits, differing_count = export_and_compare(net, inputs, path)
    accuracy = np.mean(logits.argmax(-1) == labels)
    print(f"Accuracy on {len(inputs)} {data_description}: {accuracy:.1%}")
    return accuracy, differing_count
