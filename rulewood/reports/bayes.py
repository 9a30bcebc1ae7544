"""Format the counts of a naive Bayes model as tables."""

import math
from typing import NamedTuple

from rulewood.bayes.predictor import NaiveBayes
from rulewood.core.schema import Feature, Schema
from rulewood.core.values import format_exact_number
from rulewood.preprocessing.steps import format_range_labels
from rulewood.stats.contingency import CountTable
from rulewood.stats.metric_format import TextTable, format_quantity

_MAX_VISIBLE_BINS = 60


class BayesTable(NamedTuple):
    """A table of counts with its title and caption."""

    title: str
    note: str
    text_table: TextTable


def build_bayes_tables(predictor: NaiveBayes, schema: Schema) -> list[BayesTable]:
    """Build the table of class priors, followed by one table of counts per feature."""
    total = predictor.class_counts.sum()
    priors = [
        (label, format_quantity(row_count), f"{row_count / total:.1%}")
        for label, row_count in zip(schema.labels, predictor.class_counts.tolist(), strict=True)
    ]
    return [
        BayesTable(
            schema.target.name, "Prior class distribution.", TextTable(["Class", "Rows", "Fraction"], priors)
        ),
        *(_build_feature_table(table, schema[table.feature], schema.labels) for table in predictor.tables),
    ]


def _build_feature_table(table: CountTable, feature: Feature, labels: tuple[str, ...]) -> BayesTable:
    """Tabulate a feature's most frequent bins by class, and its Gaussian parameters if any."""
    values = feature.categories
    if feature.is_numeric:
        values = (*format_range_labels(table.cuts), *map(format_exact_number, feature.special_codes))
    bin_labels, class_totals, bin_totals = (
        (*values, "(missing)"),
        table.counts.sum(axis=0),
        table.counts.sum(axis=1),
    )
    nonempty_bins = bin_totals.nonzero()[0]
    visible_bins = sorted(
        nonempty_bins[(-bin_totals[nonempty_bins]).argsort(kind="stable")[:_MAX_VISIBLE_BINS]]
    )
    rows = [
        [
            bin_labels[bin_index],
            *(
                f"{format_quantity(count)} ({count / (total or 1):.1%})"
                for count, total in zip(table.counts[bin_index], class_totals, strict=True)
            ),
        ]
        for bin_index in visible_bins
    ]
    if table.moments is not None:
        means, variances = table.moments.tolist()
        rows.append(["Mean", *map(format_quantity, means)])
        rows.append(["Standard deviation", *(format_quantity(math.sqrt(variance)) for variance in variances)])
    note = "Training rows, and their fraction of the class."
    if len(nonempty_bins) > len(visible_bins):
        note += f" The {len(visible_bins)} most frequent of {len(nonempty_bins):,} values."
    return BayesTable(feature.name, note, TextTable(["Value", *labels], rows))
