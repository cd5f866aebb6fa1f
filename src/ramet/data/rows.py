"""What a row means: its prompt, and the environment that it belongs to."""

from collections.abc import Mapping
from dataclasses import replace

from ramet.chat import responses
from ramet.chat.last_reply import LastAssistant, with_last_assistant_as
from ramet.chat.messages import messages_of, tools_of, without_token_fields
from ramet.data.layouts import conversation_in, conversation_or_text, is_sharegpt, with_system
from ramet.data.prompt_files import Template
from ramet.errors import BadInput
from ramet.records import Prompt, Row

PROMPT_FIELDS = ("prompt", "messages", "responses_create_params")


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


def prompt_of(
    row: Row,
    system_prompt: str | None = None,
    last_assistant: LastAssistant | None = None,
    template: Template | None = None,
) -> Prompt:
    """The prompt of a Gym row, of a row with `prompt` or `messages`, or what the template makes of any row."""
    if template is None:
        prompt, default = _as_written(row)
    else:
        prompt = Prompt(messages_of(template.fill(row), "prompt"), tools_of(row.get("tools")))
        default = "history"
    # Rows made from rollouts may hold the ids of another model.
    messages = tuple(map(without_token_fields, prompt.messages))
    if messages != prompt.messages:
        prompt = replace(prompt, messages=messages)
    prompt = with_last_assistant_as(last_assistant or default, prompt)
    if system_prompt is None or prompt.messages[0]["role"] == "system":
        return prompt
    return replace(prompt, messages=({"role": "system", "content": system_prompt}, *prompt.messages))


def _as_written(row: Row) -> tuple[Prompt, LastAssistant]:
    """The prompt, and what a final assistant message means by default in this layout."""
    request = row.get("responses_create_params")
    if request is not None:
        return responses.prompt_of(request, "responses_create_params."), "history"
    tools = tools_of(row.get("tools"))
    if row.get("prompt") or ("prompt" in row and "messages" not in row):
        value = row["prompt"]
        if isinstance(value, str):
            value = conversation_or_text(value)
        if is_sharegpt(value):
            return Prompt(messages_of(conversation_in(value, "prompt"), "prompt"), tools), "reference"
        return Prompt(messages_of(value, "prompt"), tools), "prefill"
    if "messages" in row:
        conversation = with_system(conversation_in(row["messages"], "messages"), row)
        return Prompt(messages_of(conversation, "messages"), tools), "reference"
    raise BadInput(
        f"no prompt, messages or responses_create_params; the row has {list(row)}. "
        "Name the column with the source's `columns: {prompt: ...}`"
    )
