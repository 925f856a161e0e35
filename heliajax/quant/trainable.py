"""Integers with a gradient, for custom layers composed from the device's functions."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from heliajax.errors import DTypeError
from heliajax.quant.argument_checks import INT8, INT16, ArraySpec
from heliajax.quant.array_mixin import QuantizedArrayMixin
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.gradients import find_unsaturated, mask_surrogate, straight_through
from heliajax.quant.target import Target

type Operand = ArrayLike | Trainable


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Trainable(QuantizedArrayMixin):
    """Exact integers paired with a float copy that carries their gradient.

    A device function that receives a `Trainable` returns one, with the same integers as for a plain array.
    Rounding passes the gradient straight through; a clamp stops it where it changed the integer.

    Attributes:
        codes: The integers that the device holds.
        values: `codes` as float32. No exact result is computed from them.

    Examples:
        >>> from heliajax import quant
        >>> def compute_loss(x):
        ...     return quant.requantize(Trainable.of(x, np.int32), 2**30, -1).values
        >>> [float(result) for result in jax.value_and_grad(compute_loss)(9.7)]
        [3.0, 0.25]
    """

    codes: Array
    values: Array

    # Makes NumPy defer to `__radd__` in `numpy_array + trainable`.
    __array_ufunc__ = None

    @classmethod
    def of(cls, x: ArrayLike, dtype: DTypeLike) -> "Trainable":
        """Rounds the floats `x` to nearest, ties away from zero, and saturates them to int8, int16 or int32."""
        dtype = np.dtype(dtype)
        if dtype not in (np.int8, np.int16, np.int32):
            raise DTypeError(f"dtype is {dtype}; it must be int8, int16 or int32")
        x = jnp.asarray(x, np.float32)
        rounded = lax.round(lax.stop_gradient(x), lax.RoundingMethod.AWAY_FROM_ZERO)
        lowest = np.float32(np.iinfo(dtype).min)
        is_in_range = (rounded >= lowest) & (rounded < -lowest)
        # XLA's conversion saturates, and converts NaN to 0.
        return _attach_gradient(rounded.astype(dtype), mask_surrogate(is_in_range, x))

    def astype(self, dtype: DTypeLike) -> "Trainable":
        """Converts the integers to another integer type. They wrap, as in C; `quant.saturate` clamps them."""
        return _attach_gradient(self.codes.astype(dtype), self.values)

    def clip(self, low: ArrayLike, high: ArrayLike) -> "Trainable":
        """Clamps the integers to [low, high], with no gradient where that changed them."""
        return self.replaced(jnp.clip(self.codes, low, high))

    def replaced(self, codes: Array) -> "Trainable":
        """Returns a `Trainable` of `codes` that keeps the gradient only where they equal `self.codes`."""
        return _attach_gradient(codes, mask_surrogate(find_unsaturated(codes, self.codes), self.values))

    def reshape(self, *shape: Any) -> "Trainable":
        """Returns the same integers in another shape, given as for NumPy."""
        return Trainable(self.codes.reshape(*shape), self.values.reshape(*shape))

    def __getitem__(self, index: Any) -> "Trainable":
        return Trainable(self.codes[index], self.values[index])

    def __add__(self, other: Operand) -> "Trainable":
        return _call_with_surrogate(operator.add, operator.add, self, other)

    def __sub__(self, other: Operand) -> "Trainable":
        return _call_with_surrogate(operator.sub, operator.sub, self, other)

    def __rsub__(self, other: ArrayLike) -> "Trainable":
        return _call_with_surrogate(operator.sub, operator.sub, other, self)

    def __neg__(self) -> "Trainable":
        return 0 - self

    def __mul__(self, other: Operand) -> "Trainable":
        return _call_with_surrogate(operator.mul, operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise DTypeError("a Trainable was given where no gradient is defined; pass its .codes or .values")


def _attach_gradient(integers: Array, surrogate: Array) -> Trainable:
    """Returns a `Trainable` of `integers` with the tangent of `surrogate`."""
    if not np.issubdtype(integers.dtype, np.integer):
        raise DTypeError(f"the codes would be {integers.dtype}; combine a Trainable with integers, or use its .values")
    values = straight_through(jnp.asarray(integers, np.float32), surrogate.astype(np.float32))
    return Trainable(integers, values)


def _get_exact_argument(argument: object) -> object:
    return argument.codes if isinstance(argument, Trainable) else argument


def _get_float_argument(argument: object) -> object:
    if isinstance(argument, Trainable):
        return argument.values
    return argument.astype(np.float32) if isinstance(argument, np.ndarray | np.generic | jax.Array) else argument


def _call_with_surrogate(
    formula: Callable[..., Array], surrogate: Callable[..., Array], /, *args: object, **kwargs: object
) -> Trainable:
    """Returns the integers that `formula` gives for the arguments, with the tangent that `surrogate` gives."""

    def call_converted(function: Callable[..., Array], convert: Callable[[object], object]) -> Array:
        return function(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})

    integers = call_converted(formula, _get_exact_argument)
    return _attach_gradient(integers, call_converted(surrogate, _get_float_argument))


class TrainableFunction[**P](Protocol):
    """A function that returns an array for plain arguments `P`, and a `Trainable` if any argument is one."""

    __name__: str

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> jax.Array: ...
    @overload
    def __call__(
        self, *args: Operand | None, **kwargs: Operand | Target | tuple[int, ...] | str | None
    ) -> Trainable: ...


def supports_trainable[**P](function: Callable[P, jax.Array]) -> TrainableFunction[P]:
    """Declares to type checkers that `function` also takes `Trainable`s. It has no effect at run time.

    `function` is annotated for plain arrays, and must pass its data only to functions that have a surrogate.
    """
    return cast(TrainableFunction[P], function)


def with_surrogate[**P](
    surrogate: Callable[..., Array],
) -> Callable[[Callable[P, jax.Array]], Callable[P, jax.Array]]:
    """Returns a decorator that lets a `Trainable` pass through an integer formula, as a tracer does.

    The formula sees only plain integers. `surrogate` takes the same arguments, arrays as float32, and provides
    the gradient.
    """

    def decorate(formula: Callable[P, jax.Array]) -> Callable[P, jax.Array]:
        @functools.wraps(formula)
        def dispatch_call(*args: P.args, **kwargs: P.kwargs) -> Any:
            if any(isinstance(argument, Trainable) for argument in (*args, *kwargs.values())):
                return _call_with_surrogate(formula, surrogate, *args, **kwargs)
            return formula(*args, **kwargs)

        return dispatch_call

    return decorate


class TrainableSpec(NamedTuple):
    """An argument that may be a `Trainable`, whose integers must satisfy `spec`."""

    spec: ArraySpec

    @overload
    def check_argument(self, name: str, value: ArrayLike) -> Array: ...
    @overload
    def check_argument(self, name: str, value: Trainable) -> Trainable: ...
    def check_argument(self, name: str, value: Operand) -> Array | Trainable:
        """Checks the integers of `value`, and keeps its gradient if it has one."""
        if isinstance(value, Trainable):
            return Trainable(self.spec.check_argument(name, value.codes), value.values)
        return self.spec.check_argument(name, value)


TRAINABLE_INT8 = TrainableSpec(INT8)
TRAINABLE_INT16 = TrainableSpec(INT16)
