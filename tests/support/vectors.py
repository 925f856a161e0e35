"""Reads the reference vectors, and replays a case for every rounding mode and core."""

import copy
import itertools
import os
from collections import defaultdict
from pathlib import Path

import jax
import numpy as np

from heliajax import Target
from tests.support import operator_bindings, primitive_bindings

# The repository holds a subset of the vectors. HELIAJAX_VECTORS selects the full set.
SUBSET_DIRECTORY = Path(__file__).parents[1] / "data" / "vectors"
DIRECTORY = Path(os.environ.get("HELIAJAX_VECTORS", SUBSET_DIRECTORY))
BINDINGS = operator_bindings.BINDINGS | primitive_bindings.BINDINGS
# The vectors were recorded with the CMSIS-NN of this runtime.
TARGETS = [
    Target(*pair, runtime="tflm_2026_10") for pair in itertools.product(("double", "single"), ("m55", "m4", "portable"))
]
RESULT_SUFFIXES = ("", "_state", "_cell_state", "_hidden_state")
NON_ARGUMENT_PREFIXES = ("expected", "undefined", "observed", "note", "issue")

# Keys that give a shape or select a formula. They reach a binding as NumPy arrays; the other keys are traced.
STATIC_KEYS = {
    *("stride", "padding", "dilation", "output_shape", "filter_shape", "pre_pad", "post_pad", "rank", "time_major"),
    *("type", "is_int32_bias", "int16_output", "rhs_shape", "skipped_row_elements"),
    *("stride_x", "start_row", "skip_row_top", "skip_row_bottom"),
}


def read_cases(path):
    """Returns the cases of a file by name, each a dict of arrays."""
    cases = defaultdict(dict)
    with np.load(path) as file:
        for member in file.files:
            case_name, key = member.split("/")
            cases[case_name][key] = file[member]
    return dict(cases)


def get_arguments(case):
    """Returns the arrays of `case` that are not results or annotations."""
    return {key: value for key, value in case.items() if not key.startswith(NON_ARGUMENT_PREFIXES)}


def get_expected(case, target):
    """Returns the expected arrays by result suffix, or `{}` if the result is undefined on `target`."""
    has_single_rounding = target.rounding == "single" and any("_single" in key for key in case)
    prefix = "expected_single" if has_single_rounding else "expected"
    if "expected_exact" in case:
        return {"": case[prefix + "_exact"]}
    core = "" if target.core == "portable" else "_" + target.core
    if "undefined" + core in case:
        return {}
    suffixes = [suffix for suffix in RESULT_SUFFIXES if prefix + suffix in case]
    return {suffix: case.get(prefix + core + suffix, case[prefix + suffix]) for suffix in suffixes}


class _RecordingField:
    """A field of a target that can only be compared or hashed, and records the result of each comparison."""

    def __init__(self, value):
        self.value = value
        self.comparisons = {}

    def __eq__(self, other):
        if isinstance(other, _RecordingField):
            return hash(self) == hash(other)
        return self.comparisons.setdefault(other, self.value == other)

    def __hash__(self):
        self.comparisons[self.value] = True
        return hash(self.value)

    def is_equivalent(self, value):
        """Returns whether `value` gives the same result in every recorded comparison."""
        return all((value == other) == result for other, result in self.comparisons.items())


def _call_for_each_target(binding, case):
    """Returns the results for each of `TARGETS`. Targets that `binding` cannot distinguish share one trace."""
    traces = []

    def get_results(target):
        for traced, results in traces:
            if traced.rounding.is_equivalent(target.rounding) and traced.core.is_equivalent(target.core):
                return results
        recording_target = copy.copy(target)
        vars(recording_target).update(rounding=_RecordingField(target.rounding), core=_RecordingField(target.core))
        results = binding(dict(case), recording_target)
        traces.append((recording_target, results))
        return results

    return [get_results(target) for target in TARGETS]


def select_traced_arguments(case):
    """Returns the arrays that a user's `jit` would trace, except 64-bit ones, which it would narrow with x64 off."""
    return {
        key: value
        for key, value in case.items()
        if key not in STATIC_KEYS and not key.endswith("activation_type")
        if value.dtype.kind in "iuf" and value.itemsize < 8
    }


def replay_case(binding, case, optimize):
    """Returns the results for each of `TARGETS` from one program, compiled with or without LLVM's optimizer."""
    all_arguments = get_arguments(case)
    options = {} if optimize or jax.default_backend() != "cpu" else {"xla_backend_optimization_level": 0}
    program = jax.jit(lambda traced: _call_for_each_target(binding, all_arguments | traced), compiler_options=options)
    return program(select_traced_arguments(all_arguments))


def _canonicalize_nans(bits):
    floats = bits.view(f"f{bits.itemsize}")
    return np.where(np.isnan(floats), floats.dtype.type(np.nan), floats)


def assert_same_bits(actual, expected_array, message):
    """Asserts equal type, shape and bits. Floats are stored as unsigned integers, and any NaN matches any NaN."""
    actual = np.asarray(actual)
    dtype = expected_array.dtype
    if actual.dtype.kind == "f" or (dtype.kind == "u" and dtype.itemsize > 1):
        assert actual.itemsize == dtype.itemsize, f"{message}: the result is {actual.dtype}"
        actual = _canonicalize_nans(actual).view(dtype)
        expected_array = _canonicalize_nans(expected_array).view(dtype)
    np.testing.assert_array_equal(actual, expected_array, err_msg=message, strict=True)
