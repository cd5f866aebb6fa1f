"""However a model was trained, its export gives the sampler's log-probabilities and stops where the sampler did."""

from dataclasses import dataclass

import pytest
from transformers import AutoModelForCausalLM, GenerationConfig

import ramet
from support.exports import (
    OTHER_END,
    STOP_IDS,
    STOPPING,
    assert_stops_as_sampled,
    assert_towers_intact,
    class_of,
    logprob_gap,
    open_adapter,
    open_model,
    save_first_adapter,
    save_model,
    stops_after,
    turns_of,
    weights_of,
)
from support.models import END, END_OF_TURN, TURN
from support.sharded import TWO_RANKS
from support.vision import VISION

pytestmark = pytest.mark.slow

LORA = "policy.lora={dim: 4}"
HEAD = "policy.lora={dim: 4, target_modules: [q_proj, lm_head]}"
EMBEDDINGS = "policy.lora={dim: 4, target_modules: [v_proj, embed_tokens]}"
BOTH_ENDS = "policy.lora={dim: 4, target_modules: [lm_head, embed_tokens]}"
ATTENTION = "policy.lora={dim: 4, target_modules: [q_proj, v_proj]}"
BFLOAT16 = "policy.precision=bfloat16"
OWN_COPY = "policy.generation.device=cpu"
KL = "loss_fn.reference_policy_kl_penalty=0.1"
TENSOR_RANKS = "policy.dtensor_v2_cfg={enabled: true, tensor_parallel_size: 2}"
EXPERT_RANKS = "policy.dtensor_v2_cfg={enabled: true, data_parallel_size: 2, expert_parallel_size: 2}"
SAVED_ENDS = {"modules_to_save": ["embed_tokens", "lm_head"]}


@dataclass
class Way:
    model: str
    settings: tuple[str, ...] = ()
    first_adapter: dict | None = None
    """The options of an adapter that the run starts on."""
    resumed: bool = False


QUICK = {
    "full": Way("llama"),
    "full, tied, bfloat16, resumed": Way("qwen3 tied", (BFLOAT16,), resumed=True),
    "full, experts": Way("qwen3-moe"),
    "full, from an adapter": Way("llama tied", (KL,), {"target_modules": ["q_proj", "lm_head"]}),
    "lora, resumed": Way("llama", (LORA,), resumed=True),
    "lora, bfloat16": Way("llama", (LORA, BFLOAT16)),
    "lora, experts": Way("qwen3-moe", (LORA,)),
    "lora, tied head": Way("qwen3 tied", (HEAD,)),
    "lora, tied and scaled embeddings": Way("half-sliding tied", (EMBEDDINGS,)),
    "lora, both ends": Way("llama", (BOTH_ENDS,)),
    "lora, from an adapter, resumed": Way("llama tied", (HEAD, KL), {"use_rslora": True}, resumed=True),
    "lora, from an adapter with added tokens": Way("llama tied", (LORA,), SAVED_ENDS | {"added_tokens": 3}),
    "lora, from an adapter, experts": Way("qwen3-moe", (LORA,), {"target_modules": "all-linear"}),
    "qwen3_5": Way("qwen3_5"),
    "qwen3_5, lora from an adapter of its text model": Way("qwen3_5", (LORA,), {"text_only": True}),
    "qwen3_vl, lora, tied head": Way("qwen3_vl", (HEAD,)),
    "mistral3, resumed": Way("mistral3", resumed=True),
    "gemma4, lora": Way("gemma4", (LORA,)),
}
SLOW = {
    "lora, both ends, tied, own copy": Way("llama tied", (BOTH_ENDS, OWN_COPY)),
    "lora, gpt2, from an adapter": Way("gpt2 tied", (LORA,), {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "lora, from an adapter with ranks by layer": Way("llama", (ATTENTION,), {"rank_pattern": {"o_proj": 7}}),
    "lora, from an adapter with its own head": Way("llama tied", (HEAD,), {"modules_to_save": ["lm_head"]}),
    "lora, from an adapter with trained tokens": Way("llama tied", (LORA,), {"trainable_token_indices": [0, 3]}),
    "lora, from an adapter on the embeddings": Way("llama tied", (BOTH_ENDS,), {"target_modules": ["embed_tokens"]}),
    "full, from DoRA": Way("llama", (), {"use_dora": True}),
    "qwen3_5_moe": Way("qwen3_5_moe"),
    "qwen3_5_moe, lora": Way("qwen3_5_moe", (LORA,)),
    "qwen3_vl, bfloat16": Way("qwen3_vl", (BFLOAT16, KL)),
    "qwen3_vl_moe, own copy": Way("qwen3_vl_moe", (OWN_COPY,)),
    "mistral3, lora from an adapter, resumed": Way("mistral3", (ATTENTION,), {}, resumed=True),
    "gemma3": Way("gemma3", ("policy.activation_checkpointing=true",)),
    "gemma3, lora, tied head": Way("gemma3", (HEAD,)),
    "gemma4": Way("gemma4"),
    "sharded, lora from an adapter, tied head": Way("qwen3 tied", (TWO_RANKS, HEAD), {}),
    "sharded, qwen3_vl": Way("qwen3_vl", (TWO_RANKS,)),
    "sharded, mistral3, lora": Way("mistral3", (TWO_RANKS, LORA)),
}
THOROUGH = {
    "sharded, full from an adapter, resumed": Way("llama tied", (TWO_RANKS, KL), SAVED_ENDS, resumed=True),
    "sharded, lora, both ends, resumed": Way("llama tied", (TWO_RANKS, BOTH_ENDS), resumed=True),
    "sharded, experts": Way("qwen3-moe", (EXPERT_RANKS,)),
    "sharded, mistral3, bfloat16, resumed": Way("mistral3", (TWO_RANKS, BFLOAT16), resumed=True),
    "sharded, mistral3, tensors": Way("mistral3", (TENSOR_RANKS,)),
    "sharded, gemma3": Way("gemma3", (TWO_RANKS,)),
    "sharded, gemma4": Way("gemma4", (TWO_RANKS,)),
    "sharded, qwen3_vl_moe": Way("qwen3_vl_moe", (TWO_RANKS,)),
}
WAYS = [
    pytest.param(way, id=name, marks=marks)
    for ways, marks in ((QUICK, []), (SLOW, [pytest.mark.slow]), (THOROUGH, [pytest.mark.slow, pytest.mark.thorough]))
    for name, way in ways.items()
]


@pytest.mark.parametrize("way", WAYS)
def test_the_export_is_the_model_that_sampled(project, way):
    base = start = project.path / "base"
    save_model(way.model, base)
    if way.first_adapter is None:
        untrained = class_of(base).from_pretrained(base)
    else:
        start = project.path / "first"
        untrained = save_first_adapter(base, start, **way.first_adapter)
    is_lora = any(setting.startswith("policy.lora") for setting in way.settings)
    settings = [f"policy.model_name={start}", STOPPING, "checkpointing.save_period=1", *way.settings]
    settings.append("policy.optimizer.lr=0.02")
    run, step = project.train(*settings, f"grpo.max_num_steps={2 - way.resumed}"), 1
    if way.resumed:
        run, step = project.train(*settings, "grpo.max_num_steps=3"), 2

    # A step's checkpoint has the weights that sample in the next step.
    turns, tolerance = turns_of(run, step + 1), 0.15 if BFLOAT16 in way.settings else 2e-4
    assert logprob_gap(untrained, turns_of(run, 1)) < tolerance < logprob_gap(untrained, turns) / 4

    whole, alone = project.path / "whole", project.path / "alone"
    ramet.export(run.path, whole, checkpoint=step, precision="bfloat16" if BFLOAT16 in way.settings else "float32")
    opened = [(open_model(whole, base), whole)]
    if is_lora:
        ramet.export(run.path, alone, checkpoint=step, adapter=True)
        opened += [(module, alone) for module in open_adapter(alone, base)]
    for module, folder in opened:
        assert logprob_gap(module, turns) < tolerance
        assert_stops_as_sampled(module, folder, [line["turns"][0] for line in run.rollouts()])

    if way.model in VISION and way.first_adapter != {}:  # That first adapter is on the tower too.
        assert_towers_intact(whole, base)
        assert not is_lora or all("language_model" in name or "lm_head" in name for name in weights_of(alone))


def test_a_turn_that_only_the_template_ends_is_ended_in_the_export(project):
    save_model("llama", project.path / "base")
    run = project.train("policy.model_name=base")
    ramet.export(run.path, "out")
    for folder in (project.path / "out", run.path / "checkpoints/step_2/model"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [OTHER_END, END, END_OF_TURN]
        module = AutoModelForCausalLM.from_pretrained(folder)
        assert stops_after(module, None, [END_OF_TURN]) and not stops_after(module, None, [TURN])


@pytest.mark.parametrize("mode", [[], [LORA]], ids=["full", "lora"])
def test_what_a_run_stopped_at_does_not_become_the_models_own_when_it_resumes(project, mode):
    project.train(*mode, STOPPING)
    run = project.train(*mode, "grpo.max_num_steps=4")
    assert any(set(turn["token_ids"][:-1]) & set(STOP_IDS) for turn in turns_of(run, 3) + turns_of(run, 4))
    ramet.export(run.path, "out", checkpoint="latest")
    generation = GenerationConfig.from_pretrained("out")
    assert (generation.eos_token_id, generation.stop_strings) == ([END, END_OF_TURN], None)


def test_an_export_stops_by_itself_when_it_is_evaluated(project):
    ramet.export(project.train(STOPPING).path, "out")
    run = project.evaluate("run_dir=of-export", "policy.model_name=out", "policy.generation.max_new_tokens=20")
    turns = [line["turns"][0] for line in run.rollouts("validation")]
    assert any(turn["token_ids"][-1] in STOP_IDS for turn in turns)
    assert not any(set(turn["token_ids"][:-1]) & set(STOP_IDS) for turn in turns)


def test_an_adapters_export_says_when_its_base_model_would_not_stop(project, caplog):
    ramet.export(project.train(LORA).path, "plain", adapter=True)
    assert "GenerationConfig.from_pretrained" not in caplog.text
    ramet.export(project.train(LORA, STOPPING, "run_dir=stopping").path, "out", adapter=True)
    assert "GenerationConfig.from_pretrained" in caplog.text
