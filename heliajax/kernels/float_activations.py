"""The float32 and float16 activations, with each operation rounded as the device rounds it.

`Target(core="m55")` selects the Helium code path, and every other core the scalar one. Helium flushes float32
subnormals to zero. A NaN input is returned unchanged. Gradients are those of the mathematical functions, not of
the lookup tables.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require, require_choice
from heliajax.quant.argument_checks import FLOAT16, FLOAT32, ArraySpec, device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.floats import FloatFormat, get_bits, get_magnitude_bits, is_nan
from heliajax.quant.gradients import straight_through
from heliajax.quant.target import DEFAULT_TARGET, Target

_SINGLE, _HALF = FloatFormat(np.float32), FloatFormat(np.float16)

# tanh over [0, 6] and 2**x over [0, 1]. The device's tables have nine decimals.
_TANH_TABLE = np.round(np.tanh(np.arange(385) / 64), 9)
_EXP2_TABLE = np.round(np.exp2(np.arange(257) / 256), 9)


def _look_up_segment(table: np.ndarray, position: jax.Array, format: FloatFormat) -> tuple[jax.Array, jax.Array]:
    """Returns the table entry below `position`, and the exact product that interpolation adds to it."""
    entries = table.astype(format.dtype).astype(np.float32)
    index = jnp.clip(position.astype(np.int32), 0, len(table) - 2)
    base = jnp.asarray(entries).at[index].get(mode="promise_in_bounds")
    slope = jnp.asarray(np.diff(entries)).at[index].get(mode="promise_in_bounds")
    return base.astype(np.float64), slope.astype(np.float64) * (position - index)


# The `_compute` functions take float64 values, and return them before their last rounding.


def _compute_tanh(x: jax.Array, format: FloatFormat, is_helium: bool, table_end: int = 4) -> jax.Array:
    table = _TANH_TABLE[: 64 * table_end + 1]
    base, increment = _look_up_segment(table, 64 * jnp.minimum(jnp.abs(x), table_end), format)
    # For float16, only the fused multiply-add has reference vectors. Either sum is exact in float64.
    is_fused = is_helium or format == _HALF
    # The table that ends at 4 includes its end, and the one that ends at 6 does not.
    is_saturated = jnp.abs(x) > 4 if table_end == 4 else jnp.abs(x) >= table_end
    interpolated = base + (increment if is_fused else format.round(increment))
    return jnp.copysign(jnp.where(is_saturated, 1.0, interpolated), x)


def _compute_sigmoid(x: jax.Array, format: FloatFormat, is_helium: bool) -> jax.Array:
    # Both types compute exp(-|x|) in float32, where a subnormal exponent gives 1 just as zero does.
    round_single = _SINGLE.round_normal
    exponent = round_single(jnp.maximum(-jnp.abs(x), -80) * _SINGLE.round_constant(np.log2(np.e)))
    integer_part = jnp.floor(format.round(exponent) if format == _HALF else exponent)
    base, increment = _look_up_segment(_EXP2_TABLE, 256 * round_single(exponent - integer_part), format)
    biased_exponent = jnp.maximum(integer_part, np.finfo(format.dtype).minexp).astype(np.int32) + 127
    significand = round_single(base + round_single(increment))
    power_of_two = lax.bitcast_convert_type(biased_exponent << 23, np.float32)
    exponential = significand * power_of_two.astype(np.float64)
    if format == _HALF:
        exponential = format.round(exponential)
    return round_single(jnp.where(x >= 0, 1.0, exponential) / round_single(1 + exponential))


def _compute_hard_swish(x: jax.Array, format: FloatFormat, is_fused: bool) -> jax.Array:
    # A subnormal product does not change the sum, however it is rounded.
    sixth = x * format.round_constant(1 / 6)
    if not is_fused:
        sixth = format.round_normal(sixth)
    return x * jnp.clip(format.round_normal(sixth + 0.5), 0, 1)


def _compute_hard_swish_f16(x: jax.Array, is_helium: bool) -> jax.Array:
    if not is_helium:
        return _SINGLE.round_normal(_compute_hard_swish(x, _SINGLE, is_fused=True))
    relu6 = jnp.clip(_HALF.round(x + 3), 0, 6)
    return x * _HALF.round(relu6 * _HALF.round_constant(1 / 6))


def _apply_formula(
    x: Array, format: FloatFormat, formula: Callable[[jax.Array], jax.Array], surrogate: Callable[[Array], Array]
) -> jax.Array:
    """Returns `formula(x)` rounded to `format`, with the gradient of `surrogate` in float32."""
    exact = jnp.where(is_nan(x), lax.stop_gradient(x), format.narrow(formula(format.widen(x))))
    approximate = surrogate(x.astype(np.float32)).astype(format.dtype)
    return jnp.asarray(straight_through(exact, approximate))


def _get_format(dtype: type[np.floating], is_helium: bool) -> FloatFormat:
    return FloatFormat(dtype, flushes_subnormals=is_helium and dtype == np.float32)


def _apply_prelu(input: Array, alpha: Array, alpha_name: str = "alpha", sums_parts: bool = False) -> jax.Array:
    """Returns `x >= 0 ? x : x * alpha`, or with `sums_parts`, `max(x, 0) + alpha * min(x, 0)`, which is never -0."""
    trailing_sizes = zip(alpha.shape[::-1], input.shape[::-1], strict=False)
    broadcasts = alpha.ndim <= input.ndim and all(size in (1, input_size) for size, input_size in trailing_sizes)
    require(broadcasts, f"{alpha_name} has shape {alpha.shape}; each axis must be 1 or match the input's {input.shape}")
    format = FloatFormat(input.dtype.type)

    def compute_exact(x: jax.Array) -> jax.Array:
        if not sums_parts:
            return jnp.where(x >= 0, x, x * format.widen(alpha))
        negative_part = format.round(format.widen(alpha) * jnp.where(x < 0, x, 0.0))
        total = jnp.where(x > 0, x, 0.0) + negative_part
        # XLA may drop an addition of +0, and with it the change of sign.
        return jnp.where(total == 0, 0.0, total)

    return _apply_formula(input, format, compute_exact, lambda x: jnp.where(x >= 0, x, x * alpha.astype(np.float32)))


def _apply_relu(x: Array, upper_limit: float, is_helium: bool) -> jax.Array:
    """Clamps `x` to [0, upper_limit] by its bit pattern. Helium also turns -0 and flushed subnormals into +0."""
    bits, zero_bits = get_bits(x), get_bits(np.zeros((), x.dtype))
    if is_helium:
        smallest_kept_bits = 2**23 if _get_format(x.dtype.type, is_helium).flushes_subnormals else 0
        becomes_zero = bits < smallest_kept_bits
    else:
        becomes_zero = (bits < 0) & (get_magnitude_bits(x) > 0)
    limit_bits = get_bits(np.array(upper_limit, x.dtype))
    clamped_bits = jnp.where(becomes_zero, zero_bits, jnp.minimum(bits, limit_bits))
    exact = lax.bitcast_convert_type(jnp.where(is_nan(x), bits, clamped_bits), x.dtype)
    surrogate = jnp.where((x > 0) & (x < upper_limit), x, 0)
    return jnp.asarray(straight_through(exact, surrogate))


class _NonlinearActivation(NamedTuple):
    formula: Callable[[jax.Array, FloatFormat, bool], jax.Array]
    surrogate: Callable[[Array], Array]
    has_helium_path: bool


_NONLINEAR_ACTIVATIONS = {
    "HARDSWISH": _NonlinearActivation(_compute_hard_swish, jax.nn.hard_swish, has_helium_path=True),
    "TANH": _NonlinearActivation(_compute_tanh, jnp.tanh, has_helium_path=True),
    "SIGMOID": _NonlinearActivation(_compute_sigmoid, jax.nn.sigmoid, has_helium_path=False),
}
# heliaCORE extends the float32 table. Upstream CMSIS-NN, and both libraries in float16, end it at 4.
_EXTENDED_TANH = _NONLINEAR_ACTIVATIONS["TANH"]._replace(formula=functools.partial(_compute_tanh, table_end=6))
_RELU_UPPER_LIMITS = {"RELU": np.inf, "RELU6": 6}


def _apply_activation(input: Array, type: str, act_param: Array, target: Target) -> jax.Array:
    name = type.upper() if isinstance(type, str) else type
    require_choice("type", name, ("NONE", *_RELU_UPPER_LIMITS, "LEAKY_RELU", *_NONLINEAR_ACTIVATIONS))
    is_helia_core = target.record.library == "helia_core"
    if name == "NONE":
        return jnp.asarray(input)
    if name in _RELU_UPPER_LIMITS:
        return _apply_relu(input, _RELU_UPPER_LIMITS[name], target.core == "m55")
    if name == "LEAKY_RELU":
        return _apply_prelu(input, act_param, "act_param", sums_parts=is_helia_core and input.dtype == np.float16)
    has_extended_table = name == "TANH" and is_helia_core and input.dtype == np.float32
    activation = _EXTENDED_TANH if has_extended_table else _NONLINEAR_ACTIVATIONS[name]
    is_helium = activation.has_helium_path and target.core == "m55"
    format = _get_format(input.dtype.type, is_helium)
    return _apply_formula(input, format, lambda x: activation.formula(x, format, is_helium), activation.surrogate)


@device_function(input=FLOAT32, act_param=ArraySpec(np.float32))
def activation_f32(
    input: ArrayLike, type: str, act_param: ArrayLike = 0.0, *, target: Target = DEFAULT_TARGET
) -> jax.Array:
    """Applies `"NONE"`, `"RELU"`, `"RELU6"`, `"LEAKY_RELU"`, `"HARDSWISH"`, `"TANH"` or `"SIGMOID"` to `input`.

    `act_param` is the slope of the leaky ReLU. Tanh and sigmoid interpolate tables. Tanh is 1 from 6 up with
    heliaCORE, and beyond 4 with upstream CMSIS-NN. Helium fuses the multiply-add of tanh and hard swish. Leaky ReLU
    and sigmoid have only scalar code.
    """
    return _apply_activation(as_array(input), type, as_array(act_param), target)


@device_function(input=FLOAT16, act_param=ArraySpec(np.float16))
def activation_f16(
    input: ArrayLike, type: str, act_param: ArrayLike = 0.0, *, target: Target = DEFAULT_TARGET
) -> jax.Array:
    """Computes `activation_f32` in float16.

    Tanh is 1 beyond 4, sigmoid stays above 6e-5, and Helium's hard swish of -3 is -3.66e-4. heliaCORE's leaky ReLU
    is `max(x, 0) + act_param * min(x, 0)`, so it returns +0 where upstream CMSIS-NN returns -0.
    """
    return _apply_activation(as_array(input), type, as_array(act_param), target)


@device_function(input=FLOAT32)
def hard_swish_f32(input: ArrayLike, *, target: Target = DEFAULT_TARGET) -> jax.Array:
    """Returns float32 `x * clamp(fma(x, 1/6, 0.5), 0, 1)`: exactly `x` from 3 up, -0 from -3 down, and NaN for -inf."""
    format = _get_format(np.float32, target.core == "m55")
    return _apply_formula(
        as_array(input), format, lambda x: _compute_hard_swish(x, format, is_fused=True), jax.nn.hard_swish
    )


@device_function(input=FLOAT16)
def hard_swish_f16(input: ArrayLike, *, target: Target = DEFAULT_TARGET) -> jax.Array:
    """Returns `hard_swish_f32` rounded once to float16, or on Helium `x * (clamp(x + 3, 0, 6) * (1/6))` in float16."""
    is_helium = target.core == "m55"
    return _apply_formula(as_array(input), _HALF, lambda x: _compute_hard_swish_f16(x, is_helium), jax.nn.hard_swish)


@device_function(input=FLOAT32, alpha=FLOAT32)
def prelu_f32(input: ArrayLike, alpha: ArrayLike, *, target: Target = DEFAULT_TARGET) -> jax.Array:
    """Returns float32 `x >= 0 ? x : x * alpha`, with `alpha` broadcast to `input`. All targets give this result."""
    return _apply_prelu(as_array(input), as_array(alpha))


@device_function(input=FLOAT16, alpha=FLOAT16)
def prelu_f16(input: ArrayLike, alpha: ArrayLike, *, target: Target = DEFAULT_TARGET) -> jax.Array:
    """Computes `prelu_f32` in float16."""
    return _apply_prelu(as_array(input), as_array(alpha))
