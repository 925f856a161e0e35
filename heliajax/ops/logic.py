"""Comparisons, logical operators, and selection between elements. All broadcast as NumPy does."""

import operator
from collections.abc import Callable
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import DTypeError, require
from heliajax.kernels.elementwise import align_addend, get_broadcast_shape
from heliajax.ops.checks import get_dtype, require_same_dtype, require_types
from heliajax.ops.decorators import custom_operator, data_movement_operator
from heliajax.ops.registry import Prepared
from heliajax.ops.requantizers import make_requantizer
from heliajax.ops.surrogate import get_codes, get_dequantized, is_float_mode
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.scales import convert_to_float64, divide_float64
from heliajax.quant.tracing import get_array_namespace, is_concrete

type _Relation = Callable[[Array, Array], Array]

_ORDERED_DTYPES = ("int8", "int32", "int64")


def _prepare_comparison(a: QArray | Array, b: QArray | Array) -> Prepared:
    """Derives the left shift and the requantizers that convert quantized operands to one scale."""
    if not isinstance(a, QArray) or not isinstance(b, QArray):
        return Prepared()
    # By default the operands are compared as real values in units of 2**-8.
    left_shift: ArrayLike = np.int32(8)
    ratios = [a.scale, b.scale]
    if a.bits == 16 and a.target.variants.normalizes_int16_comparison:
        xp = get_array_namespace(a.grid, b.grid)
        twice_max_scale = 2 * convert_to_float64(xp.maximum(a.scale, b.scale))
        ratios = [divide_float64(scale, twice_max_scale) for scale in ratios]
        left_shift = xp.where((a.zero_point == 0) & (b.zero_point == 0), 15, 14).astype(np.int32)
    requantizers = {}
    for name, x, ratio in zip(("input_1", "input_2"), (a, b), ratios, strict=True):
        requantizers[name] = make_requantizer(ratio, x.target)
        if is_concrete(requantizers[name].shift):
            require(as_array(requantizers[name].shift) <= 0, f"an input scale is {x.scale}; it must be below 1")
    return Prepared(requantizers, lookup={"left_shift": as_array(left_shift)})


def _compare_operands(relation: _Relation, a: QArray | Array, b: QArray | Array) -> Array:
    require_same_dtype(a, b)
    get_broadcast_shape(get_codes(a), get_codes(b))
    if not isinstance(a, QArray) and not isinstance(b, QArray) and get_dtype(a) not in (np.int8, np.int16):
        return relation(jnp.asarray(a), b)
    require_types((8, 16), a=a, b=b)
    assert isinstance(a, QArray) and isinstance(b, QArray)
    if is_float_mode((a, b)):
        return relation(get_dequantized(a), get_dequantized(b))
    with jax.enable_x64(True):
        prepared = _prepare_comparison(a, b)
        requantizers, left_shift = prepared.requantizers, prepared.lookup["left_shift"]
        left = align_addend(a.codes, -a.zero_point, left_shift, requantizers["input_1"])
        right = align_addend(b.codes, -b.zero_point, left_shift, requantizers["input_2"])
    return relation(left, right)


def _comparison_operator[**P](
    relation: _Relation, dtypes: tuple[str, ...] = _ORDERED_DTYPES
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    return custom_operator(relation, dtypes=dtypes, access_pattern="elementwise", prepare=_prepare_comparison)


@_comparison_operator(operator.eq, (*_ORDERED_DTYPES, "bool"))
def equal(a: QArray | Array, b: QArray | Array) -> Array:
    """Computes `a == b` elementwise.

    Quantized operands need scales below 1 and are compared as real values in units of 1/256, so closer values can
    compare equal. Only heliaRT's int16 kernel takes any scales and tells all values apart.

    Args:
        a: int8 or, where the runtime has the kernel, int16 `QArray`, or int32, int64 or boolean array.
        b: Tensor of the same type that broadcasts with `a`.

    Returns:
        Booleans with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not broadcast, or a scale is 1 or more.
    """
    return _compare_operands(operator.eq, a, b)


@_comparison_operator(operator.ne, (*_ORDERED_DTYPES, "bool"))
def not_equal(a: QArray | Array, b: QArray | Array) -> Array:
    """Computes `a != b` elementwise.

    Quantized operands need scales below 1 and are compared as real values in units of 1/256, so closer values can
    compare equal. Only heliaRT's int16 kernel takes any scales and tells all values apart.

    Args:
        a: int8 or, where the runtime has the kernel, int16 `QArray`, or int32, int64 or boolean array.
        b: Tensor of the same type that broadcasts with `a`.

    Returns:
        Booleans with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not broadcast, or a scale is 1 or more.
    """
    return _compare_operands(operator.ne, a, b)


@_comparison_operator(operator.gt)
def greater(a: QArray | Array, b: QArray | Array) -> Array:
    """Computes `a > b` elementwise.

    Quantized operands need scales below 1 and are compared as real values in units of 1/256, so closer values can
    compare equal. Only heliaRT's int16 kernel takes any scales and tells all values apart.

    Args:
        a: int8 or, where the runtime has the kernel, int16 `QArray`, or int32 or int64 array.
        b: Tensor of the same type that broadcasts with `a`.

    Returns:
        Booleans with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not broadcast, or a scale is 1 or more.
    """
    return _compare_operands(operator.gt, a, b)


@_comparison_operator(operator.ge)
def greater_equal(a: QArray | Array, b: QArray | Array) -> Array:
    """Computes `a >= b` elementwise.

    Quantized operands need scales below 1 and are compared as real values in units of 1/256, so closer values can
    compare equal. Only heliaRT's int16 kernel takes any scales and tells all values apart.

    Args:
        a: int8 or, where the runtime has the kernel, int16 `QArray`, or int32 or int64 array.
        b: Tensor of the same type that broadcasts with `a`.

    Returns:
        Booleans with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not broadcast, or a scale is 1 or more.
    """
    return _compare_operands(operator.ge, a, b)


@_comparison_operator(operator.lt)
def less(a: QArray | Array, b: QArray | Array) -> Array:
    """Computes `a < b` elementwise.

    Quantized operands need scales below 1 and are compared as real values in units of 1/256, so closer values can
    compare equal. Only heliaRT's int16 kernel takes any scales and tells all values apart.

    Args:
        a: int8 or, where the runtime has the kernel, int16 `QArray`, or int32 or int64 array.
        b: Tensor of the same type that broadcasts with `a`.

    Returns:
        Booleans with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not broadcast, or a scale is 1 or more.
    """
    return _compare_operands(operator.lt, a, b)


@_comparison_operator(operator.le)
def less_equal(a: QArray | Array, b: QArray | Array) -> Array:
    """Computes `a <= b` elementwise.

    Quantized operands need scales below 1 and are compared as real values in units of 1/256, so closer values can
    compare equal. Only heliaRT's int16 kernel takes any scales and tells all values apart.

    Args:
        a: int8 or, where the runtime has the kernel, int16 `QArray`, or int32 or int64 array.
        b: Tensor of the same type that broadcasts with `a`.

    Returns:
        Booleans with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not broadcast, or a scale is 1 or more.
    """
    return _compare_operands(operator.le, a, b)


def _require_boolean(*operands: Array) -> None:
    for x in operands:
        if get_dtype(x) != np.bool_:
            raise DTypeError(f"a condition is {get_dtype(x)}; it must be bool")
    get_broadcast_shape(*operands)


@custom_operator(jnp.logical_and, dtypes=("bool",), access_pattern="elementwise")
def logical_and(a: Array, b: Array) -> Array:
    """Computes the elementwise AND.

    Args:
        a: Boolean array.
        b: Boolean array that broadcasts with `a`.

    Returns:
        `a & b`, with the broadcast shape.

    Raises:
        DTypeError: An operand is not boolean.
        HeliajaxError: The shapes do not broadcast.
    """
    _require_boolean(a, b)
    return jnp.logical_and(a, b)


@custom_operator(jnp.logical_or, dtypes=("bool",), access_pattern="elementwise")
def logical_or(a: Array, b: Array) -> Array:
    """Computes the elementwise OR.

    Args:
        a: Boolean array.
        b: Boolean array that broadcasts with `a`.

    Returns:
        Booleans with the broadcast shape.

    Raises:
        DTypeError: An operand is not boolean.
        HeliajaxError: The shapes do not broadcast.
    """
    _require_boolean(a, b)
    return jnp.logical_or(a, b)


@custom_operator(jnp.logical_not, dtypes=("bool",), access_pattern="elementwise")
def logical_not(x: Array) -> Array:
    """Computes the elementwise NOT.

    Args:
        x: Boolean array of rank 6 at most.

    Returns:
        `~x`, with the shape of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
    """
    _require_boolean(x)
    return jnp.logical_not(x)


@overload
def select(condition: Array, a: QArray, b: QArray, *, out: Grid | None = None) -> QArray: ...
@overload
def select(condition: Array, a: Array, b: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "float32"), access_pattern="elementwise", data_operand=1, joins_operands=True
)
def select(condition: Array, a: Array, b: Array, *, out: Grid | None = None) -> Array:
    """Selects each element from one of two tensors.

    Args:
        condition: Boolean array that broadcasts with `a` and `b`.
        a: int8 or int16 `QArray`, or float32 array.
        b: Tensor with the type, scale and zero point of `a`.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        `a` where `condition` is true and `b` elsewhere, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    require_same_dtype(a, b)
    _require_boolean(condition)
    get_broadcast_shape(condition, a, b)
    return jnp.where(condition, a, b)


@overload
def maximum(a: QArray, b: QArray, *, out: Grid | None = None) -> QArray: ...
@overload
def maximum(a: Array, b: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "int32", "int64"),
    access_pattern="elementwise",
    is_float_importable=True,
    joins_operands=True,
)
def maximum(a: Array, b: Array, *, out: Grid | None = None) -> Array:
    """Computes the elementwise maximum.

    Args:
        a: int8 or int16 `QArray`, or int32 or int64 array.
        b: Tensor that broadcasts with `a` and has its type, scale and zero point.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The larger values, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    require_same_dtype(a, b)
    get_broadcast_shape(a, b)
    return jnp.maximum(a, b)


@overload
def minimum(a: QArray, b: QArray, *, out: Grid | None = None) -> QArray: ...
@overload
def minimum(a: Array, b: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "int32", "int64"),
    access_pattern="elementwise",
    is_float_importable=True,
    joins_operands=True,
)
def minimum(a: Array, b: Array, *, out: Grid | None = None) -> Array:
    """Computes the elementwise minimum.

    Args:
        a: int8 or int16 `QArray`, or int32 or int64 array.
        b: Tensor that broadcasts with `a` and has its type, scale and zero point.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The smaller values, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    require_same_dtype(a, b)
    get_broadcast_shape(a, b)
    return jnp.minimum(a, b)
