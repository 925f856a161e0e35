"""Describes a layer as a call of its kernel, with the argument names of `heliajax.kernels`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.parameters import Parameters
from heliajax.kernels.softmax import EXP_LUT, ONE_BY_ONE_LUT
from heliajax.ops import OPERATORS
from heliajax.ops.lstm import GATES as GATES
from heliajax.quant import pack_int4

type Arguments = dict[str, Any]

# Attributes that reach a kernel in another form, such as activation limits or a transposed operand.
_TRANSLATED_ATTRIBUTES = ("out", "activation", "size", "adj_x", "adj_y", "cell_activation")


class Call(NamedTuple):
    """One run of a kernel. `kind` selects its entry in the table of layouts, if it has one."""

    kind: str
    arguments: Arguments
    outputs: Sequence[np.ndarray]


class _KernelCallInputs(NamedTuple):
    """A layer and its data. `values` has the contents of each of `tensors`, with int4 packed, or `None` if absent."""

    tensors: list[Any]
    values: list[Any]
    output: Tensor
    attributes: Mapping[str, Any]
    parameters: Parameters

    def name_operands(self, *names: str) -> Arguments:
        """Returns the first operands under `names`. An omitted last operand is `None`."""
        return dict(zip(names, [*self.values, None], strict=False))

    def name_multipliers(self, prefixes: Mapping[str, str] | None = None) -> Arguments:
        """Returns each multiplier and shift, prefixed with its own name unless `prefixes` gives another prefix."""
        arguments = {}
        for name, (multiplier, shift) in self.parameters.multipliers.items():
            prefix = (prefixes or {}).get(name, f"{name}_")
            arguments[f"{prefix}multiplier"] = multiplier
            arguments[f"{prefix}shift"] = shift
        return arguments

    def name_offsets(self, *names: str) -> Arguments:
        """Returns the offsets of the first operands under `names`, and the output's offset."""
        pairs = zip(names, self.tensors, strict=False)
        offsets = {f"{name}_offset": -np.ravel(tensor.zero_point)[0] for name, tensor in pairs}
        return offsets | {"output_offset": self.output.zero_point}


def _describe_weighted(layer: _KernelCallInputs) -> Arguments:
    return {
        **layer.name_operands("input", "filter", "bias"),
        "filter_shape": layer.tensors[1].shape,
        **layer.name_multipliers({"output": ""}),
        **layer.name_offsets("input", "filter"),
    }


def _describe_elementwise(layer: _KernelCallInputs) -> Arguments:
    return {
        **layer.name_operands("input_1", "input_2"),
        **layer.name_multipliers({"output": ""}),
        **layer.name_offsets("input_1", "input_2"),
    }


def _describe_pool(layer: _KernelCallInputs) -> Arguments:
    return layer.name_operands("input") | {"filter_shape": layer.attributes["size"]}


def _describe_softmax(layer: _KernelCallInputs) -> Arguments:
    arguments = layer.name_operands("input") | layer.name_multipliers({"input": ""})
    if layer.tensors[0].dtype == np.int16:
        arguments |= {"exp_lut": EXP_LUT, "one_by_one_lut": ONE_BY_ONE_LUT}
    return arguments


def _describe_batch_matmul(layer: _KernelCallInputs) -> Arguments:
    a, b = layer.values
    return {
        "input_lhs": a.swapaxes(-1, -2) if layer.attributes["adj_x"] else a,
        "input_rhs": b if layer.attributes["adj_y"] else b.swapaxes(-1, -2),
        **layer.name_multipliers({"output": ""}),
        **layer.name_offsets("input", "filter"),
    }


def _describe_svdf(layer: _KernelCallInputs) -> Arguments:
    operands = layer.name_operands("input", "weights_feature", "weights_time", "bias", "state")
    state = operands["state"]
    state_range = np.iinfo(state.dtype)
    return {
        **operands,
        **layer.name_multipliers(),
        "state": state.reshape(len(state), *operands["weights_time"].shape),
        # This kernel subtracts its input offset.
        "input_offset": layer.tensors[0].zero_point,
        "output_offset": layer.output.zero_point,
        "input_activation_min": state_range.min,
        "input_activation_max": state_range.max,
        "output_activation_min": -128,
        "output_activation_max": 127,
    }


def _describe_lstm(layer: _KernelCallInputs) -> Arguments:
    parts = ("input_weights", "hidden_weights", "input_bias")
    gate_operands = [f"{gate}_gate_{part}" for part in parts for gate in GATES]
    return {
        **layer.name_operands("input", *gate_operands, "hidden_state", "cell_state"),
        **layer.name_multipliers(),
        **layer.name_offsets("input"),
        "output_offset": layer.tensors[-2].zero_point,
    }


def _describe_generic(layer: _KernelCallInputs) -> Arguments:
    """Describes an operator that the device library has no unit test for. Operands and multipliers are numbered."""
    operand_count = len(layer.values)
    names = ["input"] if operand_count == 1 else [f"input_{index + 1}" for index in range(operand_count)]
    stages = layer.parameters.multipliers
    prefixes = {name: f"step{number}_" if len(stages) > 1 else "" for number, name in enumerate(stages, 1)}
    arguments = layer.name_operands(*names) | layer.name_multipliers(prefixes)
    for name, tensor in zip(names, layer.tensors, strict=True):
        if tensor and tensor.grid:
            arguments |= {f"{name}_offset": -tensor.zero_point, f"{name}_scale": tensor.scale}
    if layer.output.grid:
        arguments |= {"output_offset": layer.output.zero_point, "output_scale": layer.output.scale}
    return arguments


# The operators that the device library has unit tests for: the kind of call, and its arguments.
_UNIT_TEST_CALLS: dict[str, tuple[str, Callable[[_KernelCallInputs], Arguments]]] = {
    "conv_2d": ("convolve", _describe_weighted),
    "depthwise_conv_2d": ("depthwise_conv", _describe_weighted),
    "transpose_conv": ("transpose_conv", _describe_weighted),
    "fully_connected": ("fully_connected", _describe_weighted),
    "add": ("elementwise", _describe_elementwise),
    "sub": ("elementwise", _describe_elementwise),
    "squared_difference": ("elementwise", _describe_elementwise),
    "mul": ("elementwise", _describe_elementwise),
    "average_pool_2d": ("pool", _describe_pool),
    "max_pool_2d": ("pool", _describe_pool),
    "softmax": ("softmax", _describe_softmax),
    "batch_matmul": ("batch_matmul", _describe_batch_matmul),
    "svdf": ("svdf", _describe_svdf),
    "unidirectional_sequence_lstm": ("lstm_unidirectional", _describe_lstm),
}


def build_kernel_call(
    graph: Graph, node: Node, parameters: Parameters, inputs: Mapping[int, Any], outputs: Sequence[np.ndarray]
) -> Call:
    """Returns the kernel call of a layer that read `inputs`, by tensor index, and wrote `outputs`."""

    def get_contents(index: int) -> np.ndarray:
        tensor = graph.tensors[index]
        contents = inputs.get(index, tensor.data)
        return np.asarray(pack_int4(contents)) if tensor.grid and tensor.grid.bits == 4 else contents

    defaults = OPERATORS[node.op].attribute_defaults
    attributes = {name: node.attributes.get(name, default) for name, default in defaults.items()}
    values = [None if index is None else get_contents(index) for index in node.inputs]
    # ASSIGN_VARIABLE has no outputs: it writes its first operand.
    output_index = (node.outputs or node.inputs)[0]
    assert output_index is not None
    layer = _KernelCallInputs(graph.get_operands(node), values, graph.tensors[output_index], attributes, parameters)

    kind, describe_layer = _UNIT_TEST_CALLS.get(node.op, (node.op, _describe_generic))
    arguments = {
        name: value
        for name, value in attributes.items()
        if name not in _TRANSLATED_ATTRIBUTES and (name in node.attributes or node.op in _UNIT_TEST_CALLS)
    }
    arguments |= describe_layer(layer)
    if parameters.limits:
        arguments["activation_min"], arguments["activation_max"] = parameters.limits
    arguments |= parameters.constants
    return Call(kind, arguments, outputs)
