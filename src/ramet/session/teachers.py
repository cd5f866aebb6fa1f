"""Opens the environments' teachers. Those that name the same model in the same place share it."""

import sys
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from ramet.engines.vllm.teacher import ServedTeacher
from ramet.envs.route_settings import TeacherSettings
from ramet.errors import ConfigError
from ramet.learner.frozen import FrozenModel
from ramet.model.loading import load_context_length, load_policy, load_tokenizer
from ramet.model.settings import ModelSettings
from ramet.rollout.manager import RolloutManager
from ramet.session.session import Session
from ramet.training.observer import Observer
from ramet.training.teachers import Teacher, TeacherModel, Teachers
from ramet.training.validation import Validator


async def open_teachers(
    session: Session,
    names: Iterable[str],
    manager: RolloutManager,
    tokenizer: Any,
    observer: Observer,
    stack: AsyncExitStack,
) -> Teachers | None:
    """Those of the named environments. `tokenizer` is the policy's."""
    policy = session.config.policy
    opened: dict[object, tuple[TeacherModel, int | None]] = {}
    teachers = {}
    for name in names:
        environment = session.environments[name]
        settings = environment.settings.teacher
        if settings is None:
            continue
        identity = settings.placed(policy), settings.base_url, settings.api_key
        if identity not in opened:
            observer.working(f"loading {settings.model_name}")
            opened[identity] = await _open(f"{environment.key}.teacher", settings, policy, tokenizer, stack)
        model, context = opened[identity]
        stated = environment.settings.max_total_sequence_length or policy.max_total_sequence_length
        needed = stated or load_context_length(policy.model_name) or 0
        if context is not None and context < needed:
            reason = (
                f"must be at most {context}, which is all that its teacher can score, but rollouts may have {needed}"
            )
            raise ConfigError.at(f"{environment.key}.max_total_sequence_length", reason)
        teachers[name] = Teacher(settings, model, context or sys.maxsize, manager.routes[name].model)
    return Teachers(teachers, manager.retries, observer) if teachers else None


async def with_losses(
    validator: Validator, session: Session, weights: str, tokenizer: Any, stack: AsyncExitStack
) -> Validator:
    """For an evaluation, which has no learner: it then measures the environments that give no reward."""
    manager = validator.outages.manager
    objectives = {name: route.objective for name, route in manager.routes.items()}
    taught = [name for name, objective in objectives.items() if objective == "teacher"]
    teachers = await open_teachers(session, taught, manager, tokenizer, validator.observer, stack)
    if "sft" not in objectives.values():
        return replace(validator, teachers=teachers)
    policy = _open_frozen(session.config.policy, weights, tokenizer, stack)
    return replace(validator, teachers=teachers, measure=policy.measure)


async def _open(
    key: str, settings: TeacherSettings, policy: ModelSettings, tokenizer: Any, stack: AsyncExitStack
) -> tuple[TeacherModel, int | None]:
    """The model, and its context length."""
    name, device, precision = settings.placed(policy)
    if settings.base_url:
        served = ServedTeacher(key, settings.base_url, name, settings.api_key)
        stack.push_async_callback(served.close)
        return served, await served.connect(tokenizer)
    different = tokenizer.get_vocab().items() - load_tokenizer(name).get_vocab().items()
    if different:
        token, number = min(different, key=lambda item: item[1])
        reason = (
            f"has another tokenizer than the policy, so it cannot score its tokens: {token!r} is not its id {number}"
        )
        raise ConfigError.at(key, reason)
    placed = {"device": device, "precision": precision}
    return _open_frozen(policy.model_copy(update=placed), name, tokenizer, stack), load_context_length(name)


def _open_frozen(settings: ModelSettings, name: str, tokenizer: Any, stack: AsyncExitStack) -> FrozenModel:
    """`name` is a whole model, or an adapter that is merged as it loads."""
    policy = load_policy(settings.model_copy(update={"lora": None}), name, trainable=False)
    stack.callback(policy.close)
    return FrozenModel(policy, len(tokenizer))
