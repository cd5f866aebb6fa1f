"""Notices prompts that have been through a chat template, which a second one would take for the user's words."""

import re
from collections.abc import Callable, Iterator

_OPENING_TAG = re.compile(r"\s*(<[^<>\s]{1,40}>|\[[A-Za-z_]{3,40}\])")
_CONTROL_TOKEN = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}].+|<bos>|<start_of_turn>|\[INST\]|\[gMASK\]")
_AFTER_START = re.compile(r"\s*<s>(?=\s*[<\[])")
_MAX_TAGS = 1000


class OpeningTags:
    """Rows are read before any tokenizer is, so the first place of each tag is kept until one can judge it."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], str] = {}

    def add(self, environment: str, text: str, place: str) -> None:
        start = _AFTER_START.match(text)
        tag = _OPENING_TAG.match(text, start.end() if start else 0)
        if tag and len(self._places) < _MAX_TAGS:
            self._places.setdefault((environment, tag[1]), place)

    def problems(self, environment: str, divides_turns: Callable[[str], bool] = lambda _: False) -> Iterator[str]:
        """For an environment that has a template. The rows may have been made for another model than its own."""
        for (name, tag), place in self._places.items():
            if name == environment and (divides_turns(tag) or _CONTROL_TOKEN.fullmatch(tag)):
                yield (
                    f"{place}: the prompt starts with {tag}, so it seems to have been through a chat template. Set "
                    "policy.tokenizer.use_chat_template: false to continue it as it is, which needs a local or vLLM "
                    "model, or give the conversation as a list of messages"
                )
                return
