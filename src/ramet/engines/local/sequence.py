"""A request in progress."""

from array import array
from collections.abc import Callable

import numpy as np

from ramet.engines.base import Request
from ramet.ids import Ids
from ramet.model.distribution import COUNTERS_PER_DRAW
from ramet.model.routing import Routes
from ramet.records import FinishReason, RouteSpan, Turn
from ramet.runtime.seeds import seed_of


class Sequence:
    """A request's tokens so far. It outlives any eviction from the cache."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("q", request.prompt_ids)
        self.max_length = len(request.prompt_ids) + request.max_new_tokens
        self.counter = seed_of(request.seed) >> 1
        """Where its next token's random numbers start. That follows from the seed and the token's place alone."""
        self.num_routed = request.routes_from
        """With router replay, the position of the first token whose routes it lacks."""
        self._routes: list[Routes] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        # A token holds at least a byte. One token more keeps a decoder from trimming a leading space.
        self._stop_span = 1 + max((len(stop.encode()) for stop in request.stop_strings), default=0)

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.counter += COUNTERS_PER_DRAW
        self._logprobs.append(logprob)
        self._versions.append(version)

    def add_routes(self, routes: Routes) -> None:
        self._routes.append(routes)
        self.num_routed += len(routes)

    def finish_reason(self, end_ids: frozenset[int], decode: Callable[[list[int]], str]) -> FinishReason | None:
        if self.tokens[-1] in end_ids or self.tokens[-1] in self.request.stop_token_ids:
            return "end_token"
        if self.request.stop_strings:
            tail = decode(self.tokens[-min(self._stop_span, len(self._logprobs)) :].tolist())
            if any(stop in tail for stop in self.request.stop_strings):
                return "stop_string"
        return "length" if len(self.tokens) == self.max_length else None

    def turn(self, reason: FinishReason) -> Turn:
        prompt = Ids(self.request.prompt_ids)
        routes = (RouteSpan(self.request.routes_from, np.concatenate(self._routes)),) if self._routes else ()
        return Turn(prompt, Ids(self.tokens[len(prompt) :]), self._logprobs, self._versions, reason, routes=routes)
