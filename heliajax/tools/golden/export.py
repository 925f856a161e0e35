"""Writes the directory of reference inputs and outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from heliajax.errors import require
from heliajax.formats import c_source
from heliajax.formats.atomic_directory import compute_sha256, read_manifest, write_directory
from heliajax.formats.atomic_file import StrPath
from heliajax.formats.dumps import Names
from heliajax.formats.npz_writer import encode_npz
from heliajax.formats.tflite.arena import estimate_arena
from heliajax.graph import Graph, Node
from heliajax.graph.interpreter import resets_to_initial_state
from heliajax.quant import Target
from heliajax.runtime.datasets import Data
from heliajax.runtime.loading import Source
from heliajax.runtime.model import Model
from heliajax.tools.golden.layouts import generate_case_headers
from heliajax.tools.golden.search import LAYER_GOAL_KINDS, Goal, Goals, search_samples
from heliajax.tools.golden.selftest import generate_model_files, generate_selftest_files
from heliajax.tools.golden.subject import Subject, prepare_kernel, prepare_model, require_exportable_size


def export_vectors(
    source: Model | Source | Callable[..., Any],
    folder: StrPath,
    data: Data | None = None,
    *,
    samples: int | None = None,
    seed: int = 0,
    stream: bool = False,
    name: str = "golden",
    target: Target | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Writes reference inputs and outputs as `.npz` files and as C.

    The same arguments give the same bytes. Either all files are written or none. An export replaces the previous
    export of the same `name`, and keeps every other file in the directory.

    Args:
        source: A `Model`, the path or bytes of a model file, or a function of `heliajax.kernels` or `heliajax.quant`.
        folder: The output directory. If it holds an export with another `name`, this export's manifest, `.npz` files
            and layer headers go in the subdirectory `{name}_vectors`.
        data: Samples, as `run` takes them. Without it, inputs are generated: random, extreme, and searched for
            rounding ties and saturation. For a kernel it is a dict of the arguments, in which a
            `jax.ShapeDtypeStruct` stands for an input to generate.
        samples: The number of samples. By default the first 32 of `data`, or as many as the search needs.
        seed: The seed of the generated inputs.
        stream: Carry a stateful model's state from each sample to the next, instead of resetting it. This is
            always done for a model whose initial state the device's `Reset()` does not restore.
        name: The prefix of C symbols and file names.
        target: The build to match. By default the `Model`'s own.
        force: Also replace files that were modified or that heliajax did not write.

    Returns:
        The contents of `manifest.json`.

    Raises:
        HeliajaxError: If an argument is invalid, or if a file to replace is an input, is read-only, or needs `force`.
        OSError: If a file cannot be read or written.

    Examples:
        >>> import tempfile
        >>> import heliajax as hj
        >>> import numpy as np
        >>> arguments = {"val": np.int32([100, -100]), "multiplier": 2**30, "shift": -1}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     manifest = hj.export_vectors(hj.quant.requantize, directory, arguments)
        ...     np.load(f"{directory}/golden.npz")["output_0"].tolist()
        [25, -25]
        >>> "golden_selftest.c" in manifest["files"]
        True
    """
    c_source.require_identifier(name)
    is_valid_count = samples is None or (isinstance(samples, int) and samples > 0)
    require(is_valid_count, f"samples is {samples}; it must be 1 or more")
    require(isinstance(seed, int) and seed >= 0, f"seed is {seed}; it must be an integer, 0 or more")

    if callable(source) and not isinstance(source, Model):
        subject = prepare_kernel(source, data, target)
    else:
        subject = prepare_model(source, data, target, samples)
    graph = subject.layers.graph
    stream = bool(graph.variables) and (stream or not resets_to_initial_state(graph))

    goals = Goals(subject.layers, subject.target, subject.limits)
    if subject.inputs is None:
        require_exportable_size(graph, samples or 1)
        inputs, origins = search_samples(goals, seed, samples)
    else:
        inputs = list(subject.inputs)
        origins = ["data"] * len(inputs[0])
    samples_by_goal = goals.find_matching_samples(inputs, stream)

    output_directory = Path(folder).expanduser()
    vectors_directory = _select_vectors_directory(output_directory, name)
    exporter = _Exporter(subject, name, vectors_directory, samples_by_goal)
    exporter.add_samples(inputs, stream)

    state_mode = "carried" if stream else "reset"
    manifest_fields = {
        "name": name,
        "vectors_directory": str(vectors_directory),
        "model": subject.tflite and {"sha256": compute_sha256(subject.tflite), "bytes": len(subject.tflite)},
        "target": asdict(subject.target),
        "defects": [asdict(finding) for finding in subject.defects],
        "seed": seed if subject.inputs is None else None,
        "stream": stream,
        "state": state_mode if graph.variables else None,
        "samples": origins,
        "inputs": [_describe_tensor(graph, index) for index in graph.inputs],
        "outputs": [_describe_tensor(graph, index) for index in graph.outputs],
        "builds": [
            variant.as_json() | {"fails_on": samples_by_goal[Goal("outputs", variant)]} for variant in goals.builds
        ],
        "layers": exporter.layer_entries,
    }
    return write_directory(
        output_directory,
        exporter.files,
        manifest_fields,
        export_name=name,
        manifest_directory=str(vectors_directory),
        inputs=subject.source_paths,
        force=force,
    )


def _select_vectors_directory(output_directory: Path, name: str) -> PurePosixPath:
    """Returns the subdirectory for the files whose names do not start with `name`. The first export gets `.`."""
    subdirectory = PurePosixPath(f"{name}_vectors")
    first_manifest = read_manifest(output_directory)
    # Every export has a self-test, so the file list identifies its name even if the manifest has no "name" key.
    is_taken = first_manifest and f"{name}_selftest.h" not in first_manifest["files"]
    if is_taken or read_manifest(output_directory / subdirectory):
        return subdirectory
    return PurePosixPath(".")


def _describe_tensor(graph: Graph, index: int) -> dict[str, Any]:
    tensor = graph.tensors[index]
    entry = {"name": tensor.name, "index": index, "dtype": tensor.dtype.name, "shape": tensor.shape}
    if tensor.grid:
        entry |= {"scale": tensor.grid.scale.tolist(), "zero_point": tensor.grid.zero_point.tolist()}
    return entry


class _Exporter:
    """Collects the files of one export.

    Attributes:
        files: The contents of each file, by its path relative to the output directory.
        layer_entries: The manifest's entry for each layer.
    """

    def __init__(
        self, subject: Subject, name: str, vectors_directory: PurePosixPath, samples_by_goal: Mapping[Goal, list[int]]
    ) -> None:
        self.files: dict[str, bytes] = {}
        self.layer_entries: list[dict[str, Any]] = []
        self._subject = subject
        self._name = name
        self._vectors_directory = vectors_directory
        self._samples_by_goal = samples_by_goal
        self._graph = subject.layers.graph
        self._tensor_keys = Names(self._graph).keys

    def add_samples(self, inputs: Sequence[np.ndarray], stream: bool) -> None:
        """Runs the graph on `inputs`, each `(N, *shape)`, and adds every file."""
        graph = self._graph
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node, operands, results in self._subject.layers.run_layers(self._subject.target, inputs, stream=stream):
            values |= results
            self._add_layer(node, operands, results)
        for index in graph.outputs:
            if index not in values:  # The output is a constant.
                constant = np.asarray(graph.tensors[index].data)
                values[index] = np.repeat(constant[None], len(inputs[0]), axis=0)
        outputs = [values[index] for index in graph.outputs]

        arrays = {f"input_{index}": array for index, array in enumerate(inputs)}
        arrays |= {f"output_{index}": array for index, array in enumerate(outputs)}
        self._add_npz("golden.npz", {key: array[0] for key, array in arrays.items()})
        self._add_npz("samples.npz", arrays)
        self._add_npz("layers.npz", {key: values[index] for index, key in self._tensor_keys.items()})
        self.files |= generate_selftest_files(self._name, inputs, outputs, stream)
        if self._subject.tflite:
            arena = estimate_arena(self._subject.tflite, graph, self._subject.target)
            self.files |= generate_model_files(self._name, self._subject.tflite, arena)

    def _add_npz(self, file_name: str, arrays: Mapping[str, np.ndarray]) -> None:
        self.files[str(self._vectors_directory / file_name)] = encode_npz(arrays)

    def _add_layer(self, node: Node, operands: Mapping[int, np.ndarray], results: Mapping[int, np.ndarray]) -> None:
        """Adds the headers of one sample of a layer: the first with a rounding tie, or else sample 0."""
        goals = [Goal(kind, node) for kind in LAYER_GOAL_KINDS]
        samples_by_kind = {goal.kind: self._samples_by_goal[goal] for goal in goals if goal in self._samples_by_goal}
        sample = min(samples_by_kind.get("rounding", ()), default=0)
        sample_operands = {index: array[sample] for index, array in operands.items()}
        sample_results = [array[sample] for array in results.values()]
        call = self._subject.describe_call(node, sample_operands, sample_results)

        layer_name = self._graph.get_node_name(node)
        case_name = f"{len(self.layer_entries):03}_{node.op}"
        case_directory = self._vectors_directory / "layers" / case_name
        headers = generate_case_headers(f"{self._name}_{case_name}", f"Sample {sample} of {layer_name}", call)
        for file_name, header in headers.items():
            self.files[str(case_directory / file_name)] = header

        outputs = [_describe_tensor(self._graph, index) | {"key": self._tensor_keys[index]} for index in node.outputs]
        self.layer_entries.append(
            {
                "name": layer_name,
                "operator": node.op,
                "headers": str(case_directory),
                "sample": sample,
                "outputs": outputs,
                "samples_at": samples_by_kind,
            }
        )
