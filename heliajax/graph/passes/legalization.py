"""Converts an expression to a float graph of the device's operators, or reports the operations that it lacks."""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.float_operators import FLOAT_OPERATORS
from heliajax.graph.ir import Graph, Node
from heliajax.graph.passes import folding, masking, square_roots
from heliajax.graph.passes.lookup_tables import replace_functions_by_tables
from heliajax.graph.passes.pattern_matching import replace_known_functions
from heliajax.graph.passes.rewriting import IsShared, Rule, apply_rule, rewrite_to_fixed_point
from heliajax.graph.value import (
    UNSUPPORTED,
    Expression,
    Value,
    make_activation,
    make_affine,
    make_constant,
    make_elementwise,
    make_reshape,
    sort_topologically,
)

FLOAT_GRAPH_OPERATORS = {name for name, operator in FLOAT_OPERATORS.items() if operator.is_float_importable}
"""The operators that a float graph may contain."""

_INDEX_OPERATORS = ("argmax", "argmin")

_TABLE_ERROR = "the device computes this as a table of one tensor; use scalars for the other operands"

# Why each group of JAX primitives and TFLite operators is unsupported, and what to use instead.
_ERRORS_BY_GROUP = {
    "exp exp2 expm1 log log1p sqrt cbrt pow erf erfc sin cos tan sign round floor ceil": _TABLE_ERROR,
    "div": "the device's quotient is undefined for some divisors; use x * (1 / y), or x * rsqrt(y) ** 2 if y > 0",
    "fft": "the device has no such operator; compute features before the model, or use a convolution",
    "select_n select gt ge lt le eq ne greater greater_equal less less_equal equal not_equal": (
        "a choice between elements needs a constant condition, or must be a function of one tensor; use maximum or a"
        " product with a mask, and disable dropout"
    ),
    "cumsum cumprod cummax cummin cumlogsumexp": (
        "a cumulative reduction cannot be quantized; use a product with a triangular matrix"
    ),
    "sort top_k": "the device cannot sort; use max or argmax, or sort after the model",
    "while cond": "the device has no control flow; use scan or a Python loop of fixed length",
    "scatter scatter-add dynamic_update_slice": "an indexed update cannot be quantized; use concatenate, pad or a sum",
    "reduce_window reduce_window_min": "the device has no such pool; use max_pool or avg_pool",
    "reduce_prod": "the device has no such reduction; use sum, mean or max",
    "svdf read_variable": (
        "state cannot be calibrated; quantize the model with its converter and use from_model, or unroll the layer"
    ),
}
_ERRORS = {op: message for group, message in _ERRORS_BY_GROUP.items() for op in group.split()}
_DEFAULT_ERROR = (
    "the device has no such operator; compute it before or after the model, or use sums, products and activations"
)


_CANONICALIZATION_RULES: list[Rule] = [
    folding.remove_explicit_broadcast,
    folding.canonicalize_arithmetic,
    masking.convert_constant_select,
    square_roots.convert_guarded_quotient,
]


def _expand_hard_swish(y: Value, is_shared: IsShared) -> Value | None:
    """Expands hard swish to `x * relu6(x + 3) / 6`, because the device's operator supports only 8 bits."""
    if y.op != "hard_swish":
        return None
    x = y.args[0]
    gate = make_activation(make_affine(x, shift=3), "relu6")
    return make_affine(make_elementwise("mul", x, gate), 1 / 6)


def _lower_window_sum(y: Value, is_shared: IsShared) -> Value | None:
    """Lowers a window sum to an average pool times the window's size."""
    if y.op != "window_sum":
        return None
    return make_affine(replace(y, op="average_pool_2d"), math.prod(y.attributes["size"]))


def _lower_affine(y: Value, is_shared: IsShared) -> Value | None:
    """Lowers an affine value to a MUL and an ADD, or to a 1x1 depthwise convolution if it is per channel.

    The convolution has a multiplier and an int32 bias for each channel, and so is more precise.
    """
    if y.op != "affine":
        return None
    x = y.args[0]
    scale, shift = folding.get_scale_and_shift(y)
    has_scale = (scale != 1).any()
    has_shift = shift.any()
    if x.ndim > 1 and has_scale and folding.is_per_channel(scale, shift) and (scale.size > 1 or has_shift):
        channel_count = x.shape[-1]
        image = x if x.ndim == 4 else make_reshape(x, (1, 1, math.prod(x.shape[:-1]), channel_count))
        weights = make_constant(np.broadcast_to(scale.ravel(), channel_count).reshape(1, 1, 1, -1))
        bias = make_constant(np.broadcast_to(shift.ravel(), channel_count))
        attributes = {"stride": (1, 1), "dilation": (1, 1), "padding": "VALID"}
        convolution = Value("depthwise_conv_2d", (image, weights, bias), image.shape, attributes, name="scale")
        return make_reshape(convolution, x.shape)
    if has_scale:
        x = make_elementwise("mul", x, scale)
    return make_elementwise("add", x, shift) if has_shift else x


def _lower_activation(y: Value, is_shared: IsShared) -> Value | None:
    """Lowers an activation that was not fused to its own operator, or for `relu_n1_to_1` to an ADD of 0."""
    if y.op != "activation":
        return None
    activation = y.attributes["activation"]
    if activation == "relu_n1_to_1":
        return replace(make_elementwise("add", y.args[0], 0.0, activation=activation), name=y.name)
    return replace(y, op=activation, attributes={})


def _validate_value(value: Value, has_consumer: bool) -> str | None:
    """Returns why the device cannot compute `value` and what to use instead, or `None` if it can."""
    if value.error:
        return value.error
    if value.is_foreign or value.op not in FLOAT_GRAPH_OPERATORS:
        return _ERRORS.get(value.op, _DEFAULT_ERROR)
    if value.op in _INDEX_OPERATORS and has_consumer:
        return "an index cannot be computed with; return it, or use softmax"
    # A max pool's input is padded with minus infinity.
    if value.op != "padv2" and not all(np.isfinite(x.array).all() for x in value.args if x.constant):
        return "a constant operand holds NaN or infinity; use finite values"
    return None


def _require_supported(expression: Expression) -> None:
    operations = [value for value in sort_topologically(expression.outputs) if value.args]
    consumed = {operand for value in operations for operand in value.args}
    errors = [
        f"{value.source}: {value.name if value.op == UNSUPPORTED else value.op}: {error}"
        for value in operations
        if (error := _validate_value(value, value in consumed))
    ]
    if errors:
        raise HeliajaxError("\n  ".join(["the device cannot run these operations:", *dict.fromkeys(errors)]))


def _build_graph(expression: Expression) -> tuple[Graph, dict[str, str]]:
    """Returns the graph of `expression`, with common subexpressions merged, and the source of each node by name."""
    builder = GraphBuilder()
    tensor_indices = {x: builder.add_tensor(x.to_tensor(x.name or "input")) for x in expression.inputs}
    output_by_computation: dict[Hashable, int] = {}
    sources = {}

    def add_operand(x: Value) -> int:
        if not x.constant:
            return tensor_indices[x]
        tensor = x.to_tensor(f"constant_{len(builder.tensors)}")
        # A layer that is called twice shares its weights. Uniform constants may be equal by coincidence.
        is_uniform = x.array.min().astype(x.dtype) == x.array.max().astype(x.dtype)
        return builder.add_tensor(tensor) if is_uniform else builder.add_shared_constant(tensor)

    for value in sort_topologically(expression.outputs):
        if not value.args:
            continue
        inputs = tuple(map(add_operand, value.args))
        computation = (value.op, inputs, tuple(sorted(value.attributes.items())))
        if computation not in output_by_computation:
            dtype = np.dtype(np.int32 if value.op in _INDEX_OPERATORS else np.float32)
            output = builder.add_tensor(replace(value.to_tensor(value.name or value.op), dtype=dtype))
            builder.nodes.append(Node(value.op, inputs, (output,), value.attributes))
            sources[builder.tensors[output].name] = value.source
            output_by_computation[computation] = output
        tensor_indices[value] = output_by_computation[computation]

    graph = builder.build_graph(
        inputs=tuple(tensor_indices[x] for x in expression.inputs),
        outputs=tuple(tensor_indices[x] for x in expression.outputs),
    )
    return graph, sources


def legalize_expression(
    expression: Expression, *, int16_activations: bool = False, fuse: bool = True
) -> tuple[Graph, dict[str, str]]:
    """Converts a frontend's expression to a float graph of the device's operators.

    Args:
        expression: The network. It is rewritten in place.
        int16_activations: Whether the activations will be quantized to 16 bits.
        fuse: Whether a mask becomes an operand of the softmax or the maximum after it.

    Returns:
        The graph, and the source location of each node by name.

    Raises:
        HeliajaxError: Some operations have no device operator. Each is listed with its source and an alternative.
    """
    require(expression.outputs, "the source returns nothing")
    for index, output in enumerate(expression.outputs):
        require(not output.constant, f"output {index} does not depend on the input")
    rewrite_to_fixed_point(expression, [folding.remove_explicit_broadcast])
    replace_known_functions(expression)
    rewrite_to_fixed_point(expression, _CANONICALIZATION_RULES)
    apply_rule(expression, square_roots.expand_root_of_sum)
    replace_functions_by_tables(expression)
    if fuse:
        apply_rule(expression, masking.extract_mask)
    expansion_rules: list[Rule] = [_expand_hard_swish] if int16_activations else []
    rewrite_to_fixed_point(expression, [*expansion_rules, *folding.FOLDING_RULES, _lower_window_sum])
    apply_rule(expression, _lower_affine)
    rewrite_to_fixed_point(expression, folding.FUSION_RULES)
    apply_rule(expression, _lower_activation)
    _require_supported(expression)
    return _build_graph(expression)
