"""The control tokens that are escaped in each role's messages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ramet.chat.escaping import Escaper
from ramet.chat.parsing.delimited import COMMON_REASONING
from ramet.chat.template.ends import Vocabulary
from ramet.chat.template.probe import ANSWER, RESULT, Probe, reply
from ramet.records import Message

_NOTHING = Escaper()


@dataclass(frozen=True, slots=True)
class Controls:
    """No message may write the tokens that divide turns, whether or not the tokenizer calls them special.

    Other special tokens, such as tags that a model has learned, are for the system and the assistant alone. A tool's
    result may not write what the template puts around it either. The default escapes nothing, since a prompt without a
    template has to write its own control tokens.
    """

    own: Escaper = _NOTHING
    user: Escaper = _NOTHING
    tool: Escaper = _NOTHING

    @classmethod
    def of(cls, tokenizer: Any, special: Sequence[str], probe: Probe, vocabulary: Vocabulary) -> Self:
        # Tags such as <think> divide no turns. Those of a longer delimiter may.
        pairs = [probe.dialect.reasoning_markers, *COMMON_REASONING]
        delimiters = [vocabulary.added_in(text) for pair in pairs for text in (pair.opening, pair.closing)]
        reasoning = {tokens[0] for tokens in delimiters if len(tokens) == 1}
        with_system = replace(probe, with_system=probe.dialect.takes_system)
        around_turns = vocabulary.added_in(with_system.whole(for_reply=True) + probe.as_earlier(reply(ANSWER)))
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token} - {None}
        turn_tokens = set(around_turns).difference(reasoning) | probe.ends | named

        before_result, _, after_result = probe.as_earlier(reply(calls=[{}])).partition(RESULT)
        around_result = vocabulary.added_in(before_result[probe.first_end(before_result) :] + after_result)
        user = turn_tokens.union(special)
        tool = user | set(around_result).difference(reasoning)
        return cls(own=Escaper(turn_tokens), user=Escaper(user), tool=Escaper(tool))

    def escaped(self, message: Message) -> Message:
        escape = {"user": self.user, "tool": self.tool}.get(message["role"], self.own)
        return {key: (self.user if key == "tool_calls" else escape)(value) for key, value in message.items()}
