"""The networks whose training step is timed, as plain lists that every framework builds from.

A layer is (kind, channels, kernel size, stride). Each has batch norm and ReLU. A mean and a linear layer follow.
"""

KWS = [("conv", 64, (10, 4), 2)] + 4 * [("depthwise", 64, (3, 3), 1), ("conv", 64, (1, 1), 1)]
FASHION = [
    ("conv", 16, (3, 3), 2),
    ("depthwise", 16, (3, 3), 1),
    ("conv", 32, (1, 1), 1),
    ("depthwise", 32, (3, 3), 2),
    ("conv", 64, (1, 1), 1),
]
RESNET8 = [("conv", 16, (3, 3), 1), ("block", 16, (3, 3), 1), ("block", 32, (3, 3), 2), ("block", 64, (3, 3), 2)]

NETWORKS = {
    "kws": (KWS, (64, 49, 10, 1), 12),
    "resnet8": (RESNET8, (32, 32, 32, 3), 10),
    "fashion": (FASHION, (128, 28, 28, 1), 10),
}
"""Layers, the shape of a batch, and the number of classes."""
