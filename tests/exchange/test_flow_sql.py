import random
import sqlite3
from contextlib import closing
from datetime import date
from functools import cache

import polars as pl
import pytest

import rulewood
from rulewood.errors import ModelError
from rulewood.exchange.decision_table import build_decision_table
from rulewood.exchange.in_database import predict_in_database
from rulewood.exchange.pmml import to_pmml
from rulewood.exchange.sql import column_expressions, to_sql
from rulewood.synthetic import loan_applications
from tests.exchange.sql_runner import execute_export

STRATEGY = """FLOW
FIELD applied_on date
FIELD applicant.birth_date date
FIELD income number WITH min = 0
FIELD debt number
FIELD tradelines number
FIELD country category
LET age = years_between(applicant.birth_date, applied_on)
LET dti = debt / income
MODEL thin = thin_file@2 WHEN tradelines < 3
MODEL thick = thick_file@5 WHEN tradelines >= 3
LET pd = coalesce(thin.p_yes, thick.p_yes)
TABLE price unique
| pd          | income   || grade | apr   |
| < 0.05      | -        || "A"   | 0.079 |
| [0.05..0.2) | >= 40000 || "B"   | 0.119 |
| [0.05..0.2) | < 40000  || "C"   | 0.169 |
| >= 0.2      | -        || "D"   | null  |
IF age < 18 THEN decline REASON K01 "Under the minimum age"
IF dti > 0.43 THEN decline REASON K02 "Debt is too high for income"
IF debt / income * 2 > 0.8 AND country in {KP, OR} THEN decline
IF price.grade = D THEN decline
ELSE approve WITH limit = min(50000, floor(0.3 * income)), apr = price.apr, note = "x'" + upper case(country)
OUTPUT dti, pd, price, thick.score, thin.rule, thin.prediction
"""
TEXTS = ["ab", "AB", "ab ", "", "a'b\\", "50%_", "b", "日本ab", "2024-02-29", "2023-02-29", None]
NUMBERS = [0, 1, -1, 2, 2.5, -2.5, 3.5, 0.1, 0.2, 0.3, 0.43, 431.72, 1004, 1.005, 999.99, 1e15, 1e150, None]
DATES = ["2024-02-29", "2006-03-01", "2027-01-31 10:30:00", "1900/02/28", "1969-12-31", "NA", None]
PRODUCTIONS = {
    "N": "(N + N); (N - N); (N * N); (N / N); -(N); abs(N); floor(N); ceiling(N, 1); round(N); round(N, 2); "
    "decimal(N, 0); modulo(N, N); sqrt(N); min(N, N); max(N, N); coalesce(N, N); (if B then N else N); "
    "string length(T); years_between(D, D); months_between(D, D); days_between(D, D); (D).month; (N ** 2)",
    "B": "(N < N); (N >= N); (N = N); (T = T); (T < T); (D <= D); (B and B); (B or B); not(B); "
    'contains(T, T); starts with(T, T); ends with(T, T); (N in [0.3..2.5)); (c = "red")',
    "T": "(T + T); substring(T, N); substring(T, N, N); upper case(T); lower case(T); coalesce(T, T); "
    "(if B then T else T)",
    "D": "date(s); max(D, D); date(2024, N, 29); (if B then D else D)",
}
LEAVES = {
    "N": ["x", "y", "x", "y", "0.1", "3", "0", "1004"],
    "B": ["f", "(x > 0.3)"],
    "T": ["s", "u", "c", '"ab"', '"Red"', '""'],
    "D": ["d", "e", 'date("2024-02-28")'],
}


@cache
def train_model(algorithm="tree", derive=()):
    options = {"derive": list(derive)} if derive else {}
    return rulewood.train(loan_applications(1500), "default", algorithm, positive="yes", holdout=0, **options)


def build_strategy():
    return rulewood.from_flow(
        STRATEGY, {"thin_file@2": train_model(), "thick_file@5": train_model("scorecard")}
    )


def generate_applications():
    generator = random.Random(1)
    overrides = [
        *[{}] * 6,
        {"debt": 431.72, "income": 1004.0},
        {"debt": 431.73, "income": 1004.0},
        {"applicant.birth_date": "2009-01-01"},
        {"applicant.birth_date": "2009-01-02"},
        {"applicant.birth_date": None},
        {"income": 0.0},
        {"income": 1e9},
        {"debt": None},
        {"housing": "boat"},
        {"tradelines": None},
        {"country": " kp", "debt": 410.0, "income": 1000.0},
        {"country": None},
    ]
    defaults = {
        "applied_on": "2027-01-01",
        "applicant.birth_date": "1990-05-01",
        "debt": 1e3,
        "country": "us",
    }
    records = [
        row | defaults | {"tradelines": generator.randrange(6)} | overrides[index % len(overrides)]
        for index, row in enumerate(loan_applications(180).drop("default").to_dicts())
    ]
    return pl.DataFrame(records + records[:3], infer_schema_length=None)


def flatten_outputs(items, prefix=""):
    outputs = {}
    for name, value in items:
        is_structure = isinstance(value, dict)
        outputs |= (
            flatten_outputs(value.items(), f"{prefix}{name}.") if is_structure else {prefix + name: value}
        )
    return outputs


def fetch_rows(database, model, frame):
    execute_export(database, model, frame := frame.with_row_index("n"))
    names = [column[0] for column in database[1].description]
    assert names[: frame.width] == frame.columns
    return [
        {
            name: value.isoformat() if isinstance(value, date) else value
            for name, value in zip(names[frame.width :], row[frame.width :], strict=True)
        }
        for row in database[1].fetchall()
    ]


def assert_sql_matches_records(database, model, frame):
    rows = fetch_rows(database, model, frame)
    for record, row in zip(frame.to_dicts(), rows, strict=True):
        answer = model.predict_one(record, reasons=False)
        expected = flatten_outputs(dict(answer.outputs).items()) | {
            "decision": answer.decision,
            "decided_by": answer.decided_by,
            "unseen": ", ".join(answer.unseen) or None,
            "out_of_range": ", ".join(answer.out_of_range) or None,
        }
        if not model.is_flow:
            expected |= {"prediction": answer.prediction, "score": answer.score}
            expected |= {f"p_{label}": probability for label, probability in answer.label_probabilities}
            row.pop("rule", None)
        assert row == {name: expected.get(name) for name in row}, record
        assert {name for name, value in expected.items() if value is not None} <= row.keys()
    return rows


def generate_expression(generator, kind, depth):
    if not depth:
        return generator.choice(LEAVES[kind])
    template = generator.choice(PRODUCTIONS[kind].split("; "))
    return "".join(
        generate_expression(generator, part, generator.randrange(depth)) if part in LEAVES else part
        for part in template
    )


def generate_flow(generator):
    lines = ["FLOW", "FIELD x number", "FIELD y number", "FIELD f boolean", "FIELD c category"]
    lines += ["FIELD s text", "FIELD u text", "FIELD d date", "FIELD e date"]
    kinds = "NNNNBBBTTD"
    lines += (f"LET v{index} = {generate_expression(generator, kind, 2)}" for index, kind in enumerate(kinds))
    lines += [
        f"TABLE grid {generator.choice(['first', 'collect sum', 'collect max', 'collect count'])}",
        "| v0 | v7 | c | f || amount |",
        '| <= 0.3 | "ab", "b" | - | - || 0.1 |',
        '| > y | - | not("red") | true || v1 |',
        '| [0..2.5], 1004 | not("") | "red", "blue" | - || 0.2 |',
        f"IF v2 {generator.choice(['<', '>='])} 0.3 AND c = red THEN decline",
        f"IF v4 THEN {generator.choice(['approve', 'refer'])} WITH total = v3, label = v8",
        "ELSE approve WITH total = grid.amount, label = plain",
        f"OUTPUT grid, {', '.join(f'v{index}' for index in range(len(kinds)))}",
    ]
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(6))
def test_random_flows_match_predict_one(database, seed):
    generator = random.Random(seed)
    domains = {"x": NUMBERS, "y": NUMBERS, "s": TEXTS, "u": TEXTS, "d": DATES, "e": DATES}
    domains |= {"f": ["true", "N", "1", "0.0", "", None], "c": ["red", " RED", "blue", "Ab", "z", "?", None]}
    columns = {name: generator.choices(values, k=60) for name, values in domains.items()}
    flow = rulewood.from_flow(generate_flow(generator))
    assert_sql_matches_records(database, flow, pl.DataFrame(columns, strict=False))


def test_strategy_with_two_models_matches_predict_one(database):
    rows = assert_sql_matches_records(database, build_strategy(), generate_applications())
    assert {row["decision"] for row in rows} == {"approve", "decline", "refer"}
    assert rows[6]["dti"] == 0.43


def test_money_and_invalid_operations_match_predict_one(database):
    flow = rulewood.from_flow(
        "FLOW\nFIELD x number\nFIELD y number\n"
        "OUTPUT a = x + y, b = x - y, c = x * y, d = x / y, e = log(x), f = exp(x), g = x ** y, h = sqrt(x)"
    )
    generator = random.Random(0)
    pairs = [(x, y) for x in (0, -8, 0.5, 10, 800, -800, 1e308, 1e-3, 1e-8) for y in (0, -1, 0.5, 3, 1e3)]
    pairs += [(generator.randrange(10**8) / 100, generator.randrange(10**4) / 10**4) for _ in range(200)]
    assert_sql_matches_records(
        database, flow, pl.DataFrame(pairs, dict.fromkeys("xy", pl.Float64), orient="row")
    )


@pytest.mark.parametrize(
    "policy",
    [
        None,
        "IF ratio > 0.9 THEN decline\nCUTOFF probability 0.2",
        "LET room = income - amount\nIF room < 0 THEN decline\n"
        "BAND p_yes < 0.2 THEN approve WITH limit = round(room * (1 - p_yes), 2)\n"
        "BAND p_yes >= 0.2 THEN decline",
    ],
)
def test_derived_features_and_computed_policies_match_predict_one(database, policy):
    model = train_model("scorecard", ("ratio = amount / income",)).with_policy(policy)
    assert "ratio" in model.body.feature_names
    assert_sql_matches_records(database, model, generate_applications().head(60))


@pytest.mark.parametrize(
    ("declaration", "value", "message"),
    [
        ("number WITH min = 0", "-1", "Below min in x"),
        ("date", "2023-02-29", "Not a date"),
        ("date", "1/2/2023", "Not a date"),
        ('date WITH max = "2027-01-01"', "2027-01-02", "After 2027-01-01 in x"),
        ("boolean", "maybe", "Not true or false in x"),
    ],
)
def test_query_fails_on_invalid_field(database, declaration, value, message):
    flow = rulewood.from_flow(f"FLOW\nFIELD x {declaration}\nIF x is missing THEN decline\nELSE approve")
    with pytest.raises(Exception, match=message):
        fetch_rows(database, flow, pl.DataFrame({"x": [None, value]}))


def test_query_fails_on_case_conversion_of_non_ascii_letter(database):
    flow = rulewood.from_flow("FLOW\nFIELD x text\nOUTPUT y = upper case(x)")
    with pytest.raises(Exception, match="upper case only for ASCII letters"):
        fetch_rows(database, flow, pl.DataFrame({"x": ["straße"]}))


def test_ambiguous_spelling_is_not_approved(database):
    flow = rulewood.from_flow("FLOW\nFIELD c category\nIF c = KP THEN decline\nELSE approve WITH a = 1 + 1")
    rows = fetch_rows(database, flow, pl.DataFrame({"c": ["ＫＰ", "US"]}))
    assert [(row["decision"], row["a"]) for row in rows] == [("refer", None), ("approve", 2)]


def test_long_chain_has_linear_size_and_runs(database):
    def build_chain(step_count):
        steps = "".join(f"LET v{index + 1} = v{index} + v{index}\n" for index in range(step_count))
        return rulewood.from_flow(f"FLOW\nFIELD v0 number\n{steps}OUTPUT v{step_count}")

    assert len(to_sql(build_chain(28), database[0], "t")) < 2.2 * len(
        to_sql(build_chain(14), database[0], "t")
    )
    assert_sql_matches_records(database, build_chain(28), pl.DataFrame({"v0": [0.1, None]}))
    with pytest.raises(ModelError, match=r"cannot compute 'v\d+', which needs a chain"):
        to_sql(build_chain(200), database[0], "t")


def test_flow_scores_in_database(tmp_path):
    frame, flow, url = generate_applications(), build_strategy(), f"sqlite:///{tmp_path / 'loans.db'}"
    with closing(sqlite3.connect(tmp_path / "loans.db", isolation_level=None)) as connection:
        execute_export(("sqlite", cursor := connection.cursor()), flow, frame)
        cursor.fetchall()
        predict_in_database(flow, url, url, "scored", table="loans")
        actual = connection.execute('SELECT decision, decided_by, "limit" FROM scored').fetchall()
    assert actual == flow.predict(frame).select("decision", "decided_by", "limit").rows()


def test_sqlite_join_uses_an_index():
    flow = build_strategy()
    with closing(sqlite3.connect(":memory:")) as connection:
        execute_export(("sqlite", connection.cursor()), flow, generate_applications().head(1))
        plan = connection.execute(f"EXPLAIN QUERY PLAN {to_sql(flow, 'sqlite', 'loans')}").fetchall()
    assert "SEARCH r USING AUTOMATIC" in plan[-1][-1]


def test_unsupported_steps_are_refused_by_name():
    with pytest.raises(ModelError, match="output 'pair', which is a list"):
        to_sql(rulewood.from_flow("FLOW\nFIELD x number\nOUTPUT pair = [x, 1]"), "sqlite", "t")
    flow = rulewood.from_flow("FLOW\nMODEL risk = m@1\nOUTPUT risk.p_yes", {"m@1": train_model("bayes")})
    with pytest.raises(ModelError, match=r"'risk.*' is a bayes model"):
        to_sql(flow, "sqlite", "t")


@pytest.mark.parametrize(
    "export", [to_pmml, build_decision_table, lambda model: column_expressions(model, "sqlite")]
)
def test_other_exports_refuse_computed_steps(export):
    with pytest.raises(ModelError, match="cannot represent a flow"):
        export(build_strategy())
    with pytest.raises(ModelError, match="derived features 'ratio'"):
        export(train_model("scorecard", ("ratio = amount / income",)))


def test_pmml_refuses_computed_policy():
    with pytest.raises(ModelError, match="computed values 'room'"):
        to_pmml(train_model().with_policy("LET room = income - amount\nIF room < 0 THEN decline"))
