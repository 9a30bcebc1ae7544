"""Model names, aliases, promotion, rollback and alias history."""

from datetime import UTC, datetime

import pytest

from rulewood_store import IncompatibleError, NotFoundError, Reference, Store, StoreError
from tests.store.samples import create_simple_model
from tests.support.databases import connect_autocommit


def test_only_first_version_is_promoted_automatically(store, monkeypatch):
    monkeypatch.setenv("RULEWOOD_USER", "Zoë 😀")
    start = datetime.now(UTC)
    first, second = (
        store.publish("credit", create_simple_model(1.0)),
        store.publish("credit", create_simple_model(2.0)),
    )
    assert (first.number, first.aliases, second.number, second.aliases) == (1, ("live",), 2, ())
    assert (second.algorithm, second.size, second.created_by) == ("tree", "2 rules", "Zoë 😀")
    assert start <= first.created_at <= second.created_at <= datetime.now(UTC)
    assert store.versions() == store.versions("credit") == [first, second]
    assert store.version("credit") == store.version("credit@live") == store.version("credit@1") == first

    change = store.promote("credit@2", alias="trial", reason="O'Neil\0 asked")
    assert (change.previous, change.number, change.moved_by, change.reason) == (
        None,
        2,
        "Zoë 😀",
        "O'Neil\0 asked",
    )
    assert store.history("credit")[1:] == [change]
    assert store.aliases() == {("credit", "live"): 1, ("credit", "trial"): 2}
    assert store.load("credit").body == create_simple_model(1.0).body
    assert store.load("credit@trial").body == create_simple_model(2.0).body
    store.promote("credit@trial")
    assert store.version("credit").aliases == ("live", "trial")


def test_rollback_reverts_promotions_in_reverse_order(store):
    for _ in range(4):
        store.publish("credit", create_simple_model())
    for reference in ("credit@2", "credit@3", "credit@3"):
        store.promote(reference)
    store.promote("credit@4", alias="trial")
    assert store.rollback("credit").number == 2
    store.promote("credit@4")
    assert [store.rollback("credit").number for _ in range(2)] == [2, 1]
    for alias in ("live", "trial"):
        with pytest.raises(StoreError, match="no earlier version"):
            store.rollback("credit", alias=alias)
    last_change = store.history("credit")[-1]
    assert (last_change.action, last_change.previous, last_change.number) == ("rollback", 2, 1)


def test_breaking_alias_change_requires_force(store):
    for name, model, message in [
        ("field", create_simple_model(features=("age", "income")), "also needs 'income'"),
        ("type", create_simple_model(is_categorical=True), "'age' changes from a number to a category"),
        ("label", create_simple_model(labels=("bad", "Good")), "from 'bad', 'good' to 'bad', 'Good'"),
    ]:
        store.publish(name, create_simple_model())
        with pytest.raises(IncompatibleError, match=f"{name}@2 is stored, but not promoted.*{message}"):
            store.publish(name, model, promote=True)
        with pytest.raises(IncompatibleError, match=f"{message}.*`force=True`"):
            store.promote(f"{name}@2")
        assert (store.version(name).number, len(store.history(name))) == (1, 1)
        assert store.promote(f"{name}@2", force=True).forced
    assert not store.rollback("field").forced  # Requiring fewer fields is backward compatible.
    with pytest.raises(IncompatibleError):
        store.rollback("type")
    assert store.rollback("type", force=True).number == 1
    assert store.publish("label", create_simple_model(), promote=True, force=True).aliases == ("live",)


def test_model_names_are_case_and_accent_sensitive(store):
    names = ["credit", "Credit", "crédit", "信用", "𠀀", "𠀁", "ऋण_जोखिम", "x" * 128]
    assert [store.publish(name, create_simple_model()).number for name in names] == [1] * len(names)
    assert [version.name for version in store.versions()] == sorted(names)


def test_not_found_error_suggests_closest_match(store):
    assert (store.versions(), store.aliases()) == ([], {})
    with pytest.raises(NotFoundError, match="is empty"):
        store.load("credit")
    store.publish("credit", create_simple_model())
    for operation in (
        store.load,
        store.version,
        store.versions,
        store.promote,
        store.rollback,
        store.history,
    ):
        with pytest.raises(NotFoundError, match=r"no model 'credt'\. Did you mean 'credit'"):
            operation("credt")
    for reference, message in [
        ("credit@2", "latest is credit@1"),
        ("credit@" + "9" * 30, "latest is credit@1"),
        ("credit@LIVE", "Did you mean 'live'"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            store.load(reference)


def test_deleted_version_number_is_not_reused(store, store_url):
    store.publish("credit", create_simple_model())
    store.publish("credit", create_simple_model())
    with connect_autocommit(store_url) as connection:
        connection.exec_driver_sql("DELETE FROM rulewood_versions WHERE number = 2")
    assert store.publish("credit", create_simple_model(5.0)).number == 3
    assert store.load("credit@3").body == create_simple_model(5.0).body


def test_reference_parses_alias_and_version_number():
    assert Reference.parse("credit") == Reference.parse("credit@live") == Reference("credit", "live")
    assert Reference.parse("a.b-c@3") == Reference("a.b-c", 3)


@pytest.mark.parametrize(
    "text", ["", "a b", "a ", "a@", "@1", "a@b@c", "a/b", "..", "-a", "a\0", "a\n", "x" * 129]
)
def test_invalid_names_are_rejected(text):
    with Store("sqlite://") as store:
        with pytest.raises(StoreError, match="cannot be the name of a model"):
            store.publish(text, create_simple_model())
        with pytest.raises(NotFoundError, match="does not name a model"):
            store.load(text)
        for alias in (text, "12"):
            with pytest.raises(StoreError, match="cannot be the name of an alias"):
                store.promote("credit", alias=alias)
