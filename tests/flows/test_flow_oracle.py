"""Decision tables, rules, the fallback and reasons against brute-force evaluation."""

from itertools import product
from random import Random

import pytest

import rulewood
from rulewood.errors import RuleTextError
from rulewood.expressions.parser import parse_unary_tests
from rulewood.expressions.typed_values import Scalar, ScalarType
from rulewood.flows.cell_conditions import convert_tests
from tests.support.expression_oracle import compare_values, evaluate_and, evaluate_not, evaluate_or

NUMBERS = [None, -1, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4]
RECORDS = [
    dict(zip("abcs", values, strict=True))
    for values in product(NUMBERS, [None, 0, 1, 2], [None, "x", "y", "other"], [None, "x", "y", "X"])
]
FIELDS = "FIELD a number\nFIELD b number\nFIELD c category\nFIELD s text\n"
PRIORITIES = [2, 3, 1]
SINGLE_HIT_POLICIES = ["unique", "any", "first", "priority"]
AGGREGATIONS = {"collect sum": sum, "collect min": min, "collect max": max}


def create_number_test(random, allows_names):
    """Return the text of a unary test, and a function of the value and the record."""
    low, high, symbol = (
        random.randint(0, 3),
        random.randint(0, 3),
        random.choice(["<", "<=", ">", ">=", "=", "!="]),
    )
    match random.choice(["comparison"] * 3 + ["range"] * 3 + ["value", "null"] + ["name"] * allows_names):
        case "comparison":
            return f"{symbol} {low}", lambda value, _: compare_values(symbol, value, low)
        case "value":
            return str(low), lambda value, _: value == low
        case "null":
            return "null", lambda value, _: value is None
        case "name":
            return f"{symbol} b", lambda value, record: compare_values(symbol, value, record["b"])
    (start, low_symbol), (end, high_symbol) = (
        random.choice([("[", ">="), ("(", ">")]),
        random.choice([("]", "<="), (")", "<")]),
    )
    return f"{start}{low}..{high}{end}", lambda value, _: evaluate_and(
        compare_values(low_symbol, value, low), compare_values(high_symbol, value, high)
    )


def create_text_test(random):
    text = random.choice(["x", "y", None])
    return f'"{text}"' if text else "null", lambda value, _: value == text


def create_cell(random, name, allows_names=True):
    if random.random() < 0.2:
        return "-", lambda _: True
    tests = [
        create_number_test(random, allows_names) if name == "a" else create_text_test(random)
        for _ in range(random.choice([1, 1, 2, 3]))
    ]
    text = ", ".join(text for text, _ in tests)

    def evaluate_tests(record):
        return evaluate_or(*(test(record[name], record) for _, test in tests))

    if random.random() < 0.25:
        return f"not({text})", lambda record: evaluate_not(evaluate_tests(record))
    return text, evaluate_tests


def apply_hit_policy(hit_policy, outputs, default):
    if hit_policy in ("priority", "output order"):
        outputs = sorted(outputs, key=PRIORITIES.index)
    if not outputs and default:
        return (
            default if hit_policy in SINGLE_HIT_POLICIES or hit_policy.startswith("collect ") else [default]
        )
    if hit_policy == "collect count":
        return len(outputs)
    if (
        not outputs
        or (hit_policy == "unique" and outputs[1:])
        or (hit_policy == "any" and len({*outputs}) > 1)
    ):
        return None
    if hit_policy in AGGREGATIONS:
        return AGGREGATIONS[hit_policy](outputs)
    return outputs[0] if hit_policy in SINGLE_HIT_POLICIES else outputs


def create_table(random, hit_policy, allows_names=True):
    """Return a table's text, and a function from a record to the outputs of the rows that hold."""
    rows = [
        ([create_cell(random, name, allows_names) for name in "acs"], random.randint(1, 3))
        for _ in range(random.randint(1, 6))
    ]
    lines = [f"| {' | '.join(text for text, _ in cells)} || {output} |\n" for cells, output in rows]
    return f"TABLE t {hit_policy}\n| a | c | s || x {{2, 3, 1}} |\n{''.join(lines)}", lambda record: [
        output for cells, output in rows if all(evaluate(record) for _, evaluate in cells)
    ]


def test_converted_conditions_hold_where_the_tests_are_true():
    random, converted_count = Random(0), 0
    for _ in range(1_500):
        text, evaluate = create_cell(random, "a", allows_names=False)
        conditions = convert_tests("a", Scalar(ScalarType.NUMBER, 0), parse_unary_tests(text))
        if conditions is None or text == "-":
            continue
        converted_count += 1
        for value in NUMBERS:
            actual = any(
                item.matches_missing if value is None else item.matches_value(value) for item in conditions
            )
            assert actual == bool(evaluate({"a": value})), (text, value)
    assert converted_count > 900


@pytest.mark.parametrize(
    "hit_policy",
    [*SINGLE_HIT_POLICIES, *AGGREGATIONS, "collect count", "collect", "rule order", "output order"],
)
def test_tables_match_brute_force(hit_policy):
    random = Random(hit_policy)
    for _ in range(12):
        table, list_outputs = create_table(random, hit_policy)
        default = random.choice([None, None, 9])
        table += "| ELSE || 9 |\n" * bool(default)
        flow = rulewood.from_flow(f"FLOW WITH nulls = dmn\n{FIELDS}{table}OUTPUT t.x")
        records = random.sample(RECORDS, 150)
        answers = flow.predict_many(records)
        assert answers[:10] == list(map(flow.predict_one, records[:10]))
        for record, answer in zip(records, answers, strict=True):
            expected = apply_hit_policy(hit_policy, list_outputs(record), default)
            assert answer.outputs["t.x"] == expected, (table, record)


def test_a_unique_table_of_constants_is_refused_if_and_only_if_rows_overlap():
    random, outcomes = Random(0), set()
    for _ in range(60):
        table, list_outputs = create_table(random, "unique", allows_names=False)
        if "!=" in table:  # A list that contains != is not converted to conditions.
            continue
        has_overlap = any(len(list_outputs(record)) > 1 for record in RECORDS if record["b"] == 0)
        outcomes.add(has_overlap)
        if has_overlap:
            with pytest.raises(RuleTextError, match="overlaps row"):
                rulewood.from_flow(f"FLOW\n{FIELDS}{table}OUTPUT t.x")
        else:
            rulewood.from_flow(f"FLOW\n{FIELDS}{table}OUTPUT t.x")
    assert outcomes == {False, True}


def compare_strictly(symbol, left, right):
    return None if left is None or right is None else compare_values(symbol, left, right)


def divide_fields(record):
    return record["a"] / record["b"] if record["b"] and record["a"] is not None else None


RULE_TESTS = [
    {
        "a > 1": lambda record: compare_strictly(">", record["a"], 1),
        "a != 2": lambda record: compare_strictly("!=", record["a"], 2),
        "a is missing": lambda record: record["a"] is None,
        "a < b": lambda record: compare_strictly("<", record["a"], record["b"]),
    },
    {
        "a / b >= 1": lambda record: compare_strictly(">=", divide_fields(record), 1),
        "0 < a / b <= 1": lambda record: None if (ratio := divide_fields(record)) is None else 0 < ratio <= 1,
        "a / b is not missing": lambda record: divide_fields(record) is not None,
    },
    {
        "c = x": lambda record: compare_strictly("=", record["c"], "x"),
        "c not in {x, y}": lambda record: record["c"] and record["c"] not in "xy",
        's != "x"': lambda record: compare_strictly("!=", record["s"], "x"),
        "(s = x or b > 1)": lambda record: evaluate_or(
            compare_strictly("=", record["s"], "x"), compare_strictly(">", record["b"], 1)
        ),
    },
]


def decide_by_brute_force(rules, record):
    """Return the decision, and the reason codes unless the fallback decides."""
    results = [evaluate_and(*(test(record) for test in tests.values())) for tests, _ in rules]
    index = results.index(True) if True in results else len(rules)
    if index < len(rules) and rules[index][1] == "decline":
        holding = [
            number for number, result in enumerate(results) if result and rules[number][1] == "decline"
        ]
        return "decline", [f"K{number}" for number in holding[:4]]
    if None in results[:index] or (index == len(rules) and record["b"] is None):
        return "refer", None
    return "approve", []


def test_rules_the_fallback_and_reasons_match_brute_force():
    random, outcomes = Random(0), set()
    for _ in range(40):
        rules = [
            (
                dict(
                    random.choice([*group.items()])
                    for group in random.sample(RULE_TESTS, random.randint(1, 2))
                ),
                random.choice(["decline", "decline", "decline", "approve"]),
            )
            for _ in range(random.randint(1, 9))
        ]
        text = "".join(
            f'IF {" AND ".join(tests)} THEN {decision} REASON K{number} "Text"\n'
            for number, (tests, decision) in enumerate(rules)
        )
        flow = rulewood.from_flow(f"FLOW\n{FIELDS}{text}ELSE approve WITH limit = 2 * b")
        records = random.sample(RECORDS, 150)
        for record, answer in zip(records, flow.predict_many(records), strict=True):
            codes = None if answer.decision == "refer" else [reason.code for reason in answer.reasons]
            assert (answer.decision, codes) == decide_by_brute_force(rules, record), (text, record)
            assert bool(answer.reasons) == (answer.decision != "approve")
            outcomes.add((answer.decision, len(answer.reasons)))
    assert outcomes >= {("approve", 0), ("refer", 1), ("decline", 1), ("decline", 4)}
