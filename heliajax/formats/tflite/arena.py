"""The tensor arena that TFLite Micro and heliaRT need for a `.tflite` file, and the search for a smaller one."""

from collections.abc import Sequence
from dataclasses import dataclass

from heliajax.device.arena_planner import ALIGNMENT, ONLINE, Buffer, align_size, compute_planned_bytes, search_offsets
from heliajax.device.arena_requests import Requests, get_struct_bytes, list_requests
from heliajax.device.defects.node_view import iterate_node_views
from heliajax.formats.tflite.memory_plan import (
    MEMORY_PLAN_KEY,
    UNUSED_STEP,
    Schedule,
    compute_tensor_bytes,
    decode_memory_plan,
    merge_in_place_buffers,
    read_schedule,
)
from heliajax.formats.tflite.schema import decode_text, schema, to_list
from heliajax.formats.tflite.tensor_reader import get_buffer
from heliajax.graph import Graph
from heliajax.quant import Target

# The sizes in bytes of the interpreter's structs on a 32-bit device.
_ALLOCATOR_BYTES = 124
_BYTES_PER_SUBGRAPH = 8
_BYTES_PER_TENSOR = 12
_BYTES_PER_OPERATOR = 32
_POINTER_BYTES = 4
_FULL_TENSOR_BYTES = 32
_QUANTIZATION_BYTES = 16
# These exist only during `AllocateTensors()`, in the memory that later holds the planned buffers.
_SCRATCH_REQUEST_BYTES = 12
_SPARE_SCRATCH_REQUESTS = 12
_ALLOCATION_INFO_BYTES = 24
_PLANNER_BYTES_PER_BUFFER = 40
# A kernel's Prepare step builds full tensors for its operands, at most this many times.
_PREPARE_COPIES = 3


@dataclass(frozen=True)
class Arena:
    """The use of the tensor arena, in bytes.

    Attributes:
        planned_bytes: The activations and the kernels' scratch buffers.
        persistent_bytes: The interpreter's structs, the kernels' tables and the variables.
        total_bytes: Their sum, which bounds `arena_used_bytes()`.
        required_bytes: The size of an aligned arena in which `AllocateTensors()` succeeds. It exceeds `total_bytes`
            if the temporary structs of that call are larger than `planned_bytes`.
    """

    planned_bytes: int
    persistent_bytes: int
    total_bytes: int
    required_bytes: int


def _compute_full_tensor_bytes(tensor: schema.TensorT) -> int:
    """Returns the size of a `TfLiteTensor` with its zero points."""
    scales = None if tensor.quantization is None else tensor.quantization.scale
    return _FULL_TENSOR_BYTES + (0 if scales is None else _QUANTIZATION_BYTES + 4 * len(scales))


class ArenaModel:
    """Computes the arena of one file for any target and any offline plan.

    Args:
        data: The contents of a valid `.tflite` file.
        graph: The graph that `data` was read from or written from.

    Attributes:
        schedule: The operators and the lifetimes of the tensors.
        stored_offsets: The offline plan in the file, or `None`.
    """

    def __init__(self, data: bytes, graph: Graph) -> None:
        model = schema.ModelT.InitFromPackedBuf(data)
        self.schedule: Schedule = read_schedule(model)
        self.stored_offsets: list[int] | None = None
        for entry in to_list(model.metadata):
            if decode_text(entry.name) == MEMORY_PLAN_KEY:
                self.stored_offsets = decode_memory_plan(bytes(get_buffer(model, entry.buffer)), self.schedule)
        self._graph = graph
        self._requests: dict[Target, list[Requests]] = {}

    def _list_step_requests(self, target: Target) -> list[Requests]:
        if target not in self._requests:
            views = iterate_node_views(self._graph, target)
            by_output = {node.outputs[0]: list_requests(view) for node, view in views}
            first_outputs = (step.outputs[0] if step.outputs else -1 for step in self.schedule.steps)
            self._requests[target] = [by_output.get(index, Requests()) for index in first_outputs]
        return self._requests[target]

    def _list_scratch_buffers(self, target: Target) -> list[Buffer]:
        numbered_requests = enumerate(self._list_step_requests(target), start=1)
        return [Buffer(align_size(size), step, step) for step, sizes in numbered_requests for size in sizes.scratch]

    def _compute_persistent_bytes(self, target: Target) -> int:
        schedule = self.schedule
        size = _ALLOCATOR_BYTES + _BYTES_PER_SUBGRAPH * schedule.subgraph_count
        size += _BYTES_PER_TENSOR * len(schedule.tensors)
        size += sum(_BYTES_PER_OPERATOR + get_struct_bytes(step.builtin, target) for step in schedule.steps)
        aligned_sizes = [size, _POINTER_BYTES * len(self._list_scratch_buffers(target))]
        for requests in self._list_step_requests(target):
            aligned_sizes += requests.persistent
        aligned_sizes += [self._graph.tensors[index].nbytes for index in self._graph.variables]
        cleared_states = {index for step in schedule.steps for index in step.outputs} - set(self._graph.variables)
        tensors = (schedule.tensors[index] for index in cleared_states)
        aligned_sizes += [compute_tensor_bytes(tensor) for tensor in tensors if tensor.isVariable]
        for indices in (schedule.inputs, schedule.outputs):
            aligned_sizes.append(_POINTER_BYTES * len(indices))
            aligned_sizes.append(sum(_compute_full_tensor_bytes(schedule.tensors[index]) for index in indices))
        return sum(map(align_size, aligned_sizes))

    def _compute_startup_bytes(self, target: Target) -> int:
        """Returns an upper bound on the temporary memory of `AllocateTensors()`."""
        schedule = self.schedule
        scratch_count = len(self._list_scratch_buffers(target))
        planner_bytes = _POINTER_BYTES * schedule.subgraph_count + 2 * ALIGNMENT
        planner_bytes += _ALLOCATION_INFO_BYTES * (len(schedule.tensors) + scratch_count)
        planner_bytes += _PLANNER_BYTES_PER_BUFFER * (len(schedule.buffers) + scratch_count)
        tensor_sizes = list(map(_compute_full_tensor_bytes, schedule.tensors))
        operand_sizes = [sum(tensor_sizes[index] for index in step.inputs + step.outputs) for step in schedule.steps]
        request_bytes = _SCRATCH_REQUEST_BYTES * (scratch_count + _SPARE_SCRATCH_REQUESTS)
        return align_size(request_bytes + max(planner_bytes, _PREPARE_COPIES * max(operand_sizes, default=0)))

    def compute_planned_bytes(self, target: Target, offsets: Sequence[int] | None) -> int:
        """Returns the size of the activations and scratch buffers under the offline plan `offsets`, or under none."""
        buffers = self.schedule.buffers
        fixed_offsets = [max(offsets[index], ONLINE) for index in buffers] if offsets else []
        return compute_planned_bytes([*buffers.values(), *self._list_scratch_buffers(target)], fixed_offsets)

    def measure_arena(self, target: Target, offsets: Sequence[int] | None) -> Arena:
        """Returns the arena on `target` under the offline plan `offsets`, or under none."""
        planned = self.compute_planned_bytes(target, offsets)
        persistent = self._compute_persistent_bytes(target)
        required = persistent + max(planned, self._compute_startup_bytes(target))
        return Arena(planned, persistent, planned + persistent, required)

    def search_plan(self, targets: Sequence[Target]) -> list[int]:
        """Returns an offset for each tensor, with room at each step for the scratch buffers of any of `targets`."""
        merged, owners = merge_in_place_buffers(self.schedule)
        used = {index: buffer for index, buffer in merged.items() if buffer.first_step != UNUSED_STEP}
        scratch = []
        for step, requests in enumerate(zip(*map(self._list_step_requests, targets), strict=True), start=1):
            if size := max(sum(map(align_size, sizes.scratch)) for sizes in requests):
                scratch.append(Buffer(size, step, step))
        offset_by_owner = dict(zip(used, search_offsets([*used.values(), *scratch]), strict=False))
        return [offset_by_owner.get(owners.get(index, -1), ONLINE) for index in range(len(self.schedule.tensors))]


def estimate_arena(data: bytes, graph: Graph, target: Target) -> Arena:
    """Returns the arena of the file `data`, whose graph is `graph`. For heliaAOT, which has none, it is heliaRT's."""
    model = ArenaModel(data, graph)
    return model.measure_arena(target, model.stored_offsets)
