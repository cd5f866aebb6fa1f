"""What is known of the chat template behind an endpoint, for the replies that its server leaves unparsed."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from ramet.chat.parsing.base import Reader
from ramet.chat.parsing.delimited import COMMON_REASONING, DelimitedParser
from ramet.records import Prompt
from ramet.runtime.encoding import dumps

_TRIAL = "What is 1 + 1? Answer with the number alone."
_KEPT_ENDINGS = 4096
_ENDING_CHARACTERS = 256


@dataclass(slots=True)
class ServedTemplate:
    """`write` is None if the tokenizer is not at hand. `options` keep a server from hiding tokens."""

    reader: Reader = field(default_factory=lambda: Reader(DelimitedParser()))
    write: Callable[[Prompt], str] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    _openings: dict[str, str] = field(default_factory=dict)
    _trying: asyncio.Lock = field(default_factory=asyncio.Lock)
    _endings: dict[bytes, str] = field(default_factory=dict)

    async def prompt_text(self, prompt: Prompt, ask: Callable[[Prompt], Awaitable[str]], *, cut_off: bool) -> str:
        """For a reply that shows no reasoning: enough of the prompt to tell whether it may be all reasoning."""
        if self.write is None:
            return await self._opening_on_trial(prompt, ask) if cut_off else ""
        text = self._ending(prompt, self.write)
        if cut_off or not any(each.is_opened_by(text) for each in COMMON_REASONING):
            return text
        # Either the model has not closed its reasoning, or the server has parsed an empty one.
        return await self._opening_on_trial(prompt, ask)

    def _ending(self, prompt: Prompt, write: Callable[[Prompt], str]) -> str:
        """Written once for a group's rollouts. Any message may switch reasoning on, so prompts cannot share it."""
        key = blake2b(dumps([prompt.messages, prompt.tools, prompt.variables])).digest()
        if key not in self._endings:
            if len(self._endings) == _KEPT_ENDINGS:
                del self._endings[next(iter(self._endings))]
            self._endings[key] = write(prompt).rstrip()[-_ENDING_CHARACTERS:]
        return self._endings[key]

    async def _opening_on_trial(self, prompt: Prompt, ask: Callable[[Prompt], Awaitable[str]]) -> str:
        """If the template opens reasoning and the server leaves it, a whole reply closes what it has not opened."""
        key = repr(sorted(prompt.variables.items()))
        async with self._trying:
            if key not in self._openings:
                text = await ask(Prompt(({"role": "user", "content": _TRIAL},), variables=prompt.variables))
                closed = (each for each in COMMON_REASONING if each.closing in text)
                self._openings[key] = next((each.opening for each in closed if each.opening not in text), "")
        return self._openings[key]

    def with_options(self, request: dict[str, Any]) -> dict[str, Any]:
        if not self.options:
            return request
        stop_ids = sorted({*self.options["stop_token_ids"], *request.get("stop_token_ids", ())})
        return self.options | request | {"stop_token_ids": stop_ids}
