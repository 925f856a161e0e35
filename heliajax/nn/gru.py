"""A GRU as a layer over sequences, composed of the device's int16 operators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from heliajax import ops
from heliajax.errors import require
from heliajax.nn.layer import Layer, require_sequence, use_layer_name
from heliajax.nn.lstm import DEFAULT_RECURRENT_KERNEL_INIT, resolve_state
from heliajax.nn.quantizers import (
    compute_min_output_scale,
    disable_rounding,
    quantize_bias,
    quantize_weights,
    reject_overflow,
)
from heliajax.nn.recurrent_steps import GRU_GATE_GRID, compute_gru_terms, update_gru_state
from heliajax.nn.weighted import DEFAULT_KERNEL_INIT
from heliajax.ops import recording
from heliajax.ops.fixed_qparams import UNIT_S8, UNIT_S16
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array

_GATE_COUNT = 3

# An int8 value is at most 255 from its zero point, so this multiple of it fits int16.
_WIDENING_FACTOR = 128

type _CodesAndValues = tuple[Array, Array | None]


def _quantize_gates(kernel: Array, bias: Array, input_grid: Grid, exact: bool) -> tuple[list[QArray], Array]:
    """Returns the three filters followed by the three biases, and whether a product could overflow."""
    kernels, biases = jnp.split(kernel.T, _GATE_COUNT), jnp.split(bias, _GATE_COUNT)
    filters, quantized_biases, min_scales = [], [], []
    for gate_kernel, gate_bias in zip(kernels, biases, strict=True):
        filter = quantize_weights(gate_kernel, input_grid, gate_bias, bits=8, axis=0, per_channel=False)
        quantized_bias = quantize_bias(gate_bias, input_grid, filter.grid)
        filters.append(filter)
        quantized_biases.append(quantized_bias)
        min_scales.append(compute_min_output_scale(input_grid, filter, quantized_bias, 0))
    parameters = [*filters, *quantized_biases]
    if not exact:
        parameters = list(map(disable_rounding, parameters, [*kernels, *biases]))
    return parameters, jnp.stack(min_scales).max() > GRU_GATE_GRID.scale


@jax.jit
def _scan_frames(x: QArray, parameters: Sequence[QArray], initial_state: QArray) -> _CodesAndValues:
    """Returns the quantized and the float values of the hidden state after each frame of `x`."""

    def run_step(state: _CodesAndValues, frame_terms: list[_CodesAndValues]) -> tuple[_CodesAndValues, _CodesAndValues]:
        input_terms = [QArray(codes, GRU_GATE_GRID, values, x.target, x.exact) for codes, values in frame_terms]
        hidden = QArray(state[0], UNIT_S16, state[1], x.target, x.exact)
        hidden = update_gru_state(input_terms, hidden, parameters[6:])
        return (hidden.codes, hidden.values), (hidden.codes, hidden.values)

    terms = [(term.codes, term.values) for term in compute_gru_terms(x.swapaxes(0, 1), parameters[:6])]
    carry: _CodesAndValues = (initial_state.codes, initial_state.real)
    _, states = lax.scan(run_step, carry, terms)
    return jax.tree.map(lambda array: array.swapaxes(0, 1), states)


class GRU(Layer):
    """A GRU with int8 weights. Its gates and its state are int16 at either bit width, with fixed scales.

    The last axis of each parameter holds the reset gate `r`, the update gate `z` and the candidate `n`, in that order.
    As in `nnx.GRUCell`, PyTorch and Keras, `r` multiplies the recurrent term of `n` after its `recurrent_bias`, and the
    next state is `(1 - z) * n + z * h`. Each term of a gate saturates at 16.

    The device has no GRU operator, so the exported model has 16 operators for each time step. Use
    `convert(streaming=True)` to export one step.

    Args:
        in_features: The length of the input's last axis.
        hidden_features: The number of units.
        kernel_init: The initializer of `kernel`, of shape `(in_features, 3 * hidden_features)`.
        recurrent_kernel_init: The initializer of `recurrent_kernel`, of shape `(hidden_features, 3 * hidden_features)`.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: A size is below 1.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> y, state = hj.nn.GRU(2, hidden_features=3, rngs=nnx.Rngs(0))(x, return_state=True)
        >>> y.shape, state.shape
        ((1, 4, 3), (1, 3))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        kernel_init: nnx.Initializer = DEFAULT_KERNEL_INIT,
        recurrent_kernel_init: nnx.Initializer = DEFAULT_RECURRENT_KERNEL_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = (in_features, hidden_features)
        require(min(sizes) >= 1, f"(in_features, hidden_features) is {sizes}; both must be 1 or more")
        self.in_features = in_features
        self.hidden_features = hidden_features
        columns = _GATE_COUNT * hidden_features
        self.kernel = nnx.Param(kernel_init(rngs.params(), (in_features, columns), np.float32))
        self.recurrent_kernel = nnx.Param(recurrent_kernel_init(rngs.params(), (hidden_features, columns), np.float32))
        self.bias = nnx.Param(jnp.zeros(columns, np.float32))
        self.recurrent_bias = nnx.Param(jnp.zeros(columns, np.float32))

    @overload
    def __call__(
        self, /, x: QArray, *, initial_state: QArray | None = None, return_state: Literal[False] = False
    ) -> QArray: ...
    @overload
    def __call__(
        self, /, x: QArray, *, initial_state: QArray | None = None, return_state: Literal[True]
    ) -> tuple[QArray, QArray]: ...
    @use_layer_name
    def __call__(
        self, /, x: QArray, *, initial_state: QArray | None = None, return_state: bool = False
    ) -> QArray | tuple[QArray, QArray]:
        """Runs the GRU over each sequence.

        Args:
            x: int8 or int16 `QArray` of shape `(batch, time, in_features)`.
            initial_state: The state that an earlier call returned, or `None` for zeros.
            return_state: Whether to return the final state too.

        Returns:
            `QArray` of shape `(batch, time, hidden_features)` with the bit width of `x` and the range [-1, 1). With
            `return_state`, a pair of that and the state, an int16 `QArray` of shape `(batch, hidden_features)`.

        Raises:
            DTypeError: `x` or `initial_state` is not a `QArray`.
            HeliajaxError: A shape is wrong, or a gate's accumulator could overflow. Under `jit`, an overflow
                gives NaN.
        """
        require_sequence(x, self.in_features)
        require(x.shape[1], f"the input has shape {x.shape}; it must have at least one time step")
        state = resolve_state(initial_state, UNIT_S16, (x.shape[0], self.hidden_features))
        if x.bits == 16:
            y = hidden_states = self._compute_hidden_states(x, state)
        else:
            wide_grid = Grid(lax.stop_gradient(x.scale) / _WIDENING_FACTOR, np.zeros((), np.int32), 16)
            with jax.named_scope("input"):
                wide_input = ops.requantize(x, out=wide_grid)
            with jax.named_scope("hidden"):
                hidden_states = self._compute_hidden_states(wide_input, state)
            y = ops.requantize(hidden_states, out=reject_overflow(UNIT_S8, jnp.isinf(hidden_states.scale)))
        return (y, hidden_states[:, -1]) if return_state else y

    def _compute_hidden_states(self, x: QArray, state: QArray) -> QArray:
        """Returns the int16 hidden state after each frame of int16 `x`."""
        from_input, input_overflows = _quantize_gates(self.kernel[...], self.bias[...], x.grid, x.exact)
        from_hidden, hidden_overflows = _quantize_gates(
            self.recurrent_kernel[...], self.recurrent_bias[...], UNIT_S16, x.exact
        )
        parameters = [*from_input, *from_hidden]
        output_grid = reject_overflow(UNIT_S16, input_overflows | hidden_overflows)
        if recording.is_capturing():
            # A captured graph gets one node for the whole sequence, which `convert` then expands.
            placeholder = jnp.zeros((*x.shape[:2], self.hidden_features), np.int16)
            result = QArray(placeholder, output_grid, target=x.target)
            return recording.record_call("gru", (), (x, *parameters, replace(state, target=x.target)), result)
        codes, values = _scan_frames(x, parameters, state)
        return QArray(codes, output_grid, values, x.target, x.exact)
