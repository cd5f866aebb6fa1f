"""The agents of `examples/agents` train with their frameworks' defaults, and reach for nothing but the gateway."""

import json
import os
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from ramet.engines.local.engine import LocalEngine
from support.engines import ScriptedEngine
from support.models import TOOL_TEMPLATE, plain_logprobs, tiny_module, tiny_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.isolated, pytest.mark.peer("RAMET_AGENTS_VENV")]

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"
TEMPLATE = TOOL_TEMPLATE.replace("name[:3]", "name")
FINAL_TOOLS = {"Stock": "count", "final_result": "count", "final_answer": "answer"}

# Each agent's file starts with this. It takes the frameworks from their venv, and notes every host that is asked for.
PREAMBLE = """
import sys

def note(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0] if "get" in event else arguments[1][0]
        with open({hosts!r}, "a") as file:
            print(host.decode() if isinstance(host, bytes) else host, file=file)

if {packages!r} not in sys.path:
    sys.path.insert(0, {packages!r})
    sys.addaudithook(note)
"""
PROGRAM = """
import json, os
from agents import Agent, Runner, function_tool
from stockroom import Stock, look_up

agent = Agent("clerk", tools=[function_tool(look_up)], output_type=Stock)
result = Runner.run_sync(agent, json.load(open(os.environ["RAMET_ROW"]))["prompt"])
json.dump(str(result.final_output.count), open(os.environ["RAMET_RESULT"], "w"))
"""


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def whole_reply(prompt, item):
    if prompt.count("<turn>a:") == 1:
        return call("look_up", item=item)
    if "Loop" in prompt and "sloppy" in prompt:
        return call("look_up", item="sloppy")
    count = "a dozen" if "sloppy" in prompt else 12 if "glue" not in prompt else 0
    for name, parameter in FINAL_TOOLS.items():
        if f"[{name}]" in prompt:
            return call(name, **{parameter: count})
    return json.dumps({"count": count})


@pytest.fixture
def stockroom(project, tmp_path, monkeypatch):
    """A tiny model whose probabilities are its own. Its rollouts are right, miss the type, and are wrong, in turn."""
    shutil.copytree(EXAMPLES, project.path, dirs_exist_ok=True)
    project.write_rows("train.jsonl", [{"prompt": "How many bolts?", "item": "bolts"}])
    tokenizer = tiny_tokenizer(TEMPLATE)
    tokenizer.save_pretrained(tmp_path / "model")
    stock = tiny_module(scale=0.1, max_position_embeddings=8192).requires_grad_(False)
    stock.save_pretrained(tmp_path / "model")
    policy = {"model_name": str(tmp_path / "model"), "device": "cpu", "optimizer": {"lr": 1e-3}}
    policy |= {"max_total_sequence_length": 8192, "generation": {"max_new_tokens": 128}}
    project.configure(run_dir="run", policy=policy, rollout_failure={"backoff_base_s": 0.01, "max_outage_s": 1})

    (packages,) = Path(os.environ["RAMET_AGENTS_VENV"]).glob("lib/*/site-packages")
    preamble = PREAMBLE.format(packages=str(packages), hosts=str(project.path / "hosts"))
    project.write("with_program.py", PROGRAM)
    for path in [*project.path.glob("with_*.py"), project.path / "stockroom.py"]:
        path.write_text(preamble + path.read_text())
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    seeds = defaultdict(dict)

    async def generate(engine, request):
        def script(prompt, _):
            turn = seeds[prompt].setdefault(request.seed, len(seeds[prompt]))
            reply, opening = whole_reply(prompt, ["bolts", "sloppy", "glue"][turn % 3]), prompt.split("<turn>a:")[-1]
            assert reply.startswith(opening)
            return reply.removeprefix(opening)

        turn = await ScriptedEngine(script, tokenizer).generate(request)
        stock.load_state_dict(engine._policy.network.module.state_dict())
        logprobs = tuple(plain_logprobs(stock, turn.prompt_ids, turn.token_ids).tolist())
        return replace(turn, logprobs=logprobs, versions=(engine._version,) * len(logprobs))

    monkeypatch.setattr(LocalEngine, "generate", generate)
    return project


def assert_trained(project, run, environments):
    assert set(run.outcomes()) == {"trained"} and all(error < 1.001 for error in run.column("token_mult_prob_error"))
    assert all(norm > 0 for norm in run.column("grad_norm"))
    rewards = defaultdict(list)
    for rollout in run.rollouts():
        assert rollout["error"] is None
        rewards[rollout["env"], rollout["group_id"]].append(rollout["reward"])
    assert {name for name, _ in rewards} == set(environments)
    assert all(sum(group) == 1 for group in rewards.values()), rewards
    assert set((project.path / "hosts").read_text().split()) == {"127.0.0.1"}


def test_five_frameworks_train_with_a_tool_and_typed_output(stockroom):
    run = stockroom.train("grpo.max_num_steps=2", "grpo.num_generations_per_prompt=3")
    assert_trained(stockroom, run, yaml.safe_load(stockroom.config.read_text())["env"])


def test_a_program_needs_no_word_of_the_gateway_and_its_own_turn_limit_is_the_models_fault(stockroom):
    stockroom.write_rows("train.jsonl", [{"prompt": "Loop", "item": "bolts"}])
    agent = {"agent": ["python", "with_program.py"], "reward": "stockroom.py:correct"}
    stockroom.configure(env={"program": agent}, data={"train": "train.jsonl"})
    stockroom.configure(grpo={"max_num_steps": 1, "num_prompts_per_step": 1, "num_generations_per_prompt": 2})
    run = stockroom.train()
    assert_trained(stockroom, run, ["program"])
    endings = sorted((len(rollout["turns"]), rollout["end_reason"]) for rollout in run.rollouts())
    assert endings == [(2, "completed"), (10, "max_turns")]
