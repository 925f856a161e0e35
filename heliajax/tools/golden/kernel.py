"""Wraps a single kernel as a graph of one layer, so that it is searched and exported like a model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.graph import Graph, Node, Tensor
from heliajax.quant import Target
from heliajax.quant.argument_checks import make_hashable
from heliajax.quant.array_types import Array
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.quant.tracing import enable_x64
from heliajax.runtime.layerwise import Layerwise
from heliajax.tools.golden.calls import Call
from heliajax.tools.golden.layouts import LAYOUTS

_SECOND_INPUT_NAMES = ("input_2", "input_rhs")

# Support functions share parts of their names with the operators' kernels, but lack these arguments.
_WEIGHTED_ARGUMENTS = {"input", "filter", "multiplier", "shift"}
_CONVOLUTION_ARGUMENTS = _WEIGHTED_ARGUMENTS | {"stride", "padding"}
_REQUIRED_ARGUMENTS_BY_LAYOUT = {
    "convolve": _CONVOLUTION_ARGUMENTS,
    "depthwise_conv": _CONVOLUTION_ARGUMENTS,
    "transpose_conv": _CONVOLUTION_ARGUMENTS,
    "fully_connected": _WEIGHTED_ARGUMENTS,
    "elementwise": {"input_1", "input_2"},
    "pool": {"input", "filter_shape"},
    "svdf": {"input", "weights_time"},
}


class Kernel(Layerwise):
    """A function of `heliajax.kernels` or `heliajax.quant`, with its arguments.

    Attributes:
        target: The `target` argument, or the default target.
        provided_inputs: One sample of each input, `(1, *shape)`, or `None` if the inputs are to be generated.
        limits: The range that the layer clamps its output to, if the output is an integer.
    """

    @enable_x64
    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        positional_arguments: tuple[Any, ...] = ()
        if isinstance(function, functools.partial):
            positional_arguments = function.args
            arguments = {**function.keywords, **arguments}
            function = function.func
        name = _get_function_name(function)
        self._function = function
        self._arguments = _bind_arguments(function, positional_arguments, arguments)
        self.target = self._arguments.get("target", DEFAULT_TARGET)

        generated_keys = [key for key, value in self._arguments.items() if isinstance(value, jax.ShapeDtypeStruct)]
        default_keys = [key for index, key in enumerate(self._arguments) if index == 0 or key in _SECOND_INPUT_NAMES]
        self._input_keys = generated_keys or default_keys
        inputs = [self._arguments[key] for key in self._input_keys]
        for key, value in zip(self._input_keys, inputs, strict=True):
            require(
                hasattr(value, "dtype"), f"{name}: {key} must be an array, or a jax.ShapeDtypeStruct to generate it"
            )

        if generated_keys:
            self.provided_inputs = None
            outputs = jax.eval_shape(lambda operands: self._call_function(operands, self.target), inputs)
            super().__init__(_build_graph(name, inputs, outputs))
        else:
            self.provided_inputs = [np.asarray(value)[None] for value in inputs]
            # An eager call checks the values against the kernel's ranges, which tracing cannot do.
            outputs = self._call_function(inputs, self.target)
            super().__init__(_build_graph(name, inputs, outputs), 1)

        self.limits: dict[Node, tuple[int, int]] = {}
        if outputs[0].dtype.kind in "iu":
            type_range = np.iinfo(outputs[0].dtype)
            minimum = self._arguments.get("activation_min", type_range.min)
            maximum = self._arguments.get("activation_max", type_range.max)
            self.limits[self.graph.nodes[0]] = int(minimum), int(maximum)

    def list_results(self, node: Node) -> list[int]:
        """Returns the tensor indices of the kernel's results."""
        return list(node.outputs)

    def evaluate_node(self, node: Node, operands: Sequence[Any], target: Target) -> Sequence[Array]:
        """Runs the kernel on one sample."""
        return self._call_function(operands, target)

    def describe_call(self, node: Node, operands: Mapping[int, np.ndarray], results: Sequence[np.ndarray]) -> Call:
        """Returns the call on one sample, with each argument in the type that the kernel takes."""
        inputs = {key: np.atleast_1d(operands[index]) for index, key in enumerate(self._input_keys)}
        arguments = self._arguments | inputs
        array_specs = getattr(self._function, "argument_specs", {})
        for key, value in arguments.items():
            if key in array_specs and value is not None:
                arguments[key] = array_specs[key].check_argument(key, value)
            elif array_specs or not hasattr(value, "dtype"):
                arguments[key] = make_hashable(value)
        arguments.pop("target", None)
        if arguments.get("is_int32_bias") and arguments["bias"] is not None:
            arguments["bias"] = arguments["bias"].astype(np.int32)
        return Call(_select_layout(node.op, arguments), dict(_flatten_arguments(arguments)), results)

    def _call_function(self, operands: Sequence[Array], target: Target) -> list[Array]:
        arguments = self._arguments | dict(zip(self._input_keys, operands, strict=True))
        if "target" in arguments:
            arguments["target"] = target
        return jax.tree.leaves(self._function(**arguments))


def _get_function_name(function: Callable[..., Any]) -> str:
    """Returns the function's name if it is a valid C identifier, or else `kernel`."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name.isascii() else "kernel"


def _bind_arguments(
    function: Callable[..., Any], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns every argument by name, defaults included."""
    try:
        bound_arguments = inspect.signature(function).bind(*positional, **keywords)
    except TypeError as error:
        name = _get_function_name(function)
        raise HeliajaxError(f"{name}: {error}; give the kernel's arguments as a dict") from None
    bound_arguments.apply_defaults()
    return dict(bound_arguments.arguments)


def _build_graph(name: str, inputs: Sequence[Array], outputs: Sequence[Array]) -> Graph:
    """Returns a graph of one node. Only the shapes and types of `inputs` and `outputs` are used."""
    tensors = [Tensor(f"input_{index}", x.shape, np.dtype(x.dtype)) for index, x in enumerate(inputs)]
    tensors += [Tensor(f"output_{index}", y.shape, np.dtype(y.dtype)) for index, y in enumerate(outputs)]
    input_indices = tuple(range(len(inputs)))
    output_indices = tuple(range(len(inputs), len(tensors)))
    node = Node(name, input_indices, output_indices)
    return Graph(tuple(tensors), (node,), input_indices, output_indices)


def _select_layout(kernel_name: str, arguments: Mapping[str, Any]) -> str:
    """Returns the key of `LAYOUTS` that fits the kernel, or else `kernel_name`."""
    for kind in LAYOUTS:
        if kind in kernel_name and _REQUIRED_ARGUMENTS_BY_LAYOUT.get(kind, set()) <= arguments.keys():
            return kind
    return kernel_name


def _flatten_arguments(arguments: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each argument by name. A dataclass, such as an LSTM gate, yields its fields."""
    for key, value in arguments.items():
        if dataclasses.is_dataclass(value):
            yield from _flatten_arguments(vars(value), f"{prefix}{key}_")
        else:
            yield prefix + key, np.asarray(value) if isinstance(value, jax.Array) else value
