"""Makes an integer graph smaller and cheaper without changing an integer.

A file can run on a build other than its target, so a rewrite is kept only if it is no worse on any common build.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from heliajax.device.defects.node_view import iterate_node_views
from heliajax.device.defects.search import match_defects
from heliajax.device.defects.table import DEVICE_CORES
from heliajax.device.pad_folding import fold_pads
from heliajax.formats.tflite.arena import Arena, ArenaModel
from heliajax.formats.tflite.attribute_sharing import share_attribute_tensors
from heliajax.formats.tflite.memory_plan import MEMORY_PLAN_KEY, encode_memory_plan
from heliajax.formats.tflite.writer import encode_graph
from heliajax.graph import Graph, Node
from heliajax.graph.passes.layout import optimize_layouts
from heliajax.graph.passes.scheduling import order_for_peak_memory
from heliajax.graph.passes.simplify import (
    canonicalize_reshapes,
    fold_constants,
    merge_duplicates,
    remove_redundant_nodes,
)
from heliajax.graph.runtime_support import find_refusal
from heliajax.graph.validation import validate_node
from heliajax.quant import Target
from heliajax.quant.runtimes import CURRENT_RUNTIMES, RUNTIMES

_REFERENCE = Target(core="reference")
_COMMON_BUILDS = (Target(), Target(runtime="tflm"), Target(core="m4", runtime="tflm"), _REFERENCE)


class _Candidate(NamedTuple):
    """A graph with an offline plan or `None`, and its arena on each build. The first build is the target."""

    graph: Graph
    offsets: list[int] | None
    arenas: list[Arena]

    @property
    def cost(self) -> tuple[int, bool, int]:
        """The total on the target, then whether a plan takes flash, then the sum over all builds."""
        return self.arenas[0].total_bytes, self.offsets is not None, sum(arena.total_bytes for arena in self.arenas)

    def is_within(self, limit: "_Candidate") -> bool:
        """Returns whether the arena is no larger than that of `limit` on every build."""
        return all(new.total_bytes <= old.total_bytes for new, old in zip(self.arenas, limit.arenas, strict=True))


def _list_builds(target: Target) -> list[Target]:
    return list(dict.fromkeys([target, *_COMMON_BUILDS]))


def _replace_memory_plan(graph: Graph, offsets: Sequence[int] | None) -> Graph:
    metadata = [(key, data) for key, data in graph.metadata if key != MEMORY_PLAN_KEY]
    if offsets is not None:
        metadata.append((MEMORY_PLAN_KEY, encode_memory_plan(offsets)))
    return replace(graph, metadata=tuple(metadata))


def _measure_candidate(graph: Graph, model: ArenaModel, offsets: list[int] | None, target: Target) -> _Candidate:
    return _Candidate(graph, offsets, [model.measure_arena(build, offsets) for build in _list_builds(target)])


def _list_candidates(graph: Graph, target: Target, memory_plan: bool) -> list[_Candidate]:
    """Returns `graph` without an offline plan and, if `memory_plan` is set, with each plan that the search finds."""
    model = ArenaModel(encode_graph(graph), graph)
    plans: list[list[int] | None] = [None]
    if memory_plan:
        # Room for scratch buffers helps the builds that request them, and can cost the others.
        for builds in dict.fromkeys([tuple(_list_builds(target)), (target,), (_REFERENCE,)]):
            if (offsets := model.search_plan(builds)) not in plans:
                plans.append(offsets)
    return [_measure_candidate(graph, model, offsets, target) for offsets in plans]


def _count_problems(graph: Graph, target: Target) -> Counter[str]:
    """Counts the nodes that trigger each defect on any core, and the nodes that each runtime refuses."""
    problems: Counter[str] = Counter()
    runtime_targets = [Target(runtime=name) for name in CURRENT_RUNTIMES]
    for node, view in iterate_node_views(graph, target):
        problems.update(defect.id for defect in match_defects(view, DEVICE_CORES, RUNTIMES.values()))
        problems.update(build.runtime for build in runtime_targets if find_refusal(graph, node, build))
    return problems


def _get_call_key(graph: Graph, node: Node) -> Hashable:
    tensors = [*graph.get_operands(node), *(graph.tensors[index] for index in node.outputs)]
    return node.op, repr(node.attributes), tuple(x and (x.shape, x.dtype, x.constant) for x in tensors)


def _is_safe_rewrite(rewritten: Graph, original: Graph, target: Target) -> bool:
    """Returns whether the device runs every node that `rewritten` changed, and meets no additional problem."""
    known_calls = {_get_call_key(original, node) for node in original.nodes}
    new_nodes = {key: node for node in rewritten.nodes if (key := _get_call_key(rewritten, node)) not in known_calls}
    if any(validate_node(rewritten, node, target) for node in new_nodes.values()):
        return False
    return _count_problems(rewritten, target) <= _count_problems(original, target)


def _remove_shape_signatures(graph: Graph) -> Graph:
    """Marks no axis of an intermediate tensor as dynamic, because the passes assume the declared shapes."""
    interface = {*graph.inputs, *graph.outputs}
    tensors = (x if index in interface else replace(x, shape_signature=None) for index, x in enumerate(graph.tensors))
    return replace(graph, tensors=tuple(tensors))


def _move_layout_changes(graph: Graph) -> Graph:
    """Applies `optimize_layouts`. An output that it copies takes its name back from the tensor that it copies."""
    for node in graph.nodes:
        operand = graph.get_operands(node)[0] if node.op in ("reshape", "transpose") else None
        # The pass treats the result as a view of the operand, which requires the same scale and zero point.
        if operand and operand.grid and not operand.grid.same_as(graph.tensors[node.outputs[0]].grid):
            return graph
    moved = optimize_layouts(graph)
    tensors = list(moved.tensors)
    for original_index, index in zip(graph.outputs, moved.outputs, strict=True):
        original = graph.tensors[original_index]
        if tensors[index].name != original.name:
            for other, tensor in enumerate(tensors):
                if tensor.name == original.name and other not in (*moved.inputs, *moved.outputs):
                    tensors[other] = replace(tensor, name=f"{original.name}/source")
        tensors[index] = replace(tensors[index], name=original.name, shape_signature=original.shape_signature)
    return remove_redundant_nodes(canonicalize_reshapes(replace(moved, tensors=tuple(tensors))))


def _restore_constant_names(graph: Graph, source: Graph) -> Graph:
    """Gives each constant operand the name that it has in the node of the same name in `source`."""
    source_nodes = {(source.get_node_name(node), node.op): node for node in source.nodes}
    tensors = list(graph.tensors)
    for node in graph.nodes:
        source_node = source_nodes.get((graph.get_node_name(node), node.op))
        for index, operand in zip(node.inputs, source.get_operands(source_node) if source_node else (), strict=False):
            if index is not None and tensors[index].constant and operand and operand.constant:
                tensors[index] = replace(tensors[index], name=operand.name)
    return replace(graph, tensors=tuple(tensors))


def _list_rewrites(graph: Graph, target: Target) -> list[Graph]:
    """Returns the safe results of the passes, from the most simplified to the least."""
    stages = [_remove_shape_signatures(graph).remove_dead_code()]
    passes: list[Callable[[Graph], Graph]] = [
        lambda stage: fold_constants(stage, target).remove_dead_code(),
        lambda stage: merge_duplicates(remove_redundant_nodes(canonicalize_reshapes(stage))),
        _move_layout_changes,
        lambda stage: fold_pads(stage, target),
    ]
    for apply_pass in passes:
        rewritten = apply_pass(stages[-1])
        if _is_safe_rewrite(rewritten, stages[-1], target):
            stages.append(rewritten)
    return stages[::-1]


def optimize_graph(graph: Graph, target: Target, *, memory_plan: bool = True, source: Graph | None = None) -> Graph:
    """Simplifies a valid graph, orders its nodes, and adds an offline memory plan if that saves memory.

    Args:
        graph: The graph. The tensors that remain keep their names, but not their indices.
        target: The build whose arena is minimized.
        memory_plan: Whether the result may have an offline memory plan.
        source: The file's graph that `graph` was imported from, whose names the constants keep.

    Returns:
        A graph with the same interface and integers, whose arena is no larger on `target` or on a common build.
    """
    if source is not None:
        graph = _restore_constant_names(graph, source)
    if not memory_plan:
        graph = _replace_memory_plan(graph, None)
    model = ArenaModel(encode_graph(graph), graph)
    baseline = _measure_candidate(graph, model, model.stored_offsets, target)
    for stage in _list_rewrites(_replace_memory_plan(graph, None), target):
        rewritten = share_attribute_tensors(stage, source or graph)
        candidates = _list_candidates(rewritten, target, memory_plan)
        ordered = order_for_peak_memory(rewritten)
        if ordered is not rewritten and _is_safe_rewrite(ordered, rewritten, target):
            candidates += _list_candidates(ordered, target, memory_plan)
        if acceptable := [candidate for candidate in candidates if candidate.is_within(baseline)]:
            best = min(acceptable, key=lambda candidate: candidate.cost)
            return _replace_memory_plan(best.graph, best.offsets)
    return graph


def renew_memory_plan(graph: Graph, target: Target) -> Graph:
    """Replaces the offline memory plan of a graph that was edited. A graph without one is returned as it is."""
    if MEMORY_PLAN_KEY not in dict(graph.metadata):
        return graph
    candidates = _list_candidates(_replace_memory_plan(graph, None), target, memory_plan=True)
    acceptable = [candidate for candidate in candidates if candidate.is_within(candidates[0])]
    return _replace_memory_plan(graph, min(acceptable, key=lambda candidate: candidate.cost).offsets)
