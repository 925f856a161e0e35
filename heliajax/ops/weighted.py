"""Convolution, depthwise convolution, transpose convolution and fully connected operators.

Filters are in the device's layouts, with int8 or int4 values and no zero point. A bias is int32
(int64 for int16 inputs), at the input's scale times the filter's.
"""

import abc
import math
from typing import Any

import numpy as np

from heliajax.errors import DTypeError, require, require_choice
from heliajax.kernels import float_products
from heliajax.kernels.accumulate import compute_accumulator_bound
from heliajax.kernels.convolution import accumulate_convolution, accumulate_depthwise, make_filter_window
from heliajax.kernels.fully_connected import accumulate_matmul
from heliajax.kernels.int4_rounding import requantize_int4_convolution
from heliajax.kernels.transpose_convolution import (
    accumulate_transpose_convolution,
    make_transposed_window,
    transpose_convolve_floats,
)
from heliajax.kernels.window import Pair, Window
from heliajax.ops.checks import require_no_zero_point, require_symmetric, require_types
from heliajax.ops.decorators import requantizing_operator
from heliajax.ops.min_scales import compute_requantize_min_scale
from heliajax.ops.registry import INT8_INT16, Prepared
from heliajax.ops.requantizers import compute_product_ratio, prepare_output
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array
from heliajax.quant.scales import convert_to_float64, divide_float64
from heliajax.quant.tracing import enable_x64, is_concrete


class WeightedOperator(abc.ABC):
    """A weighted operator split into accumulation and requantization, so that training can take statistics between.

    `geometry` stands for the operator's attributes other than `out` and `activation`.
    """

    channel_axis = 0
    """The filter's axis of output channels."""

    int16_bias_widths: tuple[int, ...] = (32, 64)
    """The bit widths that the bias may have when the input is int16."""

    def uses_int64_accumulator(self, x: QArray, bias_bits: int | None, int32_bias: bool) -> bool:
        """Returns whether an int16 input uses int64 accumulators and their requantization."""
        return bias_bits != 32

    @abc.abstractmethod
    def _run_kernel(self, x: QArray, filter: QArray, use_int64_accumulator: bool, **geometry: Any) -> Array:
        """Returns the accumulators, channels last."""

    @abc.abstractmethod
    def compute_float_product(self, x: Array, filter: Array, **geometry: Any) -> Array:
        """Returns the same product of floats, without the bias."""

    def compute_surrogate(self, x: Array, filter: Array, bias: Array | None, **geometry: Any) -> Array:
        """Returns the float operator's result."""
        product = self.compute_float_product(x, filter, **geometry)
        return product if bias is None else product + bias

    def _check_operands(self, x: QArray, filter: QArray, bias_bits: int | None) -> None:
        require_types((8, 16), input=x)
        require_symmetric(input=x.grid)
        if not isinstance(filter, QArray) or filter.bits > 8 or not filter.grid.signed:
            raise DTypeError(f"the filter is {filter.dtype}; it must be a QArray of int8 or int4 codes")
        axis = filter.grid.axis
        require(
            axis is None or (axis % filter.ndim == self.channel_axis and filter.scale.size == filter.shape[axis]),
            f"the filter of shape {filter.shape} has {filter.scale.size} scales along axis {axis}; it must have one,"
            f" or one per output channel (axis {self.channel_axis})",
        )
        require(x.bits == 8 or filter.bits == 8, "the device has no kernel for int4 weights with int16 inputs")
        bias_widths = self.int16_bias_widths if x.bits == 16 else (32,)
        if bias_bits is not None and bias_bits not in bias_widths:
            raise DTypeError(f"the bias is int{bias_bits}; beside an int{x.bits} input it must be int{4 * x.bits}")
        require_no_zero_point(filter=filter)

    @enable_x64
    def compute_accumulators(self, x: QArray, filter: QArray, bias_bits: int | None, **geometry: Any) -> Array:
        """Checks the operands and returns the accumulators. They are int64 where the device's are."""
        self._check_operands(x, filter, bias_bits)
        use_int64_accumulator = x.bits == 16 and self.uses_int64_accumulator(
            x, bias_bits, geometry.get("int32_bias", False)
        )
        return self._run_kernel(x, filter, use_int64_accumulator, **geometry)

    def _compute_scale_ratio(self, x: QArray, filter: QArray, out: Grid) -> Array:
        return divide_float64(convert_to_float64(x.scale) * convert_to_float64(filter.scale), out.scale)

    @enable_x64
    def prepare(self, x: QArray, filter: QArray, bias: QArray | None = None, *, out: Grid, **_: object) -> Prepared:
        """Derives the multiplier and shift from the accumulators to the output, per tensor or per channel."""
        require_types((8, 16), out, input=x)
        require_symmetric(out=out)
        return prepare_output(self._compute_scale_ratio(x, filter, out), out, x.target)

    @enable_x64
    def requantize(
        self, accumulators: Array, x: QArray, filter: QArray, bias: Array | None, out: Grid, **geometry: Any
    ) -> Array:
        """Adds the integer `bias` to the accumulators and requantizes them, without clamping."""
        term_count = math.prod(filter.shape) // filter.shape[self.channel_axis]
        requantizer = self.prepare(x, filter, out=out).requantizers["output"]
        return requantizer(accumulators, bias, compute_accumulator_bound(x.codes, term_count))

    def __call__(self, x: QArray, filter: QArray, bias: QArray | None, out: Grid, **geometry: Any) -> Array:
        """Accumulates and requantizes."""
        bias_codes = get_codes(bias)
        if bias_codes is not None and bias_codes.dtype.kind != "i":
            raise DTypeError(f"the bias is {bias_codes.dtype}; it must be a QArray of integers")
        bias_bits = None if bias_codes is None else 8 * bias_codes.dtype.itemsize
        accumulators = self.compute_accumulators(x, filter, bias_bits, **geometry)
        return self.requantize(accumulators, x, filter, bias_codes, out, **geometry)


def _make_window(x: Array, filter: Array, stride: Pair, dilation: Pair, padding: str, **_: object) -> Window:
    require_choice("padding", padding, ("SAME", "VALID"))
    return make_filter_window(x, filter, stride, dilation, padding)


class _Conv(WeightedOperator):
    def uses_int64_accumulator(self, x: QArray, bias_bits: int | None, int32_bias: bool) -> bool:
        if bias_bits:
            return bias_bits == 64
        if x.target.variants.widens_int16_accumulators:
            return True
        # Without a bias, the device library's generic CONV_2D always takes the 32-bit kernel.
        return x.target.core == "reference" and not int32_bias

    @enable_x64
    def requantize(
        self, accumulators: Array, x: QArray, filter: QArray, bias: Array | None, out: Grid, **geometry: Any
    ) -> Array:
        if filter.bits != 4:
            return super().requantize(accumulators, x, filter, bias, out)
        window = _make_window(x.codes, filter.codes, **geometry)
        requantizer = self.prepare(x, filter, out=out).requantizers["output"]
        joint_batch = geometry.get("joint_batch", False)
        return requantize_int4_convolution(accumulators, bias, requantizer, x.codes, filter.codes, window, joint_batch)

    def _run_kernel(self, x: QArray, filter: QArray, use_int64_accumulator: bool, **geometry: Any) -> Array:
        window = _make_window(x.codes, filter.codes, **geometry)
        return accumulate_convolution(x.codes, filter.codes, -x.zero_point, window, use_int64_accumulator)

    def compute_float_product(self, x: Array, filter: Array, **geometry: Any) -> Array:
        return float_products.convolve(x, filter, _make_window(x, filter, **geometry))


class _DepthwiseConv(WeightedOperator):
    channel_axis = 3
    int16_bias_widths = (64,)

    def _run_kernel(self, x: QArray, filter: QArray, use_int64_accumulator: bool, **geometry: Any) -> Array:
        window = _make_window(x.codes, filter.codes, **geometry)
        return accumulate_depthwise(x.codes, filter.codes, -x.zero_point, window, use_int64_accumulator)

    def compute_float_product(self, x: Array, filter: Array, **geometry: Any) -> Array:
        return float_products.depthwise(x, filter, _make_window(x, filter, **geometry))


def _make_transposed_window(
    x: Array, filter: Array, stride: Pair, padding: str, output_shape: tuple[int, ...] | None = None
) -> Window:
    require_choice("padding", padding, ("SAME", "VALID"))
    return make_transposed_window(x, filter, stride, padding, output_shape)


class _TransposeConv(WeightedOperator):
    int16_bias_widths = (16, 64)

    def _run_kernel(self, x: QArray, filter: QArray, use_int64_accumulator: bool, **geometry: Any) -> Array:
        require(filter.bits == 8, "the device has no int4 transpose convolution; use int8 weights")
        window = _make_transposed_window(x.codes, filter.codes, **geometry)
        return accumulate_transpose_convolution(x.codes, filter.codes, -x.zero_point, window, use_int64_accumulator)

    def compute_float_product(self, x: Array, filter: Array, **geometry: Any) -> Array:
        window = _make_transposed_window(x, filter, **geometry)
        return transpose_convolve_floats(x, filter, window)


def _reshape_to_rows(x: Array, filter: Array, keepdims: bool, **_: object) -> Array:
    is_matrix = filter.ndim == 2 and filter.size
    require(is_matrix, f"the weights have shape {filter.shape}; they must be (outputs, inputs)")
    depth = filter.shape[1]
    # An input that does not divide into rows is left for the kernel to reject.
    return x if keepdims or x.size % depth else x.reshape(-1, depth)


class _FullyConnected(WeightedOperator):
    def uses_int64_accumulator(self, x: QArray, bias_bits: int | None, int32_bias: bool) -> bool:
        if bias_bits:
            return bias_bits == 64 or x.target.variants.widens_int16_accumulators
        # The device library's FULLY_CONNECTED never reads the declared type of an absent bias.
        return x.target.core != "reference" or not int32_bias

    def _run_kernel(self, x: QArray, filter: QArray, use_int64_accumulator: bool, **geometry: Any) -> Array:
        is_supported = filter.bits == 8 or filter.scale.size == 1
        require(is_supported, "int4 fully connected weights must have one scale, not one per channel")
        rows = _reshape_to_rows(x.codes, filter.codes, **geometry)
        return accumulate_matmul(rows, filter.codes, -x.zero_point, 0, use_int64_accumulator)

    def compute_float_product(self, x: Array, filter: Array, **geometry: Any) -> Array:
        return _reshape_to_rows(x, filter, **geometry) @ filter.T

    def _compute_scale_ratio(self, x: QArray, filter: QArray, out: Grid) -> Array:
        if filter.scale.size > 1:
            return super()._compute_scale_ratio(x, filter, out)
        return compute_product_ratio(x.scale, filter.scale, out.scale, x.target)

    def __call__(self, x: QArray, filter: QArray, bias: QArray | None, out: Grid, **geometry: Any) -> Array:
        unclamped = super().__call__(x, filter, bias, out, **geometry)
        if isinstance(bias, QArray) and filter.scale.size == 1 and is_concrete(x.grid, filter.grid, bias.grid, out):
            bias_scale = np.ravel(convert_to_float64(bias.scale))[0]
            expected_scale = np.ravel(convert_to_float64(x.scale) * convert_to_float64(filter.scale))[0]
            require(
                abs(bias_scale - expected_scale) <= 0.02 * convert_to_float64(out.scale),
                f"the bias has scale {bias_scale:.6g}; it must be the input's times the weights', {expected_scale:.6g}",
            )
        return unclamped


_CONV = _Conv()
_DEPTHWISE_CONV = _DepthwiseConv()
_TRANSPOSE_CONV = _TransposeConv()
_FULLY_CONNECTED = _FullyConnected()

WEIGHTED_OPERATORS: dict[str, WeightedOperator] = {
    "conv_2d": _CONV,
    "depthwise_conv_2d": _DEPTHWISE_CONV,
    "transpose_conv": _TRANSPOSE_CONV,
    "fully_connected": _FULLY_CONNECTED,
}
"""The two-step form of each weighted operator, by name."""


@requantizing_operator(
    _CONV.compute_surrogate,
    dtypes=INT8_INT16,
    access_pattern="window",
    max_rank=4,
    is_float_importable=True,
    weight_operands=(1, 2),
    min_scale=compute_requantize_min_scale,
    prepare=_CONV.prepare,
)
def conv_2d(
    x: QArray,
    filter: QArray,
    bias: QArray | None = None,
    *,
    out: Grid,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: str = "SAME",
    activation: str | None = None,
    int32_bias: bool = False,
    joint_batch: bool = False,
) -> Array:
    """Computes a 2-D convolution, which may be grouped.

    Args:
        x: int8 or int16 `QArray` `[N, H, W, C]`.
        filter: int8 or int4 `QArray` `[O, KH, KW, C / groups]`, with one scale or one per output channel.
        bias: int32 `QArray` `[O]` (int64 for an int16 input) at the scale of `x` times that of `filter`, or `None`.
        out: The output's scale, zero point and width.
        stride: The `(height, width)` step of the window.
        dilation: The `(height, width)` spacing of the filter taps.
        padding: `"SAME"` or `"VALID"`.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.
        int32_bias: Declares the absent bias of an int16 layer as int32, which can select 32-bit accumulators.
        joint_batch: Whether the device runs all `N` images in one call. Only the rounding of an int4 pointwise
            layer on the Cortex-M55 with the runtime `"tflm_2026_10"` depends on it.

    Returns:
        A `QArray` `[N, H', W', O]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}
    return _CONV(x, filter, bias, out, **geometry, int32_bias=int32_bias, joint_batch=joint_batch)


@requantizing_operator(
    _DEPTHWISE_CONV.compute_surrogate,
    dtypes=INT8_INT16,
    access_pattern="window",
    max_rank=4,
    is_float_importable=True,
    weight_operands=(1, 2),
    min_scale=compute_requantize_min_scale,
    prepare=_DEPTHWISE_CONV.prepare,
)
def depthwise_conv_2d(
    x: QArray,
    filter: QArray,
    bias: QArray | None = None,
    *,
    out: Grid,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: str = "SAME",
    activation: str | None = None,
) -> Array:
    """Computes a 2-D depthwise convolution with `O = C * multiplier` output channels.

    Args:
        x: int8 or int16 `QArray` `[N, H, W, C]`.
        filter: int8 or int4 `QArray` `[1, KH, KW, O]`, with one scale or one per output channel.
        bias: int32 `QArray` `[O]` (int64 for an int16 input) at the scale of `x` times that of `filter`, or `None`.
        out: The output's scale, zero point and width.
        stride: The `(height, width)` step of the window.
        dilation: The `(height, width)` spacing of the filter taps.
        padding: `"SAME"` or `"VALID"`.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.

    Returns:
        A `QArray` `[N, H', W', O]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    return _DEPTHWISE_CONV(x, filter, bias, out, stride=stride, dilation=dilation, padding=padding)


@requantizing_operator(
    _TRANSPOSE_CONV.compute_surrogate,
    dtypes=INT8_INT16,
    access_pattern="transposed_window",
    max_rank=4,
    is_float_importable=True,
    weight_operands=(1, 2),
    min_scale=compute_requantize_min_scale,
    prepare=_TRANSPOSE_CONV.prepare,
)
def transpose_conv(
    x: QArray,
    filter: QArray,
    bias: QArray | None = None,
    *,
    out: Grid,
    output_shape: tuple[int, ...],
    stride: Pair = (1, 1),
    padding: str = "SAME",
    activation: str | None = None,
) -> Array:
    """Computes a 2-D transpose convolution. The filter is not flipped.

    Args:
        x: int8 or int16 `QArray` `[N, H, W, C]`.
        filter: int8 `QArray` `[O, KH, KW, C]`, with one scale or one per output channel.
        bias: int32 `QArray` `[O]` (int64 for an int16 input) at the scale of `x` times that of `filter`, or `None`.
        out: The output's scale, zero point and width.
        output_shape: `(N, H', W', O)`, of which `N` is not read. `H'` is usually `H * stride` for `"SAME"` padding
            and `(H - 1) * stride + KH` for `"VALID"`.
        stride: The `(height, width)` step of the window.
        padding: `"SAME"` or `"VALID"`.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.

    Returns:
        A `QArray` `[N, H', W', O]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    return _TRANSPOSE_CONV(x, filter, bias, out, stride=stride, padding=padding, output_shape=output_shape)


@requantizing_operator(
    _FULLY_CONNECTED.compute_surrogate,
    dtypes=INT8_INT16,
    access_pattern="last_axis",
    is_float_importable=True,
    weight_operands=(1, 2),
    min_scale=compute_requantize_min_scale,
    prepare=_FULLY_CONNECTED.prepare,
)
def fully_connected(
    x: QArray,
    filter: QArray,
    bias: QArray | None = None,
    *,
    out: Grid,
    keepdims: bool = True,
    activation: str | None = None,
    int32_bias: bool = False,
) -> Array:
    """Multiplies the last axis by a weight matrix and adds a bias.

    Args:
        x: int8 or int16 `QArray` `[..., K]`.
        filter: int8 `QArray` `[O, K]` with one scale or one per output channel, or int4 with one scale.
        bias: int32 `QArray` `[O]` (int64 for an int16 input) at the scale of `x` times that of `filter`, or `None`.
        out: The output's scale, zero point and width.
        keepdims: If false, `x` is first reshaped to rows of `K` elements.
        activation: The fused activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`.
        int32_bias: Declares the absent bias of an int16 layer as int32, which can select 32-bit accumulators.

    Returns:
        A `QArray` `[..., O]`, or `[rows, O]` without `keepdims`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    return _FULLY_CONNECTED(x, filter, bias, out, keepdims=keepdims, int32_bias=int32_bias)
