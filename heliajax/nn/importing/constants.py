"""The constant operands of an imported layer. The attributes `offset` and `values` are checkpoint keys."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax.graph import Tensor
from heliajax.nn.basic import constant, quantize_constant
from heliajax.quant import Grid, QArray, straight_through
from heliajax.quant.array_types import Array
from heliajax.quant.scales import divide_float64, round_half_away
from heliajax.quant.target import DEFAULT_TARGET


class StoredConstant(nnx.Module):
    """A model's integers with the model's scale, plus a trainable real `offset` that starts at 0.

    The integers are not a float32 parameter themselves because a bias may exceed 2**24.
    """

    def __init__(self, tensor: Tensor, trainable: bool) -> None:
        self.tensor = tensor
        self.offset: nnx.Param | None = nnx.Param(jnp.zeros(tensor.shape, np.float32)) if trainable else nnx.data(None)

    def __call__(self, *_: object) -> QArray | Array:
        """Returns the operand. The arguments, which `FloatConstant` needs, are ignored."""
        stored = self.tensor.data
        grid = self.tensor.grid
        assert stored is not None
        if self.offset is None or grid is None:
            return self.tensor.holding(stored, DEFAULT_TARGET)
        # Symmetric weights exclude the lowest value, and a bias leaves half of its accumulator to the products.
        qmax = grid.high if grid.bits <= 16 else min(2 ** (grid.bits - 2), 2**40)
        qmin = grid.low if np.any(grid.zero_point) else -qmax
        qmin = min(qmin, int(stored.min()))
        qmax = max(qmax, int(stored.max()))
        offset = self.offset[...]
        with jax.enable_x64(True):
            scale, _zero_point = grid.along(offset.ndim)
            rounded_offset = round_half_away(divide_float64(offset, scale)).clip(-(2.0**62), 2.0**62)
            unclamped = jnp.asarray(rounded_offset).astype(np.int64) + stored
            codes = unclamped.clip(qmin, qmax).astype(stored.dtype)
            values = grid.dequantize(codes)
        return QArray(codes, grid, straight_through(values, offset))


class FloatConstant(nnx.Module):
    """Float values that are quantized on each call."""

    def __init__(self, values: np.ndarray, trainable: bool) -> None:
        variable_type = nnx.Param if trainable else nnx.Variable
        self.values = variable_type(jnp.nan_to_num(values))

    def __call__(self, like: QArray, grid_or_bits: Grid | int) -> QArray:
        """Quantizes the values for the target of `like`: with a `Grid`, or to a bit width at the scale that fits."""
        if isinstance(grid_or_bits, Grid):
            return quantize_constant(self.values[...], grid_or_bits, like.target, like.exact)
        return constant(self.values[...], like, bits=grid_or_bits)
