"""`make gpu-check`: its runner with real processes, its arithmetic, and a rehearsal on the CPU."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from support.models import gradient, plain_logprobs, relative_error, tiny_module

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# The benchmarks are scripts, which import each other from their own folder.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARKS)
    import gpu_check
    from baseline_learner import PACKED_ATTENTION, Example, packed_loss
    from floor import Rates, learning_flop, sampling_floor
    from gpu_results import BaselineResult, RametResult, Timing
    from gpu_table import Row, report
    from gpu_workloads import WORKLOADS, Group, Rollout, distinct_tokens
    from hardware import Sizes, sizes_of
    from random_model import random_module
    from stages import Stage, round_seconds, run_rounds

HANGS_WITH_A_CHILD = "trap '' INT; sleep 600 & echo $!; wait"


def shell(name, script, seconds=30, **checks):
    return Stage(name, ["sh", "-c", script], seconds, **checks)


def run(folder, *rounds):
    return {outcome.name: outcome for outcome in run_rounds(rounds, folder, {})}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_failure_or_a_hang_costs_only_its_own_stage(tmp_path):
    outcomes = run(
        tmp_path,
        [shell("hangs", HANGS_WITH_A_CHILD, 2.5)],
        [shell("fails", "echo out of memory >&2; exit 3")],
        [shell("passes", "echo fine")],
    )
    assert [each.failure for each in outcomes.values()] == ["timed out", "exit status 3", None]
    assert outcomes["hangs"].seconds < 10
    assert has_ended(int(outcomes["hangs"].log.read_text()))
    summary = gpu_check.summary(list(outcomes.values()), [])
    assert "    out of memory" in summary and "| passes | passed |" in summary and "fine" not in summary


def test_the_stages_of_a_round_run_side_by_side(tmp_path):
    def meeting(own, other):
        return shell(own, f"cd '{tmp_path}'; touch {own}; until [ -e {other} ]; do sleep 0.05; done")

    outcomes = run(tmp_path, [meeting("one", "two"), meeting("two", "one")])
    assert [each.failure for each in outcomes.values()] == [None, None]


def test_saved_time_goes_to_a_later_stage_up_to_as_much_again(tmp_path):
    outcomes = run(tmp_path, [shell("quick", "true", 100)], [shell("later", "echo $STAGE_DEADLINE", 20)])
    assert 25 < float(outcomes["later"].log.read_text()) - time.time() < 40


def test_a_stage_fails_if_all_its_tests_were_skipped_or_a_fast_path_was_switched_off(tmp_path):
    def printing(name, text):
        return replace(gpu_check.stage_of(name, 30, "cuda", tmp_path), command=["echo", text])

    stages = [
        printing("kernels", "12 skipped in 0.1s"),
        printing("graphs", "3 passed, 1 skipped in 0.1s"),
        printing("reasoning", "The decoding kernel is switched off."),
    ]
    assert {name for name, each in run(tmp_path, stages).items() if each.failure} == {"kernels", "reasoning"}


@pytest.mark.parametrize("names", [gpu_check.CHECK, gpu_check.FULL, ["learn"], ["profile", "graphs", "kernels"]])
def test_any_choice_of_stages_has_under_nine_minutes(names, tmp_path):
    rounds = gpu_check.plan(names, gpu_check.CHECK_SECONDS, "cuda", tmp_path)
    assert sorted(stage.name for stages in rounds for stage in stages) == sorted(names)
    assert 8 * 60 < sum(map(round_seconds, rounds)) < 9 * 60


def test_the_floor_of_a_small_step():
    """A prompt of 2 tokens. One rollout has answers of 3 and 1 tokens, the other of 2 and 2, around tool results."""
    groups = [Group((7, 7), (Rollout((3, 1), ((7,),)), Rollout((2, 2), ((7, 7),))))]
    sizes = Sizes(body=100, head=10, key=2, cached=1)
    assert distinct_tokens(groups) == 2 + 4 + 5

    # The prompt, then each first answer's last token with its tool result.
    prefill_flop = 2 * (100 * (2 + 2 + 3) + 10 * 3 + 2 * ((1 + 2) + (5 + 6) + (4 + 5 + 6)))
    # Three passes: over both rollouts, the first alone, and in the next turn the second alone.
    read = 2 * (3 * 110 + (2 + 1 + 1) + (2 + 2) + (2 + 5))
    decoding_flop = 2 * (110 * 4 + 2 * ((3 + 3) + 4 + 7))
    assert sampling_floor(groups, sizes, Rates(1, 1000)) == pytest.approx(prefill_flop / 1000 + read)
    assert sampling_floor(groups, sizes, Rates(1000, 1)) == pytest.approx(prefill_flop + decoding_flop)

    matrices, attention = 2 * (100 * 11 + 10 * 7), 2 * 2 * (sum(range(1, 7)) + sum(range(3, 8)))
    assert learning_flop(groups, sizes) == 3 * matrices + 3 * attention
    assert learning_flop(groups, sizes, lora=True) == 2 * matrices + 3 * attention


def test_sampling_the_reasoning_workload_on_an_h100_has_a_floor_of_about_eleven_seconds():
    sizes = sizes_of(random_module("qwen3-0.6b", "meta", torch.float32))
    assert 11 < sampling_floor(WORKLOADS["reasoning"].groups(), sizes, Rates(3.0e12, 790e12)) < 12


def test_an_agents_rollout_is_never_longer_than_32000_tokens():
    (group,) = replace(WORKLOADS["agent"], prompts=1, tool_tokens=1050).groups()
    lengths = [len(group.prompt_ids) + rollout.length for rollout in group.rollouts]
    assert min(lengths) < max(lengths) == 32_000


@pytest.mark.parametrize(
    ("batching", "speed", "verdict"),
    [
        (Timing(100, True), "| 3.7 times", "met"),
        (Timing(50, True), "| 2.0 times", "missed"),
        (Timing(100, False), "| over 3.7 times", "met"),
        (Timing(50, False), "| over 2.0 times", "undecided"),
    ],
)
def test_the_baseline_is_its_faster_sampler_and_a_bound_if_that_was_stopped(batching, speed, verdict):
    ramet = RametResult("NVIDIA H200", 3e12, 1e15, 20, 10, 11, 3e15, 1.0, 1.01, 60)
    baseline = BaselineResult(Timing(10, True), {"generate": Timing(200, True), "batching": batching})
    full = report([Row("reasoning", None, ramet, baseline)])
    assert speed in full and f"within 2.5 times the floor: met; 3 times the baseline: {verdict} |" in full
    assert "times the floor:" not in report([Row("reasoning", "a quarter of the prompts", ramet, baseline)])


def test_the_baselines_pack_has_the_gradient_of_plain_passes():
    pack = [Example((5, 6, 7), (8, 9), 0.5), Example((10, 11), (12, 13, 14, 15), -2.0)]
    plain, packed = tiny_module("qwen3"), tiny_module("qwen3")
    for prompt_ids, answer_ids, advantage in pack:
        (-advantage * plain_logprobs(plain, prompt_ids, answer_ids).sum()).backward()
    packed.set_attn_implementation(PACKED_ATTENTION)
    packed_loss(packed, pack).backward()
    assert relative_error(gradient(packed.parameters()), gradient(plain.parameters())) < 1e-4


@pytest.mark.slow
def test_a_rehearsal_on_the_cpu(tmp_path):
    stages = ["learn", "agent-quarter", "reasoning-quarter", "reasoning-quarter-baseline", "profile"]
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--device", "cpu", "--logs", tmp_path, *stages]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    rows = {row.workload: row for row in gpu_check.rows_of(stages, "cpu", tmp_path) if row.ramet}
    assert rows.keys() == {"agent", "reasoning"}
    assert all(0.95 < row.ramet.computed_over_distinct < 1.05 for row in rows.values())
    assert rows["reasoning"].baseline.step.finished
    assert "| agent, a toy of the quarter |" in (tmp_path / "summary.md").read_text()
    assert (tmp_path / "profile.log").read_text().count("kept the device busy") == 2


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("stage", ["hybrid", "experts"])
def test_a_rehearsal_of_the_other_architectures(stage, tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu_check.py", "--device", "cpu", "--logs", tmp_path, stage]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / f"{stage}.log").read_text().count("where rounding gives") == 4
