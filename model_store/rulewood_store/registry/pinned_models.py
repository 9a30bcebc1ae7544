"""Write and read a version together with the versions that its MODEL steps run."""

from sqlalchemy import Connection, select

from rulewood.model import Model
from rulewood_store.database.tables import pinned_models_table, versions_table
from rulewood_store.errors import TamperedError
from rulewood_store.references import PINNED_MODELS_NAME
from rulewood_store.registry import versions
from rulewood_store.registry.versions import SerializedVersion, VersionRow
from rulewood_store.serialization import version_rows
from rulewood_store.serialization.flows import list_pinned_versions


def write_version(connection: Connection, serialized: SerializedVersion, name: str) -> VersionRow:
    """Insert the next version of `name`, and any model that it pins and the store has no intact copy of."""
    version_row = serialized.write(connection, name, versions.allocate_version_number(connection, name))
    for digest, model in serialized.pinned_models.items():
        model_row = find_intact_version(connection, digest) or write_version(
            connection, model, PINNED_MODELS_NAME
        )
        connection.execute(
            pinned_models_table.insert(),
            {"version_id": version_row["id"], "digest": digest, "model_version_id": model_row["id"]},
        )
    return version_row


def find_intact_version(connection: Connection, digest: str) -> VersionRow | None:
    """Return the row of the earliest version that has `digest` and passes verification, or None."""
    query = select(versions_table).where(versions_table.c.digest == digest).order_by(versions_table.c.id)
    for version_row in connection.execute(query).mappings().all():
        try:
            read_versions(connection, version_row)
        except TamperedError:
            continue
        return version_row
    return None


def read_versions(connection: Connection, version_row: VersionRow) -> list[SerializedVersion]:
    """Read and verify a version and all that it pins, at any depth. Each follows the versions it pins.

    Raises:
        TamperedError: If one of them was modified or deleted.
    """
    versions_by_digest: dict[str, SerializedVersion] = {}

    def read_version(row: VersionRow) -> None:
        versions.check_seal(row)
        tables = version_rows.read_content(connection, row["id"], row["digest_form"])
        versions.verify_version(row, tables)
        for digest, reference in list_pinned_versions(tables).items():
            if digest in versions_by_digest:
                continue
            subject = f"{versions.format_reference(row)} runs {reference}"
            if (model_row := _find_pinned_row(connection, row, digest)) is None:
                raise TamperedError(
                    f"{subject}, whose rows were deleted or replaced. Restore them from a backup."
                )
            try:
                read_version(model_row)
            except TamperedError as error:
                raise TamperedError(f"{subject}. {error}") from None
        versions_by_digest[row["digest"]] = SerializedVersion(row, tables)

    read_version(version_row)
    return list(versions_by_digest.values())


def assemble_versions(serialized_versions: list[SerializedVersion]) -> Model:
    """Deserialize the output of `read_versions`, and return the model of its last item."""
    models: dict[str, Model] = {}
    for item in serialized_versions:
        model = models[item.digest] = versions.assemble_model(item.version_row, item.tables, models)
    return model


def _find_pinned_row(connection: Connection, version_row: VersionRow, digest: str) -> VersionRow | None:
    """Return the row of the version with `digest` that `version_row` pins, or None if it is gone."""
    pins = pinned_models_table.c
    query = (
        select(versions_table)
        .join(pinned_models_table, pins.model_version_id == versions_table.c.id)
        .where(pins.version_id == version_row["id"], pins.digest == digest, versions_table.c.digest == digest)
    )
    return connection.execute(query).mappings().first()
