"""Runs files on LiteRT, whose integers differ from the device's but which other tools use to open a model."""

import numpy as np
import pytest


def run_litert(data, *inputs):
    """Returns output 0 for each sample of `inputs`, from one interpreter that is never reset."""
    litert = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(model_content=data)
    litert.allocate_tensors()
    outputs = []
    for sample in zip(*inputs, strict=True):
        for details, x in zip(litert.get_input_details(), sample, strict=True):
            litert.set_tensor(details["index"], np.reshape(x, details["shape"]))
        litert.invoke()
        outputs.append(litert.get_tensor(litert.get_output_details()[0]["index"]))
    return np.stack(outputs)


def find_litert_error(data):
    """Returns the error with which LiteRT fails to run the file `data` on inputs of ones, or `None`."""
    try:
        details = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(model_content=data).get_input_details()
        run_litert(data, *(np.ones((1, *tensor["shape"]), tensor["dtype"]) for tensor in details))
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


# LiteRT has no kernel for these operators on these types, nor for an integer SVDF without a ReLU.
MISSING_KERNELS = {
    ("add_n", "int8"),
    ("cumsum", "int8"),
    ("squared_difference", "int16"),
    ("unidirectional_sequence_lstm", "int16"),
}


def assert_litert_runs(model):
    """Asserts that LiteRT runs the saved `model`, unless it lacks one of its kernels."""
    graph = model.graph
    kernels = {(node.op, graph.get_operands(node)[0].dtype.name) for node in graph.nodes}
    has_linear_svdf = any(node.op == "svdf" and not node.attributes.get("activation") for node in graph.nodes)
    if kernels.isdisjoint(MISSING_KERNELS) and not has_linear_svdf:
        error = find_litert_error(model.to_bytes())
        assert error is None, error
