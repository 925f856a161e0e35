"""Unrolls a captured SVDF over `(batch, time, features)` into the device's operator, which takes one time step."""

from dataclasses import replace

from heliajax.graph.builder import GraphBuilder
from heliajax.graph.ir import Graph, Node


def _unroll_node(builder: GraphBuilder, node: Node, sequence: int) -> None:
    output = node.outputs[0]
    batch_size, step_count, feature_count = builder.tensors[sequence].shape
    output_shape = builder.tensors[output].shape
    frame_shape = (batch_size, feature_count)
    result_shape = (batch_size, output_shape[2])
    frames = tuple(builder.add_tensor_like(sequence, f"step_{step}", frame_shape) for step in range(step_count))
    results = tuple(builder.add_tensor_like(output, f"step_{step}", result_shape) for step in range(step_count))
    if step_count == 1:
        split = Node("reshape", (sequence,), frames, {"shape": frame_shape})
        join = Node("reshape", results, (output,), {"shape": output_shape})
    else:
        split = Node("unpack", (sequence,), frames, {"axis": 1})
        join = Node("pack", results, (output,), {"axis": 1})
    builder.nodes.append(split)
    for frame, result in zip(frames, results, strict=True):
        builder.nodes.append(replace(node, inputs=(frame, *node.inputs[1:]), outputs=(result,)))
    builder.nodes.append(join)


def unroll_svdf_sequences(graph: Graph) -> Graph:
    """Returns `graph` with one SVDF node for each time step of a sequence. The nodes share their weights and state."""
    builder = GraphBuilder(graph, duplicate_suffix=None)
    for node in graph.nodes:
        sequence = node.inputs[0] if node.op == "svdf" else None
        if sequence is not None and len(graph.tensors[sequence].shape) == 3:
            _unroll_node(builder, node, sequence)
        else:
            builder.nodes.append(node)
    return builder.build_graph()
