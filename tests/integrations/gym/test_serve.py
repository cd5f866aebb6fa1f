"""`ramet serve` and `ramet status`."""

import asyncio
import json
import socket
from pathlib import Path

import pytest
import yaml

from ramet import ConfigError
from ramet.runtime.http.server import serving, token_for
from support.counting import ROWS
from support.endpoint import fetch
from support.grading import said
from support.models import tiny_tokenizer
from support.project import eventually, run_command
from support.rollouts import tool_call

openai = pytest.importorskip("openai")

TRACKED = """
from pathlib import Path
from ramet.envs.builtin.counter import Counter

class custom(Counter):
    async def release(self, episode):
        Path(f"released-{episode.state['count']}").touch()
"""


@pytest.mark.slow
def test_a_resources_server_keeps_sessions_apart_and_releases_them(project):
    project.use(TRACKED, "type")
    with project.serving("env.main.timeout_s=3") as urls:
        url = urls["main"]

        def seed(count):
            return fetch(f"{url}/seed_session", ROWS[0] | {"initial_count": count})[2]["Set-Cookie"].partition(";")[0]

        first, second = seed(4), seed(40)
        assert fetch(f"{url}/increment_counter", {"count": 1}, Cookie=first)[:2] == (200, '{"success":true}')
        for path, body, status in [
            ("increment_counter", {"count": "x"}, 422),
            ("get_counter_value", {}, 404),
            ("verify", {}, 400),
        ]:
            found, _, headers = fetch(f"{url}/{path}", body, Cookie=second)
            assert found == status and headers["Set-Cookie"].startswith(second)
        _, verified, _ = fetch(f"{url}/verify", ROWS[0] | {"response": {"output": [said("Done")]}}, Cookie=first)
        assert (verified["reward"], verified["mask_sample"], verified["expected_count"]) == (1, False, 5)
        assert (project.path / "released-5").exists() and eventually((project.path / "released-40").exists)
        assert fetch(f"{url}/increment_counter", {"count": 1}, Cookie=second)[0] == 408
        assert fetch(f"{url}/seed_session", {"prompt": "No counts"})[0] == 422
        assert "libtorch" not in Path(f"/proc/{urls['pid']}/maps").read_text()


@pytest.mark.slow
def test_the_agent_and_the_head_server(project, endpoint):
    endpoint.script = lambda request: (
        "Done" if len(request["messages"]) > 1 else tool_call("increment_counter", count=1)
    )
    project.ask(endpoint, api_key="sesame-key")
    project.configure(env={"main": {"type": "counter"}})
    with project.serving() as urls:
        rollouts = [fetch(f"{urls['main_simple_agent']}/run", row)[1] for row in ROWS[:2]]
        assert [rollout["reward"] for rollout in rollouts] == [1, 0]
        assert [item["type"] for item in rollouts[0]["response"]["output"]] == [
            "function_call",
            "function_call_output",
            "message",
        ]
        metrics = fetch(f"{urls['main_simple_agent']}/aggregate_metrics", {"verify_responses": rollouts})[1]
        assert (metrics["key_metrics"]["mean/reward"], metrics["agent_metrics"]["pass@2/accuracy"]) == (0.5, 100)

        published = fetch(f"{urls['head']}/global_config_dict_yaml")[1]
        agent = yaml.safe_load(published)["main_simple_agent"]["responses_api_agents"]["ramet"]
        assert f"http://{agent['host']}:{agent['port']}" == urls["main_simple_agent"] and "sesame" not in published
        status = run_command("status", urls["head"])
        assert status.returncode == 0 and [line.split()[::4] for line in status.stdout.splitlines()[1:]] == [
            [name, "up"] for name in ("main", "main_simple_agent", "policy_model")
        ]

        listing = fetch(f"{urls['head']}/server_instances")[1]
    project.write("run/servers.json", json.dumps(listing))
    status = run_command("status", "run", "--json")
    assert status.returncode == 1 and {each["status"] for each in json.loads(status.stdout)} == {"connection_error"}


@pytest.mark.slow
def test_a_served_local_model_extends_the_ids_that_a_caller_brings(project):
    with project.serving() as urls, openai.OpenAI(base_url=f"{urls['policy_model']}/v1", api_key="unused") as client:

        def ask(messages, **options):
            return client.chat.completions.create(model="any", messages=messages, **options).choices[0].message

        opening = [{"role": "user", "content": "Hello"}]
        first = ask(opening, seed=1)
        assert (
            ask(opening, seed=1).generation_token_ids
            == first.generation_token_ids
            != ask(opening, seed=2).generation_token_ids
        )
        known = first.prompt_token_ids + first.generation_token_ids
        assert ask([*opening, first, *opening], temperature=0).prompt_token_ids[: len(known)] == known
        edited = [{"role": "user", "content": "Howdy"}, first, *opening]
        assert "u:Howdy" in tiny_tokenizer().decode(ask(edited, max_tokens=1).prompt_token_ids)


def test_a_bind_beyond_loopback_needs_a_token(project, monkeypatch):
    monkeypatch.delenv("RAMET_TOKEN", raising=False)
    refused = run_command("serve", project.config, "--host", "0.0.0.0", "--port", 0)
    assert refused.returncode == 2 and "RAMET_TOKEN" in refused.stderr
    monkeypatch.setenv("RAMET_TOKEN", "sesame")
    assert (token_for("127.0.0.1"), token_for("::1"), token_for("192.0.2.1")) == (None, None, "sesame")

    # This spelling of loopback is not recognised as one, so the guard is tried without listening beyond it.
    with project.serving("--host", "127.1") as urls:
        listing = urls["head"].replace("127.1", "127.0.0.1") + "/server_instances"
        tries = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer sesame"}]
        assert [fetch(listing, **headers)[0] for headers in tries] == [401, 401, 200]


def test_a_port_in_use_is_a_clear_error():
    async def main(port):
        async with serving([], port=port):
            pass

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConfigError, match="Address already in use"):
        asyncio.run(main(taken.getsockname()[1]))
