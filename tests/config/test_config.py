from pathlib import Path

import pytest
import yaml

import ramet
from ramet import ConfigError
from ramet.config.load import RECIPES, read_config
from ramet.config.reference import reference
from ramet.config.saved import as_runnable

ROOT = Path(__file__).parents[2]


def load(source, *overrides):
    config, problems = read_config(source, overrides, "train")
    assert problems == []
    return config


def problems(project, *overrides):
    """With a model that does not exist, so that any problem found was found before loading it."""
    with pytest.raises(ConfigError) as caught:
        project.train("policy.model_name=nobody/nothing", *overrides)
    assert not project.run.path.exists()
    return list(caught.value.problems)


@pytest.mark.parametrize("path", [*RECIPES.glob("*/config.yaml"), *ROOT.glob("benchmarks/**/*.yaml")], ids=str)
def test_every_shipped_config_loads(path):
    source = load(path).data.train[0]
    assert (source.path or Path(source.generator.rpartition(":")[0])).is_file()


def test_the_reference_is_up_to_date():
    assert (ROOT / "docs" / "config.md").read_text(encoding="utf-8") == reference(), "run `make docs`"


def test_later_layers_win_and_interpolation_comes_last(project):
    project.write("base/a.yaml", "seed: 1\ngrpo: {max_num_steps: 5, val_batch_size: '${seed}'}")
    project.write("base/b.yaml", "defaults: a.yaml\ngrpo: {max_num_steps: 6, max_num_epochs: 2}")
    child = project.write("child.yaml", "defaults: [config.yaml, base/b.yaml]\ngrpo: {max_num_epochs: 3}")
    config = load(child, "seed=9", "policy.optimizer.lr=1e-4", "policy.generation.stop_strings=[a, b]")
    grpo, policy = config.grpo, config.policy
    assert (grpo.num_prompts_per_step, grpo.max_num_steps, grpo.max_num_epochs, grpo.val_batch_size) == (3, 6, 3, 9)
    assert (policy.optimizer.lr, policy.generation.stop_strings) == (1e-4, ["a", "b"])


def test_a_path_is_relative_to_whoever_gave_it(project, monkeypatch):
    child = project.write("sub/child.yaml", "defaults: ../config.yaml\ndata: {validation: '${data.train}'}")
    monkeypatch.chdir(project.write("elsewhere/rows.jsonl", "").parent)
    config = load(child, "run_dir=out")
    assert config.run_dir == project.path / "elsewhere" / "out"
    assert config.data.validation["validation"][0].path == config.data.train[0].path == project.path / "train.jsonl"
    assert config.env.named["main"].reward == f"{project.path}/rewards.py:noise"
    assert load(child, "data.train=rows.jsonl").data.train[0].path == project.path / "elsewhere" / "rows.jsonl"


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("policy.optimizer.learnig_rate=1", "unknown key; did you mean policy.optimizer.lr?"),
        ("policy.temperature=0.5", "unknown key; did you mean policy.generation.temperature?"),
        ("grpo.seed=1", "unknown key; did you mean seed?"),
        ("env.main.timeout=5", "unknown key; did you mean env.main.timeout_s?"),
        ("grpo.normalize_rewards=false", "unknown key; did you mean grpo.adv_estimator.normalize_rewards?"),
        ("grpo.max_num_steps=many", "should be a valid integer, not 'many'"),
        ("grpo.max_num_steps=true", "should be a valid integer, not True"),
        ("policy.generation.top_p=1.5", "should be less than or equal to 1"),
        ("policy.optimizer.lr=.nan", "should be a finite number"),
        ("policy.generation.temperature=0", "all rollouts of a prompt would be the same"),
        ("policy.train_global_batch_size=13", "is more than the 12 rollouts of a step"),
        ("grpo.num_generations_per_prompt=1", "must be at least 2"),
        ("grpo.batch_multiplier=2", "has no effect without use_dynamic_sampling"),
        ("grpo.val_at_end=true", "has no effect without data.validation"),
        ("data.validation={path: held-out.jsonl, split_validation_size: 2}", "it is for data.train"),
        ("loss_fn.reference_policy_kl_type=k1", "has no effect while reference_policy_kl_penalty is 0"),
        ("loss_fn.truncated_importance_sampling_ratio=2", "has no effect without truncated_importance_sampling_type"),
        ("seed=${nowhere}", "'nowhere' not found"),
        ("data.train=missing.jsonl", "there is no file"),
        ("env.main.reward=rewards.py", "should look like 'file.py:name'"),
        ("env.main.reward=rewards.py:noize", "the nearest name is noise"),
        ("env.main.reward=no_such_module:f", "No module named 'no_such_module'"),
    ],
)
def test_a_wrong_setting_is_refused_by_its_key(project, override, expected):
    """Failure mode 34."""
    (problem,) = problems(project, override)
    assert problem.startswith(override.partition("=")[0] + ": ") and expected in problem


def test_problems_of_config_code_and_data_come_at_once(project):
    project.use("import math\nmath.sqrt(-1)")
    project.write("train.jsonl", '{"prompt": "a"}\n{"prompt": ')
    found = problems(project, "sed=1", "loss_fn.use_cispo=true", "loss_fn.ratio_clip_c=3", "policy.device=tpu")
    assert sorted(problem.partition(": ")[0] for problem in found) == [
        f"{project.path}/train.jsonl, line 2",
        "env.main.reward",
        "loss_fn.ratio_clip_c",
        "policy.device",
        "sed",
    ]
    assert any("failed on line 2: ValueError" in problem for problem in found)


def test_an_empty_config_lists_what_is_required():
    with pytest.raises(ConfigError) as caught:
        ramet.train({}, quiet=True)
    assert sorted(p.partition(": ")[0] for p in caught.value.problems) == ["data.train", "env", "policy.model_name"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed: 1\ngrpo: {a: 1\n", "line 3"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("- 1", "should be a mapping"),
        ("defaults: config.yaml", "go in a circle"),
        ("defaults: gone.yaml", "gone.yaml (in the defaults of"),
    ],
)
def test_a_broken_file_is_explained(project, text, expected):
    project.write("config.yaml", text)
    (problem,) = problems(project)
    assert expected in problem


@pytest.mark.parametrize(
    ("source", "kind", "expected"),
    [
        ("def custom(answer): ...", "reward", "cannot be called with (answer, row)"),
        ("class custom: ...", "type", "is not a subclass of ramet.Environment"),
        ("import ramet\nclass custom(ramet.Environment): ...", "type", "defines neither score nor run_rollouts"),
        ("import ramet\nclass custom(ramet.Environment):\n  def run_rollouts(self, e): ...", "type", "`async def`"),
    ],
)
def test_an_environment_of_the_wrong_shape_is_refused(project, source, kind, expected):
    project.use(source, kind)
    (problem,) = problems(project)
    assert expected in problem


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("policy.model_name=nobody/nothing", "cannot load the model 'nobody/nothing'"),
        ("policy.max_total_sequence_length=999", "the model's context holds 256 tokens"),
        ("env.main.chat_template_kwargs.enable_thinkng=false", "enable_thinkng: has no effect"),
        ("policy.generation.stop_token_ids=[999]", "are not among the model's 260 tokens"),
        ("policy.device=cuda:99", "there is no device cuda:99"),
    ],
)
def test_a_setting_that_does_not_fit_the_model_is_refused(project, override, expected):
    with pytest.raises(ConfigError, match=expected):
        project.train(override)


def test_the_saved_config_loads_to_the_same_settings(project):
    config = load(project.config, r"env.main.args.pattern=\${kept}", "data.validation={easy: held-out.jsonl}")
    assert config.env.named["main"].args == {"pattern": "${kept}"}
    assert load(project.write("copy/config.yaml", yaml.safe_dump(as_runnable(config)))) == config


def test_secrets_are_masked_and_asked_for_again(project, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "hunter2")
    project.use("def custom(answer, row, api_key, url):\n  return len(api_key) + len(answer)")
    run = project.train("env.main.args.api_key=${oc.env:GRADER_KEY}", "env.main.args.url=http://me:hunter2@localhost")
    assert min(line["reward"] for line in run.rollouts()) >= 7
    assert not [path for path in run.path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    with pytest.raises(ConfigError, match=r"env\.main\.args\.url: this secret was masked"):
        ramet.train(run.path / "config.yaml", quiet=True)


@pytest.mark.parametrize("backend", ["vllm_http", "openai, base_url: 'http://127.0.0.1:1/v1'"])
def test_the_batch_limits_that_older_run_folders_spell_out_open_under_every_backend(project, backend):
    def problems(sequences):
        generation = (
            f"policy.generation={{backend: {backend}, max_batch_sequences: {sequences}, max_batch_tokens: 2048}}"
        )
        try:
            return read_config(project.config, [generation, "policy.device=auto"], "eval")[1]
        except ConfigError as error:
            return error.problems

    assert not problems(256) and "max_batch_sequences: has no effect" in problems(255)[0]
