"""Softmax over the last axis, composed so that the device accepts it and no defect of its library applies."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax import ops
from heliajax.errors import require
from heliajax.nn.layer import Layer, require_quantized, use_layer_name
from heliajax.nn.quantizers import compute_activation_grid
from heliajax.ops.fixed_qparams import PROBABILITY, PROBABILITY_S16, UNIT_S16
from heliajax.quant import QArray
from heliajax.quant.scales import convert_to_float64
from heliajax.quant.tracing import is_concrete

# By input bit width. Longer rows can overflow the kernels from int8 to int8 and from int16 to int16. The kernel from
# int8 to int16 cannot overflow.
_MAX_ROW_LENGTH = {8: 511, 16: 8}


def compute_min_logit_scale(beta: float = 1.0) -> float:
    """Returns the scale to give int8 logits whose own is too small for the device's softmax or log softmax.

    The device requires `beta * scale > 2**-26`. At this scale, about four times that limit, the whole int8 range
    spans `2**-16 / beta`, so the probabilities are uniform to within one int16 LSB.
    """
    return 2.0**-16 / (255 * beta)


def _ensure_min_logit_scale(x: QArray, beta: float) -> QArray:
    """Requantizes int8 logits to `compute_min_logit_scale(beta)` if the device would reject their scale.

    An untrained network can have such logits. For any other scale the integers stay as they are, and `convert`
    removes the operator.
    """
    if x.dtype != np.int8:
        return x
    with jax.enable_x64(True):
        is_too_small = convert_to_float64(np.float32(beta)) * convert_to_float64(x.scale) <= 2.0**-26
    if is_concrete(is_too_small) and not np.any(is_too_small):
        return x
    scale = jnp.where(is_too_small, np.float32(compute_min_logit_scale(beta)), lax.stop_gradient(x.scale))
    # Nothing can saturate, so the gradient bypasses the operator and the backward pass stores nothing for it.
    with jax.named_scope("logits"):
        requantized = ops.requantize(replace(x, values=None), out=replace(x.grid, scale=scale))
    return replace(requantized, values=x.values)


def _convert_logits_to_int8(x: QArray, beta: float) -> QArray:
    """Subtracts each row's maximum from int16 logits, and requantizes the differences that matter to int8."""
    class_count = x.shape[-1]
    rows = x.reshape(x.shape[0] if x.ndim > 1 else 1, -1, class_count, 1)
    maxima = ops.max_pool_2d(rows, size=(1, class_count), stride=(1, 1), padding="VALID")
    maxima = maxima.reshape(*x.shape[:-1], 1)
    # The logits below this difference have a total probability of less than 0.1%.
    min_difference = -(math.log(class_count) + 7) / beta
    difference_grid = compute_activation_grid(min_difference, 0.0, x.scale * 2.0**-13, 16)
    differences = ops.sub(x, maxima, out=difference_grid)
    return ops.requantize(differences, out=compute_activation_grid(min_difference, 0.0, 0.0, 8))


def softmax(x: QArray, *, beta: float = 1.0) -> QArray:
    """Computes `softmax(beta * x)` over the last axis.

    Rows of more than 511 int8 or 8 int16 values use the kernel from int8 to int16. For int16 logits, that changes
    each probability by up to about 4% of its value.

    Args:
        x: int8 or int16 `QArray` of shape `(..., classes)`.
        beta: The positive factor on the logits, which is the inverse temperature.

    Returns:
        `QArray` with the shape and bit width of `x`, and scale 1/256 (int8) or 1/32768 (int16).

    Raises:
        DTypeError: `x` is not a `QArray`.
        HeliajaxError: `x` is a scalar, or `beta` is not positive.
    """
    require_quantized(x)
    require(x.ndim and beta > 0, f"softmax needs an axis and a positive beta, not shape {x.shape} and {beta}")
    x = _ensure_min_logit_scale(x, beta)
    if x.shape[-1] <= _MAX_ROW_LENGTH[x.bits]:
        return ops.softmax(x, beta=beta)
    logits = x if x.bits == 8 else _convert_logits_to_int8(x, beta)
    probabilities = ops.softmax(logits, beta=beta, out=PROBABILITY_S16)
    return ops.requantize(probabilities, out=PROBABILITY if x.bits == 8 else UNIT_S16)


def log_softmax(x: QArray) -> QArray:
    """Computes the logarithm of the softmax over the last axis. The device has it for int8 only.

    Args:
        x: int8 `QArray` of shape `(..., classes)`.

    Returns:
        int8 `QArray` of the same shape, with scale 1/16. The lowest value is -15.94.

    Raises:
        DTypeError: `x` is not an int8 `QArray`.
    """
    require_quantized(x)
    return ops.log_softmax(_ensure_min_logit_scale(x, 1.0))


class Softmax(Layer):
    """The function `softmax` as a module.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Softmax()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [0.  0.1 0.8]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes the softmax over the last axis.

        Args:
            x: int8 or int16 `QArray` of shape `(..., classes)`.

        Returns:
            `QArray` with the shape and bit width of `x`, and scale 1/256 (int8) or 1/32768 (int16).

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: `x` is a scalar.
        """
        return softmax(x)


class LogSoftmax(Layer):
    """The function `log_softmax` as a module.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.LogSoftmax()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-3.2 -2.2 -0.2]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes the logarithm of the softmax over the last axis.

        Args:
            x: int8 `QArray` of shape `(..., classes)`.

        Returns:
            int8 `QArray` of the same shape, with scale 1/16. The lowest value is -15.94.

        Raises:
            DTypeError: `x` is not an int8 `QArray`.
        """
        return log_softmax(x)
