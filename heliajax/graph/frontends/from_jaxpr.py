"""Imports a float JAX function as an expression, with one converter for each primitive that the device can compute."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from heliajax.errors import HeliajaxError, require
from heliajax.graph.frontends import lax_layouts
from heliajax.graph.frontends.jaxpr_walker import CallSite, Equation, Operand, Program, Symbol, trace_program
from heliajax.graph.frontends.scans import convert_recurrent_scan
from heliajax.graph.ir import Shape
from heliajax.graph.value import (
    UNSUPPORTED,
    Expression,
    Value,
    make_axis_slice,
    make_broadcast,
    make_concatenation,
    make_constant,
    make_elementwise,
    make_pad,
    make_reduction,
    make_reshape,
    make_slice,
    make_split,
    make_stack,
    make_tile,
    make_transpose,
    set_default_source,
    sort_topologically,
)
from heliajax.ops import OPERATORS
from heliajax.quant import jax_internals

type _Converter = Callable[..., Value | list[Value]]
"""Takes an equation and a value for each of its operands. An error says what the device lacks and what would work."""

_MAX_EXPONENT = 8
# float32 represents every integer up to this.
_MAX_GATHERED_SIZE = 2**24
_WEIGHTED_PRIMITIVES = ("conv_general_dilated", "dot_general")
_NO_OP_PRIMITIVES = (
    "stop_gradient",
    "copy",
    "copy_p",
    "name",
    "optimization_barrier",
    "sharding_constraint",
    "device_put",
)


def _get_result_shape(equation: Equation) -> Shape:
    return equation.results[0].shape


def _evaluate_equation(equation: Equation, x: np.ndarray) -> np.ndarray:
    """Returns the result of `equation` with `x` as its only symbolic operand."""
    operands = [x if isinstance(operand, Symbol) else operand for operand in equation.operands]
    results = equation.primitive.bind(*operands, **equation.params)
    return np.asarray(jax.tree.leaves(results)[0])


def _convert_elementwise(op: str, equation: Equation, *operands: Value) -> Value:
    return make_elementwise(op, *operands)


def _convert_reduction(op: str, equation: Equation, x: Value) -> Value:
    axes = equation.params["axes"]
    return make_reduction(op, x, axes) if axes else x


def _convert_index_reduction(op: str, equation: Equation, x: Value) -> Value:
    return Value(op, (x,), _get_result_shape(equation), {"axis": int(equation.params["axes"][0])})


def _convert_extremum(op: str, identity: float, equation: Equation, *operands: Value) -> Value:
    """Converts a maximum or minimum, omitting it if the other operand is the operation's `identity`."""
    effective = [x for x in operands if not x.constant or (x.array != identity).any()]
    if len(effective) == 1 and effective[0].shape == _get_result_shape(equation):
        return effective[0]
    return make_elementwise(op, *operands)


def _convert_clamp(equation: Equation, low: Value, x: Value, high: Value) -> Value:
    return make_elementwise("minimum", make_elementwise("maximum", x, low), high)


def _convert_cast(equation: Equation, x: Value) -> Value:
    dtype = equation.results[0].dtype
    is_no_op = dtype == np.int32 if x.op in ("argmax", "argmin") else jnp.issubdtype(dtype, np.floating)
    require(is_no_op, "a network computes on floats only; change the type after the model")
    return x


def _make_power(x: Value, exponent: float) -> Value:
    if abs(exponent) == 0.5:
        return make_elementwise("sqrt" if exponent > 0 else "rsqrt", x)
    if not (float(exponent).is_integer() and 0 < abs(exponent) <= _MAX_EXPONENT):
        return make_elementwise("pow", x, float(exponent))
    product = x
    for _ in range(int(abs(exponent)) - 1):
        product = make_elementwise("mul", product, x)
    return product if exponent > 0 else make_elementwise("div", 1.0, product)


def _convert_power(equation: Equation, x: Value, exponent: Value) -> Value:
    if exponent.constant and exponent.size == 1:
        return _make_power(x, exponent.array.item())
    return make_elementwise("pow", x, exponent)


def _convert_select(equation: Equation, selector: Value, *cases: Value) -> Value:
    if selector.constant and (selector.array == selector.array.flat[0]).all():
        return cases[int(selector.array.flat[0])]
    return make_elementwise("select_n", selector, *cases)


def _convert_broadcast(equation: Equation, x: Value) -> Value:
    shape = _get_result_shape(equation)
    length_by_axis = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    expanded = make_reshape(x, [length_by_axis.get(axis, 1) for axis in range(len(shape))])
    return make_broadcast(expanded, shape)


def _convert_reshape(equation: Equation, x: Value) -> Value:
    permutation = equation.params["dimensions"] or range(x.ndim)
    return make_reshape(make_transpose(x, permutation), _get_result_shape(equation))


def _convert_pad(equation: Equation, x: Value, fill_value: Value) -> Value:
    # Each row is (before, after, interior).
    config = np.array(equation.params["padding_config"])
    require(not config[:, 2].any(), "the device cannot pad between elements; use a transpose convolution")
    require(fill_value.constant, "the device pads with a constant; use concatenate")
    return make_pad(x, config[:, :2].tolist(), float(fill_value.array))


def _convert_slice(equation: Equation, x: Value) -> Value:
    params = equation.params
    return make_slice(x, params["start_indices"], params["limit_indices"], params["strides"])


def _convert_dynamic_slice(equation: Equation, x: Value, *starts: Value) -> Value:
    require(all(start.constant for start in starts), "the start index is computed; slice at a constant index")
    size = _get_result_shape(equation)
    begin = np.clip([start.array for start in starts], 0, np.subtract(x.shape, size))
    return make_slice(x, begin, begin + size)


def _convert_split(equation: Equation, x: Value) -> list[Value]:
    return make_split(x, equation.params["axis"], [result.shape for result in equation.results])


def _convert_reverse(equation: Equation, x: Value) -> Value:
    for axis in equation.params["dimensions"]:
        x = Value("reverse", (x,), x.shape, {"axis": (int(axis),)})
    return x


def _make_take(x: Value, indices: np.ndarray, axis: int) -> Value:
    """Returns `x.take(indices, axis)`: a slice if `indices` increase in equal steps, and otherwise a gather."""
    strides = set(np.diff(indices).tolist()) or {1}
    if len(strides) == 1 and min(strides) > 0:
        return make_axis_slice(x, axis, indices[0], indices[-1] + 1, min(strides))
    shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    return Value("gather", (x, make_constant(indices.astype(np.int32))), shape, {"axis": axis})


def _convert_gather(equation: Equation, x: Value, indices: Value) -> Value:
    """Converts indexing with constants, by running the gather on an array that holds each element's flat index."""
    require(
        indices.constant,
        "the indices are computed; index with constants, or multiply a one-hot input by the table",
    )
    flat_indices = np.arange(x.size).reshape(x.shape)
    gathered = _evaluate_equation(equation, flat_indices.astype(np.float32))
    require(x.size <= _MAX_GATHERED_SIZE and np.isin(gathered, flat_indices).all(), "an index is out of range; use pad")
    source_indices = gathered.astype(np.int64).ravel()
    for axis in range(x.ndim):
        outer_size = math.prod(x.shape[:axis])
        inner_size = math.prod(x.shape[axis + 1 :])
        first_block = source_indices[: len(source_indices) // outer_size]
        axis_indices = first_block[::inner_size] // inner_size % x.shape[axis]
        if np.array_equal(flat_indices.take(axis_indices, axis).ravel(), source_indices):
            return make_reshape(_make_take(x, axis_indices, axis), gathered.shape)
    flattened = make_reshape(x, (x.size,))
    return make_reshape(_make_take(flattened, source_indices, 0), gathered.shape)


def _convert_resize(equation: Equation, x: Value) -> Value:
    """Converts `jax.image.resize` to the device's resize operator that gives the same floats on a random input."""
    shape = _get_result_shape(equation)
    require(
        x.ndim in (3, 4) and x.shape[0] == shape[0] and x.shape[-1] == shape[-1],
        "the device resizes the one or two axes between batch and channels; transpose first",
    )
    height_axis = (1,) * (4 - x.ndim)
    input_shape = (x.shape[0], *height_axis, *x.shape[1:])
    output_shape = (shape[0], *height_axis, *shape[1:])
    probe = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    expected = _evaluate_equation(equation, probe).reshape(output_shape)
    alignments = ({"half_pixel_centers": False}, {"half_pixel_centers": True}, {"align_corners": True})
    for op, alignment in itertools.product(("resize_nearest_neighbor", "resize_bilinear"), alignments):
        attributes = {"size": output_shape[1:3], **alignment}
        float_function = OPERATORS[op].real
        assert float_function
        actual = jax.jit(functools.partial(float_function, **attributes))(probe.reshape(input_shape))
        if np.allclose(actual, expected, atol=1e-3):
            return make_reshape(Value(op, (make_reshape(x, input_shape),), output_shape, attributes), shape)
    raise HeliajaxError("the device has no such method; use 'nearest', or 'bilinear' with antialias=False")


_CONVERTERS: dict[str, _Converter] = {
    **dict.fromkeys(_NO_OP_PRIMITIVES, lambda equation, *operands: list(operands)),
    **{
        op: functools.partial(_convert_elementwise, op)
        for op in ("add", "sub", "mul", "div", "abs", "rsqrt", "tanh", "logistic")
    },
    "add_any": functools.partial(_convert_elementwise, "add"),
    "max": functools.partial(_convert_extremum, "maximum", -np.inf),
    "min": functools.partial(_convert_extremum, "minimum", np.inf),
    "clamp": _convert_clamp,
    "neg": lambda equation, x: make_elementwise("mul", x, -1.0),
    "square": lambda equation, x: _make_power(x, 2),
    "integer_pow": lambda equation, x: _make_power(x, equation.params["y"]),
    "pow": _convert_power,
    "round": lambda equation, x: make_elementwise("round", x, rounding_method=equation.params["rounding_method"]),
    "select_n": _convert_select,
    "convert_element_type": _convert_cast,
    "conv_general_dilated": lambda equation, x, kernel: lax_layouts.convert_convolution(
        x, kernel, equation.scope, equation.params
    ),
    "dot_general": lambda equation, left, right: lax_layouts.convert_dot(left, right, equation.scope, equation.params),
    "reduce_window_max": lambda equation, x: lax_layouts.convert_reduce_window("max_pool_2d", x, equation.params),
    "reduce_window_sum": lambda equation, x: lax_layouts.convert_reduce_window("window_sum", x, equation.params),
    "reduce_sum": functools.partial(_convert_reduction, "sum"),
    "reduce_max": functools.partial(_convert_reduction, "reduce_max"),
    "reduce_min": functools.partial(_convert_reduction, "reduce_min"),
    "argmax": functools.partial(_convert_index_reduction, "argmax"),
    "argmin": functools.partial(_convert_index_reduction, "argmin"),
    "reshape": _convert_reshape,
    "squeeze": lambda equation, x: make_reshape(x, _get_result_shape(equation)),
    "broadcast_in_dim": _convert_broadcast,
    "transpose": lambda equation, x: make_transpose(x, equation.params["permutation"]),
    "rev": _convert_reverse,
    "tile": lambda equation, x: make_tile(x, equation.params["reps"]),
    "pad": _convert_pad,
    "slice": _convert_slice,
    "dynamic_slice": _convert_dynamic_slice,
    "gather": _convert_gather,
    "split": _convert_split,
    "unstack": _convert_split,
    "concatenate": lambda equation, *xs: make_concatenation(xs, int(equation.params["dimension"])),
    "stack": lambda equation, *xs: make_stack(xs, equation.params["axis"]),
    jax_internals.RESIZE_FUNCTION_NAME: _convert_resize,
}


def _convert_equation(equation: Equation, operands: list[Value]) -> list[Value]:
    """Returns the results of `equation`.

    A primitive without a converter keeps its JAX name, and pattern matching may still eliminate it. Legalization
    reports all that remain together with the failed conversions.
    """
    name = jax_internals.get_primitive_name(equation.primitive, equation.params)
    if name not in _CONVERTERS:
        return [Value(name, tuple(operands), result.shape, is_foreign=True) for result in equation.results]
    try:
        results = _CONVERTERS[name](equation, *operands)
    except HeliajaxError as error:
        return [
            Value(UNSUPPORTED, tuple(operands), result.shape, name=name.lstrip("_"), error=str(error))
            for result in equation.results
        ]
    return results if isinstance(results, list) else [results]


def _get_scan_key(equation: Equation) -> Hashable:
    """Returns what identifies a scan from one trace to the next."""
    return equation.scope, equation.source, tuple(x.shape for x in equation.operands if x is not None)


def _convert_scan(equation: Equation, body: Expression, operands: list[Value]) -> list[Value]:
    """Returns the results of a scan that a fused layer provides, and a placeholder for each other result."""
    carry_count = sum(inner.ndim == outer.ndim for inner, outer in zip(body.inputs, operands, strict=True))
    fused = convert_recurrent_scan(body, operands, carry_count, equation.params["reverse"])
    attributes = {"key": _get_scan_key(equation)}
    return [
        make_reshape(fused[index], result.shape)
        if index in fused
        else Value("scan", tuple(operands), result.shape, attributes)
        for index, result in enumerate(equation.results)
    ]


def _convert_program(
    program: Program, get_layer_name: Callable[[CallSite], str], get_source: Callable[[Equation], str]
) -> Expression:
    inputs = [Value("input", (), symbol.shape, name=f"input_{index}") for index, symbol in enumerate(program.inputs)]
    values = dict(zip(program.inputs, inputs, strict=True))

    def get_value(operand: Operand | None) -> Value:
        return values[operand] if isinstance(operand, Symbol) else make_constant(np.asarray(operand))

    for equation in program.equations:
        source = get_source(equation) or "the source"
        if equation.primitive.name in _WEIGHTED_PRIMITIVES:
            constants = [x for x in equation.operands if isinstance(x, np.ndarray)]
            equation = replace(equation, scope=get_layer_name(CallSite(equation.scope, constants)))
        operands = [get_value(operand) for operand in equation.operands]
        if equation.body:
            results = _convert_scan(equation, _convert_program(equation.body, get_layer_name, get_source), operands)
        else:
            results = _convert_equation(equation, operands)
        for symbol, result in zip(equation.results, results, strict=True):
            values[symbol] = set_default_source(result, source)
    return Expression(inputs, [get_value(output) for output in jax.tree.leaves(program.outputs)])


def import_function(
    function: Callable[..., Any],
    shapes: Sequence[Shape],
    get_layer_name: Callable[[CallSite], str],
    get_source: Callable[[Equation], str] = lambda equation: equation.source,
    *,
    fuse: bool = True,
) -> tuple[Expression, PyTreeDef]:
    """Traces a float JAX function to an expression.

    Args:
        function: A function of float32 arrays that returns a pytree of arrays.
        shapes: The shape of each argument.
        get_layer_name: Returns the name of the layer that a convolution or a matrix product belongs to.
        get_source: Returns the location of an equation for error messages.
        fuse: Whether a scan of a standard LSTM or GRU cell becomes one layer. All other scans are unrolled.

    Returns:
        The expression, and the pytree structure of its outputs.
    """
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    unrolled_keys: set[Hashable] = set()

    def may_be_recurrent_cell(scan: Equation) -> bool:
        # A cell has a constant initial state. Random keys have no NumPy dtype.
        constant_count = sum(not isinstance(x, Symbol) for x in scan.operands)
        is_numeric = all(x is not None and isinstance(x.dtype, np.dtype) for x in scan.operands)
        return fuse and constant_count >= 1 and is_numeric and _get_scan_key(scan) not in unrolled_keys

    # Only the values of its weights tell whether a scan is such a cell. If it is not, the function is traced again.
    while True:
        program = trace_program(function, specs, [jax_internals.RESIZE_FUNCTION_NAME], keeps_scan=may_be_recurrent_cell)
        expression = _convert_program(program, get_layer_name, get_source)
        placeholders = [value for value in sort_topologically(expression.outputs) if value.op == "scan"]
        if not placeholders:
            return expression, jax.tree.structure(program.outputs)
        unrolled_keys.update(value.attributes["key"] for value in placeholders)
