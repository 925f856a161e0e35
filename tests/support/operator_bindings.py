"""Binds the reference vectors of the operators and of the LSTM support functions to the public kernels.

A binding takes a case and a target and returns the results by key suffix. The keys of a case are
the kernels' argument names.
"""

import inspect

from heliajax import kernels

GATES = ("forget_gate", "input_gate", "cell_gate", "output_gate")
ACTIVATIONS = ("SIGMOID", "TANH")
GATE_FIELD_BY_KEY = {
    "bias": "input_bias",
    "input_effective_bias": "input_bias",
    "hidden_effective_bias": "hidden_bias",
    **{key: key for key in ("input_weights", "input_multiplier", "input_shift")},
    **{key: key for key in ("hidden_weights", "hidden_multiplier", "hidden_shift")},
}


def bind_kernel(kernel, prepare=dict, suffixes=("",), unused_keys=()):
    """Returns a binding. `prepare` converts a case to arguments, and `suffixes` names the kernel's results."""

    def call_kernel(case, target):
        arguments = {name: value for name, value in prepare(case).items() if name not in unused_keys}
        if "target" in inspect.signature(kernel).parameters:
            arguments["target"] = target
        results = kernel(**arguments)
        return dict(zip(suffixes, results if len(suffixes) > 1 else [results], strict=True))

    return call_kernel


def pop_gate(case, prefix=""):
    """Removes the keys of one gate from `case`, and returns them as an `LstmGate`."""
    fields = {field: case.pop(prefix + key) for key, field in GATE_FIELD_BY_KEY.items() if prefix + key in case}
    return kernels.LstmGate(**fields, activation=ACTIVATIONS[case.pop(prefix + "activation_type")])


def group_gate_arguments(case):
    case = dict(case)
    return {"gate": pop_gate(case)} | case


def group_lstm_arguments(case):
    case = dict(case)
    return {name: pop_gate(case, name + "_") for name in GATES} | case


DIRECT_KERNELS = """
    avgpool_s8 avgpool_s16 max_pool_s8 max_pool_s16 batch_matmul_s8 batch_matmul_s16 convolve_wrapper_s4
    convolve_wrapper_s8 convolve_wrapper_s16 elementwise_add_s8 elementwise_add_s16 elementwise_mul_s8
    elementwise_mul_s16 fully_connected_s4 fully_connected_s8 fully_connected_per_channel_s8 fully_connected_s16
    maximum_s8 minimum_s8 pad_s8 relu6_s8 softmax_s8 softmax_u8 softmax_s8_s16 softmax_s16
"""

BINDINGS = {f"arm_{name}": bind_kernel(getattr(kernels, name)) for name in DIRECT_KERNELS.split()}
for name in ("depthwise_conv_wrapper_s4", "depthwise_conv_wrapper_s8", "depthwise_conv_wrapper_s16"):
    BINDINGS[f"arm_{name}"] = bind_kernel(getattr(kernels, name), unused_keys=["ch_mult"])
for name in ("svdf_s8", "svdf_state_s16_s8"):
    BINDINGS[f"arm_{name}"] = bind_kernel(getattr(kernels, name), suffixes=("", "_state"))
for name in ("lstm_unidirectional_s8", "lstm_unidirectional_s16"):
    BINDINGS[f"arm_{name}"] = bind_kernel(
        getattr(kernels, name), group_lstm_arguments, ("", "_hidden_state", "_cell_state")
    )
for name in ("lstm_step_s8", "lstm_step_s16"):
    BINDINGS[f"arm_nn_{name}"] = bind_kernel(getattr(kernels, name), group_lstm_arguments, ("", "_cell_state"))
for name in ("lstm_calculate_gate_s8_s16", "lstm_calculate_gate_s16"):
    BINDINGS[f"arm_nn_{name}"] = bind_kernel(getattr(kernels, name), group_gate_arguments)
BINDINGS["arm_transpose_conv_wrapper_s8"] = bind_kernel(
    kernels.transpose_conv_wrapper_s8, unused_keys=["padding_offsets", "dilation"]
)
BINDINGS["arm_nn_activation_s16"] = bind_kernel(
    kernels.activation_s16, lambda case: case | {"type": ACTIVATIONS[case["type"]]}
)
