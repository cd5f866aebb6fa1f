"""`ramet serve` with judges: `/compare`, and groups that arrive one rollout at a time."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from support.endpoint import fetch
from support.engines import script_replies
from support.grading import said
from support.judging import judge_at, judged, rewards, shown


def by_length(request):
    return json.dumps({f"score_{n}": len(text) for n, text in enumerate(shown(request), 1)})


@pytest.fixture
def served(project, endpoint):
    """A judge that scores an answer by its length, for groups of four."""
    endpoint.script = lambda request: by_length(request) if request["model"] == "judge" else next(answers)
    answers = iter(["a", "bb", "ccc", "dddd"])
    config = {
        "policy": {"model_name": "policy", "generation": {"backend": "openai", "base_url": endpoint.url}},
        "judges": {"genrm_compare": judge_at(endpoint, "genrm_compare", max_retries=0)},
        "grpo": {"num_generations_per_prompt": 4},
        "shaping": {"reward_scaling": {}},
    }
    path = project.write("served.yaml", yaml.safe_dump(config))
    return lambda *overrides: project.serving(*overrides, config=path)


def member(answer, **fields):
    return {"responses_create_params": {"input": "Question"}, "response": {"output": [said(answer)]}, **fields}


def together(url, bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return [reply if status == 200 else status for status, reply, _ in threads.map(lambda b: fetch(url, b), bodies)]


def test_a_repeat_changes_nothing(served, endpoint):
    """Failure mode 11."""
    group = [member("a" * (n + 1), _ng_group_id="g", _ng_rollout_index=n) for n in range(4)]
    with served() as urls:
        url = f"{urls['genrm_compare']}/verify"
        assert rewards(together(url, [group[0], group[0], *group[1:], group[2]])) == [1, 1, 2, 3, 4, 3]
        assert rewards(together(url, group[3:])) == [4] and len(endpoint.requests) == 8
        assert together(url, [group[0] | member("other"), group[0] | {"_ng_rollout_index": 4}]) == [409, 422]

        # With neither an id nor an index, the prompt key tells the groups apart and the content tells the members.
        plain = [member("a" * n, principle=principle) for principle in "pq" for n in (1, 2, 3, 4)]
        assert rewards(together(url, plain)) == [1, 2, 3, 4] * 2
        assert rewards(together(url, [member("b" * n, principle="p") for n in (2, 3, 4, 5)])) == [2, 3, 4, 5]

        runs = together(f"{urls['genrm_compare_simple_agent']}/run", [{"prompt": "Question"}] * 4)
        assert sorted(rewards(runs)) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_member_that_never_comes_holds_nobody_beyond_the_deadline(served):
    """Failure mode 11."""
    group = [member("a" * (n + 1), _ng_group_id="g", _ng_rollout_index=n) for n in range(4)]
    with served("env.genrm_compare.cohort_collection_timeout_s=6") as urls:
        url = f"{urls['genrm_compare']}/verify"
        *three, alone = together(url, [*group[:3], member("a", _ng_group_id="lonely")])
        (late,) = together(url, group[3:])
    assert rewards(three) == [1, 2, 3] and not any(reply["mask_sample"] for reply in three)
    assert alone["mask_sample"] and "only 1 of its group's 4 rollouts came within 6 s" in alone["failure_reason"]
    assert late["mask_sample"] and "closed without it" in late["failure_reason"]


def test_training_through_verify_and_through_compare(served, project, endpoint, monkeypatch):
    script_replies(monkeypatch, ["a", "bb", "ccc"])
    with served() as urls:
        remote = {"type": "remote", "base_url": urls["genrm_compare"], "max_retries": 0}
        for name, sections in {
            "verify": {"env": {"main": {"url": urls["genrm_compare"]}}},
            "compare": {"env": {"main": {}}, "judges": {"far": remote}},
        }.items():
            project.configure(**sections)
            run = project.train(f"run_dir={name}", "grpo.num_generations_per_prompt=3")
            assert rewards(run.rollouts()) == [1, 2, 3] * 6
            assert rewards(project.rescore(run.path / "rollouts" / "train_000001.jsonl")) == [1, 2, 3] * 3
        assert (
            fetch(f"{urls['genrm_compare']}/compare", {"conversation_history": "Hi", "response_objs": [{}]})[0] == 400
        )


def test_a_served_judge_that_prefers_the_first_answer_is_named_once(served, endpoint):
    endpoint.script = lambda _: json.dumps({"score_1": 5, "score_2": 1})
    body = {"conversation_history": "Hi", "response_objs": [{"output": [said(answer)]} for answer in "abcd"]}
    with served() as urls:
        assert [fetch(f"{urls['genrm_compare']}/compare", body)[0] for _ in range(4)] == [200] * 4
        os.kill(urls["pid"], signal.SIGTERM)
        assert urls["output"].read().count("'genrm_compare' has a position bias. It prefers whichever") == 1


def test_a_served_group_reward_sees_whole_groups(project):
    project.use("def custom(answers, row):\n  return [n / len(answers) for n in range(len(answers))]", "group_reward")
    with project.serving() as urls:
        project.configure(env={"main": {"url": urls["main"]}})
        assert rewards(project.train().rollouts()) == [0, 0.25, 0.5, 0.75] * 6


def test_the_tie_that_gym_makes_of_a_failure_is_taken_out(endpoint):
    verdicts = [(0, 1, 5, 1, 1), (1, 2, 3, 3, 3.5), (2, 3, 3, 3, 3.5), (3, 0, 2, 5, 6)]
    keys = ("response_i", "response_j", "score_1", "score_2", "ranking")
    body = {"rewards": [5.5, 2, 3, 2.5], "comparison_results": [dict(zip(keys, v, strict=True)) for v in verdicts]}
    endpoint.script = lambda _: (200, json.dumps(body))
    assert rewards(judged({"type": "remote", "base_url": endpoint.url}, "abcd")) == [5.5, 1, None, 2]
