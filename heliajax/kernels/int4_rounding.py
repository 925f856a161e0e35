"""The pixels at which the int4 convolution of an older Helium library rounds twice in a single-rounding build.

The kernel processes a run of pixels four at a time. A tail of two or three pixels uses a predicated requantization.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.kernels.accumulate import Requantizer, compute_accumulator_bound
from heliajax.kernels.dispatch_predicates import Layer, is_convolve_1_x_n, is_convolve_1x1, is_convolve_1x1_fast
from heliajax.kernels.window import Window
from heliajax.quant.array_types import Array
from heliajax.quant.fixed_point import requantize_mve_pred
from heliajax.quant.target import Target


def has_double_rounded_tail(target: Target) -> bool:
    """Returns whether the result of an int4 convolution on `target` depends on the position of the pixel."""
    return target.variants.rounds_int4_tail_twice and target.rounding == "single" and target.core == "m55"


def _make_tail_mask(run_length: int) -> np.ndarray:
    """Returns which pixels of a run are in a tail of two or three."""
    tail_length = run_length % 4
    return (np.arange(run_length) >= run_length - tail_length) & (tail_length > 1)


def find_predicated_pixels(layer: Layer, joint_batch: bool) -> np.ndarray:
    """Returns the mask of the output pixels that are rounded twice, which broadcasts against `(N, OH, OW)`."""
    window = layer.window
    height, width = window.output
    if is_convolve_1x1(layer):
        if not is_convolve_1x1_fast(layer):
            return _make_tail_mask(width)
        if joint_batch:
            return _make_tail_mask(layer.input_shape[0] * height * width).reshape(-1, height, width)
    elif is_convolve_1_x_n(layer):
        # The 1xN kernel computes the outputs that touch the padding one by one, and those between as a run.
        _, (left_padding, right_padding) = window.get_paddings(layer.input_shape)
        left_count = math.ceil(left_padding / window.stride[1])
        right_count = math.ceil(abs(right_padding) / window.stride[1])
        run_length = width - left_count - right_count
        # For other shapes it has no result, and the layer is rewritten into one whose run is the whole image.
        is_padding_supported = right_padding - left_padding in (0, 1) or (left_padding, right_padding) == (0, -1)
        if is_padding_supported and run_length >= 0 and layer.depth % 2 == 0:
            return np.pad(_make_tail_mask(run_length), (left_count, right_count))
    return _make_tail_mask(height * width).reshape(height, width)


def requantize_int4_convolution(
    accumulators: Array,
    bias: Array | None,
    requantizer: Requantizer,
    x: Array,
    filter: Array,
    window: Window,
    joint_batch: bool = True,
) -> jax.Array:
    """Requantizes the accumulators of the convolution of `x` with an unpacked int4 `filter` to unclamped int32.

    Without `joint_batch`, each image gives the result of a separate call.
    """
    target = requantizer.target
    unclamped = requantizer(accumulators, bias, compute_accumulator_bound(x, math.prod(filter.shape[1:])))
    if not has_double_rounded_tail(target):
        return unclamped
    biased = accumulators if bias is None else accumulators + bias
    rounded_twice = requantize_mve_pred(biased, requantizer.multiplier, requantizer.shift, target=target)
    layer = Layer(x.shape, filter.shape, window.stride, window.dilation, window.padding, (1, *window.output, 1))
    is_predicated = find_predicated_pixels(layer, joint_batch)[..., None]
    return jnp.where(is_predicated, rounded_twice + requantizer.offset, unclamped)
