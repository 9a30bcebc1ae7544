"""The stored format of features and schemas."""

import dataclasses
from collections.abc import Mapping
from typing import Self

from msgspec import UNSET, UnsetType, field
from msgspec.structs import asdict

from rulewood.core.number_notation import NumberNotation
from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.core.value_domain import ClosedInterval, DataType, ValueDomain
from rulewood.exchange.codec.base import StoredObject


class StoredNotation(StoredObject, kw_only=True):
    """The stored form of a `NumberNotation`."""

    is_percent: bool = field(name="percent", default=False)
    decimal_comma: bool = False
    currency: str | None = None


class StoredValueDomain(StoredObject):
    """The stored form of a `ValueDomain`."""

    data_type: DataType
    valid_intervals: tuple[ClosedInterval, ...]
    invalid_categories: tuple[str, ...]
    invalid_as_missing: bool
    refuse_missing: bool


class StoredFeatureSettings(StoredObject, kw_only=True):
    """A feature without its name, kind and categories, which the store keeps in SQL columns."""

    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    keep_case: bool = False
    reject_unseen: bool = field(name="refuse_unseen", default=False)
    missing_markers: tuple[str, ...] = ()
    special_codes: tuple[float, ...] = ()
    had_missing: bool = False
    open_ended: bool = False
    training_range: tuple[float, float] | UnsetType = UNSET
    domain: StoredValueDomain | UnsetType = UNSET
    notation: StoredNotation | UnsetType = UNSET
    is_boolean: bool | UnsetType = field(name="boolean", default=UNSET)
    fold_quotes: bool | UnsetType = UNSET
    bounds: tuple[float | None, float | None] | UnsetType = UNSET

    @staticmethod
    def from_feature(feature: Feature) -> "StoredFeatureSettings":
        return StoredFeatureSettings(
            spellings=feature.spellings,
            keep_case=feature.keep_case,
            reject_unseen=feature.refuse_unseen,
            missing_markers=feature.missing_markers,
            special_codes=feature.special_codes,
            had_missing=feature.had_missing,
            open_ended=feature.open_ended,
            domain=StoredValueDomain(**dataclasses.asdict(feature.domain)) if feature.domain else UNSET,
            training_range=feature.training_range or UNSET,
            notation=StoredNotation(**vars(feature.notation)) if feature.notation else UNSET,
            is_boolean=feature.is_boolean or UNSET,
            fold_quotes=feature.fold_quotes or UNSET,
            bounds=feature.bounds or UNSET,
        )

    def build_feature(self, name: str, kind: FeatureKind, categories: tuple[str, ...]) -> Feature:
        """Combine these settings with the separately stored parts of a feature."""
        return Feature(
            name=name,
            kind=kind,
            categories=categories,
            spellings=self.spellings,
            keep_case=self.keep_case,
            refuse_unseen=self.reject_unseen,
            missing_markers=self.missing_markers,
            special_codes=self.special_codes,
            had_missing=self.had_missing,
            open_ended=self.open_ended,
            domain=None if self.domain is UNSET else ValueDomain(**asdict(self.domain)),
            training_range=None if self.training_range is UNSET else self.training_range,
            notation=None if self.notation is UNSET else NumberNotation(**asdict(self.notation)),
            is_boolean=self.is_boolean is True,
            fold_quotes=self.fold_quotes is True,
            bounds=None if self.bounds is UNSET else self.bounds,
        )


class StoredFeature(StoredFeatureSettings):
    """The stored form of a complete `Feature`."""

    name: str
    kind: FeatureKind = FeatureKind.NUMBER
    categories: tuple[str, ...] = ()

    @classmethod
    def from_feature(cls, feature: Feature) -> Self:
        settings = StoredFeatureSettings.from_feature(feature)
        return cls(name=feature.name, kind=feature.kind, categories=feature.categories, **asdict(settings))

    def to_feature(self) -> Feature:
        return self.build_feature(self.name, self.kind, self.categories)


class StoredSchemaSettings(StoredObject, kw_only=True):
    """A schema without its features and target, which the store keeps in SQL rows."""

    positive: str | None = None
    protected: tuple[StoredFeature, ...] = ()
    is_positive_favorable: bool | UnsetType = UNSET

    @staticmethod
    def from_schema(schema: Schema) -> "StoredSchemaSettings":
        protected = tuple(map(StoredFeature.from_feature, schema.protected))
        return StoredSchemaSettings(
            positive=schema.positive,
            is_positive_favorable=schema.is_positive_favorable or UNSET,
            protected=protected,
        )

    def build_schema(self, features: tuple[Feature, ...], target: Feature) -> Schema:
        """Combine these settings with the separately stored parts of a schema."""
        protected = tuple(feature.to_feature() for feature in self.protected)
        return Schema(
            features=features,
            target=target,
            positive=self.positive,
            is_positive_favorable=self.is_positive_favorable is True,
            protected=protected,
        )


class StoredSchema(StoredSchemaSettings):
    """The stored form of a complete `Schema`."""

    features: tuple[StoredFeature, ...]
    target: StoredFeature

    @classmethod
    def from_schema(cls, schema: Schema) -> Self:
        return cls(
            features=tuple(map(StoredFeature.from_feature, schema.features)),
            target=StoredFeature.from_feature(schema.target),
            **asdict(StoredSchemaSettings.from_schema(schema)),
        )

    def to_schema(self) -> Schema:
        features = tuple(feature.to_feature() for feature in self.features)
        return self.build_schema(features, self.target.to_feature())
