"""Model JSON: a single document that contains the same rows as a stored version and the models it runs."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, UnsetType
from sqlalchemy import String, Table

from rulewood.errors import ModelError, RulewoodError, truncate_repr
from rulewood.exchange.codec.base import StoredObject
from rulewood.exchange.validation import validate_model
from rulewood.flows.context import MAX_MODEL_COUNT
from rulewood.model import Model
from rulewood_store.database.column_types import SPECIAL_NUMBERS_COLUMN
from rulewood_store.registry import versions
from rulewood_store.registry.versions import SerializedVersion
from rulewood_store.serialization import version_rows
from rulewood_store.serialization.flows import list_pinned_versions
from rulewood_store.serialization.predictors import bayes
from rulewood_store.serialization.version_rows import DIGEST_FORMATS, ValuesByColumn

MAX_DOCUMENT_BYTES = 2**29

_MAX_BAYES_COUNTS = 50_000_000


class _StoredVersionRow(StoredObject):
    """The columns of `rulewood_versions` that are identical in every copy of a model."""

    kind: str
    algorithm: str
    size: str
    interface: str
    schema_settings: str
    body_settings: str
    provenance: str
    digest_form: int
    digest: str


_StoredTables: TypeAlias = dict[str, dict[str, list[str | int | float | bool | None]]]
"""Maps each table name to its values by column."""


class _StoredModel(StoredObject):
    """The rows of one model."""

    head: _StoredVersionRow
    tables: _StoredTables


class _ModelDocument(StoredObject):
    """The top-level JSON object."""

    format: Literal["rulewood-model"]
    head: _StoredVersionRow
    tables: _StoredTables
    models: list[_StoredModel] | UnsetType = UNSET
    """The models that MODEL steps run, at any depth. Each is listed once, after those that it runs."""


def to_document(model: Model) -> bytes:
    """Serialize a model as JSON, without loss.

    Args:
        model: The model to serialize.

    Returns:
        The UTF-8 document, which includes the model's digest.

    Raises:
        ModelError: If the document would exceed `MAX_DOCUMENT_BYTES`.
        StoreError: If the model contains a value that cannot be stored.
    """
    versions_by_digest = {item.digest: item for item in _iter_versions(SerializedVersion.from_model(model))}
    *pinned_models, root = map(_convert_version, versions_by_digest.values())
    document = (
        msgspec.json.encode(_ModelDocument("rulewood-model", root.head, root.tables, pinned_models or UNSET))
        + b"\n"
    )
    _check_size(document)
    return document


def from_document(document: bytes) -> Model:
    """Parse and validate the output of `to_document`.

    Args:
        document: The UTF-8 JSON document.

    Returns:
        The model.

    Raises:
        ModelError: If the document is too large, malformed or inconsistent, or does not match its digest. The
            message gives the JSON path of the error.
    """
    _check_size(document)
    try:
        parsed = msgspec.json.decode(document, type=_ModelDocument)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ModelError(f"This is not a Rulewood model. {error}.") from None
    stored_models = parsed.models or []
    if len(stored_models) > MAX_MODEL_COUNT:
        raise ModelError(f"`$.models` has more than the limit of {MAX_MODEL_COUNT} models.")
    models: dict[str, Model] = {}
    for index, stored in enumerate(stored_models):
        try:
            models[stored.head.digest] = _parse_model(stored, models)
        except RulewoodError as error:
            raise ModelError(
                f"`$.models[{index}]` is invalid. {error}".replace(" `$.", f" `$.models[{index}].")
            ) from None
    return _parse_model(_StoredModel(parsed.head, parsed.tables), models)


def _iter_versions(serialized: SerializedVersion) -> Iterator[SerializedVersion]:
    """Yield the models that `serialized` pins, depth first, and then itself."""
    for pinned_model in serialized.pinned_models.values():
        yield from _iter_versions(pinned_model)
    yield serialized


def _convert_version(serialized: SerializedVersion) -> _StoredModel:
    """Convert one model's rows to their JSON form."""
    tables = {
        str(table.name): {str(name): list(values) for name, values in columns.items()}
        for table, columns in serialized.tables.items()
    }
    return _StoredModel(msgspec.convert(serialized.version_row, _StoredVersionRow), tables)


def _parse_model(stored: _StoredModel, pinned_models: Mapping[str, Model]) -> Model:
    """Validate and deserialize one model. `pinned_models` has the validated models before it, by digest."""
    if stored.head.digest_form not in DIGEST_FORMATS:
        raise ModelError("This model was exported by another release of Rulewood.")
    version_row, tables = msgspec.to_builtins(stored.head), dict(map(_parse_table, stored.tables.items()))
    try:
        if versions.compute_version_digest(version_row, tables) != stored.head.digest:
            raise ModelError("The file was changed after it was exported: it does not match `$.head.digest`.")
        for digest, reference in list_pinned_versions(tables).items():
            if digest not in pinned_models:
                raise ModelError(
                    f"The file does not contain the model {truncate_repr(reference)} before its use."
                )
        _check_bayes_count_size(tables)
        model = versions.assemble_model(version_row, tables, pinned_models)
        validate_model(model)
        is_consistent = SerializedVersion.from_model(model).digest == stored.head.digest
    except RulewoodError:
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        AssertionError,
    ) as error:
        raise ModelError(
            f"The rows in `$.tables` do not make a model: {truncate_repr(error, 200)}."
        ) from None
    if not is_consistent:
        raise ModelError("The rows in `$.tables` disagree with each other, or with `$.head`.")
    return model


def _check_size(document: bytes) -> None:
    """Raise ModelError if `document` is longer than `MAX_DOCUMENT_BYTES`."""
    if len(document) > MAX_DOCUMENT_BYTES:
        raise ModelError(f"The model's JSON is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes.")


def _parse_table(item: tuple[str, dict[str, list[Any]]]) -> tuple[Table, ValuesByColumn]:
    """Validate the column names, lengths and types of an item of `$.tables`, and return it parsed."""
    name, raw_columns = item
    if (table := version_rows.find_content_table(name)) is None:
        raise ModelError(f"There is no table {truncate_repr(name)}, at `$.tables`.")
    expected_columns = {str(column.name): column for column in table.columns if column.name != "version_id"}
    if mismatched_names := (expected_columns.keys() ^ raw_columns.keys()) - (
        {SPECIAL_NUMBERS_COLUMN} & expected_columns.keys()
    ):
        raise ModelError(
            f"The column {truncate_repr(min(mismatched_names))} is absent or unknown, at `$.tables.{name}`."
        )
    if len(set(map(len, raw_columns.values()))) > 1:
        raise ModelError(f"The columns differ in length, at `$.tables.{name}`.")
    columns: ValuesByColumn = {}
    for column, values in raw_columns.items():
        definition = expected_columns[column]
        python_type: Any = str if isinstance(definition.type, String) else definition.type.python_type
        value_type = python_type | None if definition.nullable else python_type
        try:
            columns[column] = msgspec.convert(values, list[value_type])  # type: ignore[valid-type]
        except msgspec.ValidationError as error:
            raise ModelError(f"{error}.".replace("`$", f"`$.tables.{name}.{column}")) from None
    return table, columns


def _check_bayes_count_size(tables: dict[Table, ValuesByColumn]) -> None:
    """Limit the size of naive Bayes count tables.

    Zero counts have no row, so a small document could otherwise request an arbitrarily large allocation.
    """
    bin_count = sum(map(abs, tables.get(bayes.feature_tables_table, {}).get("cells", ())))
    if bin_count * max(len(tables.get(bayes.classes_table, {}).get("class_code", ())), 1) > _MAX_BAYES_COUNTS:
        raise ModelError(
            f"`$.tables.{bayes.feature_tables_table.name}` asks for more than {_MAX_BAYES_COUNTS:,} counts."
        )
