"""Calls that the device cannot run, or would run wrongly."""

import numpy as np
import pytest

from heliajax import Grid, HeliajaxError, ops
from tests.support.calls import make_qarray

X = make_qarray(np.zeros((1, 4, 4, 2)), 0.1, 3)
OTHER_SCALE = make_qarray(X.codes, 0.2, 3)
INT16 = make_qarray(X.codes, 0.1, bits=16)
NO_PADDING = ((0, 0),) * 3

CALLS_BY_MESSAGE = {
    "concatenate: .*must agree, so requantize": lambda: ops.concatenate(X, OTHER_SCALE, axis=3),
    "concatenate: .*scale 0.25": lambda: ops.concatenate(INT16, make_qarray(X.codes, 0.25, bits=16), axis=3),
    "concatenate: there are 11 inputs": lambda: ops.concatenate(*[X] * 11, axis=0),
    "concatenate: .*along axis 1 only": lambda: ops.concatenate(X, make_qarray(X.codes[..., :1], 0.1, 3), axis=1),
    "maximum: .*must agree": lambda: ops.maximum(X, OTHER_SCALE),
    "pack: the inputs are int8 and int16": lambda: ops.pack(X, INT16, axis=0),
    "select: a condition is int8": lambda: ops.select(X, X, X),
    "padv2: .*must agree": lambda: ops.padv2(X, make_qarray(0, 0.3), margins=((1, 0), *NO_PADDING)),
    "pad: the margins": lambda: ops.pad(X, margins=NO_PADDING),
    "mirror_pad: .*one mirror image": lambda: ops.mirror_pad(X, margins=((1, 0), *NO_PADDING)),
    "gather: the input is int16; the device has this operator for int8": lambda: ops.gather(INT16, np.int32([0])),
    "gather: the indices are float32": lambda: ops.gather(X, np.float32([0])),
    "slice: .*outside the shape": lambda: ops.slice(X, begin=(0, 2, 0, 0), size=(1, 3, 4, 2)),
    "strided_slice: the input has 5 axes": lambda: ops.strided_slice(
        make_qarray(X.codes[None], 0.1), begin=(0,) * 5, end=(1,) * 5, strides=(1,) * 5
    ),
    "split: .*no 3 equal parts": lambda: ops.split(X, count=3, axis=1),
    "split_v: .*add up to 4": lambda: ops.split_v(X, sizes=(1, 2), axis=1),
    "reverse: .*neighbouring": lambda: ops.reverse(X, axis=(1, 3)),
    "sum: axis is 4": lambda: ops.sum(X, out=X.grid, axis=4),
    "reduce_max: .*must agree": lambda: ops.reduce_max(X, axis=1, out=OTHER_SCALE.grid),
    "relu: input is float32 with no scale": lambda: ops.relu(np.float32([1]), out=X.grid),
    "hard_swish: .*1/128 of the input scale": lambda: ops.hard_swish(X, out=Grid.of(1e-4)),
    "less: an input scale is 2.0; it must be below 1": lambda: ops.less(X, make_qarray(0, 2.0)),
    "l2_normalization: .*1/128": lambda: ops.l2_normalization(X, out=X.grid),
    "quantize: the output is uint8": lambda: ops.quantize(np.float32([1]), out=Grid.of(0.1, signed=False)),
    "requantize: .*int16 to uint8": lambda: ops.requantize(INT16, out=Grid.of(0.1, signed=False)),
    "resize_bilinear: .*choose one": lambda: ops.resize_bilinear(
        X, size=(8, 8), align_corners=True, half_pixel_centers=True
    ),
    "resize_bilinear: .*reads outside the image": lambda: ops.resize_bilinear(X, size=(5, 1500)),
    "assign_variable: .*must agree": lambda: ops.assign_variable(X, OTHER_SCALE),
}


@pytest.mark.parametrize("message", CALLS_BY_MESSAGE)
def test_error_names_operator_and_cause(message):
    with pytest.raises(HeliajaxError, match=message):
        CALLS_BY_MESSAGE[message]()
