"""Which kernel a runtime calls for a node."""

from heliajax.device.defects.node_view import NodeView
from heliajax.kernels import dispatch_predicates
from heliajax.kernels.kernel_selection import REFERENCE_KERNEL, Route, route
from heliajax.ops import OPERATORS
from heliajax.quant import Target

GENERATED_KERNEL = "generated code"

# The kernel family of each weighted operator, as `route` names it.
_WEIGHTED_FAMILIES = {
    "conv_2d": "conv",
    "depthwise_conv_2d": "depthwise",
    "transpose_conv": "transpose_conv",
    "fully_connected": "fully_connected",
}

# The other operators that have a library kernel: its name without the type suffix, and its input widths in bits.
type _KernelTable = dict[str, tuple[str, tuple[int, ...]]]


def _name_after_operators(operators: str, bit_widths: tuple[int, ...] = (8, 16)) -> _KernelTable:
    return {op: (f"arm_{op}", bit_widths) for op in operators.split()}


_TYPE_SUFFIXES = {"int8": "s8", "int16": "s16", "float32": "f32"}
_COMPARISONS = "equal not_equal greater greater_equal less less_equal"

_SHARED_KERNELS: _KernelTable = {
    **_name_after_operators("softmax batch_matmul"),
    "average_pool_2d": ("arm_avgpool", (8, 16)),
    "max_pool_2d": ("arm_max_pool", (8, 16)),
    "unidirectional_sequence_lstm": ("arm_lstm_unidirectional", (8, 16)),
    "svdf": ("arm_svdf", (8,)),
}

_CMSIS_NN_KERNELS: _KernelTable = {
    **_SHARED_KERNELS,
    **_name_after_operators("maximum minimum pad transpose", (8,)),
    "add": ("arm_elementwise_add", (8, 16)),
    "mul": ("arm_elementwise_mul", (8, 16)),
    "padv2": ("arm_pad", (8,)),
}

_HELIA_RT_KERNELS: _KernelTable = {
    **_SHARED_KERNELS,
    **_name_after_operators("add sub mul squared_difference maximum minimum abs relu leaky_relu"),
    **_name_after_operators("mean reduce_max reduce_min"),
    **_name_after_operators("pad transpose split strided_slice gather gather_nd resize_nearest_neighbor"),
    **_name_after_operators("prelu argmax argmin", (8,)),
    **_name_after_operators("logistic tanh", (16,)),
    **dict.fromkeys(_COMPARISONS.split(), ("arm_comparison", (8, 16))),
    **dict.fromkeys(("concatenate", "pack"), ("arm_concatenation", (8, 16))),
    "padv2": ("arm_pad", (8, 16)),
    "sum": ("arm_mean", (8, 16)),
    "relu6": ("arm_clamp", (8, 16)),
    "hard_swish": ("arm_hard_swish_precise", (8, 16)),
}

_HELIA_AOT_KERNELS: _KernelTable = {
    **_HELIA_RT_KERNELS,
    **_name_after_operators(_COMPARISONS),
    **_name_after_operators("argmax argmin broadcast_to tile mirror_pad scatter_nd dynamic_update_slice"),
    **_name_after_operators("space_to_depth depth_to_space space_to_batch_nd batch_to_space_nd"),
    **_name_after_operators("resize_bilinear", (8,)),
    **dict.fromkeys(("relu", "relu6"), ("arm_relu_generic", (8, 16))),
    **dict.fromkeys(("split_v", "unpack"), ("arm_split", (8, 16))),
    **dict.fromkeys(("sqrt", "rsqrt"), ("arm_sqrt", (8,))),
    "slice": ("arm_strided_slice", (8, 16)),
    "select": ("arm_select_v2", (8, 16)),
    "hard_swish": ("arm_hard_swish_precise", (16,)),
}

_HELIA_AOT_INT16_ROOTS = {"sqrt": "arm_sqrt_s16_tablefree", "rsqrt": "arm_rsqrt_s16_per_op"}

# With more than four axes, heliaRT runs these operators on the reference kernels.
_HELIA_RT_RANK_4_OPERATORS = {
    *_COMPARISONS.split(),
    *("add", "sub", "mul", "squared_difference", "maximum", "minimum", "prelu", "argmax", "argmin"),
    *("mean", "sum", "reduce_max", "reduce_min", "pad", "padv2", "transpose"),
}


def _get_weighted_kernel(view: NodeView) -> Route:
    has_int32_bias_s16 = view.input_bits == 16 and view.bias is not None and not view.has_int64_bias
    if view.op == "fully_connected" and has_int32_bias_s16 and view.target.record.library == "helia_core":
        return Route(REFERENCE_KERNEL, note="the library's 16x8 kernels take an int64 bias")
    geometry = {name: value for name, value in view.attributes.items() if name in ("stride", "dilation", "padding")}
    shapes = dispatch_predicates.Layer(view.x.shape, view.weights.shape, **geometry, output_shape=view.output.shape)
    return route(
        _WEIGHTED_FAMILIES[view.op],
        shapes,
        precision="s4" if view.has_int4_weights else f"s{view.input_bits}",
        per_channel=view.has_per_channel_weights,
        target=view.target,
    )


def _broadcasts_operands(view: NodeView) -> bool:
    rank = max(x.ndim for x in view.inputs)
    return len({(1,) * (rank - x.ndim) + x.shape for x in view.inputs}) > 1


def _find_conversion_kernel(view: NodeView) -> str | None:
    """Returns heliaCORE's kernel for a QUANTIZE or DEQUANTIZE operator, which is named after both types."""
    source, result = (_TYPE_SUFFIXES.get(value.dtype.name) for value in (view.x, view.output))
    if not (source and result) or (view.op == "requantize" and source != result):
        return None
    return f"arm_{view.op}_{source}_{result}"


def _find_library_kernel(view: NodeView) -> str | None:
    """Returns the library function that runs an operator without weights, if there is one."""
    record = view.target.record
    kernels = _CMSIS_NN_KERNELS
    if record.library == "helia_core":
        kernels = _HELIA_AOT_KERNELS if record.is_compiler else _HELIA_RT_KERNELS
        if view.op in ("quantize", "requantize", "dequantize"):
            return _find_conversion_kernel(view)
        if view.op in _HELIA_RT_RANK_4_OPERATORS and any(x.ndim > 4 for x in (*view.inputs, view.output)):
            return None
    if view.op not in kernels:
        return None
    base_name, supported_bits = kernels[view.op]
    data = view.inputs[OPERATORS[view.op].data_operand]
    bits = 8 * data.dtype.itemsize
    if record.is_compiler and bits == 16 and view.op in _HELIA_AOT_INT16_ROOTS:
        return _HELIA_AOT_INT16_ROOTS[view.op]
    if data.dtype.kind != "i" or bits not in supported_bits:
        return None
    if view.op == "softmax" and view.output.dtype != data.dtype:
        return "arm_softmax_s8_s16"
    if view.op == "svdf" and view.inputs[2].dtype.itemsize == 2:
        return "arm_svdf_state_s16_s8"
    if view.op == "hard_swish" and bits == 8:
        return "arm_hard_swish_compat_s8"
    return f"{base_name}_s{bits}"


def get_node_kernel(view: NodeView) -> Route:
    """Returns the kernel that the target's runtime calls for a node, with hints on how to reach a faster one."""
    if view.op in _WEIGHTED_FAMILIES:
        return _get_weighted_kernel(view)
    kernel = None if view.target.core == "reference" else _find_library_kernel(view)
    if kernel is None:
        return get_fallback_kernel(view.target)
    if kernel.startswith("arm_elementwise_") and _broadcasts_operands(view):
        return Route(REFERENCE_KERNEL, note=f"the operands broadcast; operands of one shape reach {kernel}")
    return Route(kernel)


def get_fallback_kernel(target: Target) -> Route:
    """Returns what runs an operator that has no kernel in the library."""
    return Route(GENERATED_KERNEL if target.record.is_compiler else REFERENCE_KERNEL)
