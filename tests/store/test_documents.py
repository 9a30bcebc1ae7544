import json
from dataclasses import replace

import pytest

from rulewood.core.learner import ALGORITHMS
from rulewood.errors import ModelError
from rulewood.exchange.rule_file import from_rules
from rulewood.explain.background import MarginalDistribution
from rulewood_store import Store
from rulewood_store.documents import from_document, to_document
from tests.exchange.loans import POLICY, train_model


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *((algorithm, {}) for algorithm in ALGORITHMS),
        ("bayes", {"fill": ("income=median",), "rescale": "z-score"}),
    ],
)
def test_json_round_trip_between_stores_preserves_digest(algorithm, options, tmp_path):
    model = train_model(algorithm, positive="bad", **options).with_policy(POLICY)
    with Store(f"sqlite:///{tmp_path}/a.db") as source, Store(f"sqlite:///{tmp_path}/b.db") as destination:
        digest = source.publish("credit", model).digest
        assert (
            destination.publish("moved", from_document(to_document(source.load("credit")))).digest == digest
        )


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("rule_id", "one", r"rulewood_rules.rule_id\[0\]"),
        ("rule_id", 99, "changed after"),
        ("extra", 1, "'extra'"),
    ],
)
def test_modified_document_error_names_location(column, value, message):
    document = json.loads(to_document(train_model("tree", positive="bad")))
    document["tables"]["rulewood_rules"].setdefault(column, [0])[0] = value
    with pytest.raises(ModelError, match=message):
        from_document(json.dumps(document).encode())


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b'{"format": 1}', b'{"head":' * 100_000, b'{"\xff": 1}']
)
def test_malformed_document_is_rejected(content):
    with pytest.raises(ModelError, match="not a Rulewood model"):
        from_document(content)


def test_inconsistent_model_with_valid_digest_is_rejected():
    tree, mbr = train_model("tree", positive="bad").with_policy(POLICY), train_model("mbr", positive="bad")
    marginals = {**tree.background.marginals, "home": MarginalDistribution((1e6,), (1.0,))}
    invalid_models = {
        "background of 'home'": replace(tree, background=replace(tree.background, marginals=marginals)),
        "not those of its text": replace(tree, policy=replace(tree.policy, bands=tree.policy.bands[:1])),
        "values of 'home'": replace(mbr, body=replace(mbr.body, values=mbr.body.values + 1e6)),
    }
    for message, model in invalid_models.items():
        with pytest.raises(ModelError, match=message):
            from_document(to_document(model))


def test_handwritten_scorecard_round_trip_preserves_digest(tmp_path):
    model = from_rules(
        "TARGET risk category {bad, good}\nIF always THEN 600 points\nIF age < 30 THEN -9 points"
    ).model
    with Store(f"sqlite:///{tmp_path}/a.db") as store:
        digest = store.publish("credit", model).digest
        assert store.publish("moved", from_document(to_document(store.load("credit")))).digest == digest
