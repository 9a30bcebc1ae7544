import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import rulewood
from rulewood import RulewoodError
from rulewood.evaluation.folds import iter_bootstrap_folds
from rulewood.synthetic import loan_applications
from rulewood.training.job import TrainingJob

LOANS, TEST_LOANS = loan_applications(600), loan_applications(300, seed=1)


def test_test_set_metrics_match_scikit_learn():
    model = rulewood.train(LOANS, "default", "bayes")
    predictions = model.predict(TEST_LOANS)
    unnormalized = pl.concat(
        [TEST_LOANS.with_columns(pl.col("default").str.to_uppercase()), TEST_LOANS.clear(1)]
    )
    for result in (
        rulewood.evaluate(unnormalized, model=model),
        rulewood.evaluate(LOANS, "default", "bayes", test=unnormalized),
    ):
        assert result["auc"] == pytest.approx(
            metrics.roc_auc_score(TEST_LOANS["default"], predictions["p_yes"])
        )
        assert result["f1"] == pytest.approx(
            metrics.f1_score(TEST_LOANS["default"], predictions["prediction"].to_list(), pos_label="yes")
        )
        assert result["warnings"] == ["Skipped 1 rows with no default."]
        fpr, tpr = zip(*result["curves"]["roc"]["yes"], strict=True)
        assert metrics.auc(fpr, tpr) == pytest.approx(result["auc"], abs=0.005)


def test_evaluation_handles_single_unseen_and_disjoint_classes():
    model = rulewood.train(LOANS, "default", "bayes", holdout=0)
    assert rulewood.evaluate(TEST_LOANS.filter(default="no"), model=model)["auc"] is None
    result = rulewood.evaluate(
        TEST_LOANS.with_columns(TEST_LOANS["default"].clone().scatter(0, "fraud")), model=model
    )
    assert (result["per_class"]["fraud"]["rows"], result["per_class"]["fraud"]["tpr"]) == (1, 0)
    with pytest.raises(RulewoodError, match="model's classes are 'no', 'yes'"):
        rulewood.evaluate(TEST_LOANS.with_columns(default=pl.col("age") % 2), model=model)


def test_leave_one_out_trains_one_model_per_row():
    sample = LOANS.head(30).with_row_index()
    probabilities = [
        rulewood.train(sample.remove(index=row).drop("index"), "default", "mbr", k=3, holdout=0)
        .predict_one(sample.row(row, named=True))
        .probabilities["yes"]
        for row in range(30)
    ]
    result = rulewood.evaluate(sample.drop("index"), "default", "mbr", k=3, leave_one_out=True)
    assert result["brier"] == pytest.approx(
        metrics.brier_score_loss(sample["default"] == "yes", probabilities)
    )


def test_bootstrap_error_matches_efron_632_estimate():
    job = TrainingJob.from_options("mbr", {"k": 1})
    dataset, _ = job.read_dataset(LOANS, "default")
    error_matrix = np.full((25, len(dataset)), np.nan)
    for errors, fold in zip(error_matrix, iter_bootstrap_folds(dataset, 25, 1), strict=True):
        assert fold.training.weights.sum() == len(dataset)
        errors[fold.test.row_indexes] = (
            fold.evaluate_learner(job.learner).predictions.argmax(axis=0) != fold.test.class_indexes
        )
    result = rulewood.evaluate(LOANS, "default", "mbr", k=1, bootstrap=25, split_seed=1)
    # The training error of 1-nearest-neighbor is 0.
    assert result["error_rate"] == pytest.approx(0.632 * np.nanmean(error_matrix, axis=0).mean())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"leave_one_out": True}, "limit is 2,000"),
        ({"folds": 1}, "`folds` cannot be 1"),
        ({"folds": 5, "group": "housing"}, "only 4 groups"),
        ({"folds": 5, "holdout": 0.2}, "Choose one method"),
        ({"folds": 5, "test": TEST_LOANS}, "`folds` does not apply with `test`"),
        ({"bootstrap": 5, "time": "age"}, "later rows"),
        ({"report": "loans.csv"}, "must end in .html"),
    ],
)
def test_invalid_evaluation_options_are_rejected(options, message):
    with pytest.raises(RulewoodError, match=message):
        rulewood.evaluate(loan_applications(2001), "default", **options)


def test_compare_uses_same_folds_as_evaluate():
    result = rulewood.compare(LOANS, "default", ["bayes", "tree"], folds=3, max_rules=4, damage=0.5)
    bayes, tree = sorted(result["algorithms"], key=lambda entry: entry["algorithm"])
    assert bayes["auc"] == rulewood.evaluate(LOANS, "default", "bayes", folds=3)["auc"]
    assert tree["auc"] == rulewood.evaluate(LOANS, "default", folds=3, max_rules=4)["auc"]
    assert min(bayes["loss_with_noise"]["auc"], bayes["loss_with_missing"]["auc"]) > 0.02
    assert bayes["conditions_per_rule"] is None
    with pytest.raises(RulewoodError, match="`k` does not apply"):
        rulewood.compare(LOANS, "default", "bayes,tree", k=3)


def test_evaluate_and_compare_support_regression(tmp_path):
    result = rulewood.evaluate(LOANS, "amount", "network", test=TEST_LOANS, report=tmp_path / "page.html")
    values = rulewood.train(LOANS, "amount", "network", holdout=0).predict(TEST_LOANS)["value"]
    assert result["r2"] == pytest.approx(metrics.r2_score(TEST_LOANS["amount"], values))
    assert (tmp_path / "page.html").read_text().count("<svg") == 3
    assert list(rulewood.compare(LOANS, "amount", "bayes,network", holdout=0.3)["skipped"]) == ["bayes"]


def test_cli_evaluates_and_compares(shell):
    LOANS.write_csv(shell.directory / "loans.csv")
    arguments = ["loans.csv", "--target", "default", "--algorithm", "bayes", "--folds", 3]
    result = shell.run_json("evaluate", *arguments)
    assert result["accuracy"] == rulewood.evaluate(LOANS, "default", "bayes", folds=3)["accuracy"]
    assert f"{result['auc']:.3f}" in shell.run_command("compare", *arguments).stdout
    train_output = shell.run_command(
        "train", "loans.csv", "--target", "amount", "--algorithm", "network", "--name", "m"
    ).stdout
    assert "pass --category amount" in train_output
    assert "RMSE" in shell.run_command("evaluate", "loans.csv", "--model", "m").stdout
    assert "R²" in shell.run_command("models").stdout


def test_training_does_not_import_scikit_learn():
    code = "import sys, rulewood.synthetic as s; import rulewood; "
    code += "rulewood.train(s.loan_applications(200), 'default'); sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_renders_in_browser_with_escaped_labels(tmp_path):
    labels = {"own": "自有", "rent": "<img src=x>"}
    rulewood.evaluate(
        LOANS.with_columns(pl.col("housing").replace(labels)), "housing", "bayes", report=tmp_path / "r.html"
    )
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = [*browser, f"--user-data-dir={tmp_path}/profile", (tmp_path / "r.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert page.count("<polyline") == 3 * 4
    assert "<th>自有</th>" in page
    assert "<th>&lt;img src=x&gt;</th>" in page
    assert not any(text in page for text in ("<img", "<script", "://"))
