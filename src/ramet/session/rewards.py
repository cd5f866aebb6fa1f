"""Gives weighted rewards the tokenizer and the models that they need. Torch is imported only for those."""

from functools import cache
from typing import Any

from ramet.config.schema import NO_MODEL, Config
from ramet.engines.settings import BACKENDS
from ramet.envs.reward_model import RewardModel
from ramet.envs.weighted import WeightedRewards
from ramet.model.settings import RewardModelSettings
from ramet.runtime.references import blaming
from ramet.session.session import Session


def equip_rewards(session: Session, max_steps: int, *, ordered: bool) -> None:
    """Environments with the same reward model share it, and its batches."""

    @cache
    def load(settings: RewardModelSettings) -> RewardModel:
        from ramet.model.classifier import Classifier

        return RewardModel(Classifier(settings), ordered=ordered)

    tokenizer = cache(lambda: _tokenizer(session.config))
    for name, settings in session.config.env.named.items():
        runner = session.environments[name].runner if settings.is_weighted else None
        if isinstance(runner, WeightedRewards):
            runner.max_steps = max_steps
            runner.tokenizer = tokenizer() if settings.reward_funcs else None
            if settings.reward_model:
                with blaming(f"env.{name}.reward_model", settings.reward_model.model_name):
                    runner.model = load(settings.reward_model.unweighted)


def _tokenizer(config: Config) -> Any:
    if not BACKENDS[config.policy.generation.backend].takes_tokens or config.policy.tokenizer_name == NO_MODEL:
        return None
    from ramet.model.loading import load_tokenizer

    return load_tokenizer(config.policy.tokenizer_name)
