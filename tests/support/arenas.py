"""Reads the arena that the TFLite Micro Python runtime plans, and builds graphs for the optimizer."""

import re
from dataclasses import replace

import numpy as np

from heliajax.errors import HeliajaxError
from heliajax.quant import Grid
from tests.support.graphs import Builder
from tests.support.recipes import RANKS, RECIPES, add_random_reshape
from tests.support.tflite_micro import MODELS, create_interpreter

CORPUS = {
    f"{path.parent.name}/{path.stem}": path
    for path in sorted(MODELS.glob("*/*.tflite"))
    if not re.search("^float$|^refused$", path.parent.name) and "_float" not in path.stem
}

_UNARY_OPS = (
    *("reshape", "transpose", "squeeze", "expand_dims") * 3,
    *("relu", "leaky_relu", "hard_swish", "tanh", "logistic", "softmax", "mean", "reduce_max", "argmax", "reverse"),
    *("pad", "slice", "strided_slice", "split", "concatenate", "add", "sub", "mul", "maximum", "prelu", "requantize"),
    *("conv_2d", "depthwise_conv_2d", "fully_connected", "max_pool_2d", "average_pool_2d"),
)


def read_planned_bytes(data, capfd):
    """Returns the size of the arena's head that TFLite Micro prints for the file `data`."""
    capfd.readouterr()
    create_interpreter(data).print_allocations()
    return int(re.search(r"head (\d+)", capfd.readouterr().err)[1])


def stream_file(data, samples, output_count):
    """Returns TFLite Micro's outputs for each of `samples` in turn, from one interpreter."""
    interpreter = create_interpreter(data)
    outputs = []
    for sample in zip(*samples, strict=True):
        for index, x in enumerate(sample):
            interpreter.set_input(np.array(x), index)
        interpreter.invoke()
        outputs += [interpreter.get_output(index) for index in range(output_count)]
    return tuple(outputs)


def build_with_leaf_outputs(builder):
    """Returns the graph of `builder`, whose outputs are only the tensors that no node reads."""
    graph = builder.build_graph()
    operands = {index for node in graph.nodes for index in node.inputs}
    return replace(graph, outputs=tuple(index for index in graph.outputs if index not in operands))


def build_branching_graph(seed, step_count=10):
    """Returns a builder with a random int8 graph that has branches, joins and many layout changes."""
    builder = Builder(seed)
    values = [builder.add_input((1, *builder.draw_integers(3, 1, 5)), Grid.of(0.05, builder.draw_integer(-9, 9)))]
    for _ in range(step_count):
        x = builder.draw_choice(*values[-3:])
        partners = [y for y in values if y.shape == x.shape and y is not x]
        op = builder.draw_choice(*_UNARY_OPS)
        node_count = len(builder.nodes)
        try:
            if partners and builder.draw_flag():
                op = builder.draw_choice("add", "sub")
                y = builder.add_call(op, x, builder.draw_choice(*partners), out=builder.draw_grid_near(x, 2))
            else:
                operand = x if len(x.shape) in RANKS[op] else add_random_reshape(builder, x, RANKS[op][-1])
                y = RECIPES[op](builder, operand)
        except HeliajaxError:
            del builder.nodes[node_count:]
            continue
        if y.grid and y.dtype == np.int8 and y.shape and 0 < np.prod(y.shape) <= 600:
            values.append(y)
    return builder
