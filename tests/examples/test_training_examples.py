"""Each training example learns, and its exported file gives the module's integers on TFLite Micro."""

import itertools
import os

import pytest

# Compilation dominates the run time, so by default each example trains at one width. Together they cover all three.
DEFAULT_WIDTHS = {"keyword_spotting": "4", "residual_images": "8", "sensor_unet": "8", "lstm": "16"}
ALL_CASES = list(itertools.product(DEFAULT_WIDTHS, ("8", "4", "16")))
CASES = ALL_CASES if os.environ.get("HELIAJAX_EXHAUSTIVE") else list(DEFAULT_WIDTHS.items())


@pytest.mark.parametrize(("name", "width"), CASES)
def test_example_learns_and_matches_tflite_micro(name, width, load_example):
    pytest.importorskip("tflite_micro")
    main = load_example(name)["main"]
    score, differing_count = main(["--width", width, "--steps", "100", "--out", "model.tflite"])
    assert differing_count == 0
    assert score > 0.7


def test_denoiser_reduces_noise_and_streams_exactly(load_example):
    pytest.importorskip("tflite_micro")
    snr_gain, differing_count = load_example("gru_denoiser")["main"](["--steps", "100", "--out", "model.tflite"])
    assert differing_count == 0
    assert snr_gain > 5
