"""A turn holds only what it adds to its rollout."""

import asyncio
import gc
import pickle
import tracemalloc
from contextlib import closing
from copy import deepcopy
from random import Random

import numpy as np
import pytest

import ramet
from ramet.ids import Ids
from ramet.learner.tree import cut, pack, shared_prefixes
from ramet.records import Sample, Sampling, Turn
from ramet.runs.saved_rollouts import completion_of, rollout_lines
from support.models import tiny_tokenizer
from support.rollouts import manager_for, task


class Dialogue(ramet.Environment):
    """It copies its messages for each turn, as the code host and agents do. With `rewrite`, each turn branches."""

    def __init__(self, turns, rewrite=False):
        self.turns, self.rewrite = turns, rewrite

    async def rollout(self, episode):
        for number in range(self.turns):
            await episode.generate()
            episode.messages = pickle.loads(pickle.dumps(episode.messages))
            if self.rewrite:
                episode.messages[-1]["content"] = "(left out)"
            episode.messages.append({"role": "user", "content": f"{number:03} " + "more " * 12})

    def score(self, episode):
        return 1.0


class Babbler:
    """Its replies have one length, and it keeps no requests."""

    def __init__(self, length):
        self.ids = tiny_tokenizer().encode("a" * length, add_special_tokens=False)

    async def generate(self, request):
        logprobs = [-1 / (2 + place) for place in range(len(self.ids))]
        return Turn(request.prompt_ids, self.ids, logprobs, [0] * len(self.ids), "length")


def manager_of(environment, reply_length, tokenizer=None):
    engine = Babbler(reply_length)
    return manager_for(environment, engine, tokenizer=tokenizer, context=10**5, max_turns=environment.turns)


def played(manager):
    """`asyncio.run` would make a `repr` of its result, with each turn's whole prompt."""
    with closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(manager.run(task(), 1, Sampling()))


def traced(work):
    """Its result, the bytes that this holds, and the most that were held at once."""
    tracemalloc.start()
    try:
        result = work()
        gc.collect()
        return result, *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def random_prompts(random, count):
    """Each continues, cuts short, repeats or replaces any of the earlier ones."""
    prompts = [()]
    for _ in range(count):
        earlier = random.choice([prompts[-1], random.choice(prompts)])
        kept = random.choice([len(earlier), random.randint(0, len(earlier))])
        prompts.append((*earlier[:kept], *random.choices(range(3), k=random.randint(0, 6))))
    return prompts[1:]


@pytest.mark.parametrize("seed", range(20))
def test_ids_that_share_a_tree_read_as_their_tuples(seed):
    random = Random(seed)
    prompts = random_prompts(random, 30)
    stored = [Ids(prompts[0])]
    for prompt in prompts[1:]:
        stored.append(Ids(prompt).stored_with(random.choice(stored)))

    for ids, prompt in zip(pickle.loads(pickle.dumps(stored)), prompts, strict=True):
        cut, other = random.randint(0, len(prompt)), random.randrange(len(prompts))
        assert ids == prompt and hash(ids) == hash(prompt) and ids != (*prompt, 0)
        assert tuple(ids[place] for place in range(-len(prompt), len(prompt))) == prompt * 2
        assert tuple(ids.toarray(cut)) == ids[cut:] == prompt[cut:]
        assert ids[:cut] + stored[other] == prompt[:cut] + prompts[other]
        shared = max(length for length in range(len(prompt) + 1) if prompt[:length] == prompts[other][:length])
        assert ids.common_length(stored[other]) == shared
        with pytest.raises(IndexError):
            ids[len(prompt)]


@pytest.mark.parametrize("dropped", [0, 5], ids=["extended", "branching at every turn"])
def test_a_pickle_holds_each_token_once_and_does_not_recurse(dropped):
    turns, context = [], Ids()
    for number in range(1100):
        turn = Turn(context + [number] * 20, [1] * 10, [-0.1] * 10, [0] * 10, "end_token")
        turns.append(turn.after(turns[-1] if turns else None))
        context = turn.prompt_ids + turn.token_ids[: 10 - dropped]

    data = pickle.dumps(turns[::-1])
    assert len(data) < 600 * len(turns)
    assert pickle.loads(data)[0] == turns[-1]


def test_512_rollouts_of_32000_tokens_would_take_under_a_gigabyte():
    manager = manager_of(Dialogue(28), reply_length=1075)
    record, held, peak = traced(lambda: played(manager))
    sample = Sample(record.completions[0].turns, 1.0)
    assert sample.turns[-1].num_prompt + sample.turns[-1].num_sampled > 32_000

    _, measured, _ = traced(lambda: Sample(sample.turns, 1.0, prev_logprobs=tuple(sample.logprobs)))
    assert 512 * (held + measured) < 0.52e9 and 512 * peak < 0.75e9
    assert 512 * len(pickle.dumps(sample)) < 0.35e9


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", [False, True], ids=["extended", "branching at every turn"])
def test_ten_times_the_turns_take_ten_times_the_bytes_and_the_text(rewrite, monkeypatch):
    def cost(turns):
        tokenizer = tiny_tokenizer()
        manager = manager_of(Dialogue(turns, rewrite), reply_length=30, tokenizer=tokenizer)
        counts = dict.fromkeys(["apply_chat_template", "encode"], 0)
        for name in counts:
            monkeypatch.setattr(tokenizer, name, counting(getattr(tokenizer, name), counts, name))

        record, counts["held"], counts["playing"] = traced(lambda: played(manager))
        samples = [Sample(record.completions[0].turns, 1.0)]
        counts["pickled"] = len(pickle.dumps(record))
        counts["cutting"] = traced(lambda: (cut(samples, 100, share=True), shared_prefixes([samples] * 2)))[2]
        line, _, counts["saving"] = traced(lambda: next(rollout_lines(record, lambda _: {})))
        counts["reading"] = traced(lambda: completion_of(line))[2]
        if not rewrite:  # Each branch lists the keys that it attends to.
            counts["packing"] = traced(lambda: pack(samples, share=True))[2]
        return counts

    def counting(function, counts, name):
        def counted(given, *arguments, **options):
            counts[name] += len(given)
            return function(given, *arguments, **options)

        return counted

    few, many = cost(32), cost(320)
    assert {name: many[name] / few[name] for name in few if many[name] > 11 * few[name]} == {}


def test_each_turns_messages_are_given_back_as_they_were_asked():
    asked = []

    class Editor(Dialogue):
        async def rollout(self, episode):
            random = Random(0)
            for _ in range(self.turns):
                asked.append(tuple(deepcopy(episode.messages)))
                await episode.generate()
                random.choice([{"content": ""}, random.choice(episode.messages)])["content"] += "!"
                episode.messages.append({"role": "user", "content": "More"})

    (completion,) = played(manager_of(Editor(8), reply_length=3)).completions
    assert [prompt.messages for prompt in completion.prompts] == asked


def test_a_message_may_hold_what_cannot_be_compared():
    class Annotating(Dialogue):
        async def rollout(self, episode):
            episode.messages[0]["board"] = np.zeros(9)
            await super().rollout(episode)

    (completion,) = played(manager_of(Annotating(3), reply_length=3)).completions
    assert (completion.error, len(completion.turns), completion.branches) == (None, 3, 0)


@pytest.mark.parametrize("logprobs", [[-0.5, -0.25], [-0.5, -0.1], [-1e-60]])
def test_log_probabilities_keep_every_bit(logprobs):
    assert list(Turn([1], [2] * len(logprobs), logprobs, [], "length").logprobs) == logprobs
