"""Gives a float JAX or Flax function that is applied to a `QArray` an error that names its replacement.

JAX and Flax have no hook for this, so the guard sits in the attributes that they read and looks at its caller.
That relies on the names of their functions. If one changes, the library's own error appears instead.
"""

import sys
from types import FrameType
from typing import NoReturn

from heliajax.errors import DTypeError, HeliajaxError
from heliajax.quant.array_mixin import QuantizedArrayMixin

_FUNCTIONS_BY_EQUIVALENT = {
    "relu": "relu",
    "relu6": "relu6",
    "sigmoid": "sigmoid logistic",
    "tanh": "tanh",
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "clip": "clip hard_tanh",
    "maximum": "maximum",
    "minimum": "minimum",
    "concatenate": "concatenate concat hstack vstack",
    "stack": "stack",
    "pad": "pad",
    "resize": "resize",
    "max_pool": "max_pool",
    "avg_pool": "avg_pool",
    "Abs": "abs absolute",
    "ELU": "elu",
    "GELU": "gelu",
    "SiLU": "silu",
    "HardSigmoid": "hard_sigmoid",
    "HardSwish": "hard_silu",
    "LeakyReLU": "leaky_relu",
    "PReLU": "PReLU",
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "MatMul": "matmul dot einsum",
    "Mean": "mean",
    "Sum": "sum",
    "Linear": "Linear LinearGeneral",
    "Conv": "Conv",
    "ConvTranspose": "ConvTranspose",
    "BatchNorm": "BatchNorm",
    "LayerNorm": "LayerNorm",
    "RMSNorm": "RMSNorm",
    "Dropout": "Dropout",
    "MultiHeadAttention": "MultiHeadAttention dot_product_attention",
    "LSTM": "LSTMCell OptimizedLSTMCell",
}
EQUIVALENTS = {name: equivalent for equivalent, names in _FUNCTIONS_BY_EQUIVALENT.items() for name in names.split()}
"""The member of `heliajax.nn` that replaces each JAX or Flax function or module."""


def _is_library_frame(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("jax", "flax")


def _is_frame_of(frame: FrameType, qualified_name: str) -> bool:
    return frame.f_code.co_qualname == qualified_name and _is_library_frame(frame)


def _get_function_name(frame: FrameType) -> str:
    """Returns the name of the frame's function, of the class if it is a method, or of the `jnp.ufunc` that it calls."""
    name = frame.f_code.co_qualname.partition(".")[0]
    return getattr(frame.f_locals.get("self"), "__name__", name) if name == "ufunc" else name


def _describe_misuse(frame: FrameType | None) -> str:
    """Returns the message for the outermost known function among the consecutive library frames from `frame` up."""
    subject = "a float JAX or Flax function"
    replacement = "a method of the QArray or the equivalent in heliajax.nn"
    while frame is not None and _is_library_frame(frame):
        name = _get_function_name(frame)
        if name in EQUIVALENTS:
            subject = f"the float {name} of JAX or Flax"
            replacement = f"heliajax.nn.{EQUIVALENTS[name]}"
        frame = frame.f_back
    return f"{subject} was applied to a QArray; use {replacement} in the network, or dequantize() first in the loss"


class FloatFunctionGuard(QuantizedArrayMixin):
    """The base class of `QArray` that rejects arithmetic and the float functions of JAX and Flax."""

    def _reject_arithmetic(self, *_: object) -> NoReturn:
        caller = sys._getframe(1)
        if _is_library_frame(caller):
            raise DTypeError(_describe_misuse(caller))
        raise DTypeError(
            "arithmetic on a QArray needs a range for its result; use heliajax.nn.Add, Sub, Mul or MatMul in the"
            " network, or dequantize() first in the loss"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = _reject_arithmetic
    __mul__ = __rmul__ = __truediv__ = __matmul__ = _reject_arithmetic

    @property
    def __jax_array__(self) -> NoReturn:
        # `jax.numpy` looks this up to convert an argument. `Primitive.bind` would discard the error.
        caller = sys._getframe(1)
        if _is_library_frame(caller) and not _is_frame_of(caller, "Primitive.bind"):
            raise DTypeError(_describe_misuse(caller))
        raise AttributeError("__jax_array__")

    def __repr__(self) -> str:
        # `jax.lax` formats an argument that it cannot convert. It would replace a `TypeError` with its own.
        caller = sys._getframe(1)
        if _is_frame_of(caller, "Primitive.bind"):
            raise HeliajaxError(_describe_misuse(caller))
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    @property
    def ndim(self) -> int:
        """The rank of the quantized values."""
        # Flax's pooling functions read the rank and then flatten their input as a pytree, without converting it.
        caller = sys._getframe(1)
        if _is_frame_of(caller, "pool"):
            raise DTypeError(_describe_misuse(caller))
        return self.codes.ndim
