"""Finds the program among the fenced blocks of a reply."""

import re
import textwrap
from collections.abc import Iterator

_FENCE = re.compile(r"(?<!`)(?:```++|^[ \t]*+~~~++) *+([\w+#-]*+)[^`]*+$")
_PYTHON = re.compile(r"|py(?:thon|py)?[\d.]*", re.IGNORECASE)
# Comments, and the labels of a run that is shown.
_NO_CODE = re.compile(r"^[ \t]*+(?:#|std(?:in|out)(?::|$)).*", re.MULTILINE)
_READS = r"\binput\b *[(,)]|\bstdin\b(?! *=)|\bopen\( *0|\bfileinput\b|\bos\.read\b"
_WRITES = r"\bprint\b *[(,)]|\bstdout\b|\.write(?:lines)?\b"


def program_in(reply: str, function: str | None) -> str | None:
    """The last Python block that does the task, and so not one that shows the program's output or its use."""
    blocks = [code for language, code in _blocks(reply) if _PYTHON.fullmatch(language) and code.strip()]
    blocks = [code for code in blocks if not code.lstrip().startswith((">>>", "$ "))]
    signs = [rf"\bdef +{function}\b|^{function} *="] if function else [_WRITES, _READS]
    for sign in signs:
        blocks = [code for code in blocks if re.search(sign, _NO_CODE.sub("", code), re.MULTILINE)] or blocks
    return blocks[-1] if blocks else None


def _blocks(reply: str) -> Iterator[tuple[str, str]]:
    """The language and text of each block that closes."""
    language: str | None = None
    lines: list[str] = []
    for line in reply.split("\n"):
        fence = _FENCE.search(line)
        if language is None:
            if fence and line.count("```") < 2:
                language, lines = fence[1], []
        elif fence and fence[1] and line.strip().lstrip("`~") == fence[1]:
            language, lines = fence[1], []  # The fence before this one was a stray.
        elif line.lstrip().startswith(("```", "~~~")) or line.rstrip().endswith("```"):
            last = line[: fence.start()] if fence else ""
            yield language, textwrap.dedent("\n".join([*lines, last] if last.strip() else lines))
            language = None
        else:
            lines.append(line)
