"""Compares the quantization error of `from_float` and the TensorFlow converter on MLPerf Tiny's float models.

Both use the same calibration data. Each quantized file is compared with the float model on other samples. The
inputs are generated, so no data set is needed; they have no labels, so accuracy is not measured.

    python benchmarks/converter.py DIRECTORY --peer /path/to/python/with/tensorflow

DIRECTORY contains the float `kws.tflite` and `resnet8.tflite`. Reading the photographs requires Pillow.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from scipy import fft, signal
from sklearn.datasets import load_sample_images

import heliajax as hj

CALIBRATION_SAMPLE_COUNT = 200
TEST_SAMPLE_COUNT = 1000
SAMPLE_RATE = 16000
FFT_LENGTH = 512
FRAME_LENGTH = 480
FRAME_STEP = 320
MEL_BAND_COUNT = 40


class Case(NamedTuple):
    float_model_path: Path
    input_name: str
    calibration_inputs: np.ndarray
    test_inputs: np.ndarray


def generate_photograph_crops(rng: np.random.Generator, count: int) -> np.ndarray:
    """Returns square crops of scikit-learn's two photographs, downsampled to 32x32 pixels in [0, 255]."""
    images = load_sample_images().images
    crops = []
    for _ in range(count):
        image = images[rng.integers(len(images))]
        factor = rng.integers(1, 12)
        size = 32 * factor
        top, left = rng.integers(np.subtract(image.shape[:2], size))
        crop = image[top : top + size, left : left + size, rng.permutation(3)]
        pixel_blocks = crop.reshape(32, factor, 32, factor, 3)
        crops.append(pixel_blocks.mean((1, 3)).round())
    return np.stack(crops)


def synthesize_syllables(rng: np.random.Generator) -> np.ndarray:
    """Returns one second of low noise with two syllables: a sawtooth or noise source through three formant filters."""
    time = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    audio = rng.normal(size=SAMPLE_RATE) * 10 ** rng.uniform(-4, -2)
    first_center = rng.uniform(0.25, 0.6)
    for center in (first_center, first_center + 0.15):
        is_voiced = rng.random() < 0.7
        if is_voiced:
            pitch = rng.uniform(90, 240)
            source = signal.sawtooth(2 * np.pi * pitch * time)
        else:
            source = rng.normal(size=SAMPLE_RATE)
        formants = rng.uniform([250, 850, 2300], [850, 2300, 3500]) * (1 if is_voiced else 2)
        filters = [signal.iirpeak(formant, 8, SAMPLE_RATE) for formant in formants]
        syllable = sum(signal.lfilter(numerator, denominator, source) for numerator, denominator in filters)
        duration = rng.uniform(0.04, 0.1)
        envelope = np.exp(-(((time - center) / duration) ** 2))
        audio += syllable * envelope
    return audio / abs(audio).max()


def compute_mel_filter_bank() -> np.ndarray:
    """Returns the `[frequency, band]` weights of triangular mel filters from 20 Hz to 4 kHz."""
    bin_mels = np.log1p(fft.rfftfreq(FFT_LENGTH, 1 / SAMPLE_RATE) / 700)
    lowest_mel, highest_mel = np.log1p(np.array([20, 4000]) / 700)
    edges = np.linspace(lowest_mel, highest_mel, MEL_BAND_COUNT + 2)
    distances = abs(bin_mels[:, None] - edges[1:-1]) / (edges[1] - edges[0])
    return np.maximum(1 - distances, 0)


def generate_speech_features(rng: np.random.Generator, count: int) -> np.ndarray:
    """Returns ten MFCCs for each of 49 frames of synthetic syllables, as `[count, 49, 10, 1]`."""
    audio = np.stack([synthesize_syllables(rng) for _ in range(count)])
    frames = np.lib.stride_tricks.sliding_window_view(audio, FRAME_LENGTH, axis=1)[:, ::FRAME_STEP]
    spectra = abs(fft.rfft(frames * signal.get_window("hann", FRAME_LENGTH), FFT_LENGTH))
    log_mel_spectra = np.log(spectra @ compute_mel_filter_bank() + 1e-6)
    coefficients = fft.dct(log_mel_spectra) / np.sqrt(2 * MEL_BAND_COUNT)
    return coefficients[..., :10, None]


INPUT_GENERATORS = {
    ("kws", "synthetic syllables"): generate_speech_features,
    ("kws", "normal noise"): lambda rng, count: rng.normal(0, 10, (count, 49, 10, 1)),
    ("resnet8", "photographs"): generate_photograph_crops,
    ("resnet8", "uniform noise"): lambda rng, count: rng.uniform(0, 255, (count, 32, 32, 3)),
}


def generate_cases(model_directory: Path, seed: int) -> list[Case]:
    rng = np.random.default_rng(seed)
    cases = []
    for (model_name, input_name), generate_inputs in INPUT_GENERATORS.items():
        inputs = generate_inputs(rng, CALIBRATION_SAMPLE_COUNT + TEST_SAMPLE_COUNT).astype(np.float32)
        calibration_inputs, test_inputs = np.split(inputs, [CALIBRATION_SAMPLE_COUNT])
        cases.append(Case(model_directory / f"{model_name}.tflite", input_name, calibration_inputs, test_inputs))
    return cases


def quantize_with_tensorflow(cases: list[Case], python: str) -> list[hj.Model]:
    """Returns each case's model as quantized by `converter_peer.py` in the interpreter `python`."""
    with tempfile.TemporaryDirectory() as directory:
        command = [python, Path(__file__).with_name("converter_peer.py")]
        output_paths = []
        for index, case in enumerate(cases):
            samples_path = Path(directory, f"{index}.npy")
            output_path = Path(directory, f"{index}.tflite")
            np.save(samples_path, case.calibration_inputs)
            command += [case.float_model_path, samples_path, output_path]
            output_paths.append(output_path)
        subprocess.run(command, check=True)
        return [hj.load(path) for path in output_paths]


def run_float_model(path: Path, inputs: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]
    outputs = []
    for sample in inputs:
        interpreter.set_tensor(input_index, sample[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(output_index)[0])
    return np.stack(outputs)


def format_error_cells(model: hj.Model, inputs: np.ndarray, expected: np.ndarray) -> str:
    """Returns two table cells: the RMS error of the probabilities, and the fraction of unchanged predictions."""
    quantized_outputs = model(model.inputs[0].quantize(inputs))
    outputs = model.outputs[0].dequantize(quantized_outputs)
    rms_error = np.sqrt(np.mean((outputs - expected) ** 2))
    agreement = np.mean(outputs.argmax(1) == expected.argmax(1))
    return f"{rms_error:.5f} | {agreement:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--peer", required=True, help="a Python interpreter that has TensorFlow")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = generate_cases(options.directory, options.seed)
    tensorflow_models = quantize_with_tensorflow(cases, options.peer)

    print("| Model | Inputs | heliajax: RMS error | same class | TensorFlow: RMS error | same class |")
    print("|---|---|---|---|---|---|")
    for case, tensorflow_model in zip(cases, tensorflow_models, strict=True):
        heliajax_model = hj.convert(hj.nn.from_float(case.float_model_path, case.calibration_inputs))
        expected = run_float_model(case.float_model_path, case.test_inputs)
        heliajax_cells = format_error_cells(heliajax_model, case.test_inputs, expected)
        tensorflow_cells = format_error_cells(tensorflow_model, case.test_inputs, expected)
        model_name = case.float_model_path.stem
        print(f"| {model_name} | {case.input_name} | {heliajax_cells} | {tensorflow_cells} |", flush=True)


if __name__ == "__main__":
    main()
