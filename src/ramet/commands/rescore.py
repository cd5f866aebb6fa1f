"""`ramet rescore`: grades saved rollouts again."""

import logging
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from ramet.config.saved import as_saved
from ramet.errors import ConfigError
from ramet.evaluation.rescoring import Rescorer
from ramet.integrations.gym.rollouts import gym_replies, verdict
from ramet.model.fingerprints import MODEL, model_fingerprint
from ramet.report.commentary import Commentary
from ramet.report.text import shaping_summary
from ramet.runs.folder import RunFolder, has_records
from ramet.runs.saved_rollouts import read_lines
from ramet.runtime.files import check_output
from ramet.session.hosting import start_servers
from ramet.session.manager import open_grader
from ramet.session.session import Session

logger = logging.getLogger(__name__)


async def rescore(session: Session, source: Path, output: Path, stack: AsyncExitStack, *, force: bool) -> int:
    files = [source, *(file for table in session.tables for file in table.source.files)]
    check_output(output, "the output", files, unless=None if force else "--force")
    session = _with_the_sampling_weights(session, source)
    await start_servers(session, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack, ordered=False)
    rescorer = Rescorer(await open_grader(session, stack), session.names, session.tables, gym_replies, verdict)
    result = await rescorer.run(source, output)
    logger.info("Wrote %d rollouts to %s; the reward of %d has changed.", result.lines, output, result.changed)
    logger.info("%s", shaping_summary(result.metrics))
    Commentary(as_saved(session.config), [{"split": "validation", "step": 0, **result.metrics}]).conclude()
    if result.unscored:
        logger.warning("%d rollouts are not scored. The first: %s.", result.unscored, result.first_error)
    return result.lines


def _with_the_sampling_weights(session: Session, source: Path) -> Session:
    """A judge of `model: policy` is the model that made the rollouts, unless the config names a checkpoint."""
    config = session.config
    judge = next((name for name, settings in config.judges.items() if settings.is_policy), None)
    if judge is None or config.policy.generation.backend == "openai":
        return session
    try:
        model = _sampling_weights(source, config.policy.model_name)
    except ConfigError as error:
        raise ConfigError(
            f"judges.{judge}.model: is policy, but {error}. Point policy.model_name at a checkpoint"
        ) from error
    logger.info("The judge %s is %s.", judge, model)
    return session.with_settings(policy=config.policy.model_copy(update={"model_name": model}))


def _sampling_weights(source: Path, configured: str) -> str:
    folder = source.resolve().parent.parent
    is_in_run = source.resolve().parent.name == "rollouts" and has_records(folder)
    start = RunFolder(folder).setups()[0].config["policy"]["model_name"] if is_in_run else None
    if Path(configured).match("checkpoints/step_*/model") and configured != start:
        return configured  # It has been chosen for this.
    turns = (turn for _, _, line in read_lines(source) for turn in line.get("turns", ()))
    steps = sorted({version for turn in turns for version in turn["versions"]}) or [0]
    if len(steps) > 1:
        raise ConfigError(f"the weights of steps {steps[0]} to {steps[-1]} sampled these rollouts")
    (step,) = steps
    if step == 0:
        return _start_of(RunFolder(folder), configured) if is_in_run else configured
    weights = folder / "checkpoints" / f"step_{step}" / "model"
    if is_in_run and weights.is_dir():
        return str(weights)
    raise ConfigError(
        f"the weights of step {step} sampled these rollouts, and there is no checkpoint of it beside them"
    )


def _start_of(folder: RunFolder, configured: str) -> str:
    setup = folder.setups()[0]
    for model in (configured, setup.config["policy"]["model_name"]):
        found = model_fingerprint(model)
        if found == setup.fingerprints.get(MODEL) or (MODEL not in setup.fingerprints and model != configured):
            return str(model)
    raise ConfigError(f"the weights of {model} that sampled these rollouts are no longer there")
