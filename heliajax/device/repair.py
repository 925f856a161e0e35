"""Rewrites a graph so that it gives the same integers and triggers no defect on any core, in any release."""

import warnings
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace

from heliajax.device.defects.node_view import NodeView, iterate_node_views
from heliajax.device.defects.search import Finding, make_finding, match_defects
from heliajax.device.defects.table import DEVICE_CORES, Defect
from heliajax.errors import DefectWarning, HeliajaxError
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.ir import Graph, Node
from heliajax.graph.value import ABSENT, Value, make_data_movement, sort_topologically
from heliajax.quant import Target
from heliajax.quant.runtimes import RUNTIMES

# What the author of a module can do about each defect that has no rewrite.
_MANUAL_WORKAROUNDS = {
    **dict.fromkeys(["P7", "P9"], "use heliajax.nn.softmax, or end the model at the logits"),
    "R16": "multiply by the reciprocal, or twice by rsqrt of a positive divisor",
}


def _match_relevant_defects(view: NodeView) -> list[Defect]:
    """Returns the defects that a node triggers on any device core, in any runtime that its file is meant for.

    A file for one interpreter is meant for all of them. The compiler has other arithmetic, which the rewrites for
    the interpreters' defects do not all preserve.
    """
    runtimes = [runtime for runtime in RUNTIMES.values() if runtime.is_compiler == view.target.record.is_compiler]
    return match_defects(view, DEVICE_CORES, runtimes)


def _find_replacement(view: NodeView) -> Value | None:
    """Returns the result of the first rewrite that applies to a node."""
    for defect in _match_relevant_defects(view):
        if defect.rewrite and (replacement := defect.rewrite.apply(view)):
            return replacement
    return None


def _expand_node(view: NodeView) -> list[NodeView] | None:
    """Rewrites `view.output` in place, and returns the nodes that now compute it in execution order.

    A rewrite can trigger another defect, so its nodes are expanded in turn. Returns `None` if no rewrite applies.
    """
    replacement = _find_replacement(view)
    if replacement is None:
        return None
    output = view.output
    existing_values = set(sort_topologically(output.args))
    if replacement in existing_values:
        # The output tensor must still be written.
        replacement = make_data_movement("reshape", [replacement], output.shape, shape=output.shape)
    output.op, output.args, output.attributes = replacement.op, replacement.args, replacement.attributes

    expanded = []
    for value in sort_topologically([output]):
        if value.args and value not in existing_values:
            new_view = replace(view, output=value)
            expanded += _expand_node(new_view) or [new_view]
    return expanded


def _find_unused_constants(graph: Graph, replacements: Mapping[Node, list[NodeView]]) -> list[int]:
    """Returns the indices of the constants that the replaced nodes read and that the repaired graph does not."""
    used: set[int | None] = set(graph.outputs)
    for node in graph.nodes:
        if node in replacements:
            used.update(operand.tensor_index for view in replacements[node] for operand in view.inputs)
        else:
            used.update(node.inputs)
    replaced_inputs = {index for node in replacements for index in node.inputs}
    return [index for index in graph.constants if index in replaced_inputs and index not in used]


def _build_repaired_graph(graph: Graph, replacements: Mapping[Node, list[NodeView]]) -> Graph:
    """Returns `graph` with nodes replaced. A rewritten constant takes its original's index if that is now unused."""
    builder = GraphBuilder(graph, duplicate_suffix="index")
    unused_constants: defaultdict[str, deque[int]] = defaultdict(deque)
    for index in _find_unused_constants(graph, replacements):
        unused_constants[graph.tensors[index].name].append(index)

    def assign_tensor(value: Value, new_name: str) -> int:
        if value.tensor_index is None:
            if value.constant and unused_constants[value.name]:
                value.tensor_index = unused_constants[value.name].popleft()
                builder.tensors[value.tensor_index] = value.to_tensor(value.name)
            else:
                value.tensor_index = builder.add_tensor(value.to_tensor(new_name))
        return value.tensor_index

    for node in graph.nodes:
        if node not in replacements:
            builder.nodes.append(node)
            continue
        name = graph.get_node_name(node)
        for view in replacements[node]:
            inputs = tuple(None if x is ABSENT else assign_tensor(x, f"{name}/constant") for x in view.inputs)
            output = assign_tensor(view.output, f"{name}/{view.op}")
            builder.nodes.append(Node(view.op, inputs, (output,), view.attributes))
    return builder.build_graph()


def _list_findings(node_name: str, views: list[NodeView]) -> list[Finding]:
    """Returns one finding for each defect that any of `views` triggers on any device core."""
    findings_by_id = {
        defect.id: make_finding(node_name, view, defect) for view in views for defect in _match_relevant_defects(view)
    }
    return list(findings_by_id.values())


def repair_graph(graph: Graph, target: Target) -> tuple[Graph, list[Finding], list[Finding]]:
    """Rewrites every node that triggers a defect on any device core, whichever core `target` names.

    Fixed defects count too, so the result does not depend on the release of the runtime.

    Inputs, outputs and computed tensors keep their names and indices. New tensors are named after their node.

    Returns:
        A graph that gives the same integers under `target`, the findings that were repaired, and those that remain.
    """
    replacements: dict[Node, list[NodeView]] = {}
    repaired_findings: list[Finding] = []
    unresolved_findings: list[Finding] = []
    for node, view in iterate_node_views(graph, target):
        name = graph.get_node_name(node)
        original = remaining = _list_findings(name, [view])
        if original and (new_views := _expand_node(view)):
            replacements[node] = new_views
            remaining = _list_findings(name, new_views)
        remaining_ids = {finding.defect for finding in remaining}
        repaired_findings += [finding for finding in original if finding.defect not in remaining_ids]
        unresolved_findings += remaining
    if replacements:
        graph = _build_repaired_graph(graph, replacements)
    return graph, repaired_findings, unresolved_findings


def warn_about_defects(defect_findings: list[Finding], subject: str, stacklevel: int) -> None:
    """Issues one `DefectWarning` that lists `defect_findings`, if any. `stacklevel` counts from the caller."""
    if not defect_findings:
        return
    is_fixed = all(finding.status == "fixed" for finding in defect_findings)
    culprit = "older releases of the runtime" if is_fixed else "the device library"
    lines = [f"{subject}: {culprit} can give other integers than heliajax:", *map(str, defect_findings)]
    repairable_ids = dict.fromkeys(finding.defect for finding in defect_findings if finding.repairable)
    if repairable_ids:
        lines.append(f"heliajax.repair avoids {', '.join(repairable_ids)} and keeps the integers")
    warnings.warn("\n  ".join(lines), DefectWarning, stacklevel=stacklevel + 1)


def _format_with_workaround(finding: Finding) -> str:
    workaround = _MANUAL_WORKAROUNDS.get(finding.defect)
    return f"{finding}; {workaround}" if workaround else str(finding)


def repair_converted_graph(graph: Graph, target: Target) -> Graph:
    """Returns the repaired graph of a module that is being converted.

    The reference kernels do not use the device library, so for that core an unresolved defect is only a warning.

    Raises:
        HeliajaxError: A node triggers a defect that has no rewrite, and the core of `target` is a device core.
    """
    graph, _, unresolved = repair_graph(graph, target)
    # A defect of carried state does not affect a call, which starts from the reset state.
    unresolved = [finding for finding in unresolved if not finding.streamed]
    if unresolved and target.core != "reference":
        headline = (
            "a release of the device library can be wrong on these layers; change them, or use"
            ' Target(core="reference") to keep them as they are:'
        )
        raise HeliajaxError("\n  ".join([headline, *map(_format_with_workaround, unresolved)]))
    warn_about_defects(unresolved, "the converted model", stacklevel=3)
    return graph
