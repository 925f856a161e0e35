"""Measures accuracy and file size on Fashion-MNIST, beside float training and two tools from Google.

Every row trains the same network for five epochs with Adam, batches of 128 and one cosine decay from 0.01. A
quantized row trains its first epochs in floats, and is scored by running its saved file. The post-training rows
start from the network of the float row.

    python benchmarks/accuracy.py --peer /path/to/python/with/tfmot --edge-quantizer /path/to/python/with/it
"""

import argparse
import functools
import gzip
import math
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from accuracy_networks import NETWORKS, apply_in_floats
from flax import nnx
from tflite_micro.python.tflite_micro import runtime

import heliajax as hj
from heliajax.formats.tflite.writer import encode_graph
from heliajax.graph import Signature
from heliajax.nn.importing.sources import read_float_network

EPOCH_COUNT = 5
BATCH_SIZE = 128
LEARNING_RATE = 0.01
REESTIMATION_IMAGE_COUNT = 4096
PREDICTION_BATCH_SIZE = 500
CALIBRATION_IMAGE_COUNT = 512
DISTILLATION_LEARNING_RATE = 0.0001
# The activation bits and the weight bits of each quantized row.
BIT_WIDTHS = {"int8": (8, 8), "16x8": (16, 8), "4-bit weights": (8, 4)}


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray

    def select_samples(self, indices: slice | np.ndarray) -> "Split":
        return Split(self.images[indices], self.labels[indices])


class Result(NamedTuple):
    row_name: str
    accuracy: float
    file_bytes: int | None


def read_idx_file(path: Path, header_bytes: int) -> np.ndarray:
    """Returns the bytes after the header of `path`, or of `path.gz` if only that exists."""
    compressed_path = path.with_name(f"{path.name}.gz")
    if path.exists():
        contents = path.read_bytes()
    elif compressed_path.exists():
        contents = gzip.decompress(compressed_path.read_bytes())
    else:
        sys.exit(f"{compressed_path} is missing; install Debian's dataset-fashion-mnist, or pass --data DIRECTORY")
    return np.frombuffer(contents, np.uint8, offset=header_bytes)


def read_split(directory: Path, prefix: str) -> Split:
    """Returns the images, scaled to [0, 1], and the labels in the IDX files `prefix-*`."""
    pixels = read_idx_file(directory / f"{prefix}-images-idx3-ubyte", header_bytes=16)
    labels = read_idx_file(directory / f"{prefix}-labels-idx1-ubyte", header_bytes=8)
    images = pixels.reshape(-1, 28, 28, 1) / np.float32(255)
    return Split(images, labels.astype(np.int32))


@nnx.jit
def train_step(net: nnx.Module, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> None:
    def compute_loss(net: nnx.Module) -> jax.Array:
        logits = net(images).dequantize()
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer.update(net, nnx.grad(compute_loss)(net))


@nnx.jit
def distill_step(net: nnx.Module, optimizer: nnx.Optimizer, images: jax.Array, teacher_logits: jax.Array) -> None:
    def compute_loss(net: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy(net(images).dequantize(), jax.nn.softmax(teacher_logits)).mean()

    optimizer.update(net, nnx.grad(compute_loss)(net))


@nnx.jit
def predict_classes(net: nnx.Module, images: jax.Array) -> jax.Array:
    return net(images).dequantize().argmax(-1)


def iterate_batches(split: Split, seed: int, epochs: range) -> Iterator[Split]:
    """Yields full batches, shuffled anew in each epoch."""
    for epoch in epochs:
        order = np.random.default_rng([seed, epoch]).permutation(len(split.images))
        for start in range(0, len(order) - BATCH_SIZE + 1, BATCH_SIZE):
            yield split.select_samples(order[start : start + BATCH_SIZE])


def score_float_network(net: nnx.Module, split: Split) -> float:
    batch_count = math.ceil(len(split.images) / PREDICTION_BATCH_SIZE)
    predictions = [predict_classes(net, images) for images in np.array_split(split.images, batch_count)]
    return np.mean(np.concatenate(predictions) == split.labels)


def score_saved_model(row_name: str, path: Path, split: Split, checked_count: int) -> Result:
    """Scores the file at `path`, and asserts that TFLite Micro agrees on the first `checked_count` images."""
    model = hj.load(path)
    inputs = model.inputs[0].quantize(split.images)
    outputs = model(inputs)

    interpreter = runtime.Interpreter.from_file(str(path))
    for sample, output in zip(inputs[:checked_count], outputs[:checked_count], strict=True):
        interpreter.set_input(sample[None], 0)
        interpreter.invoke()
        np.testing.assert_array_equal(output, interpreter.get_output(0)[0])

    accuracy = np.mean(outputs.argmax(-1) == split.labels)
    return Result(row_name, accuracy, path.stat().st_size)


def run_peer(python: str, script_name: str, *arguments: object) -> None:
    script = Path(__file__).with_name(script_name)
    process = subprocess.run([python, script, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{script_name} failed:\n{process.stderr[-3000:]}")


def distill_network(net: nnx.Module, teacher: Callable[[jax.Array], jax.Array], train: Split, seed: int) -> None:
    """Trains `net` for one epoch to give the probabilities of `teacher`. The labels are not used."""
    schedule = optax.cosine_decay_schedule(DISTILLATION_LEARNING_RATE, len(train.images) // BATCH_SIZE)
    optimizer = nnx.Optimizer(net, optax.adam(schedule), wrt=nnx.Param)
    compute_logits = jax.jit(teacher)
    for batch in iterate_batches(train, seed, range(EPOCH_COUNT, EPOCH_COUNT + 1)):
        distill_step(net, optimizer, batch.images, compute_logits(batch.images))


def quantize_after_training(
    float_net: nnx.Module, seed: int, train: Split, test: Split, output_directory: Path, options: argparse.Namespace
) -> Iterator[Result]:
    """Yields the results of post-training quantization of `float_net` to 4-bit weights."""
    source = functools.partial(apply_in_floats, float_net)
    calibration = train.images[:CALIBRATION_IMAGE_COUNT]
    path = output_directory / "model.tflite"
    if "post-training" in options.rows:
        net = hj.nn.from_float(source, calibration, weight_bits=4)
        hj.convert(net).save(path)
        yield score_saved_model("heliajax, from_float at 4 bits", path, test, options.checked_count)
        distill_network(net, source, train, seed)
        hj.convert(net).save(path)
        yield score_saved_model("heliajax, from_float at 4 bits, then distilled", path, test, options.checked_count)
    if options.edge_quantizer:
        # The peer reads a float file, in which the batch norms are folded as its own converter would fold them.
        graph = read_float_network(source, calibration, int16_activations=False).graph
        signature = Signature("serving_default", {"image": graph.inputs[0]}, {"logits": graph.outputs[0]})
        path.write_bytes(encode_graph(replace(graph, signatures=(signature,))))
        data_path = output_directory / "calibration.npy"
        np.save(data_path, calibration)
        model_directory = output_directory / f"edge-quantizer-{seed}"
        model_directory.mkdir()
        run_peer(options.edge_quantizer, "accuracy_edge_quantizer.py", path, data_path, model_directory)
        for model_path in sorted(model_directory.iterdir()):
            yield score_saved_model(f"ai-edge-quantizer, {model_path.stem}", model_path, test, options.checked_count)


def train_heliajax(
    seed: int, train: Split, test: Split, output_directory: Path, options: argparse.Namespace
) -> Iterator[Result]:
    """Yields the float result and those of `options.rows`. All rows continue from one float-trained network."""
    step_count = EPOCH_COUNT * (len(train.images) // BATCH_SIZE)
    adam = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, step_count))
    build_network = NETWORKS[options.network]
    float_net = build_network(seed)
    hj.nn.use_floats(float_net)
    float_optimizer = nnx.Optimizer(float_net, adam, wrt=nnx.Param)
    for batch in iterate_batches(train, seed, range(options.float_epochs)):
        train_step(float_net, float_optimizer, batch.images, batch.labels)

    reestimation_split = train.select_samples(slice(REESTIMATION_IMAGE_COUNT))
    reestimation_batches = [batch.images for batch in iterate_batches(reestimation_split, seed, range(1))]

    for name in ["float", *(name for name in options.rows if name in BIT_WIDTHS)]:
        net = build_network(seed, *BIT_WIDTHS.get(name, ()))
        nnx.update(net, nnx.to_pure_dict(nnx.state(float_net)))
        optimizer = nnx.clone(float_optimizer)
        if name == "float":
            hj.nn.use_floats(net)
        for batch in iterate_batches(train, seed, range(options.float_epochs, EPOCH_COUNT)):
            train_step(net, optimizer, batch.images, batch.labels)
        hj.nn.reestimate(net, reestimation_batches)
        net.eval()

        if name == "float":
            yield Result("heliajax, float", score_float_network(net, test), None)
            yield from quantize_after_training(net, seed, train, test, output_directory, options)
        else:
            path = output_directory / "model.tflite"
            hj.convert(net, train.images).save(path)
            yield score_saved_model(f"heliajax, {name}", path, test, options.checked_count)


def train_tfmot(
    seed: int, train: Split, test: Split, output_directory: Path, options: argparse.Namespace
) -> Iterator[Result]:
    """Yields the results of TensorFlow Model Optimization, which trains in the interpreter `options.peer`."""
    data_path = output_directory / "train.npz"
    np.savez(data_path, images=train.images, labels=train.labels)
    model_directory = output_directory / f"peer-{seed}"
    model_directory.mkdir()

    arguments = [data_path, model_directory, seed, options.float_epochs, EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE]
    run_peer(options.peer, "accuracy_peer.py", *arguments)
    for path in sorted(model_directory.iterdir()):
        yield score_saved_model(f"TFMOT, {path.stem}", path, test, options.checked_count)


def parse_options() -> argparse.Namespace:
    row_names = ["float", "post-training", *BIT_WIDTHS]
    default_directory = Path("/usr/share/datasets/fashion-mnist")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=default_directory, help="the directory of the IDX files")
    parser.add_argument("--peer", help="a Python that has tensorflow, tf-keras and tensorflow-model-optimization")
    parser.add_argument("--edge-quantizer", help="a Python that has ai-edge-quantizer")
    parser.add_argument("--network", choices=NETWORKS, default="separable")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rows", nargs="*", choices=row_names, default=row_names)
    parser.add_argument("--float-epochs", type=int, choices=range(EPOCH_COUNT), default=3)
    parser.add_argument("--validation", action="store_true", help="score the last sixth of the training images")
    parser.add_argument(
        "--checked-images", dest="checked_count", type=int, default=500, help="images to check against TFLite Micro"
    )
    options = parser.parse_args()
    if options.peer and options.network != "separable":
        parser.error("--peer trains only the separable network")
    return options


def print_table(results_by_row: dict[str, list[Result]]) -> None:
    print("| Model | Mean accuracy | Each seed | File, bytes |\n|---|---|---|---|")
    for row_name, results in results_by_row.items():
        accuracies = [result.accuracy for result in results]
        file_sizes = [result.file_bytes for result in results if result.file_bytes]
        seeds_cell = ", ".join(f"{100 * accuracy:.2f}" for accuracy in accuracies)
        size_cell = f"{max(file_sizes):,}" if file_sizes else ""
        print(f"| {row_name} | {np.mean(accuracies):.2%} | {seeds_cell} | {size_cell} |")


def main() -> None:
    options = parse_options()
    train = read_split(options.data, "train")
    if options.validation:
        train_count = len(train.images) * 5 // 6
        test = train.select_samples(slice(train_count, None))
        train = train.select_samples(slice(train_count))
    else:
        test = read_split(options.data, "t10k")

    trainers = []
    if options.rows or options.edge_quantizer:
        trainers.append(train_heliajax)
    if options.peer:
        trainers.append(train_tfmot)

    results_by_row = defaultdict(list)
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as output_directory:
        for trainer in trainers:
            for seed in options.seeds:
                for result in trainer(seed, train, test, Path(output_directory), options):
                    results_by_row[result.row_name].append(result)
                    elapsed = time.monotonic() - start_time
                    print(f"{elapsed:5.0f} s  seed {seed}  {result.row_name}: {result.accuracy:.2%}", file=sys.stderr)
    print_table(results_by_row)


if __name__ == "__main__":
    main()
