"""Training on vLLM itself, in its CPU build."""

import json
import os

import pytest

import ramet
from ramet.engines.vllm.replica import Replica
from support.project import Run

pytestmark = [pytest.mark.slow, pytest.mark.peer("RAMET_VLLM_VENV"), pytest.mark.timeout(900)]


@pytest.mark.parametrize("ray_serve", [False, pytest.param(True, marks=pytest.mark.ray)], ids=["process", "ray_serve"])
def test_real_vllm_takes_updates_asleep_and_a_withheld_one_is_caught(tmp_path, monkeypatch, ray_serve):
    """The first load meets the server awake, so both ways of loading are run."""
    read = Replica._read

    async def withholding(replica, folder):
        if not folder.name.endswith("-3"):
            await read(replica, folder)

    monkeypatch.setattr(Replica, "_read", withholding)
    settings = {
        "venv": os.environ["RAMET_VLLM_VENV"],
        "ray_serve": ray_serve,
        "extra_cli_args": ["--enforce-eager"],
        "variables": {"VLLM_CPU_KVCACHE_SPACE": 1, "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    }
    generation = {"backend": "vllm_http", "temperature": 0.8, "vllm_cfg": settings, "colocated": {"enabled": True}}
    policy = {"device": "cpu", "max_total_sequence_length": 256, "generation": generation}
    short = "grpo={max_num_steps: 3, val_at_start: false, val_at_end: false}"
    overrides = [f"run_dir={tmp_path}", f"policy={json.dumps(policy)}", short, "checkpointing.enabled=false"]
    with pytest.raises(ramet.RunError, match=r"not run the learner's weights of version 3.*its update was lost"):
        ramet.train("quickstart", overrides, quiet=True)
    run = Run(tmp_path)
    assert len(run.metrics()) == 3 and min(run.column("grad_norm")) > 0
    assert max(run.column("token_mult_prob_error")) < 1.001
    assert "ParallelLMHead: Failed to load" not in (tmp_path / "logs" / "vllm0.log").read_text()
