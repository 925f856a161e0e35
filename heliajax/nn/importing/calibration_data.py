"""Reads and checks the calibration data of `from_float`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import DTypeError, require
from heliajax.graph.interface_names import order_by_name
from heliajax.quant.array_types import Array
from heliajax.runtime.input_checks import reject_nan

type Batch = Array | Sequence[Array] | Mapping[str, Array]
type CalibrationData = Batch | Iterable[Batch]

MAX_CALIBRATION_BYTES = 2**31


class Calibration(NamedTuple):
    """The inputs of each batch that has samples, and the name of each input if the batches were dictionaries."""

    batches: list[list[np.ndarray]]
    keys: tuple[str, ...]


def _read_batch(subject: str, batch: Any) -> list[np.ndarray]:
    """Returns a finite float32 array for each input in `batch`, which is an array or a sequence of arrays."""
    arrays = [np.asarray(x) for x in (batch if isinstance(batch, tuple | list) else [batch])]
    for x in arrays:
        if not jnp.issubdtype(x.dtype, np.floating):
            found = type(batch).__name__ if x.dtype.kind in "OUS" else x.dtype
            raise DTypeError(f"{subject} holds {found}; give float inputs only, with no labels")
        require(x.ndim, f"{subject} holds a number; it must hold arrays of samples")
        require(len(x) == len(arrays[0]), f"the inputs of {subject} hold different numbers of samples")
        reject_nan(subject, x)
        require((abs(x) <= np.finfo(np.float32).max).all(), f"{subject} holds a value that is infinite in float32")
    return [x.astype(np.float32) for x in arrays]


def _is_single_batch(calibration: CalibrationData, input_count: int) -> bool:
    if isinstance(calibration, tuple | list):
        return len(calibration) == input_count > 1 and all(hasattr(x, "shape") for x in calibration)
    return isinstance(calibration, Mapping) or hasattr(calibration, "shape")


def read_calibration(calibration: CalibrationData, input_count: int, input_names: Sequence[str]) -> Calibration:
    """Returns the calibration data as float32 arrays.

    Args:
        calibration: One batch, or an iterable of batches.
        input_count: The number of inputs that the source needs. A sequence of that many arrays is one batch, unless
            the number is 1.
        input_names: The keys that a dictionary must have. If empty, they are the sorted keys of the first batch.
    """
    is_iterable = isinstance(calibration, Iterable) and not isinstance(calibration, str | bytes)
    require(is_iterable, f"calibration is {type(calibration).__name__}; it must be an array, or an iterable of batches")
    provided: Iterable = [calibration] if _is_single_batch(calibration, input_count) else calibration
    batches = []
    keys: tuple[str, ...] = ()
    byte_count = 0
    for index, batch in enumerate(provided):
        subject = f"calibration batch {index}"
        if isinstance(batch, Mapping):
            require(all(isinstance(key, str) for key in batch), f"the keys of {subject} must be strings")
            keys = keys or tuple(input_names or sorted(batch))
            batch = order_by_name(subject, batch, keys)
        byte_count += sum(4 * np.size(x) for x in jax.tree.leaves(batch))
        require(byte_count <= MAX_CALIBRATION_BYTES, "calibration exceeds 2 GiB; a few hundred samples suffice")
        batches.append(_read_batch(subject, batch))
        expected = [x.shape[1:] for x in batches[0]]
        shapes = [x.shape[1:] for x in batches[-1]]
        require(shapes == expected, f"{subject} has samples of shape {shapes}, but the first has {expected}")
    batches = [arrays for arrays in batches if arrays and arrays[0].size]
    require(batches, "calibration has no samples")
    return Calibration(batches, keys)
