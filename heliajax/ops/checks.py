"""The checks of operand types, shapes and quantization parameters that several operators share."""

from typing import Any

import numpy as np

from heliajax.errors import DTypeError, require
from heliajax.kernels.reduction import Axes, normalize_axes
from heliajax.quant import Grid, QArray
from heliajax.quant.tracing import is_concrete

type Shape = tuple[int, ...]


def get_dtype(x: Any) -> np.dtype:
    """Returns the type of an array, a `QArray` or a Python number."""
    return x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype


def normalize_axis(axis: Axes, ndim: int) -> int:
    """Returns `axis` of a tensor of rank `ndim` as a non-negative index. A file may store it in a vector."""
    require(np.size(axis) == 1, f"axis is {axis}; it must be one axis")
    return normalize_axes(axis, ndim)[0]


def require_shape(name: str, shape: Shape) -> None:
    """Raises unless the argument `name` is a tuple of non-negative lengths."""
    is_valid = np.ndim(shape) == 1 and min(shape, default=0) >= 0
    require(is_valid, f"{name} is {shape}; it must hold counts of 0 or more")


def require_same_dtype(*operands: object) -> None:
    """Raises unless the operands have one type."""
    dtypes = dict.fromkeys(str(get_dtype(x)) for x in operands)
    if len(dtypes) > 1:
        raise DTypeError(f"the inputs are {' and '.join(dtypes)}; they must have one type")


def require_no_zero_point(**weights: QArray) -> None:
    """Raises if concrete weights have a zero point, which the runtime rejects or ignores."""
    for name, x in weights.items():
        if is_concrete(x.zero_point):
            require(not np.asarray(x.zero_point).any(), f"{name} has a zero point; it must be 0")


def require_types(bits: tuple[int, ...], out: Grid | None = None, **operands: object) -> None:
    """Raises unless the operands and `out` are signed, quantized per tensor, and of one width among `bits`."""
    candidates = operands if out is None else {**operands, "out": out}
    widths = {}
    for name, operand in candidates.items():
        grid = operand.grid if isinstance(operand, QArray) else operand
        if not isinstance(grid, Grid):
            actual = getattr(grid, "dtype", type(grid).__name__)
            raise DTypeError(f"{name} is {actual} with no scale; it must be a QArray, so quantize it first")
        if grid.bits not in bits or not grid.signed:
            actual = f"int{grid.bits}" if grid.signed else f"uint{grid.bits}"
            expected = " or ".join(f"int{width}" for width in bits)
            raise DTypeError(f"{name} is {actual}; it must be {expected}")
        require(grid.axis is None, f"{name} has a scale per channel; it must have one scale")
        widths[name] = grid.bits
    if len(set(widths.values())) > 1:
        actual = ", ".join(f"{name} is int{width}" for name, width in widths.items())
        raise DTypeError(f"{actual}; they must have one width, so requantize first")


def require_symmetric(**grids: Grid) -> None:
    """Raises if concrete int16 quantization parameters have a zero point, which the int16 kernels ignore."""
    for name, grid in grids.items():
        if grid.bits == 16 and is_concrete(grid.zero_point):
            has_zero_point = np.asarray(grid.zero_point).any()
            require(not has_zero_point, f"{name} has zero point {grid.zero_point}; int16 needs 0")


def is_close_grid(actual: Grid, expected: Grid, tolerance: float) -> bool:
    """Returns whether concrete zero points are equal and the scales differ by the absolute `tolerance` at most."""
    # NumPy, because an operation on a concrete JAX array gives a tracer inside `jit` or `scan`.
    scale_error = np.abs(np.asarray(actual.scale) - np.asarray(expected.scale))
    return bool(np.all(scale_error <= tolerance)) and np.array_equal(actual.zero_point, expected.zero_point)


def require_one_grid(*grids: Grid) -> None:
    """Raises if concrete quantization parameters differ, for an operator that copies values between tensors."""
    if is_concrete(grids):
        descriptions = dict.fromkeys(f"(scale {grid.scale}, zero point {grid.zero_point})" for grid in grids)
        are_equal = all(grids[0].same_as(grid) for grid in grids)
        require(are_equal, f"the tensors have {' and '.join(descriptions)}; they must agree, so requantize first")
