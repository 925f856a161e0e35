"""Every public callable of `hj`, `hj.nn` and `hj.ops` documents each of its arguments."""

import inspect
import re

import pytest

import heliajax as hj

ARGUMENT_SECTION = re.compile(r"^(?:Args|Attributes):\n((?:(?: .*)?\n)+)", re.MULTILINE)
# An entry may name several arguments: `low, high: ...`.
ENTRY = re.compile(r"^ {4}(?! )([*\w, ]+?)(?: \(.*?\))?:", re.MULTILINE)


def is_defined_in_heliajax(value):
    return getattr(value, "__module__", "").partition(".")[0] == "heliajax"


def is_function_or_method(value):
    return inspect.isfunction(value) or inspect.ismethod(value)


def list_public_callables():
    """Yields each public function and class, and the public methods that heliajax defines on those classes."""
    visited_methods = set()
    for prefix, module in (("hj", hj), ("hj.nn", hj.nn), ("hj.ops", hj.ops)):
        for name in dir(module):
            value = getattr(module, name)
            if name.startswith("_") or not callable(value) or not is_defined_in_heliajax(value):
                continue
            yield f"{prefix}.{name}", value
            methods = inspect.getmembers(value, is_function_or_method) if inspect.isclass(value) else ()
            for method_name, method in methods:
                is_public = method_name == "__call__" or not method_name.startswith("_")
                if is_public and is_defined_in_heliajax(method) and method not in visited_methods:
                    visited_methods.add(method)
                    yield f"{prefix}.{name}.{method_name}", method


def find_undocumented_arguments(value):
    docstrings = [inspect.getdoc(value)]
    if inspect.isclass(value):
        is_own_constructor = is_defined_in_heliajax(value.__init__)
        if not is_own_constructor:
            return []
        docstrings.append(inspect.getdoc(value.__init__))
        value = value.__init__
    sections = [section for text in docstrings for section in ARGUMENT_SECTION.findall(f"{text}\n")]
    entries = [entry for section in sections for entry in ENTRY.findall(section)]
    documented = {name.strip("* ") for entry in entries for name in entry.split(",")}
    public_names = [name for name in inspect.signature(value).parameters if not name.startswith("_")]
    return [name for name in public_names if name not in {"self", *documented}]


CALLABLES = dict(list_public_callables())


@pytest.mark.parametrize("name", CALLABLES)
def test_public_callable_documents_its_arguments(name):
    assert inspect.getdoc(CALLABLES[name])
    assert find_undocumented_arguments(CALLABLES[name]) == []


@pytest.mark.parametrize("name", hj.ops.OPERATORS)
def test_operator_documents_its_result_and_errors(name):
    assert re.search(r"^Returns:\n.+^Raises:\n.+", inspect.getdoc(getattr(hj.ops, name)), re.MULTILINE | re.DOTALL)


def test_undocumented_argument_is_found():
    def scale_values(values, factor, *others, offset=0):
        """Scales `values` by `factor`.

        Args:
            values: Any array.
                factor: This line continues the entry above.
            *others: More arrays.

        Returns:
            offset: This line is not in the argument section.
        """

    assert find_undocumented_arguments(scale_values) == ["factor", "offset"]


def test_functions_classes_and_methods_are_all_checked():
    assert {"hj.load", "hj.Model.save", "hj.QArray.reshape", "hj.nn.Conv", "hj.ops.conv_2d"} <= set(CALLABLES)
