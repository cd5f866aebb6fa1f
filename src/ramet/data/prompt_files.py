"""A source's `prompt_file`: the template that each of its prompts is made from."""

import re
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from ramet.data.fields import as_text, value_at
from ramet.data.layouts import conversation_or_text
from ramet.errors import BadInput
from ramet.records import Row

_RULE = "Write {} where the prompt goes or {name} for a field, and double every other brace, as in \\boxed{{}}"
_PROMPT = ("", "0")


@dataclass(frozen=True, slots=True)
class Template:
    parts: tuple[tuple[str, str | None], ...]
    """Each stretch of text, and the field that follows it."""

    @property
    def fields(self) -> list[str]:
        return [field for _, field in self.parts if field and field not in _PROMPT]

    @property
    def takes_prompt(self) -> bool:
        return any(field in _PROMPT for _, field in self.parts)

    def fill(self, row: Row) -> str:
        if row.get("responses_create_params") is not None:
            raise BadInput("prompt_file needs a `prompt` that is text, but this row's is a request")
        return "".join(text + _value(row, field) for text, field in self.parts)


def read_template(path: Path) -> Template:
    """A format string whose fields are taken whole."""
    try:
        parsed = list(Formatter().parse(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise BadInput(f"the prompt_file {path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"the prompt_file {path} is not UTF-8; save it as that") from error
    except ValueError as error:
        raise BadInput(f"the prompt_file {path} has a stray brace. {_RULE}") from error
    fields = [field for _, field, _, _ in parsed if field is not None]
    if not fields:
        raise BadInput(f"the prompt_file {path} has no {{}}. {_RULE}")
    if fields.count("") > 1:
        raise BadInput(f"the prompt_file {path} has {{}} and {{}}. {_RULE}")
    for text, field, *options in parsed:
        if any(options):
            raise BadInput(f"the prompt_file {path} has {{{field}...}}. {_RULE}")
        # Filled in, \boxed{answer} would give the answer away.
        command = re.search(r"\\(?:[A-Za-z]{2,}|(?:boxed|fbox) +)\Z", text)
        if command and field is not None:
            raise BadInput(f"the prompt_file {path} has {command[0]}{{{field}}}, which looks like LaTeX. {_RULE}")
    return Template(tuple((text, field) for text, field, _, _ in parsed))


def _value(row: Row, field: str | None) -> str:
    if field is None:
        return ""
    if field not in _PROMPT:
        try:
            return as_text(value_at(row, field))
        except BadInput as error:
            raise BadInput(f"prompt_file has {{{field}}}, but there is {error}. {_RULE}") from error
    prompt = row.get("prompt")
    if not isinstance(prompt, str) or not prompt.strip() or conversation_or_text(prompt) is not prompt:
        raise BadInput(f"prompt_file needs a `prompt` that is text for its {{}}, but this row's is {prompt!r:.60}")
    return prompt
