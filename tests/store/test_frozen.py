"""Compatibility with the files that each release stored, all from synthetic data.

Add a directory under `frozen/` for each new format, and never modify an existing one.
"""

import gzip
import json
import re
import shutil
import zipfile
from pathlib import Path

import polars as pl
import pytest

import rulewood
from rulewood.audit import safeguards
from rulewood.exchange.pmml import from_pmml, to_pmml
from rulewood.exchange.rule_file import from_rules, to_rules
from rulewood_service.decision_log.shipper import JournalShipper
from rulewood_store import Store
from rulewood_store.documents import from_document, to_document
from rulewood_store.operations.checks import check_version
from rulewood_store.operations.replay import DecisionReplay
from rulewood_store.registry.versions import SerializedVersion
from tests.store.samples import SAMPLES


@pytest.fixture(
    params=sorted((Path(__file__).parent / "frozen").iterdir()), ids=lambda directory: directory.name
)
def release(request):
    return request.param


@pytest.fixture
def frozen_store(release, tmp_path):
    (tmp_path / "store.db").write_bytes(gzip.decompress((release / "store.db.gz").read_bytes()))
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        yield store


@pytest.fixture
def supplement(release, tmp_path):
    """Open the release's second store: preprocessing, more regression models, and a challenger."""
    (tmp_path / "supplement.db").write_bytes(gzip.decompress((release / "supplement.db.gz").read_bytes()))
    with Store(f"sqlite:///{tmp_path}/supplement.db") as store:
        yield store


@pytest.fixture
def models(frozen_store, supplement):
    """Load every version of both stores, keyed by reference."""
    return {
        str(version): store.load(str(version))
        for store in (frozen_store, supplement)
        for version in store.versions()
    }


def test_check_names_missing_safeguards_without_failing(frozen_store, monkeypatch):
    results = [check_version(frozen_store, str(version)) for version in frozen_store.versions()]
    numeric_results = [
        result
        for result in results
        if any(feature.is_numeric for feature in result.model.body.get_input_features(result.model.schema))
    ]
    assert numeric_results
    monkeypatch.setattr(safeguards, "SAFEGUARDS", ())
    for result in numeric_results:
        (check,) = (check for check in result.audit.checks if check.name == "safeguards")
        assert (check.status, check.note) == ("warning", f"Renew {result.version}.")
        assert re.search("lacks the training range of .* train it again", check.findings[0].message)
        assert result.audit.passed == rulewood.check(result.model).passed


def test_import_with_data_renews_a_frozen_rule_set(models):
    model = next(
        model
        for model in models.values()
        if model.rule_set and model.schema.labels and any(feature.is_numeric for feature in model.inputs)
    )
    data = pl.DataFrame(
        {
            feature.name: [2.0, 5.0]
            if feature.is_numeric
            else [feature.categories[0], feature.categories[-1]]
            for feature in (*model.schema.features, model.schema.target)
        }
    )
    old_messages, new_messages = (
        " ".join(finding.message for finding in safeguards.find_missing_safeguards(candidate))
        for candidate in (model, from_rules(to_rules(model), data).model)
    )
    for description in "training range", "number notation":
        assert description in old_messages
        assert description not in new_messages


def test_attaching_the_policy_again_renews_frozen_reasons(models):
    model = next(model for model in models.values() if model.policy)
    old_messages, new_messages = (
        " ".join(finding.message for finding in safeguards.find_missing_safeguards(candidate))
        for candidate in (model, model.with_policy(model.policy.source))
    )
    assert re.search("value-specific reasons .* attach its policy again", old_messages)
    assert "value-specific reasons" not in new_messages


def read_exports(release, suffix):
    """Return the contents of the release's exported files that end in `suffix`, keyed by reference."""
    with zipfile.ZipFile(release / "exports.zip") as archive:
        return {
            name.removesuffix(suffix): archive.read(name)
            for name in archive.namelist()
            if name.endswith(suffix)
        }


def test_stored_models_give_recorded_answers(release, frozen_store):
    recorded = json.loads((release / "answers.json").read_text())
    assert {str(version) for version in frozen_store.versions()} == recorded["answers"].keys()
    for reference, answers in recorded["answers"].items():
        actual = frozen_store.load(reference).predict(pl.DataFrame(recorded["records"])).to_dicts()
        assert actual == [pytest.approx(answer) for answer in answers]
    assert frozen_store.version("credit").number == 1
    assert len(frozen_store.history("credit")) == 4


def test_journal_ships_and_all_logged_decisions_replay(release, frozen_store, tmp_path):
    initial_count = frozen_store.decisions.count("credit")
    shipper = JournalShipper(frozen_store, shutil.copytree(release / "journal", tmp_path / "journal"))
    shipper.ship_files()
    assert frozen_store.decisions.count("credit") == 2 * initial_count > 0
    assert not frozen_store.decisions.verify().errors
    summary = DecisionReplay(frozen_store, "credit").run()
    assert summary.reproduced_count == summary.decision_count > initial_count
    for name in {version.name for version in frozen_store.versions()}:
        summary = DecisionReplay(frozen_store, name).run()
        assert summary.reproduced_count == summary.decision_count > 0, name


def test_supplement_gives_recorded_answers(release, supplement):
    records = pl.DataFrame(json.loads((release / "answers.json").read_text())["records"])
    expected = json.loads((release / "supplement-answers.json").read_text())
    assert {str(version) for version in supplement.versions()} == expected.keys()
    for reference, answers in expected.items():
        actual = supplement.load(reference).predict(records).to_dicts()
        assert actual == [pytest.approx(answer) for answer in answers], reference


def test_supplement_keeps_aliases_and_history(supplement):
    assert supplement.get_traffic_fractions() == {"policy": 0.25}
    assert supplement.version("policy@2").aliases == ("challenger", "staging")
    assert [(change.alias, change.action, change.number) for change in supplement.history("policy")] == [
        ("live", "promote", 1),
        ("challenger", "challenge", 2),
        ("challenger", "end", 2),
        ("challenger", "challenge", 2),
        ("staging", "promote", 2),
    ]


def test_reserialized_versions_keep_their_digests(release, models):
    expected = json.loads((release / "digests.json").read_text())["versions"]
    assert {
        reference: SerializedVersion.from_model(model).version_row["digest"]
        for reference, model in models.items()
    } == expected


def test_samples_keep_their_digests(release):
    """Unlike a round trip, this detects two swapped keys. Append new samples, and never edit one."""
    expected = json.loads((release / "digests.json").read_text())["samples"]
    actual = [
        SerializedVersion.from_model(create_sample()).version_row["digest"]
        for create_sample in SAMPLES[: len(expected)]
    ]
    assert actual == expected


def test_json_exports_are_byte_identical_and_import(release, models):
    documents = read_exports(release, ".json")
    assert documents.keys() == models.keys()
    for reference, document in documents.items():
        assert to_document(models[reference]) == document, reference
        assert to_document(from_document(document)) == document, reference


def test_pmml_exports_import_with_the_same_answers(release, models):
    records = pl.DataFrame(json.loads((release / "answers.json").read_text())["records"])
    documents = read_exports(release, ".pmml")
    assert {models[reference].body.kind for reference in documents} == {"rules", "bayes"}
    for reference, frozen_document in documents.items():
        model = models[reference]
        # Reason codes are not exported.
        expected = model.predict(records).select(pl.exclude("^reason.*$"))
        for document in (frozen_document, to_pmml(model).encode()):
            imported = from_pmml(document)
            assert imported.policy == model.policy, reference
            actual = imported.predict(records).select(expected.columns).to_dicts()
            assert actual == [pytest.approx(answer) for answer in expected.to_dicts()], reference


def test_stored_versions_export_pmml_with_category_normalization(release, models):
    documents = [
        to_pmml(models[reference])
        for reference in read_exports(release, ".pmml")
        if not all(feature.is_numeric for feature in models[reference].input_features)
    ]
    assert documents
    assert all("<TransformationDictionary>" in document for document in documents)
