"""Conversions of the operands that ONNX operators take as either attributes or tensors."""

from collections.abc import Sequence

import jax
import numpy as np

from heliajax.errors import require
from heliajax.quant.array_types import Array

type Integers = Array | Sequence[int] | int
"""An attribute in early opsets, and an operand in later ones."""


def read_constant(name: str, value: Array | Sequence[float] | float) -> np.ndarray:
    """Returns `value`, which must not depend on the model's input."""
    require(not isinstance(value, jax.Array), f"the operand {name} depends on the input; it must be a constant")
    return np.asarray(value)


def read_integers(name: str, value: Integers | None) -> list[int]:
    """Returns the elements of the constant `value`, or no elements if it is omitted."""
    return [] if value is None else read_constant(name, value).ravel().tolist()


def expand_per_channel(value: Array, x: Array) -> Array:
    """Returns a vector with one element for each channel in a shape that broadcasts along axis 1 of `x`."""
    return value.reshape(-1, *(1,) * (x.ndim - 2))
