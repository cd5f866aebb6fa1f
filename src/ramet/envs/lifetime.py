"""Runs an episode's `start` and `release` in one asyncio task, however the episode ends.

A cancel scope, a task group or a `ContextVar` token can be closed only by the task that opened it. No existing task
will do: the one that plays an episode may be the user's, and ends before the group is scored and released.
"""

import asyncio
from collections.abc import Mapping
from contextvars import Context, ContextVar, copy_context
from typing import Any

from ramet.envs.base import Environment
from ramet.envs.calling import call
from ramet.envs.runner import ManagedEpisode


class Lifetime:
    """The task begins at once with `starter.start`, and ends with `releaser.release`."""

    def __init__(self, episode: ManagedEpisode, starter: Environment, releaser: Environment) -> None:
        loop = asyncio.get_running_loop()
        self._variables: dict[ContextVar[Any], Any] = {}
        """The context variables that `start` has set."""
        self._started: asyncio.Future[BaseException | None] = loop.create_future()
        self._releasing: asyncio.Future[Context] = loop.create_future()
        self._task = loop.create_task(self._run(episode, starter, releaser))

    async def started(self) -> None:
        """Wait for `start` as if it ran in the caller's task: cancel it with the caller, and raise its error."""
        try:
            error = await asyncio.shield(self._started)
        except asyncio.CancelledError:
            if not self._started.done():
                self._task.cancel()
                await asyncio.wait([self._started])
            raise
        if error is not None:
            raise error
        self.share_variables()

    def share_variables(self) -> None:
        """Show the caller's task the context variables that `start` has set."""
        _set_all(self._variables)

    async def release(self) -> None:
        if not self._releasing.done():
            self._releasing.set_result(copy_context())
        await self._task

    async def _run(self, episode: ManagedEpisode, starter: Environment, releaser: Environment) -> None:
        before = copy_context()
        failure = None
        try:
            await call(starter.start, episode)
        except (Exception, asyncio.CancelledError) as error:
            failure = error
            self._task.uncancel()
        after = copy_context()
        self._variables = {key: value for key, value in after.items() if key not in before or before[key] is not value}
        self._started.set_result(failure)
        try:
            # The code host tells by context variables which call a task works for, from the task's next step on.
            _set_all({**await self._releasing, **self._variables})
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            # A cancelled scope cancels every wait until it is closed, so the release cannot be put off.
            episode.suspect_calls.add_outage("a task group or a timeout that start had opened cancelled the episode")
        await call(releaser.release, episode)


def _set_all(variables: Mapping[ContextVar[Any], Any]) -> None:
    for variable, value in variables.items():
        variable.set(value)
