"""What a row means: its mapped columns, its prompt, and the environment that it belongs to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ramet.chat import responses
from ramet.chat.messages import messages_of, tools_of, unquoted, without_token_fields
from ramet.errors import BadInput
from ramet.records import Prompt, Row

PROMPT_FIELDS = ("prompt", "messages", "responses_create_params")


def with_columns(row: Any, columns: Mapping[str, str]) -> Row:
    if not isinstance(row, dict):
        raise BadInput(f"a row should be an object with fields, not {type(row).__name__}")
    return row | {field: _column(row, column) for field, column in columns.items()} if columns else row


def _column(row: Row, name: str) -> Any:
    value: Any = row
    for key in [name] if name in row else name.split("."):
        if not isinstance(value, dict) or key not in value:
            raise BadInput(f"no column {name!r}; the row has {list(row)}")
        value = value[key]
    return value


def route(row: Row, names: Mapping[str, str]) -> str:
    """The environment that `agent_ref.name` or else `task_source` names, or the only one. `names` includes aliases."""
    agent = row.get("agent_ref")
    if agent and not isinstance(agent, dict):
        raise BadInput("agent_ref should be an object with a name")
    name = (agent or {}).get("name") or row.get("task_source")
    if isinstance(name, str) and name in names:
        return names[name]
    environments = list(dict.fromkeys(names.values()))
    if not name and len(environments) == 1:
        return environments[0]
    problem = f"there is no environment {name!r}" if name else "neither agent_ref.name nor task_source is set"
    raise BadInput(f"{problem}; the config has {environments}. The source's `env` key routes all its rows")


def prompt_of(row: Row, system_prompt: str | None = None) -> Prompt:
    """The prompt of a Gym row, or of a row with `prompt` or `messages`."""
    if (request := row.get("responses_create_params")) is not None:
        prompt = responses.prompt_of(request, "responses_create_params.")
    elif row.get("prompt") or ("prompt" in row and "messages" not in row):
        prompt = Prompt(messages_of(row["prompt"], "prompt"), tools_of(row.get("tools")))
    elif "messages" in row:
        prompt = Prompt(messages_of(unquoted(row["messages"], "messages"), "messages"), tools_of(row.get("tools")))
    else:
        raise BadInput(
            f"no prompt, messages or responses_create_params; the row has {list(row)}. "
            "Name the column with the source's `columns: {prompt: ...}`"
        )
    # Rows made from rollouts may hold the ids of another model.
    prompt = replace(prompt, messages=tuple(map(without_token_fields, prompt.messages)))
    if system_prompt is None or prompt.messages[0]["role"] == "system":
        return prompt
    return replace(prompt, messages=({"role": "system", "content": system_prompt}, *prompt.messages))
