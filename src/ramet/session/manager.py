"""Joins environments, policy, judges and shaping into a rollout manager. Torch is imported only for a local model."""

import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial

from ramet.config.schema import Config
from ramet.engines.base import ChatModel
from ramet.engines.endpoint.build import open_endpoints
from ramet.engines.endpoint.served_template import ServedTemplate
from ramet.engines.settings import BACKENDS
from ramet.envs.builtin.sft import Sft
from ramet.errors import ConfigError
from ramet.judges.build import open_judges
from ramet.model.folders import folder_of_model
from ramet.providers.base import ProvidedEnvironment
from ramet.records import Objective
from ramet.rewards.shaping.pipeline import Shaper
from ramet.rollout.episode import Route
from ramet.rollout.manager import RolloutManager
from ramet.rollout.replay import NoModel
from ramet.rollout.retries import Retries
from ramet.session.rewards import equip_rewards
from ramet.session.session import PolicyModels, Session
from ramet.training.validation import ValidationPlan

logger = logging.getLogger(__name__)


def is_ordered(config: Config) -> bool:
    """Whether batches form in an order that does not depend on timing."""
    if config.policy.generation.backend != "local" or config.deterministic is not None:
        return bool(config.deterministic)
    from ramet.model.loading import pick_device

    return pick_device(config.policy).type == "cpu"


async def open_models(session: Session, name: str, stack: AsyncExitStack, *, ordered: bool = False) -> PolicyModels:
    """The model called `name`, for sampling alone."""
    policy = session.config.policy
    if BACKENDS[policy.generation.backend].takes_tokens:
        from ramet.session.policy import open_frozen_policy

        return await open_frozen_policy(session, name, stack, ordered=ordered)
    for each in session.environments.values():
        unused = each.settings.without_effect("on an endpoint", "max_total_sequence_length", "use_chat_template")
        for key, reason in unused:
            raise ConfigError.at(f"{each.key}.{key}", reason)
    problems = [problem for table in session.tables for problem in table.problems_on_endpoint()]
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    endpoint, templates = open_endpoints(name, policy.generation, stack), _served_templates(session, name)
    models = {}
    for environment, each in session.environments.items():
        variables = policy.tokenizer.chat_template_kwargs | each.settings.chat_template_kwargs
        parse_reasoning = each.settings.parses_reasoning(policy.generation.parse_reasoning)
        models[environment] = endpoint(variables, templates.get(environment) or ServedTemplate(), parse_reasoning)
    return PolicyModels(models)


def _served_templates(session: Session, name: str) -> dict[str, ServedTemplate]:
    """An endpoint's name for its model is never looked up on the Hub."""
    settings, folder = session.config.policy.tokenizer, None
    if not settings.name:
        folder = folder_of_model(name, "tokenizer.json")
    if settings.name or (folder and (folder / "tokenizer.json").exists()):
        from ramet.session.formats import served_templates

        return served_templates(session, settings.name or str(folder))
    if settings.chat_template:
        raise ConfigError.at("policy.tokenizer.chat_template", "needs policy.tokenizer.name on this endpoint")
    return {}


async def open_grader(session: Session, stack: AsyncExitStack) -> RolloutManager:
    """A manager that only plays saved replies back, and so loads the policy only if that is a judge."""
    config, models = session.config, None
    if any(judge.is_policy for judge in config.judges.values()):
        if config.policy.generation.backend == "vllm_http":  # Its servers belong to a run.
            generation = config.policy.generation.model_copy(update={"backend": "local"})
            session = session.with_settings(policy=config.policy.model_copy(update={"generation": generation}))
        models = (await open_models(session, config.policy.model_name, stack)).by_environment
    return build_manager(session, models, stack)


def build_manager(
    session: Session,
    models: Mapping[str, ChatModel] | None,
    stack: AsyncExitStack,
    *,
    ordered: bool = False,
    steps: int | None = None,
) -> RolloutManager:
    """Every command's manager is made here, so none can lack a judge or a shaping stage."""
    config, shaper = session.config, _shaper(session.config)
    equip_rewards(session, steps or config.grpo.max_num_steps, ordered=ordered)
    judges = open_judges(
        config.judges,
        seed=config.seed,
        environments=[name for name, each in session.environments.items() if not isinstance(each.runner, Sft)],
        aliases=session.names,
        policy=models,
        strategies=session.strategies,
        stack=stack,
        load_local_model=partial(_local_model, stack=stack),
    )
    routes = {}
    for name, each in session.environments.items():
        settings, runner = each.settings, each.runner
        routes[name] = Route(
            runner,
            models[name] if models else NoModel(),
            settings.max_rollout_turns or config.grpo.max_rollout_turns,
            settings.timeout_s,
            settings.group_timeout_s,
            judges.get(name, ()),
            settings.on_error,
            _objective(each, is_judged=bool(judges.get(name))),
            only_last_reply=isinstance(runner, Sft) and runner.settings.only_unmask_final,
        )
    batch_wait_s = config.policy.batch_wait_s if ordered else None
    retries = Retries(config.rollout_failure, batch_wait_s=batch_wait_s, recovered=session.fleet.recovered)
    return RolloutManager(routes, config.seed, shaper, retries)


def _objective(environment: ProvidedEnvironment, *, is_judged: bool) -> Objective:
    if isinstance(environment.runner, Sft):
        return "sft"
    teacher = environment.settings.teacher
    has_reward = environment.runner.gives_reward or is_judged
    return "teacher" if teacher and (teacher.replaces_reward or not has_reward) else "reward"


def _local_model(name: str, device: str, stack: AsyncExitStack) -> ChatModel:
    from ramet.engines.local.build import load_chat_model

    return load_chat_model(name, device, stack)


def _shaper(config: Config) -> Shaper:
    for caution in config.shaping.cautions():
        logger.warning("%s", caution)
    if not config.shaping.needs_tokenizer:
        return Shaper(config.shaping, None)
    from ramet.model.loading import load_tokenizer

    try:
        tokenizer = load_tokenizer(config.policy.tokenizer_name)
    except ConfigError as error:
        reason = f"it needs the policy's tokenizer, which policy.tokenizer.name can give: {error}"
        raise ConfigError.at("shaping", reason) from error
    return Shaper(config.shaping, tokenizer)


def validation_plan(session: Session, *, ordered: bool) -> ValidationPlan:
    grpo = session.config.grpo
    return ValidationPlan(
        session.validation or {"train": session.train},
        count=grpo.val_num_generations_per_prompt,
        sampling=session.config.policy.generation.validation,
        limit=grpo.max_val_samples,
        width=grpo.val_batch_size,
        ordered=ordered,
    )
