"""The table of defects in the kernel libraries and in the runtimes' use of them.

An id starts with T for a defect in one core's vector or DSP code, with P for one in the portable code that all cores
share, and with R for one in the runtime. A node gets the rewrite of the first defect that it triggers, and the
resulting nodes are checked again. The record of each runtime, in `quant/runtimes.py`, says which of them it has.
"""

from collections.abc import Callable
from dataclasses import dataclass

from heliajax.device.defects import int4_rewrites, int4_triggers, shape_rewrites, triggers, weighted_rewrites
from heliajax.device.defects.node_view import NodeView
from heliajax.graph.value import Value
from heliajax.ops.weighted import WEIGHTED_OPERATORS

DEVICE_CORES = ("m55", "m4", "portable")


@dataclass(frozen=True)
class Rewrite:
    """A workaround for a defect.

    Attributes:
        description: The workaround in words, for reports and the manual.
        apply: Returns an expression with the same integers as the node, or `None` if there is none for this node.
    """

    description: str
    apply: Callable[[NodeView], Value | None]


@dataclass(frozen=True)
class Defect:
    """One defect of the device library.

    Attributes:
        id: The name of the defect in reports and in the manual.
        ops: The operators that can trigger the defect.
        trigger: Returns whether a node of one of `ops` triggers the defect.
        cause: The trigger in words.
        effect: What the device then does, in words.
        rewrite: The workaround, if there is one.
        cores: The cores that have the defect.
        data_dependent: Whether a node that triggers the defect is wrong only for particular inputs.
        streamed: Whether the node is wrong only if its state is to persist from an earlier invocation.
        compiler_dependent: Whether only particular compilers produce the wrong code.
    """

    id: str
    ops: tuple[str, ...]
    trigger: Callable[[NodeView], bool]
    cause: str
    effect: str
    rewrite: Rewrite | None = None
    cores: tuple[str, ...] = DEVICE_CORES
    data_dependent: bool = False
    streamed: bool = False
    compiler_dependent: bool = False


_CONV = ("conv_2d",)
_DEPTHWISE = ("depthwise_conv_2d",)
_TRANSPOSE_CONV = ("transpose_conv",)
_FULLY_CONNECTED = ("fully_connected",)
_EXTREMA = ("maximum", "minimum")
_SOFTMAX = ("softmax",)
_M55 = ("m55",)

_EXPLICIT_PADDING = Rewrite(
    "pad or crop the input, then convolve with VALID padding", weighted_rewrites.make_padding_explicit
)
_ZERO_BIAS = Rewrite("add a bias of zeros", weighted_rewrites.add_zero_bias)
_SEPARATE_CROP = Rewrite(
    "VALID padding with a filter widened by zeros, then a slice", weighted_rewrites.extract_output_crop
)
_POINTWISE = Rewrite("a 1x1 convolution", weighted_rewrites.convert_to_pointwise_convolution)
_FLATTENED_ROWS = Rewrite("an output of two axes, then a reshape", weighted_rewrites.flatten_output_rows)
_MERGED_AXES = Rewrite("merge the axes that broadcast alike", shape_rewrites.merge_elementwise_axes)
_AXIS_SWAPS = Rewrite("reshapes, and swaps of the middle two of four axes", shape_rewrites.decompose_transpose)
_EXTENSION = Rewrite(
    "pad the layer with zeros, or store the weights as int8, whichever is smaller", int4_rewrites.extend_or_widen
)

DEFECTS = (
    Defect(
        "T10",
        _DEPTHWISE,
        triggers.has_many_channels_without_bias,
        "an int8 or int4 depthwise convolution of over 124 channels with no bias",
        "the later channels read a bias from low memory",
        _ZERO_BIAS,
        _M55,
    ),
    Defect(
        "P6",
        _CONV,
        triggers.is_grouped_without_bias,
        "a grouped convolution with no bias",
        "the later groups read a bias from low memory",
        _ZERO_BIAS,
    ),
    Defect(
        "R1",
        _CONV,
        triggers.lacks_bias_s16,
        "a 16x8 convolution with no bias",
        "its rounding depends on how the operator was registered",
        _ZERO_BIAS,
    ),
    Defect(
        "R2",
        _TRANSPOSE_CONV,
        triggers.lacks_bias_s16,
        "a 16x8 transpose convolution with no bias",
        "the runtime reads through a null pointer",
        _ZERO_BIAS,
    ),
    Defect(
        "R3",
        _CONV,
        triggers.has_unsupported_groups,
        "a grouped convolution with int16 inputs or int4 weights",
        "the outputs are garbage, with no error",
        Rewrite("a convolution for each group, then a concatenation", weighted_rewrites.split_groups),
    ),
    Defect(
        "P1",
        _DEPTHWISE,
        triggers.has_odd_depthwise_channels_s4,
        "an int4 depthwise convolution of an odd number of channels, with a batch, dilation or multiplier over 1",
        "it reads the wrong weights",
        Rewrite("store the same weights as int8", weighted_rewrites.widen_weights_to_int8),
    ),
    Defect(
        "P14",
        _CONV + _DEPTHWISE + _TRANSPOSE_CONV,
        triggers.has_long_spatial_axis,
        "a height or width over 32767 in a depthwise convolution, or over 65535 in another int8 convolution",
        "most of its kernels overflow a 16-bit position, and give wrong values",
        Rewrite("convolve each half, then concatenate", weighted_rewrites.split_longer_axis),
    ),
    Defect(
        "T1",
        _CONV + _DEPTHWISE,
        triggers.has_wrong_row_edge_s8,
        "a strided int8 convolution of height 1 that leaves input unused or pads 2 or more on the right",
        "the last outputs are wrong, or the kernel fails",
        _EXPLICIT_PADDING,
        _M55,
    ),
    Defect(
        "T2",
        _CONV,
        triggers.has_wrong_row_edge_s4,
        "an int4 convolution of height 1 that leaves 2 or more columns unused, or pads a short row or odd channels",
        "the outputs at the ends are wrong, or the kernel fails",
        _EXPLICIT_PADDING,
        _M55,
    ),
    Defect(
        "T11",
        _CONV + _FULLY_CONNECTED,
        int4_triggers.has_unaligned_load,
        "an int4 convolution or fully connected layer that loads 32 inputs from an address that is no multiple of 4",
        "the processor raises an alignment fault",
        _EXTENSION,
        _M55,
    ),
    Defect(
        "T12",
        _DEPTHWISE,
        triggers.uses_optimized_depthwise_kernel_s4,
        "an int4 depthwise convolution with no batch, dilation or channel multiplier",
        "half of the weights are unpacked wrongly if GCC 12.2 compiles the library",
        Rewrite(
            "dilate a filter axis of length 1, or else store the weights as int8",
            int4_rewrites.avoid_optimized_depthwise_kernel,
        ),
        _M55,
        compiler_dependent=True,
    ),
    Defect(
        "T13",
        _CONV,
        int4_triggers.has_twice_rounded_pixels,
        "single rounding in an int4 convolution whose pixels, taken four at a time, leave two or three",
        "those pixels are rounded twice, and can differ by 1",
        _EXTENSION,
        _M55,
    ),
    Defect(
        "P2",
        _CONV,
        triggers.can_overflow_last_pixel,
        "a 16x8 convolution with an odd number of pixels, whose weights can take a sum beyond 32 bits",
        "such a sum wraps in the last pixel",
        Rewrite("compute one more row or column, then slice it off", weighted_rewrites.make_pixel_count_even),
        ("m4", "portable"),
        data_dependent=True,
    ),
    Defect(
        "T7",
        _CONV,
        triggers.has_odd_last_channel,
        "a 16x8 convolution to an odd number of channels, each with over 512 weights that are no multiple of 4",
        "the last channel reads past its weights",
        Rewrite("compute one more channel, then slice it off", weighted_rewrites.make_channel_count_even),
        ("m4",),
    ),
    Defect(
        "P3",
        _CONV,
        triggers.can_overflow_first_block,
        "a 16x8 convolution with a channel whose first 512 weights are all -128",
        "their sum wraps if all their inputs are -32768",
        data_dependent=True,
    ),
    Defect(
        "T5",
        (*WEIGHTED_OPERATORS, "mul", "batch_matmul"),
        triggers.can_overflow_left_shift,
        "single rounding with a multiplier of 0.5 or more, in a layer whose products can reach 2^29 output steps",
        "such an output wraps instead of saturating",
        None,
        _M55,
        data_dependent=True,
    ),
    Defect(
        "R4",
        _TRANSPOSE_CONV,
        triggers.has_clamping_activation,
        "a transpose convolution with a fused activation that is narrower than the output's type",
        "the activation is ignored",
        Rewrite("clamp with MAXIMUM and MINIMUM", weighted_rewrites.unfuse_activation),
    ),
    Defect(
        "P12",
        _TRANSPOSE_CONV,
        triggers.has_unaligned_top_padding,
        "a direct transpose convolution whose top padding is no multiple of its stride",
        "rows are misplaced",
        _SEPARATE_CROP,
    ),
    Defect(
        "P5",
        _TRANSPOSE_CONV,
        triggers.has_top_padding_beyond_input,
        "a direct transpose convolution whose top padding exceeds the input's height times the stride",
        "the wrong rows come out",
        _SEPARATE_CROP,
    ),
    Defect(
        "P10",
        _TRANSPOSE_CONV,
        triggers.has_stride_beyond_scratch,
        "a direct transpose convolution whose stride along the width exceeds the filter's width and the other stride",
        "it overruns its scratch memory, into other tensors",
        _SEPARATE_CROP,
    ),
    Defect(
        "P11",
        _TRANSPOSE_CONV,
        triggers.has_cropped_rows,
        "a direct transpose convolution with fewer rows, top padding included, than the input's times the stride",
        "it writes past its output, into other tensors",
        _SEPARATE_CROP,
    ),
    Defect(
        "P13",
        _TRANSPOSE_CONV,
        triggers.has_output_beyond_taps,
        "a direct transpose convolution whose output goes beyond the last input's filter and stride",
        "the extra rows are never written, and the extra columns are wrong",
        _SEPARATE_CROP,
    ),
    Defect(
        "R5",
        _FULLY_CONNECTED,
        triggers.is_per_channel_s16,
        "a 16x8 fully connected layer with a scale per channel",
        "the runtime refuses the model",
        _POINTWISE,
    ),
    Defect(
        "R6",
        _FULLY_CONNECTED,
        triggers.has_int32_bias_s16,
        "a 16x8 fully connected layer with an int32 bias",
        "the bias is read as int64, and the outputs are garbage",
        _POINTWISE,
    ),
    Defect(
        "R7",
        _FULLY_CONNECTED,
        triggers.has_rank_outside_2_to_4,
        "a fully connected layer whose output has one axis, or more than four",
        "a build with assertions aborts",
        _FLATTENED_ROWS,
    ),
    Defect(
        "R8",
        _FULLY_CONNECTED,
        triggers.has_low_scratch_index,
        "an early int8 fully connected layer with one scale, three or four axes and a multiple of 4 inputs",
        "a build with assertions aborts",
        _FLATTENED_ROWS,
    ),
    Defect(
        "T3",
        _FULLY_CONNECTED,
        triggers.has_per_channel_zero_point,
        "a fully connected layer with a scale per channel and a weight zero point",
        "channels take each other's multipliers",
        None,
        _M55,
    ),
    Defect(
        "T6",
        _FULLY_CONNECTED,
        triggers.can_overflow_first_block,
        "a 16x8 fully connected layer with a channel whose first 512 weights are all -128",
        "their sum wraps if all their inputs are -32768",
        None,
        ("m55", "m4"),
        data_dependent=True,
    ),
    Defect(
        "R9", _EXTREMA, triggers.has_rank_5, "a maximum or minimum of five axes", "the runtime aborts", _MERGED_AXES
    ),
    Defect(
        "P4",
        _EXTREMA,
        triggers.has_column_broadcast,
        "an int8 maximum or minimum of shape (N, H, 1, 1) with an operand of width over 1",
        "it reads the wrong rows",
        _MERGED_AXES,
    ),
    Defect(
        "R10",
        ("batch_matmul",),
        triggers.has_rank_5,
        "a batch matmul of five axes",
        "the runtime refuses the model",
        Rewrite("merge the batch axes that broadcast alike", shape_rewrites.merge_batch_axes),
    ),
    Defect(
        "R11",
        ("pad", "padv2"),
        triggers.has_long_fifth_axis_s8,
        "an int8 pad of five axes whose first is longer than 1",
        "only a part of the output is written",
        Rewrite("pad one axis at a time, between reshapes", shape_rewrites.pad_each_axis),
    ),
    Defect(
        "R12",
        ("transpose",),
        triggers.has_rank_5_s8,
        "an int8 transpose of five axes",
        "the output is never written",
        _AXIS_SWAPS,
    ),
    Defect(
        "P15",
        ("transpose",),
        triggers.is_identity_transpose,
        "an int8 transpose of two axes (on the M55 also of four) that keeps their order",
        "the last two axes are swapped",
        _AXIS_SWAPS,
    ),
    Defect(
        "P16",
        ("transpose",),
        triggers.is_large_transpose,
        "an int8 transpose of the last two axes where one is over 65535, or on the M55 seven rows hold more than that",
        "a 16-bit position overflows, and values are misplaced",
        _AXIS_SWAPS,
    ),
    Defect(
        "P7",
        _SOFTMAX,
        triggers.has_long_softmax_rows_s8,
        "a softmax to 8 bits over 512 or more values",
        "a row in which no probability exceeds 1/512 comes out wrong with some compilers",
        data_dependent=True,
        compiler_dependent=True,
    ),
    Defect(
        "P8",
        _SOFTMAX,
        triggers.has_single_class_s16,
        "an int16 softmax over one value",
        "the output is -32768 instead of 32767",
        Rewrite("a maximum with 32767", shape_rewrites.replace_single_class_softmax),
    ),
    Defect(
        "P9",
        _SOFTMAX,
        triggers.has_long_softmax_rows_s16,
        "an int16 softmax over 9 or more values",
        "the outputs double in about 1 of 100,000 rows in which no probability exceeds 1/8",
        data_dependent=True,
    ),
    Defect(
        "R13",
        ("svdf",),
        triggers.has_state_zero_point,
        "an SVDF whose int8 state has a zero point",
        "the zero point is ignored",
    ),
    Defect(
        "R14",
        ("svdf",),
        triggers.can_overflow_state,
        "an SVDF whose weights can take a feature beyond its int8 state",
        "such a feature wraps instead of saturating",
        data_dependent=True,
    ),
    Defect(
        "R15",
        ("space_to_batch_nd",),
        triggers.has_padding,
        "a space to batch with padding, as Keras makes for a dilated Conv1D",
        "the padding holds an uninitialized value",
        Rewrite("pad first", shape_rewrites.extract_space_to_batch_padding),
        (*DEVICE_CORES, "reference"),
    ),
    Defect(
        "R16",
        ("div",),
        triggers.can_have_undefined_quotient,
        "an int8 division whose divisor can be 0, or large for the output's scale",
        "a zero divisor, or a tiny dividend over a large one, gives any code or aborts",
        data_dependent=True,
    ),
    Defect(
        "R17",
        ("unidirectional_sequence_lstm",),
        triggers.has_variable_state,
        "an LSTM that is invoked again without a reset",
        "it starts from zero state each time, so the board matches `model(x)` but not `model.stream(x)`",
        streamed=True,
    ),
)
