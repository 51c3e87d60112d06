"""One HTTP request, given to the app as uvicorn gives it.

httpx's transport for ASGI collects a whole response first, so it can neither read late nor hang up.
"""

import asyncio
import json
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlencode

from starlette.requests import ClientDisconnect

# Set in the handler's task, and so in every task that the request starts.
CURRENT: ContextVar["Connection | None"] = ContextVar("connection", default=None)


class Connection:
    def __init__(
        self,
        app: Any,
        route: str,
        sent: Mapping[str, Any] | None,
        reads: asyncio.Event | None = None,
        *,
        request_id: str = "",
        query: Mapping[str, object] | None = None,
    ) -> None:
        """With nothing `sent` it is a GET. Until it `reads`, its socket is full."""
        self.route, self.sent, self._reads = route, sent, reads
        self.status: int | None = None
        self.media_type = ""
        self.is_complete = self.has_hung_up = False
        self.body = bytearray()
        self.raised: BaseException | None = None
        self.calls: list[Any] = []  # to the engine
        self._closed = asyncio.Event()
        self._unsent: bytes | None = b"" if sent is None else json.dumps(sent).encode()
        headers = [(b"content-type", b"application/json")]
        headers += [(b"x-request-id", request_id.encode())] * bool(request_id)
        scope: dict[str, object] = {
            "type": "http",
            # From 2.4 on, a stream would not listen for a hang-up.
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": "GET" if sent is None else "POST",
            "scheme": "http",
            "path": route,
            "raw_path": route.encode(),
            "root_path": "",
            "query_string": urlencode(query or {}).encode(),
            "headers": headers,
            "client": ("127.0.0.1", 1),
            "server": ("127.0.0.1", 8000),
        }
        self.handler = asyncio.create_task(self._handle(app, scope))

    async def closed(self) -> "Connection":
        await self._closed.wait()
        return self

    def json(self) -> Any:
        return json.loads(self.body)

    def hang_up(self) -> None:
        self.has_hung_up = not self._closed.is_set()
        self._closed.set()

    def note(self, error: BaseException) -> None:
        # The first says only that the client has left, and the second wraps what came too late.
        if not isinstance(error, ClientDisconnect):
            self.raised = self.raised or (type(error) is RuntimeError and error.__cause__) or error

    async def _handle(self, app: Any, scope: dict[str, object]) -> None:
        CURRENT.set(self)
        try:
            await app(scope, self._receive, self._send)
        except Exception as error:  # noqa: BLE001 - uvicorn logs it, and closes the connection
            self.note(error)
        finally:
            self._closed.set()

    async def _receive(self) -> dict[str, object]:
        if self._unsent is None or self._closed.is_set():
            await self._closed.wait()
            return {"type": "http.disconnect"}
        body, self._unsent = self._unsent, None
        return {"type": "http.request", "body": body}

    async def _send(self, message: Mapping[str, Any]) -> None:
        if self.body and self._reads and not self._closed.is_set():
            await self._reads.wait()
        if message["type"] == "http.response.start":
            self.status = message["status"]
            kind = dict(message["headers"]).get(b"content-type", b"")
            self.media_type = kind.decode().partition(";")[0]
            return
        if self._closed.is_set():
            return
        self.body += message.get("body", b"")
        if not message.get("more_body"):
            self.is_complete = True
            self._closed.set()
