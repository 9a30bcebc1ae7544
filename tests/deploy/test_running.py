"""Run the containers' commands with generated secrets, against real PostgreSQL and Prometheus servers."""

import json
import re
import ssl
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import trustme

from rulewood.core.learner import ALGORITHMS
from rulewood.synthetic import loan_applications
from rulewood_service import Client
from rulewood_service.errors import UnauthenticatedError
from rulewood_service.observability.metrics import RELOAD_FAILURES
from tests.deploy.stack import (
    DEPLOY,
    load_alerts,
    load_compose_config,
    load_dashboard,
    load_replicas,
    localize_container_paths,
    run_tool,
)
from tests.service.process import run_server
from tests.service.support import fetch_http, require_tool, wait_until
from tests.support.commands import Shell
from tests.support.databases import find_free_port

APPLICANTS = loan_applications(50, seed=1).to_dicts()


@pytest.fixture(scope="module")
def stack(postgres, tmp_path_factory):
    """Run the training job twice on a new store, and make version 2 the shadow."""
    directory = tmp_path_factory.mktemp("stack")
    secrets, url, services = (
        directory / "secrets",
        postgres.create_database(),
        load_compose_config()["services"],
    )
    run_tool(DEPLOY / "make-secrets.sh", secrets)
    (secrets / "store-url").write_text(url)

    def localize_arguments(arguments):
        return [localize_container_paths(argument, secrets) for argument in arguments]

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("RULEWOOD_STORE", raising=False)
        for name, value in services["train"]["environment"].items():
            monkeypatch.setenv(name, localize_container_paths(value, secrets))
        shell = Shell(directory)
        shell.run_command(*localize_arguments(services["train"]["command"]))
        shell.run_command(*localize_arguments(services["train"]["command"]), "--algorithm", "scorecard")
        shell.run_command("challenge", "credit@2", "--shadow", "--force")
    return SimpleNamespace(
        directory=directory,
        secrets=secrets,
        compose_command=services["rulewood"]["command"],
        run_server=lambda command: run_server(
            url, directory, *localize_arguments(command[1:]), "--journal", directory / "journal"
        ),
    )


@contextmanager
def run_prometheus(stack, target):
    """Run Prometheus with `target` as its scrape target, and yield a function that queries its HTTP API."""
    config_path, address = stack.directory / "prometheus.yml", f"127.0.0.1:{find_free_port()}"
    text = localize_container_paths((DEPLOY / "prometheus/prometheus.yml").read_text(), stack.secrets)
    text = text.replace("rulewood:8080", target).replace("alerts.yml", f"{DEPLOY}/prometheus/alerts.yml")
    config_path.write_text(text.replace("15s", "1s"))
    run_tool("promtool", "check", "config", config_path)

    def query_api(path, **parameters):
        status, body = fetch_http(address, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    command = [require_tool("prometheus"), f"--config.file={config_path}", f"--web.listen-address={address}"]
    log_path = stack.directory / "prometheus.log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            [*command, f"--storage.tsdb.path={stack.directory}/series"], stderr=log_file
        ) as process,
    ):
        try:
            wait_until(lambda: "Server is ready" in log_path.read_text(), 60)
            yield query_api
        finally:
            process.terminate()


def test_prometheus_evaluates_every_alert_and_dashboard_query(stack):
    panel_queries = [
        target["expr"].replace("$__rate_interval", "1m").replace("$model", ".*")
        for panel in load_dashboard()["panels"]
        for target in panel["targets"]
    ]
    with (
        stack.run_server(stack.compose_command) as server,
        Client(server.address, token=(stack.secrets / "caller-token").read_text()) as client,
        run_prometheus(stack, server.http_address) as query_api,
    ):
        with Client(server.address) as anonymous_client, pytest.raises(UnauthenticatedError):
            anonymous_client.predict("credit", APPLICANTS[0])

        def has_data(query):
            return any(series["value"][1] != "NaN" for series in query_api("query", query=query)["result"])

        def send_traffic_and_check_scrapes():
            for overrides in (
                {},
                {"income": None, "amount": None},
                {"housing": "boat", "purpose": "boat"},
                {"income": 10**9, "amount": 10**9},
            ):
                client.predict("credit", APPLICANTS[0] | overrides)
            return has_data("sum_over_time(up[1m]) >= 4")

        wait_until(send_traffic_and_check_scrapes, 60)
        wait_until(lambda: has_data("rulewood_score_psi"), 60)  # Drift is computed between scrapes.
        assert [query for query in panel_queries if not has_data(query)] == []

        rules = [rule for group in query_api("rules")["groups"] for rule in group["rules"]]
        assert {rule["name"]: rule["health"] for rule in rules} == dict.fromkeys(load_alerts(), "ok")
        assert [rule["name"] for rule in rules if rule["state"] == "firing"] == []

        # Prometheus accepts a query on a nonexistent metric, so an alert with a wrong name never fires.
        queries = " ".join([json.dumps(load_dashboard()), *(rule["expr"] for rule in load_alerts().values())])
        failure_only_metric = f"rulewood_{RELOAD_FAILURES.name}_total"
        metric_names = {*query_api("label/__name__/values"), failure_only_metric}
        assert set(re.findall(r"rulewood_\w+", queries)) - metric_names == set()
        for selector in re.findall(r'\w+\{\w+="\w+"\}', queries):
            assert has_data(selector), selector


def test_pod_command_passes_probes_and_exits_cleanly(stack):
    container = load_replicas()["template"]["spec"]["containers"][0]
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(stack.secrets / "tls.crt")
    certificate.private_key_pem.write_to_path(stack.secrets / "tls.key")
    with stack.run_server(container["args"]) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert container[probe]["httpGet"]["scheme"] == "HTTPS"
            with closing(HTTPSConnection(server.http_address, context=context, timeout=10)) as connection:
                connection.request("GET", container[probe]["httpGet"]["path"])
                assert connection.getresponse().status == 200
    assert server.process.returncode == 0


def test_warm_runs_every_algorithm_and_a_flow_and_creates_no_files(shell):
    assert re.findall(r"(\w+) is ready", shell.run_command("warm").stderr) == [*ALGORITHMS, "flow", "service"]
    assert list(shell.directory.iterdir()) == []
