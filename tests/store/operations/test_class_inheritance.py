"""Retraining after a favorable class, a change of class, or special codes for every column."""

import pytest

from rulewood.errors import ModelError


def test_favorable_class_and_global_special_codes_are_inherited(train_credit, loans):
    expected = train_credit(positive=None, favorable="no", cutoff=0.8, special="-9,-8", max_rules=4).model
    model = train_credit(positive=None, max_rules=4).model
    assert model.schema.favorable == "no"
    assert {*model.schema["amount"].special_codes} == {*model.schema["age"].special_codes} == {-9, -8}
    assert model.predict(loans).equals(expected.predict(loans))


def test_probability_cut_off_is_not_inherited_by_another_class(store, train_credit, loans):
    expected = train_credit(cutoff=0.2, max_rules=4).model.predict(loans)["decision"]
    with pytest.raises(ModelError, match="cut-off is on p_yes, but this model would apply it to p_no"):
        train_credit(positive=None, favorable="no", max_rules=4)
    assert len(store.versions("credit")) == 1
    model = train_credit(positive=None, favorable="no", cutoff=0.8, max_rules=4).model
    assert model.predict(loans)["decision"].equals(expected)


def test_costs_are_inherited_by_another_class(train_credit, loans):
    expected = train_credit(costs=("4", "1"), max_rules=4).model.predict(loans)["decision"]
    model = train_credit(positive=None, favorable="no", max_rules=4).model
    assert model.predict(loans)["decision"].equals(expected)
