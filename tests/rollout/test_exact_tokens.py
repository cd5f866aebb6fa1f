"""Sampled ids are kept, and each is trained once, in the context that it was sampled in."""

import json
from dataclasses import replace
from random import Random

import pytest

import ramet
from ramet.learner.tree import pack
from ramet.records import Sample
from ramet.runs.saved_rollouts import completion_of, rollout_lines
from support.engines import ScriptedEngine
from support.models import END_OF_TURN, TEMPLATE, TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import manager_for, play, run, tool_call

STRIPPING_TEMPLATE = TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")


class Talk(ramet.Environment):
    """`edit(messages)` runs after each reply."""

    def __init__(self, turns, edit=lambda messages: messages.append({"role": "user", "content": "More"})):
        self.turns, self.edit = turns, edit

    async def rollout(self, episode):
        for _ in range(self.turns):
            await episode.generate()
            self.edit(episode.messages)

    def score(self, episode):
        return 1.0


def trained(completion, tokenizer):
    """Each trained token as (context, token), read from the learner's tree."""
    tree = pack([Sample(completion.turns, 1.0, 1.0)], share=True)
    paths = [run.path[: depth + 1] for run in tree.runs for depth in run.depths]
    pairs = zip(tree.predictors, tree.targets.tolist(), strict=True)
    return [
        (tokenizer.decode(tree.token_ids[paths[node]].tolist()), tokenizer.decode([token])) for node, token in pairs
    ]


def test_a_word_sampled_in_two_tokens_stays_in_two():
    """Failure mode 1."""
    tokenizer = tiny_tokenizer(merges=[("h", "i")])
    spelled = tokenizer.convert_tokens_to_ids(["h", "i"])
    assert len(tokenizer.encode("hi", add_special_tokens=False)) == 1
    first, second = play(Talk(2), spelled, tokenizer=tokenizer).turns
    assert first.token_ids == (*spelled, END_OF_TURN)
    new = tokenizer.encode("<turn>u:More<end><turn>a:", add_special_tokens=False)
    assert second.prompt_ids == (*first.prompt_ids, *first.token_ids, *new)


def test_a_turn_that_was_cut_off_is_closed_by_the_template():
    _, second = play(Talk(2), "abcdef", max_new_tokens=3).turns
    assert tiny_tokenizer().decode(second.prompt_ids).endswith("<turn>a:abc<end><turn>u:More<end><turn>a:")


@pytest.mark.parametrize(
    ("template", "branches"), [(TOOL_TEMPLATE, 1), (STRIPPING_TEMPLATE, 1), (TEMPLATE, 0)], ids=["qwen", "r1", "keeps"]
)
def test_a_template_that_drops_reasoning_branches(template, branches):
    """Failure mode 2."""
    completion, tokenizer = play(Talk(2), "<think>Hm</think>A", "B", template=template), tiny_tokenizer()
    opening = "<s><turn>u:Hello<end><turn>a:"
    second = f"{opening}{'' if branches else '<think>Hm</think>'}A<end><turn>u:More<end><turn>a:"
    expected = [(opening + "<think>Hm</think>A"[:n], token) for n, token in enumerate([*"<think>Hm</think>A", "<end>"])]
    found = [(context.replace("a:\n\nA", "a:A"), token) for context, token in trained(completion, tokenizer)]
    assert found == [*expected, (second, "B"), (second + "B", "<end>")]
    assert completion.branches == branches


def test_a_summarised_history_branches_and_keeps_what_still_stands():
    """Failure mode 2."""
    tokenizer = tiny_tokenizer(merges=[("h", "i")])

    def summarise(messages):
        messages[3:] = [{"role": "assistant", "content": "In short"}] if len(messages) > 3 else []
        messages.append({"role": "user", "content": "More"})

    completion = play(Talk(3, summarise), tokenizer.convert_tokens_to_ids(["h", "i"]), tokenizer=tokenizer)
    first, _, third = completion.turns
    assert completion.branches == 1 and third.kept_from(first) == len(first.prompt_ids + first.token_ids)
    assert "a:In short<end>" in tokenizer.decode(third.prompt_ids)


def test_what_the_environment_says_as_the_assistant_is_not_trained():
    """Failure mode 3."""

    def interject(messages):
        messages += [{"role": "tool", "content": "42"}, {"role": "assistant", "content": "Turn limit near."}]

    completion = play(Talk(2, interject), "A", "B")
    assert [token for _, token in trained(completion, tiny_tokenizer())] == ["A", "<end>", "B", "<end>"]
    assert completion.answer == "B" and completion.branches == 0


@pytest.mark.parametrize("seed", range(30))
def test_any_editing_gives_the_templates_text_and_saves_without_loss(seed):
    random, expected = Random(seed), []
    tokenizer = tiny_tokenizer(merges=[("a", "b"), ("b", "a")])

    def edit(messages):
        if random.random() < 0.3:
            random.choice(messages)["content"] += "!"
        if random.random() < 0.2:
            del messages[random.randint(1, len(messages)) :]
        messages.append({"role": "user", "content": random.choice(["", "ab", "b"])})
        expected.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def sampled(*_):
        return tokenizer.convert_tokens_to_ids(random.choices(["a", "b", "ab"], k=random.randint(0, 5)))

    manager = manager_for(Talk(6, edit), ScriptedEngine(sampled, tokenizer), tokenizer=tokenizer, max_new_tokens=4)
    record = run(manager, count=1)
    (completion,) = record.completions
    assert [tokenizer.decode(turn.prompt_ids) for turn in completion.turns[1:]] == expected[:-1]
    assert completion_of(json.loads(json.dumps(next(rollout_lines(record, lambda _: {}))))) == replace(
        completion, shaped=None
    )


def test_cost_grows_linearly_with_turns(monkeypatch):
    def echo(text: str) -> str:
        """Say it back."""
        return text

    def cost(turns):
        tokenizer, encoded = tiny_tokenizer(TOOL_TEMPLATE), []
        encode = tokenizer.encode
        monkeypatch.setattr(
            tokenizer, "encode", lambda text, **options: encoded.append(text) or encode(text, **options)
        )
        environment = Talk(0)
        environment.tools, environment.rollout = [echo], lambda episode: ramet.Environment.rollout(environment, episode)
        engine = ScriptedEngine(lambda _, call: tool_call("echo", text=f"hello {call:02}"))
        record = run(manager_for(environment, engine, tokenizer=tokenizer, context=10**5, max_turns=turns), count=1)
        nodes = pack([Sample(record.completions[0].turns, 1.0)], share=True).token_ids
        return len("".join(encoded)), len(nodes), len(json.dumps(next(rollout_lines(record, lambda _: {}))))

    growth = [large / small for small, large in zip(cost(10), cost(40), strict=True)]
    assert min(growth) > 2 and max(growth) < 4.2
