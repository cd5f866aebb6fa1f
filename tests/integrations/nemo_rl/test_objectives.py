"""Recipes for SFT and distillation, NeMo RL's named datasets, and the recipes that are refused."""

import json

import pytest
import yaml
from typer.testing import CliRunner

import ramet
from ramet.commands.app import app
from ramet.config.load import read_config
from support.project import Run, read_lines

POLICY = """
policy:
  model_name: someone/small
  train_global_batch_size: 2
  max_total_sequence_length: 256
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 1e-2}}
checkpointing: {checkpoint_dir: results}
"""
SFT = """
sft: {max_num_steps: 3, max_num_epochs: 3, val_period: 3, val_at_start: true, val_batches: 2, val_global_batch_size: 4}
data:
  add_bos: true
  add_eos: true
  train: {data_path: sums.jsonl}
  validation: {data_path: sums.jsonl}
  default: {dataset_name: ResponseDataset, input_key: ask, output_key: sum, processor: sft_processor}
"""
MATH = """
data:
  train: {data_path: sums.jsonl}
  default: {dataset_name: ResponseDataset, input_key: ask, output_key: sum, env_name: math}
env: {math: {num_workers: 2}}
"""
GRPO = MATH + "grpo: {num_prompts_per_step: 1, num_generations_per_prompt: 2}\n"
DISTILLATION = f"""{MATH}
distillation: {{num_prompts_per_step: 2, num_generations_per_prompt: 1, max_num_steps: 1, topk_logits_k: 5, seed: 3}}
loss_fn: {{kl_type: mixed, mixed_kl_weight: 0.25, zero_outside_topk: false}}
teacher: {{model_name: someone/large, precision: float32, dtensor_cfg: {{enabled: true, tensor_parallel_size: 4}}}}
"""
PLAIN_TEMPLATE = "{% for each in messages %}{{ ' ' + each.content }}{{ ' A:' if each.role == 'user' }}{% endfor %}"
LOST = "Not carried over, which may change what is learned:"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.jsonl").write_text('{"ask": "1 + 1?", "sum": "2"}\n{"ask": "2 + 2?", "sum": "4"}\n')
    return tmp_path


@pytest.fixture
def convert(folder):
    def run(text, *overrides, code=0):
        (folder / "recipe.yaml").write_text(POLICY + text)
        result = CliRunner().invoke(app, ["convert", "recipe.yaml", *overrides, "-o", "ramet.yaml"])
        assert (result.exit_code, (folder / "ramet.yaml").exists()) == (code, code == 0), result.output
        return " ".join(result.output.split())

    return run


def loaded():
    config, problems = read_config("ramet.yaml", (), "train")
    assert problems == []
    return config


def trained(model_dir):
    return Run(ramet.train("ramet.yaml", [f"policy.model_name={model_dir}", "policy.device=cpu"], quiet=True).run_dir)


def test_an_sft_recipe_trains_with_its_own_template(convert, model_dir):
    template = f"policy.tokenizer.chat_template={json.dumps(PLAIN_TEMPLATE)}"
    said = convert(SFT, template, "checkpointing.metric_name=val:val_loss", "checkpointing.higher_is_better=false")
    assert LOST not in said and "Left to do: nothing" in said
    config = loaded()
    assert (config.grpo.max_val_samples, config.checkpointing.metric_name) == (8, "val:sft_loss")
    assert config.policy.tokenizer.chat_template.read_text() == "{{ bos_token }}" + PLAIN_TEMPLATE
    run = trained(model_dir)
    first, last = run.column("sft_loss", "validation")
    assert last < first and run.column("global_valid_seqs") == [2, 2, 2]


def test_an_sft_recipe_with_conversations(convert, folder):
    data = "data={dataset_name: openai_format, chat_key: chat, system_prompt: Be brief., train: null, validation: null}"
    convert(SFT, data, "data.default=null", "data.train_data_path=sums.jsonl", "sft.only_unmask_final=true")
    config = loaded()
    (source,) = config.data.train
    assert (source.columns, source.system_prompt) == ({"messages": "chat"}, "Be brief.")
    written = yaml.safe_load((folder / "ramet.yaml").read_text())
    assert written["env"] == {"sft": {"type": "sft", "only_unmask_final": True}}


def test_a_file_of_messages_goes_before_the_recipes_columns(convert, folder):
    rows = [{"messages": [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}]}]
    (folder / "chats.json").write_text(json.dumps(rows, indent=1))
    convert(SFT, "data.train.data_path=chats.json")
    config = loaded()
    assert config.data.train[0].columns == {} and config.data.validation["validation"][0].columns["prompt"] == "ask"


def test_a_template_that_exists_is_not_overwritten(convert, folder):
    (folder / "ramet.jinja").write_text("mine")
    assert "exists already" in convert(SFT, f"policy.tokenizer.chat_template={json.dumps(PLAIN_TEMPLATE)}", code=2)
    assert (folder / "ramet.jinja").read_text() == "mine"


@pytest.mark.slow
def test_a_distillation_recipe_trains(convert, model_dir):
    convert(DISTILLATION, f"teacher.model_name={model_dir}", "policy.generation.max_new_tokens=4")
    assert trained(model_dir).column("teacher_kl") == [pytest.approx(0, abs=1e-4)]


def test_a_distillation_recipe_keeps_its_loss(convert):
    assert LOST not in convert(DISTILLATION, "data.validation={dataset_name: AIME2024, repeat: 16}")
    config = loaded()
    teacher = config.env.named["math"].teacher
    assert (teacher.model_name, teacher.precision, teacher.replaces_reward) == ("someone/large", "float32", True)
    assert (teacher.top_k, teacher.forward_share, config.loss_fn.reference_policy_kl_penalty) == (5, 0.25, 0)
    assert (config.seed, config.grpo.num_generations_per_prompt) == (3, 1)
    assert config.grpo.val_num_generations_per_prompt == 16


def test_advantages_from_teachers_take_the_default_one_and_name_the_others(convert):
    teachers = "{enabled: true, default_teacher_alias: b, teacher_model_by_agent_name: {a: x/first, b: x/second}}"
    said = convert(GRPO, "grpo.adv_estimator.name=opd", f"on_policy_distillation={teachers}")
    teacher = loaded().env.named["math"].teacher
    assert (teacher.model_name, teacher.top_k, teacher.replaces_reward) == ("x/second", None, True)
    assert said.startswith(f"{LOST} - on_policy_distillation.teacher_model_by_agent_name.a: ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "overrides", "row", "messages"),
    [
        (GRPO, ["data.train.dataset_name=gsm8k"], {"question": "Q?", "answer": "So 3 + 4.\n#### 7"}, ["Q?"]),
        (
            GRPO,
            ["data.train.dataset_name=DAPOMath17K", "env.math.math_verify_impl=dapo_math_verify"],
            {"prompt": [{"role": "user", "content": "Q?"}], "reward_model": {"ground_truth": "7"}},
            ["Q?"],
        ),
        (
            SFT,
            ["data.train.dataset_name=squad", "data.validation=null"],
            {"title": "T", "context": "C.", "question": "Q?", "answers": {"text": ["7", "seven"]}},
            ["C.", "Q?", "7"],
        ),
    ],
    ids=["gsm8k", "dapo", "squad"],
)
def test_the_rows_of_a_named_dataset_are_read(convert, folder, model_dir, recipe, overrides, row, messages):
    convert(recipe, *overrides, "data.default.output_key=null", "policy.generation.max_new_tokens=2")
    config = yaml.safe_load((folder / "ramet.yaml").read_text())
    (folder / "hub.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    config["data"]["train"] = {"path": "hub.jsonl", "columns": config["data"]["train"]["columns"]}
    (folder / "ramet.yaml").write_text(yaml.safe_dump(config))
    line = read_lines(trained(model_dir).path / "rollouts/train_000001.jsonl")[0]
    assert [each["content"] for each in line["messages"]][: len(messages)] == messages
    assert recipe == SFT or line["details"]["expected_answer"] == "7"


@pytest.mark.parametrize(
    ("recipe", "override"),
    [
        (GRPO, "policy.is_vlm=true"),
        (GRPO, "data.train.dataset_name=avqa"),
        (GRPO, "data.default.processor=vlm_hf_data_processor"),
        (GRPO, "policy.generation.vllm_cfg.limit_mm_per_prompt.audio=1"),
        (SFT, "policy.tokenizer.is_tokenizer_processor=true"),
        (SFT, "data.validation.dataset_name=clevr-cogent"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_vision_and_audio_are_refused(convert, recipe, override):
    said = convert(recipe, override, code=2)
    assert override.partition("=")[0] in said and "images, audio or video" in said


def test_other_algorithms_are_refused(convert):
    assert "across tokenizers" in convert(DISTILLATION, "teachers=[{model_name: a/b}]", code=2)
    assert "is no NeMo RL recipe that Ramet can run" in convert("dpo: {seed: 1}", code=2)


def test_the_first_section_has_only_keys_in_effect(convert):
    idle = [
        "policy.tokenizer.use_fastokens=false",
        "policy.is_vlm=false",
        "policy.generation.vllm_cfg.limit_mm_per_prompt.image=0",
        "grpo={novel: false, use_boost: false, boost_size: 4}",
        "policy.megatron_cfg={enabled: true, freeze_moe_router: true, mtp_num_layers: 0, mtp_loss_scaling_factor: 0.1}",
    ]
    said = convert(GRPO, *idle, "grpo={use_trim: true, trim_size: 2}")
    assert said.startswith(f"{LOST} - grpo.use_trim=true, grpo.trim_size=2: there is no such key here Different from")
