"""OpenAI's Responses API."""

from collections.abc import Iterator

from ramet.chat import responses
from ramet.errors import BadInput, EpisodeOver
from ramet.gateway import requests
from ramet.gateway.callers import Body
from ramet.gateway.exchange import Api, Exchange
from ramet.records import Prompt, Reply
from ramet.runtime.http.keepalive import event
from ramet.runtime.http.server import HttpError

_ECHOED = ("instructions", "previous_response_id", "store", "tool_choice", "parallel_tool_calls", "text")


async def _answer(exchange: Exchange) -> Body:
    request = exchange.body
    _check(request)
    whole_input = exchange.stored.whole_input(request)
    prompt = requests.response_prompt(request | {"input": whole_input})
    try:
        reply = await exchange.reply(prompt)
    except EpisodeOver:
        reply = None
    response = _response(reply, prompt, exchange.model)
    if reply and request.get("store") is not False:
        exchange.stored.add(response, whole_input, reply.turn)
    return response | {key: request[key] for key in _ECHOED if request.get(key) is not None}


def _check(request: Body) -> None:
    if request.get("conversation"):
        raise BadInput("conversation is not supported: send previous_response_id, or the earlier items as input")
    # All else that can be included is of hosted tools, or is reasoning, which every response has in plain text.
    if "message.output_text.logprobs" in str(request.get("include")):
        raise BadInput("include: message.output_text.logprobs is not supported: the last item has generation_log_probs")


def _response(reply: Reply | None, prompt: Prompt, model: str) -> Body:
    """Without a reply, an empty and incomplete response, which is how Gym's agents learn that a limit was met."""
    replies = [reply] if reply else []
    output = responses.items_of([reply.message if reply else {"role": "assistant", "content": ""}], replies)
    cut_short = reply is None or reply.turn.finish_reason == "length"
    return responses.response(output, replies, model=model, tools=prompt.tools, cut_short=cut_short)


def _numbered_events(response: Body, _: Body) -> Iterator[bytes]:
    for number, data in enumerate(_events(response)):
        yield event(data | {"sequence_number": number}, data["type"])


def _events(body: Body) -> Iterator[Body]:
    yield {"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(body["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        emptied = {"message": {"content": []}, "function_call": {"arguments": ""}}.get(item["type"], {})
        yield {"type": "response.output_item.added", "output_index": index, "item": item | emptied}
        if item["type"] == "message":
            (part,) = item["content"]
            place |= {"content_index": 0}
            yield {"type": "response.content_part.added", **place, "part": part | {"text": ""}}
            yield {"type": "response.output_text.delta", **place, "delta": part["text"], "logprobs": []}
            yield {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []}
            yield {"type": "response.content_part.done", **place, "part": part}
        elif item["type"] == "function_call":
            yield {"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]}
            done = {"name": item["name"], "arguments": item["arguments"]}
            yield {"type": "response.function_call_arguments.done", **place, **done}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{body['status']}", "response": body}


def _error_event(error: HttpError) -> bytes:
    """The API has the fields at the top, but OpenAI's clients raise only for those under `error`."""
    fields = error.body()
    return event(fields["error"] | fields | {"type": "error", "sequence_number": 0}, "error")


RESPONSES = Api(_answer, _numbered_events, _error_event)
