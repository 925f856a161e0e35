"""Activations as separate operators. After a weighted layer or a sum, a fused `activation=` is cheaper.

An activation whose output scale is fixed, or is the input's, needs no state and is also a function.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax import ops
from heliajax.errors import require
from heliajax.nn.arithmetic import Add, Mul
from heliajax.nn.basic import constant, quantize_constant
from heliajax.nn.layer import Layer, require_features, require_quantized, use_layer_name
from heliajax.nn.ranges import Range, RangeLike
from heliajax.ops.min_scales import compute_min_scale
from heliajax.quant import QArray


def relu(x: QArray) -> QArray:
    """Computes `max(x, 0)` without rescaling. The `ReLU` module rescales, and so uses the whole integer range.

    Args:
        x: int8 or int16 `QArray` of any shape.

    Returns:
        `QArray` with the shape and quantization parameters of `x`.

    Raises:
        DTypeError: `x` is not a `QArray`.
    """
    require_quantized(x)
    return ops.relu(x, out=x.grid)


def relu6(x: QArray) -> QArray:
    """Clamps `x` to [0, 6] without rescaling.

    Args:
        x: int8 or int16 `QArray` of any shape.

    Returns:
        `QArray` with the shape and quantization parameters of `x`.

    Raises:
        DTypeError: `x` is not a `QArray`.
    """
    require_quantized(x)
    return ops.relu6(x)


def clip(x: QArray, low: float, high: float) -> QArray:
    """Clamps `x` to `[low, high]` without rescaling. With -1 and 1 this is the hard tanh.

    Args:
        x: int8 or int16 `QArray` of any shape.
        low: The lower limit, as a real value.
        high: The upper limit, as a real value.

    Returns:
        `QArray` with the shape and quantization parameters of `x`.

    Raises:
        DTypeError: `x` is not a `QArray`.
        HeliajaxError: `low` is above `high`.
    """
    require_quantized(x)
    require(low <= high, f"clip: low is {low}, above high, {high}")
    lower_limit = quantize_constant([low], x.grid, x.target, x.exact)
    upper_limit = quantize_constant([high], x.grid, x.target, x.exact)
    return ops.minimum(ops.maximum(x, lower_limit), upper_limit)


def sigmoid(x: QArray) -> QArray:
    """Computes the logistic function, `1 / (1 + exp(-x))`.

    Args:
        x: int8 or int16 `QArray` of any shape.

    Returns:
        `QArray` with the shape and bit width of `x`, and scale 1/256 (int8) or 1/32768 (int16).

    Raises:
        DTypeError: `x` is not a `QArray`.
    """
    require_quantized(x)
    return ops.logistic(x)


def tanh(x: QArray) -> QArray:
    """Computes the hyperbolic tangent.

    Args:
        x: int8 or int16 `QArray` of any shape.

    Returns:
        `QArray` with the shape and bit width of `x`, and scale 1/128 (int8) or 1/32768 (int16).

    Raises:
        DTypeError: `x` is not a `QArray`.
    """
    require_quantized(x)
    return ops.tanh(x)


class Sigmoid(Layer):
    """The function `sigmoid` as a module.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Sigmoid()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [0.3 0.5 0.9]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `1 / (1 + exp(-x))`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, and scale 1/256 (int8) or 1/32768 (int16).

        Raises:
            DTypeError: `x` is not a `QArray`.
        """
        return sigmoid(x)


class Tanh(Layer):
    """The function `tanh` as a module.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Tanh()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-0.8  0.   1. ]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `tanh(x)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, and scale 1/128 (int8) or 1/32768 (int16).

        Raises:
            DTypeError: `x` is not a `QArray`.
        """
        return tanh(x)


class _Activation(Layer):
    """An activation with its own output range."""

    def __init__(self, *, range: RangeLike = None) -> None:
        self.range = Range.of(range)

    def _apply_operator(self, op: Callable[..., QArray], *operands: QArray) -> QArray:
        require_quantized(*operands)
        return self.range.apply(op, *operands)


class ReLU(_Activation):
    """The rectified linear unit, with its own output range.

    Args:
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.ReLU()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [0. 0. 2.]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `max(x, 0)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        return self._apply_operator(ops.relu, x)


class ReLU6(_Activation):
    """A ReLU limited to 6, with its own output range. It exports a RELU to rescale, then a RELU6 to clamp.

    Args:
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 2, 8]))
        >>> y = hj.nn.ReLU6()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [0. 2. 6.]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Clamps `x` to [0, 6].

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        require_quantized(x)
        if self.range.tracking:
            self.range.observe(jnp.clip(x.real, 0, 6))
        output_grid = self.range.grid(x.bits, compute_min_scale("relu", x))
        return ops.relu6(ops.relu(x, out=output_grid))


class LeakyReLU(_Activation):
    """A ReLU with a constant slope below 0.

    Args:
        negative_slope: The factor for negative inputs.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.LeakyReLU(0.2)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-0.2  0.   2. ]
    """

    def __init__(self, negative_slope: float = 0.01, *, range: RangeLike = None) -> None:
        super().__init__(range=range)
        self.negative_slope = negative_slope

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `where(x >= 0, x, negative_slope * x)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        require_quantized(x)
        return self.range.apply(ops.leaky_relu, x, alpha=self.negative_slope)


class PReLU(_Activation):
    """A leaky ReLU with a learned int8 slope.

    Args:
        features: The number of slopes: 1, or one per channel.
        negative_slope_init: The initial value of each slope.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.PReLU(3, negative_slope_init=0.5)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-0.5  0.   2. ]
    """

    def __init__(self, features: int = 1, negative_slope_init: float = 0.01, *, range: RangeLike = None) -> None:
        super().__init__(range=range)
        self.negative_slope = nnx.Param(jnp.full(features, negative_slope_init, np.float32))

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `where(x >= 0, x, negative_slope * x)`.

        Args:
            x: int8 or int16 `QArray` of shape `(..., features)`, or of any shape if there is one slope.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The last axis is not `features` long, or the output's range is unusable.
        """
        slopes = constant(self.negative_slope[...], x, bits=8)
        if slopes.size > 1:
            require_features(x, slopes.size)
        return self._apply_operator(ops.prelu, x, slopes)


class ELU(_Activation):
    """The exponential linear unit. The device has it for int8 only.

    Args:
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.ELU()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-0.6  0.   2. ]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `where(x >= 0, x, exp(x) - 1)`.

        Args:
            x: int8 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not an int8 `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        return self._apply_operator(ops.elu, x)


class Abs(_Activation):
    """The absolute value.

    Args:
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Abs()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [1. 0. 2.]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `abs(x)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        return self._apply_operator(ops.abs, x)


class HardSigmoid(Layer):
    """A piecewise linear sigmoid, exported as an ADD and a MUL.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.HardSigmoid()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [0.3 0.5 0.8]
    """

    def __init__(self) -> None:
        self.shift = Add(activation="relu6", range=(0, 6))
        self.scale = Mul(range=(0, 1))

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `relu6(x + 3) / 6`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the range [0, 1].

        Raises:
            DTypeError: `x` is not a `QArray`.
        """
        shifted = self.shift(x, constant([3], x))
        return self.scale(shifted, constant([1 / 6], x))


class HardSwish(_Activation):
    """A piecewise approximation of `SiLU`: one operator for int8, and three for int16.

    Args:
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.HardSwish()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-0.3  0.   1.7]
    """

    def __init__(self, *, range: RangeLike = None) -> None:
        super().__init__(range=range)
        self.gate = HardSigmoid()

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `x * relu6(x + 3) / 6`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        require_quantized(x)
        if x.bits == 8:
            return self._apply_operator(ops.hard_swish, x)
        return self._apply_operator(ops.mul, x, self.gate(x))


class SiLU(Layer):
    """The sigmoid linear unit, also called swish.

    Args:
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.SiLU()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-0.3  0.   1.8]
    """

    def __init__(self, *, range: RangeLike = None) -> None:
        self.product = Mul(range=range)

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `x * sigmoid(x)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        return self.product(x, sigmoid(x))


class GELU(Layer):
    """The sigmoid approximation of the GELU, with an error of at most 0.021. The device has no exact GELU.

    Args:
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.GELU()(x)
        >>> print(np.array(y.dequantize()).round(1))
        [-0.2  0.   1.9]
    """

    def __init__(self, *, range: RangeLike = None) -> None:
        self.scale = Mul()
        self.product = Mul(range=range)

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `x * sigmoid(1.702 * x)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        scaled = self.scale(x, constant([1.702], x))
        return self.product(x, sigmoid(scaled))
