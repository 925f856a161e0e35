"""Lists the layers of a model, their parameters and their cost on the device."""

import math
import warnings
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np

from heliajax.device import costs
from heliajax.device.defects import Finding, NodeView, find_defects
from heliajax.device.defects.node_view import iterate_node_views
from heliajax.device.dispatch import get_fallback_kernel, get_node_kernel
from heliajax.errors import DefectWarning, HeliajaxError, prefix_errors
from heliajax.formats.tflite.arena import estimate_arena
from heliajax.formats.tflite.resolver import generate_resolver_code, list_builtins
from heliajax.graph import Graph, Node
from heliajax.graph.interpreter import get_written_indices
from heliajax.graph.parameters import derive_layer_parameters
from heliajax.graph.recorded_target import read_recorded_target
from heliajax.graph.validation import validate_graph
from heliajax.ops import OPERATORS
from heliajax.quant import Target
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.runtime.loading import Source, describe_source, has_float_arithmetic, load, read_graph, read_model_bytes
from heliajax.runtime.model import Model
from heliajax.tools.runtime_comparison import compare_runtimes, find_refusals, list_runtime_targets


def inspect(model: Model | Source, *, target: Target | None = None) -> dict[str, Any]:
    """Lists the shapes, scales, multipliers, costs, device kernels and defects of each layer, and the model's totals.

    It also reports which runtimes run the model, and which layers they compute differently. Of a model with float
    layers it reports only shapes, MACs and sizes. Nothing is compiled or run.

    Args:
        model: A `Model`, or the path or bytes of a `.tflite` file.
        target: The firmware build to describe. By default, the model's own.

    Returns:
        A dictionary of JSON values, as `heliajax inspect --json` prints it. `"layers"` has an entry per layer.

    Raises:
        HeliajaxError: The file is damaged, or has integer operators that no runtime can run exactly.

    Examples:
        >>> import heliajax as hj
        >>> import numpy as np
        >>> from flax import nnx
        >>> network = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(4, 2, rngs=nnx.Rngs(0)))
        >>> x = np.float32([[-1.0, 0.0, 0.5, 1.0]])
        >>> _ = network(x)  # Sets the ranges.
        >>> network.eval()
        >>> hj.inspect(hj.convert(network, x))["macs"]
        8
    """
    if isinstance(model, Model):
        data, graph, target, refusals = model.to_bytes(), model.graph, target or model.target, None
    else:
        with prefix_errors(describe_source(model)):
            data = bytes(read_model_bytes(model))
        graph, target, refusals = _read_source(model, target)
    is_float = has_float_arithmetic(graph)
    if refusals is None:
        refusals = {} if is_float else find_refusals(graph, target)
    defects = [] if is_float else [describe_defect(finding) for finding in find_defects(graph, target)]
    defects_by_layer = defaultdict(list)
    for defect in defects:
        defects_by_layer[defect["layer"]].append(dict(defect))
    node_views = dict(iterate_node_views(graph, target))
    activation_sizes = costs.compute_live_bytes(graph)
    layers = []
    for node, activation_bytes in zip(graph.nodes, activation_sizes, strict=True):
        view = node_views.get(node)
        layer = _describe_layer(graph, node, view)
        if node in refusals:
            layer["note"] = refusals[node]
        elif not is_float:
            layer |= _describe_integer_arithmetic(graph, node, view, target)
        layers.append(layer | {"activation_bytes": activation_bytes, "defects": defects_by_layer[layer["name"]]})
    operators = list_builtins(data)
    return {
        "target": asdict(target),
        "inputs": [_describe_tensor(graph, index) for index in graph.inputs],
        "outputs": [_describe_tensor(graph, index) for index in graph.outputs],
        "macs": sum(layer["macs"] for layer in layers),
        "flash_bytes": len(data),
        "weight_bytes": _count_constant_bytes(graph, *graph.nodes),
        "peak_activation_bytes": max(activation_sizes, default=0),
        "state_bytes": _count_state_bytes(graph),
        "arena": None if is_float or refusals else asdict(estimate_arena(data, graph, target)),
        "operators": operators,
        "resolver": generate_resolver_code(operators),
        "is_float": is_float,
        "runtimes": {} if is_float else compare_runtimes(graph, target, refusals),
        "defects": defects,
        "layers": layers,
    }


def _runs_on_any_runtime(graph: Graph, target: Target) -> bool:
    has_known_operators = all(node.op in OPERATORS for node in graph.nodes)
    return has_known_operators and any(not validate_graph(graph, other) for other in list_runtime_targets(target))


def _read_source(source: Source, target: Target | None) -> tuple[Graph, Target, dict[Node, str] | None]:
    """Returns the graph of a file, its target, and an empty dictionary of refusals if it is known to run there."""
    try:
        with warnings.catch_warnings(action="ignore", category=DefectWarning):
            model = load(source, target=target)
    except HeliajaxError:
        with prefix_errors(describe_source(source)):
            graph, read_errors = read_graph(source, floats=True)
            target = target or read_recorded_target(graph) or DEFAULT_TARGET
        if read_errors or not (has_float_arithmetic(graph) or _runs_on_any_runtime(graph, target)):
            raise
        return graph, target, None
    return model.graph, model.target, {}


def describe_defect(finding: Finding) -> dict[str, Any]:
    """Returns a finding as JSON values."""
    fields = asdict(finding)
    return {"layer": fields.pop("node"), **fields, "message": str(finding)}


def _describe_tensor(graph: Graph, index: int) -> dict[str, Any]:
    tensor = graph.tensors[index]
    return {
        "name": graph.names[index],
        "shape": list(tensor.shape),
        "dtype": "int4" if tensor.grid and tensor.grid.bits == 4 else tensor.dtype.name,
        "scale": np.asarray(tensor.scale).tolist(),
        "zero_point": np.asarray(tensor.zero_point).tolist(),
        "constant": tensor.constant,
    }


def _count_state_bytes(graph: Graph) -> int:
    """Counts the variables of the file, which include the state that an LSTM clears in every invocation."""
    updated = (index for node in graph.nodes for index in get_written_indices(node)[len(node.outputs) :])
    return sum(graph.tensors[index].nbytes for index in {*graph.variables, *updated})


def _count_constant_bytes(graph: Graph, *nodes: Node) -> int:
    tensors = {tensor for node in nodes for tensor in graph.get_operands(node) if tensor and tensor.constant}
    return sum(tensor.nbytes for tensor in tensors)


def _describe_missing_kernel(graph: Graph, node: Node, target: Target) -> str | None:
    """Returns a note if upstream TFLite Micro cannot run the node."""
    operator = OPERATORS[node.op]
    data = graph.get_operands(node)[operator.data_operand]
    if target.record.library != "cmsis_nn" or data is None or data.dtype.name not in operator.litert_dtypes:
        return None
    return f"upstream TFLite Micro has no {data.dtype.name} kernel for this operator; heliajax follows LiteRT's"


def _describe_layer(graph: Graph, node: Node, view: NodeView | None) -> dict[str, Any]:
    """Returns the entry of a layer, with empty values for what depends on integer arithmetic or on the runtime."""
    return {
        "name": graph.get_node_name(node),
        "op": node.op,
        "inputs": [None if index is None else _describe_tensor(graph, index) for index in node.inputs],
        "outputs": [_describe_tensor(graph, index) for index in node.outputs],
        "attributes": {name: np.asarray(value).tolist() for name, value in node.attributes.items()},
        "multipliers": [],
        "shifts": [],
        "activation_range": None,
        "macs": costs.count_macs(view) if view else 0,
        "weight_bytes": _count_constant_bytes(graph, node),
        "kernel": None,
        "fast_path": None,
        "note": "",
        "hints": [],
        "accumulator_bits": None,
        "accumulator_peak": None,
        "headroom_bits": None,
    }


def _describe_integer_arithmetic(graph: Graph, node: Node, view: NodeView | None, target: Target) -> dict[str, Any]:
    derived = derive_layer_parameters(graph, node, target)
    multipliers, shifts = [], []
    for multiplier, shift in derived.multipliers.values():
        multipliers += np.ravel(multiplier).tolist()
        shifts += np.ravel(shift).tolist()
    products = costs.list_matrix_products(view) if view else []
    kernel = get_node_kernel(view) if view else get_fallback_kernel(target)
    # Of several accumulators, as in an LSTM, the one with the least headroom is reported.
    accumulators = [(item.bits - 1 - math.log2(item.peak + 1), item.peak, item.bits) for item in products]
    headroom, peak, bits = min(accumulators, default=(None, None, None))
    return {
        "multipliers": multipliers,
        "shifts": shifts,
        "activation_range": derived.limits and list(derived.limits),
        "kernel": kernel.kernel,
        "fast_path": kernel.fast_path,
        "note": _describe_missing_kernel(graph, node, target) or kernel.note,
        "hints": [str(hint) for hint in kernel.hints],
        "accumulator_bits": bits,
        "accumulator_peak": peak,
        "headroom_bits": headroom,
    }
