"""Builds a run's judges from their settings."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from functools import cache

from ramet.engines.base import ChatModel
from ramet.engines.endpoint.client import Endpoint
from ramet.engines.settings import GenerationSettings
from ramet.errors import ConfigError
from ramet.judges.attached import Judge
from ramet.judges.base import Strategy
from ramet.judges.pairwise import PairwiseJudge
from ramet.judges.remote import RemoteJudge
from ramet.judges.settings import REMOTE, GroupJudgeSettings
from ramet.runtime.http.client import Client


def open_judges(
    settings_by_name: Mapping[str, GroupJudgeSettings],
    *,
    seed: int,
    environments: Iterable[str],
    aliases: Mapping[str, str],
    policy: Mapping[str, ChatModel] | None,
    strategies: Mapping[str, Strategy],
    stack: AsyncExitStack,
    load_local_model: Callable[[str, str], ChatModel],
) -> dict[str, list[Judge]]:
    """Each environment's judges. `policy` is keyed by environment, and the user's `strategies` by judge."""
    judges: dict[str, list[Judge]] = {name: [] for name in environments}
    load_once = cache(load_local_model)

    def model_for(name: str, settings: GroupJudgeSettings, judged: list[str]) -> ChatModel:
        if policy and settings.is_policy:
            return policy[judged[0]]
        if settings.base_url is None:
            return load_once(str(settings.model), settings.device)
        client = _client(name, settings, settings.request_timeout_s, stack)
        # The judge retries by itself, and counts those calls.
        return Endpoint(client, str(settings.model), GenerationSettings(extra_body=settings.extra_body), attempts=1)

    for name, settings in settings_by_name.items():
        judged = [environment for environment in judges if settings.judges(environment, aliases)]
        try:
            if settings.calls_a_model:
                model = model_for(name, settings, judged)
                for_duels = PairwiseJudge(settings.for_duels(), model, seed)
                judge = Judge(name, settings, PairwiseJudge(settings, model, seed), for_duels)
            elif settings.type == REMOTE:
                judge = Judge(name, settings, RemoteJudge(_client(name, settings, None, stack), settings.max_retries))
            else:
                judge = Judge(name, settings, strategies[name])
        except ConfigError as error:
            raise ConfigError(f"judges.{name}: {error}") from error
        for environment in judged:
            judges[environment].append(judge)
    return judges


def _client(name: str, settings: GroupJudgeSettings, timeout_s: float | None, stack: AsyncExitStack) -> Client:
    url = str(settings.base_url)
    caller = f"the judge {name}"
    client = Client(url, caller, token=settings.api_key, connections=settings.max_concurrency, timeout_s=timeout_s)
    stack.push_async_callback(client.close)
    return client
