"""The client of one of Ramet's own servers, which is given whole groups.

Their episodes make their model calls back through the gateway. So tools, user replies and group rewards all work as
they do in process, and what is trained on is the gateway's record.
"""

import asyncio
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from ramet.chat.constraints import request_fields
from ramet.envs.route_settings import RouteSettings
from ramet.envs.runner import ManagedEpisode
from ramet.errors import TRACEBACK, NotScored, error_of
from ramet.gateway.callers import Aside, UnrecordedCaller
from ramet.gateway.services import DEFAULT_CONCURRENCY, Services
from ramet.records import Score
from ramet.runtime.http.client import Client, within_file_limit
from ramet.runtime.seeds import seed_of


class GroupServer:
    def __init__(self, name: str, settings: RouteSettings) -> None:
        self._name = name
        self._concurrency = within_file_limit(settings.max_concurrency or DEFAULT_CONCURRENCY, files_each=2)
        self._slots = asyncio.Semaphore(self._concurrency)
        self._admission = asyncio.Lock()
        """One group takes its slots at a time, or several could each hold too few."""
        self._stack = AsyncExitStack()

    @cached_property
    def folder_with_ramet(self) -> str:
        """For the search path of another interpreter. Ramet's own folder may hold every package of this one."""
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ramet-"))
        Path(folder, "ramet").symlink_to(Path(__file__).parents[1])
        return folder

    def connect(self, services: Services) -> None:
        self._services = services
        # The group's own deadline bounds the call, and knows when it only waits for the model.
        url = services.urls[self._name]
        self._client = Client(url, f"the server {self._name}", token=services.token, connections=None, timeout_s=None)
        self._stack.push_async_callback(self._client.close)

    async def run(
        self, episodes: Sequence[ManagedEpisode], *, in_turns: bool = False, **fields: Any
    ) -> tuple[list[Score | NotScored], bool]:
        """The results, and whether they depend on each other. No batch waits for episodes that play `in_turns`."""
        async with AsyncExitStack() as stack:
            with ExitStack() as waiting:
                for episode in episodes:
                    waiting.enter_context(episode.suspended())
                async with self._admission:
                    for _ in episodes[: self._concurrency]:
                        await stack.enter_async_context(self._slots)
            if in_turns:
                for episode in episodes:
                    stack.enter_context(episode.outside_barrier())
            gateway = self._services.gateway
            request = {
                "row": episodes[0].row,
                "messages": episodes[0].prompt.messages,
                "tools": episodes[0].tools,
                "constraints": request_fields(episodes[0].prompt),
                "rollouts": [stack.enter_context(gateway.admitting(each, _aside(each))) for each in episodes],
                "indices": [episode.index for episode in episodes],
                "ordered": self._services.ordered,
                **fields,
            }
            body = (await self._client.post("/run_group", request)).json()
        results = [_apply_result(*pair) for pair in zip(episodes, body["results"], strict=True)]
        return results, body["together"]

    async def close(self) -> None:
        await self._stack.aclose()


def _aside(episode: ManagedEpisode) -> Aside:
    seeds = (seed_of(episode.seed, "aside", call) for call in count())
    return lambda body: UnrecordedCaller.of({"seed": next(seeds)} | body, episode.unrecorded_client(), episode.sampling)


def _apply_result(episode: ManagedEpisode, result: dict[str, Any]) -> Score | NotScored:
    episode.close()
    episode.messages = result.get("messages", episode.messages)
    episode.tool_errors = result.get("tool_errors", episode.tool_errors)
    if not result["error"]:
        return Score(**result["score"])
    traceback = result.get("score", {}).get("details", {}).get(TRACEBACK, "")
    return error_of(result.get("fault"), result["error"], traceback)
