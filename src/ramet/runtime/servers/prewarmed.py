"""A server that is slow to load, and has to be loaded before there is a launcher, which then takes it over."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from ramet.runtime.processes.child import Command, Process, Write, running


class PrewarmedProcess:
    """`wake` tells the waiting process what it lacks of the command that the launcher would have run."""

    def __init__(self, wake: Callable[[Command], None]) -> None:
        self._wake = wake
        self._stack = AsyncExitStack()
        self._waiting: Process | None = None
        self._earlier_lines: deque[str] = deque(maxlen=10_000)
        self._write: Write = self._earlier_lines.extend

    async def start(self, command: Command, watch: Write) -> Process:
        def write(lines: list[str]) -> None:
            watch(lines)
            self._write(lines)

        self._waiting = await self._stack.enter_async_context(running(command, write))
        return self._waiting

    @asynccontextmanager
    async def running(self, command: Command, write: Write) -> AsyncIterator[Process]:
        """Serves as a `ServerSpec.run`. The command is run only if no process is waiting any more."""
        process, self._waiting = self._waiting, None
        async with self._stack.pop_all() as stack:
            if process is None or process.exited.done():
                process = await stack.enter_async_context(running(command, write))
            else:
                self._write = write
                write(list(self._earlier_lines))
                self._wake(command)
            yield process

    async def close(self) -> None:
        """End the process, unless it was taken over."""
        await self._stack.aclose()
