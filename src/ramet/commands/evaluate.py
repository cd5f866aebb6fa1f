"""`ramet eval`: scores a model, and compares it with a baseline."""

import gc
import json
import logging
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from pathlib import Path

from ramet.commands.baselines import PLACEMENT, earlier_rollouts
from ramet.config.saved import as_runnable
from ramet.errors import ConfigError, RunError
from ramet.evaluation.comparison import compare
from ramet.integrations.gym.output import gym_paths, write_gym_files
from ramet.model.fingerprints import whole_fingerprint
from ramet.records import Metrics, RunResult, main_metric
from ramet.report.text import comparison_summary
from ramet.runs.checkpoints import Checkpoints
from ramet.runs.finished_groups import FinishedGroups
from ramet.runs.folder import RunFolder
from ramet.runs.setups import Setup
from ramet.runtime.encoding import dumps
from ramet.runtime.files import check_output, replace_file
from ramet.session.fingerprints import setup_of
from ramet.session.hosting import start_servers
from ramet.session.manager import build_manager, is_ordered, open_models, validation_plan
from ramet.session.run import Run
from ramet.session.session import Session
from ramet.settings import flattened
from ramet.training.outages import Outages
from ramet.training.validation import ValidationPlan, Validator
from ramet.training.watchdog import Watchdog

logger = logging.getLogger(__name__)


async def evaluate(run: Run) -> RunResult:
    config, settings = run.session.config, run.session.config.eval
    checkpoint = Checkpoints(run.folder.path, config.checkpointing).latest()
    if checkpoint:
        raise ConfigError(
            f"run_dir: {run.folder.path} holds a training run. Give the evaluation a run_dir of its own; to evaluate "
            f"the trained model, add policy.model_name={checkpoint.model_dir}"
        )
    plan = _plan(run.session)
    if settings.gym_output:
        sources = [*(table.source for tables in plan.sets.values() for table in tables), *(config.data.train or ())]
        for path in gym_paths(settings.gym_output):
            files = (file for source in sources for file in source.files)
            check_output(path, "eval.gym_output", files, unless=None if settings.overwrite else "eval.overwrite=true")
    await start_servers(run.session, run.folder.path, run.stack, ordered=plan.ordered)
    baseline = await _baseline(run, plan, settings.baseline) if settings.baseline else None
    metrics = await _evaluate(run, plan, config.policy.model_name, run.folder)

    rollouts = run.folder.rollouts_path("validation", 0)
    if settings.gym_output:
        write_gym_files(rollouts, settings.gym_output, plan.all_tasks(), config.policy.model_name)
        logger.info("The rollouts are also in %s, in Gym's form.", settings.gym_output)
    if baseline:
        comparison = compare(rollouts, baseline)
        replace_file(run.folder.path / "comparison.json", json.dumps(comparison, indent=1).encode())
        logger.info("Beside %s:\n%s", settings.baseline, comparison_summary(comparison))
        metrics = metrics | {f"comparison/{name}": value for name, value in comparison["all"].items()}
    return RunResult(run.folder.path, 0, metrics, None)


def _plan(session: Session) -> ValidationPlan:
    settings, grpo = session.config.eval, session.config.grpo
    plan = validation_plan(session, ordered=is_ordered(session.config))
    count = settings.num_repeats or plan.count
    limit = settings.limit or (plan.limit if grpo.changed("max_val_samples") else None)
    width = max(1, settings.concurrency // count)
    return replace(plan, count=count, limit=limit, width=width, takes_first=settings.limit is not None)


async def _baseline(run: Run, plan: ValidationPlan, baseline: str) -> Path:
    """The rollouts to compare with."""
    earlier = RunFolder(Path(baseline))
    if earlier.path == run.folder.path:
        raise ConfigError("eval.baseline: is this evaluation's own run_dir")
    if (earlier.path / "rollouts").is_dir() and earlier.saved_config():
        return await earlier_rollouts(run.session, earlier)
    if "/" in baseline and earlier.path.parent.is_dir() and not earlier.path.exists():
        raise ConfigError(f"eval.baseline: there is no folder {baseline}")
    if run.session.config.policy.generation.vllm_cfg.urls:
        raise ConfigError("eval.baseline: running vLLM servers hold one model, so name an earlier evaluation's folder")
    with RunFolder(run.folder.path / "baseline") as folder:
        # A baseline that has finished is kept for as long as the evaluation after it has not.
        await _evaluate(run, plan, baseline, folder, keep=not _finished(run.folder))
        return folder.rollouts_path("validation", 0)


async def _evaluate(run: Run, plan: ValidationPlan, model: str, folder: RunFolder, *, keep: bool = False) -> Metrics:
    """Resumes an evaluation with the same config that did not finish. With `keep`, also one that did."""
    async with AsyncExitStack() as stack:
        stack.callback(gc.collect)
        run.display.working(f"loading {model}")
        models = await open_models(run.session, model, stack, ordered=plan.ordered)
        manager = build_manager(run.session, models.by_environment, stack, ordered=plan.ordered)
        setup, config = setup_of(run.session, model), as_runnable(run.session.config)
        setup.fingerprints["the model's files"] = whole_fingerprint(model)
        if folder is not run.folder:
            config["policy"]["model_name"] = model
        is_same = [_decisive(each) for each in folder.setups()[-1:]] == [_decisive(setup)]
        if is_same and (keep or not _finished(folder)):
            folder.rewind(0, {"metrics.jsonl": 0, "ledger.jsonl": 0}, keep=False)
            folder.describe(config, [setup])
        else:
            folder.start(config, setup)
        folder.write_tokenizer(models.tokenizer)
        (folder.path / "rollouts").mkdir(exist_ok=True)
        earlier = stack.enter_context(closing(FinishedGroups(folder.rollouts_path("validation", 0), plan.count)))
        if len(earlier):
            logger.info("Resuming: %d of %d prompts are done.", len(earlier), plan.size)
        commentary = run.follow_metrics() if folder is run.folder else None
        sources = _reference_folders(run, model)
        watchdog = Watchdog(run.display, run.session.config.stall_watchdog, manager.awaited)
        await stack.enter_async_context(watchdog.watching())
        outages = Outages(manager, watchdog)
        validator = Validator(
            plan, outages, folder, watchdog, strict=True, finished=earlier.record, reference_folders=sources
        )
        if models.tokenizer and any(route.objective != "reward" for route in manager.routes.values()):
            from ramet.session.teachers import with_losses

            validator = await with_losses(validator, run.session, model, models.tokenizer, stack)
        asked = await validator.prepare()
        if asked and folder is run.folder:
            logger.warning(
                "%d prompts have no reference answer, so the model is judged against itself and wins about half the "
                "time. Give the rows a reference_answer, or name the model to beat as eval.baseline.",
                asked,
            )
        metrics = await validator.run(step=0)
        earlier.path.unlink()
    if commentary:
        commentary.conclude()
    if main_metric(metrics) is None:
        raise RunError(f"no rollout could be scored. The first: {validator.first_error}")
    return metrics


def _reference_folders(run: Run, model: str) -> list[Path]:
    """Where a starting model's answers may lie: with the baseline, or in the run that a checkpoint comes from."""
    baseline = run.session.config.eval.baseline
    if baseline:
        return [Path(baseline), run.folder.path / "baseline"]
    return [folder.parent for folder in Path(model).parents[1:2] if folder.name == "checkpoints"]


def _finished(folder: RunFolder) -> bool:
    path = folder.path / "metrics.jsonl"
    return path.exists() and path.stat().st_size > 0


def _decisive(setup: Setup) -> bytes:
    """All that decides a rollout and its reward. Rows are compared one by one."""
    config = setup.config
    generation = config["policy"]["generation"] | dict.fromkeys(("max_connections", "request_timeout_s", "api_key"))
    generation["vllm_cfg"] = generation["vllm_cfg"].get("urls")
    sections = [config[key] for key in ("seed", "judges", "grpo", "data")]
    sections.append([(key, value) for key, value in flattened(config["env"], "env") if not PLACEMENT.fullmatch(key)])
    # A judge compares with the baseline's answers.
    sections += [config["policy"] | {"generation": generation}, config["judges"] and config["eval"]["baseline"]]
    files = {name: value for name, value in setup.fingerprints.items() if not name.startswith("the validation set")}
    return dumps([sections, files])
