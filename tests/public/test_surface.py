"""The names, keys, commands and routes that the manual shows. Removing one needs an upgrade step in the changelog."""

import inspect
from pathlib import Path

import httpx
import pytest
import typer.main

import ramet
from ramet.commands.app import app
from ramet.config.keys import fields
from ramet.config.schema import Config
from ramet.envs.builtin.settings import BUILT_IN

FUNCTIONS = {
    "train": "config overrides quiet",
    "evaluate": "config overrides quiet",
    "rescore": "config overrides rollouts output force quiet",
    "export": "run_dir output checkpoint precision adapter",
    "tool": "method",
}
CLASSES = {
    "Environment": "tools check_row start rollout respond score release run_rollouts close play run_tools",
    "Episode": "row messages tools state index answer end_reason truncated tool_errors generate",
    "Score": "reward components metrics details",
    "ComparisonStrategy": "compare",
    "Response": "answer reasoning messages num_tokens",
    "Group": "row rollouts",
    "LossInputs": "logprobs prev_logprobs sampler_logprobs advantages reference_logprobs teacher_logprobs",
    "RunResult": "run_dir steps validation model_dir finished",
    "RametError": "",
    "RunError": "",
    "ConfigError": "problems",
    "ShardConfigError": "codes",
    "ShardSetupError": "code",
}
COMMANDS = {
    "init": "folder",
    "convert": "recipe overrides --output --gpu-memory",
    "check": "config overrides --static --gpu-memory",
    "train": "config overrides",
    "view": "runs --port --export --force --table --metric",
    "eval": "config overrides",
    "rescore": "config --rollouts --output overrides --force",
    "export": "run_dir --output --checkpoint --precision --adapter",
    "serve": "config overrides --host --port",
    "status": "where --json",
}
ROUTES = {
    "head": "/server_instances /global_config_dict_yaml",
    "main": "/seed_session /verify /close_session /aggregate_metrics /reverify_mode",
    "main_simple_agent": "/run /v1/responses /aggregate_metrics",
    "policy_model": "/v1/chat/completions /v1/responses /v1/completions /v1/models /tokenize /inference/v1/generate "
    "/v1/messages /v1/messages/count_tokens",
}


def test_the_package_exports_these_names():
    assert set(ramet.__all__) == {*FUNCTIONS, *CLASSES}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_parameters(name):
    assert list(inspect.signature(getattr(ramet, name)).parameters) == FUNCTIONS[name].split()


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_keeps_its_members(name):
    kind = getattr(ramet, name)
    assert {*dir(kind), *inspect.get_annotations(kind)} >= set(CLASSES[name].split())


def test_the_commands_keep_their_arguments():
    commands = typer.main.get_command(app).commands
    assert {name: " ".join(each.opts[0] for each in commands[name].params) for name in commands} == COMMANDS


def test_the_config_keeps_its_keys():
    keys = {key for key, _ in fields(Config)}
    keys |= {key for name, (_, options) in BUILT_IN.items() for key, _ in fields(options, f"{name}.")}
    assert set(Path(__file__).with_name("keys.txt").read_text().split()) - keys == set()


def test_the_servers_keep_their_routes(project):
    """A route that exists refuses the method, and not the path."""
    with project.serving() as urls, httpx.Client(trust_env=False) as client:
        for server, paths in ROUTES.items():
            assert {path: client.put(urls[server] + path).status_code for path in paths.split()} == dict.fromkeys(
                paths.split(), 405
            )
        assert client.put(urls["policy_model"] + "/v1/unheard-of").status_code == 404
