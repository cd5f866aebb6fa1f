"""The worked examples of shaping, from Gym's form of a rollout to its reward."""

import pytest

from ramet.chat import responses
from ramet.chat.messages import messages_of
from ramet.config.load import read_config
from ramet.data.rows import prompt_of
from ramet.errors import ConfigError
from ramet.records import Completion, PromptGroupRecord, Reply, Score, Task, Turn
from ramet.rewards.shaping.pipeline import Shaper
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.rewards.shaping.turns import has_invalid_call, has_stray_tag
from ramet.rollout.metrics import summarize
from support.models import tiny_tokenizer
from support.shaping import rollout
from support.vectors import cases

pytestmark = pytest.mark.vectors

RATES = {
    "duplicated_reasoning": "reasoning_equal_to_final_answer_rate",
    **{name: f"{name}_rate" for name in ("empty_final_answer", "unwanted_token", "malformed_think_tag")},
}


class TagTokenizer:
    """Has the vectors' think tags at the ids that they use, and spells a tag itself in pieces."""

    encode = staticmethod(tiny_tokenizer().encode)

    def decode(self, ids):
        return "".join({90: "<think>", 91: "</think>"}.get(id_, chr(id_ % 1000)) for id_ in ids)


def shaped(settings, groups):
    """Each group is a row and its completions."""
    config, problems = read_config(
        {"policy": {"model_name": "m"}, "env": {"main": {"type": "mcqa"}}, "shaping": settings}, (), "rescore"
    )
    if problems:
        raise ConfigError(*problems)
    shaper = Shaper(config.shaping, TagTokenizer())
    tasks = [(Task("", "main", prompt_of(row), row), group) for row, group in groups]
    records = [PromptGroupRecord(task, shaper.shape(task, group)) for task, group in tasks]
    return [each.reward for record in records for each in record.shaped], summarize(records)


def effort(given):
    groups = [
        (
            {"responses_create_params": {"input": each["input"]}},
            [rollout(each["reward"], *each["assistant_turn_tokens"])],
        )
        for each in given["samples"]
    ]
    rewards, metrics = shaped({"effort_levels": given["config"]}, groups)
    return {"rewards": rewards, "metrics": {k: v for k, v in metrics.items() if k.endswith(("_low", "_high"))}}


def zeroing(given):
    def completion(sample):
        messages = responses.output_messages(sample)
        said = [each for each in messages if each["role"] == "assistant"] or [{"role": "assistant", "content": ""}]
        if any(turn.get("has_malformed_thinking") for turn in sample["turns"]):
            said[-1]["content"] += "</think>"
        spelt = [1000 + ord(c) for item in sample["output"] for c in item.get("generation_str", "")]
        replies, seen = [], ()
        for number in range(max(len(said), len(sample["turns"]))):
            turn = sample["turns"][min(number, len(sample["turns"]) - 1)]
            prompt, sampled = (*seen, *turn["new_prompt_ids"]), tuple(spelt or turn["generated_ids"])
            replies.append(Reply(said[min(number, len(said) - 1)], Turn(prompt, sampled, (), (), "end_token")))
            seen = prompt + sampled
        return Completion(messages or tuple(said), tuple(replies), Score(sample["reward"]))

    group = list(map(completion, given["samples"]))
    try:
        rewards, metrics = shaped({"reward_penalties": given["config"]}, [({"prompt": "Question"}, group)])
    except ConfigError:
        return {"error": "invalid_config"}
    return {"rewards": rewards, "counts": {name: metrics.get(rate, 0) * len(group) for name, rate in RATES.items()}}


def flags(given):
    defaults = ShapingSettings()
    messages = [messages_of([item], "item")[0] for item in given["items"]]
    return {
        "flags": [
            {
                "is_invalid_tool_call": has_invalid_call(message, defaults.invalid_tool_call_patterns),
                "has_malformed_thinking": has_stray_tag(message, defaults.thinking_tags),
            }
            for message in messages
        ]
    }


def scale_and_shape(given):
    count = len(given["rewards"])
    parts = zip(
        given["rewards"], given.get("lengths", [1] * count), given.get("truncated", [False] * count), strict=True
    )
    group = [rollout(reward, length, truncated=truncated) for reward, length, truncated in parts]
    settings = {key: given[key] for key in ("reward_scaling", "reward_shaping") if key in given}
    return {"rewards": shaped(settings, [({"prompt": "Question"}, group)])[0]}


def group_length(given):
    parts = zip(given["rewards"], given["reasoning_lengths"], given["answer_lengths"], strict=True)
    group = [rollout(reward, 1, reasoning="r" * thought, answer="a" * answer) for reward, thought, answer in parts]
    row = {"prompt": "Question"} | {key: value for key, value in given.items() if key.startswith("profile")}
    settings = {"length_penalty": {"default": given["params"] | {"length_type": "tokens"}}}
    return {"rewards": shaped(settings, [(row, group)])[0]}


def check(found, expected):
    assert expected, "a new quirk needs its better behaviour"
    for key, value in expected.items():
        assert found[key] == (value if key in ("flags", "error") else pytest.approx(value, abs=1e-6))


@cases("effort.json")
def test_effort(given, expected):
    check(effort(given), expected)


@cases(
    "effort.json",
    quirks=True,
    better={
        "quirk_only_final_turn_measured": {"rewards": [1 + 0.5 * (1 - 10.1)]},
        "quirk_negative_reward_worsened_by_brevity": {"rewards": [-1, -1]},
        "quirk_content_parts_never_match": {"rewards": [1.45]},
    },
)
def test_effort_does_better(given, expected):
    check(effort(given), expected)


OPERATIONS = {operation.__name__: operation for operation in (zeroing, flags, scale_and_shape, group_length)}


@cases("penalties.json")
def test_penalties(given, expected):
    check(OPERATIONS[given["op"]](given), expected)


@cases(
    "penalties.json",
    quirks=True,
    better={
        "quirk_zeroing_lifts_negative_reward": {"rewards": [-2, -2]},
        "quirk_dapo_uncapped_past_maximum": {"rewards": [0.5]},
    },
)
def test_penalties_do_better(given, expected):
    check(OPERATIONS[given["op"]](given), expected)
