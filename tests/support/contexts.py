"""Batches that try context parallelism, by step. Ranks import them from here."""

from dataclasses import replace
from random import Random

import numpy as np

from ramet.records import TeacherScores
from support.models import VOCABULARY
from support.samples import random_samples, sample


def every_objective(step):
    """A third is demonstrations, and a third has a teacher's top tokens."""
    samples, random = random_samples(Random(step)), np.random.default_rng(step)
    for index in range(0, len(samples) - 1, 3):
        shape = samples[index].num_sampled, 3
        top_ids = random.integers(VOCABULARY // 3, size=shape) * 3 + np.arange(3)
        teacher = TeacherScores(-random.random(shape[0]), top_ids, -2 - random.random(shape), forward_share=0.5)
        samples[index] = replace(samples[index], teacher=teacher)
        samples[index + 1] = replace(samples[index + 1], advantage=1.0, supervised=True)
    return samples


def coupled_loss(inputs):
    """A hook in which each token's loss depends on all of its rollout's, and on the reference."""
    scale = 1 + inputs.logprobs.mean().exp()
    return (inputs.logprobs - inputs.reference_logprobs).square() - scale * inputs.advantages * inputs.logprobs


def few_nodes(step):
    """As many as the step's number, of which one makes logits."""
    return [sample(range(5, 5 + step), [9])]


def long_prompt(step):
    """Its rollouts share it, in one micro-batch or across several."""
    random = Random(step)
    prompt = random.choices(range(VOCABULARY), k=120)
    return [sample(prompt, random.choices(range(VOCABULARY), k=30), n - 1.5) for n in range(4)]


def long_rollout(step):
    return long_prompt(step)[:1]
