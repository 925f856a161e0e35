"""The marker primitive that an operator leaves in a jaxpr while a graph is being captured."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from heliajax.errors import HeliajaxError
from heliajax.quant import QArray
from heliajax.quant.jax_internals import register_batching_rule

# Part of the key of every `jit` cache, so a function traced before the capture is traced again.
_is_capturing = jax.make_user_context(default_value=False)

operator_p = Primitive("heliajax_operator")
"""Takes the leaves of `(operands, result)` and returns the result's arrays."""


def _get_result_arrays(*leaves: Any, tree: Any, **_: Any) -> list:
    return flatten_arrays(jax.tree.unflatten(tree, leaves)[1])


operator_p.multiple_results = True
operator_p.def_abstract_eval(_get_result_arrays)
mlir.register_lowering(operator_p, lambda context, *leaves, **params: _get_result_arrays(*leaves, **params))


def _reject_vmap(*_: Any, name: str, **__: Any) -> Any:
    raise HeliajaxError(f"{name} is called under vmap, which the device lacks; give the operator the whole tensor")


register_batching_rule(operator_p, _reject_vmap)


def enable_capture() -> AbstractContextManager[None]:
    """Returns the scope in which operators bind the marker primitive."""
    return _is_capturing(True)


def is_capturing() -> bool:
    """Returns whether a graph is being captured."""
    return _is_capturing.value


def is_qarray(x: Any) -> bool:
    """Returns whether `x` is a `QArray`. As `is_leaf`, it keeps each `QArray` of a pytree whole."""
    return isinstance(x, QArray)


def flatten_arrays(tree: Any) -> list:
    """Returns the arrays of a pytree, with each `QArray` replaced by its quantized values."""
    return [x.codes if is_qarray(x) else x for x in jax.tree.leaves(tree, is_qarray)]


def remove_float_values(tree: Any) -> Any:
    """Returns the pytree with the float `values` of each `QArray` removed."""
    return jax.tree.map(lambda x: replace(x, values=None) if is_qarray(x) else x, tree, is_leaf=is_qarray)


def record_call(name: str, attributes: tuple, operands: tuple, result: Any) -> Any:
    """Passes `result` through a marker primitive that names the operator and carries its operands."""
    if not all(x.exact for x in (*operands, result) if is_qarray(x)):
        raise HeliajaxError(f"{name} runs in float warm-up mode, which the device cannot; call nn.use_integers first")
    operands, result = remove_float_values((operands, result))
    leaves, tree = jax.tree.flatten((operands, result))
    # NumPy int64 biases keep their width only in this scope.
    with jax.enable_x64(True):
        marked_arrays = iter(operator_p.bind(*leaves, name=name, attributes=attributes, tree=tree))

    def replace_array(x: Any) -> Any:
        return replace(x, codes=next(marked_arrays)) if is_qarray(x) else next(marked_arrays)

    return jax.tree.map(replace_array, result, is_leaf=is_qarray)
