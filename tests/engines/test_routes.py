"""Engines give the experts that each token of a turn went through."""

import asyncio
import base64
import io
import pickle
from random import Random

import numpy as np
import pytest

from ramet import RunError
from ramet.engines.vllm.routes import routes_in
from ramet.model.routing import Experts
from support.engines import engine_for, generate, request
from support.routing import inputs_of, replaying_policy, routes_of, stock_routes, tiny_mixture

TIGHT = {"kv_cache_gib": 50 * 384 / 2**30, "context_length": 48}


def families(random):
    system = random.choices(range(4, 200), k=12)
    prompts = [system + random.choices(range(4, 200), k=length) for length in (9, 0, 14)]
    return [request(prompts[seed % 3], 3 + 2 * seed, seed=seed) for seed in range(6)]


def assert_as_stock(turns, module):
    for turn in turns:
        (span,) = turn.routes
        assert span.experts.dtype == np.uint8
        assert np.array_equal(np.sort(span.experts), stock_routes(module, turn)[span.start :])


@pytest.mark.parametrize(
    ("family", "share", "settings"),
    [
        ("qwen3-moe", True, {"max_batch_tokens": 7, "max_batch_sequences": 4}),
        pytest.param("qwen3-moe", True, {}, marks=pytest.mark.slow),
        pytest.param("qwen3-moe", False, TIGHT, marks=pytest.mark.slow),
        pytest.param("nemotron-h", True, {"max_batch_tokens": 7, "max_batch_sequences": 4}, marks=pytest.mark.slow),
    ],
    ids=["in pieces", "at once", "unshared", "hybrid"],
)
def test_a_turn_has_the_routes_of_its_prompt_too_even_if_that_was_cached(family, share, settings):
    engine = engine_for(replaying_policy(tiny_mixture(family), share=share), **settings)
    first = generate(engine, families(Random(0)))
    later = [request((*inputs_of(turn), 9, 10), 2, routes_from=5 * n) for n, turn in enumerate(first[:3])]
    second = generate(engine, later)
    assert [turn.routes[0].start for turn in second] == [0, 5, 10]
    assert_as_stock(first + second, tiny_mixture(family))


@pytest.mark.slow
def test_a_preempted_sequence_has_each_route_once():
    roomy, tight = (engine_for(replaying_policy(tiny_mixture()), **settings) for settings in ({}, TIGHT))
    generate(roomy, families(Random(1)))
    assert_as_stock(generate(tight, families(Random(1))), tiny_mixture())
    assert tight.computed_tokens > roomy.computed_tokens


@pytest.mark.slow
@pytest.mark.parametrize("share", [True, False])
def test_across_an_update_a_token_keeps_the_routes_under_which_the_next_was_drawn(share):
    policy, old, new = replaying_policy(tiny_mixture(), share=share), tiny_mixture(), tiny_mixture()
    new.model.layers[0].mlp.gate.weight.data.neg_()
    engine = engine_for(policy)

    async def run():
        long = asyncio.create_task(engine.generate(request(range(5, 15), 12)))
        await engine.generate(request([5, 6], 4))
        await engine.load(1, new.state_dict())
        return await long

    turn = asyncio.run(run())
    first_new = turn.num_prompt - 1 + turn.versions.index(1)
    assert turn.versions[0] == 0
    expected = [*stock_routes(old, turn)[:first_new], *stock_routes(new, turn)[first_new:]]
    assert np.array_equal(np.sort(routes_of(turn)), expected)


def test_more_experts_than_a_byte_counts():
    sizes = {"num_experts": 300, "num_local_experts": 300, "moe_intermediate_size": 4, "num_hidden_layers": 1}
    module = tiny_mixture(**sizes)
    (turn,) = generate(engine_for(replaying_policy(tiny_mixture(**sizes))), [request(range(5, 25), 1)])
    assert routes_of(turn).max() > 255 and np.array_equal(np.sort(routes_of(turn)), stock_routes(module, turn))


def as_vllm_sends(routes):
    file = io.BytesIO()
    np.save(file, routes)
    return base64.b64encode(file.getvalue()).decode()


ROUTES = np.tile(np.uint8([[3, 1], [0, 0], [2, 7]]), (4, 1, 1))


def read(sent):
    return routes_in({"routed_experts": sent}, request([5, 6, 7], routes_from=1), 3, Experts((0, 2), 8), "the server")


def test_vllms_rows_for_dense_layers_are_left_out():
    span = read(as_vllm_sends(ROUTES))
    assert span.start == 1 and span.experts.tolist() == [[[3, 1], [2, 7]]] * 4


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (None, "no routed experts. Start it with --enable-return-routed-experts"),
        (base64.b64encode(pickle.dumps([1])).decode(), "cannot be read"),
        (as_vllm_sends(ROUTES[:3]), r"shape \[3, 3, 2\], for 4 tokens"),
        (as_vllm_sends(ROUTES[:, :2]), "experts up to layer 2"),
        (as_vllm_sends(ROUTES + 1), "not among the model's 8"),
        (as_vllm_sends(0 * ROUTES), "does not record this model's routes"),
    ],
    ids=["none", "no array", "tokens", "layers", "ids", "zeros"],
)
def test_routes_from_vllm_that_do_not_fit_stop_the_run(sent, words):
    with pytest.raises(RunError, match=f"the server gave .*{words}"):
        read(sent)
