"""Compares the operators, flash and arena of the TensorFlow converter's files with those of `heliajax.optimize`.

Usage: python benchmarks/size.py [MODEL.tflite ...]. The default is the test corpus. Nothing is compiled or run.
"""

import statistics
import sys
from pathlib import Path

import heliajax as hj

CORPUS = Path(__file__).parents[1] / "tests" / "data" / "models"
# Smaller files test one operator, and are not networks.
MIN_CORPUS_OPERATORS = 8
COLUMNS = ("Operators", "Flash bytes", "Planned bytes", "Arena bytes")


def main(paths):
    """Prints a Markdown table with one row per model, then the mean and the largest ratio of each column."""
    print(f"| Model | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
    ratios = []
    for path in paths or sorted([*CORPUS.glob("converted/*.tflite"), *CORPUS.glob("keras/*.tflite")]):
        try:
            result = hj.optimize(path)
        except hj.HeliajaxError as error:
            print(f"Skipped {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        if paths or result.before.operators >= MIN_CORPUS_OPERATORS:
            pairs = list(zip(result.before, result.after, strict=True))
            print(f"| `{path.stem}` | {' | '.join(f'{before:,} → {after:,}' for before, after in pairs)} |")
            ratios.append([after / before for before, after in pairs])
    for label, summarize in (("Mean change", statistics.mean), ("Worst change", max)):
        changes = (f"{summarize(column) - 1:+.1%}" for column in zip(*ratios, strict=True))
        print(f"| {label}, {len(ratios)} models | {' | '.join(changes)} |")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
