"""The network of a quantized model in plain float32 JAX, as a peer for timing. It shares no code with the kernels."""

import math

import jax
import jax.numpy as jnp
from jax import lax

ACTIVATIONS = {None: jnp.asarray, "relu": jax.nn.relu, "relu6": jax.nn.relu6}


def convolve(x, filter, bias=None, *, stride, dilation, padding, layout="OHWI", **_):
    group_count = x.shape[3] // filter.shape[layout.index("I")]
    y = lax.conv_general_dilated(x, filter, stride, padding, None, dilation, ("NHWC", layout, "NHWC"), group_count)
    return y if bias is None else y + bias


def fully_connect(x, filter, bias=None, **_):
    y = x.reshape(-1, filter.shape[1]) @ filter.T
    return y if bias is None else y + bias


def pool(x, combine, identity, *, size, stride, padding, **_):
    return lax.reduce_window(x, identity, combine, (1, *size, 1), (1, *stride, 1), padding)


OPERATORS = {
    "add": lambda a, b, **_: a + b,
    "average_pool_2d": lambda x, **options: pool(x, lax.add, 0.0, **options) / math.prod(options["size"]),
    "conv_2d": convolve,
    "depthwise_conv_2d": lambda *operands, **options: convolve(*operands, layout="IHWO", **options),
    "fully_connected": fully_connect,
    "max_pool_2d": lambda x, **options: pool(x, lax.max, -jnp.inf, **options),
    "mean": lambda x, axis, **_: x.mean(axis),
    "reshape": lambda x, **_: x,
    "softmax": lambda x, **_: jax.nn.softmax(x),
}


def build_float_function(graph):
    """Returns a function of one float32 sample, with the graph's dequantized weights."""
    constants = {index: tensor.dequantize(tensor.data) for index, tensor in enumerate(graph.tensors) if tensor.constant}

    def run_sample(x):
        values = constants | {graph.inputs[0]: x}
        for node in graph.nodes:
            (output,) = node.outputs
            y = OPERATORS[node.op](*(values.get(index) for index in node.inputs), **node.attributes)
            y = ACTIVATIONS[node.attributes.get("activation")](y)
            values[output] = y.reshape(graph.tensors[output].shape)
        return [values[index] for index in graph.outputs]

    return run_sample
