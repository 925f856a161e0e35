"""The table of ONNX operators that can be applied to a network's activations, as JAX functions.

Each function takes the operator's inputs by position and its attributes by their ONNX names. An attribute that became
an input in a later opset is therefore one parameter. A function with several outputs returns a tuple.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

from heliajax.errors import require
from heliajax.formats.onnx import data_movement, normalization, recurrent, spatial
from heliajax.formats.onnx.operands import Integers, read_integers
from heliajax.quant.array_types import Array

type Operator = Callable[..., Any]


def _cast(x: Array, to: int, saturate: int = 1, round_mode: str = "up") -> jax.Array:
    return _cast_like(x, np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(to)))


def _cast_like(x: Array, target: Array, saturate: int = 1, round_mode: str = "up") -> jax.Array:
    is_float = jnp.issubdtype(target.dtype, np.floating)
    return jnp.asarray(x).astype(np.float32 if is_float else jax.dtypes.canonicalize_dtype(target.dtype))


def _clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> jax.Array:
    # Exporters write the largest float32 for a missing limit.
    largest = np.finfo(np.float32).max
    low, high = (None if isinstance(v, np.ndarray | float) and np.abs(v) >= largest else v for v in (min, max))
    return jnp.clip(x, low, high)


def _power(x: Array, exponent: Array) -> jax.Array:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and float(exponent.item()).is_integer():
        return lax.integer_pow(x, int(exponent.item()))
    return jnp.power(x, exponent)


def _gemm(
    a: Array, b: Array, c: Array | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> jax.Array:
    product = alpha * jnp.matmul(a.T if transA else a, b.T if transB else b)
    return product if c is None else product + beta * c


def _make_reduction(function: Callable[..., jax.Array]) -> Operator:
    def reduce_axes(x: Array, axes: Integers | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        default_axes = () if noop_with_empty_axes else range(x.ndim)
        return function(x, axis=tuple(read_integers("axes", axes) or default_axes), keepdims=bool(keepdims))

    return reduce_axes


def _make_global_pool(function: Callable[..., jax.Array]) -> Operator:
    return lambda x: function(x, axis=tuple(range(2, x.ndim)), keepdims=True)


def _make_index_reduction(function: Callable[..., jax.Array]) -> Operator:
    def find_index(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> jax.Array:
        require(not select_last_index, "select_last_index is 1; the device returns the first index")
        axis %= x.ndim
        # The indices must be the last operator's result, so the axis that is kept is added to the operand.
        return function(jnp.expand_dims(x, axis + 1) if keepdims else x, axis=axis)

    return find_index


def _make_flattening_softmax(function: Callable[..., jax.Array]) -> Operator:
    """Returns a softmax as before opset 13, which normalizes over `axis` and all later axes."""
    return lambda x, axis=1: function(x, axis=tuple(range(axis % x.ndim, x.ndim)))


def _make_variadic(function: Callable[[Array, Array], jax.Array]) -> Operator:
    return lambda *xs: functools.reduce(function, xs)


def _attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    *cache: Array | None,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> jax.Array:
    """Computes Attention on `(batch, heads, time, depth)` or `(batch, time, heads * depth)`."""
    require(all(x is None for x in cache), "the operator has a key-value cache, which is not supported")
    has_merged_heads = query.ndim == 3
    if has_merged_heads:
        query, key, value = (
            x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2)
            for x, head_count in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
        )
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        key, value = (x[:, np.arange(query.shape[1]) // group_size] for x in (key, value))
    scores = jnp.matmul(query, key.swapaxes(2, 3)) * (scale or 1 / math.sqrt(query.shape[3]))
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    if mask is not None:
        require(mask.shape[-1] == scores.shape[-1], f"the mask has shape {mask.shape}; it must cover every key")
        scores = jnp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = jnp.where(np.tri(*scores.shape[2:], dtype=np.bool), scores, -np.inf)
    y = jax.nn.softmax(scores) @ value
    return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1) if has_merged_heads else y


_ELEMENTWISE: dict[str, Operator] = {
    "Abs": jnp.abs,
    "Add": jnp.add,
    "And": jnp.logical_and,
    "Atan": jnp.arctan,
    "Cast": _cast,
    "CastLike": _cast_like,
    "Ceil": jnp.ceil,
    "Clip": _clip,
    "Cos": jnp.cos,
    "Div": jnp.divide,
    "Dropout": lambda x, ratio=None, training_mode=None, seed=None: x,
    "Equal": jnp.equal,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "Floor": jnp.floor,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "Identity": lambda x: x,
    # A quantized tensor holds no NaN. Exporters guard the softmax of an attention layer with this test.
    "IsNaN": lambda x: np.zeros(x.shape, bool),
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Log": jnp.log,
    "Max": _make_variadic(jnp.maximum),
    "Mean": lambda *xs: functools.reduce(jnp.add, xs) / len(xs),
    "Min": _make_variadic(jnp.minimum),
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "Pow": _power,
    "Reciprocal": lambda x: 1 / x,
    "Round": jnp.rint,
    "Sign": jnp.sign,
    "Sin": jnp.sin,
    "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract,
    "Sum": _make_variadic(jnp.add),
    "Where": jnp.where,
}

_ACTIVATIONS: dict[str, Operator] = {
    "Celu": jax.nn.celu,
    "Elu": jax.nn.elu,
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": jax.nn.hard_swish,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "LogSoftmax": jax.nn.log_softmax,
    "Mish": jax.nn.mish,
    "PRelu": lambda x, slope: jnp.where(x >= 0, x, slope * x),
    "Relu": lambda x: jax.nn.relu(x),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * jax.nn.elu(x, alpha),
    "Shrink": lambda x, bias=0.0, lambd=0.5: jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0)),
    "Sigmoid": jax.nn.sigmoid,
    "Softmax": jax.nn.softmax,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Swish": lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "Tanh": jnp.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: jnp.where(x > alpha, x, 0),
}

_REDUCTIONS: dict[str, Operator] = {
    "ArgMax": _make_index_reduction(jnp.argmax),
    "ArgMin": _make_index_reduction(jnp.argmin),
    "GlobalAveragePool": _make_global_pool(jnp.mean),
    "GlobalMaxPool": _make_global_pool(jnp.max),
    "ReduceL1": _make_reduction(lambda x, **options: jnp.sum(jnp.abs(x), **options)),
    "ReduceL2": _make_reduction(lambda x, **options: jnp.sqrt(jnp.sum(x * x, **options))),
    "ReduceMax": _make_reduction(jnp.max),
    "ReduceMean": _make_reduction(jnp.mean),
    "ReduceMin": _make_reduction(jnp.min),
    "ReduceSum": _make_reduction(jnp.sum),
    "ReduceSumSquare": _make_reduction(lambda x, **options: jnp.sum(x * x, **options)),
}

_PRODUCTS: dict[str, Operator] = {
    "Attention": _attend,
    "Einsum": lambda *xs, equation: jnp.einsum(equation, *xs),
    "Gemm": _gemm,
    "MatMul": jnp.matmul,
}

_OPERATORS: dict[str, Operator] = {
    **_ELEMENTWISE,
    **_ACTIVATIONS,
    **_REDUCTIONS,
    **_PRODUCTS,
    **data_movement.OPERATORS,
    **normalization.OPERATORS,
    **recurrent.OPERATORS,
    **spatial.OPERATORS,
}

# For each operator whose meaning changed, the opset that changed it and the earlier implementation.
_EARLIER_VERSIONS: dict[str, tuple[int, Operator]] = {
    "LogSoftmax": (13, _make_flattening_softmax(jax.nn.log_softmax)),
    "Resize": (11, spatial.upsample),
    "Softmax": (13, _make_flattening_softmax(jax.nn.softmax)),
}


def get_operator(op_type: str, opset: int) -> Operator | None:
    """Returns the JAX implementation of an operator in this opset, or `None` if it has none."""
    first_opset, earlier_version = _EARLIER_VERSIONS.get(op_type, (0, None))
    return earlier_version if opset < first_opset else _OPERATORS.get(op_type)
