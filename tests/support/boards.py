"""Small models for the tests of reference outputs and dumps."""

import functools
from dataclasses import replace

import numpy as np

from heliajax import Grid, Model, load
from heliajax.graph import Graph, Node, Tensor
from tests.support.graphs import Builder

CHAIN_NAMES = ("serving_default_x:0", "net/dense/BiasAdd;net/relu", "Call:0")


def build_chain_graph(names=CHAIN_NAMES, bits=8):
    """Returns a graph with tensors of 3, 4 and 2 values, for the dump reader. It is never run."""
    qparams = Grid.of(0.1, 0, bits)
    tensors = tuple(
        Tensor(name, (1, size), qparams.dtype, qparams) for name, size in zip(names, (3, 4, 2), strict=True)
    )
    return Graph(tensors, (Node("relu", (0,), (1,)), Node("relu", (1,), (2,))), (0,), (2,))


def rename_tensors(model, names):
    """Returns `model` with `names` for its inputs and layer outputs."""
    graph = model.graph
    indices = [*graph.inputs, *(index for node in graph.nodes for index in node.outputs)]
    tensors = list(graph.tensors)
    for index, name in zip(indices, names, strict=True):
        tensors[index] = replace(tensors[index], name=name)
    return Model(replace(graph, tensors=tuple(tensors)))


def add_weighted_layer(builder, op, x, shape, out, **attributes):
    """Adds a layer with a scale per channel and a bias."""
    axis = 3 if op == "depthwise_conv_2d" else 0
    scales = builder.rng.uniform(0.004, 0.008, shape[axis])
    filter = builder.add_constant(shape, Grid.of(scales, 0, axis=axis), -127, 127)
    bias = builder.add_constant(scales.shape, Grid.of(filter.scale * x.scale, 0, 4 * x.grid.bits, 0), -3000, 3000)
    return builder.add_call(op, x, filter, bias, out=out, **attributes)


def finish_model(builder):
    """Returns the model whose only output is the last layer's."""
    graph = builder.build_graph()
    return Model(replace(graph, outputs=graph.outputs[-1:]))


@functools.cache
def build_network():
    """Returns a model of a convolution, a reshape and two fully connected layers."""
    builder = Builder(1)
    x = builder.add_input((1, 5, 4, 2), Grid.of(0.05, -9))
    geometry = {"stride": (2, 1), "dilation": (1, 1), "padding": "SAME"}
    x = add_weighted_layer(builder, "conv_2d", x, (3, 3, 2, 2), Grid.of(0.06, -100), activation="relu6", **geometry)
    x = builder.add_call("reshape", x, shape=(1, 36))
    x = add_weighted_layer(builder, "fully_connected", x, (6, 36), Grid.of(0.1, 5), activation=None, keepdims=True)
    add_weighted_layer(builder, "fully_connected", x, (2, 6), Grid.of(0.1, -3), activation=None, keepdims=True)
    return rename_tensors(finish_model(builder), ["x", "conv", "flat", "hidden", "logits"])


@functools.cache
def build_running_sum():
    """Returns a stateful model whose output is the sum of the inputs since the reset."""
    builder, qparams = Builder(), Grid.of(1.0, 0)
    x, state = (
        builder.add_input((1, 2), qparams),
        builder.add_tensor((1, 2), qparams, np.zeros((1, 2), np.int8), variable=True),
    )
    total = builder.add_call("add", x, builder.add_call("read_variable", state), out=qparams, activation=None)
    builder.add_call("assign_variable", state, total)
    return finish_model(builder)


@functools.cache
def build_quarter_model():
    """Returns a model that multiplies by 0.25 twice: in the device library, then in a TFLite Micro kernel."""
    builder = Builder()
    x = builder.add_input((1, 4), Grid.of(1.0, 0))
    identity = builder.add_constant((4, 4), Grid.of(1.0, 0), data=np.eye(4))
    x = builder.add_call("fully_connected", x, identity, None, out=Grid.of(4.0, 0), activation=None, keepdims=True)
    builder.add_call("requantize", x, out=Grid.of(16.0, 0))
    return rename_tensors(finish_model(builder), ["x", "dense", "y"])


def build_delay_line(initial):
    """Returns a model whose output is the input from two time steps earlier."""
    builder, qparams = Builder(), Grid.of(0.1, 3)
    x, history = builder.add_input((1, 1), qparams), builder.add_tensor((1, 2), qparams, initial, variable=True)
    joined = builder.add_call("concatenate", builder.add_call("read_variable", history), x, axis=1)
    builder.add_call("assign_variable", history, builder.add_call("slice", joined, begin=(0, 1), size=(1, 2)))
    builder.add_call("slice", joined, begin=(0, 0), size=(1, 1))
    graph = builder.build_graph()
    return load(Model(replace(graph, outputs=graph.outputs[-1:])).to_bytes())
