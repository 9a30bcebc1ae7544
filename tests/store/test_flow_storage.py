"""Flows in the store: pinning, SQL rows, exchange, inheritance, promotion and the schema upgrade."""

import gzip
import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from sqlalchemy import inspect, text
from sqlalchemy.exc import IntegrityError

from rulewood import from_flow
from rulewood.core.schema import Feature
from rulewood.errors import ModelError, OptionError, RuleTextError
from rulewood.exchange.rule_file import from_rules
from rulewood.expressions.parser import parse_expression
from rulewood.flows.context import MAX_MODEL_COUNT
from rulewood_cli.output.flows import print_flow
from rulewood_cli.output.rules import serialize_rule_list
from rulewood_store import IncompatibleError, NotFoundError, Store, TamperedError, operations
from rulewood_store.database import tables
from rulewood_store.database.migrations import upgrade
from rulewood_store.documents import from_document, to_document
from tests.support.databases import connect_autocommit

STRATEGY = """FLOW
FIELD income number WITH min = 0
FIELD debt number
LET dti = debt / income
MODEL risk = credit WHEN income > 0
TABLE price unique
| risk.prediction || grade | apr   |
| "good"          || "A"   | 0.079 |
| "bad"           || "D"   | null  |
IF dti > 0.43 THEN decline REASON K02 "Debt is too high"
IF price.grade = D THEN decline
ELSE approve WITH limit = floor(0.3 * income), apr = price.apr
OUTPUT dti
"""
RECORD = {"income": 1000, "debt": 100, "age": 35}
APPROVED_OUTPUTS = {"limit": 300, "apr": 0.079, "dti": 0.1}


def format_rules(min_age=30):
    header = "TARGET risk category {bad, good} WITH positive = bad\nFIELD age number\n"
    return f"{header}IF age < {min_age} THEN risk = bad\nELSE risk = good\n"


def create_model(min_age=30):
    return from_rules(format_rules(min_age)).model


@pytest.fixture
def local_store():
    with Store("sqlite://") as store:
        store.publish("credit", create_model())
        yield store


@pytest.fixture
def import_text(tmp_path):
    def import_text(store, content, name="strategy", **options):
        (tmp_path / "input.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return operations.import_version(store, tmp_path / "input.txt", name=name, **options)

    return import_text


def export_text(store, reference, directory, export_format="flow"):
    return operations.export_version(
        store, reference, format=export_format, output=directory / "output.txt"
    ).output.read_text()


def test_flow_is_queryable_and_its_pinned_model_is_verified(store, store_url, local_store, import_text):
    store.publish("credit", create_model())
    version = import_text(store, STRATEGY).version
    assert version.digest == import_text(local_store, STRATEGY).version.digest
    store.publish("credit", create_model(99), promote=True)
    assert store.load("strategy").predict_one(RECORD).outputs == APPROVED_OUTPUTS
    documentation = (
        (Path(__file__).parents[2] / "docs/reference/store.md").read_text().partition("## Flows")[2]
    )
    cells_query, models_query = re.findall(r"```sql\n(.*?);\n```", documentation, re.DOTALL)
    with connect_autocommit(store_url) as connection:
        assert connection.execute(text(cells_query)).all()[:3] == [
            (0, "input", "risk.prediction", '"good"'),
            (0, "output", "grade", '"A"'),
            (0, "output", "apr", "0.079"),
        ]
        assert connection.execute(text(models_query)).all() == [("strategy", 1, "risk", 1)]
        steps_query = "SELECT name, kind, expression, model_reference FROM rulewood_flow_steps ORDER BY step"
        assert connection.execute(text(steps_query)).all()[:2] == [
            ("dti", "let", "debt / income", None),
            ("risk", "model", "income > 0", "credit@1"),
        ]
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA foreign_keys = ON")
        with pytest.raises(IntegrityError):
            connection.execute(text("DELETE FROM rulewood_versions WHERE name = 'credit' AND number = 1"))
        connection.execute(text("UPDATE rulewood_pinned_models SET model_version_id = 3"))
        with pytest.raises(
            TamperedError, match="strategy@1 runs credit@1, whose rows were deleted or replaced"
        ):
            store.load("strategy")
        connection.execute(text("UPDATE rulewood_pinned_models SET model_version_id = 1"))
        connection.execute(text("UPDATE rulewood_conditions SET high = 50 WHERE version_id = 1"))
    for operation in (store.load, store.promote):
        with pytest.raises(TamperedError, match=r"strategy@1 runs credit@1\. credit@1 failed verification"):
            operation("strategy@1")


@pytest.mark.parametrize(
    ("reference", "expected"),
    [("credit", "credit@1"), ("credit@trial", "credit@2"), ("credit@2", "credit@2")],
)
def test_exported_text_is_pinned_and_keeps_its_digest(
    local_store, import_text, tmp_path, reference, expected
):
    local_store.promote(str(local_store.publish("credit", create_model(40))), alias="trial")
    version = import_text(local_store, STRATEGY.replace("= credit", f"= {reference}")).version
    exported = export_text(local_store, "strategy", tmp_path)
    assert exported == STRATEGY.replace("= credit", f"= {expected}")
    local_store.publish("credit", create_model(50), promote=True)
    assert import_text(local_store, exported, "copy").version.digest == version.digest


@pytest.mark.parametrize(
    ("old", "new", "location", "message"),
    [
        ("= credit", "= credti", (5, 14), "Did you mean 'credit'"),
        ("= credit", "= credit@9", (5, 14), "There is no version credit@9"),
        ("debt / income", "debt / incme", (4, 18), "Did you mean 'income'"),
    ],
)
def test_invalid_flow_stores_nothing(local_store, import_text, old, new, location, message):
    with pytest.raises(RuleTextError, match=message) as error:
        import_text(local_store, STRATEGY.replace(old, new))
    assert (error.value.line, error.value.column) == location
    assert list(map(str, local_store.versions())) == ["credit@1"]


def test_text_literals_of_a_flow_file_are_normalized_to_nfc(local_store, import_text, tmp_path):
    import_text(local_store, 'FLOW\nFIELD land text\nIF land = "Co\u0302te" THEN decline\nELSE approve')
    flow = from_flow(export_text(local_store, "strategy", tmp_path))
    assert flow.predict_one({"land": "C\u00f4te"}).decision == "decline"


def test_nested_flow_moves_to_a_store_that_reuses_its_model_names(store, local_store, import_text, tmp_path):
    import_text(local_store, STRATEGY)
    outer_text = (
        "FLOW\nMODEL inner = strategy\nMODEL risk = credit\nOUTPUT inner.limit, label = risk.prediction\n"
    )
    digest = import_text(local_store, outer_text, "outer").version.digest
    document = export_text(local_store, "outer", tmp_path, "json")
    assert len(json.loads(document)["models"]) == 2
    store.publish("credit", create_model(99))
    assert import_text(store, document, "outer").version.digest == digest
    assert store.load("outer").predict_one(RECORD).outputs == {"inner.limit": 300, "label": "good"}
    assert list(map(str, store.versions())) == ["credit@1", "outer@1"]
    with pytest.raises(NotFoundError, match=r"'credit', 'outer'\.$"):
        store.load("zzz")
    assert export_text(store, "outer", tmp_path, "json") == document

    exported = export_text(store, "outer", tmp_path)
    assert import_text(store, exported, "copy").version.digest == digest
    result = import_text(store, exported.partition("\n# Pinned")[0], "outer")
    assert result.version.digest == digest
    assert "credit@1 is still the model that the previous version pinned" in result.warnings[0]
    with pytest.raises(RuleTextError, match="credit@1 would name two models"):
        import_text(store, exported + "MODEL local = credit\n")
    with Store("sqlite://") as empty_store, pytest.raises(RuleTextError, match="Move the flow as JSON"):
        import_text(empty_store, exported)


def test_invalid_flow_document_is_rejected():
    flow = from_flow(STRATEGY, {"credit": create_model()})
    document = json.loads(to_document(flow))
    (model,) = document["models"]
    edited_model = json.loads(json.dumps(model).replace("30.0", "31.0"))
    for models, message in [
        ([], "does not contain the model 'credit'"),
        ([edited_model], r"does not match `\$.models\[0\].head.digest`"),
        ([model] * (MAX_MODEL_COUNT + 1), "more than the limit"),
    ]:
        with pytest.raises(ModelError, match=message):
            from_document(json.dumps(document | {"models": models}).encode())
    ratio, *other_steps = flow.policy.steps
    steps = (replace(ratio, expression=parse_expression("0 * debt / income")), *other_steps)
    with pytest.raises(ModelError, match="not those of its text"):
        from_document(to_document(replace(flow, policy=replace(flow.policy, steps=steps))))


def test_flow_over_an_incomplete_rule_set_is_rejected(local_store):
    model = create_model()
    incomplete_model = replace(model, body=replace(model.body, rules=model.body.rules[:1]))
    with pytest.raises(ModelError) as direct_error:
        local_store.publish("incomplete", incomplete_model)
    with pytest.raises(ModelError, match=re.escape(str(direct_error.value))):
        local_store.publish("strategy", from_flow(STRATEGY, {"credit": incomplete_model}))


def test_policies_pin_models_in_rule_files_and_revisions(local_store, import_text, tmp_path):
    policy = (
        "MODEL other = credit\nIF other.prediction = bad THEN decline\nELSE approve WITH limit = age * 10\n"
    )
    policy_lines = "".join(f"POLICY {line}\n" for line in policy.splitlines())
    import_text(local_store, format_rules(20) + policy_lines, "second")
    local_store.publish("credit", create_model(99), promote=True)
    inherited = local_store.publish("second", create_model(21))
    (tmp_path / "policy.txt").write_text(policy)
    revised = operations.revise_policy(local_store, "second", policy=str(tmp_path / "policy.txt")).version
    answers = [
        local_store.load(str(version)).predict_one(RECORD) for version in ("second@1", inherited, revised)
    ]
    assert [answer.decision for answer in answers] == ["approve", "approve", "decline"]
    assert answers[0].outputs == {"limit": 350}
    assert from_document(to_document(local_store.load("second"))).predict_one(RECORD) == answers[0]


def test_flow_inherits_protected_columns_and_no_policy(local_store, import_text):
    live_model = create_model().with_policy('REASON age "Too young"\nCUTOFF probability 0.5')
    local_store.publish(
        "strategy", replace(live_model, schema=replace(live_model.schema, protected=(Feature("debt"),)))
    )
    result = import_text(local_store, STRATEGY)
    assert [feature.name for feature in result.model.schema.protected] == ["debt"]
    assert (result.model.policy.bands, result.model.policy.reason_texts) == ((), {})
    proxy_text = STRATEGY + "LET scaled = debt / 10\nLET age = scaled + 1\n"
    message = "credit@1, on line 5, uses 'debt', which is protected"
    proxy_flow = from_flow(proxy_text, local_store.create_model_resolver())
    for content in (proxy_text, to_document(proxy_flow)):
        with pytest.raises(ModelError, match=message):
            import_text(local_store, content)
    with pytest.raises(ModelError, match=message):
        local_store.publish("strategy", proxy_flow)
    with pytest.raises(ModelError, match="uses 'age', which is protected"):
        operations.revise_policy(local_store, "strategy@2", protected="age")
    with pytest.raises(OptionError, match="A flow has no implicit model"):
        operations.revise_policy(local_store, "strategy@2", cutoff=0.2)
    operations.revise_policy(local_store, "strategy@2", unprotect=["debt"], promote=True, force=True)
    assert import_text(local_store, proxy_text).model.schema.protected == ()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("> 0.43", "> 0.4", None),
        ("OUTPUT dti", "OUTPUT dti, price", None),
        (" WITH min = 0", "", None),
        ("min = 0", "min = 1", "'income' accepts a narrower range"),
        ("OUTPUT dti", "OUTPUT dti\nFIELD opened date", "it also needs 'opened'"),
        (" WHEN income > 0", "", "it needs 'age' for every record"),
        ("number\nLET dti = debt", "date\nLET dti = debt.year", "'debt' changes from a number to a date"),
        ("OUTPUT dti", "", "it no longer outputs 'dti'"),
        ("apr = price.apr", "apr = price.grade", "the output 'apr' changes from a number to text"),
        ("D THEN decline", "D THEN review", "it can also decide 'review'"),
    ],
)
def test_breaking_change_to_a_flow_needs_force(local_store, import_text, old, new, message):
    import_text(local_store, STRATEGY)
    import_text(local_store, STRATEGY.replace(old, new))
    if message:
        for move_alias in (local_store.promote, lambda version: local_store.start_challenge(version, None)):
            with pytest.raises(IncompatibleError, match=f"version 1: {message}. Set"):
                move_alias("strategy@2")
    assert local_store.promote("strategy@2", force=True).forced == bool(message)


def test_flow_is_compared_with_the_outputs_of_a_plain_policy(local_store, import_text):
    local_store.publish("strategy", create_model().with_policy("BAND p_bad >= 0 THEN approve WITH rate = 5"))
    with pytest.raises(IncompatibleError, match="no prediction; it no longer outputs 'rate'"):
        import_text(local_store, "FLOW\nFIELD age number\nELSE approve", promote=True)


def test_rule_listing_shows_steps_tables_and_rules(local_store, import_text, capsys):
    import_text(local_store, STRATEGY)
    result = operations.list_version_rules(local_store, "strategy")
    document = serialize_rule_list(result)
    assert [step["kind"] for step in document["steps"]] == ["let", "model", "table"]
    assert document["steps"][2]["rows"][1] == {"tests": ['"bad"'], "outputs": ['"D"', "null"]}
    assert document["rules"][0]["reason"] == {"code": "K02", "text": "Debt is too high"}
    print_flow(result.flow)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"risk MODEL credit@1 WHEN income > 0", '1 "good" || "A" 0.079', "income number 0"} <= set(lines)


def test_first_schema_is_upgraded_only_by_a_flow_and_concurrently(store_url, monkeypatch):
    with monkeypatch.context() as patch, Store(store_url) as store:
        patch.setattr(upgrade, "REVISION", "0001")
        store.publish("credit", create_model())

    def publish_flow(name):
        with Store(store_url) as store:
            return store.publish(name, from_flow(STRATEGY, {"credit": create_model(20)})).digest

    with Store(store_url) as reader, connect_autocommit(store_url) as connection:
        reader.publish("credit", create_model(40), promote=True)
        assert not inspect(connection).has_table(tables.pinned_models_table.name)
        with ThreadPoolExecutor(4) as executor:
            assert len(set(executor.map(publish_flow, ["a", "a", "b", "c"]))) == 1
        assert reader.load("a@2").predict_one(RECORD).outputs == APPROVED_OUTPUTS
        assert reader.load("credit").predict_one(RECORD).prediction == "bad"


def test_released_store_opens_read_only_and_runs_its_versions_in_a_flow(tmp_path):
    path = tmp_path / "store.db"
    content = gzip.decompress((Path(__file__).parent / "frozen/0.1.0/store.db.gz").read_bytes())
    path.write_bytes(content)
    with Store(f"sqlite:///file:{path}?mode=ro&uri=true") as store:
        digests = {str(version): version.digest for version in store.versions()}
        reference = next(iter(digests))
        flow = from_flow(f"FLOW\nMODEL risk = {reference}\nOUTPUT risk", store.create_model_resolver())
    assert path.read_bytes() == content
    with Store(f"sqlite:///{path}") as store:
        store.publish("new-flow", flow)
        assert store.load("new-flow").policy.model_steps[0].pinned.digest == digests[reference]
        assert all(store.load(name) and store.version(name).digest == digests[name] for name in digests)
    connection = sqlite3.connect(path)
    assert connection.execute("SELECT count(*) FROM rulewood_versions").fetchone() == (len(digests) + 1,)
    connection.close()
