"""The episodes that the manager hands to an environment, which record every model call as it was sampled."""

import asyncio
import logging
import pickle
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias

from ramet.chat.calls import INVALID_CALL
from ramet.chat.last_reply import as_first_call
from ramet.chat.messages import TOKEN_FIELDS, num_common, without_token_fields
from ramet.engines.base import ChatClient, ChatModel
from ramet.envs.calling import finding_runaways
from ramet.envs.runner import GroupAttempt, Runner
from ramet.envs.tool_faults import SuspectCalls
from ramet.envs.toolsets import Toolset
from ramet.errors import BadInput, EpisodeOver, NotScored, Outage, OutOfContext, Runaway, RunError
from ramet.judges.attached import Judge
from ramet.records import (
    TRUNCATING,
    Completion,
    EndReason,
    Message,
    Objective,
    Prompt,
    Reply,
    Sampling,
    Score,
    Task,
    final_text,
)
from ramet.redaction import hiding, masked, masked_error, secrets_in_row
from ramet.rollout.replay import Replay
from ramet.runtime.clock import Clock
from ramet.runtime.seeds import seed_of

logger = logging.getLogger(__name__)

_MAX_HANG_UPS = 8
"""In a row. They use up no turn, so without a limit an impatient agent would keep the timeout paused for ever."""

ScoringListener: TypeAlias = Callable[[Task, str, Runaway | None], None]
"""Called for each answer as soon as its reward has returned, hung or crashed. It may raise `RunError`."""


@dataclass(frozen=True, slots=True)
class Route:
    """An environment, with the model, the judges and the limits that hold wherever its rows are run."""

    environment: Runner
    model: ChatModel
    max_turns: int
    timeout_s: float | None
    group_timeout_s: float | None = None
    judges: Sequence[Judge] = ()
    on_error: float | Literal["unscored"] | None = None
    objective: Objective = "reward"
    only_last_reply: bool = False
    """Of a demonstration."""

    @property
    def scores_groups(self) -> bool:
        return bool(self.judges) or self.environment.scores_together

    @property
    def needs_reward(self) -> bool:
        """Whether a rollout is lost if the environment gives it none."""
        if self.objective != "reward":
            return False
        return self.environment.gives_reward and not any(judge.settings.alone for judge in self.judges)


class EpisodeGroup:
    """What the episodes of one task share. `clock` is paused while any of them waits for the model or in a queue."""

    def __init__(
        self, task: Task, route: Route, sampling: Sampling, seed: int, size: int, listener: ScoringListener
    ) -> None:
        self.task = task
        self.route = route
        self.sampling = sampling
        self.seed = seed
        self.size = size
        self.secrets = secrets_in_row(task.row)
        self.attempt = 0
        self.clock = Clock()
        self.failure: RunError | None = None
        self._listener = listener
        self._attempt: asyncio.Timeout | None = None
        # Each episode unpickles a copy of its own, which is several times as fast as `deepcopy`.
        self.pickled = pickle.dumps((task.row, list(task.prompt.messages)))

    @cached_property
    def nonce(self) -> str:
        """Identifies the group to a server. The task's id could be repeated by a later validation or another run."""
        return secrets.token_hex(8)

    def hiding_secrets(self) -> AbstractContextManager[None]:
        """Only in errors: a task may be about its row's secrets, and its tools must then be able to show them."""
        return hiding(self.secrets, errors_only=True)

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        seconds = self.route.group_timeout_s or (self.route.timeout_s and 2 * self.route.timeout_s)
        complaint = f"the environment {self.task.env!r} gave no result within its group_timeout_s"
        try:
            async with asyncio.timeout(None) as self._attempt, self.clock.limit(seconds, complaint):
                yield
        finally:
            self._attempt = None

    def report_scoring(self, answer: str, runaway: Runaway | None) -> None:
        """If the listener stops the run, the attempt ends at once: each sibling might hang for as long again."""
        try:
            self._listener(self.task, answer, runaway)
        except RunError as failure:
            if self._attempt is not None and self.failure is None:
                self._attempt.reschedule(0)
            self.failure = self.failure or failure


class RecordedEpisode:
    """A `ManagedEpisode`. `call_refusal` says why a model call could not be made, and `fault` why one failed."""

    def __init__(self, group: EpisodeGroup, index: int, chat_client: ChatClient) -> None:
        self.runner = group.route.environment
        self.index = index
        self.row, self.messages = pickle.loads(group.pickled)
        self.tools = list(group.task.prompt.tools)
        self.state: dict[str, Any] = {}
        self.sampling = group.sampling
        self.replies: list[Reply] = []
        self.end_reason: EndReason = "completed"
        self.tool_errors = 0
        self.suspect_calls = SuspectCalls()
        self.toolsets: dict[str, Toolset] = {}
        self.on_close: list[Callable[[], object]] = []
        self.gave_up = False
        self.reward_failed = False
        self.is_bystander = False
        self.started = False
        self.played = False
        self.closed = False
        self.call_refusal: str | None = None
        self.fault: NotScored | None = None
        self._group = group
        self._chat_client = chat_client
        self._clock = Clock()
        self._scoring = False
        self._calling = asyncio.Lock()
        self._calls = 0
        self._hang_ups = 0
        self._history: tuple[Message, ...] = ()
        """The last prompt's messages and its reply."""
        self._offered = group.task.prompt.tools

    @property
    def answer(self) -> str:
        return final_text(self.replies)

    @property
    def truncated(self) -> bool:
        return self.end_reason in TRUNCATING

    @property
    def prompt(self) -> Prompt:
        row = self._group.task.prompt
        prompt = replace(row, messages=tuple(self.messages), tools=tuple(self.tools))
        # A call that was forced in every turn would never let the model answer.
        return replace(prompt, prefill="", forced_tools=()) if self.replies else prompt

    @property
    def can_be_scored_again(self) -> bool:
        return self.played and self.fault is None and self.runner.scores_again

    @property
    def attempt(self) -> GroupAttempt:
        return GroupAttempt(self._group.nonce, self._group.attempt, self._group.size)

    @property
    def seed(self) -> int:
        return seed_of(self._group.seed, self._group.task.group_id, self.index)

    @property
    def group_seed(self) -> int:
        return seed_of(self._group.seed, self._group.task.group_id)

    @property
    def activity(self) -> str | None:
        if self._calling.locked():
            return "with the model"
        if self._clock.waits:
            return "in a queue"
        if not self.closed:
            return "being played"
        return "being scored" if self._scoring else None

    @asynccontextmanager
    async def deadline(self, *, shared: bool = False) -> AsyncIterator[None]:
        group = self._group
        complaint = f"the environment {group.task.env!r} gave no result within its timeout_s"
        # A verifier may wait for siblings that are still being sampled.
        clock = group.clock if self.closed or shared else self._clock
        with self._being_scored() if self.closed else nullcontext():
            async with clock.limit(group.route.timeout_s, complaint):
                yield

    async def generate(self) -> str:
        (reply,) = await self._call(self.prompt, 1)
        self.messages.append(dict(reply.message))
        return self.answer

    async def choices(self, prompt: Prompt, count: int) -> list[Reply]:
        row = self._group.task.prompt
        if not self.replies:
            prompt = as_first_call(prompt, row)
        limit = min(filter(None, (prompt.max_new_tokens, row.max_new_tokens)), default=None)
        variables = {**row.variables, **prompt.variables}
        replies = await self._call(replace(prompt, max_new_tokens=limit, variables=variables), count)
        asked = prompt.messages if prompt.raw is None else ({"role": "user", "content": str(prompt.raw)},)
        self.messages = [*map(without_token_fields, asked), dict(replies[0].message)]
        return replies

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        return self._chat_client.tokenize(prompt)

    def unrecorded_client(self) -> ChatClient:
        return self._group.route.model.open(ordered=False)

    def adopt(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            self.replies.append(self._compact(reply))
            self.tool_errors += sum(c["function"]["name"] == INVALID_CALL for c in reply.message.get("tool_calls", ()))
            self.end_reason = "length" if reply.turn.finish_reason == "length" else "completed"

    @asynccontextmanager
    async def queued(self, slots: asyncio.Semaphore) -> AsyncIterator[None]:
        with self.suspended():
            await slots.acquire()
        try:
            yield
        finally:
            slots.release()

    @contextmanager
    def outside_barrier(self) -> Iterator[None]:
        with nullcontext() if self.closed else self._chat_client.outside_barrier():
            yield
        if self.closed:
            self._chat_client.close()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        with self._group.clock.paused(), self._clock.paused(), self.outside_barrier():
            yield

    def close(self) -> None:
        self.closed = True
        self._chat_client.close()
        while self.on_close:
            self.on_close.pop()()
        # An environment that asks for fewer replies than were saved still has to grade the last one.
        while isinstance(self._chat_client, Replay) and self._chat_client.unplayed:
            self.adopt([self._chat_client.unplayed.popleft()])
            self.messages.append(dict(self.replies[-1].message))

    def late_fault(self) -> NotScored | None:
        """One that shows only once the episode has been played."""
        return self.suspect_calls.outage() or self._chat_client.late_fault()

    def completion(self, score: Score, error: str | None = None) -> Completion:
        reason = "error" if error else self.end_reason
        messages = masked(self._shared(tuple(self.messages)))
        score = replace(score, details=masked(score.details, self._group.secrets))
        error = error and masked_error(error)
        return Completion(messages, tuple(self.replies), score, reason, self.tool_errors, error, tools=self._offered)

    def _compact(self, reply: Reply) -> Reply:
        """With only the ids and messages that it adds. Those are copied, since an environment may edit them."""
        turn = reply.turn.after(self.replies[-1].turn if self.replies else None)
        if reply.prompt is None:
            return replace(reply, turn=turn)
        messages = tuple(without_token_fields(m) if TOKEN_FIELDS[0] in m else m for m in reply.prompt.messages)
        kept = num_common(self._history, messages)
        added = tuple(map(dict, messages[kept:]))
        tools = self._offered if reply.prompt.tools == self._offered else reply.prompt.tools
        self._history = (*self._history[:kept], *added, reply.message)
        return Reply(reply.message, turn, replace(reply.prompt, messages=added, tools=tools), kept)

    def _shared(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """With the objects that the replies hold, in place of the copies that another process has sent back."""
        kept = num_common(self._history, messages)
        return self._history[:kept] + messages[kept:]

    @contextmanager
    def _being_scored(self) -> Iterator[None]:
        self._scoring = True
        try:
            with finding_runaways():
                yield
        except Runaway as runaway:
            self._group.report_scoring(self.answer, runaway)
            raise
        finally:
            self._scoring = False
        self._group.report_scoring(self.answer, None)

    async def _call(self, prompt: Prompt, count: int) -> list[Reply]:
        """One turn, whose replies are recorded all or none. The first is recorded last, which makes it the answer."""
        group = self._group
        async with self._calling:
            self._check_open()
            # A refused call counts too, or an agent that never gives up would keep the timeout paused.
            if self._calls >= group.route.max_turns and not isinstance(self._chat_client, Replay):
                self.end_reason = "max_turns"
                raise EpisodeOver(f"the episode has had its {group.route.max_turns} model calls (max_rollout_turns)")
            self._calls += 1
            numbers = range(len(self.replies), len(self.replies) + count)
            seeds = [seed_of(group.seed, group.task.group_id, self.index, number) for number in numbers]
            prompt = replace(prompt, messages=self._shared(prompt.messages))
            with self._noting_failure(), group.clock.paused(), self._clock.paused():
                shown = _without_secrets(prompt, self.replies, group.task.env)
                replies = [await self._chat_client.reply(shown, group.sampling, seed) for seed in reversed(seeds)]
            self._check_open()  # The agent may have finished without waiting for this.
            self._hang_ups = 0
            if shown.tools != self._offered:
                self._offered = shown.tools
            self.adopt(replies)
            return replies[::-1]

    def _check_open(self) -> None:
        if self.closed:
            raise BadInput("this episode is closed")
        if self._hang_ups >= _MAX_HANG_UPS:
            self.fault = Outage(
                f"the agent hung up on {_MAX_HANG_UPS} model calls in a row; raise its client's timeout"
            )
            raise self.fault

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """The environment may swallow a model call's error."""
        try:
            yield
        except asyncio.CancelledError:
            self._calls -= 1
            self._hang_ups += 1
            raise
        except (OutOfContext, BadInput) as error:
            self.call_refusal = str(error)
            if isinstance(error, OutOfContext):
                self.end_reason = "context"
            raise
        except EpisodeOver:
            self.end_reason = "max_turns"
            raise
        except RunError as failure:
            self._group.failure = failure
            raise
        except NotScored as error:
            self.fault = error
            raise


def _without_secrets(prompt: Prompt, replies: Sequence[Reply], environment: str) -> Prompt:
    """What the model has said itself stays, as its sampled tokens do."""
    said = {reply.message["content"] or "" for reply in replies}

    def is_own(message: Message) -> bool:
        return message.get("role") == "assistant" and str(message.get("content") or "") in said

    messages = tuple(each if is_own(each) else masked(each) for each in prompt.messages)
    raw = masked(prompt.raw) if isinstance(prompt.raw, str) else prompt.raw
    others = {name: masked(getattr(prompt, name)) for name in ("tools", "response_format", "prefill")}
    changed = replace(prompt, messages=messages, raw=raw, **others)
    if changed != prompt:
        _warn_of_masking(environment)
    return changed


@cache
def _warn_of_masking(environment: str) -> None:
    logger.warning(
        "A secret of the config or of an environment variable is masked in the prompts of %r. If the model is meant to "
        "see it, give it under a key that does not name a secret.",
        environment,
    )
