"""One step of Ramet on a workload, with default settings, and that step's floor on this machine."""

import argparse
import asyncio
import sys
from pathlib import Path

import torch
from floor import Rates, learning_flop, sampling_floor
from gpu_results import RametResult, write_result
from gpu_workloads import WORKLOADS, Workload, distinct_tokens, sized
from hardware import matmul_rate, memory_bandwidth, sizes_of, timed
from random_model import random_module
from steps import Steps

from ramet.runtime.allocator import keep_freed_memory
from ramet.runtime.garbage import collect_old_garbage_rarely

MAX_PROBABILITY_ERROR = 1.1


def measure_rates(device: str) -> Rates:
    rates = Rates(memory_bandwidth(device), matmul_rate(device, 512 if device == "cpu" else None))
    torch.cuda.empty_cache()
    return rates


def measure(workload: Workload, device: str) -> RametResult:
    on_gpu, rates = device == "cuda", measure_rates(device)
    steps, runner = Steps.with_defaults(workload, device), asyncio.Runner()
    rollouts, metrics = [], {}

    def step(groups) -> tuple[float, float]:
        rollouts.clear()
        sampling = timed(lambda: rollouts.extend(runner.run(steps.roll_out(groups))), device)
        print(f"Sampled in {sampling:.2f} s.")
        learning = timed(lambda: metrics.update(runner.run(steps.learn_rollouts(rollouts))), device)
        print(f"Learned in {learning:.2f} s: {metrics}")
        if metrics["num_updates"] != 1:
            sys.exit("The learner made no update.")
        return sampling, learning

    print("Warming up.")
    step(workload.warm_up())
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    print(f"Timing {workload}.")
    groups, computed_before = workload.groups(), steps.computed_tokens
    sampling, learning = step(groups)

    sizes = sizes_of(random_module(workload.shape, "meta", torch.float32))
    return RametResult(
        device_name=torch.cuda.get_device_name() if on_gpu else "CPU",
        bytes_per_s=rates.bytes_per_s,
        flop_per_s=rates.flop_per_s,
        sampling_s=sampling,
        learning_s=learning,
        sampling_floor_s=sampling_floor(groups, sizes, rates),
        learning_flop=learning_flop(groups, sizes, lora=workload.lora),
        computed_over_distinct=(steps.computed_tokens - computed_before) / distinct_tokens(groups),
        probability_error=metrics["token_mult_prob_error"],
        memory_gib=torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--quarter", action="store_true", help="take a quarter of the prompts")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu rehearses at toy size")
    parser.add_argument("--output", type=Path, help="a JSON file for the result")
    options = parser.parse_args()
    keep_freed_memory()
    collect_old_garbage_rarely()
    result = measure(sized(options.workload, options.device, quarter=options.quarter), options.device)
    write_result(result, options.output)
    if not result.probability_error <= MAX_PROBABILITY_ERROR:
        sys.exit(f"Sampler and learner disagree: token_mult_prob_error is {result.probability_error:.3f}.")


if __name__ == "__main__":
    main()
