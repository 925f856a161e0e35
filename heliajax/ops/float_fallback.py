"""Float operators that the converter leaves between DEQUANTIZE and QUANTIZE, as in Keras's normalization layers.

Each is one IEEE operation, so every build gives the same bits. Results below 2**-126 are flushed to zero.
"""

import jax.numpy as jnp
import numpy as np

from heliajax.errors import DTypeError
from heliajax.ops.decorators import custom_operator
from heliajax.quant import straight_through
from heliajax.quant.array_types import Array
from heliajax.quant.scales import convert_to_float64
from heliajax.quant.tracing import enable_x64


def _require_float32(x: Array) -> Array:
    if x.dtype != np.float32:
        raise DTypeError(f"the input is {x.dtype}; the device has this operator for float32 only")
    return jnp.asarray(x)


@enable_x64
def _square_exactly(x: Array) -> Array:
    # The float64 product is exact, and no compiler can regroup it with the product that dequantized `x`.
    return jnp.square(convert_to_float64(x)).astype(np.float32)


@custom_operator(jnp.square, dtypes=("float32",), access_pattern="elementwise")
def square(x: Array) -> Array:
    """Squares floats.

    Args:
        x: float32 array of rank 6 at most.

    Returns:
        `x * x` as float32, with the shape of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
    """
    return straight_through(_square_exactly(_require_float32(x)), jnp.square(x))


@custom_operator(jnp.negative, dtypes=("float32",), access_pattern="elementwise")
def neg(x: Array) -> Array:
    """Negates floats.

    Args:
        x: float32 array of rank 6 at most.

    Returns:
        `-x` as float32, with the shape of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
    """
    return -_require_float32(x)
