"""Rebuilds `tests/data/vectors` from the full set: `python -m tests.support.thin_vectors FULL_DIRECTORY`."""

import sys
from pathlib import Path

import numpy as np

from tests.support.vectors import SUBSET_DIRECTORY, read_cases

MAX_LENGTH = 2048
VARIANT_KEYS = ("issue", "type", "is_int32_bias", "int16_output")


def select_case_names(cases):
    """Returns the first and the middle case, the first of each variant, and up to three on which the cores differ."""
    names = list(cases)
    first_by_variant = {}
    core_dependent = []
    for name, case in cases.items():
        variant = tuple(str(case.get(key)) for key in VARIANT_KEYS)
        first_by_variant.setdefault(variant, name)
        if any(key.endswith("_m55") and "exp" in key for key in case):
            core_dependent.append(name)
    return sorted({names[0], names[len(names) // 2], *first_by_variant.values(), *core_dependent[:3]})


def subsample_case(case):
    """Shortens a long elementwise case. The stride is odd, so that the low bits of a sweep still vary."""
    shapes = {value.shape for value in case.values() if value.ndim}
    if len(shapes) != 1:
        return case
    (shape,) = shapes
    if len(shape) != 1 or shape[0] <= MAX_LENGTH:
        return case
    stride = shape[0] // MAX_LENGTH | 1
    return {key: value[::stride] if value.ndim else value for key, value in case.items()}


def write_subset(full_directory):
    for path in sorted(full_directory.rglob("*.npz")):
        cases = read_cases(path)
        arrays = {}
        for name in select_case_names(cases):
            arrays |= {f"{name}/{key}": value for key, value in subsample_case(cases[name]).items()}
        output_path = SUBSET_DIRECTORY / path.relative_to(full_directory)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(output_path, **arrays)


if __name__ == "__main__":
    write_subset(Path(sys.argv[1]))
