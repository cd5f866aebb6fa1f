"""Whether a reply missed what its request asked for, so that an agent's crash is the model's doing."""

import json
from collections.abc import Sequence
from itertools import takewhile

from ramet.chat.calls import INVALID_CALL
from ramet.chat.constraints import schema_of
from ramet.errors import BadInput
from ramet.gateway.schema_check import violation
from ramet.records import Message, Prompt, Reply
from ramet.runtime.encoding import loads


def last_miss(replies: Sequence[Reply]) -> str | None:
    """Of the last call alone, since an agent that has called again has survived what came before."""
    for reply in takewhile(lambda each: each is replies[-1] or _are_choices(each, replies[-1]), reversed(replies)):
        miss = reply.prompt and miss_of(reply.message, reply.prompt)
        if miss:
            return miss
    return None


def _are_choices(first: Reply, second: Reply) -> bool:
    return bool(first.turn.prompt_ids) and first.turn.prompt_ids == second.turn.prompt_ids


def miss_of(message: Message, prompt: Prompt) -> str | None:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if calls:
        return next(filter(None, (_miss_of_call(call, prompt) for call in calls)), None)
    if prompt.forced_tools:
        return "the reply has no tool call, although tool_choice demands one"
    if not message["content"].strip():
        return "the reply is empty"
    if prompt.response_format is None:
        return None
    try:
        value = loads(message["content"].encode())
    except BadInput:
        return "the reply is not JSON"
    problem = violation(value, schema_of(prompt.response_format))
    return problem and f"the reply does not fit the response format: {problem}"


def _miss_of_call(call: dict[str, str], prompt: Prompt) -> str | None:
    """Frameworks often carry typed output as a tool's arguments."""
    name = call["name"]
    if name == INVALID_CALL or name not in prompt.tool_names:
        return "the reply has an invalid tool call"
    if prompt.forced_tools and name not in prompt.forced_tools:
        return f"the reply calls {name}, which tool_choice does not allow"
    schema = prompt.tools[prompt.tool_names.index(name)]["function"].get("parameters")
    problem = violation(json.loads(call["arguments"]), schema)
    return problem and f"the arguments of {name} do not fit its schema: {problem}"
