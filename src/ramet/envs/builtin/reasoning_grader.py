"""Runs `reasoning-gym`'s scorers inside the sandbox, since some of them evaluate the answer as Python.

Each request is a pickle of an entry and an answer, or None. It gets a line of JSON that says what is wrong with the
entry, and then for an answer a line with its reward. Each answer is scored in a fork, and so cannot affect a later one.
That fork holds the gold and gives the reward, so it evaluates nothing but literals and mathematics.
"""

import json
import math
import os
import pickle
import re
import resource
import string
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, BinaryIO

Entry = dict[str, Any]

_LIMITS = {resource.RLIMIT_AS: 4 << 30, resource.RLIMIT_NPROC: 0, resource.RLIMIT_FSIZE: 0, resource.RLIMIT_CORE: 0}
_EVALUATING_MODULES = ("reasoning_gym.", "sympy.parsing.")
# With what SymPy's parser makes of numbers and variables, and the import by which it begins.
_PLAIN_NAMES = {"Integer", "Float", "Rational", "Symbol", "Function", "Add", "Mul", "Pow", "pi", "abs", "pow", "sympy"}
# These scorers search the text for its numbers, and so would pay `0x6 # 2 3` for making 6 of 2 and 3.
_ARITHMETIC_TASKS = ("countdown", "puzzle24")
_ARITHMETIC = re.compile(r"[0-9+\-*/().\s]*")


@cache
def _scorer(task: str) -> Callable[..., Any]:
    import reasoning_gym

    scorer: Callable[..., Any] = reasoning_gym.get_score_answer_fn(task)
    return scorer


def _reward(answer: str, entry: Entry) -> float:
    scorer = _scorer(entry["metadata"]["source_dataset"])
    reward = float(scorer(answer=answer, entry=entry))
    # Many scorers pay for the share of the answer that is the gold, even where 15 holds 5.
    gold = entry["answer"]
    if gold and 0 < reward < 1 and math.isclose(reward * len(answer), len(gold)) and gold in answer:
        return reward * bool(re.search(rf"(?<![\w.-]){re.escape(gold)}(?!\w|\.\d)", answer))
    return reward


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _payable(entry: Entry) -> Entry:
    """The entry in a form for which its own answer earns 1. Some scorers need tuples, which no file keeps."""
    if entry["answer"] is None:
        _reward("?", entry)
        return entry
    gold = entry["answer"].strip()
    reward = _reward(gold, entry)
    if reward < 1:
        entry = _with_tuples(entry) | {"answer": gold}
        if _reward(gold, entry) < 1:
            raise ValueError(f"the row's own answer {gold!r:.60} would earn {reward:g}")
    return entry


def _confine(user: int | None) -> None:
    if user is not None:
        os.setuid(user)
    for kind, value in _LIMITS.items():
        ceiling = resource.getrlimit(kind)[1]
        if ceiling == resource.RLIM_INFINITY or value < ceiling:
            resource.setrlimit(kind, (value, value))


def _evaluate_only_mathematics() -> None:
    """From now on, a scorer's `eval` of anything more raises before it runs, as for any answer that it cannot read.

    Each evaluation is checked, also one of a string inside the answer. So it need not be known which tasks evaluate.
    """
    allowed = _PLAIN_NAMES | set(sys.modules["sympy.functions"].__all__) | set(string.ascii_letters)

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and sys._getframe(1).f_globals.get("__name__", "").startswith(_EVALUATING_MODULES):
            code = arguments[0]
            # The names include those of attributes, and code among the constants is a lambda's or a generator's.
            if not allowed.issuperset(code.co_names) or any(isinstance(each, CodeType) for each in code.co_consts):
                raise ValueError("the answer is more than a literal or a mathematical expression")

    sys.addaudithook(check)


def _reward_in_fork(answer: str, entry: Entry, pipes: tuple[BinaryIO, ...], isolated: bool, user: int | None) -> float:
    """The scorer has taken the gold, so a failure here is the answer's."""
    if entry["metadata"]["source_dataset"] in _ARITHMETIC_TASKS and not _ARITHMETIC.fullmatch(answer):
        answer = ""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            for pipe in pipes:
                os.close(pipe.fileno())
            if isolated:
                _confine(user)
            if answer != (entry["answer"] or "").strip():  # Some golds hold an integral that SymPy could not solve.
                _evaluate_only_mathematics()
            os.write(writing, str(_reward(answer, entry)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with os.fdopen(reading, "rb") as result:
        written = result.read(64)
    try:
        return min(1.0, max(0.0, float(written)))
    except ValueError:
        return 0.0


def main() -> None:
    # The pipes move out of the way of whatever a scorer reads and prints.
    requests = os.fdopen(os.dup(0), "rb")
    results = os.fdopen(os.dup(1), "wb", buffering=0)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    folders, isolated, user = pickle.load(requests)
    sys.path += folders
    __import__("reasoning_gym")
    os.dup2(nothing, 2)
    results.write(b"null\n")
    while requests.peek(1):
        entry, answer = pickle.load(requests)
        try:
            entry = _payable(entry)
        except Exception as error:
            results.write(json.dumps(f"{type(error).__name__}: {error}"[:300]).encode() + b"\n")
            continue
        results.write(b"null\n")
        if answer is not None:
            results.write(b"%r\n" % _reward_in_fork(answer, entry, (requests, results), isolated, user))


if __name__ == "__main__":
    main()
