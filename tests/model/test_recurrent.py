"""Recurrent and convolution layers on a tree give what the stock model gives on each sequence."""

import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from transformers import Cache
from transformers.models.qwen3_5 import modeling_qwen3_5

from ramet.engines.local.pools import StatePools
from ramet.model.footprint import Footprint
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.model.recurrent import scans, tree
from ramet.model.recurrent.mixers import _HeldState
from ramet.model.recurrent.tree import Kept, TreeMixing
from ramet.records import Sample
from support.engines import engine_for, generate, request
from support.models import HYBRIDS, plain_logprobs, relative_error, shaken, tiny_module
from support.samples import learner_for, plain_gradient, train, turn

CPU = torch.device("cpu")


def hashing(hidden, state):
    """A mixer whose output is a hash of all that it has seen."""
    assert hidden.shape[1] > 1 or hashing.may_step
    seen, outputs = state.get("seen", torch.zeros_like(hidden[:, 0])), []
    for token in hidden.unbind(1):
        seen = (seen * 31 + token) % 1_000_003
        outputs.append(seen)
    return torch.stack(outputs, 1), {"seen": seen}


@pytest.mark.parametrize("seed", range(100))
def test_every_row_continues_its_own_path(seed, monkeypatch):
    random = Random(seed)
    monkeypatch.setitem(tree._LONGEST_PIECE, "cpu", 12)
    count, given = random.randint(1, 60), [random.randrange(1, 99) for _ in range(random.randint(0, 3))]
    roots = range(-max(1, len(given)), 0)
    parents = [row - 1 if random.random() < 0.8 else random.choice([*roots, *range(row)]) for row in range(count)]
    kept, written = random.sample(range(count), random.randint(0, min(4, count)) * (seed % 2)), []
    tokens, expected = [random.randrange(1, 99) for _ in range(count)], {~n: seen for n, seen in enumerate(given)}
    for row, parent in enumerate(parents):
        expected[row] = (expected.get(parent, 0) * 31 + tokens[row]) % 1_000_003

    hashing.may_step = bool(kept)  # The learner must never reach the decoding kernels.
    mixing = TreeMixing(
        np.array(parents),
        CPU,
        (lambda _: {"seen": torch.tensor(given)[:, None]}) if given else None,
        Kept(kept, lambda _, state: written.extend(state["seen"][:, 0].tolist())) if kept else None,
        random.choice([2, 5, math.inf]),
    )
    assert mixing(hashing, torch.tensor(tokens)[:, None])[:, 0].tolist() == [expected[row] for row in range(count)]
    assert written == [expected[row] for row in kept]


def long_samples(random):
    """Forks far enough apart to be given states, and prompts long enough for passes of their own."""

    def tokens(low, high):
        return random.choices(range(4, 200), k=random.randint(low, high))

    system, samples = tokens(35, 45), []
    for prompt in (system + tokens(35, 50), system + tokens(1, 20)):
        opening = tokens(0, 20)
        for _ in range(3):
            first = turn(prompt, random.choice([opening, []]) + tokens(1, 20))
            second = turn([*prompt, *first.token_ids[: random.randint(0, 40)], *tokens(1, 9)], tokens(1, 9))
            samples.append(Sample((first, second)[: random.randint(1, 2)], 0.0, random.gauss(0, 1)))
    return samples


def policy_of(architecture):
    return Policy(Network(shaken(tiny_module(architecture))))


def count_rows(layer):
    rows = []
    layer.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[:2].numel()))
    return rows


def assert_trains_as_plain(policy, architecture, samples, **settings):
    update, (found,) = train(learner_for(policy, **settings), samples)
    assert relative_error(found, plain_gradient(shaken(tiny_module(architecture)), samples)) < 1e-4
    return update.metrics


def assert_samples_as_plain(turns, architecture):
    module = shaken(tiny_module(architecture))
    for each in turns:
        expected = plain_logprobs(module, each.prompt_ids, each.token_ids).tolist()
        assert list(each.logprobs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("budget", [1, 10_000])
@pytest.mark.parametrize("architecture", HYBRIDS)
def test_gradients_flow_through_the_states_at_forks_and_after_prefixes(architecture, budget, recompute):
    samples = long_samples(Random(f"{architecture}{budget}{recompute}"))
    settings = {"micro_batch_tokens": budget, "activation_checkpointing": recompute}
    assert_trains_as_plain(policy_of(architecture), architecture, samples, **settings)


@pytest.mark.parametrize("budget", [1, 10_000])
def test_a_mixer_computes_a_shared_prompt_once(budget):
    policy = policy_of("lfm2")
    rows = count_rows(policy.network.mixers[0].layer.in_proj)
    samples = [Sample((turn(range(100), [10 + n] * 21),), 0.0, n - 1.5) for n in range(4)]
    metrics = assert_trains_as_plain(policy, "lfm2", samples, micro_batch_tokens=budget)
    assert metrics["num_learner_tokens"] == sum(rows) <= 100 + 4 * 21


def test_a_mixer_that_loses_the_gradient_of_its_state_runs_on_each_path(monkeypatch):
    state = _HeldState.state
    monkeypatch.setattr(_HeldState, "state", lambda held: {name: each.detach() for name, each in state(held).items()})
    policy = policy_of("lfm2")
    assert policy.network.runs_trees
    for budget in (1, 10_000):
        assert_trains_as_plain(policy_of("lfm2"), "lfm2", long_samples(Random(0)), micro_batch_tokens=budget)


@pytest.mark.parametrize(("architecture", "step"), [("qwen3.5", "_delta_step"), ("nemotron-h", "_mamba_step")])
def test_siblings_and_later_turns_start_from_saved_states_and_decode_together(architecture, step, monkeypatch):
    faster, steps = getattr(scans, step), []
    monkeypatch.setattr(scans, step, lambda *given, **named: steps.append(len(given[0])) or faster(*given, **named))
    engine, prompts = engine_for(policy_of(architecture)), [[*range(40), group, 9, 9] for group in range(3)]
    steps.clear()
    turns = generate(engine, [request(prompts[seed % 2], 6, seed=seed) for seed in range(6)])
    assert steps[-1] == 6

    def cost_of(prompt):
        before = engine.computed_tokens
        turns.extend(generate(engine, [request(prompt, 1)]))
        return engine.computed_tokens - before

    assert cost_of(prompts[0]) == 1
    assert cost_of(prompts[2]) == 3
    assert cost_of([*prompts[1], *turns[1].token_ids, 7]) == 2
    # Within a reply no state is saved, until a sequence has forked there.
    assert [cost_of([*prompts[1], *turns[1].token_ids[:3], token]) for token in (7, 8)] == [5, 1]
    assert_samples_as_plain(turns, architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", HYBRIDS)
def test_few_states_and_small_passes_change_no_result(architecture):
    random = Random(architecture)
    engine = engine_for(policy_of(architecture), max_batch_sequences=3, max_batch_tokens=25)
    engine._decoder.limits = replace(engine.limits, states=4, cache_tokens=130)
    engine._decoder.clear()
    prompts = [each.prompt_ids for sample in long_samples(random) for each in sample.turns]
    requests = [request(prompt, random.randint(1, 9), seed=seed) for seed, prompt in enumerate(prompts)]
    assert_samples_as_plain(generate(engine, requests), architecture)


def test_faster_scans_that_are_wrong_are_left_out(monkeypatch):
    faster = scans._delta_step
    monkeypatch.setattr(scans, "_delta_step", lambda *given, **named: faster(*given, **named | {"g": named["beta"]}))
    policy = policy_of("qwen3.5")
    assert policy.network.runs_trees
    assert_samples_as_plain(generate(engine_for(policy), [request(range(9), 4)]), "qwen3.5")


def test_a_mixer_that_ignores_its_state_is_kept_off_the_tree(monkeypatch, caplog):
    scan = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def forgetful(*given, **named):
        return scan(*given, **named | {"initial_state": None})

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", forgetful)
    policy = policy_of("qwen3.5")
    assert "do not continue from a saved state" in caplog.text and not policy.network.runs_trees
    assert_samples_as_plain(generate(engine_for(policy), [request(range(9), 4)]), "qwen3.5")


def test_a_layer_of_an_unknown_form_is_batched():
    policy = policy_of("recurrent")
    engine = engine_for(policy)
    rows = count_rows(policy.network.module.get_input_embeddings())
    turns = generate(engine, [request(range(5 + seed % 2), 2 + seed // 2, seed=seed) for seed in range(6)])
    assert not policy.network.runs_trees and rows == [15, 18, 3, 3, 2, 2, 1, 1]
    assert_samples_as_plain(turns, "recurrent")
    rows.clear()
    assert_trains_as_plain(policy, "recurrent", [Sample((each,), 0.0, n - 2.5) for n, each in enumerate(turns)])
    assert len(rows) == 1


@pytest.mark.parametrize(
    ("broken", "words"), [("reorder_cache", "one at a time"), ("get_recurrent_state", "over its whole sequence")]
)
def test_a_cache_that_fails_its_trial_changes_no_result(broken, words, monkeypatch, caplog):
    monkeypatch.setattr(Cache, broken, lambda *_, **__: None)
    turns = generate(engine_for(policy_of("recurrent")), [request([5, 6], 2 + seed, seed=seed) for seed in range(3)])
    assert words in caplog.text
    assert_samples_as_plain(turns, "recurrent")


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_the_memory_plan_counts_what_the_engine_keeps(architecture):
    network = Network(tiny_module(architecture))
    with torch.device("meta"):
        planned = Footprint.of(tiny_module(architecture), torch.float32)
    assert planned.kv_bytes == sum(shape.bytes_per_token for shape in network.attention_shapes())
    states = [tensor for state in network.example_states().values() for tensor in state.values()]
    assert planned.state_bytes == sum(tensor.nbytes for tensor in states) > 0


def test_lining_states_up_loses_none_and_then_moves_nothing():
    random, pools = Random(0), StatePools({"mixer": {"seen": torch.zeros(1, 1)}}, CPU)
    expected = [0.0]
    for number in range(1, 200):
        expected += [0.0] * (len(expected) < 12)
        places = range(len(expected))
        pools.reserve(len(expected), 12)
        pools.write(pools.rows_of(places[-1:]), "mixer", {"seen": torch.tensor([expected[-1:]])})
        targets = random.sample(places[1:], random.randrange(1, len(places)))
        sources = random.choices(places, k=len(targets))
        rows = pools.line_up(np.array(sources), np.array(targets))
        pools.view(rows, "mixer")["seen"] += number
        for target, value in zip(targets, [expected[source] + number for source in sources], strict=True):
            expected[target] = value
        assert pools.read(pools.rows_of(places), "mixer")["seen"].flatten().tolist() == expected

        version = pools.view(rows, "mixer")["seen"]._version
        assert pools.line_up(np.array(targets), np.array(targets)) == rows
        assert pools.view(rows, "mixer")["seen"]._version == version
