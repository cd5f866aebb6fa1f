"""One session with an MCP server. A task of its own holds it, as the SDK must be left in the task that entered it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio
from mcp import Client, MCPError
from mcp.client import IncomingMessage, Transport
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from ramet.envs.mcp.transports import Refused
from ramet.errors import Bystander, Outage, describe
from ramet.runtime.processes.child import Output

T = TypeVar("T")

_CLOSING_S = 10


class Session:
    """It begins to open at once. `name` stands for the server in errors, and `output` is that of its process."""

    def __init__(self, name: str, transport: Transport, mode: str, timeout_s: float, output: Output | None) -> None:
        self._name = name
        self._output = output
        handler = output and partial(_note_stray_line, output)
        self._client = Client(transport, mode=mode, cache=None, validate_tool_results=False, message_handler=handler)
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout_s)
        self._settled = asyncio.Event()
        """Set once it has opened, or has failed to."""
        self._ending = asyncio.Event()
        self._failure = Outage(f"the session with {name} has ended")
        self.task = asyncio.create_task(self._hold(timeout_s))
        """It ends when nothing of the session is left, and raises nothing."""

    @property
    def has_ended(self) -> bool:
        return self._ending.is_set()

    async def request(self, send: Callable[[Client], Awaitable[T]], what: str, timeout_s: float) -> T:
        """Raises `MCPError` if the server has answered with one, and `Outage` for any other failure."""
        await self._settled.wait()
        if self.has_ended:
            raise await self._loss()
        try:
            async with asyncio.timeout(timeout_s):
                return await send(self._client)
        except TimeoutError as error:
            hang = f"{self._name} did not answer {what} within its timeout_s ({timeout_s:g} s)"
            self._end(Bystander(f"the session was ended, because {hang}"))
            await asyncio.wait([self.task])
            raise Outage(self.with_output(hang)) from error
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if isinstance(error.__cause__, Refused):
                raise Outage(f"{self._name} {error.__cause__}") from error.__cause__
            self._fail("was lost", error)
            raise await self._loss()  # noqa: B904
        except MCPError:
            raise
        except Exception as error:
            raise Outage(f"{self._name} gave no usable answer to {what}: {describe(error):.300}") from error

    def with_output(self, message: str) -> str:
        if self._output is None or not self._output.last_lines:
            return message
        return f"{message.removesuffix('.')}. {self._output.tail()}"

    async def close(self) -> None:
        self._end(self._failure)
        await asyncio.wait([self.task])

    async def _hold(self, timeout_s: float) -> None:
        try:
            with self._scope:
                async with self._client:
                    if not self.has_ended:
                        self._scope.deadline = math.inf
                    self._settled.set()
                    await self._ending.wait()
            self._end(Outage(f"{self._name} did not answer within its startup_timeout_s ({timeout_s:g} s)"))
        except Exception as error:
            self._fail("was lost" if self._settled.is_set() else "did not start a session", error)
        finally:
            self._settled.set()

    def _fail(self, what: str, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConnectionClosedError):
            error = error.__cause__ or error
        failure = Outage(f"{self._name} {what}: {str(error) or describe(error)}")
        failure.__cause__ = error
        self._end(failure)

    def _end(self, failure: Outage) -> None:
        """Only the first cause counts."""
        if not self.has_ended:
            self._failure = failure
            self._ending.set()
            self._scope.deadline = anyio.current_time() + (_CLOSING_S if self._settled.is_set() else 0)

    async def _loss(self) -> Outage:
        """A new error for each caller. It waits for the process to end, so as to have all its output."""
        await asyncio.wait([self.task])
        failure = self._failure
        loss = type(failure)(self.with_output(str(failure)))
        loss.__cause__ = failure.__cause__
        return loss


async def _note_stray_line(output: Output, message: IncomingMessage) -> None:
    """A line of standard output that is no message is output like any other."""
    if isinstance(message, ValidationError):
        output.write([str(message.errors()[0]["input"])])
