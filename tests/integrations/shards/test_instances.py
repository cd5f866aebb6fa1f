"""Instances as processes of this machine: routing, deaths, and every way to end."""

import signal
from collections import Counter

import psutil
import pytest

import ramet
from ramet import RunError, ShardSetupError
from support import vf
from support.endpoint import fetch
from support.families import restart_at_the_first_model_call, unsteady_gym
from support.project import eventually, run_command
from support.shards import exit_code_after, leftovers, listed, meanwhile, sharded, use_where


def places(run):
    """For each group, the processes that graded it."""
    found = {}
    for line in run.rollouts():
        found.setdefault(line["row_index"], set()).add(line["details"]["pid"])
    return list(found.values())


def instance_of(server_pid):
    return next(
        each
        for each in psutil.Process(server_pid).parents()
        if each.cmdline()[-1] == "ramet.integrations.shards.instance_main"
    )


@pytest.mark.slow
def test_replicas_share_the_groups_and_change_no_reward(project, monkeypatch):
    """Failure mode 33."""
    reference = project.train("run_dir=reference", "data.shuffle=false")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    use_where(project, shard={"actor_gpus": 1}, routing="round_robin")

    def look(*_):
        url = listed(project)[0]["url"]
        return run_command("status", project.run.path).stdout, fetch(f"{url}/run_group", {})[0]

    run, (status, without_token) = meanwhile(project, look)
    assert [line["reward"] for line in run.rollouts()] == [line["reward"] for line in reference.rollouts()]
    first, second, *others = places(run)
    assert len(first) == len(second) == 1 and first != second and others == [first, second] * 2
    assert {line["details"]["CUDA_VISIBLE_DEVICES"] for line in run.rollouts()} == {"5", "6"}
    assert without_token == 401 and not any(line["details"]["RAMET_RUN_TOKEN"] for line in run.rollouts())
    assert [run.column(f"timing/rollout/routing/groups/pool/{n}") for n in (0, 1)] == [[2, 1], [1, 2]]
    for replica, rows in enumerate(["024", "135"]):
        log = (run.path / "logs" / "pool" / str(replica) / "main.log").read_text()
        assert Counter(log.splitlines()) == {f"graded {row}": 4 for row in rows}
    rows = [line.split() for line in status.splitlines()]
    assert rows[0][:3] == ["shard", "node", "server"] and [(row[0], row[-1]) for row in rows[2:]] == [
        ("pool/0", "up"),
        ("pool/1", "up"),
    ]
    assert not leftovers(project)


@pytest.mark.slow
def test_a_busy_replica_is_passed_over(project, endpoint):
    use_where(project, nemo_gym_log_dir="elsewhere")
    project.ask(endpoint)
    hold = project.write("hold", "0")

    def script(_):
        if len(endpoint.requests) == 12:
            hold.unlink()
        return "Hello"

    endpoint.script = script
    lines = project.evaluate("eval.concurrency=2").rollouts("validation")
    assert sorted(Counter(line["details"]["pid"] for line in lines).values()) == [1, 11]
    assert (project.path / "elsewhere" / "pool" / "0" / "main.log").read_text() == "graded 0\n"


@pytest.mark.slow
@pytest.mark.parametrize(("fate", "replicas"), [(signal.SIGKILL, 1), (signal.SIGSTOP, 2)], ids=["killed", "frozen"])
def test_a_lost_instances_groups_run_again_and_it_is_replaced(project, fate, replicas):
    reference = project.train("run_dir=reference", "data.shuffle=false")
    use_where(project, replicas=replicas, silence_timeout_s=8)
    run, lost = meanwhile(project, lambda _, pid: instance_of(pid).send_signal(fate) or pid)
    assert [line["reward"] for line in run.rollouts()] == [line["reward"] for line in reference.rollouts()]
    assert lost not in places(run)[0] and [line["outcome"] for line in run.accounted()] == ["trained"] * 6
    assert run.metrics()[0]["num_infrastructure_retries"] >= 1 and not leftovers(project)
    if replicas == 1:
        assert sum(run.column("shard/pool/num_replacements")) == 1 and "pool is being replaced: it exited" in run.log()


@pytest.mark.slow
def test_a_shard_that_cannot_come_back_ends_the_run_with_the_cause(project):
    use_where(project, replicas=1)

    def break_it(_, pid):
        project.write("broken", "")
        instance_of(pid).kill()

    with pytest.raises(RunError, match=r"(?s)the shard pool has no instance left.*the grader is missing"):
        meanwhile(project, break_it)
    assert not leftovers(project)


@pytest.mark.slow
def test_a_server_that_restarts_within_an_instance_never_grades_a_lost_session(counting, monkeypatch):
    gym = unsteady_gym(counting)
    counting.configure(env={"nemo_gym": gym})
    reference, lives = counting.train("run_dir=reference"), counting.path / "lives"
    lives.unlink()
    counting.write("empty.yaml", "{}")
    counting.configure(env={"nemo_gym": sharded({"name": "a", "config_paths": ["./empty.yaml"]}, **gym)})
    restart_at_the_first_model_call(counting, monkeypatch, lambda: listed(counting)[0]["pid"])
    run = counting.train()
    assert [line["details"] for line in run.rollouts()] == [line["details"] for line in reference.rollouts()]
    assert run.column("shard/a/num_server_restarts") == [1, 0] and run.column("shard/a/num_replacements") == [0, 0]


@pytest.mark.slow
def test_a_failed_start_stops_the_others_and_names_its_cause(project):
    """The other shard would take ten minutes to start."""
    use_where(project, replicas=1)
    project.write("broken", "")
    project.write("slow.py", "import time\ntime.sleep(600)")
    shards = [{"name": name, "environments": [name]} for name in ("slow", "main")]
    project.configure(
        env={"main": {"reward": "custom.py:custom"}, "slow": {"reward": "slow.py:custom"}, "nemo_gym": sharded(*shards)}
    )
    with pytest.raises(ShardSetupError, match=r"(?s)the instance main failed.*the grader is missing") as raised:
        project.train("data.train={path: train.jsonl, env: main}")
    assert raised.value.code == "start_failed" and not leftovers(project)


@pytest.mark.slow
def test_a_start_has_a_deadline(project):
    use_where(project, replicas=1, startup_timeout_s=1)
    project.write("custom.py", "import time\ntime.sleep(600)")
    with pytest.raises(ShardSetupError, match="the instance pool did not start within 1 s"):
        project.train()
    assert not leftovers(project)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "moment"),
    [(signal.SIGINT, "starting"), (signal.SIGTERM, "grading"), (signal.SIGKILL, "grading")],
    ids=lambda value: getattr(value, "name", value),
)
def test_nothing_outlives_a_signal(project, number, moment):
    use_where(project)
    if moment == "starting":
        project.write("custom.py", "import time\nopen('holding-x-1', 'w')\ntime.sleep(600)")
    assert exit_code_after(project, number) == (-number if number == signal.SIGKILL else 128 + number)
    assert eventually(lambda: not leftovers(project), 30 if number == signal.SIGKILL else 0), leftovers(project)


@pytest.mark.slow
@pytest.mark.peer(vf.VARIABLES["classic"])
def test_gym_python_and_verifiers_environments_run_in_shards_side_by_side(counting):
    words = vf.entry("classic", "mixed_group", {"num_train": 1, "num_eval": 1}, max_rollout_turns=2)
    counting.write_rows("plain.jsonl", [{"prompt": "Say anything"}])
    sources = [{"path": "plain.jsonl", "env": "plain"}, {"path": "train.jsonl", "env": "counter"}, {"vf": "words"}]
    environments = {"plain": {"reward": "rewards.py:noise"}, "vf": {"words": words}}
    counting.configure(data={"train": sources}, env=environments | {"nemo_gym": {"config_paths": ["gym/counter.yaml"]}})
    reference = counting.train("run_dir=reference", "grpo.num_prompts_per_step=5")
    shards = [
        {"name": "gym", "config_paths": ["gym/counter.yaml"], "environments": ["plain"]},
        {"name": "words", "environments": ["words"]},
    ]
    counting.configure(env=environments | {"nemo_gym": sharded(*shards)})
    run = counting.train("grpo.num_prompts_per_step=5")
    assert [(line["env"], line["reward"]) for line in run.rollouts()] == [
        (line["env"], line["reward"]) for line in reference.rollouts()
    ]
    assert [sum(run.column(f"timing/rollout/routing/groups/{name}")) for name in ("gym", "words")] == [7, 3]
    assert None not in [line["reward"] for line in run.rollouts()]


@pytest.mark.slow
def test_a_server_that_restarts_while_another_still_starts_is_not_mixed_up_with_it(project, endpoint):
    once = """
        import os, pathlib, threading
        lives = len(list(pathlib.Path().glob("life-*")))
        if lives < 2:
            pathlib.Path(f"life-{lives}").touch()
        if not lives:
            threading.Timer(3, os._exit, [9]).start()

        def custom(answer, row):
            print(*range(3000), sep="\\n")
            return 1
    """
    late = "import os, time\nwhile not os.path.exists('life-1'): time.sleep(0.1)\ntime.sleep(3)\ncustom = lambda *_: 2"
    project.write("once.py", once)
    project.write("late.py", late)
    environments = {name: {"reward": f"{name}.py:custom"} for name in ("late", "once")}
    project.configure(
        env=environments | {"nemo_gym": sharded({"name": "a", "environments": list(environments)})},
        data={"train": [{"path": "held-out.jsonl", "env": name} for name in environments]},
    )
    project.ask(endpoint)
    run = project.evaluate("eval.concurrency=1")
    assert [(line["env"], line["reward"]) for line in run.rollouts("validation")] == [("late", 2), ("once", 1)] * 4
    assert (run.path / "logs" / "a" / "once.log").read_text().split() == list(map(str, range(3000))) * 4


@pytest.mark.slow
def test_a_saved_config_finds_the_files_of_its_shards_again(counting):
    shard = {"name": "a", "config_paths": ["counter.yaml"], "overrides": {"search_dirs": ["gym"]}}
    counting.configure(env={"nemo_gym": sharded(shard)})
    first = counting.train("grpo.max_num_steps=1")
    again = ramet.train(first.path / "config.yaml", ["grpo.max_num_steps=2"], quiet=True)
    assert again.steps == 2
