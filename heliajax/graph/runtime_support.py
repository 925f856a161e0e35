"""Checks a node against the operators and types that the target's runtime accepts."""

from heliajax.graph.ir import Graph, Node
from heliajax.ops import OPERATORS
from heliajax.quant import Grid, Target
from heliajax.quant.runtimes import CURRENT_RUNTIMES


def find_refusal(graph: Graph, node: Node, target: Target) -> str | None:
    """Returns why the runtime of `target` refuses `node`, or `None`. The message names the runtimes that accept it.

    Only the runtime's record is read. `validate_node` also checks the shapes and the scales.
    """
    reason = _find_reason(graph, node, target)
    if reason is None:
        return None
    accepting = [name for name in CURRENT_RUNTIMES if not _find_reason(graph, node, target.with_runtime(name))]
    advice = f"; it runs with runtime {' or '.join(map(repr, accepting))}" if accepting else ""
    return f"{target.record.title} {reason}{advice}"


def _find_reason(graph: Graph, node: Node, target: Target) -> str | None:
    """Returns the predicate of a sentence whose subject is the runtime."""
    support = target.record.operators
    operator = OPERATORS[node.op]
    if node.op in support.missing:
        return "has no kernel for this operator"
    operands = graph.get_operands(node)
    data = operands[operator.data_operand] if len(operands) > operator.data_operand else None
    if data is None:
        return None
    is_missing_int16 = data.dtype.name == "int16" and "int16" not in operator.get_dtypes(target)
    if is_missing_int16 or data.dtype.name in support.missing_dtypes.get(node.op, ()):
        return f"has no {data.dtype} kernel for this operator"

    tensors = [*filter(None, operands), *(graph.tensors[index] for index in node.outputs)]
    all_qparams: list[Grid] = [tensor.grid for tensor in tensors if tensor.grid]
    if not support.has_int4 and any(qparams.bits == 4 for qparams in all_qparams):
        return "has no kernel for int4 weights"
    rank = max(len(tensor.shape) for tensor in tensors)
    if node.op in support.max_rank_4 and rank > 4:
        return f"takes at most 4 axes in this operator, but a tensor has {rank}"
    if node.op in support.same_qparams and not all(qparams.same_as(all_qparams[0]) for qparams in all_qparams):
        return "requires one scale and zero point for the inputs and outputs of this operator"
    output = tensors[-1]
    changes_width = node.op == "requantize" and data.dtype.itemsize != output.dtype.itemsize
    if changes_width and not support.requantizes_between_widths:
        return f"cannot requantize {data.dtype} to {output.dtype}"
    has_asymmetric_state = any(tensor.variable and tensor.grid and tensor.grid.zero_point.any() for tensor in tensors)
    if node.op == "svdf" and has_asymmetric_state and not support.has_asymmetric_svdf_state:
        return "requires a zero point of 0 for the state"
    return None
