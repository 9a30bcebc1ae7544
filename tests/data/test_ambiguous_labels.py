"""Values and column names that resemble an aggregate or a key, but are ordinary data."""

import pytest

from rulewood.data.inference.name_hints import NameHint, get_key_hint
from tests.data.test_non_records import AMOUNT_SUM, HEADER, RECORDS, format_rows, read_rows, write_rows


@pytest.mark.parametrize(
    "records",
    [
        [["Good", 5000, 36], ["Poor", 5000, 60], ["Average", 10000, 36], ["Good", 3000, 12]],
        [["Good", 5000, 36], ["Average", 5000, 36], ["Poor", 3000, 12]],
        [*(["Good", 1000 + index, 12] for index in range(6)), ["Average", 25000, 60]],
    ],
    ids=["sum", "duplicate", "large"],
)
def test_record_rated_average_is_kept(tmp_path, records):
    path = write_rows(tmp_path / "loans.csv", [["rating", "amount", "term"], *records])
    assert read_rows(path) == (format_rows(records), {})


@pytest.mark.parametrize("row", [["Average", "", round(AMOUNT_SUM / 30, 2), 0.5], ["Count", "", 30, 30]])
def test_mean_or_count_of_records_is_skipped(tmp_path, row):
    path = write_rows(tmp_path / "loans.csv", [HEADER, *RECORDS, row])
    assert read_rows(path) == (format_rows(RECORDS), {32: "total"})


@pytest.mark.parametrize("name", ["id_match_prob", "ID_CONFIDENCE", "id_match_pct"])
def test_identity_check_measurement_is_not_a_key(name):
    assert get_key_hint(name) is NameHint.NONE
