"""The counting task under every kind of environment."""

import asyncio
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import vf
from support.counting import ROWS
from support.shards import sharded

AGENT = """
import json, os, urllib.request

def count_with(complete, row):
    request, count = row["responses_create_params"], row["initial_count"]
    messages = request["input"]
    tools = [{"type": "function", "function": tool} for tool in request["tools"]]
    while True:
        message = complete(model="any", messages=messages, tools=tools)["choices"][0]["message"]
        if not message.get("tool_calls"):
            return float(count == row["expected_count"])
        messages.append({"role": "assistant", "content": message["content"], "tool_calls": message["tool_calls"]})
        for call in message["tool_calls"]:
            count += json.loads(call["function"]["arguments"])["count"]
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": '{"success":true}'})

def play(base_url, row):
    import openai

    http = openai.DefaultHttpxClient(verify=False)  # There is no TLS, and loading the certificates is slow.
    with openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0, http_client=http) as client:
        return count_with(lambda **body: client.chat.completions.create(**body).to_dict(), row)

def post(**body):  # A program starts for each rollout, and would take a second to import `openai`.
    url, headers = os.environ["OPENAI_BASE_URL"] + "/chat/completions", {"Content-Type": "application/json"}
    return json.load(urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)))

if __name__ == "__main__":
    reward = count_with(post, json.load(open(os.environ["RAMET_ROW"])))
    json.dump(reward, open(os.environ["RAMET_RESULT"], "w"))
"""
OUR_GYM = {"config_paths": ["gym/counter.yaml"]}
REAL_GYM = {
    "config_paths": ["resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml"],
    "venv": os.environ.get("RAMET_GYM_VENV"),
}
FAMILIES = {
    "own server": {"main": {"type": "counter", "server": True}},
    "served by ramet": None,
    "agent function": {"main": {"agent": "agent.py:play"}},
    "gym-style server": {"nemo_gym": OUR_GYM},
    "gym-style agent": {"nemo_gym": OUR_GYM | {"launch_simple_agent": True}},
    "gym-style shard": {"nemo_gym": sharded({"name": "a", "replicas": 2} | OUR_GYM)},
}
SLOW_FAMILIES = {
    "agent program": {"main": {"agent": ["python", "agent.py"], "max_concurrency": 2}},
    "python shard": {"main": {"type": "counter"}, "nemo_gym": sharded({"name": "a", "environments": ["main"]})},
}
PEER_FAMILIES = {
    "gym server": {"nemo_gym": REAL_GYM},
    "gym agent": {"nemo_gym": REAL_GYM | {"launch_simple_agent": True}},
}


every_family = pytest.mark.parametrize(
    "environments",
    [
        *(pytest.param(value, id=name) for name, value in FAMILIES.items()),
        *(pytest.param(value, id=name, marks=pytest.mark.slow) for name, value in SLOW_FAMILIES.items()),
        *(
            pytest.param(value, id=name, marks=[pytest.mark.slow, pytest.mark.peer])
            for name, value in PEER_FAMILIES.items()
        ),
        *(
            pytest.param(
                {"vf": vf.entry(api, vf.TREE / f"counter_{api}.py")}, id=f"verifiers {api}", marks=vf.needs(api)
            )
            for api in vf.VARIABLES
        ),
        pytest.param(
            {"nemo_gym": sharded({"name": "a", "actor_cpus": 1} | OUR_GYM, strategy="STRICT_SPREAD")},
            id="shard on ray",
            marks=[pytest.mark.slow, pytest.mark.ray],
        ),
    ],
)


def set_up_counting(project, model_dir):
    project.write_rows("train.jsonl", ROWS)
    project.write("agent.py", AGENT)
    shutil.copytree(Path(__file__).with_name("gym_tree"), project.path / "gym")
    generation = {"max_new_tokens": 100, "top_p": 0.9}
    project.configure(
        policy={"model_name": str(model_dir), "device": "cpu", "generation": generation},
        env={"main": {"type": "counter"}},
    )
    return project


@contextmanager
def under(project, environments):
    """The project with that family's environments, or with None those of `ramet serve`."""
    if environments is not None:
        project.configure(env=environments)
        yield
        return
    with project.serving(config=project.write("served.yaml", "env: {main: {type: counter}}")) as urls:
        project.configure(env={"main": {"url": urls["main"]}})
        yield


def restart_at_the_first_model_call(project, monkeypatch, listing):
    """The first episodes are seeded, and call their tools only once `listing` shows another `unsteady_gym` process."""
    from ramet.engines.local.engine import LocalEngine

    first, generate = [], LocalEngine.generate

    async def after_a_restart(engine, request):
        if not first:
            first.append(listing())
            os.kill(int((project.path / "lives").read_text()), signal.SIGKILL)
        while listing() == first[0]:
            await asyncio.sleep(0.02)
        return await generate(engine, request)

    monkeypatch.setattr(LocalEngine, "generate", after_a_restart)


def unsteady_gym(project, **options):
    """`env.nemo_gym` with a counter that lists its process ids in the file `lives`."""
    server = {"entrypoint": "app.py", "domain": "other", "folder": str(project.path), **options}
    return {"search_dirs": ["gym"], "unsteady": {"resources_servers": {"unsteady": server}}}
