"""A layer's exported arguments, given to its kernel, give the layer's output."""

import inspect
import re

import numpy as np
import pytest

from heliajax import Target, kernels
from heliajax.graph.parameters import derive_layer_parameters
from heliajax.runtime.layerwise import Layerwise
from heliajax.tools.golden.calls import GATES, build_kernel_call
from heliajax.tools.golden.kernel import Kernel
from heliajax.tools.golden.layouts import generate_case_headers
from tests.support.differential import add_recipe_input
from tests.support.graphs import Builder
from tests.support.recipes import RECIPES

# For each operator, its kernel and some of the names that CMSIS-NN's unit test of that kernel uses.
CASES = {
    "depthwise_conv_2d": (
        "depthwise_conv_wrapper_s{w}",
        "weights biases output_mult output_ref CH_MULT PAD_X DILATION_Y",
    ),
    "transpose_conv": ("transpose_conv_wrapper_s8", "input output_shift PAD_Y_WITH_OFFSET OUTPUT_W IN_CH"),
    "fully_connected": ("fully_connected_s{w}", "weights ACCUMULATION_DEPTH FILTER_OFFSET INPUT_BATCHES"),
    "add": ("elementwise_add_s8", "input1 input2 LEFT_SHIFT INPUT1_MULT INPUT2_SHIFT INPUT2_OFFSET OUTPUT_MULT"),
    "mul": ("elementwise_mul_s8", "input1 OUTPUT_MULT OUTPUT_SHIFT OUT_ACTIVATION_MAX DST_SIZE"),
    "average_pool_2d": ("avgpool_s8", "input_tensor output FILTER_W PADDING_H ACTIVATION_MIN OUTPUT_C"),
    "softmax": ("softmax_s8{wide}", "input NUM_ROWS ROW_SIZE INPUT_MULT INPUT_LEFT_SHIFT DIFF_MIN"),
    "batch_matmul": ("batch_matmul_s8", "lhs_input_tensor rhs_transposed_tensor RHS_OFFSET OUTPUT_MULTIPLIER LHS_ROWS"),
    "svdf": ("svdf{state}_s8", "input_sequence weights_time state MULTIPLIER_IN SHIFT_2 RANK IN_ACTIVATION_MIN"),
    "unidirectional_sequence_lstm": (
        "lstm_unidirectional_s8",
        "forget_gate_bias cell_gate_hidden_weights CELL_CLIP CELL_SCALE_POWER INPUT_GATE_HIDDEN_SHIFT TIME_STEPS",
    ),
}


def list_c_names(call):
    return set(re.findall(r"(?i)\bp_(\w+)", b"".join(generate_case_headers("p", "", call).values()).decode()))


@pytest.mark.parametrize("op", CASES)
def test_kernel_called_with_exported_arguments_gives_layer_output(op):
    builder = Builder(3)
    RECIPES[op](builder, add_recipe_input(builder, op, "int8"))
    graph = builder.build_graph()
    steps = Layerwise(graph, 1).run_layers(Target(), [x[:1] for x in builder.samples])
    node, read, written = next(step for step in steps if step[0].op == op)
    outputs = [y[0] for y in written.values()]
    call = build_kernel_call(
        graph, node, derive_layer_parameters(graph, node, Target()), {i: x[0] for i, x in read.items()}, outputs
    )
    arguments, (pattern, expected_names) = dict(call.arguments), CASES[op]
    assert list_c_names(call) >= set(expected_names.split())

    is_packed = "filter" in arguments and arguments["filter"].ndim == 1
    state = "_state_s16" * ("state" in arguments and arguments["state"].dtype == np.int16)
    kernel = getattr(
        kernels, pattern.format(w=4 if is_packed else 8, wide="_s16" * (outputs[0].itemsize == 2), state=state)
    )
    for gate in GATES if "lstm" in op else ():
        parts = {
            key.removeprefix(f"{gate}_gate_"): x for key, x in arguments.items() if key.startswith(f"{gate}_gate_")
        }
        arguments[f"{gate}_gate"] = kernels.LstmGate(**parts, activation="TANH" if gate == "cell" else "SIGMOID")
    if op == "fully_connected":
        arguments["input"] = arguments["input"].reshape(-1, arguments["filter_shape"][1])
    standalone_kernel = Kernel(
        kernel, {key: x for key, x in arguments.items() if key in inspect.signature(kernel).parameters}
    )
    [(node, read, written)] = standalone_kernel.run_layers(Target(), standalone_kernel.provided_inputs)
    results = [y[0] for y in written.values()]
    assert [y.ravel().tolist() for y in results] == [y.ravel().tolist() for y in outputs]
    assert list_c_names(standalone_kernel.describe_call(node, {i: x[0] for i, x in read.items()}, results)) >= set(
        expected_names.split()
    )
