"""Runs the Python blocks and the `heliajax` commands of the README and the guides."""

import pytest

from tests.support.manual import extract_manual, run_commands, run_python_blocks

MANUAL = extract_manual()


@pytest.mark.parametrize("page_name", MANUAL["python"])
def test_python_blocks_run(page_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python_blocks(page_name, MANUAL["python"][page_name])


@pytest.mark.parametrize("page_name", MANUAL["commands"])
def test_commands_succeed(page_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(MANUAL["commands"][page_name])
