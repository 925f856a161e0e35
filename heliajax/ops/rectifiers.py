"""ReLU and its variants as separate operators. After a weighted layer, a fused `activation` costs nothing."""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.kernels import relu_variants
from heliajax.kernels.elementwise import get_broadcast_shape
from heliajax.kernels.lowering import hoist_loop_invariants
from heliajax.kernels.precomputed_tables import look_up_int8, tabulate_int8
from heliajax.ops.activation import apply_activation, compute_activation_limits
from heliajax.ops.checks import require_symmetric, require_types
from heliajax.ops.decorators import requantizing_operator, same_scale_operator
from heliajax.ops.min_scales import MAX_GAIN, compute_requantize_min_scale
from heliajax.ops.registry import INT8, INT8_INT16, Prepared, get_bit_widths
from heliajax.ops.requantizers import make_requantizer, prepare_output, subtract_zero_point
from heliajax.ops.surrogate import (
    clamp_and_attach_gradient,
    get_dequantized,
    is_differentiable,
    is_float_mode,
    make_float_mode_result,
)
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, as_array
from heliajax.quant.fixed_point import INT32_MAX
from heliajax.quant.scales import (
    convert_to_float64,
    divide_float64,
    round_half_away,
    round_intermediate,
    round_to_float32_precision,
)
from heliajax.quant.tracing import get_array_namespace, is_concrete


def _prepare_relu(x: QArray, *, out: Grid) -> Prepared:
    require_types((8, 16), out, input=x)
    require_symmetric(input=x.grid, out=out)
    return prepare_output(round_intermediate(divide_float64(x.scale, out.scale), x.target), out, x.target)


@requantizing_operator(
    jax.nn.relu,
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=compute_requantize_min_scale,
    prepare=_prepare_relu,
)
def relu(x: QArray, *, out: Grid) -> Array:
    """Computes `max(x, 0)` and requantizes it.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_relu(x, out=out).requantizers["output"]
    return jnp.maximum(requantizer(subtract_zero_point(x), None, 2**x.bits), out.zero_point)


def _requantize_relu6(x: QArray, *, out: Grid) -> QArray | None:
    """Returns the RELU6 of a runtime that requantizes, which is a requantization with that fused activation."""
    if not x.target.variants.rescales_relu6:
        return None
    require_types((8, 16), out, input=x)
    surrogate = get_dequantized(x) if is_differentiable((x,)) else None
    if is_float_mode((x,)):
        return make_float_mode_result(apply_activation(get_dequantized(x), "relu6"), out, x.target)
    with jax.enable_x64(True):
        requantizer = make_requantizer(divide_float64(x.scale, out.scale), x.target, out.zero_point)
        unclamped = requantizer(subtract_zero_point(x), None, 2**x.bits)
    return clamp_and_attach_gradient(unclamped, out, "relu6", surrogate, x.target)


@same_scale_operator(
    lambda x: apply_activation(x, "relu6"),
    requantize=_requantize_relu6,
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
)
def relu6(x: QArray, *, out: Grid | None = None) -> Array:
    """Clamps to [0, 6] at the scale of the input.

    Only heliaAOT requantizes where a file gives the output another scale or zero point.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's quantization parameters. By default, the input's.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
    """
    require_types((8, 16), input=x)
    low, high = compute_activation_limits(x.grid, "relu6", x.target)
    return jnp.clip(x.codes, low.astype(x.dtype), high.astype(x.dtype))


def _prepare_leaky_relu(x: QArray, *, out: Grid, alpha: float) -> Prepared:
    require_types((8, 16), out, input=x)
    negative_scale = round_intermediate(convert_to_float64(x.scale) * convert_to_float64(np.float32(alpha)), x.target)
    requantizers = {}
    for name, scale in (("positive", x.scale), ("negative", negative_scale)):
        ratio = round_intermediate(divide_float64(scale, out.scale), x.target)
        requantizers[name] = make_requantizer(ratio, x.target, out.zero_point)
    return Prepared(requantizers)


@requantizing_operator(
    lambda x, alpha: jax.nn.leaky_relu(x, alpha),
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=lambda x, alpha=0.0: x.scale * (max(abs(alpha), 1) / MAX_GAIN),
    prepare=_prepare_leaky_relu,
)
def leaky_relu(x: QArray, *, out: Grid, alpha: float = 0.01) -> Array:
    """Computes `x` where it is non-negative and `alpha * x` elsewhere.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.
        alpha: The slope for negative inputs.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizers = _prepare_leaky_relu(x, out=out, alpha=alpha).requantizers
    return relu_variants.leaky_relu(
        subtract_zero_point(x), requantizers["positive"], requantizers["negative"], 2**x.bits
    )


def _prepare_prelu(x: QArray, slopes: QArray, *, out: Grid) -> Prepared:
    require_types((8, 16), out, input=x)
    require_types((8,), slopes=slopes)
    get_broadcast_shape(x.codes, slopes.codes)
    negative_scale = convert_to_float64(x.scale) * convert_to_float64(slopes.scale)
    positive = make_requantizer(divide_float64(x.scale, out.scale), x.target, out.zero_point)
    negative = make_requantizer(divide_float64(negative_scale, out.scale), x.target, out.zero_point)
    return Prepared({"positive": positive, "negative": negative})


@requantizing_operator(
    lambda x, slopes: jnp.where(x >= 0, x, x * slopes),
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    weight_operands=(1,),
    min_scale=lambda x, slopes: x.scale / MAX_GAIN * jnp.maximum(slopes.scale * 255, 1),
    prepare=_prepare_prelu,
)
def prelu(x: QArray, slopes: QArray, *, out: Grid) -> Array:
    """Computes `x` where it is non-negative and `slopes * x` elsewhere.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        slopes: int8 `QArray` with one scale that broadcasts with `x`. It is int8 for an int16 input too.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` with the broadcast shape.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizers = _prepare_prelu(x, slopes, out=out).requantizers
    positive, negative = requantizers["positive"], requantizers["negative"]
    return relu_variants.prelu(subtract_zero_point(x), subtract_zero_point(slopes), positive, negative, 2**x.bits)


def _prepare_elu(x: QArray, *, out: Grid) -> Prepared:
    """Fills the table of 256 outputs as the device does, rounding to float32 after each operation."""
    require_types((8,), out, input=x)
    xp = get_array_namespace(x.grid, out)
    centered = np.arange(-128, 128, dtype=np.int32) - xp.asarray(x.zero_point)
    inputs = round_to_float32_precision(convert_to_float64(x.scale) * convert_to_float64(centered))
    exponentials = round_to_float32_precision(xp.exp(xp.minimum(inputs, 0)))
    outputs = xp.where(inputs < 0, round_to_float32_precision(exponentials - 1), inputs)
    inverse_scale = round_to_float32_precision(divide_float64(1, out.scale))
    rounded = round_half_away(round_to_float32_precision(outputs * inverse_scale))
    table = xp.clip(rounded, -(2**30), 2**30).astype(np.int32) + xp.asarray(out.zero_point)
    return Prepared(lookup={"table": table})


@requantizing_operator(
    jax.nn.elu,
    dtypes=INT8,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=compute_requantize_min_scale,
    prepare=_prepare_elu,
)
def elu(x: QArray, *, out: Grid) -> Array:
    """Computes `x` where it is non-negative and `exp(x) - 1` elsewhere, from a table of 256 entries.

    Args:
        x: int8 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    return look_up_int8(_prepare_elu(x, out=out).lookup["table"], x.codes)


def _prepare_hard_swish_int16(x: QArray, out: Grid) -> Prepared:
    """Derives the quantized values of 3 and 6, the right shift of the gate, and the requantizer of the product."""
    require_symmetric(input=x.grid, out=out)
    if is_concrete(x.scale):
        require(x.scale >= 2**-28, f"the input scale is {x.scale}; it must be 2**-28 or more")
    is_precomputed = x.target.variants.precomputes_in_float64
    round_to_precision = convert_to_float64 if is_precomputed else round_to_float32_precision
    quotients = round_to_precision(divide_float64(np.array([3, 6]), x.scale))
    relu_q3, relu_q6 = round_to_precision(quotients + 0.5).clip(max=INT32_MAX).astype(np.int64)
    # The prescale is the smallest right shift of the gate for which the product fits int32.
    prescales = np.arange(17)
    if is_precomputed:
        max_gate = get_array_namespace(x.scale).minimum(32767 + relu_q3, relu_q6)
        max_products = 32767 * ((max_gate + ((1 << prescales) >> 1)) >> prescales)
    else:
        max_products = (32767 * relu_q6) >> prescales
    prescale = (max_products > INT32_MAX).sum()
    input_scale = convert_to_float64(x.scale)
    ratio = divide_float64(input_scale * input_scale, 6 * convert_to_float64(out.scale)) * (1 << prescale)
    constants = {"relu_q3": relu_q3, "relu_q6": relu_q6, "prescale": prescale}
    output = make_requantizer(ratio, x.target)
    return Prepared({"output": output}, {name: value.astype(np.int32) for name, value in constants.items()})


def _prepare_hard_swish(x: QArray, *, out: Grid) -> Prepared:
    require_types(get_bit_widths("hard_swish", x), out, input=x)
    if x.bits == 16:
        return _prepare_hard_swish_int16(x, out)
    if x.target.variants.precomputes_in_float64:
        return Prepared(lookup={"table": tabulate_int8("HARDSWISH", x.grid, out)})
    # The kernel shifts its input left by 7 bits. Its gate maps the real value 3 to 32768.
    shifted_scale = convert_to_float64(x.scale) / 128
    gate = make_requantizer(round_intermediate(divide_float64(shifted_scale, 3 / 32768), x.target), x.target)
    output = make_requantizer(
        round_intermediate(divide_float64(shifted_scale, out.scale), x.target), x.target, out.zero_point
    )
    if is_concrete(output.shift):
        message = f"the output scale is {out.scale}; it must exceed 1/128 of the input scale {x.scale}"
        require(as_array(output.shift) <= 0, message)
    return Prepared({"gate": gate, "output": output})


@requantizing_operator(
    jax.nn.hard_swish,
    dtypes=INT8,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=lambda x: x.scale / 2**6,
    prepare=_prepare_hard_swish,
)
def hard_swish(x: QArray, *, out: Grid) -> Array:
    """Computes `x * relu6(x + 3) / 6`.

    Args:
        x: int8 `QArray` of rank 6 at most. heliaRT and heliaAOT also take int16.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    prepared = _prepare_hard_swish(x, out=out)
    if "table" in prepared.lookup:
        return look_up_int8(prepared.lookup["table"], x.codes)
    output = prepared.requantizers["output"]
    if x.bits == 16:
        return output(relu_variants.multiply_by_gate(x.codes, **prepared.constants))
    gate = prepared.requantizers["gate"]
    parameters = hoist_loop_invariants(*map(as_array, (gate.multiplier, gate.shift, output.multiplier, output.shift)))
    return relu_variants.hard_swish(subtract_zero_point(x), *parameters) + out.zero_point
