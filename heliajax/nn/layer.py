"""The base class of the modules, and the checks of their inputs."""

import functools
from collections.abc import Callable
from typing import Concatenate

import jax
from flax import nnx

from heliajax.errors import DTypeError, prefix_errors, require
from heliajax.quant import QArray


class Layer(nnx.Module):
    """A module with a name for error messages, profiles and exported tensors.

    Attributes:
        name: `None` stands for the class name. `convert` sets it to the module's path in the network.
    """

    name: str | None = None


def use_layer_name[L: Layer, **P, R](method: Callable[Concatenate[L, P], R]) -> Callable[Concatenate[L, P], R]:
    """Decorates a method so that its errors and JAX operations carry the layer's name."""

    @functools.wraps(method)
    def call_in_scope(self: L, /, *args: P.args, **kwargs: P.kwargs) -> R:
        name = self.name or type(self).__name__
        with prefix_errors(name), jax.named_scope(name):
            return method(self, *args, **kwargs)

    return call_in_scope


def require_module(module: object) -> None:
    """Raises unless `module` is an NNX module."""
    require(isinstance(module, nnx.Module), f"the module is {type(module).__name__}; it must be a flax.nnx.Module")


def require_quantized(*inputs: object) -> None:
    """Raises unless every input is a `QArray`."""
    for x in inputs:
        if not isinstance(x, QArray):
            found = f"a {x.dtype} array" if hasattr(x, "dtype") else type(x).__name__
            raise DTypeError(f"the input is {found}; it must be a QArray, so pass it through heliajax.nn.Quantize")


def require_features(x: QArray, feature_count: int) -> None:
    """Raises unless `x` is a `QArray` of shape `(..., feature_count)`."""
    require_quantized(x)
    require(
        x.shape[-1:] == (feature_count,),
        f"the input has shape {x.shape}; its last axis must be {feature_count} long",
    )


def require_sequence(x: QArray, feature_count: int) -> None:
    """Raises unless `x` is a `QArray` of shape `(batch, time, feature_count)`."""
    require_features(x, feature_count)
    require(x.ndim == 3, f"the input has shape {x.shape}; it must be (batch, time, features)")
