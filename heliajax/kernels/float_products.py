"""The float convolutions whose derivatives are the gradients of the integer ones.

Their backward passes are explicit: those that JAX derives pad once for every tap, or miss XLA's fast kernels.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from heliajax.kernels.lowering import add_barrier, layout, reduce_per_channel
from heliajax.kernels.lowering.convolution import convolve_dense, convolve_per_channel, expand_grouped_filter
from heliajax.kernels.lowering.layout import UNROLLED_TAPS
from heliajax.kernels.lowering.scatter import gather_input_gradient
from heliajax.kernels.window import Pair, Window
from heliajax.quant.array_types import Array

type _Convolution = Callable[[Array, Array, Window], jax.Array]
type _BackwardPass = Callable[[Window, tuple[Array, Array], Array], tuple[Array, Array]]


def convolve(x: Array, filter: Array, window: Window) -> jax.Array:
    """Convolves NHWC `x` with `filter[O, KH, KW, C / groups]`."""
    is_grouped = x.shape[3] // filter.shape[3] > 1
    if is_grouped and filter.shape[3] == 1:
        return depthwise(x, filter.transpose(3, 1, 2, 0), window)
    if is_grouped:
        filter = expand_grouped_filter(filter, x.shape[3])
    use_custom_vjp = math.prod(window.size) > 1 and x.size
    return layout.apply_along_width(_dense_with_custom_vjp if use_custom_vjp else convolve_dense, x, filter, window)


def depthwise(x: Array, filter: Array, window: Window) -> jax.Array:
    """Convolves each channel of NHWC `x` with `filter[1, KH, KW, C * multiplier]`."""
    if x.shape[3] == 1:
        return convolve(x, filter.transpose(3, 1, 2, 0), window)
    if x.shape[3] != filter.shape[3]:
        x = jnp.repeat(x, filter.shape[3] // x.shape[3], axis=3)
    use_custom_vjp = math.prod(window.size) <= UNROLLED_TAPS and x.size
    return layout.apply_along_width(
        _depthwise_with_custom_vjp if use_custom_vjp else convolve_per_channel, x, filter, window
    )


def _backpropagate_depthwise(window: Window, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, filter = residuals
    cotangent = add_barrier(cotangent)
    image, image_window = layout.pad_image(x, window, 0), window
    if window.stride[1] == 1:
        image, image_window = layout.flatten_rows(image, window)
    tap_gradients = [
        reduce_per_channel(jnp.multiply, tap, cotangent.reshape(tap.shape), channels=x.shape[3])
        for tap in layout.slice_taps(image, image_window)
    ]

    def convolve_phase(positions: tuple[slice, slice], taps: tuple[slice, slice], backward_window: Window) -> jax.Array:
        return convolve_per_channel(cotangent, jnp.flip(filter[:, *taps], (1, 2)), backward_window)

    x_gradient = gather_input_gradient(convolve_phase, x.shape, window)
    return x_gradient, jnp.stack(tap_gradients).reshape(filter.shape)


def _convolve_hwio(
    x: Array, kernel: Array, stride: Pair, paddings: Sequence[Pair], rhs_dilation: Pair, lhs_dilation: Pair = (1, 1)
) -> jax.Array:
    """Calls XLA's convolution with an HWIO kernel. In a loop on the CPU, any other layout is twenty times slower."""
    layouts = ("NHWC", "HWIO", "NHWC")
    lhs, rhs = jnp.asarray(x), jnp.asarray(kernel)
    return lax.conv_general_dilated(lhs, rhs, stride, paddings, lhs_dilation, rhs_dilation, layouts)


def _convolve_dense(x: Array, filter: Array, window: Window) -> jax.Array:
    kernel = filter.transpose(1, 2, 3, 0)
    return _convolve_hwio(x, kernel, window.stride, window.get_paddings(x.shape), rhs_dilation=window.dilation)


def _backpropagate_dense(window: Window, residuals: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, filter = residuals
    paddings = window.get_paddings(x.shape)
    # For the filter's gradient, the batch is the contracted axis and the cotangent is the kernel.
    channels_as_batch = x.transpose(3, 1, 2, 0)
    kernel = cotangent.transpose(1, 2, 0, 3)
    filter_gradient = _convolve_hwio(channels_as_batch, kernel, window.dilation, paddings, rhs_dilation=window.stride)
    backward_paddings = [
        ((size - 1) * dilation - before, (size - 1) * dilation - after)
        for size, dilation, (before, after) in zip(window.size, window.dilation, paddings, strict=True)
    ]
    flipped_filter = jnp.flip(filter, (1, 2)).transpose(1, 2, 0, 3)
    x_gradient = _convolve_hwio(
        cotangent, flipped_filter, (1, 1), backward_paddings, lhs_dilation=window.stride, rhs_dilation=window.dilation
    )
    return x_gradient, filter_gradient.transpose(3, 1, 2, 0)


def _define_custom_vjp(convolution: _Convolution, backward_pass: _BackwardPass) -> _Convolution:
    function = jax.custom_vjp(lambda x, filter, window: convolution(x, filter, window), nondiff_argnums=(2,))

    def run_forward_pass(x: Array, filter: Array, window: Window) -> tuple[jax.Array, tuple[Array, Array]]:
        return function(x, filter, window), (x, filter)

    function.defvjp(run_forward_pass, backward_pass)
    return function


_dense_with_custom_vjp = _define_custom_vjp(_convolve_dense, _backpropagate_dense)
_depthwise_with_custom_vjp = _define_custom_vjp(convolve_per_channel, _backpropagate_depthwise)
