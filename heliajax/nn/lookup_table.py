"""Any elementwise function of an int8 tensor, as a table of its 256 results."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax import ops
from heliajax.errors import DTypeError
from heliajax.ops import recording
from heliajax.ops.surrogate import clamp_and_attach_gradient, get_codes, make_float_mode_result
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array
from heliajax.quant.scales import convert_to_float64

_INT8_VALUES = np.arange(-128, 128, dtype=np.int8)

# Saturates every int8 range without overflowing int32.
_MAX_UNCLAMPED = 2.0**20


def _compute_indices(x: QArray) -> Array:
    """Returns each quantized value plus 128 as int32, through operators that the target's runtime has."""
    if "cast" not in x.target.record.operators.missing:
        return ops.add_int32(get_codes(ops.cast(x, dtype="int32")), np.array([128], np.int32))
    # The minimum of a value and the ascending list of all values first reaches its maximum at that value's index.
    all_values = QArray(_INT8_VALUES.reshape(1, 1, 1, -1), x.grid, None, x.target)
    column = x.reshape(-1, *(1, 1, *x.shape)[-2:], 1)
    indices = ops.argmax(ops.minimum(column, all_values), axis=3)
    return ops.reshape(indices, shape=x.shape)


def apply_lookup_table(x: QArray, function: Callable[[Array], Array], out: Grid) -> QArray:
    """Returns `function` of the dequantized `x`, rounded once to `out`.

    The gradient is the mean slope of `function` over the inputs that round to each value of `x`.

    Args:
        x: int8 `QArray` of any shape.
        function: An elementwise JAX function, which is evaluated in float64. An infinite result saturates, and NaN
            gives 0. Neither has a gradient.
        out: The int8 output's quantization parameters.

    Raises:
        DTypeError: `x` is not int8.
    """
    if x.dtype != np.int8:
        raise DTypeError(f"the input is {x.dtype}; a lookup table needs int8")
    if not x.exact:
        return make_float_mode_result(function(x.real), out, x.target)
    with jax.enable_x64(True):
        scale = convert_to_float64(lax.stop_gradient(x.scale))
        points = scale * (convert_to_float64(_INT8_VALUES) - convert_to_float64(x.zero_point))
        values = function(points)
        # The derivative of softplus, which is composed of `abs` and `maximum`, would be wrong at 0.
        slopes = (function(points + scale / 2) - function(points - scale / 2)) / scale
        scaled = jnp.nan_to_num(values / convert_to_float64(lax.stop_gradient(out.scale))).clip(
            -_MAX_UNCLAMPED, _MAX_UNCLAMPED
        )
        table = lax.round(scaled).astype(np.int32) + out.zero_point
        values, slopes = (jnp.nan_to_num(y.astype(np.float32), posinf=0, neginf=0) for y in (values, slopes))
    if recording.is_capturing():
        entries = clamp_and_attach_gradient(table, out, None, None, x.target)
        return ops.gather(entries, _compute_indices(replace(x, values=None)))
    indices = x.codes.astype(np.int32) + 128
    surrogate = None
    if x.values is not None:
        surrogate = values[indices] + slopes[indices] * (x.values - lax.stop_gradient(x.values))
    return clamp_and_attach_gradient(table[indices], out, None, surrogate, x.target)
