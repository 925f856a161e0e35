"""Chunking changes no result, whatever the sample count and the backend that it is tuned for."""

import jax
import numpy as np
import pytest

from heliajax.kernels.lowering import layout
from heliajax.runtime.batching import Batched


@pytest.mark.parametrize("is_cpu", [True, False])
def test_every_sample_count_matches_numpy(is_cpu, monkeypatch):
    monkeypatch.setattr(layout, "is_cpu_backend", lambda: is_cpu)
    batched = Batched(lambda x, y: (x * y, x.sum()), 2**14)
    rng = np.random.default_rng(0)
    for sample_count in (0, 1, 2, 16, 17, 256, 257, 4096, 9000):
        x, y = rng.integers(-99, 99, (2, sample_count, 3), np.int32)
        for function in (batched, jax.jit(batched)):
            products, sums = function([x, y])
            np.testing.assert_array_equal(products, x * y, strict=True)
            np.testing.assert_array_equal(sums, x.sum(1, np.int32), strict=True)
