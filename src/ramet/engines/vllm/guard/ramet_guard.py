"""Middleware for a server that takes CUDA IPC handles.

They come pickled, on a route that vLLM's own key does not cover. Without this, any user of the machine could run code.
"""

import hmac
import os
from typing import Any

KEY_VARIABLE = "RAMET_VLLM_KEY"


class RequireKey:
    """Answers 401 to a POST that lacks the run's key."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope.get("method") != "POST" or hmac.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 401, "headers": []})
        await send({"type": "http.response.body", "body": b""})
