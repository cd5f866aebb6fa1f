"""From a micro-batch's samples and log-probabilities to the tensors that its loss is made of."""

import reprlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ramet.learner.logprobs import Logprobs
from ramet.learner.loss import LossInputs, Tokens, top_k_kl
from ramet.model.devices import upload
from ramet.records import Sample
from ramet.runtime.hooks import Hook


def tokens_of(samples: Sequence[Sample], logprobs: Logprobs, reference: Tensor | None) -> Tokens:
    current = logprobs.policy

    def column(of: Callable[[Sample], float | Sequence[float]]) -> Tensor:
        values = np.concatenate([np.broadcast_to(of(sample), sample.num_sampled) for sample in samples])
        return upload(values, current.device, current.dtype)

    advantages = column(lambda sample: sample.advantage)
    if any(sample.teacher for sample in samples):
        # The learner's own value, as the sampler's may be stale, or raised by top-k and top-p.
        log_ratio = column(lambda sample: sample.teacher.logprobs if sample.teacher else 0.0) - logprobs.unfiltered
        advantages = advantages + column(_weight_in_advantage) * log_ratio.detach()
    measured = column(lambda sample: sample.prev_logprobs is not None).bool()
    return Tokens(
        lengths=upload([sample.num_sampled for sample in samples], current.device),
        advantages=advantages,
        current=current,
        previous=torch.where(measured, column(lambda sample: sample.prev_logprobs or 0.0), current.detach()),
        sampled=column(lambda sample: sample.logprobs or 0.0),
        unfiltered=logprobs.unfiltered,
        positive=column(lambda sample: sample.reward > 0).bool(),
        reference=reference,
        versions=torch.from_numpy(np.concatenate([turn.versions for sample in samples for turn in sample.turns])),
        entropy=logprobs.entropy,
        distillation=_distillation(samples, logprobs.others) if len(logprobs.others) else None,
        supervised=samples[0].supervised,
    )


def _weight_in_advantage(sample: Sample) -> float:
    teacher = sample.teacher
    return teacher.weight if teacher and teacher.top_ids is None else 0.0


def _distillation(samples: Sequence[Sample], at_top_ids: Tensor) -> Tensor:
    parts = []
    start = 0
    for sample in samples:
        teacher = sample.teacher
        if teacher is None or teacher.top_ids is None:
            parts.append(at_top_ids.new_zeros(sample.num_sampled))
            continue
        student = at_top_ids[start : start + teacher.top_ids.size].view(teacher.top_ids.shape)
        start += teacher.top_ids.size
        target = upload(teacher.top_logprobs, student.device, student.dtype)
        parts.append(teacher.weight * top_k_kl(student, target, teacher.forward_share))
    return torch.cat(parts)


def custom_losses(hook: Hook, samples: Sequence[Sample], tokens: Tokens) -> Tensor:  # [tokens]
    """The hook gets copies, so it may change them in place."""
    losses = []
    start = 0
    for sample in samples:
        own = slice(start, start + sample.num_sampled)
        start = own.stop
        teacher, logprobs = sample.teacher, tokens.current[own]
        inputs = LossInputs(
            logprobs=logprobs.clone(),
            prev_logprobs=tokens.previous[own].clone(),
            sampler_logprobs=tokens.sampled[own].clone(),
            advantages=tokens.advantages[own].clone(),
            reference_logprobs=None if tokens.reference is None else tokens.reference[own].clone(),
            teacher_logprobs=None if teacher is None else tokens.sampled.new_tensor(teacher.logprobs),
        )
        losses.append(_checked(hook, hook(inputs, sample.place), logprobs, sample.place))
    return torch.cat(losses)


def _checked(hook: Hook, result: object, logprobs: Tensor, place: str) -> Tensor:
    """The gradient is tried here, since a fault in the whole backward pass would name neither hook nor row."""
    if not isinstance(result, Tensor) or result.shape != logprobs.shape:
        found = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else reprlib.repr(result)
        raise hook.failure(place, f"returned {found}, not a tensor of shape {list(logprobs.shape)}")
    with hook.calling(place):
        # Zeros, for a rollout that is left out, must not cost a rank its backward pass.
        loss = result + 0 * logprobs
        (gradient,) = torch.autograd.grad(loss.sum(), logprobs, retain_graph=True)
    if not logprobs.isfinite().all():  # Not the hook's fault. The update is dropped, as it is without one.
        return loss
    if not loss.isfinite().all():
        raise hook.failure(place, "returned a NaN or an infinite loss")
    if not gradient.isfinite().all():
        raise hook.failure(place, "returned a loss whose gradient is NaN or infinite")
    if not result.requires_grad and result.any():
        raise hook.failure(place, "returned a loss without a gradient; compute it from logprobs, or return zeros")
    return loss
