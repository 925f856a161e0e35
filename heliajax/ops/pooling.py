"""Average and maximum pooling. Both keep the scale and zero point of their input."""

import numpy as np

from heliajax.errors import require, require_choice
from heliajax.kernels import pooling
from heliajax.kernels.window import Pair, Window
from heliajax.ops.checks import is_close_grid, require_types
from heliajax.ops.decorators import requantizing_operator
from heliajax.ops.registry import INT8_INT16
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array
from heliajax.quant.tracing import is_concrete


def _make_window(x: Array, size: Pair, stride: Pair, padding: str) -> Window:
    require_choice("padding", padding, ("SAME", "VALID"))
    return Window.of(x.shape, size, stride, (1, 1), padding)


def _resolve_output_grid(x: QArray, out: Grid | None) -> Grid:
    require_types((8, 16), out, input=x)
    if out is not None and is_concrete(out, x.grid):
        require(
            is_close_grid(out, x.grid, 1e-6),
            f"the output has scale {out.scale} and zero point {out.zero_point}; a pool needs those of its input,"
            f" {x.scale} and {x.zero_point}",
        )
    return out or x.grid


def _average_floats(x: Array, size: Pair, stride: Pair, padding: str) -> Array:
    return pooling.compute_window_means_float(x, _make_window(x, size, stride, padding))


def _find_window_maxima(x: Array, size: Pair, stride: Pair, padding: str) -> Array:
    return pooling.compute_window_maxima(x, _make_window(x, size, stride, padding))


@requantizing_operator(
    _average_floats,
    dtypes=INT8_INT16,
    access_pattern="window",
    max_rank=4,
    is_float_importable=True,
    output_scale="same",
)
def average_pool_2d(
    x: QArray,
    *,
    size: Pair,
    stride: Pair = (1, 1),
    padding: str = "VALID",
    activation: str | None = None,
    out: Grid | None = None,
) -> tuple[Array, Grid]:
    """Averages each window. Padding is not counted, and ties round away from the integer 0.

    Args:
        x: int8 or int16 `QArray` `[N, H, W, C]`.
        size: The `(height, width)` of the window.
        stride: The `(height, width)` step of the window.
        padding: `"SAME"` or `"VALID"`.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.
        out: If given, it must equal the quantization parameters of `x`.

    Returns:
        A `QArray` `[N, H', W', C]` with the scale and zero point of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The window does not fit the input, or `out` differs from the input's parameters.
    """
    out = _resolve_output_grid(x, out)
    return pooling.compute_window_means(x.codes, _make_window(x.codes, size, stride, padding)), out


@requantizing_operator(
    _find_window_maxima,
    dtypes=INT8_INT16,
    access_pattern="window",
    max_rank=4,
    is_float_importable=True,
    output_scale="same",
)
def max_pool_2d(
    x: QArray,
    *,
    size: Pair,
    stride: Pair = (1, 1),
    padding: str = "VALID",
    activation: str | None = None,
    out: Grid | None = None,
) -> tuple[Array, Grid]:
    """Finds the largest value of each window.

    Args:
        x: int8 or int16 `QArray` `[N, H, W, C]`.
        size: The `(height, width)` of the window.
        stride: The `(height, width)` step of the window.
        padding: `"SAME"` or `"VALID"`.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.
        out: If given, it must equal the quantization parameters of `x`.

    Returns:
        A `QArray` `[N, H', W', C]` with the scale and zero point of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The window does not fit the input, or `out` differs from the input's parameters.
    """
    out = _resolve_output_grid(x, out)
    return _find_window_maxima(x.codes, size, stride, padding).astype(np.int32), out
