import pytest
import torch

from ramet.learner.loss import Tokens, Totals, policy_loss
from ramet.learner.metrics import MetricAccumulator
from ramet.learner.settings import LossSettings
from support.vectors import cases

TOLERANCE = {"rel": 1e-5, "abs": 1e-5}


@pytest.mark.vectors
@cases("loss.json")
def test_loss(given, expected):
    settings = LossSettings(**{"reference_policy_kl_penalty": 0.01, **given["config"]})
    if "error" in expected:
        assert list(settings.conflicts())
        return

    def table(name):
        return torch.tensor(given[name], dtype=torch.float64)

    # The learner has no masks: what the vectors mask is left out.
    mask = (table("token_mask") * table("sample_mask")[:, None]).bool()
    current = table("curr_logprobs").requires_grad_()
    lengths = mask.sum(1)
    rewards = table("rewards") if "rewards" in given else torch.zeros(len(mask))
    tokens = Tokens(
        lengths=lengths[lengths > 0],
        advantages=table("advantages").repeat_interleave(lengths),
        current=current[mask],
        previous=table("prev_logprobs")[mask],
        sampled=table("generation_logprobs")[mask],
        unfiltered=current[mask],
        positive=(rewards > 0).repeat_interleave(lengths),
        versions=torch.zeros(int(mask.sum())),
        reference=table("reference_policy_logprobs")[mask],
    )
    totals = Totals(
        tokens=given.get("global_valid_toks", int(mask.sum())),
        samples=given.get("global_valid_seqs", sum(given["sample_mask"])),
        positive_tokens=int(tokens.positive.sum()),
    )
    loss = policy_loss(settings, tokens, totals)
    loss.value.backward()
    assert loss.value.item() == pytest.approx(expected["loss"], **TOLERANCE)
    torch.testing.assert_close(current.grad, torch.tensor(expected["grad"]).double(), rtol=1e-5, atol=1e-5)

    if mask.any():
        accumulator = MetricAccumulator(settings)
        accumulator.add(tokens, loss)
        # The vectors give a micro-batch's share of each mean, and the accumulator the mean of what it has seen.
        share = int(mask.sum()) / totals.tokens
        found = {
            name: value * (1 if name.endswith(("_min", "_max")) else share)
            for name, value in accumulator.metrics().items()
        }
        found |= {"kl_penalty": loss.kl.item(), "num_valid_samples": len(tokens.lengths)}
        assert {name: found[name] for name in expected["metrics"]} == pytest.approx(expected["metrics"], **TOLERANCE)
