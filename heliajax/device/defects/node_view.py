"""A read-only view of one node, with the derived properties that triggers, rewrites and cost models use."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from heliajax.graph.ir import Graph, Node
from heliajax.graph.value import ABSENT, Value, wrap_tensor
from heliajax.kernels import dispatch_predicates
from heliajax.kernels.int4_rounding import has_double_rounded_tail
from heliajax.kernels.window import Pair, Window
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import QArray, Target

_SCRATCH_BUFFER_COUNTS = {"unidirectional_sequence_lstm": 3, "svdf": 2, "transpose_conv": 1, "mean": 1, "sum": 1}


@dataclass(frozen=True, eq=False)
class NodeView:
    """One operator call of a quantized graph, as the device library sees it.

    The properties from `weights` on apply to the weighted operators only.

    Attributes:
        output: The node's first output, whose `op`, `args` and `attributes` describe the call.
        target: The build of the device library.
        scratch_index: A lower bound on the number of scratch buffers that earlier nodes have requested.
    """

    output: Value
    target: Target
    scratch_index: int = 0

    @property
    def op(self) -> str:
        """The operator's name."""
        return self.output.op

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands."""
        return self.output.args

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The operator's static arguments."""
        return self.output.attributes

    @property
    def x(self) -> Value:
        """The first operand."""
        return self.inputs[0]

    @property
    def input_bits(self) -> int:
        """The element width of the first operand."""
        return 8 * self.x.dtype.itemsize

    @property
    def weights(self) -> Value:
        """The second operand."""
        return self.inputs[1]

    @property
    def bias(self) -> Value | None:
        """The bias, or `None` if it is absent."""
        return self.inputs[2] if len(self.inputs) > 2 and self.inputs[2] is not ABSENT else None

    @property
    def has_int4_weights(self) -> bool:
        """Whether the weights have 4 bits."""
        return self.weights.qparams.bits == 4

    @property
    def has_per_channel_weights(self) -> bool:
        """Whether the weights have more than one scale."""
        return self.weights.qparams.scale.size > 1

    @property
    def has_position_dependent_rounding(self) -> bool:
        """Whether an output's rounding depends on its position in the image; see `kernels.int4_rounding`."""
        return self.op == "conv_2d" and self.has_int4_weights and has_double_rounded_tail(self.target)

    @property
    def window(self) -> Window:
        """The sliding window. That of a transpose convolution slides over the output."""
        image = self.output if self.op == "transpose_conv" else self.x
        stride, padding = self.attributes["stride"], self.attributes["padding"]
        dilation = self.attributes.get("dilation", (1, 1))
        return Window.of(image.shape, self.weights.shape[1:3], stride, dilation, padding, self.output.shape)

    @property
    def paddings(self) -> tuple[Pair, Pair]:
        """A convolution's (top, bottom) and (left, right) padding, negative where input is unused."""
        return self.window.get_paddings(self.x.shape)

    @property
    def dispatch_shapes(self) -> dispatch_predicates.Layer:
        """A convolution's geometry, as the library's dispatch predicates take it."""
        window = self.window
        return dispatch_predicates.Layer(
            self.x.shape, self.weights.shape, window.stride, window.dilation, window.padding, self.output.shape
        )

    @property
    def accumulator_bits(self) -> int:
        """The accumulator width that the operator uses if it has no bias."""
        if self.input_bits != 16:
            return 32
        x = QArray(np.zeros((), self.x.dtype), self.x.qparams, target=self.target)
        return (
            64
            if WEIGHTED_OPERATORS[self.op].uses_int64_accumulator(x, None, self.attributes.get("int32_bias", False))
            else 32
        )

    @property
    def has_int64_bias(self) -> bool:
        """Whether the kernel receives an int64 bias, because the file has one or the runtime widens it."""
        if self.bias is None:
            return False
        is_widened = self.op == "fully_connected" and self.target.variants.widens_int16_accumulators
        return self.bias.dtype == np.int64 or (is_widened and self.input_bits == 16)

    @property
    def weight_rows(self) -> np.ndarray:
        """The weights with one row per output channel. Non-constant weights count as the lowest quantized value."""
        weights = self.weights.data
        if weights is None:
            weights = np.full(self.weights.shape, self.weights.qparams.low, np.int8)
        if self.op == "depthwise_conv_2d":
            weights = np.moveaxis(weights, 3, 0)
        return weights.reshape(len(weights), -1)

    @property
    def peak_accumulators(self) -> np.ndarray:
        """The largest magnitude of each output channel's accumulator over all inputs, without the bias."""
        return compute_peak_accumulators(self.x, self.weight_rows)


def compute_peak_accumulators(x: Value, weight_rows: np.ndarray, bias: np.ndarray | int = 0) -> np.ndarray:
    """Returns the largest magnitude of `bias + row @ (x - zero_point)` over all `x`, for each of `weight_rows`."""
    zero_point = int(x.qparams.zero_point)
    max_input = x.qparams.high - zero_point
    min_input = x.qparams.low - zero_point
    positive_sums = weight_rows.clip(min=0).sum(axis=1, dtype=np.int64)
    negative_sums = weight_rows.clip(max=0).sum(axis=1, dtype=np.int64)
    highest = bias + max_input * positive_sums + min_input * negative_sums
    lowest = bias + min_input * positive_sums + max_input * negative_sums
    return np.maximum(highest, -lowest)


def _count_scratch_buffers(view: NodeView) -> int:
    """Returns a lower bound on the number of scratch buffers that a node requests."""
    if view.op == "conv_2d":
        return int(view.weights.shape[1:3] != (1, 1))
    return _SCRATCH_BUFFER_COUNTS.get(view.op, 0)


def iterate_node_views(graph: Graph, target: Target) -> Iterator[tuple[Node, NodeView]]:
    """Yields each node that has an output, with its view. All views share one operand value per tensor."""
    get_operand = functools.cache(functools.partial(wrap_tensor, graph))
    scratch_index = 0
    for node in graph.nodes:
        if not node.outputs:
            continue
        operands = tuple(map(get_operand, node.inputs))
        output = wrap_tensor(graph, node.outputs[0])
        output = replace(output, op=node.op, args=operands, attributes=dict(node.attributes))
        view = NodeView(output, target, scratch_index)
        scratch_index += _count_scratch_buffers(view)
        yield node, view
