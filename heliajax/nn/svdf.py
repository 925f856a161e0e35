"""The device's SVDF (singular value decomposition filter) as a layer over sequences."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from heliajax.errors import require, require_choice
from heliajax.nn.capturing import scan_svdf
from heliajax.nn.layer import Layer, require_sequence, use_layer_name
from heliajax.nn.quantizers import (
    compute_min_output_scale,
    compute_min_weight_scale,
    disable_rounding,
    quantize_bias,
    quantize_weights,
    round_up_for_exact_product,
    round_up_significand,
)
from heliajax.nn.ranges import Range
from heliajax.nn.weighted import DEFAULT_KERNEL_INIT
from heliajax.ops import OPERATORS
from heliajax.quant import Grid, QArray, straight_through
from heliajax.quant.array_types import Array
from heliajax.quant.scales import convert_to_float64, divide_float64, narrow_to_float32
from heliajax.quant.tracing import enable_x64


@jax.jit
@enable_x64
def _compute_min_time_scale(time_kernel: Array, bias: Array, state_grid: Grid) -> Array:
    """Returns the smallest scale of the int16 time weights at which no state can overflow the int32 accumulator."""
    magnitude_per_unit = jnp.abs(convert_to_float64(time_kernel)).reshape(len(bias), -1).sum(1)
    # Rounding at most doubles a weight.
    min_scale_for_weights = magnitude_per_unit.max() * (2 / 2**15)
    # The bias is int32, as it is for 8-bit inputs.
    min_scale_for_bias = compute_min_weight_scale(replace(state_grid, bits=8), 2 * bias).max()
    return narrow_to_float32(jnp.maximum(min_scale_for_weights, min_scale_for_bias))


class SVDF(Layer):
    """A low-rank causal filter: a projection of each frame, followed by a filter over time.

    The device's operator keeps an int16 state between calls, so `convert(..., streaming=True)` gives one operator.

    Args:
        in_features: The length of the input's last axis.
        out_features: The length of the output's last axis.
        memory: The number of frames that each time filter spans.
        rank: The number of filters that are summed for each output.
        activation: `None` or `"relu"`.
        kernel_init: The initializer of `kernel`, of shape `(in_features, out_features * rank)`, and of
            `time_kernel`, of shape `(memory, out_features * rank)`.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: A size is below 1, or `activation` is not valid.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> hj.nn.SVDF(2, 3, memory=2, rngs=nnx.Rngs(0))(x).shape
        (1, 4, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        memory: int,
        *,
        rank: int = 1,
        activation: str | None = None,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = (in_features, out_features, memory, rank)
        require(min(sizes) >= 1, f"(in_features, out_features, memory, rank) is {sizes}; each must be 1 or more")
        require_choice("activation", activation, (None, "relu"))
        self.in_features = in_features
        self.rank = rank
        self.activation = activation
        filter_count = out_features * rank
        self.kernel = nnx.Param(kernel_init(rngs.params(), (in_features, filter_count), np.float32))
        self.time_kernel = nnx.Param(kernel_init(rngs.params(), (memory, filter_count), np.float32))
        self.bias = nnx.Param(jnp.zeros(out_features, np.float32))
        self.state_range = Range()
        self.range = Range()

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Filters each sequence, from a state of zeros.

        Args:
            x: int8 `QArray` of shape `(batch, time, in_features)`.

        Returns:
            int8 `QArray` of shape `(batch, time, out_features)`, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The shape is wrong, `x` is int16, or a range is unusable (see `Range.grid`).
        """
        require_sequence(x, self.in_features)
        require(x.bits == 8, "the device has no SVDF for 16-bit inputs; put Requantize(bits=8) before the layer")
        parameters = self.kernel[...].T, self.time_kernel[...].T, self.bias[...]
        zeros = np.zeros((x.shape[0], self.time_kernel.size), np.float32)
        if self.state_range.tracking:
            self.state_range.observe(x.real @ parameters[0].T)
        if self.range.tracking:
            self.range.observe(self._filter_floats(x.real, parameters, zeros))
        weights, state_grid, output_grid = self._quantize_parameters(x, *parameters)
        state = QArray(zeros.astype(np.int16), state_grid, zeros, x.target, x.exact)
        return scan_svdf(x, weights, state, out=output_grid, rank=self.rank, activation=self.activation)

    def _filter_floats(self, x: Array, parameters: tuple[Array, ...], initial_state: Array) -> Array:
        """Returns the float outputs, with time as the first axis."""
        float_svdf = OPERATORS["svdf"].real
        assert float_svdf is not None

        def process_frame(state: Array, frame: Array) -> tuple[Array, Array]:
            output, state = float_svdf(frame, *parameters, state, rank=self.rank, activation=self.activation)
            return state, output

        return lax.scan(process_frame, initial_state, x.swapaxes(0, 1))[1]

    def _quantize_parameters(
        self, x: QArray, kernel: Array, time_kernel: Array, bias: Array
    ) -> tuple[tuple[QArray, QArray, QArray], Grid, Grid]:
        """Returns (feature filter, time filter, bias), the state's grid and the output's grid.

        Some runtimes derive the two multipliers in float32 and others in float64. They agree because the state's
        scale is a power of two, and the time filter's is a 12-bit multiple of the output's.
        """
        feature_filter = quantize_weights(kernel, x.grid, None, bits=8, axis=0, per_channel=False)
        state_grid = self.state_range.grid(16, compute_min_output_scale(x.grid, feature_filter, None, 0))
        state_grid = replace(state_grid, scale=round_up_significand(lax.stop_gradient(state_grid.scale), 1))

        min_time_scale = _compute_min_time_scale(time_kernel, bias, state_grid)
        output_grid = self.range.grid(8, 8 * min_time_scale * state_grid.scale)
        output_scale = lax.stop_gradient(output_grid.scale)
        scale_ratio = round_up_for_exact_product(
            narrow_to_float32(divide_float64(min_time_scale, output_scale)), output_scale
        )
        time_grid = Grid(scale_ratio * output_scale, np.zeros((), np.int32), 16)
        time_codes = time_grid.quantize(time_kernel)
        time_filter = QArray(time_codes, time_grid, straight_through(time_grid.dequantize(time_codes), time_kernel))
        quantized_bias = quantize_bias(bias, replace(state_grid, bits=8), time_grid)

        if not x.exact:
            feature_filter = disable_rounding(feature_filter, kernel)
            time_filter = disable_rounding(time_filter, time_kernel)
            quantized_bias = disable_rounding(quantized_bias, bias)
        return (feature_filter, time_filter, quantized_bias), state_grid, output_grid
