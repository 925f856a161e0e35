"""Convolutions and the fully connected layer, with the arguments and parameter layouts of `flax.nnx`."""

from typing import Any

from flax import nnx

from heliajax.errors import require, require_choice
from heliajax.nn.layer import require_features, use_layer_name
from heliajax.nn.ranges import RangeLike
from heliajax.nn.spatial import Padding, Sizes, SlidingWindow
from heliajax.nn.weighted import Weighted
from heliajax.quant import QArray


class Linear(Weighted):
    """A fully connected layer over the last axis. The `kernel` has shape `(in_features, out_features)`.

    Args:
        in_features: The length of the input's last axis.
        out_features: The length of the output's last axis.
        use_bias: Whether to add a bias. With `batch_norm`, the norm's bias replaces it.
        batch_norm: Whether to normalize the output. The norm is folded into the weights.
        activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`, fused into the operator.
        weight_bits: The bit width of the weights, 8 or 4. Four-bit weights need int8 inputs.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.
        kernel_init: The kernel's initializer. The default is Flax's, or 0.3 times that with `batch_norm`.
        bias_init: The bias's initializer.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: A size is below 1, or `activation`, `weight_bits` or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> hj.nn.Linear(2, 2, rngs=nnx.Rngs(0))(x).shape
        (1, 4, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        batch_norm: bool = False,
        activation: str | None = None,
        weight_bits: int = 8,
        range: RangeLike = None,
        kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = in_features
        self.out_features = out_features
        super().__init__(
            (in_features, out_features),
            use_bias=use_bias,
            batch_norm=batch_norm,
            activation=activation,
            weight_bits=weight_bits,
            range=range,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Computes `activation(x @ kernel + bias)`.

        Args:
            x: int8 or int16 `QArray` of shape `(..., in_features)`.

        Returns:
            `QArray` of shape `(..., out_features)` with the bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The shape is wrong, `x` is int16 with 4-bit weights, or the output's range is unusable.
        """
        require_features(x, self.in_features)
        return self.apply_operator("fully_connected", x, self._transform_kernel().T, keepdims=True)


class Conv(Weighted):
    """A 1-D or 2-D convolution.

    The `kernel` has shape `(*kernel_size, in_features // feature_group_count, out_features)`.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel_size: `(height, width)`, or an integer or 1-tuple for a 1-D convolution.
        strides: An integer or one per spatial axis.
        padding: `"SAME"`, `"VALID"`, `"CAUSAL"` (1-D only), an integer, or `(before, after)` per spatial axis.
        kernel_dilation: An integer or one per spatial axis.
        feature_group_count: The number of groups. It must divide `in_features` and `out_features`.
        use_bias: Whether to add a bias. With `batch_norm`, the norm's bias replaces it.
        batch_norm: Whether to normalize the output. The norm is folded into the weights.
        activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`, fused into the operator.
        weight_bits: The bit width of the weights, 8 or 4. Four-bit weights need int8 inputs.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.
        kernel_init: The kernel's initializer. The default is Flax's, or 0.3 times that with `batch_norm`.
        bias_init: The bias's initializer.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: A size is below 1, the kernel has more than two spatial axes, or an option is not valid.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> conv = hj.nn.Conv(2, 3, kernel_size=2, padding="VALID", activation="relu", rngs=nnx.Rngs(0))
        >>> conv(x).shape
        (1, 3, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes | None = 1,
        *,
        padding: Padding = "SAME",
        kernel_dilation: Sizes | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        batch_norm: bool = False,
        activation: str | None = None,
        weight_bits: int = 8,
        range: RangeLike = None,
        kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        groups = feature_group_count
        require(
            groups >= 1 and in_features % groups == 0 and out_features % groups == 0,
            f"feature_group_count is {groups}; it must divide {in_features} input and {out_features} output features",
        )
        self.in_features = in_features
        self.out_features = out_features
        self.feature_group_count = groups
        self.window = nnx.static(SlidingWindow.from_flax(kernel_size, strides, kernel_dilation, padding))
        super().__init__(
            (*self.window.kernel_size, in_features // groups, out_features),
            use_bias=use_bias,
            batch_norm=batch_norm,
            activation=activation,
            weight_bits=weight_bits,
            range=range,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Convolves `x` with the kernel, then applies the bias or batch norm and the activation.

        Args:
            x: int8 or int16 `QArray` of shape `(..., height, width, in_features)`, or `(..., length, in_features)`
                in 1-D.

        Returns:
            `QArray` of the same rank and bit width with `out_features` channels, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The shape is wrong, `x` is int16 with 4-bit weights, or the output's range is unusable.
        """
        require_features(x, self.in_features)
        window = self.window
        kernel = self._transform_kernel().reshape(*window.size, -1, self.out_features)
        is_depthwise = self.feature_group_count == self.in_features > 1 or isinstance(self, DepthwiseConv)
        op = "depthwise_conv_2d" if is_depthwise else "conv_2d"
        # From Flax's (H, W, I, O) to the device's (1, H, W, O) or (O, H, W, I).
        permutation = (2, 0, 1, 3) if is_depthwise else (3, 0, 1, 2)

        def convolve_image(image: QArray, padding: str) -> QArray:
            weights = kernel.transpose(permutation)
            return self.apply_operator(
                op, image, weights, padding=padding, stride=window.stride, dilation=window.dilation
            )

        return window.apply_operator(x, convolve_image)


class DepthwiseConv(Conv):
    """A `Conv` with one group per input channel. It is called as `Conv` is.

    Args:
        features: The number of input channels.
        kernel_size: `(height, width)`, or an integer or 1-tuple for a 1-D convolution.
        strides: An integer or one per spatial axis.
        depth_multiplier: The number of output channels per input channel.
        **options: The keyword arguments of `Conv` other than `feature_group_count`. `rngs` is required.

    Raises:
        HeliajaxError: As for `Conv`.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> hj.nn.DepthwiseConv(2, kernel_size=2, depth_multiplier=3, rngs=nnx.Rngs(0))(x).shape
        (1, 4, 6)
    """

    def __init__(
        self,
        features: int,
        kernel_size: Sizes,
        strides: Sizes | None = 1,
        *,
        depth_multiplier: int = 1,
        **options: Any,
    ) -> None:
        out_features = features * depth_multiplier
        super().__init__(features, out_features, kernel_size, strides, feature_group_count=features, **options)


class ConvTranspose(Weighted):
    """A 1-D or 2-D transpose convolution, as `nnx.ConvTranspose` computes it.

    The `kernel` has shape `(*kernel_size, in_features, out_features)`.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel_size: `(height, width)`, or an integer or 1-tuple for a 1-D convolution.
        strides: The upsampling factor: an integer or one per spatial axis.
        padding: `"SAME"` or `"VALID"`.
        use_bias: Whether to add a bias. With `batch_norm`, the norm's bias replaces it.
        batch_norm: Whether to normalize the output. The norm is folded into the weights.
        activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`, fused into the operator.
        weight_bits: Must be 8. The device has no 4-bit transpose convolution.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.
        kernel_init: The kernel's initializer. The default is Flax's, or 0.3 times that with `batch_norm`.
        bias_init: The bias's initializer.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: A size is below 1, the kernel has more than two spatial axes, or an option is not valid.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> hj.nn.ConvTranspose(2, 3, kernel_size=2, strides=2, rngs=nnx.Rngs(0))(x).shape
        (1, 8, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes | None = 1,
        *,
        padding: str = "SAME",
        use_bias: bool = True,
        batch_norm: bool = False,
        activation: str | None = None,
        weight_bits: int = 8,
        range: RangeLike = None,
        kernel_init: nnx.Initializer | None = None,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        require(weight_bits == 8, f"weight_bits is {weight_bits}; the device's transpose convolution takes only 8")
        require_choice("padding", padding.upper() if isinstance(padding, str) else padding, ("SAME", "VALID"))
        self.in_features = in_features
        self.out_features = out_features
        self.window = nnx.static(SlidingWindow.from_flax(kernel_size, strides, 1, padding))
        super().__init__(
            (*self.window.kernel_size, in_features, out_features),
            use_bias=use_bias,
            batch_norm=batch_norm,
            activation=activation,
            weight_bits=weight_bits,
            range=range,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Upsamples `x` with the kernel, then applies the bias or batch norm and the activation.

        Args:
            x: int8 or int16 `QArray` of shape `(..., height, width, in_features)`, or `(..., length, in_features)`
                in 1-D.

        Returns:
            `QArray` of the same rank and bit width with `out_features` channels, quantized to the layer's range.
            A spatial length `n` becomes `n * stride`, plus `max(kernel_size - stride, 0)` with `"VALID"` padding.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The shape is wrong, or the output's range is unusable (see `Range.grid`).
        """
        require_features(x, self.in_features)
        window = self.window
        kernel = self._transform_kernel().reshape(*window.size, -1, self.out_features)
        # Flax slides the kernel over the dilated input. The device scatters it, which reverses both spatial axes.
        weights = kernel[::-1, ::-1].transpose(3, 0, 1, 2)

        def convolve_image(image: QArray, padding: str) -> QArray:
            output_size = [
                length * stride + (max(size - stride, 0) if padding == "VALID" else 0)
                for length, size, stride in zip(image.shape[1:3], window.size, window.stride, strict=True)
            ]
            shape = (1, *output_size, self.out_features)
            return self.apply_operator(
                "transpose_conv", image, weights, stride=window.stride, padding=padding, output_shape=shape
            )

        return window.apply_operator(x, convolve_image)


class BatchNorm(Weighted):
    """A batch norm of the last axis, exported as a 1x1 depthwise convolution.

    After a convolution or a linear layer, use that layer's `batch_norm=True`, which needs no operator.

    Args:
        num_features: The length of the last axis.
        activation: `None`, `"relu"`, `"relu6"` or `"relu_n1_to_1"`, fused into the operator.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.
        rngs: Not used. It is accepted as in Flax.

    Raises:
        HeliajaxError: `num_features` is below 1, or `activation` or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([[1, 2], [3, 4]]))
        >>> y = hj.nn.BatchNorm(2)(x)
        >>> print(np.array(y.dequantize()).round(1))
        [[-1. -1.]
         [ 1.  1.]]
    """

    def __init__(
        self,
        num_features: int,
        *,
        activation: str | None = None,
        range: RangeLike = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(
            (num_features,),
            use_bias=False,
            batch_norm=True,
            activation=activation,
            weight_bits=8,
            range=range,
            kernel_init=nnx.initializers.ones,
            bias_init=nnx.initializers.zeros,
            rngs=nnx.Rngs(0),
        )
        # The kernel stays at 1, so the optimizer must not see it as a parameter.
        self.kernel = nnx.data(nnx.BatchStat(self.kernel[...]))

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Normalizes each channel: with the batch's statistics in `train()` mode, and otherwise the running ones.

        Args:
            x: int8 or int16 `QArray` of shape `(batch, ..., num_features)` with 2 to 4 axes.

        Returns:
            `QArray` with the shape and bit width of `x`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The shape is wrong, or the output's range is unusable (see `Range.grid`).
        """
        require_features(x, self.kernel.size)
        require(2 <= x.ndim <= 4, f"the input has shape {x.shape}; it must have a batch axis and 1 to 3 more")
        unit_axes = (1,) * (4 - x.ndim)
        image = x.reshape(x.shape[0], *unit_axes, *x.shape[1:])
        weights = self._transform_kernel().reshape(1, 1, 1, -1)
        y = self.apply_operator("depthwise_conv_2d", image, weights, stride=(1, 1), dilation=(1, 1), padding="VALID")
        return y.reshape(x.shape)
