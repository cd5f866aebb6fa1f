"""One step of a single-turn workload with the best that `transformers` offers.

It stops itself before its stage's deadline, and then reports lower bounds. The learner goes first, on made-up answers
of the workload's lengths, since the samplers are the likelier to be stopped.
"""

import argparse
import gc
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random

import torch
from baseline_learner import Example, PackedLearner
from baseline_samplers import SAMPLERS
from gpu_results import BaselineResult, Timing, write_result
from gpu_table import MIN_TIMES_THE_BASELINE
from gpu_workloads import Group, Workload, sized
from random_model import random_module
from stages import DEADLINE_VARIABLE

from ramet.runtime.allocator import keep_freed_memory
from ramet.runtime.garbage import collect_old_garbage_rarely

PACK_TOKENS_PER_GIB = 180
"""On 80 GB a pack then holds two of the longest rollouts, and takes about two thirds of the memory."""
TIME_TO_WARM_UP_S = 3
TIME_TO_STOP_S = 3


def examples_of(groups: Sequence[Group], vocabulary: int) -> list[Example]:
    random, examples = Random(0), []
    for group in groups:
        for index, rollout in enumerate(group.rollouts):
            answer_ids = tuple(random.choices(range(vocabulary), k=rollout.length))
            examples.append(Example(group.prompt_ids, answer_ids, advantage=index % 2 - 0.5))
    return examples


def timing(work: Callable[..., bool], *arguments: object) -> Timing:
    started = time.perf_counter()
    finished = work(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return Timing(time.perf_counter() - started, finished)


def time_learning(module, workload: Workload, stop_at: float) -> Timing:
    pack_tokens = 256
    if module.device.type == "cuda":
        pack_tokens = int(PACK_TOKENS_PER_GIB * torch.cuda.mem_get_info()[1] / 2**30)
    learner = PackedLearner(module, pack_tokens)
    timing(learner.learn, examples_of(workload.warm_up()[:2], workload.vocabulary), lambda: False)
    examples = examples_of(workload.groups(), workload.vocabulary)
    return timing(learner.learn, examples, lambda: time.time() >= stop_at)


def time_sampling(module, workload: Workload, stop_at: float) -> Iterator[tuple[str, Timing]]:
    """The samplers share the time that is left. One that has fallen behind a finished one need not go on."""
    groups, best = workload.groups(), math.inf
    for number, (name, open_sampler) in enumerate(SAMPLERS.items()):
        if time.time() + TIME_TO_WARM_UP_S >= stop_at:
            return
        gc.collect()
        torch.cuda.empty_cache()
        with open_sampler(module, workload.prompts * workload.rollouts) as sample:
            timing(sample, workload.warm_up()[:1], math.inf)
            share = (stop_at - time.time()) / (len(SAMPLERS) - number)
            found = timing(sample, groups, min(share, best))
        del sample  # It holds the sampler's cache.
        if found.finished:
            best = min(best, found.seconds)
        yield name, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=MIN_TIMES_THE_BASELINE)
    parser.add_argument("--quarter", action="store_true", help="take a quarter of the prompts")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu rehearses at toy size")
    parser.add_argument("--output", type=Path, help="a JSON file for the result")
    options = parser.parse_args()
    keep_freed_memory()
    collect_old_garbage_rarely()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape, and every pass has another.
    stop_at = float(os.environ.get(DEADLINE_VARIABLE, "inf")) - TIME_TO_STOP_S
    workload = sized(options.workload, options.device, quarter=options.quarter)
    module = random_module(
        workload.shape, options.device, torch.bfloat16 if options.device == "cuda" else torch.float32
    )

    # A sampler that has not been timed could take any time, so until then it bounds the step by nothing.
    result = BaselineResult(time_learning(module, workload, stop_at), dict.fromkeys(SAMPLERS, Timing(0.0, False)))
    write_result(result, options.output)
    for name, found in time_sampling(module, workload, stop_at):
        result.sampling[name] = found
        write_result(result, options.output)


if __name__ == "__main__":
    main()
