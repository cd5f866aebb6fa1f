"""Requests share work, come and go as they please, and never change each other's results."""

import asyncio
import copy
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ramet import ConfigError, RunError
from ramet.engines.local import limits
from ramet.engines.local.pools import Pools
from ramet.engines.local.scheduler import Prefill, Scheduler
from ramet.engines.local.sequence import Sequence
from ramet.engines.local.states import EMPTY
from ramet.model.attention import Segment
from ramet.model.footprint import Footprint
from ramet.model.network import Network
from ramet.model.policy import Policy
from support.engines import engine_for, generate, request
from support.models import VOCABULARY, plain_logprobs, tiny_module, tiny_policy


def random_requests(random, count):
    system = random.choices(range(3), k=6)
    return [
        request(system[: random.randint(1, 6)] + random.choices(range(3), k=random.randint(0, 6)), n % 8 + 1, seed=n)
        for n in range(count)
    ]


def shift_weights(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(1.2)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_each_distinct_token_is_computed_once(architecture):
    engine = engine_for(tiny_policy(architecture))
    prompts = [[*range(30), group, 9, 9] for group in range(3)]
    turns = generate(engine, [request(prompt, 2 + seed, seed=seed % 3) for prompt in prompts for seed in range(6)])
    sequences = [turn.prompt_ids + turn.token_ids for turn in turns]
    assert engine.computed_tokens == len({ids[:end] for ids in sequences for end in range(1, len(ids))})

    before = engine.computed_tokens
    generate(engine, [request([*sequences[-1], 7, 7], 1)])
    assert engine.computed_tokens - before == 3


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_small_cache_and_small_batches_change_no_result(seed, share):
    random = Random(seed)
    policy, requests = tiny_policy(share=share), random_requests(random, 12)
    alone = [generate(engine_for(policy), [each])[0] for each in requests]
    engine = engine_for(
        policy,
        context_length=20,
        kv_cache_gib=random.randint(20, 30) * engine_for(policy).bytes_per_token / 2**30,
        max_batch_tokens=random.choice([1, 4, 100]),
        max_batch_sequences=random.choice([2, 100]),
    )
    for together, expected in zip(generate(engine, requests), alone, strict=True):
        assert together.token_ids == expected.token_ids
        assert together.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def runs_of(plan, table):
    """What a pass attends to. A decoding pass is read as the device reads it, through the slot table."""
    if isinstance(plan, Prefill):
        return plan.runs
    for table_row, path in plan.new_paths:
        table[table_row, : len(path)] = path
    table_rows, depths, slots = plan.new_entries
    table[table_rows, depths] = slots
    paths = [table[row, :length] for row, length in zip(plan.table_rows, plan.lengths, strict=True)]
    assert [path[-1] for path in paths] == plan.slots.tolist() and plan.shared[0] == 0
    for before, path, shared in zip(paths, paths[1:], plan.shared[1:], strict=False):
        assert shared < len(path) and before[:shared].tolist() == path[:shared].tolist()
    return [Segment(path, 1) for path in paths]


def planned_ahead(scheduler, sequences, drawn):
    """With the tokens that the device would put in."""
    plan = scheduler.plan_ahead(sequences, {sequence: place for place, sequence in enumerate(drawn)})
    tokens = list(drawn.values())
    scheduler.settle(tokens)
    return plan and replace(plan, token_ids=np.array(tokens)[plan.token_ids])


def move_states(plan, states):
    """A recurrent state is here the tokens that it has seen. Returns each row's."""
    if isinstance(plan, Prefill):
        rows = []
        for parent, token in zip(plan.parents, plan.token_ids, strict=True):
            rows.append((*(rows[parent] if parent >= 0 else states[plan.sources[~parent]]), token))
        written = {place: rows[row] for place, row in plan.targets.items()}
    else:
        rows = [(*states[source], token) for source, token in zip(plan.states[0], plan.token_ids, strict=True)]
        written = dict(zip(plan.states[1], rows, strict=True))
        assert len(written) == len(rows)
    assert EMPTY not in written
    states.update(written)
    return rows


@pytest.mark.parametrize("seed", range(450))
def test_the_scheduler_keeps_every_path_intact_within_its_bounds(seed):
    random = Random(seed)
    capacity, max_tokens = random.randint(20, 50), random.choice([1, 3, 10, 100])
    max_states, states = (seed % 3 > 0) * (min(10, max_tokens) + random.choice([1, 2, 30])), {EMPTY: ()}
    scheduler = Scheduler(capacity, max_tokens, 10, max_states)
    arriving = list(map(Sequence, random_requests(random, 10)))
    running, table, contents = [], np.full((10, 20), -1), {}  # What each slot's keys were computed from.
    ahead = None
    for _ in range(1000):
        running += [arriving.pop() for _ in range(random.randint(not running, 3)) if arriving]
        if not running:
            assert scheduler.cache.available == capacity
            return
        plan = ahead or scheduler.plan(running[:max_tokens])
        runs = runs_of(plan, table)
        slots = [run.path[depth] for run in runs for depth in run.depths]
        assert 0 < len(plan.token_ids) == len(slots) == len(set(slots)) <= max_tokens
        tokens = iter(plan.token_ids)
        for run in runs:
            for depth in run.depths:
                contents[run.path[depth]] = (*(contents[run.path[depth - 1]] if depth else ()), next(tokens))
        for run in runs:
            whole = contents[run.path[-1]]
            assert [contents[slot] for slot in run.path] == [whole[: n + 1] for n in range(len(whole))]
        assert max(contents) < capacity
        if max_states:
            assert move_states(plan, states) == [contents[slot] for slot in slots] and max(states) <= max_states

        drawn = {sequence: random.randrange(2) for sequence in plan.ready}
        ahead = planned_ahead(scheduler, running[:max_tokens], drawn) if seed % 2 else None
        for sequence, row in plan.ready.items():
            if sequence in running:
                assert contents[slots[row]] == tuple(sequence.tokens)
                sequence.append(drawn[sequence], 0.0, 0)
        for sequence in [each for each in running if len(each.tokens) == each.max_length or random.random() < 0.02]:
            running.remove(sequence)
            scheduler.release(sequence)
    pytest.fail("the sequences never finished")


def test_a_late_short_request_overtakes_a_long_one_which_can_be_cancelled():
    engine = engine_for(tiny_policy())

    async def run():
        long = asyncio.create_task(engine.generate(request([5], 250)))
        while not engine.computed_tokens:
            await asyncio.sleep(0)
        await engine.generate(request([6], 2))
        assert not long.done()
        long.cancel()
        await engine.generate(request([7], 30))

    asyncio.run(run())
    assert engine.computed_tokens < 55


@pytest.mark.parametrize("share", [True, False])
def test_nothing_cached_outlives_a_weight_update(share):
    """Failure mode 22."""
    policy, updated = tiny_policy(share=share), tiny_module()
    engine = engine_for(policy)
    shift_weights(updated)

    async def run():
        spanning = asyncio.create_task(engine.generate(request(range(20), 40)))
        await engine.generate(request(range(20), 3, seed=1))
        async with engine.updating(7):
            shift_weights(policy.network.module)
        return await engine.generate(request(range(20), 5, seed=2)), await spanning

    fresh, spanning = asyncio.run(run())
    assert list(fresh.versions) == [7] * 5
    assert fresh.logprobs == pytest.approx(plain_logprobs(updated, range(20), fresh.token_ids).tolist(), abs=1e-4)
    old = spanning.versions.count(0)
    assert 0 < old < 40 and list(spanning.versions[old:]) == [7] * (40 - old)
    before, after = (plain_logprobs(each, range(20), spanning.token_ids).tolist() for each in (tiny_module(), updated))
    assert spanning.logprobs == pytest.approx(before[:old] + after[old:], abs=1e-4)


def test_broken_weights_fail_the_requests():
    policy = tiny_policy()
    engine = engine_for(policy)
    policy.network.module.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(RunError, match="not a number"):
        generate(engine, [request([5]), request([6])])


def test_a_cache_too_small_for_one_sequence_is_refused():
    with pytest.raises(ConfigError, match=r"kv_cache_gib.*one sequence may have 256"):
        engine_for(tiny_policy(), kv_cache_gib=1e-5)


def test_a_sequence_longer_than_the_default_cache_gets_its_room(monkeypatch):
    policy, requests = tiny_policy(), [request(range(30), 40), request(range(5, 50), 9)]
    expected = generate(engine_for(policy), requests)
    monkeypatch.setattr(limits, "_CPU_CACHE_GIB", 1e-6)
    engine = engine_for(policy)
    assert engine.limits.cache_tokens < 30
    assert [turn.token_ids for turn in generate(engine, requests)] == [turn.token_ids for turn in expected]


def test_episodes_in_lockstep_that_overflow_the_cache_keep_most_of_their_histories():
    policy = tiny_policy()
    engine = engine_for(policy, context_length=100, kv_cache_gib=500 * engine_for(policy).bytes_per_token / 2**30)
    histories = [(episode,) * 60 for episode in range(10)]
    for _ in range(3):
        before = engine.computed_tokens
        turns = generate(engine, [request(history, 2) for history in histories])
        histories = [turn.prompt_ids + turn.token_ids for turn in turns]
    assert 630 - 500 <= engine.computed_tokens - before < 250


def exhaust(device):
    torch.empty(1 << 60, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("shortage", ["prefill", "decoding", "cache"])
def test_running_out_of_memory_lowers_the_limits_and_loses_nothing(shortage, device, monkeypatch, caplog):
    policy, grow = tiny_policy(device=device), Pools._grow
    requests = [request([seed // 3] * 40, 12, seed=seed) for seed in range(12)]
    expected = generate(engine_for(policy), requests)
    engine = engine_for(policy)

    def watch(_, inputs):
        rows = inputs[0].numel()
        if (shortage == "prefill" and rows > 100) or (shortage == "decoding" and 4 < rows <= 12):
            exhaust(device)

    policy.network.module.get_input_embeddings().register_forward_pre_hook(watch)
    if shortage == "cache":
        monkeypatch.setattr(Pools, "_grow", lambda pools: exhaust(device) if pools.size > 120 else grow(pools))
    for found, turn in zip(generate(engine, requests), expected, strict=True):
        assert found.token_ids == turn.token_ids and found.logprobs == pytest.approx(turn.logprobs, abs=1e-4)
    assert "Sampling ran out of memory" in caplog.text
    assert engine.limits.cache_tokens <= 120 if shortage == "cache" else engine.limits.sequences < 12


def test_a_shortage_in_one_long_prompt_leaves_room_for_a_batch():
    policy = tiny_policy()
    engine = engine_for(policy, max_batch_sequences=64, max_batch_tokens=200)
    embeddings = policy.network.module.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: exhaust("cpu") if inputs[0].numel() > 100 else None)
    generate(engine, [request([5] * 150, 2)])
    assert (engine.limits.sequences, engine.limits.batch_tokens) == (32, 100)


def test_a_model_whose_layers_differ_in_width_is_sized_by_each_of_them():
    widths = {"head_dim": 8, "global_head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": VOCABULARY, "hidden_size_per_layer_input": 0}
    kinds = ["sliding_attention", "full_attention"]
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=2, layer_types=kinds, **widths, **sizes)
    module = AutoModelForCausalLM.from_config(config).eval()
    assert Footprint.of(module, torch.float32).kv_bytes == 2 * 2 * (8 + 16) * 4
    expected = copy.deepcopy(module)
    (turn,) = generate(engine_for(Policy(Network(module), torch.float32)), [request([5, 6, 7], 4)])
    assert turn.logprobs == pytest.approx(plain_logprobs(expected, turn.prompt_ids, turn.token_ids).tolist(), abs=1e-4)


def test_a_single_sequence_that_does_not_fit_ends_the_run_in_words():
    policy = tiny_policy()
    engine = engine_for(policy)
    policy.network.module.register_forward_pre_hook(lambda *_: exhaust("cpu"))
    with pytest.raises(RunError, match=r"out of memory on a single sequence.*max_total_sequence_length"):
        generate(engine, [request([5]), request([6])])
