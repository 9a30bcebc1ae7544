"""Stream a model's logged decisions as data frames. This imports Polars, so a server never imports it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime

import polars as pl
from sqlalchemy import func, select

from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature
from rulewood.errors import DataError, format_list
from rulewood.model import Model
from rulewood.scoring import resolve_name_conflicts
from rulewood.utils.gc import raise_gc_threshold
from rulewood_store.database.transactions import Database
from rulewood_store.decision_log.entries import EntryKind, get_logged_features
from rulewood_store.decision_log.frame_builder import METADATA_SCHEMA, EntryFrameBuilder
from rulewood_store.decision_log.pagination import (
    EntryRow,
    build_entry_filters,
    build_start_filters,
    find_latest_rows_start,
    iter_pages,
)
from rulewood_store.decision_log.retries import ModelLoader, RetryResolver, RetryStatus
from rulewood_store.decision_log.tables import entries_table

_RETRY_STATUS_COLUMN = "retry_status"
_METADATA_SCHEMA = {**METADATA_SCHEMA, _RETRY_STATUS_COLUMN: pl.String()}


class DecisionFrameIterator(Iterator[pl.DataFrame]):
    """An iterator over logged decisions as Polars data frames, in time order.

    It yields at least one frame, and every frame has `schema`. A column that a row's version lacks is null.
    As in `Model.predict`, a request field keeps its name, and a metadata or answer column with the same name
    gets a numeric suffix. Use `named` to look up such a column.
    """

    schema: pl.Schema
    """The columns of every frame: metadata, then request fields, then answers."""
    field_names: list[str]
    """The names of the columns that hold request fields."""
    versions: list[int]
    """The version numbers of the selected decisions, or the requested or live version if there are none."""
    skipped_versions: set[int]
    """The versions whose decisions `require_model_inputs` has excluded so far."""

    def __init__(
        self,
        database: Database,
        load_model: ModelLoader,
        name: str,
        version: int | None,
        since: datetime | None,
        until: datetime | None,
        include_retries: bool,
        max_rows: int | None,
        default_version: int,
    ) -> None:
        self._load_model, self._name = load_model, name
        columns = entries_table.c
        filters = build_entry_filters(name, version, since, until)
        self._resolver, self._include_retries = RetryResolver(database, load_model, name), include_retries
        self._skip_count = 0
        if (
            max_rows
            and not include_retries
            and (start := self._resolver.find_latest_start(max_rows, *filters))
        ):
            row, self._skip_count = start
            filters += build_start_filters(row.microseconds, row.writer, row.sequence)
        with database.begin_snapshot() as connection:
            if max_rows and include_retries:
                start_filters, self._skip_count = find_latest_rows_start(connection, max_rows, *filters)
                filters += start_filters
            query = (
                select(columns.version, func.max(columns.microseconds))
                .where(*filters)
                .group_by(columns.version)
            )
            latest_times = {number: time for number, time in connection.execute(query)}  # noqa: C416
        self.versions = sorted(latest_times) or [default_version]
        self._features: dict[str, Feature] = {}
        for number in self.versions:
            self._features |= get_logged_features(load_model(name, number))
        self._required_fields: set[str] = set()
        self.skipped_versions = set()
        self._build_schema()
        # Exclude entries shipped after this point, which could need other columns or make the stream endless.
        filters += [
            columns.version.in_(self.versions),
            columns.microseconds <= max(latest_times.values(), default=0),
        ]
        self._frames = self._iter_frames(iter_pages(database, *filters))

    def __next__(self) -> pl.DataFrame:
        with raise_gc_threshold():
            return next(self._frames)

    def named(self, column: str) -> str:
        """Return the name that a metadata or answer column has in these frames.

        Args:
            column: The default name of the column, such as "time" or "score".

        Returns:
            `column`, with a numeric suffix if a request field has the same name.
        """
        return self._metadata_names.get(column) or self._outcome_names.get(column, column)

    def require_model_inputs(self, *models: Model) -> "DecisionFrameIterator":
        """Add the input fields of `models` to the schema, and exclude decisions that lack one of them.

        Call this before iterating. A shadow version's fields are logged although it makes no decisions. If
        every decision is excluded, the iteration ends with `DataError`.

        Args:
            *models: The models that will score the frames.

        Returns:
            This iterator.
        """
        # Scoring matches a field to a logged column that has the same normalized name.
        normalized_names = set(map(normalize_name, self._features))
        required = {
            field.name: field
            for model in models
            for field in model.inputs
            if field.name in self._features or normalize_name(field.name) not in normalized_names
        }
        self._required_fields, self._features = set(required), required | self._features
        self._build_schema()
        return self

    def _build_schema(self) -> None:
        """Set `schema` to the union of all versions' columns, renaming those that conflict with a field."""
        models = (self._load_model(self._name, number) for number in self.versions)
        empty_parts = [EntryFrameBuilder(model, self._features).build_empty_part() for model in models]
        fields = pl.concat([part.fields for part in empty_parts], how="diagonal_relaxed").schema
        outcomes = pl.concat([part.outcomes for part in empty_parts], how="diagonal_relaxed").schema
        self.field_names = fields.names()
        self._metadata_names = resolve_name_conflicts(list(_METADATA_SCHEMA), self.field_names)
        leading_columns = _rename_columns(_METADATA_SCHEMA, self._metadata_names) | dict(fields)
        self._outcome_names = resolve_name_conflicts(outcomes.names(), list(leading_columns))
        self.schema = pl.Schema(leading_columns | _rename_columns(outcomes, self._outcome_names))

    def _iter_frames(self, pages: Iterator[list[EntryRow]]) -> Iterator[pl.DataFrame]:
        """Yield each page's rows that have every required field, or one empty frame if there is no page."""
        page, has_rows = None, False
        for page in pages:
            frame, is_complete = self._convert_page(page)
            if any(statuses := self._resolver.get_statuses(page)):
                status_column = pl.Series(
                    self.named(_RETRY_STATUS_COLUMN),
                    [
                        status.value if (status := row_statuses.get(batch_index)) else None
                        for row, row_statuses in zip(page, statuses, strict=True)
                        for batch_index in row.batch_indexes
                    ],
                    pl.String,
                )
                frame = frame.with_columns(status_column)
                if not self._include_retries:
                    is_selected = status_column.ne_missing(RetryStatus.DUPLICATE.value)
                    frame, is_complete = frame.filter(is_selected), is_complete.filter(is_selected)
            frame, is_complete = frame.slice(self._skip_count), is_complete.slice(self._skip_count)
            self.skipped_versions.update(frame[self.named("version")].filter(~is_complete).unique())
            yield frame.filter(is_complete)
            self._skip_count, has_rows = 0, has_rows or is_complete.any()
        if self.skipped_versions and not has_rows:
            logged_features = get_logged_features(self._load_model(self._name, max(self.skipped_versions)))
            missing_fields = format_list(sorted(self._required_fields - logged_features.keys()))
            raise DataError(
                f"No decision was logged with every field that is needed, such as {missing_fields}."
            )
        if page is None:
            yield self.schema.to_frame()

    def _convert_page(self, page: list[EntryRow]) -> tuple[pl.DataFrame, pl.Series]:
        """Return a page's decisions in order, and a mask of those that have every required field."""
        groups: defaultdict[tuple[int, bool], dict[int, EntryRow]] = defaultdict(dict)
        for entry_index, row in enumerate(page):
            groups[row.version, row.kind == EntryKind.COLUMNS][entry_index] = row
        frames, row_flags = [], []
        for (version, is_tensor), rows in groups.items():
            model = self._load_model(self._name, version)
            builder = EntryFrameBuilder(
                model, self._features, self._required_fields - get_logged_features(model).keys()
            )
            for part in builder.iter_tensor_parts(rows) if is_tensor else [builder.build_record_part(rows)]:
                metadata, outcomes = part.metadata.rename(self._metadata_names, strict=False), part.outcomes
                outcomes = outcomes.rename(self._outcome_names, strict=False)
                frames.append(self._cast_to_schema(pl.DataFrame([*metadata, *part.fields, *outcomes])))
                flags = part.entry_indexes.to_frame().with_columns(is_complete=part.has_required_fields)
                row_flags.append(flags)
        if len(frames) == 1:
            return frames[0], row_flags[0]["is_complete"]
        flags = pl.concat(row_flags)
        order = flags.select(pl.arg_sort_by("entry_index", maintain_order=True)).to_series()
        return pl.concat(frames)[order], flags["is_complete"][order]

    def _cast_to_schema(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Select and cast the columns of `schema`, filling those that `frame` lacks with nulls."""
        null_column = pl.Series().clear(frame.height)
        return pl.DataFrame(
            [
                frame.get_column(name, default=null_column).cast(dtype).alias(name)
                for name, dtype in self.schema.items()
            ]
        )


def _rename_columns(
    schema: Mapping[str, pl.DataType], new_names: Mapping[str, str]
) -> dict[str, pl.DataType]:
    """Return `schema` with its columns renamed by `new_names`."""
    return {new_names.get(name, name): dtype for name, dtype in schema.items()}
