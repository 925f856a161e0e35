"""Elementwise arithmetic, with NumPy broadcasting."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.kernels.accumulate import Requantizer
from heliajax.kernels.division import divide_int8
from heliajax.kernels.elementwise import align_addend, get_broadcast_shape, multiply_and_requantize
from heliajax.ops.checks import require_symmetric, require_types
from heliajax.ops.decorators import requantizing_operator
from heliajax.ops.min_scales import compute_product_min_scale, compute_requantize_min_scale
from heliajax.ops.registry import INT8, INT8_INT16, Prepared
from heliajax.ops.requantizers import make_requantizer, prepare_output
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, as_array
from heliajax.quant.scales import convert_to_float64, divide_float64, round_intermediate
from heliajax.quant.tracing import get_array_namespace, is_concrete

type _Rounding = Callable[[Array], Array]


def _check_operands(a: QArray, b: QArray, out: Grid, bits: tuple[int, ...] = (8, 16)) -> None:
    require_types(bits, out, a=a, b=b)
    require_symmetric(a=a.grid, b=b.grid, out=out)
    get_broadcast_shape(a.codes, b.codes)


def _prepare_terms(
    terms: Sequence[QArray], left_shift: int, round_ratio: _Rounding = convert_to_float64
) -> tuple[dict[str, Requantizer], Array]:
    """Returns a requantizer from each term to a common scale, and that scale.

    The common scale is twice the largest scale, divided by `2**left_shift`.
    """
    scales = [convert_to_float64(term.scale) for term in terms]
    twice_max_scale = 2 * functools.reduce(get_array_namespace(scales).maximum, scales)
    requantizers = {}
    for number, term in enumerate(terms, 1):
        ratio = round_ratio(divide_float64(term.scale, twice_max_scale))
        requantizers[f"input_{number}"] = make_requantizer(ratio, term.target)
    return requantizers, twice_max_scale * 2.0**-left_shift


def _align_terms(terms: Sequence[QArray], prepared: Prepared) -> list[Array]:
    """Returns the int32 values of the terms at their common scale."""
    left_shift = prepared.constants["left_shift"]
    return [
        align_addend(term.codes, -term.zero_point, left_shift, prepared.requantizers[f"input_{number}"])
        for number, term in enumerate(terms, 1)
    ]


def _prepare_sum(terms: Sequence[QArray], out: Grid, round_ratio: _Rounding = convert_to_float64) -> Prepared:
    """Derives the parameters of a sum or difference. `round_ratio` is applied to each ratio of scales."""
    left_shift = 20 if terms[0].bits == 8 else 15
    requantizers, common_scale = _prepare_terms(terms, left_shift, round_ratio)
    output_ratio = round_ratio(divide_float64(common_scale, out.scale))
    output = make_requantizer(output_ratio, terms[0].target, out.zero_point)
    if is_concrete(output.shift):
        scales = " and ".join(str(term.scale) for term in terms[:2])
        require(as_array(output.shift) <= 0, f"the output scale {out.scale} is too fine for input scales {scales}")
    return Prepared(requantizers | {"output": output}, {"left_shift": np.int32(left_shift)})


def _compute_sum(combine: Callable[..., Array], terms: Sequence[QArray], prepared: Prepared) -> Array:
    total = functools.reduce(combine, _align_terms(terms, prepared))
    # Each term is shifted left and then at least halved.
    term_bound = (2 ** terms[0].bits - 1) << (int(prepared.constants["left_shift"]) - 1)
    return prepared.requantizers["output"](total, None, len(terms) * term_bound)


def _compute_sum_min_scale(a: QArray, b: QArray, **_: object) -> Array:
    """Returns the output scale that keeps the output multiplier below 1."""
    return jnp.maximum(a.scale, b.scale) * (2.0**-18 if a.bits == 8 else 2.0**-13)


def _prepare_add(a: QArray, b: QArray, *, out: Grid, **_: object) -> Prepared:
    _check_operands(a, b, out)
    return _prepare_sum((a, b), out)


@requantizing_operator(
    operator.add,
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=_compute_sum_min_scale,
    prepare=_prepare_add,
)
def add(a: QArray, b: QArray, *, out: Grid, activation: str | None = None) -> Array:
    """Adds two tensors.

    Both operands are shifted left and requantized to twice the larger scale before the addition.

    Args:
        a: int8 or int16 `QArray`.
        b: `QArray` of the same type that broadcasts with `a`.
        out: The output's scale, zero point and width.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.

    Returns:
        `a + b`, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    return _compute_sum(operator.add, (a, b), _prepare_add(a, b, out=out))


def _prepare_sub(a: QArray, b: QArray, *, out: Grid, **_: object) -> Prepared:
    _check_operands(a, b, out)
    return _prepare_sum((a, b), out, functools.partial(round_intermediate, target=a.target))


@requantizing_operator(
    operator.sub,
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=_compute_sum_min_scale,
    prepare=_prepare_sub,
)
def sub(a: QArray, b: QArray, *, out: Grid, activation: str | None = None) -> Array:
    """Subtracts two tensors, at the common scale that `add` uses.

    Args:
        a: int8 or int16 `QArray`.
        b: `QArray` of the same type that broadcasts with `a`.
        out: The output's scale, zero point and width.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.

    Returns:
        `a - b`, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    return _compute_sum(operator.sub, (a, b), _prepare_sub(a, b, out=out))


def _append_initial_term(xs: Sequence[QArray]) -> tuple[QArray, ...]:
    """Appends the value that ADD_N starts its sum from: the integer 0, not the zero point."""
    return (*xs, QArray(jnp.zeros((), np.int8), xs[0].grid, target=xs[0].target))


def _prepare_add_n(*xs: QArray, out: Grid) -> Prepared:
    require(len(xs) >= 2, f"there are {len(xs)} inputs; there must be two or more")
    require_types((8,), out, **{f"input {index}": x for index, x in enumerate(xs)})
    shapes = [x.shape for x in xs]
    require(len(set(shapes)) == 1, f"the shapes are {shapes}; they must be equal")
    if is_concrete([x.grid for x in xs]):
        require(all(x.grid.same_as(xs[0].grid) for x in xs), "the inputs differ in scale or zero point; use add")
    return _prepare_sum(_append_initial_term(xs), out)


@requantizing_operator(
    lambda *xs: functools.reduce(operator.add, xs),
    dtypes=INT8,
    access_pattern="elementwise",
    min_scale=compute_requantize_min_scale,
    prepare=_prepare_add_n,
)
def add_n(*xs: QArray, out: Grid) -> Array:
    """Adds two or more tensors.

    The runtime starts the sum from the integer 0, not from the real value 0, so the result is off by `-zero_point *
    scale`. Give the inputs zero point 0, or use `add`.

    Args:
        *xs: int8 `QArray`s with one shape, scale and zero point.
        out: The output's scale, zero point and width.

    Returns:
        The sum, with the shape of the inputs.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    prepared = _prepare_add_n(*xs, out=out)
    return _compute_sum(operator.add, _append_initial_term(xs), prepared)


def _prepare_mul(a: QArray, b: QArray, *, out: Grid, **_: object) -> Prepared:
    _check_operands(a, b, out)
    product_scale = convert_to_float64(a.scale) * convert_to_float64(b.scale)
    return prepare_output(divide_float64(product_scale, out.scale), out, a.target)


@requantizing_operator(
    operator.mul,
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=compute_product_min_scale,
    prepare=_prepare_mul,
)
def mul(a: QArray, b: QArray, *, out: Grid, activation: str | None = None) -> Array:
    """Multiplies two tensors elementwise.

    Args:
        a: int8 or int16 `QArray`.
        b: `QArray` of the same type that broadcasts with `a`.
        out: The output's scale, zero point and width.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.

    Returns:
        `a * b`, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_mul(a, b, out=out).requantizers["output"]
    return multiply_and_requantize(a.codes, b.codes, -a.zero_point, -b.zero_point, requantizer)


def _compute_squared_difference_min_scale(a: QArray, b: QArray) -> Array:
    return jnp.square(jnp.maximum(a.scale, b.scale)) * (2**-11 if a.bits == 8 else 8)


def _prepare_squared_difference(a: QArray, b: QArray, *, out: Grid) -> Prepared:
    _check_operands(a, b, out)
    left_shift = 7 if a.bits == 8 else 0
    requantizers, common_scale = _prepare_terms((a, b), left_shift)
    output = make_requantizer(divide_float64(common_scale * common_scale, out.scale), a.target, out.zero_point)
    return Prepared(requantizers | {"output": output}, {"left_shift": np.int32(left_shift)})


@requantizing_operator(
    lambda a, b: jnp.square(a - b),
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=_compute_squared_difference_min_scale,
    prepare=_prepare_squared_difference,
)
def squared_difference(a: QArray, b: QArray, *, out: Grid) -> Array:
    """Squares the difference of two tensors.

    Args:
        a: int8 or int16 `QArray`.
        b: `QArray` of the same type that broadcasts with `a`.
        out: The output's scale, zero point and width.

    Returns:
        `(a - b) ** 2`, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    prepared = _prepare_squared_difference(a, b, out=out)
    first, second = _align_terms((a, b), prepared)
    return prepared.requantizers["output"](jnp.square(first - second))


def _divide_floats(a: Array, b: Array) -> Array:
    """Returns `a / b`, and 0 where `b` is 0, so that the gradient there is 0 and not NaN."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def _prepare_div(a: QArray, b: QArray, *, out: Grid, **_: object) -> Prepared:
    _check_operands(a, b, out, (8,))
    denominator = round_intermediate(convert_to_float64(b.scale) * convert_to_float64(out.scale), a.target)
    ratio = round_intermediate(divide_float64(a.scale, denominator), a.target)
    output = make_requantizer(ratio, a.target, out.zero_point)
    if is_concrete(output.shift):
        require(
            as_array(output.shift) <= 22,
            f"the output scale {out.scale} is too fine for input scales {a.scale}, {b.scale}",
        )
    return Prepared({"output": output})


@requantizing_operator(
    _divide_floats,
    dtypes=INT8,
    access_pattern="elementwise",
    min_scale=lambda a, b, **_: a.scale / 2**20 / b.scale,
    prepare=_prepare_div,
)
def div(a: QArray, b: QArray, *, out: Grid, activation: str | None = None) -> Array:
    """Divides two tensors elementwise.

    The runtime fails or is undefined where `b` is 0. Device cores saturate there, and 0 / 0 is 0.

    Args:
        a: int8 `QArray`.
        b: int8 `QArray` that broadcasts with `a`.
        out: The output's scale, zero point and width.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.

    Returns:
        `a / b`, with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_div(a, b, out=out).requantizers["output"]
    return divide_int8(a.codes, b.codes, -a.zero_point, -b.zero_point, requantizer)
