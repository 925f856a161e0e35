"""The device's LSTM as a layer over sequences."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax import ops
from heliajax.errors import prefix_errors, require
from heliajax.nn.layer import Layer, require_quantized, require_sequence, use_layer_name
from heliajax.nn.quantizers import (
    compute_min_output_scale,
    disable_rounding,
    quantize_bias,
    quantize_weights,
    reject_overflow,
)
from heliajax.nn.recurrent_steps import LSTM_GATE_GRID
from heliajax.nn.weighted import DEFAULT_KERNEL_INIT
from heliajax.ops.fixed_qparams import UNIT_S8, UNIT_S16
from heliajax.quant import Grid, QArray, straight_through
from heliajax.quant.array_types import Array
from heliajax.quant.scales import convert_to_float64, narrow_to_float32

_GATE_COUNT = 4

_MAX_GATE_TERM = 7.99

DEFAULT_RECURRENT_KERNEL_INIT = nnx.initializers.orthogonal()

type LstmState = tuple[QArray, QArray]


def resolve_state(state: QArray | None, grid: Grid, shape: tuple[int, int]) -> QArray:
    """Returns the initial `state` of a recurrent layer, quantized to `grid`, or zeros if it is `None`."""
    if state is None:
        return QArray(np.zeros(shape, grid.dtype), grid)
    with prefix_errors("initial_state"), jax.named_scope("initial_state"):
        require_quantized(state)
        require(state.shape == shape, f"the shape is {state.shape}; it must be (batch, hidden_features), {shape}")
        return ops.requantize(state, out=grid)


@jax.jit
def _bound_recurrent_term(weights: Array) -> Array:
    """Scales down each row of one gate's `weights[U, U]` whose product with a hidden state could saturate Q3.12."""

    def compute_factors(magnitudes: Array) -> Array:
        # The hidden state lies in [-1, 1), and rounding adds up to half a step to each weight.
        bounds = magnitudes.sum(1, keepdims=True) + magnitudes.max() * (len(magnitudes) / 254)
        return _MAX_GATE_TERM / jnp.maximum(bounds, _MAX_GATE_TERM)

    magnitudes = jnp.abs(weights)
    with jax.enable_x64(True):
        factors = narrow_to_float32(compute_factors(convert_to_float64(magnitudes)))
    return weights * straight_through(factors, compute_factors(magnitudes))


class LSTM(Layer):
    """An LSTM with int8 weights and an int16 cell state.

    The last axis of `kernel`, `recurrent_kernel` and `bias` holds the input, forget, cell and output gates in that
    order, as in `nnx.OptimizedLSTMCell` and Keras. The forget gate's bias starts at 1.

    Every invocation of the exported model starts from a state of zeros, unless it is converted for streaming.

    Args:
        in_features: The length of the input's last axis.
        hidden_features: The number of units.
        cell_range: The magnitude at which the cell state saturates: a power of two from 1 to 1024.
        bound_recurrent: Whether to scale the recurrent weights so that their term in a gate stays within 8. The
            runtimes saturate a larger term differently, so only then are the integers certain to be equal on all.
        kernel_init: The initializer of `kernel`, of shape `(in_features, 4 * hidden_features)`.
        recurrent_kernel_init: The initializer of `recurrent_kernel`, of shape `(hidden_features, 4 * hidden_features)`.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: A size is below 1, or `cell_range` is not valid.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> hj.nn.LSTM(2, hidden_features=3, rngs=nnx.Rngs(0))(x).shape
        (1, 4, 3)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        cell_range: int = 16,
        bound_recurrent: bool = False,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        recurrent_kernel_init: nnx.Initializer = DEFAULT_RECURRENT_KERNEL_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = (in_features, hidden_features)
        require(min(sizes) >= 1, f"(in_features, hidden_features) is {sizes}; both must be 1 or more")
        require(cell_range in 2 ** np.arange(11), f"cell_range is {cell_range}; it must be a power of two up to 1024")
        self.in_features = in_features
        self.hidden_features = hidden_features
        self.cell_range = cell_range
        self.bound_recurrent = bound_recurrent
        self.cell_clip = float(cell_range)
        columns = _GATE_COUNT * hidden_features
        self.kernel = nnx.Param(kernel_init(rngs.params(), (in_features, columns), np.float32))
        self.recurrent_kernel = nnx.Param(recurrent_kernel_init(rngs.params(), (hidden_features, columns), np.float32))
        self.bias = nnx.Param(jnp.repeat(np.array([0, 1, 0, 0], np.float32), hidden_features))

    @overload
    def __call__(
        self, /, x: QArray, *, initial_state: LstmState | None = None, return_state: Literal[False] = False
    ) -> QArray: ...
    @overload
    def __call__(
        self, /, x: QArray, *, initial_state: LstmState | None = None, return_state: Literal[True]
    ) -> tuple[QArray, LstmState]: ...
    @use_layer_name
    def __call__(
        self, /, x: QArray, *, initial_state: LstmState | None = None, return_state: bool = False
    ) -> QArray | tuple[QArray, LstmState]:
        """Runs the LSTM over each sequence.

        Args:
            x: int8 or int16 `QArray` of shape `(batch, time, in_features)`.
            initial_state: The state that an earlier call returned, or `None` for zeros.
            return_state: Whether to return the final state too.

        Returns:
            `QArray` of shape `(batch, time, hidden_features)` with the bit width of `x` and the range [-1, 1). With
            `return_state`, a pair of that and the state `(hidden, cell)`, each of shape `(batch, hidden_features)`.

        Raises:
            DTypeError: `x` or a member of `initial_state` is not a `QArray`.
            HeliajaxError: The shape is wrong, or a gate's accumulator could overflow. Under `jit`, an overflow
                gives NaN.
        """
        require_sequence(x, self.in_features)
        hidden_grid = UNIT_S8 if x.bits == 8 else UNIT_S16
        cell_grid = Grid.of(self.cell_range / 2**15, 0, 16)
        weights, output_grid = self._quantize_parameters(x, hidden_grid)
        state_shape = (x.shape[0], self.hidden_features)
        given = (None, None) if initial_state is None else initial_state
        require(isinstance(given, tuple | list) and len(given) == 2, "initial_state must be a pair (hidden, cell)")
        state = [resolve_state(given[0], hidden_grid, state_shape), resolve_state(given[1], cell_grid, state_shape)]
        y, hidden, cell = ops.unidirectional_sequence_lstm(
            x, *weights, *state, out=output_grid, cell_clip=self.cell_clip
        )
        return (y, (hidden, cell)) if return_state else y

    def _quantize_parameters(self, x: QArray, hidden_grid: Grid) -> tuple[list[QArray], Grid]:
        """Returns the four input filters, recurrent filters and biases, and `hidden_grid` checked for overflow."""
        kernels = jnp.split(self.kernel[...].T, _GATE_COUNT)
        recurrent_kernels = jnp.split(self.recurrent_kernel[...].T, _GATE_COUNT)
        if self.bound_recurrent:
            recurrent_kernels = [_bound_recurrent_term(weights) for weights in recurrent_kernels]
        biases = jnp.split(self.bias[...], _GATE_COUNT)
        # For int16 inputs, the M55 adds the bias and the first 512 products in 32 bits. `quantize_weights` allows a
        # bias 41 bits, so it is given a bias that is larger by the ratio of the two limits.
        max_product_sum = 2**15 * 127 * min(self.in_features, 512)
        bias_factor = 1 if x.bits == 8 else 2**41 / (2**31 - max_product_sum)

        input_filters, recurrent_filters, quantized_biases, min_scales = [], [], [], []
        for kernel, recurrent_kernel, bias in zip(kernels, recurrent_kernels, biases, strict=True):
            input_filter = quantize_weights(kernel, x.grid, bias * bias_factor, bits=8, axis=0, per_channel=False)
            recurrent_filter = quantize_weights(recurrent_kernel, hidden_grid, None, bits=8, axis=0, per_channel=False)
            quantized_bias = quantize_bias(bias, x.grid, input_filter.grid)
            input_filters.append(input_filter)
            recurrent_filters.append(recurrent_filter)
            quantized_biases.append(quantized_bias)
            min_scales.append(compute_min_output_scale(x.grid, input_filter, quantized_bias, 0))
            min_scales.append(compute_min_output_scale(hidden_grid, recurrent_filter, None, 0))

        weights = [*input_filters, *recurrent_filters, *quantized_biases]
        if not x.exact:
            weights = list(map(disable_rounding, weights, [*kernels, *recurrent_kernels, *biases]))
        return weights, reject_overflow(hidden_grid, jnp.stack(min_scales).max() > LSTM_GATE_GRID.scale)
