"""Times each operator family through each interface, relative to the machine's roofline limit.

    python benchmarks/operators.py [--small] [--model-only] [NAME ...]

The limit is the longer of two times: the operator's multiplications at the rate of a large int8 matrix product, and
its bytes at the rate of a memory copy. The rows furthest from their limit are printed first.
"""

import argparse
import math
import sys
import time
from functools import partial

import jax
import numpy as np
from flax import nnx

import heliajax as hj
from heliajax import nn, ops

# Sample shapes.
IMAGE = (24, 24, 32)
UNALIGNED = (23, 19, 13)
SEQUENCE = (100, 32)
VECTOR = (250,)


class WithFlippedOperand(nnx.Module):
    """Calls a two-input layer on `x` and on `x` reversed along axis 1."""

    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x, x[:, ::-1])


class ObservedOperator(nnx.Module):
    """Calls an operator with an observed output range."""

    def __init__(self, operator, **attributes):
        self.operator = operator
        self.range = nn.Range()
        self.apply_with_range = partial(nn.Range.apply, **attributes)

    def __call__(self, *inputs):
        return self.apply_with_range(self.range, self.operator, *inputs)


def make_weighted_factory(layer_class, *sizes, **options):
    return lambda: layer_class(*sizes, **options, rngs=nnx.Rngs(0))


def make_operator_factory(operator, **attributes):
    return lambda: partial(operator, **attributes)


def make_nonnegative_factory(operator, bits):
    """Returns a factory for `operator` applied to absolute values."""
    return lambda: nnx.Sequential(nn.Abs(), partial(operator, out=hj.Grid.of(2.0 ** (4 - bits), 0, bits)))


# For each name: a function that creates the layer, the shape of a sample, and the activation widths on the device.
CASES = {
    "conv": (make_weighted_factory(nn.Conv, 32, 32, (3, 3)), IMAGE, (8, 16)),
    "conv, odd": (make_weighted_factory(nn.Conv, 13, 21, (5, 3), (2, 1)), UNALIGNED, (8, 16)),
    "conv, int4": (make_weighted_factory(nn.Conv, 32, 32, (3, 3), weight_bits=4), IMAGE, (8,)),
    "conv, grouped": (make_weighted_factory(nn.Conv, 32, 32, (3, 3), feature_group_count=4), IMAGE, (8,)),
    "conv, dilated 1-D": (
        make_weighted_factory(nn.Conv, 32, 24, 5, kernel_dilation=4, padding="CAUSAL"),
        SEQUENCE,
        (8,),
    ),
    "depthwise": (make_weighted_factory(nn.DepthwiseConv, 32, (3, 3)), IMAGE, (8, 16)),
    "depthwise, odd": (make_weighted_factory(nn.DepthwiseConv, 13, (5, 5), 2, depth_multiplier=2), UNALIGNED, (8,)),
    "depthwise, long": (make_weighted_factory(nn.DepthwiseConv, 32, 41), SEQUENCE, (8,)),
    "transpose conv": (make_weighted_factory(nn.ConvTranspose, 32, 16, (3, 3), 2), IMAGE, (8, 16)),
    "fully connected": (make_weighted_factory(nn.Linear, 250, 100), VECTOR, (8, 16)),
    "batch matmul": (lambda: nnx.Sequential(lambda x: (x, x.swapaxes(1, 2)), nn.MatMul()), SEQUENCE, (8, 16)),
    "LSTM": (make_weighted_factory(nn.LSTM, 32, 32), SEQUENCE, (8, 16)),
    "SVDF": (make_weighted_factory(nn.SVDF, 32, 32, 8), (10, 32), (8,)),
    "add": (lambda: WithFlippedOperand(nn.Add()), UNALIGNED, (8, 16)),
    "mul": (lambda: WithFlippedOperand(nn.Mul()), UNALIGNED, (8, 16)),
    "div": (lambda: WithFlippedOperand(ObservedOperator(ops.div)), UNALIGNED, (8,)),
    "squared difference": (lambda: WithFlippedOperand(ObservedOperator(ops.squared_difference)), UNALIGNED, (8, 16)),
    "maximum": (lambda: WithFlippedOperand(ops.maximum), UNALIGNED, (8,)),
    "requantize": (lambda: ObservedOperator(ops.requantize), UNALIGNED, (8, 16)),
    "leaky relu": (nn.LeakyReLU, UNALIGNED, (8, 16)),
    "prelu": (lambda: nn.PReLU(13), UNALIGNED, (8,)),
    "elu": (nn.ELU, UNALIGNED, (8,)),
    "hard swish": (nn.HardSwish, UNALIGNED, (8,)),
    "logistic": (nn.Sigmoid, UNALIGNED, (8, 16)),
    "tanh": (nn.Tanh, UNALIGNED, (8, 16)),
    "rsqrt": (make_nonnegative_factory(ops.rsqrt, 8), UNALIGNED, (8,)),
    "rsqrt, 16": (make_nonnegative_factory(ops.rsqrt, 16), UNALIGNED, (16,)),
    "softmax": (make_operator_factory(ops.softmax), SEQUENCE, (8, 16)),
    "log softmax": (nn.LogSoftmax, SEQUENCE, (8,)),
    "l2 normalization": (make_operator_factory(ops.l2_normalization), SEQUENCE, (8,)),
    "mean, image": (lambda: nn.Mean((1, 2)), UNALIGNED, (8, 16)),
    "mean, channels": (lambda: nn.Mean(-1), IMAGE, (8,)),
    "reduce max": (make_operator_factory(ops.reduce_max, axis=1), IMAGE, (8,)),
    "cumsum": (lambda: ObservedOperator(ops.cumsum, axis=1), SEQUENCE, (8,)),
    "average pool": (lambda: nn.AvgPool((2, 2), 2), IMAGE, (8, 16)),
    "average pool, odd": (lambda: nn.AvgPool((5, 5), 1, "SAME"), UNALIGNED, (8,)),
    "max pool": (lambda: nn.MaxPool((2, 2), 2), IMAGE, (8, 16)),
    "max pool, odd": (lambda: nn.MaxPool((3, 3), 2, "SAME"), UNALIGNED, (8,)),
    "resize, nearest": (make_operator_factory(ops.resize_nearest_neighbor, size=(46, 38)), UNALIGNED, (8,)),
    "resize, bilinear": (make_operator_factory(ops.resize_bilinear, size=(46, 38)), UNALIGNED, (8,)),
    "pad": (make_operator_factory(ops.pad, margins=((0, 0), (1, 2), (2, 1), (0, 0))), UNALIGNED, (8,)),
    "concatenate": (lambda: WithFlippedOperand(partial(ops.concatenate, axis=3)), UNALIGNED, (8,)),
    "transpose": (make_operator_factory(ops.transpose, permutation=(0, 3, 1, 2)), UNALIGNED, (8,)),
    "depth to space": (make_operator_factory(ops.depth_to_space, block=2), IMAGE, (8,)),
}


def measure_cpu_seconds(function, *arguments):
    """Returns the lowest CPU time of six calls."""
    durations = []
    for _ in range(6):
        start_time = time.process_time()
        jax.block_until_ready(function(*arguments))
        durations.append(time.process_time() - start_time)
    return min(durations)


def measure_machine_rates():
    """Returns one core's multiply-accumulates per second, and its bytes read and written per second."""
    matrix = jax.numpy.ones((512, 512), np.int8)
    square_matrix = jax.jit(lambda matrix: jax.lax.dot(matrix, matrix, preferred_element_type=np.int32))
    macs_per_second = 512**3 / measure_cpu_seconds(square_matrix, matrix)

    source = np.ones(2**19, np.int8)
    bytes_per_second = 2 * source.size / measure_cpu_seconds(np.copyto, source.copy(), source)
    return macs_per_second, bytes_per_second


def measure_module(layer, inputs):
    """Returns the seconds of an eager call, a jitted call, and a jitted forward and backward pass."""
    definition, state = nnx.split(layer)

    def call_layer(state, inputs):
        return nnx.merge(definition, state)(inputs)

    def compute_integers(state, inputs):
        return call_layer(state, inputs).codes

    def compute_gradients(state, inputs):
        outputs, pullback = jax.vjp(lambda state, inputs: call_layer(state, inputs).real, state, inputs)
        state_gradients, input_gradient = pullback(outputs)
        float_gradients = [leaf for leaf in jax.tree.leaves(state_gradients) if leaf.dtype == np.float32]
        return float_gradients, input_gradient.values

    return [
        measure_cpu_seconds(layer, inputs),
        measure_cpu_seconds(jax.jit(compute_integers), state, inputs),
        measure_cpu_seconds(jax.jit(compute_gradients), state, inputs),
    ]


def measure_case(create_layer, sample_shape, bits, element_count, model_only):
    """Returns the seconds per sample of each interface, and the multiply-accumulates and bytes of one sample."""
    sample_count = max(element_count // math.prod(sample_shape), 1)
    x = np.random.default_rng(0).normal(size=(sample_count, *sample_shape)).astype(np.float32)
    quantize = nn.Quantize(bits=bits, target=hj.Target(core="reference"))
    layer = nnx.Sequential(create_layer())
    net = nnx.Sequential(quantize, layer)
    # One call in training mode sets the ranges.
    nnx.jit(lambda net, x: net(x).codes)(net, x[:2])
    net.eval()

    inputs = quantize(x)
    model = hj.convert(net, x)
    durations = [measure_cpu_seconds(model, np.asarray(inputs.codes))]
    if not model_only:
        durations += measure_module(layer, inputs)

    mac_count = hj.inspect(model)["macs"]
    byte_count = model.inputs[0].nbytes + model.outputs[0].nbytes
    return [seconds / sample_count for seconds in durations], mac_count, byte_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--small", action="store_true", help="one sample per call instead of four million values")
    parser.add_argument("--model-only", action="store_true")
    options = parser.parse_args()
    element_count = 1 if options.small else 2**22

    macs_per_second, bytes_per_second = measure_machine_rates()
    rates = f"{macs_per_second / 1e9:.0f} GMAC/s and {bytes_per_second / 1e9:.0f} GB/s"
    print(f"JAX {jax.__version__}: {rates} for each core.")

    rows = []
    for name in options.names:
        create_layer, shape, bit_widths = CASES[name]
        for bits in bit_widths:
            result = measure_case(create_layer, shape, bits, element_count, options.model_only)
            durations, mac_count, byte_count = result
            compute_seconds = mac_count * (bits // 8) / macs_per_second
            memory_seconds = byte_count / bytes_per_second
            ratio = durations[0] / max(compute_seconds, memory_seconds)
            duration_cells = " | ".join(f"{1e6 * seconds:.1f}" for seconds in durations)
            row = f"| {name} | {bits} | {ratio:.1f} | {duration_cells} |"
            rows.append((ratio, row))
            print(row, file=sys.stderr)

    print("Processor µs per sample.\n")
    print("| Operator | Bits | `Model` over limit | `Model` | Eager | `jit` | With backward pass |")
    print("|---" * 7 + "|")
    for _, row in sorted(rows, reverse=True):
        print(row)


if __name__ == "__main__":
    main()
