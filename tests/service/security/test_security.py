import hashlib
import http.client
import ssl

import pytest
import trustme

from rulewood.errors import OptionError
from rulewood_service import (
    Client,
    ForbiddenError,
    ModelNotFoundError,
    Server,
    Tls,
    UnauthenticatedError,
    UnavailableError,
)
from rulewood_service.security.access import SecuritySettings
from tests.service.support import OWNER, build_cutoff_model

LENDER_TOKEN, MARKETER_TOKEN = "lender-0123456789", "marketer-0123456789"
TOKENS = f"""
[lender]
token = "{LENDER_TOKEN}"
models = ["*"]
calls = ["predict", "schema", "rules", "metrics"]

[marketer]
sha256 = "{hashlib.sha256(MARKETER_TOKEN.encode()).hexdigest()}"
models = ["offer-*"]
calls = ["predict", "schema", "metrics"]
"""


def send_get(server, path, context=None, **headers):
    connection_class = http.client.HTTPSConnection if context else http.client.HTTPConnection
    connection = connection_class(
        server.http_address, timeout=10, **({"context": context} if context else {})
    )
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def test_token_is_restricted_to_granted_models_and_calls(store, monkeypatch):
    monkeypatch.setenv("RULEWOOD_TOKENS", TOKENS)
    store.publish("offer-card", build_cutoff_model(40))
    with Server(store, port=0, http_port=0) as server:
        for token in (None, "wrong"):
            with Client(server.address, token=token) as unauthenticated_client:
                with pytest.raises(UnauthenticatedError):
                    unauthenticated_client.predict("credit", OWNER)
                with pytest.raises(UnauthenticatedError):
                    list(unauthenticated_client.predict_stream("credit", [OWNER]))
        with (
            Client(server.address, token=LENDER_TOKEN) as lender,
            Client(server.address, token=MARKETER_TOKEN) as marketer,
        ):
            assert lender.rules("credit")
            assert marketer.predict("offer-card", OWNER).version == 1
            for forbidden_call in (
                lambda: marketer.rules("offer-card"),
                lambda: marketer.schema("credit"),
                lambda: marketer.predict("credit@1", OWNER),
                lambda: marketer.predict_batch("absent", [OWNER]),
            ):
                with pytest.raises(ForbiddenError):
                    forbidden_call()
            assert isinstance(next(marketer.predict_stream("credit", [OWNER])), ForbiddenError)
            assert [version.name for version in marketer.models()] == ["offer-card"]
            with pytest.raises(ModelNotFoundError) as exc_info:
                marketer.predict("offer-credit", OWNER)
            assert "'credit" not in str(exc_info.value)
        assert (send_get(server, "/metrics")[0], send_get(server, "/v2/health/ready")[0]) == (401, 200)
        assert '"credit"' in send_get(server, "/metrics", Authorization=f"Bearer {LENDER_TOKEN}")[1]
        assert '"credit"' not in send_get(server, "/metrics", Authorization=f"Bearer {MARKETER_TOKEN}")[1]


def test_mutual_tls_is_enforced_on_both_ports(store, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_path := tmp_path / "ca.pem")
    for name in ("127.0.0.1", "caller.example"):
        certificate = authority.issue_cert(name)
        certificate.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        certificate.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    security = SecuritySettings(f"{tmp_path}/127.0.0.1.pem", f"{tmp_path}/127.0.0.1.key", str(ca_path))
    identity = tmp_path / "caller.example.pem", tmp_path / "caller.example.key"
    with Server(store, port=0, http_port=0, security=security) as server:
        with Client(server.address, tls=Tls(ca_path, *identity)) as client:
            assert client.predict("credit", OWNER).version == 1
        for tls in (None, Tls(ca_path)):
            with Client(server.address, tls=tls) as client, pytest.raises(UnavailableError):
                client.predict("credit", OWNER)
        context = ssl.create_default_context(cafile=ca_path)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            send_get(server, "/metrics", context)
        context.load_cert_chain(*identity)
        assert send_get(server, "/metrics", context)[0] == 200


def test_insecure_non_loopback_host_is_rejected_before_binding(store, monkeypatch):
    monkeypatch.setattr(
        "rulewood_service.transports.ports.create_listener",
        lambda *_: pytest.fail("create_listener was called."),
    )
    with pytest.raises(OptionError, match="`insecure=True`"), Server(store, "0.0.0.0", 0, 0):
        pass


def test_foreign_host_and_origin_headers_are_forbidden(server):
    assert send_get(server, "/metrics", Host="rebound.example")[0] == 403
    assert send_get(server, "/metrics", Origin="http://other.example")[0] == 403


def test_invalid_token_error_omits_token(store, tmp_path):
    (path := tmp_path / "tokens.toml").write_text('[a]\ntoken = "hunter2"\nmodels = []\ncalls = []')
    with (
        pytest.raises(OptionError, match="16 characters") as exc_info,
        Server(store, port=0, security=SecuritySettings(tokens=str(path))),
    ):
        pass
    assert "hunter2" not in str(exc_info.value)
