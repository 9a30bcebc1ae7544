"""Import of a rule file as a model, recomputing the statistics of rules that differ from the parent's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rulewood.audit.checks import compute_wilson_interval
from rulewood.audit.structure import validate_rule_coverage
from rulewood.core.constraints import parse_monotone_directions
from rulewood.core.dataset import Dataset
from rulewood.core.schema import Schema
from rulewood.data.sources import DataSource, open_table
from rulewood.data.table import ReadOptions
from rulewood.derivation.columns import add_derived_columns
from rulewood.derivation.parser import format_step
from rulewood.errors import RuleTextError, RulewoodError, format_list
from rulewood.exchange.rule_file.dataset import ImportTable
from rulewood.exchange.rule_file.derived_features import parse_derivation, validate_derivation
from rulewood.exchange.rule_file.fields import infer_schema
from rulewood.exchange.rule_file.reader import ParsedRuleSet, parse_rules
from rulewood.exchange.rule_file.statements import RuleFile
from rulewood.exchange.rule_file.writer import ParentVersion
from rulewood.flows.language.fragments import normalize_text_literals
from rulewood.flows.language.step_parser import ModelResolver
from rulewood.model import Model, Provenance
from rulewood.options import build_options, validate_option_names
from rulewood.policy.steps import Derivation
from rulewood.rules.analysis.region_search import IntersectionIndex
from rulewood.rules.analysis.regions import InputSpace, iter_set_bits
from rulewood.rules.conditions import Condition
from rulewood.rules.counting import recount_rules
from rulewood.rules.language.formatting import format_condition
from rulewood.rules.language.syntax import get_child_tokens, get_token_text
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.training.background import ScoredSample, build_background
from rulewood.training.inheritance import PolicyOptions, list_numeric_fields, list_policy_columns
from rulewood.training.inherited_options import INHERITED_COLUMN_OPTIONS
from rulewood.utils.gc import raise_gc_threshold

_PROBABILITY_MARGIN = 1e-6
_POLICY_PREFIX_LENGTH = len("POLICY ")


class ImportResult(NamedTuple):
    """An imported model, and the warnings from its import."""

    model: Model
    warnings: list[str]


@raise_gc_threshold()
def from_rules(
    text: str,
    data: DataSource | None = None,
    find_parent: Callable[[ParentVersion], Model | None] = lambda _: None,
    live: Model | None = None,
    resolve_model: ModelResolver | None = None,
    **read_options: object,
) -> ImportResult:
    """Import a rule file.

    Args:
        text: The contents of the file.
        data: The table from which to compute rule statistics and the background distribution.
        find_parent: Returns the model of the version in the PARENT statement, or None if it is unavailable.
        live: The version whose policy the model will inherit if the file has none. The numeric fields of
            that policy get their training ranges from `data`.
        resolve_model: Returns the version that a MODEL statement in the POLICY lines names.
        **read_options: Options for reading `data`.

    Returns:
        The model and any warnings.

    Raises:
        RuleTextError: If `text` is invalid.
        ModelError: If the rules do not satisfy their hit policy.
        DataError: If `data` cannot be read or encoded.
        OptionError: If a read option is invalid.
    """
    validate_option_names(read_options, [ReadOptions])
    file, warnings = RuleFile(text), []
    parent_statement = file.get_single_statement("parent")
    parent_version = (
        ParentVersion(*map(get_token_text, get_child_tokens(parent_statement))) if parent_statement else None
    )
    parent = find_parent(parent_version) if parent_version else None
    if parent_version and not parent:
        warnings.append(
            f"The parent, {parent_version.version}, was not found, so the written probabilities are kept."
        )
    weight_column = parent.provenance.options.get("weight") if parent else None
    metadata: dict[str, Any] = (
        {"parent": {"version": parent_version.version, "digest": parent_version.digest}}
        if parent_version
        else {}
    )
    if data is None:
        derivation = parse_derivation(file, None)
        parsed_rules, dataset = parse_rules(file, infer_schema(file, None)), None
    else:
        declarations = (*file.get_statements("declared"), *file.get_statements("target"))
        names = [get_token_text(get_child_tokens(statement)[0]) for statement in declarations]
        names = names[-1:] if file.get_statements("derived") else names  # No sheet has a derived column.
        with open_table(data, build_options(ReadOptions, read_options), expected_columns=names) as table:
            derivation = parse_derivation(file, table)
            import_table = ImportTable(add_derived_columns(table, derivation))
            parsed_rules = parse_rules(
                file, infer_schema(file, import_table, _list_policy_fields(file, live))
            )
            dataset = import_table.build_dataset(
                parsed_rules.schema, parsed_rules.rule_set.feature_names, weight_column
            )
        metadata |= {"source": import_table.metadata, "rows": len(dataset)}
    validate_rule_coverage(parsed_rules.rule_set, parsed_rules.schema)
    if derivation:
        validate_derivation(derivation, parsed_rules.schema)
    has_new_expressions = parent is not None and _have_different_expressions(
        parent.derivation, derivation, parsed_rules.rule_set.feature_names
    )
    rule_set = _update_rule_statistics(parsed_rules, parent, dataset, has_new_expressions, warnings)

    options: dict[str, Any] = {"weight": weight_column} if weight_column else {}
    if derivation:
        options["derive"] = list(map(format_step, derivation.steps))
    if parent:
        metadata["left_out"] = parent.provenance.data.get("left_out", {})
        options |= {
            name: entries
            for name in INHERITED_COLUMN_OPTIONS
            if name not in ("monotone", "derive") and (entries := parent.provenance.options.get(name))
        }
        if monotone_directions := list(_iter_inherited_directions(parent, parsed_rules.schema, warnings)):
            options["monotone"] = monotone_directions
    provenance = Provenance("edited" if parent_version else "written", options, data=metadata)
    model = Model(parsed_rules.schema, rule_set, provenance, derivation=derivation)
    if dataset is not None:
        scored_sample = ScoredSample.from_predictor(rule_set, dataset)
        provenance = replace(
            provenance,
            fingerprint=dataset.compute_fingerprint(),
            data=metadata | {"cut_offs": scored_sample.compute_cut_offs()},
        )
        model = replace(
            model, provenance=provenance, background=build_background(rule_set, dataset, scored_sample)
        )
    elif parent and (parent.schema, parent.body, parent.derivation) == (model.schema, rule_set, derivation):
        provenance = replace(parent.provenance, data={**parent.provenance.data, **metadata})
        model = replace(model, provenance=provenance, background=parent.background)
    else:
        warnings.append("Without `data`, this version has no background for reasons or drift.")
    return ImportResult(_attach_policy(model, file, resolve_model), warnings)


def _have_different_expressions(
    old: Derivation | None, new: Derivation | None, feature_names: frozenset[str]
) -> bool:
    """Return whether two derivations compute any of `feature_names` differently."""
    old, new = (derivation and derivation.select_steps(feature_names) for derivation in (old, new))
    return set(old.steps if old else ()) != set(new.steps if new else ())


def _iter_inherited_directions(parent: Model, schema: Schema, warnings: list[str]) -> Iterator[str]:
    """Yield the parent's monotone directions, so that `check` verifies the edited rules against them.

    A direction that is invalid for `schema` is skipped, with a message appended to `warnings`.
    """
    for direction in parent.provenance.options.get("monotone", ()):
        try:
            parse_monotone_directions([direction], schema)
        except RulewoodError:
            warnings.append(f"The parent's direction {direction} does not fit these fields, and is dropped.")
        else:
            yield direction


def _update_rule_statistics(
    parsed_rules: ParsedRuleSet,
    parent: Model | None,
    data: Dataset | None,
    has_new_expressions: bool,
    warnings: list[str],
) -> RuleSet:
    """Return the parsed rule set with counts from `data`, and probabilities that predict each THEN class.

    Probabilities are re-estimated from `data` if they are absent, predict another class, or are the parent's
    although the rule now covers other rows. Without `data`, such changed rules lose their counts. Messages
    are appended to `warnings`. With `has_new_expressions`, every rule counts as edited.
    """
    rule_set, edited_ids, affected_ids, parent_rules = parsed_rules.rule_set, set[int](), set[int](), {}
    if parent and (parent_rule_set := parent.rule_set):
        rule_set = _restore_parent_conditions(parent_rule_set, parent.schema, parsed_rules)
        parent_rules = {rule.id: rule for rule in parent_rule_set.rules}
        edited_ids, affected_ids = _find_changed_rules(
            parent_rule_set, parent.schema, rule_set, parsed_rules.schema
        )
    if has_new_expressions:
        edited_ids, affected_ids = {rule.id for rule in rule_set.rules}, set()
    if data is not None:
        rule_set = recount_rules(rule_set, data)
    changed_ids, parent_probabilities = (
        edited_ids | affected_ids,
        {rule.probabilities for rule in parent_rules.values()},
    )
    rules, overridden_ids = [], []
    for rule, class_index in zip(rule_set.rules, parsed_rules.class_indexes, strict=True):
        if data is None and rule.id in changed_ids:
            rule = replace(rule, counts=())
        if class_index is not None:
            probabilities = np.array(rule.probabilities)
            has_new_coverage = rule.id in edited_ids or (
                rule.id in affected_ids
                and not _is_within_sampling_error(parent_rules[rule.id].counts, rule.counts)
            )
            is_stale = has_new_coverage and rule.probabilities in parent_probabilities
            if (
                data is not None
                and any(rule.counts)
                and (is_stale or not len(probabilities) or probabilities.argmax() != class_index)
            ):
                totals = np.add(rule_set.class_totals, 0.5)
                # Smooth with one pseudo-row at the base rates, so that no probability is 0 or 1.
                probabilities = totals / totals.sum() + rule.counts
                probabilities /= probabilities.sum()
            elif not len(probabilities):
                probabilities = np.eye(1, len(parsed_rules.schema.labels), class_index)[0]
            if probabilities.argmax() != class_index:
                overridden_ids.append(rule.id)
                probabilities[class_index] = probabilities.max() + _PROBABILITY_MARGIN
                probabilities /= probabilities.sum()
            rule = replace(rule, probabilities=tuple(probabilities.tolist()))
        rules.append(rule)
    if overridden_ids:
        warnings.append(
            f"The statistics favour another class in the rules with id {format_list(overridden_ids)}. "
            "The written class is predicted, with a probability just above the next."
        )
    if changed_ids and data is None:
        warnings.append(
            f"The rules with id {format_list(sorted(changed_ids))} cover other rows now. "
            "Set `data` to recompute their statistics."
        )
    return replace(rule_set, rules=tuple(rules))


def _restore_parent_conditions(
    parent_rule_set: RuleSet, parent_schema: Schema, parsed_rules: ParsedRuleSet
) -> RuleSet:
    """Replace each condition with the parent's that has the same text, so that unedited rules are equal."""
    old_schema, new_schema = parent_schema, parsed_rules.schema
    conditions_by_text = {
        format_condition(condition, old_schema[condition.feature]): condition
        for condition in {condition for rule in parent_rule_set.rules for condition in rule.conditions}
        if condition.feature in new_schema
        and (old_schema[condition.feature].kind, old_schema[condition.feature].categories)
        == (new_schema[condition.feature].kind, new_schema[condition.feature].categories)
    }

    @cache
    def get_parent_condition(condition: Condition) -> Condition:
        return conditions_by_text.get(format_condition(condition, new_schema[condition.feature]), condition)

    rules = (
        replace(rule, conditions=tuple(map(get_parent_condition, rule.conditions)))
        for rule in parsed_rules.rule_set.rules
    )
    return replace(parsed_rules.rule_set, rules=tuple(rules))


def _find_changed_rules(
    old: RuleSet, old_schema: Schema, new: RuleSet, new_schema: Schema
) -> tuple[set[int], set[int]]:
    """Compare two rule sets.

    Returns:
        The ids of the rules whose conditions changed, and the ids of the unedited rules in a `first` set that
        moved, or that overlap an earlier rule that was added, removed, edited or moved.
    """
    old_keys, new_keys = (
        [(rule.id, frozenset(rule.conditions)) for rule in rule_set.rules] for rule_set in (old, new)
    )
    common_keys = set(old_keys) & set(new_keys)
    old_common_keys, new_common_keys = (
        [key for key in keys if key in common_keys] for keys in (old_keys, new_keys)
    )
    blocks = SequenceMatcher(None, old_common_keys, new_common_keys, autojunk=False).get_matching_blocks()
    unmoved_keys = {key for start, _, size in blocks for key in old_common_keys[start : start + size]}
    affected_ids: set[int] = set()
    for rule_set, schema, keys in (old, old_schema, old_keys), (new, new_schema, new_keys):
        if rule_set.hit_policy is HitPolicy.FIRST and len(unmoved_keys) < len(keys):
            space = InputSpace(
                rule_set.get_input_features(schema), [rule.conditions for rule in rule_set.rules]
            )
            find_intersecting, later_overlaps = IntersectionIndex(space, space.boxes), 0
            for index in (index for index, key in enumerate(keys) if key not in unmoved_keys):
                later_overlaps |= find_intersecting(space.boxes[index]) >> index << index
            affected_ids |= {
                keys[index][0] for index in iter_set_bits(later_overlaps) if keys[index] in common_keys
            }
    return {key[0] for key in new_keys if key not in common_keys}, affected_ids


def _is_within_sampling_error(old_counts: Sequence[float], new_counts: Sequence[float]) -> bool:
    """Return whether each class's old fraction is within the Wilson interval of its new fraction."""
    if not (any(old_counts) and any(new_counts)) or len(old_counts) != len(new_counts):
        return False
    intervals = (compute_wilson_interval(count / sum(new_counts), sum(new_counts)) for count in new_counts)
    return all(
        low - _PROBABILITY_MARGIN <= count / sum(old_counts) <= high + _PROBABILITY_MARGIN
        for count, (low, high) in zip(old_counts, intervals, strict=True)
    )


def _get_policy_text(file: RuleFile) -> str:
    """Return the POLICY lines of `file` without their keyword."""
    lines = (get_child_tokens(statement)[0] for statement in file.get_statements("policy"))
    return "".join(f"{line[_POLICY_PREFIX_LENGTH:]}\n" for line in lines)


def _list_policy_fields(file: RuleFile, live: Model | None) -> tuple[str, ...]:
    """List the numeric fields of the policy in `file`, or of the policy of `live` if it has none."""
    if not (text := _get_policy_text(file)):
        return list_policy_columns(PolicyOptions(), live)[1]
    try:
        return list_numeric_fields(text)
    except RuleTextError:  # `_attach_policy` raises it with its location in the file.
        return ()


def _attach_policy(model: Model, file: RuleFile, resolve_model: ModelResolver | None) -> Model:
    """Attach the policy in the POLICY lines of `file`, mapping error locations back to the file."""
    lines = [get_child_tokens(statement)[0] for statement in file.get_statements("policy")]
    if not lines:
        return model
    try:
        return model.with_policy(normalize_text_literals(_get_policy_text(file)), resolve_model)
    except RuleTextError as error:
        line = lines[min(error.line, len(lines)) - 1]
        hint = ", or imported with `data`" * error.cause.startswith("an approval rate")
        raise RuleTextError(
            line.line or 1, error.column + _POLICY_PREFIX_LENGTH, error.cause + hint
        ) from None
