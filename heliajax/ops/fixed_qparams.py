"""The output quantization parameters that the device fixes for functions with a bounded range."""

from heliajax.errors import DTypeError, require
from heliajax.ops.checks import is_close_grid
from heliajax.quant import Grid
from heliajax.quant.tracing import is_concrete

PROBABILITY = Grid.of(1 / 256, -128)
"""An int8 softmax or logistic."""

PROBABILITY_U8 = Grid.of(1 / 256, 0, signed=False)
"""A uint8 softmax."""

PROBABILITY_S16 = Grid.of(1 / 65536, -32768, 16)
"""The int16 softmax of an int8 input."""

LOG_PROBABILITY = Grid.of(1 / 16, 127)
"""A log softmax."""

UNIT_S8 = Grid.of(1 / 128)
"""An int8 tanh."""

UNIT_S16 = Grid.of(1 / 32768, 0, 16)
"""The softmax, logistic or tanh of an int16 input."""


def resolve_fixed_grid(out: Grid | None, grid: Grid, tolerance: float = 0.0) -> Grid:
    """Returns `grid` if `out` is `None`. Otherwise checks that `out` equals it within the relative `tolerance`."""
    if out is None:
        return grid
    if (out.bits, out.signed, out.axis) != (grid.bits, grid.signed, None):
        raise DTypeError(f"the output is {out.dtype}; it must be {grid.dtype}, with one scale")
    if is_concrete(out):
        require(
            is_close_grid(out, grid, float(tolerance * grid.scale)),
            f"the output has scale {out.scale} and zero point {out.zero_point}; the device gives"
            f" 1/{1 / grid.scale:.0f} and {grid.zero_point}, so omit `out` and requantize the result",
        )
    return out
