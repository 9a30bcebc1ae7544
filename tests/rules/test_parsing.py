import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rulewood.core.schema import Feature, FeatureKind
from rulewood.errors import RuleTextError
from rulewood.rules.language.binding import ConditionBinder
from rulewood.rules.language.formatting import format_condition, format_rules
from rulewood.rules.language.syntax import get_child_nodes, parse_statements
from rulewood.rules.rule import Rule
from tests.rules.test_matcher import RECORDS, SCHEMA, conjunctions
from tests.support.oracle import evaluate_condition, find_matching_rules

FEATURES = [*SCHEMA.features, Feature("grade", FeatureKind.ORDERED, ("C", "B", "A"))]


def parse_conditions(text, features=FEATURES):
    return [
        ConditionBinder(features).bind_conditions(get_child_nodes(rule)[0])
        for rule in parse_statements(text, "rule_file")
        if rule.data == "model_rule"
    ]


@given(conjunctions)
def test_formatted_rules_parse_to_equivalent_conditions(conditions):
    rule = Rule(1, conditions, (0.2, 0.8))
    matching_records = [record for record in RECORDS if find_matching_rules([rule], record)]
    assume(matching_records)
    (parsed_conditions,) = parse_conditions(format_rules([rule], SCHEMA)[0])
    assert [
        record for record in RECORDS if find_matching_rules([Rule(1, parsed_conditions)], record)
    ] == matching_records


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_name_and_value_round_trip(name, value):
    from rulewood.rules.conditions import CategorySet

    feature = Feature(name, FeatureKind.CATEGORY, (value, "another"))
    assume(value == value.strip() and not feature.is_missing_marker(value))
    condition = CategorySet(name, (value,))
    assert parse_conditions(f"IF {format_condition(condition, feature)} THEN x", [feature]) == [(condition,)]


@given(
    st.lists(
        st.sampled_from(
            [
                "IF",
                "x",
                "colour",
                "<",
                "=",
                "1",
                "(",
                ")",
                "or",
                "AND",
                "THEN",
                "{",
                "}",
                '"',
                "is",
                "\n",
                "\\",
                "é",
            ]
        )
    )
)
def test_random_tokens_parse_or_raise_with_location(tokens):
    try:
        outcome = parse_conditions(" ".join(tokens))
    except RuleTextError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or outcome.startswith("Line ")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("if X >= 1 and x < 3 then a  # a comment\r", [1, 2]),
        ("IF 3 > x > 1 THEN a", [2]),
        ("IF x in {0, 3} THEN a", [0, 3]),
        ("IF (x != 2 or x is missing) THEN a", [0, 1, 3, None]),
        ("IF grade >= b THEN a", ["A", "B"]),
    ],
)
def test_syntax_variants_match_expected_values(text, expected):
    ((condition,),) = parse_conditions(text)
    values = [0, 1, 2, 3, None] if condition.feature == "x" else ["A", "B", "C", None]
    assert [value for value in values if evaluate_condition(condition, value)] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nIF x < 1 decline", "Line 2, column 10: expected"),
        ("IF x < 1 OR y < 1 THEN a", "a rule for each side of OR"),
        ("IF colur = red THEN a", "Line 1, column 4: there is no field 'colur'.*Did you mean 'colour'"),
        ("IF x < young THEN a", "column 8: 'young' is not a number"),
        ("IF colour < 3 THEN a", "no order"),
        ("IF x < 1 AND x > 2 THEN a", "column 14: no value of 'x' can pass"),
        ("IF colour = “red” THEN a", "straight double quotes"),
    ],
)
def test_errors_report_location_and_cause(text, message):
    with pytest.raises(RuleTextError, match=message):
        parse_conditions(text)
