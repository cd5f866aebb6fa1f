"""From messages to prompt text and tokens, and from sampled tokens to a message.

A prompt's text is escaped, as `escaping.py` describes, so only `encode` may turn it into tokens.
"""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from jinja2 import Environment

from ramet.chat.constraints import with_format_shown, with_hints_as_variables
from ramet.chat.controls import Controls
from ramet.chat.escaping import encode_escaped, unescaped
from ramet.chat.forcing import Forcing
from ramet.chat.messages import without_token_fields
from ramet.chat.parsing.base import Reader
from ramet.chat.parsing.delimited import COMMON_REASONING
from ramet.chat.template.ends import Closings, Vocabulary
from ramet.chat.template.probe import ANSWER, RESULT, THOUGHT, reply, results_of
from ramet.chat.template.trial import try_template
from ramet.chat.thinking import thinking_modes, with_thinking
from ramet.errors import BadInput, OutOfContext
from ramet.ids import Ids
from ramet.records import Message, Prompt, Tool, Turn

logger = logging.getLogger(__name__)

_PIECE = 1 << 16
_TOKENS_FOR_A_CUT = 32
"""The most extra tokens that come of cutting a text in two."""
_LEAD_LENGTH = 32
_USUAL_TOKEN_LENGTH = 8
"""In characters, generously. A text that would fit at this rate is not counted first."""


class ChatFormat:
    """How one environment's conversations are written and read, as a trial of the template has shown.

    `variables` go to the chat template, which is used if `templated` is set. Check `problem` before sampling.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        templated: bool,
        variables: Mapping[str, Any] | None = None,
        reasoning: bool = True,
        declared_ends: frozenset[int] = frozenset(),
        tools_as_text: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._templated = templated
        self._tools_as_text = tools_as_text
        self._variables = dict(variables or {})
        source = tokenizer.chat_template if templated else ""
        if isinstance(source, dict):
            source = "\n".join(source.values())
        self._names = {text for _, kind, text in Environment().lex(source) if kind == "name"}
        self._warned_of: set[str] = set()
        start = tokenizer.bos_token_id
        self._start = (start,) if start is not None and tokenizer.encode("a")[0] == start else ()
        self._last: tuple[str, tuple[int, ...]] = ("", ())

        added = tokenizer.added_tokens_decoder
        self._added = {id_: token.content for id_, token in added.items()}
        self.special_tokens = [token.content for token in added.values() if token.special]
        declared = frozenset(self._added[id_] for id_ in self._added.keys() & {*declared_ends, tokenizer.eos_token_id})
        vocabulary = Vocabulary(self._added_in, tuple(self._added.values()), declared)
        self._findings = try_template(partial(self._render, {}), source, vocabulary, tools_as_text=tools_as_text)
        probe = self._probe = self._findings.probe
        self.reader = Reader(self._findings.parser, reasoning, probe.dialect.several_calls)
        self.end_ids = declared_ends | {id_ for id_, token in self._added.items() if token in probe.ends}
        """The tokens that end a turn."""
        self._controls = Controls.of(tokenizer, self.special_tokens, probe, vocabulary) if templated else Controls()
        self._closings = Closings.of(probe, vocabulary)
        self._forcing = Forcing(probe, self.reader.parser, self._controls.user, self.encode)
        self.can_splice: bool | None = None
        """Whether the end of a long conversation can be rendered on its own. None until there has been one."""

    def unread_variables(self) -> list[str]:
        return [name for name in self._variables if name not in self._names]

    def problem(self, *, with_tools: bool) -> str | None:
        """Why replies might be misread, and the setting that helps."""
        with_text, with_calls = self._findings.problem_with_text, self._findings.problem_with_calls
        other_template = "another template as policy.tokenizer.chat_template"
        if with_text and self.reader.parses_reasoning:
            return (
                f"this chat template's replies cannot be read: {with_text}. Set "
                f"policy.generation.parse_reasoning: false to grade the model's whole text, or give {other_template}"
            )
        if not (with_calls and with_tools):
            return None
        if self._tools_as_text:
            return f"this chat template takes no tool calls even as text: {with_calls}. Give {other_template}"
        return (
            f"this chat template's tool calls cannot be read: {with_calls}. Set policy.tokenizer.tools_as_text: true "
            f"to ask the model for calls in the Hermes form, or give {other_template}"
        )

    def divides_turns(self, text: str) -> bool:
        """Whether the text has one of the template's own tokens around turns."""
        return bool(self._controls.own(text) != text)

    def last_end(self, text: str) -> int:
        """Where the last token that ends a turn starts, or -1."""
        return max((text.rfind(token) for token in self._probe.ends), default=-1)

    def spelled_out(self, prompt: Prompt) -> Prompt:
        """With its hints among the variables, and its response format in a message, which is how `text` takes them."""
        hinted = with_hints_as_variables(prompt)
        for name in sorted(hinted.variables.keys() - prompt.variables.keys() - self._names - self._warned_of):
            self._warned_of.add(name)
            logger.warning("A request's effort, budget or verbosity has no effect: the template reads no %s.", name)
        if prompt.thinking is not None:
            hinted = with_thinking(hinted, self._thinking_modes)
        return with_format_shown(hinted, self._controls.user, in_system=self._probe.dialect.takes_system)

    def opening(self, prompt: Prompt, prompt_text: str) -> str:
        """What follows the prompt's text to force a call, if it asks for one."""
        return self._forcing.opening(prompt, prompt_text.removesuffix(self._controls.own(prompt.prefill)))

    def text(self, prompt: Prompt, *, for_reply: bool = True) -> str:
        if prompt.prefill:
            return self._before_prefill(prompt) + str(self._controls.own(prompt.prefill))
        messages = [self._controls.escaped(_for_template(message)) for message in prompt.messages]
        tools = self._controls.user(prompt.tools)
        variables = {name: value for name, value in prompt.variables.items() if name in self._names}
        return self._render(variables, *self._probe.dialect.write(messages, tools), for_reply)

    def read(self, text: str, prompt: Prompt, prompt_text: str, *, cut_off: bool) -> Message:
        """The message for a sampled text. It starts with the prefill and the opening, as if the model wrote them."""
        before = prompt_text.removesuffix(self._controls.own(prompt.prefill))
        start = prompt.prefill + unescaped(self._forcing.opening(prompt, before))
        return self.reader.message(start + text, prompt, before, cut_off=cut_off)

    def text_through_reply(self, prompt: Prompt, render: Callable[..., str]) -> str | None:
        """The text of a conversation that ends with a reply, up to where the model would write its end token.

        None if that text cannot stand for the reply's ids: it lacks the reasoning, or its end cannot be found.
        `render` does what `text` does.
        """
        last = prompt.messages[-1]
        if last.get("tool_calls") and self._closings.ends_calls:
            # Templates write a last reply in other ways than one whose results follow it.
            results = results_of(last)
            text = render(replace(prompt, messages=(*prompt.messages, *results))).rsplit(RESULT, len(results))[0]
            text = text[: self.last_end(text)]
        else:
            text = render(prompt, for_reply=False)
            if not text.endswith(self._closings.after_last) and not last.get("tool_calls"):
                return None
            text = text.removesuffix(self._closings.after_last)
        return text if (last.get("reasoning_content") or "").strip() in unescaped(text) else None

    def reply_ids(
        self, prompt: Prompt, prompt_text: str, message: Message, limit: int, render: Callable[..., str]
    ) -> tuple[int, ...]:
        """The ids that the model would sample to give this message, with the token that ends its turn."""
        text = self._written(prompt, prompt_text, message, render)
        self.check_length(text, limit)
        # In its context, since some tokenizers put a space before the start of a text.
        lead = prompt_text[prompt_text.rfind(" ", 0, -_LEAD_LENGTH) + 1 :]
        before, together = self.encode(lead), self.encode(lead + text)
        ids = together[len(before) :] if together[: len(before)] == before else self.encode(text)
        ending = self._closings.of_calls if message.get("tool_calls") else self._closings.of_answer
        end_id = self._tokenizer.convert_tokens_to_ids(ending) if ending else self._tokenizer.eos_token_id
        if end_id is None:
            raise BadInput("neither the tokenizer nor the chat template has a token that ends a turn")
        return (*ids, end_id)

    def _written(self, prompt: Prompt, prompt_text: str, message: Message, render: Callable[..., str]) -> str:
        if not self._templated:
            if message.get("tool_calls") or message.get("reasoning_content"):
                raise BadInput("tool calls and reasoning_content need a chat template")
            return str(message["content"]).removeprefix(prompt.prefill).removesuffix(self._tokenizer.eos_token or "")
        parsed = self.reader.parser.parse(message["content"], ())
        reasoning = message.get("reasoning_content") or parsed.reasoning
        text = self.text_through_reply(replace(prompt, messages=(*prompt.messages, message), prefill=""), render)
        if text is not None and text.startswith(prompt_text) and reasoning.strip() in unescaped(text):
            return text.removeprefix(prompt_text)

        # The template shows this reply otherwise than it is sampled: it may drop reasoning that its prompt has opened.
        markers = self._probe.dialect.reasoning_markers
        answer = {"role": "assistant", "content": parsed.content, "tool_calls": message.get("tool_calls")}
        answer = self._controls.escaped(_for_template({key: part for key, part in answer.items() if part is not None}))
        text = self._probe.written(answer).rpartition(markers.closing)[2].lstrip()
        if prompt.prefill or parsed.content.strip() not in unescaped(text):
            raise BadInput("the chat template does not show how the model would write this reply")
        if reasoning and prompt_text.rstrip().endswith(markers.closing):
            raise BadInput("the reply has reasoning, but the chat template's prompt has switched reasoning off")
        is_opened = markers.is_opened_by(prompt_text)
        if reasoning or is_opened:
            text = markers.write(self._controls.user(reasoning), text)
        return text.removeprefix(f"{markers.opening}\n") if is_opened else text

    def after_turn(self, turn: Turn, text: str, encode: Callable[[str], Ids]) -> Ids | None:
        """The ids for the text that follows a turn's. None if it starts with more of that reply."""
        if self._probe.first_end(text.lstrip()) == 0:
            text = text.lstrip()
        elif not text or not text.startswith(self._closings.after_earlier[:2]):
            return None
        ids = encode(text)
        if turn.finish_reason != "end_token":
            return ids
        # The model has closed its turn, though perhaps with another token than the template's.
        is_closing = ids[0] == turn.token_ids[-1] or self._added.get(ids[0], "") == self._closings.token
        return ids[1:] if is_closing else ids

    def check_length(self, text: str, limit: int) -> None:
        """Raises `OutOfContext` for a long text as soon as its start has more than `limit` tokens.

        A tokenizer takes hundreds of bytes for each character, so it is given one piece at a time.
        """
        if len(text) <= max(_PIECE, _USUAL_TOKEN_LENGTH * limit):
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            piece = unescaped(text[start : start + _PIECE])
            count += len(self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)) - _TOKENS_FOR_A_CUT
            if count > limit:
                raise OutOfContext(
                    f"the prompt has a text of {len(text):,} characters, and the context holds {limit} tokens"
                )

    def encode(self, text: str) -> tuple[int, ...]:
        # Siblings ask one after another, so remembering one text is enough to tokenise it once for all of them.
        if self._last[0] != text:
            self._last = text, tuple(encode_escaped(self._tokenizer, text))
        return self._last[1]

    def with_start(self, ids: Ids, *, raw: bool = False) -> Ids:
        """A template writes its own start token. Plain text gets the tokenizer's."""
        return ids if (self._templated and not raw) or ids[:1] == self._start else Ids(self._start) + ids

    def decode(self, turn: Turn, stop_strings: Sequence[str] = (), *, continues: bool = False) -> str:
        """The text of a turn, without its end token or whatever its last token adds after a stop string.

        Special tokens stay, since the text on the two sides of one must not run together.
        """
        ids = turn.token_ids[:-1] if turn.finish_reason == "end_token" else turn.token_ids
        # Some tokenizers drop a space at the start of a text, which one that `continues` another must keep.
        lead = self._tokenizer.encode("a", add_special_tokens=False) if continues else []
        text: str = self._tokenizer.decode([*lead, *ids], clean_up_tokenization_spaces=False)
        if lead:
            text = text.partition("a")[2]
        ends = [text.index(stop) + len(stop) for stop in stop_strings if stop in text]
        return text[: min(ends, default=None)]

    @cached_property
    def _thinking_modes(self) -> dict[bool, Mapping[str, str]]:
        return thinking_modes(self.text, self._probe.dialect)

    def _before_prefill(self, prompt: Prompt) -> str:
        """Up to where the template writes a reply's answer, or its reasoning if the prefill opens that."""
        prefill = prompt.prefill
        prompt = replace(prompt, prefill="")
        known = (self._probe.dialect.reasoning_markers, *COMMON_REASONING)
        markers = next((each for each in known if prefill.lstrip().startswith(each.opening)), None)
        if markers is None:
            whole = self.text(replace(prompt, messages=(*prompt.messages, reply(ANSWER))), for_reply=False)
            if ANSWER not in whole:
                raise BadInput("this chat template does not show the assistant's last message, so it takes no prefill")
            return whole.rpartition(ANSWER)[0]
        if self.reader.parses_reasoning and not self.reader.parser.parse(markers.opening + THOUGHT, ()).reasoning:
            raise BadInput(f"the prefill starts with {markers.opening}, but this model marks its reasoning otherwise")
        text = self.text(prompt)
        return text.rstrip().removesuffix(markers.opening) if markers.is_opened_by(text) else text

    def _render(
        self, variables: Mapping[str, Any], messages: list[Message], tools: list[Tool] | None, for_reply: bool
    ) -> str:
        if not self._templated:
            return "\n\n".join(message["content"] for message in messages)
        options = {**self._variables, **variables, "add_generation_prompt": for_reply, "tokenize": False}
        text: str = self._tokenizer.apply_chat_template(messages, tools, **options)
        return text

    def _added_in(self, text: str) -> list[str]:
        """Some tokenizers have added tokens for white space."""
        tokens = (self._added.get(id_, "") for id_ in self._tokenizer.encode(text, add_special_tokens=False))
        return [token for token in tokens if token.strip()]


def _for_template(message: Message) -> Message:
    message = without_token_fields(message)
    if message.get("tool_calls"):
        message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return message


def _with_parsed_arguments(call: Message) -> Message:
    """Templates take arguments as a mapping, where the OpenAI form has JSON text."""
    arguments = call["function"]["arguments"]
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    return call | {"function": call["function"] | {"arguments": arguments}}
