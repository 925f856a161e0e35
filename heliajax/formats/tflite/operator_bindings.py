"""The one table that binds each operator to its entry in the TFLite schema."""

from heliajax.formats.tflite.binding import (
    AttributeTensor,
    Binding,
    Option,
    Tensors,
    bind_enum,
    bind_pair,
    bind_scalar,
    bind_vector,
)

ACTIVATION = {"activation": bind_enum("fusedActivationFunction", {None: 0, "relu": 1, "relu_n1_to_1": 2, "relu6": 3})}
STRIDED = {
    "padding": bind_enum("padding", {"SAME": 0, "VALID": 1}),
    "stride": bind_pair("strideH", "strideW"),
    **ACTIVATION,
}
CONVOLUTION = {**STRIDED, "dilation": bind_pair("dilationHFactor", "dilationWFactor")}
POOL = {**STRIDED, "size": bind_pair("filterHeight", "filterWidth")}
REDUCER = {"keepdims": bind_scalar("keepDims")}

RESIZE = {"align_corners": bind_scalar("alignCorners"), "half_pixel_centers": bind_scalar("halfPixelCenters")}
AXIS = {"axis": bind_scalar("axis")}
BLOCK = {"block": bind_scalar("blockSize")}
OVER_AXES = (0, AttributeTensor("axis"))
INT32_TYPE = 2
BIAS_TYPE = {
    "int32_bias": Option(("quantizedBiasType",), lambda kind: kind == INT32_TYPE, lambda on: (on * INT32_TYPE,))
}


def _has_int32_input(inputs: Tensors, outputs: Tensors) -> bool:
    return inputs[0].dtype == "int32"


def _has_float_input(inputs: Tensors, outputs: Tensors) -> bool:
    return inputs[0].dtype.kind == "f"


def _infer_joint_batch(inputs: Tensors, outputs: Tensors) -> dict:
    return {"joint_batch": inputs[0].shape[0] > 1}


def _infer_shape(inputs: Tensors, outputs: Tensors) -> dict:
    return {"shape": outputs[0].shape}


def _infer_multiples(inputs: Tensors, outputs: Tensors) -> dict:
    lengths = zip(inputs[0].shape, outputs[0].shape, strict=False)
    return {"multiples": tuple(output_length // max(input_length, 1) for input_length, output_length in lengths)}


BINDINGS = (
    # Unquantized integers. These rows come before the quantized ones of the same builtins.
    Binding("add_int32", "ADD", "AddOptions", ignored=("potScaleInt16",), when=_has_int32_input),
    Binding("sub_int32", "SUB", "SubOptions", ignored=("potScaleInt16",), when=_has_int32_input),
    Binding("mul_int32", "MUL", "MulOptions", when=_has_int32_input),
    Binding("div_int32", "DIV", "DivOptions", when=_has_int32_input),
    Binding("squared_difference_int32", "SQUARED_DIFFERENCE", when=_has_int32_input),
    Binding("shape", "SHAPE", "ShapeOptions", derived={"outType": lambda *_: INT32_TYPE}),
    Binding("broadcast_args", "BROADCAST_ARGS"),
    # Weighted
    Binding("conv_2d", "CONV_2D", "Conv2DOptions", CONVOLUTION | BIAS_TYPE, implied=_infer_joint_batch),
    Binding(
        "depthwise_conv_2d",
        "DEPTHWISE_CONV_2D",
        "DepthwiseConv2DOptions",
        CONVOLUTION,
        derived={"depthMultiplier": lambda inputs, outputs, _: outputs[0].shape[3] // inputs[0].shape[3]},
    ),
    Binding(
        "fully_connected",
        "FULLY_CONNECTED",
        "FullyConnectedOptions",
        ACTIVATION | BIAS_TYPE,
        implied=lambda inputs, outputs: {"keepdims": inputs[0].shape[:-1] == outputs[0].shape[:-1]},
        derived={"keepNumDims": lambda inputs, outputs, _: len(outputs[0].shape) != 2},
        ignored=("asymmetricQuantizeInputs",),
    ),
    Binding(
        "transpose_conv",
        "TRANSPOSE_CONV",
        "TransposeConvOptions",
        STRIDED,
        (AttributeTensor("output_shape", redundant=True), 1, 0, 2),
        implied=lambda inputs, outputs: {"output_shape": outputs[0].shape},
        ignored=("quantizedBiasType",),
    ),
    Binding(
        "batch_matmul",
        "BATCH_MATMUL",
        "BatchMatMulOptions",
        {"adj_x": bind_scalar("adjX"), "adj_y": bind_scalar("adjY")},
        ignored=("asymmetricQuantizeInputs",),
    ),
    # Recurrent. The LSTM's absent inputs are the peepholes, the projection and the layer normalization.
    Binding(
        "unidirectional_sequence_lstm",
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        "UnidirectionalSequenceLSTMOptions",
        {
            "cell_activation": bind_enum("fusedActivationFunction", {"tanh": 4}),
            "cell_clip": bind_scalar("cellClip"),
            "time_major": bind_scalar("timeMajor"),
        },
        (*range(9), None, None, None, *range(9, 13), None, None, 13, 14, None, None, None, None),
        ignored=("asymmetricQuantizeInputs", "projClip"),
    ),
    Binding(
        "svdf",
        "SVDF",
        "SVDFOptions",
        {"rank": bind_scalar("rank"), **ACTIVATION},
        ignored=("asymmetricQuantizeInputs",),
    ),
    # Pools
    Binding("average_pool_2d", "AVERAGE_POOL_2D", "Pool2DOptions", POOL),
    Binding("max_pool_2d", "MAX_POOL_2D", "Pool2DOptions", POOL),
    # Arithmetic
    Binding("add", "ADD", "AddOptions", ACTIVATION, derived={"potScaleInt16": lambda *_: False}),
    Binding("sub", "SUB", "SubOptions", ACTIVATION, derived={"potScaleInt16": lambda *_: False}),
    Binding("mul", "MUL", "MulOptions", ACTIVATION),
    Binding("div", "DIV", "DivOptions", ACTIVATION),
    Binding("add_n", "ADD_N"),
    Binding("squared_difference", "SQUARED_DIFFERENCE"),
    # Activations
    Binding("logistic", "LOGISTIC"),
    Binding("tanh", "TANH"),
    Binding("log_softmax", "LOG_SOFTMAX"),
    Binding("softmax", "SOFTMAX", "SoftmaxOptions", {"beta": bind_scalar("beta")}),
    Binding("relu", "RELU"),
    Binding("relu6", "RELU6"),
    Binding("leaky_relu", "LEAKY_RELU", "LeakyReluOptions", {"alpha": bind_scalar("alpha")}),
    Binding("prelu", "PRELU"),
    Binding("elu", "ELU"),
    Binding("hard_swish", "HARD_SWISH"),
    # Unary math
    Binding("abs", "ABS"),
    Binding("sqrt", "SQRT"),
    Binding("rsqrt", "RSQRT"),
    Binding("l2_normalization", "L2_NORMALIZATION", "L2NormOptions"),
    # Comparisons and logic
    Binding("maximum", "MAXIMUM"),
    Binding("minimum", "MINIMUM"),
    Binding("equal", "EQUAL"),
    Binding("not_equal", "NOT_EQUAL"),
    Binding("greater", "GREATER"),
    Binding("greater_equal", "GREATER_EQUAL"),
    Binding("less", "LESS"),
    Binding("less_equal", "LESS_EQUAL"),
    Binding("logical_and", "LOGICAL_AND"),
    Binding("logical_or", "LOGICAL_OR"),
    Binding("logical_not", "LOGICAL_NOT"),
    Binding("select", "SELECT_V2"),
    # Conversion
    Binding("cast", "CAST", implied=lambda inputs, outputs: {"dtype": outputs[0].dtype.name}),
    Binding("quantize", "QUANTIZE", when=_has_float_input),
    Binding("requantize", "QUANTIZE"),
    Binding("dequantize", "DEQUANTIZE"),
    Binding("square", "SQUARE"),
    Binding("neg", "NEG"),
    # Reductions
    Binding("mean", "MEAN", "ReducerOptions", REDUCER, OVER_AXES),
    Binding("sum", "SUM", "ReducerOptions", REDUCER, OVER_AXES),
    Binding("reduce_max", "REDUCE_MAX", "ReducerOptions", REDUCER, OVER_AXES),
    Binding("reduce_min", "REDUCE_MIN", "ReducerOptions", REDUCER, OVER_AXES),
    Binding("reduce_all", "REDUCE_ALL", "ReducerOptions", REDUCER, OVER_AXES),
    Binding("reduce_any", "REDUCE_ANY", "ReducerOptions", REDUCER, OVER_AXES),
    Binding("argmax", "ARG_MAX", "ArgMaxOptions", {}, OVER_AXES, derived={"outputType": lambda *_: INT32_TYPE}),
    Binding("argmin", "ARG_MIN", "ArgMinOptions", {}, OVER_AXES, derived={"outputType": lambda *_: INT32_TYPE}),
    Binding(
        "cumsum", "CUMSUM", "CumsumOptions", {name: bind_scalar(name) for name in ("exclusive", "reverse")}, OVER_AXES
    ),
    # Data movement
    Binding("reshape", "RESHAPE", inputs=(0, AttributeTensor("shape", redundant=True)), implied=_infer_shape),
    Binding("transpose", "TRANSPOSE", inputs=(0, AttributeTensor("permutation"))),
    Binding("squeeze", "SQUEEZE", "SqueezeOptions", {"axis": bind_vector("squeezeDims")}),
    Binding("expand_dims", "EXPAND_DIMS", inputs=OVER_AXES),
    Binding("reverse", "REVERSE_V2", inputs=(0, AttributeTensor("axis", ndmin=1))),
    Binding("broadcast_to", "BROADCAST_TO", inputs=(0, AttributeTensor("shape"))),
    Binding("tile", "TILE", inputs=(0, AttributeTensor("multiples", redundant=True)), implied=_infer_multiples),
    Binding("fill", "FILL", inputs=(AttributeTensor("shape"), 0)),
    Binding("zeros_like", "ZEROS_LIKE"),
    Binding("pad", "PAD", inputs=(0, AttributeTensor("margins"))),
    Binding("padv2", "PADV2", inputs=(0, AttributeTensor("margins"), 1)),
    Binding(
        "mirror_pad",
        "MIRROR_PAD",
        "MirrorPadOptions",
        {"mode": bind_enum("mode", {"reflect": 0, "symmetric": 1})},
        (0, AttributeTensor("margins")),
    ),
    Binding("space_to_depth", "SPACE_TO_DEPTH", "SpaceToDepthOptions", BLOCK),
    Binding("depth_to_space", "DEPTH_TO_SPACE", "DepthToSpaceOptions", BLOCK),
    Binding("space_to_batch_nd", "SPACE_TO_BATCH_ND", inputs=(0, AttributeTensor("block"), AttributeTensor("margins"))),
    Binding("batch_to_space_nd", "BATCH_TO_SPACE_ND", inputs=(0, AttributeTensor("block"), AttributeTensor("crops"))),
    Binding("resize_bilinear", "RESIZE_BILINEAR", "ResizeBilinearOptions", RESIZE, (0, AttributeTensor("size"))),
    Binding(
        "resize_nearest_neighbor",
        "RESIZE_NEAREST_NEIGHBOR",
        "ResizeNearestNeighborOptions",
        RESIZE,
        (0, AttributeTensor("size")),
    ),
    # Joining and splitting
    Binding("concatenate", "CONCATENATION", "ConcatenationOptions", AXIS),
    Binding("pack", "PACK", "PackOptions", AXIS, derived={"valuesCount": lambda inputs, *_: len(inputs)}),
    Binding("unpack", "UNPACK", "UnpackOptions", AXIS, derived={"num": lambda inputs, outputs, _: len(outputs)}),
    Binding("split", "SPLIT", "SplitOptions", {"count": bind_scalar("numSplits")}, (AttributeTensor("axis"), 0)),
    Binding(
        "split_v",
        "SPLIT_V",
        "SplitVOptions",
        inputs=(0, AttributeTensor("sizes"), AttributeTensor("axis")),
        derived={"numSplits": lambda inputs, outputs, _: len(outputs)},
    ),
    # Slices and indices
    Binding(
        "slice",
        "SLICE",
        inputs=(0, AttributeTensor("begin"), AttributeTensor("size")),
        when=lambda inputs, outputs: inputs[1].constant and inputs[2].constant,
    ),
    Binding(
        "dynamic_slice",
        "SLICE",
        inputs=(0, 1, AttributeTensor("size", redundant=True)),
        implied=lambda inputs, outputs: {"size": outputs[0].shape},
    ),
    Binding(
        "strided_slice",
        "STRIDED_SLICE",
        "StridedSliceOptions",
        {
            "begin_mask": bind_scalar("beginMask"),
            "end_mask": bind_scalar("endMask"),
            "shrink_axis_mask": bind_scalar("shrinkAxisMask"),
        },
        (0, AttributeTensor("begin"), AttributeTensor("end"), AttributeTensor("strides")),
    ),
    Binding("dynamic_update_slice", "DYNAMIC_UPDATE_SLICE"),
    Binding("gather", "GATHER", "GatherOptions", {**AXIS, "batch_dims": bind_scalar("batchDims")}),
    Binding("gather_nd", "GATHER_ND"),
    Binding("scatter_nd", "SCATTER_ND", inputs=(0, 1, AttributeTensor("shape", redundant=True)), implied=_infer_shape),
    Binding("embedding_lookup", "EMBEDDING_LOOKUP"),
    # State
    Binding("read_variable", "READ_VARIABLE"),
    Binding("assign_variable", "ASSIGN_VARIABLE"),
)

FLOAT_BINDINGS = (
    *BINDINGS,
    Binding("gelu", "GELU", "GeluOptions", ignored=("approximate",)),
    Binding("reduce_prod", "REDUCE_PROD", "ReducerOptions", REDUCER, OVER_AXES),
    *(Binding(name.lower(), name) for name in ("RELU_0_TO_1", "RELU_N1_TO_1", "EXP", "LOG", "SIN", "COS", "POW")),
)
"""The rows for a float model. The extra operators are decomposed or matched as activations during quantization."""
