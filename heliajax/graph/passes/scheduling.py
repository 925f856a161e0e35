"""Orders the nodes of a graph so that few tensors are live at once."""

import heapq
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from heliajax.graph.ir import Graph

# The beam search extends at most about this many partial schedules in all, and each by its earliest ready nodes.
_SEARCH_BUDGET = 2000
_MAX_BEAM_WIDTH = 32
_MAX_BRANCHES = 6

type _Order = tuple[int, "_Order"] | None
"""The index of the last scheduled node, and the order before it."""


class _PartialSchedule(NamedTuple):
    """The first nodes of a schedule. `scheduled` has one bit per node, and `ready` is sorted."""

    peak_bytes: int
    live_bytes: int
    scheduled: int
    ready: tuple[int, ...]
    order: _Order


class _Scheduler:
    """The dependencies and the tensor sizes of a graph, with sets of nodes as bit masks."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.predecessors = [0] * len(graph.nodes)
        self.successors: list[set[int]] = [set() for _ in graph.nodes]
        self.users: defaultdict[int, int] = defaultdict(int)
        self.operands: list[set[int]] = []
        last_writers: dict[int, int] = {}
        for position, node in enumerate(graph.nodes):
            operands = {index for index in node.inputs if index is not None and index not in graph.constants}
            for index in operands & last_writers.keys():
                self.predecessors[position] |= 1 << last_writers[index]
                self.successors[last_writers[index]].add(position)
            # Every access to a variable counts as a write, which keeps the accesses in their order.
            variables = {index for index in operands if graph.tensors[index].variable}
            last_writers |= dict.fromkeys([*node.outputs, *variables], position)
            self.operands.append(operands - variables)
            for index in operands:
                self.users[index] |= 1 << position

    def start_schedule(self) -> _PartialSchedule:
        """Returns the empty schedule."""
        input_bytes = sum(self.graph.tensors[index].nbytes for index in self.graph.inputs)
        ready = tuple(position for position, mask in enumerate(self.predecessors) if not mask)
        return _PartialSchedule(input_bytes, input_bytes, 0, ready, None)

    def append_node(self, schedule: _PartialSchedule, position: int) -> _PartialSchedule:
        """Returns `schedule` followed by the ready node at `position`."""
        graph = self.graph
        outputs = graph.nodes[position].outputs
        scheduled = schedule.scheduled | 1 << position
        busy_bytes = schedule.live_bytes + sum(graph.tensors[index].nbytes for index in outputs)
        dead = [index for index in (*self.operands[position], *outputs) if not self.users[index] & ~scheduled]
        freed_bytes = sum(graph.tensors[index].nbytes for index in dead if index not in graph.outputs)
        unblocked = [other for other in self.successors[position] if not self.predecessors[other] & ~scheduled]
        ready = tuple(sorted([*(other for other in schedule.ready if other != position), *unblocked]))
        peak_bytes = max(schedule.peak_bytes, busy_bytes)
        return _PartialSchedule(peak_bytes, busy_bytes - freed_bytes, scheduled, ready, (position, schedule.order))


def order_for_peak_memory(graph: Graph) -> Graph:
    """Returns `graph` with its nodes in an order that has a lower peak of live bytes, or `graph` if none is found."""
    scheduler = _Scheduler(graph)
    beam_width = min(_SEARCH_BUDGET // (len(graph.nodes) + 1) + 1, _MAX_BEAM_WIDTH)
    original = scheduler.start_schedule()
    beam = [original]
    for original_position in range(len(graph.nodes)):
        original = scheduler.append_node(original, original_position)
        best_by_node_set: dict[int, _PartialSchedule] = {}
        for schedule in beam:
            for position in schedule.ready[:_MAX_BRANCHES]:
                extended = scheduler.append_node(schedule, position)
                if extended.peak_bytes < best_by_node_set.setdefault(extended.scheduled, extended).peak_bytes:
                    best_by_node_set[extended.scheduled] = extended
        beam = heapq.nsmallest(beam_width, best_by_node_set.values(), key=lambda schedule: schedule[:3])
    if beam[0].peak_bytes >= original.peak_bytes:
        return graph
    nodes = []
    order = beam[0].order
    while order:
        position, order = order
        nodes.append(graph.nodes[position])
    return replace(graph, nodes=tuple(reversed(nodes)))
