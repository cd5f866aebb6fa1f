"""An environment whose reward is a weighted sum of TRL's reward functions and a reward model."""

import asyncio
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

from ramet.chat.parsing.delimited import COMMON_REASONING
from ramet.envs.functions import RewardFunction
from ramet.envs.host.sessions import row_to_score, state_intact
from ramet.envs.reward_model import NAME, RewardModel
from ramet.envs.runner import ManagedEpisode, Results
from ramet.envs.scores import checked
from ramet.envs.trl import TrainerState, TrlFunction, TrlRollout
from ramet.errors import NotScored
from ramet.model.settings import RewardModelSettings
from ramet.records import Message, Row, Score, Turn
from ramet.runtime.clock import deadlines_paused
from ramet.runtime.coroutines import all_of


class Term(NamedTuple):
    function: TrlFunction
    score: Callable[..., Any]
    weight: float


class WeightedRewards(RewardFunction):
    """The session sets `model`, `max_steps` and the policy's `tokenizer`, which an endpoint lacks.

    TRL never runs two functions at once unless they are async, so the others hold `turn` and need not be thread-safe.
    """

    model: RewardModel | None = None
    max_steps = 0
    tokenizer: Any = None

    def __init__(self, terms: Sequence[Term], model: RewardModelSettings | None, turn: asyncio.Lock) -> None:
        super().__init__(None, together=True)
        self.gives_reward = True
        self._terms = sorted(terms, key=lambda term: term.function.is_async)
        self._turn = turn
        named = [(NAME, model.weight)] if model else []
        named += [(term.function.name, term.weight) for term in self._terms]
        self._weights: dict[str, float] = {}
        for number, (name, weight) in enumerate(named, 1):
            self._weights[f"{name}_{number}" if name in self._weights else name] = weight

    def check_row(self, row: Row) -> None:
        for term in self._terms:
            term.function.check_row(row)

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        with self.model.expecting() if self.model else nullcontext():
            faults = await asyncio.gather(*map(self.play, episodes), return_exceptions=True)
        played = [episode for episode, fault in zip(episodes, faults, strict=True) if fault is None]
        if not played:
            return faults
        by_term = [await self.model.score([episode.messages for episode in played])] if self.model else []
        if self._terms:
            with state_intact(played):
                by_term += await self._call_functions(played)
        rewards = map(self._total, zip(*by_term, strict=True))
        return [next(rewards) if fault is None else fault for fault in faults]

    async def _call_functions(self, episodes: Sequence[ManagedEpisode]) -> list[Any]:
        """As in TRL, those that are not async run in their order, and then the others at once."""
        versions = [version for episode in episodes for version in episode.replies[0].turn.versions[:1]]
        arguments = list(map(self._for_trl, episodes)), TrainerState(min(versions, default=0), self.max_steps)
        with deadlines_paused():
            await self._turn.acquire()
        try:
            results = [await term.score(*arguments) for term in self._terms if not term.function.is_async]
        finally:
            self._turn.release()
        return results + await all_of(term.score(*arguments) for term in self._terms if term.function.is_async)

    def _total(self, parts: Sequence[Any]) -> Score | BaseException:
        components: dict[str, float] = {}
        metrics: dict[str, float] = {}
        details: dict[str, Any] = {}
        for (name, weight), part in zip(self._weights.items(), parts, strict=True):
            if isinstance(part, BaseException):
                return part
            try:
                score = checked(part)
            except NotScored as reason:
                return reason
            metrics |= score.metrics
            details |= score.details
            for value in score.components.values():
                components[name], metrics[name] = weight * value, value
        return Score(None, components, metrics, details)

    def _for_trl(self, episode: ManagedEpisode) -> TrlRollout:
        replies = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
        start = replies[-len(episode.replies)]
        prompt = episode.row.get("prompt") or episode.messages[:start]
        ids = _completion_ids([reply.turn for reply in episode.replies])
        tokenizer = self.tokenizer if ids else None
        completion: str | list[Message]
        if isinstance(prompt, str):
            completion = _whole_text(episode, tokenizer)
        elif self.runs_tools or getattr(tokenizer, "response_template", None):
            completion = _parsed(episode.messages[start:])
        else:
            completion = [{"role": "assistant", "content": _whole_text(episode, tokenizer)}]
        return TrlRollout(prompt, completion, ids or None, row_to_score(episode))


def _completion_ids(turns: Sequence[Turn]) -> list[int]:
    """With the tools' results, wherever a turn's prompt extends the one before."""
    ids = list(turns[0].token_ids)
    for earlier, turn in pairwise(turns):
        kept = turn.kept_from(earlier)
        if kept == len(earlier.prompt_ids) + len(earlier.token_ids):
            ids += turn.prompt_ids[kept:]
        ids += turn.token_ids
    return ids


def _whole_text(episode: ManagedEpisode, tokenizer: Any) -> str:
    """The last reply with its reasoning, whose tags many of these functions look for."""
    reply = episode.replies[-1]
    if tokenizer is not None:
        return str(tokenizer.decode(reply.turn.token_ids.tolist(), skip_special_tokens=True))
    reasoning = reply.message.get("reasoning_content")
    return COMMON_REASONING[0].write(reasoning, episode.answer) if reasoning else episode.answer


def _parsed(messages: Sequence[Message]) -> list[Message]:
    """TRL has a call's arguments as a mapping, and the tool's name in its result."""
    names: dict[str, str] = {}
    parsed = []
    for message in map(dict, messages):
        if message["role"] == "tool":
            message["name"] = names[message.pop("tool_call_id")]
        elif message.get("tool_calls"):
            functions = {call["id"]: call["function"] for call in message["tool_calls"]}
            names = {key: function["name"] for key, function in functions.items()}
            message["tool_calls"] = [
                {"type": "function", "function": function | {"arguments": json.loads(function["arguments"])}}
                for function in functions.values()
            ]
        parsed.append(message)
    return parsed
