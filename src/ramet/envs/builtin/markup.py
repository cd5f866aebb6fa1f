"""The LaTeX and Markdown that models put around an answer."""

import re

BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| +([^\s${}]+))")
"""The opening of a box, or a whole one that has no braces."""
STYLE = r"\\(?:text(?:bf|it|tt|rm|sf|normal)?|math(?:rm|bf|it|sf|tt)|mbox|bm|boldsymbol|emph|underline)\s*\{"
"""The opening of a command that changes only the look of its argument."""

SWITCH = r"\\(?:(?:text)?color\s*\{\w+\}|(?:bf|rm|it|displaystyle|textstyle|[Ll]arge|LARGE|[Hh]uge)(?![A-Za-z]))"
"""A command that changes only the look of what follows it."""

_STYLE = re.compile(STYLE)
_DISPLAY = {"$$": "$$", "\\[": "\\]"}
_BRACES = re.compile(r"\\.|[{}]", re.DOTALL)


def last_box(text: str, *, skip_unclosed: bool = False) -> str | None:
    """The content of the last box that has any. None if there is none, or if the last box never closes."""
    end = len(text)
    for box in reversed(list(BOX.finditer(text))):
        if box[1]:
            return box[1].rstrip(".,")
        rest = text[box.end() : end]
        end = box.start()
        closing = _closing_brace(rest)
        if closing is None and not skip_unclosed:
            return None
        if closing is not None and rest[:closing].strip():
            return rest[:closing]
    return None


def unwrapped(text: str) -> str:
    """Without any `\\text{...}`, `\\mathbf{...}` or the like around the whole."""
    for _ in range(8):
        text = text.strip()
        style = _STYLE.match(text)
        if not style or _closing_brace(text[style.end() :]) != len(text) - style.end() - 1:
            break
        text = text[style.end() : -1]
    return text.strip()


def first_line(text: str) -> str:
    """The first that is not blank. Display maths, whose delimiters have lines of their own, counts as one."""
    line, _, rest = text.strip().partition("\n")
    closing = _DISPLAY.get(line.strip())
    if closing and closing in rest:
        return " ".join(rest.partition(closing)[0].split())
    return line.strip()


def folded(text: str) -> str:
    return " ".join(text.lower().split())


def _closing_brace(text: str) -> int | None:
    """Where a brace that was opened just before the text closes."""
    depth = 1
    for match in _BRACES.finditer(text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            return match.start()
    return None
