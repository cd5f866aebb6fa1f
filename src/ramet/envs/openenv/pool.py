"""Gives each episode a session, and queues those for which no server has room.

A server tells its limit only by refusing a session, so each starts with all the slots that it may get, and loses the
surplus at its first refusal. An episode that waits is suspended: no batch waits for it, and its timeout is paused. The
wait still has an end. A server that holds none of our sessions, and gives none, is soon restarted or given up.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ramet.envs.openenv.session import Full, Session
from ramet.envs.runner import ManagedEpisode
from ramet.errors import Outage
from ramet.runtime.coroutines import within
from ramet.runtime.http.client import open_session
from ramet.runtime.servers.launcher import Fleet

logger = logging.getLogger(__name__)

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 1.0
_STUCK_S = 5.0
"""How long a launched server may stay full of abandoned sessions. One that hangs in a step never frees its slot."""


@dataclass(eq=False)
class Replica:
    """One server. Only a launched one can `restart`."""

    name: str
    url: str
    restart: Callable[[], None] | None = None
    slots: int = 0
    """Its entries in the queue, and those that episodes hold."""
    limit: float = math.inf
    sessions: int = 0
    """Those that episodes hold."""
    refusing_since: float | None = None
    given_up: tuple[float, str] = (-math.inf, "")
    """When, and why."""


class SessionPool:
    def __init__(
        self, replicas: Sequence[Replica], concurrency: int, timeout_s: float, fleet: Fleet, token: str | None = None
    ) -> None:
        self._timeout_s = timeout_s
        self._fleet = fleet
        self._http = open_session(token, {})
        self._free: asyncio.Queue[Replica] = asyncio.Queue()
        for number in range(concurrency):
            replica = replicas[number % len(replicas)]
            replica.slots += 1
            self._free.put_nowait(replica)

    @asynccontextmanager
    async def session(self, episode: ManagedEpisode) -> AsyncIterator[Session]:
        replica, session = await self._acquire(episode)
        try:
            yield session
            await session.close()
        except BaseException:
            await session.abort()
            raise
        finally:
            replica.sessions -= 1
            self._free.put_nowait(replica)

    async def close(self) -> None:
        await self._http.close()

    async def _acquire(self, episode: ManagedEpisode) -> tuple[Replica, Session]:
        asked = time.monotonic()
        while True:
            with episode.suspended():
                replica = await self._free.get()
            try:
                session = await self._open(replica, episode, asked)
            except BaseException:
                self._free.put_nowait(replica)
                raise
            if session is not None:
                return replica, session
            replica.slots -= 1

    async def _open(self, replica: Replica, episode: ManagedEpisode, asked: float) -> Session | None:
        """None if the slot is beyond the server's limit."""
        pause_s = _FIRST_PAUSE_S
        may_restart = True
        while replica.slots <= replica.limit:
            given_up_at, reason = replica.given_up
            if given_up_at > asked:  # Otherwise, all in the queue would wait as long again, one after another.
                raise Outage(reason)
            try:
                return await self._connect(replica)
            except Outage as refusal:
                if replica.slots > replica.limit:
                    break
                if self._is_stuck(replica, refusal):
                    self._give_up(replica, refusal, may_restart=may_restart)
                    may_restart = False
            with episode.suspended():
                await asyncio.sleep(pause_s)
                await self._fleet.recovered()
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        return None

    async def _connect(self, replica: Replica) -> Session:
        name = f"the server {replica.name}"
        try:
            session = await within(self._timeout_s, Session.open(self._http, replica.url, name))
        except Full as refusal:
            replica.limit = refusal.limit or replica.limit
            raise
        except TimeoutError as error:
            raise Outage(f"{name} gave no session within the timeout_s ({self._timeout_s:g} s)") from error
        replica.sessions += 1
        replica.refusing_since = None
        return session

    def _is_stuck(self, replica: Replica, refusal: Outage) -> bool:
        """Whether waiting is of no more use."""
        if not replica.restart and not isinstance(refusal, Full):
            return True
        if replica.sessions:
            return False
        replica.refusing_since = replica.refusing_since or time.monotonic()
        patience_s = min(self._timeout_s, _STUCK_S) if replica.restart else self._timeout_s
        return time.monotonic() - replica.refusing_since > patience_s

    def _give_up(self, replica: Replica, refusal: Outage, *, may_restart: bool) -> None:
        replica.refusing_since = None
        if replica.restart and may_restart:
            logger.warning("No episode gets a session, so the server %s is stopped: %s", replica.name, refusal)
            replica.restart()
        else:
            replica.given_up = time.monotonic(), str(refusal)
            raise refusal
