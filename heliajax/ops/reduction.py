"""Reductions over axes, and cumulative sums."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import DTypeError, require
from heliajax.kernels import reduction
from heliajax.kernels.reduction import Axes
from heliajax.ops.checks import normalize_axis, require_one_grid, require_types
from heliajax.ops.decorators import custom_operator, requantizing_operator, same_scale_operator
from heliajax.ops.min_scales import MAX_UNCLAMPED, compute_requantize_min_scale, get_max_magnitude, require_summable
from heliajax.ops.registry import INT8, INT8_INT16, Prepared, get_bit_widths
from heliajax.ops.requantizers import make_requantizer, prepare_output, subtract_zero_point
from heliajax.ops.surrogate import get_codes, get_dequantized, is_float_mode
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, as_array
from heliajax.quant.scales import convert_to_float64, divide_float64
from heliajax.quant.tracing import is_concrete


def _make_reducer(function: Callable[..., Array]) -> Callable[..., Array]:
    """Returns a `jax.numpy` reduction that checks its `axis` and accepts repeated axes, as the device does."""

    def reduce_axes(x: Array, axis: Axes, keepdims: bool) -> Array:
        return function(x, reduction.normalize_axes(axis, x.ndim), keepdims=keepdims)

    return reduce_axes


def _prepare_sum(x: QArray, *, out: Grid, **_: object) -> Prepared:
    require_types((8, 16), out, input=x)
    return prepare_output(divide_float64(x.scale, out.scale), out, x.target)


def _compute_sum_min_scale(x: QArray, axis: Axes, **_: object) -> Array:
    term_count = reduction.count_reduced_elements(x.shape, axis)
    require_summable(term_count, get_max_magnitude(x))
    return x.scale * (term_count * 2**x.bits / MAX_UNCLAMPED)


@requantizing_operator(
    _make_reducer(jnp.sum),
    dtypes=INT8_INT16,
    access_pattern="reduction",
    is_float_importable=True,
    min_scale=_compute_sum_min_scale,
    prepare=_prepare_sum,
)
def sum(x: QArray, *, out: Grid, axis: Axes, keepdims: bool = False) -> Array:
    """Sums over axes.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.
        axis: The axis or axes to reduce.
        keepdims: Whether the reduced axes stay, with length 1.

    Returns:
        A `QArray` with the shape of `x`, without the reduced axes unless `keepdims`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_sum(x, out=out).requantizers["output"]
    return reduction.compute_sum(x.codes, -x.zero_point, axis, keepdims, requantizer)


def _prepare_mean(x: QArray, *, out: Grid, axis: Axes, **_: object) -> Prepared:
    sum_requantizer = _prepare_sum(x, out=out).requantizers["output"]
    term_count = reduction.count_reduced_elements(x.shape, axis)
    require(term_count > 0, f"the mean over axis {axis} of shape {x.shape} has no terms")
    return Prepared({"output": reduction.divide_by_count(sum_requantizer, term_count)})


def _compute_mean_min_scale(x: QArray, axis: Axes, **_: object) -> Array:
    require_summable(reduction.count_reduced_elements(x.shape, axis), get_max_magnitude(x))
    return compute_requantize_min_scale(x)


@requantizing_operator(
    _make_reducer(jnp.mean),
    dtypes=INT8_INT16,
    access_pattern="reduction",
    is_float_importable=True,
    min_scale=_compute_mean_min_scale,
    prepare=_prepare_mean,
)
def mean(x: QArray, *, out: Grid, axis: Axes, keepdims: bool = False) -> Array:
    """Averages over axes.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.
        axis: The axis or axes to reduce.
        keepdims: Whether the reduced axes stay, with length 1.

    Returns:
        A `QArray` with the shape of `x`, without the reduced axes unless `keepdims`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_mean(x, out=out, axis=axis).requantizers["output"]
    return reduction.compute_sum(x.codes, -x.zero_point, axis, keepdims, requantizer)


def _reduce_extremum(function: Callable[..., Array], x: QArray, out: Grid | None, axis: Axes, keepdims: bool) -> Array:
    require_types(get_bit_widths("reduce_max", x), input=x)
    require_one_grid(x.grid, out or x.grid)
    require(x.size, f"the input has shape {x.shape}; it must not be empty")
    return _make_reducer(function)(x.codes, axis, keepdims)


@same_scale_operator(_make_reducer(jnp.max), dtypes=INT8, access_pattern="reduction", is_float_importable=True)
def reduce_max(x: QArray, *, axis: Axes, keepdims: bool = False, out: Grid | None = None) -> Array:
    """Finds the largest value over axes.

    Args:
        x: int8 `QArray` of rank 6 at most. heliaRT and heliaAOT also take int16.
        axis: The axis or axes to reduce.
        keepdims: Whether the reduced axes stay, with length 1.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A `QArray` with the shape of `x`, without the reduced axes unless `keepdims`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return _reduce_extremum(jnp.max, x, out, axis, keepdims)


@same_scale_operator(_make_reducer(jnp.min), dtypes=INT8, access_pattern="reduction", is_float_importable=True)
def reduce_min(x: QArray, *, axis: Axes, keepdims: bool = False, out: Grid | None = None) -> Array:
    """Finds the smallest value over axes.

    Args:
        x: int8 `QArray` of rank 6 at most. heliaRT and heliaAOT also take int16.
        axis: The axis or axes to reduce.
        keepdims: Whether the reduced axes stay, with length 1.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A `QArray` with the shape of `x`, without the reduced axes unless `keepdims`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return _reduce_extremum(jnp.min, x, out, axis, keepdims)


def _reduce_booleans(function: Callable[..., Array], x: Array, axis: Axes, keepdims: bool) -> Array:
    if x.dtype != np.bool_:
        raise DTypeError(f"the input is {x.dtype}; it must be bool")
    return _make_reducer(function)(x, axis, keepdims)


@custom_operator(_make_reducer(jnp.all), dtypes=("bool",), access_pattern="reduction")
def reduce_all(x: Array, *, axis: Axes, keepdims: bool = False) -> Array:
    """Tests whether every element over the axes is true.

    Args:
        x: Boolean array of rank 6 at most.
        axis: The axis or axes to reduce.
        keepdims: Whether the reduced axes stay, with length 1.

    Returns:
        Booleans with the shape of `x`, without the reduced axes unless `keepdims`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return _reduce_booleans(jnp.all, x, axis, keepdims)


@custom_operator(_make_reducer(jnp.any), dtypes=("bool",), litert_dtypes=("bool",), access_pattern="reduction")
def reduce_any(x: Array, *, axis: Axes, keepdims: bool = False) -> Array:
    """Tests whether any element over the axes is true.

    heliaAOT runs REDUCE_ANY, but upstream TFLite Micro has no kernel for it.

    Args:
        x: Boolean array of rank 6 at most.
        axis: The axis or axes to reduce.
        keepdims: Whether the reduced axes stay, with length 1.

    Returns:
        Booleans with the shape of `x`, without the reduced axes unless `keepdims`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return _reduce_booleans(jnp.any, x, axis, keepdims)


def _find_extremum_index(function: Callable[..., Array], x: QArray | Array, axis: int) -> Array:
    values = get_dequantized(x) if is_float_mode((x,)) else get_codes(x)
    return function(values, normalize_axis(axis, x.ndim), np.int32)


@custom_operator(
    functools.partial(_find_extremum_index, lax.argmax),
    dtypes=INT8,
    access_pattern="reduction",
    is_float_importable=True,
)
def argmax(x: QArray, *, axis: int = -1) -> Array:
    """Finds the index of the first largest value along an axis.

    Args:
        x: int8 `QArray` of rank 6 at most. heliaAOT also takes int16.
        axis: The axis to search.

    Returns:
        int32 indices, with the shape of `x` without `axis`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return _find_extremum_index(lax.argmax, x, axis)


@custom_operator(
    functools.partial(_find_extremum_index, lax.argmin),
    dtypes=INT8,
    access_pattern="reduction",
    is_float_importable=True,
)
def argmin(x: QArray, *, axis: int = -1) -> Array:
    """Finds the index of the first smallest value along an axis.

    Args:
        x: int8 `QArray` of rank 6 at most. heliaAOT also takes int16.
        axis: The axis to search.

    Returns:
        int32 indices, with the shape of `x` without `axis`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return _find_extremum_index(lax.argmin, x, axis)


# As in `add`, each term of a cumulative sum is shifted left by 20 bits and halved.
_CUMSUM_LEFT_SHIFT = 19


def _accumulate_along_axis(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    totals = lax.cumsum(jnp.asarray(x), normalize_axis(axis, x.ndim), reverse)
    return totals - x if exclusive else totals


def _prepare_cumsum(x: QArray, *, out: Grid, **_: object) -> Prepared:
    require_types((8,), out, input=x)
    ratio = divide_float64(x.scale, 2**_CUMSUM_LEFT_SHIFT * convert_to_float64(out.scale))
    output = make_requantizer(ratio, x.target, out.zero_point)
    if is_concrete(output.shift):
        require(as_array(output.shift) <= 0, f"the output scale {out.scale} is too fine for the input scale {x.scale}")
    return Prepared({"output": output})


@requantizing_operator(
    _accumulate_along_axis,
    dtypes=INT8,
    access_pattern="other",
    min_scale=lambda x, **_: x.scale / 2**18,
    prepare=_prepare_cumsum,
)
def cumsum(x: QArray, *, out: Grid, axis: int, exclusive: bool = False, reverse: bool = False) -> Array:
    """Computes the cumulative sum along an axis.

    The device starts the sum from the integer 0, not from the real value 0, so give `x` a zero point of 0.

    Args:
        x: int8 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.
        axis: The axis to sum along.
        exclusive: Whether each sum leaves out its own element.
        reverse: Whether the sum runs from the last element to the first.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_cumsum(x, out=out).requantizers["output"]
    totals = _accumulate_along_axis(subtract_zero_point(x), axis, exclusive, reverse) - x.zero_point
    return requantizer(totals << _CUMSUM_LEFT_SHIFT)
