"""Names for a graph's inputs and outputs, from dictionary keys or from a source file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax

from heliajax.errors import require
from heliajax.graph.ir import Graph


def list_leaf_names(tree: Any, prefix: str, is_leaf: Callable[[Any], bool] | None = None) -> tuple[str, ...]:
    """Returns a name for each leaf of a pytree, in JAX's order, or no names if `tree` has no dictionary.

    A leaf inside a dictionary is named by its keys, joined by dots. Any other leaf is named `<prefix>_<position>`.
    """
    paths = [path for path, _ in jax.tree.leaves_with_path(tree, is_leaf)]
    has_key = [any(isinstance(entry, jax.tree_util.DictKey) for entry in path) for path in paths]
    if not any(has_key):
        return ()
    return tuple(
        jax.tree_util.keystr(path, simple=True, separator=".") if has_key[position] else f"{prefix}_{position}"
        for position, path in enumerate(paths)
    )


def list_input_keys(graph: Graph) -> list[str]:
    """Returns the key of each input of `graph` in a dictionary: its name in the signature, or else its tensor's."""
    keys = {index: key for signature in graph.signatures[:1] for key, index in signature.inputs.items()}
    return [keys.get(index, graph.names[index]) for index in graph.inputs]


def order_by_name[T](subject: str, values: Mapping[str, T], names: Sequence[str]) -> list[T]:
    """Returns the value of each of `names`, which must be exactly the keys of `values`."""
    require(set(values) == set(names), f"{subject} has the keys {list(values)}; they must be {list(names)}")
    return [values[name] for name in names]


def name_interface(graph: Graph, *, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> Graph:
    """Returns `graph` with these names for its inputs and outputs, as tensor names and as the keys of its signature.

    Args:
        graph: The graph. Another tensor that has one of the names gets its operator's name as a suffix.
        inputs: A name for each input, or no names to leave the inputs unchanged.
        outputs: Likewise for the outputs. A tensor that is returned twice takes its first name.
    """
    input_indices = dict(zip(inputs, graph.inputs, strict=True)) if inputs else {}
    output_indices = dict(zip(outputs, graph.outputs, strict=True)) if outputs else {}
    requested = {*inputs, *outputs}
    new_names = {
        index: f"{graph.tensors[index].name}/{node.op}"
        for node in graph.nodes
        for index in node.outputs
        if graph.tensors[index].name in requested
    }
    new_names |= {index: name for name, index in reversed([*input_indices.items(), *output_indices.items()])}
    tensors = tuple(
        replace(tensor, name=new_names[index]) if index in new_names else tensor
        for index, tensor in enumerate(graph.tensors)
    )
    signatures = tuple(
        replace(signature, inputs=input_indices or signature.inputs, outputs=output_indices or signature.outputs)
        for signature in graph.signatures
    )
    return replace(graph, tensors=tensors, signatures=signatures)
