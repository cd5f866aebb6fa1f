"""What the benchmark's workloads ask of a GPU of 80 GB, counted at their real sizes with default settings."""

import asyncio
import sys
import tracemalloc
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from ramet.learner.loss import Totals
from ramet.learner.memory import Activations, Recomputed
from ramet.learner.metrics import MetricAccumulator
from ramet.learner.passes import Objective, Passes, Work
from ramet.learner.prefix import Prefixes
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.model.footprint import Footprint
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Sample, Sampling
from support.counted_gpu import counted_gpu
from support.engines import engine_for, request
from support.models import tiny_module, tiny_policy
from support.samples import turn

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gpu_workloads import WORKLOADS, distinct_tokens
    from steps import Steps

USABLE = 76 << 30
"""Of 80 GB, beside what is not counted: CUDA's context, the graphs, and what operators allocate for themselves."""


@pytest.fixture
def counts(monkeypatch):
    with counted_gpu(monkeypatch) as counting:
        yield counting


def turns_of(group, rollout):
    context = group.prompt_ids
    for length, result in zip(rollout.answer_lengths, [*rollout.tool_results, ()], strict=True):
        yield turn(context, [len(result) % 1000] + [rollout.length % 1000] * (length - 1))
        context += (len(result) % 1000, *[rollout.length % 1000] * (length - 1), *result)


def one_pass(counts, policy, rollouts, recomputed=None):
    loss = LossSettings()
    passes, samples = (
        Passes(policy, LearnerSettings(), Objective(loss, Sampling())),
        [Sample(each, 1, 1) for each in rollouts],
    )
    passes.recomputed = recomputed or passes.recomputed
    with counts.apart() as counted:
        passes.learn(samples, Totals(1, 1), Work(MetricAccumulator(loss)), Prefixes())
    return counted


@pytest.mark.slow
def test_the_reasoning_workload_and_a_long_rollout(counts):
    steps, groups = Steps.with_defaults(WORKLOADS["reasoning"], "meta", 80), WORKLOADS["reasoning"].groups()
    with asyncio.Runner() as runner:
        runner.run(steps.learn(runner.run(steps.sample([[1, 2]], 2))))
        before = steps.computed_tokens
        with counts.apart() as sampling:
            rollouts = runner.run(steps.roll_out(groups))
        runner.run(steps.learn_rollouts(rollouts[:32]))
    passes = sampling["replays"] + sampling["embedding"]
    assert 0.99 < (steps.computed_tokens - before) / distinct_tokens(groups) <= 1.02
    assert 1024 < passes <= 1200 and sampling["waits"] == passes
    assert sampling["_flash_attention_forward"] == 28 * sampling["embedding"] > 0
    assert 60 << 30 < counts.bytes < USABLE

    learning = one_pass(counts, steps.policy, rollouts[:8])
    assert 1000 < learning["kernels"] <= 6710 / 2 and learning["waits"] == 0
    assert learning["_flash_attention_forward"] == learning["_flash_attention_backward"] == 28

    (group,) = replace(WORKLOADS["agent"], prompts=1, rollouts=1, tool_tokens=1200).groups()
    assert len(group.prompt_ids) + group.rollouts[0].length == 32_000
    long = one_pass(counts, steps.policy, [tuple(turns_of(group, group.rollouts[0]))])
    assert 0 < long["uploads"] <= 50 and long["waits"] == 0 and long["_flash_attention_forward"] == 28


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-4b", pytest.param("qwen3-8b-lora", marks=pytest.mark.thorough)])
def test_a_large_model_trains_within_the_memory(counts, name):
    workload = replace(WORKLOADS[name], tool_tokens=2200)
    steps, (group, *_) = Steps.with_defaults(workload, "meta", 80), workload.groups()
    rollouts = [tuple(turns_of(group, rollout)) for rollout in group.rollouts[: 2 if workload.turns > 1 else 8]]
    assert workload.lora or min(len(each[-1].prompt_ids) for each in rollouts) > 8000
    with asyncio.Runner() as runner:
        runner.run(steps.learn(runner.run(steps.sample([[1, 2]], 2))))
        runner.run(steps.sample([range(n, n + 8000) for n in range(10)], 2))  # The cache grows to its limit.
        assert runner.run(steps.learn_rollouts(rollouts))["num_updates"] == 1
    assert 55 << 30 < counts.bytes < USABLE


@pytest.mark.slow
def test_the_hosts_work_for_a_token_does_not_grow_with_the_context(counts):
    """In lines of Python, in calls to the device, and in the size of its arrays."""
    with torch.device("meta"):
        policy = tiny_policy("qwen3", device="meta", dtype=torch.bfloat16, vocab_size=1000)

    async def work_for_ten_tokens(context):
        engine = engine_for(policy, context_length=33_000, max_batch_sequences=8, max_batch_tokens=1 << 20)
        prompts = [[n // 4] * (context // 2) + [n] * (context // 2) for n in range(8)]
        turns = asyncio.gather(*(engine.generate(request(each, 20, seed=n)) for n, each in enumerate(prompts)))
        while engine.computed_tokens < 5 * context + 8 * 3:
            await asyncio.sleep(0)
        lines, goal = count(), engine.computed_tokens + 8 * 10

        def trace(frame, event, _):
            if "/ramet/" not in frame.f_code.co_filename:
                return None
            next(lines)
            return trace

        tracemalloc.start()
        with counts.apart() as counted:
            sys.settrace(trace)
            while engine.computed_tokens < goal:
                await asyncio.sleep(0)
            sys.settrace(None)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        await turns
        return next(lines), counted, peak

    (short_lines, short, _), (long_lines, long, peak) = (asyncio.run(work_for_ten_tokens(n)) for n in (1500, 32_000))
    assert long_lines == short_lines > 1000 and long == short and long["waits"] == long["replays"] == 10
    assert peak < 4 * 32_000, "an array as long as a context was made"


WIDTHS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "head_dim": 128,
    "vocab_size": 32_000,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", WIDTHS),
        ("qwen3", WIDTHS | {"layer_types": None}),
        ("half-sliding", WIDTHS | {"layer_types": None, "sliding_window": 512, "final_logit_softcapping": None}),
        ("qwen3-moe", WIDTHS | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 384}),
        pytest.param("gemma2", WIDTHS | {"sliding_window": 512}, marks=pytest.mark.thorough),
        pytest.param("gpt-oss", WIDTHS | {"sliding_window": 128}, marks=pytest.mark.thorough),
        ("gpt2", {"n_embd": 1024, "n_head": 8, "n_positions": 20_000, "vocab_size": 32_000}),
    ],
)
def test_a_pass_takes_no_more_memory_than_is_planned_for_it(counts, architecture, changes):
    depth = {"n_layer" if architecture == "gpt2" else "num_hidden_layers": 16}
    with torch.device("meta"):
        module = tiny_module(architecture, **changes, **depth).bfloat16()  # Experts have no float32 on this device.
    policy = Policy(Network(module), torch.bfloat16)
    plan = Activations(Footprint.of(policy.network.module, torch.bfloat16), LearnerSettings(), 0)
    rollouts = [(turn([5], [n] * 8000),) for n in range(4)]
    for recomputed in (Recomputed(12), Recomputed(0, logits=False)):
        one_pass(counts, policy, [(turn([5], [6]),)])
        held = counts.restart()
        one_pass(counts, policy, rollouts, recomputed)
        assert 0.4 < (counts.bytes - held) / plan.needed(32_000, recomputed) <= 1, recomputed
