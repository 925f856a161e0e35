"""Every undocumented detail of JAX, XLA and Flax that heliajax relies on.

Each has a test in `tests/quant/test_jax_internals.py`, so a release that changes one fails there first.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import batching

CPU_PARALLEL_TASK_PASS = "cpu-parallel-task-assigner"
"""The XLA pass that splits one CPU operation across threads, as `xla_disable_hlo_passes` names it."""

EVAL_MODE_ATTRIBUTE = "use_running_average"
"""The attribute that `nnx.Module.eval` sets to `True`, and `train` to `False`, on each submodule that has it."""

RESIZE_FUNCTION_NAME = "_resize"
"""The name of the jitted function that implements `jax.image.resize`."""

# For each primitive that only wraps a call, the parameter that holds the called jaxpr.
_CALLED_JAXPR_PARAMETERS = {
    primitives.jit_p: "jaxpr",
    primitives.closed_call_p: "call_jaxpr",
    primitives.custom_jvp_call_p: "call_jaxpr",
    primitives.custom_vjp_call_p: "call_jaxpr",
    primitives.remat_p: "jaxpr",
}


def is_x64_enabled() -> bool:
    """Returns whether the current scope has 64-bit types enabled."""
    return bool(jax.enable_x64.value)


def register_batching_rule(primitive: core.Primitive, rule: Callable[..., object]) -> None:
    """Makes `jax.vmap` call `rule(operands, batch_axes, **params)` for `primitive`."""
    batching.primitive_batchers[primitive] = rule


def get_called_jaxpr(equation: core.JaxprEqn) -> core.Jaxpr | None:
    """Returns the body of a `jit`, `checkpoint` or custom-derivative call, and `None` for any other equation."""
    parameter = _CALLED_JAXPR_PARAMETERS.get(equation.primitive)
    return equation.params[parameter] if parameter else None


def get_primitive_name(primitive: core.Primitive, params: dict) -> str:
    """Returns the name of `primitive`, or for a `jit` call the name of the called function."""
    return params["name"] if primitive is primitives.jit_p else primitive.name


def get_shape_and_dtype(atom: core.Var | core.Literal) -> tuple[tuple[int, ...], np.dtype]:
    """Returns the shape and dtype of a jaxpr's variable or literal."""
    # A token, which orders side effects, has neither.
    return getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", np.dtype(np.void))


def get_literal_value(literal: core.Literal) -> np.ndarray:
    """Returns the value of `literal` as an array of its declared dtype."""
    return np.asarray(literal.val, get_shape_and_dtype(literal)[1])


def get_name_scope(equation: core.JaxprEqn) -> str:
    """Returns the `jax.named_scope` names around `equation`, joined by slashes."""
    return str(equation.source_info.name_stack)


def iterate_source_lines(equation: core.JaxprEqn) -> Iterator[tuple[str, int]]:
    """Yields the file name and line number of each Python frame that created `equation`, innermost first."""
    traceback = equation.source_info.traceback
    if traceback:
        yield from ((frame.file_name, frame.line_num) for frame in traceback.frames)


class Scan(NamedTuple):
    """The parameters of a `lax.scan`. Its operands are the constants, then the carry, then the scanned arrays."""

    body: core.Jaxpr
    length: int
    reverse: bool
    constant_count: int
    carry_count: int


def _get_rank(atom: core.Var | core.Literal) -> int:
    return len(get_shape_and_dtype(atom)[0])


def parse_scan(equation: core.JaxprEqn) -> Scan | None:
    """Returns the parameters of a `lax.scan`, and `None` for any other equation."""
    if equation.primitive is not primitives.scan_p:
        return None
    params = equation.params
    body = params["jaxpr"]
    # Scanned operands and stacked results have one more axis outside the body than inside.
    operand_pairs = zip(body.invars, equation.invars, strict=True)
    result_pairs = zip(body.outvars, equation.outvars, strict=True)
    scanned_count = sum(_get_rank(inner) != _get_rank(outer) for inner, outer in operand_pairs)
    carry_count = sum(_get_rank(inner) == _get_rank(outer) for inner, outer in result_pairs)
    constant_count = len(equation.invars) - scanned_count - carry_count
    return Scan(body, params["length"], params["reverse"], constant_count, carry_count)


def hash_jaxpr(jaxpr: core.Jaxpr) -> bytes:
    """Returns a digest that is equal for two jaxprs only if their equations and their constants are equal."""
    return hashlib.sha256(b"\0".join(_serialize(jaxpr))).digest()


def _serialize(item: object) -> Iterator[bytes]:
    """Yields the bytes of a jaxpr or of one of its parameters. The printed form of a jaxpr omits its constants."""
    if isinstance(item, core.Jaxpr):
        yield from _serialize(_flatten_jaxpr(item))
    elif isinstance(item, list | tuple):
        for element in item:
            yield from _serialize(element)
        yield b";"
    elif isinstance(item, np.ndarray):
        yield item.tobytes()
    else:
        yield repr(item).encode()


def _flatten_jaxpr(jaxpr: core.Jaxpr) -> list[object]:
    """Returns `jaxpr` as nested lists, with each variable replaced by its index in order of definition."""
    results = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    indices = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars, *results])}

    def describe_atoms(atoms: Sequence[core.Var | core.Literal]) -> list[object]:
        return [(x.aval, get_literal_value(x) if isinstance(x, core.Literal) else indices[x]) for x in atoms]

    equations = [
        (equation.primitive.name, describe_atoms(equation.invars), list(equation.params.items()))
        for equation in jaxpr.eqns
    ]
    constants = [np.asarray(constant) for constant in jaxpr.consts]
    return [constants, describe_atoms(jaxpr.invars), equations, describe_atoms(jaxpr.outvars)]
