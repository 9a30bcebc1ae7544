"""The validated options of a training job."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import msgspec

from rulewood import progress
from rulewood.core.dataset import Dataset
from rulewood.core.learner import ALGORITHMS, Learner, get_learner_class
from rulewood.data.dataset_builder import IngestionReport
from rulewood.data.inference.column_options import ColumnOptions
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import ReadOptions, Table
from rulewood.derivation.inference import build_derived_dataset, list_derived_names
from rulewood.errors import OptionError
from rulewood.options import OptionGroup, build_options, get_option_names, validate_option_names
from rulewood.preprocessing.fitting import PreparationOptions
from rulewood.preprocessing.learner import PreparingLearner
from rulewood.training.inherited_options import drop_absent_entries

JOB_OPTION_GROUPS: tuple[type[OptionGroup], ...] = (ReadOptions, ColumnOptions, PreparationOptions)


@dataclass(frozen=True)
class InheritanceOptions:
    """Options that a store operation passes to `train`. They have no flags, and are not stored."""

    inherited_entries: tuple[str, ...] = ()
    """The entries of column options that came from the live version, whose columns may be absent."""


@dataclass(frozen=True)
class TrainingJob:
    """An algorithm's configured learner, with its reading, column and preprocessing options."""

    algorithm: str
    read_options: ReadOptions
    column_options: ColumnOptions
    preparation_options: PreparationOptions
    base_learner: Learner
    inherited_entries: tuple[str, ...] = ()

    @property
    def learner(self) -> Learner:
        """`base_learner`, wrapped with any preprocessing."""
        return PreparingLearner.wrap_learner(self.base_learner, self.preparation_options)

    @classmethod
    def from_options(
        cls, algorithm: str, options: Mapping[str, object], extra_groups: Iterable[type[OptionGroup]] = ()
    ) -> Self:
        """Validate keyword options and build a job from them.

        Args:
            algorithm: The name of the algorithm.
            options: Option values by name. None means unset.
            extra_groups: Option groups that the caller builds itself, whose names are also accepted.

        Raises:
            OptionError: The algorithm or an option is unknown, invalid or belongs to another algorithm.
        """
        set_options = {name: value for name, value in options.items() if value is not None}
        groups = (*JOB_OPTION_GROUPS, *extra_groups, get_learner_class(algorithm))
        for name in sorted(
            set_options.keys() - {name for group in groups for name in get_option_names(group)}
        ):
            if supporting_algorithms := [
                other for other in ALGORITHMS if name in get_option_names(get_learner_class(other))
            ]:
                raise OptionError(
                    f"`{name}` does not apply to {algorithm}, only to {', '.join(supporting_algorithms)}."
                )
        validate_option_names(set_options, groups)
        read_options, column_options = (
            build_options(ReadOptions, set_options),
            build_options(ColumnOptions, set_options),
        )
        return cls(
            algorithm,
            read_options,
            column_options,
            build_options(PreparationOptions, set_options),
            build_options(get_learner_class(algorithm), set_options),
            build_options(InheritanceOptions, set_options).inherited_entries,
        )

    def resolve_column_options(self, table: Table) -> ColumnOptions:
        """Return `column_options` without the inherited entries for columns that `table` lacks."""
        columns = [*table.columns, *list_derived_names(self.column_options)]
        return drop_absent_entries(self.column_options, self.inherited_entries, columns)

    def read_dataset(self, data: DataSource, target: str) -> tuple[Dataset, IngestionReport]:
        """Read `data`, infer its schema, and return the encoded rows with the ingestion report."""
        with (
            progress.track_task("Reading the table"),
            open_table(data, self.read_options, expected_columns=[str(target)]) as table,
        ):
            return build_derived_dataset(
                table, str(target), self.resolve_column_options(table), self.base_learner.supports_regression
            )

    def serialize_settings(self) -> dict[str, Any]:
        """Return the learner, column and preprocessing options as a JSON-compatible dict for provenance."""
        settings: dict[str, Any] = msgspec.json.decode(
            msgspec.json.encode(
                asdict(self.base_learner) | asdict(self.column_options) | asdict(self.preparation_options)
            )
        )
        del settings["policy_columns"], settings["numeric_policy_columns"], settings["derived_columns"]
        if not settings["derive"]:
            del settings["derive"]
        return settings
