"""Replaces each elementwise function of one tensor that the device has no operators for by a lookup table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.graph.passes.pattern_matching import Subgraph, find_subgraphs
from heliajax.graph.passes.rewriting import IsShared, apply_rule
from heliajax.graph.value import Expression, Value, make_elementwise, sort_topologically
from heliajax.ops import OPERATORS
from heliajax.ops.activation import apply_activation
from heliajax.quant.array_types import Array

_LAX_FUNCTION_NAMES = (
    "exp exp2 expm1 log log1p sqrt cbrt pow div rem sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh"
    " erf erfc erf_inv lgamma digamma sign floor ceil is_finite gt ge lt le eq ne"
)
_TFLITE_COMPARISON_NAMES = "greater greater_equal less less_equal equal not_equal logical_and logical_or logical_not"

# The operations that need a table. Booleans are held as floats.
_FOREIGN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _LAX_FUNCTION_NAMES.split()},
    **{name: getattr(jnp, name) for name in _TFLITE_COMPARISON_NAMES.split()},
    **{name: getattr(jnp, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    "round": lambda x, rounding_method: lax.round(x, rounding_method),
    "select_n": lambda condition, on_false, on_true: jnp.where(condition, on_true, on_false),
    "select": jnp.where,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: operator.real
        for name, operator in OPERATORS.items()
        if operator.is_float_importable and operator.is_elementwise and operator.real
    },
    **_FOREIGN_FUNCTIONS,
    "affine": lambda x, scale, shift: scale * x + shift,
    "activation": apply_activation,
}

# Where a function is undefined at one point, as `x * log(x)` is at 0, its limit is taken this far above the point.
_LIMIT_OFFSET = 1e-12


class _Step(NamedTuple):
    """One operation. An integer operand is the index of a result, where 0 is the input; a float is a constant."""

    op: str
    operands: tuple[int | float, ...]
    attributes: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class ElementwiseFunction:
    """A hashable function of one float array of any shape and precision."""

    steps: tuple[_Step, ...]

    def evaluate_steps(self, x: Array) -> jax.Array:
        """Returns the result of the last step, which is NaN wherever the source's is."""
        results = [jnp.asarray(x)]
        for op, operands, attributes in self.steps:
            arrays = [results[source] if isinstance(source, int) else jnp.full_like(x, source) for source in operands]
            results.append(_FUNCTIONS[op](*arrays, **dict(attributes)).astype(x.dtype))
        return results[-1]

    def __call__(self, x: Array) -> jax.Array:
        """Returns the function's values, with its limit from above at a removable singularity."""
        is_undefined = jnp.isnan(self.evaluate_steps(lax.stop_gradient(x)))
        return self.evaluate_steps(jnp.where(is_undefined, x + _LIMIT_OFFSET, x))


def _has_scalar_constants(operation: Value) -> bool:
    constants = [x.array for x in operation.args if x.constant] + list(operation.attributes.values())
    return all(np.size(constant) == 1 for constant in constants)


def _convert_subgraph(subgraph: Subgraph) -> ElementwiseFunction:
    indices = {value: index for index, value in enumerate([subgraph.input, *subgraph.operations])}
    steps = []
    for operation in subgraph.operations:
        operands = tuple(float(x.array.item()) if x.constant else indices[x] for x in operation.args)
        attributes = {name: x.item() if isinstance(x, np.ndarray) else x for name, x in operation.attributes.items()}
        steps.append(_Step(operation.op, operands, tuple(attributes.items())))
    return ElementwiseFunction(tuple(steps))


def replace_functions_by_tables(expression: Expression) -> None:
    """Replaces, in place, each largest elementwise subgraph of one tensor that has an operation the device lacks."""
    order = {value: index for index, value in enumerate(sort_topologically(expression.outputs))}

    def find_table(y: Value, is_shared: IsShared) -> Value | None:
        for subgraph in find_subgraphs(y, order, _FUNCTIONS):
            is_uniform = subgraph.input.shape == y.shape and all(map(_has_scalar_constants, subgraph.operations))
            # The indices of an `argmax` are not quantized.
            is_quantized = subgraph.input.op not in ("argmax", "argmin")
            if is_uniform and is_quantized and subgraph.operator_names & _FOREIGN_FUNCTIONS.keys():
                return make_elementwise("lookup_table", subgraph.input, function=_convert_subgraph(subgraph))
        return None

    apply_rule(expression, find_table, reverse=True)
