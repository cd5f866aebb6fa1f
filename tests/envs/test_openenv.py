"""OpenEnv's settings and translations, and servers that fail."""

import asyncio
import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import support
from ramet import ConfigError, RunError
from ramet.config.load import read_config
from ramet.envs.openenv import translation
from ramet.envs.openenv.session import InvalidAction
from ramet.errors import Outage
from ramet.runtime.servers.ports import PortRange, is_exposed
from ramet.runtime.servers.supervisor import answers
from support.endpoint import last_text
from support.project import command, eventually

STAND_IN = [sys.executable, "-P", str(Path(support.__file__).with_name("openenv_stand_in.py"))]
LAUNCHED = {"command": [*STAND_IN, "{port}"]}
URL = {"url": "ws://127.0.0.1:1"}
TEXT = {"type": "string"}


@pytest.fixture
def echoing(project, endpoint):
    """A project whose model says the first word of each row's prompt."""

    def set_up(words, openenv=LAUNCHED, **settings):
        project.write_rows("train.jsonl", [{"prompt": word} for word in words.split()])
        project.configure(env={"main": {"openenv": openenv, **settings}})
        project.ask(endpoint)
        endpoint.script = lambda request: last_text(request).split()[0]
        return project

    return set_up


def rewards_of(run):
    return {line["answer"]: line["reward"] for line in run.rollouts("validation")}


def servers_left(project):
    return [path.stem for path in project.path.glob("*.pid") if Path("/proc", path.stem).exists()]


@pytest.mark.parametrize(
    ("section", "mode", "complaint"),
    [
        ({"openenv": {}}, "train", "exactly one of url and command"),
        ({"openenv": URL | LAUNCHED}, "train", "exactly one of url and command"),
        ({"openenv": {"url": "localhost:8000"}}, "train", "should look like ws://host:port"),
        ({"openenv": URL | {"replicas": 2}}, "train", "replicas: has no effect with url"),
        ({"openenv": {"command": ["uv", "run", "server"]}}, "train", "has to be told its port"),
        ({"openenv": LAUNCHED | {"folder": "nowhere"}}, "train", "there is no folder"),
        ({"openenv": URL, "server": True}, "train", "server: has no effect with openenv"),
        ({"openenv": URL, "reward": "rewards.py:noise"}, "train", "exactly one of reward"),
        ({"openenv": URL}, "serve", "openenv: cannot be served"),
    ],
)
def test_a_setting_takes_effect_or_is_refused(project, section, mode, complaint):
    project.configure(env={"main": section})
    assert complaint in str(ConfigError(*read_config(project.config, (), mode)[1]))


@pytest.mark.parametrize(
    ("row", "complaint"), [({"reset": 3}, "reset should be"), ({"tools": [{"name": "a"}]}, "tools")]
)
def test_a_wrong_row_is_refused_before_any_server_starts(echoing, row, complaint):
    project = echoing("")
    project.write_rows("train.jsonl", [{"prompt": "a"} | row])
    with pytest.raises(ConfigError, match=complaint):
        project.evaluate()
    assert not list(project.path.glob("*.pid"))


@pytest.mark.parametrize(
    ("schema", "style"),
    [
        ({"properties": {"code": TEXT, "metadata": {}}}, "text"),
        ({"properties": {"code": {"anyOf": [TEXT, {"type": "null"}]}}}, "text"),
        ({"properties": {"side": TEXT | {"enum": ["a", "b"]}}}, "fields"),
        ({"properties": {"side": {"$ref": "#/$defs/Side"}}}, "fields"),
        ({"properties": {"kind": TEXT, "target": TEXT}, "required": ["kind"]}, "fields"),
        ({"properties": {"metadata": {}}, "title": "Action"}, "tools"),
        ({"properties": {"type": {"const": "list_tools"}}}, "tools"),
    ],
)
def test_the_schema_decides_how_a_reply_becomes_an_action(schema, style):
    assert translation.ActionSchema(schema).style == style


def test_an_observation_shows_zero_and_false_but_neither_empty_fields_nor_metadata():
    observation = {"a": 0, "b": False, "c": "", "d": None, "e": [], "f": {"é": 1}, "g": "x\ny", "metadata": {"gold": 1}}
    assert translation.observation_text(observation) == 'a: 0\nb: false\nf: {"é":1}\ng: x\ny'


def test_the_last_json_object_of_a_reply_is_found_among_any_text():
    generator = random.Random(0)
    pieces = ["{", "}", '"', ":", "[", "```json\n", "a", " ", "{x}", '{"draft": 1}']
    for _ in range(300):
        noise = "".join(generator.choices(pieces, k=generator.randrange(6)))
        action = {"move": {"to": noise}}
        assert translation.written_action(f'{{x}} {{"draft": 1}} {json.dumps(action)}\n```') == action
        try:
            assert isinstance(translation.written_action(noise), dict)
        except InvalidAction:
            assert noise != '{"draft": 1}'


def test_the_inner_object_of_broken_json_is_no_action():
    with pytest.raises(InvalidAction):
        translation.written_action('{"move": {"to": 1}, "then": ')


def test_a_tool_that_times_out_is_no_fault_of_the_model():
    assert translation.tool_failure({"error": {"error_type": "invalid_args", "message": "no"}}) == "no"
    with pytest.raises(Outage, match="the tool add failed: slow"):
        translation.tool_failure({"tool_name": "add", "error": {"error_type": "timeout", "message": "slow"}})


def test_a_listener_beyond_loopback_is_noticed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert not is_exposed(listener.getsockname()[1])
    (tmp_path / "tcp").write_text("head\n0: 00000000:0001 0:0 0A\n1: 0100007F:0002 0:0 0A\n2: 00000000:0003 0:0 01\n")
    (tmp_path / "tcp6").write_text(f"head\n0: {0:032}:0004 0:0 0A\n1: {1000000:032}:0005 0:0 0A\n")
    assert [port for port in range(1, 7) if is_exposed(port, tmp_path)] == [1, 4]


def test_replicas_share_the_episodes_and_end_with_the_run(echoing, monkeypatch):
    monkeypatch.setenv("ENABLE_WEB_INTERFACE", "true")
    project = echoing("a bb ccc dddd", LAUNCHED | {"replicas": 2})
    run = project.evaluate("grpo.val_num_generations_per_prompt=2")
    assert rewards_of(run) == {"a": 1, "bb": 2, "ccc": 3, "dddd": 4}
    shown = {line["messages"][0]["content"].partition("\n\n")[2] for line in run.rollouts("validation")}
    assert shown == {f"server: {path.stem}\nweb: false" for path in project.path.glob("*.pid")} and len(shown) == 2
    assert not servers_left(project) and "different observations" in run.log()


@pytest.mark.parametrize("fault", ["die", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_launched_server_that_dies_or_hangs_is_restarted_and_only_its_episode_is_played_again(echoing, fault):
    project = echoing(f"a {fault} bb cc", timeout_s=3)
    run = project.evaluate()
    assert rewards_of(run) == {"a": 1, fault: len(fault), "bb": 2, "cc": 2}
    assert run.column("num_infrastructure_retries", "validation") == [1] and "is being restarted" in run.log()
    assert not servers_left(project)


def test_a_server_that_cannot_start_shows_its_last_output_before_the_model_loads(project):
    script = "import os; exit('no ' + os.environ['WHAT'])"
    openenv = {"command": [sys.executable, "-c", script], "variables": {"WHAT": "port {port}"}}
    project.configure(env={"main": {"openenv": openenv}})
    with pytest.raises(RunError, match=r"(?s)the server main exited with code 1 as it started.*no port \d+"):
        project.train()


def test_a_url_without_an_openenv_server_is_refused(echoing):
    with PortRange().reserving({"closed": None}) as ports:
        project = echoing("a", {"url": f"ws://127.0.0.1:{ports['closed']}"})
        with pytest.raises(ConfigError, match=r"env\.main\.openenv: no OpenEnv server answers"):
            project.evaluate()


@pytest.mark.slow
def test_an_attached_server_that_stays_full_is_an_outage_for_the_whole_queue(echoing, endpoint):
    with PortRange().reserving({"main": None}) as ports, subprocess.Popen([*STAND_IN, str(ports["main"])]) as server:
        try:
            url = f"http://127.0.0.1:{ports['main']}"
            assert eventually(lambda: asyncio.run(answers(url)), 60)
            project = echoing("a " * 8, {"url": url, "api_key": "key"}, timeout_s=0.3)
            project.write("full", "")
            with pytest.raises(RunError, match="the server main is full"):
                project.evaluate("rollout_failure.max_infra_attempts_per_prompt=1")
            assert not endpoint.requests and (project.path / "authorization").read_text() == "Bearer key"
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.thorough
def test_no_server_outlives_a_run_that_is_killed(echoing):
    project = echoing("hang")
    with subprocess.Popen(command("eval", project.config), stdout=subprocess.DEVNULL) as run:
        try:
            assert eventually((project.path / "hang").exists, 100) and servers_left(project)
        finally:
            run.kill()
    assert eventually(lambda: not servers_left(project), 30)
