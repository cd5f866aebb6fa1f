"""TRL's reward functions, through the commands. `test_trl.py` compares them with the real TRL."""

import sys

import pytest
import yaml

import ramet
from ramet.errors import ConfigError, RunError
from support.models import tiny_module, tiny_tokenizer

FUNCTIONS = """
import signal
import time
from functools import partial

def seen(prompts, completions, completion_ids, id, trainer_state, log_extra, log_metric, **others):
    log_extra("seen", list(zip(prompts, completions, completion_ids, id)))
    log_extra("state", [[trainer_state.global_step, trainer_state.max_steps, list(others)]] * len(prompts))
    log_metric("calls", 1)
    log_metric("calls", 2)
    return [sum(ids) % 7 for ids in completion_ids]

def text(completions, log_extra, **kwargs):
    log_extra("seen", completions)
    return [1.0] * len(completions)

class Odd:
    async def __call__(self, id, **kwargs):
        return [2.0 if number % 2 else None for number in id]

odd = Odd()
odd.__name__ = "odd"

def constant(completions, value):
    return [value] * len(completions)

one, nan, infinite, words = (partial(constant, value=each) for each in (1.0, float("nan"), float("inf"), "1"))

def with_signals(completions, **kwargs):
    try:
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    except ValueError:
        return [0.0] * len(completions)
    time.sleep(0.05)
    return [1.0] * len(completions)

def short(completions, **kwargs):
    return [1.0]

def solved(completions, solution, **kwargs):
    return [1.0] * len(completions)

def both(prompts, completions, **kwargs):
    return [1.0 for _ in zip(prompts, completions)]

def endless(**kwargs):
    while True:
        pass
"""


@pytest.fixture(params=["code host", "in process"])
def module(request, project, monkeypatch):
    project.write("trl_style.py", FUNCTIONS)
    if request.param == "code host":
        yield "trl_style.py"
        return
    monkeypatch.syspath_prepend(project.path)
    yield __import__("trl_style").__name__
    del sys.modules["trl_style"]


def use(project, *names, module="trl_style.py", **settings):
    project.write("trl_style.py", FUNCTIONS)
    project.configure(env={"main": {"reward_funcs": [f"{module}:{name}" for name in names], **settings}})


def test_functions_get_trls_keywords_and_are_reported_by_name(project, module):
    chats = [{"prompt": [{"role": "user", "content": f"Chat {index}"}], "id": index, "x": 0} for index in range(3)]
    rows = chats + [{"prompt": f"Row {index}", "id": index, "x": 0, "completion": "Hi"} for index in range(3, 6)]
    project.write_rows("train.jsonl", rows)
    use(project, "odd", "seen", module=module, reward_weights=[0.25, 2])
    run, tokenizer = project.train(), tiny_tokenizer()
    lines = run.rollouts()
    assert len(lines) == 24
    for line in lines:
        row, ids = rows[line["row_index"]], line["turns"][0]["token_ids"]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        completion = text if row["id"] > 2 else [{"role": "assistant", "content": text}]
        assert line["details"]["seen"] == [row["prompt"], completion, ids, row["id"]]
        assert line["details"]["state"] == [line["step"] - 1, 2, ["x"]]
        value, is_odd = sum(ids) % 7, row["id"] % 2
        assert line["components"] == {"seen": 2 * value} | ({"odd": 0.5} if is_odd else {})
        assert line["metrics"] == {"calls": 1.5, "seen": value} | ({"odd": 2} if is_odd else {})
        assert line["reward"] == 2 * value + 0.5 * is_odd
    assert {"reward/seen", "metric/seen", "metric/calls"} <= run.metrics()[0].keys()

    rescored = project.rescore(run.path / "rollouts" / "train_000002.jsonl")
    assert [(line["reward"], line["details"]) for line in rescored] == [(e["reward"], e["details"]) for e in lines[12:]]


@pytest.mark.slow
def test_the_trainers_state_follows_a_resume_and_the_end_of_the_data(project):
    use(project, "seen")
    project.train("grpo={max_num_steps: 2}")
    lines = project.train("grpo={max_num_steps: 100, max_num_epochs: 1}").rollouts()
    assert {tuple(line["details"]["state"][:2]) for line in lines} == {(0, 2), (1, 2), (2, 4), (3, 4)}


def test_a_rollout_that_every_function_skips_is_not_scored(project):
    use(project, "nan", "odd")
    lines = project.train("data.shuffle=false", "grpo={num_prompts_per_step: 4, max_num_steps: 1}").rollouts()
    assert {(line["row_index"] % 2, line["reward"]) for line in lines} == {(0, None), (1, 2.0)}


def test_functions_of_one_name_are_told_apart_and_keep_the_main_thread(project, module):
    use(project, "one", "one", "with_signals", "odd", module=module)
    lines = project.train("grpo.max_num_steps=1").rollouts()
    assert all(line["components"].keys() - {"odd"} == {"constant", "constant_2", "with_signals"} for line in lines)
    assert {line["components"]["with_signals"] for line in lines} == {1}


@pytest.mark.slow
def test_with_tools_a_completion_has_the_calls_and_their_results(counting):
    counting.write("tools.py", 'def increment_counter(count: int):\n    "Add."\n    return \'{"success":true}\'')
    counting.write_rows("train.jsonl", [{"prompt": [{"role": "user", "content": "Add 1"}], "id": 0}] * 3)
    use(counting, "seen", tools=["tools.py:increment_counter"])
    for line in counting.train("grpo.max_num_steps=1").rollouts():
        _, (called, result, reply), ids, _ = line["details"]["seen"]
        assert called["tool_calls"] in [
            [{"type": "function", "function": {"name": "increment_counter", "arguments": {"count": count}}}]
            for count in (1, 2)
        ]
        assert result == {"role": "tool", "name": "increment_counter", "content": '{"success":true}'}
        assert reply == {"role": "assistant", "content": "Done"}
        assert tiny_tokenizer().decode(ids).endswith('</tool_call><end><turn>t:{"success":true}<end><turn>a:Done<end>')


def test_an_endpoints_completion_keeps_its_reasoning(project, endpoint):
    endpoint.script = lambda _: {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    project.ask(endpoint)
    use(project, "text")
    lines = project.evaluate().rollouts("validation")
    assert {"".join(line["details"]["seen"].split()) for line in lines} == {"<think>Hm</think>Yes"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("short", r"short returned \[1.0\], not one value for each of 4 completions"),
        ("infinite", "the component 'constant' is inf"),
        ("words", "the component 'constant' is '1'"),
        ("endless", "endless gave no result within its timeout_s"),
    ],
)
def test_a_faulty_function_is_named(project, name, complaint):
    use(project, name, timeout_s=0.2 if name == "endless" else 60)
    with pytest.raises(RunError, match=complaint):
        project.train()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"reward_funcs": "trl_style.py:solved"}, r"solved takes the column 'solution', and the row gives it \['id'\]"),
        ({"reward_funcs": ["trl_style.py:Odd"]}, "reward_funcs: .*Odd should be a function"),
        ({"reward_funcs": ["some/model"]}, "a model goes under reward_model"),
        ({"reward_funcs": ["trl_style.py:one"], "reward_weights": [1, 2]}, "one weight for each of the 1"),
        ({"reward_funcs": ["trl_style.py:one"], "server": True}, "server: cannot be combined with reward_funcs"),
        ({"reward_funcs": ["trl_style.py:one"], "reward": "rewards.py:noise"}, "needs exactly one of"),
        ({"reward": "rewards.py:noise", "reward_weights": [1]}, "one weight for each of the 0"),
    ],
)
def test_bad_settings_are_refused(project, settings, complaint):
    project.write("trl_style.py", FUNCTIONS)
    project.configure(env={"main": settings})
    with pytest.raises(ConfigError, match=complaint):
        project.train()


def test_a_function_in_trls_style_is_pointed_to_its_key(project, module):
    project.configure(env={"a": {"reward": f"{module}:both"}, "b": {"group_reward": f"{module}:text"}})
    with pytest.raises(ConfigError, match=r"(?s)a.reward: .*under reward_funcs.*b.group_reward: .*under reward_funcs"):
        project.train("data.train={path: train.jsonl, env: a}")


def test_a_model_among_the_functions_is_pointed_to_its_key(project):
    config = yaml.safe_load(project.config.read_text()) | {"env": {"main": {"reward_funcs": [tiny_module()]}}}
    with pytest.raises(ConfigError, match="is a model, so give its folder or its name as reward_model"):
        ramet.train(config)


def test_pefts_names_get_their_hints(project):
    lora = "policy.lora={r: 8, lora_alpha: 16, lora_dropout: 0.1, target_modules: all-linear}"
    with pytest.raises(ConfigError, match=r"r is dim here.*is alpha here.*always off.*all-linear is the default"):
        ramet.train(project.config, [lora])
