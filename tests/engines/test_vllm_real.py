"""Training on vLLM itself, in its CPU build."""

import os
import shutil
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from ramet import ConfigError, RunError
from ramet.engines.vllm import routes
from ramet.engines.vllm.replica import TRAINED, Replica
from ramet.model.source import Gpu
from ramet.runtime.http.listener import bind
from support import published, vllm_on_cpu
from support.models import tiny_module, tiny_tokenizer
from support.objectives import save_teacher
from support.project import eventually
from support.sharded import SMOOTH, assert_same

pytestmark = [pytest.mark.slow, pytest.mark.peer("RAMET_VLLM_VENV"), pytest.mark.timeout(900)]

THROUGH_SERVE = pytest.param(True, marks=[pytest.mark.ray, pytest.mark.thorough], id="ray_serve")
# The CPU build's kernels take no narrower layers, and no experts without a gate.
WIDE = {"scale": 0.05, "hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
WIDE_MAMBA = {"mamba_head_dim": 32, "ssm_state_size": 32, "chunk_size": 32}
WIDE_DELTA_NET = {"head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.05}
WIDE_DELTA_NET |= {
    "rope_parameters": {"rope_type": "default", "mrope_section": [8, 4, 4], "partial_rotary_factor": 1.0}
}
# vLLM's Qwen3.5 imports an image processor that text never uses, and torchvision has no build for this torch.
WITHOUT_TORCHVISION = """
    import os, sys
    from unittest.mock import MagicMock

    if os.path.samefile(sys.prefix, os.environ["RAMET_VLLM_VENV"]):
        import transformers

        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"):
            sys.modules[name] = MagicMock(__spec__=None)
"""


def use_vllm(project, *, ray_serve=False):
    """On a model whose head is tied."""
    folder = project.path / "model"
    tiny_module(scale=0.1, head_dim=32, tie_word_embeddings=True).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    settings = {
        "venv": os.environ["RAMET_VLLM_VENV"],
        "ray_serve": ray_serve,
        "extra_cli_args": ["--enforce-eager"],
        "variables": {"VLLM_CPU_KVCACHE_SPACE": 1, "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    }
    generation = {"backend": "vllm_http", "vllm_cfg": settings, "colocated": {"enabled": True}}
    sampling = {"max_new_tokens": 4, "temperature": 0.8, "top_p": 0.95}
    project.configure(policy={"model_name": str(folder), "device": "cpu", "generation": generation | sampling})


@pytest.mark.parametrize("ray_serve", [pytest.param(False, id="process"), THROUGH_SERVE])
def test_real_vllm_takes_every_update_and_a_withheld_one_is_caught(project, monkeypatch, ray_serve):
    """The first load meets the server awake, and the others asleep."""
    read = Replica._read

    async def withholding(replica, weights):
        assert await replica.weight_version() == TRAINED
        if not weights.name.endswith("-4"):
            await read(replica, weights)

    monkeypatch.setattr(Replica, "_read", withholding)
    use_vllm(project, ray_serve=ray_serve)
    with pytest.raises(RunError, match=r"not run the learner's weights of version 4.*its update was lost"):
        project.train("policy.optimizer.lr=1e-3", "grpo.max_num_steps=4")
    assert len(project.run.metrics()) == 4 and min(project.run.column("grad_norm")) > 0
    assert max(project.run.column("token_mult_prob_error")) < 1.001


def train_as_on_gpus(project, monkeypatch, write_model, *, learner_gpu, flags="", precision="float32"):
    """The server is given GPU 1."""
    monkeypatch.setattr("ramet.model.source.gpus_at", lambda *_: [Gpu(None, learner_gpu)])
    monkeypatch.setattr("ramet.model.buckets.BUCKET_BYTES", 20_000)
    monkeypatch.setattr("ramet.engines.vllm.ipc._export", vllm_on_cpu.export)
    monkeypatch.setattr("ramet.engines.vllm.broadcast.Nccl", vllm_on_cpu.Pipe)
    monkeypatch.setenv(vllm_on_cpu.PIPE_VARIABLE, str(project.path / "pipe"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("PYTHONPATH", str(project.path))
    shutil.copy(vllm_on_cpu.__file__, project.path)
    use_vllm(project)
    write_model(project.path / "model")
    flags = f"--enforce-eager, --worker-extension-cls=vllm_on_cpu.Extension, {flags}"
    servers = f"vllm_cfg: {{gpu_memory_utilization: 0.1, extra_cli_args: [{flags}]}}"
    generation = f"policy.generation={{colocated: {{enabled: false}}, {servers}}}"
    return project.train(f"policy={{precision: {precision}, optimizer: {{lr: 1.0e-3}}}}", generation)


@pytest.mark.thorough
@pytest.mark.parametrize(("way", "learner_gpu"), [("ipc", "1"), ("nccl", "0")])
def test_real_vllm_unpacks_the_buckets_of_the_way_that_its_gpu_allows(project, monkeypatch, way, learner_gpu):
    load, refusals = Replica.load, []

    async def after_a_call_without_the_key(replica, *arguments):
        if way == "ipc":
            with pytest.raises(urllib.error.HTTPError) as refusal:
                urllib.request.urlopen(f"{replica._control.url}/update_weights", b"{}", timeout=60)
            refusals.append(refusal.value.code)
        await load(replica, *arguments)

    monkeypatch.setattr(Replica, "load", after_a_call_without_the_key)
    write_model = tiny_module(scale=0.1, head_dim=32).save_pretrained
    flags = "--no-enable-chunked-prefill"
    run = train_as_on_gpus(project, monkeypatch, write_model, learner_gpu=learner_gpu, flags=flags)
    assert f"passed its trial, with weight_transfer: {way}" in (run.path / "logs" / "ramet.log").read_text()
    assert set(refusals) == ({401} if way == "ipc" else set())
    assert min(run.column("grad_norm")) > 0 and max(run.column("token_mult_prob_error")) < 1.001


@pytest.mark.thorough
@pytest.mark.parametrize("targets", ["null", "[v_proj, lm_head]"], ids=["linear layers", "head"])
def test_real_vllm_samples_from_the_adapter(project, targets):
    use_vllm(project)
    run = project.train("policy.optimizer.lr=0.01", "grpo.max_num_steps=3", f"policy.lora.target_modules={targets}")
    assert min(run.column("grad_norm")) > 0 and max(run.column("on_policy_mult_prob_error")) < 1.001


@pytest.mark.thorough
def test_an_adapter_that_real_vllm_drops_in_silence_is_refused(project):
    use_vllm(project)
    only_some = "policy.generation.vllm_cfg.extra_cli_args=[--enforce-eager, --lora-target-modules, o_proj]"
    with pytest.raises(ConfigError, match=r"ignores an adapter for model.layers.\*.mlp.down_proj, .* to \[o_proj\]"):
        project.train(only_some, "policy.lora.target_modules=[o_proj, down_proj]")


@pytest.mark.thorough
def test_real_vllm_samples_a_request_for_routes_and_their_absence_is_caught(project, monkeypatch):
    """The CPU build cannot start with the flag that records them, and spoils a model's experts when it reloads them."""

    async def keep_weights(*_):
        pass

    monkeypatch.setattr(Replica, "_read", keep_weights)
    monkeypatch.setattr(routes, "FLAGS", ("--enable-scale-out",))
    use_vllm(project)
    sizes = {"head_dim": 32, "hidden_size": 64, "moe_intermediate_size": 64}
    tiny_module("qwen3-moe", scale=0.1, **sizes).save_pretrained(project.path / "model")
    with pytest.raises(RunError, match="gave no routed experts"):
        project.train("policy.router_replay.enabled=true")


@pytest.mark.thorough
def test_real_vllm_teaches_as_a_local_teacher_does(project):
    def is_up():
        with suppress(OSError):
            return urllib.request.urlopen(f"{url}/health", timeout=5).status == 200

    save_teacher(project.path / "teacher", head_dim=32)
    with bind("127.0.0.1", 0) as holder:
        port = holder.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    serve = [Path(os.environ["RAMET_VLLM_VENV"], "bin", "vllm"), "serve", "teacher", "--host", "127.0.0.1"]
    serve += ["--port", str(port), "--enforce-eager", "--dtype", "float32"]
    variables = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_NO_USAGE_STATS": "1"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    common = ["env.main.teacher.model_name=teacher", "policy.max_total_sequence_length=99", SMOOTH]
    with subprocess.Popen(serve, env=os.environ | variables) as server:
        try:
            assert eventually(lambda: server.poll() is not None or is_up(), 800) and is_up()
            served = project.train(*common, f"env.main.teacher.base_url={url}/v1")
        finally:
            server.terminate()
    assert_same(served, project.train(*common, "run_dir=local"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("write_model", "flags"),
    [
        (partial(published.nemotron_h, pattern="M-*M-", **WIDE, **WIDE_MAMBA), ""),
        (partial(published.qwen3_5, **WIDE_DELTA_NET), "--language-model-only"),
    ],
    ids=["nemotron-h", "qwen3.5"],
)
def test_real_vllm_takes_every_tensor_of_a_published_hybrid(project, monkeypatch, write_model, flags):
    project.write("sitecustomize.py", WITHOUT_TORCHVISION)
    run = train_as_on_gpus(project, monkeypatch, write_model, learner_gpu="1", flags=flags, precision="bfloat16")
    assert "passed its trial, with weight_transfer: ipc" in (run.path / "logs" / "ramet.log").read_text()
    assert min(run.column("grad_norm")) > 0 and max(run.column("token_mult_prob_error")) < 1.05


@pytest.mark.thorough
def test_a_model_that_real_vllm_reloads_in_part_is_refused(project, monkeypatch):
    write_model = tiny_module("gpt-oss", **WIDE).save_pretrained
    with pytest.raises(RunError, match=r"through the disk: .* does not reload .*attn.sinks.* policy.lora"):
        train_as_on_gpus(project, monkeypatch, write_model, learner_gpu="1", precision="bfloat16")
