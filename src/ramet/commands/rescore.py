"""Builds the parts of a rescoring, and runs them."""

import logging
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from ramet.config.saved import as_saved
from ramet.errors import ConfigError
from ramet.evaluation.rescoring import Rescorer
from ramet.model.folders import folder_of_model
from ramet.report.commentary import Commentary
from ramet.report.text import shaping_summary
from ramet.runs.folder import RunFolder, has_records
from ramet.runs.saved_rollouts import read_lines
from ramet.runtime.files import check_output
from ramet.session.fingerprints import MODEL, model_fingerprint
from ramet.session.hosting import host
from ramet.session.inputs import Inputs
from ramet.session.routes import manager_for

logger = logging.getLogger(__name__)


async def rescore(inputs: Inputs, source: Path, output: Path, stack: AsyncExitStack, *, force: bool) -> int:
    files = [source, *(file for table in inputs.tables for file in table.source.files)]
    check_output(output, "the output", files, unless=None if force else "--force")
    _judge_with_the_sampling_weights(inputs, source)
    await host(inputs, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack, ordered=False)
    result = await Rescorer(manager_for(inputs, stack, None), inputs.names, inputs.tables).run(source, output)
    logger.info("Wrote %d rollouts to %s; the reward of %d has changed.", result.lines, output, result.changed)
    logger.info("%s", shaping_summary(result.metrics))
    Commentary(as_saved(inputs.config), [{"split": "validation", "step": 0, **result.metrics}]).conclude()
    if result.unscored:
        logger.warning("%d rollouts are not scored. The first: %s.", result.unscored, result.first_error)
    return result.lines


def _judge_with_the_sampling_weights(inputs: Inputs, source: Path) -> None:
    """A judge of `model: policy` is the model that made the rollouts, unless the config names a checkpoint."""
    config = inputs.config
    judge = next((name for name, settings in config.judges.items() if settings.is_policy), None)
    if judge is None or config.policy.generation.backend == "openai":
        return
    try:
        model = _sampling_weights(source, config.policy.model_name)
    except ConfigError as error:
        raise ConfigError(
            f"judges.{judge}.model: is policy, but {error}. Point policy.model_name at a checkpoint"
        ) from error
    logger.info("The judge %s is %s.", judge, model)
    inputs.config = config.model_copy(update={"policy": config.policy.model_copy(update={"model_name": model})})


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
    if is_in_run and (weights := folder / "checkpoints" / f"step_{step}" / "model").is_dir():
        return str(weights)
    raise ConfigError(
        f"the weights of step {step} sampled these rollouts, and there is no checkpoint of it beside them"
    )


def _start_of(folder: RunFolder, configured: str) -> str:
    setup = folder.setups()[0]
    for model in (configured, setup.config["policy"]["model_name"]):
        found = model_fingerprint(folder_of_model(model))
        if found == setup.fingerprints.get(MODEL) or (MODEL not in setup.fingerprints and model != configured):
            return str(model)
    raise ConfigError(f"the weights of {model} that sampled these rollouts are no longer there")
