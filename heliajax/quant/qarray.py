"""The quantized tensor."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.quant.array_types import Array
from heliajax.quant.gradients import straight_through
from heliajax.quant.jax_guard import FloatFunctionGuard
from heliajax.quant.parameters import Grid
from heliajax.quant.target import DEFAULT_TARGET, Target

type _IndexEntry = int | np.integer | slice | EllipsisType | None
type BasicIndex = _IndexEntry | tuple[_IndexEntry, ...]

_ATTACHED_METHODS: dict[str, Callable[..., Any]] = {}


def attach_methods(**methods: Callable[..., Any]) -> None:
    """Supplies the implementations of the `QArray` methods that call operators, which are built on `QArray`."""
    _ATTACHED_METHODS.update(methods)


def _get_attached_method(name: str) -> Callable[..., Any]:
    if not _ATTACHED_METHODS:
        # The package's modules load on first use, so a program may have imported only `QArray`.
        importlib.import_module("heliajax.ops.array_methods")
    return _ATTACHED_METHODS[name]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QArray(FloatFunctionGuard):
    """A quantized tensor: the device's integers, their quantization parameters, and the build that computes them.

    A `QArray` is a pytree. Its scale has no batch axis, so `spread` it for any transform that maps or
    scans over the first axis, and `collect` the result. `axes` maps over any axis:

        jax.vmap(f)(x.spread()).collect()
        jax.vmap(f, in_axes=(x.axes(1),))(x)

    Args:
        codes: The quantized values, of any shape, in the type and range of `grid`.
        grid: The quantization parameters.
        values: `None`, or the dequantized `codes` as float32. They carry the gradient, which integers cannot.
        target: The firmware build to match.
        exact: If false (float mode), `values` are not rounded to multiples of the scale.

    Raises:
        HeliajaxError: The array is used in arithmetic, or passed to a float function of JAX or Flax. The message
            names the equivalent in `heliajax.nn`.

    Examples:
        >>> import heliajax as hj
        >>> import numpy as np
        >>> x = hj.QArray(np.int8([[2, 4], [6, 8]]), hj.Grid.of(0.5, 2))
        >>> x.transpose()[0].dequantize().tolist()
        [0.0, 2.0]
    """

    codes: Array
    grid: Grid
    values: Array | None = None
    target: Target = field(default=DEFAULT_TARGET, metadata={"static": True})
    exact: bool = field(default=True, metadata={"static": True})

    @property
    def scale(self) -> Array:
        """The real value of one LSB."""
        return self.grid.scale

    @property
    def zero_point(self) -> Array:
        """The quantized value that represents the real value 0."""
        return self.grid.zero_point

    @property
    def bits(self) -> int:
        """The bit width of a quantized value."""
        return self.grid.bits

    @property
    def real(self) -> Array:
        """The float32 values, for gradients and statistics. Reading them adds no operator to the model."""
        return self.grid.dequantize(self.codes) if self.values is None else self.values

    def dequantize(self) -> Array:
        """Converts to floats, from which a loss can be computed.

        Returns:
            A float32 array of the same shape, with its gradient.
        """
        return _get_attached_method("dequantize")(self)

    def reshape(self, *shape: int | Sequence[int]) -> "QArray":
        """Gives the same elements another shape.

        Args:
            *shape: The new shape, as lengths or as one tuple. One length may be -1.

        Returns:
            A `QArray` with the same quantization parameters.

        Raises:
            HeliajaxError: `shape` has another number of elements.
        """
        return _get_attached_method("reshape")(self, *shape)

    def transpose(self, *axes: int | Sequence[int]) -> "QArray":
        """Permutes the axes.

        Args:
            *axes: The new order, as axes or as one tuple. By default, the order is reversed.

        Returns:
            A `QArray` with the same quantization parameters.

        Raises:
            HeliajaxError: `axes` is not a permutation, or the rank is above 5.
        """
        return _get_attached_method("transpose")(self, *axes)

    def swapaxes(self, first: int, second: int) -> "QArray":
        """Exchanges two axes.

        Args:
            first: An axis.
            second: The axis to exchange it with.

        Returns:
            A `QArray` with the same quantization parameters.

        Raises:
            HeliajaxError: An axis is out of range, or the rank is above 5.
        """
        return _get_attached_method("swapaxes")(self, first, second)

    def squeeze(self, axis: int | Sequence[int]) -> "QArray":
        """Removes axes of length 1.

        Args:
            axis: The axis or axes to remove.

        Returns:
            A `QArray` with the same quantization parameters.

        Raises:
            HeliajaxError: An axis is out of range, or its length is not 1.
        """
        return _get_attached_method("squeeze")(self, axis)

    def __getitem__(self, index: BasicIndex) -> "QArray":
        """Applies NumPy's basic indexing.

        Args:
            index: An integer, a slice, `...`, `None`, or a tuple of them.

        Returns:
            A `QArray` with the same quantization parameters.

        Raises:
            HeliajaxError: `index` is of another kind, is out of range, or selects nothing.
        """
        return _get_attached_method("getitem")(self, index)

    def __iter__(self) -> Iterator["QArray"]:
        return (self[index] for index in range(self.shape[0]))

    def axes(self, axis: int | None) -> Any:
        """Builds the `in_axes` or `out_axes` of `jax.vmap` for this array.

        Args:
            axis: The axis of `codes` and `values` to map over, or `None` for no axis.

        Returns:
            A pytree of the structure of this array, in which the quantization parameters are not mapped.
        """
        mapped = jax.tree.map(lambda _: axis, self)
        return replace(mapped, grid=jax.tree.map(lambda _: None, self.grid))

    def spread(self) -> "QArray":
        """Broadcasts the scale and zero point along the first axis, as `vmap`, `scan` and `lax.map` require.

        Returns:
            A `QArray` in which every leaf has the first axis.

        Raises:
            HeliajaxError: The array is a scalar, or has a scale per channel.
        """
        require(self.ndim and self.grid.axis is None, "only an array with one scale and an axis can be spread")
        return replace(self, grid=jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, self.shape[:1]), self.grid))

    def collect(self) -> "QArray":
        """Reduces the stacked scales and zero points in the result of `vmap` or `scan` to those of the last row.

        Rows with other quantization parameters, as when a range changed during a scan, are requantized.

        Returns:
            A `QArray` of the same shape with one scale.

        Raises:
            HeliajaxError: The array already has one scale, or has a scale per channel.
        """
        require(np.ndim(self.scale) and self.grid.axis is None, "the array has one grid already, or one per channel")
        row_grids = replace(self.grid, axis=0)
        last_grid = jax.tree.map(lambda leaf: leaf[-1], self.grid)
        row_scales, row_zero_points = row_grids.along(self.ndim)
        matches_last = (row_scales == last_grid.scale) & (row_zero_points == last_grid.zero_point)
        requantized = last_grid.quantize(row_grids.dequantize(self.codes))
        codes = jnp.where(matches_last, self.codes, requantized)
        values = self.values
        if self.exact and values is not None:
            values = straight_through(last_grid.dequantize(codes), values)
        return replace(self, codes=codes, grid=last_grid, values=values)
