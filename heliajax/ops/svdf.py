"""SVDF, one time step per call, as a pure function of its state."""

from dataclasses import replace

import jax
import numpy as np

from heliajax.errors import DTypeError, require
from heliajax.kernels.svdf import accumulate_over_time, append_to_state, compute_features
from heliajax.ops.activation import apply_activation
from heliajax.ops.checks import require_no_zero_point, require_symmetric, require_types
from heliajax.ops.decorators import custom_operator
from heliajax.ops.min_scales import compute_requantize_min_scale
from heliajax.ops.registry import INT8, Prepared
from heliajax.ops.requantizers import compute_product_ratio, make_requantizer
from heliajax.ops.surrogate import (
    clamp_and_attach_gradient,
    get_dequantized,
    is_differentiable,
    is_float_mode,
    make_float_mode_result,
)
from heliajax.quant import Grid, QArray, straight_through
from heliajax.quant.array_types import Array
from heliajax.quant.fixed_point import saturate
from heliajax.quant.scales import round_intermediate
from heliajax.quant.tracing import enable_x64, is_concrete


def _advance_state(state: Array, newest: Array, weights_time: Array) -> Array:
    """Returns the flat `state[N, F * T]` as `[N, F, T]`, with the oldest features dropped and `newest` appended."""
    batch_size, filter_count = newest.shape
    memory_size = weights_time.shape[-1]
    expected_shape = (batch_size, filter_count * memory_size)
    require(
        state.shape == expected_shape,
        f"the state has shape {state.shape}; it must be (batch, filters * memory), {expected_shape}",
    )
    return append_to_state(state.reshape(batch_size, filter_count, memory_size), newest)


def _run_float_svdf(
    x: Array,
    weights_feature: Array,
    weights_time: Array,
    bias: Array | None,
    state: Array,
    rank: int,
    activation: str | None,
) -> tuple[Array, Array]:
    memory = _advance_state(state, x @ weights_feature.T, weights_time)
    output = accumulate_over_time(memory, weights_time, rank)
    if bias is not None:
        output = output + bias
    return apply_activation(output, activation), memory.reshape(state.shape)


def _check_operands(
    x: QArray, weights_feature: QArray, weights_time: QArray, bias: QArray, state: QArray, out: Grid
) -> None:
    require_types((8,), out, input=x, weights_feature=weights_feature)
    require_types((8, 16), state=state, weights_time=weights_time)
    require_symmetric(state=state.grid)
    require_no_zero_point(weights_feature=weights_feature, weights_time=weights_time)
    shapes = [x.shape, weights_feature.shape, weights_time.shape]
    are_matrices = all(len(shape) == 2 for shape in shapes)
    require(are_matrices, f"the input and weights have shapes {shapes}; each needs two axes")
    if not isinstance(bias, QArray) or bias.bits != 32:
        raise DTypeError("the runtime needs a bias, a QArray of int32 codes; use zeros for none")
    if is_concrete(bias.grid, state.grid, weights_time.grid):
        bias_scale = np.asarray(bias.scale).flat[0]
        expected_scale = np.asarray(state.scale) * np.asarray(weights_time.scale)
        is_close = abs(bias_scale - expected_scale) < 1e-5
        require(is_close, f"the bias has scale {bias_scale}; it must be the state's times weights_time's")


@enable_x64
def _prepare_svdf(
    x: QArray, weights_feature: QArray, weights_time: QArray, bias: QArray, state: QArray, *, out: Grid, **_: object
) -> Prepared:
    _check_operands(x, weights_feature, weights_time, bias, state, out)
    target = x.target
    feature_ratio = compute_product_ratio(x.scale, weights_feature.scale, state.scale, target)
    output_ratio = compute_product_ratio(state.scale, weights_time.scale, out.scale, target)
    to_state = make_requantizer(round_intermediate(feature_ratio, target), target)
    to_output = make_requantizer(round_intermediate(output_ratio, target), target, out.zero_point)
    return Prepared({"input": to_state, "output": to_output})


@custom_operator(
    _run_float_svdf,
    updates=(4,),
    dtypes=INT8,
    access_pattern="last_axis",
    output_scale="free",
    weight_operands=(1, 2, 3),
    min_scale=compute_requantize_min_scale,
    prepare=_prepare_svdf,
)
def svdf(
    x: QArray,
    weights_feature: QArray,
    weights_time: QArray,
    bias: QArray,
    state: QArray,
    *,
    out: Grid,
    rank: int = 1,
    activation: str | None = None,
) -> tuple[QArray, QArray]:
    """Runs one time step of an SVDF layer with `F` filters and a memory of `T` steps.

    Args:
        x: int8 `QArray` `[N, K]`.
        weights_feature: int8 `QArray` `[F, K]`.
        weights_time: int8 or int16 `QArray` `[F, T]`.
        bias: int32 `QArray` `[F / rank]`, at the scale of `state` times that of `weights_time`.
        state: `QArray` `[N, F * T]` of the type of `weights_time`.
        out: The output's scale, zero point and width.
        rank: The number of filters per output unit.
        activation: **Ignored by the integer kernels.** For a ReLU, give `out` the zero point -128.

    Returns:
        The int8 output `[N, F / rank]` and the next state.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    operands = (x, weights_feature, weights_time, bias, state)
    requantizers = _prepare_svdf(*operands, out=out).requantizers
    target = x.target
    with jax.enable_x64(True):
        unclamped_features = compute_features(x.codes, weights_feature.codes, x.zero_point, requantizers["input"])
        zero_point = state.zero_point.astype(state.dtype)
        newest = saturate(unclamped_features, state.dtype) + zero_point
        memory = _advance_state(state.codes, newest, weights_time.codes)
        # Adding the zero point can wrap. The device library adds none, so wrapping back recovers its value.
        centered_memory = (memory.astype(np.int32) if target.core == "reference" else memory) - zero_point
        accumulators = accumulate_over_time(centered_memory, weights_time.codes, rank)
        unclamped = requantizers["output"](accumulators, bias.codes)
    next_state = QArray(memory.reshape(state.shape), state.grid, None, target)
    if not is_differentiable(operands):
        return clamp_and_attach_gradient(unclamped, out, None, None, target), next_state

    float_x, float_feature, float_time, float_bias, float_state = map(get_dequantized, operands)
    if is_float_mode(operands):
        floats = _run_float_svdf(float_x, float_feature, float_time, float_bias, float_state, rank, activation)
        return make_float_mode_result(floats[0], out, target), make_float_mode_result(floats[1], state.grid, target)
    centered_grid = replace(state.grid, zero_point=np.zeros((), np.int32))
    float_newest = clamp_and_attach_gradient(
        unclamped_features, centered_grid, None, float_x @ float_feature.T, target
    ).real
    float_memory = straight_through(
        centered_grid.dequantize(centered_memory), _advance_state(float_state, float_newest, float_time)
    )
    float_output = accumulate_over_time(float_memory, float_time, rank) + float_bias
    output = clamp_and_attach_gradient(unclamped, out, None, float_output, target)
    return output, replace(next_state, values=float_memory.reshape(state.shape))
