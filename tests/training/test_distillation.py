"""On-policy distillation, through whole runs on tiny models, and all objectives in one run."""

import subprocess
import threading
from statistics import fmean

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM

import ramet
from ramet.commands.check import check
from support.models import VOCABULARY, gradient, plain_logprobs, relative_error, tiny_tokenizer
from support.objectives import conversation, save_teacher, turns_of
from support.project import Run, command, eventually
from support.sharded import SMOOTH, TWO_RANKS, assert_same
from support.viewer import viewing
from support.vllm import Refused, StandIn

ONE_STEP = ["grpo.max_num_steps=1", "policy.max_grad_norm=null"]
TWO_TURNS = """
    import ramet

    class custom(ramet.Environment):
        async def respond(self, episode):
            return "More" if len(episode.messages) < 3 else None

        def score(self, episode):
            return sum(episode.answer.encode()) % 97 / 97
"""


@pytest.fixture
def teacher(project):
    project.configure(env={"main": {"teacher": {"model_name": "teacher"}}})
    return save_teacher(project.path / "teacher")


def train_watched(project, *overrides):
    """The run, and the gradient of its first update."""
    gradients = []

    def watch(optimizer, *_):
        gradients.append(gradient(optimizer.param_groups[0]["params"]))

    with register_optimizer_step_pre_hook(watch):
        return project.train(*ONE_STEP, *overrides), gradients[0]


def plain_gradient(project, run, token_losses):
    """From one stock pass for each turn."""
    student = AutoModelForCausalLM.from_pretrained(project.model_dir)
    losses = [token_losses(student, line, *turn) for line in run.rollouts() for turn in turns_of(line)]
    torch.cat(losses).mean().backward()
    return gradient(student.parameters())


def distributions(module, prompt, reply):
    return module(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].softmax(-1)


@pytest.mark.parametrize(
    ("overrides", "weight", "temperature"),
    [
        (["grpo.num_generations_per_prompt=1"], 1, 1),
        (["env.main.type=custom.py:custom", "env.main.teacher.weight=0.5"], 0.5, 1),
        (["policy.generation.temperature=0.7", "policy.micro_batch_tokens=20"], 1, 0.7),
    ],
    ids=["alone", "beside a reward, over two turns", "in several passes"],
)
def test_each_tokens_advantage_is_the_teachers_log_probability_minus_the_students(
    project, teacher, overrides, weight, temperature
):
    def token_losses(student, line, prompt, reply):
        own = plain_logprobs(student, prompt, reply, temperature)
        difference = plain_logprobs(teacher, prompt, reply, temperature) - own
        differences.extend(difference.tolist())
        return -(line["advantage"] + weight * difference.detach()) * own

    differences = []
    project.write("custom.py", TWO_TURNS)
    run, found = train_watched(project, *overrides)
    assert relative_error(found, plain_gradient(project, run, token_losses)) < 1e-4
    assert run.column("teacher_kl") == pytest.approx([-fmean(differences)], rel=1e-4)
    assert any(line["advantage"] for line in run.rollouts()) == (weight == 0.5)
    assert set(run.outcomes()) == {"trained"} and run.column("num_unscored_rollouts") == [0]


@pytest.mark.parametrize(("kl_type", "forward_share"), [("forward", 1), ("reverse", 0), ("mixed", 0.5)])
def test_the_kl_over_the_top_tokens(project, teacher, kl_type, forward_share):
    def token_losses(student, line, prompt, reply):
        top, ids = distributions(teacher, prompt, reply).detach().topk(5)
        own = distributions(student, prompt, reply).gather(-1, ids)
        p, q = (torch.cat([each, 1 - each.sum(-1, keepdim=True)], -1) for each in (top, own))
        return 2 * (forward_share * p * (p / q).log() + (1 - forward_share) * q * (q / p).log()).sum(-1)

    run, found = train_watched(project, f"env.main.teacher={{top_k: 5, kl_type: {kl_type}, weight: 2}}")
    assert relative_error(found, plain_gradient(project, run, token_losses)) < 1e-3


def test_a_model_teaches_itself_from_a_prompt_that_the_student_never_sees(project):
    project.use(TWO_TURNS, "type")
    own = f"env.main.teacher={{model_name: {project.model_dir}, system_prompt: 'It is {{id}}.'}}"
    run, tokenizer = project.train(*ONE_STEP, own, "env.main.teacher.replaces_reward=true"), tiny_tokenizer()
    module = AutoModelForCausalLM.from_pretrained(project.model_dir)
    for line in run.rollouts():
        told = tokenizer.encode(f"<s><turn>s:It is {line['row']['id']}.<end>", add_special_tokens=False)
        expected = torch.cat([plain_logprobs(module, told + prompt[1:], reply) for prompt, reply in turns_of(line)])
        assert line["teacher_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
        assert "It is" not in str(line["messages"]) and line["advantage"] == 0 and line["reward"] is not None


@pytest.mark.parametrize("mode", [[], ["env.main.teacher.top_k=16"], ["grpo.max_trajectory_age_steps=1"]], ids=str)
def test_the_student_comes_closer(project, teacher, mode):
    embeddings = teacher.get_input_embeddings().weight.data
    embeddings[:] = embeddings[0]  # So that it prefers the same tokens everywhere, which a few steps can learn.
    teacher.save_pretrained(project.path / "teacher")
    steps = "grpo={max_num_steps: 8, max_num_epochs: null, val_at_start: true, val_num_generations_per_prompt: 16}"
    run = project.train(steps, "data.validation=held-out.jsonl", "policy.optimizer.lr=0.01", *mode)
    before, *_, after = run.column("teacher_kl", "validation")
    assert after < 0.8 * before
    run.accounted()


def test_an_id_in_the_students_padding_that_the_teacher_lacks_costs_only_its_rollout(project, teacher):
    save_teacher(project.path / "padded", vocab_size=VOCABULARY + 40)
    lines = project.train(*ONE_STEP, "policy.model_name=padded").rollouts()
    beyond = [max(line["turns"][0]["token_ids"]) >= VOCABULARY for line in lines]
    assert ["teacher's vocabulary" in str(line["error"]) for line in lines] == beyond and len(set(beyond)) == 2


def test_eval_and_check_need_no_reward(project, teacher):
    assert ramet.evaluate(project.config, quiet=True).validation["teacher_kl"] > 1
    check(project.config, ["run_dir=other"], static=False)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.model_name=other", "another tokenizer .* 'ab' is not its id"),
        ("env.main.teacher.model_name=other", "must be at most 32"),
        ("env.main.teacher.system_prompt='{hint}'", r"line 1: teacher\.system_prompt .*hint"),
    ],
    ids=["tokenizer", "context", "field"],
)
def test_a_teacher_that_cannot_score_is_refused(project, teacher, override, message):
    project.write_rows("train.jsonl", [{"prompt": "Row", "hint": None}])
    tokenizer = tiny_tokenizer(merges=[("a", "b")])
    save_teacher(project.path / "other", tokenizer, vocab_size=len(tokenizer), max_position_embeddings=32)
    with pytest.raises(ramet.ConfigError, match=message):
        project.train(override)


class Failing(StandIn):
    """Scores nothing while it is `down`, once it has scored `healthy` sequences."""

    healthy, refusals = 0, 0

    def __init__(self, model):
        super().__init__(model)
        self.down = threading.Event()

    def answer(self, path, body):
        self.healthy -= path == "/v1/completions"
        if self.healthy < 0 and self.down.is_set():
            self.refusals += 1
            raise Refused(503, "overloaded")
        return super().answer(path, body)


def served(server):
    teacher = f"env.main.teacher={{model_name: base, base_url: '{server.url}/v1'}}"
    return [teacher, "policy.max_total_sequence_length=99"]


@pytest.mark.slow
def test_a_server_teaches_as_the_local_model_does_and_its_outage_is_never_trained_on(project, teacher):
    project.write("custom.py", TWO_TURNS)
    (project.path / "base").mkdir()  # Its name at the server is no path, although there is such a folder.
    common = ["env.main.type=custom.py:custom", SMOOTH]
    local = project.train(*common, "run_dir=local")
    with Failing(project.path / "teacher") as server:
        server.healthy = 12 + 5
        server.down.set()
        with pytest.raises(ramet.RunError, match="teacher's outage"):
            project.train(*common, *served(server), "rollout_failure.max_outage_s=0.1")
        assert project.run.checkpoints() == ["step_1"] and project.run.outcomes() == ["trained"] * 3 + ["unused"] * 3
        server.down.clear()
        assert_same(project.train(*common, *served(server)), local)


def test_a_server_with_another_tokenizer_or_model_is_refused(project, teacher):
    tokenizer = tiny_tokenizer(merges=[("a", "b")])
    save_teacher(project.path / "other", tokenizer, vocab_size=len(tokenizer))
    with StandIn(project.path / "other") as server:
        with pytest.raises(ramet.ConfigError, match="has the model 'absent'"):
            project.train(*served(server), "env.main.teacher.model_name=absent")
        with pytest.raises(ramet.ConfigError, match="another tokenizer"):
            project.train(*served(server))


@pytest.fixture
def mixed(project, teacher):
    project.write_rows("demos.jsonl", [conversation(f"Say {n}", f"{n}") for n in range(7)])
    names = {"rl": "train.jsonl", "copy": "train.jsonl", "top": "train.jsonl", "demos": "demos.jsonl"}
    project.configure(
        data={"train": [{"path": path, "env": name, "weight": 1} for name, path in names.items()]},
        env={
            "rl": {"reward": "rewards.py:noise"},
            "copy": {"teacher": {"model_name": "teacher"}},
            "top": {"reward": "rewards.py:noise", "teacher": {"model_name": "teacher", "top_k": 4}},
            "demos": {"type": "sft"},
        },
        grpo={"num_prompts_per_step": 4, "num_generations_per_prompt": 3, "max_num_steps": 12, "max_num_epochs": None},
        checkpointing={"save_period": 2},
    )
    return project


@pytest.mark.slow
def test_a_run_that_mixes_all_objectives_is_killed_and_resumes_bit_for_bit(mixed):
    whole, killed = mixed.train("run_dir=whole"), Run(mixed.path / "run")
    with subprocess.Popen(command("train", mixed.config), stdout=subprocess.DEVNULL) as process:
        assert eventually((killed.path / "checkpoints/step_2").exists, 120)
        process.kill()
    assert "step_12" not in killed.checkpoints()
    mixed.train()
    assert killed.without_timing() == whole.without_timing() and torch.equal(killed.weights(12), whole.weights(12))
    assert {line["env"] for line in killed.accounted() if line["outcome"] == "trained"} == {
        "rl",
        "copy",
        "top",
        "demos",
    }


@pytest.mark.slow
def test_two_ranks_mix_them_as_one_process_does(mixed):
    common = ["grpo.max_num_steps=2", SMOOTH, "policy.train_global_batch_size=5"]
    assert_same(mixed.train(*common, TWO_RANKS), mixed.train(*common, "run_dir=plain"))


def test_the_viewer_and_rescore_do_not_take_a_missing_reward_for_a_fault(mixed):
    mixed.write_rows("demos.jsonl", [conversation("Say 1", "1", "Again", "1")])
    run = mixed.train("grpo.max_num_steps=1")
    path = run.path / "rollouts/train_000001.jsonl"
    before = [(line["env"], line["reward"], None) for line in run.rollouts()]
    assert [(line["env"], line["reward"], line["error"]) for line in mixed.rescore(path)] == before
    with viewing(run.path) as viewer:
        assert ["unscored" in group["flags"] for group in viewer.groups().values()] == [False] * 4
