"""Assigns arena offsets to buffers: as TFLite Micro does at startup, or by a search for an offline plan."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

ALIGNMENT = 16
"""The alignment in bytes of every planned buffer."""

ONLINE = -1
"""The offset of a buffer that the runtime places itself."""

# The search stops after this many placements of one buffer, so that its cost does not grow with the model.
_SEARCH_BUDGET = 4000


class Buffer(NamedTuple):
    """A tensor or a scratch buffer. It is live from `first_step` to `last_step`, inclusive."""

    size: int
    first_step: int
    last_step: int


def align_size(size: int, alignment: int = ALIGNMENT) -> int:
    """Rounds `size` up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def _place_first_fit(buffers: Sequence[Buffer], order: Iterable[int], fixed_offsets: Sequence[int]) -> list[int]:
    """Gives each buffer of `order` in turn the lowest offset that is free throughout its lifetime."""
    sizes, first_steps, last_steps = np.array(buffers, np.int64).reshape(-1, 3).T
    offsets = np.array(fixed_offsets, np.int64)
    for index in order:
        size, first_step, last_step = buffers[index]
        is_obstacle = (offsets != ONLINE) & (first_steps <= last_step) & (last_steps >= first_step)
        candidate = 0
        for offset, length in sorted(zip(offsets[is_obstacle].tolist(), sizes[is_obstacle].tolist(), strict=True)):
            if offset - candidate >= size:
                break
            candidate = max(candidate, offset + length)
        offsets[index] = candidate
    return offsets.tolist()


def _compute_extent(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    return max((offset + buffer.size for offset, buffer in zip(offsets, buffers, strict=True)), default=0)


def compute_planned_bytes(buffers: Sequence[Buffer], fixed_offsets: Sequence[int] = ()) -> int:
    """Returns the size of the layout that TFLite Micro's greedy planner finds.

    Args:
        buffers: The buffers in the runtime's order: tensors by index, then scratch buffers as they are requested.
        fixed_offsets: The offline offsets of the leading buffers. The others are `ONLINE`.
    """
    offsets = [*fixed_offsets, *[ONLINE] * (len(buffers) - len(fixed_offsets))]
    online_indices = [index for index, offset in enumerate(offsets) if offset == ONLINE]
    # Of buffers of equal size, the runtime places the last one first.
    order = sorted(online_indices, key=lambda index: (buffers[index].size, index), reverse=True)
    return _compute_extent(buffers, _place_first_fit(buffers, order, offsets))


def search_offsets(buffers: Sequence[Buffer]) -> list[int]:
    """Returns the offsets of the smallest layout found. The same buffers give the same offsets.

    Each attempt places the buffers in some order. A buffer that ends too high moves forward in the next order.
    """
    if not buffers:
        return []
    live_bytes = np.zeros(max(buffer.last_step for buffer in buffers) + 1, np.int64)
    for size, first_step, last_step in buffers:
        live_bytes[first_step : last_step + 1] += size
    lower_bound = live_bytes.max()
    pressures = [live_bytes[first_step : last_step + 1].max() for _, first_step, last_step in buffers]
    order = sorted(range(len(buffers)), key=lambda index: (-pressures[index], -buffers[index].size))

    generator = random.Random(0)
    attempts = []
    for _ in range(max(_SEARCH_BUDGET // len(buffers), 2)):
        offsets = _place_first_fit(buffers, order, [ONLINE] * len(buffers))
        attempts.append(offsets)
        too_high = [index for index in order if offsets[index] + buffers[index].size > lower_bound]
        if not too_high:
            break
        for index in generator.sample(too_high, (len(too_high) + 1) // 2):
            position = order.index(index)
            order.insert(generator.randrange(position + 1), order.pop(position))
    return min(attempts, key=lambda offsets: _compute_extent(buffers, offsets))


def has_overlap(buffers: Sequence[Buffer], offsets: Sequence[int]) -> bool:
    """Returns whether two buffers share a byte while both are live. `ONLINE` buffers are ignored."""
    live: list[tuple[int, Buffer]] = []
    for offset, buffer in sorted(zip(offsets, buffers, strict=True), key=lambda entry: entry[1].first_step):
        if offset == ONLINE:
            continue
        live = [(start, other) for start, other in live if other.last_step >= buffer.first_step]
        if any(start < offset + buffer.size and offset < start + other.size for start, other in live):
            return True
        live.append((offset, buffer))
    return False
