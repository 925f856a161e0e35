"""Trains a PyTorch CNN on scikit-learn's digits, exports it to ONNX, and converts that file to an int8 model.

The export needs `pip install torch onnxscript`. The conversion needs only the `onnx` extra of heliajax.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import heliajax as hj

OUTPUT_DIRECTORY = Path("out/from_pytorch")


def load_data() -> list[np.ndarray]:
    """Returns the training and test images, with shape `(N, 1, 8, 8)`, and then their labels."""
    digits = load_digits()
    images = digits.images[:, None].astype(np.float32) / 16
    return train_test_split(images, digits.target, test_size=0.25, random_state=0)


def train_and_export(path: Path) -> None:
    import torch
    from torch import nn

    torch.manual_seed(0)
    train_x, test_x, train_y, test_y = map(torch.from_numpy, load_data())
    module = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 10)
    )
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for batch in torch.randint(len(train_x), (400, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(train_x[batch]), train_y[batch]).backward()
        optimizer.step()
    module.eval()
    print(f"PyTorch: {(module(test_x).argmax(-1) == test_y).float().mean():.2%} of {len(test_y)} held-out digits")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(module, (train_x[:1],), path, input_names=["image"], output_names=["logits"], verbose=False)


def convert_and_score(onnx_path: Path) -> float:
    train_x, test_x, _, test_y = load_data()
    # The device's kernels have their channels last. With that layout at the interface too, no transpose remains.
    calibration, test_x = (np.moveaxis(x, 1, -1) for x in (train_x[:256], test_x))
    net = hj.nn.from_float(onnx_path, calibration, channels_last=True)
    print(f"Layers: {', '.join(net.names)}")
    model = hj.convert(net)
    path = OUTPUT_DIRECTORY / "model.tflite"
    model.save(path)
    accuracy = np.mean(model(model.inputs[0].quantize(test_x)).argmax(-1) == test_y)
    print(f"{path}: {accuracy:.2%}, {len(model.to_bytes()):,} bytes")
    return accuracy


if __name__ == "__main__":
    train_and_export(OUTPUT_DIRECTORY / "model.onnx")
    convert_and_score(OUTPUT_DIRECTORY / "model.onnx")
