"""Tables are scored with flows and computed policies exactly as their records are."""

import json
import random
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rulewood
from rulewood.core import block_scoring
from rulewood.data import table as table_module
from rulewood.data.output import Output
from rulewood.errors import FieldError, OptionError
from rulewood.scoring import predict_to_file
from rulewood.synthetic import loan_applications

STRATEGY = """FLOW
FIELD applied_on date
FIELD applicant.birth_date date
FIELD applicant.name text
FIELD is_verified boolean
FIELD income number WITH min = 0
FIELD debt number
FIELD tradelines number

LET years = years_between(applicant.birth_date, applied_on)
LET dti = debt / income
MODEL thin = thin_file@1 WHEN tradelines < 3
MODEL thick = thick_file@1 WHEN tradelines >= 5
LET pd = coalesce(thin.p_yes, thick.p_yes, 0.1)

TABLE price unique
| pd          || grade | apr   |
| < 0.1       || "A"   | 0.079 |
| [0.1..0.3)  || "B"   | 0.119 |
| >= 0.3      || "D"   | null  |

TABLE notes collect
| dti   | is_verified || note                       |
| > 0.3 | -           || "high debt"                |
| -     | false       || upper case(applicant.name) |

IF years < 18 THEN decline REASON K01 "Under the minimum age"
IF dti > 0.43 THEN decline REASON K02 "Debt is too high for income"
IF price.grade = D THEN decline WITH tier = basic
ELSE approve WITH limit = floor(0.3 * income), apr = price.apr, tier = gold

OUTPUT dti, price, notes, applied_on, is_verified
OUTPUT greeting = "Dear " + applicant.name
OUTPUT detail = if debt > 9000 then {amounts: [debt, 1], is_large: true} else null
"""
POLICY = """FIELD is_verified boolean
FIELD debt number
LET dti = debt / income
IF dti > 0.43 THEN decline REASON K02 "Debt is too high for income"
IF is_verified = false THEN refer WITH queue = identity
BAND p_yes < 0.2 THEN approve WITH limit = income / 3
BAND p_yes >= 0.2 THEN decline
"""


@pytest.fixture(scope="module")
def loans():
    return loan_applications(1500)


@pytest.fixture(scope="module")
def tree(loans):
    return rulewood.train(loans, "default", positive="yes", holdout=0)


@pytest.fixture(scope="module")
def strategy(loans, tree):
    scorecard = rulewood.train(loans, "default", "scorecard", positive="yes", holdout=0)
    return rulewood.from_flow(STRATEGY, {"thin_file@1": tree, "thick_file@1": scorecard})


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(table_module, "_CELLS_PER_BATCH", 1000)
    monkeypatch.setattr(block_scoring, "_MAX_BLOCK_ROWS", 32)


def create_records(loans, seed, row_count=200):
    generator, records = random.Random(seed), []
    for loan in loans.drop("default").sample(row_count, seed=seed).iter_rows(named=True):
        record = loan | {
            "applied_on": str(date(2027, 1, 1) + timedelta(generator.randrange(365))),
            "applicant.birth_date": str(date(1960, 1, 1) + timedelta(generator.randrange(20_000))),
            "applicant.name": generator.choice(["Ann", "Zoë", "007", "O'Neil, J", "high debt", "A"]),
            "is_verified": generator.random() < 0.7,
            "debt": round((loan["income"] or 0) * generator.choice([0.43, generator.random() * 0.6]), 2),
            "tradelines": generator.randrange(8),
        }
        for name, value in [("housing", "boat"), ("purpose", "yacht"), ("amount", 10**8), ("income", 10**8)]:
            if generator.random() < 0.08:
                record[name] = value
        records.append({name: None if generator.random() < 0.03 else value for name, value in record.items()})
    return records


def create_frame(loans, row_count=200):
    return pl.DataFrame(create_records(loans, 0, row_count), infer_schema_length=None)


def nest_record(record):
    members = {name: record[f"applicant.{name}"] for name in ("birth_date", "name")}
    flat_fields = {name: value for name, value in record.items() if "." not in name}
    return flat_fields | {"applicant": members if any(members.values()) else None}


def flatten_outputs(outputs, prefix=""):
    for name, value in outputs.items():
        if isinstance(value, dict):
            yield from flatten_outputs(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value


def build_expected_row(answer):
    row = {
        "prediction": answer.prediction,
        **{f"p_{label}": probability for label, probability in answer.probabilities.items()},
        "rule": answer.rules[0].id if answer.rules else None,
        "decision": answer.decision,
        "decided_by": answer.decided_by,
        **dict(flatten_outputs(answer.outputs)),
        **{f"reason_{rank}": reason.code for rank, reason in enumerate(answer.reasons, start=1)},
        "unseen": ", ".join(answer.unseen) or None,
        "out_of_range": ", ".join(answer.out_of_range) or None,
    }
    return {name: value for name, value in row.items() if value is not None}


def list_actual_rows(predictions):
    rows = predictions.with_columns(pl.col(pl.Date).cast(pl.String)).to_dicts()
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def parse_dates(source):
    flow = rulewood.from_flow("FLOW\nFIELD start date\nOUTPUT parsed = start", {})
    return flow.predict(source)["parsed"].to_list()


@pytest.mark.parametrize(("seed", "reasons"), [(0, None), (1, None), (2, True), (3, False)])
@pytest.mark.parametrize("is_flow", [True, False])
def test_every_source_agrees_with_predict_one(
    strategy, tree, loans, is_flow, seed, reasons, tmp_path, small_batches
):
    model, records = strategy if is_flow else tree.with_policy(POLICY), create_records(loans, seed)
    nested_records = list(map(nest_record, records))
    expected_rows = [build_expected_row(model.predict_one(item, reasons=reasons)) for item in nested_records]
    frame = pl.DataFrame(records, infer_schema_length=None)
    typed_frame = frame.with_columns(pl.col("applied_on", "applicant.birth_date").str.to_date())
    frame.write_csv(tmp_path / "in.csv")
    typed_frame.write_excel(tmp_path / "in.xlsx")
    pl.DataFrame(nested_records, infer_schema_length=None).write_parquet(tmp_path / "in.parquet")
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, nested_records)))
    for source in (frame, typed_frame, *tmp_path.iterdir()):
        assert list_actual_rows(model.predict(source, reasons)) == expected_rows, source
    assert {"approve", "decline", "refer"} == {row["decision"] for row in expected_rows}
    pandas_predictions = model.predict(pd.DataFrame(nested_records), reasons)
    assert pandas_predictions["decided_by"].tolist() == [row["decided_by"] for row in expected_rows]


def test_dtypes_do_not_depend_on_the_rows(strategy, loans):
    schema = strategy.predict(frame := create_frame(loans)).schema
    assert schema.names() == [column.name for column in strategy.output_columns]
    dtypes = [schema[name] for name in ("limit", "tier", "notes", "applied_on", "detail.is_large")]
    assert dtypes == [pl.Float64, pl.String, pl.String, pl.Date, pl.Boolean]
    assert strategy.predict(frame.clear()).schema == strategy.predict(frame.clear(2)).schema == schema


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_predict_to_file_writes_computed_outputs(strategy, loans, suffix, tmp_path, small_batches):
    predict_to_file(strategy, frame := create_frame(loans), Output(path := tmp_path / f"out.{suffix}"))
    actual = {"csv": pl.read_csv, "parquet": pl.read_parquet, "xlsx": pl.read_excel}[suffix](path)
    expected = strategy.predict(frame)
    for name in ("decision", "limit", "notes", "price.grade", "detail.is_large"):
        assert actual[name].to_list() == expected[name].to_list()
    assert actual["applied_on_1"].cast(pl.String).equals(expected["applied_on"].cast(pl.String))


def test_text_functions_agree_with_python_on_long_columns():
    generator = random.Random(0)
    rows = [
        (generator.choice(["abc", "Zoë", "", None]), generator.choice(["x", "b", None])) for _ in range(500)
    ]
    flow = rulewood.from_flow("FLOW\nFIELD a text\nFIELD b text\nOUTPUT joined = upper case(a) + b", {})
    actual = flow.predict(pl.DataFrame(rows, ["a", "b"], orient="row"))["joined"].to_list()
    assert actual == [None if None in (a, b) else a.upper() + b for a, b in rows]


def test_column_of_a_skipped_model_can_be_absent(strategy, loans):
    frame = create_frame(loans, 10).with_columns(tradelines=4)
    assert strategy.predict(frame.drop("housing", "amount")).equals(strategy.predict(frame))
    frame[6, "tradelines"] = 1
    with pytest.raises(FieldError, match=r"'housing', row 7: there is no such column, and the model 'thin'"):
        strategy.predict(frame.drop("housing"))
    with pytest.raises(FieldError, match="no column 'debt'"):
        strategy.predict(frame.drop("debt"))


def test_column_range_is_checked_only_where_its_model_ran(strategy, loans):
    skipped_rows = create_frame(loans, 20).with_columns(tradelines=4, amount=10**9)
    assert strategy.predict(skipped_rows)["out_of_range"].null_count() == 20
    scored_rows = skipped_rows.with_columns(tradelines=1)
    with pytest.raises(FieldError, match="'amount' is out of range in all 20 rows"):
        strategy.predict(pl.concat([skipped_rows.with_columns(amount=5000), scored_rows]))


def test_flow_without_fields_gives_one_row_per_input_row():
    flow = rulewood.from_flow('FLOW\nOUTPUT rate = 0.1 + 0.2, terms = [], code = upper case("a")', {})
    assert flow.predict(pl.DataFrame({"id": [1, 2]})).rows() == [(0.3, "[]", "A")] * 2


def test_outputs_of_a_skipped_flow_are_null():
    inner = rulewood.from_flow("FLOW\nFIELD x number\nOUTPUT items = [x, 1], pair = {a: [x], b: 2}", {})
    text = "FLOW\nFIELD k number\nMODEL inner = inner@1 WHEN k > 0\nOUTPUT inner"
    predictions = rulewood.from_flow(text, {"inner@1": inner}).predict(pl.DataFrame({"k": [0, 1], "x": 5}))
    assert predictions.rows() == [(None, None, None), ("[5.0, 1.0]", "[5.0]", 2)]


def test_space_after_every_delimiter_is_not_part_of_a_text_field(tmp_path):
    flow = rulewood.from_flow("FLOW\nFIELD name text\nOUTPUT copy = name", {})
    for header in ("id, name", "id,name"):
        (tmp_path / "in.csv").write_text(f"{header}\n1, Ann\n")
        assert flow.predict(tmp_path / "in.csv")["copy"].to_list() == ["Ann"]


def test_text_cells_are_trimmed_and_normalized_to_nfc(tmp_path):
    flow = rulewood.from_flow('FLOW\nFIELD land text\nIF land = "Côte" THEN decline\nELSE approve', {})
    cells = ["Côte", " Côte ", "Côte\u00a0", "Co\u0302te", "côte", "  ", ""]
    (tmp_path / "in.csv").write_text("id,land\n" + "".join(f"1,{cell}\n" for cell in cells), "utf-8")
    expected_decisions = [*["decline"] * 4, "approve", "refer", "refer"]
    assert flow.predict(tmp_path / "in.csv")["decision"].to_list() == expected_decisions
    assert flow.predict(pl.DataFrame({"land": [" Côte"]}))["decision"].to_list() == ["approve"]


def test_score_requires_the_text_pool():
    flow = rulewood.from_flow("FLOW\nFIELD name text\nOUTPUT size = string length(name)", {})
    codes = np.array([(texts := flow.create_text_pool()).add_text("abc")])
    assert flow.score([codes], 1, texts=texts).outputs.tolist() == [[3]]
    with pytest.raises(OptionError, match="`texts`"):
        flow.score([codes], 1)


@pytest.mark.parametrize(
    "values",
    [
        ["2027-02-01", "2027-02-13T23:30:00-05:00", None],
        [" 2027/2/1 ", "2027.02.13 08:00", "NA"],
        ["1/2/2027", "13/02/2027 08:00", ""],
        ["02-01-2027 8:00:00 PM", "2-13-2027", None],
        ["2027-02-01", "13.02.2027", "null"],
        ["01FEB2027", "February 13, 2027", None],
        ["1-Feb-2027", "13 february 2027 08:00", None],
        [datetime(2027, 2, 1, 23, 59), datetime(2027, 2, 13), None],
        pl.Series(
            [datetime(2027, 2, 2, 3, tzinfo=UTC), datetime(2027, 2, 13, 12, tzinfo=UTC), None]
        ).dt.convert_time_zone("America/New_York"),
        pl.Series(["2027-02-01", "2027-02-13", None], dtype=pl.Categorical),
    ],
)
def test_date_formats(values):
    assert parse_dates(pl.DataFrame({"start": values})) == [date(2027, 2, 1), date(2027, 2, 13), None]


def test_date_order_comes_from_a_later_batch(tmp_path, small_batches):
    pl.DataFrame({"start": ["01/02/2027"] * 2500 + ["01/13/2027"]}).write_parquet(tmp_path / "in.parquet")
    assert parse_dates(tmp_path / "in.parquet")[0] == date(2027, 1, 2)


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        (["01/01/2027", "01/02/2027"], "row 2: '01/02/2027' could be day-first or month-first"),
        (["13/01/2027", "01/13/2027", "14/01/2027"], "row 2: '01/13/2027' is not a valid day-first date"),
        (["13/01/2027", "01/13/2027"], "row 2: '01/13/2027' is not a valid day-first date"),
        (["2027-01-01", "2027-02-30"], "row 2: '2027-02-30' is not a date"),
        (["2027-01-01", "0000-01-01"], "row 2: '0000-01-01' is not a date"),
        (["2027-01-01", "2027-01-011"], "row 2: '2027-01-011' is not a date"),
        (["1 Jan 2027", "1 Janx 2027"], "row 2: '1 Janx 2027' is not a date"),
        ([None, "13/01/27"], "row 2: .* two-digit year"),
        ([None, 20270101], "row 2: 20270101 is not a date"),
        (pl.Series([0, 10**7]).cast(pl.Date), "row 2: the year is not from 1 to 9999"),
    ],
)
def test_invalid_dates(values, expected_message):
    with pytest.raises(FieldError, match=expected_message):
        parse_dates(pl.DataFrame({"start": values}))


@pytest.mark.parametrize(
    ("declaration", "values", "expected_cause"),
    [
        ("number WITH min = 0, max = 5", [0, None, 5, -1], "-1 is below the minimum of 0"),
        ("number WITH max = 5", ["1", "NA", "5", "5.5"], "5.5 is above the maximum of 5"),
        (
            'date WITH min = "2020-01-01"',
            ["2020-01-01", None, None, "2019-12-31"],
            "'2019-12-31' is below the minimum of 2020-01-01",
        ),
        ("boolean", ["Y", "0", "FALSE", "maybe"], "'maybe' is not true or false"),
    ],
)
def test_invalid_value_gives_its_row(declaration, values, expected_cause):
    flow = rulewood.from_flow(f"FLOW\nFIELD x {declaration}\nOUTPUT y = x", {})
    with pytest.raises(FieldError, match=f"'x', row 4: {expected_cause}"):
        flow.predict(pl.DataFrame({"x": values}))
