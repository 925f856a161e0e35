"""Arithmetic on activations. Each module holds the range of its result."""

from collections.abc import Callable

from heliajax import ops
from heliajax.errors import require_choice
from heliajax.kernels.elementwise import get_broadcast_shape
from heliajax.nn.layer import Layer, require_quantized, use_layer_name
from heliajax.nn.ranges import Range, RangeLike
from heliajax.nn.spatial import Sizes
from heliajax.ops.activation import ACTIVATIONS
from heliajax.quant import QArray
from heliajax.quant.argument_checks import make_hashable


class _Binary(Layer):
    """An elementwise operator with two operands and a fused activation."""

    def __init__(self, *, activation: str | None = None, range: RangeLike = None) -> None:
        require_choice("activation", activation, ACTIVATIONS)
        self.activation = activation
        self.range = Range.of(range)

    def _apply_operator(self, op: Callable[..., QArray], a: QArray, b: QArray) -> QArray:
        require_quantized(a, b)
        # Check the shapes first: observing the float result would raise JAX's error, which names no layer.
        get_broadcast_shape(a.codes, b.codes)
        return self.range.apply(op, a, b, activation=self.activation)


class Add(_Binary):
    """Elementwise addition with NumPy broadcasting.

    Args:
        activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`, fused into the operator.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `activation` or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Add(activation="relu")(x, x)
        >>> print(np.array(y.dequantize()).round(1))
        [0. 0. 4.]
    """

    @use_layer_name
    def __call__(self, a: QArray, b: QArray) -> QArray:
        """Computes `activation(a + b)`.

        Args:
            a: int8 or int16 `QArray`.
            b: `QArray` of the same bit width, whose shape broadcasts with that of `a`.

        Returns:
            `QArray` of the broadcast shape, quantized to the layer's range.

        Raises:
            DTypeError: An operand is not a `QArray`, or the bit widths differ.
            HeliajaxError: The shapes do not broadcast, or the output's range is unusable (see `Range.grid`).
        """
        return self._apply_operator(ops.add, a, b)


class Sub(_Binary):
    """Elementwise subtraction with NumPy broadcasting.

    Args:
        activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`, fused into the operator.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `activation` or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Sub()(x, hj.nn.constant([1], x))
        >>> print(np.array(y.dequantize()).round(1))
        [-2. -1.  1.]
    """

    @use_layer_name
    def __call__(self, a: QArray, b: QArray) -> QArray:
        """Computes `activation(a - b)`.

        Args:
            a: int8 or int16 `QArray`.
            b: `QArray` of the same bit width, whose shape broadcasts with that of `a`.

        Returns:
            `QArray` of the broadcast shape, quantized to the layer's range.

        Raises:
            DTypeError: An operand is not a `QArray`, or the bit widths differ.
            HeliajaxError: The shapes do not broadcast, or the output's range is unusable (see `Range.grid`).
        """
        return self._apply_operator(ops.sub, a, b)


class Mul(_Binary):
    """Elementwise multiplication with NumPy broadcasting.

    Args:
        activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`, fused into the operator.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `activation` or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> y = hj.nn.Mul()(x, x)
        >>> print(np.array(y.dequantize()).round(1))
        [1. 0. 4.]
    """

    @use_layer_name
    def __call__(self, a: QArray, b: QArray) -> QArray:
        """Computes `activation(a * b)`.

        Args:
            a: int8 or int16 `QArray`.
            b: `QArray` of the same bit width, whose shape broadcasts with that of `a`.

        Returns:
            `QArray` of the broadcast shape, quantized to the layer's range.

        Raises:
            DTypeError: An operand is not a `QArray`, or the bit widths differ.
            HeliajaxError: The shapes do not broadcast, or the output's range is unusable (see `Range.grid`).
        """
        return self._apply_operator(ops.mul, a, b)


class MatMul(Layer):
    """The matrix product of two activations.

    Args:
        transpose_b: Whether to swap the last two axes of `b`. This needs no extra operator.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[1, 2], [3, 4]]))
        >>> y = hj.nn.MatMul()(x, x)
        >>> print(np.array(y.dequantize()).round())
        [[ 7. 10.]
         [15. 22.]]
    """

    def __init__(self, *, transpose_b: bool = False, range: RangeLike = None) -> None:
        self.transpose_b = transpose_b
        self.range = Range.of(range)

    @use_layer_name
    def __call__(self, a: QArray, b: QArray) -> QArray:
        """Computes `a @ b`. The leading axes broadcast.

        Args:
            a: int8 or int16 `QArray` of shape `(..., rows, depth)`.
            b: `QArray` of the same bit width and of shape `(..., depth, columns)`, or `(..., columns, depth)`
                with `transpose_b`.

        Returns:
            `QArray` of shape `(..., rows, columns)`, quantized to the layer's range.

        Raises:
            DTypeError: An operand is not a `QArray`, or the bit widths differ.
            HeliajaxError: `depth` could overflow the accumulator, or the output's range is unusable.
        """
        require_quantized(a, b)
        return self.range.apply(ops.batch_matmul, a, b, adj_y=self.transpose_b)


class _Reduction(Layer):
    """A reduction over constant axes."""

    def __init__(self, axis: Sizes, *, keepdims: bool = False, range: RangeLike = None) -> None:
        self.axis = make_hashable(axis)
        self.keepdims = keepdims
        self.range = Range.of(range)

    def _apply_operator(self, op: Callable[..., QArray], x: QArray) -> QArray:
        require_quantized(x)
        return self.range.apply(op, x, axis=self.axis, keepdims=self.keepdims)


class Mean(_Reduction):
    """The mean over some axes. `Mean((1, 2))` is the global average pooling of an image.

    Args:
        axis: The axis or axes to reduce.
        keepdims: Whether to keep the reduced axes with length 1.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[1, 2], [3, 4]]))
        >>> y = hj.nn.Mean(1)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [1.5 3.5]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `x.mean(axis)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with `axis` reduced, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: `axis` is out of bounds, the sum could overflow int32, or the output's range is unusable.
        """
        return self._apply_operator(ops.mean, x)


class Sum(_Reduction):
    """The sum over some axes.

    Args:
        axis: The axis or axes to reduce.
        keepdims: Whether to keep the reduced axes with length 1.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `range` is not a valid range.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[1, 2], [3, 4]]))
        >>> y = hj.nn.Sum(1)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [3. 7.]
    """

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `x.sum(axis)`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` with `axis` reduced, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: `axis` is out of bounds, the sum could overflow int32, or the output's range is unusable.
        """
        return self._apply_operator(ops.sum, x)
