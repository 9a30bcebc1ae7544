import pytest

from rulewood_store import IncompatibleError
from tests.service.support import OWNER, build_cutoff_model, get_metric_values, wait_until
from tests.store.samples import create_simple_model


def get_routed_versions(client, keys, model="credit"):
    return [client.predict(model, OWNER, routing_key=str(key)).version for key in keys]


def test_routing_is_sticky_and_monotonic_in_traffic_fraction(store, client):
    store.publish("credit", build_cutoff_model(40))
    store.start_challenge("credit@2", 0.2)
    wait_until(lambda: 2 in get_routed_versions(client, range(30)))
    initial_versions = get_routed_versions(client, range(400))
    assert initial_versions == get_routed_versions(client, range(400))
    assert 50 < initial_versions.count(2) < 110
    assert set(get_routed_versions(client, range(30), "credit@1")) == {1}

    store.start_challenge("credit@2", 0.6)
    wait_until(lambda: get_routed_versions(client, range(30)) != initial_versions[:30])
    assert all(
        after >= before
        for before, after in zip(initial_versions, get_routed_versions(client, range(400)), strict=True)
    )
    store.end_challenges("credit")
    wait_until(lambda: set(get_routed_versions(client, range(30))) == {1})
    assert [change.action for change in store.history("credit")] == [
        "promote",
        "challenge",
        "challenge",
        "end",
    ]


def test_shadow_never_responds_and_disagreements_are_counted(store, server, client):
    store.publish("credit", build_cutoff_model(40))
    store.start_challenge("credit@2", None)
    wait_until(lambda: get_metric_values(server, "serving_version", alias="shadow") == [2])
    answers = client.predict_batch("credit", [OWNER | {"age": age} for age in (20, 35, 36, 50)])
    assert {answer.version for answer in answers} == {1}
    for outcome in ("agreed", "disagreed"):
        wait_until(
            lambda outcome=outcome: get_metric_values(server, "shadow_records_total", outcome=outcome) == [2]
        )


def test_challenger_with_incompatible_signature_is_rejected(store):
    store.publish("credit", create_simple_model(labels=("x", "y")))
    with pytest.raises(IncompatibleError, match="callers of credit@live"):
        store.start_challenge("credit@2", 0.1)
