"""The array types of heliajax's signatures."""

import jax
import numpy as np
from jax.typing import ArrayLike as ArrayLike

type Array = jax.Array | np.ndarray
"""A JAX array, a tracer or a NumPy array. `ArrayLike` also covers scalars."""


def as_array(value: ArrayLike) -> Array:
    """Returns an array unchanged, and a scalar as a NumPy array of rank 0.

    Unlike `jnp.asarray`, this keeps a concrete value concrete under a trace.
    """
    return value if isinstance(value, jax.Array) else np.asarray(value)
