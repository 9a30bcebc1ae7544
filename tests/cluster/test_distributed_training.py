"""Tests of training on a two-worker cluster against local training on the same synthetic Parquet files."""

import os
import signal

import numpy as np
import polars as pl
import pytest

import rulewood
from rulewood.cluster.dataset import SampleMask
from rulewood.cluster.schema_inference import SchemaSampler
from rulewood.data.inference.column_options import ColumnOptions, build_column_specs
from rulewood.data.partitions import list_partitions
from rulewood.data.readers.parquet import ParquetTable
from rulewood.errors import RulewoodError

distributed = pytest.importorskip("distributed")

ROW_COUNT = 250_000


def generate_table(row_count):
    rng = np.random.default_rng(0)
    income, debt, age = rng.normal(50, 15, row_count), rng.random(row_count), rng.integers(18, 90, row_count)
    region = rng.choice(["north", "south", "east", "west"], row_count).astype(object)
    log_odds = (income < 40) * 1.5 + (region == "east") * (debt > 0.6) * 2 - age / 40
    outcome = np.where(rng.random(row_count) < 1 / (1 + np.exp(-log_odds)), "bad", "good")
    region[-7] = "island"
    frame = pl.DataFrame(
        {"customer": [f"c{row}" for row in range(row_count)], "income": income, "debt": debt, "age": age}
        | {
            "region": region.tolist(),
            "outcome": outcome,
            "flag": np.arange(row_count) == 1234,
            "fixed": np.ones(row_count),
        }
    )
    missing_fractions = {"income": 0.1, "region": 0.05, "outcome": 0.01}
    return frame.with_columns(
        *(
            pl.when(pl.Series(rng.random(row_count) > fraction)).then(pl.col(name))
            for name, fraction in missing_fractions.items()
        ),
        pl.when(pl.int_range(row_count) != row_count - 99).then(pl.col("age")),
    )


def write_partitions(directory, frame, boundaries):
    for index, (start, stop) in enumerate(zip([0, *boundaries], [*boundaries, frame.height], strict=True)):
        frame[start:stop].write_parquet(directory / f"part-{index}.parquet")
    return directory


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_partitions(
        tmp_path_factory.mktemp("parts"), generate_table(ROW_COUNT), [60_000, 60_001, 130_000, 200_000]
    )


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, memory_limit="2GB"
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def assert_models_equal(cluster_model, local_model):
    assert cluster_model.schema == local_model.schema
    assert cluster_model.background == local_model.background
    assert cluster_model.provenance == local_model.provenance
    if hasattr(local_model.body, "rules"):
        assert len(local_model.body.rules) > 4
        assert cluster_model.body == local_model.body
        return
    assert cluster_model.body.settings == local_model.body.settings
    assert cluster_model.body.class_counts.tolist() == local_model.body.class_counts.tolist()
    for actual, expected in zip(cluster_model.body.tables, local_model.body.tables, strict=True):
        assert (actual.cuts, actual.counts.tolist()) == (expected.cuts, expected.counts.tolist())


@pytest.mark.parametrize("algorithm", ["tree", "bayes"])
def test_cluster_training_matches_local_training(directory, client, algorithm):
    cluster_model = rulewood.train(directory, "outcome", algorithm, scheduler=client.scheduler.address)
    assert_models_equal(cluster_model, rulewood.train(directory, "outcome", algorithm))
    assert "island" in cluster_model.schema["region"].categories
    assert cluster_model.schema["age"].had_missing


def test_cluster_computes_derived_features_as_local_training_does(directory, client):
    derive = ["ratio = debt / income", 'is_east = region = "East"', "initial = substring(region, 1, 1)"]
    options = {"derive": derive, "ignore": ["debt", "region"]}
    cluster_model = rulewood.train(directory, "outcome", scheduler=client.scheduler.address, **options)
    local_model = rulewood.train(directory, "outcome", **options)
    assert_models_equal(cluster_model, local_model)
    assert cluster_model.derivation == local_model.derivation
    assert cluster_model.schema["initial"].categories == ("e", "i", "n", "s", "w")


@pytest.mark.parametrize("row_count", [3000, 110_000])
def test_cluster_matches_local_training_near_gather_threshold(tmp_path, client, row_count):
    directory = write_partitions(tmp_path, generate_table(row_count), [row_count // 2])
    cluster_model = rulewood.train(directory, "outcome", scheduler=client.scheduler.address)
    assert_models_equal(cluster_model, rulewood.train(directory, "outcome"))


def test_schema_sample_is_small_and_independent_of_partitioning(tmp_path, directory, client):
    small_partitions = write_partitions(tmp_path, generate_table(ROW_COUNT), range(9000, ROW_COUNT, 9000))
    sampler = SchemaSampler(
        build_column_specs(ParquetTable(directory), ColumnOptions()), "outcome", SampleMask(0, 0.01)
    )
    coarse_sample, fine_sample = (
        sampler.sample_partitions(client, list_partitions(source)).result()
        for source in (directory, small_partitions)
    )
    assert coarse_sample.frame.equals(fine_sample.frame)
    assert fine_sample.frame.height < 3000
    assert fine_sample.high_cardinality_columns == {"customer"}


def test_high_cardinality_feature_raises_instead_of_being_dropped(tmp_path, client):
    frame = generate_table(ROW_COUNT).with_columns(shop=pl.format("s{}", pl.int_range(ROW_COUNT) % 110_000))
    directory = write_partitions(tmp_path, frame, [ROW_COUNT // 2])
    assert "shop" in [
        feature.name for feature in rulewood.train(directory, "outcome", "bayes").schema.features
    ]
    with pytest.raises(RulewoodError, match="`ignore='shop'`"):
        rulewood.train(directory, "outcome", "bayes", scheduler=client.scheduler.address)


def test_training_range_covers_text_numbers_and_excludes_special_codes(tmp_path, client):
    frame = generate_table(ROW_COUNT).select("outcome", text=pl.col("debt").cast(pl.String), debt="debt")
    expected = (frame["debt"][1:].min(), frame["debt"][1:].max())
    frame[0, "debt"], frame[0, "text"] = -9, "-9"
    directory, special = write_partitions(tmp_path, frame.fill_null("good"), [9000]), ("debt=-9", "text=-9")
    model = rulewood.train(directory, "outcome", "bayes", special=special, scheduler=client.scheduler.address)
    assert [feature.training_range for feature in model.schema.features] == [expected, expected]


def test_training_range_of_ignored_policy_field_covers_all_partitions(tmp_path, client):
    frame = generate_table(ROW_COUNT).select("outcome", "debt", age=pl.int_range(pl.len())).fill_null("good")
    (policy := tmp_path / "policy.txt").write_text("FIELD age number\nIF age < 18 THEN decline")
    (directory := tmp_path / "partitions").mkdir()
    options = {
        "positive": "good",
        "ignore": "age",
        "policy": str(policy),
        "scheduler": client.scheduler.address,
    }
    model = rulewood.train(write_partitions(directory, frame, [9000]), "outcome", "bayes", **options)
    assert model.policy.fields[0].training_range == (0, ROW_COUNT - 1)


def test_numeric_target_is_rejected(directory, client):
    with pytest.raises(RulewoodError, match="must be classes, and 'age' is not"):
        rulewood.train(directory, "age", scheduler=client.scheduler.address)


def test_worker_crash_during_training_does_not_change_model(directory, client, monkeypatch):
    from rulewood.cluster.tree_growth import DistributedRows

    process_ids, build_histograms, rounds, killed_pids = (
        client.run(os.getpid),
        DistributedRows.build_histograms,
        [],
        [],
    )

    def kill_worker_in_fourth_round(distributed_rows, *arguments, **keywords):
        rounds.append(build_histograms(distributed_rows, *arguments, **keywords))
        if len(rounds) == 4:
            (worker_address, *_), *_ = distributed_rows._distributed_table.client.who_has(
                distributed_rows._layouts
            ).values()
            killed_pids.append(process_ids[worker_address])
            os.kill(killed_pids[0], signal.SIGKILL)
        return rounds[-1]

    monkeypatch.setattr(DistributedRows, "build_histograms", kill_worker_in_fourth_round)
    cluster_model = rulewood.train(directory, "outcome", holdout=0, scheduler=client.scheduler.address)
    assert len(rounds) > 8
    assert killed_pids[0] not in client.run(os.getpid).values()
    assert_models_equal(cluster_model, rulewood.train(directory, "outcome", holdout=0))


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        ({"algorithm": "cart"}, "cart"),
        ({"weight": "debt"}, "`weight"),
        ({"time": "age"}, "`time"),
        ({"group": "customer"}, "`group"),
        ({"fill": "median"}, "`fill"),
        ({"algorithm": "bayes", "gaussian": True}, "`gaussian"),
    ],
)
def test_unsupported_option_error_names_option(directory, options, option_name):
    with pytest.raises(RulewoodError, match=f"{option_name}.*`scheduler`|`scheduler`.*{option_name}"):
        rulewood.train(directory, "outcome", scheduler="local", **options)
