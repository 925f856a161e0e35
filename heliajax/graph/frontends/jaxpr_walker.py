"""Flattens a JAX function to the equations that depend on its inputs, and evaluates everything else."""

import contextlib
import operator
import os
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from heliajax.graph.ir import Shape
from heliajax.quant import jax_internals
from heliajax.quant.array_types import Array

_JAX_DIRECTORY = Path(jax.__file__).parent
_LIBRARY_DIRECTORIES = (Path(__file__).parents[2], _JAX_DIRECTORY, _JAX_DIRECTORY.with_name("flax"))
_LIBRARY_PATH_PREFIXES = (*(f"{directory}{os.sep}" for directory in _LIBRARY_DIRECTORIES), contextlib.__file__)


@dataclass(eq=False)
class Symbol:
    """An array that depends on the inputs: an input, or a result of the equation `producer`."""

    shape: Shape
    dtype: np.dtype
    producer: "Equation | None" = None


type Operand = Symbol | Array
"""A symbol or a constant. In a finished `Program`, every constant is a NumPy array."""


@dataclass(eq=False)
class Equation:
    """One application of a primitive to at least one symbol.

    Attributes:
        primitive: The JAX primitive.
        params: The primitive's static parameters.
        operands: The operands, with `None` for each one that the caller of `trace_program` discarded.
        results: The symbols that the equation defines.
        scope: The `jax.named_scope` names around the equation, joined by slashes.
        source: The user's file and line.
        body: For a scan that is not unrolled, one step. The operands are then the carry and the scanned arrays.
    """

    primitive: core.Primitive
    params: dict[str, Any]
    operands: list[Operand | None]
    results: list[Symbol]
    scope: str
    source: str
    body: "Program | None" = None


class CallSite(NamedTuple):
    """What identifies the layer that an equation belongs to: its name scope and its constant operands."""

    scope: str
    operands: list[np.ndarray]


@dataclass(frozen=True)
class Program:
    """The equations between a function's inputs and outputs, in order. `outputs` is a pytree of operands."""

    inputs: list[Symbol]
    equations: list[Equation]
    outputs: Any


def _find_user_source(equation: core.JaxprEqn) -> str:
    """Returns the file and line of the innermost frame outside JAX, Flax and heliajax, or `""`."""
    for file_name, line_number in jax_internals.iterate_source_lines(equation):
        if not file_name.startswith(_LIBRARY_PATH_PREFIXES):
            return f"{file_name}:{line_number}"
    return ""


class _Walker:
    """Interprets a jaxpr on symbols and traced constants, inlining calls and unrolling scans."""

    def __init__(self, opaque_functions: Container[str], keeps_scan: Callable[[Equation], bool] | None = None) -> None:
        self.opaque_functions = opaque_functions
        self.keeps_scan = keeps_scan
        self.equations: list[Equation] = []

    def walk_jaxpr(
        self,
        jaxpr: core.Jaxpr,
        arguments: Sequence[Operand],
        scope: str = "",
        source: str = "",
        constants: Sequence[Array] | None = None,
    ) -> list[Operand]:
        """Returns the results of `jaxpr`. `constants` overrides the jaxpr's own."""
        values: dict[core.Var, Operand] = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, jaxpr.consts if constants is None else constants, strict=True))

        def read_atom(atom: core.Var | core.Literal) -> Operand:
            return jax_internals.get_literal_value(atom) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            operands = [read_atom(atom) for atom in equation.invars]
            results = self.walk_equation(equation, operands, scope, source)
            values.update(zip(equation.outvars, results, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def walk_equation(
        self, equation: core.JaxprEqn, operands: list[Operand], scope: str, source: str
    ) -> Sequence[Operand]:
        """Returns the results of `equation`, which is inlined, evaluated or recorded."""
        primitive, params = equation.primitive, equation.params
        is_symbolic = any(isinstance(x, Symbol) for x in operands)
        if is_symbolic:
            scope = "/".join(filter(None, [scope, jax_internals.get_name_scope(equation)]))
            source = _find_user_source(equation) or source

        body = jax_internals.get_called_jaxpr(equation)
        is_opaque = is_symbolic and jax_internals.get_primitive_name(primitive, params) in self.opaque_functions
        if body is not None and not is_opaque:
            return self.walk_jaxpr(body, operands, scope, source)
        if not is_symbolic:
            results = primitive.bind(*operands, **params)
            return results if primitive.multiple_results else [results]

        recorded = Equation(primitive, params, list(operands), [], scope, source)
        if scan := jax_internals.parse_scan(equation):
            recorded.operands = list(operands[scan.constant_count :])
            has_constant_weights = not any(isinstance(x, Symbol) for x in operands[: scan.constant_count])
            if not (has_constant_weights and self.keeps_scan and self.keeps_scan(recorded)):
                return self.unroll_scan(scan, operands, scope, source)
            recorded.body = self.walk_scan_body(scan, operands[: scan.constant_count], scope, source)
        recorded.results = [Symbol(*jax_internals.get_shape_and_dtype(x), recorded) for x in equation.outvars]
        self.equations.append(recorded)
        return recorded.results

    def walk_scan_body(self, scan: jax_internals.Scan, constants: list[Operand], scope: str, source: str) -> Program:
        """Returns one step of `scan`, whose inputs are the carry and a slice of each scanned array."""
        inputs = [Symbol(*jax_internals.get_shape_and_dtype(x)) for x in scan.body.invars[len(constants) :]]
        walker = _Walker(self.opaque_functions)
        outputs = walker.walk_jaxpr(scan.body, [*constants, *inputs], scope, source)
        return Program(inputs, _find_live_equations(walker.equations, outputs, None), outputs)

    def unroll_scan(self, scan: jax_internals.Scan, operands: list[Operand], scope: str, source: str) -> list[Operand]:
        """Returns the final carry and the stacked outputs of `scan`."""
        carry_end = scan.constant_count + scan.carry_count
        constants = operands[: scan.constant_count]
        carry = operands[scan.constant_count : carry_end]
        sequences = operands[carry_end:]
        outputs_by_step = {}
        for step in reversed(range(scan.length)) if scan.reverse else range(scan.length):
            slices = [self.walk_function(operator.itemgetter(step), [x], scope, source) for x in sequences]
            results = self.walk_jaxpr(scan.body, [*constants, *carry, *slices], scope, source)
            carry = results[: scan.carry_count]
            outputs_by_step[step] = results[scan.carry_count :]
        output_sequences = zip(*(outputs_by_step[step] for step in range(scan.length)), strict=True)
        stacked = [self.walk_function(lambda *xs: jnp.stack(xs), xs, scope, source) for xs in output_sequences]
        return [*carry, *stacked]

    def walk_function(
        self, function: Callable[..., Array], operands: Sequence[Operand], scope: str, source: str
    ) -> Operand:
        """Returns the single result of `function(*operands)`."""
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        return self.walk_jaxpr(jax.make_jaxpr(function)(*specs), operands, scope, source)[0]


def _find_live_equations(
    equations: list[Equation], outputs: Sequence[Operand], discard_operands: Callable[[Equation], None] | None
) -> list[Equation]:
    """Returns the `equations` that `outputs` depend on, in order."""
    needed = {x.producer for x in outputs if isinstance(x, Symbol)}
    live_equations = []
    for equation in reversed(equations):
        if equation in needed:
            if discard_operands:
                discard_operands(equation)
            needed.update(x.producer for x in equation.operands if isinstance(x, Symbol))
            live_equations.append(equation)
    return live_equations[::-1]


def trace_program(
    function: Callable[..., Any],
    specs: Sequence[jax.ShapeDtypeStruct],
    opaque_functions: Container[str] = (),
    discard_operands: Callable[[Equation], None] | None = None,
    keeps_scan: Callable[[Equation], bool] | None = None,
) -> Program:
    """Traces `function` to the equations that its outputs need. All constants are computed in one compiled call.

    Args:
        function: A JAX function that returns a pytree of arrays.
        specs: The shape and dtype of each argument.
        opaque_functions: The names of jitted functions that become one equation. All other calls are inlined.
        discard_operands: May set the operands of an equation that are not needed to `None`.
        keeps_scan: Whether a scan becomes one equation with a `body`. All other scans are unrolled.
    """
    jaxpr, output_specs = jax.make_jaxpr(function, return_shape=True)(*specs)
    inputs = [Symbol(spec.shape, np.dtype(spec.dtype)) for spec in specs]
    equations: list[Equation] = []
    outputs: list[Operand | None] = []

    def get_operand_lists() -> list[list[Operand | None]]:
        bodies = [equation.body for equation in equations if equation.body]
        all_equations = [*equations, *(equation for body in bodies for equation in body.equations)]
        return [outputs, *(body.outputs for body in bodies), *(equation.operands for equation in all_equations)]

    def compute_constants(closed_over: Sequence[Array]) -> list[list[Array | None]]:
        walker = _Walker(opaque_functions, keeps_scan)
        results = walker.walk_jaxpr(jaxpr, inputs, constants=closed_over)
        outputs.extend(results)
        equations.extend(_find_live_equations(walker.equations, results, discard_operands))
        return [[None if isinstance(x, Symbol) else x for x in operands] for operands in get_operand_lists()]

    with jax.enable_x64(True):
        constant_lists = jax.device_get(jax.jit(compute_constants)(jaxpr.consts))
    # Replace the tracers that the walk left behind by their values.
    for operands, constants in zip(get_operand_lists(), constant_lists, strict=True):
        for index, constant in enumerate(constants):
            if constant is not None:
                operands[index] = np.asarray(constant)
    return Program(inputs, equations, jax.tree.unflatten(jax.tree.structure(output_specs), outputs))
