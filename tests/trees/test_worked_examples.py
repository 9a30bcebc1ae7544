import unicodedata

import polars as pl
import pytest

import rulewood
from rulewood.errors import OptionError
from rulewood_cli.output.trace import print_trace
from tests.support.textbook import COMPUTER, NOTEBOOK, parse_table
from tests.trees.test_histogram_tree import format_rule_texts

NOTEBOOK_TARGET = "購買筆記型電腦"
DISCRETIZE_OPTIONS = {"discretize": {"年齡": [30], "收入": [30, 50]}}


def train_with_trace(frame, algorithm, **options):
    steps = []
    options = {"holdout": 0} | options
    return rulewood.train(frame, frame.columns[-1], algorithm, trace=steps.append, **options), steps


def get_candidate_metrics(step, name, digits):
    return {candidate.feature: round(getattr(candidate, name), digits) for candidate in step.candidates}


def test_id3_matches_computer_example():
    model, steps = train_with_trace(parse_table(COMPUTER), "id3")
    assert round(steps[0].impurity, 3) == 0.940
    assert get_candidate_metrics(steps[0], "gain", 3) == {
        "age": 0.247,
        "student": 0.152,
        "credit_rating": 0.048,
        "income": 0.029,
    }
    (young_step,) = (step for step in steps if step.counts == {"no": 3, "yes": 2})
    assert get_candidate_metrics(young_step, "impurity", 3) == {
        "income": 0.400,
        "student": 0,
        "credit_rating": 0.951,
    }
    assert len(model.body.rules) == 5
    assert [candidate.feature for step in steps for candidate in step.candidates if candidate.chosen] == [
        "age",
        "student",
        "credit_rating",
    ]
    assert (
        model.predict(parse_table(COMPUTER))["prediction"].to_list()
        == parse_table(COMPUTER)["buys_computer"].to_list()
    )


def test_gain_ratio_and_gini_match_computer_example():
    root = train_with_trace(parse_table(COMPUTER), "c45")[1][0]
    assert get_candidate_metrics(root, "split_information", 3)["income"] == 1.557
    assert get_candidate_metrics(root, "gain_ratio", 3) == {
        "age": 0.156,
        "student": 0.152,
        "credit_rating": 0.049,
        "income": 0.019,
    }
    root = train_with_trace(parse_table(COMPUTER), "cart")[1][0]
    assert round(root.impurity, 3) == 0.459
    assert get_candidate_metrics(root, "impurity", 3) == {
        "age": 0.357,
        "student": 0.367,
        "credit_rating": 0.429,
        "income": 0.443,
    }


def test_id3_matches_notebook_example():
    model, steps = train_with_trace(parse_table(NOTEBOOK), "id3", **DISCRETIZE_OPTIONS)
    assert round(steps[0].impurity, 4) == 0.8113
    assert get_candidate_metrics(steps[0], "gain", 4) == {"婚姻": 0.0972, "收入": 0.0177, "年齡": 0.0167}
    assert len(model.body.rules) == 5
    records = [("單身", 29, 25), ("單身", 35, 25), ("已婚", 40, 29), ("已婚", 40, 30), ("已婚", 40, 50)]
    predictions = model.predict(pl.DataFrame(records, ["婚姻", "年齡", "收入"], orient="row"))
    assert "".join(predictions["prediction"]) == "否是否否是"


@pytest.mark.parametrize(
    ("cut", "gini", "branch_ginis"), [(30, 0.3667, (0.2778, 0.42)), (40, 0.3333, (0.4444, 0))]
)
def test_gini_at_fixed_age_cut_matches_notebook_example(cut, gini, branch_ginis):
    (age,) = train_with_trace(
        parse_table(NOTEBOOK).select("年齡", NOTEBOOK_TARGET), "cart", discretize={"年齡": [cut]}
    )[1][0].candidates
    assert (age.impurity, *age.impurities) == pytest.approx((gini, *branch_ginis), abs=5e-5)


def test_gini_at_best_age_cut_matches_notebook_example():
    model, steps = train_with_trace(
        parse_table(NOTEBOOK).select("年齡", NOTEBOOK_TARGET), "cart", max_depth=1
    )
    assert round(steps[0].candidates[0].impurity, 4) == 0.3182
    assert "年齡 < 38" in format_rule_texts(model)[0]


def test_only_final_fit_is_traced():
    frame = pl.concat([parse_table(COMPUTER)] * 20)
    _, steps = train_with_trace(frame, "cart", holdout=0.2)
    assert [step.rows for step in steps if not step.path] == [len(frame)]
    with pytest.raises(OptionError, match="only to id3, c45, cart"):
        train_with_trace(frame, "bayes")


def test_printed_trace_columns_align_with_wide_characters(capsys):
    print_trace(train_with_trace(parse_table(NOTEBOOK).rename({"收入": "income"}), "id3")[1][:1])
    rows = capsys.readouterr().out.splitlines()[4:7]
    prefixes = [row[: row.index("0.")] for row in rows]
    widths = {
        sum(1 + (unicodedata.east_asian_width(character) == "W") for character in text) for text in prefixes
    }
    assert len(widths) == 1
    assert len(set(map(len, prefixes))) == 2
