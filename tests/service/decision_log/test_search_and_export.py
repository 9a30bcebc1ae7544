from datetime import UTC, datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from rulewood.audit.swap_analysis import compute_swaps
from rulewood.errors import DataError
from rulewood_store import NotFoundError
from rulewood_store.decision_log import pagination
from rulewood_store.operations.replay import DecisionReplay
from tests.service.decision_log.support import (
    APPLICANT,
    generate_applicants,
    on_sqlite,
    send_prediction,
    send_tensor_batch,
    start_service,
    train_lending_model,
)
from tests.service.support import OWNER, build_cutoff_model, wait_until


def test_logged_decisions_match_predict_for_every_call_type(store, journal, monkeypatch):
    monkeypatch.setattr(pagination, "_MAX_PAGE_ENTRIES", 7)
    table, ids = generate_applicants(400, seed=1), []
    with start_service(store, journal) as service:
        for batch in table.iter_slices(200):
            ids += [send_prediction(service, record).decision_id for record in batch[:50].to_dicts()]
            for tensor_batch in batch[50:52], batch[52:150]:
                batch_id = send_tensor_batch(service, tensor_batch)
                ids += [f"{batch_id}.{row}" for row in range(tensor_batch.height)]
            ids += [
                result.decision_id
                for result in service.predict_batch(service.resolve_route("credit"), batch[150:].to_dicts())
            ]

    frames = store.decisions.frames("credit")
    actual, expected = pl.concat(frames), train_lending_model().predict(table).cast({"prediction": pl.String})
    assert actual["decision_id"].to_list() == ids
    assert actual[frames.named("time")].is_sorted()
    assert_frame_equal(actual[table.columns], table, check_exact=True)
    assert_frame_equal(actual[:, -expected.width :], expected, check_exact=True)
    assert all(expected[name].count() for name in ("reason_2", "unseen", "limit"))
    assert store.decisions.count("credit") == 400
    assert [decision.id for decision in store.decisions.recent("credit", 160)] == ids[::-1][:160]

    for index in range(1, 400, 9):
        (decision,) = store.decisions.find(ids[index])
        answer = train_lending_model().predict_one(record := table.row(index, named=True))
        assert (decision.id, decision.record, decision.version) == (ids[index], record, 1)
        assert (decision.rules, decision.reasons) == (answer.rules, answer.reasons)
        assert vars(decision.outcome) == {name: getattr(answer, name) for name in vars(decision.outcome)}
    assert len(store.decisions.find(batch_id)) == 98
    for unknown_id in (f"{batch_id}.98", f"{ids[0]}.0", f"{'0' * 20}-1", "", "\0'%"):
        assert store.decisions.find(unknown_id) == []


def test_retried_request_is_counted_once(store, journal):
    store.publish("other", train_lending_model())
    with start_service(store, journal) as service:
        attempt_ids = [send_prediction(service, request_id="a\0'é").decision_id for _ in range(3)]
        other_model_id = send_prediction(service, request_id="a\0'é", model="other").decision_id
        anonymous_ids = [send_prediction(service).decision_id for _ in range(2)]
        batch_ids = [send_tensor_batch(service, generate_applicants(2), "b") for _ in range(2)]
    expected_ids = [attempt_ids[-1], *anonymous_ids, f"{batch_ids[1]}.0", f"{batch_ids[1]}.1"]
    assert pl.concat(store.decisions.frames("credit"))["decision_id"].to_list() == expected_ids
    assert [decision.id for decision in store.decisions.recent("credit")] == expected_ids[::-1]
    assert pl.concat(store.decisions.frames("credit", retries=True)).height == 9
    assert [decision.id for decision in store.decisions.find("a\0'é")] == [*attempt_ids, other_model_id]


@on_sqlite
def test_frames_use_one_schema_and_filter_by_version_and_time(store, journal):
    assert [frame.height for frame in store.decisions.frames("credit")] == [0]
    store.publish("credit", build_cutoff_model(30), inherit=False)
    with start_service(store, journal) as service:
        send_prediction(service)
        split_time = datetime.now(UTC)
        send_prediction(service, OWNER | {"unused": "12"}, model="credit@2")
        send_tensor_batch(service, pl.DataFrame([OWNER]), model="credit@2")
        send_prediction(service)
    log_table = pl.concat(store.decisions.frames("credit"))
    assert log_table.select("version", "unused", "decision").rows() == [
        (1, None, "decline"),
        (2, 12, None),
        (2, None, None),
        (1, None, "decline"),
    ]
    for filters, expected_versions in [
        ({"version": 2}, [2, 2]),
        ({"since": split_time}, [2, 2, 1]),
        ({"until": split_time}, [1]),
    ]:
        assert (
            pl.concat(store.decisions.frames("credit", **filters))["version"].to_list() == expected_versions
        )
    with pytest.raises(NotFoundError, match="credit"):
        store.decisions.frames("credt")


@on_sqlite
def test_fields_of_both_versions_are_logged_during_traffic_split(store, journal):
    store.publish("credit", narrow_model := build_cutoff_model(30), inherit=False)
    store.start_challenge("credit@2", 1, force=True)
    with start_service(store, journal) as service:
        send_prediction(service, APPLICANT | {"ssn": "1"})
        send_tensor_batch(service, pl.DataFrame([APPLICANT | {"debt": 0.1}]))
        send_prediction(service, OWNER)
        store.end_challenges("credit")
        service.registry.refresh_aliases()
        assert send_prediction(service, model="credit@2").answer.decision is None
        send_prediction(service)
    assert store.decisions.recent("credit")[-1].record == APPLICANT
    frames = store.decisions.frames("credit").require_model_inputs(train_lending_model(), narrow_model)
    assert pl.concat(frames).select("version", "debt").rows() == [(2, 0.9), (2, 0.1), (1, 0.9)]
    assert frames.skipped_versions == {2}
    assert DecisionReplay(store, "credit", "credit@1").run().unscored_count == 2
    assert DecisionReplay(store, "credit").run().reproduced_count == 5


@on_sqlite
def test_shadow_inputs_are_logged_for_swap_analysis(store, journal):
    store.publish("credit", narrow_model := build_cutoff_model(30), inherit=False, promote=True, force=True)

    def compute_logged_swaps():
        return compute_swaps(
            narrow_model,
            train_lending_model(),
            store.decisions.frames("credit").require_model_inputs(narrow_model, train_lending_model()),
        )

    with start_service(store, journal) as service:
        send_prediction(service)
    with pytest.raises(DataError, match=r"No decision .*debt"):
        compute_logged_swaps()
    store.start_challenge("credit@1", None, force=True)
    with start_service(store, journal) as service:
        send_prediction(service)
    assert compute_logged_swaps().row_count == 1


@on_sqlite
def test_open_reader_does_not_block_shipping(store, journal):
    with start_service(store, journal) as service:
        for _ in range(200):
            send_prediction(service)
        wait_until(lambda: store.decisions.count("credit") == 200)
        frames = store.decisions.frames("credit")
        first_frame = next(frames)
        send_prediction(service)
        wait_until(lambda: store.decisions.count("credit") == 201)
    assert first_frame.height < pl.concat([first_frame, *frames]).height == 200


def test_shadow_disagreement_is_attached_to_decision(store, journal):
    store.publish("credit", train_lending_model(55))
    store.start_challenge("credit@2", None)
    with start_service(store, journal) as service:
        send_prediction(service)
        decision_id = send_prediction(service, APPLICANT | {"age": 45.0, "home": "own"}).decision_id
        wait_until(lambda: any(decision.disagreements for decision in store.decisions.find(decision_id)))
    latest, earlier = store.decisions.recent("credit")
    (disagreement,) = latest.disagreements
    assert (latest.outcome.decision, disagreement.version, disagreement.outcome.decision) == (
        "approve",
        2,
        "decline",
    )
    assert not earlier.disagreements
    assert store.decisions.count("credit") == pl.concat(store.decisions.frames("credit")).height == 2
