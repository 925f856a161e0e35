"""Graphs of one node with random constants, and examples that trigger each defect of the device library."""

import math
from dataclasses import replace

import numpy as np

from heliajax.graph import Graph, Node, Tensor
from heliajax.kernels.window import Window
from heliajax.quant import Grid

INPUT_QPARAMS = {8: Grid.of(0.037, -9), 16: Grid.of(0.00013, 0, 16)}
PROBABILITY_QPARAMS = {8: Grid.of(1 / 256, -128), 16: Grid.of(2**-15, 0, 16)}


def make_activation_tensor(name, shape, grid):
    return Tensor(name, tuple(map(int, shape)), grid.dtype, grid)


def make_constant_tensor(name, data, grid):
    return Tensor(name, data.shape, grid.dtype, grid, data.astype(grid.dtype))


def make_single_node_graph(op, inputs, output, **attributes):
    tensors = (*filter(None, inputs), output)
    node = Node(op, tuple(tensor and tensors.index(tensor) for tensor in inputs), (len(tensors) - 1,), attributes)
    input_indices = tuple(
        index for index, tensor in enumerate(tensors[:-1]) if tensor.data is None and not tensor.variable
    )
    return Graph(tensors, (node,), input_indices, node.outputs)


def make_weighted(op, x, filter, y, *, bits=8, bias=True, per_channel=True, fill=None, gain=1, **attributes):
    """Returns the graph of one weighted operator with the shapes `x`, `filter` and `y`.

    `bits` is 4 for int4 weights and 16 for int16 inputs. `bias` may be a width in bits. `fill` sets every weight.
    """
    rng, grid, max_weight = np.random.default_rng(0), INPUT_QPARAMS[max(bits, 8)], 7 if bits == 4 else 127
    scale = rng.uniform(0.005, 0.01, y[-1] if per_channel else ())
    axis = 3 * (op == "depthwise_conv_2d") if per_channel else None
    weights = rng.integers(-max_weight, max_weight + 1, filter) if fill is None else np.full(filter, fill)
    accumulator_range = max_weight * grid.high * math.sqrt(weights.size / y[-1]) / 3
    bias_qparams = Grid.of(
        grid.scale * scale, 0, 4 * grid.bits if bias is True else bias or 32, 0 if per_channel else None
    )
    inputs = [
        make_activation_tensor("x", x, grid),
        make_constant_tensor("filter", weights, Grid.of(scale, 0, min(bits, 8), axis)),
        make_constant_tensor("bias", rng.uniform(-accumulator_range, accumulator_range, y[-1]), bias_qparams),
    ]
    out = Grid.of(grid.scale * 0.02 * accumulator_range / grid.high / gain, 5 * (bits != 16), grid.bits)
    return make_single_node_graph(
        op, inputs[: 2 + bool(bias)], make_activation_tensor("y", y, out), **{"activation": None, **attributes}
    )


def make_conv(x, filter, stride=(1, 1), padding="SAME", dilation=(1, 1), *, depthwise=False, **options):
    y = (x[0], *Window.of(x, filter[1:3], stride, dilation, padding).output, filter[3 * depthwise])
    options |= {"stride": stride, "padding": padding, "dilation": dilation}
    if depthwise:
        return make_weighted("depthwise_conv_2d", x, filter, y, **options)
    return make_weighted("conv_2d", x, filter, y, int32_bias=False, joint_batch=x[0] > 1, **options)


def make_transpose_conv(x, filter, stride, padding, image, **options):
    y = (x[0], *image, filter[0])
    return make_weighted("transpose_conv", x, filter, y, stride=stride, padding=padding, output_shape=y, **options)


def make_fully_connected(x, outputs, **options):
    y = (*x[:-1], outputs)
    return make_weighted("fully_connected", x, (outputs, x[-1]), y, keepdims=True, int32_bias=False, **options)


def make_data_movement_graph(op, shapes, y, bits=8, **attributes):
    inputs = [make_activation_tensor(f"x{index}", shape, INPUT_QPARAMS[bits]) for index, shape in enumerate(shapes)]
    return make_single_node_graph(op, inputs, make_activation_tensor("y", y, INPUT_QPARAMS[bits]), **attributes)


def make_extremum(op, a, b, bits=8):
    return make_data_movement_graph(op, [a, b], np.broadcast_shapes(a, b), bits)


def make_transpose(x, permutation):
    return make_data_movement_graph("transpose", [x], [x[axis] for axis in permutation], permutation=tuple(permutation))


def make_pad(x, margins):
    return make_data_movement_graph("pad", [x], np.add(x, np.sum(margins, 1)), margins=margins)


def make_batch_matmul(a, b):
    y = make_activation_tensor("y", (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]), Grid.of(0.4, 3))
    inputs = [make_activation_tensor("a", a, INPUT_QPARAMS[8]), make_activation_tensor("b", b, INPUT_QPARAMS[8])]
    return make_single_node_graph("batch_matmul", inputs, y, adj_x=False, adj_y=False)


def make_softmax(shape, bits):
    return make_single_node_graph(
        "softmax",
        [make_activation_tensor("x", shape, INPUT_QPARAMS[bits])],
        make_activation_tensor("y", shape, PROBABILITY_QPARAMS[bits]),
        beta=1.0,
    )


def make_svdf(scale, zero_point):
    rng, state = np.random.default_rng(0), Grid.of(scale, zero_point)
    inputs = [
        make_activation_tensor("x", (1, 8), INPUT_QPARAMS[8]),
        make_constant_tensor("feature", rng.integers(-127, 128, (4, 8)), Grid.of(0.01)),
        make_constant_tensor("time", rng.integers(-127, 128, (4, 3)), Grid.of(0.01)),
        make_constant_tensor("bias", np.zeros(4), Grid.of(0.01 * scale, 0, 32)),
        replace(make_activation_tensor("state", (1, 12), state), variable=True),
    ]
    return make_single_node_graph(
        "svdf", inputs, make_activation_tensor("y", (1, 4), Grid.of(0.1)), rank=1, activation=None
    )


def make_div(divisor, scale):
    b = make_constant_tensor("b", np.array([divisor]), Grid.of(0.02))
    return make_single_node_graph(
        "div",
        [make_activation_tensor("a", (1, 256), INPUT_QPARAMS[8]), b],
        make_activation_tensor("y", (1, 256), Grid.of(scale)),
        activation=None,
    )


def make_lstm():
    rng, hidden, cell = np.random.default_rng(0), Grid.of(1 / 128), Grid.of(2**-11, 0, 16)
    weights = [make_constant_tensor(f"w{i}", rng.integers(-127, 128, (3, 3)), Grid.of(0.005)) for i in range(8)]
    biases = [
        make_constant_tensor(f"b{i}", np.zeros(3), Grid.of(INPUT_QPARAMS[8].scale * 0.005, 0, 32)) for i in range(4)
    ]
    state = [
        replace(make_activation_tensor(name, (1, 3), grid), variable=True)
        for name, grid in (("h", hidden), ("c", cell))
    ]
    inputs = [make_activation_tensor("x", (1, 2, 3), INPUT_QPARAMS[8]), *weights, *biases, *state]
    options = {"cell_clip": 0.0, "time_major": False, "cell_activation": "tanh"}
    return make_single_node_graph(
        "unidirectional_sequence_lstm", inputs, make_activation_tensor("y", (1, 2, 3), hidden), **options
    )


def add_weight_zero_point(graph):
    x, filter, *rest = graph.tensors
    filter = replace(filter, grid=replace(filter.grid, zero_point=filter.zero_point + 3))
    return replace(graph, tensors=(x, filter, *rest))


EXAMPLES = {
    "T1": [
        make_conv((1, 1, 16, 8), (4, 1, 5, 8), (1, 2)),
        make_conv((1, 1, 16, 8), (4, 1, 3, 8), (1, 2), "VALID", activation="relu"),
        make_conv((1, 1, 17, 1), (1, 1, 3, 4), (1, 4), "VALID", depthwise=True),
    ],
    "T2": [
        make_conv((1, 1, 27, 2), (4, 1, 5, 2), (1, 4), "VALID", bits=4),
        make_conv((1, 1, 25, 3), (4, 1, 4, 3), (1, 4), bits=4),
        make_conv((1, 1, 3, 4), (4, 1, 7, 4), bits=4),
    ],
    "T3": [add_weight_zero_point(make_fully_connected((1, 6), 8))],
    "T5": [make_conv((1, 2, 2, 8), (4, 1, 1, 8), gain=2**24)],
    "T6": [make_fully_connected((1, 512), 2, bits=16, per_channel=False, fill=-128)],
    "T7": [make_conv((1, 2, 2, 59), (3, 3, 3, 59), bits=16)],
    "T10": [make_conv((1, 2, 2, 130), (1, 2, 2, 130), depthwise=True, bias=False)],
    "T11": [
        make_fully_connected((1, 33), 6, bits=4, per_channel=False),
        make_fully_connected((2, 3, 34), 40, bits=4, per_channel=False),
        make_conv((1, 3, 3, 6), (40, 3, 3, 6), bits=4),
    ],
    "T12": [
        make_conv((1, 5, 3, 8), (1, 3, 3, 8), depthwise=True, bits=4),
        make_conv((1, 1, 9, 8), (1, 1, 3, 8), depthwise=True, bits=4),
    ],
    "T13": [make_conv((1, 2, 3, 4), (4, 2, 2, 4), bits=4), make_conv((1, 2, 3, 4), (64, 2, 2, 4), bits=4)],
    "P1": [make_conv((1, 3, 3, 3), (1, 2, 2, 3), dilation=(2, 2), depthwise=True, bits=4)],
    "P2": [make_conv((1, 1, 3, 600), (2, 1, 1, 600), bits=16, fill=127, gain=0.01)],
    "P3": [make_conv((1, 2, 2, 512), (2, 1, 1, 512), bits=16, fill=-128)],
    "P4": [make_extremum("maximum", (2, 3, 1, 1), (2, 3, 4, 5)), make_extremum("minimum", (1, 4, 2), (3, 1, 1))],
    "P5": [make_transpose_conv((1, 1, 3, 2), (2, 7, 2, 2), (1, 1), "SAME", (1, 3))],
    "P6": [make_conv((1, 3, 3, 4), (4, 2, 2, 2), bias=False)],
    "P7": [make_softmax((1, 600), 8)],
    "P8": [make_softmax((3, 1), 16)],
    "P9": [make_softmax((1, 9), 16)],
    "P10": [make_transpose_conv((2, 3, 6, 3), (4, 1, 1, 3), (1, 4), "SAME", (3, 24))],
    "P11": [make_transpose_conv((2, 3, 3, 2), (3, 2, 2, 2), (2, 2), "SAME", (5, 6))],
    "P12": [make_transpose_conv((1, 3, 3, 2), (3, 4, 4, 2), (2, 2), "SAME", (6, 6))],
    "P13": [make_transpose_conv((1, 3, 3, 2), (3, 3, 3, 2), (2, 2), "VALID", (8, 8))],
    "P14": [make_conv((1, 1, 33000, 2), (1, 1, 3, 2), depthwise=True, bits=16)],
    "P15": [make_transpose((3, 5), (0, 1))],
    "P16": [make_transpose((8, 9400), (1, 0))],
    "R1": [make_conv((1, 5, 5, 3), (8, 3, 3, 3), bits=16, bias=False)],
    "R2": [make_transpose_conv((1, 2, 2, 2), (3, 2, 2, 2), (2, 2), "SAME", (4, 4), bits=16, bias=False)],
    "R3": [make_conv((1, 3, 3, 4), (6, 2, 2, 2), bits=16), make_conv((2, 3, 2, 22), (11, 1, 1, 2), bits=4)],
    "R4": [make_transpose_conv((1, 2, 2, 2), (3, 2, 2, 2), (2, 2), "SAME", (4, 4), activation="relu6")],
    "R5": [
        make_fully_connected((1, 3, 7), 5, bits=16, activation="relu"),
        make_fully_connected((1, 7), 5, bits=16, bias=False),
    ],
    "R6": [make_fully_connected((1, 7), 5, bits=16, bias=32, per_channel=False)],
    "R7": [make_fully_connected((7,), 3), make_fully_connected((1, 2, 1, 2, 7), 3)],
    "R8": [make_fully_connected((1, 3, 8), 5, per_channel=False)],
    "R9": [
        make_extremum("maximum", (2, 3, 1, 2, 2), (2, 2), 16),
        make_extremum("minimum", (2, 1, 2, 1, 2), (3, 1, 3, 1)),
    ],
    "R10": [make_batch_matmul((2, 3, 2, 2, 4), (2, 4, 3)), make_batch_matmul((2, 1, 3, 2, 4), (2, 2, 1, 4, 3))],
    "R11": [make_pad((2, 2, 3, 2, 2), ((1, 0), (0, 0), (2, 1), (0, 0), (0, 1)))],
    "R12": [make_transpose((2, 3, 4, 5, 2), (4, 2, 3, 1, 0))],
    "R13": [make_svdf(1.0, 20)],
    "R14": [make_svdf(0.02, 0)],
    "R15": [make_data_movement_graph("space_to_batch_nd", [(1, 5, 3)], (2, 4, 3), block=(2,), margins=((2, 1),))],
    "R16": [make_div(0, 0.01), make_div(64, 0.1)],
    "R17": [make_lstm()],
}
"""The graphs that trigger each defect, by its id."""
