"""The driver that applies rewrite rules to an expression."""

from collections import Counter
from collections.abc import Callable, Sequence

from heliajax.graph.value import Expression, Value, set_default_source, sort_topologically

type IsShared = Callable[[Value], bool]
"""Returns whether a value has several consumers. Merging such a value into one of them would compute it twice."""

type Rule = Callable[[Value, IsShared], Value | None]
"""Returns a replacement for a value, or `None` if the rule does not apply. A rule modifies no existing value."""


def apply_rule(expression: Expression, rule: Rule, *, reverse: bool = False) -> bool:
    """Applies `rule` once to each value of `expression`, in place, and returns whether anything changed.

    Values are visited from the inputs to the outputs, or in the opposite order if `reverse` is set.
    """
    values = sort_topologically(expression.outputs)
    consumer_counts = Counter(expression.outputs)
    consumer_counts.update(operand for value in values for operand in value.args)
    aliases: dict[Value, Value] = {}
    changed = False
    for value in reversed(values) if reverse else values:
        value.args = tuple(aliases.get(operand, operand) for operand in value.args)
        replacement = rule(value, lambda x: consumer_counts[x] > 1) if value.args else None
        if replacement is None:
            continue
        changed = True
        if replacement in consumer_counts:
            aliases[value] = replacement
            consumer_counts[replacement] += consumer_counts[value] - 1
        else:
            value.overwrite_with(set_default_source(replacement, value.source))
    expression.outputs[:] = [aliases.get(output, output) for output in expression.outputs]
    return changed


def rewrite_to_fixed_point(expression: Expression, rules: Sequence[Rule]) -> None:
    """Repeatedly applies the first of `rules` that changes `expression`, until none does."""
    while any(apply_rule(expression, rule) for rule in rules):
        pass
