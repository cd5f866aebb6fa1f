"""The learner uses the sampler's experts, with the router's own weights for them."""

import asyncio
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

from ramet import ConfigError
from ramet.learner.frozen import FrozenModel
from ramet.learner.routes import unify_routes
from ramet.model.lora import new_adapter
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.model.settings import LoraSettings
from ramet.records import RouteSpan
from support.engines import engine_for, generate, request
from support.models import VOCABULARY, gradient, plain_logprobs, relative_error, tiny_module
from support.routing import (
    MIXTURES,
    forced_gradient,
    forced_logprobs,
    inputs_of,
    replaying_policy,
    routers_in,
    routes_of,
    tiny_mixture,
    with_random_routes,
)
from support.samples import learner_for, plain_gradient, random_samples, sample, train

FAMILIES = [pytest.param(name, marks=[] if name == "qwen3-moe" else pytest.mark.slow) for name in MIXTURES]


def under_long_prompts(random):
    """Their shared prefixes are nested."""
    system = random.choices(range(VOCABULARY), k=34)
    prompts = [system + random.choices(range(VOCABULARY), k=35) for _ in range(2)]
    return [sample(prompt, random.choices(range(VOCABULARY), k=4), random.gauss(0, 1)) for prompt in prompts * 2]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_that_of_plain_passes_through_the_given_experts(family):
    policy, module = replaying_policy(tiny_mixture(family)), tiny_mixture(family)
    samples = with_random_routes(random_samples(Random(1))[:4], policy.network.routers)
    _, (found,) = train(learner_for(policy), samples)
    assert relative_error(found, forced_gradient(module, samples, family)) < 1e-4
    assert all(gradient(router.parameters()).norm() > 1e-3 * found.norm() for router in routers_in(module))


@pytest.mark.parametrize("family", FAMILIES)
def test_with_the_routes_that_it_would_choose_anyway_the_gradient_is_the_plain_one(family):
    policy = replaying_policy(tiny_mixture(family))
    turns = generate(engine_for(policy), [request(range(5, 12), 4, seed=seed) for seed in range(3)])
    samples = [replace(sample([0], [0], advantage=n - 0.7), turns=(turn,)) for n, turn in enumerate(turns)]
    update, (found,) = train(learner_for(policy), samples)
    assert all(turn.routes for turn in turns) and update.metrics["token_mult_prob_error"] < 1.0001
    assert relative_error(found, plain_gradient(tiny_mixture(family), samples)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("checkpointing", [True, False])
def test_it_holds_in_shared_prefixes_and_layers_that_are_computed_again(share, checkpointing):
    policy = replaying_policy(tiny_mixture(), share=share)
    samples = under_long_prompts(Random(0)) + random_samples(Random(2))[:3]
    samples = with_random_routes(samples, policy.network.routers)
    update, (found,) = train(
        learner_for(policy, micro_batch_tokens=73, activation_checkpointing=checkpointing), samples
    )
    assert relative_error(found, forced_gradient(tiny_mixture(), samples)) < 1e-4
    assert update.metrics["num_micro_batches"] >= 4 and (update.metrics["num_learner_tokens"] < 200) == share


@pytest.mark.slow
@pytest.mark.parametrize("with_adapter", [False, True])
def test_the_reference_and_a_teacher_choose_their_own_experts(with_adapter):
    module, stock = tiny_mixture(), tiny_mixture()
    adapter = new_adapter(module, LoraSettings(target_modules=["q_proj"]), "tiny") if with_adapter else None
    policy, frozen = replaying_policy(module, adapter=adapter), Policy(Network(tiny_mixture()), trainable=False)
    samples = with_random_routes(under_long_prompts(Random(0)), policy.network.routers)
    loss = {"reference_policy_kl_penalty": 1, "use_kl_in_reward": True, "reference_policy_kl_type": "k1"}
    learner = learner_for(policy, loss=loss, reference=None if with_adapter else frozen.network, micro_batch_tokens=73)
    taught = asyncio.run(FrozenModel(frozen, VOCABULARY).measure(samples))
    for measured, scored in zip(asyncio.run(learner.measure(samples)), taught, strict=True):
        (turn,) = measured.turns
        forced, free = forced_logprobs(stock, turn), plain_logprobs(stock, turn.prompt_ids, turn.token_ids)
        assert (forced - free).abs().max() > 0.01
        assert measured.prev_logprobs == pytest.approx(forced.tolist(), abs=1e-4)
        assert measured.reference_kl == pytest.approx((forced - free).tolist(), abs=1e-4)
        assert scored.prev_logprobs == pytest.approx(free.tolist(), abs=1e-4)


@pytest.mark.slow
def test_demonstrations_beside_rollouts_choose_their_own_experts():
    policy, stock = replaying_policy(tiny_mixture()), tiny_mixture()
    (rollout,) = with_random_routes([sample(range(5, 12), [7, 8, 9])], policy.network.routers)
    demonstration = replace(sample(range(5, 12), [7, 8, 9]), supervised=True)
    _, (found,) = train(learner_for(policy), [rollout, demonstration])
    forced_gradient(stock, [rollout])
    assert relative_error(found, plain_gradient(stock, [demonstration]) / 2) < 1e-4


def with_clashing_routes(samples, seed):
    """Each turn routes a few of its tokens in a way of its own, and began with weights of its own."""
    random = np.random.default_rng(seed)

    def routed(turn):
        routes = np.tile(np.uint8([0, 1]), (len(inputs_of(turn)), 2, 1))
        routes[random.random(routes.shape[:2]) < 0.1] = 2, 1
        versions = [int(random.integers(3))] * turn.num_sampled
        cut = int(random.integers(1, len(routes) + 1))
        routes = random.permuted(routes, axis=2)
        return replace(turn, versions=versions, routes=(RouteSpan(0, routes[:cut]), RouteSpan(cut, routes[cut:])))

    return [replace(sample, turns=tuple(map(routed, sample.turns))) for sample in samples]


@pytest.mark.parametrize("seed", range(20))
def test_a_node_that_was_sampled_under_two_routings_takes_the_newest_and_is_counted(seed):
    samples = with_clashing_routes(random_samples(Random(seed)), seed)
    winners, conflicts = {}, set()
    for each in sorted(samples, key=lambda each: -each.turns[0].versions[0]):
        before = ()
        for turn in each.turns:
            for length, routes in enumerate(routes_of(turn), 1):
                node = inputs_of(turn)[:length]
                winner = winners.setdefault(node, routes)
                if before[:length] != node and (np.sort(winner) != np.sort(routes)).any():
                    conflicts.add(node)
            before = inputs_of(turn)
    unified, metrics = unify_routes(samples)
    assert unified == samples
    assert metrics == {"num_replayed_tokens": len(winners), "num_route_conflicts": len(conflicts)}
    for turn in (turn for each in unified for turn in each.turns):
        nodes = [inputs_of(turn)[: depth + 1] for depth in range(len(inputs_of(turn)))]
        assert np.array_equal(routes_of(turn), [winners[node] for node in nodes])


@pytest.mark.slow
def test_after_a_conflict_the_gradient_does_not_depend_on_the_micro_batches():
    samples, metrics = unify_routes(with_clashing_routes(under_long_prompts(Random(0)), 0))
    expected = forced_gradient(tiny_mixture(), samples)
    assert metrics["num_route_conflicts"] > 10
    for budget in (1, 80, 1000):
        _, (found,) = train(learner_for(replaying_policy(tiny_mixture()), micro_batch_tokens=budget), samples)
        assert relative_error(found, expected) < 1e-4


class ByThreshold(torch.nn.Module):
    """Takes from the top k only the score that an expert must reach."""

    def __init__(self, router):
        super().__init__()
        self.weight = router.weight

    def forward(self, hidden):
        scores = (hidden @ self.weight.T).softmax(-1)
        weights = scores * (scores >= scores.topk(2).values[:, -1:])
        return scores, weights, torch.arange(len(self.weight)).expand_as(weights)


class BySorting(ByThreshold):
    """Its top k is only a statistic."""

    def forward(self, hidden):
        scores = (hidden @ self.weight.T).softmax(-1)
        self.highest = scores.topk(2).values
        weights, experts = scores.sort(descending=True)
        return scores, weights[:, :2], experts[:, :2]


def with_routers(kind):
    module = tiny_mixture(mlp_only_layers=[])
    for layer in module.model.layers:
        layer.mlp.gate = kind(layer.mlp.gate)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tiny_mixture("phi"), "its layers do not each choose their experts by a top-k"),
        (lambda: tiny_mixture("deepseek-v2"), "its routers give no weight to an expert outside the groups"),
        (lambda: with_routers(ByThreshold), "given their own experts, its routers give other values"),
        (lambda: with_routers(BySorting), "its routers ignore the experts that they are given"),
    ],
    ids=["no top-k", "masked weights", "threshold", "sorting"],
)
def test_a_router_that_fails_the_trial_is_refused_if_asked_for_and_else_left_alone(build, reason, caplog):
    with pytest.raises(ConfigError, match=f"policy.router_replay.enabled: .*ForCausalLM does not allow it: {reason}"):
        replaying_policy(build())
    policy, samples = replaying_policy(build(), enabled=None), random_samples(Random(0))[:2]
    assert policy.network.routers is None and f"does not allow router replay: {reason}" in caplog.text
    _, (found,) = train(learner_for(policy), samples)
    assert relative_error(found, plain_gradient(build(), samples)) < 1e-4


def test_a_dense_model_has_nothing_to_replay(caplog):
    assert replaying_policy(tiny_module(), enabled=None).network.routers is None and not caplog.text
    with pytest.raises(ConfigError, match="has no effect on LlamaForCausalLM, which has no experts"):
        replaying_policy(tiny_module())


@pytest.mark.slow
def test_where_bfloat16_flips_routes_replay_lowers_the_mismatch(monkeypatch):
    """The learner has the float32 weights, so routes flip on any CPU, however alike its bfloat16 kernels round."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import router_replay

    sampler, learner = (router_replay.tiny_mixture(4, "cpu", dtype) for dtype in (torch.bfloat16, torch.float32))
    without, replayed = asyncio.run(router_replay.mismatch(sampler, learner, prompts=4, tokens=24)).values()
    assert np.expm1(replayed).mean() < 0.7 * np.expm1(without).mean() and replayed.max() < 0.5 * without.max()
