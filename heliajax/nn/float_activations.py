"""The device's float activations that have a parameter, as modules on float arrays."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from heliajax.kernels import prelu_f16, prelu_f32
from heliajax.quant.array_types import Array
from heliajax.quant.target import DEFAULT_TARGET, Target


class FloatPReLU(nnx.Module):
    """The device's PReLU on float32 or float16 arrays, with a learned slope.

    Args:
        shape: The shape of the slope: `()` for one slope, or `(channels,)` for one per channel.
        negative_slope_init: The initial slope. It is stored as float32, and rounded for a float16 input.
        target: The build of the device library whose results the module computes.

    Examples:
        >>> import numpy as np
        >>> import heliajax as hj
        >>> hj.nn.FloatPReLU(negative_slope_init=0.5)(np.float32([-1, 0, 2])).tolist()
        [-0.5, 0.0, 2.0]
    """

    def __init__(
        self,
        shape: int | tuple[int, ...] = (),
        negative_slope_init: float = 0.01,
        *,
        target: Target = DEFAULT_TARGET,
    ) -> None:
        self.negative_slope = nnx.Param(jnp.full(shape, negative_slope_init, np.float32))
        self.target = target

    def __call__(self, x: Array) -> Array:
        """Computes `where(x >= 0, x, negative_slope * x)`.

        Args:
            x: float32 or float16 array of a shape that the slope broadcasts to.

        Returns:
            Array with the shape and type of `x`.

        Raises:
            DTypeError: `x` is not float32 or float16.
            HeliajaxError: The slope does not broadcast to `x`.
        """
        slope = self.negative_slope[...]
        if getattr(x, "dtype", None) == np.float16:
            return prelu_f16(x, slope.astype(np.float16), target=self.target)
        return prelu_f32(x, slope, target=self.target)
