"""Rejects data with an unread key that may hold labels or expected outputs, which a pass would not cover."""

import difflib
import math
import re

import numpy as np

from heliajax.errors import HeliajaxError
from heliajax.graph import Tensor
from heliajax.runtime.data_keys import Role, get_role
from heliajax.runtime.datasets import Dataset
from heliajax.runtime.model import Model

type _SampleSpec = tuple[tuple[int, ...], np.dtype]

_EXPECTED_OUTPUT_KEY = re.compile("expect|golden")
# Keys that the user marked as unused, and the training split that is stored beside a test split.
_UNUSED_KEY = re.compile("^_|train")


def require_no_ignored_references(model: Model, dataset: Dataset) -> None:
    """Raises if an ignored key of `dataset` resembles labels or expected outputs, by name or by shape."""
    for key, sample_spec in dataset.ignored_arrays.items():
        if _UNUSED_KEY.search(key.lower()):
            continue
        if intended_key := _guess_intended_key(key.lower(), sample_spec, model, dataset):
            raise HeliajaxError(
                f"the data holds {key}, which would not be compared; name it {intended_key},"
                f" or _{key} to have it ignored"
            )


def _guess_intended_key(key: str, sample_spec: _SampleSpec | None, model: Model, dataset: Dataset) -> str | None:
    """Returns the standard key that the ignored `key` may stand for."""
    output_tensors = {f"output_{index}": tensor for index, tensor in enumerate(model.outputs)}
    missing_keys = [name for name in ("labels", *output_tensors) if name not in dataset.keys]
    if close_matches := difflib.get_close_matches(key, missing_keys, n=1, cutoff=0.8):
        return close_matches[0]
    role = get_role(key)
    if role in (Role.LABELS, Role.LABELS_OR_OUTPUT) and "labels" in missing_keys:
        return "labels"
    for output_key, tensor in output_tensors.items():
        is_candidate = output_key in missing_keys or role is Role.LABELS_OR_OUTPUT
        if is_candidate and sample_spec and _can_hold_output(sample_spec, tensor):
            return output_key
    if role is Role.OUTPUT or _EXPECTED_OUTPUT_KEY.search(key):
        return " or ".join([*output_tensors, "labels"])
    return None


def _can_hold_output(sample_spec: _SampleSpec, tensor: Tensor) -> bool:
    shape, dtype = sample_spec
    value_count = math.prod(shape)
    if value_count != math.prod(tensor.shape):
        return False
    # One integer of another type per sample is usually an identifier.
    return value_count > 1 or dtype == tensor.dtype or dtype.kind == "f"
