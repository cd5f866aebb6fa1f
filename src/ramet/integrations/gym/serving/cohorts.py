"""Gathers the rollouts of a group, where a caller sends each in a request of its own.

A member is known by its rollout index, or else by its content, so a repeat changes nothing and gets the same reply. A
group is scored when it is full, or at its deadline with those that have come if they are at least two. No request
waits beyond that.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ramet.chat.groups import GROUP_ID, group_key
from ramet.errors import Outage
from ramet.integrations.gym.rollouts import GROUP_SIZE, ROLLOUT_INDEX
from ramet.runtime.coroutines import cancel, within
from ramet.runtime.http.server import HttpError

T = TypeVar("T")
R = TypeVar("R")

_REMEMBERED_GROUPS = 4096


@dataclass(slots=True)
class _Cohort(Generic[T, R]):
    size: int
    members: dict[Hashable, T] = field(default_factory=dict)
    contents: dict[Hashable, Hashable] = field(default_factory=dict)
    full: asyncio.Event = field(default_factory=asyncio.Event)
    results: "asyncio.Task[dict[Hashable, R]]" = field(init=False)


class Cohorts(Generic[T, R]):
    """`score` gets a group's members in order, and gives a result for each. `discard` gets any that is not scored."""

    def __init__(
        self,
        score: Callable[[Sequence[T]], Awaitable[Sequence[R]]],
        *,
        size: int,
        timeout_s: float,
        discard: Callable[[T], None] = lambda _: None,
    ) -> None:
        self._score = score
        self._size = size
        self._timeout_s = timeout_s
        self._discard = discard
        self._open: dict[Hashable, _Cohort[T, R]] = {}
        self._closed: OrderedDict[Hashable, _Cohort[T, R]] = OrderedDict()
        self._running: set[asyncio.Task[Any]] = set()

    async def join(self, request: dict[str, Any], content: Hashable, member: T) -> R:
        """Raises `Outage` if the member cannot be scored with its group."""
        taken = False
        try:
            size = request.get(GROUP_SIZE, self._size)
            index = request.get(ROLLOUT_INDEX)
            if type(size) is not int or size < 1 or not (index is None or (type(index) is int and 0 <= index < size)):
                raise HttpError(422, f"{ROLLOUT_INDEX} should be a whole number below the size of a group, {size}")
            name = content if index is None else index
            cohort = self._find(request, name, content, size)
            if cohort.contents.setdefault(name, content) != content:
                raise HttpError(409, f"this group already has another rollout with the index {index}")
            taken = name not in cohort.members and not cohort.full.is_set()
            if taken:
                cohort.members[name] = member
                if len(cohort.members) == cohort.size:
                    self._close(group_key(request), cohort)
        finally:
            if not taken:
                self._discard(member)
        # Shielded, since one caller that hangs up must not cancel the others' result.
        return (await asyncio.shield(cohort.results))[name]

    async def close(self) -> None:
        await cancel(self._running)

    def _find(self, request: dict[str, Any], name: Hashable, content: Hashable, size: int) -> _Cohort[T, R]:
        key = group_key(request)
        closed = self._closed.get(key)
        if closed is not None:
            # Without an id, the same key comes again with the prompt's next group.
            if request.get(GROUP_ID) is None:
                if key not in self._open and closed.contents.get(name) == content:
                    return closed
            elif name in closed.contents:
                return closed
            else:
                raise Outage("its group has already been closed without it")
        if key not in self._open:
            cohort = self._open[key] = _Cohort(size)
            cohort.results = asyncio.create_task(self._run(key, cohort))
            self._running.add(cohort.results)
            cohort.results.add_done_callback(self._ended)
        return self._open[key]

    def _close(self, key: Hashable, cohort: _Cohort[T, R]) -> None:
        cohort.full.set()
        self._closed.pop(key, None)
        self._closed[key] = self._open.pop(key)
        if len(self._closed) > _REMEMBERED_GROUPS:
            self._closed.popitem(last=False)

    async def _run(self, key: Hashable, cohort: _Cohort[T, R]) -> dict[Hashable, R]:
        try:
            await within(self._timeout_s, cohort.full.wait())
        except TimeoutError:
            if not cohort.full.is_set():
                self._close(key, cohort)
        members, cohort.members = cohort.members, {}
        if len(members) < min(2, cohort.size):
            for member in members.values():
                self._discard(member)
            cohort.contents.clear()
            raise Outage(f"only {len(members)} of its group's {cohort.size} rollouts came within {self._timeout_s:g} s")
        names = sorted(members, key=lambda name: name if isinstance(name, int) else cohort.size)
        return dict(zip(names, await self._score([members[name] for name in names]), strict=True))

    def _ended(self, job: "asyncio.Task[Any]") -> None:
        self._running.discard(job)
        if not job.cancelled():
            job.exception()  # Marks it as seen, in case every caller has hung up.
