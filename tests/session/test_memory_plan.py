"""Defaults follow from a GPU's memory and the model's shape, and what cannot fit is refused before it loads."""

import re

import pytest
import torch
from typer.testing import CliRunner

import ramet
from ramet import ConfigError
from ramet.commands.app import app
from support.models import qwen3_config, tiny_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture
def model(project):
    """Gives the setting for a folder that has a real config and no weights."""

    def write(size):
        qwen3_config(size).save_pretrained(size)
        tiny_tokenizer().save_pretrained(size)
        return f"policy.model_name={project.path / size}"

    return write


@pytest.fixture
def plan(model, monkeypatch):
    monkeypatch.setattr("ramet.commands.app.keep_freed_memory", lambda: None)

    def check(size, gigabytes, *overrides, options=("--static",)):
        arguments = [
            "check",
            "config.yaml",
            *options,
            "--gpu-memory",
            str(gigabytes),
            model(size),
            "policy.device=auto",
        ]
        result = CliRunner().invoke(app, [*arguments, *overrides])
        return result.exit_code, " ".join(result.output.split())

    return check


def number(pattern, text):
    return float(re.search(pattern.replace("#", r"([\d.,]*\d)"), text)[1].replace(",", ""))


def test_a_small_model_gets_nearly_all_the_memory_for_the_cache_and_again_for_activations(plan):
    code, text = plan("0.6b", 80)
    assert code == 0 and "with 0 of 28 layers checkpointed" in text
    assert 60 < number("# GiB of KV cache", text) < 70 and 60 < number("# for activations", text) < 70
    assert number("which is # tokens", text) > 32 * 512 + 512 * 1024 and number("decodes # sequences", text) >= 512


def test_a_smaller_gpu_gets_smaller_defaults_and_a_setting_stands(plan):
    (_, large), (code, small) = plan("0.6b", 80), plan("0.6b", 16)
    assert code == 0
    for pattern in ("# GiB of KV cache", "decodes # sequences", "micro-batch has # tokens"):
        assert number(pattern, small) < number(pattern, large) / 4
    assert number("with # of 28 layers", small) > 0
    own = ["policy.micro_batch_tokens=777", "policy.generation={kv_cache_gib: 5, max_batch_sequences: 33}"]
    _, text = plan("0.6b", 80, *own, "policy.activation_checkpointing=true")
    assert all(words in text for words in ("777 tokens, with 28 of 28", "5.0 GiB of KV cache", "decodes 33 sequences"))


def test_the_large_models_of_one_gpu_train_with_default_settings(plan):
    for size, overrides in (("4b", []), ("8b", ["policy.lora={}"])):
        code, text = plan(size, 80, *overrides)
        assert code == 0 and number("rollout may have #", text) > 8000


@pytest.mark.parametrize(
    ("size", "gigabytes", "overrides", "first"),
    [
        ("8b", 80, [], "policy.lora={}"),
        ("4b", 80, ["grpo.max_trajectory_age_steps=1"], "policy.lora={}"),
        ("4b", 80, ["policy.max_total_sequence_length=32768"], "policy.max_total_sequence_length=14848"),
        ("4b", 80, ["policy.activation_checkpointing=false"], "policy.max_total_sequence_length=1280"),
    ],
)
def test_a_refusal_names_settings_each_of_which_makes_it_fit(plan, size, gigabytes, overrides, first):
    code, text = plan(size, gigabytes, *overrides)
    remedies = text.partition("It fits with any one of: ")[2].split("; ")
    assert code == 2 and "cannot be trained" in text and remedies[0] == first
    assert ("checkpointing" in text) == ("checkpointing" in str(overrides))
    assert len(remedies) > 2
    for remedy in remedies:
        assert plan(size, gigabytes, *overrides, remedy)[0] == 0, remedy


def test_context_parallelism_is_offered_on_the_same_gpus_and_then_on_more(plan):
    def mesh(data, context=1):
        return f"policy.dtensor_v2_cfg={{enabled: true, data_parallel_size: {data}, context_parallel_size: {context}}}"

    long = "policy.max_total_sequence_length=128000", "policy.generation={backend: vllm_http}"
    for given, offered in ((mesh(8), mesh(4, 2)), (mesh(2), mesh(1, 4))):
        code, text = plan("8b", 80, *long, given)
        assert code == 2 and offered in text.partition("It fits with any one of: ")[2].split("; ")
        assert plan("8b", 80, *long, offered)[0] == 0
    two, eight = (number("rollout may have #", plan("8b", 80, *long, each)[1]) for each in (mesh(4, 2), mesh(1, 8)))
    assert 3.9 < eight / two < 4.1


def test_a_reference_a_judge_and_a_sampler_with_its_own_weights_get_their_share(plan, model):
    judge = f"judges.taste={{type: pairwise, model: {model('4b').partition('=')[2]}}}"
    plain = number("# for activations", plan("0.6b", 80)[1])
    for override, taken in (("loss_fn.reference_policy_kl_penalty=0.1", 1.1), (judge, 7.5 + 2)):
        assert plain - number("# for activations", plan("0.6b", 80, override)[1]) == pytest.approx(taken, abs=0.15)
    _, beside = plan("0.6b", 80, "grpo.max_trajectory_age_steps=1")
    assert 60 < number("# for activations", beside) + number("# GiB of KV cache", beside) < plain
    _, apart = plan("0.6b", 80, "grpo.max_trajectory_age_steps=1", "policy.generation.device=cuda:1")
    assert number("# for activations", apart) >= plain and number("# GiB of KV cache", apart) > 65


def test_a_reward_model_gets_its_share_of_its_own_gpu(plan, model, project):
    plain = number("# for activations", plan("0.6b", 80)[1])
    name = model("4b").partition("=")[2]
    for settings, taken in (({}, 7.5 + 2), ({"precision": "float32"}, 15 + 2), ({"device": "cuda:1"}, 0)):
        project.configure(env={"main": {"reward_model": {"model_name": name, **settings}}})
        assert plain - number("# for activations", plan("0.6b", 80)[1]) == pytest.approx(taken, abs=0.15)


def test_a_sampler_shares_with_any_rank_on_its_gpu_and_with_none_on_ray(plan):
    def cache_and_activations(*overrides):
        code, text = plan("0.6b", 80, "policy.dtensor_v2_cfg={enabled: true, data_parallel_size: 2}", *overrides)
        assert code == 0
        return number("# GiB of KV cache", text), number("# for activations", text)

    shared, apart = cache_and_activations(), cache_and_activations("policy.generation.device=cuda:2")
    assert shared[0] < 40 and apart[0] > 65 and shared[1] < apart[1] - 30
    assert cache_and_activations("policy.generation.device=cuda:1") == shared
    assert cache_and_activations("cluster.ray_address=auto") == apart


@pytest.mark.parametrize(("gpus", "words"), [(1, "cannot be trained in the 37"), (2, "cannot be trained in the 77")])
def test_a_vllm_server_on_the_learners_gpu_keeps_its_share(project, model, monkeypatch, gpus, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (80 << 30, 80 << 30))
    served = "policy.generation={backend: vllm_http, vllm_cfg: {gpu_memory_utilization: 0.5}}"
    with pytest.raises(ConfigError, match=words):
        ramet.train(project.config, [model("8b"), "policy.device=cuda", served])


def test_a_size_that_could_have_no_effect_is_refused(plan):
    assert "needs --static" in plan("0.6b", 80, options=())[1]
    assert "policy.device is cpu" in plan("0.6b", 80, "policy.device=cpu")[1]


@pytest.mark.parametrize(
    ("command", "words"), [(ramet.train, "cannot be trained"), (ramet.evaluate, "sampler does not fit")]
)
def test_a_run_is_refused_by_the_free_memory_before_it_looks_for_weights(project, model, monkeypatch, command, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (12 << 30, 80 << 30))
    with pytest.raises(ConfigError, match=words):
        command(project.config, [model("8b"), "policy.device=cuda"])
