"""The matrix products with int16 results. `matrix_products` describes the arguments."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from heliajax.errors import require
from heliajax.kernels.accumulate import Requantizer
from heliajax.kernels.fully_connected import accumulate_matmul_float
from heliajax.kernels.lstm_cell import compute_gate_term, saturate_gate_term
from heliajax.kernels.support import (
    SUPPORT_SPECS_S8,
    SUPPORT_SPECS_S16,
    accumulate_products,
    clamp_output,
    make_support_kernel,
    requantize_accumulators,
)
from heliajax.quant.argument_checks import make_variant
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import REDUCED_MULTIPLIER, saturate
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.trainable import (
    TRAINABLE_INT16,
    TrainableFunction,
    supports_trainable,
    with_surrogate,
)

_INT32_BIAS_SPECS = SUPPORT_SPECS_S16 | {name: SUPPORT_SPECS_S8[name] for name in ("bias", "shift")}


def _multiply_s16(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    is_int32_bias: bool = False,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies int16 `lhs[..., K]` by int8 `rhs[N, K]` and adds int64 `bias[N]`, with int64 accumulators.

    `multiplier` is Q0.31. With `is_int32_bias`, the accumulators, the bias and the requantization are the 32-bit ones.
    """
    accumulators = accumulate_products(lhs, rhs, use_int64_accumulator=not is_int32_bias)
    unclamped = requantize_accumulators(accumulators, bias, Requantizer(multiplier, shift, 0, target))
    return clamp_output(unclamped, activation_min, activation_max, np.int16)


def _make_bias_dependent_kernel[**P](formula: Callable[P, jax.Array], name: str) -> TrainableFunction[P]:
    """Returns the kernel `name`, whose ranges of `bias` and `shift` depend on its argument `is_int32_bias`."""
    int64_kernel = make_variant(formula, name, SUPPORT_SPECS_S16)
    int32_kernel = make_variant(formula, name, _INT32_BIAS_SPECS)

    @functools.wraps(int64_kernel)
    def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> jax.Array:
        kernel = int32_kernel if kwargs.get("is_int32_bias") else int64_kernel
        return kernel(*args, **kwargs)

    return supports_trainable(dispatch_call)


mat_mult_nt_t_s16 = _make_bias_dependent_kernel(_multiply_s16, "mat_mult_nt_t_s16")
mat_mult_kernel_s16 = _make_bias_dependent_kernel(_multiply_s16, "mat_mult_kernel_s16")


def _multiply_reduced(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    *,
    reduced_multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
) -> jax.Array:
    """Multiplies int16 `lhs[..., K]` by `rhs[N, K]` and adds int64 `bias[N]`, with int64 accumulators.

    `reduced_multiplier` is Q0.15, as `quant.reduce_multiplier` returns it. It and `shift` are scalars, or hold one
    value per output channel.
    """
    multiplier = as_array(reduced_multiplier) << 16
    return _multiply_s16(
        lhs, rhs, bias, multiplier=multiplier, shift=shift, activation_min=activation_min, activation_max=activation_max
    )


_REDUCED_SPECS = SUPPORT_SPECS_S16 | {"reduced_multiplier": REDUCED_MULTIPLIER}
vec_mat_mult_t_s16 = make_support_kernel(_multiply_reduced, "vec_mat_mult_t_s16", _REDUCED_SPECS)
vec_mat_mult_t_per_ch_s16 = make_support_kernel(_multiply_reduced, "vec_mat_mult_t_per_ch_s16", _REDUCED_SPECS)
vec_mat_mult_t_s16_s16 = make_support_kernel(
    _multiply_reduced, "vec_mat_mult_t_s16_s16", _REDUCED_SPECS | {"rhs": TRAINABLE_INT16}
)


def _compute_term_float(lhs: Array, rhs: Array, bias: Array | None, requantizer: Requantizer) -> jax.Array:
    return requantizer.compute_surrogate(accumulate_matmul_float(lhs, rhs), bias)


@with_surrogate(_compute_term_float)
def _compute_term(lhs: Array, rhs: Array, bias: Array | None, requantizer: Requantizer) -> jax.Array:
    return saturate_gate_term(compute_gate_term(lhs, rhs, bias, 0, requantizer), requantizer.target)


def _multiply_accumulate(
    lhs: Array,
    rhs: Array,
    effective_bias: Array | None,
    dst: Array,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Returns int16 `dst[..., N]` plus the requantized `lhs @ rhs.T + effective_bias`, saturated to int16.

    For int16 `lhs`, the M55 accumulates the bias and the first 512 products in 32 bits. Current upstream
    CMSIS-NN also saturates the requantized term before the addition.
    """
    require(
        rhs.ndim == 2 and dst.shape == (*lhs.shape[:-1], rhs.shape[0]),
        f"lhs, rhs and dst are {lhs.shape}, {rhs.shape} and {dst.shape}, not (..., K), (N, K) and (..., N)",
    )
    term = _compute_term(lhs, rhs, effective_bias, Requantizer(multiplier, shift, 0, target))
    return saturate(term + dst, np.int16)


vec_mat_mul_result_acc_s8_s16 = make_support_kernel(
    _multiply_accumulate,
    "vec_mat_mul_result_acc_s8_s16",
    SUPPORT_SPECS_S8 | {"effective_bias": SUPPORT_SPECS_S8["bias"], "dst": TRAINABLE_INT16},
)
vec_mat_mul_result_acc_s16 = make_support_kernel(
    _multiply_accumulate,
    "vec_mat_mul_result_acc_s16",
    SUPPORT_SPECS_S16 | {"effective_bias": SUPPORT_SPECS_S16["bias"], "dst": TRAINABLE_INT16},
)
