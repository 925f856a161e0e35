"""Formats a kernel call as C headers, with the names that CMSIS-NN's unit tests use for that kernel."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from heliajax.formats import c_source
from heliajax.kernels.window import Window
from heliajax.tools.golden.calls import GATES, Arguments, Call

_DEFAULT_C_NAMES = {
    "filter": "weights",
    "bias": "biases",
    "multiplier": "output_mult",
    "shift": "output_shift",
    "activation_min": "out_activation_min",
    "activation_max": "out_activation_max",
    "output": "output_ref",
}
# Kernels with a layout get one macro for each axis in place of these arguments.
_GEOMETRY_ARGUMENTS = ("stride", "dilation", "padding", "filter_shape", "output_shape")


def _name_values(names: str, values: Sequence[int]) -> dict[str, int]:
    """Pairs space-separated `names` with `values`."""
    return dict(zip(names.split(), values, strict=True))


def _get_offsets(arguments: Arguments, *operand_names: str) -> Arguments:
    return {f"{name}_offset": arguments.get(f"{name}_offset", 0) for name in operand_names}


def _get_filter_shape(arguments: Arguments) -> tuple[int, ...]:
    return arguments.get("filter_shape") or arguments["filter"].shape


def _broadcast_to_channels(arguments: Arguments, output: np.ndarray) -> Arguments:
    """Returns the multiplier and shift of each output channel."""
    channel_count = output.shape[-1]
    return {
        key: np.broadcast_to(np.asarray(arguments[key], np.int32), channel_count) for key in ("multiplier", "shift")
    }


def _derive_convolution_fields(
    arguments: Arguments, output: np.ndarray, window_input_shape: tuple[int, ...] | None = None
) -> Arguments:
    input = arguments["input"]
    filter_shape = _get_filter_shape(arguments)
    filter_size = filter_shape[1:3]
    window = Window.of(
        window_input_shape or input.shape,
        filter_size,
        arguments["stride"],
        arguments.get("dilation", (1, 1)),
        arguments["padding"],
        window_input_shape or output.shape,
    )
    return {
        **_get_offsets(arguments, "input", "output"),
        **_name_values("input_batches input_h input_w in_ch", input.shape),
        **_name_values("output_h output_w out_ch", output.shape[1:]),
        **_name_values("filter_y filter_x", filter_size),
        **_name_values("stride_y stride_x", window.stride),
        **_name_values("dilation_y dilation_x", window.dilation),
        **_name_values("pad_y pad_x", window.padding),
        "filter_ch": filter_shape[3],
        "input_size": input[0].size,
        **_broadcast_to_channels(arguments, output),
    }


def _derive_depthwise_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    depth_multiplier = output.shape[3] // arguments["input"].shape[3]
    return _derive_convolution_fields(arguments, output) | {"ch_mult": depth_multiplier}


def _derive_transpose_conv_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    # The padding is that of the convolution from the output back to the input.
    fields = _derive_convolution_fields(arguments, output, window_input_shape=output.shape)
    for axis, dimension in (("y", "h"), ("x", "w")):
        uncropped_size = (fields[f"input_{dimension}"] - 1) * fields[f"stride_{axis}"] + fields[f"filter_{axis}"]
        trailing_padding = uncropped_size - fields[f"output_{dimension}"] - fields[f"pad_{axis}"]
        fields[f"pad_{axis}_with_offset"] = max(trailing_padding, 0)
    return fields


def _derive_fully_connected_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    output_channels, depth = _get_filter_shape(arguments)
    fields = _get_offsets(arguments, "input", "filter", "output") | {
        "input_batches": arguments["input"].size // depth,
        "input_h": 1,
        "input_w": 1,
        "in_ch": depth,
        "out_ch": output_channels,
        "input_size": depth,
        "accumulation_depth": depth,
    }
    if np.size(arguments["multiplier"]) == 1:
        fields["output_multiplier"] = np.ravel(arguments["multiplier"])[0]
        fields["per_tensor_shift"] = np.ravel(arguments["shift"])[0]
    return fields | _broadcast_to_channels(arguments, output)


def _derive_pool_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    input_shape = arguments["input"].shape
    window = Window.of(
        input_shape, arguments["filter_shape"], arguments["stride"], (1, 1), arguments["padding"], output.shape
    )
    return {
        "batch_size": input_shape[0],
        **_name_values("input_n input_h input_w input_c", input_shape),
        **_name_values("output_h output_w output_c", output.shape[1:]),
        **_name_values("filter_h filter_w", window.size),
        **_name_values("stride_h stride_w", window.stride),
        **_name_values("padding_h padding_w", window.padding),
    }


def _derive_elementwise_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    # The library's kernels do not broadcast, so both operands are exported in the output's shape.
    shape = np.broadcast_shapes(np.shape(arguments["input_1"]), np.shape(arguments["input_2"]))
    operands = {key: np.broadcast_to(arguments[key], shape or (1,)) for key in ("input_1", "input_2")}
    return _get_offsets(arguments, "input_1", "input_2", "output") | operands


def _derive_softmax_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    return {"num_rows": math.prod(output.shape[:-1]), "row_size": output.shape[-1]}


def _derive_batch_matmul_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    lhs = arguments["input_lhs"]
    rhs = arguments["input_rhs"].swapaxes(-1, -2)
    fields = _get_offsets(arguments, "input", "filter", "output")
    for name, operand in {"lhs": lhs, "rhs": rhs, "output": output}.items():
        padded_shape: list[int] = [1, 1, *operand.shape]
        fields[f"{name}_batch"] = math.prod(padded_shape[:-3])
        fields |= _name_values(f"{name}_height {name}_rows {name}_cols", padded_shape[-3:])
    return fields | {"adj_x": 0, "adj_y": 0, "lhs_transposed_tensor": lhs.swapaxes(-1, -2), "rhs_input_tensor": rhs}


def _derive_svdf_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    return {
        **_name_values("input_batches input_size", arguments["input"].shape),
        **_name_values("feature_batches time_batches", arguments["weights_time"].shape),
    }


def _derive_lstm_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    leading_axes = "time_steps batch_size" if arguments["time_major"] else "batch_size time_steps"
    return _name_values(f"{leading_axes} input_size", arguments["input"].shape) | {"hidden_size": output.shape[-1]}


def _derive_shape_fields(arguments: Arguments, output: np.ndarray) -> Arguments:
    """Returns the shape of every array, for a kernel that has no layout."""
    values = {**arguments, "output": output}
    return {f"{key}_dims": value.shape for key, value in values.items() if _is_array(value)}


class _Layout(NamedTuple):
    """The naming conventions of one of CMSIS-NN's unit tests.

    Attributes:
        derive_fields: Returns the additional macros and arrays, from the arguments and the first output.
        c_names: The names that differ from `_DEFAULT_C_NAMES`.
        header_suffix: What follows an array's name in the name of its header.
    """

    derive_fields: Callable[[Arguments, np.ndarray], Arguments]
    c_names: Mapping[str, str] = {}
    header_suffix: str = "_data"


_UNPREFIXED_OUTPUT_NAMES = {"output": "output", "activation_min": "activation_min", "activation_max": "activation_max"}

LAYOUTS = {
    "depthwise_conv": _Layout(_derive_depthwise_fields),
    "transpose_conv": _Layout(_derive_transpose_conv_fields),
    "convolve": _Layout(_derive_convolution_fields),
    "fully_connected": _Layout(_derive_fully_connected_fields, {"per_tensor_shift": "output_shift"}),
    "elementwise": _Layout(
        _derive_elementwise_fields, {"input_1_multiplier": "input1_mult", "input_2_multiplier": "input2_mult"}
    ),
    "pool": _Layout(_derive_pool_fields, {"input": "input_tensor", **_UNPREFIXED_OUTPUT_NAMES}, header_suffix=""),
    "softmax": _Layout(_derive_softmax_fields, {"multiplier": "input_mult", "shift": "input_left_shift"}),
    "batch_matmul": _Layout(
        _derive_batch_matmul_fields,
        {
            "input_lhs": "lhs_input_tensor",
            "input_rhs": "rhs_transposed_tensor",
            "input_offset": "lhs_offset",
            "filter_offset": "rhs_offset",
            "multiplier": "output_multiplier",
            **_UNPREFIXED_OUTPUT_NAMES,
        },
        header_suffix="",
    ),
    "svdf": _Layout(
        _derive_svdf_fields,
        {
            "input": "input_sequence",
            "input_multiplier": "multiplier_in",
            "output_multiplier": "multiplier_out",
            "input_shift": "shift_1",
            "output_shift": "shift_2",
            "input_activation_min": "in_activation_min",
            "input_activation_max": "in_activation_max",
            "output_activation_min": "out_activation_min",
            "output_activation_max": "out_activation_max",
        },
    ),
    "lstm_unidirectional": _Layout(
        _derive_lstm_fields,
        {
            "input": "input_tensor",
            "output": "output",
            "input_offset": "input_zero_point",
            "output_offset": "output_zero_point",
            **{f"{gate}_gate_input_bias": f"{gate}_gate_bias" for gate in GATES},
        },
        header_suffix="",
    ),
}
"""The layout of each kind of kernel. A key is the part of a kernel's name that identifies its kind."""


def generate_case_headers(prefix: str, title: str, call: Call) -> dict[str, bytes]:
    """Returns, by file name, `config_data.h`, a header for each array, and `test_data.h`, which includes them all."""
    layout = LAYOUTS.get(call.kind, _Layout(_derive_shape_fields))
    headers = {"config_data": [c_source.format_comment(title)]}
    for key, value in _collect_fields(call, layout).items():
        name = layout.c_names.get(key) or _DEFAULT_C_NAMES.get(key) or re.sub(r"^input_(\d)", r"input\1", key)
        symbol = f"{prefix}_{name}"
        if _is_array(value):
            headers[name + layout.header_suffix] = [c_source.format_array(symbol, value)]
        elif key == "bias" and value is None:
            is_int64_bias = call.outputs[0].dtype == np.int16 and not call.arguments.get("is_int32_bias")
            bias_type = "int64_t" if is_int64_bias else "int32_t"
            headers[name + layout.header_suffix] = [f"const {bias_type} *const {symbol} = NULL;"]
        elif macro := _format_field_macro(symbol, value):
            headers["config_data"].append(macro)
    headers["test_data"] = [f'#include "{name}.h"' for name in sorted(headers)]
    return {f"{name}.h": c_source.encode_header(f"{prefix}_{name}_included", lines) for name, lines in headers.items()}


def _collect_fields(call: Call, layout: _Layout) -> Arguments:
    """Returns every value to export: the arguments, the layout's derived fields and the outputs."""
    first_output, *other_outputs = call.outputs
    omitted_keys = _GEOMETRY_ARGUMENTS if call.kind in LAYOUTS else ()
    fields = {key: value for key, value in call.arguments.items() if key not in omitted_keys}
    fields |= layout.derive_fields(call.arguments, first_output)
    fields["dst_size"] = first_output.size
    fields["output"] = np.atleast_1d(first_output)
    for number, output in enumerate(other_outputs, start=2):
        fields[f"output{number}_ref"] = np.atleast_1d(output)
    return fields


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


def _format_field_macro(symbol: str, value: Any) -> str | None:
    """Returns the macro for a sequence, string or number, or `None` for a value that C cannot represent."""
    if isinstance(value, tuple | list):
        literals = c_source.format_literals(value) or ["0"]
        return c_source.format_macro(symbol, "{" + ", ".join(literals) + "}")
    if isinstance(value, str):
        return c_source.format_macro(symbol, re.sub(r"\W", "_", value.upper(), flags=re.ASCII))
    if np.asarray(value).dtype.kind in "iubf":
        return c_source.format_macro(symbol, value)
    return None
