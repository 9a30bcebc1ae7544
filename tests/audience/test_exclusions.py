"""Customers who must not be listed: those whom a policy excludes, and those who opted out."""

import polars as pl
import pytest
import xlsxwriter

from rulewood import RulewoodError, choose_audience
from rulewood.data.output import Output
from rulewood_service.runtime.served_model import ServedModel
from tests.audience.test_audience import generate_customers, train_model
from tests.support.databases import connect_autocommit

POLICY = """
FIELD years number
FIELD segment category {staff, vip, review, barred, other}
IF segment = staff THEN approve
IF segment = vip AND years >= 21 THEN approve
IF years < 25 THEN decline
IF segment = review THEN refer
IF segment = barred THEN block
"""
# (years, segment, whether excluded with the default fallback, whether excluded without a fallback)
CASES = [
    (40, "other", False, False),
    (24, "other", True, True),
    (22, "vip", False, False),
    (20, "vip", True, True),
    (20, "staff", False, False),
    (None, "staff", True, False),
    (None, "other", True, False),
    (40, "review", True, True),
    (40, "barred", True, True),
    (40, "bared", True, False),
    (40, None, True, False),
]
UUID = "0b7e1c2a-93fd-4c55-8a10-5d2f6e7a9b31"


def build_policy_cases(has_fallback):
    """Return a model, customers (half with a missing predictor input), and the ids that are eligible."""
    model = train_model().with_policy(POLICY + ("" if has_fallback else "DOUBT ignore\n"))
    years, segments, *exclusions = zip(*CASES * 6, strict=True)
    input_name = next(feature.name for feature in train_model().inputs if not feature.had_missing)
    customers = generate_customers(len(years)).with_columns(
        pl.when(pl.int_range(pl.len()) % 2 == 0).then(input_name),
        years=pl.Series(years),
        segment=pl.Series(segments),
    )
    return model, customers, set(customers["id"].filter(~pl.Series(exclusions[0 if has_fallback else 1])))


@pytest.mark.parametrize("has_fallback", [True, False])
def test_policy_excludes_customers_from_list_and_query(has_fallback, store_url, tmp_path):
    model, customers, expected_ids = build_policy_cases(has_fallback)
    Output(store_url, "customers").write([customers])
    options = {"share": 1, "key": "id", "control": 0.3, "sql": tmp_path / "query.sql", "table": "customers"}
    audience = choose_audience(model, store_url, **options)
    assert set(audience.people["id"]) == expected_ids
    assert audience.summary.excluded_count == customers.height - len(expected_ids)
    assert audience.summary.suppressed_count == 0
    with connect_autocommit(store_url) as connection:
        cursor = connection.connection.cursor()
        cursor.execute((tmp_path / "query.sql").read_text("utf-8"))
        rows = cursor.fetchall()
    assert [(key, group) for key, _, group in rows] == audience.people.select("id", "group").rows()


def test_policy_excludes_customers_on_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    model, customers, expected_ids = build_policy_cases(True)
    for index, partition in enumerate(customers.iter_slices(30)):
        partition.write_parquet(tmp_path / f"{index}.parquet")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        audience = choose_audience(model, tmp_path, top=99, scheduler=cluster.scheduler_address)
    assert set(audience.people["id"]) == expected_ids
    assert audience.summary.excluded_count == customers.height - len(expected_ids)


@pytest.mark.parametrize("has_fallback", [True, False])
def test_served_model_excludes_the_same_customers(has_fallback):
    model, customers, expected_ids = build_policy_cases(has_fallback)
    served_model = ServedModel("offer", 1, model)
    assert expected_ids == {
        record["id"]
        for record in customers.to_dicts()
        if not served_model.is_excluded(record, model.predict_one(record).policy_decision)
    }


def select_ids(ids, suppress, **options):
    customers = generate_customers(len(ids)).with_columns(id=pl.Series(ids))
    suppress = pl.DataFrame({"id": suppress}) if isinstance(suppress, list) else suppress
    audience = choose_audience(train_model(), customers, suppress=suppress, key="id", **{"top": 99} | options)
    return sorted(audience.people["id"])


@pytest.mark.parametrize(
    "spellings",
    [
        ("+447700900123", "07700900123"),
        ("+447700900123", "7700900123"),
        ("447700900123", "07700 900123"),
        ("+44 (0)7700 900-123", "+447700900123"),
        ("00447700900123", "07700/900123"),
        ("+1 202 555 0143", "(202) 555-0143"),
        ("+33 6 39 98 00 00", "06.39.98.00.00"),
        ("+79161234567", "8 916 123-45-67"),
        (UUID, UUID.replace("-", "")),
        (UUID, f"{{{UUID.upper()}}}"),
        (UUID, f"urn:uuid:{UUID}"),
        ("jos\u00e9@example.org", "jose\u0301@example.org"),
        ("ann@example.org", "Ann Lee <ANN@example.org>"),
        ("ann@example.org", "mailto:ann@example.org"),
        ("4711", "４７１１"),
        ("4711", "٤٧١١"),
        ("4711", "4711.000"),
        ("abc", "a\u00adb\ufe0fc\u2060"),
        ("447700900123", "4.47701E+11"),
    ],
)
def test_opt_out_in_another_notation_prevents_the_list(spellings):
    for data_key, listed_key in (spellings, spellings[::-1]):
        with pytest.raises(RulewoodError, match=r"where the data has|has rounded"):
            select_ids(["12", data_key], [listed_key])


@pytest.mark.parametrize(
    ("ids", "listed_keys"),
    [
        (["1234567890123456"], ["1234567890123450"]),
        (["12345678901234567"], [float(12345678901234567)]),
        (["ann@example.org", "Ann@example.org"], ["ann@example.org"]),
        (["+447700900123", "07700900123"], ["07700900123"]),
    ],
)
def test_rounded_opt_out_or_second_row_of_customer_prevents_the_list(ids, listed_keys):
    with pytest.raises(RulewoodError, match=r"where the data has|has rounded"):
        select_ids(ids, listed_keys)


@pytest.mark.parametrize(
    ("data_key", "listed_key"),
    [
        ("11234567", "1234567"),
        ("0011234567", "0001234567"),
        ("+447700900123", "+337700900123"),
        ("+447700900123", "07700900124"),
        ("a.b@example.org", "ab@example.org"),
    ],
)
def test_similar_key_of_another_customer_is_accepted(data_key, listed_key):
    assert select_ids([data_key], [listed_key]) == [data_key]


def test_query_needs_matching_notation_for_unselected_customers_too(tmp_path):
    ids = ["+447700900123", "+447700900124"]
    (unselected_id,) = set(ids) - set(select_ids(ids, ["1"], top=1))
    with pytest.raises(RulewoodError, match="where the data has"):
        select_ids(ids, ["0" + unselected_id[3:]], top=1, sql=tmp_path / "query.sql")


def test_suppression_table_in_another_notation_prevents_the_list(store_url):
    Output(store_url, "customers").write([generate_customers(1).with_columns(id=pl.lit("+447700900123"))])
    Output(store_url, "opted_out").write([pl.DataFrame({"id": [7700900123]})])
    with pytest.raises(RulewoodError, match="where the data has"):
        choose_audience(
            train_model(), store_url, table="customers", suppress_table="opted_out", key="id", top=1
        )


def test_every_sheet_is_read_and_needs_a_header(tmp_path):
    def write_workbook(second_column):
        with xlsxwriter.Workbook(tmp_path / "list.xlsx") as workbook:
            workbook.add_worksheet("May").write_column(0, 0, ["id", "ann"])
            workbook.add_worksheet("Empty")
            (sheet := workbook.add_worksheet("June")).write_column(0, 0, second_column)
            sheet.hide()
        return tmp_path / "list.xlsx"

    assert select_ids(["ann", "bob", "cy"], write_workbook(["id", "bob"])) == ["cy"]
    with pytest.raises(RulewoodError, match="sheet 'June', needs a column 'id'"):
        select_ids(["ann", "bob", "cy"], write_workbook(["bob", "cy"]))


@pytest.mark.parametrize("text", ["ann\nbob\n", "id,day,source\nann,1,web\ncy,2,web\n\nbob\n"])
def test_key_in_header_or_incomplete_row_prevents_the_list(text, tmp_path):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(RulewoodError, match=r"needs a column|may hold a key|has 1 cell"):
        select_ids(["ann", "bob", "cy"], tmp_path / "list.csv")
