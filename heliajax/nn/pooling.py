"""Pooling over one or two axes, as functions and as modules. As in Flax, the default stride is 1."""

from collections.abc import Callable

from flax import nnx

from heliajax import ops
from heliajax.errors import require
from heliajax.nn.layer import Layer, require_quantized, use_layer_name
from heliajax.nn.spatial import Padding, Sizes, SlidingWindow
from heliajax.ops.min_scales import require_summable
from heliajax.quant import QArray


def _apply_pool(op: Callable[..., QArray], x: QArray, window: SlidingWindow) -> QArray:
    require_quantized(x)
    # A PAD operator before the pool would add values to its windows.
    require(
        window.find_padding_name(window.get_image_shape(x)),
        f"the padding is {window.padding[-window.rank :]}; the device's pools take only 'SAME' or 'VALID'",
    )
    if op is ops.average_pool_2d:
        require_summable(window.size[0] * window.size[1], 2 ** (x.bits - 1) + 1)

    def pool_image(image: QArray, padding: str) -> QArray:
        return op(image, size=window.size, stride=window.stride, padding=padding)

    return window.apply_operator(x, pool_image)


def avg_pool(x: QArray, window_shape: Sizes, strides: Sizes | None = None, padding: Padding = "VALID") -> QArray:
    """Computes the mean of each window. Unlike Flax's default, padding is not counted.

    Args:
        x: int8 or int16 `QArray` of shape `(..., height, width, channels)`, or `(..., length, channels)` in 1-D.
        window_shape: `(height, width)`, or an integer or 1-tuple for a 1-D window.
        strides: An integer or one per spatial axis. `None` means 1.
        padding: `"SAME"`, `"VALID"`, or `(before, after)` per spatial axis if that equals one of them.

    Returns:
        `QArray` with the quantization parameters of `x` and one position per window.

    Raises:
        DTypeError: `x` is not a `QArray`.
        HeliajaxError: The window or padding is not valid for `x`, or a window's sum could overflow int32.
    """
    return _apply_pool(ops.average_pool_2d, x, SlidingWindow.from_flax(window_shape, strides, 1, padding))


def max_pool(x: QArray, window_shape: Sizes, strides: Sizes | None = None, padding: Padding = "VALID") -> QArray:
    """Computes the maximum of each window.

    Args:
        x: int8 or int16 `QArray` of shape `(..., height, width, channels)`, or `(..., length, channels)` in 1-D.
        window_shape: `(height, width)`, or an integer or 1-tuple for a 1-D window.
        strides: An integer or one per spatial axis. `None` means 1.
        padding: `"SAME"`, `"VALID"`, or `(before, after)` per spatial axis if that equals one of them.

    Returns:
        `QArray` with the quantization parameters of `x` and one position per window.

    Raises:
        DTypeError: `x` is not a `QArray`.
        HeliajaxError: The window or padding is not valid for `x`.
    """
    return _apply_pool(ops.max_pool_2d, x, SlidingWindow.from_flax(window_shape, strides, 1, padding))


class _Pool(Layer):
    def __init__(self, window_shape: Sizes, strides: Sizes | None = None, padding: Padding = "VALID") -> None:
        self.window = nnx.static(SlidingWindow.from_flax(window_shape, strides, 1, padding))


class AvgPool(_Pool):
    """The function `avg_pool` as a module.

    Args:
        window_shape: `(height, width)`, or an integer or 1-tuple for a 1-D window.
        strides: An integer or one per spatial axis. `None` means 1.
        padding: `"SAME"`, `"VALID"`, or `(before, after)` per spatial axis if that equals one of them.

    Raises:
        HeliajaxError: An argument is not valid for a 1-D or 2-D window.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[[1], [3], [2], [6]]]))
        >>> y = hj.nn.AvgPool(2, strides=2)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [[[2.]
          [4.]]]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes the mean of each window.

        Args:
            x: int8 or int16 `QArray` of shape `(..., height, width, channels)`, or `(..., length, channels)` in 1-D.

        Returns:
            `QArray` with the quantization parameters of `x` and one position per window.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The window or padding is not valid for `x`, or a window's sum could overflow int32.
        """
        return _apply_pool(ops.average_pool_2d, x, self.window)


class MaxPool(_Pool):
    """The function `max_pool` as a module.

    Args:
        window_shape: `(height, width)`, or an integer or 1-tuple for a 1-D window.
        strides: An integer or one per spatial axis. `None` means 1.
        padding: `"SAME"`, `"VALID"`, or `(before, after)` per spatial axis if that equals one of them.

    Raises:
        HeliajaxError: An argument is not valid for a 1-D or 2-D window.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[[1], [3], [2], [6]]]))
        >>> y = hj.nn.MaxPool(2, strides=2)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [[[3.]
          [6.]]]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes the maximum of each window.

        Args:
            x: int8 or int16 `QArray` of shape `(..., height, width, channels)`, or `(..., length, channels)` in 1-D.

        Returns:
            `QArray` with the quantization parameters of `x` and one position per window.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The window or padding is not valid for `x`.
        """
        return _apply_pool(ops.max_pool_2d, x, self.window)
