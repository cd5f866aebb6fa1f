"""A run's saved rollouts as the rows of another."""

import pytest
import yaml

import ramet
from support.counting import ROWS
from support.models import TOOL_TEMPLATE, tiny_module, tiny_tokenizer
from support.objectives import turns_of
from support.project import Run


def imitate(project, *overrides, **source):
    """One step of SFT on all that is kept."""
    config = yaml.safe_load(project.config.read_text())
    config["policy"]["generation"] = {}
    config["policy"]["model_name"] = str(project.model_dir)
    config |= {"run_dir": "sft", "data": {"train": source}, "env": {"demos": {"type": "sft"}}}
    config["grpo"] = {"num_prompts_per_step": 99}
    return Run(ramet.train(config, overrides, quiet=True).run_dir)


def texts_of(line):
    """Each prompt and reply, without the spaces that a template puts into a call's JSON."""
    decode = tiny_tokenizer().decode
    return [decode(ids).replace(" ", "") for turn in turns_of(line) for ids in turn]


@pytest.mark.slow
def test_rejection_sampling_trains_on_what_was_sampled_and_teaches_the_task(counting, counting_model_dir):
    counting.write_rows("train.jsonl", ROWS[::2])
    sampled = counting.evaluate("eval.num_repeats=8").rollouts("validation")
    good = [line for line in sampled if line["reward"] == 1]
    assert 0.2 < len(good) / len(sampled) < 0.8

    counting.model_dir = counting_model_dir
    steps = "grpo={num_prompts_per_step: 2, max_num_steps: 60, max_num_epochs: null}"
    run = imitate(counting, steps, "policy.optimizer.lr=0.005", path="run/rollouts", min_reward=1)
    first_epoch = run.rollouts()[: len(good)]
    assert sorted(map(texts_of, first_epoch)) == sorted(map(texts_of, good))

    trained = f"policy.model_name={run.path / 'checkpoints/step_60/model'}"
    assert counting.evaluate("run_dir=after", "eval.num_repeats=8", trained).column("reward", "validation")[0] > 0.9


def test_only_valid_replies_of_rewarded_rollouts_are_imitated_with_the_environments_tools(project, endpoint):
    def script(request):
        name = {3: "jump", 5: "look"}.get(len(request["messages"]))
        calls = [{"id": "1", "type": "function", "function": {"name": name, "arguments": "{}"}}]
        return {"role": "assistant", "content": "", "tool_calls": calls} if name else "Done"

    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Done"}]
    prompt = [*history, {"role": "user", "content": "Go"}]
    project.write_rows("train.jsonl", [{"prompt": prompt, "prize": prize} for prize in (0, 0.5, 1, None)])
    project.write("game.py", "def look(): 'Look around.'\ndef prize(answer, row): return float(row['prize'])")
    game = {"reward": "game.py:prize", "tools": ["game.py:look"], "on_error": "unscored"}
    project.configure(env={"main": game})
    project.ask(endpoint)
    endpoint.script = script
    project.evaluate()

    project.model_dir = project.path / "roomy"
    tiny_module(max_position_embeddings=512).save_pretrained(project.model_dir)
    tiny_tokenizer(TOOL_TEMPLATE).save_pretrained(project.model_dir)
    run = imitate(project, path="run/rollouts", min_reward=0.5)
    assert sorted(line["row"]["reward"] for line in run.rollouts()) == [0.5, 1]
    first_prompt, call, _, answer = texts_of(run.rollouts()[0])
    assert "[loo]" in first_prompt and '"look"' in call and answer == "Done<end>"
    assert len(imitate(project, "run_dir=all", path="run/rollouts").rollouts()) == 3

    lines = Run(project.path / "run").rollouts("validation")
    project.write_rows("bare.jsonl", [{key: line[key] for key in line if key != "tools"} for line in lines])
    with pytest.raises(ramet.ConfigError, match="calls tools, but has no `tools`"):
        imitate(project, "run_dir=bare", path="bare.jsonl")


def test_truncated_rollouts_are_kept_only_if_asked_for(project, caplog):
    lines = project.train("grpo.max_num_steps=1").rollouts()
    source = {"path": "run/rollouts/train_*", "min_reward": 0.5}
    cut_off = [line for line in lines if line["truncated"]]
    project.write_rows("run/rollouts/train_000001.jsonl", cut_off)
    good = sum(line["reward"] >= 0.5 for line in cut_off)
    with pytest.raises(ramet.ConfigError, match=f"there are no rows.* {good} truncated, which allow_truncated"):
        imitate(project, **source)
    assert len(imitate(project, **source, allow_truncated=True).ledger()) == good
    assert f"kept {good} rows; left out {len(cut_off) - good} whose reward does not reach" in caplog.text
    with pytest.raises(ramet.ConfigError, match="cannot resume"):
        imitate(project, "grpo.max_num_epochs=2", **source | {"min_reward": 0}, allow_truncated=True)
    with pytest.raises(ramet.ConfigError, match=r"is a run's folder. Its rollouts are rollouts/train_"):
        imitate(project, path="run")


def test_min_reward_filters_any_table(project):
    project.write("rated.csv", "prompt,completion,stars\nA,a,5\nB,b,\nC,c,2\nD,d,4.0\nE,e,nan\n")
    source = {"path": "rated.csv", "min_reward": 4}
    run = imitate(project, **source, columns={"reward": "stars"})
    assert sorted(line["answer"] for line in run.rollouts()) == ["a", "d"]
    with pytest.raises(ramet.ConfigError, match=r"line 2: min_reward needs a reward; .*columns"):
        imitate(project, **source)
    with pytest.raises(ramet.ConfigError, match="line 2: min_reward needs a number as the reward, not 'a'"):
        imitate(project, **source, columns={"reward": "completion"})
