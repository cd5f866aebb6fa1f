"""Everything fails at once: servers, replies, the judge and the trainer itself.

`RAMET_CHAOS_STEPS` and `RAMET_CHAOS_SEED` give a longer or another run.
"""

import json
import os
import subprocess
import time
from collections import Counter, defaultdict
from random import Random
from statistics import fmean

import psutil
import pytest

from support.families import unsteady_gym
from support.judging import judge_at, prefers_longer
from support.project import command, eventually, read_lines

STEPS = int(os.environ.get("RAMET_CHAOS_STEPS", "30"))
SEED = int(os.environ.get("RAMET_CHAOS_SEED", "0"))

OWN_SERVER = """
import asyncio, os, random
from ramet.envs.builtin.counter import Counter

with open("own-lives", "a") as lives:
    chance = random.Random(f"{os.environ.get('RAMET_CHAOS_SEED')}/{lives.tell()}")
    lives.write(".")

class custom(Counter):
    async def score(self, episode):
        luck = chance.random()
        if luck < 0.002:
            os._exit(9)
        await asyncio.sleep(999 * (luck < 0.01))
        if luck < 0.05:
            raise ConnectionError("the grader is away")
        return None if luck < 0.1 else float(episode.state["count"] == episode.row["expected_count"])
"""


@pytest.fixture
def chaos(counting, endpoint):
    random = Random(SEED)
    faults = [(429, "Slow down"), (500, "Oops"), (200, "<html>"), "No idea"]
    endpoint.script = lambda request: random.choice(faults) if random.random() < 0.3 else prefers_longer(request)
    counting.write("custom.py", OWN_SERVER)
    counting.write_rows("chat.jsonl", [{"prompt": f"Talk {index}"} for index in range(6)])
    counting.configure(
        env={
            "nemo_gym": unsteady_gym(counting, fault_rate=0.08) | {"timeout_s": 3},
            "own": {"type": "custom.py:custom", "server": True, "timeout_s": 3, "group_timeout_s": 20},
            "chat": {},
        },
        judges={"long": judge_at(endpoint, agent_names=["chat"], max_retries=1)},
        data={
            "train": [
                *({"path": "train.jsonl", "env": name} for name in ("unsteady", "own")),
                {"path": "chat.jsonl", "env": "chat"},
            ]
        },
        rollout_failure={"backoff_base_s": 0.2, "max_infra_attempts_per_prompt": 2},
        checkpointing={"save_period": 3},
        grpo={
            "num_prompts_per_step": 3,
            "num_generations_per_prompt": 4,
            "max_num_steps": STEPS,
            "max_num_epochs": None,
            "max_rollout_turns": 3,
            "adv_estimator": {"use_leave_one_out_baseline": False, "normalize_rewards": False},
        },
    )
    return counting


def train_until_killed(project, lag, step, random):
    """Kills the trainer soon after that step, if there is one, and sees that nothing outlives it."""
    arguments, started = command("train", project.config, f"grpo.max_trajectory_age_steps={lag}"), set()
    with psutil.Popen(arguments, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}) as trainer:

        def arrived():
            if trainer.poll() is None:
                started.update(trainer.children(recursive=True))
            return trainer.poll() is not None or (project.run.path / f"rollouts/train_{step:06d}.jsonl").exists()

        in_time = eventually(arrived, 120 + 5 * STEPS)
        time.sleep(random.random() / 2)
        trainer.kill() if trainer.poll() is None else None
    assert in_time and trainer.returncode in (0, -9), project.run.log()[-3000:]
    assert eventually(lambda: not any(map(is_alive, started)), 30)
    for path in project.run.path.glob("**/[!.]*.jsonl"):
        read_lines(path)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def true_reward(line):
    """From the conversation alone: each call that was answered has had its effect exactly once."""
    calls = {call["id"]: call["function"] for message in line["messages"] for call in message.get("tool_calls", ())}
    done = (calls[m["tool_call_id"]] for m in line["messages"] if m["role"] == "tool" and "success" in m["content"])
    counts = (json.loads(call["arguments"]).get("count") for call in done)
    return float(
        line["row"]["initial_count"] + sum(n for n in counts if isinstance(n, int)) == line["row"]["expected_count"]
    )


@pytest.mark.slow
@pytest.mark.timeout(300 + 10 * STEPS)
@pytest.mark.parametrize("lag", [pytest.param(0, marks=pytest.mark.thorough), 2])
def test_no_hang_no_orphan_no_lost_prompt_and_no_false_reward(chaos, lag):
    random = Random(SEED)
    for step in [*sorted(random.sample(range(4, STEPS - 3), STEPS // 15)), STEPS + 1]:
        train_until_killed(chaos, lag, step, random)
    run, groups = chaos.run, defaultdict(list)

    ledger = run.accounted()
    assert run.column("step") == list(range(1, STEPS + 1)) and len(ledger) == 3 * STEPS
    assert Counter(line["env"] for line in ledger) == dict.fromkeys(("unsteady", "own", "chat"), STEPS)
    assert len({(line["env"], line["epoch"], line["row_index"]) for line in ledger}) == len(ledger)
    for line in run.rollouts():
        groups[line["group_id"], line["step"]].append(line)
    assert {key: len(lines) for key, lines in groups.items()} == {
        (line["group_id"], line["step"]): 4 for line in ledger
    }

    for lines in groups.values():
        scored = [line for line in lines if not line["error"]]
        assert all(line["reward"] is line["advantage"] is None for line in lines if line["error"])
        assert all(line["reward"] == true_reward(line) for line in scored if line["env"] != "chat")
        for line in scored if len(scored) > 1 else ():
            assert line["advantage"] == pytest.approx(line["reward"] - fmean(each["reward"] for each in scored))
            assert all(line["step"] - 1 - lag <= version for turn in line["turns"] for version in turn["versions"])

    faults = {
        "resumes": run.log().count("Resuming from"),
        "restarts": run.log().count("is being restarted"),
        "retries": sum(line.get("num_infrastructure_retries", 0) for line in run.metrics()),
        "unscored": sum(run.column("num_unscored_rollouts")),
        "failed comparisons": sum(line.get("judge/long/num_failed", 0) for line in run.metrics()),
    }
    print(faults, Counter(run.outcomes()))
    assert all(count for name, count in faults.items() if name != "restarts" or STEPS >= 100)
