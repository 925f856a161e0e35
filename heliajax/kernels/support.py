"""What the support kernels share: argument specs, and the integer stages with their shape checks."""

from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.typing import DTypeLike

from heliajax.errors import require
from heliajax.kernels.accumulate import (
    ACTIVATION_RANGE_S8,
    ACTIVATION_RANGE_S16,
    INPUT_OFFSET,
    Requantizer,
    clamp_activation,
)
from heliajax.kernels.fully_connected import accumulate_matmul
from heliajax.quant.argument_checks import (
    INT32,
    INT64,
    MULTIPLIER,
    SHIFT,
    SHIFT_S64,
    ArgumentSpec,
    ArraySpec,
    make_hashable,
    make_variant,
)
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.packing import unpack_int4
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    Trainable,
    TrainableFunction,
    TrainableSpec,
    supports_trainable,
)

# The specification says [-127, 128], but this is a zero point, and -128 is the usual one after a ReLU.
DST_OFFSET = ArraySpec(np.int32, -128, 128)

SUPPORT_SPECS_S8: dict[str, ArgumentSpec] = {
    "lhs": TRAINABLE_INT8,
    "rhs": TRAINABLE_INT8,
    "bias": TrainableSpec(INT32),
    "multiplier": MULTIPLIER,
    "shift": SHIFT,
    "lhs_offset": INPUT_OFFSET,
    "rhs_offset": INPUT_OFFSET,
    "dst_offset": DST_OFFSET,
    **ACTIVATION_RANGE_S8,
}
"""The array arguments of the kernels with int8 data."""

SUPPORT_SPECS_S16: dict[str, ArgumentSpec] = {
    **SUPPORT_SPECS_S8,
    **ACTIVATION_RANGE_S16,
    "lhs": TRAINABLE_INT16,
    "bias": TrainableSpec(INT64),
    "shift": SHIFT_S64,
}
"""The array arguments of the kernels with int16 data and int64 accumulators."""


def make_support_kernel[**P](
    formula: Callable[P, jax.Array], name: str, specs: Mapping[str, ArgumentSpec]
) -> TrainableFunction[P]:
    """Returns the public kernel `name`, for a formula that several C functions share and that takes `Trainable`s."""
    return supports_trainable(make_variant(formula, name, specs))


def require_scalars(**parameters: ArrayLike) -> None:
    """Raises unless each parameter is a scalar."""
    for name, value in parameters.items():
        require(np.shape(value) == (), f"{name} has shape {np.shape(value)}; it must be a scalar")


def unpack_weights(packed: Array, shape: tuple[int, ...]) -> Array:
    """Unpacks int4 weights outside a `device_function`, where the user's `shape` may still be a list or an array."""
    return unpack_int4(packed, make_hashable(shape))


def accumulate_products(
    lhs: Array, rhs: Array, lhs_offset: ArrayLike = 0, rhs_offset: ArrayLike = 0, *, use_int64_accumulator: bool = False
) -> jax.Array:
    """Returns the accumulators `(lhs + lhs_offset) @ (rhs + rhs_offset).T` of `lhs[..., K]` and `rhs[N, K]`."""
    require(rhs.ndim == 2, f"rhs has shape {rhs.shape}; it must be (outputs, K)")
    require_scalars(lhs_offset=lhs_offset, rhs_offset=rhs_offset)
    return accumulate_matmul(lhs, rhs, lhs_offset, rhs_offset, use_int64_accumulator)


def requantize_accumulators(accumulators: Array, bias: Array | None, requantizer: Requantizer) -> jax.Array:
    """Requantizes `accumulators + bias` to unclamped int32."""
    require_scalars(dst_offset=requantizer.offset)
    return requantizer(accumulators, bias)


def clamp_output[T: (jax.Array, Trainable)](unclamped: T, low: ArrayLike, high: ArrayLike, dtype: DTypeLike) -> T:
    """Applies `clamp_activation` with scalar limits."""
    require_scalars(activation_min=low, activation_max=high)
    return clamp_activation(unclamped, low, high, dtype)
