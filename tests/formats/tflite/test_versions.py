"""The operator versions of an export, against those that TensorFlow's converter wrote."""

from collections import defaultdict

import pytest

from heliajax.formats.tflite.operator_bindings import BINDINGS
from heliajax.formats.tflite.versions import compute_operator_version
from heliajax.runtime.loading import read_graph
from tests.support.tflite_micro import MODELS

BUILTINS = {binding.op: binding.builtin for binding in BINDINGS}

# The converter gives a 16x8 operator the version of its int8 form. It did not write the other two files.
FILES = sorted(path for path in (MODELS / "converted").glob("*_s8.tflite") if path.stem not in ("equal_s8", "svdf_s8"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_highest_version_of_each_operator_equals_converters(path):
    graph, _ = read_graph(path)
    actual = defaultdict(int)
    for node in graph.nodes:
        builtin = BUILTINS[node.op]
        actual[builtin] = max(actual[builtin], compute_operator_version(builtin, graph, node))
    assert actual == {BUILTINS[node.op]: node.version for node in graph.nodes}
