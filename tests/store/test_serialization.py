"""A published version loads bit for bit, and a modified version is rejected."""

import json
from datetime import datetime

import pytest
from sqlalchemy import Boolean, Column, DateTime, MetaData, String, Table, event, select

from rulewood_store import Store, TamperedError
from rulewood_store.database import tables
from rulewood_store.serialization import version_rows
from rulewood_store.serialization.predictors import MAPPINGS, rules
from tests.store.samples import (
    SAMPLES,
    create_bayes_model,
    create_flow,
    create_gaussian_model,
    create_mbr_model,
    create_network_model,
    create_policy_model,
    create_rule_list_model,
    create_simple_model,
    to_comparable,
)
from tests.support.databases import connect_autocommit

CONTENT_TABLES = [
    table for table in tables.metadata.sorted_tables if version_rows.find_content_table(table.name) is table
]


def test_every_model_kind_round_trips_exactly_with_same_digest_on_every_database(store):
    assert {create_sample().body.kind for create_sample in SAMPLES} == set(MAPPINGS)
    with Store("sqlite://") as memory_store:
        for create_sample in SAMPLES:
            version = store.publish(create_sample.__name__, create_sample())
            loaded = store.load(create_sample.__name__)
            assert to_comparable(loaded) == to_comparable(create_sample()), create_sample.__name__
            assert to_comparable(version.provenance) == to_comparable(create_sample().provenance)
            assert memory_store.publish("copy", loaded, inherit=False).digest == version.digest
    assert len({version.digest for version in store.versions()}) == len(SAMPLES)


def test_tampering_with_any_content_row_or_column_is_detected(store, store_url):
    samples = [
        create_rule_list_model,
        create_bayes_model,
        create_gaussian_model,
        create_mbr_model,
        create_network_model,
        create_policy_model,
        create_flow,
    ]
    for create_sample in samples:
        store.publish(create_sample.__name__, create_sample())
    with connect_autocommit(store_url) as connection:
        names = dict(
            connection.execute(select(tables.versions_table.c.id, tables.versions_table.c.name)).all()
        )
        for table in CONTENT_TABLES:
            row = dict(connection.execute(select(table).order_by(*table.primary_key)).mappings().first())
            name, last_key = names[row["version_id"]], list(table.primary_key)[-1].name
            row_filter = [column == row[column.name] for column in table.primary_key]
            extra_row = row | {last_key: 10**6}
            changes = [[], [extra_row], [row, extra_row]]
            changes += [
                [row | {column.name: get_modified_value(column, row[column.name])}]
                for column in table.c
                if not column.primary_key
            ]
            for replacement in [*changes, [row]]:
                connection.execute(table.delete().where(*row_filter))
                connection.execute(table.delete().where(table.c[last_key] == 10**6))
                for replacement_row in replacement:
                    connection.execute(table.insert(), replacement_row)
                if replacement != [row]:
                    with pytest.raises(TamperedError, match=f"{name}@1 "):
                        store.load(name)
            store.load(name)


def test_tampering_with_version_row_is_detected(store, store_url):
    store.publish("credit", create_simple_model())
    store.publish("credit", create_simple_model(40.0))
    is_second_version = tables.versions_table.c.number == 2
    with connect_autocommit(store_url) as connection:
        row = connection.execute(select(tables.versions_table).where(is_second_version)).mappings().one()
        for column in tables.versions_table.c:
            if column.name in ("id", "name", "number"):
                continue
            connection.execute(
                tables.versions_table.update()
                .where(is_second_version)
                .values({column: get_modified_value(column, row[column])})
            )
            for operation in (store.load, store.version, store.promote):
                with pytest.raises(TamperedError, match="credit@2 "):
                    operation("credit@2")
            assert [version.number for version in store.versions()] == [1, 2]
            connection.execute(
                tables.versions_table.update().where(is_second_version).values({column: row[column]})
            )
        connection.execute(tables.versions_table.update().where(is_second_version).values(number=7))
    with pytest.raises(TamperedError, match="credit@7 "):
        store.load("credit@7")


def get_modified_value(column, value):
    if isinstance(column.type, Boolean):
        return not value
    if isinstance(column.type, String):
        return f"{(value or '')[1:]} "
    if isinstance(column.type, DateTime):
        return datetime(2001, 1, 1)
    return 0 if value is None else value + 1


def test_wrong_value_type_in_sqlite_is_detected(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    with Store(url) as store, connect_autocommit(url) as connection:
        for number, change in enumerate(
            [
                "conditions SET high = 'x'",
                "rules SET text = x'00'",
                "versions SET created_at = 'x', algorithm = x'00'",
            ],
            1,
        ):
            store.publish("credit", create_simple_model())
            connection.exec_driver_sql(f"UPDATE rulewood_{change}")
            with pytest.raises(TamperedError, match=f"credit@{number} "):
                store.load(f"credit@{number}")
        assert len(store.versions()) == 3


def test_tampered_version_can_lose_but_not_gain_traffic(store, store_url):
    for threshold in (1.0, 2.0):
        store.publish("credit", create_simple_model(threshold), promote=True)
    with connect_autocommit(store_url) as connection:
        connection.exec_driver_sql("UPDATE rulewood_conditions SET high = 9 WHERE high = 2")
        assert store.rollback("credit").number == 1
        with pytest.raises(TamperedError, match="credit@2 "):
            store.promote("credit@2", force=True)
        store.publish("credit", create_simple_model(3.0), promote=True)
        connection.exec_driver_sql("UPDATE rulewood_conditions SET high = 9 WHERE high = 1")
        with pytest.raises(TamperedError, match="credit@1 "):
            store.rollback("credit", force=True)
    assert store.aliases() == {("credit", "live"): 3}


def test_loading_does_not_depend_on_rule_text_formatting(monkeypatch):
    with Store("sqlite://") as store:
        store.publish("credit", create_simple_model())
        monkeypatch.delattr(rules, "list_rules")
        assert store.load("credit").body == create_simple_model().body


def test_new_null_column_does_not_change_digest():
    table = Table("t", MetaData(), Column("old", String), Column("new", String))
    original_digest = version_rows.compute_digest({table: {"old": ["a", None]}})
    assert version_rows.compute_digest({table: {"old": ["a", None], "new": [None, None]}}) == original_digest
    assert version_rows.compute_digest({table: {"old": ["a", None], "new": [None, ""]}}) != original_digest
    assert version_rows.compute_digest({table: {"old": [None, None], "new": ["a", None]}}) != original_digest


def test_load_reads_consistent_snapshot(store, store_url):
    store.publish("credit", create_simple_model())
    if store_url.startswith("sqlite"):  # Without WAL, the reader blocks the writer.
        with connect_autocommit(store_url) as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")

    @event.listens_for(store._database.engine, "before_cursor_execute")
    def delete_conditions(connection, cursor, statement, *_):
        if "FROM rulewood_conditions" in statement:
            with connect_autocommit(store_url) as writer:
                writer.exec_driver_sql("DELETE FROM rulewood_conditions")

    assert store.load("credit").body == create_simple_model().body
    with pytest.raises(TamperedError):
        store.load("credit")


def test_rules_counts_and_references_are_queryable_in_sql(store, store_url):
    for name, model in [
        ("credit", create_simple_model()),
        ("credit", create_simple_model(40.0)),
        ("bayes", create_bayes_model()),
        ("mbr", create_mbr_model()),
    ]:
        store.publish(name, model)
    with connect_autocommit(store_url) as connection:
        listing_query = (
            "SELECT version, text, support, confidence, lift FROM rulewood_rule_listing WHERE is_live"
        )
        assert connection.exec_driver_sql(f"{listing_query} ORDER BY rule").all() == [
            (1, "IF age < 30 THEN outcome = bad", 0.4, 0.75, 1.875),
            (1, "IF always THEN outcome = good", 0.6, 50 / 60, pytest.approx(50 / 60 / 0.6)),
        ]
        bounds_query = "SELECT low, high FROM rulewood_conditions WHERE feature_name = 'age' ORDER BY high"
        assert connection.exec_driver_sql(bounds_query).all() == [(None, 30.0), (None, 40.0)]
        total = connection.exec_driver_sql(
            "SELECT SUM(training_rows) FROM rulewood_bayes_counts WHERE feature = 2"
        )
        assert total.scalar() == pytest.approx(create_bayes_model().body.tables[1].counts.sum())
        values_json = connection.exec_driver_sql(
            "SELECT cells FROM rulewood_mbr_references WHERE reference = 1"
        ).scalar()
        assert json.loads(values_json) == [0.0, None]
