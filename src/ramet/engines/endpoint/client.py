"""A `ChatModel` behind any OpenAI-style endpoint. Its weights are not ours to change, so it cannot be trained."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ramet.chat.calls import rechecked
from ramet.chat.constraints import request_fields, with_hints_as_variables
from ramet.chat.messages import TOKEN_FIELDS, messages_of, turn_of, without_token_fields
from ramet.chat.parsing.base import call_prefix
from ramet.engines.base import ChatClient, ChatModel, LabelProbabilities
from ramet.engines.endpoint.api_dialect import ApiDialect
from ramet.engines.endpoint.served_template import ServedTemplate
from ramet.engines.settings import GenerationSettings
from ramet.errors import (
    BadInput,
    Declined,
    EpisodeOver,
    Outage,
    OutOfContext,
    RequestFailed,
    RunError,
    as_not_scored,
    describe,
)
from ramet.ids import Ids
from ramet.records import FinishReason, Message, Prompt, Reply, Sampling, Turn
from ramet.runtime.coroutines import all_of
from ramet.runtime.encoding import loads
from ramet.runtime.http.client import Client, HttpResponse

_HINTS = ("reasoning_effort", "thinking_budget", "verbosity")
"""A model that has no such setting refuses them."""
_LIKELIEST = 20
_TRIAL_TOKENS = 2048
_CONTEXT_PHRASES = ("context_length_exceeded", "context length", "context window", "maximum model length")


@dataclass(frozen=True, slots=True)
class Endpoint(ChatClient, ChatModel):
    """Holds no state of an episode, so it is its own chat client. `variables` go to the server's chat template."""

    client: Client
    model: str
    generation: GenerationSettings
    variables: Mapping[str, Any] = field(default_factory=dict)
    attempts: int = 3
    template: ServedTemplate = field(default_factory=ServedTemplate)
    _dialect: ApiDialect = field(default_factory=ApiDialect)

    def open(self, *, ordered: bool = True) -> ChatClient:
        return self

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        try:
            return await self._reply(prompt, sampling, seed)
        except RequestFailed as error:
            raise as_not_scored(error) from error

    async def _reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        if prompt.prefill:
            raise BadInput("an endpoint takes no prefill, since it does not say whether it has continued one")
        path = "/chat/completions" if prompt.raw is None else "/completions"
        answer = await self._post(path, self.template.with_options(self._request(prompt, sampling, seed)))
        _check_status(answer)
        body = answer.json()
        try:
            choice = body["choices"][0]
            said = choice["message"] if prompt.raw is None else {"content": choice["text"]}
            _check_answered(said, choice)
            message = await self._message(said, choice, prompt)
            stop = next((stop for stop in prompt.stop_strings if stop == choice.get("stop_reason")), None)
            return Reply(message, _turn(body, choice, said), prompt if prompt.raw is None else None, stop_string=stop)
        except (LookupError, TypeError, AttributeError, BadInput) as error:
            raise Outage(f"{answer.complaint()}, which is no completion ({describe(error)})") from error

    async def label_probabilities(
        self, prompts: Sequence[Prompt], labels: Sequence[str]
    ) -> list[LabelProbabilities | Exception]:
        return await all_of(self._label_probabilities(prompt, labels) for prompt in prompts)

    async def _label_probabilities(self, prompt: Prompt, labels: Sequence[str]) -> LabelProbabilities | Exception:
        """A label that is not among the likeliest tokens gets 0."""
        request = self._request(replace(prompt, max_new_tokens=1), Sampling(), 0)
        try:
            answer = await self._post("/chat/completions", {"logprobs": True, "top_logprobs": _LIKELIEST} | request)
            _check_status(answer)
            body = answer.json()
        except RequestFailed as error:
            return as_not_scored(error)
        except (Declined, EpisodeOver) as error:
            return error
        try:
            likeliest = body["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            found = [sum(math.exp(t["logprob"]) for t in likeliest if t["token"].strip() == label) for label in labels]
            return LabelProbabilities(tuple(found), int((body.get("usage") or {}).get("prompt_tokens") or 0))
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            return Outage(f"{answer.complaint()}, which has no top_logprobs")

    async def _post(self, path: str, request: dict[str, Any]) -> HttpResponse:
        while True:
            sent = self._dialect.adapted(request)
            answer = await self.client.post(path, sent, attempts=self.attempts)
            if answer.status not in (400, 422):
                return answer
            self._dialect.learn_from(answer.text, sent, optional={*self.template.options, *_HINTS} - self._own_keys)
            if self._dialect.adapted(request) == sent:
                return answer

    @property
    def _own_keys(self) -> set[str]:
        """The fields of a request that the user's settings need, and that are never dropped."""
        return {*self.generation.extra_body, *(["stop_token_ids"] if self.generation.stop_token_ids else [])}

    def _request(self, prompt: Prompt, sampling: Sampling, seed: int) -> dict[str, Any]:
        generation = self.generation
        optional = {
            "prompt": prompt.raw,
            "messages": list(map(without_token_fields, prompt.messages)),
            "tools": prompt.tools,
            "max_tokens": min(filter(None, (generation.max_new_tokens, prompt.max_new_tokens)), default=None),
            "stop": [*(generation.stop_strings or ()), *prompt.stop_strings],
            "stop_token_ids": sorted(prompt.stop_token_ids.union(generation.stop_token_ids or ())),
            "top_k": sampling.top_k,
            "chat_template_kwargs": {**self.variables, **prompt.variables},
        }
        request: dict[str, Any] = {"model": self.model, "temperature": sampling.temperature, "top_p": sampling.top_p}
        request["seed"] = seed >> 32
        # OpenAI refuses parallel_tool_calls without tools.
        request |= request_fields(prompt if prompt.tools else replace(prompt, single_call=False)) | dict(prompt.hints)
        request |= {key: value for key, value in optional.items() if value} | generation.extra_body
        return {key: value for key, value in request.items() if value is not None}

    async def _message(self, said: dict[str, Any], choice: dict[str, Any], prompt: Prompt) -> Message:
        """What the server has not parsed is parsed here, and what it has is checked."""
        (given,) = messages_of([without_token_fields(said) | {"role": "assistant"}], "message")
        reasoning, text = given.get("reasoning_content"), given["content"]
        parses_reasoning = reasoning is None and self.generation.parse_reasoning and prompt.raw is None
        reader = self.template.reader
        if reader.parses_reasoning != parses_reasoning:
            reader = replace(reader, parses_reasoning=parses_reasoning)
        unparsed = replace(prompt, tools=()) if "tool_calls" in given else prompt
        at_limit = choice.get("finish_reason") == "length"
        message = reader.message(text, unparsed, cut_off=at_limit)

        is_parsed = "" in (said.get("reasoning"), said.get("reasoning_content")) or "tool_calls" in given
        is_enforced = prompt.response_format is not None and _is_json(text)  # So the server has allowed no reasoning.
        if parses_reasoning and not (is_parsed or is_enforced) and text and "reasoning_content" not in message:
            cut_off = at_limit or isinstance(choice.get("stop_reason"), str)
            prompt_text = await self.template.prompt_text(
                with_hints_as_variables(prompt), self._whole_text, cut_off=cut_off
            )
            if prompt_text:
                message = reader.message(text, unparsed, prompt_text, cut_off=at_limit)
        if reasoning:
            message["reasoning_content"] = reasoning
        if given.get("tool_calls"):
            message["tool_calls"] = [
                rechecked(call["id"] or f"{call_prefix(prompt)}{index}", call["function"], prompt.tools)
                for index, call in enumerate(given["tool_calls"][: 1 if prompt.single_call else None])
            ]
        return message

    async def _whole_text(self, prompt: Prompt) -> str:
        """The text of a reply that the run's own limits do not cut short. It is empty if the server refuses."""
        request = self._request(prompt, Sampling(), 0)
        request |= dict.fromkeys(request.keys() & {"max_tokens", "max_completion_tokens"}, _TRIAL_TOKENS)
        request.pop("stop", None)
        answer = await self._post("/chat/completions", request)
        return "" if answer.status == 400 else str(answer.json()["choices"][0]["message"].get("content"))


def _check_status(answer: HttpResponse) -> None:
    if answer.status in (401, 403, 404):
        raise RunError(f"{answer.complaint()}. Check its base_url, api_key and model name")
    if answer.status == 400:
        text = answer.text.lower()
        if any(phrase in text for phrase in _CONTEXT_PHRASES):
            raise OutOfContext(answer.complaint())
        if "content_filter" in text or "content_policy_violation" in text:
            raise Declined(answer.complaint())
        if "max_turns_exceeded" in text:
            raise EpisodeOver(answer.complaint())


def _is_json(text: str) -> bool:
    try:
        loads(text.encode())
    except BadInput:
        return False
    return True


def _check_answered(said: dict[str, Any], choice: dict[str, Any]) -> None:
    if choice.get("finish_reason") == "content_filter":
        raise Declined("the endpoint's content filter has withheld the reply")
    if said.get("refusal") and not said.get("content"):
        raise Declined(f"the endpoint has refused to answer: {said['refusal']!r:.200}")


def _turn(body: dict[str, Any], choice: dict[str, Any], said: dict[str, Any]) -> Turn:
    """The turn has the tokens if they came in Gym's fields or in vLLM's."""
    reason: FinishReason = "length" if choice.get("finish_reason") == "length" else "end_token"
    if choice.get("finish_reason") in ("abort", "error"):
        raise BadInput(f"its finish_reason is {choice['finish_reason']}")
    prompt_ids, token_ids, logprobs = (said.get(name) for name in TOKEN_FIELDS)
    if not token_ids:
        prompt_ids, token_ids = body.get("prompt_token_ids"), choice.get("token_ids")
        logprobs = [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content") or ()]
    if prompt_ids and token_ids:
        return turn_of(prompt_ids, token_ids, logprobs or (), reason)
    usage = body.get("usage") or {}
    counts = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    return Turn(Ids(), Ids(), (), (), reason, counts)
