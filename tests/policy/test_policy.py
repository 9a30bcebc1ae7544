import polars as pl
import pytest

import rulewood
from rulewood.audit.checks import check
from rulewood.errors import FieldError, OptionError, PolicyWarning, RuleTextError
from rulewood.evaluation.cutoffs import apply_holdout_bad_rates
from rulewood.synthetic import loan_applications
from rulewood_cli.output.policy import print_policy

LOANS = loan_applications(4000)
MODEL = rulewood.train(LOANS, "default", "bayes", positive="yes", holdout=0)
SAFE = LOANS.row(MODEL.predict(LOANS)["p_yes"].arg_min(), named=True) | {"country": "TW", "staff": False}
POLICY = """
FIELD country category
FIELD staff category {true, false}
IF age < 21 THEN decline
IF country in {KP, IR} THEN decline
IF staff = true THEN approve WITH limit = 1000
IF income is missing AND amount < 2000 THEN approve
BAND p_yes < 0.1 THEN approve WITH limit = 50000, tier = gold
BAND 0.1 <= p_yes < 0.3 THEN refer
BAND p_yes >= 0.3 THEN decline
"""


def compute_expected_decision(row):
    if row["age"] < 21:
        return "decline"
    if row["income"] is None:
        return "approve" if row["amount"] < 2000 else "refer"
    return "approve" if row["p_yes"] < 0.1 else "refer" if row["p_yes"] < 0.3 else "decline"


def test_frames_and_records_follow_policy():
    model, table = MODEL.with_policy(POLICY), LOANS.with_columns(country=pl.lit("TW"), staff=False)
    decisions = table.hstack(model.predict(table))
    assert decisions["decision"].to_list() == list(map(compute_expected_decision, decisions.to_dicts()))
    assert decisions.filter(pl.col("limit") == 50000).equals(
        decisions.filter(decided_by="band 1: p_yes < 0.1")
    )
    records = table.head(300).to_dicts()
    answers = list(map(model.predict_one, records))
    assert answers == model.predict_many(records)
    assert [(answer.decision, answer.decided_by) for answer in answers] == decisions.head(300).select(
        "decision", "decided_by"
    ).rows()


@pytest.mark.parametrize(
    ("overrides", "decision", "decided_by"),
    [
        ({}, "approve", "band 1: p_yes < 0.1"),
        ({"age": 20}, "decline", "policy rule 1: age < 21"),
        ({"country": " kp"}, "decline", "policy rule 2: country in {IR, KP}"),
        ({"country": None}, "refer", "doubt: country is missing"),
        ({"staff": "ture"}, "refer", "doubt: staff is unseen"),
        ({"housing": "boat"}, "refer", "doubt: housing is unseen"),
        ({"late_payments": None}, "refer", "doubt: late_payments is missing"),
        ({"staff": True, "age": None}, "refer", "doubt: age is missing"),
        ({"age": 20, "housing": "boat"}, "decline", "policy rule 1: age < 21"),
    ],
)
def test_decided_by_identifies_decision_source(overrides, decision, decided_by):
    answer = MODEL.with_policy(POLICY).predict_one(SAFE | overrides)
    assert (answer.decision, answer.decided_by) == (decision, decided_by)
    assert "country" not in answer.unseen


def test_doubt_ignore_disables_fallback():
    assert MODEL.with_policy("DOUBT ignore").predict_one(SAFE | {"housing": "boat"}).decision == "approve"


def test_policy_fields_are_required():
    with pytest.raises(FieldError, match="'country', 'staff'"):
        MODEL.with_policy(POLICY).predict_one(LOANS.row(0, named=True))


def test_cost_and_approval_rate_cutoffs_set_approvals():
    by_cost = MODEL.with_policy("CUTOFF costs 5, 1").predict(LOANS)
    assert (by_cost["decision"] == "approve").equals(5 * by_cost["p_yes"] < by_cost["p_no"])
    by_rate = MODEL.with_policy("CUTOFF approval-rate 0.7").predict(LOANS)
    assert 0.68 < (by_rate["decision"] == "approve").mean() <= 0.7


@pytest.mark.parametrize(
    ("algorithm", "options"), [("tree", {"max_rules": 2}), ("bayes", {}), ("mbr", {"k": 1})]
)
def test_printed_cutoff_gives_printed_approval_rate(algorithm, options, capsys):
    sample = LOANS.head(600)
    print_policy(model := rulewood.train(sample, "default", algorithm, positive="yes", **options))
    _, _, *rows = capsys.readouterr().out.strip().splitlines()
    assert rows
    for cutoff, approval_rate, _ in map(str.split, rows):
        decisions = model.with_policy(f"CUTOFF probability {cutoff}\nDOUBT ignore").predict(sample)[
            "decision"
        ]
        assert f"{(decisions == 'approve').mean():.1%}" == approval_rate


def test_holdout_bad_rate_is_interpolated_at_same_approval_rate():
    holdout_rows = [{"approval_rate": 0.5, "bad_rate": 0.1}, {"approval_rate": 1, "bad_rate": 0.3}]
    train_rows = [{"cut_off": 0.2, "approval_rate": rate, "bad_rate": 0} for rate in (0.25, 0.75)]
    actual = [row["bad_rate"] for row in apply_holdout_bad_rates(train_rows, holdout_rows)]
    assert actual == pytest.approx([0.1, (0.5 * 0.1 + 0.25 * 0.5) / 0.75])


def test_with_policy_and_check_warn_of_unreachable_approval_rate():
    stump = rulewood.train(LOANS, "default", positive="yes", holdout=0, max_rules=2)
    with pytest.warns(PolicyWarning, match="not 99.0%"):
        model = stump.with_policy("CUTOFF approval-rate .99")
    assert "not 99.0%" in str(check(model).checks)


def test_prediction_bands_set_decision_and_outputs():
    grades = pl.DataFrame({"x": range(90), "grade": [*"A" * 30, *"B" * 30, *"C" * 30]})
    policy = (
        "APPROVAL 核准\nBAND prediction in {A, B} THEN 核准 WITH limit = 500\nBAND prediction = C THEN 拒絕"
    )
    model = rulewood.train(grades, "grade").with_policy(policy)
    answers = [model.predict_one({"x": x}) for x in (40, 80)]
    assert [(answer.decision, answer.outputs) for answer in answers] == [
        ("核准", {"limit": 500}),
        ("拒絕", {}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "BAND p_yes <= 0.2 THEN approve\nBAND p_yes >= 0.2 THEN decline",
            "Line 2.* overlaps .* p_yes is 0.2",
        ),
        ("BAND p_yes < 0.2 THEN approve\nBAND p_yes > 0.2 THEN decline", "no band holds where p_yes is 0.2"),
        ("BAND p_yes < 20 THEN approve\nBAND p_yes >= 20 THEN decline", "can never be in this band"),
        ("BAND p_yes < 0.2 THEN good\nBAND p_yes >= 0.2 THEN bad", "with APPROVAL"),
        ("IF country = KP THEN decline", "no field 'country'"),
        ("FIELD staff category {true, false}\nIF staff = ture THEN refer", "Did you mean 'true'"),
        ("FIELD age category", "reads 'age' as a number"),
        ("CUTOFF costs 5", "write CUTOFF"),
        ("FIELD x category {a}\nFIELD x category", "declared twice"),
    ],
)
def test_invalid_policy_raises_rule_text_error(text, message):
    with pytest.raises(RuleTextError, match=message):
        MODEL.with_policy(text)


def test_adverse_class_is_inferred_only_from_unambiguous_labels():
    with pytest.raises(OptionError, match="Set `positive`"):
        rulewood.train(LOANS, "default", holdout=0).with_policy("CUTOFF costs 5, 1")
    relabeled = LOANS.with_columns(pl.col("default").replace({"yes": "bad", "no": "good"}))
    assert (
        "p_bad"
        in rulewood.train(relabeled, "default", holdout=0).with_policy("").predict_one(SAFE).decided_by
    )


def test_update_preserves_policy_and_approval_rate():
    new_rows = loan_applications(3000, seed=5).filter(pl.col("housing") != "own")
    updated = rulewood.update(MODEL.with_policy("CUTOFF approval-rate 0.7"), new_rows)
    assert 0.68 < (updated.predict(new_rows)["decision"] == "approve").mean() <= 0.7


def test_undeclared_decision_does_not_bypass_fallback():
    model = MODEL.with_policy("IF age > 1 THEN accept")
    assert [model.predict_one(SAFE | {"housing": housing}).decision for housing in ("own", "boat")] == [
        "accept",
        "refer",
    ]


def test_probability_cutoff_is_rejected_with_no_answer_class():
    table = pl.DataFrame({"x": range(30), "y": ["(no answer)", "bad", "good"] * 10})
    with pytest.raises(OptionError, match="bands on 'prediction'"):
        rulewood.train(table, "y", positive="bad", holdout=0, cutoff=0.2)


def test_misspelled_category_warns_and_is_reported_by_check():
    with pytest.warns(PolicyWarning, match="housing = 'rnet'.*'rent'") as caught_warnings:
        model = MODEL.with_policy("IF housing = rnet THEN decline\nIF housing = OWN THEN refer")
    assert len(caught_warnings) == 1
    assert "housing = 'rnet'" in str(rulewood.check(model).checks)
