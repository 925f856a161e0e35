"""The output stage of every weighted kernel: add the bias, requantize, add the output offset, clamp."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from heliajax.errors import require
from heliajax.kernels import lowering
from heliajax.quant.argument_checks import (
    INT8,
    INT32,
    INT64,
    MULTIPLIER,
    SHIFT,
    SHIFT_S64,
    ArgumentSpec,
    ArraySpec,
    require_ordered_limits,
)
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.fixed_point import reduce_multiplier, requantize_float, requantize_s64, round_last_bit
from heliajax.quant.target import Target
from heliajax.quant.tracing import is_concrete
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    Trainable,
    TrainableSpec,
    with_surrogate,
)

INPUT_OFFSET = ArraySpec(np.int32, -127, 128)
OUTPUT_OFFSET = ArraySpec(np.int32, -128, 127)
LIMIT_S8 = ArraySpec(np.int32, -128, 127)
LIMIT_S16 = ArraySpec(np.int32, -32768, 32767)
ACTIVATION_RANGE_S8 = {"activation_min": LIMIT_S8, "activation_max": LIMIT_S8}
ACTIVATION_RANGE_S16 = {"activation_min": LIMIT_S16, "activation_max": LIMIT_S16}

WEIGHTED_SPECS_S8: dict[str, ArgumentSpec] = {
    **ACTIVATION_RANGE_S8,
    "input": TRAINABLE_INT8,
    "filter": TRAINABLE_INT8,
    "bias": TrainableSpec(INT32),
    "multiplier": MULTIPLIER,
    "shift": SHIFT,
    "input_offset": INPUT_OFFSET,
    "output_offset": OUTPUT_OFFSET,
}
"""The array arguments that the int8 weighted kernels share."""

WEIGHTED_SPECS_S4 = WEIGHTED_SPECS_S8 | {"filter": INT8}
"""The same for int4 weights, whose packed bytes have no gradient."""

WEIGHTED_SPECS_S16: dict[str, ArgumentSpec] = {
    **ACTIVATION_RANGE_S16,
    "input": TRAINABLE_INT16,
    "filter": TRAINABLE_INT8,
    "bias": TrainableSpec(INT64),
    "multiplier": MULTIPLIER,
    "shift": SHIFT_S64,
}
"""The array arguments that the 16x8 weighted kernels share."""


class Requantizer(NamedTuple):
    """The conversion of accumulators to output values: a multiplication by `multiplier * 2**(shift - 31)`.

    Attributes:
        multiplier: int32 in Q0.31: a scalar, or one per output channel.
        shift: int32: a scalar, or one per output channel.
        offset: The output's zero point, added last.
        target: Selects the rounding mode; see `quant.requantize`.
    """

    multiplier: ArrayLike
    shift: ArrayLike
    offset: ArrayLike
    target: Target

    def compute_surrogate(self, accumulators: Array, bias: Array | None = None, bound: object = None) -> jax.Array:
        """Returns the float surrogate of a call: no rounding, and no offset, which does not affect the gradient."""
        multiplier = jnp.asarray(self.multiplier, np.float32)
        shift = jnp.asarray(self.shift, np.float32)
        return requantize_float(accumulators if bias is None else accumulators + bias, multiplier, shift)

    @with_surrogate(compute_surrogate)
    def __call__(self, accumulators: Array, bias: Array | None = None, bound: ArrayLike | None = None) -> jax.Array:
        """Requantizes `accumulators + bias`, channels last, to unclamped int32.

        int64 accumulators use the 64-bit requantization, whose multiplier is Q0.15. `bound` is a concrete upper bound
        of `abs(accumulators)`, which may allow a cheaper lowering.
        """
        self._check_parameters(accumulators, bias)
        if bias is not None and bound is not None:
            bound = bound + np.abs(np.asarray(bias, np.float64)).max() if is_concrete(bias) else None
        (offset,) = lowering.hoist_loop_invariants(self.offset)

        def requantize_rows(rows: Array, bias: Array | None, multiplier: Array, shift: Array) -> jax.Array:
            if bias is not None:
                rows = rows + bias.astype(rows.dtype)
            if rows.dtype == np.int64:
                return _requantize_int64(rows, multiplier, shift, self.target)
            return lowering.requantize(rows, multiplier, shift, self.target, bound)

        return lowering.map_flattened_rows(requantize_rows, accumulators, bias, self.multiplier, self.shift) + offset

    def _check_parameters(self, accumulators: Array, bias: Array | None) -> None:
        channel_shape = accumulators.shape[-1:]
        for name, value in {"bias": bias, "multiplier": self.multiplier, "shift": self.shift}.items():
            shape = () if value is None else np.shape(value)
            is_valid = shape in ((), (1,), channel_shape)
            require(is_valid, f"{name} has shape {shape}; the output channels need {channel_shape}")
        if accumulators.dtype == np.int64 and is_concrete(self.shift):
            shift = np.asarray(self.shift).max(initial=0)
            require(
                shift <= 7, f"shift is {shift}, but int64 accumulators require shift <= 7; increase the output scale"
            )


def _requantize_int64(accumulators: Array, multiplier: Array, shift: Array, target: Target) -> jax.Array:
    """Requantizes int64 accumulators with `multiplier` reduced to Q0.15, ties up."""
    reduced_multiplier = reduce_multiplier(multiplier)
    if not target.variants.narrows_after_rounding:
        return requantize_s64(accumulators, reduced_multiplier, shift)
    # `requantize_s64` narrows to int32 before rounding. Only results of 2**30 and more differ.
    doubled = (accumulators * reduced_multiplier.astype(np.int64)) >> (14 - shift)
    return round_last_bit(doubled).astype(np.int32)


def compute_accumulator_bound(x: Array, term_count: int) -> int:
    """Returns an upper bound of the magnitude of a sum of products of int8 weights with `x`, offsets included."""
    largest_input = 255 if x.dtype == np.int8 else 2**15
    return term_count * 255 * largest_input


def clamp_activation[T: (jax.Array, Trainable)](unclamped: T, low: ArrayLike, high: ArrayLike, dtype: DTypeLike) -> T:
    """Clamps int32 values to the activation range [low, high], and converts them to the output type `dtype`.

    A `Trainable` has no gradient where the clamp changed it.
    """
    if isinstance(unclamped, Trainable):
        return unclamped.replaced(clamp_activation(jnp.asarray(unclamped.codes), low, high, dtype))
    require_ordered_limits(low, high)
    return jnp.minimum(jnp.maximum(unclamped, low), high).astype(dtype)
