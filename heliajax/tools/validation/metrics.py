"""Accumulates metrics so that they do not depend on batching: integer counts, maxima and exact sums."""

import json
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

import numpy as np

type MetricKey = tuple[str | int, ...]

MAX_EXAMPLES = 10
"""The number of sample indices that an accumulator keeps for one key."""

_SIGNIFICAND_BITS = 53
# Every float64, written as a 53-bit integer times a power of two, is a multiple of 2**-_FRACTION_BITS.
_FRACTION_BITS = 1074 + 52
_LOW_BITS = 26


def sum_exactly(values: np.ndarray) -> int:
    """Returns the unrounded sum of up to 2**26 finite float64 `values`, in the fixed point of `compute_mean`."""
    fractions, exponents = np.frexp(values)
    significands = np.ldexp(fractions, _SIGNIFICAND_BITS).astype(np.int64)
    shifts = exponents + (_FRACTION_BITS - _SIGNIFICAND_BITS)
    # `bincount` adds in float64, which is exact for halves of 27 bits or fewer.
    high_sums = np.bincount(shifts, significands >> _LOW_BITS)
    low_sums = np.bincount(shifts, significands & (2**_LOW_BITS - 1))
    total = 0
    for shift in np.flatnonzero(abs(high_sums) + low_sums).tolist():
        significand_sum = (int(high_sums[shift]) << _LOW_BITS) + int(low_sums[shift])
        total += significand_sum << shift
    return total


def compute_mean(total: int, count: int) -> float:
    """Divides a `total` of `sum_exactly` results by `count`, and rounds once."""
    return float(Fraction(total, count << _FRACTION_BITS))


@dataclass
class MetricAccumulator:
    """The metrics of a set of samples. `examples` keeps the lowest sample indices for each key."""

    sums: Counter[MetricKey] = field(default_factory=Counter)
    maxima: dict[MetricKey, float] = field(default_factory=dict)
    examples: dict[MetricKey, list[int]] = field(default_factory=dict)

    def merge(self, other: Self) -> None:
        """Adds the metrics of other samples."""
        self.sums.update(other.sums)
        for key, value in other.maxima.items():
            self.maxima[key] = max(value, self.maxima.get(key, value))
        for key, sample_indices in other.examples.items():
            self.examples[key] = sorted(self.examples.get(key, []) + sample_indices)[:MAX_EXAMPLES]

    def select_sums(self, name: str) -> dict[tuple[int, ...], int]:
        """Returns the sums with keys `(name, *indices)`, keyed by the indices."""
        return {tuple(map(int, key[1:])): value for key, value in self.sums.items() if key[0] == name}

    def to_bytes(self) -> bytes:
        """Serializes the metrics for another process."""
        tables = self.sums, self.maxima, self.examples
        return json.dumps([list(table.items()) for table in tables]).encode()

    @classmethod
    def from_bytes(cls, message: bytes) -> Self:
        """Deserializes the result of `to_bytes`."""
        sums, maxima, examples = ({tuple(key): value for key, value in table} for table in json.loads(message))
        return cls(Counter(sums), maxima, examples)
