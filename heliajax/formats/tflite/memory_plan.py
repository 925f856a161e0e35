"""The lifetimes of the tensors of a `.tflite` file, and the offline memory plan in its metadata.

Tensors are numbered through all subgraphs, as the plan numbers them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from heliajax.device.arena_planner import ALIGNMENT, ONLINE, Buffer, align_size, has_overlap
from heliajax.formats.tflite.schema import DTYPES, TYPE_NAMES, get_builtin_name, get_entry, schema, to_list

MEMORY_PLAN_KEY = "OfflineMemoryAllocation"

UNUSED_STEP = -1
"""The first and last step of a tensor that no operator uses. TFLite Micro still allocates it."""

_HEADER_WORDS = 3

# In every runtime and on every core, these kernels read an element of an operand that has the output's shape only
# before they write the output element of the same index.
_IN_PLACE_BUILTINS = frozenset(
    {"ADD", "SUB", "MUL", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH", "LOGISTIC", "TANH", "QUANTIZE"}
)


class Step(NamedTuple):
    """One operator of the file, with the indices of the tensors that it reads and writes."""

    builtin: str
    inputs: list[int]
    outputs: list[int]


class Schedule(NamedTuple):
    """What TFLite Micro's planner sees of a file.

    Attributes:
        tensors: The tensors of all subgraphs.
        steps: The operators in execution order, with an initializer's operators after its CALL_ONCE.
            Inputs are written at step 0, so `steps[i]` runs at step `i + 1`.
        buffers: The buffer of each tensor that is neither constant, variable nor empty, by ascending index.
        inputs: The model's inputs.
        outputs: The model's outputs.
        subgraph_count: The number of subgraphs.
    """

    tensors: list[schema.TensorT]
    steps: list[Step]
    buffers: dict[int, Buffer]
    inputs: list[int]
    outputs: list[int]
    subgraph_count: int


def compute_tensor_bytes(tensor: schema.TensorT) -> int:
    """Returns the size of a tensor that is not constant. A resource handle has none: its kernel stores it."""
    dtype = DTYPES.get(TYPE_NAMES.get(tensor.type, ""))
    return 0 if dtype is None else math.prod(to_list(tensor.shape)) * dtype.itemsize


def _list_steps(model: schema.ModelT, subgraph_index: int, first_indices: Sequence[int]) -> list[Step]:
    steps = []
    for operator in to_list(get_entry(model.subgraphs, subgraph_index, "subgraph").operators):
        inputs, outputs = (
            [first_indices[subgraph_index] + index for index in to_list(indices) if index >= 0]
            for indices in (operator.inputs, operator.outputs)
        )
        steps.append(Step(get_builtin_name(model, operator), inputs, outputs))
        if steps[-1].builtin == "CALL_ONCE" and subgraph_index == 0:
            steps += _list_steps(model, operator.builtinOptions.initSubgraphIndex, first_indices)
    return steps


def read_schedule(model: schema.ModelT) -> Schedule:
    """Returns the schedule of an unpacked file that has been validated."""
    subgraphs = to_list(model.subgraphs)
    tensor_lists = [to_list(subgraph.tensors) for subgraph in subgraphs]
    tensors = list(itertools.chain.from_iterable(tensor_lists))
    steps = _list_steps(model, 0, list(itertools.accumulate(map(len, tensor_lists), initial=0)))
    inputs, outputs = to_list(subgraphs[0].inputs), to_list(subgraphs[0].outputs)

    first_steps = dict.fromkeys(inputs, 0)
    last_steps = dict.fromkeys(inputs, 0)
    for number, step in enumerate(steps, start=1):
        for index in (*step.inputs, *step.outputs):
            first_steps.setdefault(index, number)
            last_steps[index] = number
    last_steps |= dict.fromkeys(outputs, len(steps))

    buffers = {}
    for index, tensor in enumerate(tensors):
        data = get_entry(model.buffers, tensor.buffer, "buffer").data
        size = align_size(compute_tensor_bytes(tensor))
        if size and not tensor.isVariable and (data is None or not len(data)):
            buffers[index] = Buffer(size, first_steps.get(index, UNUSED_STEP), last_steps.get(index, UNUSED_STEP))
    return Schedule(tensors, steps, buffers, inputs, outputs, len(subgraphs))


def merge_in_place_buffers(
    schedule: Schedule, offsets: Sequence[int] | None = None
) -> tuple[dict[int, Buffer], dict[int, int]]:
    """Makes each output share its operand's buffer where the kernel can run in place.

    Args:
        schedule: The schedule of the file.
        offsets: An existing plan. If it is given, only tensors at the same offset are merged.

    Returns:
        The merged buffers by the index of their first tensor, and for each tensor the key of its buffer.
    """
    buffers = dict(schedule.buffers)
    owners = {index: index for index in buffers}
    output_owners = set(schedule.outputs)
    for number, step in enumerate(schedule.steps, start=1):
        is_reshape = step.builtin == "RESHAPE"
        if not (is_reshape or step.builtin in _IN_PLACE_BUILTINS) or step.outputs[0] not in buffers:
            continue
        output = step.outputs[0]
        for operand in step.inputs[:1] if is_reshape else step.inputs:
            if operand not in owners or (offsets is not None and offsets[operand] != offsets[output]):
                continue
            owner = owners[operand]
            before, after = schedule.tensors[operand], schedule.tensors[output]
            has_same_layout = before.type == after.type and to_list(before.shape) == to_list(after.shape)
            is_last_use = buffers[owner].last_step == number and owner not in output_owners
            # A reshape in place writes nothing, so its operand can stay live.
            if is_reshape or (has_same_layout and is_last_use):
                last_step = max(buffers[owner].last_step, buffers.pop(output).last_step)
                buffers[owner] = buffers[owner]._replace(last_step=last_step)
                owners[output] = owner
                if output in output_owners:
                    output_owners.add(owner)
                break
    return buffers, owners


def encode_memory_plan(offsets: Sequence[int]) -> bytes:
    """Returns the metadata entry for the offset of each tensor: a version, a subgraph index, a count, the offsets."""
    return np.array([0, 0, len(offsets), *offsets], "<i4").tobytes()


def decode_memory_plan(data: bytes, schedule: Schedule) -> list[int] | None:
    """Returns the offset of each tensor, or `None` if the metadata entry `data` is for another number of tensors."""
    count = len(schedule.tensors)
    if len(data) < 4 * (_HEADER_WORDS + count):
        return None
    words = np.frombuffer(data, "<i4", _HEADER_WORDS + count).tolist()
    return words[_HEADER_WORDS:] if words[_HEADER_WORDS - 1] == count else None


def is_valid_memory_plan(data: bytes, schedule: Schedule) -> bool:
    """Returns whether the metadata entry `data` fits `schedule`, and lets no operator overwrite a live tensor."""
    offsets = decode_memory_plan(data, schedule)
    if offsets is None:
        return False
    for index, offset in enumerate(offsets):
        if offset != ONLINE and (offset < 0 or offset % ALIGNMENT or index not in schedule.buffers):
            return False
    buffers, _ = merge_in_place_buffers(schedule, offsets)
    return not has_overlap(list(buffers.values()), [offsets[index] for index in buffers])
