"""The target that a model was converted for, as an entry in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from heliajax.errors import HeliajaxError
from heliajax.graph.ir import Graph
from heliajax.quant import Target
from heliajax.quant.target import DEFAULT_TARGET

TARGET_KEY = "heliajax_target"


def record_target(graph: Graph, target: Target) -> Graph:
    """Returns `graph` with `target` in its metadata as JSON, in place of any earlier one."""
    other_entries = [(key, data) for key, data in graph.metadata if key != TARGET_KEY]
    return replace(graph, metadata=(*other_entries, (TARGET_KEY, json.dumps(asdict(target)).encode())))


def read_recorded_target(graph: Graph) -> Target | None:
    """Returns the target in the metadata of `graph`, or `None` if there is none.

    Raises:
        HeliajaxError: The entry is damaged, or names a target that this release does not have.
    """
    data = dict(graph.metadata).get(TARGET_KEY)
    if data is None:
        return None
    try:
        target = Target.from_fields(json.loads(data))
    except (ValueError, RecursionError, HeliajaxError) as error:
        raise HeliajaxError(
            f"the target in the metadata {TARGET_KEY} cannot be read ({error}); pass target= or --runtime"
        ) from None
    # `diff` recognizes a target that the user did not choose by its identity.
    return DEFAULT_TARGET if target == DEFAULT_TARGET else target


def override_recorded_target(graph: Graph, fields: Mapping[str, Any]) -> Target:
    """Returns the target recorded in `graph` with `fields` replaced, or `Target(**fields)` if there is no record.

    A `runtime` among the fields starts from that runtime's own defaults, as `Target(runtime=...)` does.
    """
    recorded = None if "runtime" in fields else read_recorded_target(graph)
    return replace(recorded, **fields) if recorded else Target(**fields)
