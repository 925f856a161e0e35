"""The base class of the layers with a kernel: weight quantization, batch-norm folding and the output's range."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from heliajax import ops
from heliajax.errors import require, require_choice
from heliajax.nn import fused_training
from heliajax.nn.fused_training import BatchStatistics, NormParameters
from heliajax.nn.layer import Layer
from heliajax.nn.normalization import FoldedNorm
from heliajax.nn.quantizers import (
    WeightQuantizer,
    apply_weight_quantizer,
    compute_min_output_scale,
    quantize_bias,
    quantize_weights,
)
from heliajax.nn.ranges import Range, RangeLike
from heliajax.ops.activation import ACTIVATIONS, apply_activation
from heliajax.ops.surrogate import make_float_mode_result
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import QArray, straight_through
from heliajax.quant.array_types import Array

DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()

# A batch norm cancels the kernel's magnitude, which then only sets the effective learning rate. With 0.3 times
# Flax's default, training is faster.
_BATCH_NORM_KERNEL_INIT = nnx.initializers.variance_scaling(0.09, "fan_in", "truncated_normal")


def has_channel_scales(op: str, input_bits: int, weight_bits: int) -> bool:
    """Returns whether the device takes a scale per channel. Its int4 and int16 fully connected kernels take one."""
    return op != "fully_connected" or (input_bits, weight_bits) == (8, 8)


def _compute_sign(x: Array) -> jax.Array:
    """Returns -1 or 1, and 1 for 0."""
    return jnp.where(x < 0, np.float32(-1), np.float32(1))


def _reshape_per_channel(values: Array, weights: Array, axis: int) -> Array:
    """Reshapes one value per output channel to broadcast along `axis` of `weights`."""
    return values.reshape((-1,) + (1,) * (weights.ndim - 1 - axis))


class Weighted(Layer):
    """A kernel, a bias or a batch norm, and an activation, which run as one device operator.

    Attributes:
        kernel: The float weights, with the output channels on the last axis.
        bias: The float bias, or `None`. With a batch norm, the norm's bias replaces it.
        norm: The batch norm, or `None`.
        range: The output's range.
        stretch: The logarithm of the learned factor on each channel's weight scale, or `None`.
        kernel_transform: `None`, or your function or module from `kernel` to the float weights to use, such as a
            pruning mask. It applies in float warm-up too.
        weight_quantizer: `None`, or your function or module `(weights, bits, per_channel) -> (codes, scale)`, which
            replaces the built-in weight quantizer. `weights` and the float `codes` have the shape
            `(inputs, channels)`. `scale` is a scalar, or with `per_channel` may have the shape `(channels,)`.
            The gradient is that of `codes * scale`.
    """

    kernel_transform: Callable[[Array], Array] | None = None
    weight_quantizer: WeightQuantizer | None = None

    def __init__(
        self,
        kernel_shape: tuple[int, ...],
        *,
        use_bias: bool,
        batch_norm: bool,
        activation: str | None,
        weight_bits: int,
        range: RangeLike = None,
        kernel_init: nnx.Initializer | None,
        bias_init: nnx.Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        require_choice("activation", activation, ACTIVATIONS)
        require_choice("weight_bits", weight_bits, (4, 8))
        require(min(kernel_shape) >= 1, f"the kernel would have shape {kernel_shape}; every size must be 1 or more")
        self.activation = activation
        self.weight_bits = weight_bits
        channel_count = kernel_shape[-1]
        kernel_init = kernel_init or (_BATCH_NORM_KERNEL_INIT if batch_norm else DEFAULT_KERNEL_INIT)
        self.kernel: nnx.Variable = nnx.Param(kernel_init(rngs.params(), kernel_shape, np.float32))
        self.bias: nnx.Variable | None = nnx.data(None)
        if use_bias and not batch_norm:
            self.bias = nnx.Param(bias_init(rngs.params(), (channel_count,), np.float32))
        self.norm: FoldedNorm | None = FoldedNorm(channel_count) if batch_norm else nnx.data(None)
        self.range = Range.of(range)
        self.stretch: nnx.Param | None = nnx.data(None)

    def apply_operator(self, op: str, x: QArray, weights: Array, **geometry: Any) -> QArray:
        """Applies the operator named `op` to `x`.

        Args:
            op: A convolution or `"fully_connected"`.
            x: The int8 or int16 input.
            weights: The float kernel in the device's layout.
            **geometry: The operator's attributes other than `out` and `activation`.

        Returns:
            The output, quantized to the layer's range.

        Raises:
            HeliajaxError: The operator rejects its operands, or `weight_quantizer` returns an invalid result.
        """
        require(
            x.bits == 8 or self.weight_bits == 8,
            "the device has no kernel for 4-bit weights with 16-bit inputs; put Requantize(bits=8) before the layer",
        )
        if not x.exact:
            return self._run_in_floats(op, x, weights, geometry)
        axis = WEIGHTED_OPERATORS[op].channel_axis
        per_channel = has_channel_scales(op, x.bits, self.weight_bits) and weights.shape[axis] > 1
        if self.norm is None:
            bias = self._get_bias()
            filter = self._quantize_filter(weights, x, bias, axis, per_channel)
        elif not per_channel:
            factor, bias = self._fold_norm_in_floats(self.norm, op, x, weights, geometry)
            folded_weights = weights * _reshape_per_channel(factor, weights, axis)
            filter = self._quantize_filter(folded_weights, x, bias, axis, per_channel=False)
        elif self.norm.tracking:
            return self._run_with_batch_statistics(self.norm, op, x, weights, geometry)
        else:
            factor, bias = self.norm.compute_affine()
            filter = self._quantize_and_fold(weights, _reshape_per_channel(factor, weights, axis), x, bias, axis)
        return self._run_filter(op, x, filter, bias, geometry)

    def _transform_kernel(self) -> Array:
        """Returns the float weights to quantize, in the layout of `kernel`."""
        kernel = self.kernel[...]
        if self.kernel_transform is None:
            return kernel
        weights = jnp.asarray(self.kernel_transform(kernel), np.float32)
        require(
            weights.shape == kernel.shape, f"kernel_transform returned shape {weights.shape}; it must be {kernel.shape}"
        )
        return weights

    def _get_bias(self) -> Array:
        return jnp.zeros(self.kernel.shape[-1], np.float32) if self.bias is None else self.bias[...]

    def _observe_output(self, extremes: Array) -> None:
        """Updates the range with the minimum and maximum of each channel before the activation."""
        self.range.observe(apply_activation(extremes, self.activation))

    def _run_filter(self, op: str, x: QArray, filter: QArray, bias: Array, geometry: dict[str, Any]) -> QArray:
        """Applies a quantized filter, into which any batch norm is already folded, and a float bias."""
        quantized_bias = quantize_bias(bias, x.grid, filter.grid)
        min_scale = compute_min_output_scale(x.grid, filter, quantized_bias, WEIGHTED_OPERATORS[op].channel_axis)
        if not self.range.tracking:
            out = self.range.grid(x.bits, min_scale)
            return getattr(ops, op)(x, filter, quantized_bias, out=out, activation=self.activation, **geometry)
        static_geometry = tuple(geometry.items())
        statistics = fused_training.accumulate_batch(op, static_geometry, x, filter)
        self._observe_output(jnp.stack([statistics.low, statistics.high]) + bias)
        out = self.range.grid(x.bits, min_scale)
        return fused_training.compute_output(
            op, static_geometry, self.activation, statistics, x, filter, filter, quantized_bias, None, out
        )

    def _run_with_batch_statistics(
        self, norm: FoldedNorm, op: str, x: QArray, weights: Array, geometry: dict[str, Any]
    ) -> QArray:
        """Trains with per-channel scales and a batch norm, whose statistics come from the integer accumulators."""
        axis = WEIGHTED_OPERATORS[op].channel_axis
        static_geometry = tuple(geometry.items())
        # A weight scale is positive, so the sign of the norm's scale moves into the weights.
        sign = _compute_sign(norm.scale[...])
        signed_weights = weights * _reshape_per_channel(sign, weights, axis)
        filter = self._quantize_filter(signed_weights, x, None, axis, per_channel=True)
        statistics = fused_training.accumulate_batch(op, static_geometry, x, filter)
        mean = sign * statistics.mean
        norm.observe(mean, statistics.var)
        factor, bias = lax.stop_gradient(norm.compute_affine((mean, statistics.var)))
        factor = jnp.abs(factor)
        folded_filter = fused_training.scale_filter(filter, factor, x.grid, bias)
        quantized_bias = quantize_bias(bias, x.grid, folded_filter.grid)
        if self.range.tracking:
            self._observe_output(jnp.stack([statistics.low, statistics.high]) * factor + bias)
        out = self.range.grid(x.bits, compute_min_output_scale(x.grid, folded_filter, quantized_bias, axis))
        parameters = _get_norm_parameters(norm, sign * norm.scale[...], statistics)
        return fused_training.compute_output(
            op, static_geometry, self.activation, statistics, x, filter, folded_filter, quantized_bias, parameters, out
        )

    def _run_in_floats(self, op: str, x: QArray, weights: Array, geometry: dict[str, Any]) -> QArray:
        """Computes the float warm-up output, and tracks the range and batch statistics."""
        operator, norm = WEIGHTED_OPERATORS[op], self.norm
        factor: Array | int = 1
        if norm is not None and norm.tracking:
            product = operator.compute_float_product(x.real, weights, **geometry)
            statistics = fused_training.compute_statistics(product)
            norm.observe(statistics.mean, statistics.var)
            factor, bias = norm.compute_affine((statistics.mean, statistics.var))
            parameters = _get_norm_parameters(norm, norm.scale[...], statistics)
            y = fused_training.normalize_floats(product, statistics, parameters)
        else:
            if norm is None:
                bias = self._get_bias()
            else:
                running_factor, bias = norm.compute_affine()
                weights = weights * _reshape_per_channel(running_factor, weights, operator.channel_axis)
            product = operator.compute_float_product(x.real, weights, **geometry)
            statistics = fused_training.compute_statistics(product)
            y = product + bias
        if self.range.tracking:
            self._observe_output(jnp.stack([statistics.low, statistics.high]) * factor + bias)
        return make_float_mode_result(apply_activation(y, self.activation), self.range.grid(x.bits), x.target)

    @staticmethod
    def _fold_norm_in_floats(
        norm: FoldedNorm, op: str, x: QArray, weights: Array, geometry: dict[str, Any]
    ) -> tuple[Array, Array]:
        """Returns the norm's factor and bias. While tracking, the statistics come from a float product."""
        if not norm.tracking:
            return norm.compute_affine()
        product = WEIGHTED_OPERATORS[op].compute_float_product(x.real, weights, **geometry)
        batch_axes = tuple(range(product.ndim - 1))
        mean, var = jnp.mean(product, batch_axes), jnp.var(product, batch_axes)
        norm.observe(mean, var)
        return norm.compute_affine((mean, var))

    def _quantize_filter(self, weights: Array, x: QArray, bias: Array | None, axis: int, per_channel: bool) -> QArray:
        bits = self.weight_bits
        if self.weight_quantizer is not None:
            weights, scale = apply_weight_quantizer(self.weight_quantizer, weights, bits, axis, per_channel)
            return quantize_weights(weights, x.grid, bias, bits=bits, axis=axis, per_channel=per_channel, scale=scale)
        log_factor = None if self.stretch is None else self.stretch[...]
        return quantize_weights(
            weights, x.grid, bias, bits=bits, axis=axis, per_channel=per_channel, log_factor=log_factor
        )

    def _quantize_and_fold(self, weights: Array, factor: Array, x: QArray, bias: Array, axis: int) -> QArray:
        """Quantizes `weights` as training does, then folds the norm's `factor` into the per-channel scales.

        Training leaves weights near rounding ties, so quantizing `weights * factor` could give other integers.
        """
        sign = _compute_sign(factor)
        filter = self._quantize_filter(weights * sign, x, None, axis, per_channel=True)
        folded = fused_training.scale_filter(filter, jnp.abs(factor).ravel(), x.grid, bias)
        values = straight_through(folded.grid.dequantize(folded.codes), filter.real * sign * factor)
        return replace(folded, values=values)


def _get_norm_parameters(norm: FoldedNorm, scale: Array, statistics: BatchStatistics) -> NormParameters:
    return NormParameters(scale, norm.bias[...], lax.rsqrt(statistics.var + norm.epsilon))
