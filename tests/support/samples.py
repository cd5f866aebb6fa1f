"""Samples for the learner, and a learner that shows the gradient it applies."""

import asyncio
from dataclasses import replace

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ramet.learner.local import LocalLearner
from ramet.learner.passes import Objective
from ramet.learner.settings import LearnerSettings, LossSettings
from ramet.records import Sample, Sampling, Turn
from support.models import VOCABULARY, gradient, plain_logprobs, tiny_tokenizer


def turn(prompt_ids, token_ids):
    return Turn(tuple(prompt_ids), tuple(token_ids), (0.0,) * len(token_ids), (0,) * len(token_ids), "length")


def sample(prompt_ids, token_ids, advantage=1.0):
    return Sample((turn(prompt_ids, token_ids),), reward=advantage, advantage=advantage)


def random_samples(random):
    """Groups under one system prompt, with equal openings, repeats, later turns and rewritten histories."""

    def tokens(low, high, alphabet=VOCABULARY):
        return [random.randrange(alphabet) for _ in range(random.randint(low, high))]

    system, samples = tokens(0, 8), []
    for _ in range(random.randint(1, 3)):
        prompt = system + tokens(1, 8)
        for _ in range(random.randint(2, 4)):
            turns, context = [], prompt
            for _ in range(random.choice([1, 1, 2, 3])):
                turns.append(turn(context, tokens(1, 6, alphabet=random.choice([2, VOCABULARY]))))
                context = context + list(turns[-1].token_ids)
                context = context[: random.choice([len(context), random.randint(1, len(context))])] + tokens(0, 3)
            samples.append(Sample(tuple(turns), reward=0.0, advantage=random.gauss(0, 1)))
    random.shuffle(samples)
    return samples


def as_sampled_by(module, samples):
    """The samples with the log-probabilities that the module would have reported."""

    def reported(turn):
        return replace(turn, logprobs=tuple(plain_logprobs(module, turn.prompt_ids, turn.token_ids).tolist()))

    return [replace(sample, turns=tuple(map(reported, sample.turns))) for sample in samples]


def plain_gradient(module, samples):
    """The policy gradient of its trained weights, from one stock pass for each turn."""
    total = sum(sample.num_sampled for sample in samples)
    for sample in samples:
        for turn in sample.turns:
            (-sample.advantage * plain_logprobs(module, turn.prompt_ids, turn.token_ids).sum() / total).backward()
    return gradient(weight for weight in module.parameters() if weight.requires_grad)


def learner_for(policy, *, loss=None, sampling=None, reference=None, total_steps=10, activations=None, **settings):
    loss = LossSettings(**loss or {})
    objective = Objective(loss, sampling or Sampling(), reference, loss.load_custom())
    settings = LearnerSettings.model_validate({"max_grad_norm": None, **settings})
    return LocalLearner(policy, tiny_tokenizer(), settings, objective, total_steps, activations)


def train(learner, samples, step=1):
    """The update, and each gradient that reached the optimiser."""
    gradients = []

    def watch(optimizer, *_):
        gradients.append(gradient(optimizer.param_groups[0]["params"]))

    with register_optimizer_step_pre_hook(watch):
        return asyncio.run(learner.train(samples, step)), gradients
