import zipfile
from datetime import date

import openpyxl
import pytest

import rulewood
from rulewood.errors import DataError, RulewoodError
from rulewood.exchange.rule_file import from_rules
from rulewood.exchange.xlsx import from_xlsx, to_xlsx
from rulewood.synthetic import loan_applications
from rulewood_store import Store
from rulewood_store.operations.model_export import export_version
from rulewood_store.operations.model_import import import_version
from tests.exchange.loans import POLICY, train_model

FLOW = """FLOW  # Pricing
FIELD income number
FIELD region category
FIELD opened date
FIELD is_staff boolean

TABLE price first
| income   | region        | opened               | is_staff || grade  | apr   |
|----------|---------------|----------------------|----------||--------|-------|
| >= 50000 | "north", "OR" | -                    | -        || "A"    | 0.079 |  # Best customers
| >= 20000 | -             | < date("2020-01-01") | false    || "=1+1" | -0.5  |
| ELSE                                                       || "C"    | 0.30000000000000004 |

TABLE rules priority
| income * 2 || level {"high", "low"} |
| < 0        || "low"                 |
| -          || "high"                |
OUTPUT price, rules
"""
RECORD = {"income": 30000, "region": "south", "opened": "2021-05-01", "is_staff": True}
RULES = """FIELD age number WITH special = {-9}
FIELD home category {rent, own, "a, or b", "missing", "-", 36}
FIELD size ordered {small, large}
TARGET risk category {bad, good}
IF (age < 21 except {-9} or missing) AND home in {rent, "a, or b"} THEN risk = bad
IF (30 < age <= 40.5 or -9) AND (home not in {"missing", "-"} or missing) THEN risk = good
IF age not in {1, 2} AND home = 36 AND size >= large THEN risk = bad
IF age in {1, 2} AND home is missing THEN risk = bad
IF age is not missing AND (home = own or unseen) THEN risk = good
IF age != 3 AND home != rent THEN risk = good
IF age = -9 AND home is anything THEN risk = good
ELSE risk = bad
"""


def import_edited(tmp_path, model, edit=None):
    (path := tmp_path / "model.xlsx").write_bytes(to_xlsx(model))
    if edit:
        edit(workbook := openpyxl.load_workbook(path))
        workbook.save(path)
    return from_xlsx(path).model


def set_cells(sheet_name, **values):
    def edit(workbook):
        for reference, value in values.items():
            workbook[sheet_name][reference] = value

    return edit


def get_price(flow, **overrides):
    return dict(flow.predict_one(RECORD | overrides).outputs)["price"]


def round_trip_version(tmp_path, store, name):
    export_version(store, name, format="xlsx", output=(path := tmp_path / f"{name}.xlsx"))
    openpyxl.load_workbook(path).save(path)
    return import_version(store, path, name=name)


@pytest.fixture
def store(tmp_path):
    return Store(f"sqlite:///{tmp_path / 'store.db'}")


def test_unedited_flow_keeps_its_digest(tmp_path, store):
    store.publish("risk", train_model("tree", positive="bad"))
    (tmp_path / "a.flow").write_text(
        FLOW.replace("\n", "\r\n") + "MODEL m = risk\nOUTPUT m.p_bad", newline=""
    )
    original = import_version(store, tmp_path / "a.flow", name="pricing").version
    result = round_trip_version(tmp_path, store, "pricing")
    assert (result.version.digest, result.warnings) == (original.digest, [])


@pytest.mark.parametrize("algorithm", ["tree", "prism", "scorecard", "regression", "derived"])
def test_unedited_rule_set_is_unchanged(tmp_path, store, algorithm):
    if algorithm == "derived":
        options = {"positive": "yes", "holdout": 0, "derive": ["ratio = amount / income"]}
        model = rulewood.train(loan_applications(1500), "default", "scorecard", **options).with_policy(
            "TABLE cap unique\n| ratio || most |\n| < 1 || 5 |\n| >= 1 || 0 |\n"
            "OUTPUT cap\nCUTOFF probability 0.2"
        )
    elif algorithm == "regression":
        model = train_model("tree", "age", ignore=("risk",))
    else:
        model = train_model(algorithm, positive="bad").with_policy(POLICY)
    store.publish("risk", model)
    imported = round_trip_version(tmp_path, store, "risk").model
    for name in "schema", "body", "policy", "derivation":
        assert getattr(imported, name) == getattr(model, name)


def test_every_form_of_condition_round_trips(tmp_path):
    model = from_rules(RULES).model
    assert import_edited(tmp_path, model).body == model.body


def test_sheets_are_legible_and_have_no_formula(tmp_path):
    (path := tmp_path / "flow.xlsx").write_bytes(to_xlsx(rulewood.from_flow(FLOW)))
    workbook = openpyxl.load_workbook(path)
    assert [sheet.title for sheet in workbook if sheet.sheet_state == "visible"] == [
        "price",
        "rules (2)",
        "Flow",
    ]
    assert workbook["price"].freeze_panes == "A3"
    assert list(workbook["price"].values)[:3] == [
        ("IF", None, None, None, "THEN", None, "NOTE"),
        ("income", "region", "opened", "is_staff", "grade", "apr", "note"),
        (">= 50000", '"north", "OR"', "-", "-", '"A"', 0.079, "Best customers"),
    ]
    assert workbook["price"]["C3"].quotePrefix
    assert {cell.data_type for sheet in workbook for row in sheet for cell in row} == {"s", "n"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"A3": 30000, "B3": "‘south’"}, {"grade": "A", "apr": 0.079}),
        (
            {"A3": "≥ 3", "B3": "west, South", "E3": "A+ (prime)", "F3": "8.1%"},
            {"grade": "A+ (prime)", "apr": 0.081},
        ),
        ({"A3": None, "B3": "not(“north”)", "E3": "“B | #1”"}, {"grade": "B | #1", "apr": 0.079}),
        ({"C4": date(2021, 5, 1), "D4": True, "E4": 7, "F4": 0.1 + 0.2}, {"grade": "7", "apr": 0.3}),
        (
            {"C4": ">= 2021-05-01", "D4": "TRUE", "E4": "region", "F4": "income / 1e6"},
            {"grade": "south", "apr": 0.03},
        ),
        ({"E3": "A", "E4": "B", "E5": "null", "F5": 1}, {"grade": None, "apr": 1}),
    ],
)
def test_typed_cells_are_understood(tmp_path, values, expected):
    assert (
        get_price(import_edited(tmp_path, rulewood.from_flow(FLOW), set_cells("price", **values))) == expected
    )


def test_inserted_rows_and_columns_and_merged_cells_are_understood(tmp_path):
    def edit(workbook):
        sheet = workbook["price"]
        sheet.insert_rows(4, 3)
        for reference, value in {"B4": "east", "E4": "E", "F4": 0.125}.items():
            sheet[reference] = value
        sheet["F4"].number_format = "0.0%"
        sheet.insert_rows(1, 2)
        sheet.insert_cols(1, 2)
        sheet["B1"] = "Prices for 2027"
        sheet.merge_cells("C5:C6")

    flow = import_edited(tmp_path, rulewood.from_flow(FLOW), edit)
    assert get_price(flow, region="east", income=50000) == {"grade": "E", "apr": 0.125}
    assert get_price(flow, region="east", income=49999)["grade"] == "C"


def test_formula_gives_its_saved_value(tmp_path):
    (path := tmp_path / "flow.xlsx").write_bytes(to_xlsx(rulewood.from_flow(FLOW)))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "edited.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"<v>0.079</v>", b"<f>F4+0.6</f><v>0.1</v>"))
    assert get_price(from_xlsx(tmp_path / "edited.xlsx").model, income=6e4, region="north")["apr"] == 0.1


@pytest.mark.parametrize(
    ("sheet_name", "reference", "value", "message"),
    [
        ("price", "A3", ">= 40,000", "comma between digits"),
        ("price", "A3", "10-20", r"range as \[10..20\]"),
        ("price", "A4", "> incme", "Did you mean 'income'"),
        ("price", "A3", "1 | 2", "not allowed"),
        ("price", "A3", "=F3*2", "no saved value"),
        ("price", "A3", "#REF!", "error #REF!"),
        ("price", "B3", "north or south", "ambiguous"),
        ("price", "B3", "any", "ambiguous"),
        ("price", "C3", 5, "cannot compare a date"),
        ("price", "F4", None, "output is blank"),
        ("Flow", "A3", "FIELD income numbr", "numbr"),
        ("Flow", "A9", "SHEET prices", "no sheet 'prices'"),
    ],
)
def test_error_names_sheet_and_cell(tmp_path, sheet_name, reference, value, message):
    with pytest.raises(DataError, match=f"Sheet '{sheet_name}', cell {reference}: .*{message}"):
        import_edited(tmp_path, rulewood.from_flow(FLOW), set_cells(sheet_name, **{reference: value}))


def test_overlap_names_rows_and_stores_nothing(tmp_path, store):
    flow = rulewood.from_flow("FLOW\nFIELD x number\nTABLE t unique\n|x||y|\n|<1||1|\n|>=1||2|\nOUTPUT t")
    (path := tmp_path / "flow.xlsx").write_bytes(to_xlsx(flow))
    set_cells("t", A4=">= 0")(workbook := openpyxl.load_workbook(path))
    workbook.save(path)
    with pytest.raises(DataError, match=r"Sheet 't', cell A4: .*in sheet row 3"):
        import_version(store, path, name="flow")
    assert not store.versions()


def test_edited_rule_set_changes_predictions(tmp_path):
    model = from_rules("IF age < 21 AND home = rent THEN risk = bad\nELSE risk = good").model

    def edit(workbook):
        workbook["Rules"].insert_rows(4)
        set_cells("Rules", A3="[18..25) or missing", A4=99, C4="bad")(workbook)

    edited = import_edited(tmp_path, model, edit)
    predictions = [
        edited.predict_one({"age": age, "home": "rent"}).prediction for age in (17, 24, None, 25, 99)
    ]
    assert predictions == ["good", "bad", "bad", "good", "bad"]
    for reference, value in ("A3", "young"), ("C3", "bda"):
        with pytest.raises(DataError, match=f"Sheet 'Rules', cell {reference}"):
            import_edited(tmp_path, model, set_cells("Rules", **{reference: value}))


def test_other_files_are_refused(tmp_path):
    openpyxl.Workbook().save(path := tmp_path / "other.xlsx")
    with pytest.raises(DataError, match="no sheet 'Flow' or 'Model'"):
        from_xlsx(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(RulewoodError, match="not a workbook"):
        from_xlsx(path)
