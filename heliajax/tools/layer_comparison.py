"""Compares dumped tensors with each layer's output, and searches for the build that reproduces them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from heliajax.graph import Graph, Node
from heliajax.quant import Target
from heliajax.quant.runtimes import CURRENT_RUNTIMES
from heliajax.runtime.layerwise import Build, Layerwise, TensorValues, compute_difference_mask
from heliajax.tools.diff_result import Mismatch
from heliajax.tools.target_variants import Variant, list_variants


@dataclass(frozen=True)
class _Difference:
    layer_index: int
    tensor_index: int
    expected: np.ndarray
    actual: np.ndarray


class LayerComparison:
    """Compares `dumped`, pairs of a tensor index and its values, with what `graph` computes from `inputs`."""

    def __init__(self, graph: Graph, inputs: list[np.ndarray], dumped: Iterable[tuple[int, np.ndarray]]) -> None:
        self.graph, self.inputs = graph, inputs
        self.layers = Layerwise(graph, len(inputs[0]))
        self.copies: dict[int, list[np.ndarray]] = {}
        for index, values in dumped:
            self.copies.setdefault(index, []).append(values)

    def find_mismatches(self, target: Target, stream: bool) -> tuple[Mismatch, ...]:
        """Returns each dumped tensor that differs, in execution order."""
        differences = self._find_differences(target, stream)
        faulty = {difference.tensor_index for difference in differences[:1]}
        if len(differences) > 1:
            # Run each layer on the board's own values. A layer that still differs is itself at fault.
            overrides = {index: copies[0] for index, copies in self.copies.items()}
            overrides |= {difference.tensor_index: difference.actual for difference in differences}
            faulty |= {difference.tensor_index for difference in self._find_differences(target, stream, overrides)}
        return tuple(self._summarize_difference(entry, entry.tensor_index not in faulty) for entry in differences)

    def find_explanations(
        self, target: Target, stream: bool, first_layer_index: int
    ) -> tuple[tuple[Variant, ...], tuple[Variant, ...]]:
        """Returns the nearest builds that reproduce the whole dump, and else those that pass `first_layer_index`."""
        complete: list[Variant] = []
        partial: list[Variant] = []
        for variant, carries_state in self._list_candidates(target, stream):
            if complete and len(variant.changes) > len(complete[0].changes):
                break
            failing_index = self._find_failing_layer(variant.assign_targets(self.graph), carries_state)
            if failing_index is not None and failing_index <= first_layer_index:
                continue
            accepted = complete if failing_index is None else partial
            # A build with one rounding flag is reported only if no build with both flags or neither fits.
            # Likewise, a superseded runtime is reported only if no current one fits.
            is_uniform = variant.target == variant.fallback
            is_current = (
                variant.target.runtime in (*CURRENT_RUNTIMES, target.runtime) or variant.target.core == "reference"
            )
            if not accepted or (is_uniform and is_current and len(variant.changes) == len(accepted[0].changes)):
                accepted.append(variant)
        return tuple(complete), () if complete else tuple(partial)

    def _list_candidates(self, target: Target, stream: bool) -> list[tuple[Variant, bool]]:
        """Returns each other build and whether it carries state, those with the fewest changes first."""
        variants = list_variants(target, self.graph, includes_runtimes=True)
        candidates = [(variant, stream) for variant in variants]
        if self.graph.variables and len(self.inputs[0]) > 1:
            change = "state that is reset before each sample" if stream else "state that carries over (--stream)"
            for variant in [Variant((), target, target), *variants]:
                candidates.append((replace(variant, changes=(change, *variant.changes)), not stream))
        return sorted(candidates, key=lambda candidate: len(candidate[0].changes))

    def _find_differing_copy(self, index: int, expected: np.ndarray) -> np.ndarray | None:
        return next(
            (actual for actual in self.copies.get(index, ()) if compute_difference_mask(actual, expected).any()), None
        )

    def _find_differences(self, build: Build, stream: bool, overrides: TensorValues | None = None) -> list[_Difference]:
        differences = []
        layers = self.layers.run_layers(build, self.inputs, stream=stream, overrides=overrides)
        for layer_index, (node, _, results) in enumerate(layers):
            for index in node.outputs:
                if (actual := self._find_differing_copy(index, results[index])) is not None:
                    differences.append(_Difference(layer_index, index, results[index], actual))
        return differences

    def _find_failing_layer(self, build: Build, stream: bool) -> int | None:
        """Returns the index of the first layer that differs. Later layers are not compiled."""

        def differs(node: Node, results: TensorValues) -> bool:
            return any(self._find_differing_copy(index, results[index]) is not None for index in node.outputs)

        layers = list(self.layers.run_layers(build, self.inputs, stream=stream, stop_after=differs))
        last_node, _, last_results = layers[-1]
        return len(layers) - 1 if differs(last_node, last_results) else None

    def _list_suspects(self, layer_index: int) -> tuple[str, ...]:
        """Returns the names of a layer and of its ancestors back to the nearest dumped tensors."""
        suspects: list[Node] = []
        unverified: set[int] = set()
        for node in self.graph.nodes[layer_index::-1]:
            if not suspects or unverified.intersection(self.layers.list_results(node)):
                suspects.append(node)
                unverified |= set(self.layers.list_operands(node)) - set(self.copies)
        return tuple(self.graph.get_node_name(node) for node in reversed(suspects))

    def _summarize_difference(self, difference: _Difference, is_inherited: bool) -> Mismatch:
        expected, actual = difference.expected, difference.actual
        mask = compute_difference_mask(expected, actual)
        first = tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))
        largest = np.abs(expected[mask].astype(np.float64) - actual[mask]).max().item()
        if actual.dtype.kind != "f":
            largest = int(largest)
        return Mismatch(
            name=self.graph.names[difference.tensor_index],
            position=difference.layer_index,
            operator=self.graph.nodes[difference.layer_index].op,
            count=int(mask.sum()),
            size=mask.size,
            largest=largest if np.isfinite(largest) else None,
            sample=first[0],
            index=first[1:],
            expected=_to_json_number(expected[first]),
            found=_to_json_number(actual[first]),
            region=tuple(_compute_extent(mask, axis) for axis in range(1, mask.ndim)),
            inherited=is_inherited,
            suspects=self._list_suspects(difference.layer_index),
        )


def _to_json_number(value: np.generic) -> int | float | str:
    return value.item() if np.isfinite(value.item()) else str(value)


def _compute_extent(mask: np.ndarray, axis: int) -> tuple[int, int]:
    """Returns the lowest and highest index along `axis` at which `mask` has a true element."""
    other_axes = tuple(other for other in range(mask.ndim) if other != axis)
    indices = np.flatnonzero(mask.any(axis=other_axes))
    return int(indices[0]), int(indices[-1])
