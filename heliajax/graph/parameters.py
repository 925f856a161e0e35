"""The multipliers, shifts and limits that a layer's kernel is called with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from heliajax.errors import prefix_errors
from heliajax.graph.ir import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from heliajax.ops.activation import compute_activation_limits
from heliajax.quant import QArray, Target
from heliajax.quant.array_types import Array, ArrayLike


@dataclass(frozen=True)
class Parameters:
    """What an operator's `prepare` derives for one layer. All values are NumPy's.

    Attributes:
        multipliers: Each `(multiplier, shift)` by name, as scalars or per channel. ADD has `"input_1"`,
            `"input_2"` and `"output"`.
        limits: `activation_min` and `activation_max`, for an operator that clamps its output.
        constants: The kernel's other derived arguments by name, such as `diff_min` of softmax.
    """

    multipliers: Mapping[str, tuple[ArrayLike, ArrayLike]]
    limits: tuple[int, int] | None
    constants: Mapping[str, Any]


def _make_placeholder(tensor: Tensor | None, target: Target) -> QArray | Array | None:
    """Returns an operand with the shape, type and quantization parameters of `tensor`, without allocating it."""
    if tensor is None:
        return None
    return tensor.holding(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape), target)


def derive_layer_parameters(graph: Graph, node: Node, target: Target) -> Parameters:
    """Returns the parameters of one layer. Nothing is traced, compiled or run."""
    operator = OPERATORS[node.op]
    operands = [_make_placeholder(tensor, target) for tensor in graph.get_operands(node)]
    output_grid = graph.tensors[node.outputs[0]].grid if node.outputs else None
    out = {"out": output_grid} if output_grid else {}
    with prefix_errors(graph.get_node_name(node)), prefix_errors(node.op):
        prepared = operator.derive_parameters(*operands, **out, **node.attributes)
    limits = None
    if operator.category == "requantizing" and output_grid:
        low, high = compute_activation_limits(output_grid, node.attributes.get("activation"), target)
        limits = int(low), int(high)
    multipliers = {name: (stage.multiplier, stage.shift) for name, stage in prepared.requantizers.items()}
    return Parameters(multipliers, limits, prepared.constants)
