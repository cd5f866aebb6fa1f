"""The worked examples of the judges, through a real endpoint and Ramet's own `/compare`."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from ramet.chat.groups import prompt_key
from ramet.config.load import read_config
from ramet.errors import BadInput
from ramet.integrations.gym.serving.resources import ResourcesServer
from ramet.judges.settings import GenrmSettings
from ramet.judges.verdicts import ScoresAndRanking
from ramet.runtime.http.client import Client
from ramet.session.manager import open_grader
from ramet.session.setup import open_session
from support.grading import said
from support.judging import judge_at, shown
from support.vectors import cases

pytestmark = pytest.mark.vectors

# One call at a time, so that the judge's replies can be listed in order.
UPSTREAM = {"both_orders": False, "max_retries": 0, "max_concurrency": 1}
GYM = {"tiebreak_weight": 1, "bonus_rule": "shortest_if_top", "length_type": "chars", "use_genrm_roles": True}
NEIGHBOURS = {"comparison_strategy": "neighbours"}


def compare(judge, responses):
    async def main():
        async with AsyncExitStack() as stack:
            session = await open_session({"judges": {"panel": judge}}, (), "serve", stack)
            server = ResourcesServer("panel", await open_grader(session, stack), group_size=2, cohort_timeout_s=1)
            client = Client(await stack.enter_async_context(server.serving("127.0.0.1", 0)), "panel")
            stack.push_async_callback(client.close)
            body = {"conversation_history": [{"role": "user", "content": "Question"}], "response_objs": responses}
            answer = await client.post("/compare", body)
            return {"rewards": [None] * len(responses)} if answer.status == 503 else answer.json()

    return asyncio.run(main())


def genrm(given, endpoint):
    if given["op"] == "parse":
        verdict = ScoresAndRanking(GenrmSettings()).read(given["text"])
        return verdict.said if verdict else {"parse_failed": True}
    replies = list(given["judge_outputs"])
    endpoint.script = lambda _: replies.pop(0)
    found = compare(judge_at(endpoint, "genrm_compare", **UPSTREAM | GYM | given["config"]), given["response_objs"])
    assert not replies
    return found


def pairwise(given, endpoint):
    size, judge = len(given["completions"]), judge_at(endpoint, **UPSTREAM | NEIGHBOURS)
    _, problems = read_config({"judges": {"panel": judge}, "grpo": {"num_generations_per_prompt": size}}, (), "serve")
    if problems:
        return {"error": "odd_group_size" if "is odd" in problems[0] else problems}
    replies = list(given["judge_replies"])
    endpoint.script = lambda _: replies.pop(0)
    outputs = ([said(m["content"]) if m["role"] == "assistant" else m for m in each] for each in given["completions"])
    rewards = compare(judge, [{"output": output} for output in outputs])["rewards"]
    pairs = [list(shown(request)) for request in endpoint.requests]
    return {"rewards": rewards, "pairs_shown": pairs, "was_judge_malformed": [each is None for each in rewards]}


def check(found, expected):
    assert expected, "a new quirk needs its better behaviour"
    for key, value in expected.items():
        if key == "metrics" and value:
            assert {name: found[key][name] for name in value} == pytest.approx(value, abs=1e-9)
        else:
            assert found[key] == (pytest.approx(value, abs=1e-9) if key == "rewards" else value)


@cases("genrm.json")
def test_genrm(given, expected, endpoint):
    check(genrm(given, endpoint), expected)


@cases(
    "genrm.json",
    quirks=True,
    better={
        "quirk_parse_first_fenced_block_beats_everything": {"score_1": 3, "score_2": 3, "ranking": 3},
        "quirk_parse_out_of_range_accepted": {"parse_failed": True},
        "quirk_unparseable_pair_scores_as_default": {"rewards": [5, 1, 2], "metrics": {"num_failed": 1}},
        "quirk_empty_answer_gets_best_length_weight": {"rewards": [3 - 1 / 3, 3 + 2 / 3, 3 - 1 / 3]},
    },
)
def test_genrm_does_better(given, expected, endpoint):
    check(genrm(given, endpoint), expected)


@cases("pairwise_judge.json")
def test_pairwise(given, expected, endpoint):
    check(pairwise(given, endpoint), expected)


@cases(
    "pairwise_judge.json",
    quirks=True,
    better={
        "quirk_first_tag_wins": {"rewards": [3, -3]},
        "quirk_newline_inside_tag_is_malformed": {"rewards": [2, -2]},
    },
)
def test_pairwise_does_better(given, expected, endpoint):
    check(pairwise(given, endpoint), expected)


@cases("prompt_key.json")
def test_prompt_key(given, expected):
    if expected.get("error"):
        with pytest.raises(BadInput):
            prompt_key(given)
    else:
        assert prompt_key(given) == expected["key"]


@cases("prompt_key.json", quirks=True)
def test_a_null_prompt_id_is_no_id(given, expected):
    assert prompt_key(given) == prompt_key({key: value for key, value in given.items() if key != "prompt_id"})
    assert prompt_key(given) != expected["key"]
