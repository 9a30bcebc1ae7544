"""Describes an audience as segments defined by rules."""

from typing import NamedTuple

import polars as pl

from rulewood.audience.top_k import SAMPLE_ROWS, TopK
from rulewood.data.table import Table, select_columns
from rulewood.errors import DataError
from rulewood.model import Model
from rulewood.rules.language.formatting import format_condition
from rulewood.rules.ruleset import HitPolicy
from rulewood.scoring import list_required_columns, resolve_name_conflicts
from rulewood.training.pipeline import train

_MAX_SURROGATE_RULES = 12


class AudienceSegment(NamedTuple):
    """The selected customers that one rule covers."""

    rule_id: int | None
    """The id of the model's rule, or None for a segment of a surrogate tree."""
    text: str
    customer_count: int
    mean_propensity: float


def build_segments(model: Model, table: Table, selected: pl.DataFrame, sample: TopK) -> list[AudienceSegment]:
    """Group the selected rows by the rule that fired for them.

    If the model does not fire exactly one rule per row, fit a small surrogate tree that separates `selected`
    from the unselected rows of `sample`, and use its rules. Return no segments if that tree cannot be fitted.
    """
    if "rule" in selected:
        texts = _format_rule_conditions(model)
        return [
            AudienceSegment(rule_id, texts[rule_id], customer_count, mean)
            for rule_id, customer_count, mean in _aggregate_by_rule(selected)
        ]
    unselected = sample.to_frame().join(
        selected.select("row_index"), on="row_index", how="anti", maintain_order="left"
    )
    if selected.is_empty() or unselected.is_empty():
        return []
    names = table.resolve_columns(list_required_columns(model))
    target = resolve_name_conflicts(["chosen"], names).get("chosen", "chosen")

    def add_label(rows: pl.DataFrame, label: str) -> pl.DataFrame:
        return select_columns(rows["row"].struct.unnest(), names).with_columns(pl.lit(label).alias(target))

    examples = [
        add_label(selected.gather_every(selected.height // SAMPLE_ROWS + 1), "yes"),
        add_label(unselected, "no"),
    ]
    try:
        surrogate = train(
            pl.concat(examples),
            target=target,
            algorithm="tree",
            max_rules=_MAX_SURROGATE_RULES,
            decimal=table.decimal_separator,
            holdout=0,
        )
        predictions = surrogate.predict(add_label(selected, "yes"), decimal=table.decimal_separator)
    except DataError:  # Too few rows or columns to fit a tree. The audience is still valid without segments.
        return []
    texts = _format_rule_conditions(surrogate)
    rule_ids = predictions.select(rule=pl.when(pl.col("prediction") == "yes").then("rule")).to_series()
    return [
        AudienceSegment(None, texts.get(rule_id, "the rest"), customer_count, mean)
        for rule_id, customer_count, mean in _aggregate_by_rule(selected.with_columns(rule_ids))
    ]


def _aggregate_by_rule(selected: pl.DataFrame) -> list[tuple[int, int, float]]:
    """Return (rule id, row count, mean propensity) by descending propensity, with a null rule id last."""
    groups = selected.group_by("rule", maintain_order=True).agg(
        pl.len(), pl.col("propensity").mean().round(12)
    )
    return groups.sort(
        pl.col("rule").is_not_null(), "propensity", descending=True, maintain_order=True
    ).rows()


def _format_rule_conditions(model: Model) -> dict[int, str]:
    """Return the text of each rule's conditions, keyed by rule id."""
    rule_set, texts = model.require_rule_set("A segment report"), {}
    for index, rule in enumerate(rule_set.rules):
        terms = [
            format_condition(condition, model.schema[condition.feature]) for condition in rule.conditions
        ]
        if index and rule_set.hit_policy is HitPolicy.FIRST:
            terms.append("no earlier rule holds")
        texts[rule.id] = " AND ".join(terms) or "everyone"
    return texts
