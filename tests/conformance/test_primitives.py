"""The reference vectors of the support functions are also reproduced without `jit`, and under `vmap`."""

import itertools

import jax
import numpy as np
import pytest

from tests.support import primitive_bindings, vectors

PRIMITIVES = {*primitive_bindings.BINDINGS, *(name for name in vectors.BINDINGS if name.startswith("arm_nn_lstm"))}
FILES = [path for path in sorted(vectors.DIRECTORY.rglob("*.npz")) if path.stem in PRIMITIVES]
M55_TARGETS = [target for target in vectors.TARGETS if target.core == "m55"]
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def assign_targets(cases):
    """Yields each case with one target, since each pair is compiled, and with the M55 if its result differs."""
    for (name, case), next_target in zip(cases.items(), itertools.cycle(vectors.TARGETS[::-1])):
        differs_on_m55 = any(key.endswith("_m55") for key in case)
        targets = [next_target, *M55_TARGETS] if differs_on_m55 else [next_target]
        for target in dict.fromkeys(targets):
            yield name, case, target


def roll_arguments(arguments, sample_index):
    """Rolls each array by a different amount, so that the samples combine different values."""
    return {key: np.roll(value, sample_index * number) for number, (key, value) in enumerate(arguments.items(), 1)}


@each_file
def test_eager_call_matches_every_case(path):
    for name, case, target in assign_targets(vectors.read_cases(path)):
        results = vectors.BINDINGS[path.stem](vectors.get_arguments(case), target)
        for suffix, expected in vectors.get_expected(case, target).items():
            vectors.assert_same_bits(results[suffix], expected, f"{name}{suffix} on {target}")


@each_file
def test_vmap_matches_loop_over_samples(path):
    _, case, target = list(assign_targets(vectors.read_cases(path)))[-1]
    arguments = vectors.get_arguments(case)
    samples = [roll_arguments(vectors.select_traced_arguments(arguments), index) for index in range(3)]

    def call_binding(sample):
        return vectors.BINDINGS[path.stem](arguments | sample, target)

    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *samples)
    batched_results = jax.jit(jax.vmap(call_binding))(batch)
    for index, sample in enumerate(samples):
        for suffix, expected in call_binding(sample).items():
            vectors.assert_same_bits(batched_results[suffix][index], np.asarray(expected), f"sample {index}{suffix}")
