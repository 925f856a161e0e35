"""Prints the milliseconds per training step of TensorFlow Model Optimization. `training.py` runs this script.

python training_tensorflow.py NETWORK
"""

import sys
import timeit

import numpy as np
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras as keras
from networks import NETWORKS

STEP_COUNT = 30
WARMUP_STEP_COUNT = 5


def apply_convolution_and_batch_norm(x, kind, channels, kernel_size, stride):
    options = {"strides": stride, "padding": "same", "use_bias": False}
    if kind == "depthwise":
        x = keras.layers.DepthwiseConv2D(kernel_size, **options)(x)
    else:
        x = keras.layers.Conv2D(channels, kernel_size, **options)(x)
    return keras.layers.BatchNormalization()(x)


def build_float_model(layers, sample_shape, class_count):
    inputs = keras.Input(sample_shape)
    x = inputs
    for kind, channels, kernel_size, stride in layers:
        y = apply_convolution_and_batch_norm(x, kind, channels, kernel_size, stride)
        y = keras.layers.ReLU()(y)
        if kind == "block":
            skip = keras.layers.Conv2D(channels, 1, stride)(x) if stride > 1 else x
            y = apply_convolution_and_batch_norm(y, kind, channels, kernel_size, 1)
            y = keras.layers.Add()([y, skip])
            y = keras.layers.ReLU()(y)
        x = y
    x = keras.layers.GlobalAveragePooling2D()(x)
    return keras.Model(inputs, keras.layers.Dense(class_count)(x))


def main(network_name):
    layers, batch_shape, class_count = NETWORKS[network_name]
    float_model = build_float_model(layers, batch_shape[1:], class_count)
    model = tfmot.quantization.keras.quantize_model(float_model)
    optimizer = keras.optimizers.Adam(1e-3)
    images = tf.random.normal(batch_shape)
    labels = tf.random.uniform(batch_shape[:1], maxval=class_count, dtype=tf.int32)

    @tf.function
    def train_step(images, labels):
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss

    durations = timeit.repeat(lambda: train_step(images, labels).numpy(), number=1, repeat=STEP_COUNT)
    print(1e3 * np.median(durations[WARMUP_STEP_COUNT:]))


if __name__ == "__main__":
    main(sys.argv[1])
