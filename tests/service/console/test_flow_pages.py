import re
from types import SimpleNamespace

import pytest

import rulewood
from rulewood_service.console.report import audit_report
from rulewood_service.runtime.drift_monitor import compute_drift_metrics
from rulewood_service.security.access import SecuritySettings
from rulewood_store import Store
from rulewood_store.monitoring import monitor
from tests.service.console.test_console import MARKUP, fetch_page, run_console
from tests.support.audited_flows import APPLICATIONS, STRATEGY, publish_strategy, train_models
from tests.support.logged import log_decisions

ROWS = APPLICATIONS.head(600)
OUTPUTS_ONLY = f"""FLOW
FIELD income number
TABLE size collect
| income || label |
| > 100  || "{MARKUP}" |
| > 1000 || "large" |
OUTPUT size, half = income / 2
"""
ELSE_POLICY = (
    "LET ratio = amount / income\nIF p_yes > 0.3 THEN decline\nIF ratio > 2 THEN refer\nELSE approve"
)
NAMES = ["strategy", "outputs", "policy", "derived", "nested"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(f"sqlite:///{tmp_path_factory.mktemp('flow_pages')}/rulewood.db") as store:
        for limit in "0.4", "0.43":
            publish_strategy(store, STRATEGY.replace("0.43", limit).replace("Under the", MARKUP))
            publish_strategy(store, OUTPUTS_ONLY.replace("/ 2", f"* {limit}"), "outputs")
            publish_strategy(
                store, f"FLOW\nMODEL s = strategy\nIF s.pd > {limit} THEN refer\nELSE approve", "nested"
            )
            policy_model = train_models()["thin_file@1"].with_policy(ELSE_POLICY.replace("0.3", limit))
            store.publish("policy", policy_model, promote=True, force=True)
            data = APPLICATIONS.select("amount", "income", "default")
            model = rulewood.train(data, "default", positive="yes", derive=[f"r = {limit} * amount / income"])
            store.publish("derived", model, promote=True, force=True)
        for name in NAMES:
            log_decisions(store, name, ROWS, requests=name)
        yield store


@pytest.fixture(scope="module")
def address(store):
    with run_console(store, SecuritySettings()) as address:
        yield address


def fetch_text(address, path, token_name=None, form=None):
    response = fetch_page(address, path, token_name, form)
    assert response.status == 200, response.text[-500:]
    assert MARKUP not in response.page
    return response.text


def build_form(model):
    record = ROWS.row(1, named=True)
    return {index: str(record[feature.name]).lower() for index, feature in enumerate(model.inputs)}


@pytest.mark.parametrize("name", NAMES)
def test_every_page_renders(store, address, name):
    for path in "/", f"/models/{name}", f"/models/{name}/overview", f"/models/{name}/check":
        assert name in fetch_text(address, path)
    assert "Changes" in fetch_text(address, f"/models/{name}/diff")
    assert "Decisions 600" in fetch_text(address, f"/models/{name}/monitoring")
    assert "Trace" in fetch_text(address, f"/models/{name}/try", form=build_form(store.load(name)))
    assert "Trace" in fetch_text(address, f"/decisions?id={name}1")
    assert MARKUP not in audit_report(store, name, ROWS, protected=["region"])


def test_the_overview_shows_the_statements(address):
    text = fetch_text(address, "/models/strategy/overview")
    for expected in "dti debt / income", '2 [0.05..0.2) >= 40000 "B" 0.119', f"K01 {MARKUP} minimum age":
        assert expected in text
    assert 'href="/models/thin_file%401/overview"' in fetch_page(address, "/models/strategy/overview").page


def test_conditions_require_the_rules_permission(store, tmp_path):
    (file := tmp_path / "tokens.toml").write_text(
        f'[a]\ntoken = "{"a":-<16}"\nmodels = ["*"]\ncalls = ["schema", "decisions", "predict"]\n'
    )
    with run_console(store, SecuritySettings(tokens=str(file))) as address:
        paths = ["/models/strategy/overview", "/models/strategy/monitoring", "/decisions?id=strategy1"]
        texts = [fetch_text(address, path, "a") for path in paths]
        texts.append(fetch_text(address, "/models/strategy/try", "a", build_form(store.load("strategy"))))
    assert not re.search(r"> 0\.43|>= 40000|debt / income", " ".join(texts))


def test_server_drift_equals_that_of_monitor(store):
    served_model = SimpleNamespace(name="strategy", version=2, model=store.load("strategy"))
    samples = {sample[1][2:]: sample[2] for sample in compute_drift_metrics(store, served_model)}
    steps = monitor(store, "strategy").flow.models
    expected = {
        (f"{step.name}.{drift.name}",): drift.psi for step in steps for drift in (step.score, *step.features)
    }
    assert samples == pytest.approx({(): max(step.score.psi for step in steps), **expected})
