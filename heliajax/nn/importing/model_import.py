"""Imports a quantized model as a trainable module."""

import functools
from collections.abc import Iterable

import numpy as np

from heliajax.errors import require, require_choice
from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.interpreter import get_written_indices
from heliajax.nn.basic import Quantize
from heliajax.nn.importing.bit_widths import resolve_weight_bits
from heliajax.nn.importing.constants import StoredConstant
from heliajax.nn.importing.layers import FixedScaleLayer, ObservedLayer, WeightedLayer, create_range
from heliajax.nn.importing.network import ImportedLayer, Network
from heliajax.nn.importing.nodes import get_input_index, has_free_scale, inherits_scale, is_weight
from heliajax.nn.importing.selection import PerLayer, select_layers
from heliajax.nn.ranges import Range
from heliajax.ops import OPERATORS
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import Grid
from heliajax.runtime.loading import Source, load
from heliajax.runtime.model import Model


def _get_grid(tensor: Tensor) -> Grid:
    assert tensor.grid is not None
    return tensor.grid


def _has_activation_grid(tensor: Tensor) -> bool:
    """Returns whether a `Range` could produce the quantization parameters of `tensor`."""
    grid = tensor.grid
    if grid is None or not grid.signed or grid.axis is not None:
        return False
    return grid.bits == 8 or (grid.bits == 16 and not grid.zero_point)


def _is_rescalable(graph: Graph, node: Node) -> bool:
    """Returns whether `node` computes the same real function with any scales."""
    if not OPERATORS[node.op].is_float_importable and node.op not in ("requantize", "squeeze", "expand_dims"):
        return False
    operands = [tensor for tensor in graph.get_operands(node) if tensor]
    computed = [tensor for tensor in operands if not tensor.constant]
    computed += [graph.tensors[index] for index in node.outputs]
    if not all(map(_has_activation_grid, computed)):
        return False
    if node.op in WEIGHTED_OPERATORS:
        return not operands[0].constant and all(tensor.constant and tensor.grid for tensor in operands[1:])
    if inherits_scale(graph, node):
        return not operands[0].constant and _get_grid(computed[0]).same_as(computed[-1].grid)
    has_one_dtype = len({tensor.dtype for tensor in computed}) == 1
    return len(computed) > 1 and (has_one_dtype or node.op == "requantize")


def _find_fixed_tensors(graph: Graph, rescaled_nodes: set[Node], ranges: str) -> set[int]:
    """Returns the tensors that keep the model's scale: by `ranges`, or because a `FixedScaleLayer` reads them."""
    if ranges == "fixed":
        return set(range(len(graph.tensors)))
    fixed_indices = {*graph.inputs, *graph.outputs} if ranges == "inner" else set()
    for node in reversed(graph.nodes):
        if node not in rescaled_nodes or (inherits_scale(graph, node) and node.outputs[0] in fixed_indices):
            fixed_indices.update(index for index in node.inputs if index is not None)
    return fixed_indices


def from_model(
    model: Model | Source, *, frozen: Iterable[str] = (), weight_bits: PerLayer | None = None, ranges: str = "fixed"
) -> Network:
    """Makes a quantized model trainable. With the defaults, the result gives the model's integers until it is trained.

    Args:
        model: A `Model`, or the path or bytes that `load` takes. The model is not changed.
        frozen: Names of layers that get no parameters. A name may be the start of a path, or a pattern with `*`.
        weight_bits: 4 or 8: one number for all layers that the device has 4-bit weights for, or a mapping from
            layer names. A layer whose width changes is quantized again from its real weights.
        ranges: `"fixed"` keeps every scale. With `"inner"`, the scales of weights and activations are derived as
            in hand-written layers and follow the data in `train()` mode, but those of inputs and outputs stay.
            `"all"` lets these change too. Both round the scales, which changes some integers.

    Returns:
        A module in `eval()` mode with the model's inputs and outputs.

    Raises:
        HeliajaxError: `load` rejects the model, a name matches no layer, an option has another value, or a layer
            cannot have the requested `weight_bits`.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)
        >>> model = hj.convert(hj.nn.from_float(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), x))
        >>> net = hj.nn.from_model(model)
        >>> np.array_equal(net(x).codes, model(model.inputs[0].quantize(x)))
        True
    """
    require_choice("ranges", ranges, ("fixed", "inner", "all"))
    model = model if isinstance(model, Model) else load(model)
    graph = model.graph
    target = model.target
    frozen_names = set(select_layers("frozen", frozen, [graph.get_node_name(node) for node in graph.nodes]))

    def get_tensor_bits(index: int) -> int:
        return 8 * graph.tensors[index].dtype.itemsize

    requested_bits = resolve_weight_bits(graph, weight_bits, get_tensor_bits)
    filter_bits: dict[Node, int] = {}
    rescaled_nodes: set[Node] = set()
    for node in graph.nodes:
        name = graph.get_node_name(node)
        if node.op in WEIGHTED_OPERATORS:
            stored_bits = _get_grid(graph.tensors[get_input_index(node, 1)]).bits
            filter_bits[node] = requested_bits.get(name, stored_bits)
            if filter_bits[node] != stored_bits:
                message = f"{name}: the weights are not constant, so weight_bits cannot change their width"
                require(_is_rescalable(graph, node), message)
                rescaled_nodes.add(node)
        if ranges != "fixed" and name not in frozen_names and _is_rescalable(graph, node):
            rescaled_nodes.add(node)
    fixed_indices = _find_fixed_tensors(graph, rescaled_nodes, ranges)

    def build_range(index: int) -> Range:
        grid = _get_grid(graph.tensors[index])
        if index in fixed_indices:
            return Range(fixed=grid)
        low, high = grid.dequantize(np.array([grid.low, grid.high])).tolist()
        return create_range(low, high, frozen=False)

    @functools.cache
    def get_shared_constant(index: int, trainable: bool) -> StoredConstant:
        return StoredConstant(graph.tensors[index], trainable)

    def build_constant(node: Node, index: int | None, is_frozen: bool) -> StoredConstant | None:
        if index is None or not graph.tensors[index].constant:
            return None
        tensor = graph.tensors[index]
        is_state = index in get_written_indices(node)
        # A scale of 0 leaves no step to train by.
        has_scale = tensor.grid is not None and bool(np.all(tensor.grid.scale))
        trainable = not is_frozen and not is_state and has_scale and is_weight(node.op, tensor)
        return get_shared_constant(index, trainable)

    def build_layer(node: Node) -> ImportedLayer:
        is_frozen = graph.get_node_name(node) in frozen_names
        if node not in rescaled_nodes:
            constants = [build_constant(node, index, is_frozen) for index in node.inputs]
            return FixedScaleLayer(graph, node, constants, target)
        output = node.outputs[0]
        if node.op in WEIGHTED_OPERATORS:
            return WeightedLayer(graph, node, build_range(output), filter_bits[node], trainable=not is_frozen)
        output_range = build_range(output) if has_free_scale(graph, node) else None
        return ObservedLayer(graph, node, output_range, get_tensor_bits(output))

    def build_quantizer(index: int) -> Quantize | None:
        if not _has_activation_grid(graph.tensors[index]):
            return None
        return Quantize(bits=get_tensor_bits(index), target=target, range=build_range(index))

    quantizers = [build_quantizer(index) for index in graph.inputs]
    layers = [build_layer(node) for node in graph.nodes]
    return Network(graph, quantizers, layers, target)
