"""Export a stored version to a file. Each format's module is imported only when it is used.

To add a format, list it in `ExportFormat` and `_EXPORTERS`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from rulewood.data.output import Output, open_atomic_writer
from rulewood.errors import ModelError, OptionError, format_list
from rulewood.model import Model
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


class ExportFormat(StrEnum):
    """The file formats that a version can be exported to."""

    RULES = "rules"
    JSON = "json"
    CSV = "csv"
    SQL = "sql"
    PMML = "pmml"
    FLOW = "flow"
    DMN = "dmn"
    XLSX = "xlsx"


@dataclass(frozen=True)
class ExportResult:
    """The version that was exported, and the file that was written."""

    version: Version
    format: ExportFormat
    output: Path
    warnings: list[str]


@dataclass(frozen=True)
class _ExportRequest:
    """The version being exported, and the options that its exporter can use."""

    store: Store
    version: Version
    model: Model
    path: Path
    dialect: str
    table: str

    def write_content(self, content: bytes | str) -> None:
        """Replace the file at `path` atomically. Text is written as UTF-8."""
        with open_atomic_writer(self.path) as file:
            file.write(content.encode() if isinstance(content, str) else content)


def export_version(
    store: Store,
    model: str,
    *,
    format: ExportFormat | str,
    output: str | os.PathLike[str],
    dialect: str | None = None,
    table: str | None = None,
) -> ExportResult:
    """Write a stored version to a file, replacing the file atomically.

    Args:
        store: The model store.
        model: A reference to the version.
        format: "rules", "json", "csv" (a decision table), "xlsx" (editable decision tables), "sql",
            "pmml", "dmn" or "flow" (a flow's source).
        output: The path to write.
        dialect: For SQL: "sqlite" (the default), "postgresql", "mysql" or "duckdb".
        table: For SQL: the table that the query scores. The default is "data".

    Returns:
        The version, the format and the path.

    Raises:
        OptionError: If an option does not apply to `format`, or `output` is a SQLite database.
        ModelError: If the format cannot represent the model.
    """
    if format not in (formats := [member.value for member in ExportFormat]):
        raise OptionError(f"`format` must be one of {format_list(formats)}, got {format!r}.")
    export_format, path = ExportFormat(format), Path(output)
    if (dialect or table) and export_format is not ExportFormat.SQL:
        raise OptionError(f"`dialect` and `table` apply only to `format='sql'`, got {export_format.value!r}.")
    version, loaded_model = load_version(store, model)
    request = _ExportRequest(store, version, loaded_model, path, dialect or "sqlite", table or "data")
    return ExportResult(version, export_format, path, _EXPORTERS[export_format](request))


def _export_rules(request: _ExportRequest) -> list[str]:
    """Write editable rule text."""
    from rulewood.exchange.rule_file import ParentVersion, to_rules

    request.write_content(
        to_rules(request.model, ParentVersion(str(request.version), request.version.digest))
    )
    return []


def _export_document(request: _ExportRequest) -> list[str]:
    """Write model JSON."""
    from rulewood_store.documents import to_document

    request.write_content(to_document(request.model))
    return []


def _export_csv(request: _ExportRequest) -> list[str]:
    """Write a rule set as a decision table."""
    from rulewood.exchange.decision_table import build_decision_table

    Output(request.path).write([build_decision_table(request.model)])
    if request.model.policy:
        return [f"The decision table contains the rules of {request.version}, but not its policy."]
    return []


def _export_sql(request: _ExportRequest) -> list[str]:
    """Write a SQL query."""
    from rulewood.exchange.sql import to_sql

    request.write_content(to_sql(request.model, request.dialect, request.table))
    return []


def _export_pmml(request: _ExportRequest) -> list[str]:
    """Write PMML."""
    from rulewood.exchange.pmml import to_pmml

    request.write_content(to_pmml(request.model))
    return []


def _export_dmn(request: _ExportRequest) -> list[str]:
    """Write DMN 1.5."""
    from rulewood.exchange.dmn import to_dmn

    request.write_content(to_dmn(request.model, request.version.name))
    return []


def _export_flow(request: _ExportRequest) -> list[str]:
    """Write a flow's source, in which every model is pinned to a version."""
    if not (request.model.is_flow and (policy := request.model.policy)):
        raise ModelError(
            f"{request.version} is a {request.version.algorithm} model, and `format='flow'` requires a flow. "
            "Use `format='json'`, or `format='rules'` for a rule set."
        )
    resolver = request.store.create_model_resolver(request.store.load_predecessor(request.version.name))
    request.write_content(policy.source + resolver.format_pin_comments(request.model))
    return []


def _export_xlsx(request: _ExportRequest) -> list[str]:
    """Write an editable workbook of decision tables."""
    from rulewood.exchange.rule_file import ParentVersion
    from rulewood.exchange.xlsx import to_xlsx

    request.write_content(to_xlsx(request.model, ParentVersion(str(request.version), request.version.digest)))
    return []


_EXPORTERS: dict[ExportFormat, Callable[[_ExportRequest], list[str]]] = {
    ExportFormat.RULES: _export_rules,
    ExportFormat.JSON: _export_document,
    ExportFormat.CSV: _export_csv,
    ExportFormat.SQL: _export_sql,
    ExportFormat.PMML: _export_pmml,
    ExportFormat.FLOW: _export_flow,
    ExportFormat.DMN: _export_dmn,
    ExportFormat.XLSX: _export_xlsx,
}
"""Each function writes the file, and returns its warnings."""
