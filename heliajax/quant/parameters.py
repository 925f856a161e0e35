"""Quantization parameters: the map between real values and quantized integers."""

from dataclasses import dataclass, field
from typing import Self

import jax
import numpy as np

from heliajax.errors import DTypeError, HeliajaxError, require, require_choice
from heliajax.quant.argument_checks import require_positive
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.scales import divide_and_round, multiply_by_reciprocal_and_round
from heliajax.quant.target import Target
from heliajax.quant.tracing import get_array_namespace, is_concrete

_DTYPES_BY_BITS = {4: np.int8, 8: np.int8, 16: np.int16, 32: np.int32, 64: np.int64}

_CONVERT_TO_FLOAT = "Normalize raw pixels as in training; if the integers are real values, pass x.astype(np.float32)"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Grid:
    """The quantization parameters of a tensor: the integer `q` represents `scale * (q - zero_point)`.

    A `Grid` is a pytree whose leaves are `scale` and `zero_point`. Create one with `Grid.of`, which checks its
    arguments. Methods return NumPy arrays for concrete values, and JAX arrays under a trace.

    Attributes:
        scale: Positive float32: a scalar, or `[C]` with one value per channel along `axis`.
        zero_point: int32, of the shape of `scale`.
        bits: 4, 8, 16, 32 or 64. Each 4-bit value occupies one int8.
        axis: The channel axis of per-channel parameters, otherwise `None`.
        signed: False only for uint8.

    Examples:
        >>> import heliajax as hj
        >>> grid = hj.Grid.of(scale=0.5, zero_point=-3)
        >>> quantized = grid.quantize([0.0, 0.75, 100.0])
        >>> quantized.tolist()
        [-3, -1, 127]
        >>> grid.dequantize(quantized).tolist()
        [0.0, 1.0, 65.0]
    """

    scale: Array
    zero_point: Array
    bits: int = field(default=8, metadata={"static": True})
    axis: int | None = field(default=None, metadata={"static": True})
    signed: bool = field(default=True, metadata={"static": True})

    @classmethod
    def of(
        cls, scale: ArrayLike, zero_point: ArrayLike = 0, bits: int = 8, axis: int | None = None, signed: bool = True
    ) -> Self:
        """Creates quantization parameters from numbers or arrays. Concrete values are checked.

        Args:
            scale: A positive number, or a vector `[C]` if `axis` is given. It is stored as float32.
            zero_point: The integer that represents the real value 0. It is broadcast to the shape of `scale`.
            bits: The width of the integers: 4, 8, 16, 32 or 64.
            axis: The channel axis of per-channel parameters, or `None` for one scale per tensor.
            signed: False for uint8.

        Returns:
            The quantization parameters.

        Raises:
            DTypeError: If `zero_point` is not an integer.
            HeliajaxError: If `bits` is not supported, `scale` is not positive and finite or its shape does not
                match `axis`, or `zero_point` is outside `[low, high]`.
        """
        require_choice("bits", bits, _DTYPES_BY_BITS)
        scales = get_array_namespace(scale).asarray(scale, np.float32)
        expected_rank = 0 if axis is None else 1
        require(scales.ndim == expected_rank, f"scale has shape {scales.shape}; give a scalar, or a vector and axis=")
        xp = get_array_namespace(zero_point)
        zero_points = xp.broadcast_to(xp.asarray(zero_point), scales.shape)
        if zero_points.dtype.kind not in "iu":
            raise DTypeError(f"zero point is {zero_points.dtype}; it must be an integer")
        qparams = cls(scales, zero_points.astype(np.int32), bits, axis, signed)
        require_positive("scale", scales)
        if is_concrete(zero_points):
            invalid = zero_points[qparams._is_out_of_range(zero_points)]
            if invalid.size:
                raise HeliajaxError(f"zero point is {invalid[0]}; it must lie in [{qparams.low}, {qparams.high}]")
        return qparams

    @property
    def dtype(self) -> np.dtype:
        """The type of the quantized values."""
        return np.dtype(_DTYPES_BY_BITS[self.bits] if self.signed else np.uint8)

    @property
    def low(self) -> int:
        """The smallest quantized value."""
        return -(2 ** (self.bits - 1)) if self.signed else 0

    @property
    def high(self) -> int:
        """The largest quantized value."""
        return self.low + 2**self.bits - 1

    def along(self, ndim: int) -> tuple[Array, Array]:
        """Reshapes the parameters to broadcast against a tensor.

        Args:
            ndim: The rank of the tensor.

        Returns:
            The scale and the zero point: scalars, or `[C, 1, ..., 1]` with the channels at `axis`.
        """
        if self.axis is None:
            return self.scale, self.zero_point
        trailing_axis_count = ndim - 1 - self.axis % ndim
        shape = (-1,) + (1,) * trailing_axis_count
        return self.scale.reshape(shape), self.zero_point.reshape(shape)

    def nearest(self, x: ArrayLike, target: Target | None = None) -> Array:
        """Quantizes real values without clamping them to `[low, high]`.

        Args:
            x: Real values of any shape. They are converted to float32.
            target: The build whose QUANTIZE to follow; see `quantize`.

        Returns:
            int32 `round(x / scale) + zero_point`, ties away from zero, of the shape of `x`. NaN gives the zero
            point, as on Arm.
        """
        scale, zero_point = self.along(np.ndim(x))
        xp = get_array_namespace(x, self)
        uses_reciprocal = target is not None and target.quantizes_by_reciprocal
        scale_and_round = multiply_by_reciprocal_and_round if uses_reciprocal else divide_and_round
        rounded = scale_and_round(xp.asarray(x).astype(np.float32), scale)
        rounded = xp.where(rounded == rounded, rounded, 0)
        # Narrow types leave headroom for the zero point. 2**31 - 2**7 is the largest float32 that fits int32.
        limit = 2**30 if self.bits <= 16 else 2**31 - 2**7
        return xp.clip(rounded, -limit, limit).astype(np.int32) + xp.asarray(zero_point)

    def quantize(self, x: ArrayLike, target: Target | None = None) -> Array:
        """Quantizes real values: a float32 division, ties away from zero, then a clamp.

        Args:
            x: Real values of any shape. Floats saturate. Integers must not: those that would are usually raw
                pixels or values that are already quantized.
            target: The build whose QUANTIZE to follow. On the M55, heliaRT and heliaAOT multiply by the float32
                reciprocal of the scale instead of dividing, which can change a value near a tie.

        Returns:
            The quantized values, of type `dtype` and of the shape of `x`.

        Raises:
            HeliajaxError: If `x` holds integers and one would saturate. Traced integers are accepted only if
                the parameters are concrete and no value of their type would saturate.
        """
        values = get_array_namespace(x).asarray(x)
        if values.dtype.kind in "iu":
            self._require_no_saturation(values)
        return self.nearest(values, target).clip(self.low, self.high).astype(self.dtype)

    def dequantize(self, codes: Array) -> Array:
        """Converts quantized values to the real values that they represent.

        Args:
            codes: An integer array of any shape.

        Returns:
            float32 `scale * (codes - zero_point)`, of the shape of `codes`.
        """
        scale, zero_point = self.along(np.ndim(codes))
        return (codes.astype(np.float32) - zero_point.astype(np.float32)) * scale

    def same_as(self, other: object) -> bool:
        """Compares concrete parameters by value.

        Args:
            other: Any object.

        Returns:
            Whether `other` is a `Grid` whose attributes all equal these.
        """
        return (
            isinstance(other, Grid)
            and (self.bits, self.axis, self.signed) == (other.bits, other.axis, other.signed)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def _is_out_of_range(self, quantized: Array) -> Array:
        return (quantized < self.low) | (quantized > self.high)

    def _require_no_saturation(self, integers: Array) -> None:
        """Raises unless every element of `integers`, read as a real value, is certain to be representable."""
        if not is_concrete(self):
            raise HeliajaxError(f"x is {integers.dtype} and may saturate under a traced scale. {_CONVERT_TO_FLOAT}")
        if not integers.size:
            return
        if is_concrete(integers):
            # Quantization is monotonic, so the extremes of each channel decide.
            values = np.asarray(integers)
            rows = values.reshape(-1, 1) if self.axis is None else np.moveaxis(values, self.axis, -1)
            rows = rows.reshape(-1, rows.shape[-1])
            extremes = np.stack([rows.min(axis=0), rows.max(axis=0)])
            subject = f"x holds {integers.dtype} values"
        else:
            limits = np.iinfo(integers.dtype)
            extremes = np.array([[limits.min], [limits.max]], integers.dtype)
            subject = f"x is a traced {integers.dtype} array and may hold values"
        scale, zero_point = np.asarray(self.scale), np.asarray(self.zero_point, np.float64)
        unclamped = divide_and_round(extremes.astype(np.float32), scale) + zero_point
        saturating_channels = np.flatnonzero(self._is_out_of_range(unclamped).any(axis=0))
        if saturating_channels.size:
            channel = saturating_channels[0]
            smallest, largest = np.broadcast_to(extremes, unclamped.shape)[:, channel]
            low, high = (np.array([self.low, self.high]) - zero_point.flat[channel]) * scale.flat[channel]
            raise HeliajaxError(
                f"{subject} from {smallest} to {largest}, which would saturate: the scale and zero point represent"
                f" [{low:.4g}, {high:.4g}]. {_CONVERT_TO_FLOAT}"
            )


def quantize(x: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0, bits: int = 8) -> Array:
    """Quantizes the real values `x` as the reference QUANTIZE does: a float32 division, ties away from zero.

    Floats saturate. Integers that would saturate are rejected; see `Grid.quantize`.

    Examples:
        >>> quantize([0.65, 1.05, 0.25, -0.25, 0.05], 0.1).tolist()
        [6, 10, 3, -3, 1]
    """
    return Grid.of(scale, zero_point, bits).quantize(x)


def dequantize(codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0) -> Array:
    """Returns `scale * (codes - zero_point)` in float32, as the device's DEQUANTIZE does."""
    return Grid.of(scale, zero_point, 32).dequantize(get_array_namespace(codes).asarray(codes))
