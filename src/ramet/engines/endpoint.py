"""A `ChatModel` behind any OpenAI-style endpoint. Its weights are not ours to change, so it cannot be trained."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ramet.chat.messages import TOKEN_FIELDS, messages_of, without_token_fields
from ramet.chat.parsing import assistant_message, rechecked, split_reasoning
from ramet.engines.base import ChatModel, Dialogue, Weighed
from ramet.engines.settings import GenerationSettings
from ramet.errors import BadInput, EpisodeOver, NotScored, OutOfContext, RunError, describe
from ramet.loops import all_of
from ramet.records import FinishReason, Message, Prompt, Reply, Sampling, Turn
from ramet.web.client import Answer, Client, Unreachable

_LIKELIEST = 20
_CONTEXT_PHRASES = ("context_length_exceeded", "context length", "context window", "maximum model length")


@dataclass(frozen=True, slots=True)
class Endpoint(Dialogue, ChatModel):
    """Holds no state of an episode, so it is its own dialogue. `variables` go to the server's chat template."""

    client: Client
    model: str
    generation: GenerationSettings
    variables: Mapping[str, Any] = field(default_factory=dict)
    attempts: int = 3

    def open(self, *, ordered: bool = True) -> Dialogue:
        return self

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        path = "/chat/completions" if prompt.raw is None else "/completions"
        answer = await self.client.post(path, self._request(prompt, sampling, seed), attempts=self.attempts)
        _check_status(answer)
        body = answer.json()
        try:
            choice = body["choices"][0]
            said = choice["message"] if prompt.raw is None else {"content": choice["text"]}
            return Reply(self._message(said, prompt), _turn(body, choice, said))
        except (LookupError, TypeError, AttributeError, BadInput) as error:
            raise Unreachable(f"{answer.complaint()}, which is no completion ({describe(error)})") from error

    async def weigh(self, prompts: Sequence[Prompt], labels: Sequence[str]) -> list[Weighed | Exception]:
        return await all_of(self._weigh(prompt, labels) for prompt in prompts)

    async def _weigh(self, prompt: Prompt, labels: Sequence[str]) -> Weighed | Exception:
        """A label that is not among the likeliest tokens gets 0."""
        request = self._request(replace(prompt, max_new_tokens=1), Sampling(), 0)
        try:
            answer = await self.client.post(
                "/chat/completions", {"logprobs": True, "top_logprobs": _LIKELIEST} | request, attempts=self.attempts
            )
            _check_status(answer)
            body = answer.json()
        except (NotScored, EpisodeOver) as error:
            return error
        try:
            likeliest = body["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            chances = [
                sum(math.exp(t["logprob"]) for t in likeliest if t["token"].strip() == label) for label in labels
            ]
            return Weighed(tuple(chances), int((body.get("usage") or {}).get("prompt_tokens") or 0))
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            return Unreachable(f"{answer.complaint()}, which has no top_logprobs")

    def _request(self, prompt: Prompt, sampling: Sampling, seed: int) -> dict[str, Any]:
        generation = self.generation
        optional = {
            "prompt": prompt.raw,
            "messages": list(map(without_token_fields, prompt.messages)),
            "tools": prompt.tools,
            "max_tokens": min(filter(None, (generation.max_new_tokens, prompt.max_new_tokens)), default=None),
            "stop": [*(generation.stop_strings or ()), *prompt.stop_strings],
            "stop_token_ids": generation.stop_token_ids,
            "top_k": sampling.top_k,
            "chat_template_kwargs": {**self.variables, **prompt.variables},
        }
        request = {
            "model": self.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": seed >> 32,
        }
        request |= {key: value for key, value in optional.items() if value} | generation.extra_body
        return {key: value for key, value in request.items() if value is not None}

    def _message(self, said: dict[str, Any], prompt: Prompt) -> Message:
        """What the server has not parsed is parsed here, and what it has is checked."""
        (given,) = messages_of([without_token_fields(said) | {"role": "assistant"}], "message")
        reasoning, text = given.get("reasoning_content"), given["content"]
        if reasoning is None and self.generation.parse_reasoning and prompt.raw is None:
            reasoning, text = split_reasoning(text)
        prefix = f"call{len(prompt.messages):04d}"
        message = assistant_message(text, reasoning, () if "tool_calls" in given else prompt.tools, prefix)
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [
                rechecked(call["id"] or f"{prefix}{index}", call["function"], prompt.tools)
                for index, call in enumerate(calls)
            ]
        return message


def _check_status(answer: Answer) -> None:
    if answer.status in (401, 403, 404):
        raise RunError(f"{answer.complaint()}. Check its base_url, api_key and model name")
    if answer.status == 400:
        text = answer.text.lower()
        if any(phrase in text for phrase in _CONTEXT_PHRASES):
            raise OutOfContext(answer.complaint())
        if "max_turns_exceeded" in text:
            raise EpisodeOver(answer.complaint())


def _turn(body: dict[str, Any], choice: dict[str, Any], said: dict[str, Any]) -> Turn:
    """With the tokens, if they came in Gym's fields or in vLLM's."""
    reason: FinishReason = "length" if choice.get("finish_reason") == "length" else "end_token"
    if choice.get("finish_reason") in ("abort", "error"):
        raise BadInput(f"its finish_reason is {choice['finish_reason']}")
    prompt_ids, token_ids, logprobs = (said.get(name) for name in TOKEN_FIELDS)
    if not token_ids:
        prompt_ids, token_ids = body.get("prompt_token_ids"), choice.get("token_ids")
        logprobs = [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content") or ()]
    if prompt_ids and token_ids:
        return Turn(tuple(prompt_ids), tuple(token_ids), tuple(logprobs or ()), (), reason)
    usage = body.get("usage") or {}
    return Turn(
        (), (), (), (), reason, (int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0))
    )
