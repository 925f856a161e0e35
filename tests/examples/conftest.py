import runpy
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture
def load_example(tmp_path, monkeypatch):
    """Returns a function that executes `examples/NAME.py` in a temporary directory and returns its globals."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)

    def load(name, run_name=None):
        return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name=run_name)

    return load
