"""Schema inference for a rule file: from its declarations, then from the data, then from its rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import cast, get_args

from lark import Token

from rulewood.core import values
from rulewood.core.column_names import normalize_name
from rulewood.core.number_notation import NumberNotation
from rulewood.core.schema import LEARNABLE_KINDS, Feature, FeatureKind, Schema, create_boolean_feature
from rulewood.core.value_domain import DataType, ValueDomain
from rulewood.data.inference.target import resolve_positive_class
from rulewood.errors import RulewoodError
from rulewood.exchange.rule_file.dataset import ImportTable
from rulewood.exchange.rule_file.statements import (
    RuleFile,
    StatementSettings,
    find_child_node,
    get_outcome_node,
)
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_nodes,
    get_child_tokens,
    get_token_text,
    parse_number_token,
)

_DOMAIN_SETTINGS = ("data_type", "valid", "invalid", "invalid_as_missing", "refuse_missing")
_FEATURE_SETTINGS = (
    *_DOMAIN_SETTINGS,
    "keep_case",
    "refuse_unseen",
    "had_missing",
    "open_ended",
    "missing",
    "special",
    "range",
    "notation",
    "decimal_comma",
    "currency",
    "boolean",
    "fold_quotes",
)
_DEFAULT_TARGET_NAME = "outcome"


def infer_schema(file: RuleFile, table: ImportTable | None, policy_fields: Iterable[str] = ()) -> Schema:
    """Build the schema of `file`, inferring undeclared features from `table`, or from the rules if None.

    Each of the numeric `policy_fields` that is a column of `table` becomes a feature, with its range.

    Raises:
        RuleTextError: If a declaration is invalid, or a rule tests the target or a protected feature.
    """
    declared: dict[str, Feature] = {}
    for statement in (*file.get_statements("declared"), *file.get_statements("protected")):
        feature = parse_field(file, statement)
        if declared.setdefault(feature.name, feature) is not feature:
            raise create_syntax_error(statement, f"{feature.name!r} is declared twice")
    protected = [
        declared.pop(get_token_text(get_child_tokens(statement)[0]))
        for statement in file.get_statements("protected")
    ]
    for name, feature in declared.items():
        if feature.kind is FeatureKind.CATEGORY and not (feature.categories or feature.open_ended):
            declared[name] = (
                table.complete_feature(feature)
                if table and table.has_column(name)
                else replace(feature, open_ended=True)
            )
    if table:
        declared = {name: table.add_training_range(feature) for name, feature in declared.items()}
        protected = list(map(table.add_training_range, protected))
    target, positive, is_favorable = _infer_target(file, table)

    forbidden_roles = {normalize_name(feature.name): "protected" for feature in protected} | {
        normalize_name(target.name): "the target"
    }
    declared_keys = set(map(normalize_name, declared))
    tests: defaultdict[str, list[tuple[Token, list[Token]]]] = defaultdict(list)
    distinct_tests = dict.fromkeys(
        test
        for rule in file.rules
        if (tests_node := find_child_node(rule, "tests"))
        for test in get_child_nodes(tests_node)
    )
    for name, operands in chain.from_iterable(map(_iter_test_operands, distinct_tests)):
        tests[normalize_name(get_token_text(name))].append((name, operands))
    for key, ((name, _), *_) in tests.items():
        if key in forbidden_roles:
            raise create_syntax_error(
                name, f"a rule cannot test {get_token_text(name)!r}, which is {forbidden_roles[key]}"
            )
        # In a file exported from a model, an undeclared name is more likely a typo than a new field.
        if key not in declared_keys and (
            table.has_column(get_token_text(name)) if table else not file.get_single_statement("parent")
        ):
            operands = [token for _, test_operands in tests[key] for token in test_operands]
            feature = (
                table.infer_feature(get_token_text(name))
                if table
                else _infer_feature_from_operands(get_token_text(name), operands)
            )
            declared[feature.name] = feature
    for field_name in policy_fields:
        known_keys = {*map(normalize_name, declared), *forbidden_roles}
        if table and table.has_column(field_name) and normalize_name(field_name) not in known_keys:
            declared[field_name] = table.complete_feature(Feature(field_name))
    return Schema(tuple(declared.values()), target, positive, tuple(protected), is_favorable)


def parse_field(file: RuleFile, statement: SyntaxNode) -> Feature:
    """Parse a FIELD or SOURCE statement. Only a SOURCE can be a date or a boolean."""
    (name, kind), settings = get_child_tokens(statement), StatementSettings(statement, _FEATURE_SETTINGS)
    kind_name = get_token_text(kind).lower()
    if statement.data != "source" or kind_name not in (FeatureKind.DATE, FeatureKind.BOOLEAN):
        return _parse_declaration(file, statement, settings)
    feature = (
        Feature(get_token_text(name), FeatureKind.DATE, open_ended=True)
        if kind_name == FeatureKind.DATE
        else create_boolean_feature(get_token_text(name))
    )
    return replace(feature, missing_markers=tuple(map(get_token_text, settings.get_values("missing"))))


def _parse_declaration(file: RuleFile, statement: SyntaxNode, settings: StatementSettings) -> Feature:
    """Parse and validate a FIELD, SOURCE, PROTECTED or TARGET statement, with its SPELLING statements."""
    name, kind = get_child_tokens(statement)
    if get_token_text(kind).lower() not in LEARNABLE_KINDS:
        raise create_syntax_error(
            kind, f"a field is a number, a category or ordered, not {get_token_text(kind)!r}"
        )
    spellings = {
        get_token_text(get_child_tokens(spelling)[1]): _parse_value_list(spelling)
        for spelling in file.get_statements("spelling")
        if get_token_text(get_child_tokens(spelling)[0]) == get_token_text(name)
        and statement.data != "source"
    }
    feature = Feature(
        get_token_text(name),
        FeatureKind(get_token_text(kind).lower()),
        _parse_value_list(statement),
        spellings,
        missing_markers=tuple(map(get_token_text, settings.get_values("missing"))),
        special_codes=tuple(map(parse_number_token, settings.get_values("special"))),
        keep_case=settings.has_flag("keep_case"),
        refuse_unseen=settings.has_flag("refuse_unseen"),
        had_missing=settings.has_flag("had_missing"),
        open_ended=settings.has_flag("open_ended"),
        training_range=_parse_training_range(settings),
        notation=_parse_notation(settings),
        is_boolean=settings.has_flag("boolean"),
        fold_quotes=settings.has_flag("fold_quotes"),
        domain=_parse_domain(settings, kind),
    )
    categories_by_key = {
        values.normalize_category(category, feature.keep_case, feature.fold_quotes): category
        for category in feature.categories
    }
    if len(categories_by_key) < len(feature.categories):
        raise create_syntax_error(statement, "a value is listed twice")
    if bool(categories_by_key) == feature.is_numeric and feature.kind is not FeatureKind.CATEGORY:
        raise create_syntax_error(
            kind, "an ordered field lists its values, lowest first, and a number lists none"
        )
    if feature.special_codes and not feature.is_numeric:
        raise create_syntax_error(kind, "only a number has special codes")
    if feature.training_range and not feature.is_numeric:
        raise create_syntax_error(kind, "only a number has a range")
    if feature.notation and not feature.is_numeric:
        raise create_syntax_error(kind, "only a number has a notation")
    for category, variants in spellings.items():
        if any(categories_by_key.get(feature.get_category_key(variant)) != category for variant in variants):
            raise create_syntax_error(
                statement, f"the SPELLING of {category!r} may differ from it only in case and form"
            )
    return feature


def _parse_domain(settings: StatementSettings, kind: Token) -> ValueDomain | None:
    """Parse the `_DOMAIN_SETTINGS` of a field of type `kind`, or return None if all are absent."""
    bounds = list(map(parse_number_token, settings.get_values("valid")))
    invalid_categories = tuple(map(get_token_text, settings.get_values("invalid")))
    flags = settings.has_flag("invalid_as_missing"), settings.has_flag("refuse_missing")
    token = settings.get_value("data_type")
    if not (token or bounds or invalid_categories or any(flags)):
        return None
    is_numeric = get_token_text(kind).lower() == FeatureKind.NUMBER
    data_types = ("double", "integer") if is_numeric else get_args(DataType)
    if not token or get_token_text(token) not in data_types:
        raise create_syntax_error(token or kind, f"this field needs a data_type: {', '.join(data_types)}")
    if invalid_categories if is_numeric else bounds:
        raise create_syntax_error(kind, "only a number has valid, and only a category has invalid")
    intervals = tuple(zip(bounds[::2], bounds[1::2], strict=False))
    if len(bounds) % 2 or any(low > high for low, high in intervals):
        raise create_syntax_error(kind, "valid takes pairs of a minimum and a maximum, as in valid = {0, 9}")
    return ValueDomain(cast(DataType, get_token_text(token)), intervals, invalid_categories, *flags)


def _parse_training_range(settings: StatementSettings) -> tuple[float, float] | None:
    """Parse the `range` setting, or return None if it is absent."""
    if not (tokens := settings.get_values("range")):
        return None
    bounds = list(map(parse_number_token, tokens))
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise create_syntax_error(tokens[0], "range takes a minimum and a maximum, as in range = {18, 90}")
    return bounds[0], bounds[1]


def _parse_notation(settings: StatementSettings) -> NumberNotation | None:
    """Parse the `notation`, `decimal_comma` and `currency` settings, or return None if all are absent."""
    style, currency = settings.get_value("notation"), settings.get_value("currency")
    decimal_comma, style_name = settings.has_flag("decimal_comma"), style and get_token_text(style).lower()
    if style and style_name not in ("plain", "percent"):
        raise create_syntax_error(style, f"notation is plain or percent, not {style_name!r}")
    symbol = NumberNotation.from_text(get_token_text(currency)).currency if currency else None
    if currency and not symbol:
        raise create_syntax_error(currency, f"{get_token_text(currency)!r} is not a known currency")
    return (
        NumberNotation(style_name == "percent", decimal_comma, symbol)
        if style or decimal_comma or symbol
        else None
    )


def _parse_value_list(statement: SyntaxNode) -> tuple[str, ...]:
    """Return the values in the braces of `statement`, or an empty tuple if it has none."""
    list_node = find_child_node(statement, "words")
    return (
        tuple(values.format_category(get_token_text(token)) for token in get_child_tokens(list_node))
        if list_node
        else ()
    )


def _infer_target(file: RuleFile, table: ImportTable | None) -> tuple[Feature, str | None, bool]:
    """Return the target, its positive class and whether that is favorable, from TARGET or the rules."""
    statement, outcomes = file.get_single_statement("target"), list(map(get_outcome_node, file.rules))
    settings = StatementSettings(statement, (*_FEATURE_SETTINGS, "positive", "favorable"))
    outcome_tokens = [get_child_tokens(outcome)[-1] for outcome in outcomes if outcome.data != "points"]
    texts = tuple(
        {
            values.normalize_category(text): text
            for text in (values.format_category(get_token_text(token)) for token in outcome_tokens)
        }.values()
    )
    if statement:
        target = _parse_declaration(file, statement, settings)
    elif not outcome_tokens:
        raise create_syntax_error(
            outcomes[0], "points need a line such as TARGET risk category {bad, good} WITH positive = bad"
        )
    else:
        name = next(
            (
                get_token_text(get_child_tokens(outcome)[0])
                for outcome in outcomes
                if outcome.data == "assignment"
            ),
            _DEFAULT_TARGET_NAME,
        )
        is_numeric = all(map(_is_number, outcome_tokens)) and (
            table.is_numeric_target(name) if table else set(texts) - {"0", "1"}
        )
        target = Feature(name, FeatureKind.NUMBER if is_numeric else FeatureKind.CATEGORY)
    if not target.is_numeric and not target.categories:
        target = (
            replace(table.complete_feature(target), had_missing=False)
            if table
            else replace(target, categories=tuple(sorted(texts)))
        )
    if not target.is_numeric and len(target.categories) < 2:
        raise create_syntax_error(
            statement or outcomes[0], "list two classes or more, as in TARGET risk category {bad, good}"
        )
    positive, favorable = settings.get_value("positive"), settings.get_value("favorable")
    if positive is not None and favorable is not None:
        raise create_syntax_error(favorable, "a TARGET has positive or favorable, not both")
    if (label := favorable or positive) is None:
        return target, None, False
    is_favorable = favorable is not None
    try:
        return target, resolve_positive_class(target, get_token_text(label), is_favorable), is_favorable
    except RulewoodError as error:
        raise create_syntax_error(label, str(error)) from None


def _iter_test_operands(test: SyntaxNode) -> Iterator[tuple[Token, list[Token]]]:
    """Yield the field name and the operand tokens of each alternative in `test`."""
    name = None
    for alternative in get_child_nodes(test):
        tokens = get_child_tokens(alternative)
        if alternative.data not in ("value", "missing", "unseen"):
            name = tokens.pop(2 if alternative.data == "between" else 0)
        assert name is not None
        list_tokens = (token for group in get_child_nodes(alternative) for token in get_child_tokens(group))
        yield name, [*(token for token in tokens if token.type != "SIGN"), *list_tokens]


def _infer_feature_from_operands(name: str, operands: list[Token]) -> Feature:
    """Infer a numeric feature if all `operands` are numbers, and otherwise an open-ended category."""
    if operands and all(map(_is_number, operands)):
        return Feature(name)
    return Feature(name, FeatureKind.CATEGORY, open_ended=True)


def _is_number(token: Token) -> bool:
    """Return whether `token` is an unquoted number."""
    try:
        parse_number_token(token)
    except RulewoodError:
        return False
    return token.type == "WORD"
