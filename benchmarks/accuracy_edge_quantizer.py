"""The rows of accuracy.py for Google's ai-edge-quantizer. This runs in the peer's interpreter and saves the models.

Arguments: the float `.tflite` file, the calibration images as `.npy`, and the output directory.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_quantizer import qtyping, quantizer, recipe
from ai_edge_quantizer.algorithm_manager import AlgorithmName

# The tool's other algorithms apply only to fully connected layers.
ALGORITHMS = {
    "min-max": AlgorithmName.MIN_MAX_UNIFORM_QUANT,
    "OCTAV": AlgorithmName.OCTAV,
    "MSE": AlgorithmName.MSE,
}


def main() -> None:
    model_path, images_path, output_directory = map(Path, sys.argv[1:])
    calibration = {"serving_default": [{"image": image[None]} for image in np.load(images_path)]}
    operators, granularities = qtyping.TFLOperationName, qtyping.QuantGranularity
    for name, algorithm in ALGORITHMS.items():
        # Depthwise layers stay at 8 bits: the tool's default policy has no 4-bit form of them.
        tool = quantizer.Quantizer(str(model_path), recipe.static_wi8_ai8())
        tool.add_static_config(".*", operators.CONV_2D, 8, 4, granularities.CHANNELWISE, algorithm)
        # The device's 4-bit fully connected kernel takes one scale.
        tool.add_static_config(".*", operators.FULLY_CONNECTED, 8, 4, granularities.TENSORWISE, algorithm)
        result = tool.quantize(tool.calibrate(calibration, num_threads=1), enable_progress_report=False)
        (output_directory / f"{name}.tflite").write_bytes(result.quantized_model)


if __name__ == "__main__":
    main()
