"""Every file of reference vectors is reproduced with zero differing bits, for every rounding mode and core."""

import pytest

from tests.support import vectors

FILES = sorted(vectors.DIRECTORY.rglob("*.npz"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.relative_to(vectors.DIRECTORY).as_posix())

# Users compile with LLVM's optimizer. It takes most of the test time, so only every fourth case of a file uses it.
OPTIMIZED_CASE_INTERVAL = 4


def get_binding(path):
    assert path.stem in vectors.BINDINGS, f"{path.name} has no binding in tests/support"
    return vectors.BINDINGS[path.stem]


def assert_results_match(name, case, target, results):
    for suffix, expected in vectors.get_expected(case, target).items():
        vectors.assert_same_bits(results[suffix], expected, f"{name}{suffix} ({case.get('note')}) on {target}")


def test_directory_holds_vectors():
    assert FILES, f"{vectors.DIRECTORY} holds no .npz file"


@each_file
def test_jitted_call_matches_reference_vectors(path):
    binding, cases = get_binding(path), vectors.read_cases(path)
    assert cases
    for index, (name, case) in enumerate(cases.items()):
        assert any(vectors.get_expected(case, target) for target in vectors.TARGETS), f"{name} has no expected result"
        results_by_target = vectors.replay_case(binding, case, optimize=index % OPTIMIZED_CASE_INTERVAL == 0)
        for target, results in zip(vectors.TARGETS, results_by_target, strict=True):
            assert_results_match(name, case, target, results)


@each_file
def test_eager_call_matches_reference_vectors(path):
    name, case = next(iter(vectors.read_cases(path).items()))
    target = next(target for target in vectors.TARGETS if vectors.get_expected(case, target))
    results = get_binding(path)(vectors.get_arguments(case), target)
    assert_results_match(name, case, target, results)
