"""The training options that a new version inherits, because they give its inputs and outputs their meaning.

A column option is a list of entries, such as "income=-9", and each entry is inherited or overridden alone.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from rulewood.core.column_names import normalize_name
from rulewood.core.learner import ALGORITHMS, get_learner_class
from rulewood.data.inference.column_options import ColumnOptions
from rulewood.derivation.parser import parse_entries
from rulewood.errors import ModelError
from rulewood.model import Model
from rulewood.options import to_repeated_values
from rulewood.rules.rule import PointScale

_TYPE_OPTIONS = ("ignore", "number", "category", "ordered")
_EXCLUDING_OPTIONS = ("ignore", "protected", "weight", "time", "group")
_ASSIGNMENT_OPTIONS = ("ordered", "missing", "special", "monotone")

# Each inherited option, and the options that override its entry for a column by naming that column.
_OVERRIDING_OPTIONS = {
    "ignore": (*_TYPE_OPTIONS, "special", "monotone"),
    "number": _TYPE_OPTIONS,
    "category": (*_TYPE_OPTIONS, "special"),
    "ordered": (*_TYPE_OPTIONS, "special"),
    "missing": ("missing",),
    "special": ("special", "category", "ordered"),
    "keep_case": ("keep_case",),
    "refuse_unseen": ("refuse_unseen",),
    "monotone": ("monotone", "category"),
    "derive": ("derive",),
}
INHERITED_COLUMN_OPTIONS = tuple(_OVERRIDING_OPTIONS)
SCALE_OPTIONS = ("base_score", "base_odds", "points_to_double")

_ALL_COLUMNS = ""
"""The column key of an entry that applies to every column, such as `missing='n/k'`."""


def find_inherited_options(
    live_options: Mapping[str, Any], options: Mapping[str, object], target: str, algorithm: str
) -> dict[str, Any]:
    """Select the live version's column options and point scale that `options` do not override.

    Args:
        live_options: The live version's `provenance.options`.
        options: The explicit options of the new version. None means unset.
        target: The new version's target, which is never inherited as ignored.
        algorithm: The new version's algorithm. A scale option that it lacks, or has as default, is omitted.

    Returns:
        By option name, the entries of a column option or the value of a scale option.
    """
    defaults = asdict(get_learner_class(algorithm)())
    scale = {
        name: live_options[name]
        for name in SCALE_OPTIONS
        if options.get(name) is None
        and name in defaults
        and live_options.get(name, defaults[name]) != defaults[name]
    }
    return {**_find_inherited_entries(live_options, options, target), **scale}


def _find_inherited_entries(
    live_options: Mapping[str, Any], options: Mapping[str, object], target: str
) -> dict[str, list[str]]:
    """Select the entries of the live version's column options that `options` do not override.

    A column that the live version used as its weight, time or group is inherited as ignored.
    """
    inherited = {}
    for name, overriding_names in _OVERRIDING_OPTIONS.items():
        overridden_keys = {
            key
            # An ignored derived feature is still an intermediate value of the others.
            for other_name in {*overriding_names, *(() if name == "derive" else _EXCLUDING_OPTIONS)}
            for entry in _list_entries(options, other_name)
            for key in _list_column_keys(other_name, entry)
            if key != _ALL_COLUMNS or other_name == name
        }
        source_names = ("ignore", "weight", "time", "group") if name == "ignore" else (name,)
        if name == "ignore":
            overridden_keys.add(normalize_name(target))
        entries = [
            entry
            for source_name in source_names
            for entry in _list_entries(live_options, source_name)
            if overridden_keys.isdisjoint(_list_column_keys(name, entry))
        ]
        if entries:
            inherited[name] = entries
    return inherited


def get_scale_options(model: Model) -> dict[str, float]:
    """Return the options that define the point scale of `model`, or an empty dict if it has none."""
    scale = model.rule_set.scale if model.rule_set else None
    return _to_scale_options(scale) if scale else {}


def select_present_entries(name: str, entries: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Return the `entries` of the option `name` that apply to one of `columns`, or to every column."""
    keys = {_ALL_COLUMNS, *map(normalize_name, columns)}
    return [entry for entry in entries if not keys.isdisjoint(_list_column_keys(name, entry))]


def drop_absent_entries(
    options: ColumnOptions, inherited_entries: Collection[str], columns: Sequence[str]
) -> ColumnOptions:
    """Return `options` without those of `inherited_entries` whose column is not among `columns`."""
    changes: dict[str, Any] = {}
    for name, entries in asdict(options).items():
        if name in _OVERRIDING_OPTIONS and name != "derive":
            present = select_present_entries(name, entries, columns)
            changes[name] = tuple(
                entry for entry in entries if entry in present or entry not in inherited_entries
            )
    return replace(options, **changes)


def validate_inherited_options(model: Model, live_options: Mapping[str, Any]) -> None:
    """Check that a model trained outside a store has the options that it would have inherited there.

    A model that was imported or derived from a stored version is not checked.

    Args:
        model: The new model.
        live_options: The live version's `provenance.options`.

    Raises:
        ModelError: If it lacks one. The message names each option and its value.
    """
    if model.provenance.algorithm not in ALGORITHMS or "parent" in model.provenance.data:
        return
    columns = [feature.name for feature in model.schema.features]
    default_scale = _to_scale_options(PointScale())
    explicit_options = {
        name: value for name, value in model.provenance.options.items() if value != default_scale.get(name)
    }
    inherited = find_inherited_options(
        live_options, explicit_options, model.schema.target.name, model.provenance.algorithm
    )
    omitted = {
        name: value if name in SCALE_OPTIONS else select_present_entries(name, value, columns)
        for name, value in inherited.items()
    }
    if omitted := {name: value for name, value in omitted.items() if value != []}:
        raise ModelError(
            f"The live version was trained with {format_options(omitted)}, and this model was not. "
            "Train it with the same options, or publish it with `inherit=False` to drop them."
        )


def format_options(options: Mapping[str, object]) -> str:
    """Format `options` as option references for a message."""
    return ", ".join(f"`{name}={value!r}`" for name, value in options.items())


def _to_scale_options(scale: PointScale) -> dict[str, float]:
    """Return the values of `SCALE_OPTIONS` that produce `scale`."""
    return dict(zip(SCALE_OPTIONS, (scale.base_score, scale.base_odds, scale.points_to_double), strict=True))


def _list_entries(options: Mapping[str, object], name: str) -> list[str]:
    """Return the entries of the option `name`, which may be unset."""
    return [] if (value := options.get(name)) is None else to_repeated_values(value, name)


def _list_column_keys(name: str, entry: str) -> set[str]:
    """Return each normalized column name that `entry` can refer to. A name may contain an equals sign."""
    if name == "derive":  # The name may be in backticks.
        return {normalize_name(step.name) for step in parse_entries([entry])}
    if name not in _ASSIGNMENT_OPTIONS:
        return {normalize_name(entry)}
    keys = {normalize_name(entry[:index]) for index, character in enumerate(entry) if character == "="}
    return keys or {_ALL_COLUMNS}
