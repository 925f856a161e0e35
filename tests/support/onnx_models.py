"""Builds small ONNX models, and loads the stored PyTorch exports."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

ONNX_DIRECTORY = Path(__file__).parents[1] / "data" / "onnx"


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def load_export(name):
    """Returns the path of a PyTorch export, some inputs, and PyTorch's outputs for them."""
    with np.load(ONNX_DIRECTORY / f"{name}.npz") as arrays:
        return ONNX_DIRECTORY / f"{name}.onnx", arrays["input"].astype(np.float32), arrays["output"]


def build_model(nodes, input_shapes, outputs=("y",), constants=None, opset=20, input_type=onnx.TensorProto.FLOAT):
    """Returns a model of `nodes`. `input_shapes` and `constants` are dictionaries by tensor name."""
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, input_type, shape) for name, shape in input_shapes.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def build_operator_model(op_type, shape, *operands, output_count=1, opset=20, **attributes):
    """Returns a model of one node, named `node`, that takes the input `x` and constant `operands` or `None`."""
    names = ["" if operand is None else f"operand_{position}" for position, operand in enumerate(operands)]
    constants = {name: operand for name, operand in zip(names, operands, strict=True) if name}
    outputs = [f"y_{position}" for position in range(output_count)]
    node = helper.make_node(op_type, ["x", *names], outputs, name="node", **attributes)
    return build_model([node], {"x": shape}, outputs, constants, opset)
