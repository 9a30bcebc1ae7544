import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mutual_info_score

import rulewood
from rulewood.errors import OptionError
from rulewood.model import Model, Provenance
from rulewood.preprocessing.fitting import fit_preparation
from rulewood.preprocessing.predictor import PreparedPredictor
from rulewood.preprocessing.raw_rules import convert_rules_to_raw_values
from rulewood.rules.conditions import CategorySet
from rulewood.rules.rule import Rule
from rulewood.rules.rule_statistics import list_rules
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.synthetic import loan_applications
from rulewood.training.job import TrainingJob
from rulewood_store import Store
from tests.support import textbook
from tests.support.oracle import find_matching_rules, generate_boundary_records

LOANS = loan_applications(2000).with_columns(
    pl.when(pl.col("age") % 9 == 0).then(-9).otherwise("years_employed").alias("years_employed")
)
SPECIAL_CODE_OPTIONS = {"special": {"years_employed": -9}}
OPTIONS = [
    {"fill": {"income": "median", "housing": "mode"}},
    {"clip": "0.1"},
    {"discretize": "equal-frequency:4", "fill": "mean"},
    {"discretize": ["entropy", "age=25,40"], "labels": {"age": ["young", "middle", "old"]}},
    {"discretize": "equal-width", "clip": {"amount": [3000, 30000]}},
    {"merge": ["housing=owner:own,mortgage", "purpose=risky:business,consolidation"]},
]


def fit_preprocessing(table, target="y", **options):
    job = TrainingJob.from_options("bayes", options)
    dataset, _ = job.read_dataset(table, target)
    return dataset, fit_preparation(dataset, job.preparation_options)


def fit_step(values, **options):
    table = pl.DataFrame({"x": values, "y": [row * 2 // len(values) for row in range(len(values))]})
    return fit_preprocessing(table, **options)[1].steps[0]


def test_fitted_steps_have_expected_parameters():
    values = [0, 1, 2, 3, 4, 5, 20, 100]
    assert fit_step(values, discretize="equal-width:4").cuts == (25, 50, 75)
    assert fit_step(values, discretize="equal-frequency:4").cuts == (2, 4, 10)
    assert fit_step([*range(20), *range(30, 50)], discretize="entropy").cuts == (20,)
    assert fit_step([*values, None], fill="mean").fill == 135 / 8
    assert fit_step(values, clip="0.2").clip == (1, 20)
    assert fit_step(values, rescale="min-max").scale == (0, 100)
    assert fit_step(values, rescale="z-score").scale == pytest.approx((np.mean(values), np.std(values)))


@pytest.mark.parametrize("options", OPTIONS)
def test_raw_value_rules_match_preprocessed_rules(options):
    dataset, preparation = fit_preprocessing(LOANS, "default", **SPECIAL_CODE_OPTIONS, **options)
    rule_set = TrainingJob.from_options("tree", {"max_rules": 60, "prune": "none"}).learner.fit(
        preparation.transform_dataset(dataset)
    )
    preprocessed_model = Model(dataset.schema, PreparedPredictor(preparation, rule_set), Provenance("tree"))
    model = rulewood.train(
        LOANS, "default", max_rules=60, prune="none", holdout=0, **SPECIAL_CODE_OPTIONS, **options
    )
    assert isinstance(model.body, RuleSet)
    for record in [
        *LOANS.head(300).to_dicts(),
        *(
            boundary_record
            for base in LOANS.head(8).to_dicts()
            for boundary_record in generate_boundary_records(model, base)
        ),
    ]:
        (rule,) = find_matching_rules(model.body.rules, record)
        assert rule.probabilities == tuple(preprocessed_model.predict_one(record).probabilities.values())


def test_nonadjacent_bins_become_separate_rules():
    dataset, preparation = fit_preprocessing(
        pl.DataFrame({"x": [1, 2, 3, 3], "y": list("abaa")}), discretize="2,3"
    )
    outer_bins_rule = Rule(1, (CategorySet("x", ("[2, 3)",), negated=True),), (1.0, 0.0))
    raw_rules = convert_rules_to_raw_values(
        RuleSet(HitPolicy.FIRST, (outer_bins_rule, Rule(2, (), (0.0, 1.0)))), preparation, dataset
    )
    assert [(rule.text, rule.row_count) for rule in list_rules(raw_rules, dataset.schema)] == [
        ("IF x < 2 THEN y = a", 1),
        ("IF x >= 3 THEN y = a", 2),
        ("IF always THEN y = b", 1),
    ]


@pytest.mark.parametrize("algorithm", ["bayes", "mbr"])
def test_stored_model_preprocesses_raw_values(algorithm, tmp_path):
    options = {
        "fill": {"income": 40_000},
        "clip": {"amount": [0, 20_000]},
        "merge": "housing=owner:own,mortgage",
    }
    preprocessed_table = LOANS.with_columns(
        pl.col("income").fill_null(40_000),
        pl.col("amount").clip(0, 20_000),
        pl.col("housing").replace(["own", "mortgage"], ["owner", "owner"]),
    )
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("credit", rulewood.train(LOANS, "default", algorithm, holdout=0, **options))
        actual = store.load("credit").predict(LOANS)
    expected = rulewood.train(preprocessed_table, "default", algorithm, holdout=0).predict(preprocessed_table)
    assert actual["p_yes"].to_list() == pytest.approx(expected["p_yes"].to_list())


def test_selection_keeps_most_informative_features():
    model = rulewood.train(textbook.parse_table(textbook.COMPUTER), "buys_computer", "bayes", select=2)
    assert [feature.name for feature in model.inputs] == ["age", "student"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"discretize": "equal-with:3"}, "Did you mean 'equal-width'"),
        ({"discretize": "housing=3"}, "applies to numbers"),
        ({"discretize": "age=30", "labels": "age=a,b,c"}, "makes 2 bins"),
        ({"merge": "housing=owner:own,morgage"}, "Did you mean 'mortgage'"),
        ({"clip": "0.7"}, "fraction below 0.5"),
        ({"rescale": "z-score"}, "does not apply to rules"),
    ],
)
def test_invalid_option_raises_option_error(options, message):
    with pytest.raises(OptionError, match=message):
        rulewood.train(LOANS, "default", **options)


def test_profile_gains_match_textbook():
    table = textbook.parse_table(textbook.COMPUTER)
    profile = rulewood.profile(table, "buys_computer")
    assert round(profile.entropy, 3) == 0.940
    gains = {column.name: round(column.gain, 3) for column in profile.columns}
    assert gains == {"age": 0.247, "student": 0.152, "credit_rating": 0.048, "income": 0.029}
    age, student, *_ = profile.columns
    assert age.gain_ratio == pytest.approx(
        mutual_info_score(table["age"], table["buys_computer"])
        / mutual_info_score(table["age"], table["age"])
    )
    assert student.information_value == pytest.approx(
        (6 / 9 - 1 / 5) * np.log(6 / 9 * 5) + (3 / 9 - 4 / 5) * np.log(3 / 9 * 5 / 4)
    )


def test_profile_does_not_require_target(shell):
    LOANS.write_csv(shell.directory / "loans.csv")
    columns = {column["name"]: column for column in shell.run_json("profile", "loans.csv")["columns"]}
    assert list(columns) == LOANS.columns
    assert columns["income"]["missing_share"] == LOANS["income"].null_count() / len(LOANS)


def test_training_job_is_read_from_config_file(shell):
    (shell.directory / "jobs").mkdir()
    LOANS.write_csv(shell.directory / "jobs/loans.csv")
    config_path = shell.directory / "jobs/credit.toml"
    config_path.write_text(
        'data = "loans.csv"\ntarget = "default"\nname = "credit"\nmax-rules = 4\npromote = true\n'
        'ignore = ["age"]\n[discretize]\namount = [10000, 20000]\n'
    )
    options = shell.run_json("train", "--config", config_path, "--max-rules", 3)["options"]
    assert (options["max_rules"], options["ignore"], options["discretize"]) == (
        3,
        ["age"],
        ["amount=10000,20000"],
    )
    config_path.write_text("max_rule = 4")
    assert "Did you mean 'max-rules'?" in shell.run_failing("train", "--config", config_path)


@pytest.mark.parametrize("values", [[1.5, 2, 10, 20], [1.5, 2, 10], [-4.5, -4.5, -1, 7]])
def test_median_fill_matches_numpy(values):
    assert fit_step([*values, None], fill="median").fill == np.median(values)


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_z_scores_are_scale_invariant(unit):
    values = np.array([1.5, 2, 10, 20])
    scale = np.array(fit_step(values * unit, rescale="z-score").scale) / unit
    assert scale == pytest.approx([values.mean(), values.std()])


def test_bin_labels_allow_fold_with_fewer_bins():
    table = pl.DataFrame({"x": [1.5] * 6 + [2.5] * 6 + [3.5] * 7 + [4.5], "y": list("ab") * 10})
    model = rulewood.train(table, "y", "bayes", discretize="x=equal-frequency:3", labels="x=low,mid,high")
    assert model.body.preparation.steps[0].labels == ("low", "mid", "high")
    with pytest.raises(OptionError, match="makes 3 bins"):
        rulewood.train(table, "y", "bayes", discretize="x=equal-frequency:3", labels="x=low,high")


def test_extra_discretization_arguments_are_rejected():
    with pytest.raises(OptionError, match="not 3,9"):
        fit_step([1.5, 2, 10, 20], discretize="equal-width:3,9")


def test_feature_weight_may_name_feature_dropped_by_selection():
    options = {"select": 1, "feature_weight": {"income": 2, "age": 3}}
    model = rulewood.train(textbook.parse_table(textbook.COMPUTER), "buys_computer", "mbr", **options)
    assert [(scale.feature, scale.weight) for scale in model.body.scales] == [("age", 3)]


def test_profile_selection_requires_target():
    profile = rulewood.profile(textbook.parse_table(textbook.COMPUTER), "buys_computer", select=2)
    assert [column.name for column in profile.columns] == ["age", "student"]
    for options in ({"select": 2}, {"discretize": "age=entropy"}):
        with pytest.raises(OptionError, match="need `target`"):
            rulewood.profile(LOANS, **options)


def test_preprocessing_respects_monotone_constraints():
    options = {
        "ordered": "housing=own,mortgage,family,rent",
        "monotone": ["housing=up", "age=down"],
        "positive": "yes",
    }
    with pytest.raises(OptionError, match="only its neighbours"):
        rulewood.train(LOANS, "default", merge="housing=ends:own,rent", **options)
    assert rulewood.train(LOANS, "default", select=1, **options).body.feature_names == {"late_payments"}
