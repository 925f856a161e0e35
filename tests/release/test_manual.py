"""The Python blocks and commands of the 0.1.0 manual still work.

Pages whose code is the same in the current manual are left to `tests/test_docs.py`.
"""

import ast
import json

import pytest

from tests.support.manual import extract_manual, run_commands, run_python_blocks
from tests.support.release_fixtures import RELEASES

RELEASED = json.loads((RELEASES / "0.1.0" / "manual.json").read_text(encoding="utf-8"))
CURRENT = extract_manual()

# Results that were corrected on purpose: the released code, and the code of the changelog's upgrade step.
UPGRADED_CODE = {
    # heliaCORE's float32 tanh table ends at 6, and upstream's at 4.
    'np.float32(4.001), "TANH")': 'np.float32(4.001), "TANH", target=Target(runtime="tflm_2026_10"))',
}


def upgrade_block(block):
    """Returns `block` with each deliberate exception replaced."""
    for released, upgraded in UPGRADED_CODE.items():
        block = block.replace(released, upgraded)
    return block


def normalize_blocks(blocks):
    """Returns the code of `blocks` without comments and formatting."""
    return [ast.unparse(ast.parse(block)) for block in blocks]


@pytest.mark.parametrize("page_name", RELEASED["python"])
def test_released_python_blocks_run(page_name, tmp_path, monkeypatch):
    blocks = RELEASED["python"][page_name]
    if normalize_blocks(blocks) in map(normalize_blocks, CURRENT["python"].values()):
        pytest.skip("the current manual has the same blocks")
    monkeypatch.chdir(tmp_path)
    run_python_blocks(page_name, [upgrade_block(block) for block in blocks])


@pytest.mark.parametrize("page_name", RELEASED["commands"])
def test_released_commands_succeed(page_name, tmp_path, monkeypatch):
    commands = RELEASED["commands"][page_name]
    if commands in CURRENT["commands"].values():
        pytest.skip("the current manual has the same commands")
    monkeypatch.chdir(tmp_path)
    run_commands(commands)
