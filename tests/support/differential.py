"""Compares random graphs with TFLite Micro, or with LiteRT where TFLite Micro lacks the kernel.

A long run is `python -m tests.support.differential FIRST_SEED COUNT`. Append `float32` for a version of
TFLite Micro that derives its multipliers in float32.
"""

import collections
import math
import sys
import time

import jax
import numpy as np

from heliajax.errors import HeliajaxError
from heliajax.ops import OPERATORS
from heliajax.quant import Target
from heliajax.runtime.loading import read_graph
from heliajax.runtime.model import Model
from tests.support.graphs import REFERENCE, Builder
from tests.support.oracles import Oracle
from tests.support.recipes import RANKS, RECIPES, add_random_reshape, draw_element_type

OPERATOR_NAMES = sorted(RECIPES)
_MAX_ELEMENTS = 600
# Arithmetic operators are drawn more often than data movement.
_ARITHMETIC_OPS = [name for name in OPERATOR_NAMES if set(OPERATORS[name].dtypes) <= {"int8", "int16"}]
_SUCCESSORS = OPERATOR_NAMES + 2 * _ARITHMETIC_OPS


def add_recipe_input(builder, op, dtype, rank=None):
    """Adds an input of `dtype` that suits the recipe of `op`."""
    rank = rank or builder.draw_choice(*RANKS[op])
    max_length = {1: 70, 2: 17, 3: 7, 4: 6}.get(rank, 3)
    shape = builder.draw_integers(rank, 1, max_length)
    if rank > 3:
        shape = (builder.draw_choice(1, 1, 2), *shape[1:])
    return builder.add_input(shape, draw_element_type(builder, dtype))


def _is_valid_input(x, op):
    lacks_scale = x.grid is None and x.dtype.name in ("int8", "int16", "uint8")
    is_quantized_int32 = x.grid is not None and x.grid.bits >= 32
    if lacks_scale or (is_quantized_int32 and op != "requantize"):
        return False
    micro_dtypes = set(OPERATORS[op].dtypes) - set(OPERATORS[op].litert_dtypes)
    return x.dtype.name in micro_dtypes and math.prod(x.shape) <= _MAX_ELEMENTS


def build_random_graph(seed):
    """Returns a builder with a chain of up to three recipes. Consecutive seeds cycle through the first operator."""
    builder = Builder(seed)
    op = OPERATOR_NAMES[seed % len(OPERATOR_NAMES)]
    x = add_recipe_input(builder, op, builder.draw_choice(*OPERATORS[op].dtypes))
    chain_length = 1 if x.dtype.name in OPERATORS[op].litert_dtypes else builder.draw_integer(1, 3)
    for _ in range(chain_length):
        node_count = len(builder.nodes)
        try:
            operand = (
                x if len(x.shape) in RANKS[op] else add_random_reshape(builder, x, builder.draw_choice(*RANKS[op]))
            )
            x = RECIPES[op](builder, operand)
        except HeliajaxError:
            # Scales drift along a chain, until an operator rejects them.
            del builder.nodes[node_count:]
        successors = [name for name in _SUCCESSORS if _is_valid_input(x, name)]
        if not successors:
            break
        op = builder.draw_choice(*successors)
    return builder


def assert_matches_oracle(builder, oracle, target=REFERENCE):
    """Asserts that the saved and loaded graph of a builder gives its oracle's values in every tensor."""
    graph = builder.build_graph()
    data = Model(graph).to_bytes()
    loaded, read_errors = read_graph(data)
    assert not read_errors
    model = Model(loaded, target)
    first_op = graph.nodes[0].op
    data_operand = graph.get_operands(graph.nodes[0])[OPERATORS[first_op].data_operand]
    is_in_micro = data_operand.dtype.name not in OPERATORS[first_op].litert_dtypes
    expected = oracle.stream(data, builder.samples, len(graph.outputs), is_in_micro)
    with jax.enable_x64(any(tensor.dtype.itemsize == 8 for tensor in builder.inputs)):
        actual = jax.jit(model.stream)(*builder.samples)
    producers = {index: node for node in graph.nodes for index in node.outputs}
    for index, actual_values, expected_values in zip(graph.outputs, jax.tree.leaves(actual), expected, strict=True):
        node = producers[index]
        message = f"{node} on {graph.get_operands(node)} gives {graph.tensors[index]}"
        np.testing.assert_array_equal(actual_values, expected_values.reshape(actual_values.shape), message, strict=True)


def main(first_seed, count, multipliers="float64"):
    oracle = Oracle()
    call_counts = collections.Counter()
    graph_count = 0
    failure_count = 0
    seed = first_seed
    while graph_count < count:
        builder = build_random_graph(seed)
        if builder.nodes:
            graph_count += 1
            call_counts.update(node.op for node in builder.nodes)
            try:
                assert_matches_oracle(builder, oracle, Target(core="reference", multipliers=multipliers))
            except Exception as error:
                failure_count += 1
                print(f"seed {seed}: {[node.op for node in builder.nodes]}: {error!r:.1200}", flush=True)
        seed += 1
        if seed % 200 == 0:
            print(f"{graph_count} graphs, {failure_count} failures, {time.process_time():.0f} s of CPU", flush=True)
        if seed % 1000 == 0:
            jax.clear_caches()
    oracle.close()
    seeds = f"seeds {first_seed} to {seed - 1}"
    print(f"{graph_count} graphs from {seeds}, {call_counts.total()} operators, {failure_count} failures")
    rarest_op = min(OPERATOR_NAMES, key=call_counts.__getitem__)
    print(f"{time.process_time():.0f} s of CPU; rarest: {rarest_op} {call_counts[rarest_op]}")
    return failure_count


if __name__ == "__main__":
    sys.exit(bool(main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])))
