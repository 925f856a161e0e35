"""Exported networks against recordings of TFLite Micro with single rounding on an emulated Cortex-M55."""

from pathlib import Path

import numpy as np
import pytest

import heliajax as hj

FIRMWARE = Path(__file__).parents[1] / "data" / "firmware"


def count_differences(name, target=None):
    model = hj.load(FIRMWARE / f"export_{name}.tflite", target=target)
    with np.load(FIRMWARE / f"export_{name}.npz") as recording:
        outputs, expected = model(recording["inputs"]), recording["firmware_outputs"]
    return np.count_nonzero(outputs.reshape(expected.shape) != expected)


@pytest.mark.filterwarnings("error::heliajax.DefectWarning")
@pytest.mark.parametrize("name", ["cnn_int4", "tcn_int8", "tcn_int16", "attention_int8", "lstm_int8"])
def test_export_on_its_recorded_target_equals_the_firmware(name):
    assert count_differences(name) == 0


def test_recording_distinguishes_the_roundings():
    assert count_differences("attention_int8", hj.Target("double", runtime="tflm")) > 0
