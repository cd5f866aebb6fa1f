"""Runs an agent program in its episode's workspace, whose only port leads to that episode's routes of the gateway."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from ramet.envs.runner import ManagedEpisode
from ramet.envs.workspace.files import HIDDEN_FIELD, needed_by, normalised
from ramet.envs.workspace.output import MAX_OUTPUT_BYTES, Outcome
from ramet.envs.workspace.supervisor import FOLDERS, OWN_FILES
from ramet.envs.workspace.toolset import Workspaces
from ramet.envs.workspace.workspace import Job
from ramet.runtime.coroutines import cancel
from ramet.runtime.encoding import dumps
from ramet.runtime.http.relay import Relay
from ramet.runtime.http.server import MAX_BODY_BYTES, HttpError

_ROW, _RESULT = f"{OWN_FILES}/row.json", f"{OWN_FILES}/result.json"
_KEPT_CHARS = 20_000
_READING_TIMEOUT_S = 60
_MAX_CONNECTIONS = 32
"""Each takes one of the run's own file descriptors."""
_PLAIN_PATH = r"{path:(/[\w-][\w.-]*)+}"


class SandboxedAgent:
    """`client_variables` gives the variables by which the program finds a base URL."""

    def __init__(
        self, workspaces: Workspaces, command: Sequence[str], client_variables: Callable[[str], Mapping[str, str]]
    ) -> None:
        self._workspaces = workspaces
        self._client_variables = client_variables
        self._command = [str(normalised(word)) if _is_file(word) else word for word in command]
        program, *arguments = self._command
        self._readable = [*needed_by(Path(program)), *map(Path, filter(_is_file, arguments))]

    async def run(self, base_url: str, episode: ManagedEpisode) -> tuple[Outcome, str]:
        """How it ended, and the result that it wrote, if any."""
        workspace = await self._workspaces.workspace_of(episode, self._readable)
        row = {field: value for field, value in episode.row.items() if field != HIDDEN_FIELD}
        await workspace.write(FOLDERS["/tmp"], {_ROW: dumps(row)})
        variables = self._workspaces.variables | {"RAMET_ROW": f"/tmp/{_ROW}", "RAMET_RESULT": f"/tmp/{_RESULT}"}
        with await workspace.listen() as listener:
            async with _forwarding(listener, base_url) as inner_url:
                variables |= self._client_variables(inner_url)
                outcome = await workspace.run(Job(self._command, variables, None, _KEPT_CHARS))
        # Read by a program inside, since the file may be a link or a pipe.
        reading = Job(["cat", f"/tmp/{_RESULT}"], variables, _READING_TIMEOUT_S, MAX_OUTPUT_BYTES)
        result = await workspace.run(reading)
        return outcome, "" if result.status else result.output


@asynccontextmanager
async def _forwarding(listener: socket.socket, base_url: str) -> AsyncIterator[str]:
    """Pass on what is below the base URL, and give the URL that stands for it."""
    relay = Relay()

    async def forward(request: web.Request) -> web.StreamResponse:
        query = request.rel_url.raw_query_string
        try:
            return await relay.stream(request, f"{base_url}{request.match_info['path']}{query and '?'}{query}")
        except HttpError as error:
            return error.response()

    base_path = urlsplit(base_url).path
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", base_path + _PLAIN_PATH, forward)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
    async with aclosing(relay):
        await runner.setup()
        assert runner.server is not None
        accepting = asyncio.create_task(_accept(listener, runner.server))
        try:
            host, port = listener.getsockname()
            yield f"http://{host}:{port}{base_path}"
        finally:
            await cancel([accepting])
            await runner.cleanup()


async def _accept(listener: socket.socket, server: web.Server) -> None:
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        connection, _ = await loop.sock_accept(listener)
        if len(server.connections) < _MAX_CONNECTIONS:
            await loop.connect_accepted_socket(server, connection)
        else:
            connection.close()
            await asyncio.sleep(0.01)


def _is_file(word: str) -> bool:
    return word.startswith("/") and Path(word).is_file()
