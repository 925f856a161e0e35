"""Legalizes a float function, and compares the graph with it."""

import jax
import numpy as np

from heliajax.graph.float_evaluation import evaluate_float_graph
from heliajax.graph.frontends.from_jaxpr import import_function
from heliajax.graph.passes.legalization import legalize_expression
from tests.support.training import make_normal_data


def legalize_function(function, shape, **options):
    expression, _ = import_function(function, [(1, *shape)], lambda call_site: "")
    graph, _ = legalize_expression(expression, **options)
    return graph


def legalize_and_verify(function, shape, tolerance=2e-5, **options):
    """Asserts that the legalized graph computes `function`, and returns its operators with their activations."""
    graph, x = legalize_function(function, shape, **options), 3 * make_normal_data(2, *shape)
    actual, expected = jax.jit(lambda x: (evaluate_float_graph(graph, [x[:, None]])[graph.outputs[0]], function(x)))(x)
    assert actual.shape == (2, *graph.tensors[graph.outputs[0]].shape) == (2, 1, *expected.shape[1:])
    np.testing.assert_allclose(actual[:, 0], expected, atol=tolerance * np.abs(expected).max())
    return " ".join(n.op + (f"+{a}" if (a := n.attributes.get("activation")) else "") for n in graph.nodes)
