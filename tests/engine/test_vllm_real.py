"""Training on vLLM itself, in its CPU build."""

import os

import pytest

from ramet import RunError
from ramet.engines.vllm.replica import Replica
from support.models import tiny_module, tiny_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.peer("RAMET_VLLM_VENV"), pytest.mark.timeout(900)]

THROUGH_SERVE = pytest.param(True, marks=[pytest.mark.ray, pytest.mark.thorough], id="ray_serve")


@pytest.mark.parametrize("ray_serve", [pytest.param(False, id="process"), THROUGH_SERVE])
def test_real_vllm_takes_every_update_and_a_withheld_one_is_caught(project, monkeypatch, ray_serve):
    """The first load meets the server awake, and the others asleep. The model's head is tied."""
    folder, read = project.path / "model", Replica._read
    tiny_module(scale=0.1, head_dim=32, tie_word_embeddings=True).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)

    async def withholding(replica, weights):
        if not weights.name.endswith("-4"):
            await read(replica, weights)

    monkeypatch.setattr(Replica, "_read", withholding)
    settings = {
        "venv": os.environ["RAMET_VLLM_VENV"],
        "ray_serve": ray_serve,
        "extra_cli_args": ["--enforce-eager"],
        "variables": {"VLLM_CPU_KVCACHE_SPACE": 1, "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    }
    generation = {"backend": "vllm_http", "vllm_cfg": settings, "colocated": {"enabled": True}}
    sampling = {"max_new_tokens": 4, "temperature": 0.8, "top_p": 0.95}
    project.configure(policy={"model_name": str(folder), "device": "cpu", "generation": generation | sampling})
    with pytest.raises(RunError, match=r"not run the learner's weights of version 4.*its update was lost"):
        project.train("policy.optimizer.lr=1e-3", "grpo.max_num_steps=4")
    assert len(project.run.metrics()) == 4 and min(project.run.column("grad_norm")) > 0
    assert max(project.run.column("token_mult_prob_error")) < 1.001
