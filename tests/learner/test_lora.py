"""Adapters: what changes, what is saved, and what is exported."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import ramet
from ramet import ConfigError
from ramet.model.footprint import Footprint
from ramet.model.lora import new_adapter
from ramet.model.settings import LoraSettings
from support.exports import logprob_gap, save_first_adapter, turns_of
from support.models import plain_logprobs, tiny_module, tiny_tokenizer

LORA = ["policy.lora={dim: 4}", "policy.optimizer.lr=0.02"]
IDS = torch.tensor([[5, 6, 7, 8]])


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def test_a_checkpoint_holds_the_adapter_that_sampled_and_exports_either_way(project, model_dir):
    run = project.train(*LORA, "checkpointing.save_period=1")
    saved = run.path / "checkpoints" / "step_1" / "model"
    assert [path.name for path in saved.glob("*.safetensors")] == ["adapter_model.safetensors"]
    (turn,) = run.rollouts()[-1]["turns"]
    expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(saved), turn["prompt_ids"], turn["token_ids"])
    assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)

    ramet.export(run.path, "merged", checkpoint=1)
    ramet.export(run.path, "adapter", checkpoint=1, adapter=True)
    assert not (project.path / "merged" / "adapter_config.json").exists()
    assert torch.allclose(logits("merged"), logits(saved), atol=1e-4) and torch.equal(logits("adapter"), logits(saved))
    assert not torch.allclose(logits("merged"), logits(model_dir), atol=1e-2)
    answers = [
        [
            line["answer"]
            for line in project.evaluate(f"run_dir=of-{name}", f"policy.model_name={name}").rollouts("validation")
        ]
        for name in ("merged", "adapter")
    ]
    assert answers[0] == answers[1]


def test_the_reference_is_the_model_without_its_adapter(project, model_dir):
    settings = [
        *LORA,
        "checkpointing.save_period=1",
        "loss_fn={reference_policy_kl_penalty: 1, reference_policy_kl_type: k1}",
    ]
    run = project.train(*settings, "policy.activation_checkpointing=true")
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    turns = [line["turns"][0] for line in run.rollouts() if line["step"] == 2]
    gaps = [torch.tensor(t["logprobs"]) - plain_logprobs(base, t["prompt_ids"], t["token_ids"]).detach() for t in turns]
    assert run.column("kl_penalty") == pytest.approx([0, float(torch.cat(gaps).mean())], abs=1e-4)
    assert abs(run.column("kl_penalty")[1]) > 1e-3


@pytest.mark.parametrize("mode", [[], ["policy.precision=bfloat16"], ["policy.generation.device=cpu"]], ids=str)
@pytest.mark.slow
def test_a_resumed_run_continues_as_if_unbroken(project, mode):
    whole = project.train(*LORA, *mode, "grpo.max_num_steps=4", "run_dir=whole")
    project.train(*LORA, *mode)
    assert project.train(*LORA, *mode, "grpo.max_num_steps=4").without_timing() == whole.without_timing()


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-moe", "gpt2"])
def test_other_architectures_take_an_adapter(project, architecture):
    tiny_module(architecture).save_pretrained(project.path / "model")
    tiny_tokenizer().save_pretrained(project.path / "model")
    run = project.train(*LORA, "policy.model_name=model")
    assert max(run.column("token_mult_prob_error")) < 1.001 and min(run.column("grad_norm")) > 0
    ramet.export(run.path, "merged")
    assert torch.allclose(logits("merged"), logits(run.path / "checkpoints" / "step_2" / "model"), atol=1e-3)
    tiny_module(architecture, scale=0.1).save_pretrained(project.path / "model")
    with pytest.raises(ConfigError, match="have changed since the adapter was trained"):
        ramet.export(run.path, "wrong")


def test_fused_experts_are_targeted_by_their_layers_names(project):
    tiny_module("qwen3-moe").save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    run = project.train("policy.model_name=model", "policy.lora={dim: 4, target_modules: [gate_proj, up_proj]}")
    assert min(run.column("grad_norm")) > 0


def test_a_router_that_is_a_linear_layer_and_returns_its_choice_is_left_alone():
    module = tiny_module("llama4")
    expected = module(IDS).logits
    new_adapter(module, LoraSettings(), "tiny")
    assert torch.equal(module(IDS).logits, expected)


@pytest.mark.parametrize(("architecture", "has_copies"), [("qwen3-moe", True), ("gpt-oss", False)])
def test_the_memory_plan_counts_an_adapter_on_fused_experts(architecture, has_copies):
    module = tiny_module(architecture)
    planned = Footprint.of(module, torch.bfloat16, LoraSettings())
    layer_bytes = 2 * sum(weight.numel() for weight in module.model.layers[0].mlp.parameters())
    new_adapter(module, LoraSettings(), "tiny")
    assert planned.trained_parameters == module.num_parameters(only_trainable=True)
    assert planned.merged_bytes == (layer_bytes if has_copies else 0)


def test_what_cannot_hold_is_refused(project):
    with pytest.raises(ConfigError, match="no layer called 'k_porj'"):
        project.train("policy.lora.target_modules=[q_proj, k_porj]")
    project.train(*LORA)
    for change in ("policy.lora={dim: 8}", "policy.lora=null"):
        with pytest.raises(ConfigError, match=r"policy.lora.*when the checkpoint was made"):
            project.train(change, "grpo.max_num_steps=3")
    with pytest.raises(ConfigError, match="holds whole weights, and no adapter"):
        ramet.export(project.train("run_dir=full").path, "out", adapter=True)


def test_an_adapter_beside_a_copy_of_its_models_config_is_still_an_adapter(project, model_dir):
    first = save_first_adapter(model_dir, project.path / "first")
    shutil.copy(model_dir / "config.json", project.path / "first")
    assert logprob_gap(first, turns_of(project.train("policy.model_name=first"), 1)) < 1e-4


def change_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_a_weight(folder, _):
    weights = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), folder / "adapter_model.safetensors")


def tune_a_prompt(folder, base):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (drop_a_weight, "it lacks 1 weights"),
        (lambda folder, _: change_config(folder, target_modules=["q_proj"]), "has no place for 4 of its weights"),
        (lambda folder, _: change_config(folder, base_model_name_or_path=None), "should name the adapter's base"),
        (lambda folder, _: change_config(folder, base_model_name_or_path=str(folder)), "leads back to the adapter"),
        (lambda folder, _: change_config(folder, base_model_name_or_path="/gone"), "/gone"),
        (lambda folder, _: (folder / "adapter_config.json").write_text("{"), r"cannot read .*adapter_config\.json"),
        (lambda folder, base: shutil.copytree(base, folder, dirs_exist_ok=True), "both whole weights and an adapter"),
        (tune_a_prompt, "PROMPT_TUNING adapter adds tokens to the prompt"),
    ],
    ids=["missing", "unknown", "no base", "its own base", "base gone", "torn", "beside weights", "prompt tuning"],
)
def test_a_wrong_adapter_is_refused(project, model_dir, change, words):
    save_first_adapter(model_dir, project.path / "first")
    change(project.path / "first", model_dir)
    with pytest.raises(ConfigError, match=words):
        project.train("policy.model_name=first")


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}], ids=["DoRA", "PiSSA"])
def test_adapters_that_do_not_add_up_are_exported_only_merged(project, model_dir, options):
    save_first_adapter(model_dir, project.path / "first", **options)
    run = project.train(*LORA, "policy.model_name=first", "checkpointing.save_period=1")
    with pytest.raises(ConfigError, match="cannot be written as one adapter"):
        ramet.export(run.path, "out", adapter=True)
    ramet.export(run.path, "out", checkpoint=1)
    assert logprob_gap(AutoModelForCausalLM.from_pretrained("out"), turns_of(run, 2)) < 2e-4


def test_a_first_adapter_that_has_changed_is_not_exported(project, model_dir):
    save_first_adapter(model_dir, project.path / "first")
    run = project.train(*LORA, "policy.model_name=first")
    save_first_adapter(model_dir, project.path / "first", r=2)
    with pytest.raises(ConfigError, match="have changed since the adapter was trained"):
        ramet.export(run.path, "out", adapter=True)


def test_an_adapter_is_exported_without_its_base_model(project, model_dir):
    shutil.copytree(model_dir, "model")
    run = project.train(*LORA, "policy.model_name=model")
    shutil.move("model", "elsewhere")
    ramet.export(run.path, "out", adapter=True)
    shutil.move("elsewhere", "model")
    assert torch.equal(logits("out"), logits(run.path / "checkpoints/step_2/model"))
