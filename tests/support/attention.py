"""Attention by one dense mask, which every other kind must equal."""

import numpy as np
import torch

from ramet.engines.local.scheduler import Scheduler
from ramet.engines.local.sequence import Sequence
from support.engines import request


def dense_attention(runs, query, key, value, options):
    scale, window, chunk = options.scale, options.reach.window, options.reach.chunk
    paths = [run.path[: depth + 1] for run in runs for depth in run.depths]
    if window:
        paths = [path[-window:] for path in paths]
    if chunk:
        paths = [path[(len(path) - 1) // chunk * chunk :] for path in paths]
    seen = torch.tensor(np.array([np.isin(np.arange(len(key)), path) for path in paths]), device=query.device)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = (scale or query.shape[2] ** -0.5) * torch.einsum("qhw,khw->hqk", query, key)
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.masked_fill(~seen, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., : len(key)], value)


def decoding_plan(random, length, siblings):
    """The first decoding pass of some groups of very unlike sizes, and each row's path."""

    def tokens(low, high):
        return random.choices(range(50), k=random.randint(low, high))

    system, prompts = tokens(0, length // 2), []
    for group in range(random.randint(1, 3)):
        prompt = system + tokens(length // 2 + 1, length)
        prompts += [prompt + tokens(0, length * (n % 2)) for n in range(random.randint(1 if group else 3, siblings))]
    prompts.append(tokens(1, 3))
    random.shuffle(prompts)
    sequences = [Sequence(request(prompt)) for prompt in prompts]
    scheduler = Scheduler(1 << 20, 1 << 20, len(sequences))
    scheduler.plan(sequences)
    for sequence in sequences:
        sequence.append(50 + random.randrange(4), 0.0, 0)
    plan = scheduler.plan(sequences)
    earlier = dict(plan.new_paths)
    return plan, [np.r_[earlier[row], slot] for row, slot in zip(plan.table_rows, plan.slots, strict=True)]
