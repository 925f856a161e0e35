"""Loads a `.tflite` file or a C array as a `Model`, or lists every reason why it cannot run."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from heliajax.device.repair import warn_about_defects
from heliajax.errors import HeliajaxError, prefix_errors
from heliajax.formats.atomic_file import StrPath
from heliajax.graph import Graph, Node
from heliajax.graph.passes.cutting import cut_graph, find_last_integer_tensors
from heliajax.graph.recorded_target import override_recorded_target, read_recorded_target
from heliajax.graph.validation import validate_graph, validate_node
from heliajax.ops import OPERATORS
from heliajax.quant import Target
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.runtime.model import Model

Source = StrPath | bytes | bytearray | memoryview
"""The path of a `.tflite` file or of C source that holds one as an array, or the bytes of a `.tflite` file."""

type _FloatKind = Literal["float", "hybrid"]


def describe_source(source: Source) -> str:
    """Returns the name of `source` for error messages."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


def read_model_bytes(source: Source) -> bytes:
    """Returns the `.tflite` file that `source` is or, if it is the path of C source, defines."""
    from heliajax.formats.c_array import C_SUFFIXES, decode_c_array
    from heliajax.formats.tflite.unpacking import read_bounded_bytes

    data = read_bounded_bytes(source)
    is_c_source = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in C_SUFFIXES
    return decode_c_array(data) if is_c_source else data


def read_graph(source: Source, floats: bool = False) -> tuple[Graph, list[str]]:
    """Returns the quantized or float graph in `source`, and an error message for each unreadable operator."""
    from heliajax.formats.tflite.reader import decode_graph

    return decode_graph(read_model_bytes(source), floats)


def load(source: Source, *, target: Target | None = None, outputs: Sequence[str] | None = None) -> Model:
    """Loads a fully quantized model.

    Args:
        source: The path or the bytes of a `.tflite` file, or the path of a C or C++ file (`.c`, `.cc`, `.cpp`, `.h`)
            that defines it as an array of bytes.
        target: The build to match. By default, the one that `convert` recorded in the file, or else `Target()`.
        outputs: The names of tensors to end the model at, in place of its own outputs. Operators that they do not
            depend on, such as a float tail, are left out.

    Returns:
        The model.

    Raises:
        HeliajaxError: The file is damaged or compressed or exceeds a limit, a name in `outputs` matches no tensor,
            or operators cannot run exactly on the target. All of those are listed.
        OSError: The file cannot be read.

    Warns:
        DefectWarning: The target's library computes a layer incorrectly. `Model.defects` lists those layers.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.float32([[-1.0, 0.0, 1.0]])
        >>> network = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> _ = network(x)  # Sets the activation ranges.
        >>> network.eval()
        >>> tflite_bytes = hj.convert(network, x).to_bytes()
        >>> model = hj.load(tflite_bytes, target=hj.Target(core="m4"))
        >>> model.inputs[0].shape, model.outputs[0].shape
        ((1, 3), (1, 2))
    """
    return _load_model(source, lambda graph: target or read_recorded_target(graph) or DEFAULT_TARGET, outputs)


def load_with_overrides(source: Source, fields: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Model:
    """Loads a model for its recorded target, with the `fields` of `Target` that the user set in place of its own."""
    return _load_model(source, lambda graph: override_recorded_target(graph, fields), outputs)


def read_target(source: Source, fields: Mapping[str, Any]) -> Target:
    """Returns the target of `load_with_overrides`, without requiring that the model can run."""
    with prefix_errors(describe_source(source)):
        return override_recorded_target(read_graph(source)[0], fields)


def _load_model(source: Source, choose_target: Callable[[Graph], Target], outputs: Sequence[str] | None) -> Model:
    with prefix_errors(describe_source(source)):
        graph, read_errors = read_graph(source)
        target = choose_target(graph)
        if outputs is not None:
            graph = cut_graph(graph, outputs)
            if not _depends_on_unread_operator(graph, read_errors):
                read_errors = []
        _require_runnable(graph, read_errors, target)
    source_path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
    model = Model(graph, target, source_path)
    warn_about_defects(model.defects, describe_source(source), stacklevel=3)
    return model


def _depends_on_unread_operator(graph: Graph, read_errors: list[str]) -> bool:
    """Returns whether a graph that was cut may need one of the operators that `read_errors` describe."""
    written = {None, *graph.inputs, *graph.variables, *graph.constants}
    written.update(index for node in graph.nodes for index in node.outputs)
    needed = {*graph.outputs, *(index for node in graph.nodes for index in node.inputs)}
    # These two write variables, and have no output that would be missed.
    is_state_unread = any(": ASSIGN_VARIABLE: " in error or ": CALL_ONCE: " in error for error in read_errors)
    return not needed <= written or (is_state_unread and bool(graph.variables))


def _require_runnable(graph: Graph, read_errors: list[str], target: Target) -> None:
    """Raises one error that lists `read_errors` and every operator that cannot run."""
    float_kinds = {node: kind for node in graph.nodes if (kind := _get_float_kind(graph, node))}
    if read_errors or float_kinds:
        errors = list(read_errors)
        for node, kind in float_kinds.items():
            errors.append(f"{graph.get_node_name(node)}: {node.op}: this is a {kind} operator")
        integer_nodes = (node for node in graph.nodes if node not in float_kinds)
        errors += filter(None, (validate_node(graph, node, target) for node in integer_nodes))
        if names := find_last_integer_tensors(graph, float_kinds):
            command = shlex.join(["heliajax", "cut", "MODEL", *names, "-o", "OUT.tflite"])
            errors.append(f"To keep the integer part, use load(..., outputs={names}), or run: {command}")
    else:
        errors = validate_graph(graph, target)
    if errors:
        headline = _format_headline(graph, set(float_kinds.values()))
        raise HeliajaxError("\n  ".join([f"{headline}:", *errors]))


def has_float_arithmetic(graph: Graph) -> bool:
    """Returns whether any operator of `graph`, which may have been read with `floats=True`, computes in floats."""
    return any(_get_float_kind(graph, node) for node in graph.nodes)


def _get_float_kind(graph: Graph, node: Node) -> _FloatKind | None:
    """Returns the kind of float arithmetic that `node` does, or `None` if the device supports its types."""
    operands = [tensor for tensor in graph.get_operands(node) if tensor]
    is_exact_in_float = node.op in OPERATORS and "float32" in OPERATORS[node.op].dtypes
    if is_exact_in_float or all(tensor.dtype.kind != "f" for tensor in operands):
        return None
    has_quantized_weights = any(tensor.constant and tensor.grid for tensor in operands)
    return "hybrid" if has_quantized_weights else "float"


def _format_headline(graph: Graph, float_kinds: set[_FloatKind]) -> str:
    """Returns the diagnosis and the advice for a graph whose float operators are of `float_kinds`."""
    advice = "convert it with full integer quantization"
    if not float_kinds:
        return "the model cannot run exactly"
    if "hybrid" in float_kinds:
        return f"this is a hybrid model (integer weights, float activations), which the device cannot run; {advice}"
    if any(tensor.grid and not tensor.constant for tensor in graph.tensors):
        return "part of this model is float; replace those layers with ones that the converter can quantize"
    return f"this is a float model; {advice}, or quantize it with heliajax.nn.from_float"
