"""The lowerings for GPUs, without a GPU: what they hand to XLA for CUDA, and their arithmetic on the CPU."""

import re

import jax
import pytest

from heliajax.graph import interpreter
from heliajax.kernels.lowering import layout
from heliajax.ops import OPERATORS
from tests.support import vectors
from tests.support.differential import OPERATOR_NAMES, add_recipe_input
from tests.support.graphs import REFERENCE, Builder
from tests.support.recipes import RECIPES

# On a GPU these are approximate, or may run in TF32 or by Winograd, or do not exist for int8.
INEXACT = re.compile(
    r"stablehlo\.convolution"
    r"|stablehlo\.dot_general.*(?:f16|f32|i16|i32|i64)>[,)].*->"
    r"|(?:stablehlo|chlo)\.(?:divide|remainder|sqrt|rsqrt|power|exponential\w*|log\w*|tanh)\b.*(?:f16|f32)>$",
    re.MULTILINE,
)


@pytest.fixture(autouse=True)
def select_gpu_lowering(monkeypatch):
    monkeypatch.setattr(layout, "is_cpu_backend", lambda: False)


def find_inexact_cuda_operations(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return INEXACT.findall(lowered.as_text())


@pytest.mark.parametrize("function", [lambda x: x @ x, lambda x: 1 / x, lambda x: x.astype("i") @ x.astype("i")])
def test_inexact_operation_is_detected(function):
    assert find_inexact_cuda_operations(function, jax.numpy.ones((2, 2)))


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in OPERATOR_NAMES for dtype in OPERATORS[op].dtypes])
def test_operator_lowers_for_cuda_without_inexact_operations(op, dtype):
    builder = Builder(OPERATOR_NAMES.index(op))
    RECIPES[op](builder, add_recipe_input(builder, op, dtype))
    graph = builder.build_graph()

    def run_sample(*inputs):
        values = interpreter.run_invocation(graph, REFERENCE, inputs, interpreter.get_initial_state(graph))
        return [values[index] for index in graph.outputs]

    with jax.enable_x64(any(tensor.dtype.itemsize == 8 for tensor in builder.inputs)):
        assert not find_inexact_cuda_operations(jax.vmap(run_sample), *builder.samples)


@pytest.mark.parametrize(
    "path",
    [
        path
        for path in sorted(vectors.SUBSET_DIRECTORY.glob("*.npz"))
        if re.search("conv|connected|matmul|pool", path.stem)
    ],
    ids=lambda path: path.stem,
)
def test_gpu_lowering_matches_reference_vectors(path):
    for name, case in list(vectors.read_cases(path).items())[::2]:
        results = vectors.replay_case(vectors.BINDINGS[path.stem], case, optimize=False)
        for target, result in zip(vectors.TARGETS, results, strict=True):
            for state, expected in vectors.get_expected(case, target).items():
                vectors.assert_same_bits(result[state], expected, f"{name} on {target}")
