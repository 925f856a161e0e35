"""Applies the operators of one invocation to many samples, which lie along an extra leading axis.

A `sample_count` of `None` means that there is no such axis, as while `convert` captures the graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from heliajax.quant import QArray
from heliajax.quant.array_types import Array

type Operand = Array | QArray


def map_arrays[T: Operand](function: Callable[[Array], Array], x: T) -> T:
    """Applies `function` to an array, or to the codes and values of a `QArray`, without adding an operator."""
    if not isinstance(x, QArray):
        return jax.tree.map(function, x)
    values = None if x.values is None else function(x.values)
    return replace(x, codes=function(x.codes), values=values)


def map_samples(
    function: Callable[..., Sequence[Operand]], operands: Sequence[Operand | None], sample_count: int | None
) -> list[Operand]:
    """Returns the results of `function` for each sample of `operands`. All samples share quantization parameters."""
    if sample_count is None:
        return list(function(*operands))

    def apply_to_sample(sample_data: list) -> tuple[list, list]:
        results = function(*map(_replace_data, operands, sample_data))
        return [_get_data(y) for y in results], [_replace_data(y, (None, None)) for y in results]

    apply_to_all = jax.vmap(apply_to_sample, out_axes=(0, None), axis_size=sample_count)
    result_data, result_templates = apply_to_all([_get_data(x) for x in operands])
    return list(map(_replace_data, result_templates, result_data))


def apply_to_merged_batch(function: Callable[[QArray], QArray], x: QArray, sample_count: int | None) -> QArray:
    """Calls `function` once, with the sample axis of `x` merged into the batch axis of the invocation."""
    if sample_count is None:
        return function(x)
    merged = map_arrays(lambda array: array.reshape(sample_count * array.shape[1], *array.shape[2:]), x)
    y = function(merged)
    return map_arrays(lambda array: array.reshape(sample_count, len(array) // sample_count, *array.shape[1:]), y)


def _get_data(x: Operand | None) -> tuple[Array | None, Array | None]:
    """Returns the parts of `x` that have a sample axis."""
    return (x.codes, x.values) if isinstance(x, QArray) else (x, None)


def _replace_data(template: Operand | None, data: tuple) -> Any:
    """Reverses `_get_data`, with the quantization parameters of `template`."""
    codes, values = data
    return replace(template, codes=codes, values=values) if isinstance(template, QArray) else codes
