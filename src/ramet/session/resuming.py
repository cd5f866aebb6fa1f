"""Whether a run can go on from its checkpoint, and what has changed since."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ramet.config.schema import Config, PolicySettings
from ramet.data.stream import TaskStream
from ramet.errors import ConfigError
from ramet.model.fingerprints import MODEL
from ramet.runs.checkpoints import Checkpoint
from ramet.runs.folder import RunFolder
from ramet.runs.setups import Setup, setup_at
from ramet.session.fingerprints import setup_of
from ramet.session.session import Session
from ramet.settings import flattened

logger = logging.getLogger(__name__)

_START = "policy.model_name"


def restored_stream(session: Session, folder: RunFolder, checkpoint: Checkpoint) -> TaskStream:
    """At the checkpoint's position. Raises `ConfigError` if the run cannot go on with this session."""
    now, setups = setup_of(session, session.config.policy.model_name), folder.setups()
    config = setup_at(setups, checkpoint.step).config if setups else now.config
    before = Setup(config, checkpoint.state["fingerprints"])
    _check_start(session, before, now)
    for key, old, new in _changes(before.config, now.config):
        if key.startswith("policy.lora"):
            raise ConfigError(f"{key}: was {old} when the checkpoint was made. Undo that, or use another run_dir")
        logger.info("%s has changed from %s to %s.", key, old, new)
    for name, fingerprint in before.fingerprints.items():
        if now.fingerprints.get(name, fingerprint) != fingerprint:
            effect = "the run goes on from its own weights" if name == MODEL else "results may not be comparable"
            logger.warning("Since the checkpoint, %s has changed; %s.", name, effect)
    return session.stream(checkpoint.state["data"])


def fork_wandb_run(folder: RunFolder) -> None:
    """A copy of a run gets a W&B run of its own, or its steps would go into the original's."""
    ours = folder.path / "wandb" / "id"
    saved = folder.saved_config()
    if saved and ours.exists():
        theirs = Path(saved["run_dir"], "wandb", "id")
        if theirs.exists() and not theirs.samefile(ours) and theirs.read_text() == ours.read_text():
            ours.unlink()


def _check_start(session: Session, before: Setup, now: Setup) -> None:
    config, old_name = session.config, before.config["policy"]["model_name"]
    old, new = before.fingerprints.get(MODEL), now.fingerprints.get(MODEL)
    has_moved = old is not None and old == new
    if old_name != config.policy.model_name and not has_moved:
        raise ConfigError(
            f"{_START}: {config.run_dir} holds a checkpoint of {old_name}, and training there would resume it. Use "
            "another run_dir for another model"
        )
    if config.loss_fn.reference_policy_kl_penalty == 0 and config.policy.lora is None:
        return
    start = Path(config.policy.model_name)
    if start.is_absolute() and not start.exists():
        raise ConfigError(
            f"{_START}: there is no folder {start}, which the KL term or the adapter rests on. Name its new place"
        )
    if old and new and old != new:
        raise ConfigError(
            f"{_START}: its weights have changed since the run began, so the KL term or the adapter would rest on "
            "another model. Restore them, or start a new run_dir from a checkpoint"
        )


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """A key that was added to Ramet after the run began had its default."""
    blank = Config.model_construct(policy=PolicySettings.model_construct(model_name=""))
    defaults = dict(flattened(blank.model_dump(mode="json")))
    olds, news = defaults | dict(flattened(before)), defaults | dict(flattened(now))
    for key in dict.fromkeys([*news, *olds]):
        old, new = olds.get(key), news.get(key)
        is_in_both = key in olds and key in news
        if key not in ("run_dir", "format_version") and old != new and (old or new or is_in_both):
            yield key, old, new
