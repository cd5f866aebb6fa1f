"""The forms of answer that prompts ask for, compared with those that a grader reads."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Protocol, runtime_checkable

from ramet.records import Row, Task

_MIN_MISMATCH_RATE = 0.1
_NEGATED = re.compile(r"(?:\b(?:not|no|never|without)|n't)\b[^.,;:\n]*$", re.IGNORECASE)


class Form(Enum):
    BOX = "in \\boxed{}"
    COLON = "after 'Answer:'"
    HASHES = "after '####'"
    PHRASE = "after 'The answer is'"
    TAGS = "in <answer> tags"
    FENCE = "in a code block"
    BARE = "with nothing around it"


_REQUESTS = {
    Form.BOX: r"\\(?:boxed|fbox)|\bboxed\b|\banswer (?:in|inside|within) a box\b",
    Form.COLON: r"""(?:^|["'`*]|\b(?:with|as|after|write|form|format):? )(?:final )?answer\**:""",
    Form.HASHES: r"""(?:["'`]|\b(?:with|as|after|by|write|form|format):? )####|#### *(?:[<\[{]|-?[\d,.]+$)""",
    Form.PHRASE: r"""["'`](?:\w+, )?the (?:final |correct |best )?answer is""",
    Form.TAGS: r"<answer>",
    Form.FENCE: r"\b(?:in|inside|within|use) an? (?:\S+ )?code (?:block|fence)|```python",
}


@runtime_checkable
class ReadsForms(Protocol):
    def forms(self, row: Row) -> Sequence[Form]:
        """Where the grader finds an answer to this row. It is empty if the row has its own pattern."""


def form_warnings(name: str, grader: object, tasks: Sequence[Task]) -> Iterator[str]:
    """Warn if the grader would find no answer in a reply that does just what its prompt asks."""
    if not isinstance(grader, ReadsForms):
        return
    mismatches: Counter[str] = Counter()
    for task in tasks:
        read = grader.forms(task.row)
        asked = _asked(task)
        # Models give a bare answer, or fence their code, without being asked.
        unasked = not asked and (Form.BARE in read or Form.FENCE in read)
        if read and not unasked and not set(asked) & set(read):
            request = f"ask for the answer {_either(asked)}" if asked else "ask for no form of answer that Ramet knows"
            mismatches[f"{request}, but its grader finds one only {_either(read)}"] += 1
    if mismatches.total() >= max(1, _MIN_MISMATCH_RATE * len(tasks)):
        for mismatch, count in mismatches.most_common(3):
            yield f"{count} of {len(tasks)} sampled prompts of {name} {mismatch}. A reply without that earns nothing."


def _asked(task: Task) -> list[Form]:
    text = "\n".join(str(message.get("content") or "") for message in task.prompt.messages)
    return [form for form, pattern in _REQUESTS.items() if _requests(pattern, text)]


def _requests(pattern: str, text: str) -> bool:
    starts = (match.start() for match in re.finditer(pattern, text, re.IGNORECASE | re.MULTILINE))
    return any(not _NEGATED.search(text[max(0, start - 30) : start]) for start in starts)


def _either(forms: Sequence[Form]) -> str:
    return " or ".join(form.value for form in forms)
