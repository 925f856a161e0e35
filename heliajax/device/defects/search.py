"""Finds the nodes of a graph that trigger a defect."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from heliajax.device.defects.node_view import NodeView, iterate_node_views
from heliajax.device.defects.table import DEFECTS, Defect
from heliajax.graph.ir import Graph
from heliajax.quant import Target
from heliajax.quant.runtimes import Runtime

Status = Literal["present", "fixed", "absent"]


@dataclass(frozen=True)
class Finding:
    """A layer for which the device can give other integers than heliajax.

    Attributes:
        node: The layer's name.
        defect: The defect's id in the table of defects.
        cause: The property of the layer that triggers the defect.
        effect: What the device then does.
        remedy: A description of the rewrite that avoids the defect, or `None` if this layer has none.
        data_dependent: Whether only particular inputs give wrong outputs.
        streamed: Whether only `Model.stream` differs from the device, and a call from the reset state does not.
        compiler_dependent: Whether only particular compilers produce the wrong code.
        status: `"present"` in the release that the target describes, or `"fixed"` if only older releases have the
            defect. Only `repair` reports `"absent"`, for a defect of another runtime that can run the same file.
        fixed_in: The release that fixed the defect, if `status` is `"fixed"`.
    """

    node: str
    defect: str
    cause: str
    effect: str
    remedy: str | None
    data_dependent: bool
    streamed: bool
    compiler_dependent: bool = False
    status: Status = "present"
    fixed_in: str | None = None

    @property
    def repairable(self) -> bool:
        """Whether `repair` can rewrite the layer."""
        return self.remedy is not None

    @property
    def is_certain(self) -> bool:
        """Whether the release that the target describes is wrong on ordinary inputs, with any compiler."""
        return self.status == "present" and not (self.data_dependent or self.compiler_dependent)

    def __str__(self) -> str:
        scope = {"present": "", "fixed": f"; only before {self.fixed_in}", "absent": "; only on other runtimes"}
        return f"{self.node}: {self.cause}: {self.effect} ({self.defect}){scope[self.status]}"


def get_status(defect: Defect, target: Target) -> Status:
    """Returns whether the release that `target` describes has `defect`, or had it, or never had it."""
    if defect.id in target.record.absent_defects:
        return "absent"
    return "fixed" if defect.id in target.record.fixed_defects else "present"


def match_defects(view: NodeView, cores: Collection[str], runtimes: Collection[Runtime]) -> list[Defect]:
    """Returns the defects that a node triggers on any of `cores` in any release of `runtimes`, in table order."""
    return [
        defect
        for defect in DEFECTS
        if view.op in defect.ops
        and not set(defect.cores).isdisjoint(cores)
        and any(defect.id not in runtime.absent_defects for runtime in runtimes)
        and defect.trigger(view)
    ]


def make_finding(node_name: str, view: NodeView, defect: Defect) -> Finding:
    """Returns the report that the node `node_name` triggers `defect`."""
    rewrite = defect.rewrite
    return Finding(
        node=node_name,
        defect=defect.id,
        cause=defect.cause,
        effect=defect.effect,
        remedy=rewrite.description if rewrite and rewrite.apply(view) else None,
        data_dependent=defect.data_dependent,
        streamed=defect.streamed,
        compiler_dependent=defect.compiler_dependent,
        status=get_status(defect, view.target),
        fixed_in=view.target.record.fixed_defects.get(defect.id),
    )


def find_defects(graph: Graph, target: Target) -> list[Finding]:
    """Returns every defect that `graph` triggers on the core of `target` in any release of its runtime."""
    return [
        make_finding(graph.get_node_name(node), view, defect)
        for node, view in iterate_node_views(graph, target)
        for defect in match_defects(view, [target.core], [target.record])
    ]
