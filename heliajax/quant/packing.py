"""The device's packed formats."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.quant.argument_checks import INT8, INT32, ArraySpec, elementwise_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.tracing import get_array_namespace
from heliajax.quant.trainable import TrainableSpec, supports_trainable, with_surrogate

_INT4 = ArraySpec(np.int8, -8, 7)


def pack_int4(codes: ArrayLike) -> Array:
    """Packs integers in [-8, 7] of any shape into flat int8 bytes, low nibble first, with no padding between rows."""
    xp = get_array_namespace(codes)
    nibbles = xp.asarray(_INT4.check_argument("codes", codes)).reshape(-1)
    nibbles = xp.pad(nibbles, (0, nibbles.size % 2))
    return (nibbles[0::2] & 0xF) | (nibbles[1::2] << 4)


def unpack_int4(packed: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Returns the int8 array of logical `shape` that `pack_int4` stored in `packed`."""
    xp = get_array_namespace(packed)
    data = xp.asarray(INT8.check_argument("packed", packed)).reshape(-1)
    size = math.prod(shape)
    byte_count = (size + 1) // 2
    require(data.size == byte_count, f"int4 weights of shape {shape} take {byte_count} bytes, not {data.size}")
    # The arithmetic right shift extends each nibble's sign.
    low_nibbles, high_nibbles = (data << 4) >> 4, data >> 4
    nibbles = xp.stack([low_nibbles, high_nibbles], axis=-1).reshape(-1)
    return nibbles[:size].reshape(shape)


@elementwise_function(v0=INT32, v1=INT32, v2=INT32, v3=INT32)
def pack_s8x4_32x1(v0: ArrayLike, v1: ArrayLike, v2: ArrayLike, v3: ArrayLike) -> jax.Array:
    """Packs the low bytes of four integers into one int32, `v0` lowest."""
    v0, v1, v2, v3 = map(jnp.asarray, (v0, v1, v2, v3))
    return (v0 & 0xFF) | ((v1 & 0xFF) << 8) | ((v2 & 0xFF) << 16) | (v3 << 24)


@elementwise_function(v0=INT32, v1=INT32)
def pack_q15x2_32x1(v0: ArrayLike, v1: ArrayLike) -> jax.Array:
    """Packs the low 16 bits of two integers into one int32, `v0` lowest."""
    return (jnp.asarray(v0) & 0xFFFF) | (as_array(v1) << 16)


@supports_trainable
@elementwise_function(src=TrainableSpec(INT8), offset=ArraySpec(np.int16))
@with_surrogate(lambda src, offset: src + offset)
def q7_to_q15_with_offset(src: ArrayLike, offset: ArrayLike) -> jax.Array:
    """Returns int8 `src` plus `offset` as int16. Overflow wraps."""
    return jnp.asarray(src).astype(np.int16) + offset
