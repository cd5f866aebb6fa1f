"""What is wrong with shards is found from files alone, before anything starts."""

import pytest
import yaml

from ramet import ConfigError, ShardConfigError, ShardSetupError
from support.project import run_command
from support.shards import leftovers, sharded, use_where

COUNTER = {"name": "a", "config_paths": ["gym/counter.yaml"]}
FIXED_PORT = {"resources_servers": {"counter": {"port": 21000}}}


def test_duplicates_dangling_references_and_rows_without_a_shard_are_told_together(counting):
    """Failure mode 33."""
    judge = {"responses_api_models": {"genrm_model": {"entrypoint": "app.py", "model": "m", "base_url": "http://j/v1"}}}
    agent = {"entrypoint": "app.py", "resources_server": {"type": "resources_servers", "name": "counter"}}
    second = {
        "far_agent": {"responses_api_agents": {"simple_agent": agent}},
        "counter_agent": {"responses_api_agents": {"other": {"entrypoint": "app.py"}}},
    }
    counting.write("gym/second.yaml", yaml.safe_dump(second))
    counting.write_rows("train.jsonl", [{"prompt": "Hi", "task_source": name} for name in ("far_agent", "nowhere")])
    shards = sharded(
        COUNTER, {"name": "b", "config_paths": ["gym/second.yaml"]}, judge=judge, common_inherited_overlays=["judge"]
    )
    counting.configure(env={"nemo_gym": shards})

    with pytest.raises(ShardConfigError) as raised:
        counting.train()
    dangling, route, duplicate, row = raised.value.problems
    assert "no entry of resources_servers is called 'counter'" in dangling and "in the shard 'b'" in dangling
    assert "'counter_agent'" in route and "'judge'" in duplicate and "line 2: there is no environment 'nowhere'" in row
    assert raised.value.codes == ["route_in_two_shards", "duplicate_entry"]
    assert not counting.run.path.exists() and not leftovers(counting)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (sharded(COUNTER, timeuot_s=3), "env.nemo_gym.timeuot_s: nothing uses this key; did you mean timeout_s"),
        (sharded(COUNTER | {"overrides": {"timeout_s": "long"}}), "timeout_s: .* valid number .in the shard 'a'"),
        (sharded(COUNTER | {"overrides": {"routing": "round_robin"}}), "routing holds for all shards"),
        (sharded(COUNTER | {"config_paths": ["gone.yaml"]}), "gone.yaml, which is under no search root.*shard 'a'"),
        (sharded({"name": "a", "environments": ["mian"]}), "there is no 'mian'; the config has"),
        (sharded({"name": "a", "environments": ["played"]}), "'played' has no server to run"),
        (sharded(*({"name": n, "environments": ["main"]} for n in "ab")), "all have 'main'.*route_in_two_shards"),
        (sharded(COUNTER, ray_gpu_nodes=["n"]), "ray_gpu_nodes: has no effect with placement_strategy: LOCAL"),
        (sharded(COUNTER | {"actor_gpus": 9}, strategy=None), "needs 9 GPUs, but ray_num_gpus_per_node is 8"),
        ({"config_paths": ["gym/counter.yaml"], "routing": "round_robin"}, "routing: has no effect without shards"),
        (sharded(COUNTER | {"replicas": 2}, counter=FIXED_PORT), "counter of a/0 and counter of a/1 may share a node"),
        (sharded({"name": "a", "environments": ["main"], "overrides": {"timeout_s": 1}}), "has no effect on 'a'"),
        (sharded({"name": "a", "environments": ["main"]}, timeout_s=1), "no effect unless a shard has config_paths"),
        (sharded(COUNTER, effort_levels={}), "belongs under shaping.effort_levels"),
    ],
)
def test_a_wrong_setting_is_refused(counting, settings, words):
    counting.configure(env={"main": {"type": "counter"}, "played": {"agent": "agent.py:play"}, "nemo_gym": settings})
    with pytest.raises(ConfigError, match=words):
        counting.train("data.train={path: train.jsonl, env: main}")


def test_the_command_exits_with_2_and_no_traceback(project):
    use_where(project, replicas=0)
    result = run_command("train", project.config)
    assert result.returncode == 2 and "[bad_replicas]" in result.stderr and "Traceback" not in result.stderr


def test_one_machine_cannot_spread_and_says_what_can_be_done(project):
    use_where(project, strategy=None)
    with pytest.raises(ShardSetupError, match=r"STRICT_SPREAD needs 2 nodes.*placement_strategy: LOCAL") as raised:
        project.train()
    assert raised.value.code == "placement_failed"


def test_local_gpus_that_are_not_there_are_refused(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    use_where(project, shard={"actor_gpus": 2})
    with pytest.raises(ConfigError, match="2 GPUs are needed for pool/1, and 1 are left"):
        project.train()
