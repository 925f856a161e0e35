"""The command's persistent cache of compiled models. Entries contain the models' weights."""

import os
import re
from contextlib import suppress
from pathlib import Path

import platformdirs

READ_ERROR_PATTERN = r"Error reading persistent compilation cache entry for '([\w.-]+)'"
"""Matches JAX's warning about a damaged entry. The group is the name of the compiled module."""

_DIRECTORY_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
_PRIVATE_MODE = 0o700


def configure_compilation_cache() -> None:
    """Points JAX, which must not be imported yet, at a cache directory that only the user can read.

    A directory that the user names is created private, but an existing one keeps its mode: it may be shared on purpose.
    """
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    user_directory = os.environ.get(_DIRECTORY_VARIABLE)
    # Without a private default directory, the variable stays unset and nothing is cached.
    with suppress(OSError):
        if user_directory is None:
            directory = platformdirs.user_cache_path("heliajax")
            directory.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
            directory.chmod(_PRIVATE_MODE)
            os.environ[_DIRECTORY_VARIABLE] = str(directory)
        elif "://" not in user_directory:
            Path(user_directory).mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)


def remove_damaged_entry(warning_text: str) -> bool:
    """Removes the entry that a warning from JAX reports as unreadable, and returns whether it did.

    JAX warns, compiles, and then stores the result only if the entry is absent. The warning names the module but not
    the entry, so every entry of that module name is removed.
    """
    match = re.match(READ_ERROR_PATTERN, warning_text)
    directory = os.environ.get(_DIRECTORY_VARIABLE)
    if not match or not directory:
        return False
    entries = list(Path(directory).glob(f"{match[1]}-*-cache"))
    try:
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)
