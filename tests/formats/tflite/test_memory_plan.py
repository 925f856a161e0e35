"""The writer keeps an offline memory plan only if it is safe for the graph, and stores equal arrays once."""

from dataclasses import replace

import pytest

import heliajax as hj
from heliajax.formats.tflite.memory_plan import MEMORY_PLAN_KEY, encode_memory_plan
from heliajax.formats.tflite.writer import encode_graph
from heliajax.runtime.loading import read_graph
from tests.support.arenas import build_with_leaf_outputs
from tests.support.graphs import Builder

GRID = hj.Grid.of(0.1)


def build_residual_graph():
    """Returns `relu(x) + x` followed by a softmax. Its tensors are `x`, the relu, the sum and the softmax."""
    builder = Builder()
    x = builder.add_input((1, 32), GRID)
    builder.add_call("softmax", builder.add_call("add", builder.add_call("relu", x, out=GRID), x, out=GRID))
    return build_with_leaf_outputs(builder)


@pytest.mark.parametrize(
    ("offsets", "is_kept"),
    [
        ([0, 32, 64, 0], True),
        ([0, 32, 0, 32], True),  # The sum overwrites its operand.
        ([0, 32, -1, -1], True),
        ([0, 0, 32, 0], False),  # The relu overwrites x, which the sum still reads.
        ([0, 32, 48, 0], False),  # The sum overlaps its operand at another offset.
        ([0, 32, 0, 0], False),  # A softmax does not run in place.
        ([0, 36, 80, 0], False),
        ([0, 32, 64], False),
    ],
)
def test_plan_is_written_only_if_no_live_tensor_is_overwritten(offsets, is_kept):
    graph = replace(build_residual_graph(), metadata=((MEMORY_PLAN_KEY, encode_memory_plan(offsets)),))
    assert (MEMORY_PLAN_KEY in dict(read_graph(encode_graph(graph))[0].metadata)) == is_kept


def test_plan_is_dropped_if_an_overwritten_tensor_becomes_an_output():
    graph = replace(build_residual_graph(), metadata=((MEMORY_PLAN_KEY, encode_memory_plan([0, 32, 32, 0])),))
    assert MEMORY_PLAN_KEY.encode() in encode_graph(graph)
    assert MEMORY_PLAN_KEY.encode() not in encode_graph(replace(graph, outputs=(1, 3)))


def test_equal_constants_with_different_scales_share_their_bytes():
    builder = Builder()
    x = builder.add_input((1, 256), GRID)
    data = builder.draw_values((256,), GRID)
    for scale in (0.1, 0.2):
        x = builder.add_call("add", x, builder.add_constant((256,), hj.Grid.of(scale), data=data), out=GRID)
    file = encode_graph(builder.build_graph())
    assert file.count(data.tobytes()) == 1
    assert file.index(data.tobytes()) % 16 == 0
    assert [constant.tolist() for constant in read_graph(file)[0].constants.values()] == [data.tolist()] * 2
