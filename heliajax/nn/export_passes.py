"""The passes from a captured graph to the model that the device runs."""

from heliajax.device.repair import repair_converted_graph, repair_graph
from heliajax.errors import HeliajaxError
from heliajax.graph import Graph
from heliajax.graph.passes.external_state import externalize_state
from heliajax.graph.passes.portable_multipliers import make_multipliers_portable
from heliajax.graph.passes.requantization import expand_requantizations
from heliajax.graph.passes.simplify import remove_redundant_nodes
from heliajax.graph.passes.unroll_svdf import unroll_svdf_sequences
from heliajax.graph.recorded_target import record_target
from heliajax.graph.validation import validate_graph
from heliajax.nn.recurrent_lowering import expand_recurrent_nodes
from heliajax.quant import Target
from heliajax.runtime.model import Model


def _require_runnable(graph: Graph, target: Target) -> None:
    """Raises one error that lists every layer that the runtime of `target` cannot run."""
    if errors := validate_graph(graph, target):
        raise HeliajaxError("\n  ".join(["the device cannot run these layers exactly:", *errors]))


def build_model(
    graph: Graph,
    target: Target,
    *,
    expand_lstms: bool = False,
    external_state: bool = False,
    optimize: bool = True,
    source: Graph | None = None,
) -> Model:
    """Lowers, checks, repairs and optimizes a captured graph. `source` is the graph that `from_model` read, if any."""
    graph = expand_recurrent_nodes(graph, target, expand_lstms=expand_lstms)
    if external_state:
        graph = externalize_state(graph.remove_dead_code())
    graph = remove_redundant_nodes(unroll_svdf_sequences(graph))
    graph = expand_requantizations(graph, target)
    _require_runnable(graph, target)
    graph = make_multipliers_portable(graph, target, is_safe=lambda rewrite: not repair_graph(rewrite, target)[2])
    graph = repair_converted_graph(graph, target)
    if optimize:
        # The optimizer needs LiteRT's schema. Training does not, so that it runs on a GPU image without LiteRT.
        from heliajax.runtime.optimization import optimize_graph

        graph = optimize_graph(graph, target, source=source)
    return Model(record_target(graph, target), target)
