"""Concrete and traced values, and the scope in which 64-bit types are available.

A value is concrete when it is not a tracer. Concrete arguments stay NumPy arrays under a trace, so that a lowering
can choose a cheaper exact form from their values.
"""

import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np


def is_concrete(*values: object) -> bool:
    """Returns whether no pytree leaf of `values` is a tracer."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def get_array_namespace(*values: object) -> ModuleType:
    """Returns `numpy` if all `values` are concrete, otherwise `jax.numpy`."""
    return np if is_concrete(values) else jnp


def enable_x64[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorates `function` to run with 64-bit types available, whatever the user's x64 setting."""

    @functools.wraps(function)
    def call_with_x64(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return call_with_x64
