import polars as pl
import pytest

from rulewood.synthetic import loan_applications

TRAIN = ("train", "loans.csv", "--target", "default", "--name", "credit")


@pytest.fixture(autouse=True)
def loans(tmp_path):
    table = loan_applications(1500)
    table.write_csv(tmp_path / "loans.csv")
    return table


def test_train_predict_promote_and_roll_back(shell, loans):
    assert "It is live" in shell.run_command(*TRAIN, "--max-rules", 3).stdout
    rules = shell.run_json("rules", "credit")["rules"]
    assert [rule["id"] for rule in rules] == [1, 2, 3]
    assert rules[0]["text"] in shell.run_command("rules", "credit").stdout

    shell.run_command("predict", "credit", "loans.csv", "--output", "scored.csv")
    predictions = pl.read_csv(shell.directory / "scored.csv")
    assert predictions.select(loans.columns).equals(loans)
    assert predictions["rule"].value_counts().sort("rule")["count"].to_list() == [
        rule["rows"] for rule in rules
    ]

    assert shell.run_json(*TRAIN, "--algorithm", "bayes")["aliases"] == []
    assert "The latest is credit@2" in shell.run_failing("promote", "credit")
    assert "--force" in shell.run_failing("promote", "credit@2")
    shell.run_command("promote", "credit@2", "--force", "--reason", "[bold]better[/bold]")
    assert "[bold]better[/bold]" in shell.run_command("models", "credit").stdout
    assert (
        shell.run_json("rollback", "credit").items()
        >= {"name": "credit", "version": 1, "previous": 2}.items()
    )
    assert [version["aliases"] for version in shell.run_json("models")["versions"]] == [["live"], []]


def test_retraining_inherits_monotonic_constraints_unless_overridden(shell):
    train_arguments = *TRAIN, "--holdout", 0, "--max-rules", 4
    shell.run_command(*train_arguments, "--positive", "yes", "--monotone", "income=down")
    options = shell.run_json(*train_arguments)["options"]
    assert (options["monotone"], options["positive"]) == (["income=down"], "yes")
    assert "--no-inherit monotone" in shell.run_failing(*train_arguments, "--positive", "no")
    assert shell.run_json(*train_arguments, "--monotone", "none")["options"]["monotone"] == []


def test_approval_rate_unreachable_due_to_ties_prints_warning(shell):
    train_arguments = *TRAIN, "--holdout", 0, "--positive", "yes", "--max-rules", 2
    (warning,) = shell.run_json(*train_arguments, "--approval-rate", 0.99)["policy_warnings"]
    shell.run_command("predict", "credit", "loans.csv", "--output", "scored.csv")
    approval_rate = (pl.read_csv(shell.directory / "scored.csv")["decision"] == "approve").mean()
    assert f"approves {approval_rate:.1%} of the training rows, not 99.0%" in warning
    assert not shell.run_json("policy", "credit", "--approval-rate", approval_rate + 0.01)["policy_warnings"]


def test_import_warns_about_unknown_policy_category(shell):
    rules = "FIELD home category {own, rent}\nIF home = own THEN risk = good\nELSE risk = bad\n"
    (shell.directory / "a.rules").write_text(f"{rules}POLICY IF home = rnet THEN decline\n")
    (shell.directory / "b.rules").write_text(rules)
    for file_name in ("a.rules", "b.rules"):  # The second inherits the policy.
        assert "Did you mean 'rent'" in shell.run_command("import", file_name, "--name", "credit").stderr


def test_predict_does_not_overwrite_the_store(shell):
    shell.run_command(*TRAIN)
    assert ".csv" in shell.run_failing("predict", "credit", "loans.csv", "--output", "rulewood.db")
    assert shell.run_json("rules", "credit")["rules"]


def test_never_predicted_class_prints_warning(shell):
    assert "'yes' was never predicted" in shell.run_command(*TRAIN, "--max-rules", 1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "absent.csv", *TRAIN[2:]), "absent.csv"),
        ((*TRAIN[:3], "Defaults", *TRAIN[4:]), "Did you mean 'default'?"),
        ((*TRAIN, "--k", 3), "--k does not apply to tree"),
        ((*TRAIN, "--max-rules", 0), "--max-rules cannot be '0'"),
        (("rules", "credit"), "There is no model 'credit'"),
    ],
)
def test_invalid_input_prints_error_and_stores_nothing(shell, arguments, message):
    assert message in shell.run_failing(*arguments)
    assert [path.name for path in shell.directory.iterdir()] == ["loans.csv"]


def test_demo_serves_three_models_and_a_flow_and_removes_temporary_files(shell):
    stdout = shell.run_command("demo").stdout
    for expected in (
        "synthetic",
        "demo-tree@1",
        "demo-bayes@1",
        "demo-mbr@1",
        "demo-strategy@1",
        "The amount is too high for income",
        "IF ",
        "rulewood_predictions_total",
    ):
        assert expected in stdout
    assert [path.name for path in shell.directory.iterdir()] == ["loans.csv"]
