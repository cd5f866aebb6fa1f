"""Scripted judges behind a real endpoint, and a plain way to have answers judged."""

import json
import re

from support.endpoint import last_text
from support.grading import rescored, said


def shown(request):
    """The two candidates of a judge's request, in whichever form they came."""
    roles = {message["role"]: message["content"] for message in request["messages"]}
    if "response_1" in roles:
        return roles["response_1"], roles["response_2"]
    if found := re.findall(r"^Answer [AB]: (.*)$", last_text(request), re.MULTILINE):
        return tuple(map(json.loads, found))
    return tuple(re.findall(r"<response_[ab]>\n(.*?)\n</response_[ab]>", last_text(request), re.DOTALL))


def prefers_longer(request):
    first, second = map(len, shown(request))
    return f"<answer>{4 + max(-3, min(3, second - first))}</answer>"


def judge_at(endpoint, kind="pairwise", **settings):
    return {"type": kind, "model": "judge", "base_url": endpoint.url, "retry_wait_s": 0, **settings}


def judged(judge, answers, environment=None, **row):
    """One group's lines after `ramet rescore`."""
    lines = (
        {"responses_create_params": {"input": "Question"}, "response": {"output": [said(answer)]}, **row}
        for answer in answers
    )
    return rescored(environment or {}, lines, judges={"panel": judge})


def rewards(lines):
    return [line["reward"] for line in lines]
