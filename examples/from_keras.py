"""Trains a Keras CNN on scikit-learn's digits, and converts it with 4-bit weights in one layer."""

import os
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import heliajax as hj

# Keras reads this when it is imported.
os.environ["KERAS_BACKEND"] = "jax"
import keras

OUTPUT_DIRECTORY = Path("out/from_keras")


def train_model(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Conv2D(16, 3, activation="relu", name="conv"),
            keras.layers.MaxPooling2D(name="pool"),
            keras.layers.Flatten(name="flatten"),
            keras.layers.Dense(10, name="logits"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(images, labels, batch_size=64, epochs=15, verbose=0)
    return model


def main() -> dict[str, float]:
    digits = load_digits()
    images = digits.images[..., None].astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, train_size=1344, random_state=0)
    source = train_model(train_x, train_y)
    accuracies = {"float": np.mean(np.argmax(source(test_x), -1) == test_y)}
    print(f"Keras: {accuracies['float']:.2%} of {len(test_y)} held-out digits")

    net = hj.nn.from_float(source, train_x[:256], weight_bits={"logits": 4})
    print(f"Layers: {', '.join(net.names)}")
    model = hj.convert(net)
    path = OUTPUT_DIRECTORY / "model.tflite"
    model.save(path)
    accuracies["quantized"] = np.mean(model(model.inputs[0].quantize(test_x)).argmax(-1) == test_y)
    print(f"{path}: {accuracies['quantized']:.2%}, {len(model.to_bytes()):,} bytes")
    return accuracies


if __name__ == "__main__":
    main()
