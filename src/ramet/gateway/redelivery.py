"""Gives a client's retry the replies that it has missed, so that none is trained without having been received.

If a client hangs up in time, its call is cancelled and nothing is recorded. But the reply may be on its way already.
OpenAI's and Anthropic's clients number their retries, which tells those from an agent that asks the same again.
"""

from collections import Counter, deque
from collections.abc import Awaitable, Callable

from aiohttp import web

from ramet.records import Reply
from ramet.runtime.http.relay import RETRY_HEADER

_REMEMBERED_REQUESTS = 4


class Deliveries:
    """What has become of a rollout's latest requests, by their digests."""

    def __init__(self) -> None:
        self._answered: deque[tuple[int, list[Reply]]] = deque(maxlen=_REMEMBERED_REQUESTS)
        self._unanswered: Counter[int] = Counter()

    async def replies(self, request: web.Request, sample: Callable[[], Awaitable[list[Reply]]]) -> list[Reply]:
        if RETRY_HEADER not in request.headers:
            return await sample()
        digest = hash((request.path, await request.read()))
        replies = None if request.headers[RETRY_HEADER] == "0" else self._missed(digest)
        if replies:
            return replies
        try:
            replies = await sample()
        except BaseException:
            self._unanswered[digest] += 1
            raise
        self._answered.append((digest, replies))
        return replies

    def _missed(self, digest: int) -> list[Reply] | None:
        if self._unanswered[digest]:
            self._unanswered[digest] -= 1
            return None  # Any replies to the same words were for another request.
        return dict(self._answered).get(digest)
