"""Rewrites a model to avoid the defects of the device library."""

import warnings
from typing import NamedTuple

from heliajax.device.defects import Finding
from heliajax.device.repair import repair_graph
from heliajax.errors import DefectWarning
from heliajax.quant import Target
from heliajax.runtime.loading import Source, load
from heliajax.runtime.model import Model
from heliajax.runtime.optimization import renew_memory_plan


class Repair(NamedTuple):
    """The result of `repair`.

    Attributes:
        model: A model with the same inputs, outputs and integers.
        mended: The defects that were repaired.
        left: The unresolved defects, which have no rewrite.
    """

    model: Model
    mended: list[Finding]
    left: list[Finding]


def repair(model: Model | Source, *, target: Target | None = None) -> Repair:
    """Rewrites each layer that triggers a defect of the device library on any core. Writes no file.

    Args:
        model: A `Model`, or the path or bytes of a model file. It is not modified.
        target: The build whose integers are preserved. By default the model's own, as `load` chooses it for a file.

    Returns:
        The rewritten model, the repaired defects and the unresolved defects.

    Raises:
        HeliajaxError: If the file is damaged or has operators that cannot run exactly.

    Examples:
        >>> import heliajax as hj
        >>> import numpy as np
        >>> from flax import nnx
        >>> x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
        >>> network = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(4, 2, rngs=nnx.Rngs(0)))
        >>> _ = network(x)  # Sets the ranges.
        >>> network.eval()
        >>> result = hj.repair(hj.convert(network, x[:1]))
        >>> result.left, result.model.defects
        ([], [])
    """
    if not isinstance(model, Model):
        with warnings.catch_warnings(action="ignore", category=DefectWarning):
            model = load(model, target=target)
    target = target or model.target
    graph, repaired_defects, unresolved_defects = repair_graph(model.graph, target)
    if repaired_defects:
        graph = renew_memory_plan(graph, target)
    return Repair(Model(graph, target), repaired_defects, unresolved_defects)
