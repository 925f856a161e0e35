"""The layers of an imported network, one for each node of its graph.

A layer is called with the node's computed operands (`None` for constant and absent ones) and the `sample_count` of
`heliajax.nn.importing.sample_axis`. It returns the node's outputs, then the new value of each variable.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax import ops
from heliajax.errors import require
from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.interpreter import get_written_indices
from heliajax.nn.importing.constants import FloatConstant, StoredConstant
from heliajax.nn.importing.nodes import dequantize_constant, is_weight, joins_operands
from heliajax.nn.importing.sample_axis import Operand, apply_to_merged_batch, map_samples
from heliajax.nn.layer import Layer, use_layer_name
from heliajax.nn.masking import compute_masked_softmax, saturate_masked
from heliajax.nn.probabilities import log_softmax, softmax
from heliajax.nn.ranges import Range
from heliajax.nn.weighted import Weighted
from heliajax.ops import OPERATORS
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.array_types import Array

type Operands = Sequence[Operand | None]

# These functions of `heliajax.nn` compose what the device lacks, or avoid its operators' limits and defects.
_COMPOSED_FUNCTIONS: dict[str, Callable[..., QArray]] = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "masked_softmax": compute_masked_softmax,
    "mask": saturate_masked,
}

# An initial range weighs as much as this many batches, so that the first batch does not replace it.
_INITIAL_BATCH_COUNT = 10


def create_range(low: float, high: float, *, frozen: bool) -> Range:
    """Returns a range that covers `[low, high]` until data updates it."""
    output_range = Range()
    output_range.bounds[...] = jnp.array([low, high], np.float32)
    output_range.count[...] = jnp.int32(_INITIAL_BATCH_COUNT)
    output_range.frozen = frozen
    return output_range


def _merge_operands(computed: Operands, constants: Operands) -> list[Operand | None]:
    return [constant if x is None else x for x, constant in zip(computed, constants, strict=True)]


def _reshape_to_declared(y: Operand, tensor: Tensor, sample_count: int | None) -> Operand:
    """Gives `y` the shape of `tensor`, which a file may declare with more or fewer axes of length 1."""
    shape = tensor.shape if sample_count is None else (sample_count, *tensor.shape)
    return y if y.shape == shape else ops.reshape(y, shape=shape)


class FixedScaleLayer(Layer):
    """A layer of a quantized model that keeps the model's scales. `constants` has an entry for each operand."""

    def __init__(self, graph: Graph, node: Node, constants: Sequence[StoredConstant | None], target: Target) -> None:
        self.name = graph.get_node_name(node)
        self.node = node
        self.target = target
        self.written_tensors = nnx.static(tuple(graph.tensors[index] for index in get_written_indices(node)))
        self.constants = nnx.List(constants)

    @use_layer_name
    def __call__(self, operands: Operands, sample_count: int | None) -> list[Operand]:
        attributes = dict(self.node.attributes)
        if self.node.op == "quantize":
            attributes["target"] = self.target
        output_grids = tuple(tensor.grid for tensor in self.written_tensors[: len(self.node.outputs)])
        if any(output_grids):
            attributes["out"] = output_grids[0] if len(output_grids) == 1 else output_grids
        constants = [None if constant is None else constant() for constant in self.constants]
        operator = getattr(ops, self.node.op)

        def apply_to_sample(*sample: Operand | None) -> Sequence[Operand]:
            results = operator(*_merge_operands(sample, constants), **attributes)
            return results if isinstance(results, tuple | list) else [results]

        x = operands[0]
        if sample_count and isinstance(x, QArray) and self._can_merge_samples(x, operands[1:]):
            attributes.pop("joint_batch", None)
            y = apply_to_merged_batch(lambda batch: operator(batch, *constants[1:], **attributes), x, sample_count)
            results: list[Operand] = [y]
        else:
            results = map_samples(apply_to_sample, operands, sample_count)
        pairs = zip(results, self.written_tensors, strict=True)
        return [_reshape_to_declared(result, tensor, sample_count) for result, tensor in pairs]

    def _can_merge_samples(self, x: QArray, computed_weights: Operands) -> bool:
        """Returns whether the result is the same whichever rows of `x[sample, batch, ...]` share an invocation."""
        if (
            self.node.op not in WEIGHTED_OPERATORS
            or x.ndim < 3
            or any(weight is not None for weight in computed_weights)
        ):
            return False
        return x.shape[1] == 1 or not self.node.attributes.get("joint_batch", False)


class ObservedLayer(Layer):
    """A layer without a kernel. Its output scale comes from its `range`, or else from its input or the device."""

    def __init__(self, graph: Graph, node: Node, output_range: Range | None, bits: int) -> None:
        self.name = graph.get_node_name(node)
        self.node = node
        self.bits = bits
        self.joins_operands = joins_operands(graph, node)
        self.output = graph.tensors[node.outputs[0]]
        self.range = nnx.data(output_range)
        self.constants = nnx.List([_wrap_constant(node.op, tensor) for tensor in graph.get_operands(node)])

    @use_layer_name
    def __call__(self, operands: Operands, sample_count: int | None) -> list[Operand]:
        first = next(x for x in operands if isinstance(x, QArray))
        if self.range is None:
            y = self._apply_without_range(operands, first, sample_count)
        else:
            y = self._apply_with_range(self.range, operands, first, sample_count)
        return [_reshape_to_declared(y, self.output, sample_count)]

    def _quantize_constants(self, like: QArray, grid_or_bits: Grid | int) -> Operands:
        return [None if constant is None else constant(like, grid_or_bits) for constant in self.constants]

    def _apply_without_range(self, operands: Operands, first: QArray, sample_count: int | None) -> Operand:
        function: Any = _COMPOSED_FUNCTIONS.get(self.node.op) or getattr(ops, self.node.op)
        constants = self._quantize_constants(first, first.grid)

        def apply_to_sample(*sample: Operand | None) -> list[Operand]:
            return [function(*_merge_operands(sample, constants), **self.node.attributes)]

        return map_samples(apply_to_sample, operands, sample_count)[0]

    def _apply_with_range(
        self, output_range: Range, operands: Operands, first: QArray, sample_count: int | None
    ) -> Operand:
        """Calls `Range.apply` on each sample, because the node's attributes and limits refer to one invocation."""
        operator = getattr(ops, self.node.op)
        constants = self._quantize_constants(first, 8 if self.node.op == "prelu" else first.bits)

        @functools.wraps(operator)
        def join_at_output_scale(*merged: Operand | None, out: Grid, **attributes: Any) -> QArray:
            with jax.named_scope("operand"):
                pairs = zip(merged, operands, strict=True)
                requantized = [
                    ops.requantize(x, out=out) if isinstance(x, QArray) and computed is not None else None
                    for x, computed in pairs
                ]
            joined = _merge_operands(requantized, self._quantize_constants(first, out))
            return operator(*joined, out=out, **attributes)

        def apply_to_sample(*sample: Operand | None) -> list[Operand]:
            function = join_at_output_scale if self.joins_operands else operator
            merged = _merge_operands(sample, constants)
            return [output_range.apply(function, *merged, bits=self.bits, **self.node.attributes)]

        if output_range.tracking:
            # `vmap` cannot mutate the range, so it observes all samples first, and a frozen copy is applied.
            output_range.observe(self._compute_float_results(operands, constants, sample_count))
            output_range = nnx.clone(output_range)
            output_range.frozen = True
        return map_samples(apply_to_sample, operands, sample_count)[0]

    def _compute_float_results(self, operands: Operands, constants: Operands, sample_count: int | None) -> Array:
        float_function = OPERATORS[self.node.op].real
        assert float_function is not None

        def apply_to_sample(*sample: Operand | None) -> list[Operand]:
            float_operands = [x.real if isinstance(x, QArray) else x for x in _merge_operands(sample, constants)]
            return [float_function(*float_operands, **self.node.attributes)]

        (results,) = map_samples(apply_to_sample, operands, sample_count)
        assert not isinstance(results, QArray)
        return results


def _wrap_constant(op: str, tensor: Tensor | None) -> StoredConstant | FloatConstant | None:
    """Returns the module for an operand of an `ObservedLayer`, or `None` if the operand is not constant."""
    if tensor is None or not tensor.constant:
        return None
    if tensor.grid is None and tensor.dtype.kind != "f":
        return StoredConstant(tensor, trainable=False)
    return FloatConstant(dequantize_constant(tensor), is_weight(op, tensor))


class WeightedLayer(Weighted):
    """A convolution or fully connected layer with float weights, quantized as in a hand-written layer.

    The `kernel` is the device's filter with its output channels moved to the last axis.
    """

    def __init__(self, graph: Graph, node: Node, output_range: Range, weight_bits: int, trainable: bool = True) -> None:
        filter, *biases = (dequantize_constant(tensor) for tensor in graph.get_operands(node)[1:3] if tensor)
        kernel = np.moveaxis(filter, WEIGHTED_OPERATORS[node.op].channel_axis, -1)
        super().__init__(
            kernel.shape,
            use_bias=bool(biases),
            batch_norm=False,
            activation=node.attributes.get("activation"),
            weight_bits=weight_bits,
            range=output_range,
            kernel_init=lambda *_: jnp.asarray(kernel),
            bias_init=lambda *_: jnp.asarray(biases[0]),
            rngs=nnx.Rngs(0),
        )
        self.name = graph.get_node_name(node)
        self.node = node
        self.output = graph.tensors[node.outputs[0]]
        if not trainable:
            self.kernel = nnx.Variable(self.kernel[...])
            self.bias = nnx.data(None) if self.bias is None else nnx.Variable(self.bias[...])

    @use_layer_name
    def __call__(self, operands: Operands, sample_count: int | None) -> list[Operand]:
        op = self.node.op
        x = operands[0]
        assert isinstance(x, QArray)
        weights = jnp.moveaxis(self._transform_kernel(), -1, WEIGHTED_OPERATORS[op].channel_axis)
        geometry: dict[str, Any] = {"keepdims": True} if op == "fully_connected" else {}
        geometry.update(self.node.attributes)
        for name in ("activation", "int32_bias", "joint_batch"):
            geometry.pop(name, None)

        def apply_to_batch(batch: QArray, **options: bool) -> QArray:
            return self.apply_operator(op, batch, weights, **geometry, **options)

        # The int4 convolution's result depends on which images share an invocation.
        if op == "conv_2d" and self.weight_bits == 4 and self.output.shape[0] > 1:
            message = "the layer runs several images in one call with 4-bit weights; freeze its range"
            require(not self.range.tracking, message)
            (y,) = map_samples(lambda batch: [apply_to_batch(batch, joint_batch=True)], [x], sample_count)
        else:
            if sample_count is not None and x.ndim <= 2:
                x = x.reshape(sample_count, 1, -1)
            y = apply_to_merged_batch(apply_to_batch, x, sample_count)
        return [_reshape_to_declared(y, self.output, sample_count)]
