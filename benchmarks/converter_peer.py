"""Quantizes float `.tflite` files as the TensorFlow converter does. `converter.py` runs this under `--peer`.

`TFLiteConverter` does not accept a `.tflite` file, so this script calls the two steps that the converter applies to
its own float result when it has a representative dataset: the calibrator, then the MLIR quantizer.

    python converter_peer.py FLOAT.tflite SAMPLES.npy INT8.tflite [...]
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import convert
from tensorflow.lite.python.optimize import calibrator


def quantize_model(float_model: bytes, samples: np.ndarray) -> bytes:
    def iterate_samples():
        for sample in samples:
            yield [sample[None]]

    calibrated = calibrator.Calibrator(float_model).calibrate(iterate_samples)
    return convert.mlir_quantize(calibrated, fully_quantize=True, input_data_type=tf.int8, output_data_type=tf.int8)


def main() -> None:
    paths = [Path(argument) for argument in sys.argv[1:]]
    for float_path, samples_path, output_path in zip(paths[::3], paths[1::3], paths[2::3], strict=True):
        quantized_model = quantize_model(float_path.read_bytes(), np.load(samples_path))
        output_path.write_bytes(quantized_model)
    print(f"TensorFlow {tf.__version__}")


if __name__ == "__main__":
    main()
