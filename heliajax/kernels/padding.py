"""Constant padding."""

import jax
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.kernels.accumulate import LIMIT_S8
from heliajax.quant.argument_checks import device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    supports_trainable,
    with_surrogate,
)

_pad_array = with_surrogate(lax.pad)(lax.pad)


@supports_trainable
@device_function(input=TRAINABLE_INT8, pad_value=LIMIT_S8)
def pad_s8(input: Array, *, pre_pad: tuple[int, ...], post_pad: tuple[int, ...], pad_value: ArrayLike = 0) -> jax.Array:
    """Pads int8 `input` with `pre_pad[i]` elements of `pad_value` before axis `i` and `post_pad[i]` after it."""
    for name, counts in {"pre_pad": pre_pad, "post_pad": post_pad}.items():
        is_valid = np.shape(counts) == (input.ndim,) and min(counts, default=0) >= 0
        require(is_valid, f"{name} is {counts}; it must hold a count of 0 or more for each of {input.ndim} axes")
    paddings = [(before, after, 0) for before, after in zip(pre_pad, post_pad, strict=True)]
    return _pad_array(input, as_array(pad_value).astype(np.int8), paddings)
