"""The queries of `Store.publish`, and how a version appears in JSON and HTML."""

from unittest.mock import Mock

import rulewood
from rulewood.reports.rendering import format_message_html
from rulewood.synthetic import loan_applications
from rulewood_cli.output.versions import serialize_version
from rulewood_service.console.report import audit_report
from rulewood_store import Store
from rulewood_store.references import LIVE, Reference
from rulewood_store.registry import versions

MODEL = rulewood.train(loan_applications(400), "default", positive="yes", max_rules=4)


def test_publish_resolves_live_version_once(tmp_path, monkeypatch):
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("credit", MODEL.with_policy("IF age < 18 THEN decline"))
        monkeypatch.setattr(versions, "find_version_row", spy := Mock(wraps=versions.find_version_row))
        store.publish("credit", MODEL)
        assert [call.args[1] for call in spy.call_args_list].count(Reference("credit", LIVE)) == 1
        assert "age < 18" in store.load("credit@2").policy.source


def test_json_omits_probability_groups_and_report_renders_options_as_code(tmp_path):
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        version = store.publish("credit", MODEL)
        page = audit_report(store, "credit")
    omitted_keys = version.provenance.evaluation.keys() - serialize_version(version)["evaluation"].keys()
    assert omitted_keys == {"probability_groups"}
    assert "<code>positive</code>" in page
    assert "`" not in page


def test_message_html_is_escaped_inside_and_outside_option_references():
    assert format_message_html("<b> '`quoted`' needs `sheet='<i>'` & `key`.") == (
        "&lt;b&gt; &#39;`quoted`&#39; needs <code>sheet=&#39;&lt;i&gt;&#39;</code> &amp; <code>key</code>."
    )
