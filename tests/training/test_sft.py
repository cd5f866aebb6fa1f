"""Supervised fine-tuning, through whole runs on a tiny model."""

import logging

import pytest
import torch
from transformers import AutoModelForCausalLM

import ramet
from ramet.commands.check import check
from support.models import END_OF_TURN, flat, gradient, plain_logprobs, relative_error, tiny_tokenizer
from support.objectives import conversation, set_up_sft, turns_of
from support.project import read_lines
from support.sharded import SMOOTH, TWO_RANKS

VALIDATED = "data.validation=held-out.jsonl"


@pytest.fixture
def sft(project):
    return set_up_sft(project, system="Agree with all that is said.")


def plain_loss(model_dir, rows):
    """The model, and its mean cross-entropy over the assistant's bytes and the token after them."""
    module, tokenizer, logprobs = AutoModelForCausalLM.from_pretrained(model_dir), tiny_tokenizer(), []
    for messages in (row["messages"] for row in rows):
        for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"]
            reply = [*tokenizer.encode(messages[index]["content"], add_special_tokens=False), END_OF_TURN]
            logprobs.append(plain_logprobs(module, prompt, reply))
    return module, -torch.cat(logprobs).mean()


def test_loss_and_gradient_are_the_plain_ones_and_shared_tokens_are_computed_once(sft):
    run = sft.train(VALIDATED, "policy.generation.temperature=0.5", "grpo.val_at_start=true")
    first = run.metrics()[0]
    module, loss = plain_loss(sft.model_dir, [line["row"] for line in run.rollouts() if line["step"] == 1])
    loss.backward()
    assert [first["sft_loss"], first["loss"]] == pytest.approx([loss.item()] * 2, rel=1e-5)
    assert first["grad_norm"] == pytest.approx(gradient(module.parameters()).norm().item(), rel=1e-4)
    assert first["num_learner_tokens"] < 0.65 * first["total_num_tokens"] and first["num_unscored_rollouts"] == 0
    assert set(run.outcomes()) == {"trained"} and len(run.accounted()) == len(run.rollouts()) == 8

    held_out, trained = read_lines(sft.path / "held-out.jsonl"), run.path / "checkpoints/step_2/model"
    expected = [plain_loss(each, held_out)[1].item() for each in (sft.model_dir, trained)]
    assert run.column("sft_loss", "validation") == pytest.approx(expected, rel=1e-5) and expected[1] < expected[0]
    evaluated = ramet.evaluate(sft.config, [VALIDATED, "run_dir=eval", f"policy.model_name={trained}"], quiet=True)
    assert evaluated.validation["sft_loss"] == pytest.approx(expected[1], rel=1e-5)


def test_the_model_then_says_what_it_was_shown_and_stops(sft):
    sft.write_rows("train.jsonl", [conversation(f"Row {n}", "Yes") for n in range(12)])
    stop = "grpo={stop_at_validation_metric: sft_loss, stop_at_validation_threshold: 0.2, val_period: 5}"
    sft.write_rows("held-out.jsonl", [conversation("Row 77", "Yes")])
    run = sft.train(VALIDATED, stop, "grpo={max_num_steps: 99, max_num_epochs: null}", "policy.optimizer.lr=0.02")
    *earlier, last = run.column("sft_loss", "validation")
    assert last <= 0.2 < min(earlier)

    sft.configure(env={"main": {"reward": "rewards.py:letters"}}, data={"train": "held-out.jsonl"})
    trained = run.path / f"checkpoints/step_{len(run.metrics())}/model"
    (line,) = sft.evaluate("run_dir=eval", f"policy.model_name={trained}", "policy.generation.top_k=1").rollouts(
        "validation"
    )
    assert (line["answer"], line["end_reason"]) == ("Yes", "completed")


def test_the_checkpoint_with_the_lowest_loss_is_the_best(sft):
    sft.write_rows("held-out.jsonl", [conversation("Row 77", "Never")])
    steps = "grpo={max_num_steps: 6, max_num_epochs: null, val_period: 1, val_at_start: false}"
    run = sft.train(VALIDATED, steps, "policy.optimizer.lr=0.03", "checkpointing={save_period: 1, keep_top_k: 1}")
    losses = run.column("sft_loss", "validation")
    best = 1 + losses.index(min(losses))
    assert best < 6 and run.checkpoints() == [f"step_{best}", "step_6"]


def test_conversations_that_begin_alike_are_held_out_together(sft):
    sft.write_rows("train.jsonl", [conversation(f"Row {n // 3}", "Yes", f"And {n}?", "No") for n in range(30)])
    run = sft.train("data.train={path: train.jsonl, split_validation_size: 9}", "grpo.max_num_steps=9")
    trained, held_out = ({line["row_index"] // 3 for line in run.rollouts(each)} for each in ("train", "validation"))
    assert (len(trained), len(held_out)) == (7, 3) and not trained & held_out


def test_only_the_final_reply_is_trained_if_asked(sft):
    run = sft.train("env.demos.args.only_unmask_final=true")
    assert {tiny_tokenizer().decode(reply) for line in run.rollouts() for _, reply in turns_of(line)} == {"Yes<end>"}
    assert run.column("global_valid_toks") == [16, 16]


def test_a_conversation_that_does_not_fit_is_skipped_and_never_cut(sft):
    sft.write_rows("train.jsonl", [conversation(f"Row {n}", "Yes" if n else "Yes" * 40) for n in range(8)])
    run = sft.train("policy.max_total_sequence_length=64")
    (skipped,) = [line for line in run.accounted() if line["outcome"] != "trained"]
    assert (skipped["outcome"], skipped["row_index"]) == ("skipped", 0) and "64" in skipped["reason"]


def test_an_empty_output_is_skipped(sft):
    sft.write_rows("train.jsonl", [{"instruction": f"Row {n}", "output": "Yes" if n else ""} for n in range(8)])
    (skipped,) = [line for line in sft.train().accounted() if line["outcome"] != "trained"]
    assert (skipped["outcome"], skipped["row_index"]) == ("skipped", 0) and "empty" in skipped["reason"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=bad.jsonl", r"bad\.jsonl, line 2: there is no assistant message"),
        ("loss_fn.reference_policy_kl_penalty=0.1", "no effect on SFT"),
        ("policy.generation.backend=vllm_http", "no effect on SFT"),
        ("env.demos.teacher.model_name=other/model", "no effect with type: sft"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_loads(sft, override, message):
    sft.write_rows("bad.jsonl", [conversation("a", "b"), conversation("a")])
    with pytest.raises(ramet.ConfigError, match=message):
        sft.train(override)


def test_check_tries_it(sft, caplog):
    with caplog.at_level(logging.INFO, "ramet"):
        check(sft.config, [], static=False)
    assert "2 steps of 4 conversations" in caplog.text and "are distinct" in caplog.text
    assert "spread" not in caplog.text


@pytest.mark.slow
def test_two_ranks_reach_the_same_weights(sft):
    plain, sharded = sft.train(VALIDATED, SMOOTH), sft.train(VALIDATED, SMOOTH, TWO_RANKS, "run_dir=sharded")
    assert sharded.column("sft_loss", "validation") == pytest.approx(plain.column("sft_loss", "validation"), rel=1e-5)
    found, expected = (
        flat(AutoModelForCausalLM.from_pretrained(run.path / "checkpoints/step_2/model").parameters())
        for run in (sharded, plain)
    )
    assert relative_error(found, expected) < 1e-5
