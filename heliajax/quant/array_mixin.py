"""The attributes that `QArray` and `Trainable` share."""

import numpy as np

from heliajax.quant.array_types import Array


class QuantizedArrayMixin:
    """Takes its shape and type from `codes`, the quantized values."""

    codes: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the quantized values."""
        return self.codes.shape

    @property
    def ndim(self) -> int:
        """The rank of the quantized values."""
        return self.codes.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.codes.size

    @property
    def dtype(self) -> np.dtype:
        """The type of the quantized values."""
        return self.codes.dtype
