import shutil
from pathlib import Path

import pytest
import yaml

from ramet import ConfigError
from ramet.integrations.gym.compose import compose
from ramet.integrations.gym.entries import resolved
from support.counting import ROWS, TOOL
from support.rollouts import tool_call


def server(**fields):
    return {"resources_servers": {"counter": {"entrypoint": "app.py", "domain": "rlhf", **fields}}}


def agent(implementation="simple_agent", uses="a", **fields):
    reference = {"resources_server": {"type": "resources_servers", "name": uses}}
    return {"responses_api_agents": {implementation: {"entrypoint": "app.py", **reference, **fields}}}


@pytest.fixture
def composed(tmp_path):
    def load(overrides=None, **files):
        for name, values in files.items():
            (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(values))
        tree = compose(
            ["main.yaml"], overrides or {}, lambda name: (tmp_path / name) if (tmp_path / name).exists() else None
        )
        return resolved(tree, "http://gateway")

    return load


@pytest.fixture
def gym(project, endpoint):
    """Our Gym-style counter, asked by a model that adds 1."""
    shutil.copytree(Path(__file__).parents[2] / "support" / "gym_tree", project.path / "gym")
    endpoint.script = lambda request: (
        "Done" if len(request["messages"]) > 1 else tool_call("increment_counter", count=1)
    )
    project.ask(endpoint)
    project.write_rows("train.jsonl", ROWS[:2])
    project.configure(env={"nemo_gym": {"config_paths": ["gym/counter.yaml"]}})
    return project


def test_includes_then_the_file_then_env_yaml_then_overrides(composed):
    config = composed(
        {"w": 4},
        base={
            "config_paths": ["main.yaml"],
            "a": server(w="${w}", x="${x}", y="${y}", z="${z}", url="${policy_base_url}"),
            **dict.fromkeys("wxyz", 1),
        },
        main={"config_paths": ["base.yaml"], **dict.fromkeys("wxy", 2), "unused": "${nowhere}"},
        env=dict.fromkeys("wx", 3),
    )
    assert [config.entries["a"].fields[key] for key in ("w", "x", "y", "z", "url")] == [4, 3, 2, 1, "http://gateway/v1"]


def test_directives(composed):
    config = composed(
        main={
            "a": server(x=1, y=2),
            "b": {"_inherit_from": "a", **server(x=3)},
            "c": {"_inherit_from": "a", **server(_delete_key="x, y")},
            "d": server(x=5),
            "e": "${copy:d}",
        }
    )
    found = {name: [entry.fields.get(key) for key in "xy"] for name, entry in config.entries.items()}
    assert found == {"policy_model": [None] * 2, "b": [3, 2], "c": [None] * 2, "d": [5, None], "e": [5, None]}


def test_an_agent_template_takes_the_place_of_the_others(composed):
    config = composed(
        main={"a": server(), "mine": agent(max_steps=2), "template": agent("clever_agent", "???", depth=3)}
    )
    assert list(config.entries) == ["policy_model", "a", "mine"]
    mine = config.entries["mine"]
    assert (mine.implementation, mine.fields["depth"], mine.refers_to("resources_server")) == ("clever_agent", 3, "a")


def test_all_problems_come_at_once(composed):
    with pytest.raises(ConfigError) as caught:
        composed(main={"quiz": server(domain="trivia", key="???"), "b": agent(uses="quizz"), "c": server() | agent()})
    for expected in (
        "counter.key: needs a value",
        "domain: should be one of",
        "the nearest is 'quiz'",
        "c: an entry holds",
    ):
        assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("env.nemo_gym.config_path=x", "nothing uses this key; did you mean config_paths"),
        ("env.nemo_gym.config_paths=[gym/other.yaml]", "gym/other.yaml, which is under no search root"),
        ("env.nemo_gym.more={_copy: nothing}", "_copy names nothing"),
        ("env.nemo_gym.counter.resources_servers.counter.host=0.0.0.0", "launched on loopback only"),
        ("env.nemo_gym.attach.countr=http://127.0.0.1:1", "attach.countr: the Gym config has only"),
        ("env.counter.reward=rewards.py:noise", "the Gym config has an entry of this name too"),
        ("data.validation={gym: train}", "declares no dataset of the type or name 'train'"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_starts(gym, override, expected):
    with pytest.raises(ConfigError, match=expected):
        gym.evaluate(override)
    assert not gym.run.path.exists()


def test_declared_datasets_and_both_ways_of_routing(gym):
    gym.write_rows("gym/data/rows.jsonl", ROWS[:2])
    gym.write_rows(
        "routed.jsonl", [ROWS[0] | {"task_source": "counter"}, ROWS[0] | {"agent_ref": {"name": "counter_agent"}}]
    )
    declared = "[{name: tiny, type: example, jsonl_fpath: data/rows.jsonl, num_repeats: 2}]"
    run = gym.evaluate(
        f"env.nemo_gym.counter.resources_servers.counter.datasets={declared}",
        "env.other.reward=rewards.py:noise",
        "data.validation={declared: {gym: example}, routed: routed.jsonl}",
    )
    (metrics,) = run.metrics("validation")
    assert [metrics[f"set/{name}/{key}"] for name in ("declared", "routed") for key in ("num_prompts", "reward")] == [
        4,
        0.5,
        2,
        1,
    ]
    assert metrics["env/counter_agent/metric/count"] == 5


def test_a_masked_rollout_is_not_scored_and_components_are_kept(gym):
    verdicts = [
        {"mask_sample": True},
        {"_ng_failure_class": "judge_failed"},
        {"reward_components": {"a": 0.25, "b": 0.75}},
    ]
    gym.write_rows("train.jsonl", [ROWS[0] | {"verdict": verdict} for verdict in verdicts])
    lines = sorted(gym.evaluate().rollouts("validation"), key=lambda line: line["row_index"])
    assert [line["reward"] for line in lines] == [None, None, 1] and lines[2]["components"] == {"a": 0.25, "b": 0.75}
    assert "judge_failed" in lines[1]["error"]


def test_the_model_cannot_reach_the_servers_own_routes_and_a_tools_error_keeps_the_session(gym, endpoint):
    replies = [
        tool_call("verify"),
        tool_call("seed_session"),
        tool_call("increment_counter"),
        tool_call("increment_counter", count=1),
        "Done",
    ]
    endpoint.script = lambda request: replies[len(request["messages"]) // 2]
    request = ROWS[0]["responses_create_params"] | {"tools": [TOOL, TOOL | {"name": "seed_session"}]}
    gym.write_rows("train.jsonl", [ROWS[0] | {"responses_create_params": request}])
    (line,) = gym.evaluate().rollouts("validation")
    results = [message["content"] for message in line["messages"] if message["role"] == "tool"]
    assert "there is no tool 'verify'" in results[0] and "cannot be called" in results[1] and "500" in results[2]
    assert (line["reward"], line["tool_errors"]) == (1, 3) and len(endpoint.requests) == 2 * len(replies)


def test_secrets_stay_out_of_the_logs_and_the_saved_config(gym):
    gym.write("env.yaml", "search_api_key: hunter2-one")
    fields = r"{talkative: true, key: '\${search_api_key}', judge_api_key: hunter2-two}"
    run = gym.evaluate(f"env.nemo_gym.counter.resources_servers.counter={fields}")
    assert (run.path / "logs" / "counter.log").read_text().count("<secret>") == 3
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize("how", ["attach", "head_url"])
@pytest.mark.slow
def test_attaching_launches_nothing(gym, how):
    served = gym.write("served.yaml", "env: {counter: {type: counter}}")
    with gym.serving(config=served) as urls:
        attached = {"config_paths": ["gym/counter.yaml"], "attach": {"counter": urls["counter"]}}
        gym.configure(env={"nemo_gym": attached if how == "attach" else {"head_url": urls["head"]}})
        run = gym.evaluate()
    assert run.column("reward", "validation") == [0.5] and "Starting" not in run.log()
    with pytest.raises(ConfigError, match=r"nothing answers at|it gave no Gym config"):
        gym.evaluate()
