"""Rules that fold biases, batch norms, activations, padding and layout changes into the device's operators.

In each rule, `y` is the value to replace and `x` is its first operand. An `"affine"` value is `scale * x + shift`.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliajax.graph.passes.rewriting import IsShared, Rule
from heliajax.graph.value import (
    Value,
    make_affine,
    make_constant,
    make_elementwise,
    make_pad,
    make_reduction,
    make_reshape,
    make_transpose,
    unbroadcast_constant,
)
from heliajax.kernels.window import Window
from heliajax.ops import OPERATORS
from heliajax.ops.weighted import WEIGHTED_OPERATORS


def _list_elementwise_operators(operand_count: int) -> set[str]:
    return {
        name
        for name, operator in OPERATORS.items()
        if operator.is_float_importable and operator.is_elementwise and operator.operand_count == operand_count
    }


_ARITHMETIC_OPERATORS = ("add", "sub", "mul", "div")
LAYOUT_OPERATORS = ("reshape", "transpose")
# Moving rsqrt or prelu would change the order and shapes of the layers in stored checkpoints of `from_float`.
_UNARY_OPERATORS = {"activation", "lookup_table", *_list_elementwise_operators(1)} - {"rsqrt"}
_BINARY_OPERATORS = {"div", *_list_elementwise_operators(2)} - {"prelu"}
_FUSED_ACTIVATION_OPERATORS = {
    name for name, operator in OPERATORS.items() if "activation" in operator.attribute_defaults
}

# Folding input scales with a larger ratio into weights would cost the channels with small scales their precision.
_MAX_FOLDED_SCALE_RATIO = 4


def get_scale_and_shift(affine: Value) -> tuple[np.ndarray, np.ndarray]:
    """Returns the two constants of an `"affine"` value."""
    return affine.attributes["scale"], affine.attributes["shift"]


def is_per_channel(*constants: np.ndarray) -> bool:
    """Returns whether all unbroadcast `constants` vary along their last axis at most."""
    return all(constant.size == math.prod(constant.shape[-1:]) for constant in constants)


def _has_activation(x: Value) -> bool:
    return bool(x.attributes.get("activation"))


def apply_layout(layout: Value, x: Value) -> Value:
    """Returns `x` reshaped or transposed in the same way as `layout` does its operand."""
    if layout.op == "reshape":
        return make_reshape(x, layout.shape)
    return make_transpose(x, layout.attributes["permutation"])


def _map_to_input_layout(layout: Value, constant: np.ndarray) -> np.ndarray:
    """Converts a constant that broadcasts against the reshape or transpose `layout` to one for its operand."""
    if layout.op == "transpose":
        return constant.transpose(np.argsort(layout.attributes["permutation"]))
    operand = layout.args[0]
    return unbroadcast_constant(np.broadcast_to(constant, layout.shape).reshape(operand.shape), operand.ndim)


def _map_to_output_layout(layout: Value, constant: np.ndarray) -> np.ndarray:
    """Converts a constant that broadcasts against the operand of the reshape or transpose `layout` to one for it."""
    full_constant = make_constant(np.broadcast_to(constant, layout.args[0].shape))
    return unbroadcast_constant(apply_layout(layout, full_constant).array, layout.ndim)


def remove_explicit_broadcast(y: Value, is_shared: IsShared) -> Value | None:
    """Removes the broadcast of an operand of an elementwise operation, which broadcasts implicitly."""
    if y.op not in (*_BINARY_OPERATORS, "select_n", "gt", "ge", "lt", "le"):
        return None
    for index, operand in enumerate(y.args):
        if operand.op == "broadcast_to":
            smaller = operand.args[0]
        elif operand.constant and operand.dtype.kind == "f" and operand.size:
            smaller = make_constant(unbroadcast_constant(operand.array, operand.ndim))
        else:
            continue
        args = (*y.args[:index], smaller, *y.args[index + 1 :])
        if smaller.shape != operand.shape and np.broadcast_shapes(*(x.shape for x in args)) == y.shape:
            return y.copy_with(*args)
    return None


def canonicalize_arithmetic(y: Value, is_shared: IsShared) -> Value | None:
    """Turns arithmetic with a constant into an affine value, and `a / sqrt(b)` into `a * rsqrt(b)`."""
    if y.op not in _ARITHMETIC_OPERATORS or _has_activation(y):
        return None
    left, right = y.args
    divisor = right.args[0] if right.op == "reshape" else right
    if y.op == "div" and divisor.op == "sqrt":
        inverse_root = make_elementwise("rsqrt", divisor.args[0])
        return make_elementwise("mul", left, make_reshape(inverse_root, right.shape))
    x, constant = (right, left.data) if left.constant else (left, right.data)
    if constant is None or x.shape != y.shape:
        return None
    match y.op:
        case "add":
            return make_affine(x, shift=constant)
        case "sub":
            return make_affine(x, -1, constant) if left.constant else make_affine(x, shift=-constant)
        case "mul":
            return make_affine(x, constant)
        case _:
            return None if left.constant or not constant.all() else make_affine(x, 1 / constant)


def _merge_consecutive(y: Value, is_shared: IsShared) -> Value | None:
    """Merges two consecutive reshapes, transposes, affine values or zero pads into one."""
    x = y.args[0]
    if x.op != y.op:
        return None
    if y.op in LAYOUT_OPERATORS:
        return apply_layout(y, x)
    if y.op == "affine":
        inner_scale, inner_shift = get_scale_and_shift(x)
        outer_scale, outer_shift = get_scale_and_shift(y)
        return make_affine(x.args[0], inner_scale * outer_scale, inner_shift * outer_scale + outer_shift)
    if y.op == "pad":
        return make_pad(x.args[0], np.add(x.attributes["margins"], y.attributes["margins"]).tolist())
    return None


def _canonicalize_reduction(y: Value, is_shared: IsShared) -> Value | None:
    """Turns a scaled sum or a global average pool into a mean, and a reshape after a reduction into `keepdims`.

    A mean has an output scale of its own, whereas an average pool keeps its input's.
    """
    x = y.args[0]
    if y.op == "average_pool_2d" and y.shape[1:3] == (1, 1) and y.attributes["size"] == x.shape[1:3]:
        return replace(make_reduction("mean", x, (1, 2), keepdims=True), name=y.name)
    if y.op == "reshape" and x.op in ("mean", "sum", "reduce_max", "reduce_min"):
        for keepdims in (False, True):
            reduction = make_reduction(x.op, x.args[0], x.attributes["axis"], keepdims)
            if reduction.shape == y.shape:
                return replace(reduction, name=x.name)
    if y.op == "affine" and x.op == "sum":
        scale, shift = get_scale_and_shift(y)
        term_count = x.args[0].size // x.size
        return make_affine(replace(x, op="mean"), scale * term_count, shift)
    return None


def convert_to_same_padding(y: Value, window_size: tuple[int, ...]) -> Value | None:
    """Returns the VALID window operation `y` of a pad as a SAME one of the unpadded image, if they are equivalent."""
    pad = y.args[0]
    image = pad.args[0]
    batch_padding, (top, _), (left, _), channel_padding = pad.attributes["margins"]
    dilation = y.attributes.get("dilation", (1, 1))
    window = Window.of(image.shape, window_size, y.attributes["stride"], dilation, "SAME")
    if y.attributes["padding"] != "VALID" or any(batch_padding + channel_padding):
        return None
    if window.padding != (top, left) or window.output != y.shape[1:3]:
        return None
    return y.copy_with(image, padding="SAME")


def _fold_padding(y: Value, is_shared: IsShared) -> Value | None:
    """Folds a pad into the convolution or max pool after it, first moving it past the reshape from 1-D to 2-D."""
    x = y.args[0]
    if y.op in ("conv_2d", "depthwise_conv_2d") and x.op == "pad":
        return convert_to_same_padding(y, y.args[1].shape[1:3])
    if y.op == "max_pool_2d" and x.op == "padv2" and np.all(x.args[1].data == -np.inf):
        return convert_to_same_padding(y, y.attributes["size"])
    if y.op == "reshape" and x.op == "pad" and x.ndim == 3 and y.shape == (x.shape[0], 1, *x.shape[1:]):
        signal = x.args[0]
        image = make_reshape(signal, (signal.shape[0], 1, *signal.shape[1:]))
        batch_padding, *other_paddings = x.attributes["margins"]
        return make_pad(image, (batch_padding, (0, 0), *other_paddings))
    return None


def _convert_scaled_window_sum(y: Value, is_shared: IsShared) -> Value | None:
    """Turns a scaled window sum into an average pool.

    The device's SAME average divides by the number of elements inside the image. A sum that is scaled in any
    other way keeps its explicit pad.
    """
    x = y.args[0]
    if y.op != "affine" or x.op != "window_sum":
        return None
    scale, shift = get_scale_and_shift(y)
    window_size = x.attributes["size"]
    pool = replace(x, op="average_pool_2d")
    same_pool = convert_to_same_padding(pool, window_size) if x.args[0].op == "pad" else None
    if same_pool:
        image_mask = np.pad(np.ones(same_pool.args[0].shape[1:3]), x.args[0].attributes["margins"][1:3])
        row_stride, column_stride = x.attributes["stride"]
        windows = np.lib.stride_tricks.sliding_window_view(image_mask, window_size)[::row_stride, ::column_stride]
        element_counts = windows.sum(axis=(2, 3))
        remaining_scale = unbroadcast_constant(scale * element_counts[:, :, None], 4)
        if is_per_channel(remaining_scale):
            return make_affine(same_pool, remaining_scale, shift)
    return make_affine(pool, scale * math.prod(window_size), shift)


def _hoist_above_layout(y: Value, is_shared: IsShared) -> Value | None:
    """Moves an elementwise operation before a layout change, so that the layout changes of adjacent layers cancel."""
    x = y.args[0]
    if x.op not in LAYOUT_OPERATORS:
        return None
    operand = x.args[0]
    if y.op in _UNARY_OPERATORS:
        return apply_layout(x, y.copy_with(operand, shape=operand.shape))
    if y.op == "affine":
        scale, shift = (_map_to_input_layout(x, constant) for constant in get_scale_and_shift(y))
        if x.op == "transpose" or operand.op == "window_sum" or is_per_channel(scale, shift):
            return apply_layout(x, make_affine(operand, scale, shift))
    if y.op in _BINARY_OPERATORS and y.args[1].op == x.op and y.args[1].attributes == x.attributes:
        other_operand = y.args[1].args[0]
        if x.op == "transpose" or operand.shape == other_operand.shape:
            shape = np.broadcast_shapes(operand.shape, other_operand.shape)
            return apply_layout(x, y.copy_with(operand, other_operand, shape=shape))
    return None


def _commutes_with_channel_affine(x: Value, scale: np.ndarray) -> bool:
    """Returns whether a per-channel affine map of the result of `x` can be applied to its operand instead."""
    operand = x.args[0]
    match x.op:
        case "slice":
            return x.shape[-1:] == operand.shape[-1:]
        case "max_pool_2d":
            return bool((scale > 0).all())
        case "mean":
            return operand.ndim - 1 not in x.attributes["axis"]
        case _:
            return x.op in ("average_pool_2d", "activation")


def _push_affine_into_weights(x: Value, scale: np.ndarray, shift: np.ndarray, is_shared: IsShared) -> Value | None:
    """Returns `scale * x + shift` with both constants folded into the weighted operator that produces `x`."""
    if is_shared(x) or not x.args:
        return None
    # Of the activations, only relu commutes with an affine map, and only with a positive scale.
    if _has_activation(x) and (x.attributes["activation"] != "relu" or shift.any() or (scale <= 0).any()):
        return None
    operand = x.args[0]
    if x.op in LAYOUT_OPERATORS:
        scale, shift = _map_to_input_layout(x, scale), _map_to_input_layout(x, shift)
        folded = _push_affine_into_weights(operand, scale, shift, is_shared)
        return folded and apply_layout(x, folded)
    if not is_per_channel(scale, shift):
        return None
    if x.op in WEIGHTED_OPERATORS and not x.error:
        _, weights, bias = x.args
        trailing_axis_count = weights.ndim - 1 - WEIGHTED_OPERATORS[x.op].channel_axis
        new_weights = weights.array * scale.reshape(-1, *(1,) * trailing_axis_count)
        new_bias = bias.array * scale.ravel() + shift.ravel()
        return x.copy_with(operand, make_constant(new_weights), make_constant(new_bias))
    if not _commutes_with_channel_affine(x, scale):
        return None
    scale = unbroadcast_constant(scale.ravel(), operand.ndim)
    shift = unbroadcast_constant(shift.ravel(), operand.ndim)
    folded = _push_affine_into_weights(operand, scale, shift, is_shared)
    return folded and x.copy_with(folded)


def _fold_into_producer(y: Value, is_shared: IsShared) -> Value | None:
    """Folds a bias or a batch norm into the weighted operator before it."""
    if y.op != "affine":
        return None
    return _push_affine_into_weights(y.args[0], *get_scale_and_shift(y), is_shared)


class _AffineFactors(NamedTuple):
    """The decomposition of a value as `scale * operand + shift`."""

    operand: Value
    scale: np.ndarray
    shift: np.ndarray


def _extract_affine(x: Value, include_shift: bool, is_shared: IsShared) -> _AffineFactors | None:
    """Decomposes `x` if it is an affine value, possibly followed by layout changes and zero pads.

    A shift does not commute with zero padding. Without `include_shift`, it stays in the returned operand.
    """
    if is_shared(x):
        return None
    if x.op == "affine":
        scale, shift = get_scale_and_shift(x)
        if abs(scale).max() >= _MAX_FOLDED_SCALE_RATIO * abs(scale).min():
            return None
        shift_is_vector = shift.size == max(shift.shape, default=1)
        if include_shift and shift_is_vector:
            return _AffineFactors(x.args[0], scale, shift)
        if (scale == 1).all():
            return None
        return _AffineFactors(make_affine(x.args[0], shift=shift / scale), scale, 0 * scale)
    if x.op not in (*LAYOUT_OPERATORS, "pad"):
        return None
    factors = _extract_affine(x.args[0], include_shift and x.op != "pad", is_shared)
    if factors is None:
        return None
    operand, scale, shift = factors
    if x.op in LAYOUT_OPERATORS:
        scale, shift = _map_to_output_layout(x, scale), _map_to_output_layout(x, shift)
        return _AffineFactors(apply_layout(x, operand), scale, shift)
    pads_channels = any(x.attributes["margins"][-1])
    return _AffineFactors(x.copy_with(operand), scale, shift) if is_per_channel(scale) and not pads_channels else None


def _fold_into_consumer(y: Value, is_shared: IsShared) -> Value | None:
    """Folds a normalization into the weighted operator after it."""
    if y.op not in WEIGHTED_OPERATORS or y.error:
        return None
    is_unpadded = y.op == "fully_connected" or (y.op != "transpose_conv" and y.attributes["padding"] == "VALID")
    factors = _extract_affine(y.args[0], is_unpadded, is_shared)
    if factors is None or not is_per_channel(factors.scale, factors.shift):
        return None
    weights, bias = y.args[1].array, y.args[2].array
    input_channel_count = factors.operand.shape[-1]

    def broadcast_to_weights(constant: np.ndarray) -> np.ndarray:
        channels = np.broadcast_to(constant.ravel(), input_channel_count)
        if y.op == "depthwise_conv_2d":
            return channels.repeat(weights.shape[3] // input_channel_count)
        groups = channels.reshape(-1, *(1,) * (weights.ndim - 2), weights.shape[-1])
        return groups.repeat(len(weights) // len(groups), axis=0)

    summed_axes = tuple(axis for axis in range(weights.ndim) if axis != WEIGHTED_OPERATORS[y.op].channel_axis)
    new_weights = weights * broadcast_to_weights(factors.scale)
    new_bias = bias + (weights * broadcast_to_weights(factors.shift)).sum(summed_axes)
    return y.copy_with(factors.operand, make_constant(new_weights), make_constant(new_bias))


def _extract_projection(x: Value, is_shared: IsShared) -> tuple[Value, Value] | None:
    """If `x` is a rearrangement of the rows of a fully connected layer, returns that of its input, and the layer."""
    if is_shared(x) or not x.args:
        return None
    if x.op == "fully_connected":
        return None if x.error or _has_activation(x) else (x.args[0], x)
    last_axis = x.ndim - 1
    keeps_rows = (
        (x.op == "reshape" and x.shape[-1:] == x.args[0].shape[-1:])
        or (x.op == "transpose" and x.attributes["permutation"][-1] == last_axis)
        or (x.op == "reverse" and last_axis not in x.attributes["axis"])
    )
    extracted = _extract_projection(x.args[0], is_shared) if keeps_rows else None
    if extracted is None:
        return None
    rows, layer = extracted
    shape = (*x.shape[:-1], rows.shape[-1])
    return make_reshape(rows, shape) if x.op == "reshape" else x.copy_with(rows, shape=shape), layer


def _fold_recurrent_projection(y: Value, is_shared: IsShared) -> Value | None:
    """Folds into an LSTM or a GRU the input terms of its gates, if the source computes them before the scan."""
    if y.op not in ("lstm", "gru"):
        return None
    x, kernel, recurrent_kernel, bias, *recurrent_bias = y.args
    is_permutation = np.count_nonzero(abs(kernel.array) > 1e-6) == kernel.shape[0] == kernel.shape[1]
    extracted = _extract_projection(x, is_shared) if is_permutation else None
    if extracted is None:
        return None
    features, layer = extracted
    new_kernel = make_constant(layer.args[1].array.T @ kernel.array)
    new_bias = make_constant(layer.args[2].array @ kernel.array + bias.array)
    return y.copy_with(features, new_kernel, recurrent_kernel, new_bias, *recurrent_bias)


def _factor_out_scale(y: Value, is_shared: IsShared) -> Value | None:
    """Moves a constant factor after a product, where the next layer can absorb it, or into a softmax's `beta`."""
    if y.op not in ("mul", "softmax", "masked_softmax") or _has_activation(y):
        return None
    for index, operand in enumerate(y.args):
        affine = operand.args[0] if operand.op in LAYOUT_OPERATORS else operand
        if affine.op != "affine":
            continue
        scale, shift = get_scale_and_shift(affine)
        if shift.any():
            continue
        unscaled = affine.args[0]
        if affine is not operand:
            unscaled = apply_layout(operand, unscaled)
            scale = _map_to_output_layout(operand, scale)
        if y.op == "mul":
            return make_affine(y.copy_with(*y.args[:index], unscaled), scale)
        if scale.size == 1 and scale.item() > 0:
            return y.copy_with(unscaled, beta=y.attributes.get("beta", 1.0) * scale.item())
    return None


def _reassociate_product(y: Value, is_shared: IsShared) -> Value | None:
    """Turns `x * (factor * constant)`, as layer norms are written, into `(x * factor) * constant`."""
    if y.op != "mul" or _has_activation(y):
        return None
    for x, product in (y.args, y.args[::-1]):
        if product.op != "mul" or _has_activation(product) or x.constant:
            continue
        for factor, constant in (product.args, product.args[::-1]):
            if constant.constant and np.broadcast_shapes(x.shape, factor.shape) == y.shape:
                return make_affine(make_elementwise("mul", x, factor), constant.array)
    return None


def _push_activation(x: Value, activation: str, is_shared: IsShared) -> Value | None:
    """Returns `x` with `activation` fused into the earliest of its producers that can take it."""
    if is_shared(x) or _has_activation(x):
        return None
    commutes_with_activation = x.op in (*LAYOUT_OPERATORS, "slice", "max_pool_2d")
    if commutes_with_activation and (fused := _push_activation(x.args[0], activation, is_shared)):
        return x.copy_with(fused)
    return x.copy_with(activation=activation) if x.op in _FUSED_ACTIVATION_OPERATORS else None


def _fuse_activation(y: Value, is_shared: IsShared) -> Value | None:
    """Fuses an activation into the operator before it."""
    if y.op != "activation":
        return None
    return _push_activation(y.args[0], y.attributes["activation"], is_shared)


FOLDING_RULES: list[Rule] = [
    remove_explicit_broadcast,
    canonicalize_arithmetic,
    _merge_consecutive,
    _canonicalize_reduction,
    _hoist_above_layout,
    _fold_padding,
    _convert_scaled_window_sum,
    _fold_into_producer,
    _reassociate_product,
    _factor_out_scale,
    _fold_into_consumer,
    _fold_recurrent_projection,
]
"""The rules that fold constants, in order of priority."""

FUSION_RULES: list[Rule] = [_merge_consecutive, _hoist_above_layout, _fuse_activation]
"""The rules to apply once no affine value remains."""
