import random
import re
from copy import deepcopy
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import ramet
from ramet import ConfigError
from ramet.commands import convert as convert_command
from ramet.commands.app import app
from ramet.config.keys import fields
from ramet.config.load import read_config
from ramet.config.schema import Config
from ramet.integrations.nemo_rl.conversion import convert as convert_with_schema
from ramet.integrations.nemo_rl.draft import nested
from ramet.integrations.nemo_rl.report import report
from ramet.integrations.nemo_rl.table import RULES, Kind
from ramet.settings import flattened
from support.models import qwen3_config
from support.project import Run

BASE = """
grpo: {num_prompts_per_step: 2, num_generations_per_prompt: 4, max_rollout_turns: 1, seed: 7}
policy:
  model_name: someone/small
  tokenizer: {name: "${policy.model_name}"}
  max_total_sequence_length: 64
  train_global_batch_size: ${mul:${grpo.num_prompts_per_step}, ${grpo.num_generations_per_prompt}}
  dtensor_cfg: {enabled: true, tensor_parallel_size: 1}
  megatron_cfg: {enabled: false, optimizer: {lr: 2e-6, min_lr: 5e-7, adam_beta2: 0.95, clip_grad: 0.5}}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 1e-3, fused: false}}
  generation: {backend: vllm, max_new_tokens: 4, colocated: {enabled: true}}
data:
  train: {data_path: rows/sums.jsonl}
  default: {dataset_name: ResponseDataset, input_key: ask, output_key: sum, env_name: math}
env: {math: {num_workers: 2}}
checkpointing: {checkpoint_dir: results}
"""
GYM = """
data: {_override_: true, train: {data_path: rows/sums.jsonl}}
env:
  should_use_nemo_gym: true
  nemo_gym: {config_paths: [resources_servers/quiz/configs/quiz.yaml]}
"""
LOST = "Not carried over, which may change what is learned"


def convert(recipe, overrides=()):
    return convert_with_schema(recipe, overrides, convert_command.schema())


class Checkout:
    """A folder of recipes beside their data, seen from a working directory elsewhere."""

    def __init__(self, path):
        self.path = path
        self.write("rows/sums.jsonl", '{"ask": "1 + 1?", "sum": "2"}\n{"ask": "2 + 2?", "sum": "4"}\n')
        self.write("recipes/base.yaml", BASE)
        self.write("recipes/gym.yaml", f"defaults: base.yaml\n{GYM}")

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text, encoding="utf-8")
        return self.path / name

    def recipe(self, text="", parent="base"):
        return self.write("recipes/child.yaml", f"defaults: {parent}.yaml\n{text}")

    def config(self, recipe, *overrides):
        """What `train` makes of the converted file."""
        convert_command.convert(recipe, overrides, self.path / "ramet.yaml")
        config, problems = read_config(self.path / "ramet.yaml", (), "train")
        assert problems == []
        return config


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Checkout(tmp_path / "checkout")


def sections(text):
    """The report's items under each title."""
    parts = (part.replace("\n    ", " ").split("\n  - ") for part in text.strip().split("\n\n"))
    return {title.removesuffix(":"): items for title, *items in parts}


def test_a_converted_recipe_trains(checkout, model_dir):
    recipe = checkout.recipe("grpo: {reward_scaling: {enabled: true, target_min: -1}}")
    config = checkout.path / "ramet.yaml"
    convert_command.convert(recipe, [f"policy.model_name={model_dir}", "policy.generation.backend=local"], config)
    run = Run(ramet.train(config, ["policy.device=cpu"], quiet=True).run_dir)
    assert run.path == Path.cwd() / "results" and run.checkpoints() == ["step_1"]
    assert [(line["raw_reward"], line["reward"]) for line in run.rollouts()] == [(0, -1)] * 8
    assert run.column("lr") == [1e-3] and run.column("global_valid_seqs") == [8]


def test_defaults_that_differ_are_pinned_and_paths_keep_their_files(checkout):
    checkout.write("prompts/system.txt", "Costs are in ${dollars}.")
    config = checkout.config(checkout.recipe("data: {default: {system_prompt_file: prompts/system.txt}}"))
    assert (config.seed, config.loss_fn.reference_policy_kl_penalty, config.policy.optimizer.lr) == (7, 0.01, 1e-3)
    assert config.grpo.adv_estimator.use_leave_one_out_std and not config.policy.generation.parse_reasoning
    (source,) = config.data.train
    assert (source.path, source.system_prompt) == (checkout.path / "rows/sums.jsonl", "Costs are in ${dollars}.")
    text = (checkout.path / "ramet.yaml").read_text()
    assert "path: rows/sums.jsonl" in text and "reference_policy_kl_penalty: 0.01  # NeMo RL's default" in text


@pytest.mark.parametrize("enabled", [True, False])
def test_router_replay_is_carried_over(checkout, enabled):
    config = checkout.config(checkout.recipe(f"policy: {{router_replay: {{enabled: {enabled}}}}}"))
    assert config.policy.router_replay.enabled is enabled


def test_a_byte_order_mark_stays_out_of_the_system_prompt(checkout):
    checkout.write("prompts/system.txt", "\ufeffBe brief.")
    config = checkout.config(checkout.recipe("data: {default: {system_prompt_file: prompts/system.txt}}"))
    assert config.data.train[0].system_prompt == "Be brief."


def test_a_prompt_file_and_a_held_out_share_keep_their_meaning(checkout):
    form = checkout.write("prompts/steps.txt", "Step by step: {}")
    text = "data: {default: {prompt_file: prompts/steps.txt, split_validation_size: 0.5}}\ngrpo: {val_period: 3}"
    config = checkout.config(checkout.recipe(text))
    (source,) = config.data.train
    assert (source.prompt_file, source.split_validation_size, config.grpo.val_period) == (form, 0.5, 3)
    named = [{"dataset_name": name, "split_validation_size": 0.5} for name in ("DeepScaler", "Unheard-of")]
    named.append({"dataset_name": "OpenMathInstruct-2", "output_key": "generated_solution"})
    sources = convert(checkout.recipe(f"data: {{train: {named}}}")).config["data"]["train"]
    assert [source.get("split_validation_size") for source in sources] == [None, 0.5, 0.05]
    assert sources[2]["columns"]["expected_answer"] == "generated_solution"
    form.write_text("{} in \\boxed{}")
    assert "has {} and {}" in convert(checkout.recipe(text)).to_do[0]


def test_gyms_shaping_and_shards_keep_their_meaning(checkout, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_KEY", "hunter2-hunter2")
    monkeypatch.setenv("WORKERS", "3")
    text = """
reward_penalties: {penalize_malformed_think_tag: true, token_ids: {unwanted: [5]}}
grpo:
  length_bonus: {verbose: true, default: {total_bonus: 0.2}, agent_overrides: {quiz.v2: {total_bonus: 0.0}}}
  reward_scaling: {target_min: -1}
  reward_shaping: {enabled: true, stop_properly_penalty_coef: 0.5, overlong_buffer_length: 8}
env:
  nemo_gym:
    config_paths: null
    effort_levels: {low_string: "{brief}", low_weight: 0.1, low_ub: "${div:${policy.max_total_sequence_length},2}"}
    shards: [{name: quiz, config_paths: [quiz.yaml], replicas: 2}]
    common_inherited_overlays: [policy_model]
    policy_model: {responses_api_models: {vllm_model: {extra_body: {chat_template_kwargs: {enable_thinking: false}}}}}
    judge.v2:
      responses_api_models:
        openai_model:
          entrypoint: app.py
          api_key: ${oc.env:JUDGE_KEY}
          header: Bearer ${.api_key}
          name: ${oc.env:JUDGE_NAME,'one, two'}
          workers: ${oc.decode:${oc.env:WORKERS}}
          model: \\${policy_model_name}
          version: "1e5"
"""
    config = checkout.config(checkout.recipe(text, "gym"))
    shaping, gym = config.shaping, config.env.nemo_gym
    assert (shaping.effort_levels.low_string, shaping.effort_levels.low_ub) == ("{brief}", 32)
    assert shaping.reward_scaling is None and shaping.reward_shaping.stop_properly_penalty_coef == 0.5
    assert not shaping.reward_penalties.model_opens_thinking
    rules = [shaping.length_penalty.rules_for(name) for name in ("other", "quiz.v2")]
    assert [(each.total_bonus, each.length_type) for each in rules] == [(0.2, "tokens"), (0, "tokens")]
    assert (gym.routing, sorted(gym.model_extra), config.env.named) == ("round_robin", ["judge.v2", "shards"], {})
    assert config.policy.tokenizer.chat_template_kwargs == {"enable_thinking": False}
    assert config.grpo.max_rollout_turns > 32 and config.data.train[0].columns == {}
    assert gym.model_extra["judge.v2"]["responses_api_models"]["openai_model"] == {
        "entrypoint": "app.py",
        "api_key": "hunter2-hunter2",
        "header": "Bearer hunter2-hunter2",
        "name": "one, two",
        "workers": 3,
        "model": "${policy_model_name}",
        "version": "1e5",
    }
    said = capsys.readouterr().out
    assert "hunter2" not in said + (checkout.path / "ramet.yaml").read_text()
    assert "Left to do: nothing." in said and LOST not in said


WARM_UP = "{name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, total_iters: 5}}"
COSINE = "{name: torch.optim.lr_scheduler.CosineAnnealingLR, kwargs: {T_max: 20, eta_min: 1e-4}}"
MESH, VLLM = "policy.dtensor_v2_cfg", "policy.generation.vllm_cfg"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"policy: {{scheduler: [{WARM_UP}, {COSINE}, {{milestones: [5]}}]}}",
            {"policy.scheduler": {"name": "cosine", "warmup_steps": 5, "min_lr_ratio": 0.1}},
        ),
        (
            "policy: {megatron_cfg: {enabled: true, tensor_model_parallel_size: 2,"
            " scheduler: {lr_decay_style: linear, start_weight_decay: 0.1, end_weight_decay: 0.1},"
            " peft: {enabled: true, dim: 16, target_modules: [linear_proj]}}}\ncluster: {gpus_per_node: 4}",
            {
                "policy.optimizer": {"lr": 2e-6, "betas": [0.9, 0.95], "weight_decay": 0.1},
                "policy.scheduler": {"name": "linear", "min_lr_ratio": 0.25},
                "policy.max_grad_norm": 0.5,
                "policy.lora": {"dim": 16, "alpha": 32, "target_modules": ["o_proj"]},
                MESH: {"enabled": True, "data_parallel_size": 2, "tensor_parallel_size": 2},
                VLLM: {"replicas": 4},
            },
        ),
        (
            "policy: {megatron_cfg: {enabled: true, tensor_model_parallel_size: 2, context_parallel_size: 4}}\n"
            "cluster: {gpus_per_node: 8, num_nodes: 2}",
            {MESH: {"enabled": True, "data_parallel_size": 2, "context_parallel_size": 4, "tensor_parallel_size": 2}},
        ),
        (
            "grpo: {async_grpo: {enabled: true}}\ncluster: {gpus_per_node: 8, num_nodes: 3}\npolicy: {generation:"
            " {vllm_cfg: {tensor_parallel_size: 2}, colocated: {enabled: false, resources: {num_nodes: 1}}}}",
            {
                "grpo.max_trajectory_age_steps": 1,
                "grpo.straggler_factor": None,
                f"{MESH}.data_parallel_size": 16,
                VLLM: {"ray_serve": True, "replicas": 4, "tensor_parallel_size": 2},
                "cluster.ray_address": "auto",
            },
        ),
        (
            "async_rl: {max_inflight_prompts: 8}\ngrpo: {penalize_invalid_tool_call: false,"
            " invalid_tool_call_advantage: -5, penalize_malformed_thinking: true, malformed_thinking_advantage: -2}",
            {"grpo.max_trajectory_age_steps": 1, "shaping": {"malformed_thinking_advantage": -2}},
        ),
        (
            f"policy: {{scheduler: [{WARM_UP.replace('0.1', '1.0')}, {COSINE}, {{milestones: [5]}}],"
            " dtensor_cfg: {lora_cfg: {enabled: true, target_modules: ['*.[qv]_proj', '*up_proj', lm_head]}},"
            " generation: {vllm_cfg: {http_server_serving_chat_kwargs: {default_chat_template_kwargs: {a: 1}}}}}\n"
            "data: {validation: {data_path: rows/sums.jsonl}}\ncheckpointing: {metric_name: 'val:math/reward/mean'}",
            {
                "policy.scheduler": {"name": "cosine", "min_lr_ratio": 0.1},
                "policy.lora.target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"],
                "policy.tokenizer.chat_template_kwargs": {"a": 1},
                "checkpointing.metric_name": "val:env/math/total_reward/mean",
            },
        ),
        (
            "async_rl: {sampler: {max_lookahead_versions: 2}, rollout_failure: {max_backoff_s: 9}}",
            {
                "grpo.max_trajectory_age_steps": 2,
                "rollout_failure": {"max_infra_attempts_per_prompt": 5, "backoff_base_s": 1, "max_backoff_s": 9},
            },
        ),
        (
            "loss_fn: {use_kl_in_reward: true, kl_input_clamp_value: null, use_importance_sampling_correction: true,"
            " truncated_importance_sampling_ratio: 2}\ngrpo: {use_leave_one_out_baseline: false}",
            {
                "loss_fn": {
                    "use_importance_sampling_correction": True,
                    "truncated_importance_sampling_type": "tis",
                    "truncated_importance_sampling_ratio": 2,
                },
                "grpo.adv_estimator": {"use_leave_one_out_baseline": False},
            },
        ),
        (
            "data: {train: [{dataset_name: DeepScaler}, {data_path: me/rows, env_name: maze}], validation: {data_path:"
            " me/tests}}\ngrpo: {val_num_generations_per_prompt: 4}\ncheckpointing: {metric_name: 'val:pass_k'}",
            {
                "env": {"math": {"type": "math"}, "maze": {"reward": "???"}},
                "data.validation.dataset": "me/tests",
                "checkpointing.metric_name": "val:pass@4",
            },
        ),
        (
            "env: {vf: {environment_name: riddles, environment_config: {hint: null, clock: {enabled: false}}}}\n"
            "data: {tokenizer_kwargs: {terse: true}}\nlogger: {wandb_enabled: true, wandb: {project: p}}",
            {
                "env": {
                    "vf": {
                        "environment_name": "riddles",
                        "environment_config": {"hint": None, "clock": {"enabled": False}},
                    }
                },
                "policy.tokenizer": {"chat_template_kwargs": {"terse": True}},
                "logger": {"wandb_enabled": True, "wandb": {"project": "p"}},
            },
        ),
    ],
    ids=["schedule", "megatron", "cp", "async", "default-age", "patterns", "per-prompt", "loss", "datasets", "vf"],
)
def test_settings_that_are_worked_out(checkout, text, expected):
    config = convert(checkout.recipe(text)).config
    for key, value in expected.items():
        found = config
        for part in key.split("."):
            found = found[part]
        assert found == value, key


def test_the_report_opens_with_what_changes_learning_and_says_what_is_left(checkout, capsys):
    text = """
grpo: {best_of: 3, async_grpo: {enabled: false, max_trajectory_age_steps: 4}}
policy: {optimizer: {name: torch.optim.SGD}, scheduler: {name: torch.optim.lr_scheduler.StepLR}}
data: {train: {data_path: gone.jsonl}, validation: {data_path: "${oc.env:HELD_OUT}"}}
env: {nemo_gym: {colour: red, maze: {resources_servers: {maze: {size: 3}}}}}
logger: {mlflow_enabled: true}
"""
    recipe = checkout.recipe(text, "gym")
    checkout.write("recipes/base.yaml", BASE.replace("someone/small", '"???"'))
    convert_command.convert(recipe, ["grpo.val_at_start=true"], None)
    written, said = capsys.readouterr()
    assert yaml.safe_load(written)["data"]["train"] == str(Path.cwd() / "gone.jsonl")
    (first, lost), (_, to_do), *_ = sections(said).items()
    assert first == LOST
    assert [item.partition(": ")[0] for item in lost] == [
        "grpo.best_of=3",
        "policy.optimizer.name",
        "policy.scheduler.name",
    ]
    keys = ["policy.model_name", "data.validation", "data.train", "env.nemo_gym.colour", "env.nemo_gym.maze"]
    assert [item.partition(": ")[0] for item in to_do] == keys
    assert "logger.mlflow_enabled=true: there are only" in said and "grpo.async_grpo.*" in said


def test_what_only_looks_like_tuning_is_listed_as_a_loss(checkout):
    text = """
policy:
  tokenizer: {chat_template: DEFAULT}
  generation: {top_k: 5, val_top_k: null}
  megatron_cfg:
    enabled: true
    scheduler: {lr_warmup_fraction: 0.1}
    peft: {enabled: true, target_modules: ["*.layers.0.*.linear_qkv"]}
env:
  nemo_gym:
    config_paths: null
    dry_run: false
    error_on_almost_servers: false
    policy_model: {responses_api_models: {vllm_model: {num_workers: 2, sequential_reasoning_allowed: false}}}
    common_overrides: {policy_model: {responses_api_models: {vllm_model: {uses_reasoning_parser: false}}}}
    shards: [{name: quiz, config_paths: [quiz.yaml], overrides: {policy_model: {}}}]
"""
    conversion = convert(checkout.recipe(text, "gym"))
    assert {key[-1] for key, fate in conversion.fates.items() if fate.kind is Kind.LOST} == {
        *("val_top_k", "lr_warmup_fraction", "target_modules", "sequential_reasoning_allowed", "uses_reasoning_parser")
    }
    assert [item.partition(";")[0] for item in conversion.to_do] == [
        "env.nemo_gym.shards: quiz overrides policy_model in vain"
    ]


GENRM = """
env:
  use_genrm_compare: true
  nemo_gym:
    config_paths: [genrm_compare.yaml]
    genrm_compare:
      resources_servers:
        genrm_compare:
          genrm_model_server: {type: responses_api_models, name: critic}
          genrm_responses_create_params: {temperature: 0.3}
          answer_bonus: 0.5
    critic:
      responses_api_models:
        vllm_model:
          {entrypoint: app.py, model: big, base_url: ["http://127.0.0.1:9/v1"], api_key: null, auth: "Key ${.api_key}"}
"""


def test_genrm_becomes_a_judge_and_a_literal_secret_a_variable(checkout, monkeypatch, capsys):
    monkeypatch.setenv("RECIPE_SECRET_1", "from-the-variable")
    secret = "env.nemo_gym.critic.responses_api_models.vllm_model.api_key=hunter2-hunter2"
    (judge,) = checkout.config(checkout.recipe(GENRM, "gym"), secret).judges.values()
    assert (judge.model, judge.base_url, judge.api_key) == ("big", "http://127.0.0.1:9/v1", "from-the-variable")
    assert (judge.agent_names, judge.temperature, judge.answer_bonus) == (["genrm_simple_agent"], 0.3, 0.5)
    assert judge.alone and judge.use_genrm_roles and not (judge.both_orders or judge.use_principle)
    assert (judge.tiebreak_weight, judge.bonus_rule, judge.length_type) == (1, "shortest_if_top", "chars")
    said = capsys.readouterr().out
    assert "hunter2" not in said + (checkout.path / "ramet.yaml").read_text()
    assert "RECIPE_SECRET_1" in said and LOST not in said


@pytest.mark.parametrize("form", ["%s", "Bearer %s", "${oc.env:FIRST,%s}", "${oc.decode:%s}"])
@pytest.mark.parametrize("secret", ["hunter2-hunter2", "'hunter2, {too}'"])
def test_a_secret_that_a_variable_falls_back_on_is_not_written(checkout, capsys, form, secret):
    text = GENRM.replace("api_key: null", f'api_key: "{form}"' % f"${{oc.env:CRITIC_KEY,{secret}}}")
    convert_command.convert(checkout.recipe(text, "gym"), [], None)
    written, said = capsys.readouterr()
    assert "hunter2" not in written + said
    assert form % "${oc.env:CRITIC_KEY}" in written and said.count("CRITIC_KEY") == 1


def test_a_genrm_server_that_compares_by_itself_needs_whole_groups_and_no_judge(checkout):
    size = "env.nemo_gym.genrm_compare.resources_servers.genrm_compare.num_rollouts_per_prompt"
    conversion = convert(checkout.recipe(GENRM, "gym"), [f"{size}=4", "data.validation.data_path=rows/sums.jsonl"])
    (item,) = conversion.to_do
    assert "judges" not in conversion.config and f"val_num_generations_per_prompt: must equal {size}" in item


def test_no_judge_without_agents_and_unwritten_differences_are_named(checkout):
    text = "env: {use_genrm_compare: true, genrm_agent_names: []}\ndata: {validation: {dataset_name: AIME2024}}"
    conversion = convert(checkout.recipe(text + "\npolicy: {tokenizer: {chat_template: null}}"))
    assert "judges" not in conversion.config and conversion.config["policy"]["tokenizer"] == {
        "use_chat_template": False
    }
    assert all(words in report(conversion) for words in ("16 times", "blank lines"))


def test_gym_without_its_section_is_not_taken_for_math(checkout):
    conversion = convert(checkout.recipe("env: {should_use_nemo_gym: true}"))
    assert "env" not in conversion.config and conversion.to_do == ["env: needs at least one environment"]


def test_parallelism_that_is_lost_is_left_to_do(checkout):
    text = """
cluster: {gpus_per_node: 6}
policy:
  megatron_cfg: {enabled: true, pipeline_model_parallel_size: 3, context_parallel_size: 4}
  generation: {vllm_cfg: {pipeline_parallel_size: 2, expert_parallel_size: 1}}
"""
    conversion = convert(checkout.recipe(text))
    mesh = conversion.config["policy"]["dtensor_v2_cfg"]
    assert mesh == {"enabled": True, "data_parallel_size": 3, "context_parallel_size": 2}
    listed = sections(report(conversion))
    context, *pipelines = listed.pop("Left to do before training")
    assert context.startswith("policy.megatron_cfg.context_parallel_size: is 4, but the learner's 6 GPUs allow 2")
    assert {line.partition(":")[0] for line in pipelines} == {
        "policy.megatron_cfg.pipeline_model_parallel_size",
        f"{VLLM}.pipeline_parallel_size",
    }
    assert "pipeline" not in str(listed)
    assert convert(checkout.recipe(text), ["cluster.gpus_per_node=1", f"{VLLM}.pipeline_parallel_size=1"]).to_do == []


@pytest.mark.slow
def test_a_recipe_that_will_not_fit_is_left_to_do(checkout, monkeypatch):
    cache = checkout.path / "hub"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    recipe = checkout.recipe("cluster: {gpus_per_node: 8}\npolicy: {max_total_sequence_length: 128000}")

    def reported(*arguments):
        done = CliRunner().invoke(app, ["convert", str(recipe), *arguments])
        assert done.exit_code == 0
        return " ".join(done.stderr.split())

    assert "Memory is not planned" in reported()
    snapshot = checkout.write("hub/models--someone--small/refs/main", "abc").parents[1] / "snapshots" / "abc"
    qwen3_config("8b").save_pretrained(snapshot)
    text = reported()
    assert "Left to do before training: - on GPUs of 80 GB: " in text and "cannot be trained" in text
    assert "data_parallel_size: 4, context_parallel_size: 2}" in text
    split = "policy.dtensor_cfg.context_parallel_size=2"
    assert "Left to do: nothing. By the memory plan, it fits GPUs of 80 GB." in reported(split)
    assert "Left to do: nothing." in reported("--gpu-memory=141", f"policy.model_name={snapshot}")
    taught = "grpo.adv_estimator.name=opd", f"on_policy_distillation.teacher_model_by_agent_name.a={snapshot}"
    assert "cannot be trained in the 56" in reported(split, *taught)
    assert "has no plan for that kind" in reported(split, "policy.dtensor_cfg.expert_parallel_size=2")


def random_recipe(rng, keys):
    values = [None, True, False, 0, 1, 2, 4, 0.5, "text", "???", "${oc.env:UNSET}", [], [1, "a"], {}, {"a.b": 1}]
    chosen = sorted(rng.sample(keys, 30))
    # Nonsense in these ends the conversion at once.
    counts = re.compile(
        r"cluster|.*(enabled$|\.(should_)?use_(nemo|genrm|kl)|resources|_parallel_size|megatron_cfg.optimizer.(min_)?lr)"
    )
    recipe = {tuple(key.split(".")): deepcopy(rng.choice(values)) for key in chosen if not counts.match(key)}
    return nested(recipe | {("policy", "model_name"): "a/b", ("grpo", "seed"): 1})


def test_every_key_of_any_recipe_is_accounted_for(checkout):
    rng = random.Random(0)
    keys = [*RULES, *(key for key, _ in fields(Config) if "<" not in key), "grpo.novel", "novel.key"]
    for _ in range(10):
        recipe = random_recipe(rng, keys)
        conversion = convert(checkout.write("random.yaml", yaml.safe_dump(recipe)))
        *listed, same = [
            items for title, items in sections(report(conversion)).items() if items and "Left" not in title
        ]
        names = [name for items in listed for item in items for name in re.split(": | -> ", item)[0].split(", ")]
        for item in same:
            section, _, rest = item.partition(": ")
            names += [f"{section}.{name}".rstrip(".") for name in rest.split(", ")]
        for leaf, _ in flattened(recipe):
            covering = [name for name in names if f"{leaf}.".startswith(re.sub(r"(\.\*|=.*)$", "", name) + ".")]
            assert covering, (leaf, recipe)
        assert conversion.fates.keys() == conversion.given.keys()
        assert all(bool(fate.target) != bool(fate.reason) for fate in conversion.fates.values())


def test_the_table_leads_only_to_real_keys():
    real = {key.replace("data.validation.<name>.", "data.validation.") for key, _ in fields(Config)}
    assert {rule.target for rule in RULES.values() if rule.kind in (Kind.MOVED, Kind.DERIVED)} <= real
    named = {name for rule in RULES.values() for name in re.findall(r"(?<![\w.])\w+(?:\.\w+)+", rule.reason)}
    assert named - real == {"config.json"}


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("policy: null", [], "is no NeMo RL recipe that Ramet can run"),
        ("", ["grpo.seed"], "should look like dotted.key=value"),
        ("grpo: {seed: '${nowhere}'}", [], "grpo.seed: Interpolation key 'nowhere' not found"),
        ("grpo: {seed: '${mul:2,${oc.env:SEED}}'}", [], "grpo.seed: mul needs two numbers"),
        ("cluster: {num_nodes: '${oc.env:NODES}'}", [], "give one as cluster.num_nodes="),
        ("grpo: {async_grpo: {enabled: '${oc.decode:${oc.env:ASYNC,false}}'}}", [], "needs true or false"),
        ("", ["policy.generation.colocated.enabled=false"], "leaves none of the cluster's 1 GPUs"),
    ],
)
def test_a_wrong_recipe_is_refused(checkout, text, overrides, expected):
    with pytest.raises(ConfigError, match=expected):
        convert_command.convert(checkout.recipe(text), overrides, checkout.path / "ramet.yaml")
    assert not (checkout.path / "ramet.yaml").exists()


def test_the_command_overwrites_nothing(checkout):
    recipe = checkout.recipe()
    done = CliRunner().invoke(app, ["convert", str(recipe), "-o", str(recipe)])
    assert (done.exit_code, recipe.read_text()) == (2, "defaults: base.yaml\n") and "exists already" in done.stderr


def test_train_says_where_each_key_of_a_recipe_now_belongs(checkout):
    text = """
reward_penalties: {penalize_empty_final_answer: true}
grpo: {async_grpo: {enabled: true}}
policy: {scheduler: [{milestones: []}], train_micro_batch_size: 1, dtensor_v2_cfg: {sequence_parallel: true}}
data: {validation: {data_path: gone.jsonl}}
env: {nemo_gym: {effort_levels: {low_weight: 1}, skip_venv_if_present: true}}
async_rl: {rollout_failure: {max_backoff_s: 9}}
"""
    problems = dict(problem.split(": ", 1) for problem in read_config(checkout.recipe(text, "gym"), (), "train")[1])
    expected = {
        "reward_penalties": "shaping.reward_penalties",
        "grpo.async_grpo": "grpo.max_trajectory_age_steps",
        "async_rl": "rollout_failure.max_backoff_s",
        "checkpointing.checkpoint_dir": "run_dir",
        "policy.optimizer.kwargs": "policy.optimizer.lr",
        "policy.scheduler": "policy.scheduler.warmup_steps",
        "policy.train_micro_batch_size": "policy.micro_batch_tokens",
        "policy.dtensor_v2_cfg.sequence_parallel": "is gone",
        "policy.train_global_batch_size": "mul is NeMo RL's resolver",
        "policy.generation.backend": "vllm_http",
        "data._override_": "marker",
        "data.train.data_path": "data.train.path",
        "data.validation.data_path": "data.validation.path",
        "env.should_use_nemo_gym": "if there is an env.nemo_gym",
        "env.nemo_gym.effort_levels": "shaping.effort_levels",
        "env.nemo_gym.skip_venv_if_present": "env.nemo_gym.venv",
    }
    for key, place in expected.items():
        assert place in problems[key] and problems[key].endswith("(see `ramet convert`)"), problems[key]


def test_a_setting_of_gyms_policy_entry_is_refused_since_it_would_do_nothing(project):
    entry = "env.nemo_gym.policy_model.responses_api_models.vllm_model"
    with pytest.raises(ConfigError, match=r"now belongs under policy\.tokenizer\.chat_template_kwargs"):
        project.train(f"{entry}.chat_template_kwargs.enable_thinking=false")
