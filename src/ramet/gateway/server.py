"""The gateway's routes.

A call is tied to its rollout by the base URL `/rollouts/<id>/v1`, or by that id in the request's `metadata`, for an
agent that takes no URL but passes requests on. An id is random, and dies with its rollout. Under
`/rollouts/<id>/aside/v1` the same model answers, but nothing is recorded.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol, Self, TypeAlias

from aiohttp import web

from ramet.chat.messages import mapping_of
from ramet.engines.base import ChatClient
from ramet.errors import EpisodeOver
from ramet.gateway import replies, requests
from ramet.gateway.replies import Body
from ramet.records import Prompt, Reply, Sampling
from ramet.runtime.encoding import dumps
from ramet.runtime.http.server import LOOPBACK, HttpError, body_of, reply, serving

ROLLOUT_KEY = "ramet_rollout"


class Caller(Protocol):
    """Whoever a request is made for. The caller decides the sampling, not the request."""

    async def call(self, prompt: Prompt) -> Reply: ...

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]: ...

    def close(self) -> None: ...


Aside: TypeAlias = Callable[[Body], Caller]


@dataclass(frozen=True, slots=True)
class UnrecordedCaller:
    """A caller for one request that names no rollout. `note` is told each reply."""

    chat_client: ChatClient
    sampling: Sampling
    seed: int
    note: Callable[[Reply, Sampling], None] = lambda *_: None

    @classmethod
    def of(cls, body: Body, chat_client: ChatClient, default: Sampling) -> Self:
        seed = abs(body["seed"]) if type(body.get("seed")) is int else secrets.randbits(62)
        return cls(chat_client, requests.sampling_of(body, default), seed)

    async def call(self, prompt: Prompt) -> Reply:
        result = await self.chat_client.reply(prompt, self.sampling, self.seed)
        self.note(result, self.sampling)
        return result

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        return self.chat_client.tokenize(prompt)

    def close(self) -> None:
        self.chat_client.close()


class Gateway:
    """`unrecorded` gives the caller for a request that names no rollout. Without it, such a request is refused."""

    def __init__(self, model: str = "policy", unrecorded: Callable[[Body], Awaitable[Caller]] | None = None) -> None:
        self.model = model
        self._unrecorded = unrecorded
        self._callers: dict[str, tuple[Caller, Aside | None]] = {}

    def serving(
        self, host: str = LOOPBACK, port: int = 0, token: str | None = None
    ) -> AbstractAsyncContextManager[str]:
        routes = [web.post("/rollouts/{rollout}/call", self._call), web.post("/rollouts/{rollout}/close", self._close)]
        for prefix in ("/rollouts/{rollout}", "/rollouts/{rollout}/{aside:aside}", ""):
            routes += [
                web.post(f"{prefix}/v1/chat/completions", self._chat),
                web.post(f"{prefix}/v1/responses", self._respond),
                web.post(f"{prefix}/v1/completions", self._complete),
                web.post(f"{prefix}/inference/v1/generate", self._generate),
                web.get(f"{prefix}/v1/models", self._models),
                web.post(f"{prefix}/tokenize", self._tokenize),
                web.post(f"{prefix}/v1/tokenize", self._tokenize),
            ]
        return serving(routes, host, port, token=token)

    @contextmanager
    def admitting(self, caller: Caller, aside: Aside | None = None) -> Iterator[str]:
        """The id of a rollout, valid within the block."""
        rollout = secrets.token_hex(12)
        self._callers[rollout] = caller, aside
        try:
            yield rollout
        finally:
            del self._callers[rollout]

    async def _caller(self, request: web.Request, body: Body) -> Caller:
        metadata = body.get("metadata")
        rollout = request.match_info.get("rollout") or (isinstance(metadata, dict) and metadata.get(ROLLOUT_KEY))
        if not rollout and self._unrecorded is not None:
            return await self._unrecorded(body)
        if str(rollout) not in self._callers:
            raise HttpError(404, "this rollout has ended" if rollout else "use the base URL that the rollout was given")
        caller, aside = self._callers[str(rollout)]
        if "aside" not in request.match_info:
            return caller
        if aside is None:
            raise HttpError(404, "this rollout makes no calls aside")
        return aside(body)

    async def _chat(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        result = await (await self._caller(request, body)).call(requests.chat_prompt(body))
        return _whole_or_chunks(replies.chat_completion(result, body, self.model), body)

    async def _complete(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        result = await (await self._caller(request, body)).call(requests.completion_prompt(body))
        return _whole_or_chunks(replies.text_completion(result, body, self.model), body)

    async def _generate(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        body |= mapping_of(body.get("sampling_params"), "sampling_params")  # The other routes have them at the top.
        result = await (await self._caller(request, body)).call(requests.generate_prompt(body))
        return reply(replies.generated(result))

    async def _respond(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        prompt = requests.response_prompt(body)
        try:
            result = await (await self._caller(request, body)).call(prompt)
        except EpisodeOver:
            result = None
        response = replies.response(result, prompt, self.model)
        if not body.get("stream"):
            return reply(response)
        events = (event | {"sequence_number": n} for n, event in enumerate(replies.response_events(response)))
        return _stream(b"event: %b\ndata: %b" % (str(event["type"]).encode(), dumps(event)) for event in events)

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "ramet"}
        return reply({"object": "list", "data": [model]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await body_of(request)
        prompt = requests.chat_prompt(body) if "messages" in body else requests.completion_prompt(body)
        tokens = (await self._caller(request, body)).tokenize(prompt)
        return reply({"count": len(tokens), "tokens": tokens})

    async def _call(self, request: web.Request) -> web.Response:
        """For Ramet's own servers, which need no tokens."""
        body = await body_of(request)
        result = await (await self._caller(request, body)).call(requests.chat_prompt(body))
        usage = (result.turn.num_prompt, result.turn.num_sampled)
        return reply({"message": result.message, "finish_reason": result.turn.finish_reason, "usage": usage})

    async def _close(self, request: web.Request) -> web.Response:
        (await self._caller(request, {})).close()
        return reply({})


def _whole_or_chunks(completion: Body, request: Body) -> web.Response:
    if not request.get("stream"):
        return reply(completion)
    return _stream([*(b"data: " + dumps(chunk) for chunk in replies.chunks(completion, request)), b"data: [DONE]"])


def _stream(events: Iterable[bytes]) -> web.Response:
    return web.Response(body=b"".join(event + b"\n\n" for event in events), content_type="text/event-stream")
