"""The four ways to define an operator. Each decorator registers the operator and supplies its gradient.

The keyword arguments of a decorator are the fields of `heliajax.ops.registry.Operator`.

A definition is annotated with the types that its body receives and returns. Callers see the decorator's result type.
An operator that accepts both `QArray`s and unquantized arrays declares the two forms with `typing.overload`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, Unpack

import jax

from heliajax.errors import DTypeError, require
from heliajax.ops.activation import apply_activation
from heliajax.ops.checks import require_one_grid
from heliajax.ops.min_scales import compute_requantize_min_scale
from heliajax.ops.registry import Properties, get_target, register_operator
from heliajax.ops.surrogate import (
    clamp_and_attach_gradient,
    evaluate_surrogate,
    get_codes,
    get_dequantized,
    is_differentiable,
    is_float_mode,
    make_float_mode_result,
)
from heliajax.quant import Grid, QArray, straight_through
from heliajax.quant.array_types import Array


class Decorator[Result](Protocol):
    """A decorator that keeps a function's parameters and changes its result type to `Result`."""

    def __call__[**P](self, definition: Callable[P, object], /) -> Callable[P, Result]: ...


def requantizing_operator(surrogate: Callable[..., Array], **properties: Unpack[Properties]) -> Decorator[QArray]:
    """Defines an operator from a function that returns unclamped int32 values at the scale `out`.

    The function runs with 64-bit types enabled. The decorator clamps the result and applies the `activation`
    attribute, if there is one. `surrogate` takes floats and the attributes other than `out` and `activation`.
    If `output_scale` is not `"free"`, `out` defaults to `None` and the function returns `(values, grid)`.
    """
    properties.setdefault("output_scale", "free")

    def decorate(compute_unclamped: Callable[..., Any]) -> Callable[..., QArray]:
        def compute_real(*operands: Any, activation: str | None = None, **attributes: Any) -> Array:
            return apply_activation(surrogate(*operands, **attributes), activation)

        def compute_exact(*operands: Any, **attributes: Any) -> QArray:
            with jax.enable_x64(True):
                unclamped = compute_unclamped(*operands, **attributes)
            out = attributes.pop("out")
            target = get_target(operands)
            if isinstance(unclamped, tuple):
                unclamped, out = unclamped
            if is_float_mode(operands):
                return make_float_mode_result(compute_real(*map(get_dequantized, operands), **attributes), out, target)
            activation = attributes.pop("activation", None)
            floats = evaluate_surrogate(surrogate, operands, attributes) if is_differentiable(operands) else None
            return clamp_and_attach_gradient(unclamped, out, activation, floats, target)

        return register_operator(compute_unclamped, "requantizing", compute_exact, compute_real, **properties)

    return decorate


def same_scale_operator(
    surrogate: Callable[..., Array],
    *,
    requantize: Callable[..., QArray | None] | None = None,
    **properties: Unpack[Properties],
) -> Decorator[QArray | Any]:
    """Defines an operator that keeps its input's scale, but computes with the quantized values or the zero point.

    The function returns values of the input's type and declares `out=None`. It receives the quantization
    parameters of the first `QArray` there, unless a file gives the result others. If no operand is a `QArray`,
    it receives `None` and the result is an unquantized array.

    `requantize` takes the same arguments, if a file gives `out`. It returns the result on a runtime that
    requantizes to `out`, and otherwise `None`.
    """
    properties.setdefault("output_scale", "same")
    properties.setdefault("min_scale", compute_requantize_min_scale)

    def decorate(compute_codes: Callable[..., Any]) -> Callable[..., Any]:
        def compute_exact(*operands: Any, out: Grid | None, **attributes: Any) -> QArray | Array:
            x = next((operand for operand in operands if isinstance(operand, QArray)), None)
            if x is None:
                return compute_codes(*operands, out=None, **attributes)
            require(x.grid.axis is None, "the input has a scale per channel; it must have one scale")
            grid = out or x.grid
            if grid.dtype != x.dtype:
                raise DTypeError(f"the output is {grid.dtype}; it must be {x.dtype}, as the input is")
            if requantize and out and (result := requantize(*operands, out=out, **attributes)) is not None:
                return result
            with jax.enable_x64(True):
                codes = compute_codes(*operands, out=grid, **attributes)
            if not is_differentiable(operands):
                return QArray(codes, grid, None, x.target)
            floats = surrogate(*map(get_dequantized, operands), **attributes)
            if out is not None:
                floats = floats * (out.scale / x.scale)
            if is_float_mode(operands):
                return make_float_mode_result(floats, grid, x.target)
            return QArray(codes, grid, straight_through(grid.dequantize(codes), floats), x.target)

        return register_operator(compute_codes, "same_scale", compute_exact, surrogate, **properties)

    return decorate


def _require_movable(quantized: list[QArray], out: Grid | tuple[Grid, ...] | None) -> None:
    # A file states the scales of the moved channels in `out`.
    has_stated_scales = out is not None and not is_differentiable(tuple(quantized))
    is_per_tensor = all(x.grid.axis is None for x in quantized)
    require(is_per_tensor or has_stated_scales, "a tensor with a scale per channel cannot be moved")
    if any(x.dtype != quantized[0].dtype for x in quantized):
        dtypes = " and ".join(str(x.dtype) for x in quantized)
        raise DTypeError(f"the inputs are {dtypes}; they must have one type")
    if out is None and len(quantized) > 1:
        require_one_grid(*(x.grid for x in quantized))


def _attach_moved_values(result: QArray, floats: Array, source: QArray) -> QArray:
    """Gives `result` the gradient of `floats`, which were moved from `source` and are at its scale."""
    if result.grid is not source.grid:
        floats = floats * (result.scale / source.scale)
    if result.exact:
        floats = straight_through(result.grid.dequantize(result.codes), floats)
    return replace(result, values=floats)


def data_movement_operator(**properties: Unpack[Properties]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Defines an operator that only moves or selects elements, from a function of unquantized arrays.

    The same function runs on the integers and on the floats. Operands that are not `QArray`s (indices, masks)
    reach it unchanged. Results keep the quantization parameters of the first `QArray`. The function declares
    `out=None` but never receives it: a file may give the same integers other quantization parameters.
    """
    properties.setdefault("output_scale", "same")
    properties.setdefault("min_scale", compute_requantize_min_scale)

    def decorate(move_elements: Callable[..., Any]) -> Callable[..., Any]:
        def compute_exact(*operands: Any, out: Grid | tuple[Grid, ...] | None, **attributes: Any) -> Any:
            moved = move_elements(*map(get_codes, operands), **attributes)
            quantized = [x for x in operands if isinstance(x, QArray)]
            if not quantized:
                return moved
            _require_movable(quantized, out)
            source = quantized[0]
            parts = jax.tree.leaves(moved)
            grids = out if isinstance(out, tuple) else (out or source.grid,) * len(parts)
            require(len(grids) == len(parts), f"there are {len(parts)} results, but {len(grids)} output grids")
            results = []
            for codes, grid in zip(parts, grids, strict=True):
                if codes.dtype != grid.dtype:
                    raise DTypeError(f"the output is {grid.dtype}; it must be {codes.dtype}, as the input is")
                results.append(QArray(codes, grid, None, source.target, not is_float_mode(operands)))
            if is_differentiable(operands):
                float_parts = jax.tree.leaves(move_elements(*map(get_dequantized, operands), **attributes))
                pairs = zip(results, float_parts, strict=True)
                results = [_attach_moved_values(result, floats, source) for result, floats in pairs]
            return tuple(results) if isinstance(moved, tuple | list) else results[0]

        return register_operator(move_elements, "data_movement", compute_exact, move_elements, **properties)

    return decorate


def custom_operator[**P, Result](
    real: Callable[..., Any] | None = None, **properties: Unpack[Properties]
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """Defines an operator that builds its own result and gradient. `real` is the same function of floats."""
    properties.setdefault("output_scale", "none")

    def decorate(compute_exact: Callable[..., Any]) -> Callable[..., Any]:
        return register_operator(compute_exact, "custom", compute_exact, real, **properties)

    return decorate
