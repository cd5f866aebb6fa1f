"""What a row means: its mapped columns, its prompt, and the environment that it belongs to."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ramet.data.readers import BadRow
from ramet.records import Message, Prompt, Row

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def with_columns(row: Any, columns: Mapping[str, str]) -> Row:
    if not isinstance(row, dict):
        raise BadRow(f"a row should be an object with fields, not {type(row).__name__}")
    return row | {field: _column(row, column) for field, column in columns.items()} if columns else row


def _column(row: Row, name: str) -> Any:
    value: Any = row
    for key in [name] if name in row else name.split("."):
        if not isinstance(value, dict) or key not in value:
            raise BadRow(f"no column {name!r}; the row has {list(row)}")
        value = value[key]
    return value


def route(row: Row, environments: Collection[str]) -> str:
    """The environment that `agent_ref.name` or else `task_source` names, or the only one."""
    agent = row.get("agent_ref")
    if agent and not isinstance(agent, dict):
        raise BadRow("agent_ref should be an object with a name")
    name = (agent or {}).get("name") or row.get("task_source")
    if not name and len(environments) == 1:
        return next(iter(environments))
    if not isinstance(name, str) or name not in environments:
        problem = f"there is no environment {name!r}" if name else "neither agent_ref.name nor task_source is set"
        raise BadRow(f"{problem}; the config has {list(environments)}. The source's `env` key routes all its rows")
    return name


def prompt_of(row: Row, system_prompt: str | None = None) -> Prompt:
    """The prompt of a Gym row, or of a row with `prompt` or `messages`."""
    limit = None
    if (request := row.get("responses_create_params")) is not None:
        if not isinstance(request, dict):
            raise BadRow("responses_create_params should be an object")
        messages = _messages(request.get("input"), "responses_create_params.input")
        if request.get("instructions"):
            messages.insert(0, {"role": "system", "content": _text(request["instructions"], "instructions")})
        tools, limit = request.get("tools"), request.get("max_output_tokens")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise BadRow(f"max_output_tokens should be a whole number above 0, not {limit!r}")
    elif row.get("prompt") or ("prompt" in row and "messages" not in row):
        messages, tools = _messages(row["prompt"], "prompt"), row.get("tools")
    elif "messages" in row:
        messages, tools = _messages(_unquoted(row["messages"], "messages"), "messages"), row.get("tools")
    else:
        raise BadRow(
            f"no prompt, messages or responses_create_params; the row has {list(row)}. "
            "Name the column with the source's `columns: {prompt: ...}`"
        )
    if system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system_prompt})
    return Prompt(tuple(messages), _tools(tools) if tools else (), limit)


def _unquoted(value: Any, field: str) -> Any:
    """A table's cell holds a list as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadRow(f"{field} should be a list, or a list as JSON text ({error.msg})") from error


def _messages(value: Any, field: str) -> list[Message]:
    if isinstance(value, str) and value.strip():
        return [{"role": "user", "content": _text(value, field)}]
    if not isinstance(value, list) or not value:
        raise BadRow(f"{field} should be some text or a list of messages, not {value!r:.60}")
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def _message(item: Any, field: str) -> Message:
    if not isinstance(item, dict) or (item.get("type") or "message") != "message":
        raise BadRow(f"{field} should be a message with a role and content, not {item!r:.60}")
    if not isinstance(item.get("role"), str) or item["role"] not in _ROLES:
        raise BadRow(f"{field} has the role {item.get('role')!r}, which is none of {list(_ROLES)}")
    content = "" if item.get("content") is None and item.get("tool_calls") else _text(item.get("content"), field)
    # Columnar formats give every message every key, with nulls that a template would take for values.
    rest = {key: value for key, value in item.items() if value is not None and key != "type"}
    return rest | {"role": _ROLES[item["role"]], "content": content}


def _text(content: Any, field: str) -> str:
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRow(f"the content of {field} should be text, not {content!r:.60}")
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"the content of {field} holds half a character ({content[error.start]!r})") from error
    return content


def _tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Tools in the Chat Completions form, which is what chat templates take."""
    tools = _unquoted(value, "tools")
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools should be a list of objects")
    return tuple(
        tool if "function" in tool else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in tools
    )
