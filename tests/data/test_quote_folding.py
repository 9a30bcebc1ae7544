"""Typographic and ASCII quotes spell one category, except in a feature stored without `fold_quotes`."""

import polars as pl
import pytest

import rulewood
from rulewood.core.schema import Feature, FeatureKind
from rulewood.exchange.codec.schema import StoredFeature
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood.exchange.rule_file import from_rules, to_rules


def train_model(employers, **options):
    frame = pl.DataFrame({"employer": [*employers, "Acme", "Acme"] * 30})
    labels = pl.when(pl.col("employer") == "Acme").then(pl.lit("good")).otherwise(pl.lit("bad"))
    return rulewood.train(frame.with_columns(outcome=labels), "outcome", holdout=0, **options)


def test_training_merges_quote_styles_into_most_frequent_spelling():
    feature = train_model(["O’Neil", "O’Neil", "O'Neil"]).schema["employer"]
    assert (feature.categories, feature.spellings) == (("Acme", "O’Neil"), {"O’Neil": ("O'Neil",)})


@pytest.mark.parametrize("spellings", [("O'Neil", "O’Neil"), ("O’Neil", "O'Neil"), ('The "A"', "The “A”")])
def test_quote_style_absent_from_training_matches_after_storage(spellings):
    trained, scored = spellings
    feature = StoredFeature.from_feature(train_model([trained]).schema["employer"]).to_feature()
    assert feature.encode(scored) == feature.categories.index(trained)
    assert scored in feature.list_spellings(trained)


@pytest.mark.parametrize(
    ("export_model", "import_model"),
    [(to_rules, from_rules), (to_pmml, lambda text: from_pmml(text.encode()))],
)
def test_quote_folding_survives_export_and_import(export_model, import_model):
    imported = import_model(export_model(train_model(["O'Neil"])))
    model = getattr(imported, "model", imported)
    assert model.schema["employer"].encode("O’Neil") == 1


def test_policy_rule_matches_other_quote_style():
    policy = 'IF employer = "D\'Arcy" THEN decline\nCUTOFF probability 0.5'
    model = train_model(["Shell"], positive="bad").with_policy(policy)
    field = model.policy.fields[0]
    assert field.encode("D’Arcy") == field.categories.index("D'Arcy")


def test_declared_order_matches_other_quote_style():
    feature = train_model(["O’Neil"], ordered={"employer": ["O'Neil", "Acme"]}).schema["employer"]
    assert feature.encode("O’Neil") == 0


def test_keep_case_distinguishes_quote_styles():
    assert len(train_model(["O’Neil", "O'Neil"], keep_case="employer").schema["employer"].categories) == 3


def test_feature_stored_without_fold_quotes_keeps_its_codes():
    feature = StoredFeature(name="employer", kind=FeatureKind.CATEGORY, categories=("O'Neil",)).to_feature()
    assert feature.encode("O’Neil") == feature.unseen_code
    both_styles = Feature("employer", FeatureKind.CATEGORY, ("O'Neil", "O’Neil")).mark_quotes()
    assert [both_styles.encode(text) for text in both_styles.categories] == [0, 1]
