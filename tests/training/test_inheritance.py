import polars as pl
import pytest

import rulewood
from rulewood.errors import ModelError, PolicyWarning
from rulewood.training.inheritance import PolicyOptions, resolve_policy
from rulewood_cli.output.policy import print_policy, serialize_policy
from rulewood_service import Client, Server
from rulewood_store import IncompatibleError, Store
from tests.policy.test_policy import LOANS, MODEL, POLICY, SAFE

TRAIN = ("train", "loans.csv", "--target", "default", "--name", "credit", "--holdout", 0)


def test_python_api_cli_and_service_give_same_decisions(store_url, shell):
    model = MODEL.with_policy(POLICY + 'REASON late_payments R1 "Late \\"again\\""\n')
    table = LOANS.head(200).with_columns(country=pl.Series(["TW", "KP", None, "TW"] * 50), staff=False)
    records = table.to_dicts()
    expected_answers = model.predict_many(records)
    with Store(store_url) as store:
        store.publish("credit", model)
        assert store.load("credit").policy == model.policy
        with Server(store, port=0, http_port=0) as server, Client(server.address) as client:
            served_answers = client.predict_batch("credit", records)
            assert served_answers[:20] == [client.predict("credit", record) for record in records[:20]]
    for actual, expected in zip(served_answers, expected_answers, strict=True):
        assert (actual.decision, actual.decided_by, actual.outputs) == (
            expected.decision,
            expected.decided_by,
            expected.outputs,
        )
        assert [
            (reason.code, reason.text, reason.feature, reason.contribution) for reason in actual.reasons
        ] == list(expected.reasons)
    assert any(reason.text == 'Late "again"' for answer in served_answers for reason in answer.reasons)
    table.write_csv(shell.directory / "loans.csv")
    shell.run_command("predict", "credit", "loans.csv", "--output", "out.csv", "--store", store_url)
    assert pl.read_csv(shell.directory / "out.csv")["decided_by"].to_list() == [
        answer.decided_by for answer in expected_answers
    ]


def test_publish_inherits_policy_unless_inherit_is_false(tmp_path):
    def train_model(table=LOANS, **options):
        return rulewood.train(table, "default", "bayes", positive="yes", holdout=0, **options)

    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish(
            "credit",
            train_model(protected="age").with_policy(
                "IF age < 21 THEN decline\nIF housing = rent THEN refer"
            ),
        )
        with pytest.raises(ModelError, match="uses 'age', which is protected"):
            store.publish("credit", train_model())
        second = store.load(str(store.publish("credit", train_model(LOANS.drop("age", "housing")))))
        assert [feature.name for feature in second.schema.protected] == ["age"]
        assert second.predict_one(SAFE | {"age": 20}).decision == "decline"
        assert second.predict_one(SAFE | {"housing": "rent"}).decision == "refer"
        with pytest.raises(IncompatibleError, match="gives no decision"):
            store.publish("credit", train_model(), inherit=False, promote=True)


def test_cli_inherits_and_revises_policy(shell):
    LOANS.write_csv(shell.directory / "loans.csv")
    (shell.directory / "policy.txt").write_text('IF age < 21 THEN decline\nREASON income "Low"\n', "utf-16")
    shell.run_command(
        *TRAIN, "--positive", "yes", "--protected", "age", "--policy", "policy.txt", "--approval-rate", 0.7
    )
    second = shell.run_json(*TRAIN, "--algorithm", "bayes")
    assert second["policy"] == 'IF age < 21 THEN decline\nREASON income "Low"\nCUTOFF approval-rate 0.7\n'
    assert (second["protected"], "age" in second["features"]) == (["age"], False)

    third = shell.run_json("policy", "credit", "--costs", "4,1", "--no-reason-texts")
    assert (third["version"], third["policy"]) == (3, "IF age < 21 THEN decline\nCUTOFF costs 4,1\n")
    assert third["clauses"][1]["decided_by"] == "band 1: p_yes < 0.2"
    assert shell.run_json("rules", "credit@3")["rules"] == shell.run_json("rules", "credit@1")["rules"]

    (shell.directory / "policy.txt").write_text("IF agee < 21 THEN decline")
    assert "Line 1, column 4" in shell.run_failing("policy", "credit", "--policy", "policy.txt")
    fourth = shell.run_json(*TRAIN, "--no-policy", "--unprotect", "age")
    assert (fourth["version"], fourth["policy"], fourth["protected"]) == (4, None, [])


CUSTOM_DECISION_POLICY = """APPROVAL accept, fast
IF amount < 5000 THEN fast
BAND p_yes < 0.1 THEN accept WITH limit = 9
BAND p_yes >= 0.1 THEN reject
"""


@pytest.mark.parametrize("live_policy_text", ["CUTOFF probability 0.1", CUSTOM_DECISION_POLICY])
def test_new_policy_rules_inherit_live_cutoff(live_policy_text):
    live = MODEL.with_policy(live_policy_text)
    resolved = resolve_policy(MODEL.with_policy("IF age < 21 THEN decline"), live, PolicyOptions())
    assert (len(resolved.policy.rules), resolved.policy.bands) == (1, live.policy.bands)
    assert live.policy.bands[0].decision in resolved.policy.approvals


def test_fallback_overrides_approving_rule_after_cutoff_change():
    resolved = resolve_policy(MODEL, MODEL.with_policy(CUSTOM_DECISION_POLICY), PolicyOptions(cutoff=0.2))
    assert resolved.policy.approvals == ("approve", "fast")
    assert resolved.predict_one(SAFE | {"amount": 100, "late_payments": None}).decision == "refer"


def test_approve_remains_an_approval_with_custom_approvals():
    model = MODEL.with_policy("APPROVAL fast\nIF amount < 50 THEN fast\nIF amount < 5000 THEN approve")
    assert model.predict_one(SAFE | {"amount": 100, "late_payments": None}).decision == "refer"


def test_policy_command_validates_options(shell):
    LOANS.write_csv(shell.directory / "loans.csv")
    shell.run_command(*TRAIN, "--positive", "yes", "--protected", "age")
    assert "Did you mean 'income'" in shell.run_failing("policy", "credit", "--protected", "incme")
    assert shell.run_json("policy", "credit", "--protected", "Age")["protected"] == ["age"]
    (shell.directory / "policy.txt").write_text(CUSTOM_DECISION_POLICY)
    assert "bands" in shell.run_failing("policy", "credit", "--policy", "policy.txt", "--cutoff", 0.2)


def test_unseen_category_in_policy_emits_warning(capsys):
    with pytest.warns(PolicyWarning):
        print_policy(model := MODEL.with_policy("IF housing in {rnet, Own} THEN decline"))
    assert len(serialize_policy(model)["policy_warnings"]) == 1
    warnings = capsys.readouterr().err
    assert (warnings.count("Warning"), "'rnet'. Did you mean 'rent'" in warnings) == (1, True)


def test_policy_on_older_version_inherits_live_protected_features(shell):
    LOANS.write_csv(shell.directory / "loans.csv")
    shell.run_command(*TRAIN, "--positive", "yes", "--algorithm", "bayes")
    shell.run_command(*TRAIN, "--protected", "age", "--promote", "--force")
    assert "'age', which is protected" in shell.run_failing("policy", "credit@1", "--cutoff", 0.2)
