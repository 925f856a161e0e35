"""The argument checks and compilation of a public device function.

A device function's body has the same signature as its callers see. An `ArrayLike` parameter arrives there as an array
of the type in its `ArraySpec`. The body passes it on, or narrows its static type with `jnp.asarray` (data) or
`as_array` (parameters, which stay NumPy constants under a trace). Neither adds an operation.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from heliajax.errors import DTypeError, HeliajaxError, prefix_errors, require
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import get_array_namespace, is_concrete


class ArgumentSpec(Protocol):
    """The check of one dynamic argument: an array, or a pytree of arrays."""

    def check_argument(self, name: str, value: Any) -> Any:
        """Returns `value` as the function's body receives it, or raises an error that names `name`."""


def has_explicit_dtype(value: object) -> bool:
    """Returns whether `value` has a dtype of its own, unlike a Python number, a list or a weakly typed array."""
    return hasattr(value, "dtype") and not getattr(value, "weak_type", False)


def require_positive(name: str, value: ArrayLike) -> None:
    """Raises if `value` is concrete and has an element that is not positive and finite."""
    if is_concrete(value):
        values = np.asarray(value)
        invalid = values[~(np.isfinite(values) & (values > 0))]
        if invalid.size:
            raise HeliajaxError(f"{name} is {invalid[0]}; it must be positive and finite")


def _has_integer_elements(array: Array) -> bool:
    if array.dtype == object:
        # Python integers beyond 64 bits become objects, and fail the range check.
        return all(type(element) is int for element in np.asarray(array).flat)
    return array.dtype.kind in "iu"


@dataclass(frozen=True)
class ArraySpec:
    """The type and range of an array argument.

    Attributes:
        dtype: The type that the function's body receives.
        low, high: The documented range, inclusive, where it is narrower than that of `dtype`.
        strict: Whether an array must have exactly this type, as data must. Parameters, Python numbers
            and lists may have any integer type.
    """

    dtype: DTypeLike
    low: int | None = None
    high: int | None = None
    strict: bool = False

    def check_argument(self, name: str, value: ArrayLike | list | tuple) -> Array:
        """Returns `value` as an array of `dtype`. The range is checked only if `value` is concrete."""
        dtype = np.dtype(self.dtype)
        array = get_array_namespace(value).asarray(value) if isinstance(value, list | tuple) else as_array(value)
        expects_integers = np.issubdtype(dtype, np.integer)
        if array.dtype != dtype:
            is_allowed_float = not expects_integers and jnp.issubdtype(array.dtype, np.floating)
            is_convertible = _has_integer_elements(array) or is_allowed_float
            if not is_convertible or (self.strict and has_explicit_dtype(value)):
                raise DTypeError(f"{name} is {array.dtype}; it must be {dtype}")
        if not is_concrete(array):
            return array.astype(dtype)
        if array.dtype == dtype and self.low is None and self.high is None:
            return array
        array = np.asarray(array)
        if expects_integers and array.size:
            low = np.iinfo(dtype).min if self.low is None else self.low
            high = np.iinfo(dtype).max if self.high is None else self.high
            for extreme in (int(array.min()), int(array.max())):
                if not low <= extreme <= high:
                    raise HeliajaxError(f"{name} holds {extreme}; it must lie in [{low}, {high}]")
        return array.astype(dtype, copy=False)


class _ScaleSpec:
    """A positive, finite float32."""

    def check_argument(self, name: str, value: ArrayLike) -> Array:
        scale = ArraySpec(np.float32).check_argument(name, value)
        require_positive(name, scale)
        return scale


SCALE = _ScaleSpec()
FLOAT16 = ArraySpec(np.float16, strict=True)
FLOAT32 = ArraySpec(np.float32, strict=True)
INT8 = ArraySpec(np.int8, strict=True)
INT16 = ArraySpec(np.int16, strict=True)
INT32 = ArraySpec(np.int32)
INT64 = ArraySpec(np.int64)
MULTIPLIER = ArraySpec(np.int32, -(2**31) + 1)
SHIFT = ArraySpec(np.int32, -31, 30)
SHIFT_S64 = ArraySpec(np.int32, -31, 7)


def make_hashable(value: Any) -> Any:
    """Returns `value` as a static argument: arrays and lists become Python numbers and tuples."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    return tuple(map(make_hashable, value)) if type(value) in (list, tuple) else value


def require_ordered_limits(low: ArrayLike, high: ArrayLike, name: str = "activation") -> None:
    """Raises if the limits `{name}_min` and `{name}_max` are concrete and `low` is above `high`."""
    if is_concrete(low, high) and np.any(np.asarray(low) > np.asarray(high)):
        raise HeliajaxError(f"{name}_min is {low}, above {name}_max {high}")


def device_function[**P, R](**specs: ArgumentSpec) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Returns a decorator that makes a public function of a formula on arrays.

    The arguments named in `specs` are dynamic and are checked against their specs; `None` is allowed only where the
    annotation includes it. All other arguments are static. The formula runs with 64-bit types available. A call on
    concrete values is compiled once per shape; under a trace the formula is inlined.
    """

    def decorate(formula: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(formula)
        parameters = signature.parameters
        optional_names = {name for name in parameters if NoneType in get_args(parameters[name].annotation)}
        limit_names = [name.removesuffix("_min") for name in parameters if name.endswith("activation_min")]
        inlined: Callable[..., R] = formula
        compiled = jax.jit(inlined, static_argnames=[name for name in parameters if name not in specs])

        def convert_argument(name: str, value: object) -> object:
            if name not in specs:
                return make_hashable(value)
            if value is None:
                require(name in optional_names, f"{name} is None; this argument is required")
                return None
            return specs[name].check_argument(name, value)

        def check_arguments(provided: Mapping[str, object]) -> dict[str, Any]:
            target = provided.get("target", DEFAULT_TARGET)
            if not isinstance(target, Target):
                raise HeliajaxError(f"target is {target!r}; it must be a Target, such as Target(core='m4')")
            arguments: dict[str, Any] = {name: convert_argument(name, value) for name, value in provided.items()}
            # Checked here, since the formula of a compiled call sees only tracers.
            for name in limit_names:
                if arguments[f"{name}_max"] is not None:
                    require_ordered_limits(arguments[f"{name}_min"], arguments[f"{name}_max"], name)
            return arguments

        @functools.wraps(formula)
        def check_and_call(*args: P.args, **kwargs: P.kwargs) -> R:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            with jax.enable_x64(True), prefix_errors(formula.__name__):
                arguments = check_arguments(bound.arguments)
                return (compiled if is_concrete(arguments) else inlined)(**arguments)

        vars(check_and_call)["argument_specs"] = specs
        return check_and_call

    return decorate


def require_broadcast(**arrays: ArrayLike) -> None:
    """Raises unless `arrays` broadcast against one another."""
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    try:
        np.broadcast_shapes(*shapes.values())
    except ValueError:
        raise HeliajaxError(f"the shapes do not broadcast: {shapes}") from None


def elementwise_function[**P, R](**specs: ArgumentSpec) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Returns `device_function`'s decorator for a formula whose arrays must broadcast against one another."""

    def decorate(formula: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(formula)
        def check_shapes_and_call(*args: P.args, **kwargs: P.kwargs) -> R:
            # `device_function` passes every argument by keyword.
            arguments: dict[str, Any] = kwargs
            require_broadcast(**{name: arguments[name] for name in specs})
            return formula(*args, **kwargs)

        return device_function(**specs)(check_shapes_and_call)

    return decorate


def make_variant[**P, R](formula: Callable[P, R], name: str, specs: Mapping[str, ArgumentSpec]) -> Callable[P, R]:
    """Returns the `device_function` called `name`, for a formula that several C functions share."""

    @functools.wraps(formula)
    def call_formula(*args: P.args, **kwargs: P.kwargs) -> R:
        return formula(*args, **kwargs)

    call_formula.__name__ = call_formula.__qualname__ = name
    return device_function(**specs)(call_formula)
