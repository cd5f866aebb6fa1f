"""The answers, events and errors of the Messages API."""

import json
from collections.abc import Iterator

from aiohttp import web

from ramet.chat.messages import mapping_of
from ramet.chat.responses import new_id
from ramet.gateway.anthropic.blocks import blocks_of
from ramet.gateway.anthropic.requests import prompt_of
from ramet.gateway.callers import Body
from ramet.gateway.exchange import Api, Exchange
from ramet.records import Message, Prompt, Reply
from ramet.runtime.http.keepalive import event
from ramet.runtime.http.server import HttpError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


def is_spoken_by(request: web.Request) -> bool:
    return "anthropic-version" in request.headers or "/v1/messages" in request.path


async def count_tokens(exchange: Exchange) -> Body:
    prompt = prompt_of(exchange.body)
    return {"input_tokens": len((await exchange.caller()).tokenize(prompt))}


def models(name: str) -> Body:
    model = {"type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"data": [model], "has_more": False, "first_id": name, "last_id": name}


def error_body(error: HttpError) -> Body:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Agents know by these words that they should shorten their history.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}", **details}}


async def _answer(exchange: Exchange) -> Body:
    prompt = prompt_of(exchange.body)
    reply = await exchange.reply(prompt)
    stop_reason = _stop_reason(reply)
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": exchange.model,
        "content": blocks_of(_after_prefill(reply, prompt), mapping_of(exchange.body.get("thinking"), "thinking")),
        "stop_reason": stop_reason,
        "stop_sequence": reply.stop_string if stop_reason == "stop_sequence" else None,
        "usage": {"input_tokens": reply.turn.num_prompt, "output_tokens": reply.turn.num_sampled},
    }


def _after_prefill(reply: Reply, prompt: Prompt) -> Message:
    """A reply's message includes the prefill, but this API gives only the rest."""
    message = dict(reply.message)
    was_continued = prompt.prefill and (reply.prompt or prompt).prefill == prompt.prefill
    for key in ("reasoning_content", "content") if was_continued else ():
        given = prompt.left_out[-1].get(key, "")
        text = message.get(key, "")
        message[key] = text.removeprefix(given if text.startswith(given) else given.strip())
    return message


def _stop_reason(reply: Reply) -> str:
    if reply.turn.finish_reason == "length":
        return "max_tokens"
    if "tool_calls" in reply.message:
        return "tool_use"
    return "stop_sequence" if reply.stop_string else "end_turn"


def _events(message: Body, _: Body) -> Iterator[bytes]:
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    usage = message["usage"]
    opening: Body = message | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield _event("message_start", message=opening)
    for index, block in enumerate(message["content"]):
        emptied, deltas = _in_pieces(block)
        yield _event("content_block_start", index=index, content_block=block | emptied)
        for delta in deltas:
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=ending, usage=usage)
    yield _event("message_stop")


def _in_pieces(block: Body) -> tuple[Body, list[Body]]:
    """The fields that a block starts without, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    keys = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name, **fields}, name)


MESSAGES = Api(_answer, _events, lambda error: event(error_body(error), "error"), ping=_event("ping"))
