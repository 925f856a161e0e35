"""Converts a graph over a window of time to one that takes a few frames per call and keeps its history in variables.

Each tensor that has a time axis becomes a stream, which ends where the tensor of the window graph ends. A node that
reads the entire time axis gets the most recent window, and its result, a summary, has no time axis.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.ir import Graph, Node, Shape
from heliajax.graph.passes.layout import is_table_lookup
from heliajax.graph.validation import is_zero_constant
from heliajax.kernels.int4_rounding import has_double_rounded_tail
from heliajax.kernels.reduction import normalize_axes
from heliajax.kernels.window import Window
from heliajax.ops import OPERATORS
from heliajax.quant import Target

# The access patterns under which frames of zero padding stay zero, or are consumed.
_ZERO_PRESERVING_PATTERNS = ("transpose", "reshape", "slice", "window")
_MISALIGNED_INPUTS = "the inputs are not aligned along time"

STATE_COUNTS = {"gru": 1, "unidirectional_sequence_lstm": 2}
"""For each recurrent operator of a captured graph, how many of its last operands are its initial state."""


class _Stream(NamedTuple):
    """A tensor of the window graph that has a time axis.

    Attributes:
        tensor_index: The tensor that holds the stream's current frames in the streaming graph.
        axis: The time axis.
        frame_count: The number of frames per call.
        lag: How many more frames than the window's tensor the stream has produced at the end of a window.
            It is positive after a VALID convolution, whose first outputs lack history, and negative after causal
            padding, which the zero-initialized history supplies.
    """

    tensor_index: int
    axis: int
    frame_count: int
    lag: int

    @property
    def timing(self) -> tuple[int, int]:
        """The fields that are equal for two streams whose frames correspond one to one."""
        return self.frame_count, self.lag


def _replace_item[T](items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


class _StreamingConverter:
    """Converts the nodes of a window graph in order.

    Each `convert_*` method is the rule for one `Operator.access_pattern`. It takes a node and the first of its
    inputs that is a stream.
    """

    def __init__(self, graph: Graph, target: Target, frame_count: int, calls_per_window: int) -> None:
        self.graph = graph
        self.builder = GraphBuilder(graph, duplicate_suffix=None)
        self.target = target
        self.calls_per_window = calls_per_window
        self.streams: dict[int | None, _Stream] = {}
        self.summaries: set[int | None] = set()
        self.sliced_frames: dict[int, set[int]] = defaultdict(set)
        for index in graph.inputs:
            self.declare_stream(index, 1, frame_count)

    def get_window_shape(self, index: int | None) -> Shape:
        """Returns the shape of tensor `index` in the window graph."""
        assert index is not None
        return self.graph.tensors[index].shape

    def declare_stream(self, index: int, axis: int, frame_count: int) -> None:
        """Makes tensor `index` a stream of `frame_count` frames per call along `axis`."""
        window_shape = self.get_window_shape(index)
        lag = frame_count * self.calls_per_window - window_shape[axis]
        self.streams[index] = _Stream(index, axis, frame_count, lag)
        self.builder.update_tensor(index, shape=_replace_item(window_shape, axis, frame_count))

    def emit_node(
        self, node: Node, axis: int | None, frame_count: int = 0, first_input: int | None = None, **attributes: Any
    ) -> None:
        """Appends `node`, whose outputs are streams along `axis`, or summaries if `axis` is `None`.

        `first_input` and `attributes` override those of `node`.
        """
        inputs = [self.streams[index].tensor_index if index in self.streams else index for index in node.inputs]
        if first_input is not None:
            inputs[0] = first_input
        self.builder.nodes.append(Node(node.op, tuple(inputs), node.outputs, {**node.attributes, **attributes}))
        for index in node.outputs:
            if axis is None:
                self.summaries.add(index)
            else:
                self.declare_stream(index, axis, frame_count)

    def emit_slice(self, index: int, axis: int, start: int, length: int) -> int:
        """Returns the index of a tensor that holds `length` frames of tensor `index` from `start`."""
        shape = self.builder.tensors[index].shape
        size = _replace_item(shape, axis, length)
        if size == shape:
            return index
        begin = _replace_item((0,) * len(shape), axis, start)
        return self.builder.add_data_movement("slice", [index], size, begin=begin, size=size)

    def emit_recent_frames(self, stream: _Stream, length: int, delay: int = 0) -> int:
        """Returns the index of a tensor that holds the `length` frames of `stream` that end `delay` frames ago."""
        builder = self.builder
        history_length = length + delay - stream.frame_count
        if history_length <= 0:
            return self.emit_slice(stream.tensor_index, stream.axis, -history_length, length)

        tensor = builder.tensors[stream.tensor_index]
        if tensor.grid is None:
            raise HeliajaxError(f"the node would keep {tensor.dtype} values between calls; dequantize after it")
        history_shape = _replace_item(tensor.shape, stream.axis, history_length)
        zeros = np.full(history_shape, tensor.grid.zero_point, tensor.dtype)
        variable = builder.add_tensor_like(stream.tensor_index, "history", history_shape, data=zeros, variable=True)
        history = builder.add_data_movement("read_variable", [variable], history_shape)
        buffer_shape = _replace_item(tensor.shape, stream.axis, history_length + stream.frame_count)
        buffer = builder.add_data_movement(
            "concatenate", [history, stream.tensor_index], buffer_shape, axis=stream.axis
        )
        new_history = self.emit_slice(buffer, stream.axis, stream.frame_count, history_length)
        builder.nodes.append(Node("assign_variable", (variable, new_history), ()))
        return self.emit_slice(buffer, stream.axis, 0, length)

    def convert_node(self, node: Node) -> None:
        """Appends the streaming form of `node`."""
        streams = [self.streams[index] for index in node.inputs if index in self.streams]
        reads_summary = bool(self.summaries.intersection(node.inputs))
        if not streams:
            has_state = node.op == "svdf" or node.op in STATE_COUNTS
            require(not has_state, "the node follows a layer that reads the whole window")
            self.builder.nodes.append(node)
            if reads_summary:
                self.summaries.update(node.outputs)
            return
        require(not reads_summary, "the node mixes frames with a summary of the window")
        if node.op in STATE_COUNTS:
            self.convert_recurrence(node, streams[0])
            return
        if is_table_lookup(self.builder.base, node):
            self.emit_node(node, streams[0].axis, streams[0].frame_count)
            return
        access_pattern = OPERATORS[node.op].access_pattern
        require(access_pattern in _RULES_BY_ACCESS_PATTERN, "the operator has no causal form")
        if any(stream.lag < 0 for stream in streams):
            require(
                access_pattern in _ZERO_PRESERVING_PATTERNS or node.op == "pad",
                "the node reads padding; pad directly before a convolution or pool",
            )
        _RULES_BY_ACCESS_PATTERN[access_pattern](self, node, streams[0])

    def convert_recurrence(self, node: Node, stream: _Stream) -> None:
        """Appends an LSTM or a GRU whose state is in variables."""
        require(
            stream.axis == 1 and stream.lag == 0 and not node.attributes.get("time_major"),
            "a recurrent layer must follow causal layers only, with time on axis 1",
        )
        state_count = STATE_COUNTS[node.op]
        variables: list[int] = []
        for index in node.inputs[-state_count:]:
            assert index is not None
            tensor = self.graph.tensors[index]
            require(tensor.variable or is_zero_constant(tensor), "the initial state is not 0; omit initial_state")
            if not tensor.variable:
                name = f"{self.graph.get_node_name(node)}/state_{len(variables)}"
                index = self.builder.add_tensor(replace(tensor, name=name, variable=True))
            variables.append(index)
        self.emit_node(replace(node, inputs=(*node.inputs[:-state_count], *variables)), 1, stream.frame_count)

    def convert_summary(self, node: Node, stream: _Stream) -> None:
        window_length = self.get_window_shape(node.inputs[0])[stream.axis]
        self.emit_node(node, None, first_input=self.emit_recent_frames(stream, window_length))

    def convert_elementwise(self, node: Node, stream: _Stream) -> None:
        # Broadcasting aligns the last axes, so the time axis is counted from the end.
        negative_axis = stream.axis - len(self.get_window_shape(stream.tensor_index))
        for index in node.inputs:
            shape = self.get_window_shape(index)
            if other := self.streams.get(index):
                require(other.axis - len(shape) == negative_axis and other.timing == stream.timing, _MISALIGNED_INPUTS)
            else:
                is_time_invariant = len(shape) < -negative_axis or shape[negative_axis] == 1
                require(is_time_invariant, "the node has a constant that changes along time")
        output_rank = len(self.get_window_shape(node.outputs[0]))
        self.emit_node(node, output_rank + negative_axis, stream.frame_count)

    def convert_last_axis_operator(self, node: Node, stream: _Stream) -> None:
        input_rank = len(self.get_window_shape(node.inputs[0]))
        output_rank = len(self.get_window_shape(node.outputs[0]))
        require(stream.axis < input_rank - 1 and output_rank == input_rank, "the node mixes the frames of the window")
        if node.op == "svdf":
            require(stream.axis == 1 and stream.lag == 0, "an SVDF must follow causal layers only, with time on axis 1")
        self.emit_node(node, stream.axis, stream.frame_count)

    def convert_reduction(self, node: Node, stream: _Stream) -> None:
        axes = normalize_axes(node.attributes["axis"], len(self.get_window_shape(node.inputs[0])))
        if stream.axis in axes:
            self.convert_summary(node, stream)
            return
        removed_axis_count = 0 if node.attributes.get("keepdims") else sum(axis < stream.axis for axis in axes)
        self.emit_node(node, stream.axis - removed_axis_count, stream.frame_count)

    def convert_concatenation_or_split(self, node: Node, stream: _Stream) -> None:
        axes = normalize_axes(node.attributes["axis"], len(self.get_window_shape(node.inputs[0])))
        require(stream.axis not in axes, "the node joins or splits along time")
        for index in node.inputs:
            other = self.streams.get(index)
            require(other and other.axis == stream.axis and other.timing == stream.timing, _MISALIGNED_INPUTS)
        self.emit_node(node, stream.axis, stream.frame_count)

    def convert_transpose(self, node: Node, stream: _Stream) -> None:
        self.emit_node(node, node.attributes["permutation"].index(stream.axis), stream.frame_count)

    def convert_reshape(self, node: Node, stream: _Stream) -> None:
        input_shape = self.get_window_shape(node.inputs[0])
        output_shape = self.get_window_shape(node.outputs[0])
        outer_size = math.prod(input_shape[: stream.axis])
        for axis, length in enumerate(output_shape):
            if length == input_shape[stream.axis] and math.prod(output_shape[:axis]) == outer_size:
                shape = _replace_item(output_shape, axis, stream.frame_count)
                self.emit_node(node, axis, stream.frame_count, shape=shape)
                return
        self.convert_summary(node, stream)

    def convert_pad(self, node: Node, stream: _Stream) -> None:
        before, after = node.attributes["margins"][stream.axis]
        require(not after, "the node pads the end of the window, so it looks ahead; use padding='CAUSAL'")
        if before:
            require(node.op == "pad", "the node pads time with something other than zeros")
            require(stream.lag <= 0, "the node pads time after a layer that shortened it; make that layer causal too")
        other_paddings = _replace_item(node.attributes["margins"], stream.axis, (0, 0))
        if np.any(other_paddings):
            self.emit_node(node, stream.axis, stream.frame_count, margins=other_paddings)
        else:
            self.streams[node.outputs[0]] = stream._replace(lag=stream.lag - before)

    def reject_unrolled_loop(self, node: Node, stream: _Stream, frame_index: int) -> None:
        """Raises if `node` slices the last unread frame from a tensor that is read one frame at a time."""
        frame_indices = self.sliced_frames[stream.tensor_index]
        frame_indices.add(frame_index)
        window_length = self.get_window_shape(node.inputs[0])[stream.axis]
        require(
            window_length == 1 or len(frame_indices) < window_length,
            "the node is part of an unrolled loop over time, which would recompute the whole window in every call;"
            " use nn.GRU or nn.LSTM, or import a scan of a standard GRU or LSTM cell that starts from zeros",
        )

    def convert_slice(self, node: Node, stream: _Stream) -> None:
        begin = node.attributes["begin"]
        size = self.get_window_shape(node.outputs[0])
        delay = self.get_window_shape(node.inputs[0])[stream.axis] - begin[stream.axis] - size[stream.axis]
        is_summary = size[stream.axis] == 1
        if is_summary:
            self.reject_unrolled_loop(node, stream, begin[stream.axis])
        length = 1 if is_summary else stream.frame_count
        self.emit_node(
            node,
            None if is_summary else stream.axis,
            length,
            self.emit_recent_frames(stream, length, delay),
            begin=_replace_item(begin, stream.axis, 0),
            size=_replace_item(size, stream.axis, length),
        )

    def convert_sliding_window(self, node: Node, stream: _Stream) -> None:
        if stream.axis == 0:
            self.convert_last_axis_operator(node, stream)
            return
        require(stream.axis < 3, "the node takes time as its channel axis")
        attributes = node.attributes
        image_shape = self.get_window_shape(node.inputs[0])
        size = attributes.get("size") or self.get_window_shape(node.inputs[1])[1:3]
        dilation = attributes.get("dilation", (1, 1))
        window = Window.of(image_shape, size, attributes["stride"], dilation, attributes["padding"])
        spatial_axis = stream.axis - 1
        stride = window.stride[spatial_axis]
        output_length = window.output[spatial_axis]
        unused_frame_count = -window.get_paddings(image_shape)[spatial_axis][1]
        require(unused_frame_count >= 0, "SAME padding looks ahead; use padding='CAUSAL'")
        if output_length == 1:
            self.convert_summary(node, stream)
            return

        require(
            stream.frame_count % stride == 0,
            f"the stride is {stride}, so frames= must be a multiple of all strides so far",
        )
        frame_count = stream.frame_count // stride
        require(output_length <= frame_count * self.calls_per_window, "the padding is longer than the node's window")
        if node.op == "conv_2d" and has_double_rounded_tail(self.target):
            weights = self.graph.get_operands(node)[1]
            is_int4 = weights and weights.grid and weights.grid.bits == 4
            require(not is_int4, "with single rounding, the M55 rounds a 4-bit convolution by position; use 8 bits")
        extent = (window.size[spatial_axis] - 1) * window.dilation[spatial_axis] + 1
        input_length = (frame_count - 1) * stride + extent + unused_frame_count
        self.emit_node(node, stream.axis, frame_count, self.emit_recent_frames(stream, input_length))


type _Rule = Callable[[_StreamingConverter, Node, _Stream], None]

_RULES_BY_ACCESS_PATTERN: dict[str, _Rule] = {
    "elementwise": _StreamingConverter.convert_elementwise,
    "last_axis": _StreamingConverter.convert_last_axis_operator,
    "reduction": _StreamingConverter.convert_reduction,
    "split_join": _StreamingConverter.convert_concatenation_or_split,
    "transpose": _StreamingConverter.convert_transpose,
    "reshape": _StreamingConverter.convert_reshape,
    "pad": _StreamingConverter.convert_pad,
    "slice": _StreamingConverter.convert_slice,
    "window": _StreamingConverter.convert_sliding_window,
}


def _get_window_length(graph: Graph) -> int:
    time_lengths = {graph.tensors[index].shape[1:2] for index in graph.inputs}
    require(
        len(time_lengths) == 1 and time_lengths.isdisjoint([(), (0,)]),
        "to stream, every input must be (batch, time, ...), with one length of time",
    )
    return time_lengths.pop()[0]


def convert_to_streaming(graph: Graph, target: Target, frames: int) -> Graph:
    """Returns a graph that takes `frames` steps of axis 1 per call and, over a window, gives the same integers.

    Raises:
        HeliajaxError: `frames` does not divide the window, or a node is not causal.
    """
    window_length = _get_window_length(graph)
    require(
        isinstance(frames, int) and 1 <= frames < window_length and window_length % frames == 0,
        f"frames is {frames}; it must divide the example's window of {window_length} steps into two or more calls",
    )
    converter = _StreamingConverter(graph, target, frames, window_length // frames)
    for node in graph.nodes:
        with prefix_errors(f"{graph.get_node_name(node)} ({node.op}) cannot stream"):
            converter.convert_node(node)
    for index in graph.outputs:
        stream = converter.streams.get(index)
        is_padded = stream is not None and (stream.lag < 0 or stream.tensor_index != index)
        require(not is_padded, f"{graph.names[index]} cannot stream: the output is padded along time")
    return converter.builder.build_graph()
