"""Builds a run's judges and its shaper. Torch and transformers are imported only if one of them needs a model."""

import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack

from ramet.engines.base import ChatModel
from ramet.engines.endpoint.client import Endpoint
from ramet.engines.settings import GenerationSettings
from ramet.errors import ConfigError
from ramet.judges.attached import Judge
from ramet.judges.base import Strategy
from ramet.judges.pairwise import PairwiseJudge
from ramet.judges.remote import RemoteJudge
from ramet.judges.settings import REMOTE, GroupJudgeSettings
from ramet.rewards.shaping.pipeline import Shaper
from ramet.runtime.http.client import Client
from ramet.session.inputs import Inputs

logger = logging.getLogger(__name__)


def open_shaper(inputs: Inputs) -> Shaper:
    settings, policy, tokenizer = inputs.config.shaping, inputs.config.policy, None
    for caution in settings.cautions():
        logger.warning("%s", caution)
    if settings.needs_tokenizer:
        from ramet.model.loading import load_tokenizer

        try:
            tokenizer = load_tokenizer(policy.tokenizer.name or policy.model_name)
        except ConfigError as error:
            raise ConfigError(
                f"shaping: it needs the policy's tokenizer, which policy.tokenizer.name can give: {error}"
            ) from error
    return Shaper(settings, tokenizer)


def open_judges(
    inputs: Inputs, stack: AsyncExitStack, policy: Mapping[str, ChatModel] | None
) -> dict[str, list[Judge]]:
    """Each environment's judges. A model that several of them name is loaded once."""
    judges: dict[str, list[Judge]] = {name: [] for name in inputs.settings}
    loaded: dict[tuple[str, str], ChatModel] = {}
    for name, settings in inputs.config.judges.items():
        judged = [environment for environment in judges if settings.judges(environment, inputs.names)]
        strategy: Strategy
        for_duels = None
        try:
            if settings.calls_a_model:
                model = policy[judged[0]] if policy and settings.is_policy else _model(name, settings, stack, loaded)
                strategy = PairwiseJudge(settings, model, inputs.config.seed)
                for_duels = PairwiseJudge(settings.for_duels(), model, inputs.config.seed)
            elif settings.type == REMOTE:
                strategy = remote = RemoteJudge(name, settings)
                stack.push_async_callback(remote.client.close)
            else:
                strategy = inputs.strategies[name]
        except ConfigError as error:
            raise ConfigError(f"judges.{name}: {error}") from error
        judge = Judge(name, settings, strategy, for_duels)
        for environment in judged:
            judges[environment].append(judge)
    return judges


def _model(
    name: str, settings: GroupJudgeSettings, stack: AsyncExitStack, loaded: dict[tuple[str, str], ChatModel]
) -> ChatModel:
    if settings.base_url is None:
        from ramet.session.local_model import load_judge

        if (key := (str(settings.model), settings.device)) not in loaded:
            loaded[key] = load_judge(*key, stack)
        return loaded[key]
    client = Client(
        settings.base_url,
        f"the judge {name}",
        token=settings.api_key,
        connections=settings.max_concurrency,
        timeout_s=settings.request_timeout_s,
    )
    stack.push_async_callback(client.close)
    # The judge tries again by itself, and counts those calls.
    return Endpoint(client, str(settings.model), GenerationSettings(extra_body=settings.extra_body), attempts=1)
