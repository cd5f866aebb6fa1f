"""Gives each environment its model, and makes a rollout manager of them. Torch is imported only for a local model."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from ramet.config.schema import Config
from ramet.engines.base import ChatModel
from ramet.engines.endpoint.client import Endpoint
from ramet.engines.endpoint.served_template import ServedTemplate
from ramet.errors import ConfigError
from ramet.model.folders import folder_of_model
from ramet.rollout.episode import Route
from ramet.rollout.manager import RolloutManager
from ramet.rollout.replay import NoModel
from ramet.rollout.retries import Retries
from ramet.runtime.http.client import Client
from ramet.session.inputs import Inputs
from ramet.session.scoring import open_judges, open_shaper
from ramet.training.validation import ValidationPlan


def is_ordered(config: Config) -> bool:
    """Whether batches form in an order that does not depend on timing."""
    if config.policy.generation.backend != "local" or config.deterministic is not None:
        return bool(config.deterministic)
    from ramet.model.loading import pick_device

    return pick_device(config.policy).type == "cpu"


async def start_models(inputs: Inputs, name: str, stack: AsyncExitStack, *, ordered: bool) -> Mapping[str, ChatModel]:
    if inputs.config.policy.generation.backend != "vllm_http":
        return open_models(inputs, name, stack, ordered=ordered)
    from ramet.session.local_model import open_vllm_model

    return await open_vllm_model(inputs, name, stack)


def open_models(inputs: Inputs, name: str, stack: AsyncExitStack, *, ordered: bool) -> Mapping[str, ChatModel]:
    """The model called `name`, as each environment sees it, for sampling alone and with no server to launch."""
    policy = inputs.config.policy
    generation = policy.generation
    if generation.backend != "openai":
        from ramet.session.local_model import load_frozen_model

        return load_frozen_model(inputs, name, stack, ordered=ordered)
    for environment, settings in inputs.settings.items():
        for key, reason in settings.without_effect("on an endpoint", "max_total_sequence_length", "use_chat_template"):
            raise ConfigError(f"{inputs.key_of(environment)}.{key}: {reason}")
    problems = [problem for table in inputs.tables for problem in table.problems_on_endpoint()]
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    client = Client(
        str(generation.base_url),
        "the endpoint",
        token=generation.api_key,
        connections=generation.max_connections,
        timeout_s=generation.request_timeout_s,
    )
    stack.push_async_callback(client.close)
    variables = policy.tokenizer.chat_template_kwargs
    models, templates = {}, _served_templates(inputs, name)
    for environment, settings in inputs.settings.items():
        own = generation.model_copy(update={"parse_reasoning": settings.parses_reasoning(generation.parse_reasoning)})
        template = templates.get(environment) or ServedTemplate()
        models[environment] = Endpoint(client, name, own, variables | settings.chat_template_kwargs, template=template)
    return models


def _served_templates(inputs: Inputs, name: str) -> dict[str, ServedTemplate]:
    """An endpoint's name for its model is never looked up on the Hub."""
    settings = inputs.config.policy.tokenizer
    found = settings.name
    if not found:
        folder = folder_of_model(name, "tokenizer.json")
        found = str(folder) if folder and (folder / "tokenizer.json").exists() else None
    if found is None:
        if settings.chat_template:
            raise ConfigError("policy.tokenizer.chat_template: needs policy.tokenizer.name on this endpoint")
        return {}
    from ramet.session.formats import served_templates

    return served_templates(inputs, found)


def manager_for(
    inputs: Inputs, stack: AsyncExitStack, models: Mapping[str, ChatModel] | None, *, ordered: bool = False
) -> RolloutManager:
    """Every command's manager is made here, so none can lack a judge or a stage of shaping.

    Without models, it can only play saved replies back.
    """
    config, shaper = inputs.config, open_shaper(inputs)
    if models is None and any(judge.is_policy for judge in config.judges.values()):
        models = open_models(inputs, config.policy.model_name, stack, ordered=False)
    judges = open_judges(inputs, stack, models)
    routes = {
        name: Route(
            inputs.environments[name],
            models[name] if models else NoModel(),
            settings.max_rollout_turns or config.grpo.max_rollout_turns,
            settings.timeout_s,
            settings.group_timeout_s,
            judges[name],
            settings.on_error,
        )
        for name, settings in inputs.settings.items()
    }
    return RolloutManager(
        routes,
        config.seed,
        shaper,
        Retries(
            config.rollout_failure,
            patience=config.policy.batch_wait_s if ordered else None,
            recovered=inputs.fleet.recovered,
        ),
    )


def validation_plan(inputs: Inputs, *, ordered: bool) -> ValidationPlan:
    grpo = inputs.config.grpo
    return ValidationPlan(
        inputs.validation or {"train": inputs.train},
        count=grpo.val_num_generations_per_prompt,
        sampling=inputs.config.policy.generation.validation,
        limit=grpo.max_val_samples,
        width=grpo.val_batch_size,
        ordered=ordered,
    )
