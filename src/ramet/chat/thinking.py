"""A request's demand that the model reason, or not."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ramet.chat.template.dialect import Dialect
from ramet.chat.template.probe import QUESTION
from ramet.errors import BadInput
from ramet.records import Prompt


def thinking_variables(*, on: bool) -> dict[str, bool]:
    """By both names that chat templates have for the switch."""
    return {"enable_thinking": on, "thinking": on}


def thinking_modes(render: Callable[[Prompt], str], dialect: Dialect) -> dict[bool, Mapping[str, str]]:
    """Those that the template offers, each with the variables that it needs beside `thinking_variables`."""

    def text(variables: Mapping[str, object]) -> str:
        try:
            return render(Prompt(({"role": "user", "content": QUESTION},), variables=variables))
        except Exception:  # A template may refuse a value that it does not know.
            return ""

    usual = text({})
    markers = dialect.reasoning_markers
    if text(thinking_variables(on=True)) != text(thinking_variables(on=False)):
        return {True: {}, False: {}}
    if markers.is_opened_by(usual):
        return {True: {}}
    if usual == text({"reasoning_effort": "none"}) != text({"reasoning_effort": "high"}):
        return {True: {"reasoning_effort": "high"}, False: {}}
    if usual.rstrip().endswith(markers.closing) and markers.is_opened_by(usual.rpartition(markers.closing)[0]):
        return {False: {}}
    return {dialect.reasoning != "text": {}}


def with_thinking(prompt: Prompt, modes: Mapping[bool, Mapping[str, str]]) -> Prompt:
    if prompt.thinking not in modes:
        wanted, usual = ("on", "no reasoning") if prompt.thinking else ("off", "reasoning")
        raise BadInput(f"thinking cannot be switched {wanted}: the chat template has {usual}, and no switch for it")
    return replace(prompt, variables={**modes[bool(prompt.thinking)], **prompt.variables})
