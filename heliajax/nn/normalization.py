"""Batch normalization, as a factor and a bias that fold into the weighted layer before it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from heliajax.nn.ranges import Observer, update_moving_average
from heliajax.quant import straight_through
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.scales import convert_to_float64, divide_float64, narrow_to_float32


@jax.jit
def _compute_affine(scale: Array, bias: Array, mean: Array, var: Array, epsilon: ArrayLike) -> tuple[Array, Array]:
    """Computes the values in float64, so that they do not depend on the compiler, and the gradients in float32."""
    with jax.enable_x64(True):
        factor = narrow_to_float32(
            divide_float64(scale, jnp.sqrt(convert_to_float64(var) + convert_to_float64(epsilon)))
        )
        folded_bias = narrow_to_float32(
            convert_to_float64(bias) - convert_to_float64(factor) * convert_to_float64(mean)
        )
    surrogate_factor = scale * lax.rsqrt(var + epsilon)
    surrogate_bias = bias - surrogate_factor * mean
    return straight_through(factor, surrogate_factor), straight_through(folded_bias, surrogate_bias)


class FoldedNorm(Observer):
    """The parameters and running statistics of a batch norm, named as in `nnx.BatchNorm`."""

    def __init__(self, features: int, momentum: float = 0.9, epsilon: float = 1e-5) -> None:
        super().__init__(momentum)
        self.epsilon = epsilon
        self.scale = nnx.Param(jnp.ones(features, np.float32))
        self.bias = nnx.Param(jnp.zeros(features, np.float32))
        self.mean = nnx.BatchStat(jnp.zeros(features, np.float32))
        self.var = nnx.BatchStat(jnp.ones(features, np.float32))
        self.count = nnx.BatchStat(jnp.zeros((), np.int32))

    def observe(self, mean: Array, var: Array) -> None:
        """Updates the running statistics with a batch's mean and variance per channel."""
        running_mean, running_var, count = self.mean[...], self.var[...], self.count[...]
        # The variance of several shards or batches together includes the variance of their means.
        if self.axis_name is not None:
            global_mean = lax.pmean(mean, self.axis_name)
            var = lax.pmean(var + jnp.square(mean - global_mean), self.axis_name)
            mean = global_mean
        if self.momentum == 1:
            var = var + jnp.square(mean - running_mean) * (count / (count + 1)).astype(np.float32)
        averages, count = update_moving_average((running_mean, running_var), (mean, var), count, self.momentum)
        self.mean[...], self.var[...] = averages
        self.count[...] = count

    def compute_affine(self, statistics: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
        """Returns the `factor` and `bias` per channel for which the norm of `y` is `factor * y + bias`.

        `statistics` is a mean and a variance. The default is the running statistics.
        """
        mean, var = statistics or (self.mean[...], self.var[...])
        return _compute_affine(self.scale[...], self.bias[...], mean, var, np.float32(self.epsilon))
