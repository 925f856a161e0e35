"""Makes a model smaller and cheaper without changing its integers."""

import warnings
from typing import NamedTuple

from heliajax.errors import DefectWarning
from heliajax.formats.tflite.arena import ArenaModel
from heliajax.graph import Graph
from heliajax.quant import Target
from heliajax.runtime.loading import Source, load, read_model_bytes
from heliajax.runtime.model import Model
from heliajax.runtime.optimization import optimize_graph


class Footprint(NamedTuple):
    """The size of a model on the device.

    Attributes:
        operators: The number of operators in the file.
        flash_bytes: The size of the file.
        planned_bytes: The part of the arena that holds activations and scratch buffers.
        arena_bytes: The whole arena, which is `total_bytes` in the report of `inspect`.
    """

    operators: int
    flash_bytes: int
    planned_bytes: int
    arena_bytes: int


class Optimization(NamedTuple):
    """The result of `optimize`.

    Attributes:
        model: A model with the same inputs, outputs and integers.
        before: The size of the original.
        after: The size of `model`.
    """

    model: Model
    before: Footprint
    after: Footprint


def _measure_footprint(data: bytes, graph: Graph, target: Target) -> Footprint:
    model = ArenaModel(data, graph)
    arena = model.measure_arena(target, model.stored_offsets)
    return Footprint(len(model.schedule.steps), len(data), arena.planned_bytes, arena.total_bytes)


def optimize(model: Model | Source, *, target: Target | None = None, memory_plan: bool = True) -> Optimization:
    """Removes operators and constants that a model does not need, and plans its memory. Writes no file.

    The result gives the same integers, triggers no additional defect, and never needs a larger arena.

    Args:
        model: A `Model`, or the path or bytes of a model file. It is not modified.
        target: The build whose arena is minimized. By default, the model's own.
        memory_plan: Whether the file may hold an offline memory plan. An interpreter with `preserve_all_tensors`
            refuses such a file.

    Returns:
        The optimized `model`, and the `operators`, `flash_bytes`, `planned_bytes` and `arena_bytes` of `before`
        and `after`.

    Raises:
        HeliajaxError: The file is damaged or has operators that cannot run exactly.

    Examples:
        >>> import heliajax as hj
        >>> import numpy as np
        >>> from flax import nnx
        >>> x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(1, 64)
        >>> network = nnx.Sequential(hj.nn.Quantize(), hj.nn.Tanh())
        >>> _ = network(x)  # Sets the ranges.
        >>> network.eval()
        >>> result = hj.optimize(hj.convert(network, x, optimize=False))
        >>> result.before.planned_bytes, result.after.planned_bytes
        (128, 64)
    """
    if isinstance(model, Model):
        data = model.to_bytes()
    else:
        with warnings.catch_warnings(action="ignore", category=DefectWarning):
            source, model = model, load(model, target=target)
        data = bytes(read_model_bytes(source))
    target = target or model.target
    optimized = Model(optimize_graph(model.graph, target, memory_plan=memory_plan), target)
    before = _measure_footprint(data, model.graph, target)
    return Optimization(optimized, before, _measure_footprint(optimized.to_bytes(), optimized.graph, target))
