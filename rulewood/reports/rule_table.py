"""Search, sort and paginate a list of rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rulewood.errors import OptionError, format_suggestion, truncate_repr
from rulewood.rules.rule_statistics import RuleSummary

SORT_COLUMNS: dict[str, Callable[[RuleSummary], Any]] = {
    "id": lambda rule: rule.id,
    "rows": lambda rule: rule.row_count,
    "support": lambda rule: rule.support,
    "confidence": lambda rule: rule.confidence,
    "lift": lambda rule: rule.lift,
    "value": lambda rule: rule.value,
    "points": lambda rule: rule.points,
}
PAGE_SIZE = 50


class RulePage(NamedTuple):
    """One page of rules, with the number of matches on all pages. `page_number` starts at 1."""

    rules: Sequence[RuleSummary]
    match_count: int
    page_number: int
    page_count: int


def build_rule_page(
    rules: Sequence[RuleSummary], search: str = "", order: str = "", page_number: int = 1
) -> RulePage:
    """Filter and sort `rules`, and return one page of them.

    Args:
        rules: All rules of a model.
        search: Words that must all occur in a rule's text, ignoring case, or `#7` for the rule with id 7.
        order: A key of `SORT_COLUMNS`, prefixed with `-` for descending order. Rules without a value come
            last.
        page_number: The page to return, clamped to the valid range.

    Returns:
        At most `PAGE_SIZE` rules, with the match and page counts.

    Raises:
        OptionError: If `order` is not a sortable column.
    """
    if (search := search.strip()).startswith("#") and search[1:].isdecimal():
        rules = [rule for rule in rules if str(rule.id) == search[1:]]
    else:
        for word in set(search.casefold().split()):
            rules = [rule for rule in rules if word in rule.text.casefold()]
    if column := order.removeprefix("-"):
        if column not in SORT_COLUMNS:
            suggestion = format_suggestion(column, SORT_COLUMNS)
            raise OptionError(f"Rules cannot be sorted by {truncate_repr(column)}. {suggestion}")
        key = SORT_COLUMNS[column]
        sorted_rules = sorted(
            (rule for rule in rules if key(rule) is not None), key=key, reverse=order != column
        )
        rules = sorted_rules + [rule for rule in rules if key(rule) is None]
    page_count = max(1, -(-len(rules) // PAGE_SIZE))
    page_number = min(max(page_number, 1), page_count)
    return RulePage(
        rules[(page_number - 1) * PAGE_SIZE : page_number * PAGE_SIZE], len(rules), page_number, page_count
    )
