"""The row mapping for a schema: its target, its features and their categories."""

from collections import defaultdict
from collections.abc import Set

from sqlalchemy import Boolean, Column

from rulewood.core.schema import FeatureKind, Schema
from rulewood.exchange.codec.schema import StoredFeatureSettings, StoredSchemaSettings
from rulewood_store.database.column_types import NAME_TYPE, TEXT_TYPE
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable, content_table

TARGET_INDEX = -1
"""The `feature` key of the target, whose categories are the class labels."""

features_table = content_table(
    "rulewood_features",
    ["feature"],
    Column("name", TEXT_TYPE, nullable=False),
    Column("kind", NAME_TYPE, nullable=False),
    Column("used", Boolean, nullable=False),
    Column("settings", TEXT_TYPE, nullable=False),
)
categories_table = content_table(
    "rulewood_categories", ["feature", "code"], Column("category", TEXT_TYPE, nullable=False)
)


def to_rows(schema: Schema, used_names: Set[str]) -> tuple[str, RowsByTable]:
    """Return the settings as JSON, and the feature and category rows. The predictor reads `used_names`."""
    rows: RowsByTable = {features_table: [], categories_table: []}
    for index, feature in enumerate([schema.target, *schema.features], TARGET_INDEX):
        settings = to_json(StoredFeatureSettings.from_feature(feature))
        rows[features_table].append((index, feature.name, feature.kind, feature.name in used_names, settings))
        rows[categories_table] += [
            (index, code, category) for code, category in enumerate(feature.categories)
        ]
    return to_json(StoredSchemaSettings.from_schema(schema)), rows


def from_rows(settings: str, rows: RowsByTable) -> Schema:
    """Rebuild a schema from the output of `to_rows`."""
    categories_by_feature = defaultdict(list)
    for index, _, category in rows[categories_table]:
        categories_by_feature[index].append(category)
    target, *features = (
        from_json(feature_settings, StoredFeatureSettings).build_feature(
            name, FeatureKind(kind), tuple(categories_by_feature[index])
        )
        for index, name, kind, _, feature_settings in rows[features_table]
    )
    return from_json(settings, StoredSchemaSettings).build_schema(tuple(features), target)
