"""Checks access in front of every route: pages, web sockets, static files and /metrics alike."""

import inspect
from collections.abc import Callable
from typing import Any

from bokeh.server.auth_provider import AuthProvider
from bokeh.server.tornado import BokehTornado
from tornado.web import RequestHandler

from elasticboard.server.access import Access, Visit
from elasticboard.server.compat import PAGE_HANDLERS, allowed_origins


def has_login(provider: AuthProvider) -> bool:
    """Whether the server is behind Panel's login."""
    return bool(provider.get_user or provider.get_user_async)


async def _logged_in(handler: Any, provider: AuthProvider) -> bool | None:
    """Returns whether the visitor is logged in, or None if there is no login.

    Bokeh annotates these hooks as taking a request, and calls them with its handler.
    """
    if provider.get_user_async:
        return bool(await provider.get_user_async(handler))
    return bool(provider.get_user(handler)) if provider.get_user else None


def gate(access: Access) -> Callable[[type[RequestHandler]], type[RequestHandler]]:
    """Returns a function that puts the check in front of a handler."""
    guarded: dict[type[RequestHandler], type[RequestHandler]] = {}

    def guard(handler: type[RequestHandler]) -> type[RequestHandler]:
        if handler not in guarded:
            guarded[handler] = _guarded(handler, access)
        return guarded[handler]

    return guard


def _guarded(handler: type[RequestHandler], access: Access) -> type[RequestHandler]:
    async def prepare(self: RequestHandler) -> None:
        application, request = self.application, self.request
        assert isinstance(application, BokehTornado)
        provider = application.auth_provider
        in_url = access.accepts(request.query_arguments.get("token", []))
        bearer = request.headers.get("Authorization", "").partition(" ")[2]
        has_token = in_url or access.accepts([bearer]) or access.knows(self.get_cookie(access.cookie))
        # Panel's login pages are for those who are not logged in, and its own pages lead there.
        leads_to_login = has_login(provider) and (
            issubclass(handler, PAGE_HANDLERS) or any(handler is route[1] for route in provider.endpoints)
        )
        logged_in = leads_to_login or await _logged_in(self, provider)
        visit = Visit(request.host, request.headers.get("Origin"), has_token, logged_in)
        self.set_header("Referrer-Policy", "same-origin")
        if not in_url:  # a frame that rides on the cookie could trick somebody into pressing a button
            self.set_header("Content-Security-Policy", "frame-ancestors 'self'")
        if reason := access.refusal(visit, allowed_origins(application)):
            self.set_status(403)
            self.set_header("Content-Type", "text/plain; charset=utf-8")
            await self.finish(reason + "\n")
            return
        if in_url:
            over_tls = "https" in (request.protocol, request.headers.get("X-Forwarded-Proto"))
            secure: dict[str, Any] = {"secure": True} if over_tls else {}
            self.set_cookie(access.cookie, access.cookie_value, httponly=True, samesite="Lax", **secure)
        if inspect.isawaitable(rest := handler.prepare(self)):
            await rest

    def check_origin(self: RequestHandler, origin: str) -> bool:
        return True  # `prepare` has; Bokeh's own rule would refuse an SSH tunnel on another port

    members: dict[str, Any] = {"prepare": prepare, "check_origin": check_origin}
    return type(handler.__name__, (handler,), members)
