"""Training through vLLM's HTTP contract: on a stand-in, on replies recorded from vLLM 0.32, and on vLLM itself."""

import asyncio
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from aiohttp import web

from ramet import ConfigError, RunError
from ramet.engines.base import Request
from ramet.engines.vllm.replica import Replica, Weights
from ramet.records import Sampling
from ramet.web.client import Client, Unreachable
from ramet.web.server import serving
from support import vllm
from support.models import tiny_module
from support.project import Run, run_command

REPLIES = Path(vllm.__file__).with_name("vllm_replies.json")
FAST = "policy.optimizer.lr=0.01"


@pytest.fixture
def servers(project, model_dir):
    with ExitStack() as stack:
        running = [stack.enter_context(vllm.StandIn(model_dir)) for _ in range(2)]
        generation = {"backend": "vllm_http", "max_new_tokens": 4, "vllm_cfg": {"urls": [each.url for each in running]}}
        project.configure(policy={"model_name": str(model_dir), "device": "cpu", "generation": generation})
        yield running


@pytest.mark.parametrize("mode", [[], ["policy.lora={dim: 4}"]], ids=["full", "lora"])
def test_every_replica_samples_from_the_learners_weights_also_after_a_resume(project, servers, mode):
    settings = [FAST, "policy.generation.temperature=0.7", *mode]
    project.train(*settings)
    run = project.train(*settings, "grpo.max_num_steps=4")
    assert len(run.accounted()) == 12 and max(run.column("token_mult_prob_error")) < 1.001
    assert [
        {v for line in run.rollouts() if line["step"] == step for v in line["turns"][0]["versions"]} for step in (1, 4)
    ] == [{0}, {3}]
    first, second = (set(each.prompts) for each in servers)
    assert first and second and not first & second and not (run.path / "sampler").exists()
    assert ("/pause?mode=keep" in servers[0].orders) != bool(mode) and len(servers[0].models) <= 3


@pytest.mark.parametrize("mode", [[], ["policy.lora={dim: 4}"]], ids=["full", "lora"])
def test_a_lag_holds(project, servers, mode):
    run = project.train(FAST, "grpo={max_trajectory_age_steps: 1, max_num_steps: 4}", *mode)
    assert len(run.accounted()) == 12 and max(run.column("max_trajectory_age")) == 1


def test_a_withheld_update_stops_the_run(project, servers):
    """Failure mode 23."""
    servers[1].withheld = lambda folder: folder.endswith("-2")
    with pytest.raises(RunError, match=r"server 1 .* not run the learner's weights of version 2.*its update was lost"):
        project.train("policy.optimizer.lr=1e-3", "grpo.max_num_steps=3")
    assert project.run.checkpoints() == ["step_2"]


def test_a_server_with_another_model_is_told_apart(project, servers):
    servers[0].models["base"], servers[0].withheld = tiny_module(scale=0.5), lambda _: True
    with pytest.raises(RunError, match="does not run the learner's weights of version 0"):
        project.train()
    assert not servers[0].prompts


def test_evaluation_leaves_the_servers_weights_alone(project, servers):
    assert len(project.evaluate().rollouts("validation")) == 12 and not servers[0].orders
    servers[1].started_on = "other/model"
    with pytest.raises(ConfigError, match=r"server 1 .* was started on other/model"):
        project.evaluate("run_dir=again")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("policy.generation.vllm_cfg.replicas=2", "replicas: has no effect with urls"),
        ("policy.generation.kv_cache_gib=2", "has no effect with backend: vllm_http"),
        ("deterministic=true", "cannot be true with vLLM"),
        ("policy.generation.vllm_cfg={urls: [], extra_cli_args: [--host=0.0.0.0]}", "off its port on loopback"),
    ],
)
def test_a_wrong_setting_is_refused(project, servers, override, words):
    with pytest.raises(ConfigError, match=words):
        project.train(override)


@pytest.mark.slow
def test_a_launched_server_that_dies_is_replaced_and_given_the_current_weights(project, model_dir):
    project.write("vllm/bin/vllm", f"#!{sys.executable}\n{Path(vllm.__file__).read_text()}").chmod(0o755)
    source = """
        import psutil

        def custom(answer, row, done=[]):
            if row["id"] == 3 and not done:
                done += [p.kill() for p in psutil.Process().children(recursive=True) if p.cmdline()[2:3] == ["serve"]]
            return sum(answer.encode()) % 97 / 97
    """
    project.use(source)
    generation = {"backend": "vllm_http", "max_new_tokens": 4, "vllm_cfg": {"venv": "vllm"}}
    project.configure(policy={"model_name": str(model_dir), "device": "cpu", "generation": generation})
    run = project.train(FAST, "data.shuffle=false", "grpo.max_num_steps=4")
    assert max(run.column("token_mult_prob_error")) < 1.001 and set(run.outcomes()) == {"trained"}
    starts = [line for line in (run.path / "logs" / "vllm0.log").read_text().splitlines() if line.startswith("serve")]
    assert len(starts) == 2 and "--host 127.0.0.1" in starts[0] and "--logprobs-mode=processed_logprobs" in starts[0]
    assert not psutil.Process().children()


async def exchange(url, folder):
    """The calls that `vllm_replies.json` has recorded."""
    client = Client(url, "vLLM")
    replica, prompt = Replica(client, client), (504, 3575, 282, 4649, 314)  # "The capital of France is"
    try:
        found = {"length": await replica.wait_until_up(1)}
        for name, options in {
            "limit": {},
            "string": {"stop_strings": (".",)},
            "end": {"stop_token_ids": frozenset([30])},
        }.items():
            found[name] = await replica.generate(Request(prompt, 3, Sampling(0), 1, **options), frozenset([2]))
        found |= {
            "chances": await replica.chances(prompt, [7042, 1]),
            "logprobs": await replica.logprobs((*prompt, 7042)),
        }
        await replica.load(Weights(1, folder, is_adapter=False))
        return found
    finally:
        await client.close()


def replayed(recorded):
    async def answer(request):
        call = recorded.pop(0)
        assert (request.path_qs.removeprefix("/vllm"), await request.json() if request.can_read_body else None) == (
            call["path"],
            call["body"],
        )
        return web.Response(status=call["status"], text=call["reply"])

    async def main():
        async with serving([web.route("*", "/vllm/{_:.+}", answer)]) as url:
            return await exchange(f"{url}/vllm", Path("/weights"))

    return asyncio.run(main())


def test_recorded_replies_are_read_right():
    found = replayed(recorded := json.loads(REPLIES.read_text()))
    turns = [found[name] for name in ("limit", "string", "end")]
    assert [(turn.token_ids[:2], turn.finish_reason) for turn in turns] == [
        ((7042, 30), reason) for reason in ("length", "stop_string", "end_token")
    ]
    assert [len(turn.logprobs) for turn in turns] == [3, 2, 2] and found["length"] == 512 and not recorded
    assert found["chances"] == [pytest.approx(2.718281828 ** found["logprobs"][-1], rel=1e-3), 0]


@pytest.mark.parametrize(
    ("path", "old", "new", "error"),
    [("/v1/completions", '"length"', '"abort"', Unreachable), ("/reset_prefix_cache", "true", "false", RunError)],
    ids=["aborted", "cache kept"],
)
def test_a_failure_that_comes_with_the_status_200_is_noticed(path, old, new, error):
    recorded = json.loads(REPLIES.read_text())
    call = next(call for call in recorded if call["path"].startswith(path))
    call["reply"] = call["reply"].replace(old, new)
    with pytest.raises(error):
        replayed(recorded)
    assert error is Unreachable or not recorded  # The last call resumes the server.


@pytest.mark.slow
@pytest.mark.peer("RAMET_VLLM_VENV")
@pytest.mark.timeout(900)
def test_real_vllm_trains(tmp_path):
    settings = {
        "venv": os.environ["RAMET_VLLM_VENV"],
        "extra_cli_args": ["--enforce-eager"],
        "variables": {"VLLM_CPU_KVCACHE_SPACE": 1, "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    }
    generation = {"backend": "vllm_http", "temperature": 0.8, "top_p": 0.95, "vllm_cfg": settings}
    policy = {"device": "cpu", "max_total_sequence_length": 256, "generation": generation}
    short = "grpo={max_num_steps: 3, val_at_start: false, val_at_end: false}"
    result = run_command(
        "train",
        "quickstart",
        f"run_dir={tmp_path}",
        f"policy={json.dumps(policy)}",
        short,
        "checkpointing.enabled=false",
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert max(Run(tmp_path).column("token_mult_prob_error")) < 1.02 and min(Run(tmp_path).column("grad_norm")) > 0
