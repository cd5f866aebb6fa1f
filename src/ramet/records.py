"""The nouns of a run, in the order in which a row meets them."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from ramet.ids import Ids

FORMAT_VERSION = 2
"""The version of the run folder and its checkpoints."""

Row: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]
Metrics: TypeAlias = dict[str, float | None]
FinishReason: TypeAlias = Literal["end_token", "stop_string", "length"]
EndReason: TypeAlias = Literal["completed", "length", "context", "max_turns", "error"]
Fault: TypeAlias = Literal["infrastructure", "data"]
Tool: TypeAlias = dict[str, Any]
Objective: TypeAlias = Literal["reward", "teacher", "sft"]
"""What a group teaches: its rewards, to which a teacher may add; a teacher alone; or its row's own messages."""

TRUNCATING: tuple[EndReason, ...] = ("length", "context")
LOSS_METRICS = ("sft_loss", "teacher_kl")
"""What shows progress where there is no reward. Lower is better."""
MAIN_METRICS = ("reward", *LOSS_METRICS)


def is_loss(metric_name: str) -> bool:
    return metric_name.endswith(LOSS_METRICS)


def main_metric(metrics: Metrics) -> str | None:
    """The name of the reward, or else of a loss. None if nothing was measured."""
    return next((name for name in MAIN_METRICS if metrics.get(name) is not None), None)


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a row, or one model call, asks of the model. Messages and tools have the Chat Completions form."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    max_new_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, over those of the config."""
    raw: str | tuple[int, ...] | None = None
    """Text or token ids to continue as they are, in place of the messages."""
    stop_token_ids: frozenset[int] = frozenset()
    prefill: str = ""
    """The start of the reply, which the model continues. The reply's message includes it, and its turn does not."""
    left_out: tuple[Message, ...] = field(default=(), compare=False)
    """The assistant's messages that end the row's conversation, as a reference or as the `prefill`."""
    forced_tools: tuple[str, ...] = ()
    """The reply has to call one of the tools with these names. Empty if it need not call any."""
    single_call: bool = False
    """Whether the reply may hold only one tool call."""
    response_format: Mapping[str, Any] | None = None
    """The `json_object` or `json_schema` that a reply without calls should be, in the Chat Completions form."""
    hints: Mapping[str, str | int] = field(default_factory=dict)
    """A request's `reasoning_effort`, `thinking_budget` and `verbosity`, for a model that has such settings."""
    thinking: bool | None = None
    """Whether the request demands reasoning, or forbids it. It is refused if the model can only do the opposite."""

    @property
    def tool_names(self) -> tuple[str, ...]:
        return tuple(tool["function"]["name"] for tool in self.tools)


@dataclass(frozen=True, slots=True)
class Task:
    """A row as drawn. `group_id` names its rollouts from here to the ledger."""

    group_id: str
    env: str
    prompt: Prompt
    row: Row
    source: str = ""
    row_index: int = 0
    epoch: int = 0
    validating: bool = False
    opponent: str | None = None
    """In validation, the fixed answer that a judge compares each rollout with."""

    @property
    def place(self) -> str:
        return f"Row {self.row_index} of {self.source}"


@dataclass(frozen=True, slots=True)
class Sampling:
    """The distribution that tokens are drawn from. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_p < 1 or self.top_k is not None)


def _float_array(values: Sequence[float]) -> "array[float]":
    """In float32 if that loses nothing, as for what a model has computed."""
    single = array("f", values)
    return single if single.tolist() == list(values) else array("d", values)


class RouteSpan(NamedTuple):
    """The experts that the sampler chose for the tokens from position `start` on, until the next span starts."""

    start: int
    experts: Any  # [tokens, layers, k]


@dataclass(frozen=True, slots=True)
class Turn:
    """One model call, as sampled. `logprobs` and the weight `versions` have an entry for each of `token_ids`.

    A demonstration's turn was not sampled, so it has no `versions`, and `logprobs` only in validation. Whatever
    sequences it is given, it holds arrays.
    """

    prompt_ids: Ids
    token_ids: Ids
    logprobs: Sequence[float]
    versions: Sequence[int]
    finish_reason: FinishReason
    usage: tuple[int, int] | None = None
    """The counts of prompt and sampled tokens, from an endpoint that gives no ids."""
    routes: tuple[RouteSpan, ...] = field(default=(), compare=False, repr=False, kw_only=True)
    """With router replay, for all its tokens but the last. It shares the spans of earlier turns. They are not saved."""

    def __post_init__(self) -> None:
        for name in ("prompt_ids", "token_ids"):
            if not isinstance(getattr(self, name), Ids):
                object.__setattr__(self, name, Ids(getattr(self, name)))
        if not isinstance(self.logprobs, array):
            object.__setattr__(self, "logprobs", _float_array(self.logprobs))
        if not isinstance(self.versions, array):
            object.__setattr__(self, "versions", array("i", self.versions))

    @property
    def num_prompt(self) -> int:
        return self.usage[0] if self.usage else len(self.prompt_ids)

    @property
    def num_sampled(self) -> int:
        return self.usage[1] if self.usage else len(self.token_ids)

    def kept_from(self, earlier: "Turn") -> int:
        """How many of the earlier turn's ids, prompt and sampled, this prompt starts with."""
        return self.prompt_ids.common_length(earlier.prompt_ids + earlier.token_ids)

    def after(self, earlier: "Turn | None") -> "Turn":
        """The same turn, holding only what its prompt adds to those of the rollout that `earlier` is in."""
        return replace(self, prompt_ids=self.prompt_ids.stored_with(earlier.prompt_ids)) if earlier else self


@dataclass(frozen=True, slots=True)
class Reply:
    """The result of one model call: the assistant's message, and the tokens that it was read from."""

    message: Message
    turn: Turn
    prompt: Prompt | None = field(default=None, compare=False)
    """What was asked, to hold the reply against, and for a teacher that is asked in other words. It is not saved."""
    kept_messages: int = field(default=0, compare=False)
    """How many messages `prompt` leaves out at its start, as those of the last prompt and its reply."""
    stop_string: str | None = field(default=None, compare=False)
    """Which of the prompt's stop strings has ended it, if that is known. It is not saved."""


def final_text(replies: Sequence[Reply]) -> str:
    return str(replies[-1].message["content"]) if replies else ""


@dataclass(frozen=True, slots=True)
class Score:
    """An environment's verdict on one rollout.

    `components` are named parts of the reward; without a `reward`, their sum is the reward. `metrics` are only
    reported, and `details` only saved; `details["extracted_answer"]` is what majority@k votes on. With neither a reward
    nor components, the rollout is not scored.
    """

    reward: float | None = None
    components: Mapping[str, float] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    role: str | None = field(default=None, kw_only=True)
    """Its seat in a game with several. A rollout is compared only with the siblings that have its role."""


@dataclass(frozen=True, slots=True)
class Shaped:
    """A score after shaping. The raw reward and the `changes`, by stage, add up to the reward."""

    reward: float
    components: Mapping[str, float]
    changes: Mapping[str, float] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    advantages: tuple[float | None, ...] = ()
    """For each turn, what replaces its advantage. Empty if nothing does."""


@dataclass(frozen=True, slots=True, eq=False)
class TeacherScores:
    """A teacher's log-probabilities for one rollout, as arrays with a row for each sampled token."""

    logprobs: Any  # [tokens]
    top_ids: Any = None  # [tokens, top_k]
    top_logprobs: Any = None  # [tokens, top_k]
    weight: float = 1.0
    forward_share: float = 1.0
    """Of the KL over the top tokens. The rest is the reverse KL."""


@dataclass(frozen=True, slots=True)
class Completion:
    """One finished rollout. An `error` says why it has no reward in `score`, where it should have one."""

    messages: tuple[Message, ...]
    replies: tuple[Reply, ...]
    score: Score
    end_reason: EndReason = "completed"
    tool_errors: int = 0
    error: str | None = None
    fault: Fault | None = None
    """The class of the error, if a retry could fix it."""
    shaped: Shaped | None = None
    """What is trained on. Every scored rollout of a record has it."""
    tools: tuple[Tool, ...] = ()
    """Those that its last model call was offered."""
    teacher: TeacherScores | None = None

    def unscored(self, error: str, fault: Fault | None = None) -> "Completion":
        score = replace(self.score, reward=None, components={})
        return replace(self, score=score, error=error, fault=fault or self.fault, shaped=None)

    @property
    def turns(self) -> tuple[Turn, ...]:
        return tuple(reply.turn for reply in self.replies)

    @property
    def prompts(self) -> Iterator[Prompt | None]:
        """Each reply's whole prompt."""
        messages: tuple[Message, ...] = ()
        for reply in self.replies:
            if reply.prompt is None:
                yield None
                continue
            asked = messages[: reply.kept_messages] + reply.prompt.messages
            yield replace(reply.prompt, messages=asked)
            messages = (*asked, reply.message)

    @property
    def answer(self) -> str:
        return final_text(self.replies)

    @property
    def truncated(self) -> bool:
        return self.end_reason in TRUNCATING

    @property
    def is_idle(self) -> bool:
        """Whether it is a seat that never had to act, and so has nothing to train."""
        return self.score.role is not None and not self.replies

    @property
    def branches(self) -> int:
        """The number of turns whose prompt does not extend the tokens of the turn before."""
        return sum(b.kept_from(a) < len(a.prompt_ids) + len(a.token_ids) for a, b in pairwise(self.turns))

    @property
    def reward(self) -> float | None:
        return self.score.reward

    @property
    def num_sampled(self) -> int:
        return sum(reply.turn.num_sampled for reply in self.replies)


@dataclass(frozen=True, slots=True)
class PromptGroupRecord:
    """A task's rollouts in the order of their seeds. `skipped` says why the prompt could not be run, if so."""

    task: Task
    completions: tuple[Completion, ...]
    skipped: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The metrics of the group as a whole: the judges', and the counts of retries."""
    objective: Objective = "reward"

    @property
    def usable(self) -> dict[int, Completion]:
        """The rollouts that can be trained on, by their index."""
        rollouts = ((index, each) for index, each in enumerate(self.completions) if not each.is_idle)
        if self.objective == "reward":
            return {index: each for index, each in rollouts if each.shaped}
        return {index: each for index, each in rollouts if each.error is None}

    @property
    def rewards(self) -> list[float]:
        """The raw rewards of the rollouts that have one."""
        return [completion.reward for completion in self.completions if completion.reward is not None]

    @property
    def shaped(self) -> list[Shaped]:
        return [completion.shaped for completion in self.completions if completion.shaped is not None]

    @property
    def first_error(self) -> str | None:
        return next((completion.error for completion in self.completions if completion.error), None)


@dataclass(frozen=True, slots=True)
class Sample:
    """A rollout as the learner sees it. Sequences of floats have an entry for each sampled token, turn after turn."""

    turns: tuple[Turn, ...]
    reward: float
    advantage: float | Sequence[float] = 0.0
    prev_logprobs: Sequence[float] | None = None
    reference_kl: Sequence[float] | None = None
    turn_advantages: tuple[float | None, ...] = ()
    """As in `Shaped.advantages`."""
    teacher: TeacherScores | None = None
    supervised: bool = False
    """Whether it is a demonstration, which is trained by cross-entropy."""
    place: str = ""
    """Its row, as in `Task.place`."""

    def __post_init__(self) -> None:
        for name in ("advantage", "prev_logprobs", "reference_kl"):
            if isinstance(getattr(self, name), tuple | list):
                object.__setattr__(self, name, array("d", getattr(self, name)))

    @property
    def logprobs(self) -> list[float]:
        return [logprob for turn in self.turns for logprob in turn.logprobs]

    @property
    def num_sampled(self) -> int:
        return sum(len(turn.token_ids) for turn in self.turns)

    @property
    def has_signal(self) -> bool:
        if self.supervised or self.teacher:
            return True
        return any(self.advantage) if isinstance(self.advantage, Sequence) else self.advantage != 0


class Outcome(StrEnum):
    """How a drawn prompt ended."""

    TRAINED = "trained"
    NO_SIGNAL = "no_signal"
    FAILED = "failed"
    STALE = "stale"
    SKIPPED = "skipped"
    UNUSED = "unused"


@dataclass(frozen=True, slots=True)
class RunResult:
    """What `train` and `evaluate` return."""

    run_dir: Path
    steps: int
    validation: Metrics | None
    """The latest validation's metrics."""
    model_dir: Path | None
    """The latest checkpoint's model folder."""
    finished: bool = True
    """False if the wall-clock budget has stopped the run, so that running it again would go on."""
    metrics: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The whole run's metrics: a row for each step and each validation, with its `split` and `step`."""


class PythonObject:
    """A function, class, instance or set of rows that a config given to the Python API holds in place of a name."""

    def __init__(self, value: Any, description: str, reference: str, fingerprint: str) -> None:
        self.value = value
        self.description = description
        self.reference = reference
        """`module:name` if it can be imported, and otherwise the description."""
        self.fingerprint = fingerprint

    def __repr__(self) -> str:
        return self.description.rpartition(">")[0] + ">"
