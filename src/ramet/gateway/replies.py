"""From a reply to the body, or the events, that a route answers with.

A stream is the finished reply played back, since tool calls and reasoning are known only once all of it is parsed.
"""

import time
from collections.abc import Iterator
from typing import Any, TypeAlias

from ramet.chat import responses
from ramet.chat.calls import as_served
from ramet.chat.messages import token_fields
from ramet.records import Prompt, Reply

Body: TypeAlias = dict[str, Any]


def _token_name(token: int) -> str:
    """As vLLM does with `return_tokens_as_token_ids`."""
    return f"token_id:{token}"


def _served(reply: Reply) -> Reply:
    return Reply(as_served(reply.message), reply.turn)


def chat_completion(reply: Reply, request: Body, model: str) -> Body:
    reply = _served(reply)
    message = reply.message | token_fields(reply.turn)
    logprobs: Body | None = None
    if request.get("logprobs"):
        pairs = zip(map(_token_name, reply.turn.token_ids), reply.turn.logprobs, strict=False)
        logprobs = {"content": [{"token": t, "logprob": p, "bytes": None, "top_logprobs": []} for t, p in pairs]}
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]
    return _completion("chat.completion", {"message": message, "logprobs": logprobs}, reply, request, model)


def text_completion(reply: Reply, request: Body, model: str) -> Body:
    choice = {"text": reply.message["content"], "logprobs": None}
    if request.get("logprobs") is not None:
        tokens = list(map(_token_name, reply.turn.token_ids))
        choice["logprobs"] = {"tokens": tokens, "token_logprobs": reply.turn.logprobs}
    if request.get("return_token_ids"):
        choice["prompt_token_ids"] = reply.turn.prompt_ids
    return _completion("text_completion", choice, reply, request, model)


def generated(reply: Reply) -> Body:
    """A token is named both as vLLM names it on this route, and as `verifiers` expects."""
    turn = reply.turn
    pairs = zip(turn.token_ids, turn.logprobs, strict=False)
    choice = {
        "index": 0,
        "token_ids": turn.token_ids,
        "logprobs": {"content": [{"token": _token_name(t), "token_id": t, "logprob": p} for t, p in pairs]},
        "finish_reason": "length" if turn.finish_reason == "length" else "stop",
    }
    return {"request_id": responses.new_id("gen"), "choices": [choice]}


def _completion(kind: str, choice: Body, reply: Reply, request: Body, model: str) -> Body:
    turn = reply.turn
    reason = "tool_calls" if "tool_calls" in reply.message else "stop"
    choice = {"index": 0, **choice, "finish_reason": "length" if turn.finish_reason == "length" else reason}
    body = {
        "id": responses.new_id("cmpl"),
        "object": kind,
        "created": int(time.time()),
        "model": model,
        "choices": [choice],
        "usage": {
            "prompt_tokens": turn.num_prompt,
            "completion_tokens": turn.num_sampled,
            "total_tokens": turn.num_prompt + turn.num_sampled,
        },
    }
    if request.get("return_token_ids"):
        body["prompt_token_ids"] = turn.prompt_ids
        choice["token_ids"] = turn.token_ids
    return body


def response(reply: Reply | None, prompt: Prompt, model: str) -> Body:
    """Without a reply, an empty and incomplete response, which is how Gym's agents learn that a limit was met."""
    reply = reply and _served(reply)
    replies = [reply] if reply else []
    output = responses.items_of([reply.message if reply else {"role": "assistant", "content": ""}], replies)
    cut_short = reply is None or reply.turn.finish_reason == "length"
    return responses.response(output, replies, model=model, tools=prompt.tools, cut_short=cut_short)


def chunks(body: Body, request: Body) -> Iterator[Body]:
    """A completion of either kind, in pieces."""
    (choice,) = body["choices"]
    head = {key: body[key] for key in ("id", "object", "created", "model")}
    first = choice | {"finish_reason": None}
    empty: Body = {"text": ""}
    message = first.pop("message", None)
    if message:
        head["object"] = "chat.completion.chunk"
        calls = [call | {"index": index} for index, call in enumerate(message.get("tool_calls", ()))]
        first["delta"] = message | ({"tool_calls": calls} if calls else {})
        empty = {"delta": {}}
    yield head | {key: body[key] for key in body.keys() & {"prompt_token_ids"}} | {"choices": [first]}
    yield head | {"choices": [{"index": 0, **empty, "finish_reason": choice["finish_reason"]}]}
    options = request.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        yield head | {"choices": [], "usage": body["usage"]}


def response_events(body: Body) -> Iterator[Body]:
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
