"""The weight check on real bfloat16 rounding. Server and learner are one tiny model with two kinds of attention."""

import pytest
import torch

from ramet.engines.vllm.weight_check import PROBE, PROBE_TOKENS, WeightCheck, distance
from support.models import tiny_module, tiny_tokenizer

VERSIONS = 24


def answers(step):
    """The learner's and the server's for each version, where an update moves each weight by `step`."""
    ids, module = torch.tensor([tiny_tokenizer().encode(PROBE)[:PROBE_TOKENS]]), tiny_module(scale=0.3)
    masters = [weight.detach().clone() for weight in module.parameters()]
    directions = [torch.randn_like(weight).sign() for weight in masters]
    found = {"sdpa": [], "eager": []}
    for version in range(VERSIONS):
        for weight, master, direction in zip(module.parameters(), masters, directions, strict=True):
            weight.data = (master + version * step * direction).bfloat16()
        for attention, each in found.items():
            module.set_attn_implementation(attention)
            with torch.no_grad():
                logprobs = module(ids).logits[0, :-1].float().log_softmax(-1)
            each.append(logprobs.gather(-1, ids[0, 1:, None])[:, 0].tolist())
    return found["sdpa"], found["eager"]


def first_fault(learner, server, **options):
    check = WeightCheck(on_gpu=True)
    check.set_baseline(server[0])
    faults = (check.fault(found, expected, **options) for found, expected in zip(server, learner, strict=True))
    return next(((version, fault) for version, fault in enumerate(faults) if fault), (None, ""))


@pytest.fixture(scope="module")
def small_updates():
    return answers(1e-5)


def test_rounding_stops_no_run_even_where_it_favours_the_old_weights(small_updates):
    learner, server = small_updates
    assert first_fault(learner, server) == (None, "")
    # By chance the server's rounding comes out as the learner's did at first.
    unlucky = [*server[:5], learner[0], *server[6:]]
    assert distance(unlucky[5], learner[5]) > 1e-3 and first_fault(learner, unlucky) == (None, "")


def test_lost_updates_within_the_noise_are_found_by_the_third(small_updates):
    learner, server = small_updates
    stuck = [server[min(version, 4)] for version in range(VERSIONS)]
    version, fault = first_fault(learner[:8], stuck[:8])
    assert version == 7 and "its update was lost" in fault
    assert first_fault(learner[:8], stuck[:8], repeatable=False) == (None, "")


def test_steps_that_change_no_weight_lose_nothing(small_updates):
    learner, server = small_updates
    assert first_fault(learner[:1] * 8, server[:1] * 8) == (None, "")


def test_a_lost_update_beyond_the_noise_is_found_at_once():
    learner, server = answers(1e-2)
    assert first_fault(learner, server) == (None, "")
    version, fault = first_fault(learner, [*server[:9], server[8], *server[10:]])
    assert version == 9 and "its update was lost" in fault


def test_a_restarted_server_whose_first_load_is_lost_is_held_to_the_measured_noise():
    learner, server = answers(1e-3)
    check = WeightCheck(on_gpu=True)
    check.set_baseline(server[0])
    assert check.fault(server[0], learner[0]) is None
    version = next(version for version, each in enumerate(learner) if distance(each, server[0]) > 0.15)
    check.set_baseline(server[0])
    assert distance(learner[version], server[0]) < 0.25 and "was lost" in check.fault(server[0], learner[version])
