"""The table in docs/operators.md matches the operator records. Run this file to rewrite it."""

import re
from pathlib import Path

from heliajax.formats.tflite.operator_bindings import BINDINGS
from heliajax.ops import OPERATORS
from heliajax.quant.runtimes import CURRENT_RUNTIMES, RUNTIMES

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
TABLE_PATTERN = re.compile(r"^\| Operator \| `hj\.ops`.*?\n\n", re.MULTILINE | re.DOTALL)
COLUMNS = ["Operator", "`hj.ops`", "Input types", *(RUNTIMES[name].title for name in CURRENT_RUNTIMES)]
COLUMNS += ["Output scale", "Checked against"]
HEADER = f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|\n"
# The operators whose kernels tests/conformance replays.
WITH_VECTORS = {"conv_2d", "depthwise_conv_2d", "transpose_conv", "fully_connected", "batch_matmul", "svdf", "softmax"}
WITH_VECTORS |= {"unidirectional_sequence_lstm", "average_pool_2d", "max_pool_2d", "add", "mul"}


def list_references(operator):
    if operator.litert_dtypes == operator.dtypes:
        return ["LiteRT"]
    references = ["TFLite Micro", *(f"LiteRT for {dtype}" for dtype in operator.litert_dtypes)]
    return [*references, "CMSIS-NN"] if operator.name in WITH_VECTORS else references


def describe_support(op, support):
    if op in support.missing:
        return "no"
    differences = ["+int16"] if op in support.added_int16 else []
    differences += [f"no {dtype}" for dtype in support.missing_dtypes.get(op, ())]
    return ", ".join([*differences, "4 axes"] if op in support.max_rank_4 else differences)


def format_row(binding):
    operator = OPERATORS[binding.op]
    dtypes = ", ".join(operator.dtypes)
    references = ", ".join(list_references(operator))
    support = [describe_support(operator.name, RUNTIMES[name].operators) for name in CURRENT_RUNTIMES]
    cells = [binding.builtin, f"`{operator.name}`", dtypes, *support, operator.output_scale, references]
    return f"| {' | '.join(cells)} |\n"


def format_table():
    bindings = sorted(BINDINGS, key=lambda binding: (binding.builtin, binding.op))
    return HEADER + "".join(map(format_row, bindings)) + "\n"


def test_operator_table_is_current():
    assert TABLE_PATTERN.findall(PAGE.read_text()) == [format_table()], "run: python tests/test_operator_table.py"


if __name__ == "__main__":
    PAGE.write_text(TABLE_PATTERN.sub(format_table(), PAGE.read_text()))
