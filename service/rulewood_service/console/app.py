"""The console's routes and their access control."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rulewood.errors import RulewoodError
from rulewood.reports.model_view import ModelView
from rulewood_service.console.rendering import render_page_response
from rulewood_service.console.version_pages import TABS, PageContext
from rulewood_service.errors import InvalidRequestError, ModelNotFoundError, UnauthenticatedError
from rulewood_service.security.access import Authenticator, current_grant
from rulewood_service.transports.http.middleware import AccessMiddleware
from rulewood_service.transports.status import get_error_status, to_http_status
from rulewood_store import Store
from rulewood_store.operations import find_decisions

_MAX_CONCURRENT_REQUESTS, _VERSION_CACHE_SIZE, _MAX_LISTED_DECISIONS = 32, 8, 20
_MAX_FORM_BYTES = 2**20


def create_console_app(store: Store, authenticator: Authenticator, host: str) -> Starlette:
    """Create the console's ASGI application. Every page requires at least the `schema` permission."""
    handlers = _ConsoleHandlers(store)
    return Starlette(
        routes=[
            Route("/", handlers.render_models_page),
            Route("/decisions", handlers.render_decisions_page),
            Route("/models/{name}", handlers.render_model_page),
            Route("/models/{reference}/{tab}", handlers.render_version_page, methods=["GET", "POST"]),
        ],
        middleware=[
            Middleware(
                AccessMiddleware,
                authenticator,
                host,
                lambda *_: "schema",
                _MAX_CONCURRENT_REQUESTS,
                _render_error,
            )
        ],
        exception_handlers={
            RulewoodError: lambda _, error: _render_error(error),
            404: lambda *_: _render_error(ModelNotFoundError("There is no such page.")),
        },
    )


class _ConsoleHandlers:
    """The request handlers, with an LRU cache of loaded versions."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._load_model_view = lru_cache(_VERSION_CACHE_SIZE)(
            lambda reference, _digest: ModelView(store.load(reference))
        )

    def _get_model_view(self, reference: str) -> ModelView:
        """Return a version's view, cached by digest because an erasure changes a stored version."""
        return self._load_model_view(reference, self._store.version(reference).digest)

    def render_models_page(self, _: Request) -> Response:
        """Render the list of models that the caller may access."""
        grant = current_grant.get()
        versions_by_name = groupby(self._store.versions(), lambda version: version.name)
        models = [list(versions) for name, versions in versions_by_name if grant.allows_model(name)]
        return render_page_response("models.html", permissions=grant.permissions, models=models)

    def render_model_page(self, request: Request) -> Response:
        """Render a model's versions and alias history."""
        name, grant = request.path_params["name"].partition("@")[0], current_grant.get()
        grant.check_model_access(name)
        versions, history = self._store.versions(name), self._store.history(name)
        return render_page_response(
            "model.html", permissions=grant.permissions, name=name, versions=versions, history=history
        )

    def render_decisions_page(self, request: Request) -> Response:
        """Render the logged decisions whose decision id or request id is the `id` query parameter."""
        grant, identifier = current_grant.get(), request.query_params.get("id", "").strip()
        grant.require_permission("decisions")
        result = find_decisions(
            self._store, identifier, limit=_MAX_LISTED_DECISIONS, model_filter=grant.allows_model
        )
        return render_page_response(
            "decisions.html",
            404 if identifier and not result.decisions else 200,
            permissions=grant.permissions,
            identifier=identifier,
            decisions=result.decisions,
            is_truncated=result.is_truncated,
        )

    async def render_version_page(self, request: Request) -> Response:
        """Read the form of a POST request, then render a version's tab in a worker thread."""
        form = await _read_form(request) if request.method == "POST" else None
        return await run_in_threadpool(self._render_tab, request, form)

    def _render_tab(self, request: Request, form: Mapping[str, str] | None) -> Response:
        """Authorize the request and render one tab of a version's page."""
        reference, slug, grant = (
            request.path_params["reference"],
            request.path_params["tab"],
            current_grant.get(),
        )
        if slug not in TABS:
            raise ModelNotFoundError("There is no such page.")
        grant.require_permission(TABS[slug].required_permission)
        grant.check_model_access(reference)
        version = self._store.version(reference)
        model_view = self._load_model_view(str(version), version.digest)
        tabs = {
            key: tab
            for key, tab in TABS.items()
            if tab.required_permission in grant.permissions and tab.is_applicable(model_view)
        }
        if slug not in tabs:
            raise ModelNotFoundError(f"{version} is a {version.algorithm} model, which has no such page.")
        tab_context = tabs[slug].build_context(
            PageContext(self._store, self._get_model_view, version, model_view, request.query_params, form)
        )
        page_context = {
            "permissions": grant.permissions,
            "version": version,
            "model_view": model_view,
            "tabs": tabs,
            "slug": slug,
        }
        return render_page_response(f"{slug}.html", 200, **page_context, **tab_context)


async def _read_form(request: Request) -> dict[str, str]:
    """Read a URL-encoded form body of at most `_MAX_FORM_BYTES`."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            raise InvalidRequestError(f"The form body must be at most {_MAX_FORM_BYTES:,} bytes.")
    return dict(parse_qsl(body.decode(errors="replace")))


def _render_error(error: Exception) -> Response:
    """Render an error page, with a Basic authentication challenge if the caller is unauthenticated."""
    code, message = get_error_status(error)
    if is_unauthenticated := isinstance(error, UnauthenticatedError):
        message = "Sign in with any user name, and your token as the password."
    response = render_page_response("error.html", to_http_status(code), permissions=(), message=message)
    if is_unauthenticated:
        response.headers["WWW-Authenticate"] = 'Basic realm="Rulewood", charset="UTF-8"'
    return response
