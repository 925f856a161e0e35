"""The manual's tables of defects match `DEFECTS` and `RUNTIMES`. Run this file to regenerate them."""

import re
from pathlib import Path

from heliajax.device.defects import DEFECTS
from heliajax.device.defects.table import DEVICE_CORES
from heliajax.ops import OPERATORS
from heliajax.quant.runtimes import CURRENT_RUNTIMES, RUNTIMES

PAGE = Path(__file__).parents[3] / "docs" / "defects.md"
TABLE_PATTERN = re.compile(r"^\| Id \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)
SORTED_DEFECTS = sorted(DEFECTS, key=lambda defect: ("TPR".index(defect.id[0]), int(defect.id[1:])))


def format_defect_table():
    lines = ["| Id | Cores | Trigger | Effect | Rewrite |", "|---|---|---|---|---|"]
    for defect in SORTED_DEFECTS:
        cores = ", ".join(defect.cores).replace(", ".join(DEVICE_CORES), "all")
        effect = defect.effect + " (data-dependent)" * defect.data_dependent
        rewrite = defect.rewrite.description if defect.rewrite else "none"
        lines.append(f"| {defect.id} | {cores} | {defect.cause} | {effect} | {rewrite} |")
    return "\n".join(lines) + "\n"


def format_status_table():
    records = [RUNTIMES[name] for name in CURRENT_RUNTIMES]
    lines = [f"| Id | {' | '.join(record.title for record in records)} |", "|---|---|---|---|"]
    for defect in SORTED_DEFECTS:
        cells = [
            "no" if defect.id in record.absent_defects else record.fixed_defects.get(defect.id, "**present**")
            for record in records
        ]
        lines.append(f"| {defect.id} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def test_manual_page_matches_the_defect_table():
    assert TABLE_PATTERN.findall(PAGE.read_text()) == [format_defect_table(), format_status_table()]


def test_defects_have_unique_ids_and_name_registered_operators():
    assert len({defect.id for defect in DEFECTS}) == len(DEFECTS)
    assert {op for defect in DEFECTS for op in defect.ops} <= set(OPERATORS)


if __name__ == "__main__":
    tables = iter([format_defect_table(), format_status_table()])
    PAGE.write_text(TABLE_PATTERN.sub(lambda match: next(tables), PAGE.read_text()))
