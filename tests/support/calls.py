"""Compares one operator call with TFLite Micro, and its gradient with that of a float reference."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import heliajax as hj
from heliajax import Grid, QArray, Target
from heliajax.formats.tflite.writer import encode_graph
from heliajax.graph import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from tests.support.tflite_micro import assert_same, create_interpreter

REFERENCE = Target(core="reference")


def make_qarray(codes, scale, zero_point=0, bits=8, axis=None, target=REFERENCE):
    grid = Grid.of(scale, zero_point, bits, axis)
    return QArray(np.asarray(codes, grid.dtype), grid, target=target)


def set_target(target, *operands):
    """Returns the operands with their target replaced. `None` stays `None`."""
    return [x and replace(x, target=target) for x in operands]


def draw_grid(rng, bits, magnitude):
    """Returns quantization parameters that span about `2 * magnitude`, with a random zero point for int8."""
    scale = magnitude * 2.0 ** rng.uniform(-0.5, 0.5) / 2 ** (bits - 1)
    zero_point = rng.integers(-100, 100) if bits == 8 else 0
    return Grid.of(scale, zero_point, bits)


def draw_activations(rng, shape, bits, magnitude=1.0):
    """Returns a random `QArray` whose first two elements are the minimum and maximum of its type."""
    grid = draw_grid(rng, bits, magnitude)
    codes = rng.integers(grid.low, grid.high, shape, grid.dtype, endpoint=True)
    codes.flat[:2] = grid.low, grid.high
    return QArray(codes, grid, target=REFERENCE)


def draw_weights(rng, shape, magnitude=1.0, bits=8, axis=None):
    """Returns symmetric weights. Per-channel scales differ by a factor of up to 16."""
    qmax = 2 ** (bits - 1) - 1
    exponent = rng.uniform(-0.5, 0.5) if axis is None else rng.uniform(-3, 1, shape[axis])
    scale = magnitude / qmax * 2.0**exponent
    codes = rng.integers(-qmax, qmax, shape, endpoint=True)
    return make_qarray(codes, scale, 0, bits, axis)


def draw_bias(rng, size, x, filter, bits=32):
    scale = x.scale * filter.scale
    qmax = 2 ** (bits - 1) - 1
    codes = np.clip(rng.uniform(-0.5, 0.5, size) / scale, -qmax, qmax)
    return make_qarray(codes, scale, 0, bits, 0 if scale.ndim else None)


def get_first_result(result):
    return result[0] if isinstance(result, tuple) else result


def serialize_call(op, operands, result, input_count=1, **attributes):
    """Returns the `.tflite` file of a call that gave `result`. The first `input_count` operands are inputs."""
    state_positions = OPERATORS[op.__name__].updates
    tensors = []
    indices = []
    for position, x in enumerate(operands):
        if x is None:
            indices.append(None)
            continue
        is_state = position in state_positions
        data = None if position < input_count or is_state else np.asarray(x.codes)
        indices.append(len(tensors))
        tensors.append(Tensor(f"operand_{position}", x.shape, x.dtype, x.grid, data, is_state))
    tensors.append(Tensor("result", result.shape, result.dtype, jax.tree.map(np.asarray, result.grid)))
    defaults = op.__wrapped__.__kwdefaults__ or {}
    attributes = defaults | attributes
    attributes.pop("out", None)
    outputs = (len(tensors) - 1,)
    node = Node(op.__name__, tuple(indices), outputs, attributes)
    return encode_graph(Graph(tuple(tensors), (node,), tuple(range(input_count)), outputs))


def invoke_micro(micro, *operands):
    for index, x in enumerate(operands):
        micro.set_input(np.asarray(x.codes), index)
    micro.invoke()
    return micro.get_output(0)


def assert_matches_micro(op, operands, input_count=1, check_loaded=False, **attributes):
    """Asserts that the call gives TFLite Micro's integers, and returns its result.

    The call's scales are traced. With `check_loaded`, the loaded file, whose scales are constant, is checked too.
    """
    result = get_first_result(op(*operands, **attributes))
    data = serialize_call(op, operands, result, input_count, **attributes)
    expected = invoke_micro(create_interpreter(data), *operands[:input_count])
    assert_same(result.codes, expected)
    if check_loaded:
        model = hj.load(data, target=operands[0].target)
        batches = [x.codes[None] for x in operands[:input_count]]
        assert_same(model(*batches)[0], expected)
    return result


def assert_gradient(op, reference, operands, saturates=True, tolerance=1e-4, **attributes):
    """Asserts that each operand's gradient is that of `reference` clipped to the output's range.

    Outputs within 2 LSB of a limit get a zero cotangent, because rounding decides whether they are clamped. With
    `saturates`, the case must have values both inside and outside the range.
    """
    floats = [x.grid.dequantize(np.asarray(x.codes)) for x in operands]

    def apply_operator(floats):
        differentiable = [replace(x, values=real) for x, real in zip(operands, floats, strict=True)]
        y = get_first_result(op(*differentiable, **attributes))
        return y.values, y.grid

    @jax.jit
    def compute_gradients(floats):
        _, backward, grid = jax.vjp(apply_operator, floats, has_aux=True)
        float_output, float_backward = jax.vjp(lambda xs: reference(*xs), floats)
        low, high = ((code - grid.zero_point) * grid.scale for code in (grid.low, grid.high))
        low = jnp.maximum(low, 0) if attributes.get("activation") == "relu" else low
        margin = 2 * grid.scale if saturates else -np.inf
        is_inside = (float_output > low + margin) & (float_output < high - margin)
        is_outside = ~is_inside & ((float_output < low - margin) | (float_output > high + margin))
        cotangent = np.random.default_rng(0).normal(size=float_output.shape).astype(np.float32)
        (gradients,) = backward(cotangent * (is_inside | is_outside))
        (float_gradients,) = float_backward(cotangent * is_inside)
        return is_inside, is_outside, gradients, float_gradients

    is_inside, is_outside, gradients, float_gradients = jax.device_get(compute_gradients(floats))
    assert is_inside.any()
    assert is_outside.any() or not saturates
    for actual, expected in zip(gradients, float_gradients, strict=True):
        assert np.any(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
