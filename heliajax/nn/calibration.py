"""Measures ranges and batch statistics on a few batches, without changing the weights."""

from collections.abc import Callable, Iterable

import jax.numpy as jnp
from flax import nnx

from heliajax.errors import require
from heliajax.nn.modes import find_modules
from heliajax.nn.normalization import FoldedNorm
from heliajax.nn.ranges import Observer, Range
from heliajax.quant.array_types import Array

type Arguments = tuple[Array, ...]
type Batches = Array | Iterable[Array | Arguments]
type ObserverTypes = tuple[type[Observer], ...]


@nnx.jit
def _run_batch(module: Callable[..., object], arguments: Arguments) -> None:
    module(*arguments)


def _list_arguments(batches: Batches) -> list[Arguments]:
    """Returns the module's arguments for each batch, after checking them."""
    batch_list: list = [batches] if hasattr(batches, "shape") else list(batches)
    require(batch_list, "there are no batches; give an array, or an iterable of arrays or of tuples of arguments")
    argument_list = [batch if isinstance(batch, tuple) else (batch,) for batch in batch_list]
    for index, arguments in enumerate(argument_list):
        has_samples = all(getattr(x, "ndim", 0) and len(x) for x in arguments)
        require(has_samples, f"batch {index} is not an array of samples")
        require(all(jnp.isfinite(x).all() for x in arguments), f"batch {index} holds NaN or infinity")
    return argument_list


def _measure_on_copy(module: nnx.Module, batches: list[Arguments], observer_types: ObserverTypes) -> nnx.Module:
    """Returns a copy in `eval()` mode whose observers of these types hold the statistics of all `batches`."""
    copy = nnx.clone(module)
    copy.eval()
    observers = [observer for observer in find_modules(copy, Observer) if isinstance(observer, observer_types)]
    previous_counts = [observer.count[...] for observer in observers]
    for observer in observers:
        observer.momentum = 1
        observer.use_running_average = observer.frozen = False
        observer.axis_name = None
        observer.count[...] = jnp.zeros_like(observer.count[...])
    for arguments in batches:
        _run_batch(copy, arguments)
    # A layer that was not called keeps its previous statistics.
    for observer, previous_count in zip(observers, previous_counts, strict=True):
        observer.count[...] = jnp.where(observer.count[...] > 0, observer.count[...], previous_count)
    return copy


def _update_statistics(module: nnx.Module, batches: Batches, passes: list[ObserverTypes]) -> None:
    """Measures the observers of each pass in turn. `module` changes only if every pass succeeds."""
    require(find_modules(module, Observer), "the module has no range or batch norm of heliajax.nn")
    argument_list = _list_arguments(batches)
    copy = module
    for observer_types in passes:
        copy = _measure_on_copy(copy, argument_list, observer_types)
    nnx.update(module, nnx.state(copy, nnx.BatchStat))


def calibrate(module: nnx.Module, batches: Batches) -> None:
    """Sets each range to the minimum and maximum that occur on `batches`, with the module run as in `eval()`.

    Frozen ranges are set too, and stay frozen. Fixed ranges and everything else stay as they are.

    Args:
        module: A network in any mode. It is changed in place.
        batches: One array of shape `(samples, ...)`, or an iterable of such arrays or of tuples of the
            module's arguments.

    Raises:
        HeliajaxError: The module has no range, there is no batch, or a batch is empty, is not finite or is rejected
            by a layer. The module is then unchanged.
    """
    _update_statistics(module, batches, [(Range,)])


def reestimate(module: nnx.Module, batches: Batches) -> None:
    """Replaces the running statistics of each batch norm by those of `batches`, then calibrates on them.

    Call this when training ends. Moving averages lag behind the weights, most of all with 4-bit weights, whose
    integers change from one training step to the next.

    Args:
        module: A network in any mode. It is changed in place.
        batches: As for `calibrate`. Use some thousands of samples, in shuffled batches of the training size.

    Raises:
        HeliajaxError: As for `calibrate`.
    """
    passes: list[ObserverTypes] = [(FoldedNorm, Range)] if find_modules(module, FoldedNorm) else []
    _update_statistics(module, batches, [*passes, (Range,)])
