"""Every operator has all of its pieces, and an incomplete definition is rejected."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import heliajax as hj
from heliajax.formats.tflite.operator_bindings import BINDINGS
from heliajax.ops import OPERATORS
from heliajax.ops.min_scales import compute_min_scale
from tests.support.differential import add_recipe_input
from tests.support.graphs import REFERENCE, Builder
from tests.support.recipes import RECIPES

X = hj.QArray(np.zeros((2, 4), np.int8), hj.Grid.of(0.5, 3))
QUANTIZED = [name for name, operator in OPERATORS.items() if "int8" in operator.dtypes]


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_has_export_binding_and_recipe(name):
    assert callable(getattr(hj.ops, name, None)), "export it from heliajax/ops/__init__.py"
    assert name in {binding.op for binding in BINDINGS}, "bind it in heliajax/formats/tflite/operator_bindings.py"
    assert name in RECIPES, "give it a recipe in tests/support/recipes.py"


def test_every_binding_and_recipe_has_an_operator():
    assert {binding.op for binding in BINDINGS} | set(RECIPES) <= set(OPERATORS)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("leaky_relu", {"min_scale": None}, "min_scale is missing"),
        ("leaky_relu", {"prepare": None}, "prepare is missing"),
        ("leaky_relu", {"dtypes": ()}, "dtypes is empty"),
        ("leaky_relu", {"litert_dtypes": ("bool",)}, "subset of dtypes"),
        ("leaky_relu", {"access_pattern": "pointwise"}, "access_pattern is 'pointwise'"),
        ("leaky_relu", {"output_scale": "same"}, "`out` must be a required argument"),
        ("tanh", {"fixed_grids": {}}, "give fixed_grids"),
    ],
)
def test_incomplete_record_is_rejected(name, change, message):
    with pytest.raises(hj.HeliajaxError, match=f"{name}: .*{message}"):
        replace(OPERATORS[name], **change)


def test_min_scale_has_no_fallback():
    with pytest.raises(hj.HeliajaxError, match="tanh has no output scale to choose"):
        compute_min_scale("tanh", X)


def list_multipliers(prepared):
    return {name: (int(stage.multiplier), int(stage.shift)) for name, stage in prepared.requantizers.items()}


def test_prepare_returns_add_parameters_by_name():
    other = replace(X, grid=hj.Grid.of(0.25))
    prepared = OPERATORS["add"].derive_parameters(X, other, out=hj.Grid.of(1.0))
    # The ratios are 1/2, 1/4 and 2**-20, and a ratio equals multiplier * 2**(shift - 31).
    assert list_multipliers(prepared) == {"input_1": (2**30, 0), "input_2": (2**30, -1), "output": (2**30, -19)}
    assert prepared.constants == {"left_shift": 20}


def test_prepare_divides_the_mean_multiplier_by_the_count():
    prepared = OPERATORS["mean"].derive_parameters(X, out=X.grid, axis=1)
    assert list_multipliers(prepared) == {"output": (2**30, -1)}


@pytest.mark.parametrize("name", QUANTIZED)
def test_concrete_jax_scales_work_under_a_trace(name):
    """A function under `jit` or `scan` may close over quantization parameters that are JAX arrays."""
    builder = Builder(3)
    RECIPES[name](builder, add_recipe_input(builder, name, "int8"))
    graph = builder.build_graph()
    node = next(node for node in graph.nodes if node.op == name)

    def make_operand(tensor):
        data = tensor.data if tensor.constant else np.zeros(tensor.shape, tensor.dtype)
        return hj.QArray(data, jax.tree.map(jnp.asarray, tensor.grid), target=REFERENCE) if tensor.grid else data

    operands = [tensor and make_operand(tensor) for tensor in graph.get_operands(node)]
    outputs = [graph.tensors[index] for index in node.outputs]
    out = {"out": jax.tree.map(jnp.asarray, outputs[0].grid)} if outputs and outputs[0].grid else {}
    with jax.enable_x64(True):
        result = jax.eval_shape(lambda: OPERATORS[name].exact(*operands, **out, **node.attributes))
    results = result if isinstance(result, tuple) else (result,)
    assert [y.shape for y in results[: len(outputs)]] == [tensor.shape for tensor in outputs]
