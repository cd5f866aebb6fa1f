"""What a request demands of its reply: read from either OpenAI API, shown to a model, or sent on to an endpoint."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ramet.chat.messages import mapping_of, text_of
from ramet.errors import BadInput
from ramet.records import Prompt

_SCHEMA_KEYS = ("name", "description", "schema", "strict")


def constrained(prompt: Prompt, request: Mapping[str, Any]) -> Prompt:
    """The prompt with what the request demands of its reply. Tools that may not be called are left out."""
    parallel = request.get("parallel_tool_calls")
    if not isinstance(parallel, bool | None):
        raise BadInput(f"parallel_tool_calls should be true or false, not {parallel!r:.60}")
    wanted = request.get("response_format") or mapping_of(request.get("text"), "text").get("format")
    prompt = replace(prompt, single_call=parallel is False, response_format=_response_format(wanted))
    return _with_choice(prompt, request.get("tool_choice"))


def request_fields(prompt: Prompt) -> dict[str, Any]:
    """The prompt's constraints in the Chat Completions form."""
    fields: dict[str, Any] = {}
    if prompt.forced_tools:
        fields["tool_choice"] = _choice_of(prompt)
    if prompt.single_call:
        fields["parallel_tool_calls"] = False
    if prompt.response_format:
        fields["response_format"] = prompt.response_format
    return fields


def schema_of(response_format: Mapping[str, Any]) -> Mapping[str, Any]:
    schema: Mapping[str, Any] = response_format.get("json_schema", {}).get("schema", {"type": "object"})
    return schema


def with_format_shown(prompt: Prompt, escape: Callable[[str], str], *, in_system: bool) -> Prompt:
    """In the first message, so that each turn's prompt still extends the one before."""
    if prompt.response_format is None:
        return prompt
    roles = ("system", "user") if in_system else ("user",)
    messages = list(prompt.messages)
    index = next((index for index, message in enumerate(messages) if message["role"] in roles), None)
    if index is None:
        raise BadInput(f"a response format needs a {' or '.join(roles)} message, in which it is shown")
    parts = messages[index]["content"], escape(_instruction(prompt.response_format))
    messages[index] = messages[index] | {"content": "\n\n".join(filter(None, parts))}
    return replace(prompt, messages=tuple(messages), response_format=None)


def with_hints_as_variables(prompt: Prompt) -> Prompt:
    """Templates have a switch for reasoning, and few take `none` as an effort."""
    variables: dict[str, Any] = dict(prompt.hints)
    if variables.get("reasoning_effort") == "none":
        del variables["reasoning_effort"]
        variables["enable_thinking"] = False
    return replace(prompt, variables={**variables, **prompt.variables}) if variables else prompt


def _instruction(response_format: Mapping[str, Any]) -> str:
    """What the model is told. Models are trained on these words, so changing them changes every such prompt."""
    instruction = "Give your final answer as JSON alone, with no other text and no code fence."
    if response_format["type"] == "json_object":
        return f"{instruction} It must be an object."
    schema = json.dumps(schema_of(response_format), ensure_ascii=False)
    lines = [f"{instruction} It must fit this JSON Schema:", schema, response_format["json_schema"].get("description")]
    return "\n".join(filter(None, lines))


def _choice_of(prompt: Prompt) -> str | dict[str, Any]:
    if set(prompt.forced_tools) == set(prompt.tool_names):
        return "required"
    functions = [{"type": "function", "function": {"name": name}} for name in prompt.forced_tools]
    if len(functions) == 1:
        return functions[0]
    return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": functions}}


def _response_format(wanted: Any) -> dict[str, Any] | None:
    kind = wanted.get("type") if isinstance(wanted, dict) else None
    if not wanted or kind == "text":
        return None
    if kind == "json_object":
        return {"type": kind}
    if kind != "json_schema":
        raise BadInput(f"the response format's type should be text, json_object or json_schema, not {wanted!r:.60}")
    given = mapping_of(wanted.get("json_schema", wanted), "json_schema")
    if not isinstance(given.get("schema"), dict):
        raise BadInput("a response format of the type json_schema should have an object as its schema")
    text_of(given.get("description") or "", "the response format's description")
    return {"type": kind, "json_schema": {key: given[key] for key in _SCHEMA_KEYS if given.get(key) is not None}}


def _with_choice(prompt: Prompt, choice: Any) -> Prompt:
    if choice in (None, "auto"):
        return prompt
    if choice == "none":
        return replace(prompt, tools=())
    if choice == "required":
        if not prompt.tools:
            raise BadInput("tool_choice is required, but there are no tools")
        return replace(prompt, forced_tools=prompt.tool_names)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return _with_allowed(prompt, mapping_of(choice.get("allowed_tools", choice), "allowed_tools"))
    return replace(prompt, forced_tools=(_chosen_name(choice, prompt),))


def _with_allowed(prompt: Prompt, allowed: dict[str, Any]) -> Prompt:
    if allowed.get("mode") not in ("auto", "required") or not isinstance(allowed.get("tools"), list):
        raise BadInput("tool_choice's allowed_tools should have a list of tools, and the mode auto or required")
    names = {_chosen_name(each, prompt) for each in allowed["tools"]}
    tools = tuple(tool for tool in prompt.tools if tool["function"]["name"] in names)
    return _with_choice(replace(prompt, tools=tools), allowed["mode"])


def _chosen_name(choice: Any, prompt: Prompt) -> str:
    if not isinstance(choice, dict) or choice.get("type") != "function":
        raise BadInput(f"tool_choice should be auto, none, required, allowed_tools or a function, not {choice!r:.60}")
    name = mapping_of(choice.get("function", choice), "tool_choice's function").get("name")
    if name not in prompt.tool_names:
        raise BadInput(f"tool_choice names {name!r:.60}, which is none of the tools")
    return str(name)
