"""A row's own conversation as a group of one rollout, in the tokens that the sampler would have seen and drawn."""

from dataclasses import replace

from ramet.chat.demonstrations import demonstration_of
from ramet.errors import BadInput, OutOfContext
from ramet.records import Completion, PromptGroupRecord, Score, Task
from ramet.redaction import masked, masked_error
from ramet.rollout.episode import Route


def demonstrate(task: Task, route: Route) -> PromptGroupRecord:
    """A conversation that does not fit the context is skipped, never cut."""
    client = route.model.open(ordered=False)
    try:
        prompt = replace(task.prompt, messages=masked(task.prompt.messages), left_out=masked(task.prompt.left_out))
        pairs = demonstration_of(replace(prompt, tools=masked(prompt.tools)), masked(task.row))
        if not pairs:
            raise BadInput("its completion is empty")
        replies = tuple(client.given(*pair) for pair in (pairs[-1:] if route.only_last_reply else pairs))
    except (BadInput, OutOfContext) as error:
        return PromptGroupRecord(task, (), skipped=masked_error(str(error)), objective="sft")
    last_prompt, last_reply = pairs[-1]
    completion = Completion((*last_prompt.messages, last_reply), replies, Score(), tools=last_prompt.tools)
    return PromptGroupRecord(task, (completion,), objective="sft")
