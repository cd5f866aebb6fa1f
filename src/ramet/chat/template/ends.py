"""The tokens with which a template ends a turn, whether or not the model declares them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from ramet.chat.template.inference import ARGUMENTS
from ramet.chat.template.probe import ANSWER, FOLLOW_UP, RESULT, THOUGHT, VALUES, Probe, between, reply


@dataclass(frozen=True, slots=True)
class Vocabulary:
    added_in: Callable[[str], list[str]]
    """The tokenizer's added tokens in a text, in their order."""
    added: tuple[str, ...]
    declared_ends: frozenset[str]


@dataclass(frozen=True, slots=True)
class Closings:
    """What a template writes after a reply, from its end token on."""

    after_last: str
    after_earlier: str
    ends_calls: bool
    """Whether an end token lies between calls and their results."""
    token: str | None
    """Closes an earlier reply. None if turns are not closed, so that the first token opens the next one."""
    of_answer: str | None
    """The end token that follows a last answer."""
    of_calls: str | None

    @classmethod
    def of(cls, probe: Probe, vocabulary: Vocabulary) -> Self:
        last, earlier = (text[probe.first_end(text) :] for text in _after_answer(probe))
        after_call = between(probe.as_earlier(reply(calls=[ARGUMENTS])), VALUES[1], RESULT)
        tokens = vocabulary.added_in(earlier) if vocabulary.added_in(last) else []
        answer_ends = [token for token in vocabulary.added_in(last + earlier) if token in probe.ends]
        call_ends = [token for token in vocabulary.added_in(after_call) if token in probe.ends]
        firsts = (next(iter(each), None) for each in (tokens, answer_ends, call_ends + answer_ends))
        return cls(last, earlier, probe.first_end(after_call) is not None, *firsts)


def find_ends(probe: Probe, vocabulary: Vocabulary) -> frozenset[str]:
    """A token that also stands within a reply does not end one."""

    def first_end(following: str, within: str) -> set[str]:
        tokens = vocabulary.added_in(following)
        declared = [token for token in tokens if token in vocabulary.declared_ends]
        return set((declared or [token for token in tokens if token not in within])[:1])

    thinking = probe.as_last(reply(ANSWER, THOUGHT))
    within = between(thinking, THOUGHT, ANSWER) if THOUGHT in thinking else ""
    ends: set[str] = set()
    for text in _after_answer(probe):
        ends |= first_end(text, within)

    if probe.dialect.calls != "text":
        text = probe.as_earlier(reply(calls=[ARGUMENTS] * (1 + probe.dialect.several_calls))).partition(RESULT)[0]
        calls, _, following = text.rpartition(VALUES[1])
        if calls and not any(end in following for end in ends):
            ends |= first_end(following, calls.partition(VALUES[0])[2])
    return frozenset(ends)


def _after_answer(probe: Probe) -> list[str]:
    """What follows an answer at the end of a conversation, and what follows one before a further question."""
    texts = probe.as_last(reply(ANSWER)), probe.as_earlier(reply(ANSWER))
    return [text.partition(ANSWER)[2].partition(FOLLOW_UP)[0] for text in texts]
