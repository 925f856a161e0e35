"""Layer norm and RMS norm over the last axis, composed from the device's operators.

The intermediate tensors are int16 for either input width, because a variance does not fit in 8 bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax import ops
from heliajax.errors import require
from heliajax.nn.arithmetic import Add, Mean, Mul, Sub
from heliajax.nn.basic import constant
from heliajax.nn.layer import Layer, require_features, use_layer_name
from heliajax.nn.quantizers import compute_activation_grid
from heliajax.nn.ranges import Range, RangeLike
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array
from heliajax.quant.scales import convert_to_float64, divide_float64, narrow_to_float32
from heliajax.quant.tracing import enable_x64


@jax.jit
@enable_x64
def _compute_rsqrt_grid(input_scale: Array) -> Grid:
    """Returns the int16 grid that reaches the inverse square root of one input LSB.

    A tracked range would be dominated by constant rows, whose variance is 0.
    """
    max_output = narrow_to_float32(divide_float64(1, jnp.sqrt(convert_to_float64(input_scale))))
    return compute_activation_grid(np.float32(0), max_output, np.float32(0), 16)


def _convert_to_int16(x: QArray) -> QArray:
    if x.bits == 16:
        return x
    # With 1/128 of the scale, every int8 value is exact in int16, whatever its zero point.
    return ops.requantize(x, out=Grid(jax.lax.stop_gradient(x.scale) / 128, np.zeros((), np.int32), 16))


class RMSNorm(Layer):
    """Computes `x / sqrt(mean(x * x) + epsilon) * scale`, with the parameters of `nnx.RMSNorm`.

    Args:
        num_features: The length of the last axis, which is normalized.
        epsilon: The positive constant that is added to the mean square.
        use_scale: Whether to multiply by a learned `scale`.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.
        rngs: Not used. It is accepted as in Flax.

    Raises:
        HeliajaxError: `num_features` or `epsilon` is not positive, or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[1, 2], [3, 4]]))
        >>> y = hj.nn.RMSNorm(2)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [[0.6 1.3]
         [0.8 1.1]]
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        use_scale: bool = True,
        range: RangeLike = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        require(
            num_features >= 1 and epsilon > 0,
            f"num_features is {num_features} and epsilon is {epsilon}; both must be positive",
        )
        self.num_features = num_features
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(num_features, np.float32)) if use_scale else nnx.data(None)
        # The names of the submodules are checkpoint keys and exported tensor names.
        self.square = Mul()
        self.power = Mean(-1, keepdims=True)  # The mean square.
        self.guard = Add()  # Adds epsilon.
        self.normalize = Mul()
        self.gain = Mul() if use_scale else nnx.data(None)  # Applies `scale`.
        self.range = Range.of(range)

    def normalized(self, x: QArray) -> QArray:
        """Computes the norm in int16, before the requantization to the layer's range.

        Args:
            x: int16 `QArray` of shape `(..., num_features)`.

        Returns:
            int16 `QArray` of the same shape.

        Raises:
            HeliajaxError: A range is unusable (see `Range.grid`).
        """
        mean_square = self.power(self.square(x, x))
        mean_square = self.guard(mean_square, constant([self.epsilon], x))
        inverse_rms = ops.rsqrt(mean_square, out=_compute_rsqrt_grid(mean_square.scale))
        y = self.normalize(x, inverse_rms)
        if self.gain is None or self.scale is None:
            return y
        return self.gain(y, constant(self.scale[...], y))

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Normalizes the last axis.

        Args:
            x: int8 or int16 `QArray` of shape `(..., num_features)`.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The last axis is not `num_features` long, or a range is unusable (see `Range.grid`).
        """
        require_features(x, self.num_features)
        y = self.normalized(_convert_to_int16(x))
        return self.range.apply(ops.requantize, y, bits=x.bits)


class LayerNorm(RMSNorm):
    """Computes `(x - mean) / sqrt(var + epsilon) * scale + bias`, with the parameters of `nnx.LayerNorm`.

    It is called as `RMSNorm` is.

    Args:
        num_features: The length of the last axis, which is normalized.
        epsilon: The positive constant that is added to the variance.
        use_bias: Whether to add a learned `bias`.
        use_scale: Whether to multiply by a learned `scale`.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.
        rngs: Not used. It is accepted as in Flax.

    Raises:
        HeliajaxError: `num_features` or `epsilon` is not positive, or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[1, 2], [3, 4]]))
        >>> y = hj.nn.LayerNorm(2)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [[-1.  1.]
         [-1.  1.]]
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        use_bias: bool = True,
        use_scale: bool = True,
        range: RangeLike = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(num_features, epsilon=epsilon, use_scale=use_scale, range=range)
        self.bias = nnx.Param(jnp.zeros(num_features, np.float32)) if use_bias else nnx.data(None)
        self.mean = Mean(-1, keepdims=True)
        self.center = Sub()
        self.offset = Add() if use_bias else nnx.data(None)  # Applies `bias`.

    def normalized(self, x: QArray) -> QArray:
        """Computes the norm in int16, before the requantization to the layer's range.

        Args:
            x: int16 `QArray` of shape `(..., num_features)`.

        Returns:
            int16 `QArray` of the same shape.

        Raises:
            HeliajaxError: A range is unusable (see `Range.grid`).
        """
        centered = self.center(x, self.mean(x))
        y = super().normalized(centered)
        if self.offset is None or self.bias is None:
            return y
        return self.offset(y, constant(self.bias[...], y))
