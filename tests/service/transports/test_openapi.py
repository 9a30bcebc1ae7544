"""`/openapi.json` is valid OpenAPI 3.1, and agrees with the server about requests and responses."""

import json

import msgspec
import numpy as np
import polars as pl
import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

import rulewood
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.value_domain import ValueDomain
from rulewood_service import Server
from rulewood_service.runtime.limits import thread_state
from rulewood_service.security.access import SecuritySettings
from rulewood_service.transports.http.json_routes import PredictRequestBody
from rulewood_service.transports.http.openapi import document as document_module
from rulewood_service.transports.http.openapi.model_schemas import _build_field_schema
from rulewood_store import Store
from rulewood_store.operations import import_version
from tests.service.support import OWNER, YOUNG, build_cutoff_model, wait_until
from tests.service.transports.inference_support import AGES, HOMES, send_http

POLICY = """
IF age < 21 THEN decline WITH note = "too young"
BAND p_bad < 0.4 THEN approve WITH limit = 5000
BAND p_bad >= 0.4 THEN decline
CHANGEABLE age
"""
FLOWS = {
    "strategy": """FLOW
FIELD applied_on date WITH min = 2020-01-01
FIELD applicant.age number WITH min = 0, max = 120
FIELD applicant.address.city text
FIELD is_member boolean
LET age = applicant.age
MODEL risk = credit@1 WHEN not(is_member)
IF risk.p_bad > 0.5 THEN decline REASON K01 "High risk"
ELSE approve WITH limit = 100 * age
OUTPUT summary = {city: applicant.address.city, is_adult: age >= 18}
OUTPUT start = applied_on
OUTPUT amounts = [age, 1]
""",
    "calculator": """FLOW WITH nulls = dmn
FIELD loan.amount number
FIELD loan.fee number
OUTPUT total = loan.amount + coalesce(loan.fee, 5)
""",
}
APPLICANT = {"age": 35, "address": {"city": "Oslo"}}
MEMBER = {"applied_on": "2027-01-01", "applicant": APPLICANT, "is_member": True}
FLAT_MEMBER = {"applied_on": None, "applicant.age": 35, "applicant.address.city": None, "is_member": True}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("openapi")
    areas = np.arange(200.0)
    houses = pl.DataFrame({"area": areas, "price": 3 * areas + 0.5})
    with Store(f"sqlite:///{directory}/store.db") as store:
        store.publish("credit", build_cutoff_model(30))
        store.publish("信用", build_cutoff_model(30).with_policy(POLICY))
        store.publish("price", rulewood.train(houses, "price"))
        for name, text in FLOWS.items():
            (path := directory / f"{name}.flow").write_text(text)
            import_version(store, path, name=name)
        with Server(store, port=0, http_port=0) as server:
            yield server


@pytest.fixture(scope="module")
def document(shared_server):
    return fetch_document(shared_server)


def fetch_document(server, headers=None):
    status, document = send_http(server, "/openapi.json", headers=headers)
    assert status == 200, document
    return document


def forbid_undeclared_properties(node):
    """Return a copy of the schema `node` in which an object has only its declared properties."""
    if isinstance(node, list):
        return list(map(forbid_undeclared_properties, node))
    if not isinstance(node, dict):
        return node
    copy = {key: forbid_undeclared_properties(value) for key, value in node.items()}
    return {"additionalProperties": False} | copy if "properties" in node else copy


def create_validator(document, body):
    schema = body["content"]["application/json"]["schema"] | {"components": document["components"]}
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def check_exchange(server, document, path, body=None, **parameters):
    """Send a request and validate its response. Return whether the request is valid, and the status."""
    operation = document["paths"][path]["get" if body is None else "post"]
    status, content = send_http(server, path.format(**parameters), body)
    response = operation["responses"][str(status)]
    if "$ref" in response:
        response = document["components"]["responses"][response["$ref"].rpartition("/")[2]]
    create_validator(forbid_undeclared_properties(document), response).validate(content)
    return body is None or create_validator(document, operation["requestBody"]).is_valid(body), status


def test_document_is_valid_openapi(document):
    OpenAPIV31SpecValidator(document).validate()
    assert document["security"] == []
    options = document["components"]["schemas"]["credit.Request"]["properties"]
    assert list(options) == [field.name for field in msgspec.structs.fields(PredictRequestBody)]


def test_schemas_describe_fields_and_outputs(document):
    schemas = document["components"]["schemas"]
    assert schemas["credit.Record"]["required"] == ["age", "home"]
    assert schemas["credit.Record"]["properties"]["home"]["anyOf"][0]["enum"] == ["own", "rent"]
    assert schemas["credit.Answer"]["properties"]["prediction"]["enum"] == ["bad", "good"]
    assert "prediction" not in schemas["price.Answer"]["properties"]
    fields = schemas["strategy.Record"]["properties"]
    assert fields["applicant"]["properties"]["age"] == {
        "type": ["number", "null"],
        "minimum": 0,
        "maximum": 120,
    }
    assert fields["applied_on"]["formatMinimum"] == "2020-01-01"
    outputs = schemas["strategy.Answer"]["properties"]["outputs"]["properties"]
    assert outputs["summary"]["properties"]["is_adult"] == {"type": ["boolean", "null"]}
    assert outputs["amounts"]["items"] == {"type": ["number", "null"]}


@pytest.mark.parametrize(
    ("model", "valid_records", "invalid_records"),
    [
        ("credit", [YOUNG, {"age": None, "home": "boat", "other": [1]}], [{"age": 1}, OWNER | {"age": "x"}]),
        ("%E4%BF%A1%E7%94%A8", [YOUNG, OWNER, {"age": 25, "home": "boat"}], [OWNER | {"home": []}]),
        ("price", [{"area": 10.5}, {"area": None}, {"area": 1e9}], [{}, {"area": True}]),
        (
            "strategy",
            [
                MEMBER,
                FLAT_MEMBER,
                MEMBER | {"applicant": None},
                MEMBER | {"is_member": False, "home": "rent"},
            ],
            [
                MEMBER | {"applicant": APPLICANT | {"age": 121}},
                MEMBER | {"applicant": {"age": 35}},
                MEMBER | {"applied_on": "2027-02-30"},
                {"applied_on": None, "is_member": True},
            ],
        ),
        ("calculator", [{"loan": {"amount": 1}}, {"loan.amount": 1}, {"loan": None}], [{}]),
    ],
)
def test_server_and_document_accept_the_same_records(
    shared_server, document, model, valid_records, invalid_records
):
    def check_body(body):
        return check_exchange(shared_server, document, f"/v1/models/{model}/predict", body)

    for record in valid_records:
        assert check_body({"record": record, "subject_id": "s"}) == (True, 200), record
    for record in invalid_records:
        assert check_body({"record": record}) == (False, 400), record
    assert check_body({"records": valid_records, "subject_ids": ["s"] * len(valid_records)}) == (True, 200)
    assert check_body({"record": valid_records[0], "subject_id": "s" * 513}) == (False, 429)
    assert check_body({"records": valid_records + invalid_records}) == (False, 200)
    for body in ({}, {"record": record, "records": []}, {"records": valid_records, "unknown": 1}):
        assert check_body(body) == (False, 400), body


def test_routes_for_any_model_match_document(shared_server, document):
    def check_route(path, body=None, model="credit"):
        return check_exchange(shared_server, document, path, body, model=model, version=1)

    predict_path, body = "/v1/models/{model}/predict", {"record": YOUNG | {"age": 25}, "suggest_change": True}
    assert check_route(predict_path, body, "%E4%BF%A1%E7%94%A8@1") == (True, 200)
    assert check_route(predict_path, body, "absent") == (True, 404)
    inference_paths = [path for path in document["paths"] if path.startswith("/v2")]
    assert len(inference_paths) == 9
    for path in inference_paths:
        assert check_route(path, {"inputs": [AGES, HOMES]} if path.endswith("infer") else None) == (True, 200)


@pytest.mark.parametrize(
    "feature",
    [
        Feature("x", bounds=(0, 5), special_codes=(-9,)),
        Feature("x", domain=ValueDomain("integer", ((0, 1), (5, float("inf"))), refuse_missing=True)),
        Feature("x", FeatureKind.CATEGORY, ("1", "5", "007", "a"), refuse_unseen=True),
    ],
)
def test_field_schema_agrees_with_encoder(feature):
    validator = Draft202012Validator(json.loads(json.dumps(_build_field_schema(feature), allow_nan=False)))
    for value in (None, -9, -1, 0, 0.5, 1, 3, 5, 7, "a", "b"):
        try:
            feature.encode(value)
        except ValueError:
            assert not validator.is_valid(value), value
        else:
            assert validator.is_valid(value), value


def test_document_follows_promotions_and_is_built_off_the_loop(store, server, monkeypatch):
    loop_flags, build_document = [], document_module._build_document

    def record_thread(*arguments):
        loop_flags.append(thread_state.is_loop)
        return build_document(*arguments)

    def get_required_fields(reference):
        return fetch_document(server)["components"]["schemas"].get(f"{reference}.Record", {}).get("required")

    monkeypatch.setattr(document_module, "_build_document", record_thread)
    store.publish("credit", build_cutoff_model(40).with_policy("IF unused < 0 THEN decline\n" + POLICY))
    store.promote("credit@2", alias="staging", force=True)
    wait_until(lambda: get_required_fields("credit.staging") == ["age", "home", "unused"])
    assert get_required_fields("credit") == ["age", "home"]
    store.promote("credit@2", force=True)
    wait_until(lambda: get_required_fields("credit") == ["age", "home", "unused"])
    assert set(loop_flags) == {False}


def test_live_path_allows_the_answers_of_a_challenger(store, server):
    path = "/v1/models/credit/predict"
    store.publish("credit", build_cutoff_model(40).with_policy(POLICY))
    store.start_challenge("credit@2", 1)
    wait_until(lambda: "decision" in send_http(server, path, {"record": OWNER})[1])
    assert check_exchange(server, fetch_document(server), path, {"record": OWNER}) == (True, 200)


def test_document_has_only_the_models_of_the_token(store, tmp_path):
    store.publish("confidential", build_cutoff_model(40))
    token = "a-token-for-credit-only"
    (path := tmp_path / "tokens.toml").write_text(
        f'[a]\ntoken = "{token}"\nmodels = ["cr*"]\ncalls = ["schema"]'
    )
    with Server(store, port=0, http_port=0, security=SecuritySettings(tokens=str(path))) as server:
        assert send_http(server, "/openapi.json")[0] == 401
        document = fetch_document(server, {"Authorization": f"Bearer {token}"})
    assert "/v1/models/credit/predict" in document["paths"]
    assert "confidential" not in json.dumps(document)
    assert document["security"] == [{"bearer": []}]
