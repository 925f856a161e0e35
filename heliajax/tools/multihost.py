"""Divides batches among the processes of a `jax.distributed` job, and exchanges their results."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from heliajax.errors import HeliajaxError, require
from heliajax.runtime.datasets import Batch

_MIN_BUFFER_BYTES = 2**12


def gather_messages(message: bytes) -> list[bytes]:
    """Returns the `message` of every process, in process order. All processes must call this together."""
    if jax.process_count() == 1:
        return [message]
    lengths = process_allgather(np.int32(len(message))).tolist()
    # Each buffer size compiles a program, so sizes are rounded up to a power of two.
    buffer_size = 1 << max(*lengths, _MIN_BUFFER_BYTES).bit_length()
    buffers = process_allgather(np.frombuffer(message.ljust(buffer_size), np.uint8))
    return [buffer[:length].tobytes() for buffer, length in zip(buffers, lengths, strict=True)]


def compute_distributed(
    groups: Iterator[Sequence[Batch]], compute: Callable[[Batch], bytes]
) -> Iterator[tuple[Batch, bytes]]:
    """Computes batch `i` of each group on process `i`, and yields every batch with its result on every process.

    Raises:
        HeliajaxError: On every process, if one of them reads invalid data or if their data differs.
    """
    process_index = jax.process_index()
    # The connection timeout is short, so connect before compilation can delay one process.
    gather_messages(b"")
    while True:
        group: Sequence[Batch] = ()
        header: dict[str, object]
        payload = b""
        try:
            group = next(groups, ())
            header = {"sample_counts": [batch.count for batch in group], "checksums": _checksum_first_batch(group)}
            if process_index < len(group):
                payload = compute(group[process_index])
        except (HeliajaxError, OSError) as error:
            header = {"error": str(error)}
        payloads = _gather_payloads(header, payload)
        if not group:
            return
        # The last group can have fewer batches than there are processes.
        yield from zip(group, payloads, strict=False)


def _gather_payloads(header: dict[str, object], payload: bytes) -> list[bytes]:
    """Returns the payload of every process. Raises unless all headers are equal and report no error."""
    own_message = json.dumps(header).encode() + b"\n" + payload
    messages = [message.split(b"\n", 1) for message in gather_messages(own_message)]
    headers = [json.loads(encoded_header) for encoded_header, _ in messages]
    for other_header in headers:
        if "error" in other_header:
            raise HeliajaxError(other_header["error"])
    require(
        all(other_header == header for other_header in headers),
        "the processes were given different data or batch sizes; give each the whole data set in the same order",
    )
    return [other_payload for _, other_payload in messages]


def _checksum_first_batch(group: Sequence[Batch]) -> list[int]:
    """Returns the CRC of each input if `group` starts the data set. Only that batch is read by every process."""
    if not group or group[0].start != 0:
        return []
    return [zlib.crc32(array.tobytes()) for array in group[0].inputs]
