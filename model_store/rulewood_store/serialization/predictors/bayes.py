"""The row mapping for naive Bayes. Counts are sparse: a zero count has no row."""

from collections import defaultdict

import numpy as np
from sqlalchemy import Column, Double, Integer

from rulewood.bayes.predictor import NaiveBayes
from rulewood.core.schema import Schema
from rulewood.exchange.codec.bayes import StoredBayesSettings
from rulewood.stats.contingency import CountTable
from rulewood.utils.array_types import FloatArray
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable, content_table

classes_table = content_table("rulewood_bayes_classes", ["class_code"], Column("training_rows", Double))
feature_tables_table = content_table(
    "rulewood_bayes_tables", ["feature"], Column("cells", Integer, nullable=False)
)
cuts_table = content_table("rulewood_bayes_cuts", ["feature", "place"], Column("cut", Double))
counts_table = content_table(
    "rulewood_bayes_counts", ["feature", "cell", "class_code"], Column("training_rows", Double)
)
moments_table = content_table(
    "rulewood_bayes_moments", ["feature", "class_code"], Column("mean", Double), Column("variance", Double)
)


def to_rows(predictor: NaiveBayes, schema: Schema) -> tuple[str, RowsByTable]:
    """Return the settings as JSON, and the rows of class counts, bin cuts, bin counts and moments."""
    rows: RowsByTable = {
        classes_table: list(enumerate(predictor.class_counts.tolist())),
        feature_tables_table: [],
        cuts_table: [],
        counts_table: [],
    }
    rows[moments_table] = []
    feature_indexes = {feature.name: feature_index for feature_index, feature in enumerate(schema.features)}
    for table in predictor.tables:
        feature_index = feature_indexes[table.feature]
        rows[feature_tables_table].append((feature_index, len(table.counts)))
        rows[cuts_table] += [(feature_index, cut_index, cut) for cut_index, cut in enumerate(table.cuts)]
        bins, class_codes = table.counts.nonzero()
        count_rows = zip(
            bins.tolist(), class_codes.tolist(), table.counts[bins, class_codes].tolist(), strict=True
        )
        rows[counts_table] += [(feature_index, *count_row) for count_row in count_rows]
        if table.moments is not None:
            rows[moments_table] += [
                (feature_index, class_code, *moments)
                for class_code, moments in enumerate(table.moments.T.tolist())
            ]
    return to_json(StoredBayesSettings.from_predictor(predictor)), rows


def from_rows(settings: str, rows: RowsByTable, schema: Schema) -> NaiveBayes:
    """Rebuild a naive Bayes predictor from the output of `to_rows`."""
    class_counts = np.array([count for _, count in rows[classes_table]], np.float64)
    counts_by_feature = {
        feature_index: np.zeros((bin_count, len(class_counts)))
        for feature_index, bin_count in rows[feature_tables_table]
    }
    for feature_index, bin_index, class_code, count in rows[counts_table]:
        counts_by_feature[feature_index][bin_index, class_code] = count
    cuts_by_feature = defaultdict(list)
    for feature_index, _, cut in rows[cuts_table]:
        cuts_by_feature[feature_index].append(cut)
    moments_by_feature: dict[int, FloatArray] = defaultdict(lambda: np.zeros((2, len(class_counts))))
    for feature_index, class_code, *moments in rows[moments_table]:
        moments_by_feature[feature_index][:, class_code] = moments
    tables = tuple(
        CountTable(
            schema.features[feature_index].name,
            counts,
            tuple(cuts_by_feature[feature_index]),
            moments_by_feature.get(feature_index),
        )
        for feature_index, counts in counts_by_feature.items()
    )
    return from_json(settings, StoredBayesSettings).build_predictor(class_counts, tables)
