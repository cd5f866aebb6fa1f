"""OpenAI's Chat Completions and Completions APIs, and vLLM's route for token ids."""

import time
from collections.abc import Iterator, Sequence

from ramet.chat.messages import token_fields
from ramet.chat.responses import new_id
from ramet.errors import BadInput
from ramet.gateway import requests
from ramet.gateway.callers import Body
from ramet.gateway.exchange import Api, Exchange
from ramet.records import Prompt, Reply
from ramet.runtime.http.keepalive import event
from ramet.runtime.http.server import HttpError

_MAX_CHOICES = 128


async def _chat_completion(exchange: Exchange) -> Body:
    replies = await _sample(exchange, requests.chat_prompt(exchange.body))
    return _completion("chat.completion", [_chat_choice(reply, exchange.body) for reply in replies], replies, exchange)


async def _text_completion(exchange: Exchange) -> Body:
    replies = await _sample(exchange, requests.completion_prompt(exchange.body))
    return _completion("text_completion", [_text_choice(reply, exchange.body) for reply in replies], replies, exchange)


async def generated(exchange: Exchange) -> Body:
    """A token is named both as vLLM names it on this route, and as `verifiers` expects."""
    turn = (await exchange.reply(requests.generate_prompt(exchange.body))).turn
    pairs = zip(turn.token_ids, turn.logprobs, strict=False)
    choice = {
        "index": 0,
        "token_ids": turn.token_ids,
        "logprobs": {"content": [{"token": _token_name(t), "token_id": t, "logprob": p} for t, p in pairs]},
        "finish_reason": "length" if turn.finish_reason == "length" else "stop",
    }
    return {"request_id": new_id("gen"), "choices": [choice]}


async def _sample(exchange: Exchange, prompt: Prompt) -> list[Reply]:
    count = 1 if exchange.body.get("n") is None else exchange.body["n"]
    if type(count) is not int or not 1 <= count <= _MAX_CHOICES:
        raise BadInput(f"n should be a whole number from 1 to {_MAX_CHOICES}, not {count!r:.60}")
    return await exchange.choices(prompt, count)


def _token_name(token: int) -> str:
    """As vLLM does with `return_tokens_as_token_ids`."""
    return f"token_id:{token}"


def _chat_choice(reply: Reply, request: Body) -> Body:
    message = reply.message | token_fields(reply.turn)
    logprobs: Body | None = None
    if request.get("logprobs"):
        pairs = zip(map(_token_name, reply.turn.token_ids), reply.turn.logprobs, strict=False)
        logprobs = {"content": [{"token": t, "logprob": p, "bytes": None, "top_logprobs": []} for t, p in pairs]}
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]
    return {"message": message, "logprobs": logprobs}


def _text_choice(reply: Reply, request: Body) -> Body:
    choice = {"text": reply.message["content"], "logprobs": None}
    if request.get("logprobs") is not None:
        tokens = list(map(_token_name, reply.turn.token_ids))
        choice["logprobs"] = {"tokens": tokens, "token_logprobs": reply.turn.logprobs}
    if request.get("return_token_ids"):
        choice["prompt_token_ids"] = reply.turn.prompt_ids
    return choice


def _completion(kind: str, choices: list[Body], replies: Sequence[Reply], exchange: Exchange) -> Body:
    with_ids = exchange.body.get("return_token_ids")
    for index, (choice, reply) in enumerate(zip(choices, replies, strict=True)):
        reason = "tool_calls" if "tool_calls" in reply.message else "stop"
        choice |= {"index": index, "finish_reason": "length" if reply.turn.finish_reason == "length" else reason}
        if with_ids:
            choice["token_ids"] = reply.turn.token_ids
    prompted = replies[0].turn.num_prompt
    sampled = sum(reply.turn.num_sampled for reply in replies)
    body = {
        "id": new_id("cmpl"),
        "object": kind,
        "created": int(time.time()),
        "model": exchange.model,
        "choices": choices,
        "usage": {"prompt_tokens": prompted, "completion_tokens": sampled, "total_tokens": prompted + sampled},
    }
    if with_ids:
        body["prompt_token_ids"] = replies[0].turn.prompt_ids
    return body


def chunks(body: Body, request: Body) -> Iterator[Body]:
    """A completion of either kind, in pieces."""
    head = {key: body[key] for key in ("id", "object", "created", "model")}
    prompt_ids = {key: body[key] for key in body.keys() & {"prompt_token_ids"}}
    for choice in body["choices"]:
        first = choice | {"finish_reason": None}
        empty: Body = {"text": ""}
        message = first.pop("message", None)
        if message:
            head["object"] = "chat.completion.chunk"
            calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", ()))]
            first["delta"] = message | ({"tool_calls": calls} if calls else {})
            empty = {"delta": {}}
        yield head | prompt_ids | {"choices": [first]}
        yield head | {"choices": [{"index": choice["index"], **empty, "finish_reason": choice["finish_reason"]}]}
        prompt_ids = {}
    options = request.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        yield head | {"choices": [], "usage": body["usage"]}


def _events(body: Body, request: Body) -> list[bytes]:
    return [*map(event, chunks(body, request)), b"data: [DONE]\n\n"]


def _error_event(error: HttpError) -> bytes:
    return event(error.body())


CHAT_COMPLETIONS = Api(_chat_completion, _events, _error_event)
COMPLETIONS = Api(_text_completion, _events, _error_event)
