import base64
import html
import re
import shutil
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import polars as pl
import pytest

import rulewood
from rulewood.synthetic import loan_applications
from rulewood_service.console.app import create_console_app
from rulewood_service.console.report import audit_report
from rulewood_service.errors import UnauthenticatedError
from rulewood_service.security.access import Authenticator, SecuritySettings
from rulewood_service.transports.http.server import run_http_server
from rulewood_service.transports.ports import create_listener
from rulewood_store import Store
from tests.service.console.browser import start_chromium
from tests.support.commands import COMMAND, Shell
from tests.support.logged import log_decisions

MARKUP = "<img src=x>"
LOANS = (
    loan_applications(3000)
    .with_columns(pl.col("housing").replace({"own": "自有", "rent": f'">{MARKUP}'}))
    .rename({"late_payments": f"逾期{MARKUP}"})
)
TOKENS = {
    "all": (["*"], ["schema", "rules", "decisions", "predict"]),
    "fields": (["*"], ["schema"]),
    "monitor": (["*"], ["schema", "decisions"]),
    "bayes": (["bay*"], ["schema", "rules", "decisions"]),
}
CREDIT = f"/models/{quote('信用')}"
TABS = ["overview", "rules", "tree", "check", "diff", "monitoring", "try"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Store(f"sqlite:///{tmp_path_factory.mktemp('console')}/rulewood.db") as store:
        for max_rules in 6, 12:
            model = rulewood.train(LOANS, "default", positive="yes", max_rules=max_rules, cutoff=0.3)
            store.publish("信用", model, promote=True, force=True, reason=MARKUP)
        store.publish("bayes", rulewood.train(LOANS, "housing", "bayes"))
        store.publish("mbr", rulewood.train(LOANS.head(300), "amount", "mbr"))
        log_decisions(store, "信用", LOANS, requests=MARKUP)
        yield store


@contextmanager
def run_console(store, security):
    with create_listener("127.0.0.1", 0) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with run_http_server(
            create_console_app(store, Authenticator(security, True), "127.0.0.1"), listener, security
        ):
            yield address


@pytest.fixture(scope="module")
def address(store):
    with run_console(store, SecuritySettings()) as address:
        yield address


@pytest.fixture(scope="module")
def secured_address(store):
    file = store.path.with_name("tokens.toml")
    file.write_text(
        "".join(
            f'[{name}]\ntoken = "{name:-<16}"\nmodels = {models}\ncalls = {permissions}\n'
            for name, (models, permissions) in TOKENS.items()
        )
    )
    with run_console(store, SecuritySettings(tokens=str(file))) as address:
        yield address


def build_basic_header(token_name):
    return "Basic " + base64.b64encode(f"anyone:{token_name:-<16}".encode()).decode()


def fetch_page(address, path, token_name=None, form=None, **headers):
    connection = HTTPConnection(address, timeout=60)
    headers |= {"Authorization": build_basic_header(token_name)} if token_name else {}
    connection.request("POST" if form else "GET", path, form and urlencode(form), headers)
    response = connection.getresponse()
    page = response.read().decode()
    connection.close()
    return SimpleNamespace(
        status=response.status, headers=response.headers, page=page, text=extract_text(page)
    )


def extract_text(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with start_chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def is_page_isolated(browser):
    """Return whether the CSP allowed the stylesheet, all markup was escaped and no resource was fetched."""
    return browser.evaluate_script(
        "getComputedStyle(document.body).maxWidth == '1280px' && !document.querySelector('img, script')"
        " && !performance.getEntriesByType('resource').length"
    )


def test_all_links_return_200_and_escape_markup(address):
    visited, pending = set(), ["/", f"/decisions?id={quote(MARKUP)}7"]
    while pending:
        visited.add(path := pending.pop())
        response = fetch_page(address, path)
        assert response.status == 200, path
        assert "<img" not in response.page
        assert response.headers["Content-Security-Policy"].startswith(
            "default-src 'none'; style-src 'sha256-"
        )
        pending += set(re.findall('href="(/[^"]*)"', response.page)) - visited - set(pending)
    assert {f"{CREDIT}%401/{tab}" for tab in TABS} | {"/models/bayes%401/bayes"} <= visited
    assert {path.rpartition("/")[2] for path in visited if "mbr%40" in path} == set(TABS) - {"rules", "tree"}


def test_browser_authenticates_renders_escaped_names_and_submits_form(secured_address, browser):
    assert "信用" in browser.open_page(f"http://anyone:{'all':-<16}@{secured_address}/")
    tabs = [f"{CREDIT}/{tab}" for tab in TABS if tab != "check"]
    for path in "/models/bayes/bayes", f"/decisions?id={quote(MARKUP)}7", *tabs:
        assert f"逾期{MARKUP}" in browser.open_page(f"http://{secured_address}{path}"), path
        assert is_page_isolated(browser), path
    assert "Probability of yes" in browser.run_navigation_script(
        "document.querySelector('.record button').click()"
    )


def test_what_if_form_matches_model_prediction_and_is_not_logged(address, store):
    model = store.load("信用")
    record = next(row for row in LOANS.to_dicts() if model.predict_one(row).decision == "decline")
    answer = model.predict_one(record, reasons=True)
    form = {
        index: "" if record[feature.name] is None else record[feature.name]
        for index, feature in enumerate(model.inputs)
    }
    text = fetch_page(address, f"{CREDIT}/try", form=form).text
    assert "Decision decline" in text
    assert f"Rule {answer.rules[0].id} {answer.rules[0].text}" in text
    assert answer.reasons[0].text in text
    assert store.decisions.count("信用") == LOANS.height
    invalid_response = fetch_page(address, f"{CREDIT}/try", form=dict.fromkeys(form, f'">{MARKUP}'))
    assert "number" in invalid_response.text
    assert "<img" not in invalid_response.page
    assert fetch_page(address, f"{CREDIT}/try", form={0: "1" * 2**20}).status == 400


def test_swap_counts_match_predictions_on_logged_records(address, store):
    old, new = (store.load(f"信用@{number}").predict(LOANS)["decision"] for number in (1, 2))
    text = fetch_page(address, f"{CREDIT}/diff").text
    assert (old != new).any()
    assert f"{(old != new).sum():,} of the latest 3,000" in text
    assert f"Swapped in {((old != 'approve') & (new == 'approve')).sum():,} " in text


def test_mbr_pages_and_stored_curves_expose_no_training_rows(address, store):
    assert set(store.version("mbr").provenance.evaluation["curves"]) == {"calibration", "errors"}
    assert "Calibration" in fetch_page(address, "/models/mbr/overview").text
    assert fetch_page(address, "/models/mbr/rules").status == 404


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/nothing", 404),
        ("/models/nobody/rules", 404),
        ("/decisions?id=unknown", 404),
        (f"{CREDIT}/diff?from=99", 404),
        (f"{CREDIT}/rules?order={quote(MARKUP)}", 400),
        (f"{CREDIT}/rules?page=x", 400),
        (f"{CREDIT}/tree?branch=7", 400),
    ],
)
def test_invalid_url_returns_escaped_error_page(address, path, status):
    response = fetch_page(address, path)
    assert (response.status, 'class="warning"' in response.page, "<img" in response.page) == (
        status,
        True,
        False,
    )


def test_foreign_host_and_origin_headers_are_rejected(address):
    assert fetch_page(address, "/", Host="example.test").status == 403
    assert fetch_page(address, f"{CREDIT}/try", form={0: 1}, Origin="http://example.test").status == 403


def test_authentication_requires_valid_token(secured_address, store):
    assert fetch_page(secured_address, "/").headers["WWW-Authenticate"].startswith("Basic ")
    assert (
        fetch_page(secured_address, "/", "wrong").status
        == fetch_page(secured_address, "/", Authorization="Basic é").status
        == 401
    )
    assert fetch_page(secured_address, "/", Authorization=f"Bearer {'all':-<16}").status == 200
    # Browsers send Basic credentials automatically, so the scoring endpoints reject them.
    with pytest.raises(UnauthenticatedError):
        Authenticator(SecuritySettings(tokens=str(store.path.with_name("tokens.toml")))).authorize_request(
            build_basic_header("all"), "predict"
        )


def test_token_is_limited_to_its_models_and_permissions(secured_address):
    def list_allowed_tabs(token_name):
        return [
            tab for tab in TABS if fetch_page(secured_address, f"{CREDIT}/{tab}", token_name).status != 403
        ]

    assert list(map(list_allowed_tabs, TOKENS)) == [TABS, ["overview"], ["overview", "monitoring"], []]
    assert "信用" not in fetch_page(secured_address, "/", "bayes").text
    assert fetch_page(secured_address, CREDIT, "bayes").status == 403
    decision = f"/decisions?id={quote(MARKUP)}7"
    assert [fetch_page(secured_address, decision, token_name).status for token_name in TOKENS] == [
        200,
        403,
        200,
        404,
    ]
    for path, secret in (
        (decision, "THEN"),
        (f"{CREDIT}/monitoring", "THEN"),
        (f"{CREDIT}/overview", "CUTOFF"),
    ):
        assert [
            secret in fetch_page(secured_address, path, token_name).text for token_name in ("all", "monitor")
        ] == [True, False]


@pytest.mark.parametrize("path", ["/models/bayzzzzzzzz", "/models/bayzzzzzzzz/overview"])
def test_unknown_model_error_suggests_only_authorized_models(secured_address, path):
    response = fetch_page(secured_address, path, "bayes")
    assert response.status == 404
    assert "The choices are 'bayes'." in response.text


def test_console_command_serves_on_loopback_until_terminated(store):
    command = [*COMMAND, "console", "--store", store.url, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(
                match[1] for line in process.stderr if (match := re.search(r"http://(127.0.0.1:\d+)", line))
            )
            assert "信用" in fetch_page(address, "/").text
        finally:
            process.terminate()
    assert process.returncode == 0
    assert "needs TLS" in Shell(store.path.parent).run_failing("console", "--host", "0.0.0.0")


def test_audit_report_is_self_contained(store, browser, tmp_path):
    LOANS.write_csv(tmp_path / "loans.csv")
    flags = ["--store", store.url, "--data", "loans.csv", "--protected", "housing"]
    Shell(tmp_path).run_command("report", "信用", "--output", "r.html", *flags)
    text = browser.open_page((tmp_path / "r.html").as_uri())
    assert is_page_isolated(browser)
    assert all(rule in text for _, rule in store.load("信用").scorer.rules)
    assert all(
        fragment in text for fragment in ("Audit report of 信用@2", "Fairness by housing", "自有", "ROC")
    )
    assert 'href="/' not in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("target", "algorithm", "options"),
    [
        ("default", "scorecard", {"positive": "yes"}),
        ("housing", "prism", {}),
        ("amount", "tree", {"holdout": 0}),
    ],
)
def test_pages_render_for_other_algorithms(address, store, target, algorithm, options):
    store.publish(algorithm, rulewood.train(LOANS.head(300), target, algorithm, **options))
    log_decisions(store, algorithm, LOANS.head(50), requests=algorithm)
    tabs = re.findall(
        f'href="(/models/{algorithm}%401/[a-z]+)"', fetch_page(address, f"/models/{algorithm}/rules").page
    )
    assert [fetch_page(address, path).status for path in tabs] == [200] * (7 if algorithm == "tree" else 6)
    assert "Prediction" in fetch_page(address, f"/models/{algorithm}/try", form={0: ""}).text
    assert "Prediction" in fetch_page(address, f"/decisions?id={algorithm}1").text
    assert "Audit report" in audit_report(store, algorithm)
