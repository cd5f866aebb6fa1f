"""With the real `nemo-gym`. Only servers that decline Ray are started. `test_families.py` trains on its counter."""

import json
import os
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from yarl import URL

from ramet import ConfigError
from ramet.chat import responses
from ramet.integrations.gym.compose import compose
from ramet.integrations.gym.entries import resolved
from support.counting import ROWS
from support.endpoint import fetch
from support.engines import script_replies
from support.models import tiny_module, tiny_tokenizer
from support.project import read_lines
from support.rollouts import tool_call

pytestmark = [pytest.mark.slow, pytest.mark.peer]

VENV = Path(os.environ.get("RAMET_GYM_VENV", "")).absolute()
MCQA = "resources_servers/mcqa/configs/mcqa.yaml"


@pytest.mark.parametrize("agent", [False, True], ids=["played here", "simple_agent"])
def test_training_on_its_mcqa(project, agent):
    # A pattern that a random model meets now and then.
    row = {
        "options": [{"A": "yes"}, {"B": "no"}],
        "expected_answer": "A",
        "template_metadata": {"output_regex": "([AB])"},
    }
    project.write_rows("train.jsonl", [row | {"responses_create_params": {"input": f"Pick {n}"}} for n in range(6)])
    project.configure(env={"nemo_gym": {"config_paths": [MCQA], "venv": str(VENV), "launch_simple_agent": agent}})
    run = project.train("policy.generation.max_new_tokens=40", "grpo.num_generations_per_prompt=8")
    assert "trained" in run.outcomes() and run.column("num_unscored_rollouts") == [0, 0]
    assert max(run.column("token_mult_prob_error")) < 1.001 and not psutil.Process().children()
    assert all(line["reward"] == (line["details"]["extracted_answer"] == "A") for line in run.rollouts())


@pytest.mark.parametrize("agent", [False, True], ids=["played here", "simple_agent"])
def test_a_malformed_call_earns_what_garbage_does(project, endpoint, agent):
    replies = {
        "text": "garbage",
        "malformed": "<tool_call>garbage</tool_call>",
        "incomplete": tool_call("get_weather"),
        "right": tool_call("get_weather", city="Oslo"),
    }
    endpoint.script = lambda request: (
        replies[request["messages"][0]["content"]] if len(request["messages"]) == 1 else "Done"
    )
    project.ask(endpoint)
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "name": "get_weather", "parameters": parameters, "strict": True}]
    expected = {"expected_call": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    rows = [{"responses_create_params": {"input": key, "tools": tools}, **expected} for key in replies]
    project.write_rows("train.jsonl", rows)
    paths = ["resources_servers/example_tool_call_multireward/configs/example_tool_call_multireward.yaml"]
    project.configure(env={"nemo_gym": {"config_paths": paths, "venv": str(VENV), "launch_simple_agent": agent}})
    lines = sorted(project.evaluate().rollouts("validation"), key=lambda line: line["row_index"])
    assert [line["reward"] for line in lines] == [0, 0, 0, 2]
    assert len(lines[1]["turns"]) == 1 and replies["malformed"] in json.dumps(lines[1]["turns"])


def test_its_own_dataset_and_a_judge_that_is_the_policy(project):
    tiny_module(max_position_embeddings=8192).save_pretrained(project.path / "model")
    tiny_tokenizer().save_pretrained(project.path / "model")
    paths = ["resources_servers/equivalence_llm_judge/configs/equivalence_llm_judge.yaml"]
    project.configure(
        env={"nemo_gym": {"config_paths": paths, "venv": str(VENV)}}, data={"validation": {"gym": "example"}}
    )
    lines = project.evaluate("policy.model_name=model", "eval.limit=2").rollouts("validation")
    assert [(len(line["turns"]), len(line["details"]["judge_evaluations"]), line["error"]) for line in lines] == [
        (1, 1, None)
    ] * 2


def test_its_agent_scores_an_environment_that_ramet_serves(project, endpoint):
    endpoint.script = lambda request: (
        "Done" if len(request["messages"]) > 1 else tool_call("increment_counter", count=1)
    )
    project.ask(endpoint)
    project.write_rows("train.jsonl", ROWS[:2])
    served = project.write("served.yaml", "env: {counter: {type: counter}}")
    with project.serving(config=served) as urls:
        paths = ["resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml"]
        attach = {"example_session_state_mgmt_resources_server": urls["counter"]}
        project.configure(
            env={"nemo_gym": {"config_paths": paths, "venv": str(VENV), "launch_simple_agent": True, "attach": attach}}
        )
        lines = project.evaluate().rollouts("validation")
    assert sorted((line["row_index"], line["reward"]) for line in lines) == [(0, 1), (1, 0)]


def test_its_collector_runs_against_ramet_serve(project, endpoint):
    endpoint.script = lambda request: (
        "Done" if len(request["messages"]) > 1 else tool_call("increment_counter", count=1)
    )
    project.ask(endpoint)
    project.configure(env={"counter": {"type": "counter"}})
    project.write_rows("rows.jsonl", ROWS[:2])
    with project.serving() as urls:
        head = [f"+head_server.host={URL(urls['head']).host}", f"+head_server.port={URL(urls['head']).port}"]
        options = ["--no-serve", "--agent", "counter_simple_agent", "--input", "rows.jsonl", "--output", "out.jsonl"]
        quiet = {"DO_NOT_TRACK": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "RAY_USAGE_STATS_ENABLED": "0"}
        subprocess.run(
            [VENV / "bin" / "gym", "eval", "run", *options, *head], env=os.environ | quiet, check=True, timeout=200
        )
        assert fetch(f"{urls['counter']}/reverify_mode")[1] == "stateless"
    assert sorted((line["_ng_task_index"], line["reward"]) for line in read_lines("out.jsonl")) == [(0, 1), (1, 0)]
    assert json.loads(Path("out_aggregate_metrics.json").read_text())[0]["key_metrics"]["mean/reward"] == 0.5


def test_its_shipped_configs_load():
    (root,) = VENV.glob("lib/python*/site-packages")
    paths, failures = sorted(root.glob("resources_servers/*/configs/*.yaml")), []
    loaded = 0
    for path in paths:
        try:
            resolved(
                compose([str(path)], {}, lambda name: (root / name) if (root / name).is_file() else None),
                "http://gateway",
            )
            loaded += 1
        except ConfigError as error:
            # Some leave a key or a judge's entry to the user, and some are only overlays of another file.
            wanted = ("needs a value", "not found", "no entry of", "not in the Gym config", "is required", "not None")
            failures += [f"{path.name}: {each}" for each in error.problems if not any(text in each for text in wanted)]
    assert failures == [] and loaded > 200


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_venvs_are_built_from_a_servers_requirements_or_project(project, endpoint):
    """Its `vllm_model`, which has a `pyproject.toml`, is the judge of a server that has a `requirements.txt`."""
    endpoint.script = lambda request: "[[A=B]]" if request["model"] == "judge" else "Paris"
    project.ask(endpoint)
    project.write_rows("train.jsonl", [{"prompt": "The capital of France?", "expected_answer": "Paris"}])
    judge = {"entrypoint": "app.py", "base_url": endpoint.url, "api_key": "unused", "model": "judge"}
    judge |= {"return_token_id_information": False, "uses_reasoning_parser": False}
    gym = {
        "config_paths": ["resources_servers/equivalence_llm_judge/configs/equivalence_llm_judge.yaml"],
        "python": str((VENV / "bin" / "python").resolve()),
        "uv_venv_dir": str(project.path / "venvs"),
        "judge": {"responses_api_models": {"vllm_model": judge}},
        "equivalence_llm_judge": {
            "resources_servers": {"equivalence_llm_judge": {"judge_model_server": {"name": "judge"}}}
        },
    }
    project.configure(env={"nemo_gym": gym})
    assert project.evaluate().column("reward", "validation") == [1]
    assert [request["model"] for request in endpoint.requests] == ["scripted", "judge"]


@pytest.mark.parametrize("way", ["verify", "agent", "compare"])
def test_its_genrm_compare_scores_our_groups(project, endpoint, monkeypatch, way):
    """Its judge is a scripted stand-in for its `genrm_model`, which needs vLLM."""

    def judge(request):
        scores = {f"score_{n}": len(request["metadata"][f"response_{n}"]) for n in (1, 2)}
        output = responses.items_of([{"role": "assistant", "content": json.dumps(scores | {"ranking": 3})}])
        return 200, json.dumps(responses.response(output, (), model="judge", tools=(), cut_short=False))

    endpoint.script = judge
    script_replies(monkeypatch, ["a", "bb", "ccc", "dddd"])
    server = {
        "entrypoint": "app.py",
        "domain": "rlhf",
        "genrm_model_server": {"type": "responses_api_models", "name": "judge"},
        "genrm_responses_create_params": {"input": []},
        "num_rollouts_per_prompt": 1 if way == "compare" else 4,
    }
    if way == "compare":
        with socket.create_server(("127.0.0.1", 0)) as free:
            server["port"] = free.getsockname()[1]
        project.configure(
            judges={"gym": {"type": "remote", "base_url": f"http://127.0.0.1:{server['port']}", "alone": True}}
        )
    references = {
        "resources_server": {"type": "resources_servers", "name": "genrm"},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
    }
    gym = {
        "genrm": {"resources_servers": {"genrm_compare": server}},
        "agent": {"responses_api_agents": {"simple_agent": {"entrypoint": "app.py", **references}}},
        "judge": {"responses_api_models": {"genrm_model": {"entrypoint": "app.py"}}},
    }
    options = {
        "venv": str(VENV),
        "attach": {"judge": endpoint.url.removesuffix("/v1")},
        "launch_simple_agent": way == "agent",
    }
    project.configure(env={"nemo_gym": gym | options})
    assert [line["reward"] for line in project.train().rollouts()] == [1, 2, 3, 4] * 6
