"""Lists the firmware builds that differ from a target."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

from heliajax.device.defects.node_view import iterate_node_views
from heliajax.device.dispatch import get_node_kernel
from heliajax.graph import Graph, Node
from heliajax.graph.runtime_support import find_refusal
from heliajax.ops import OPERATORS
from heliajax.quant import Target
from heliajax.quant.runtimes import RUNTIMES, Multipliers, Rounding
from heliajax.quant.target import Core

_FLAGS = "CMSIS_NN_USE_SINGLE_ROUNDING", "TFLITE_SINGLE_ROUNDING"
# Keyed by the rounding of the device library's kernels and of TFLite Micro's own. Each has its own compiler flag.
_ROUNDING_DESCRIPTIONS: dict[tuple[Rounding, Rounding], str] = {
    ("double", "double"): "double rounding",
    ("single", "single"): "single rounding",
    ("single", "double"): "single rounding in the device library alone ({} without {})".format(*_FLAGS),
    ("double", "single"): "single rounding in TFLite Micro's own kernels alone ({1} without {0})".format(*_FLAGS),
}
_CORE_DESCRIPTIONS = {
    "m55": "the Helium kernels (core m55)",
    "m4": "the DSP kernels (core m4)",
    "portable": "the plain C kernels (core portable)",
    "reference": "TFLite Micro's reference kernels (core reference)",
}
_MULTIPLIER_DESCRIPTIONS = {
    "float64": "float64 multipliers (heliaRT from 2.5.0, TFLite Micro from mid-October 2026)",
    "float32": "float32 multipliers (heliaRT before 2.5.0, TFLite Micro before mid-October 2026)",
}


@dataclass(frozen=True)
class Variant:
    """A firmware build that differs from a base target.

    Attributes:
        changes: A description of each difference.
        target: The target of the device library's kernels.
        fallback: The target of TFLite Micro's own kernels. It differs from `target` if only one rounding flag is set.
    """

    changes: tuple[str, ...]
    target: Target
    fallback: Target

    def __str__(self) -> str:
        return " and ".join(self.changes)

    def as_json(self) -> dict[str, Any]:
        """Returns the description, and the `Target` if one describes the whole build."""
        return {"build": str(self), "target": asdict(self.target) if self.target == self.fallback else None}

    def assign_targets(self, graph: Graph) -> dict[Node, Target]:
        """Returns the target of each layer."""
        if self.target == self.fallback:
            return dict.fromkeys(graph.nodes, self.target)
        layers = iterate_node_views(graph, self.target)
        library_nodes = {node for node, layer in layers if get_node_kernel(layer).kernel.startswith("arm_")}
        return {node: self.target if node in library_nodes else self.fallback for node in graph.nodes}


def _list_other_builds(base: Target) -> Iterator[Variant]:
    """Yields the other builds of the runtime of `base`, and TFLite Micro's reference kernels."""
    combinations = itertools.product(get_args(Core), get_args(Multipliers), _ROUNDING_DESCRIPTIONS)
    for core, multipliers, (library_rounding, fallback_rounding) in combinations:
        if core == "reference" and library_rounding != fallback_rounding:
            continue
        changes = []
        if {library_rounding, fallback_rounding} != {base.rounding}:
            changes.append(_ROUNDING_DESCRIPTIONS[library_rounding, fallback_rounding])
        if core != base.core:
            changes.append(_CORE_DESCRIPTIONS[core])
        if multipliers != base.multipliers:
            changes.append(_MULTIPLIER_DESCRIPTIONS[multipliers])
        if changes:
            has_core = core != "reference" or base.record.library == "cmsis_nn"
            runtime = base.runtime if has_core else Target(core=core).runtime
            target = Target(library_rounding, core, multipliers, runtime)
            yield Variant(tuple(changes), target, replace(target, rounding=fallback_rounding))


def _list_other_runtimes(base: Target) -> Iterator[Variant]:
    """Yields the builds of the other runtimes for the core of `base`. A runtime's own defaults count as no change."""
    for runtime, rounding, multipliers in itertools.product(RUNTIMES, get_args(Rounding), get_args(Multipliers)):
        if runtime == base.runtime:
            continue
        default_build = base.with_runtime(runtime)
        changes = [f"{default_build.record.title} (runtime {runtime})"]
        if rounding != default_build.rounding:
            changes.append(_ROUNDING_DESCRIPTIONS[rounding, rounding])
        if multipliers != default_build.multipliers:
            changes.append(_MULTIPLIER_DESCRIPTIONS[multipliers])
        target = replace(default_build, rounding=rounding, multipliers=multipliers)
        yield Variant(tuple(changes), target, target)


def list_variants(base: Target, graph: Graph, *, includes_runtimes: bool = False) -> list[Variant]:
    """Returns every build other than `base` that accepts `graph`, those with the fewest changes first."""

    def accepts_graph(variant: Variant) -> bool:
        if variant.target.runtime == base.runtime:
            return True
        return not any(find_refusal(graph, node, variant.target) for node in graph.nodes if node.op in OPERATORS)

    def compute_distance(variant: Variant) -> tuple[int, bool, bool]:
        return len(variant.changes), variant.target != variant.fallback, variant.target.core != base.core

    variants = [*_list_other_builds(base), *(_list_other_runtimes(base) if includes_runtimes else ())]
    return sorted(filter(accepts_graph, variants), key=compute_distance)
