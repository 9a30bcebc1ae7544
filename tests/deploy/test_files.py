import os
import re
import subprocess
import tomllib
from importlib.metadata import requires

import kubernetes_validate
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.stack import (
    DEPLOY,
    PATH,
    ROOT,
    load_alerts,
    load_compose_config,
    load_dashboard,
    load_manifests,
    load_replicas,
    run_tool,
)

# For each alert: its input series as (name, healthy values, faulty values), with one sample per minute,
# and the expected labels when it fires.
ALERT_CASES = {
    "RulewoodDown": ([('up{job="rulewood"}', "1x40", "0x40")], {"job": "rulewood"}),
    "RulewoodCallsFailing": (
        [
            ('rulewood_calls_total{status="OK"}', "0+1000x40", "0+1000x40"),
            ('rulewood_calls_total{status="INVALID_ARGUMENT"}', "0+500x40", "0x40"),
            ('rulewood_calls_total{status="UNAVAILABLE"}', "0+5x40", "0+20x40"),
        ],
        {},
    ),
    "RulewoodSlow": (
        [
            ('rulewood_call_seconds_bucket{method="Predict",le="0.05"}', "0+995x40", "0+980x40"),
            ('rulewood_call_seconds_bucket{method="Predict",le="0.1"}', "0+1000x40", "0+1000x40"),
            ('rulewood_call_seconds_bucket{method="Predict",le="+Inf"}', "0+1000x40", "0+1000x40"),
        ],
        {},
    ),
    "RulewoodWorkersDying": ([("rulewood_worker_restarts_total", "0x30 1x10", "0+1x40")], {}),
    "RulewoodStoreDown": ([("rulewood_store_up", "1x39 0", "0x40")], {}),
    "RulewoodJournalUnwritable": ([("rulewood_journal_failures_total", "3x40", "0x39 1")], {}),
    "RulewoodJournalDamaged": ([("rulewood_journal_damaged_files", "1x30 0x10", "0x39 1")], {}),
    "RulewoodDecisionsNotShipped": ([("rulewood_shipping_failures_total", "0x38 9 9", "0+120x40")], {}),
    "RulewoodVersionNotLoading": ([("rulewood_reload_failures_total", "2x40", "0+1x40")], {}),
    "RulewoodReplicasDisagree": (
        [
            ('rulewood_serving_version{model="m",instance="a"}', "2x40", "2x40"),
            ('rulewood_serving_version{model="m",instance="b"}', "2x40", "1x40"),
        ],
        {"model": "m"},
    ),
    "RulewoodUnseenCategories": (
        [
            ('rulewood_predictions_total{model="m"}', "0+100x40", "0+100x40"),
            ('rulewood_unseen_values_total{model="m",feature="f"}', "0+4x40", "0+6x40"),
        ],
        {"model": "m", "feature": "f"},
    ),
    "RulewoodOutOfRangeValues": (
        [
            ('rulewood_predictions_total{model="m"}', "0+100x40", "0+100x40"),
            ('rulewood_out_of_range_values_total{model="m",feature="f"}', "0+4x40", "0+6x40"),
        ],
        {"model": "m", "feature": "f"},
    ),
    "RulewoodFeatureDrift": (
        [
            ('rulewood_feature_psi{model="m",version="1",feature="f"}', "0.2x40", "0.3x40"),
            ('rulewood_drift_records{model="m",version="1"}', "500x40", "500x40"),
            ('rulewood_feature_psi{model="m",version="2",feature="f"}', "3x40", "3x40"),
            ('rulewood_drift_records{model="m",version="2"}', "20x40", "20x40"),
        ],
        {"model": "m", "version": "1", "feature": "f"},
    ),
    "RulewoodScoreDrift": (
        [
            ('rulewood_score_psi{model="m",version="1"}', "0.3x40", "0.3x40"),
            ('rulewood_drift_records{model="m",version="1"}', "499x40", "500x40"),
        ],
        {"model": "m", "version": "1"},
    ),
}


def test_each_alert_fires_only_on_faulty_series(tmp_path):
    cases = []
    for name, rule in load_alerts().items():
        input_series, labels = ALERT_CASES[name]
        firing_alert = {"exp_labels": labels | rule["labels"], "exp_annotations": rule["annotations"]}
        cases += [
            {
                "input_series": [
                    {"series": series[0], "values": series[values_index]} for series in input_series
                ],
                "interval": "1m",
                "alert_rule_test": [{"eval_time": "40m", "alertname": name, "exp_alerts": expected}],
            }
            for values_index, expected in ((1, []), (2, [firing_alert]))
        ]
    suite = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": cases}
    (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite))
    run_tool("promtool", "test", "rules", tmp_path / "suite.yml")


def test_dockerfile_passes_hadolint_and_runs_as_non_root():
    run_tool("hadolint", ROOT / "Dockerfile")
    user_id = load_replicas()["template"]["spec"]["securityContext"]["runAsUser"]
    assert (
        re.findall(r"^USER (\d+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE) == [str(user_id)] != ["0"]
    )


def test_entrypoint_copies_kernels_to_numba_cache(tmp_path):
    (tmp_path / "built").mkdir()
    (tmp_path / "built/kernel.nbi").write_text("compiled")
    directories = {"RULEWOOD_KERNELS": tmp_path / "built", "NUMBA_CACHE_DIR": tmp_path / "scratch/kernels"}
    assert "warm" in run_tool(
        DEPLOY / "entrypoint.sh", "--help", env=os.environ | directories | {"PATH": PATH}
    )
    assert (tmp_path / "scratch/kernels/kernel.nbi").read_text() == "compiled"


def test_compose_publishes_on_loopback_and_contains_no_secrets():
    services = load_compose_config()["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {"127.0.0.1"}
    for service in services:
        secret_paths = {f"/run/secrets/{secret['source']}" for secret in service["secrets"]}
        for name, value in service.get("environment", {}).items():
            assert value in secret_paths or not re.search("PASSWORD|TOKEN|STORE", name)
        assert all(
            os.path.lexists(volume["source"]) for volume in service["volumes"] if volume["type"] == "bind"
        )


def test_secrets_are_unique_private_and_never_overwritten(tmp_path):
    directory = tmp_path / "secrets"
    run_tool(DEPLOY / "make-secrets.sh", directory)
    secrets = {path.name: path.read_text() for path in directory.iterdir()}
    assert load_compose_config()["secrets"].keys() <= secrets.keys()
    assert len(set(secrets.values())) == len(secrets)
    assert directory.stat().st_mode & 0o777 == 0o700
    assert subprocess.run([DEPLOY / "make-secrets.sh", directory], capture_output=True).returncode == 1
    assert secrets == {path.name: path.read_text() for path in directory.iterdir()}


def test_manifests_match_kubernetes_schema():
    for manifest in load_manifests():
        kubernetes_validate.validate(manifest, "1.32", strict=True)


def test_journal_is_on_persistent_volume():
    mount_path = re.search(r"RULEWOOD_JOURNAL=(\S+)/journal", (ROOT / "Dockerfile").read_text())[1]
    spec = load_replicas()
    mounts = {
        mount["mountPath"]: mount["name"]
        for mount in spec["template"]["spec"]["containers"][0]["volumeMounts"]
    }
    assert mounts[mount_path] == spec["volumeClaimTemplates"][0]["metadata"]["name"]
    assert set(spec["persistentVolumeClaimRetentionPolicy"].values()) == {"Retain"}
    assert [volume["target"] for volume in load_compose_config()["services"]["rulewood"]["volumes"]] == [
        mount_path
    ]


def test_dashboard_uses_provisioned_datasource():
    provisioning = yaml.safe_load((DEPLOY / "grafana/provisioning/datasources/prometheus.yml").read_text())
    datasource_uids = {panel["datasource"]["uid"] for panel in load_dashboard()["panels"]}
    assert datasource_uids == {provisioning["datasources"][0]["uid"]}


def test_every_image_dependency_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    pending = list(map(Requirement, project["dependencies"] + extras["postgres"] + extras["mysql"]))
    required_names = set()
    while pending:
        requirement = pending.pop()
        required_names.add(canonicalize_name(requirement.name))
        pending += [
            dependency
            for dependency in map(Requirement, requires(requirement.name) or ())
            if not dependency.marker
            or any(dependency.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras))
        ]
    pinned_names = re.findall(r"^(\S+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert required_names - set(map(canonicalize_name, pinned_names)) == set()
