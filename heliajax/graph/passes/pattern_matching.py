"""Recognizes activations, softmax and variance by the function that they compute, however they are written.

Each subgraph that depends on a single tensor is evaluated on probe inputs in float64, and the result is compared
with each function that the device has.
"""

import math
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import numpy as np

from heliajax.graph.passes.rewriting import IsShared, apply_rule
from heliajax.graph.value import (
    Expression,
    Value,
    make_activation,
    make_affine,
    make_elementwise,
    make_reduction,
    make_reshape,
    make_transpose,
    sort_topologically,
)
from heliajax.ops.activation import ACTIVATIONS

type _NumpyFunction = Callable[..., np.ndarray]

_compute_erf = np.vectorize(math.erf)


def _compute_logistic(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


NUMPY_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "abs": np.abs,
    "logistic": _compute_logistic,
    "tanh": np.tanh,
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
"""A NumPy implementation of each of the device's activation operators that has no parameter."""

_ARITHMETIC_FUNCTIONS: dict[str, _NumpyFunction] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
}
_NONLINEAR_FUNCTIONS: dict[str, _NumpyFunction] = {
    **{name: getattr(np, name) for name in ("maximum", "minimum", "abs", "sign", "exp", "expm1", "log", "tanh")},
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "is_finite": np.isfinite,
    "logistic": _compute_logistic,
    "erf": _compute_erf,
    "erfc": lambda x: 1 - _compute_erf(x),
    "select_n": lambda selector, *cases: np.choose(selector.astype(int), cases),
    "activation": lambda x, activation: np.clip(x, *ACTIVATIONS[activation]),
}
NUMPY_FUNCTIONS: dict[str, _NumpyFunction] = {
    **_ARITHMETIC_FUNCTIONS,
    **_NONLINEAR_FUNCTIONS,
    "sum": np.sum,
    "mean": np.mean,
    "reduce_max": np.max,
    "reshape": lambda x, shape: x.reshape(shape),
}
"""A NumPy implementation of each operation that a recognized function may contain."""

_MAX_SUBGRAPH_SIZE = 32
_MAX_CONSTANT_ELEMENTS = 2**14

# The first three probe points give the negative slope and the lower and upper limits of an activation.
_MAGNITUDES = np.geomspace(1e-4, 1e6, 41)
_PROBE_POINTS = np.concatenate([[-1, -1e6, 1e6], np.linspace(-8, 8, 161), _MAGNITUDES, -_MAGNITUDES])


class Subgraph(NamedTuple):
    """Operations in topological order that compute the last of them from `input` and constants alone."""

    input: Value
    operations: list[Value]

    @property
    def output(self) -> Value:
        """The last operation."""
        return self.operations[-1]

    @property
    def operator_names(self) -> set[str]:
        """The `op` of every operation."""
        return {operation.op for operation in self.operations}

    def evaluate_on(self, probe: np.ndarray) -> np.ndarray:
        """Returns the output for `probe` as the input."""
        arrays = {self.input: probe}
        for operation in self.operations:
            operands = [x.array if x.constant else arrays[x] for x in operation.args]
            arrays[operation] = NUMPY_FUNCTIONS[operation.op](*operands, **operation.attributes)
        return arrays[self.output]

    def matches_function(self, function: _NumpyFunction) -> bool:
        """Returns whether the subgraph equals `function` on random inputs of several magnitudes."""
        rng = np.random.default_rng(0)
        for magnitude in (0.01, 1, 10, 80):
            probe = rng.normal(size=self.input.shape) * magnitude
            if not np.allclose(self.evaluate_on(probe).ravel(), function(probe).ravel(), rtol=1e-6, atol=1e-12):
                return False
        return True

    def find_reduced_axes(self) -> tuple[int, ...] | None:
        """Returns the axes of the input that the subgraph reduces, if all its reductions agree on them."""
        reductions = [operation for operation in self.operations if "axis" in operation.attributes]
        axes = {reduction.attributes["axis"] for reduction in reductions}
        reduces_input_shape = all(reduction.args[0].shape == self.input.shape for reduction in reductions)
        return axes.pop() if len(axes) == 1 and reduces_input_shape else None


def find_subgraphs(output: Value, order: dict[Value, int], allowed_ops: Container[str]) -> list[Subgraph]:
    """Returns each single-input subgraph of `allowed_ops` that ends at `output`, the largest first."""
    subgraphs = []
    operations: list[Value] = []
    frontier = {output}
    while frontier and len(operations) < _MAX_SUBGRAPH_SIZE:
        operation = max(frontier, key=order.__getitem__)
        if operation.op not in allowed_ops or operation.error:
            break
        operations = [operation, *operations]
        frontier.remove(operation)
        frontier.update(x for x in operation.args if not x.constant)
        if len(frontier) == 1:
            subgraphs.append(Subgraph(next(iter(frontier)), operations))
    return subgraphs[::-1]


def make_clip(x: Value, low: float, high: float) -> Value:
    """Returns `clip(x, low, high)` as a relu6 between two affine maps, which the adjacent layers can absorb."""
    scale = (high - low) / 6
    normalized = make_affine(x, 1 / scale, -low / scale)
    return make_affine(make_activation(normalized, "relu6"), scale, low)


def make_gelu(x: Value) -> Value:
    """Returns the tanh approximation of gelu, which is within 0.0005 of the erf form.

    It is written as `x * logistic(c * x * (1 + 0.044715 * x * x))` with `c = 2 * sqrt(2 / pi)`.
    """
    c = 2 * math.sqrt(2 / math.pi)
    polynomial = make_affine(make_elementwise("mul", x, x), 0.044715 * c, c)
    gate = make_elementwise("logistic", make_elementwise("mul", x, polynomial))
    return make_elementwise("mul", x, gate)


def _iterate_activations(x: Value, points: np.ndarray, actual: np.ndarray) -> Iterator[tuple[np.ndarray, Value]]:
    """Yields each candidate activation as its values at `points` and as an expression of `x`.

    The candidates that have parameters read them from `actual`, the unknown function's values at `points`.
    """
    for activation, limits in ACTIVATIONS.items():
        if activation:
            yield np.clip(points, *limits), make_activation(x, activation)
    for op, function in NUMPY_ACTIVATIONS.items():
        yield function(points), make_elementwise(op, x)

    yield points * (1 + _compute_erf(points / math.sqrt(2))) / 2, make_gelu(x)
    tanh_argument = math.sqrt(2 / math.pi) * (points + 0.044715 * points**3)
    yield points * (1 + np.tanh(tanh_argument)) / 2, make_gelu(x)

    slopes = -actual[0]
    leaky_values = np.where(points > 0, points, slopes * points)
    if slopes.size > 1 and np.ptp(slopes):
        yield leaky_values, make_elementwise("prelu", x, slopes)
    elif slopes.max() > 0:
        yield leaky_values, make_elementwise("leaky_relu", x, alpha=float(slopes.max()))

    low, high = actual[1].min(), actual[2].max()
    if -1e5 < low < high < 1e5:
        yield np.clip(points, low, high), make_clip(x, low, high)


def _match_activation(subgraph: Subgraph) -> Value | None:
    x = subgraph.input
    if x.shape != subgraph.output.shape or subgraph.operator_names <= _ARITHMETIC_FUNCTIONS.keys():
        return None
    constant_shapes = [arg.shape for operation in subgraph.operations for arg in operation.args if arg.constant]
    if math.prod(np.broadcast_shapes(*constant_shapes)) > _MAX_CONSTANT_ELEMENTS:
        return None
    points = _PROBE_POINTS.reshape(-1, *(1,) * x.ndim)
    actual = subgraph.evaluate_on(points).astype(np.float64)
    # Some formulations overflow at magnitudes that no calibration data reaches.
    overflowed = np.isnan(actual) & (abs(points) > 80)
    tolerance = 2e-6 * (1 + abs(points))
    for expected, replacement in _iterate_activations(x, points, actual):
        if (overflowed | (abs(actual - expected) <= tolerance)).all():
            return replacement
    return None


def _make_softmax(op: str, x: Value, axes: tuple[int, ...]) -> Value:
    """Returns the softmax or log-softmax of `x` over `axes`. The device's operator takes only the last axis."""
    other_axes = [axis for axis in range(x.ndim) if axis not in axes]
    permutation = [*other_axes, *axes]
    transposed = make_transpose(x, permutation)
    row_length = math.prod(x.shape[axis] for axis in axes)
    rows = make_reshape(transposed, (*transposed.shape[: len(other_axes)], row_length))
    result = make_reshape(make_elementwise(op, rows), transposed.shape)
    return make_transpose(result, np.argsort(permutation))


def _match_softmax(subgraph: Subgraph) -> Value | None:
    x = subgraph.input
    if x.shape != subgraph.output.shape or "exp" not in subgraph.operator_names:
        return None
    axes = subgraph.find_reduced_axes()
    if not axes:
        return None

    def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits - logits.max(axes, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))

    if subgraph.matches_function(lambda logits: np.exp(compute_log_softmax(logits))):
        return _make_softmax("softmax", x, axes)
    if subgraph.matches_function(compute_log_softmax):
        return _make_softmax("log_softmax", x, axes)
    if "select_n" in subgraph.operator_names:
        # `jax.nn.softmax(x, where=mask)` applies its mask at every step.
        addend = np.where(subgraph.evaluate_on(np.zeros(x.shape)) > 0, 0, -np.inf)
        if subgraph.matches_function(lambda logits: np.exp(compute_log_softmax(logits + addend))):
            return _make_softmax("softmax", make_affine(x, shift=addend), axes)
    return None


def _match_variance(subgraph: Subgraph) -> Value | None:
    """Rewrites a variance as `mean((x - mean(x))**2)`: in integers, `mean(x**2) - mean(x)**2` loses all precision."""
    x = subgraph.input
    axes = subgraph.find_reduced_axes()
    if "mul" not in subgraph.operator_names or not axes:
        return None
    mean = make_reduction("mean", x, axes, keepdims=True)
    variance = make_reduction("mean", make_elementwise("squared_difference", x, mean), axes, keepdims=True)
    if variance.size == subgraph.output.size and subgraph.matches_function(lambda probe: probe.var(axes)):
        return make_reshape(variance, subgraph.output.shape)
    return None


# Each matcher in order of priority, with the operations that its subgraphs may contain.
_MATCHERS: list[tuple[Callable[[Subgraph], Value | None], Container[str]]] = [
    (_match_softmax, NUMPY_FUNCTIONS.keys() - {"activation", "logistic", "tanh", "erf", "erfc"}),
    (_match_variance, {*_ARITHMETIC_FUNCTIONS, "maximum", "sum", "mean", "reshape"}),
    (_match_activation, _ARITHMETIC_FUNCTIONS | _NONLINEAR_FUNCTIONS),
]


def replace_known_functions(expression: Expression) -> None:
    """Replaces, in place, each subgraph that computes a function that the device has. Larger subgraphs go first."""
    order = {value: index for index, value in enumerate(sort_topologically(expression.outputs))}

    def find_replacement(y: Value, is_shared: IsShared) -> Value | None:
        for match_subgraph, allowed_ops in _MATCHERS:
            for subgraph in find_subgraphs(y, order, allowed_ops):
                if replacement := match_subgraph(subgraph):
                    replacement.name = y.name
                    return replacement
        return None

    with np.errstate(all="ignore"):
        apply_rule(expression, find_replacement, reverse=True)
