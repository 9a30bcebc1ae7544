"""Conversion of the rule statements of a rule file to a rule set, before statistics are recomputed."""

from dataclasses import replace
from itertools import count
from typing import NamedTuple

from lark import Token

from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature, Schema
from rulewood.errors import format_suggestion
from rulewood.exchange.rule_file.statements import (
    RuleFile,
    StatementSettings,
    find_child_node,
    get_outcome_node,
    parse_integer_token,
)
from rulewood.rules.language.binding import ConditionBinder
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_tokens,
    get_token_text,
    parse_number_token,
)
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet

_SCALE_SETTINGS = ("base_score", "base_odds", "points_to_double")


class ParsedRuleSet(NamedTuple):
    """A rule set exactly as written in a rule file."""

    schema: Schema
    """Includes the categories that appear only in rules."""
    rule_set: RuleSet
    class_indexes: list[int | None]
    """The class after each rule's THEN, which may not yet have the rule's highest probability."""


def parse_rules(file: RuleFile, schema: Schema) -> ParsedRuleSet:
    """Bind the rule statements of `file` to `schema`. Raise RuleTextError if one is invalid."""
    hit_policy, binder = _parse_hit_policy(file), ConditionBinder(schema.features)
    class_count = len(schema.labels) or 1
    allowed_settings = [
        "id",
        "counts",
        *["probabilities"] * bool(schema.labels and hit_policy is not HitPolicy.SUM),
    ]
    settings = [StatementSettings(statement, allowed_settings) for statement in file.rules]
    rules, class_indexes = [], []
    for statement, rule_settings, rule_id in zip(
        file.rules, settings, _assign_rule_ids(settings), strict=True
    ):
        tests, outcome = find_child_node(statement, "tests"), get_outcome_node(statement)
        if tests is None and (hit_policy is not HitPolicy.FIRST or statement is not file.rules[-1]):
            raise create_syntax_error(statement, "ELSE is the last rule, and only under RULES first")
        if (outcome.data == "points") != (hit_policy is HitPolicy.SUM):
            raise create_syntax_error(
                outcome, "under RULES sum every rule gives points, and elsewhere none does"
            )
        *assignment_tokens, outcome_token = get_child_tokens(outcome)
        if assignment_tokens and (
            normalize_name(get_token_text(assignment_tokens[0])) != normalize_name(schema.target.name)
            or assignment_tokens[1] != "="
        ):
            raise create_syntax_error(
                outcome, f"THEN gives the target, {schema.target.name!r}, a value with ="
            )
        rule = Rule(
            rule_id,
            binder.bind_conditions(tests) if tests else (),
            counts=rule_settings.parse_numbers("counts", class_count),
        )
        class_index = None
        if hit_policy is HitPolicy.SUM:
            rule = replace(rule, points=parse_integer_token(outcome_token))
        elif schema.labels:
            class_index = _parse_class_index(outcome_token, schema.target)
            rule = replace(
                rule, probabilities=rule_settings.parse_numbers("probabilities", class_count, expected_sum=1)
            )
        else:
            rule = replace(rule, value=parse_number_token(outcome_token))
        rules.append(rule)
        class_indexes.append(class_index)
    header_settings = StatementSettings(file.get_single_statement("rules"), ["counts"])
    totals = header_settings.parse_numbers("counts", class_count)
    scale = (
        _parse_scale(file.get_single_statement("scale"), file.rules[0], schema)
        if hit_policy is HitPolicy.SUM
        else None
    )
    extended_schema = replace(schema, features=tuple(binder.features.values()))
    if not file.get_single_statement("parent"):  # An exported version declares these settings.
        features = tuple(feature.mark_boolean().mark_quotes() for feature in extended_schema.features)
        target = schema.target.mark_boolean().mark_quotes()
        extended_schema = replace(schema, features=features, target=target)
    return ParsedRuleSet(extended_schema, RuleSet(hit_policy, tuple(rules), totals, scale), class_indexes)


def _parse_hit_policy(file: RuleFile) -> HitPolicy:
    """Parse the RULES statement. The default is `sum` if the first rule gives points, else `first`."""
    if (statement := file.get_single_statement("rules")) is None:
        return HitPolicy.SUM if get_outcome_node(file.rules[0]).data == "points" else HitPolicy.FIRST
    (name,) = get_child_tokens(statement)
    if get_token_text(name).lower() not in list(HitPolicy):
        raise create_syntax_error(
            name, f"RULES is followed by unique, first or sum, not {get_token_text(name)!r}"
        )
    return HitPolicy(get_token_text(name).lower())


def _assign_rule_ids(settings: list[StatementSettings]) -> list[int]:
    """Return each rule's id, assigning a new one where the id is absent or duplicates an earlier one."""
    explicit_ids = [
        None if (token := rule_settings.get_value("id")) is None else parse_integer_token(token)
        for rule_settings in settings
    ]
    unused_ids = count(max((rule_id for rule_id in explicit_ids if rule_id is not None), default=0) + 1)
    ids: dict[int, None] = {}
    for rule_id in explicit_ids:
        ids[next(unused_ids) if rule_id is None or rule_id in ids else rule_id] = None
    return list(ids)


def _parse_class_index(token: Token, target: Feature) -> int:
    """Return the index of the class that `token` names. Raise RuleTextError if `target` lacks it."""
    code = (replace(target, refuse_unseen=False) if target.refuse_unseen else target).encode(
        get_token_text(token)
    )
    if not code < target.unseen_code:
        hint = format_suggestion(get_token_text(token), target.categories)
        raise create_syntax_error(
            token, f"{get_token_text(token)!r} is not a class of {target.name!r}. {hint}"
        )
    return int(code)


def _parse_scale(statement: SyntaxNode | None, first_rule: SyntaxNode, schema: Schema) -> PointScale:
    """Parse and validate the SCALE statement, using defaults for absent settings."""
    settings = StatementSettings(statement, (*_SCALE_SETTINGS, "adverse"))
    scale_values = {
        name: parse_number_token(token)
        for name in _SCALE_SETTINGS
        if (token := settings.get_value(name)) is not None
    }
    if (adverse_token := settings.get_value("adverse")) is not None:
        adverse: str | None = schema.labels[_parse_class_index(adverse_token, schema.target)]
    else:
        adverse = None if schema.positive else infer_adverse_class(schema)
    default_scale = PointScale()
    scale = PointScale(
        base_score=scale_values.get("base_score", default_scale.base_score),
        base_odds=scale_values.get("base_odds", default_scale.base_odds),
        points_to_double=scale_values.get("points_to_double", default_scale.points_to_double),
        adverse=adverse,
    )
    if len(schema.labels) != 2 or scale.get_adverse_class(schema) is None:
        raise create_syntax_error(
            statement or first_rule, "points need a TARGET of two classes, WITH positive = the bad one"
        )
    if min(scale.base_odds, scale.points_to_double) <= 0:
        raise create_syntax_error(statement or first_rule, "base_odds and points_to_double are above zero")
    return scale
