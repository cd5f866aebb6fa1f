"""The rules that span several sections of a config. Each section has its own rules in its `conflicts`."""

from collections.abc import Iterator

from ramet.config.schema import NO_MODEL, Config, Mode
from ramet.config.workspaces import workspace_conflicts
from ramet.envs.settings import ONE_SOURCE
from ramet.judges.settings import GroupJudgeSettings
from ramet.learner.settings import NORMALISATION_KEYS, LossSettings
from ramet.rewards.shaping.settings import ShapingSettings
from ramet.settings import Conflicts, within

_OFF_POLICY = "with grpo.max_trajectory_age_steps above 0"
_SFT_KEYS = (
    "type",
    "args",
    "max_total_sequence_length",
    "chat_template_kwargs",
    "use_chat_template",
    "parse_reasoning",
)


def conflicts_of(config: Config, mode: Mode) -> Conflicts:
    yield from _data(config, mode)
    yield from _scoring(config, mode)
    yield from _objectives(config)
    yield from _sampling(config)
    yield from workspace_conflicts(config)
    if config.loss_fn.truncated_importance_sampling_type and not config.loss.use_importance_sampling_correction:
        yield "loss_fn.truncated_importance_sampling_type", "needs use_importance_sampling_correction: true"
    if config.loss_fn.use_kl_in_reward and config.grpo.adv_estimator.name != "reinforce_plus_plus":
        yield "loss_fn.use_kl_in_reward", "needs grpo.adv_estimator.name: reinforce_plus_plus"
    has_ranks = mode == "train" and config.policy.dtensor_v2_cfg.enabled
    if not (has_ranks or config.policy.generation.vllm_cfg.ray_serve):
        yield from within(
            "cluster", config.cluster.without_effect("without Ray Serve or a sharded learner", "ray_address")
        )
    if mode in ("train", "eval"):
        yield from within("logger", config.logger.missing_extras())
    if mode == "serve":
        yield from _serving(config)
    if mode == "train":
        yield from _training(config)


def _data(config: Config, mode: Mode) -> Conflicts:
    data, env = config.data, config.env
    sources = [("data.train", source) for source in data.train or ()]
    sources += [("data.validation", source) for each in data.validation.values() for source in each]
    for key, source in sources:
        if source.gym and env.nemo_gym is None:
            yield key, "names a Gym dataset, but there is no env.nemo_gym"
        if source.vf and source.vf.partition("/")[0] not in env.vf:
            yield key, f"names the rows of {source.vf!r}, but env.vf has {list(env.vf)}"
    needs_train = mode == "train" or (mode == "eval" and not data.validation)
    if needs_train and data.train is None and not config.takes_vf_data:
        yield "data.train", "is required"


def _scoring(config: Config, mode: Mode) -> Conflicts:
    for name, settings in config.env.named.items():
        if not settings.gives_reward and not settings.teacher and not _is_judged(config, name):
            yield f"env.{name}", ONE_SOURCE
    for key in ShapingSettings.model_fields:
        if hasattr(config.env.nemo_gym, key):
            yield f"env.nemo_gym.{key}", f"belongs under shaping.{key}, where it holds for every environment"
    has_model = config.policy.model_name != NO_MODEL
    if config.shaping.needs_tokenizer and not has_model and config.policy.tokenizer.name is None:
        yield "shaping", "needs a tokenizer for its rules on tags or lengths, so set policy.model_name"
    for name, judge in config.judges.items():
        if judge.is_policy and not has_model:
            yield f"judges.{name}.model", "is policy, but there is no policy.model_name"
        for key, count in _group_sizes(config, mode, judge):
            if judge.comparison_strategy == "neighbours" and count % 2:
                yield key, f"is odd, but the judge {name} pairs neighbours"
            elif count < 2:
                yield key, f"is 1, but the judge {name} compares a prompt's rollouts with each other"


def _is_judged(config: Config, name: str) -> bool:
    names = {name: name, f"{name}_simple_agent": name}
    return any(judge.judges(name, names) for judge in config.judges.values())


def _objectives(config: Config) -> Conflicts:
    """What SFT and distillation rule out."""
    env, grpo, generation = config.env, config.grpo, config.policy.generation
    trains_rewards = bool(env.vf or env.nemo_gym)
    for name, settings in env.named.items():
        teacher = settings.teacher
        if settings.type == "sft":
            unused = [key for key in type(settings).model_fields if key not in _SFT_KEYS]
            yield from within(f"env.{name}", settings.without_effect("with type: sft", *unused))
            for key, judge in config.judges.items():
                if name in (judge.agent_names or ()):
                    yield f"judges.{key}.agent_names", f"names {name}, which is of type sft and samples nothing"
        elif teacher is None or not teacher.replaces_reward:
            trains_rewards |= teacher is None or settings.gives_reward or _is_judged(config, name)
        if teacher and teacher.base_url and not {generation.temperature, generation.validation.temperature} <= {0, 1}:
            yield f"env.{name}.teacher.base_url", "scores only at temperature 1, so the policy must sample at that too"

    if trains_rewards:
        if grpo.num_generations_per_prompt < max(grpo.adv_estimator.min_group_size, 1 + grpo.use_dynamic_sampling):
            yield "grpo.num_generations_per_prompt", "must be at least 2, since a rollout is compared with its siblings"
        return
    unused = ["adv_estimator", "advantage_clip_low", "advantage_clip_high", "use_dynamic_sampling"]
    yield from within("grpo", grpo.without_effect("where no reward is trained on", *unused))
    if config.is_sft:
        unused = [key for key in LossSettings.model_fields if key not in NORMALISATION_KEYS]
        yield from within("loss_fn", config.loss_fn.without_effect("on SFT", *unused))
        yield from config.without_effect("on SFT", "judges", "shaping")
        if config.policy.router_replay.enabled:
            yield "policy.router_replay.enabled", "has no effect on SFT, which samples nothing"
        yield from within("policy.generation", generation.without_effect("on SFT", "backend", "device", "own_process"))
        if grpo.num_generations_per_prompt > 1:
            yield from within(
                "grpo", grpo.without_effect("on SFT, which samples nothing", "num_generations_per_prompt")
            )


def _group_sizes(config: Config, mode: Mode, judge: GroupJudgeSettings) -> Iterator[tuple[str, int]]:
    """The sizes of the groups that the judge will be given, with their keys."""
    if mode in ("train", "serve"):
        yield "grpo.num_generations_per_prompt", config.grpo.num_generations_per_prompt
    if judge.validation != "group":
        return
    if mode == "eval" and config.eval.num_repeats:
        yield "eval.num_repeats", config.eval.num_repeats
    elif mode == "eval" or (mode == "train" and config.data.validates):
        yield "grpo.val_num_generations_per_prompt", config.grpo.val_num_generations_per_prompt


def _sampling(config: Config) -> Conflicts:
    policy, generation = config.policy, config.policy.generation
    if config.deterministic is False:
        yield from within("policy", policy.without_effect("with deterministic: false", "batch_wait_s"))
    repeats = {
        "grpo.val_num_generations_per_prompt": config.grpo.val_num_generations_per_prompt,
        "eval.num_repeats": config.eval.num_repeats or 1,
    }
    for key, count in repeats.items():
        if generation.validation.temperature == 0 and count > 1:
            yield key, "is above 1, but greedy validation repeats one answer"
    if generation.backend == "vllm_http":
        if config.deterministic:
            yield "deterministic", "cannot be true with vLLM, which forms its own batches"
        yield from within("policy", policy.without_effect("with vLLM", "batch_wait_s"))
    if generation.backend == "openai":
        local = ("device", "precision", "share_prefixes", "max_total_sequence_length", "batch_wait_s", "lora")
        yield from within("policy", policy.without_effect("on an endpoint", *local))
        unused = policy.tokenizer.without_effect("on an endpoint", "use_chat_template", "tools_as_text")
        yield from within("policy.tokenizer", unused)


def _serving(config: Config) -> Conflicts:
    if getattr(config.env.nemo_gym, "shards", None):
        yield "env.nemo_gym.shards", "cannot be served, as they start for one run"
    if config.policy.generation.backend == "vllm_http":
        yield "policy.generation.backend", "is vllm_http, which serves itself; here, give its URL with backend: openai"
    if config.env.vf:
        yield "env.vf", "cannot be served as Gym servers, since such an environment plays its episodes itself"
    for name, settings in config.env.named.items():
        if settings.server:
            yield f"env.{name}.server", "must be false here: `ramet serve` is that environment's server"
        if settings.openenv:
            yield f"env.{name}.openenv", "cannot be served as Gym servers, whose clients would not see its observations"


def _training(config: Config) -> Conflicts:
    policy, grpo = config.policy, config.grpo
    if policy.generation.backend == "openai":
        yield "policy.generation.backend", "is openai, but an endpoint's weights cannot be trained"
        yield from within("policy", policy.without_effect("on an endpoint", "dtensor_v2_cfg"))
    yield from within("policy", policy.sharding_conflicts())
    transfer = policy.generation.vllm_cfg.weight_transfer
    if policy.lora and transfer in ("nccl", "ipc"):
        yield "policy.generation.vllm_cfg.weight_transfer", f"cannot be {transfer} with LoRA, whose adapters are files"
    if policy.generation.temperature == 0:
        yield "policy.generation.temperature", "is 0, so all rollouts of a prompt would be the same"
    if grpo.max_trajectory_age_steps:
        yield from _off_policy(config)
    rollouts = grpo.num_prompts_per_step * (1 if config.is_sft else grpo.num_generations_per_prompt)
    per_update = policy.train_global_batch_size or rollouts
    if per_update > rollouts:
        yield "policy.train_global_batch_size", f"is more than the {rollouts} rollouts of a step"
    if config.loss_fn.force_on_policy_ratio and (per_update < rollouts or policy.passes_per_batch > 1):
        yield "loss_fn.force_on_policy_ratio", "is wrong with more than one update for each step"
    if not config.data.validates and not config.takes_vf_data:
        for name in grpo.changed("val_at_start", "val_at_end", "val_period", "stop_at_validation_metric"):
            if getattr(grpo, name):
                yield f"grpo.{name}", "has no effect without data.validation"
        if config.checkpointing.changed("metric_name") and str(config.checkpointing.metric_name).startswith("val:"):
            yield "checkpointing.metric_name", "has no effect without data.validation"


def _off_policy(config: Config) -> Conflicts:
    if config.policy.generation.colocated.enabled:
        yield "policy.generation.colocated.enabled", f"cannot be true {_OFF_POLICY}, which samples while it learns"
    if config.deterministic:
        yield "deterministic", f"cannot be true {_OFF_POLICY}, where timing decides which weights sample a token"
    if not config.loss.use_importance_sampling_correction:
        yield "loss_fn.use_importance_sampling_correction", f"cannot be false {_OFF_POLICY}, as rollouts are off-policy"
    yield from within("policy", config.policy.without_effect(_OFF_POLICY, "batch_wait_s"))
