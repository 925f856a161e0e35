"""Folds a PAD into the convolution after it, where that triggers no defect of the device library."""

from dataclasses import replace

from heliajax.device.defects.node_view import NodeView, iterate_node_views
from heliajax.device.defects.search import match_defects
from heliajax.device.defects.table import DEVICE_CORES
from heliajax.graph.ir import Graph
from heliajax.graph.passes.folding import convert_to_same_padding
from heliajax.graph.value import Value
from heliajax.quant import Target
from heliajax.quant.runtimes import RUNTIMES


def _can_fold(view: NodeView, pad: Value) -> bool:
    # In some builds, how an int4 convolution rounds depends on the kernel that its padding selects.
    if view.has_int4_weights or not pad.qparams.same_as(pad.args[0].grid):
        return False
    folded = convert_to_same_padding(view.output.copy_with(pad), view.weights.shape[1:3])
    return folded is not None and not match_defects(replace(view, output=folded), DEVICE_CORES, RUNTIMES.values())


def fold_pads(graph: Graph, target: Target) -> Graph:
    """Gives SAME padding to each VALID convolution whose input is padded as SAME would, and bypasses the PAD."""
    pads: dict[int | None, Value] = {}
    replacements = {}
    for node, view in iterate_node_views(graph, target):
        if node.op == "pad":
            pads[node.outputs[0]] = view.output
        elif node.op in ("conv_2d", "depthwise_conv_2d") and (pad := pads.get(node.inputs[0])) and _can_fold(view, pad):
            inputs = (pad.args[0].tensor_index, *node.inputs[1:])
            replacements[node] = replace(node, inputs=inputs, attributes={**node.attributes, "padding": "SAME"})
    return replace(graph, nodes=tuple(replacements.get(node, node) for node in graph.nodes)).remove_dead_code()
