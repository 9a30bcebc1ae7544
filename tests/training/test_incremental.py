"""Incremental updates, compared with training on all rows."""

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.errors import DataError, ModelError, OptionError
from rulewood_store import Store
from tests.support.commands import Shell


def generate_rows(row_count, seed, homes, grades):
    """Generate synthetic rows with missing values in both features."""
    rng = np.random.default_rng(seed)
    grade = rng.integers(len(grades), size=row_count)
    return pl.DataFrame(
        {
            "age": (rng.normal(40 + 5 * grade + seed, 9).round(1)),
            "住房": rng.choice(homes, row_count),
            "w": rng.integers(4, size=row_count),
            "y": np.array(grades)[grade],
        }
    ).with_columns(pl.when(pl.int_range(row_count) % 9 > 0).then(pl.col("age", "住房")))


OLD_ROWS, NEW_ROWS = (
    generate_rows(300, 0, ["own", "rent", "van"], ["b", "d"]),
    generate_rows(200, 1, ["boat", "pod", "rent"], ["a", "c", "d"]),
)
ALL_ROWS = pl.concat([OLD_ROWS, NEW_ROWS])
MBR_OPTIONS = {"algorithm": "mbr", "k": 4, "smoothing": 0.5, "weighting": "equal", "feature_weight": "age=3"}
PREPROCESSING_OPTIONS = {"discretize": "age=35,45", "fill": "住房=van", "merge": "住房=fixed:own,rent"}


@pytest.mark.parametrize("weight", [{"ignore": "w"}, {"weight": "w"}])
@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "bayes", "gaussian": True},
        {"algorithm": "bayes", **PREPROCESSING_OPTIONS},
        MBR_OPTIONS,
        MBR_OPTIONS | PREPROCESSING_OPTIONS,
    ],
)
def test_update_equals_training_on_all_rows(options, weight, tmp_path):
    base_model, retrained = (
        rulewood.train(table, "y", holdout=0, **options, **weight) for table in (OLD_ROWS, ALL_ROWS)
    )
    original_predictions = base_model.predict(ALL_ROWS)
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("grade", rulewood.update(rulewood.update(base_model, NEW_ROWS[5:]), NEW_ROWS[:5]))
        updated = store.load("grade")
    assert updated.schema == retrained.schema
    assert updated.provenance.data["rows"] == retrained.provenance.data["rows"]
    np.testing.assert_allclose(
        *(model.predict(ALL_ROWS).select("^p_.*$") for model in (updated, retrained)), rtol=1e-9
    )
    assert base_model.predict(ALL_ROWS).equals(original_predictions)


@pytest.mark.parametrize("factor", [1, 40])
def test_update_preserves_ratio_of_old_to_new_weights(factor):
    old_rows, new_rows = (
        OLD_ROWS.with_columns(w=pl.col("w") / 10),
        NEW_ROWS.with_columns(w=pl.col("w") * factor / 10),
    )
    model = rulewood.update(rulewood.train(old_rows, "y", "bayes", weight="w", holdout=0), new_rows)
    totals = pl.concat([old_rows, new_rows]).group_by("y").agg(pl.col("w").sum()).sort("y")["w"]
    np.testing.assert_allclose(model.body.class_counts, totals / old_rows["w"].replace(0, None).mean())


def test_update_preserves_cuts_and_adds_counts():
    base_model = rulewood.train(OLD_ROWS, "y", "bayes", holdout=0)
    old_table, new_table = base_model.body.tables[0], rulewood.update(base_model, NEW_ROWS).body.tables[0]
    assert new_table.cuts == old_table.cuts != ()
    expected = np.histogram(ALL_ROWS["age"].drop_nulls(), [-np.inf, *old_table.cuts, np.inf])[0]
    assert new_table.counts[:-1].sum(axis=1).tolist() == expected.tolist()


def test_update_supports_regression():
    options = MBR_OPTIONS | {"feature_weight": "w=2", "holdout": 0}
    updated = rulewood.update(rulewood.train(OLD_ROWS, "age", **options), NEW_ROWS)
    assert updated.predict(ALL_ROWS).equals(rulewood.train(ALL_ROWS, "age", **options).predict(ALL_ROWS))


def test_update_merges_new_spellings_into_existing_categories():
    base_model = rulewood.train(OLD_ROWS, "y", "bayes", holdout=0)
    feature = rulewood.update(base_model, OLD_ROWS.with_columns(pl.col("住房").replace("own", "OWN"))).schema[
        "住房"
    ]
    assert (feature.categories, feature.spellings) == (("own", "rent", "van"), {"own": ("OWN",)})


def test_update_ignores_feature_with_dropped_preprocessing_step():
    base_model = rulewood.train(OLD_ROWS, "y", "bayes", discretize="w=10,20", holdout=0)
    assert [feature.name for feature in rulewood.update(base_model, NEW_ROWS).inputs] == ["age", "住房"]


@pytest.mark.parametrize(
    ("options", "table", "error", "message"),
    [
        ({"algorithm": "tree"}, NEW_ROWS, ModelError, "Only bayes and mbr"),
        ({"references": "balanced"}, NEW_ROWS, ModelError, "balanced references"),
        ({}, NEW_ROWS.drop("age"), DataError, "'age'"),
        ({}, NEW_ROWS.clear(), DataError, "no rows"),
        ({}, NEW_ROWS.with_columns(age=np.inf), DataError, "not a finite"),
        ({"weight": "w"}, NEW_ROWS.with_columns(w=-1), DataError, "a weight must"),
        ({"ordered": "住房=van,rent,own"}, NEW_ROWS, DataError, "not in the order"),
    ],
)
def test_invalid_update_error_states_cause(options, table, error, message):
    model = rulewood.train(OLD_ROWS, "y", holdout=0, **{"algorithm": "mbr"} | options)
    with pytest.raises(error, match=message):
        rulewood.update(model, table)
    with pytest.raises(OptionError, match="no option 'k'"):
        rulewood.update(model, table, k=3)


def test_update_command_stores_version_with_parent(tmp_path):
    NEW_ROWS.write_csv(tmp_path / "new.csv")
    with Store(f"sqlite:///{tmp_path}/rulewood.db") as store:
        first = store.publish("grade", rulewood.train(OLD_ROWS, "y", "bayes"))
        shell = Shell(tmp_path)
        result = shell.run_json("update", "grade", "new.csv")
        assert (result["version"], result["parent"], result["aliases"]) == (2, "grade@1", [])
        assert (
            "Stored grade@3"
            in shell.run_command("update", "grade@2", "new.csv", "--promote", "--force").stdout
        )
        second, live = store.load("grade@2").provenance, store.load("grade").provenance
    assert second.data["parent"]["digest"] == first.digest
    assert (bool(first.provenance.evaluation), second.evaluation) == (True, {})
    assert (live.data["rows"], live.data["parent"]["version"]) == (700, "grade@2")
