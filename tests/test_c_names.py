"""Checks the table in docs/c-names.md. HELIAJAX_SPEC is the directory of the two specification documents."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

import heliajax
from tests.support import primitive_bindings, vectors


class Row(NamedTuple):
    c_name: str
    python_name: str
    verification: str
    note: str


ROOT = Path(__file__).parents[1]
ROWS = [
    Row(*(cell.strip(" `") for cell in line.split("|")[1:-1]))
    for line in (ROOT / "docs" / "c-names.md").read_text(encoding="utf-8").splitlines()
    if line.startswith("| `")
]
# Macros that only call another function.
MACRO_EXPANSIONS = {
    "MUL_SAT": "arm_nn_doubling_high_mult",
    "MUL_SAT_MVE": "arm_nn_doubling_high_mult",
    "MUL_POW2": "arm_nn_mult_by_power_of_two",
    "DIV_POW2": "arm_nn_divide_by_power_of_two",
    "DIV_POW2_MVE": "arm_divide_by_power_of_two_mve",
    "EXP_ON_NEG": "arm_nn_exp_on_negative_values",
    "ONE_OVER1": "arm_nn_one_over_one_plus_x_for_x_in_0_1",
}


def resolve_name(python_name):
    package, name = python_name.split(".")
    return getattr(getattr(heliajax, package), name)


def normalize_name(name):
    """Returns `name` in lowercase, without its library prefix and underscores."""
    return re.sub("^arm_(nn_)?|_", "", name.lower())


def read_specification(file_name):
    if "HELIAJAX_SPEC" not in os.environ:
        pytest.skip("HELIAJAX_SPEC is not set")
    return (Path(os.environ["HELIAJAX_SPEC"]) / file_name).read_text(encoding="utf-8")


def test_each_of_133_entries_has_one_row():
    assert len({row.c_name for row in ROWS}) == len(ROWS) == 6 + 127


def test_rows_match_specification_entries():
    activations = re.findall(r"^## (\w+)", read_specification("activations.md"), re.M)
    support_functions = re.findall(r"^• (\w+?)(?:macro|function)", read_specification("support-functions.txt"), re.M)
    assert [row.c_name for row in ROWS] == activations + support_functions


def test_constants_match_specification_values():
    text = read_specification("support-functions.txt")
    values = {row.c_name: resolve_name(row.python_name) for row in ROWS if row.python_name}
    constants = {c_name: value for c_name, value in values.items() if not callable(value)}
    assert len(constants) == 6
    for c_name, value in constants.items():
        literal = re.search(rf"#define {c_name} (?:UINT32_C)?\(?([-.\dxA-F]+)", text)[1]
        expected = int(literal, 0) if isinstance(value, int) else type(value)(literal)
        assert value == expected, c_name


def test_python_name_exists_and_is_c_name_without_prefix():
    for row in ROWS:
        if row.verification in ("replaced", "absent"):
            assert row.note and not row.python_name, row.c_name
        elif row.c_name in MACRO_EXPANSIONS:
            function_name = primitive_bindings.get_python_name(MACRO_EXPANSIONS[row.c_name])
            assert resolve_name(row.python_name) is getattr(heliajax.quant, function_name)
        else:
            assert resolve_name(row.python_name) is not None
            assert normalize_name(row.python_name.split(".")[1]) == normalize_name(row.c_name)


def test_row_claims_vectors_if_and_only_if_they_are_replayed():
    for row in ROWS:
        assert row.verification in ("device vectors", "stand-in vectors", "text", "replaced", "absent"), row.c_name
        is_replayed = MACRO_EXPANSIONS.get(row.c_name, row.c_name) in vectors.BINDINGS
        assert row.verification.endswith("vectors") == is_replayed, row.c_name


def test_function_verified_by_text_is_named_in_a_test():
    paths = [path for package in ("quant", "kernels") for path in (ROOT / "tests" / package).glob("test_*.py")]
    test_source = "".join(path.read_text(encoding="utf-8") for path in paths)
    for row in ROWS:
        if row.verification == "text" and callable(resolve_name(row.python_name)):
            package, name = row.python_name.split(".")
            assert re.search(rf'{package}\.{name}\b|"{name}"', test_source), row.python_name
