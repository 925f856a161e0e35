"""The device's operators on `QArray`s: exact integers forward, the gradient of a float surrogate backward.

Each is called as `op(*operands, out=grid, **attributes)`, and is named after its TFLite operator.
"""

from heliajax.ops import array_methods
from heliajax.ops.arithmetic import add, add_n, div, mul, squared_difference, sub
from heliajax.ops.block_rearrangement import batch_to_space_nd, depth_to_space, space_to_batch_nd, space_to_depth
from heliajax.ops.concatenation import concatenate, pack, split, split_v, unpack
from heliajax.ops.conversion import cast, dequantize, quantize, requantize
from heliajax.ops.float_fallback import neg, square
from heliajax.ops.integers import (
    add_int32,
    broadcast_args,
    div_int32,
    mul_int32,
    shape,
    squared_difference_int32,
    sub_int32,
)
from heliajax.ops.logic import (
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    not_equal,
    select,
)
from heliajax.ops.lstm import unidirectional_sequence_lstm
from heliajax.ops.matmul import batch_matmul
from heliajax.ops.padding import mirror_pad, pad, padv2
from heliajax.ops.pooling import average_pool_2d, max_pool_2d
from heliajax.ops.rectifiers import elu, hard_swish, leaky_relu, prelu, relu, relu6
from heliajax.ops.reduction import argmax, argmin, cumsum, mean, reduce_all, reduce_any, reduce_max, reduce_min, sum
from heliajax.ops.registry import OPERATORS
from heliajax.ops.resize import resize_bilinear, resize_nearest_neighbor
from heliajax.ops.shapes import broadcast_to, expand_dims, fill, reshape, reverse, squeeze, tile, transpose, zeros_like
from heliajax.ops.sigmoid import logistic, tanh
from heliajax.ops.slicing import (
    dynamic_slice,
    dynamic_update_slice,
    embedding_lookup,
    gather,
    gather_nd,
    scatter_nd,
    slice,
    strided_slice,
)
from heliajax.ops.softmax import log_softmax, softmax
from heliajax.ops.state import assign_variable, read_variable
from heliajax.ops.svdf import svdf
from heliajax.ops.unary_math import abs, l2_normalization, rsqrt, sqrt
from heliajax.ops.weighted import conv_2d, depthwise_conv_2d, fully_connected, transpose_conv
