"""Between an environment and a model: observations as text, and replies as actions."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from ramet.chat.calls import Malformed, read_json
from ramet.envs.openenv.session import InvalidAction
from ramet.errors import NotScored, Outage
from ramet.records import Tool
from ramet.runtime.encoding import dumps

ACT = "act"
LIST_TOOLS = {"type": "list_tools"}

Style: TypeAlias = Literal["text", "fields", "tools"]
"""An action is the reply's text, the arguments of the tool `act`, or a call of one of the environment's MCP tools."""

_HIDDEN = "metadata"
"""Every action and observation has it. It is for debugging, and may give the answer away."""
_OBJECT = re.compile(r'\{\s*"')
_INFRASTRUCTURE = ("transport_error", "timeout")


class ActionSchema:
    """The JSON schema that the server gives for its actions."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema
        self.fields = {name: field for name, field in schema.get("properties", {}).items() if name != _HIDDEN}

    @property
    def style(self) -> Style:
        kind = self.fields.get("type", {}).get("const")
        is_bare = not self.fields and self._schema.get("title") == "Action"
        if is_bare or kind in ("call_tool", "list_tools") or {"tool_name", "arguments"} <= self.fields.keys():
            return "tools"
        if len(self.fields) == 1 and _is_free_text(*self.fields.values()):
            return "text"
        return "fields"

    @property
    def tool(self) -> Tool:
        parameters = {key: value for key, value in self._schema.items() if key not in ("title", "description")}
        parameters["properties"] = self.fields
        description = self._schema.get("description") or "Take an action."
        return _tool(ACT, description, parameters)


def _is_free_text(field: Mapping[str, Any]) -> bool:
    options = [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]
    return all(option.get("type") == "string" and not option.keys() & {"enum", "const"} for option in options)


def _tool(name: str, description: str, parameters: Any) -> Tool:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def listed_tools(observation: Mapping[str, Any]) -> list[Tool]:
    """From the reply to `LIST_TOOLS`."""
    if not observation.get("tools"):
        raise NotScored(f"the environment lists no tools: {observation!r:.200}")
    return [_tool(each["name"], each["description"], each["input_schema"]) for each in observation["tools"]]


def written_action(answer: str) -> dict[str, Any]:
    """The JSON object that a reply without a tool call holds. If it has several, the last counts."""
    action = None
    opening = _OBJECT.search(answer)
    while opening:
        try:
            action, end = read_json(answer, opening.start())
        except Malformed:
            raise InvalidAction("the action is not valid JSON") from None
        opening = _OBJECT.search(answer, end)
    if action is None:
        raise InvalidAction(f"your reply holds no action; call the tool {ACT}")
    return dict(action)


def observation_text(observation: Mapping[str, Any]) -> str:
    """A line for each field that is not empty. Text that stands alone needs no name."""
    shown = {name: value for name, value in observation.items() if name != _HIDDEN and value not in (None, "", [], {})}
    values = list(shown.values())
    if len(values) == 1 and isinstance(values[0], str):
        return _text(values[0])
    return "\n".join(f"{name}: {_text(value)}" for name, value in shown.items())


def tool_failure(observation: Mapping[str, Any]) -> str | None:
    """What went wrong with a call of an MCP tool. Raises `Outage` if that was not the model's doing."""
    error, result = observation.get("error"), observation.get("result")
    if isinstance(error, dict):
        if error.get("error_type") in _INFRASTRUCTURE:
            raise Outage(f"the tool {observation.get('tool_name')} failed: {error.get('message')}")
        return str(error.get("message"))
    if isinstance(result, dict) and result.get("is_error"):
        return result_text(observation)
    return str(error) if error else None


def result_text(observation: Mapping[str, Any]) -> str:
    """Of a call of an MCP tool. An environment may add fields of its own, which follow the result."""
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        blocks = (block.get("text", f"[{block.get('type')}]") for block in result["content"])
        result = "\n".join(blocks) or result.get("structured_content")
    others = {name: value for name, value in observation.items() if name not in ("tool_name", "result")}
    parts = ("" if result is None else _text(result), observation_text(others))
    return "\n".join(filter(None, parts))


def _text(value: Any) -> str:
    return value.encode(errors="replace").decode() if isinstance(value, str) else dumps(value).decode()
