"""The Rulewood model server, and its clients."""

from typing import TYPE_CHECKING

from rulewood.utils.lazy_imports import create_lazy_getattr
from rulewood_service.errors import (
    DeadlineError,
    ForbiddenError,
    InvalidRequestError,
    KeyNotFoundError,
    ModelNotFoundError,
    OverloadedError,
    PreconditionError,
    ServiceError,
    UnauthenticatedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from rulewood_service.client.clients import AsyncClient, Client, Tls
    from rulewood_service.client.responses import Prediction
    from rulewood_service.server.app import Server

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineError",
    "ForbiddenError",
    "InvalidRequestError",
    "KeyNotFoundError",
    "ModelNotFoundError",
    "OverloadedError",
    "PreconditionError",
    "Prediction",
    "Server",
    "ServiceError",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
]

_EXPORT_MODULES = {
    "AsyncClient": "client.clients",
    "Client": "client.clients",
    "Prediction": "client.responses",
    "Server": "server.app",
    "Tls": "client.clients",
}

__getattr__ = create_lazy_getattr(__name__, _EXPORT_MODULES)
