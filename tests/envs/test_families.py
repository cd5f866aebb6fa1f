"""One task, wherever its environment runs and whoever plays its episodes, gives the same tokens and rewards."""

import os
from pathlib import Path

import psutil
import pytest

from support.families import FAMILIES, OUR_GYM, every_family, under


def essence(lines):
    turns = ([(turn["kept"], turn["prompt_ids"], turn["token_ids"]) for turn in line["turns"]] for line in lines)
    return list(zip(turns, ((line["reward"], line["advantage"], line["end_reason"]) for line in lines), strict=True))


@every_family
@pytest.mark.slow
def test_training_and_rescoring_give_what_they_give_in_process(counting, environments):
    reference = counting.train("run_dir=reference").rollouts()
    assert {line["reward"] for line in reference} == {0, 1} and {len(line["turns"]) for line in reference} == {2}

    with under(counting, environments):
        run = counting.train()
        rescored = counting.rescore(run.path / "rollouts" / "train_000001.jsonl")
    assert essence(run.rollouts()) == essence(reference)
    assert max(run.column("token_mult_prob_error")) < 1.001 and run.column("branches_per_sample") == [0, 0]
    assert [[message["role"] for message in line["messages"]] for line in run.rollouts()] == [
        ["user", "assistant", "tool", "assistant"]
    ] * 24
    assert [line["reward"] for line in rescored] == [line["reward"] for line in reference[:12]]
    assert "kept a batch waiting" not in run.log() and not psutil.Process().children()


@pytest.mark.slow
def test_an_agent_that_passes_nothing_on_is_tied_to_its_rollout_by_the_tokens(counting):
    forgetful = {"responses_api_agents": {"simple_agent": {"drop_metadata": True}}}
    counting.configure(env={"nemo_gym": OUR_GYM | {"launch_simple_agent": True, "counter_agent": forgetful}})
    run = counting.train()
    assert run.column("turns_per_sample/mean") == [2, 2] and run.column("num_unscored_rollouts") == [0, 0]
    assert max(run.column("token_mult_prob_error")) < 1.001 and run.column("branches_per_sample") == [0, 0]


@pytest.mark.parametrize("name", ["own server", "gym-style server", "gym-style agent"])
@pytest.mark.slow
def test_the_limit_on_turns_holds_everywhere(counting, name):
    counting.configure(env=FAMILIES[name])
    run = counting.train("grpo={max_rollout_turns: 1, max_num_steps: 1}")
    assert {(len(line["turns"]), line["end_reason"], line["error"]) for line in run.rollouts()} == {
        (1, "max_turns", None)
    }


def test_a_rollout_of_several_sequences_has_one_vote(project):
    """Failure mode 13."""
    source = """
        import ramet

        class custom(ramet.Environment):
            async def rollout(self, episode):
                for part in range(1 if episode.index else 3):
                    episode.messages = [{"role": "user", "content": f"Part {part}"}]
                    await episode.generate()

            def score(self, episode):
                return 1 - episode.index
    """
    project.use(source, "type")
    raw = "grpo.adv_estimator={use_leave_one_out_baseline: false, normalize_rewards: false}"
    run = project.train("grpo={num_generations_per_prompt: 2, max_num_steps: 1}", raw)
    assert [(len(line["turns"]), line["advantage"]) for line in run.rollouts()] == [(3, 0.5), (1, -0.5)] * 3
    assert run.column("branches_per_sample") == [1] and run.column("token_mult_prob_error")[0] < 1.001
    assert run.column("global_valid_toks") == [
        sum(len(t["token_ids"]) for line in run.rollouts() for t in line["turns"])
    ]


def test_a_reward_function_that_runs_away_is_killed(project):
    """Failure mode 14."""
    project.use(
        "def custom(answer, row, base):\n  return base**base**base**base if row['id'] == 1 else hash(answer) % 9"
    )
    run = project.train("env.main={grader_timeout_s: 0.3, on_error: unscored, args: {base: 9}}", "data.shuffle=false")
    assert [outcome == "failed" for outcome in run.outcomes()] == [False, True, False, False, False, False]
    assert "killed at its deadline of 0.3 s" in run.ledger()[1]["reason"] and not psutil.Process().children()


def test_a_group_reward_in_its_own_server_sees_whole_groups(project):
    project.use(
        "async def custom(answers, row):\n  print('ranking', row['id'])\n  return range(len(answers))", "group_reward"
    )
    run = project.train("env.main.server=true")
    assert [line["reward"] for line in run.rollouts()] == [0, 1, 2, 3] * 6
    assert (run.path / "logs" / "main.log").read_text().count("ranking") == run.log().count("(main) ranking") == 6


@pytest.mark.slow
def test_an_own_server_can_have_a_venv_without_torch(project, endpoint, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", os.environ.get("UV_CACHE_DIR") or str(Path.home() / ".cache" / "uv"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.path / "cache"))
    project.use("import six, importlib.util as u\ndef custom(answer, row):\n  return u.find_spec('torch') is None")
    project.write("pyproject.toml", '[project]\nname = "task"\nversion = "1"\ndependencies = ["six"]')
    project.ask(endpoint)
    assert project.evaluate("env.main={server: true, requirements: pyproject.toml}").column("reward", "validation") == [
        1
    ]
