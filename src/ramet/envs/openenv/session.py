"""OpenEnv's WebSocket protocol. One connection is one session, which has an environment of its own on the server."""

import asyncio
from contextlib import suppress
from typing import Any, NamedTuple, Self

import aiohttp

from ramet.envs.tools import ToolError
from ramet.errors import BadInput, NotScored, Outage, describe
from ramet.runtime.coroutines import cancel, within
from ramet.runtime.encoding import dumps, loads
from ramet.runtime.http.client import MAX_REPLY_BYTES

_CLOSING_S = 5
_ABORTING_S = 0.5
_MAX_ERROR_LENGTH = 300
_UNSERIALISABLE = ("<class 'ValueError'>", "<class 'AssertionError'>")
"""The server cannot write the complaint of an action's own validator as JSON. It says so, and ends the session."""


class Step(NamedTuple):
    observation: dict[str, Any]
    reward: float
    done: bool


class Full(Outage):
    """The server has refused a session. `limit` is how many it holds at once, if it has said."""

    def __init__(self, message: str, limit: object) -> None:
        super().__init__(message)
        self.limit = limit if isinstance(limit, int) and limit > 0 else None


class InvalidAction(ToolError):
    """The model is told why. After a `final` one, the session is gone."""

    def __init__(self, message: str, *, final: bool = False) -> None:
        super().__init__(message[:_MAX_ERROR_LENGTH])
        self.final = final


class StepRaised(InvalidAction):
    """The environment's own code has raised, which is how many refuse an illegal move."""


class Session:
    """A lost connection, or a reply outside the protocol, is an `Outage`. The caller bounds each wait."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, name: str) -> None:
        self._socket = socket
        self._name = name
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        # Pings are answered only while the socket is read, and the server would hang up during a long model call.
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, http: aiohttp.ClientSession, url: str, name: str) -> Self:
        """`name` stands for the server in errors."""
        try:
            session = cls(await http.ws_connect(f"{url}/ws", max_msg_size=MAX_REPLY_BYTES), name)
        except (aiohttp.ClientError, OSError) as error:
            raise Outage(f"{name} cannot be reached: {describe(error)}") from error
        try:
            # The server accepts every connection, so only a reply shows whether it had room.
            await session._ask({"type": "state"})
        except BaseException:
            await session.abort()
            raise
        return session

    async def reset(self, arguments: dict[str, Any]) -> Step:
        kind, data = await self._ask({"type": "reset", "data": arguments})
        if kind == "error":
            raise NotScored(f"{self._name} cannot reset: {_complaint(data)}")
        return self._step_of(data)

    async def step(self, action: dict[str, Any]) -> Step:
        kind, data = await self._ask({"type": "step", "data": action})
        if kind != "error":
            return self._step_of(data)
        if data.get("code") == "VALIDATION_ERROR":
            raise InvalidAction(f"the action is not valid: {_complaint(data)}")
        if data.get("code") == "EXECUTION_ERROR":
            raise StepRaised(_complaint(data))
        raise Outage(f"{self._name} has failed: {_complaint(data)}")

    async def close(self) -> None:
        """The server hangs up once it has freed the session's slot, so the next episode finds room."""
        try:
            with suppress(ConnectionError, TimeoutError):
                await self._socket.send_str('{"type": "close"}')
                await within(_CLOSING_S, asyncio.shield(self._reader))
        finally:
            await self.abort()

    async def abort(self) -> None:
        await cancel([self._reader])
        with suppress(TimeoutError):
            await within(_ABORTING_S, self._socket.close())

    async def _read(self) -> None:
        try:
            async for message in self._socket:
                if message.type is not aiohttp.WSMsgType.TEXT:
                    return
                self._replies.put_nowait(message.data)
        except ConnectionError:  # From answering a ping.
            pass
        finally:
            self._replies.put_nowait(None)

    async def _ask(self, request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The reply's type and data."""
        with suppress(ConnectionError):  # The server may have said why before it hung up.
            await self._socket.send_str(dumps(request).decode())
        text = await self._replies.get()
        if text is None:
            self._replies.put_nowait(None)
            raise Outage(f"{self._name} has closed the session")
        try:
            reply = loads(text.encode())
            kind, data = str(reply["type"]), dict(reply["data"])
        except (BadInput, LookupError, TypeError, ValueError) as error:
            raise Outage(f"{self._name} answered {text!r:.200}, which is no OpenEnv message") from error
        if kind == "error":
            self._check_alive(request, data)
        return kind, data

    def _check_alive(self, request: dict[str, Any], error: dict[str, Any]) -> None:
        code, message = error.get("code"), _complaint(error)
        if code == "CAPACITY_REACHED":
            raise Full(f"{self._name} is full: {message}", error.get("max_sessions"))
        if code == "SESSION_ERROR" and request["type"] == "step" and message.endswith(_UNSERIALISABLE):
            raise InvalidAction("the action is not valid", final=True)
        if code in ("SESSION_ERROR", "FACTORY_ERROR"):
            raise Outage(f"{self._name} has ended the session: {message}")

    def _step_of(self, data: dict[str, Any]) -> Step:
        observation, reward = data.get("observation"), data.get("reward")
        if not isinstance(observation, dict) or not isinstance(reward, int | float | None):
            raise Outage(f"{self._name} answered {data!r:.200}, which is no observation")
        return Step(observation, float(reward or 0), bool(data.get("done")))


def _complaint(error: dict[str, Any]) -> str:
    """Pydantic's findings, if there are any."""
    findings = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.get("errors") or ()]
    return "; ".join(findings) or str(error.get("message"))
