"""Builds graphs by hand or at random, each with samples for its inputs."""

import jax
import numpy as np

from heliajax.graph import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Grid, Target
from heliajax.quant.argument_checks import make_hashable

REFERENCE = Target(core="reference")
SAMPLE_COUNT = 8


def _get_default_limits(element_type):
    if isinstance(element_type, Grid):
        return element_type.low, element_type.high
    return (0, 255) if element_type == "uint8" else (-120, 120)


class Builder:
    """Builds a graph one tensor and node at a time. Methods take and return `Tensor`s.

    An `element_type` is a `Grid` for a quantized tensor, and a dtype otherwise. Every `low` and `high` is inclusive.
    """

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.tensors = []
        self.nodes = []
        self.inputs = []
        self.samples = []

    def draw_choice(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_flag(self):
        return self.draw_choice(False, True)

    def draw_integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def draw_integers(self, count, low, high):
        return tuple(self.draw_integer(low, high) for _ in range(count))

    def draw_axis(self, rank):
        return self.draw_integer(-rank, rank - 1)

    def draw_scale(self, typical, octaves=2):
        """Returns a scale near `typical`. One in three is a power of two times it, which makes ties common."""
        exponent = self.rng.uniform(-octaves, octaves)
        exponent = self.draw_choice(exponent, exponent, round(exponent))
        return np.float32(typical * 2.0**exponent)

    def draw_grid(self, typical_scale, bits=8, octaves=2):
        zero_point = 0
        if bits == 8:
            zero_point = self.draw_choice(
                -128, 0, 127, *self.draw_integers(2, -128, 127), *self.draw_integers(4, -30, 30)
            )
        return Grid.of(self.draw_scale(typical_scale, octaves), zero_point, bits)

    def draw_grid_near(self, x, gain=1.0):
        """Returns quantization parameters that suit `gain` times the values of `x`."""
        return self.draw_grid(x.scale * gain, x.grid.bits)

    def draw_values(self, shape, element_type, low=None, high=None):
        """Returns a random array. Integers are uniform, and floats are normal."""
        dtype = np.dtype(getattr(element_type, "dtype", element_type))
        if dtype.kind in "bf":
            floats = self.rng.normal(size=shape) * 3
            return np.asarray(floats > 0 if dtype.kind == "b" else floats, dtype)
        default_low, default_high = _get_default_limits(element_type)
        low = default_low if low is None else low
        high = default_high if high is None else high
        return np.asarray(self.rng.integers(low, high, shape, endpoint=True), dtype)

    def add_tensor(self, shape, element_type, data=None, variable=False):
        grid = element_type if isinstance(element_type, Grid) else None
        dtype = grid.dtype if grid else np.dtype(element_type)
        tensor = Tensor(f"t{len(self.tensors)}", tuple(map(int, shape)), dtype, grid, data, variable)
        self.tensors.append(tensor)
        return tensor

    def add_constant(self, shape, element_type, low=None, high=None, data=None):
        if data is None:
            data = self.draw_values(shape, element_type, low, high)
        data = np.array(data, getattr(element_type, "dtype", element_type))
        return self.add_tensor(shape, element_type, data.reshape(shape))

    def add_input(self, shape, element_type, low=None, high=None):
        """Adds an input. Quantized samples are random, all `low`, all `high`, a mix of the two, and small."""
        samples = self.draw_values((SAMPLE_COUNT, *shape), element_type, low, high)
        if isinstance(element_type, Grid):
            low = element_type.low if low is None else low
            high = element_type.high if high is None else high
            samples[1] = low
            samples[2] = high
            samples[3] = self.rng.choice([low, high], shape)
            small_values = samples[4:6] // self.draw_choice(4, 16, 100) + element_type.zero_point
            samples[4:6] = np.clip(small_values, low, high)
        self.inputs.append(self.add_tensor(shape, element_type))
        self.samples.append(samples)
        return self.inputs[-1]

    def add_operand(self, shape, element_type, low=None, high=None):
        """Adds an input or a constant, chosen at random."""
        add_tensor = self.draw_choice(self.add_input, self.add_constant)
        return add_tensor(shape, element_type, low, high)

    def add_node(self, op, operands, outputs, **attributes):
        """Adds a node without validating it."""
        indices = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        input_indices = tuple(tensor and indices[id(tensor)] for tensor in operands)
        output_indices = tuple(tensor and indices[id(tensor)] for tensor in outputs)
        static = {name: make_hashable(value) for name, value in attributes.items()}
        self.nodes.append(Node(op, input_indices, output_indices, static))

    def add_call(self, op, *operands, **attributes):
        """Adds a node whose outputs are inferred by tracing the operator, and returns the first output."""
        operator = OPERATORS[op]
        grids = []
        out = {"out": attributes.pop("out")} if "out" in attributes else {}
        static = {name: make_hashable(value) for name, value in attributes.items()}

        def wrap_operand(tensor, value):
            return tensor and tensor.holding(tensor.data if tensor.constant else value, REFERENCE)

        def apply_operator(values):
            result = operator.exact(*map(wrap_operand, operands, values), **out, **static)
            results = result if isinstance(result, tuple) else (result,)
            results = results[: len(results) - len(operator.updates)]
            grids.extend(getattr(y, "grid", None) for y in results)
            return [get_codes(y) for y in results]

        abstract_values = [tensor and jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in operands]
        with jax.enable_x64(True):
            results = jax.eval_shape(apply_operator, abstract_values)
        outputs = [self.add_tensor(y.shape, grid or y.dtype) for y, grid in zip(results, grids, strict=True)]
        self.add_node(op, operands, outputs, **static)
        return outputs[0] if outputs else None

    def build_graph(self):
        """Returns the graph, with every computed tensor as an output."""
        inputs = tuple(self.tensors.index(tensor) for tensor in self.inputs)
        outputs = tuple(index for node in self.nodes for index in node.outputs)
        return Graph(tuple(self.tensors), tuple(self.nodes), inputs, outputs)
