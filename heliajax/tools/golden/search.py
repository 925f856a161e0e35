"""Defines the coverage goals of a set of samples, and searches for samples that meet them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from heliajax.graph import Node
from heliajax.quant import Target
from heliajax.runtime.layerwise import Build, Layerwise, TensorValues, compute_difference_mask
from heliajax.tools.golden.inputs import InputGenerator
from heliajax.tools.target_variants import Variant, list_variants

DEFAULT_MAX_SAMPLES = 32
"""The largest number of samples that is exported unless the caller gives a count."""

LAYER_GOAL_KINDS = ("rounding", "lowest", "highest")

# The search budget counts computed values, never seconds, so that every machine finds the same samples.
_MAX_COMPUTED_VALUES = 2**28
_MAX_CANDIDATES = 2**14
_MIN_POPULATION_SIZE = 32
_MIN_GENERATIONS = 2
_DEFAULT_RANDOM_SAMPLES = 2
_MAX_SCORED_HEADROOM = 64


class Goal(NamedTuple):
    """A condition that at least one sample should meet.

    Attributes:
        kind: `"outputs"`: the model's outputs differ in another build. `"rounding"`: a layer's output differs under
            the other rounding. `"lowest"`, `"highest"`: a layer's output reaches that limit.
        subject: The build or the layer.
    """

    kind: str
    subject: Node | Variant


class Goals:
    """The goals of a graph. `limits` holds the minimum and maximum output of each layer that clamps.

    Attributes:
        builds: The target of each layer, for each build that is one setting away from `target` and computes
            something different.
        all: Every goal. Those of `builds` come first.
    """

    def __init__(self, layers: Layerwise, target: Target, limits: Mapping[Node, tuple[int, int]]) -> None:
        self.layers = layers
        self._target = target
        self._limits = limits
        nodes = layers.graph.nodes
        neighbors = [variant for variant in list_variants(target, layers.graph) if len(variant.changes) == 1]
        self._other_rounding = next(
            variant.target for variant in neighbors if variant.target.rounding != target.rounding
        )

        self.builds: dict[Variant, dict[Node, Target]] = {}
        for variant in neighbors:
            build = variant.assign_targets(layers.graph)
            known_builds: list[Build] = [target, *self.builds.values()]
            if not any(self._are_equivalent(build, known_build) for known_build in known_builds):
                self.builds[variant] = build

        self.all = [Goal("outputs", variant) for variant in self.builds]
        self.all += [
            Goal("rounding", node)
            for node in nodes
            if not layers.is_same_computation(node, target, self._other_rounding)
        ]
        self.all += [Goal(kind, node) for node in limits for kind in ("lowest", "highest")]

    def compute_scores(self, inputs: Sequence[np.ndarray], goals: Sequence[Goal], stream: bool = False) -> np.ndarray:
        """Returns `(len(goals), N)` scores: 0 or more where a sample meets a goal, otherwise higher when closer."""
        layers = self.layers
        sample_count = len(inputs[0])
        scores = {}
        values = dict(zip(layers.graph.inputs, inputs, strict=True))
        for node, operands, results in layers.run_layers(self._target, inputs, stream=stream):
            values |= results
            if node in self._limits:
                minimum, maximum = self._limits[node]
                output = results[node.outputs[0]].reshape(sample_count, -1)
                scores[Goal("lowest", node)] = minimum - output.min(axis=1, initial=maximum).astype(float)
                scores[Goal("highest", node)] = output.max(axis=1, initial=minimum).astype(float) - maximum
            if Goal("rounding", node) in goals:
                other_results = layers.run_layer(node, self._other_rounding, operands, sample_count)
                scores[Goal("rounding", node)] = _score_difference(results, other_results, list(results))
        for variant, build in self.builds.items():
            if Goal("outputs", variant) in goals:
                other_values = layers.run(build, inputs, stream=stream)
                scores[Goal("outputs", variant)] = _score_difference(values, other_values, layers.graph.outputs)
        return np.array([scores[goal] for goal in goals]).reshape(len(goals), sample_count)

    def find_matching_samples(self, inputs: Sequence[np.ndarray], stream: bool) -> dict[Goal, list[int]]:
        """Returns, for every goal, the indices of the samples that meet it."""
        is_met = self.compute_scores(inputs, self.all, stream) >= 0
        return {goal: np.flatnonzero(row).tolist() for goal, row in zip(self.all, is_met, strict=True)}

    def _are_equivalent(self, first: Build, second: Build) -> bool:
        return all(self.layers.is_same_computation(node, first, second) for node in self.layers.graph.nodes)


def _score_difference(expected: TensorValues, actual: TensorValues, tensor_indices: Sequence[int]) -> np.ndarray:
    """Returns 0 for each sample in which any of the tensors differ.

    Other samples score from -1 to -0.5: higher with more values far from saturation, where a difference can appear.
    """
    differences = []
    headroom_scores = []
    for index in tensor_indices:
        values = expected[index].reshape(len(expected[index]), -1)
        differences.append(compute_difference_mask(values, actual[index].reshape(values.shape)).any(axis=1))
        headroom = np.zeros(values.shape)
        if values.dtype.kind in "iu":
            type_range = np.iinfo(values.dtype)
            float_values = values.astype(float)
            headroom = np.minimum(float_values - type_range.min, type_range.max - float_values)
        total_headroom = np.minimum(headroom, _MAX_SCORED_HEADROOM).sum(axis=1)
        headroom_scores.append(total_headroom / (2 * _MAX_SCORED_HEADROOM * max(values.shape[1], 1)))
    return np.where(np.any(differences, axis=0), 0.0, np.mean(headroom_scores, axis=0) - 1)


def search_samples(goals: Goals, seed: int, sample_count: int | None) -> tuple[list[np.ndarray], list[str]]:
    """Returns the samples of each input, and the origin of each sample: `"searched"`, `"extreme"` or `"random"`."""
    generator = InputGenerator(goals.layers.graph, seed)
    extreme_rows = generator.generate_extremes()
    candidate_rows = _evolve_candidates(goals, generator, extreme_rows)
    searched_rows = _select_covering_rows(goals, generator, candidate_rows)
    if sample_count is None:
        reserved_count = len(extreme_rows) + _DEFAULT_RANDOM_SAMPLES
        searched_rows = searched_rows[: DEFAULT_MAX_SAMPLES - reserved_count]
        sample_count = len(searched_rows) + reserved_count

    # In order of priority, since a small `sample_count` drops the last groups.
    groups = [("searched", searched_rows), ("random", generator.generate_uniform(1)), ("extreme", extreme_rows)]
    remaining_count = sample_count - sum(len(rows) for _, rows in groups)
    groups.append(("random", generator.generate_uniform(max(remaining_count, 0))))
    all_rows = np.concatenate([rows for _, rows in groups])
    origins = [origin for origin, rows in groups for _ in rows]
    return generator.decode_rows(all_rows[:sample_count]), origins[:sample_count]


def _evolve_candidates(goals: Goals, generator: InputGenerator, initial_rows: np.ndarray) -> np.ndarray:
    """Returns a row for each goal that the search met. Each generation mutates the best rows of the unmet goals."""
    layers = goals.layers
    population_size = layers.chunk * math.ceil(_MIN_POPULATION_SIZE / layers.chunk)
    activation_count = sum(math.prod(tensor.shape) for tensor in layers.graph.tensors if not tensor.constant)
    # Generating a row costs about as much as computing 8 values for each of its elements.
    values_per_candidate = activation_count + 8 * generator.row_size
    candidate_count = min(_MAX_CANDIDATES, _MAX_COMPUTED_VALUES // values_per_candidate)
    generation_count = max(candidate_count // population_size, _MIN_GENERATIONS)

    best_scores: dict[Goal, float] = {}
    best_rows: dict[Goal, np.ndarray] = {}
    unmet_goals = goals.all
    population = np.concatenate([initial_rows, generator.generate_noise(population_size - len(initial_rows))])
    for _ in range(generation_count if unmet_goals else 0):
        scores = goals.compute_scores(generator.decode_rows(population), unmet_goals)
        met_goal_counts = (scores >= 0).sum(axis=0)
        for goal, goal_scores in zip(unmet_goals, scores, strict=True):
            # Among rows with the highest score, prefer the one that meets the most goals.
            best_index = np.lexsort((met_goal_counts, goal_scores))[-1]
            if goal not in best_scores or goal_scores[best_index] >= best_scores[goal]:
                best_scores[goal] = goal_scores[best_index]
                best_rows[goal] = population[best_index].copy()
        unmet_goals = [goal for goal in unmet_goals if best_scores[goal] < 0]
        if not unmet_goals:
            break
        population = _generate_population(generator, {goal: best_rows[goal] for goal in unmet_goals}, population_size)

    unique_rows = {row.tobytes(): row for goal, row in best_rows.items() if best_scores[goal] >= 0}
    return np.array(list(unique_rows.values())).reshape(len(unique_rows), generator.row_size)


def _generate_population(generator: InputGenerator, best_rows: Mapping[Goal, np.ndarray], size: int) -> np.ndarray:
    """Returns `size` rows: three quarters are mutations of `best_rows`, and the rest are new noise."""
    noise_count = size // 4
    # Detecting a wrong build matters most, so each such goal weighs as much as all the layer goals together.
    weights = np.array([len(best_rows) if goal.kind == "outputs" else 1 for goal in best_rows])
    parent_indices = generator.rng.choice(len(best_rows), size - noise_count, p=weights / weights.sum())
    rows = list(best_rows.values())
    parents = np.stack([rows[index] for index in parent_indices])
    return np.concatenate([generator.mutate_rows(parents), generator.generate_noise(noise_count)])


def _select_covering_rows(goals: Goals, generator: InputGenerator, rows: np.ndarray) -> np.ndarray:
    """Returns a greedy weighted set cover: few of `rows` that meet the same goals as all of them, the best first."""
    if len(rows) == 0:
        return rows
    is_met = goals.compute_scores(generator.decode_rows(rows), goals.all) >= 0
    weights_by_kind = {"outputs": len(goals.all) ** 2, "rounding": len(goals.all)}
    weights = np.array([weights_by_kind.get(goal.kind, 1) for goal in goals.all])
    if goals.builds:
        # The first build outweighs the others together, so that sample 0 detects it if any row does.
        weights[0] *= len(goals.builds)

    selected_indices = []
    while (gains := weights @ is_met).any():
        best_index = gains.argmax()
        selected_indices.append(best_index)
        weights = np.where(is_met[:, best_index], 0, weights)
    return rows[selected_indices]
