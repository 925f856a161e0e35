"""A FlatBuffers builder that stores equal arrays once."""

import hashlib

import flatbuffers
import numpy as np


class SharingBuilder(flatbuffers.Builder):
    """Writes each distinct NumPy array once: constants, shapes, scales, and above all per-channel zero points."""

    def __init__(self, initial_size: int) -> None:
        super().__init__(initial_size)
        self._vector_offsets: dict[tuple[np.dtype, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        """Returns the offset of a vector that holds `x`."""
        key = (x.dtype, hashlib.sha256(x.tobytes()).digest())
        if key not in self._vector_offsets:
            self._vector_offsets[key] = super().CreateNumpyVector(x)
        return self._vector_offsets[key]
