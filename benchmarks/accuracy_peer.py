"""Trains and saves the TensorFlow Model Optimization models for `accuracy.py`, which runs this under `--peer`.

python accuracy_peer.py TRAIN.npz OUTPUT_DIRECTORY SEED FLOAT_EPOCHS EPOCHS BATCH_SIZE LEARNING_RATE
"""

import math
import os
import sys
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras as keras

quantization = tfmot.quantization.keras
# The standard deviation of a unit normal distribution that is truncated at ±2.
TRUNCATED_NORMAL_STDDEV = 0.8796


def make_initializer(fan_in: int, gain: float = 0.3) -> keras.initializers.Initializer:
    """Returns heliajax's weight initializer, so that the two tools differ only in quantization."""
    return keras.initializers.TruncatedNormal(stddev=gain / np.sqrt(fan_in) / TRUNCATED_NORMAL_STDDEV)


def build_network() -> keras.Model:
    layers = keras.layers
    options = {"padding": "same", "use_bias": False}
    model = keras.Sequential([layers.InputLayer((28, 28, 1))])
    convolutions = [
        layers.Conv2D(16, 3, 2, kernel_initializer=make_initializer(9), **options),
        layers.DepthwiseConv2D(3, depthwise_initializer=make_initializer(9), **options),
        layers.Conv2D(32, 1, kernel_initializer=make_initializer(16), **options),
        layers.DepthwiseConv2D(3, 2, depthwise_initializer=make_initializer(9), **options),
        layers.Conv2D(64, 1, kernel_initializer=make_initializer(32), **options),
    ]
    for convolution in convolutions:
        model.add(convolution)
        model.add(layers.BatchNormalization(momentum=0.9, epsilon=1e-5))
        model.add(layers.ReLU())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10, kernel_initializer=make_initializer(64, gain=1)))
    return model


def calibrate_ranges(model: keras.Model, float_model: keras.Model, images: np.ndarray) -> None:
    """Sets each activation range from `float_model`. By default a range starts at ±6 and moves by 0.1% per step."""
    activations = {}
    x = images
    for layer in float_model.layers:
        x = np.asarray(layer(x))
        activations[layer.name] = x

    for layer in model.layers:
        # Every layer but the input quantizer wraps a float layer.
        values = activations[layer.layer.name] if hasattr(layer, "layer") else images
        for weight in layer.weights:
            if "kernel" in weight.name:
                continue
            if weight.name.endswith("_min:0"):
                weight.assign(min(values.min(), 0))
            elif weight.name.endswith("_max:0"):
                weight.assign(values.max())


def convert_model(model: keras.Model, has_int4_weights: bool) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.inference_input_type = tf.int8
    converter.inference_output_type = tf.int8
    converter._experimental_low_bit_qat = has_int4_weights
    return converter.convert()


def main() -> None:
    data = np.load(sys.argv[1])
    output_directory = Path(sys.argv[2])
    seed, float_epoch_count, epoch_count, batch_size = map(int, sys.argv[3:7])
    learning_rate = float(sys.argv[7])
    images, labels = data["images"], data["labels"]
    steps_per_epoch = math.ceil(len(images) / batch_size)
    keras.utils.set_random_seed(seed)

    def train_epochs(model: keras.Model, start_epoch: int, stop_epoch: int) -> None:
        schedule = keras.optimizers.schedules.CosineDecay(learning_rate, epoch_count * steps_per_epoch)
        optimizer = keras.optimizers.Adam(schedule)
        optimizer.iterations.assign(start_epoch * steps_per_epoch)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(images, labels, batch_size, epochs=stop_epoch - start_epoch, verbose=0)

    float_model = build_network()
    train_epochs(float_model, 0, float_epoch_count)

    int4_scheme = quantization.experimental.default_n_bit.DefaultNBitQuantizeScheme(num_bits_weight=4)
    # The row's name, whether its ranges are calibrated, and whether its weights are int4.
    rows = [
        ("int8, default ranges", False, False),
        ("int8, ranges set", True, False),
        ("4-bit weights, ranges set", True, True),
    ]
    for name, is_calibrated, has_int4_weights in rows:
        options = {"scheme": int4_scheme} if has_int4_weights else {}
        model = quantization.quantize_apply(quantization.quantize_annotate_model(float_model), **options)
        if is_calibrated:
            calibrate_ranges(model, float_model, images[: 8 * batch_size])
        train_epochs(model, float_epoch_count, epoch_count)
        (output_directory / f"{name}.tflite").write_bytes(convert_model(model, has_int4_weights))


if __name__ == "__main__":
    main()
