"""Converts a trained module to the model that the device runs."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from heliajax.errors import require
from heliajax.graph import Graph
from heliajax.graph.frontends.capture import capture_graph
from heliajax.graph.interface_names import list_leaf_names, name_interface
from heliajax.graph.passes.streaming import convert_to_streaming
from heliajax.nn.export_passes import build_model
from heliajax.nn.importing.network import Network
from heliajax.nn.layer import Layer, require_module
from heliajax.quant import Target
from heliajax.quant.array_types import Array
from heliajax.runtime.model import Model

type Example = Array | Mapping[str, Array]


def _clone_with_names(module: nnx.Module) -> nnx.Module:
    """Returns a copy of `module` in which each unnamed layer is named by its path."""
    copy = nnx.clone(module)
    for path, layer in nnx.iter_modules(copy):
        if isinstance(layer, Layer) and layer.name is None and path:
            layer.name = ".".join(map(str, path))
    return copy


def _get_input_spec(batch: Array) -> jax.ShapeDtypeStruct:
    """Returns the shape and type of a batch of one sample. Floats of any width become float32."""
    dtype = np.float32 if batch.dtype.kind == "f" else batch.dtype
    return jax.ShapeDtypeStruct((1, *batch.shape[1:]), dtype)


def _capture_module(module: nnx.Module, examples: tuple[Example, ...]) -> tuple[Graph, Target]:
    """Returns the graph and the target of a module of hand-written layers."""
    arguments = [dict(x) if isinstance(x, Mapping) else x for x in examples]
    batches, argument_tree = jax.tree.flatten(arguments)
    require(batches and all(np.ndim(x) for x in batches), "give an example batch for each argument of the module")
    definition, state = nnx.split(module)

    def call_copy(*inputs: jax.Array) -> Any:
        return nnx.merge(definition, state, copy=True)(*jax.tree.unflatten(argument_tree, inputs))

    graph, target = capture_graph(call_copy, [_get_input_spec(batch) for batch in batches])
    input_names = list_leaf_names(arguments[0] if len(arguments) == 1 else arguments, "input")
    return name_interface(graph, inputs=input_names), target


def _get_source_graph(module: nnx.Module) -> Graph | None:
    """Returns the integer graph of a module from `from_model`."""
    if isinstance(module, Network) and any(tensor.grid for tensor in module.graph.tensors):
        return module.graph
    return None


def convert(
    module: nnx.Module,
    *example: Example | tuple[Example, ...],
    streaming: bool = False,
    frames: int = 1,
    external_state: bool = False,
    optimize: bool = True,
) -> Model:
    """Converts a module to an integer model that computes the same integers.

    A layer that would trigger a defect of the device library, that the target's runtime has no kernel for, or whose
    integers would differ between revisions of that runtime, is rewritten where possible. The model records its target.

    Args:
        module: A network of `heliajax.nn` layers in `eval()` mode. It is not changed.
        *example: One array of shape `(batch, ...)` for each argument of the module, or one tuple of them. Only
            the shapes and types are used. A module from `from_float` or `from_model` needs none. The keys of a
            dictionary that the module takes or returns name the model's inputs or outputs, in sorted order.
        streaming: Whether the model takes axis 1, time, a few frames per call. It then keeps the past frames that
            its causal layers need, and the state of its recurrent layers, in variables.
        frames: The number of frames per call of a streaming model.
        external_state: Whether a streaming model has no variables. It then takes each as an input `state_<i>` and
            returns it as an output `next_state_<i>` with the same scale, after its other inputs and outputs.
        optimize: Whether to apply `heliajax.optimize`, which keeps the integers and can add an offline memory plan.

    Returns:
        The `Model`, with a batch size of 1.

    Raises:
        HeliajaxError: The module is in training mode or float warm-up, has seen no data, has parameters that are
            not finite, or uses an operation that the device cannot run exactly or cannot stream.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.ones((1, 4, 2), np.float32)
        >>> net = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> hj.nn.calibrate(net, x)
        >>> net.eval()
        >>> model = hj.convert(net, x)
        >>> model.outputs[0].shape
        (1, 4, 3)
    """
    require_module(module)
    require(streaming or frames == 1, f"frames is {frames}, which needs streaming=True")
    require(streaming or not external_state, "external_state=True needs streaming=True")
    is_finite = all(np.isfinite(x).all() for x in jax.tree.leaves(nnx.state(module)) if x.dtype == np.float32)
    require(is_finite, "the module's parameters hold NaN or infinity")
    examples: tuple = example[0] if len(example) == 1 and isinstance(example[0], tuple) else example
    if isinstance(module, Network):
        graph, target = module.captured(*examples), module.target
    else:
        graph, target = _capture_module(_clone_with_names(module), examples)
    if streaming:
        graph = convert_to_streaming(graph, target, frames)
    keeps_lstm_state = target.core == "reference" or target.record.keeps_lstm_state
    expand_lstms = streaming and (external_state or not keeps_lstm_state)
    source = _get_source_graph(module)
    return build_model(
        graph, target, expand_lstms=expand_lstms, external_state=external_state, optimize=optimize, source=source
    )
