"""The common form of every source of `from_float` that is traced: a JAX function with names."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from heliajax.errors import require
from heliajax.graph.frontends.jaxpr_walker import CallSite

type FloatFunction = Callable[..., Any]
type DeclaredShape = tuple[int | None, ...]
"""The length of each axis of an input, with `None` for any length."""


@dataclass(frozen=True)
class FunctionSource:
    """A float network as a pure JAX function for inference.

    Attributes:
        function: Takes a batch for each input, and returns a pytree of batches.
        input_count: The number of inputs that the source is known to need.
        input_names: The name of each input. If empty, the calibration data may name them.
        output_names: The name of each output, if the function returns no dictionary.
        get_layer_name: Returns the name of a layer that has weights.
        get_scope_name: For a source that puts every layer in a name scope, returns the layer's name from the scope.
            It then names all operators, and locates errors instead of a file and a line.
    """

    function: FloatFunction
    input_count: int = 1
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    get_layer_name: Callable[[CallSite], str] = lambda call: ""
    get_scope_name: Callable[[str], str] | None = None


def require_extra(package: str) -> None:
    """Raises unless `package`, which the extra of the same name installs, can be imported."""
    message = f"this source needs the {package} package; install it with: pip install 'heliajax[{package}]'"
    require(importlib.util.find_spec(package), message)


def matches_shape(shape: tuple[int, ...], declared: DeclaredShape) -> bool:
    """Returns whether an array of `shape` is valid for an input of the `declared` shape."""
    if len(shape) != len(declared):
        return False
    return all(expected in (None, length) for length, expected in zip(shape, declared, strict=True))


def describe_shape_mismatch(name: str, batch_shape: tuple[int, ...], declared: DeclaredShape) -> str:
    """Returns the error message for calibration data that does not have the `declared` shape of an input."""
    lengths = ", ".join(str(length or "any") for length in declared)
    return f"the calibration samples have shape {batch_shape[1:]}, but the input {name} has shape ({lengths})"
