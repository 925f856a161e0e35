"""Multi-head attention, composed from fully connected layers, batch matmuls and a softmax."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax.errors import require
from heliajax.nn.arithmetic import MatMul
from heliajax.nn.layer import Layer, require_quantized, use_layer_name
from heliajax.nn.linear import Linear
from heliajax.nn.masking import compute_masked_softmax, get_representable_bounds
from heliajax.nn.probabilities import softmax
from heliajax.quant import QArray

# A logit this far below another gets probability 0, in int8 and int16.
_MASKED_LOGIT_DISTANCE = 12


def _compute_causal_softmax(scores: QArray, beta: float) -> QArray:
    """Computes the softmax of `scores[..., query, key]` over the keys that are not after the query."""
    query_count, key_count = scores.shape[-2:]
    mask = np.tri(query_count, key_count, dtype=np.bool)
    low, _ = get_representable_bounds(scores)
    # Extend the range downward to hold the masked logits. A subtraction here could be fused with the multiplication
    # in `dequantize` and round differently under jit; doubling cannot.
    masked_logit = 2 * jnp.minimum(low, -_MASKED_LOGIT_DISTANCE / beta)
    return compute_masked_softmax(scores, mask, beta=beta, masked_logit=masked_logit)


class MultiHeadAttention(Layer):
    """Self attention or cross attention, with the arguments of `nnx.MultiHeadAttention`.

    The kernels of `query`, `key`, `value` and `out` are Flax's with the head axis and its feature axis merged.

    Args:
        num_heads: The number of heads. It must divide `qkv_features`.
        in_features: The length of the last axis of each input.
        qkv_features: The features of all heads together. The default is `in_features`.
        out_features: The length of the output's last axis. The default is `in_features`.
        use_bias: Whether the four projections add a bias.
        weight_bits: The bit width of the projections' weights, 8 or 4.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: `num_heads` does not divide `qkv_features`, or `weight_bits` is not 8 or 4.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.ones((1, 4, 2), np.float32))
        >>> attention = hj.nn.MultiHeadAttention(num_heads=1, in_features=2, rngs=nnx.Rngs(0))
        >>> attention(x).shape
        (1, 4, 2)
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        *,
        use_bias: bool = True,
        weight_bits: int = 8,
        rngs: nnx.Rngs,
    ) -> None:
        qkv_features = qkv_features or in_features
        require(
            num_heads >= 1 and qkv_features % num_heads == 0,
            f"num_heads is {num_heads}; it must divide the {qkv_features} features",
        )
        self.num_heads = num_heads

        def make_projection(input_count: int, output_count: int) -> Linear:
            return Linear(input_count, output_count, use_bias=use_bias, weight_bits=weight_bits, rngs=rngs)

        self.query = make_projection(in_features, qkv_features)
        self.key = make_projection(in_features, qkv_features)
        self.value = make_projection(in_features, qkv_features)
        self.scores = MatMul(transpose_b=True)
        self.mix = MatMul()  # The weighted sum of the values.
        self.out = make_projection(qkv_features, out_features or in_features)

    @use_layer_name
    def __call__(
        self,
        inputs_q: QArray,
        inputs_k: QArray | None = None,
        inputs_v: QArray | None = None,
        *,
        is_causal: bool = False,
    ) -> QArray:
        """Computes scaled dot-product attention.

        Args:
            inputs_q: int8 or int16 `QArray` of shape `(batch, queries, in_features)`.
            inputs_k: `QArray` of shape `(batch, keys, in_features)`. The default is `inputs_q`.
            inputs_v: `QArray` with the shape of `inputs_k`. The default is `inputs_k`.
            is_causal: Whether each position attends only to itself and to earlier positions.

        Returns:
            `QArray` of shape `(batch, queries, out_features)`, with the bit width of the inputs.

        Raises:
            DTypeError: An input is not a `QArray`, or the bit widths differ.
            HeliajaxError: An input has the wrong shape, or a range is unusable (see `Range.grid`).
        """
        inputs_k = inputs_q if inputs_k is None else inputs_k
        inputs_v = inputs_k if inputs_v is None else inputs_v
        require_quantized(inputs_q, inputs_k, inputs_v)
        shapes = [inputs_q.shape, inputs_k.shape, inputs_v.shape]
        require(
            all(len(shape) == 3 for shape in shapes),
            f"the inputs have shapes {shapes}; each must be (batch, time, features)",
        )
        query = self._split_heads(self.query(inputs_q))
        key = self._split_heads(self.key(inputs_k))
        value = self._split_heads(self.value(inputs_v))
        scores = self.scores(query, key)
        beta = query.shape[-1] ** -0.5
        weights = _compute_causal_softmax(scores, beta) if is_causal else softmax(scores, beta=beta)
        heads = self.mix(weights, value)
        merged_heads = heads.swapaxes(1, 2).reshape(*inputs_q.shape[:2], -1)
        return self.out(merged_heads)

    def _split_heads(self, x: QArray) -> QArray:
        """Rearranges `(batch, time, features)` to `(batch, heads, time, features per head)`."""
        return x.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
