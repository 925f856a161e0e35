from pathlib import Path

from tests.support.onnx_models import ONNX_DIRECTORY


def test_from_float_keeps_accuracy_within_flash_budget(load_example):
    accuracies = load_example("from_float")["main"]()
    assert min(accuracies.values()) > max(accuracies["float"] - 0.01, 0.96)
    assert Path("out/from_float/mixed.tflite").stat().st_size <= 9000


def test_from_model_adapts_to_shifted_sensor(load_example):
    accuracy_before, accuracy_after = load_example("from_model")["main"]()
    assert accuracy_before < 0.7
    assert accuracy_after > 0.93


def test_from_keras_keeps_accuracy(load_example):
    accuracies = load_example("from_keras")["main"]()
    assert accuracies["quantized"] > max(accuracies["float"] - 0.015, 0.94)


def test_from_pytorch_converts_stored_export(load_example):
    # PyTorch's own accuracy for this export is 97.6%.
    assert load_example("from_pytorch")["convert_and_score"](ONNX_DIRECTORY / "digits" / "model.onnx") > 0.97
