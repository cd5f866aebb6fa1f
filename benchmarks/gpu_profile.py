"""Where the device's time goes on the reasoning workload: in a stretch of decoding, and in an update."""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Awaitable
from dataclasses import replace

import torch
from gpu_table import markdown
from gpu_workloads import distinct_tokens, sized
from steps import Steps
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from ramet.model.policy import Policy
from ramet.runtime.allocator import keep_freed_memory
from ramet.runtime.garbage import collect_old_garbage_rarely

ANSWER_TOKENS = {"cuda": 448, "cpu": 96}
STRETCH = (0.76, 0.84)
"""As shares of the step's tokens: the contexts have grown by then, and no rollout has ended."""
LEARNED_GROUPS = 4
TOP_KERNELS = 20


def kernel_table(events, wall_s: float) -> str:
    """Time in which events overlap counts for the earlier one, so the shares add up to the time that was busy."""
    seconds, calls, busy_until = Counter[str](), Counter[str](), 0
    for start, length, name in sorted((event.start_ns(), event.duration_ns(), event.name()) for event in events):
        if start + length > busy_until:
            seconds[name] += (start + length - max(start, busy_until)) / 1e9
            calls[name] += 1
            busy_until = start + length
    if not calls:
        sys.exit("The profiler saw nothing on the device.")
    busy, lines = seconds.total(), []
    for name, own in seconds.most_common(TOP_KERNELS):
        lines.append((f"{own / busy:.1%}", f"{1e3 * own:.1f} ms", f"{calls[name]:,}", f"`{_shortened(name)}`"))
    summary = f"{calls.total():,} kernels kept the device busy for {busy / wall_s:.0%} of {wall_s:.3f} s."
    return summary + "\n\n" + markdown(("Share", "Time", "Calls", "Kernel"), lines)


def _shortened(name: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::"):
        name = name.replace(noise, "")
    return name[:140]


def new_profiler(on_gpu: bool) -> torch.profiler.profile:
    """Of a GPU only its own activity, since recording the host's operators would slow the host and idle the device."""
    return torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])


def prepare_profiler(device: str) -> None:
    """It can be set up only on the main thread, and setting it up again can crash CUDA graphs."""
    os.environ.setdefault("TEARDOWN_CUPTI", "0")
    values = torch.ones(1, device=device)
    with new_profiler(device == "cuda"):
        values.sum().item()


async def profiled(policy: Policy, work: Awaitable[object]) -> str:
    on_gpu = policy.network.device.type == "cuda"
    profiler = new_profiler(on_gpu)

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def start() -> float:
        now()
        profiler.start()
        return now()

    def stop() -> float:
        stopped = now()
        profiler.stop()
        return stopped

    # On the model's thread, so between two passes. The host's operators are seen only on the thread that starts it.
    started = await policy.compute(start)
    await work
    stopped = await policy.compute(stop)
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [event for event in profiler.profiler.kineto_results.events() if event.device_type() == kind]
    return kernel_table([event for event in events if not event.is_user_annotation()], stopped - started)


async def profile(device: str) -> None:
    workload = replace(sized("reasoning", device), answer_tokens=ANSWER_TOKENS[device])
    steps, groups = Steps.with_defaults(workload, device), workload.groups()
    policy = steps.policy
    await steps.learn_rollouts(await steps.roll_out(workload.warm_up()))
    before, sampling = steps.computed_tokens, asyncio.create_task(steps.roll_out(groups))

    async def until(share: float) -> None:
        goal = before + share * distinct_tokens(groups)
        while steps.computed_tokens < goal and not sampling.done():
            await asyncio.sleep(0.002)

    await until(STRETCH[0])
    if sampling.done():
        sampling.result()
    table = await profiled(policy, until(STRETCH[1]))
    passes = (STRETCH[1] - STRETCH[0]) * distinct_tokens(groups) / (workload.prompts * workload.rollouts)
    print(f"Decoding, about {passes:.0f} tokens for each of {workload.prompts * workload.rollouts} rollouts: {table}\n")
    rollouts = (await sampling)[: LEARNED_GROUPS * workload.rollouts]
    table = await profiled(policy, steps.learn_rollouts(rollouts))
    print(f"An update on {distinct_tokens(groups[:LEARNED_GROUPS]):,} distinct tokens: {table}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda", help="cpu rehearses at toy size")
    options = parser.parse_args()
    keep_freed_memory()
    collect_old_garbage_rarely()
    prepare_profiler(options.device)
    asyncio.run(profile(options.device))


if __name__ == "__main__":
    main()
