"""Compares a board's dump with the reference: selects the inputs and the target, and decides the verdict."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from heliajax.errors import DefectWarning, HeliajaxError, require
from heliajax.formats.dumps import Dump, Sources, read_dump, read_inputs
from heliajax.formats.dumps.names import Names
from heliajax.formats.dumps.numbers import Notation
from heliajax.formats.dumps.reader import describe_reference_error
from heliajax.formats.dumps.vectors import Vectors
from heliajax.graph import Graph
from heliajax.graph.validation import validate_graph
from heliajax.quant import Target
from heliajax.quant.runtimes import RUNTIMES
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.runtime.input_checks import check_input_values
from heliajax.runtime.layerwise import compute_difference_mask
from heliajax.runtime.loading import Source, load, load_with_overrides, read_model_bytes, read_target
from heliajax.runtime.model import Model
from heliajax.tools.diff_result import Diff, format_count
from heliajax.tools.layer_comparison import LayerComparison


def diff(
    model: Model | Source,
    dump: Sources,
    *,
    inputs: Sources | None = None,
    stream: bool | None = None,
    notation: Notation = "decimal",
) -> Diff:
    """Compares the tensors that a board dumped with those that `model` computes.

    If `inputs` come from `export_vectors`, the target is that of their manifest. Otherwise it is the model's.

    Args:
        model: A `Model`, or the path or bytes of a `.tflite` file.
        dump: A `.npz`, `.npy`, raw `.bin`, serial log or CSV file, a directory of them, a dict from labels to
            arrays or files, or a list of these. A label is `input_N`, `output_N`, `tensor_<index>` or a tensor's
            name. An array has the tensor's dtype, and its shape or a flat one, optionally after an axis of samples.
        inputs: The inputs, if `dump` lacks them: a directory from `export_vectors`, or any form of `dump`.
        stream: Whether state carried from each sample to the next. Defaults to the manifest's value, or else false.
        notation: How text shows integers: `"decimal"`, `"unsigned"` (-1 as 255) or `"hex"` (without `0x`).

    Returns:
        The result. `matches` is the verdict, `first` the first tensor that differs, and `explanations` the builds
        that reproduce the dump. `str()` and `as_json()` give what the command prints.

    Raises:
        HeliajaxError: If the dump is unreadable, ambiguous, has nothing to compare, or was written by
            `export_vectors`; if it matches but has unlabelled values that fit a tensor; or if `model` was given a
            target other than the manifest's.

    Examples:
        >>> import numpy as np
        >>> from flax import nnx
        >>> import heliajax as hj
        >>> x = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
        >>> net = nnx.Sequential(hj.nn.Quantize(), hj.nn.Linear(4, 3, rngs=nnx.Rngs(0)))
        >>> _ = net(x)
        >>> net.eval()
        >>> model = hj.convert(net, x[:1])
        >>> inputs = model.inputs[0].quantize(x)
        >>> outputs = model(inputs)
        >>> outputs[1, 2] ^= 1  # A board with one incorrect bit.
        >>> result = hj.diff(model, {"input_0": inputs, "output_0": outputs})
        >>> result.matches, result.first.sample, result.first.index
        (False, 1, (0, 2))
    """
    # `DEFAULT_TARGET` itself marks a model that was loaded or converted without `target=`.
    target = model.target if isinstance(model, Model) else DEFAULT_TARGET
    target_options = {} if target is DEFAULT_TARGET else asdict(target)
    return compare_dump(model, dump, inputs, stream, notation, target_options)


def compare_dump(
    source: Model | Source,
    dump: Sources,
    inputs: Sources | None,
    stream: bool | None,
    notation: Notation,
    target_options: Mapping[str, Any],
) -> Diff:
    """Implements `diff`. `target_options` has the fields of `Target` that the user set explicitly."""
    # The result lists the defects that concern this dump, on the target that is selected below.
    with warnings.catch_warnings(action="ignore", category=DefectWarning):
        model = source if isinstance(source, Model) else _load_for_any_runtime(source, target_options)
    graph = model.graph
    require(graph.inputs, "the model has no inputs")
    board = read_dump(graph, dump, notation)
    provided = Dump()
    if inputs is not None:
        provided = read_inputs(graph, inputs, notation, lambda: _compute_digests(source, model))
    for path in board.paths:
        require(not any(export.contains_file(path) for export in provided.exports), describe_reference_error(path))

    default_target = model.target if isinstance(source, Model) else read_target(source, target_options)
    target = _select_target(default_target, target_options, provided.exports)
    if target != model.target:
        errors = validate_graph(graph, target)
        require(not errors, "\n  ".join(["the model cannot run exactly:", *errors]))
    if stream is None:
        stream = any(export.carries_state for export in provided.exports)
    input_arrays = _collect_inputs(graph, board.tensors + provided.tensors)
    check_input_values(graph, input_arrays)
    sample_count = len(input_arrays[0])
    for index, values in [*zip(graph.inputs, input_arrays, strict=True), *board.tensors]:
        require(
            len(values) == sample_count,
            f"{graph.names[index]} has {format_count(len(values), 'sample')}, but input_0 has {sample_count}",
        )
    dumped = _select_computed_tensors(graph, board)

    comparison = LayerComparison(graph, input_arrays, dumped)
    mismatches = comparison.find_mismatches(target, stream)
    result = Diff(
        target=target,
        samples=sample_count,
        compared=tuple(dict.fromkeys(graph.names[index] for index, _ in dumped)),
        mismatches=mismatches,
        skipped=(*(entry.description for entry in board.skipped), *_describe_unused_tensors(graph, board, provided)),
        values=sum(values.size for _, values in dumped),
        state=("carried" if stream else "reset") if graph.variables else None,
    )
    if not mismatches:
        _require_no_ignored_tensor(graph, board, sample_count)
        return result

    explanations, partial = comparison.find_explanations(target, stream, mismatches[0].position)
    if explanations:
        return replace(result, explanations=explanations)
    suspects = {name for mismatch in mismatches if not mismatch.inherited for name in mismatch.suspects}
    defects = tuple(finding for finding in Model(graph, target).defects if finding.node in suspects)
    return replace(result, partial=partial, defects=defects)


def _load_for_any_runtime(source: Source, target_options: Mapping[str, Any]) -> Model:
    """Loads a model, for another runtime if its own target refuses it. A manifest may still select the target."""
    try:
        return load_with_overrides(source, target_options)
    except HeliajaxError:
        for runtime in RUNTIMES:
            with contextlib.suppress(HeliajaxError):
                return load(source, target=Target(runtime=runtime))
        raise


def _compute_digests(source: Model | Source, model: Model) -> set[str]:
    """Returns the SHA-256 of each form of the model that `export_vectors` may have recorded."""
    contents = [model.to_bytes()]
    if isinstance(source, bytes | bytearray | memoryview):
        contents.append(bytes(source))
    elif model.source_path and model.source_path.is_file():
        contents.append(bytes(read_model_bytes(model.source_path)))
    return {hashlib.sha256(content).hexdigest() for content in contents}


def _select_target(default: Target, options: Mapping[str, Any], exports: list[Vectors]) -> Target:
    """Returns the target of the exported vectors, or `default` without any. Raises if `options` conflict with it."""
    if not exports:
        return default
    first = exports[0]
    for export in exports[1:]:
        require(
            export.target == first.target,
            f"the vectors in {first.directory} and {export.directory} are for different targets; pass only one",
        )
    for name, value in options.items():
        exported_value = getattr(first.target, name)
        require(
            value == exported_value,
            f"{name} is {value!r}, but the vectors in {first.directory} were exported for {exported_value!r};"
            f" do not set the target, or export the vectors with --{name} {value}",
        )
    return first.target


def _collect_inputs(graph: Graph, tensors: list[tuple[int, np.ndarray]]) -> list[np.ndarray]:
    arrays = []
    for input_number, input_index in enumerate(graph.inputs):
        label = f"input_{input_number}"
        copies = [values for index, values in tensors if index == input_index]
        require(copies, f"the dump has no {label}; add it, or pass the inputs with --inputs")
        require(
            all(np.array_equal(values, copies[0], equal_nan=True) for values in copies),
            f"{label} is given twice with different values; the board did not run on those inputs",
        )
        arrays.append(copies[0])
    return arrays


def _select_computed_tensors(graph: Graph, board: Dump) -> list[tuple[int, np.ndarray]]:
    """Returns the dumped tensors that a layer computes. Raises if there are none, or if a constant differs."""
    for index, values in board.tensors:
        constant = graph.tensors[index].data
        if graph.tensors[index].constant and constant is not None:
            name = graph.names[index]
            require(
                not compute_difference_mask(values, constant).any(),
                f"{name} differs from the model's constant; check the model",
            )
    computed = {index for node in graph.nodes for index in node.outputs}
    dumped = [(index, values) for index, values in board.tensors if index in computed]
    require(dumped, "nothing to compare: the dump holds only inputs; add output_0, or any tensor by its name")
    return dumped


def _describe_unused_tensors(graph: Graph, board: Dump, provided: Dump) -> list[str]:
    """Describes the results that another dump, passed as the inputs, holds besides them."""
    if provided.exports or (provided.paths and provided.paths == board.paths):
        return []
    names = dict.fromkeys(graph.names[index] for index, _ in provided.tensors if index not in graph.inputs)
    return [f"{', '.join(names)} in --inputs, which supplies only inputs"] if names else []


def _fits_tensor(value_count: int, sample_size: int, sample_count: int) -> bool:
    """Returns whether `value_count` values are whole samples of a tensor, and at most `sample_count` of them."""
    if sample_size <= 1:
        # Any list is a multiple of one value, so only an exact length counts.
        return value_count in (1, sample_count)
    return 0 < value_count <= sample_count * sample_size and value_count % sample_size == 0


def _require_no_ignored_tensor(graph: Graph, board: Dump, sample_count: int) -> None:
    """Raises if a skipped list of numbers could be the values of a computed tensor."""
    computed = [index for index in Names(graph).indices if index not in graph.inputs]
    skipped_by_count = {entry.count: entry for entry in reversed(board.skipped)}
    # Outputs come first, because a list is most likely to be one.
    for index in sorted(computed, key=lambda index: index not in graph.outputs):
        sample_size = math.prod(graph.tensors[index].shape)
        for entry in skipped_by_count.values():
            if _fits_tensor(entry.count, sample_size, sample_count):
                raise HeliajaxError(
                    f"{entry.description}; they fit {graph.names[index]} and were not compared, so there is no"
                    " verdict; print them directly after a tensor's name, or delete them"
                )
