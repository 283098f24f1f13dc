"""Refusing requests that are too large, or that another site's page made, before reading them."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class Guards:
    """`hosts` are the names by which the service may be addressed, or None for any."""

    def __init__(self, app: ASGIApp, max_bytes: int, hosts: list[str] | None) -> None:
        self._app = app
        self._max_bytes = max_bytes
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        app = self._app if refusal is None else JSONResponse({"detail": refusal[1]}, refusal[0])
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "")
        if self._hosts is not None and urlsplit(f"//{host}").hostname not in self._hosts:
            return 403, f"address this service as {' or '.join(self._hosts)}"
        if "origin" in headers and urlsplit(headers["origin"]).netloc != host:
            return 403, "requests from other sites' pages are refused"
        if "transfer-encoding" in headers:
            return 413, f"send a Content-Length, of at most {self._max_bytes} bytes"
        if int(headers.get("content-length", 0)) > self._max_bytes:
            return 413, f"the body is larger than {self._max_bytes} bytes; send fewer samples"
        return None
