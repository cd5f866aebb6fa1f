"""The clipped policy-gradient loss and its variants, over the sampled tokens of a micro-batch.

There is no padding and no mask: a token that must not be trained is not there. Every denominator covers the whole
optimiser update, so the losses and gradients of micro-batches simply add.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.learner.settings import KlType, LossSettings

_EPSILON = 1e-8
_LEAST_MASS = 1e-6
"""Below this, what float32 probabilities leave of 1 is rounding."""

KL_ESTIMATORS: dict[KlType, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: -log_ratio,
    "k2": lambda log_ratio: log_ratio.square() / 2,
    "k3": lambda log_ratio: log_ratio.expm1() - log_ratio,
}


@dataclass(frozen=True, slots=True)
class Totals:
    """Counts over a whole update, including the samples that were spared a pass."""

    tokens: int
    samples: int
    positive_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Tokens:
    """Tensors of shape [tokens], sample after sample, apart from `lengths`."""

    lengths: Tensor  # [samples]
    advantages: Tensor
    current: Tensor
    """Log-probabilities under the weights being trained, with gradient."""
    previous: Tensor
    """Log-probabilities before this step's first update."""
    sampled: Tensor
    """Log-probabilities as the sampler reported them."""
    unfiltered: Tensor
    """`current` before top-k and top-p."""
    positive: Tensor
    """Whether the token's rollout has a reward above 0."""
    versions: Tensor
    """The weight version that sampled each token. This tensor stays on the host."""
    reference: Tensor | None
    entropy: Tensor | None = None
    distillation: Tensor | None = None
    """The weighted KL to a teacher over its top tokens, with gradient. It is 0 for tokens without one."""
    supervised: bool = False

    def spread(self, per_sample: Tensor) -> Tensor:  # [samples] -> [tokens]
        return per_sample.repeat_interleave(self.lengths, output_size=len(self.current))

    def sample_sum(self, values: Tensor) -> Tensor:  # [tokens] -> [samples]
        owners = self.spread(torch.arange(len(self.lengths), device=values.device))
        return values.new_zeros(len(self.lengths)).index_add(0, owners, values)

    def sample_mean(self, values: Tensor) -> Tensor:  # [tokens] -> [samples]
        return self.sample_sum(values) / self.lengths


@dataclass(frozen=True, slots=True)
class LossInputs:
    """What a custom loss is given for one rollout. Each tensor has a value for each sampled token."""

    logprobs: Tensor
    """Under the weights being trained. Only this one carries the gradient."""
    prev_logprobs: Tensor
    """Before this step's first update."""
    sampler_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Loss:
    """A micro-batch's share of the loss and of its KL term, and the parts that metrics are made of."""

    value: Tensor
    kl: Tensor
    ratio: Tensor  # [tokens]
    clipped_ratio: Tensor  # [tokens]
    weights: Tensor  # [tokens], the importance weights after truncation, whether or not they are applied
    out_of_bounds: Tensor | None  # [tokens], or [samples] where whole samples are judged


def policy_loss(settings: LossSettings, tokens: Tokens, totals: Totals, custom: Tensor | None = None) -> Loss:
    """`custom` has each token's loss, in place of the surrogate."""

    def reduce(values: Tensor) -> Tensor:
        if settings.fixed_length:
            return values.sum() / (totals.samples * settings.fixed_length)
        if settings.token_level_loss:
            return values.sum() / (totals.tokens + _EPSILON)
        return tokens.sample_mean(values).sum() / (totals.samples + _EPSILON)

    previous = tokens.current.detach() if settings.force_on_policy_ratio else tokens.previous
    log_ratio = tokens.current - previous
    if settings.sequence_level_importance_ratios:
        log_ratio = tokens.spread(tokens.sample_mean(log_ratio))
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - settings.ratio_clip_min, 1 + settings.ratio_clip_max)
    terms = _surrogate(settings, tokens, ratio, clipped) if custom is None else custom
    weights, out_of_bounds = _importance_weights(settings, tokens, previous - tokens.sampled)
    value = reduce(terms * weights if settings.use_importance_sampling_correction else terms)
    if tokens.distillation is not None:
        value = value + reduce(tokens.distillation)
    if tokens.entropy is not None:
        value = value - settings.entropy_coef * tokens.entropy.sum() / totals.tokens

    kl = value.new_zeros(())
    if settings.kl_in_loss:
        kl = reduce(_kl_term(settings, tokens))
        value = value + settings.reference_policy_kl_penalty * kl
    if settings.positive_example_nll_weight:
        nll = -tokens.current.where(tokens.positive, 0).sum() / (totals.positive_tokens + _EPSILON)
        value = value + settings.positive_example_nll_weight * nll
    return Loss(value, kl.detach(), ratio.detach(), clipped.detach(), weights, out_of_bounds)


def top_k_kl(student: Tensor, teacher: Tensor, forward_share: float) -> Tensor:  # 2 x [tokens, top_k] -> [tokens]
    """From log-probabilities of the teacher's top tokens. All other tokens count as one, so both sum to 1."""
    student, teacher = _with_rest(student), _with_rest(teacher)
    forward = (teacher.exp() * (teacher - student)).sum(-1)
    reverse = (student.exp() * (student - teacher)).sum(-1)
    return forward_share * forward + (1 - forward_share) * reverse


def _with_rest(logprobs: Tensor) -> Tensor:  # [tokens, top_k] -> [tokens, top_k + 1]
    rest = -logprobs.logsumexp(-1, keepdim=True).expm1()
    return torch.cat([logprobs, rest.clamp(min=_LEAST_MASS).log()], dim=-1)


def kl_estimate(settings: LossSettings, log_ratio: Tensor, weight: Tensor | None = None) -> Tensor:
    """The clamped estimate for each token, from the reference's log-probability minus the policy's."""
    bounded = _bound(log_ratio, settings.kl_input_clamp_value)
    estimate = KL_ESTIMATORS[settings.reference_policy_kl_type](bounded)
    if weight is not None:
        estimate = estimate * torch.where(bounded == log_ratio, weight, weight.detach())
    return _bound(estimate, settings.kl_output_clamp_value)


def _surrogate(settings: LossSettings, tokens: Tokens, ratio: Tensor, clipped: Tensor) -> Tensor:
    advantages = tokens.advantages
    if settings.disable_ppo_ratio:
        return -advantages * tokens.current
    if settings.use_cispo:
        return -advantages * clipped.detach() * tokens.current
    terms = torch.maximum(-advantages * ratio, -advantages * clipped)
    if settings.ratio_clip_c is not None:
        terms = torch.where(advantages < 0, torch.minimum(terms, -advantages * settings.ratio_clip_c), terms)
    return terms


def _importance_weights(settings: LossSettings, tokens: Tokens, log_ratio: Tensor) -> tuple[Tensor, Tensor | None]:
    """The learner's probability over the sampler's for each token, and which weights were out of bounds."""
    per_sequence = settings.sequence_level_importance_ratios
    weights = (tokens.sample_sum(log_ratio) if per_sequence else log_ratio).exp()
    kind = settings.truncated_importance_sampling_type
    low = settings.truncated_importance_sampling_ratio_min or 0.0
    high = settings.truncated_importance_sampling_ratio
    outside = None
    # Truncation comes first, so that a long rollout's overflowing weight is clamped and not dropped.
    if kind is not None and high is not None:
        judged = tokens.sample_mean(log_ratio).exp() if kind == "seq-mask-tis" else weights
        outside = ~((judged >= low) & (judged <= high))
        if kind == "tis":
            weights = weights.clamp(low, high)
        else:
            weights = weights.masked_fill(tokens.spread(outside) if kind == "seq-mask-tis" else outside, 0)
    weights = weights.nan_to_num(0.0, 0.0, 0.0)
    return tokens.spread(weights) if per_sequence else weights, outside


def _kl_term(settings: LossSettings, tokens: Tokens) -> Tensor:
    assert tokens.reference is not None
    # The weight is 1 in value, but its gradient accounts for the tokens' being drawn from the policy itself.
    log_weight = tokens.unfiltered - tokens.unfiltered.detach()
    if settings.use_on_policy_kl_approximation:
        log_weight = log_weight + (tokens.current.detach() - tokens.sampled)
    usable = log_weight.detach().exp().isfinite()
    weight = log_weight.masked_fill(~usable, -torch.inf).exp()
    return kl_estimate(settings, tokens.reference - tokens.unfiltered, weight)


def _bound(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)
