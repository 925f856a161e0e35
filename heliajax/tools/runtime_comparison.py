"""Finds the layers of a model that each runtime refuses, or computes in another way than a target."""

from collections.abc import Iterator
from typing import Any

from heliajax.device.defects import find_defects
from heliajax.graph import Graph, Node
from heliajax.graph.validation import validate_node
from heliajax.quant import Target
from heliajax.quant.runtimes import CURRENT_RUNTIMES
from heliajax.runtime.layerwise import Layerwise


def find_refusals(graph: Graph, target: Target) -> dict[Node, str]:
    """Returns the error message of each node that `target` cannot run."""
    return {node: message for node in graph.nodes if (message := validate_node(graph, node, target))}


def list_runtime_targets(target: Target) -> Iterator[Target]:
    """Yields `target` for its own runtime, and the default build of each other current runtime on the same core."""
    for runtime in dict.fromkeys([*CURRENT_RUNTIMES, target.runtime]):
        yield target if runtime == target.runtime else target.with_runtime(runtime)


def compare_runtimes(graph: Graph, target: Target, target_refusals: dict[Node, str]) -> dict[str, dict[str, Any]]:
    """Returns, as JSON values by runtime name, whether each runtime runs `graph` and where it departs from `target`.

    Layers are compared by their traced computations, so one that is not listed gives equal outputs for all inputs.
    """
    layers = Layerwise(graph, samples=1)
    entries: dict[str, dict[str, Any]] = {}
    for other in list_runtime_targets(target):
        refusals = target_refusals if other == target else find_refusals(graph, other)
        comparable = [node for node in graph.nodes if node not in refusals and node not in target_refusals]
        differing = [
            node for node in comparable if other != target and not layers.is_same_computation(node, target, other)
        ]
        unfixed = [finding for finding in find_defects(graph, other) if finding.status == "present"]
        entries[other.runtime] = {
            "release": f"{other.record.title} {other.record.release}",
            "rounding": other.rounding,
            "runs": not refusals,
            "refusals": list(refusals.values()),
            "differing_layers": [graph.get_node_name(node) for node in differing],
            "defects": [{"layer": finding.node, "defect": finding.defect} for finding in unfixed],
        }
    return entries
