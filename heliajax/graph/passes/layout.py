"""Removes the reshapes and transposes of an integer graph that cancel once they are moved past other operators.

A transpose, or a reshape that only adds or removes axes of length 1, is deferred: its result is kept as a view of its
operand. Operators that work in any axis order run in the view's layout, and any other operator materializes the view.
No integer changes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from heliajax.graph.builder import GraphBuilder
from heliajax.graph.float_operators import FLOAT_OPERATORS
from heliajax.graph.ir import Graph, Node, Shape, Signature
from heliajax.graph.passes.simplify import remove_redundant_nodes

# Every runtime takes this rank in every operator that the pass moves.
_MAX_RANK = 4
_LAYOUT_OPERATORS = ("transpose", "reshape")


class _Layout(NamedTuple):
    """The stored axis of each logical axis, and the stored rank. Any axis without a counterpart has length 1."""

    axes: tuple[int | None, ...]
    rank: int

    @classmethod
    def make_identity(cls, rank: int) -> "_Layout":
        """Returns the layout in which a tensor is stored as it is declared."""
        return cls(tuple(range(rank)), rank)

    def map_entries[T](self, entries: Sequence[T], default: T) -> tuple[T, ...]:
        """Converts one entry per logical axis, such as a shape, to one entry per stored axis."""
        by_stored_axis = dict(zip(self.axes, entries, strict=True))
        return tuple(by_stored_axis.get(axis, default) for axis in range(self.rank))

    def list_stored_axes(self, shape: Shape) -> list[int]:
        """Returns the stored axis of each logical axis that is longer than 1."""
        return [axis for axis, length in zip(self.axes, shape, strict=True) if axis is not None and length != 1]

    def remove_axes(self, logical_axes: Sequence[int]) -> "_Layout":
        """Returns the layout of a reduction over `logical_axes` that does not keep them."""
        removed = {self.axes[axis] for axis in logical_axes}
        remaining = [axis for axis in range(self.rank) if axis not in removed]
        kept = (stored for axis, stored in enumerate(self.axes) if axis not in logical_axes)
        return _Layout(tuple(None if axis is None else remaining.index(axis) for axis in kept), len(remaining))


class _View(NamedTuple):
    """A tensor of the original graph, as the tensor that stores its elements and their layout there."""

    storage: int
    layout: _Layout


def _remove_unit_axes(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _find_storage_order(shape: Shape, stored_axes: Sequence[int], new_shape: Shape) -> list[int] | None:
    """Returns the axes of `new_shape` in the order of storage, if a reshape of a view to it moves no element.

    Neither shape has an axis of length 1.
    """
    ranks = np.argsort(np.argsort(stored_axes)).tolist()
    stored_shape = [shape[ranks.index(rank)] for rank in range(len(shape))]
    offsets = np.arange(math.prod(shape)).reshape(stored_shape).transpose(ranks).reshape(new_shape)
    strides = [offsets.take(1, axis).flat[0] for axis in range(len(new_shape))]
    order = sorted(range(len(new_shape)), key=lambda axis: -strides[axis])
    return order if np.array_equal(offsets.transpose(order).ravel(), np.arange(offsets.size)) else None


def is_table_lookup(graph: Graph, node: Node) -> bool:
    """Returns whether `node` gathers from a constant vector, and so is an elementwise function of its indices."""
    table = graph.get_operands(node)[0] if node.op == "gather" else None
    return table is not None and table.constant and len(table.shape) == 1


def _list_attribute_axes(node: Node, rank: int) -> list[int]:
    """Returns the axes along which `node` reduces or concatenates."""
    return [] if node.op == "gather" else [int(axis) % rank for axis in np.ravel(node.attributes.get("axis", ()))]


def _map_attributes(node: Node, layout: _Layout) -> dict[str, Any]:
    """Returns the attributes with which `node` computes the same on operands in `layout`."""
    attributes = dict(node.attributes)
    if logical_axes := _list_attribute_axes(node, len(layout.axes)):
        axes = tuple(axis for axis in range(layout.rank) if axis in (layout.axes[logical] for logical in logical_axes))
        attributes["axis"] = axes if np.ndim(attributes["axis"]) else axes[0]
    defaults = {"margins": (0, 0), "begin": 0, "size": 1, "end": 1, "strides": 1}
    for name in defaults.keys() & attributes.keys():
        attributes[name] = layout.map_entries(attributes[name], defaults[name])
    return attributes


class _LayoutPropagator:
    """Rebuilds a graph node by node, with its layout changes deferred."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = GraphBuilder(graph)
        self.views: dict[int, _View] = {}
        self.copies: dict[tuple[int, tuple[int, ...], Shape], int] = {}

    def get_view(self, index: int) -> _View:
        """Returns where the original tensor `index` is stored."""
        return self.views.get(index) or _View(index, _Layout.make_identity(len(self.graph.tensors[index].shape)))

    def plan_copy(self, index: int, layout: _Layout) -> tuple[int, tuple[int, ...], Shape]:
        """Returns the stored tensor, the permutation and the final shape that give tensor `index` in `layout`."""
        shape = self.graph.tensors[index].shape
        view = self.get_view(index)
        source_axes = view.layout.list_stored_axes(shape)
        target_axes = layout.list_stored_axes(shape)
        ordered_axes = [source for _, source in sorted(zip(target_axes, source_axes, strict=True))]
        permutation: tuple[int, ...] = ()
        if ordered_axes != sorted(ordered_axes):
            positions = sorted(target_axes if layout.rank == view.layout.rank else source_axes)
            moved_axes = iter(ordered_axes)
            unit_axes = (axis for axis in range(view.layout.rank) if axis not in source_axes)
            permutation = tuple(
                next(moved_axes if axis in positions else unit_axes) for axis in range(view.layout.rank)
            )
        return view.storage, permutation, layout.map_entries(shape, 1)

    def count_new_transposes(self, indices: Sequence[int], layout: _Layout) -> int:
        """Returns the number of transposes that `materialize` would add for these tensors."""
        plans = {self.plan_copy(index, layout) for index in indices}
        return sum(bool(plan[1]) and plan not in self.copies for plan in plans)

    def materialize(self, index: int, layout: _Layout | None = None) -> int:
        """Returns a tensor that holds the original tensor `index` in `layout`, or else in its declared shape."""
        tensor = self.graph.tensors[index]
        is_declared = layout is None or layout == _Layout.make_identity(len(tensor.shape))
        if is_declared and index not in self.views:
            return index
        plan = source, permutation, shape = self.plan_copy(index, layout or _Layout.make_identity(len(tensor.shape)))
        if plan not in self.copies:
            copy = source
            if permutation:
                transposed_shape = [self.builder.tensors[source].shape[axis] for axis in permutation]
                copy = self.builder.add_data_movement("transpose", [copy], transposed_shape, permutation=permutation)
            if self.builder.tensors[copy].shape != shape:
                copy = self.builder.add_data_movement("reshape", [copy], shape, shape=shape)
            if copy != source and is_declared and source != index:
                # The copy is the original result of a layout change, and keeps that name.
                self.builder.nodes[-1] = replace(self.builder.nodes[-1], outputs=(index,))
                copy = index
            self.copies[plan] = copy
        return self.copies[plan]

    def rearrange_constant(self, index: int, layout: _Layout) -> int:
        """Returns a constant operand that broadcasts in `layout`."""
        tensor = self.graph.tensors[index]
        data = self.graph.constants[index]
        if data.size == 1 and data.ndim <= 1:
            return index
        data = data.reshape((1,) * (len(layout.axes) - data.ndim) + data.shape)
        order = np.argsort([axis or 0 for axis in layout.axes]).tolist()
        data = data.transpose(order).reshape(layout.map_entries(data.shape, 1))
        return self.builder.add_shared_constant(replace(tensor, shape=data.shape, data=data))

    def defer_layout_change(self, node: Node) -> bool:
        """Records the result of `node` as a view, if it is a layout change that can be deferred."""
        source, output = node.inputs[0], node.outputs[0]
        if node.op not in _LAYOUT_OPERATORS or source is None:
            return False
        before, after = self.graph.tensors[source], self.graph.tensors[output]
        view = self.get_view(source)
        if before.constant or before.variable or view.layout.rank > _MAX_RANK:
            return False
        if node.op == "transpose":
            axes = tuple(view.layout.axes[axis] for axis in node.attributes["permutation"])
            self.views[output] = _View(view.storage, _Layout(axes, view.layout.rank))
            return True
        lengths = _remove_unit_axes(after.shape)
        stored_axes = view.layout.list_stored_axes(before.shape)
        if lengths != _remove_unit_axes(before.shape):
            order = _find_storage_order(_remove_unit_axes(before.shape), stored_axes, lengths)
            # Without a pending transpose, a view only helps to keep later transposes at a supported rank.
            is_useful = stored_axes != sorted(stored_axes) or len(after.shape) > _MAX_RANK
            if order is None or not is_useful or len(lengths) >= _MAX_RANK:
                return False
            shape = (1, *(lengths[axis] for axis in order))
            storage = self.builder.add_data_movement("reshape", [view.storage], shape, shape=shape)
            view = _View(storage, _Layout.make_identity(len(shape)))
            stored_axes = [1 + order.index(axis) for axis in range(len(lengths))]
        remaining_axes = iter(stored_axes)
        axes = tuple(None if length == 1 else next(remaining_axes) for length in after.shape)
        self.views[output] = _View(view.storage, _Layout(axes, view.layout.rank))
        return True

    def choose_layout(self, node: Node) -> _Layout | None:
        """Returns the layout of an operand in which to run `node`, or `None` to run it as it is declared."""
        tensors = self.graph.tensors
        has_masks = any(value for name, value in node.attributes.items() if name.endswith("_mask"))
        is_movable = (
            is_table_lookup(self.graph, node)
            or FLOAT_OPERATORS[node.op].access_pattern in ("elementwise", "reduction", "pad", "slice")
            or node.op in ("concatenate", "reverse", "softmax", "strided_slice")
        )
        computed = [index for index in node.inputs if index is not None and not tensors[index].constant]
        ranks = {len(tensors[index].shape) for index in computed}
        output_shape = tensors[node.outputs[0]].shape
        if not is_movable or has_masks or len(ranks) != 1 or len(output_shape) > max(ranks):
            return None
        rank = ranks.pop()
        shapes = [tensors[index].shape for index in computed] + [output_shape] * (len(output_shape) == rank)
        used_axes = {axis for shape in shapes for axis in range(rank) if shape[axis] != 1}
        used_axes.update(_list_attribute_axes(node, rank))
        layouts = [self.views[index].layout for index in computed if index in self.views]
        candidates = [layout for layout in layouts if all(layout.axes[axis] is not None for axis in used_axes)]
        if node.op in ("argmax", "argmin") and len(_remove_unit_axes(output_shape)) > 1:
            # The device cannot transpose indices, so the remaining axes must stay in order.
            reduced = (layout.remove_axes(_list_attribute_axes(node, rank)) for layout in candidates)
            orders = [layout.list_stored_axes(output_shape) for layout in reduced]
            candidates = [layout for layout, order in zip(candidates, orders, strict=True) if order == sorted(order)]
        if node.op == "softmax":
            candidates = [layout for layout in candidates if layout.axes[-1] == layout.rank - 1]
        identity = _Layout.make_identity(rank)

        def compute_cost(layout: _Layout) -> tuple[int, int]:
            # The convolutions have `_MAX_RANK` axes, so that rank saves reshapes.
            return self.count_new_transposes(computed, layout), abs(layout.rank - _MAX_RANK)

        best = min([*candidates, identity], key=compute_cost)
        return None if best == identity else best

    def add_node(self, node: Node) -> None:
        """Appends `node` and the layout changes that its operands need."""
        if node.outputs and self.defer_layout_change(node):
            return
        layout = self.choose_layout(node) if len(node.outputs) == 1 else None
        inputs: list[int | None] = []
        for position, index in enumerate(node.inputs):
            if index is None or (layout and node.op == "gather" and position == 0):
                inputs.append(index)
            elif layout and self.graph.tensors[index].constant:
                inputs.append(self.rearrange_constant(index, layout))
            else:
                inputs.append(self.materialize(index, layout))
        if layout is None:
            self.builder.nodes.append(replace(node, inputs=tuple(inputs)))
            return
        self.builder.nodes.append(Node(node.op, tuple(inputs), node.outputs, _map_attributes(node, layout)))
        output = node.outputs[0]
        shape = self.graph.tensors[output].shape
        if len(shape) < len(layout.axes):
            layout = layout.remove_axes(_list_attribute_axes(node, len(layout.axes)))
        self.views[output] = _View(output, layout)
        self.builder.update_tensor(output, shape=layout.map_entries(shape, 1))

    def build_graph(self) -> Graph:
        """Returns the rebuilt graph, whose outputs have their declared shapes."""
        for node in self.graph.nodes:
            self.add_node(node)
        new_indices: dict[int, int] = {}
        for output in dict.fromkeys(self.graph.outputs):
            index = self.materialize(output)
            if index != output and (index in (*self.graph.inputs, *self.graph.outputs, *new_indices.values())):
                shape = self.graph.tensors[output].shape
                index = self.builder.add_data_movement("reshape", [index], shape, shape=shape)
            new_indices[output] = index
        signatures = tuple(
            Signature(old.key, old.inputs, {name: new_indices[index] for name, index in old.outputs.items()})
            for old in self.graph.signatures
        )
        outputs = tuple(new_indices[index] for index in self.graph.outputs)
        return self.builder.build_graph(outputs=outputs, signatures=signatures).remove_dead_code()


def _fold_transposes_into_weights(graph: Graph) -> Graph:
    """Removes each transpose that only permutes the features of a fully connected layer, by permuting its weights."""
    builder = GraphBuilder(graph)
    producers = {index: node for node in graph.nodes for index in node.outputs}
    use_counts = Counter([*graph.outputs, *(index for node in graph.nodes for index in node.inputs)])
    for node in graph.nodes:
        builder.nodes.append(node)
        if node.op != "fully_connected":
            continue
        x, weights = node.inputs[:2]
        assert x is not None and weights is not None
        chain = [x]
        while chain[-1] in producers and producers[chain[-1]].op == "reshape":
            chain += [index for index in producers[chain[-1]].inputs if index is not None]
        transpose = producers.get(chain[-1])
        is_exclusive = all(use_counts[index] == 1 for index in (*chain, weights))
        if transpose is None or transpose.op != "transpose" or not is_exclusive or weights not in graph.constants:
            continue
        source = transpose.inputs[0]
        assert source is not None
        source_shape, shape = graph.tensors[source].shape, graph.tensors[x].shape
        depth = graph.tensors[weights].shape[1]
        flat_indices = np.arange(math.prod(source_shape)).reshape(source_shape)
        rows = flat_indices.transpose(transpose.attributes["permutation"]).reshape(-1, depth)
        columns = rows - depth * np.arange(len(rows))[:, None]
        if (columns == columns[0]).all() and columns.max() < depth:
            builder.nodes.pop()
            builder.update_tensor(weights, data=graph.constants[weights][:, np.argsort(columns[0])])
            features = builder.add_data_movement("reshape", [source], shape, shape=shape)
            builder.nodes.append(replace(node, inputs=(features, *node.inputs[1:])))
    return remove_redundant_nodes(builder.build_graph())


def _count_layout_changes(graph: Graph) -> tuple[int, ...]:
    """Returns the number of transposes, of transposes that some runtime lacks, and of reshapes."""
    ranks = [len(node.attributes["permutation"]) for node in graph.nodes if node.op == "transpose"]
    return len(ranks), sum(rank > _MAX_RANK for rank in ranks), sum(node.op == "reshape" for node in graph.nodes)


def optimize_layouts(graph: Graph) -> Graph:
    """Returns an equivalent graph with fewer transposes, or as many and fewer reshapes, or else `graph` itself.

    The result of a moved operator keeps its name, but has its axes in another order.
    """
    optimized = _fold_transposes_into_weights(_LayoutPropagator(graph).build_graph())
    return min(graph, optimized, key=_count_layout_changes)
