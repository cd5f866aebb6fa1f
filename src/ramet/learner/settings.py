from typing import Annotated, Literal, TypeAlias

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.runtime.hooks import Hook
from ramet.settings import CodeReference, Conflicts, Keywords, Settings

KlType: TypeAlias = Literal["k1", "k2", "k3"]

NORMALISATION_KEYS = ("token_level_loss", "fixed_length")
WORLD_SIZE_IN_WORDS = "data_parallel_size times context_parallel_size times tensor_parallel_size"
_CLIP_KEYS = ("ratio_clip_min", "ratio_clip_max", "ratio_clip_c")


class OptimizerSettings(Settings):
    lr: NonNegativeFloat = 5e-6
    """AdamW's peak learning rate."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    """AdamW's two decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled weight decay, on every parameter."""


class SchedulerSettings(Settings):
    name: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays between the warm-up and the run's last step."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly over this many steps."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The final learning rate, as a fraction of `lr`."""

    def conflicts(self) -> Conflicts:
        if self.name == "constant":
            yield from self.without_effect("on a constant schedule", "min_lr_ratio")


class ShardingSettings(Settings):
    enabled: bool = False
    """Train in several processes, each with a GPU and a shard of the model. Their number is the product of the data,
    context and tensor parallel sizes. See [the sharded learner](distributed-learner.md)."""
    data_parallel_size: PositiveInt = 1
    """The number of data-parallel ranks. FSDP2 shards weights, gradients and optimiser state over them."""
    context_parallel_size: PositiveInt = 1
    """The number of context-parallel ranks, which split the tokens of one micro-batch, and so its activations. FSDP2
    shards over them too."""
    tensor_parallel_size: PositiveInt = 1
    """The number of tensor-parallel ranks, which split the matrix products of one micro-batch."""
    expert_parallel_size: PositiveInt = 1
    """How many of the same ranks split a layer's experts. Tokens are then sent to the ranks that hold their experts."""
    cpu_offload: bool = False
    """Keep weights, gradients and optimiser state in main memory, and only the running layer on the GPU."""
    timeout_s: PositiveFloat = 1800.0
    """The timeout in seconds for a collective, and for the ranks to start."""
    max_restarts: NonNegativeInt = 3
    """How many times in a row the run restarts from the same checkpoint after a rank has died."""

    @property
    def world_size(self) -> int:
        return self.fsdp_size * self.tensor_parallel_size

    @property
    def fsdp_size(self) -> int:
        """How many ranks have different tokens. FSDP2 shards over them, and adds up their gradients."""
        return self.data_parallel_size * self.context_parallel_size

    @property
    def keeps_layers_whole(self) -> bool:
        """Whether a running layer has plain tensors, which Ramet's kernels can read."""
        return self.tensor_parallel_size == self.expert_parallel_size == 1

    def conflicts(self) -> Conflicts:
        experts = self.expert_parallel_size
        if not self.enabled:
            yield from self.without_effect("without enabled: true", *type(self).model_fields)
        elif experts > 1 and experts % self.tensor_parallel_size:
            yield "expert_parallel_size", f"must be 1 or a multiple of tensor_parallel_size, and is {experts}"
        elif self.world_size % experts:
            ranks = f"{WORLD_SIZE_IN_WORDS}, which is {self.world_size}"
            yield "expert_parallel_size", f"is {experts}, but must divide the number of ranks: {ranks}"


class LearnerSettings(Settings):
    train_global_batch_size: PositiveInt | None = None
    """The number of rollouts in one optimiser update, that is, the minibatch size. Null makes one update per step."""
    passes_per_batch: PositiveInt = 1
    """How many times a step goes over its rollouts, as PPO epochs do."""
    micro_batch_tokens: PositiveInt | None = None
    """The most distinct tokens in one forward and backward pass; a longer rollout gets a pass of its own. Null is
    up to 32,768 for each context-parallel rank, by [a GPU's memory](gpu.md#memory). On a CPU it is 1,280 if one pass
    then takes all, and else 640, or one and a half times the longest rollout if that is more."""
    logprob_chunk_size: PositiveInt = 1024
    """The most positions whose logits exist at once."""
    activation_checkpointing: bool | None = None
    """Recompute each layer in the backward pass, in place of keeping its activations. Null does so for as few
    layers as a GPU's memory requires, and on a CPU only once memory has run out."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip the gradient to this norm."""
    optimizer: OptimizerSettings = OptimizerSettings()
    scheduler: SchedulerSettings = SchedulerSettings()
    dtensor_v2_cfg: ShardingSettings = ShardingSettings()


class LossSettings(Settings):
    ratio_clip_min: NonNegativeFloat = 0.2
    """The PPO ratio is clipped below at 1 minus this."""
    ratio_clip_max: NonNegativeFloat = 0.2
    """The PPO ratio is clipped above at 1 plus this. DAPO's clip-higher is 0.28."""
    ratio_clip_c: Annotated[float, Field(gt=1)] | None = None
    """Dual-clip PPO: the upper bound on the ratio where the advantage is negative. Typically 3."""
    token_level_loss: bool = True
    """Average over all tokens of an update. If false, average within each rollout and then over rollouts."""
    fixed_length: PositiveInt | None = None
    """Dr. GRPO: divide the sum over all tokens by the number of rollouts times this, usually `max_new_tokens`."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of a bonus for the mean entropy of the sampled tokens' distributions, before top-k and top-p."""
    custom: CodeReference | None = None
    """[A function](hooks.md) from one rollout's `ramet.LossInputs` to a loss for each of its sampled tokens, in place
    of the clipped objective."""
    args: Keywords = Field(default_factory=dict)
    """Keyword arguments for `custom`."""
    sequence_level_importance_ratios: bool = False
    """GSPO: one ratio for each rollout, the geometric mean of its tokens' ratios."""
    use_cispo: bool = False
    """CISPO: the clipped ratio is a constant weight, so clipped tokens keep a gradient."""
    disable_ppo_ratio: bool = False
    """REINFORCE: no ratio and no clipping."""
    force_on_policy_ratio: bool = False
    """Fix the ratio at 1. That is only right with one update per step, so a config with more is refused."""
    reference_policy_kl_penalty: NonNegativeFloat = 0.0
    """The coefficient of the KL penalty. Above 0, a frozen copy of `policy.model_name` is loaded as the reference."""
    reference_policy_kl_type: KlType = "k3"
    """The KL estimator."""
    kl_input_clamp_value: PositiveFloat | None = 20.0
    """The bound on the log-ratio that goes into the estimator."""
    kl_output_clamp_value: PositiveFloat | None = 10.0
    """The bound on each token's KL estimate."""
    use_on_policy_kl_approximation: bool = False
    """Weight the KL term by the current probability over the sampler's."""
    use_kl_in_reward: bool = False
    """Subtract the KL term from the reward, not from the objective. Needs `reinforce_plus_plus`."""
    use_importance_sampling_correction: bool | None = None
    """Correct for off-policy rollouts by weighting each token with the learner's probability over the sampler's. Null
    turns it on if `grpo.max_trajectory_age_steps` allows any staleness."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """What happens to an importance weight out of bounds: `tis` clamps it, `icepop` zeroes it, and `seq-mask-tis`
    zeroes a rollout whose geometric mean is out of bounds."""
    truncated_importance_sampling_ratio: PositiveFloat | None = None
    """The upper bound of the importance weight."""
    truncated_importance_sampling_ratio_min: NonNegativeFloat | None = None
    """The lower bound of the importance weight."""
    positive_example_nll_weight: NonNegativeFloat = 0.0
    """The weight of a supervised negative log-likelihood term on the rollouts whose reward is above 0."""

    @property
    def kl_in_loss(self) -> bool:
        return self.reference_policy_kl_penalty > 0 and not self.use_kl_in_reward

    @property
    def trains_every_rollout(self) -> bool:
        """Whether there may be a gradient without an advantage."""
        return self.kl_in_loss or self.entropy_coef > 0 or self.custom is not None

    @property
    def for_demonstrations(self) -> "LossSettings":
        """Cross-entropy is REINFORCE with an advantage of 1."""
        normalisation = {name: getattr(self, name) for name in NORMALISATION_KEYS}
        return LossSettings(disable_ppo_ratio=True, **normalisation)

    def load_custom(self) -> Hook | None:
        return Hook.taking("inputs", "loss_fn.custom", self.custom, self.args) if self.custom else None

    def conflicts(self) -> Conflicts:
        if self.fixed_length:
            yield from self.without_effect("with fixed_length", "token_level_loss")
        if self.custom:
            yield from self.without_effect("with a custom loss", *_CLIP_KEYS, "use_cispo", "disable_ppo_ratio")
        else:
            yield from self.without_effect("without custom", "args")
        if self.sequence_level_importance_ratios and self.token_level_loss:
            yield "sequence_level_importance_ratios", "needs token_level_loss: false"
        if self.use_cispo:
            rivals = ("disable_ppo_ratio", "force_on_policy_ratio", "sequence_level_importance_ratios", "ratio_clip_c")
            for name in self.changed(*rivals, "token_level_loss"):
                yield name, "cannot be changed together with use_cispo"
        if self.disable_ppo_ratio:
            yield from self.without_effect("with disable_ppo_ratio", *_CLIP_KEYS, "force_on_policy_ratio")
        if not self.reference_policy_kl_penalty:
            kl_keys = ("reference_policy_kl_type", "kl_input_clamp_value", "kl_output_clamp_value", "use_kl_in_reward")
            condition = "while reference_policy_kl_penalty is 0"
            yield from self.without_effect(condition, *kl_keys, "use_on_policy_kl_approximation")
        elif self.use_kl_in_reward:
            yield from self.without_effect("with use_kl_in_reward", "use_on_policy_kl_approximation")
        yield from self._truncation_conflicts()

    def _truncation_conflicts(self) -> Conflicts:
        key = "truncated_importance_sampling_type"
        high_key = "truncated_importance_sampling_ratio"
        low_key = f"{high_key}_min"
        kind = self.truncated_importance_sampling_type
        low, high = self.truncated_importance_sampling_ratio_min, self.truncated_importance_sampling_ratio
        if kind is None:
            yield from self.without_effect(f"without {key}", high_key, low_key)
            return
        if high is None:
            yield high_key, f"is required by {kind}"
        if low is None and kind != "tis":
            yield low_key, f"is required by {kind}"
        if low is not None and high is not None and low > high:
            yield low_key, f"is above {high_key} ({high})"
        if kind == "seq-mask-tis" and self.sequence_level_importance_ratios:
            yield key, "seq-mask-tis cannot be combined with sequence_level_importance_ratios"
