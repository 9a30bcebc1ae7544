"""The stored JSON keys: every field is stored, and an unknown key is rejected at any depth."""

import json
from collections import defaultdict
from dataclasses import MISSING, fields, is_dataclass

import numpy as np
import pytest
from msgspec import UNSET, UnsetType, ValidationError
from msgspec.structs import asdict

from rulewood.core.schema import Feature, FeatureKind
from rulewood.errors import ModelError
from rulewood.exchange.codec.schema import StoredFeatureSettings
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood_store import StoreError
from rulewood_store.decision_log.entries import LoggedColumns, SerializedArray
from rulewood_store.registry import versions
from rulewood_store.serialization.text import from_json, to_json
from tests.store.samples import SAMPLES, create_simple_model

# Keys whose values are mappings with arbitrary keys, such as feature names.
FREE_FORM_KEYS = {"spellings", "groups", "options", "data", "evaluation"}
NAMED_OBJECT_KEYS = {"reason_texts", "marginals", "histograms"}
JSON_COLUMNS = {"schema_settings", "body_settings", "provenance", "settings", "conditions", "marginals"}


def iter_dataclasses(value):
    """Yield every dataclass instance that `value` is or contains."""
    if is_dataclass(value):
        yield value
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, dict | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_dataclasses(child)


def iter_fixed_objects(value):
    """Yield every JSON object in `value` whose keys are fixed by the stored format."""
    if isinstance(value, list):
        for element in value:
            yield from iter_fixed_objects(element)
    elif isinstance(value, dict):
        yield value
        for key, child in value.items():
            if key not in FREE_FORM_KEYS:
                yield from iter_fixed_objects(list(child.values()) if key in NAMED_OBJECT_KEYS else child)


def iter_variants_with_unknown_key(text):
    """Yield one copy of the JSON `text` per object, with the key `unit` added to that object."""
    document = json.loads(text)
    for json_object in list(iter_fixed_objects(document)):
        json_object["unit"] = "years"
        yield json.dumps(document)
        del json_object["unit"]


def test_samples_set_every_optional_field_to_a_non_default_value():
    """Fields are mapped by hand, so the round-trip test detects an omitted field only if a sample sets it."""
    optional_fields, covered_fields = set(), set()
    for instance in iter_dataclasses(tuple(create_sample() for create_sample in SAMPLES)):
        for field in fields(instance):
            default = field.default if field.default_factory is MISSING else field.default_factory()
            if default is MISSING:
                continue
            optional_fields.add((type(instance), field.name))
            value = getattr(instance, field.name)
            if isinstance(value, np.ndarray) or value != default:
                covered_fields.add((type(instance), field.name))
    assert covered_fields == optional_fields


@pytest.mark.parametrize("create_sample", SAMPLES)
def test_unknown_key_is_rejected_at_every_depth(create_sample):
    serialized = versions.SerializedVersion.from_model(create_sample())
    version_row, tables = dict(serialized.version_row), serialized.tables
    locations = [(version_row, column) for column in JSON_COLUMNS & version_row.keys()]
    for columns in tables.values():
        locations += [(columns[column], 0) for column in JSON_COLUMNS & columns.keys()]
    assert len(locations) >= 4
    for container, key in locations:
        original = container[key]
        for variant in iter_variants_with_unknown_key(original):
            container[key] = variant
            with pytest.raises(StoreError, match=r"later release.*'unit'"):
                versions.assemble_model(version_row, tables, defaultdict(create_simple_model))
        container[key] = original


def test_unknown_key_in_pmml_extension_is_rejected_at_every_depth():
    document = to_pmml(
        create_simple_model().with_policy("IF age < 21 THEN decline\nBAND p_bad >= 0 THEN approve")
    ).encode()
    text = document.split(b"<Piece>")[1].split(b"</Piece>")[0]
    variants = list(iter_variants_with_unknown_key(text))
    assert len(variants) > 10
    for variant in variants:
        with pytest.raises(ModelError, match="unknown field `unit`"):
            from_pmml(document.replace(text, variant.encode()))


def test_unknown_logged_result_column_is_rejected():
    column = SerializedArray("<f8", (1,), np.zeros(1).data)
    with pytest.raises(StoreError, match=r"later release.*'unit'"):
        LoggedColumns({}, {"value": column, "unit": column}).to_result()


def test_absent_key_takes_its_default():
    assert from_json("{}", StoredFeatureSettings).build_feature("age", FeatureKind.NUMBER, ()) == Feature(
        "age"
    )


def test_value_of_wrong_type_is_not_reported_as_a_later_release():
    with pytest.raises(ValidationError, match="keep_case"):
        from_json('{"keep_case": "yes"}', StoredFeatureSettings)


def test_value_without_json_representation_is_rejected():
    with pytest.raises(StoreError, match="no JSON representation"):
        to_json({"option": object()})


def test_new_optional_key_is_omitted_while_unset():
    class ExtendedSettings(StoredFeatureSettings, kw_only=True):
        unit: str | UnsetType = UNSET

    settings = StoredFeatureSettings.from_feature(Feature("age", keep_case=True))
    assert to_json(ExtendedSettings(**asdict(settings))) == to_json(settings)
    assert from_json(to_json(ExtendedSettings(unit="years")), ExtendedSettings).unit == "years"
