"""The range of an activation: tracked from the data, learned, or fixed by the user."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from heliajax.errors import require
from heliajax.nn.capturing import reject_capture_in_training
from heliajax.nn.quantizers import compute_activation_grid, reject_overflow
from heliajax.ops import OPERATORS
from heliajax.ops.min_scales import compute_min_scale
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.tracing import get_array_namespace, is_concrete

type RangeLike = Range | Grid | tuple[float, float] | None
"""What a layer's `range=` takes: a `Range`, a fixed `(low, high)` or `Grid`, or `None` for a moving average."""


class RangeStat(nnx.BatchStat):
    """The variable type of a `Range`'s state. A filter for `nnx.BatchStat` includes it.

    Examples:
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> sorted(nnx.state(hj.nn.Range(), hj.nn.RangeStat))
        ['bounds', 'count']
    """


@jax.jit
def update_moving_average[T](average: T, batch: T, count: Array, momentum: ArrayLike) -> tuple[T, Array]:
    """Returns the new average of a pytree, and the new count of batches. A batch that is not finite is skipped.

    The first batches get equal weights, so the initial value has no effect.
    """
    batch = lax.stop_gradient(batch)
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(batch)]).all()
    rate = jnp.maximum(1 / (count + 1), 1 - momentum).astype(np.float32)

    def update_leaf(old: Array, new: Array) -> Array:
        return jnp.where(is_finite, (1 - rate) * old + rate * new, old)

    return jax.tree.map(update_leaf, average, batch), count + is_finite


class Observer(nnx.Module):
    """Statistics that track the batches in `train()` mode.

    Attributes:
        momentum: The weight of the past in each update. At 1, the statistics are those of all batches together.
        use_running_average: Whether the module is in `eval()` mode. Flax sets it: see `EVAL_MODE_ATTRIBUTE` in
            quant/jax_internals.py.
        frozen: Whether `freeze` has stopped the updates.
        axis_name: The axis of `shard_map`, `pmap` or `vmap` over which the batch is split, if any.
        count: The number of batches in the statistics.
    """

    count: nnx.BatchStat

    def __init__(self, momentum: float) -> None:
        require(0 <= momentum <= 1, f"momentum is {momentum}; it must lie in [0, 1]")
        self.momentum = momentum
        self.use_running_average = False
        self.frozen = False
        self.axis_name: Hashable | None = None

    @property
    def tracking(self) -> bool:
        """Whether the next batch will update the statistics."""
        reject_capture_in_training(not self.use_running_average)
        return not (self.use_running_average or self.frozen)


@dataclass(frozen=True)
class _FixedBounds:
    """A user's `(low, high)`. The scale still grows where that prevents an overflow."""

    low: float
    high: float

    def make_grid(self, bits: int, min_scale: ArrayLike) -> Grid:
        return compute_activation_grid(np.float32(self.low), np.float32(self.high), min_scale, bits)


@dataclass(frozen=True)
class _FixedGrid:
    """A user's `Grid`, as Python numbers, which a module can hold as a static attribute."""

    scale: float
    zero_point: int
    bits: int

    def make_grid(self, bits: int, min_scale: ArrayLike) -> Grid:
        require(self.bits == bits, f"the fixed grid has {self.bits} bits, but the layer's output has {bits}")
        can_overflow = get_array_namespace(min_scale).greater(min_scale, self.scale)
        return reject_overflow(Grid.of(self.scale, self.zero_point, bits), can_overflow)


def _parse_fixed_range(fixed: Grid | tuple[float, float]) -> _FixedBounds | _FixedGrid:
    if isinstance(fixed, Grid):
        is_symmetric = not np.asarray(fixed.zero_point).any()
        is_supported_type = fixed.signed and (fixed.bits == 8 or (fixed.bits == 16 and is_symmetric))
        require(
            fixed.axis is None and is_supported_type,
            "a fixed grid must have one scale, and be int8, or int16 with zero point 0",
        )
        return _FixedGrid(float(fixed.scale), int(fixed.zero_point), fixed.bits)
    bounds = np.asarray(fixed)
    is_pair = bounds.shape == (2,) and bounds.dtype.kind in "iuf"
    require(
        is_pair and (abs(bounds) < 3e38).all() and bounds[0] < bounds[1],
        f"range is {fixed!r}; it must be finite (low, high) with low below high, a Grid or a Range",
    )
    return _FixedBounds(float(bounds[0]), float(bounds[1]))


class Range(Observer):
    """The range of an activation: a moving average of each batch's minimum and maximum.

    Args:
        momentum: The weight of the past in each update, from 0 to 1. At 1, the range covers all batches.
        learned: Whether to multiply the scale by `exp(stretch)`, where `stretch` is a parameter that starts at 0.
        fixed: A `(low, high)` to cover, or a `Grid` to use unchanged, in place of the average.

    Raises:
        HeliajaxError: `momentum` or `fixed` is not valid, or the range is both fixed and learned.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> output_range = hj.nn.Range()
        >>> y = output_range.apply(hj.ops.mul, x, x)
        >>> print(np.array(y.dequantize()).round(1))
        [1. 0. 4.]
    """

    def __init__(
        self,
        momentum: float = 0.9,
        *,
        learned: bool = False,
        fixed: Grid | tuple[float, float] | None = None,
    ) -> None:
        super().__init__(momentum)
        require(not learned or fixed is None, "a range cannot be both fixed and learned")
        self.fixed = None if fixed is None else _parse_fixed_range(fixed)
        self.bounds = RangeStat(jnp.zeros(2, np.float32))
        self.count = RangeStat(jnp.zeros((), np.int32))
        self.stretch: nnx.Param | None = nnx.Param(jnp.zeros((), np.float32)) if learned else nnx.data(None)

    @classmethod
    def of(cls, given: RangeLike) -> "Range":
        """Converts a layer's `range=` argument to a `Range`.

        Args:
            given: A `Range`, a fixed `(low, high)` or `Grid`, or `None` for a moving average.

        Returns:
            `given` itself if it is a `Range`, and otherwise a new one.

        Raises:
            HeliajaxError: `given` is not a valid range.
        """
        return given if isinstance(given, Range) else cls(fixed=given)

    @property
    def tracking(self) -> bool:
        """Whether the next batch will update the range."""
        return super().tracking and self.fixed is None

    def observe(self, values: Array) -> None:
        """Updates the range with the minimum and maximum of a batch. Call it only while `tracking` is true.

        Args:
            values: Float array of any shape. A batch that is empty or not finite is skipped.
        """
        if not values.size:
            return
        # With the minimum negated, one maximum combines both ends.
        signs = np.array([-1, 1], np.float32)
        extents = lax.stop_gradient(jnp.stack([-values.min(), values.max()]).astype(np.float32))
        extents = jnp.where(jnp.isnan(extents), np.inf, extents)
        if self.axis_name is not None:
            extents = lax.pmax(extents, self.axis_name)
        bounds, count, momentum = self.bounds[...], self.count[...], self.momentum
        if momentum == 1:
            extents = jnp.where(count > 0, jnp.maximum(extents, bounds * signs), extents)
            momentum = 0
        self.bounds[...], self.count[...] = update_moving_average(bounds, extents * signs, count, np.float32(momentum))

    def grid(self, bits: int, floor: ArrayLike = 0.0) -> Grid:
        """Computes the quantization parameters of the range.

        Args:
            bits: The bit width, 8 or 16. A 16-bit range is symmetric.
            floor: The minimum scale, a scalar.

        Returns:
            A per-tensor `Grid` that covers the range and 0.

        Raises:
            HeliajaxError: The range is frozen or in `eval()` mode and has seen no data, or it is a fixed `Grid`
                with another bit width or with a scale below `floor`. Under `jit`, the errors that depend on
                values give a scale that is not finite.
        """
        if self.fixed is not None:
            return self.fixed.make_grid(bits, floor)
        bounds, count = self.bounds.get_value(), self.count.get_value()
        if (self.use_running_average or self.frozen) and is_concrete(count):
            require(
                np.asarray(count),
                "the layer has no range; run data through the module in train() mode first, or calibrate it",
            )
        log_factor = None if self.stretch is None else self.stretch[...]
        grid = compute_activation_grid(bounds[0], bounds[1], floor, bits, log_factor)
        # Traced code cannot raise, so a range without data gives NaN there.
        return replace(grid, scale=jnp.where(count > 0, grid.scale, np.nan))

    def apply(
        self,
        op: Callable[..., QArray],
        *operands: Any,
        floor: ArrayLike | None = None,
        bits: int | None = None,
        **attributes: Any,
    ) -> QArray:
        """Calls an operator with this range as its output's. While tracking, it first observes the float result.

        Args:
            op: A function of `heliajax.ops` that takes `out=`.
            *operands: The operator's operands: `QArray`s, arrays or `None`.
            floor: The minimum output scale. The default is the smallest at which the device cannot overflow.
            bits: The output's bit width. The default is the first operand's.
            **attributes: The operator's keyword arguments other than `out`.

        Returns:
            The operator's result, quantized to this range.

        Raises:
            HeliajaxError: The operator rejects its arguments, or the range is unusable (see `grid`).
        """
        min_scale = compute_min_scale(op.__name__, *operands, **attributes) if floor is None else floor
        if self.tracking:
            float_function = OPERATORS[op.__name__].real
            assert float_function is not None
            float_operands = [x.real if isinstance(x, QArray) else x for x in operands]
            self.observe(float_function(*float_operands, **attributes))
        output_grid = self.grid(bits or operands[0].bits, min_scale)
        return op(*operands, out=output_grid, **attributes)
