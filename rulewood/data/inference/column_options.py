"""The user's column options, and the column specifications that type inference starts from."""

from dataclasses import dataclass, replace
from typing import Any

from rulewood.core import values
from rulewood.core.column_names import parse_column_assignments, parse_option_numbers
from rulewood.core.schema import Feature, FeatureKind
from rulewood.data.inference.value_counts import LOCAL_COUNTER, ValueCounter
from rulewood.data.table import Table
from rulewood.errors import OptionError
from rulewood.options import option


@dataclass(frozen=True)
class ColumnOptions:
    """Columns (repeat an option for more)."""

    ignore: tuple[str, ...] = option((), "A column to exclude from the model.")
    derive: tuple[str, ...] = option(
        (), "NAME = EXPRESSION: a feature that the model computes, such as 'ltv = loan / value'."
    )
    derived_columns: tuple[str, ...] = ()
    """The names in `derive`, once the table has their columns. It has no CLI flag and is not stored."""
    positive: str | int | bool | None = option(None, "The positive class, such as the label of bad loans.")
    favorable: str | int | bool | None = option(
        None, "The positive class, if it is a good outcome such as a response."
    )
    protected: tuple[str, ...] = option((), "A column to exclude from the model and record for audits.")
    protected_if_present: tuple[str, ...] = ()
    """The protected columns inherited from the live version, which may be absent. It has no CLI flag."""
    policy_columns: tuple[str, ...] = ()
    """The names that the policy may test, which need not be columns. It has no CLI flag and is not stored."""
    numeric_policy_columns: tuple[str, ...] = ()
    """The subset of `policy_columns` that the policy declares as numeric."""
    weight: str | None = option(None, "A column of row weights, where 2 is equivalent to two rows.")
    time: str | None = option(None, "A column of dates or numbers: the latest rows are held out.")
    time_format: str | None = option(None, "The date format of the time column, such as %d/%m/%Y.")
    group: str | None = option(None, "A column, such as the customer, whose rows are held out together.")
    number: tuple[str, ...] = option((), "A column to read as numeric, overriding type inference.")
    category: tuple[str, ...] = option((), "A column to read as categorical, overriding type inference.")
    ordered: tuple[str, ...] = option((), "COL=low,medium,high: an ordinal column and its category order.")
    missing: tuple[str, ...] = option((), "A value that means missing; COL=a,b for one column only.")
    special: tuple[str, ...] = option(
        (), "-9,-8: special codes, treated as categories and not numbers; COL=-9,-8 for one column only."
    )
    keep_case: tuple[str, ...] = option(
        (), "A column whose categories are case-sensitive, such as Aa and AA."
    )
    refuse_unseen: tuple[str, ...] = option((), "A column in which an unseen category is an error.")

    def __post_init__(self) -> None:
        if self.time_format and not self.time:
            raise OptionError("`time_format` applies only with `time`.")
        if self.favorable is not None and self.positive is not None:
            raise OptionError(
                f"`positive` is {self.positive!r} and `favorable` is {self.favorable!r}. Give only one: "
                "`positive` for a bad outcome, or `favorable` for a good one."
            )

    @property
    def positive_label(self) -> str | int | bool | None:
        """The class of interest, from `favorable` or `positive`."""
        return self.positive if self.favorable is None else self.favorable


@dataclass(frozen=True)
class ColumnSpec:
    """A column's settings before type inference, from the user's options and the source's declared types."""

    feature: Feature
    has_declared_kind: bool = False
    is_user_declared: bool = False
    """Whether the user declared the kind. If so, the column is used even if it looks like an id or a date."""
    counter: ValueCounter = LOCAL_COUNTER
    is_derived: bool = False
    """Whether an expression computed the column. If so, it is used unless it is constant or a date."""


def build_column_specs(table: Table, options: ColumnOptions) -> dict[str, ColumnSpec]:
    """Combine `options` with the declared types of `table` into a specification for each column.

    Raises:
        OptionError: If a column is given two kinds, or an option value is malformed.
        FieldError: If an option names an absent column.
    """
    specs = {name: ColumnSpec(Feature(name)) for name in table.columns}
    specs |= {
        name: ColumnSpec(replace(feature, name=name), True)
        for name, feature in table.declared_features.items()
    }

    def update_spec(name: str, **changes: Any) -> None:
        """Apply `changes` to the feature of column `name`. A change of kind marks it as user-declared."""
        previous = specs[name]
        if "kind" not in changes:
            specs[name] = replace(previous, feature=replace(previous.feature, **changes))
        elif previous.is_user_declared and previous.feature.kind is not changes["kind"]:
            raise OptionError(
                f"Column {name!r} cannot be both {previous.feature.kind} and {changes['kind']}."
            )
        else:
            specs[name] = ColumnSpec(replace(previous.feature, **{"categories": (), **changes}), True, True)

    for name in table.resolve_columns(options.keep_case):
        update_spec(name, keep_case=True)
    for name in table.resolve_columns(options.refuse_unseen):
        update_spec(name, refuse_unseen=True)
    for name in table.resolve_columns(options.number):
        update_spec(name, kind=FeatureKind.NUMBER)
    for name in table.resolve_columns(options.category):
        update_spec(name, kind=FeatureKind.CATEGORY)
    for name, order in parse_column_assignments(table, "ordered", options.ordered):
        if len(
            {values.normalize_category(category, specs[name].feature.keep_case) for category in order}
        ) < len(order):
            raise OptionError(f"`ordered` names a value of {name!r} twice.")
        update_spec(name, kind=FeatureKind.ORDERED, categories=order)
    # Options without a column name describe the source's values. A computed -9 is an ordinary number.
    source_names = [name for name in specs if name not in options.derived_columns]
    for text in options.special:
        if "=" not in text:  # Type inference removes these codes from the columns that are not numeric.
            global_codes = parse_option_numbers("special", text.split(","))
            for name in source_names:
                all_codes = {*specs[name].feature.special_codes, *global_codes}
                update_spec(name, special_codes=tuple(sorted(all_codes)))
    for name, codes in parse_column_assignments(
        table, "special", (text for text in options.special if "=" in text)
    ):
        existing_codes = specs[name].feature.special_codes
        update_spec(
            name,
            kind=FeatureKind.NUMBER,
            special_codes=tuple(sorted({*existing_codes, *parse_option_numbers("special", codes)})),
        )
    global_markers = tuple(text for text in options.missing if "=" not in text)
    per_column = parse_column_assignments(table, "missing", (text for text in options.missing if "=" in text))
    for name, markers in [*((name, global_markers) for name in source_names if global_markers), *per_column]:
        update_spec(name, missing_markers=(*specs[name].feature.missing_markers, *markers))
    for name in options.derived_columns:
        specs[name] = replace(specs[name], is_user_declared=True, is_derived=True)
    return specs
