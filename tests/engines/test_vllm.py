"""Training through vLLM's HTTP contract: on a stand-in, and on replies recorded from vLLM 0.32."""

import asyncio
import json
import pickle
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from aiohttp import web
from safetensors.torch import load_file, save_file

from ramet import ConfigError, RunError
from ramet.engines.base import Request
from ramet.engines.vllm import ipc, nccl
from ramet.engines.vllm.nccl import Nccl
from ramet.engines.vllm.replica import Replica, Weights
from ramet.engines.vllm.tied_head import spell_out_head
from ramet.errors import Unreachable
from ramet.learner.sharded.ranks import Ranks
from ramet.model.source import Gpu, PolicySource, gpus_at
from ramet.records import Sampling
from ramet.runtime.http.client import Client
from ramet.runtime.http.server import serving
from ramet.training.batch import Batch
from ramet.training.collector import Collector
from support import vllm, vllm_on_cpu
from support.models import tiny_module, tiny_tokenizer
from support.published import gpt_oss

pytestmark = pytest.mark.slow

REPLIES = Path(vllm.__file__).with_name("vllm_replies.json")
FAST = "policy.optimizer.lr=0.01"
VLLM = "policy.generation.vllm_cfg"
NCCL = f"{VLLM}.weight_transfer=nccl"
COLOCATED = "policy.generation={colocated: {enabled: true}, vllm_cfg: {urls: []}}"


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


def test_small_updates_in_bfloat16_stop_the_run_only_where_they_are_lost(project, servers):
    servers[1].withheld = lambda folder: not folder.endswith(("-0", "-1"))
    with pytest.raises(RunError, match=r"server 1 .* version 4: 3 updates have changed no bit"):
        project.train("policy={precision: bfloat16, optimizer: {lr: 3.0e-5}}", "grpo.max_num_steps=4")


def test_an_adapter_that_stops_taking_effect_stops_the_run(project, servers):
    servers[1].withheld = lambda folder: folder.endswith("-1")
    with pytest.raises(RunError, match=r"server 1 .* weights of version 1.*its update was lost"):
        project.train(FAST, "policy.lora={dim: 4, target_modules: [v_proj]}")


@pytest.mark.parametrize(
    ("ignored", "words"),
    [
        ("k_proj", r"server 1 .* ignores an adapter for model.layers.\*.self_attn.k_proj, .* to \[q_proj, up_proj\]"),
        ("proj", r"ignores an adapter for .*up_proj, .*k_proj, .*q_proj, .* Train without policy.lora"),
    ],
    ids=["one layer", "all"],
)
def test_an_adapter_that_a_server_would_ignore_is_refused_before_anything_is_sampled(project, servers, ignored, words):
    servers[1].ignored = ignored
    with pytest.raises(ConfigError, match=words):
        project.train("policy.lora={dim: 4, target_modules: [q_proj, k_proj, up_proj]}")
    assert not any(each.prompts or len(each.models) > 1 for each in servers)


def test_a_server_that_refuses_the_adapter_is_told_its_flags(project, servers):
    with pytest.raises(ConfigError, match=r"greater than max_lora_rank.* needs --enable-lora --max-lora-rank=32"):
        project.train("policy.lora.dim=20")


def test_an_adapter_on_the_head_is_checked_without_scoring_a_prompt(project, servers):
    servers[1].withheld = lambda folder: folder.endswith("-1")
    settings = ["policy.lora={dim: 4, target_modules: [lm_head]}", "policy.max_total_sequence_length=40"]
    with pytest.raises(RunError, match=r"server 1 .* weights of version 1.*its update was lost"):
        project.train(FAST, *settings)
    assert max(project.run.column("token_mult_prob_error")) < 1.001


def test_a_server_with_another_model_is_told_apart(project, servers):
    servers[0].models["base"], servers[0].withheld = tiny_module(scale=0.5), lambda _: True
    with pytest.raises(RunError, match="does not run the learner's weights of version 0"):
        project.train()
    assert not servers[0].prompts


def test_a_server_that_a_run_has_trained_on_is_not_evaluated_as_its_first_model(project, servers):
    project.train()
    with pytest.raises(ConfigError, match="holds the weights of a run that has trained on it"):
        project.evaluate("run_dir=before")
    for server in servers:
        server.restart()
    assert project.evaluate("run_dir=before").metrics("validation")


def test_a_server_that_restarts_between_two_calls_gets_its_weights_again(project, servers, monkeypatch):
    collect = Collector.collect

    async def after_a_restart(collector):
        servers[0].restart()
        return await collect(collector)

    monkeypatch.setattr(Collector, "collect", after_a_restart)
    run = project.train("policy.optimizer.lr=0.01", "grpo.max_num_steps=3")
    assert servers[0].prompts and max(run.column("token_mult_prob_error")) < 1.001


def test_evaluation_leaves_the_servers_weights_alone(project, servers):
    assert len(project.evaluate().rollouts("validation")) == 12 and not servers[0].orders
    servers[1].started_on = "other/model"
    with pytest.raises(ConfigError, match=r"server 1 .* was started on other/model"):
        project.evaluate("run_dir=again")


def test_a_server_that_hangs_up_while_its_model_is_checked_is_reported_in_words(project, servers, monkeypatch):
    answer = servers[1].answer

    def hanging_up(path, body):
        if path == "/weight_info":
            raise ConnectionError
        return answer(path, body)

    monkeypatch.setattr(servers[1], "answer", hanging_up)
    with pytest.raises(ConfigError, match=r"vllm_cfg.urls: the vLLM server 1 .*/weight_info\) failed"):
        project.evaluate()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("policy.generation.vllm_cfg.replicas=2", "replicas: has no effect with urls"),
        ("policy.generation.kv_cache_gib=2", "has no effect with backend: vllm_http"),
        ("deterministic=true", "cannot be true with vLLM"),
        ("policy.generation.vllm_cfg={urls: [], extra_cli_args: [--host=0.0.0.0]}", "off its port on loopback"),
        ("policy.generation.vllm_cfg.ray_serve=true", "ray_serve: has no effect with urls"),
        ("cluster.ray_address=auto", "ray_address: has no effect without Ray Serve or a sharded learner"),
        ("policy.generation.colocated.enabled=true", "has no effect unless the run launches vLLM"),
        (NCCL, "is nccl, but the learner is not on a GPU"),
        (f"{NCCL} policy.lora.dim=4", "cannot be nccl with LoRA"),
        (f"{NCCL} {COLOCATED}", "cannot be nccl with colocated"),
        (
            f"{COLOCATED} grpo.max_trajectory_age_steps=1",
            "colocated.enabled: cannot be true with grpo.max_",
        ),
    ],
)
def test_a_wrong_setting_is_refused(project, servers, override, words):
    with pytest.raises(ConfigError, match=words):
        project.train(*re.split(r" (?=policy|grpo)", override))


def test_a_launched_server_that_dies_is_replaced_and_given_the_current_weights(project):
    vllm.install(project)
    ninja = project.write("vllm/bin/ninja", "")
    ninja.chmod(0o755)
    source = """
        import psutil

        def custom(answer, row, done=[]):
            if row["id"] == 3 and not done:
                run = psutil.Process().parents()[1]  # Beyond the code host's reaper.
                done += [p.kill() for p in run.children(recursive=True) if p.cmdline()[2:3] == ["serve"]]
            return sum(answer.encode()) % 97 / 97
    """
    project.use(source)
    run = project.train(FAST, "data.shuffle=false", "grpo.max_num_steps=4")
    assert max(run.column("token_mult_prob_error")) < 1.001 and set(run.outcomes()) == {"trained"}
    starts = [line for line in (run.path / "logs" / "vllm0.log").read_text().splitlines() if line.startswith("serve")]
    assert len(starts) == 2 and "--host 127.0.0.1" in starts[0] and "--logprobs-mode=processed_logprobs" in starts[0]
    assert (run.path / "logs" / "vllm0.log").read_text().count(f"ninja is {ninja}") == 2
    assert not psutil.Process().children()


def learn_on(monkeypatch, *gpus):
    """The learner stays on the CPU, and says that it holds these."""
    monkeypatch.setattr("ramet.model.source.gpus_at", lambda *_: list(gpus))


@pytest.fixture
def over_nccl(servers, monkeypatch):
    learn_on(monkeypatch, Gpu(None, "0"))
    monkeypatch.setattr("ramet.engines.vllm.broadcast.Nccl", vllm.Wire)

    def pickling(method):
        return lambda source, *arguments: method(source, *pickle.loads(pickle.dumps(arguments)))

    for name in ("call", "use_bucket"):
        monkeypatch.setattr(PolicySource, name, pickling(getattr(PolicySource, name)))
    yield servers
    assert not vllm.Wire.groups


@pytest.fixture
def gathered(monkeypatch):
    """The buckets that the learner is asked for. The tiny model fills several."""
    asked = []

    def counting(method):
        return lambda source, bucket, *rest: asked.append(bucket) or method(source, bucket, *rest)

    monkeypatch.setattr("ramet.model.buckets.BUCKET_BYTES", 40_000)
    for source in (PolicySource, Ranks):
        monkeypatch.setattr(source, "use_bucket", counting(source.use_bucket))
    return asked


def test_each_bucket_is_gathered_once_and_broadcast_to_every_paused_server(project, over_nccl, gathered, monkeypatch):
    monkeypatch.setattr(nccl._Chosen, "path", None)
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", "/of/the/servers/libnccl.so.2")
    monkeypatch.setattr(PolicySource, "write", None)
    run = project.train(FAST, NCCL)
    assert nccl._Chosen.path == "/of/the/servers/libnccl.so.2"
    assert max(run.column("token_mult_prob_error")) < 1.001
    buckets, transfers = 4, 2 + 3  # The trial's, and those of the versions 0 to 2.
    assert len(set(gathered)) == buckets and len(gathered) == transfers * buckets
    update = ["/start_weight_update", *["/update_weights"] * buckets, "/finish_weight_update"]
    update += ["/reset_prefix_cache", "/resume"]
    first = ["/pause", "/get_world_size", "/init_weight_transfer_engine", *update]
    saved = load_file(run.path / "checkpoints" / "step_2" / "model" / "model.safetensors")
    for server in over_nccl:
        assert [order.partition("?")[0] for order in server.orders] == first + ["/pause", *update] * (transfers - 1)
        torch.testing.assert_close(server.received[-1], saved, rtol=0, atol=0)


def test_a_named_transfer_that_has_no_effect_stops_the_run_before_it_samples(project, over_nccl):
    over_nccl[1].withheld = lambda _: True
    with pytest.raises(RunError, match=r"by NCCL: the vLLM server 1 .* does not reload 21 of its tensors"):
        project.train(NCCL)
    assert not any(server.prompts for server in over_nccl)


def test_a_model_that_vllm_reloads_in_part_is_refused_with_the_way_out(project, over_nccl):
    over_nccl[0].ignored = "up_proj"
    with pytest.raises(RunError, match=r"2 of its tensors, such as model.layers.\*.mlp.up_proj.weight. .* policy.lora"):
        project.train()


def test_a_quantized_model_is_refused_unless_an_adapter_is_trained(project, servers):
    gpt_oss(project.path / "mxfp4")
    with pytest.raises(ConfigError, match=r"would hold .* in mxfp4, .* Train an adapter with policy.lora"):
        project.train("policy.model_name=mxfp4")


def test_attached_servers_get_weights_through_the_disk_by_default(project, over_nccl):
    project.train("grpo.max_num_steps=1")
    assert "/collective_rpc" in over_nccl[0].orders and not over_nccl[0].received


def test_a_direct_way_that_fails_its_trial_falls_back_to_the_disk(project, monkeypatch, caplog):
    """A CPU's tensors have no CUDA IPC handles."""
    learn_on(monkeypatch, Gpu(None, "0"))
    vllm.install(project)
    run = project.train(FAST, COLOCATED)
    assert re.search(r"do not reach vLLM by IPC: the learner cannot share.*weights go through the disk", caplog.text)
    starts = [line for line in (run.path / "logs" / "vllm0.log").read_text().splitlines() if line.startswith("serve")]
    assert ["weight-transfer-config" in line for line in starts] == [True, False]
    assert max(run.column("token_mult_prob_error")) < 1.001 and not psutil.Process().children()


@pytest.mark.thorough
def test_ranks_gather_once_for_the_servers_on_their_gpus(project, gathered, monkeypatch):
    gpus = [Gpu(None, "0"), Gpu(None, "1")]
    monkeypatch.setattr(Ranks, "gpus", property(lambda _: gpus, lambda *_: None), raising=False)
    monkeypatch.setattr("ramet.engines.vllm.ipc._export", vllm_on_cpu.export)
    vllm.install(project, replicas=2)
    tiny_module("qwen3-moe").save_pretrained(project.path / "moe")
    tiny_tokenizer().save_pretrained(project.path / "moe")
    mesh = "policy.dtensor_v2_cfg={enabled: true, data_parallel_size: 2, expert_parallel_size: 2}"
    run = project.train(FAST, COLOCATED, mesh, "policy={model_name: moe, precision: float32}")
    assert max(run.column("token_mult_prob_error")) < 1.001 and len(gathered) == 5 * len(set(gathered))
    for log in (run.path / "logs").glob("vllm*.log"):
        assert log.read_text().count("/update_weights") == len(gathered) and "/collective_rpc" not in log.read_text()


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_server_that_dies_in_a_transfer_gets_a_new_nccl_group(project, over_nccl, monkeypatch, staleness):
    (server, other), receive = over_nccl, vllm.Wire.receive

    def die_once(wire):
        if wire is server.wire and server.orders.count("/update_weights") == 5:
            server.received.pop()
            server.restart()
            raise ConnectionError
        return receive(wire)

    monkeypatch.setattr(vllm.Wire, "receive", die_once)
    monkeypatch.setattr("ramet.engines.vllm.broadcast._LONGEST_CALL_S", 1)
    run = project.train(FAST, NCCL, f"grpo={{max_trajectory_age_steps: {staleness}, max_num_steps: 3}}")
    assert [each.orders.count("/init_weight_transfer_engine") for each in over_nccl] == [2, 1]
    assert len(run.accounted()) == 9 and (staleness or max(run.column("token_mult_prob_error")) < 1.001)
    torch.testing.assert_close(server.received, other.received, rtol=0, atol=0)


@pytest.mark.gpu
def test_nccl_itself_forms_a_group_and_gives_up_on_an_absent_server():
    gpu, tensor = gpus_at(torch.device("cuda"), None)[0].name, torch.arange(7, device="cuda").bfloat16()
    group = Nccl(Nccl.new_id(), 1, gpu, 60)
    group.send(tensor)
    group.close()
    assert tensor.tolist() == list(range(7))
    with pytest.raises(TimeoutError):
        Nccl(Nccl.new_id(), 2, gpu, 1)


@pytest.mark.gpu
def test_another_process_reads_an_exported_bucket():
    _, arguments = ipc._export(torch.arange(7, dtype=torch.uint8, device="cuda"))
    code = "import pickle, sys, torch.multiprocessing.reductions as r\n"
    code += "print(r.rebuild_cuda_tensor(*pickle.load(sys.stdin.buffer)).tolist())"
    found = subprocess.run([sys.executable, "-c", code], input=pickle.dumps(arguments), capture_output=True, check=True)
    assert json.loads(found.stdout) == list(range(7))


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_servers_on_the_learners_gpus_sleep_while_it_trains(project, monkeypatch, lora):
    """Without LoRA, the server also dies in its second sleep."""
    learn_on(monkeypatch, Gpu(None, "4"), Gpu(None, "6"))
    monkeypatch.setattr("ramet.engines.vllm.ipc._export", vllm_on_cpu.export)
    vllm.install(project, tensor_parallel_size=2)
    log, train, last_orders = project.run.path / "logs" / "vllm0.log", Batch.train, []

    def starts():
        return [line for line in log.read_text().splitlines() if line.startswith("serve")]

    async def watched(batch, learner, step):
        if step == 2 and not lora:
            psutil.Process(int(starts()[0].split()[-1])).kill()
        await asyncio.sleep(1 if step == 2 else 0.2)
        servers = [each for each in psutil.Process().children(recursive=True) if each.cmdline()[2:3] == ["serve"]]
        last_orders.append(log.read_text().splitlines()[-1] if servers else "down")
        return await train(batch, learner, step)

    monkeypatch.setattr(Batch, "train", watched)
    run = project.train(FAST, COLOCATED, "grpo.max_num_steps=3", *["policy.lora.dim=4"] * lora)
    sleep = f"/sleep?level={1 if lora else 2}&mode=keep"
    assert last_orders == [sleep, sleep if lora else "down", sleep] and len(starts()) == 2 - lora
    assert max(run.column("token_mult_prob_error")) < 1.001 and set(run.outcomes()) == {"trained"}
    assert all(words in starts()[0] for words in ("--enable-sleep-mode", "utilization=0.5", "on GPUs [4,6]"))
    assert ("/update_weights" in log.read_text()) != lora and "/collective_rpc" not in log.read_text()


@pytest.mark.parametrize(
    ("gpus", "overrides", "words"),
    [
        ([Gpu("a", "0")], [COLOCATED], "the servers need vllm_cfg.ray_serve"),
        (
            [Gpu("a", "0"), Gpu("b", "0")],
            [COLOCATED, "policy.generation.vllm_cfg={ray_serve: true, tensor_parallel_size: 2}"],
            "2 GPUs hold 0 servers that each have 2 on one node",
        ),
        ([Gpu(None, "0")], [NCCL, f"{VLLM}.gpu_memory_utilization=0.3"], "and a server would be on GPU 0"),
        ([Gpu(None, "1")], [f"{VLLM}.weight_transfer=ipc"], "needs servers that the run launches on the learner's own"),
        ([Gpu(None, "0")], [], "would fill GPU 0, which the learner needs"),
        ([Gpu(None, "0")], ["policy.generation.vllm_cfg.ray_serve=true"], "would fill GPU 0"),
    ],
)
def test_servers_that_do_not_fit_the_learners_gpus_are_refused(project, monkeypatch, gpus, overrides, words):
    learn_on(monkeypatch, *gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    vllm.install(project)
    with pytest.raises(ConfigError, match=words):
        project.train(*overrides)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("model", "lm_head.weight"),
        ("model.language_model", "lm_head.weight"),
        ("language_model.model", "language_model.lm_head.weight"),
    ],
)
def test_a_tied_head_is_spelled_out_and_an_own_one_is_left(tmp_path, body, name):
    embedding, index = {f"{body}.embed_tokens.weight": torch.rand(4, 2)}, tmp_path / "model.safetensors.index.json"
    save_file(embedding | {name: torch.rand(4, 2)}, tmp_path / "model-1.safetensors")
    spell_out_head(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    save_file(embedding, tmp_path / "model-1.safetensors")
    index.write_text(json.dumps({"weight_map": dict.fromkeys(embedding, "model-1.safetensors")}))
    spell_out_head(tmp_path)
    head = load_file(tmp_path / json.loads(index.read_text())["weight_map"][name])[name]
    assert head.equal(*embedding.values())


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
            "next_token_probs": await replica.next_token_probs(prompt, [7042, 1]),
            "logprobs": await replica.logprobs((*prompt, 7042)),
        }
        await replica.load(Weights(1, folder, is_adapter=False))
        return found
    finally:
        await client.close()


def replayed(recorded):
    async def answer(request):
        if request.path.endswith("/update_weight_version"):  # As a server without that route.
            return web.Response(status=404)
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
    recorded = json.loads(REPLIES.read_text())
    found = replayed(recorded)
    turns = [found[name] for name in ("limit", "string", "end")]
    assert [(turn.token_ids[:2], turn.finish_reason) for turn in turns] == [
        ((7042, 30), reason) for reason in ("length", "stop_string", "end_token")
    ]
    assert [len(turn.logprobs) for turn in turns] == [3, 2, 2] and found["length"] == 512 and not recorded
    assert found["next_token_probs"] == [pytest.approx(2.718281828 ** found["logprobs"][-1], rel=1e-3), 0]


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
