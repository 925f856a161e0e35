"""The sources of quantized values: a network's input, constants, embeddings and changes of bit width."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax import ops
from heliajax.errors import DTypeError, require, require_choice
from heliajax.nn.capturing import replace_nans
from heliajax.nn.layer import Layer, require_quantized, use_layer_name
from heliajax.nn.quantizers import compute_activation_grid
from heliajax.nn.ranges import Range, RangeLike
from heliajax.ops.surrogate import clamp_and_attach_gradient, make_float_mode_result
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.target import DEFAULT_TARGET

_DEFAULT_EMBEDDING_INIT = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Quantize(Layer):
    """The first layer of a network, which quantizes floats. Its `bits` and `target` apply to the layers after it.

    Args:
        bits: The bit width of the activations, 8 or 16.
        target: The build of the device library whose integers the network computes.
        range: The input's range: a fixed `(low, high)`, a `Grid` such as a sensor's, a `Range`, or `None` to
            track the data.

    Raises:
        HeliajaxError: `bits` or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> quantize = hj.nn.Quantize(range=hj.Grid.of(scale=0.5))
        >>> quantize(np.float32([-1, 0, 2])).codes.tolist()
        [-2, 0, 4]
    """

    def __init__(self, *, bits: int = 8, target: Target = DEFAULT_TARGET, range: RangeLike = None) -> None:
        require_choice("bits", bits, (8, 16))
        self.bits = bits
        self.target = target
        self.exact = True
        self.range = Range.of(range)

    @use_layer_name
    def __call__(self, x: Array) -> QArray:
        """Quantizes `x`. As on the device, NaN becomes 0 and infinity saturates.

        Args:
            x: Float array of any shape. It is converted to float32.

        Returns:
            `QArray` of the same shape, with `bits` bits.

        Raises:
            DTypeError: `x` is not a float array.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        if isinstance(x, QArray):
            raise DTypeError("the input is a QArray; it must be float")
        if not jnp.issubdtype(jnp.result_type(x), np.floating):
            raise DTypeError(f"the input is {getattr(x, 'dtype', type(x).__name__)}; it must be float")
        x = jnp.asarray(x, np.float32)
        if self.range.tracking:
            # The range skips a batch that is not finite. The first batch must count: later layers need a scale.
            self.range.observe(jnp.where(jnp.isfinite(x) | (self.range.count[...] > 0), x, 0))
        if self.range.stretch is not None and self.exact:
            # The integers are the same, and the gradient of the learned scale stays finite.
            x = replace_nans(x)
        return ops.quantize(x, out=self.range.grid(self.bits), target=self.target, exact=self.exact)


class Requantize(Layer):
    """A change of bit width or range, for networks that mix 8-bit and 16-bit activations.

    Args:
        bits: The bit width of the output, 8 or 16.
        range: The output's range: a fixed `(low, high)` or `Grid`, a `Range`, or `None` to track the data.

    Raises:
        HeliajaxError: `bits` or `range` is not valid.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> x = hj.nn.Quantize()(np.float32([-1, 0, 2]))
        >>> hj.nn.Requantize(bits=16)(x).dtype
        dtype('int16')
    """

    def __init__(self, *, bits: int, range: RangeLike = None) -> None:
        require_choice("bits", bits, (8, 16))
        self.bits = bits
        self.range = Range.of(range)

    @use_layer_name
    def __call__(self, x: QArray) -> QArray:
        """Requantizes `x`.

        Args:
            x: int8 or int16 `QArray` of any shape.

        Returns:
            `QArray` of the same shape with `bits` bits, quantized to the layer's range.

        Raises:
            DTypeError: `x` is not a `QArray`.
            HeliajaxError: The output's range is unusable (see `Range.grid`).
        """
        require_quantized(x)
        return self.range.apply(ops.requantize, x, bits=self.bits)


def quantize_constant(values: ArrayLike | Sequence[float], grid: Grid, target: Target, exact: bool) -> QArray:
    """Quantizes floats that do not depend on the network's input. The converted model stores the integers."""
    floats = jnp.asarray(values, np.float32)
    if not exact:
        return make_float_mode_result(floats, grid, target)
    return clamp_and_attach_gradient(grid.nearest(floats), grid, None, floats, target)


def constant(values: ArrayLike | Sequence[float], like: QArray, *, bits: int | None = None) -> QArray:
    """Quantizes numbers or a parameter for use as an operand, as in `add(x, constant(self.positions[...], x))`.

    The converted model stores the integers. A parameter gets its gradient.

    Args:
        values: Real values of any shape, which must not depend on the network's input.
        like: The other operand. The result takes its target, its float warm-up mode and its bit width.
        bits: The bit width, 8 or 16, if it is not that of `like`.

    Returns:
        `QArray` with the shape of `values`, whose range is the smallest that covers them and 0.

    Raises:
        DTypeError: `like` is not a `QArray`.
        HeliajaxError: `values` is empty.
    """
    require_quantized(like)
    floats = jnp.asarray(values, np.float32)
    require(floats.size, "the constant is empty")
    grid = compute_activation_grid(floats.min(), floats.max(), 0.0, bits or like.bits)
    return quantize_constant(floats, grid, like.target, like.exact)


class Embed(Layer):
    """A lookup table of int8 rows. Like `Quantize`, it starts a network and sets its `target`.

    Args:
        num_embeddings: The number of rows.
        features: The length of a row.
        target: The build of the device library whose integers the network computes.
        embedding_init: The initializer of the table.
        rngs: The random streams. Initializers use `params`.

    Raises:
        HeliajaxError: `num_embeddings` or `features` is below 1.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> embed = hj.nn.Embed(num_embeddings=5, features=2, rngs=nnx.Rngs(0))
        >>> embed(np.int32([[0, 4, 1]])).shape
        (1, 3, 2)
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        target: Target = DEFAULT_TARGET,
        embedding_init: nnx.Initializer = _DEFAULT_EMBEDDING_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        shape = (num_embeddings, features)
        require(min(shape) >= 1, f"(num_embeddings, features) is {shape}; both must be 1 or more")
        self.target = target
        self.exact = True
        self.embedding = nnx.Param(embedding_init(rngs.params(), shape, np.float32))

    @use_layer_name
    def __call__(self, indices: Array) -> QArray:
        """Looks up one row for each index.

        Args:
            indices: int32 array of any shape, with values in `[0, num_embeddings)`.

        Returns:
            int8 `QArray` of shape `(*indices.shape, features)`.

        Raises:
            DTypeError: `indices` is not an integer array.
        """
        table = self.embedding[...]
        grid = compute_activation_grid(table.min(), table.max(), 0.0, 8)
        return ops.gather(quantize_constant(table, grid, self.target, self.exact), indices)
