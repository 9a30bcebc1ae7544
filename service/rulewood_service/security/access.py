"""Authentication and authorization.

A transport authenticates each request once. The prediction service then checks access to each model.
"""

import base64
import hashlib
import ipaddress
import os
import tomllib
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, get_args

import msgspec

from rulewood.errors import OptionError, truncate_repr
from rulewood.options import option
from rulewood_service.errors import ForbiddenError, UnauthenticatedError

Permission = Literal["predict", "lookup", "schema", "rules", "metrics", "decisions"]

TOKENS_VARIABLE = "RULEWOOD_TOKENS"
_MIN_TOKEN_LENGTH = 16


@dataclass(frozen=True)
class AccessGrant:
    """The models (as glob patterns) and the kinds of call that a token may use."""

    model_patterns: tuple[str, ...] = ("*",)
    permissions: tuple[Permission, ...] = get_args(Permission)

    def allows_model(self, model: str) -> bool:
        """Return whether the name `model` matches one of `model_patterns`."""
        return any(fnmatchcase(model, pattern) for pattern in self.model_patterns)

    def require_permission(self, permission: Permission) -> None:
        """Raise ForbiddenError unless the grant includes `permission`."""
        if permission not in self.permissions:
            raise ForbiddenError(f"This token may not make {permission!r} calls.")

    def check_model_access(self, reference: str) -> None:
        """Raise ForbiddenError unless the model is allowed. The error does not reveal whether it exists."""
        if not self.allows_model(name := reference.partition("@")[0]):
            raise ForbiddenError(f"This token may not use the model {truncate_repr(name)}.")


UNRESTRICTED_GRANT = AccessGrant()
current_grant: ContextVar[AccessGrant] = ContextVar("caller", default=UNRESTRICTED_GRANT)


class _TokenEntry(msgspec.Struct, forbid_unknown_fields=True):
    """One table of the tokens file. Exactly one of `token` and `sha256` must be set."""

    models: tuple[str, ...]
    calls: tuple[Permission, ...]
    token: str | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class SecuritySettings:
    """Security."""

    tls_cert: str | None = option(None, "A PEM certificate chain. Enables TLS on every port.")
    tls_key: str | None = option(None, "The PEM private key of the certificate.")
    tls_client_ca: str | None = option(
        None, "PEM CA certificates for mutual TLS. One must have signed each client's certificate."
    )
    tokens: str | None = option(
        None, f"A TOML file of bearer tokens. Defaults to the TOML text in {TOKENS_VARIABLE}."
    )
    insecure: bool = option(False, "Allow a non-loopback address without both TLS and authentication.")

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise OptionError("TLS needs both `tls_cert` and `tls_key`.")


class Authenticator:
    """Checks bearer tokens and the bind address against the security settings."""

    def __init__(self, security: SecuritySettings, allow_basic_auth: bool = False) -> None:
        """Load the tokens from `security.tokens`, or else from the environment.

        Args:
            security: The TLS and token settings.
            allow_basic_auth: Whether to accept a token as the HTTP Basic password, for browsers, which cannot
                send a bearer token.

        Raises:
            OptionError: If the tokens cannot be read or are invalid.
        """
        self.security, self._allow_basic_auth = security, allow_basic_auth
        text = (
            read_secret(security.tokens) if security.tokens else os.environ.get(TOKENS_VARIABLE, "").encode()
        )
        self._grants = _parse_grants(text) if text or security.tokens else None
        self.requires_token = self._grants is not None

    def check_bind_address(self, address: str) -> None:
        """Raise OptionError unless `address` is loopback, TLS and authentication are on, or `insecure`."""
        security = self.security
        is_protected = security.tls_cert and (self.requires_token or security.tls_client_ca)
        if not (is_protected or security.insecure or is_loopback(address)):
            raise OptionError(
                f"Listening on {address} needs TLS (`tls_cert`, `tls_key`) and either `tokens` or "
                "`tls_client_ca`. If a proxy or a private network provides those, set `insecure=True`."
            )

    def authorize_request(self, authorization: str | None, permission: Permission) -> None:
        """Set `current_grant` from an `Authorization` header. Do nothing if no tokens are configured.

        Raises:
            UnauthenticatedError: If the token is missing or unknown.
            ForbiddenError: If the token lacks `permission`.
        """
        if self._grants is None:
            return
        token = self._parse_token(authorization or "")
        # Look up the digest, so that the lookup time reveals nothing about a valid token.
        grant = self._grants.get(_hash_token(token)) if token else None
        if grant is None:
            raise UnauthenticatedError("Send a valid token in the header 'Authorization: Bearer TOKEN'.")
        grant.require_permission(permission)
        current_grant.set(grant)

    def _parse_token(self, authorization: str) -> str | None:
        """Return the token in an `Authorization` header, or None if it has no accepted credentials."""
        scheme, _, credentials = authorization.partition(" ")
        if self._allow_basic_auth and scheme.lower() == "basic":
            with suppress(ValueError):
                return base64.b64decode(credentials).decode().partition(":")[2]
        return credentials.strip() if scheme.lower() == "bearer" else None


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_secret(path: str) -> bytes:
    """Return the contents of a key, certificate or tokens file. Raise OptionError if it is unreadable."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None


def _parse_grants(text: bytes) -> dict[str, AccessGrant]:
    """Parse the tokens TOML into grants keyed by token digest. Error messages never quote `text`."""
    try:
        entries = tomllib.loads(text.decode("utf-8-sig"))
    except ValueError:
        raise OptionError("The tokens are not valid TOML.") from None
    grants = {}
    for name, table in entries.items():
        try:
            entry = msgspec.convert(table, _TokenEntry)
        except msgspec.ValidationError as error:
            raise OptionError(f"The token [{name}] cannot be read: {error}.") from None
        secret = entry.token or entry.sha256 or ""
        if (entry.token is None) == (entry.sha256 is None) or len(secret) < _MIN_TOKEN_LENGTH:
            raise OptionError(
                f"[{name}] needs either 'token', of {_MIN_TOKEN_LENGTH} characters or more, or 'sha256'."
            )
        if (digest := _hash_token(entry.token) if entry.token else str(entry.sha256).lower()) in grants:
            raise OptionError(f"[{name}] has the same token as another entry.")
        grants[digest] = AccessGrant(entry.models, entry.calls)
    return grants


def _hash_token(token: str) -> str:
    """Return the SHA-256 hex digest of `token`."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
