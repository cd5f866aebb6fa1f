"""A `ChatModel` on an engine that takes and gives token ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from ramet.chat.format import ChatFormat
from ramet.chat.transcript import SampledTurns, Transcript
from ramet.engines.barrier import BatchBarrier
from ramet.engines.base import ChatClient, LabelProbabilities, Request
from ramet.engines.settings import GenerationSettings
from ramet.errors import BadInput, Outage, OutOfContext, RunError, describe
from ramet.ids import Ids
from ramet.records import Message, Prompt, Reply, Sampling, Turn


@dataclass(frozen=True, slots=True)
class TokenModel:
    """The model as one environment sees it."""

    barrier: BatchBarrier
    chat: ChatFormat
    generation: GenerationSettings
    context_length: int
    vocabulary: int
    sampled_turns: SampledTurns = field(default_factory=SampledTurns)

    @property
    def control_texts(self) -> Sequence[str]:
        return self.chat.special_tokens

    def open(self, *, ordered: bool = True) -> ChatClient:
        return _TokenClient(self, self.barrier.open() if ordered else None)

    async def label_probabilities(
        self, prompts: Sequence[Prompt], labels: Sequence[str]
    ) -> list[LabelProbabilities | Exception]:
        written: list[tuple[int, ...] | Exception] = []
        for prompt in prompts:
            try:
                ids = _TokenClient(self, None).tokenize(prompt)
                self.check_fits(ids)
                written.append(ids)
            except (BadInput, OutOfContext) as error:
                written.append(error)
        first_tokens = [self.chat.encode(label)[0] for label in labels]
        usable = [ids for ids in written if isinstance(ids, tuple)]
        found = iter(await self.barrier.engine.next_token_probs(usable, first_tokens))
        return [LabelProbabilities(tuple(next(found)), len(ids)) if isinstance(ids, tuple) else ids for ids in written]

    def check_fits(self, ids: Sequence[int]) -> None:
        if len(ids) >= self.context_length:
            raise OutOfContext(f"the prompt has {len(ids)} tokens, and the context holds {self.context_length}")


class _TokenClient(ChatClient):
    def __init__(self, model: TokenModel, ticket: int | None) -> None:
        self._model = model
        self._ticket = ticket
        self._family = 0
        self._last_turn: Turn | None = None
        self._transcript = Transcript(model.chat, model.sampled_turns if ticket is None else None, model.context_length)

    async def reply(self, prompt: Prompt, sampling: Sampling, seed: int) -> Reply:
        model = self._model
        generation = self._model.generation
        problem = model.chat.problem(with_tools=bool(prompt.tools)) if prompt.raw is None else None
        if problem:
            raise RunError(problem)
        prompt_text, ids = self._write(prompt)
        model.check_fits(ids)
        if self._last_turn:  # So that a waiting call holds no copy of its prompt.
            ids = ids.stored_with(self._last_turn.prompt_ids)
        self._family = self._family or hash(ids)
        limits = (model.context_length - len(ids), generation.max_new_tokens, prompt.max_new_tokens)
        request = Request(
            ids,
            max_new_tokens=min(limit for limit in limits if limit is not None),
            sampling=sampling,
            seed=seed,
            stop_strings=(*(generation.stop_strings or ()), *prompt.stop_strings),
            stop_token_ids=prompt.stop_token_ids.union(generation.stop_token_ids or (), model.chat.end_ids),
            family=self._family,
            routes_from=self._num_routed(ids),
        )
        turn = self._stored(await model.barrier.generate(self._ticket, request))
        text, stop_string = self._text_of(turn, prompt)
        message = {"role": "assistant", "content": text}
        if prompt.raw is None:
            message = model.chat.read(text, prompt, prompt_text, cut_off=turn.finish_reason == "length")
        shown = self._shown_part(turn, text, prompt) if prompt.stop_strings else turn
        if shown and not self._has_dropped_calls(turn, prompt, prompt_text):
            self._transcript.add(prompt, message, shown)
        return Reply(message, turn, prompt if prompt.raw is None else None, stop_string=stop_string)

    def given(self, prompt: Prompt, message: Message, sampled: Turn | None = None) -> Reply:
        limit = self._model.context_length
        # A demonstration teaches the whole of its call, so none of that goes into its prompt.
        prompt_text, ids = self._write(prompt if sampled else replace(prompt, forced_tools=()))
        if sampled:
            turn = replace(sampled, prompt_ids=ids, routes=())
        else:
            turn = Turn(ids, self._transcript.reply_ids(prompt, prompt_text, message), (), (), "end_token")
            length = turn.num_prompt + turn.num_sampled
            if length > limit:
                raise OutOfContext(f"the conversation has at least {length} tokens, and the context holds {limit}")
        turn = self._stored(turn)
        if not (sampled and self._has_dropped_calls(turn, prompt, prompt_text)):
            self._transcript.add(prompt, message, turn, was_sampled=False)
        return Reply(message, turn)

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        return tuple(self._write(prompt)[1])

    def late_fault(self) -> Outage | None:
        if self._transcript.has_wrong_prompt():
            return Outage("the chat template has rewritten the middle of a long conversation, which a prompt missed")
        return None

    @contextmanager
    def outside_barrier(self) -> Iterator[None]:
        self.close()
        try:
            yield
        finally:
            if self._ticket is not None:
                self._model.barrier.reopen(self._ticket)

    def close(self) -> None:
        if self._ticket is not None:
            self._model.barrier.close(self._ticket)

    def _num_routed(self, ids: Ids) -> int:
        """How many of the prompt's tokens the last turn has routes for. Each turn gets those of its last one anew."""
        last = self._last_turn
        if last is None or not last.routes:
            return 0
        return min(ids.common_length(last.prompt_ids + last.token_ids[:-1]), len(ids) - 1)

    def _stored(self, turn: Turn) -> Turn:
        if turn.routes and self._last_turn:
            earlier = [span for span in self._last_turn.routes if span.start < turn.routes[0].start]
            turn = replace(turn, routes=(*earlier, *turn.routes))
        self._last_turn = turn.after(self._last_turn)
        return self._last_turn

    def _text_of(self, turn: Turn, prompt: Prompt) -> tuple[str, str | None]:
        """With the caller's stop string apart, as the OpenAI API does not give that back."""
        stops = (*(self._model.generation.stop_strings or ()), *prompt.stop_strings)
        text = self._model.chat.decode(turn, stops, continues=_starts_reply(prompt))
        stop_string = next((stop for stop in prompt.stop_strings if text.endswith(stop)), None)
        return text.removesuffix(stop_string or ""), stop_string

    def _shown_part(self, turn: Turn, text: str, prompt: Prompt) -> Turn | None:
        """The turn without the tokens of a stop string that was taken off, unless that starts within a token."""
        decode = partial(self._model.chat.decode, continues=_starts_reply(prompt))
        while turn.finish_reason == "stop_string" and len(decode(turn)) > len(text):
            turn = replace(turn, token_ids=turn.token_ids[:-1])
        return turn if decode(turn) == text else None

    def _has_dropped_calls(self, turn: Turn, prompt: Prompt, prompt_text: str) -> bool:
        """If so, the next prompt cannot extend the turn's ids: the model would see calls that were never made."""
        if not (prompt.single_call and prompt.tools):
            return False
        text, _ = self._text_of(turn, prompt)
        read = partial(self._model.chat.read, text, cut_off=turn.finish_reason == "length")
        return read(prompt, prompt_text) != read(replace(prompt, single_call=False), prompt_text)

    def _write(self, prompt: Prompt) -> tuple[str, Ids]:
        # One wrong id from a caller would fail the whole batch that it ran in.
        size = self._model.vocabulary
        if isinstance(prompt.raw, tuple) and not all(type(token) is int and 0 <= token < size for token in prompt.raw):
            raise BadInput(f"token ids should be whole numbers from 0 to {size - 1}")
        try:
            text, ids = self._transcript.prompt(prompt)
        except (OutOfContext, BadInput):
            raise
        except Exception as error:
            raise BadInput(f"the prompt cannot be written out: {describe(error)}") from error
        if not ids:
            raise BadInput("the prompt is empty")
        return text, ids


def _starts_reply(prompt: Prompt) -> bool:
    return bool(prompt.prefill or prompt.forced_tools)
