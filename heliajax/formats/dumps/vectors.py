"""Recognizes the directories and files that `export_vectors` wrote."""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heliajax.errors import prefix_errors, require
from heliajax.formats.atomic_directory import read_manifest
from heliajax.quant import Target

type DigestSource = Callable[[], Collection[str]]
"""Computes the SHA-256 digests under which a model may have been exported."""

_ARCHIVES = ("samples.npz", "golden.npz", "layers.npz")
# The deepest exported file is `layers/NNN_operator/NAME.h`.
_MAX_DEPTH = 3


@dataclass(frozen=True)
class Vectors:
    """One export: the directory that holds its manifest and `.npz` files, and that manifest."""

    directory: Path
    manifest: dict[str, Any]

    @property
    def samples_path(self) -> Path:
        """The archive with the inputs and outputs of all samples."""
        return self.directory / "samples.npz"

    @property
    def carries_state(self) -> bool:
        """Whether the model's state carries from each sample to the next."""
        return self.manifest.get("stream") is True

    @property
    def target(self) -> Target:
        """The target for which the outputs were computed."""
        with prefix_errors(self.directory / "manifest.json"):
            return Target.from_fields(self.manifest.get("target"))

    def is_for_model(self, model_digests: Collection[str]) -> bool:
        """Returns whether the SHA-256 of the exported model is among `model_digests`."""
        model = self.manifest.get("model")
        return isinstance(model, dict) and str(model.get("sha256")) in model_digests

    def contains_file(self, path: Path) -> bool:
        """Returns whether `path` is one of the exported files, under any name or link."""
        # A second export into a directory keeps its manifest in a subdirectory, and lists paths from the parent.
        is_nested = self.manifest.get("vectors_directory", ".") != "."
        root = self.directory.resolve().parent if is_nested else self.directory
        exported = [*(self.directory / name for name in _ARCHIVES), *(root / name for name in self.manifest["files"])]
        status = path.stat()
        return any(other.exists() and os.path.samestat(status, other.stat()) for other in exported)


def _read_exports(directories: Iterable[Path]) -> list[Vectors]:
    return [Vectors(directory, manifest) for directory in directories if (manifest := read_manifest(directory))]


def list_exports(directory: Path) -> list[Vectors]:
    """Returns the exports in a vectors directory: the first model's, then those of further models."""
    if not read_manifest(directory):
        return []
    return _read_exports([directory, *sorted(directory.glob("*_vectors"))])


def select_export(exports: list[Vectors], compute_digests: DigestSource) -> Vectors:
    """Returns the only export, or the only one among several that is for the model."""
    if len(exports) == 1:
        return exports[0]
    model_digests = compute_digests()
    matching = [export for export in exports if export.is_for_model(model_digests)]
    choices = " or ".join(str(export.samples_path) for export in matching or exports)
    require(len(matching) == 1, f"{exports[0].directory} holds {len(exports)} exports; pass {choices} as the inputs")
    return matching[0]


def find_export(path: Path) -> Vectors | None:
    """Returns the export that wrote the file `path`, looking beside the file and beside a link's destination."""
    parents = dict.fromkeys([*path.absolute().parents[:_MAX_DEPTH], *path.resolve().parents[:_MAX_DEPTH]])
    exports = (export for parent in parents for export in list_exports(parent))
    return next((export for export in exports if export.contains_file(path)), None)
