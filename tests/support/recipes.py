"""A recipe for each operator, which adds a call of it with random shapes, scales and options.

A recipe takes a `Builder` and a tensor of one of the operator's types, and returns the call's first output.
"""

import math

import numpy as np

from heliajax.ops import OPERATORS
from heliajax.quant import Grid

RECIPES = {}

RANKS = {}
"""The ranks that each recipe takes."""


def recipe(names, ranks=(1, 2, 3, 4, 5)):
    """Registers a function of `(builder, op, x)` as the recipe of the space-separated operators in `names`."""

    def register_function(function):
        for name in names.split():
            RECIPES[name] = lambda builder, x, name=name: function(builder, name, x)
            RANKS[name] = tuple(rank for rank in ranks if rank <= OPERATORS[name].max_rank)
        return function

    return register_function


def get_rank(x):
    return len(x.shape)


def get_element_type(x):
    return x.grid or x.dtype


def draw_element_type(builder, dtype):
    """Returns quantization parameters for values of a few units, or `dtype` if that type is not quantized."""
    match dtype:
        case "uint8":
            return Grid.of(builder.draw_scale(2**-5), builder.draw_integer(0, 255), signed=False)
        case "int8":
            return builder.draw_grid(2.0**-5, 8, octaves=3)
        case "int16":
            return builder.draw_grid(2.0**-12, 16, octaves=3)
    return dtype


def _draw_broadcast_shape(builder, x):
    """Returns a shape that broadcasts with that of `x`, in either direction."""
    shape = _draw_broadcast_lengths(builder, x.shape)
    trailing_shape = shape[builder.draw_integer(0, len(shape)) :]
    return builder.draw_choice(x.shape, shape, trailing_shape)


def _draw_broadcast_lengths(builder, shape):
    return tuple(
        builder.draw_choice(length, length, 1) if length > 1 else builder.draw_choice(1, 2) for length in shape
    )


def _add_broadcast_operand(builder, x):
    """Adds an operand that has the element type of `x` and broadcasts with it."""
    return builder.add_operand(_draw_broadcast_shape(builder, x), get_element_type(x))


def _draw_activation(builder):
    return builder.draw_choice(None, None, "relu", "relu6", "relu_n1_to_1")


def _draw_axes(builder, x):
    axes = builder.rng.permutation(get_rank(x))[: builder.draw_integer(1, get_rank(x))]
    return tuple(int(axis) - builder.draw_choice(0, get_rank(x)) for axis in axes)


def _shuffle_pair(builder, x, y):
    return builder.draw_choice((x, y), (y, x))


# Weighted operators


def _add_weights(builder, x, shape, axis, bits=8, per_channel=True, bias_widths=(64,), optional_bias=True):
    """Adds a filter and its bias, and returns them with the output's quantization parameters."""
    channel_count = shape[axis]
    qmax = 2 ** (bits - 1) - 1
    is_per_channel = per_channel and builder.draw_choice(True, True, False)
    if is_per_channel:
        scales = [builder.draw_scale(0.5 / qmax, 1) for _ in range(channel_count)]
        grid = Grid.of(scales, 0, bits, axis)
    else:
        grid = Grid.of(builder.draw_scale(0.5 / qmax), 0, bits)
    bias_bits = 32 if x.dtype == np.int8 else builder.draw_choice(*bias_widths)
    bias_grid = Grid.of(x.scale * grid.scale, 0, bias_bits, 0 if is_per_channel else None)
    bias_limit = qmax * x.grid.high // 4
    omits_bias = optional_bias and builder.draw_integer(0, 3) == 0
    bias = None if omits_bias else builder.add_constant((channel_count,), bias_grid, -bias_limit, bias_limit)
    filter = builder.add_constant(shape, grid, -qmax, qmax)
    fan_in = math.prod(shape) / channel_count
    return filter, bias, builder.draw_grid_near(x, 0.6 * math.sqrt(fan_in))


def _draw_weight_bits(builder, x):
    return builder.draw_choice(8, 8, 4) if x.dtype == np.int8 else 8


def _draw_window(builder, x, dilated=True):
    """Returns a window size, and the attributes that convolutions and pools share."""
    size = builder.draw_integers(2, 1, 3)
    dilation = builder.draw_integers(2, 1, 2 if dilated else 1)
    padding = builder.draw_choice("SAME", "VALID")
    extent = np.subtract(size, 1) * dilation + 1
    if any(extent > x.shape[1:3]):
        padding = "SAME"
    common = {"stride": builder.draw_integers(2, 1, 3), "padding": padding, "activation": _draw_activation(builder)}
    return size, common | ({"dilation": dilation} if dilated else {})


@recipe("conv_2d", [4])
def _build_conv_2d(builder, op, x):
    size, geometry = _draw_window(builder, x)
    divisors = [count for count in range(1, x.shape[3] + 1) if x.shape[3] % count == 0]
    groups = builder.draw_choice(1, *divisors)
    shape = (groups * builder.draw_integer(1, 4), *size, x.shape[3] // groups)
    filter, bias, out = _add_weights(builder, x, shape, 0, _draw_weight_bits(builder, x), bias_widths=(32, 64))
    int32_bias = bias is None and builder.draw_flag()
    return builder.add_call(op, x, filter, bias, out=out, **geometry, int32_bias=int32_bias)


@recipe("depthwise_conv_2d", [4])
def _build_depthwise_conv_2d(builder, op, x):
    size, geometry = _draw_window(builder, x)
    shape = (1, *size, x.shape[3] * builder.draw_integer(1, 3))
    filter, bias, out = _add_weights(builder, x, shape, 3, _draw_weight_bits(builder, x))
    return builder.add_call(op, x, filter, bias, out=out, **geometry)


@recipe("transpose_conv", [4])
def _build_transpose_conv(builder, op, x):
    size = builder.draw_integers(2, 1, 5)
    stride = builder.draw_integers(2, 1, 3)
    padding = builder.draw_choice("SAME", "VALID")
    shape = (builder.draw_integer(1, 3), *size, x.shape[3])
    filter, bias, out = _add_weights(builder, x, shape, 0, optional_bias=x.dtype == np.int8)
    min_image = np.subtract(x.shape[1:3], 1) * stride + (size if padding == "VALID" else 1)
    image = [int(length) + builder.draw_integer(0, step - 1) for length, step in zip(min_image, stride, strict=True)]
    output_shape = (x.shape[0], *image, filter.shape[0])
    options = {"stride": stride, "padding": padding, "activation": _draw_activation(builder)}
    return builder.add_call(op, x, filter, bias, out=out, output_shape=output_shape, **options)


@recipe("fully_connected", [2, 3, 4])
def _build_fully_connected(builder, op, x):
    bits = _draw_weight_bits(builder, x)
    shape = (builder.draw_integer(1, 9), x.shape[-1])
    filter, bias, out = _add_weights(builder, x, shape, 0, bits, per_channel=bits == 8, bias_widths=(32, 64))
    options = {"keepdims": builder.draw_flag(), "int32_bias": bias is None and builder.draw_flag()}
    return builder.add_call(op, x, filter, bias, out=out, activation=_draw_activation(builder), **options)


@recipe("batch_matmul", [2, 3, 4, 5])
def _build_batch_matmul(builder, op, x):
    adj_x = builder.draw_flag()
    adj_y = builder.draw_flag()
    depth = x.shape[-2 if adj_x else -1]
    batch_shape = tuple(
        builder.draw_choice(length, 1) if length > 1 else builder.draw_choice(1, 2) for length in x.shape[:-2]
    )
    column_count = builder.draw_integer(1, 5)
    matrix_shape = (column_count, depth) if adj_y else (depth, column_count)
    batch_shape = batch_shape[builder.draw_integer(0, len(batch_shape)) :]
    y = builder.add_operand(batch_shape + matrix_shape, builder.draw_grid(1 / x.grid.high, x.grid.bits))
    out = builder.draw_grid_near(x, y.scale * x.grid.high * math.sqrt(depth))
    return builder.add_call(op, x, y, out=out, adj_x=adj_x, adj_y=adj_y)


@recipe("unidirectional_sequence_lstm", [3])
def _build_lstm(builder, op, x):
    units = builder.draw_integer(1, 5)
    time_major = builder.draw_flag()
    bits = x.grid.bits
    weight_scale = 2 / (127 * x.scale * x.grid.high)
    gates = [
        builder.add_constant((units, x.shape[2]), Grid.of(builder.draw_scale(weight_scale)), -127) for _ in range(4)
    ]
    recurrent = [builder.add_constant((units, units), Grid.of(builder.draw_scale(2**-6)), -127) for _ in range(4)]
    bias_limit = 30 * x.grid.high
    bias_grids = [Grid.of(x.scale * weights.scale, 0, 4 * bits) for weights in gates]
    biases = [builder.add_constant((units,), grid, -bias_limit, bias_limit) for grid in bias_grids]
    shape = (x.shape[time_major], units)
    hidden = builder.add_tensor(shape, builder.draw_grid(1 / x.grid.high, bits, 1), variable=True)
    cell = builder.add_tensor(shape, Grid.of(2.0 ** builder.draw_integer(-15, -9), 0, 16), variable=True)
    clip = builder.draw_choice(0.0, 10.0, 0.75)
    return builder.add_call(op, x, *gates, *recurrent, *biases, hidden, cell, cell_clip=clip, time_major=time_major)


@recipe("svdf", [2])
def _build_svdf(builder, op, x):
    rank = builder.draw_integer(1, 3)
    units = builder.draw_integer(1, 4)
    memory = builder.draw_integer(1, 5)
    bits = builder.draw_choice(8, 16)
    qmax = 2 ** (bits - 1) - 1
    filter_count = rank * units
    feature_weights = builder.add_constant((filter_count, x.shape[1]), Grid.of(builder.draw_scale(2**-8)), -127)
    time_grid = Grid.of(builder.draw_scale(0.5 / qmax), 0, bits)
    time_limit = min(qmax, 4000)
    time_weights = builder.add_constant((filter_count, memory), time_grid, -time_limit, time_limit)
    state_grid = builder.draw_grid(x.scale * 200 / qmax, bits)
    state = builder.add_tensor((x.shape[0], filter_count * memory), state_grid, variable=True)
    bias_grid = Grid.of(state.scale * time_weights.scale, 0, 32)
    bias = builder.add_constant((units,), bias_grid, -9 * qmax, 9 * qmax)
    out = builder.draw_grid_near(x)
    activation = builder.draw_choice(None, "relu")
    return builder.add_call(
        op, x, feature_weights, time_weights, bias, state, out=out, rank=rank, activation=activation
    )


@recipe("average_pool_2d max_pool_2d", [4])
def _build_pool(builder, op, x):
    size, geometry = _draw_window(builder, x, dilated=False)
    return builder.add_call(op, x, size=size, **geometry)


# Elementwise operators


@recipe("add sub")
def _build_add_or_sub(builder, op, x):
    y = builder.add_operand(_draw_broadcast_shape(builder, x), builder.draw_grid(x.scale, x.grid.bits, 4))
    operands = _shuffle_pair(builder, x, y)
    out = builder.draw_grid_near(x, 1 + y.scale / x.scale)
    return builder.add_call(op, *operands, out=out, activation=_draw_activation(builder))


@recipe("mul")
def _build_mul(builder, op, x):
    y = builder.add_operand(_draw_broadcast_shape(builder, x), builder.draw_grid(1 / x.grid.high, x.grid.bits))
    operands = _shuffle_pair(builder, x, y)
    out = builder.draw_grid_near(x, y.scale * x.grid.high)
    return builder.add_call(op, *operands, out=out, activation=_draw_activation(builder))


@recipe("div")
def _build_div(builder, op, x):
    grid = Grid.of(builder.draw_scale(2**-5), builder.draw_integer(-100, 100))
    shape = _draw_broadcast_shape(builder, x)
    # The divisor is all positive or all negative.
    low, high = builder.draw_choice((grid.zero_point + 1, None), (None, grid.zero_point - 1))
    y = builder.add_operand(shape, grid, low, high)
    return builder.add_call(op, x, y, out=builder.draw_grid_near(x), activation=_draw_activation(builder))


@recipe("squared_difference")
def _build_squared_difference(builder, op, x):
    y = builder.add_operand(_draw_broadcast_shape(builder, x), builder.draw_grid_near(x))
    operands = _shuffle_pair(builder, x, y)
    gain = (x.scale + y.scale) ** 2 / x.scale * x.grid.high
    return builder.add_call(op, *operands, out=builder.draw_grid_near(x, gain))


@recipe("add_n")
def _build_add_n(builder, op, x):
    others = [builder.add_operand(x.shape, x.grid) for _ in range(builder.draw_integer(1, 3))]
    return builder.add_call(op, x, *others, out=builder.draw_grid_near(x, 2))


@recipe("add_int32 sub_int32 mul_int32 div_int32 squared_difference_int32")
def _build_int32_arithmetic(builder, op, x):
    shape = _draw_broadcast_shape(builder, x)
    # The second operand is never 0 or -1, where division is undefined or overflows.
    low, high = builder.draw_choice((1, None), (None, -2))
    y = builder.add_operand(shape, x.dtype, low, high)
    return builder.add_call(op, x, y)


@recipe("maximum minimum logical_and logical_or")
def _build_same_scale_binary(builder, op, x):
    return builder.add_call(op, *_shuffle_pair(builder, x, _add_broadcast_operand(builder, x)))


@recipe("equal not_equal greater greater_equal less less_equal")
def _build_comparison(builder, op, x):
    shape = _draw_broadcast_shape(builder, x)
    y = builder.add_operand(shape, builder.draw_grid_near(x) if x.grid else x.dtype)
    return builder.add_call(op, *_shuffle_pair(builder, x, y))


@recipe("select")
def _build_select(builder, op, x):
    condition = builder.add_operand(builder.draw_choice(x.shape, x.shape[1:], (1,)), "bool")
    return builder.add_call(op, condition, *_shuffle_pair(builder, x, _add_broadcast_operand(builder, x)))


@recipe("relu abs elu hard_swish")
def _build_requantizing_unary(builder, op, x):
    return builder.add_call(op, x, out=builder.draw_grid_near(x))


@recipe("relu6")
def _build_relu6(builder, op, x):
    return builder.add_call(op, x, out=builder.draw_choice(None, builder.draw_grid_near(x)))


@recipe("leaky_relu")
def _build_leaky_relu(builder, op, x):
    return builder.add_call(
        op, x, out=builder.draw_grid_near(x), alpha=builder.draw_choice(0.0, 0.25, 0.01, builder.rng.uniform(-2, 2))
    )


@recipe("prelu")
def _build_prelu(builder, op, x):
    trailing_shape = x.shape[builder.draw_integer(0, get_rank(x)) :]
    shape = tuple(builder.draw_choice(length, 1) for length in trailing_shape)
    slopes = builder.add_operand(shape, builder.draw_grid(2**-8))
    return builder.add_call(op, x, slopes, out=builder.draw_grid_near(x))


@recipe("sqrt rsqrt")
def _build_root(builder, op, x):
    x = builder.add_input(x.shape, x.grid, x.zero_point)
    typical = math.sqrt(x.scale * x.grid.high) if op == "sqrt" else 1 / math.sqrt(x.scale * 8)
    return builder.add_call(op, x, out=builder.draw_grid(typical / x.grid.high, x.grid.bits))


@recipe("logistic tanh log_softmax l2_normalization logical_not dequantize zeros_like shape square neg")
def _build_unary(builder, op, x):
    return builder.add_call(op, x)


@recipe("softmax")
def _build_softmax(builder, op, x):
    out = builder.draw_choice(None, None, Grid.of(1 / 65536, -32768, 16)) if x.dtype == np.int8 else None
    return builder.add_call(op, x, beta=builder.draw_choice(1.0, builder.rng.uniform(0.1, 4)), out=out)


@recipe("quantize")
def _build_quantize(builder, op, x):
    return builder.add_call(op, x, out=draw_element_type(builder, builder.draw_choice("int8", "int16")))


@recipe("requantize")
def _build_requantize(builder, op, x):
    if not x.grid:
        input_grid = Grid.of(builder.draw_scale(2**-20), builder.draw_integer(-9, 9), 32)
        x = builder.add_input(x.shape, input_grid, -(2**22), 2**22)
    output_dtypes = {"int8": "int8 int16 int32 uint8", "int16": "int8 int16 int32", "uint8": "int8"}
    dtype = np.dtype(builder.draw_choice(*output_dtypes.get(x.dtype.name, "int8 int16").split()))
    bits = 8 * dtype.itemsize
    is_signed = dtype.kind == "i"
    zero_point = builder.draw_choice(0, builder.draw_integer(0, 127), 0 if is_signed else x.zero_point + 128)
    typical_scale = x.scale * 2.0 ** (min(x.grid.bits, 23) - min(bits, 23))
    scale = builder.draw_choice(typical_scale, builder.draw_scale(typical_scale))
    return builder.add_call(op, x, out=Grid.of(scale, zero_point, bits, signed=is_signed))


@recipe("cast")
def _build_cast(builder, op, x):
    x = builder.add_input(x.shape, x.dtype) if x.dtype.kind == "f" else x
    return builder.add_call(op, x, dtype=builder.draw_choice("int8", "int16", "int32", "float32"))


# Reductions


@recipe("mean sum")
def _build_mean_or_sum(builder, op, x):
    out = builder.draw_grid_near(x, 3 if op == "sum" else 0.7)
    return builder.add_call(op, x, out=out, axis=_draw_axes(builder, x), keepdims=builder.draw_flag())


@recipe("reduce_max reduce_min reduce_all reduce_any")
def _build_reduction(builder, op, x):
    return builder.add_call(op, x, axis=_draw_axes(builder, x), keepdims=builder.draw_flag())


@recipe("argmax argmin unpack")
def _build_axis_operator(builder, op, x):
    return builder.add_call(op, x, axis=builder.draw_axis(get_rank(x)))


@recipe("cumsum")
def _build_cumsum(builder, op, x):
    options = {"exclusive": builder.draw_flag(), "reverse": builder.draw_flag()}
    return builder.add_call(op, x, out=builder.draw_grid_near(x, 3), axis=builder.draw_axis(get_rank(x)), **options)


# Data movement


def add_random_reshape(builder, x, rank):
    """Adds a reshape that assigns each prime factor of the size of `x` to one of `rank` axes at random."""
    shape = [1] * rank
    size = math.prod(x.shape)
    factor = 2
    while size > 1:
        if size % factor:
            factor += 1
        else:
            size //= factor
            shape[builder.draw_integer(0, rank - 1)] *= factor
    return builder.add_call("reshape", x, shape=shape)


@recipe("reshape")
def _build_reshape(builder, op, x):
    return add_random_reshape(builder, x, builder.draw_integer(1, 5))


@recipe("squeeze")
def _build_squeeze(builder, op, x):
    axes = []
    for axis, length in enumerate(x.shape):
        if builder.draw_flag() and length == 1:
            axes.append(axis - builder.draw_choice(0, get_rank(x)))
    return builder.add_call(op, x, axis=tuple(axes))


@recipe("expand_dims")
def _build_expand_dims(builder, op, x):
    return builder.add_call(op, x, axis=builder.draw_axis(get_rank(x) + 1))


@recipe("transpose")
def _build_transpose(builder, op, x):
    return builder.add_call(op, x, permutation=builder.rng.permutation(get_rank(x)))


@recipe("reverse")
def _build_reverse(builder, op, x):
    rank = get_rank(x)
    first_axis = builder.draw_integer(0, rank - 1)
    single_axis = builder.draw_axis(rank)
    adjacent_axes = tuple(range(first_axis, builder.draw_integer(first_axis + 1, rank)))
    return builder.add_call(op, x, axis=builder.draw_choice(single_axis, adjacent_axes))


@recipe("broadcast_to", [1, 2, 3, 4])
def _build_broadcast_to(builder, op, x):
    leading_shape = builder.draw_integers(builder.draw_integer(0, 1), 1, 3)
    trailing_shape = tuple(length if length > 1 else builder.draw_integer(1, 3) for length in x.shape)
    return builder.add_call(op, x, shape=leading_shape + trailing_shape)


@recipe("broadcast_args")
def _build_broadcast_args(builder, op, x):
    shapes = _shuffle_pair(builder, x.shape, _draw_broadcast_shape(builder, x) or (1,))
    operands = [builder.add_constant((len(shape),), x.dtype, data=shape) for shape in shapes]
    return builder.add_call(op, *operands)


@recipe("tile")
def _build_tile(builder, op, x):
    return builder.add_call(op, x, multiples=builder.draw_integers(get_rank(x), 1, 2))


@recipe("fill")
def _build_fill(builder, op, x):
    return builder.add_call(op, builder.add_operand((), get_element_type(x)), shape=x.shape)


@recipe("pad padv2")
def _build_pad(builder, op, x):
    value = [builder.add_operand(builder.draw_choice((), (1,)), get_element_type(x))] if op == "padv2" else []
    paddings = [(builder.draw_choice(0, 0, 1, 2), builder.draw_choice(0, 0, 1)) for _ in x.shape]
    return builder.add_call(op, x, *value, margins=paddings)


@recipe("mirror_pad")
def _build_mirror_pad(builder, op, x):
    mode = builder.draw_choice("reflect", "symmetric")
    edge_offset = 1 if mode == "reflect" else 0
    paddings = [builder.draw_integers(2, 0, min(length - edge_offset, 2)) for length in x.shape]
    return builder.add_call(op, x, margins=paddings, mode=mode)


def _draw_divisor(builder, length):
    return builder.draw_choice(*(divisor for divisor in range(1, 5) if length % divisor == 0))


@recipe("space_to_depth", [4])
def _build_space_to_depth(builder, op, x):
    block = builder.draw_integer(1, 3)
    shape = (x.shape[0], x.shape[1] * block, 2 * block, x.shape[3])
    return builder.add_call(op, builder.add_input(shape, get_element_type(x)), block=block)


@recipe("depth_to_space", [4])
def _build_depth_to_space(builder, op, x):
    block = builder.draw_integer(1, 3)
    shape = (*x.shape[:3], builder.draw_integer(1, 2) * block**2)
    return builder.add_call(op, builder.add_input(shape, get_element_type(x)), block=block)


@recipe("space_to_batch_nd", [3, 4])
def _build_space_to_batch_nd(builder, op, x):
    block = [_draw_divisor(builder, length) for length in x.shape[1:-1]]
    return builder.add_call(op, x, block=block, margins=[(0, 0)] * (get_rank(x) - 2))


@recipe("batch_to_space_nd", [3, 4])
def _build_batch_to_space_nd(builder, op, x):
    block = builder.draw_integers(get_rank(x) - 2, 1, 3)
    x = builder.add_input((math.prod(block) * builder.draw_integer(1, 2), *x.shape[1:]), get_element_type(x))
    uncropped_shape = np.multiply(block, x.shape[1:-1])
    crops = [builder.draw_integers(2, 0, (length - 1) // 2) for length in uncropped_shape]
    return builder.add_call(op, x, block=block, crops=crops)


@recipe("resize_bilinear resize_nearest_neighbor", [4])
def _build_resize(builder, op, x):
    corners, centers = builder.draw_choice(
        (False, False), (True, False), (False, True), (op != "resize_bilinear", True)
    )
    size = [builder.draw_choice(2 * length, builder.draw_integer(1, 13)) for length in x.shape[1:3]]
    return builder.add_call(op, x, size=size, align_corners=corners, half_pixel_centers=centers)


@recipe("concatenate")
def _build_concatenate(builder, op, x):
    axis = builder.draw_axis(get_rank(x))
    lengths = builder.draw_integers(3, 1, 3)
    others = []
    for length in lengths[: builder.draw_integer(0, 3)]:
        shape = list(x.shape)
        shape[axis] = length
        others.append(builder.add_operand(tuple(shape), get_element_type(x)))
    return builder.add_call(op, x, *others, axis=axis)


@recipe("pack", [1, 2, 3, 4])
def _build_pack(builder, op, x):
    others = [builder.add_operand(x.shape, get_element_type(x)) for _ in range(builder.draw_integer(0, 2))]
    return builder.add_call(op, x, *others, axis=builder.draw_axis(get_rank(x) + 1))


@recipe("split")
def _build_split(builder, op, x):
    axis = builder.draw_axis(get_rank(x))
    return builder.add_call(op, x, axis=axis, count=_draw_divisor(builder, x.shape[axis]))


@recipe("split_v")
def _build_split_v(builder, op, x):
    axis = builder.draw_axis(get_rank(x))
    boundaries = {0, *builder.draw_integers(2, 0, x.shape[axis]), x.shape[axis]}
    sizes = np.diff(sorted(boundaries)).tolist()
    return builder.add_call(op, x, axis=axis, sizes=builder.draw_choice(sizes, [-1, *sizes[1:]]))


@recipe("slice")
def _build_slice(builder, op, x):
    begin = [builder.draw_integer(0, length - 1) for length in x.shape]
    size = [builder.draw_choice(-1, builder.draw_integer(1, length)) for length in np.subtract(x.shape, begin)]
    return builder.add_call(op, x, begin=begin, size=size)


@recipe("dynamic_slice")
def _build_dynamic_slice(builder, op, x):
    size = [builder.draw_integer(max(length - 1, 1), length) for length in x.shape]
    start = builder.add_input((len(size),), "int32", 0, np.subtract(x.shape, size))
    return builder.add_call(op, x, start, size=size)


def _draw_axis_slice(builder, length):
    """Returns the begin, end, stride and three mask bits of a non-empty slice of one axis."""
    while True:
        begin, end = builder.draw_integers(2, -length - 1, length + 1)
        stride = builder.draw_choice(1, 1, 2, 3, -1, -2)
        ignores_begin = builder.draw_flag()
        ignores_end = builder.draw_flag()
        selection = slice(None if ignores_begin else begin, None if ignores_end else end, stride)
        if range(length)[selection]:
            break
    shrinks_axis = stride == 1 and -length <= begin < length and builder.draw_flag()
    return begin, end, stride, ignores_begin, ignores_end, shrinks_axis


def _pack_mask(bits):
    return sum(bit << axis for axis, bit in enumerate(bits))


@recipe("strided_slice")
def _build_strided_slice(builder, op, x):
    slices = [_draw_axis_slice(builder, length) for length in x.shape]
    begin, end, strides, *mask_bits = zip(*slices, strict=True)
    mask_names = ("begin_mask", "end_mask", "shrink_axis_mask")
    masks = dict(zip(mask_names, map(_pack_mask, mask_bits), strict=True))
    return builder.add_call(op, x, begin=begin, end=end, strides=strides, **masks)


@recipe("dynamic_update_slice")
def _build_dynamic_update_slice(builder, op, x):
    update = builder.add_operand([builder.draw_integer(1, length) for length in x.shape], get_element_type(x))
    start = builder.add_operand((get_rank(x),), builder.draw_choice("int32", "int64"), -2, 6)
    return builder.add_call(op, x, update, start)


@recipe("gather", [1, 2, 3, 4])
def _build_gather(builder, op, x):
    axis = builder.draw_axis(get_rank(x))
    batch_dims = builder.draw_integer(0, axis % get_rank(x))
    index_shape = x.shape[:batch_dims] + builder.draw_integers(builder.draw_integer(0, 2), 1, 3)
    indices = builder.add_operand(index_shape, "int32", 0, x.shape[axis] - 1)
    return builder.add_call(op, x, indices, axis=axis, batch_dims=batch_dims)


@recipe("embedding_lookup", [2, 3, 4])
def _build_embedding_lookup(builder, op, x):
    indices = builder.add_operand((builder.draw_integer(1, 5),), "int32", 0, x.shape[0] - 1)
    return builder.add_call(op, indices, x)


@recipe("gather_nd", [1, 2, 3, 4])
def _build_gather_nd(builder, op, x):
    depth = builder.draw_integer(1, get_rank(x))
    shape = (*builder.draw_integers(builder.draw_integer(0, 2), 1, 3), depth)
    indices = builder.add_operand(shape, "int32", 0, np.subtract(x.shape[:depth], 1))
    return builder.add_call(op, x, indices)


@recipe("scatter_nd", [1, 2, 3, 4])
def _build_scatter_nd(builder, op, x):
    lengths = builder.draw_integers(builder.draw_integer(1, 2), 1, 4)
    indices = builder.add_operand((x.shape[0], len(lengths)), "int32", 0, np.subtract(lengths, 1))
    return builder.add_call(op, indices, x, shape=lengths + x.shape[1:])


@recipe("read_variable assign_variable")
def _build_variable(builder, op, x):
    initial_value = builder.draw_choice(None, builder.draw_values(x.shape, get_element_type(x)))
    variable = builder.add_tensor(x.shape, get_element_type(x), initial_value, variable=True)
    previous = builder.add_call("read_variable", variable)
    builder.add_call("assign_variable", variable, x)
    reads_again = builder.draw_flag()
    return builder.add_call("read_variable", variable) if reads_again else previous
