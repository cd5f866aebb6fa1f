"""The Responses API's form of a request and of a reply, with the keys that Gym insists on."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ramet.chat.constraints import constrained
from ramet.chat.messages import mapping_of, messages_of, text_of, token_fields, token_limit, tools_of
from ramet.errors import BadInput
from ramet.records import Message, Prompt, Reply, Row, Tool


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def prompt_of(request: Any, prefix: str = "") -> Prompt:
    if not isinstance(request, dict):
        raise BadInput(f"{prefix.rstrip('.') or 'the request'} should be an object")
    messages = messages_of(request.get("input"), f"{prefix}input")
    if request.get("instructions"):
        system = [text_of(request["instructions"], "instructions")]
        if messages[0]["role"] == "system":
            system.append(messages[0]["content"])
            messages = messages[1:]
        messages = ({"role": "system", "content": "\n\n".join(system)}, *messages)
    variables = mapping_of(request.get("metadata"), "metadata").get("chat_template_kwargs")
    prompt = Prompt(
        messages,
        tools_of(request.get("tools")),
        token_limit(request, "max_output_tokens"),
        variables=mapping_of(variables, "chat_template_kwargs"),
    )
    return constrained(prompt, request)


def request_of(row: Row, messages: Sequence[Message], tools: Sequence[Tool]) -> dict[str, Any]:
    """A row's own `responses_create_params`, unless its prompt has another form or has been added to."""
    own: dict[str, Any] = row.get("responses_create_params") or {}
    if own and prompt_of(own).messages == tuple(messages) and (own.get("tools") or not tools):
        return own
    flat_tools = own.get("tools") or list(map(flat_tool, tools))
    return own | {"input": items_of(messages), "instructions": None, "tools": flat_tools}


def flat_tool(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "parameters": {}, "strict": False, **tool["function"]}


def items_of(messages: Iterable[Message], replies: Sequence[Reply] = ()) -> list[dict[str, Any]]:
    """The messages as output items. The last item of each that is one of the `replies` gets its token fields."""
    items: list[dict[str, Any]] = []
    waiting = list(replies)
    for message in messages:
        items += _items(message)
        reply = next((reply for reply in waiting if reply.message == message), None)
        if reply is not None:
            items[-1] |= token_fields(reply.turn)
            del waiting[: waiting.index(reply) + 1]
    return items


def _items(message: Message) -> Iterator[dict[str, Any]]:
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id", ""), "output": message["content"]}
        return
    if message["role"] != "assistant":
        yield {"type": "message", "role": message["role"], "content": message["content"]}
        return
    reasoning = message.get("reasoning_content")
    calls = message.get("tool_calls", ())
    if reasoning:
        yield {"type": "reasoning", "id": new_id("rs"), "summary": [{"type": "summary_text", "text": reasoning}]}
    if message["content"] or not calls:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        yield {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "completed", "content": [part]}
    for call in calls:
        identity = {"id": new_id("fc"), "call_id": call["id"]}
        yield {"type": "function_call", **identity, "status": "completed", **call["function"]}


def response(
    output: list[dict[str, Any]], replies: Sequence[Reply], *, model: str, tools: Sequence[Tool], cut_short: bool
) -> dict[str, Any]:
    """A Response object, whose usage is the sum over the replies."""
    prompted = sum(reply.turn.num_prompt for reply in replies)
    sampled = sum(reply.turn.num_sampled for reply in replies)
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "incomplete" if cut_short else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": list(map(flat_tool, tools)),
        "usage": {
            "input_tokens": prompted,
            "output_tokens": sampled,
            "total_tokens": prompted + sampled,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def output_messages(response: Any) -> tuple[Message, ...]:
    """The conversation that a Response adds to its input."""
    if not isinstance(response, dict) or not isinstance(response.get("output"), list):
        raise BadInput("response should be an object with a list as its output")
    return messages_of(response["output"], "response.output") if response["output"] else ()
