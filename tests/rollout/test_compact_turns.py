"""A turn holds only what it adds to its rollout."""

import pickle
from random import Random

import pytest

from ramet.records import Ids, Turn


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
