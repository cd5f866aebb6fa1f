"""Rollouts and their statistics as NeMo Gym writes them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median, stdev
from typing import Any

from ramet.chat import responses
from ramet.chat.calls import INVALID_CALL, all_as_served, as_served
from ramet.chat.groups import GROUP_ATTEMPT, GROUP_ID, TASK_INDEX
from ramet.chat.messages import mapping_of, tool_call
from ramet.envs.runner import ManagedEpisode
from ramet.errors import REWARD_RAISED, TRACEBACK, BadInput
from ramet.records import Completion, Reply, Task
from ramet.rollout.pass_at_k import majority_at, pass_at
from ramet.rollout.replay import replies_in

ROLLOUT_INDEX = "_ng_rollout_index"
GROUP_SIZE = "_ramet_group_size"

_STATISTICS: dict[str, Any] = {"mean": fmean, "max": max, "min": min, "median": median}
_MALFORMED = "malformed_replies"
"""Malformed calls are text in the output. This metadata key lets rescoring play them as the episode did."""


def group_fields(episode: ManagedEpisode) -> dict[str, Any]:
    """A server that scores whole groups identifies the episode's group, and its place there, by these."""
    group_id, attempt, size = episode.attempt
    return {GROUP_ID: group_id, GROUP_ATTEMPT: attempt, ROLLOUT_INDEX: episode.index, GROUP_SIZE: size}


def gym_response(completion: Completion, task: Task, model: str) -> dict[str, Any]:
    """The episode from the model's first reply on, with each call's token fields."""
    said = [reply.message for reply in completion.replies[:1]]
    start = min(len(task.prompt.messages), max(0, len(completion.messages) - 1))
    start = next((n for n, message in enumerate(completion.messages) if n >= start and message in said), start)
    served = [Reply(as_served(reply.message), reply.turn) for reply in completion.replies]
    output = responses.items_of(all_as_served(completion.messages[start:] if said else ()), served)
    tools = task.prompt.tools
    response = responses.response(output, completion.replies, model=model, tools=tools, cut_short=completion.truncated)
    metadata: dict[str, str] = {"end_reason": completion.end_reason}
    malformed = _malformed_replies(completion.replies)
    if malformed:
        metadata[_MALFORMED] = json.dumps(malformed)
    return response | {"metadata": metadata}


def _malformed_replies(replies: Sequence[Reply]) -> list[list[Any]]:
    """Each one's index, content and calls, with null for an invalid call."""
    found = []
    for index, reply in enumerate(replies):
        calls = reply.message.get("tool_calls", ())
        if calls and "tool_calls" not in as_served(reply.message):
            valid = [None if call["function"]["name"] == INVALID_CALL else call["function"] for call in calls]
            found.append([index, reply.message["content"], valid])
    return found


def _with_malformed_calls(replies: list[Reply], noted: Any) -> list[Reply]:
    try:
        for index, content, functions in json.loads(noted):
            message = replies[index].message
            invalid = {"error": "a malformed call", "text": message["content"]}
            functions = [function or {"name": INVALID_CALL, "arguments": json.dumps(invalid)} for function in functions]
            calls = [tool_call(f"call{index:04d}{n}", **function) for n, function in enumerate(functions)]
            replies[index] = Reply(message | {"content": content, "tool_calls": calls}, replies[index].turn)
    except (TypeError, ValueError, LookupError) as error:
        raise BadInput(f"response.metadata.{_MALFORMED} does not fit the response's output") from error
    return replies


def gym_rollout(completion: Completion, task: Task, model: str) -> dict[str, Any]:
    """What an agent's `/run` answers. Unlike Gym's, it keeps the whole row."""
    request = responses.request_of(task.row, task.prompt.messages, task.prompt.tools)
    line = task.row | {"responses_create_params": request, "response": gym_response(completion, task, model)}
    return line | verdict(completion)


def verdict(completion: Completion) -> dict[str, Any]:
    """Gym has no rollout without a reward, but marks one that must not be learned from."""
    if completion.error:
        failure = {"failure_reason": completion.error, "_ng_failure_class": completion.fault or "not_scored"}
        raised = {REWARD_RAISED: True} if TRACEBACK in completion.score.details else {}
        return {"reward": 0.0, "mask_sample": True, **failure, **raised}
    score = completion.score
    components = {"reward_components": score.components} if score.components else {}
    return {**score.metrics, **score.details, **components, "reward": score.reward, "mask_sample": False}


def gym_replies(line: dict[str, Any]) -> list[Reply]:
    messages = responses.output_messages(line.get("response"))
    if line.get("mask_sample") and not messages:
        return []
    count = mapping_of(line["response"].get("usage"), "usage").get("output_tokens")
    cut_short = bool(line["response"].get("incomplete_details"))
    replies = replies_in(messages, cut_short=cut_short, num_tokens=count if type(count) is int else 0)
    metadata = mapping_of(line["response"].get("metadata"), "metadata")
    return _with_malformed_calls(replies, metadata.get(_MALFORMED, "[]"))


def aggregate(rollouts: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """The reply of `/aggregate_metrics`. Masked rollouts are left out, and pass@k is in percent."""
    tasks: defaultdict[Any, list[dict[str, Any]]] = defaultdict(list)
    for rollout in rollouts:
        if not rollout.get("mask_sample") and isinstance(rollout.get("reward"), int | float):
            usage = (rollout.get("response") or {}).get("usage") or {}
            numbers = {key: value for key, value in (usage | rollout).items() if isinstance(value, int | float)}
            answer = rollout.get("extracted_answer")
            tasks[rollout.get(TASK_INDEX, 0)].append(numbers | {"_answer": None if answer is None else str(answer)})
    for group in tasks.values():
        group.sort(key=lambda rollout: rollout.get(ROLLOUT_INDEX, 0))
    overall = _statistics([rollout for group in tasks.values() for rollout in group]) | _passes(list(tasks.values()))
    return {
        "group_level_metrics": [
            {TASK_INDEX: index, "num_rollouts": len(group), **_statistics(group)} for index, group in tasks.items()
        ],
        "agent_metrics": overall,
        "key_metrics": {key: value for key, value in overall.items() if key.startswith("mean/")},
    }


def _statistics(rollouts: Sequence[dict[str, Any]]) -> dict[str, float]:
    statistics: dict[str, float] = {}
    for name in dict.fromkeys(key for rollout in rollouts for key in rollout):
        if not name.startswith("_") and name not in ("id", "mask_sample"):
            values = [float(rollout[name]) for rollout in rollouts if name in rollout]
            statistics |= {f"{kind}/{name}": function(values) for kind, function in _STATISTICS.items()}
            statistics[f"std/{name}"] = stdev(values) if len(values) > 1 else 0.0
    return statistics


def _passes(groups: Sequence[Sequence[dict[str, Any]]]) -> dict[str, float]:
    votes = [[(each["_answer"], each["reward"]) for each in group] for group in groups]
    passes: dict[str, float] = {}
    for k in range(1, max(map(len, groups), default=0) + 1):
        rewards = [[reward for _, reward in group] for group in votes if len(group) >= k]
        best = (pass_at(k, group if set(group) <= {0, 1} else group[:k]) for group in rewards)
        passes[f"pass@{k}/accuracy"] = 100 * fmean(best)
        passes[f"pass@1[avg-of-{k}]/accuracy"] = 100 * fmean(fmean(group[:k]) for group in rewards)
        if any(answer is not None for group in votes for answer, _ in group):
            passes[f"majority@{k}/accuracy"] = 100 * fmean(majority_at(k, group) for group in votes if len(group) >= k)
    return passes
