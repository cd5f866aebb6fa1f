"""The gateway's routes.

A call is tied to its rollout by the base URL `/rollouts/<id>/v1`, or by that id in the request's `metadata`, for an
agent that takes no URL but passes requests on. An id is random, and dies with its rollout. Under
`/rollouts/<id>/aside/v1` the same model answers, but nothing is recorded.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from aiohttp import web

from ramet.chat.messages import mapping_of
from ramet.gateway import requests
from ramet.gateway.anthropic import api as anthropic
from ramet.gateway.callers import Aside, Body, Caller
from ramet.gateway.completions import CHAT_COMPLETIONS, COMPLETIONS, generated
from ramet.gateway.exchange import Api, Exchange
from ramet.gateway.fields import check_fields
from ramet.gateway.redelivery import Deliveries
from ramet.gateway.responses import RESPONSES
from ramet.gateway.stored_responses import StoredResponses
from ramet.runtime.http.keepalive import EventStream, kept_alive
from ramet.runtime.http.server import LOOPBACK, HttpError, body_of, refusal, reply, serving

ROLLOUT_KEY = "ramet_rollout"

_STORED_OUTSIDE_ROLLOUTS = 64 << 20
_STREAM_OPTIONS = {"include_usage", "include_obfuscation"}


@dataclass(frozen=True, slots=True)
class _Rollout:
    caller: Caller
    aside: Aside | None
    stored: StoredResponses = field(default_factory=StoredResponses)
    deliveries: Deliveries = field(default_factory=Deliveries)

    async def caller_for(self, request: web.Request, body: Body) -> Caller:
        if "aside" not in request.match_info:
            return self.caller
        if self.aside is None:
            raise HttpError(404, "this rollout makes no calls aside")
        return self.aside(body)


class Gateway:
    """`unrecorded` gives the caller for a request that names no rollout. Without it, such a request is refused."""

    def __init__(self, model: str = "policy", unrecorded: Callable[[Body], Awaitable[Caller]] | None = None) -> None:
        self.model = model
        self._unrecorded = unrecorded
        self._stored = StoredResponses(_STORED_OUTSIDE_ROLLOUTS)
        self._rollouts: dict[str, _Rollout] = {}

    def serving(
        self, host: str = LOOPBACK, port: int = 0, token: str | None = None
    ) -> AbstractAsyncContextManager[str]:
        routes = [
            web.post("/rollouts/{rollout}/call", partial(self._answer, _call)),
            web.post("/rollouts/{rollout}/close", partial(self._answer, _close)),
        ]
        for prefix in ("/rollouts/{rollout}", "/rollouts/{rollout}/{aside:aside}", ""):
            routes += [
                web.post(f"{prefix}/v1/chat/completions", partial(self._serve, CHAT_COMPLETIONS)),
                web.post(f"{prefix}/v1/responses", partial(self._serve, RESPONSES)),
                web.post(f"{prefix}/v1/completions", partial(self._serve, COMPLETIONS)),
                web.post(f"{prefix}/inference/v1/generate", partial(self._answer, _generate)),
                web.post(f"{prefix}/tokenize", partial(self._answer, _tokenize)),
                web.post(f"{prefix}/v1/tokenize", partial(self._answer, _tokenize)),
            ]
            # Anthropic's client adds `/v1` to its base URL, even to one that ends in it.
            for base in (f"{prefix}/v1", f"{prefix}/v1/v1"):
                routes += [
                    web.post(f"{base}/messages", partial(self._serve, anthropic.MESSAGES)),
                    web.post(f"{base}/messages/count_tokens", partial(self._answer, anthropic.count_tokens)),
                    web.get(f"{base}/models", self._models),
                ]
        return serving(routes, host, port, token=token, error_body=_error_body)

    @contextmanager
    def admitting(self, caller: Caller, aside: Aside | None = None) -> Iterator[str]:
        """The id of a rollout, valid within the block."""
        rollout = secrets.token_hex(12)
        self._rollouts[rollout] = _Rollout(caller, aside)
        try:
            yield rollout
        finally:
            del self._rollouts[rollout]

    async def _exchange(self, request: web.Request) -> Exchange:
        body = await body_of(request)
        metadata = body.get("metadata")
        name = request.match_info.get("rollout") or (isinstance(metadata, dict) and metadata.get(ROLLOUT_KEY))
        if not name and self._unrecorded is not None:
            # Different clients may ask in the same words, so none is given what was sampled for an earlier request.
            return Exchange(request, body, self.model, self._unrecorded, self._stored, Deliveries())
        rollout = self._rollouts.get(str(name))
        if rollout is None:
            raise HttpError(404, "this rollout has ended" if name else "use the base URL that the rollout was given")
        caller_for = partial(rollout.caller_for, request)
        return Exchange(request, body, self.model, caller_for, rollout.stored, rollout.deliveries)

    async def _answer(self, answer: Callable[[Exchange], Awaitable[Body]], request: web.Request) -> web.Response:
        return await _whole(answer, await self._exchange(request))

    async def _serve(self, api: Api, request: web.Request) -> web.StreamResponse:
        exchange = await self._exchange(request)
        if exchange.body.get("stream"):
            return await _streamed(api, exchange)
        return await _whole(api.answer, exchange)

    async def _models(self, request: web.Request) -> web.Response:
        if anthropic.is_spoken_by(request):
            return reply(anthropic.models(self.model))
        model = {"id": self.model, "object": "model", "created": 0, "owned_by": "ramet"}
        return reply({"object": "list", "data": [model]})


async def _whole(answer: Callable[[Exchange], Awaitable[Body]], exchange: Exchange) -> web.Response:
    with kept_alive(exchange.request):
        return reply(await answer(exchange))


async def _streamed(api: Api, exchange: Exchange) -> web.StreamResponse:
    options = mapping_of(exchange.body.get("stream_options"), "stream_options")
    check_fields({name: value for name, value in options.items() if value}, _STREAM_OPTIONS, "stream_options.")
    stream = EventStream(exchange.request)
    try:
        with stream.kept_alive(api.ping):
            events = list(api.events(await api.answer(exchange), exchange.body))
    except Exception as error:
        if not stream.has_started:
            raise
        events = [api.error_event(refusal(error, exchange.request))]
    return await stream.finish(events)


def _error_body(error: HttpError, request: web.Request) -> Body:
    return anthropic.error_body(error) if anthropic.is_spoken_by(request) else error.body()


async def _generate(exchange: Exchange) -> Body:
    parameters = mapping_of(exchange.body.get("sampling_params"), "sampling_params")
    return await generated(replace(exchange, body=exchange.body | parameters))  # The other routes have them at the top.


async def _tokenize(exchange: Exchange) -> Body:
    body = exchange.body
    prompt = requests.chat_prompt(body) if "messages" in body else requests.completion_prompt(body)
    tokens = (await exchange.caller()).tokenize(prompt)
    return {"count": len(tokens), "tokens": tokens}


async def _call(exchange: Exchange) -> Body:
    """For Ramet's own servers, which need no tokens."""
    prompt = requests.chat_prompt(exchange.body)
    (result,) = await (await exchange.caller()).choices(prompt, 1)
    usage = (result.turn.num_prompt, result.turn.num_sampled)
    return {"message": result.message, "finish_reason": result.turn.finish_reason, "usage": usage}


async def _close(exchange: Exchange) -> Body:
    (await exchange.caller()).close()
    return {}
