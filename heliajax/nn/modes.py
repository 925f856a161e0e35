"""Mode switches for a whole network or any submodule.

Like `train()` and `eval()` they are static: a jitted function compiles once for each setting, and a checkpoint
does not store them.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax.errors import require
from heliajax.nn.layer import require_module
from heliajax.nn.normalization import FoldedNorm
from heliajax.nn.ranges import Observer, Range
from heliajax.nn.weighted import Weighted


def find_modules[M](module: nnx.Module, module_type: type[M]) -> list[M]:
    """Returns the submodules of type `module_type`, including `module` itself."""
    require_module(module)
    return [submodule for _, submodule in nnx.iter_modules(module) if isinstance(submodule, module_type)]


def _set_exact(module: nnx.Module, exact: bool) -> None:
    """Sets the mode of each layer that starts a network. Its `QArray`s carry the mode to the later layers."""
    input_layers: list = [
        layer for layer in find_modules(module, nnx.Module) if isinstance(getattr(layer, "exact", None), bool)
    ]
    require(input_layers, "the module has no Quantize layer, which sets float or integer mode for the layers after it")
    for layer in input_layers:
        layer.exact = exact


def use_floats(module: nnx.Module) -> None:
    """Starts float warm-up: nothing is rounded or clipped, while ranges and batch statistics track the data.

    Args:
        module: A network or any submodule. It is changed in place.

    Raises:
        HeliajaxError: `module` contains no `Quantize` or `Embed`.
    """
    _set_exact(module, False)


def use_integers(module: nnx.Module) -> None:
    """Ends float warm-up: the module computes the device's integers again.

    Args:
        module: A network or any submodule. It is changed in place.

    Raises:
        HeliajaxError: `module` contains no `Quantize` or `Embed`.
    """
    _set_exact(module, True)


def _set_frozen(module: nnx.Module, frozen: bool, ranges: bool, statistics: bool) -> None:
    for observer in find_modules(module, Observer):
        if (ranges and isinstance(observer, Range)) or (statistics and isinstance(observer, FoldedNorm)):
            observer.frozen = frozen


def freeze(module: nnx.Module, *, ranges: bool = True, statistics: bool = True) -> None:
    """Stops the moving averages, in `train()` mode too. Parameters, including learned scales, still train.

    Args:
        module: A network or any submodule. It is changed in place.
        ranges: Whether to freeze the ranges of the activations.
        statistics: Whether to freeze the batch norms, which then use their running statistics.

    Raises:
        HeliajaxError: `module` is not an `nnx.Module`.
    """
    _set_frozen(module, True, ranges, statistics)


def unfreeze(module: nnx.Module, *, ranges: bool = True, statistics: bool = True) -> None:
    """Restarts the moving averages that `freeze` stopped.

    Args:
        module: A network or any submodule. It is changed in place.
        ranges: Whether to unfreeze the ranges of the activations.
        statistics: Whether to unfreeze the batch norms.

    Raises:
        HeliajaxError: `module` is not an `nnx.Module`.
    """
    _set_frozen(module, False, ranges, statistics)


def learn_steps(module: nnx.Module, *, activations: bool = True, weights: bool = True) -> None:
    """Multiplies each scale by `exp(stretch)`, where `stretch` is a new `nnx.Param` that starts at 0.

    This is Learned Step Size Quantization. Call it before building the optimizer.

    Args:
        module: A network or any submodule. It is changed in place.
        activations: Whether each range that is not fixed gets a `stretch`.
        weights: Whether each output channel of a convolution or linear layer gets a `stretch`.

    Raises:
        HeliajaxError: `module` is not an `nnx.Module`.
    """
    if activations:
        for observer in find_modules(module, Range):
            if observer.stretch is None and observer.fixed is None:
                observer.stretch = nnx.Param(jnp.zeros((), np.float32))
    if weights:
        for layer in find_modules(module, Weighted):
            if layer.stretch is None:
                layer.stretch = nnx.Param(jnp.zeros(layer.kernel.shape[-1], np.float32))
