"""`ramet eval`: scores a model and compares it with a baseline, or scores all of a run's checkpoints."""

import gc
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from pathlib import Path

from ramet.commands.baselines import PLACEMENT, earlier_rollouts
from ramet.config.load import ConfigSource
from ramet.config.saved import as_runnable
from ramet.errors import ConfigError, RunError
from ramet.evaluation.comparison import compare
from ramet.integrations.gym.output import gym_paths, write_gym_files
from ramet.model.fingerprints import whole_fingerprint
from ramet.records import Metrics, RunResult, main_metric
from ramet.report.commentary import Commentary
from ramet.report.sweeps import CHECKPOINT, MODEL_FILES, TRAINING_RUN, facts_of, steps_table
from ramet.report.text import comparison_summary
from ramet.runs.checkpoints import Checkpoint, Checkpoints
from ramet.runs.finished_groups import FinishedGroups
from ramet.runs.folder import RunFolder, has_records
from ramet.runs.setups import Setup
from ramet.runtime.encoding import dumps
from ramet.runtime.files import check_output, replace_file
from ramet.runtime.seeds import seed_of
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


def config_of(source: ConfigSource) -> tuple[ConfigSource, list[str]]:
    """A training run's folder stands for its saved config, with the overrides that score its checkpoints."""
    if isinstance(source, Mapping):
        return source, []
    folder = Path(source).expanduser().resolve()
    if not (folder / "config.yaml").is_file() or not has_records(folder):
        return source, []
    paths = {"eval.checkpoints": str(folder), "run_dir": f"{folder}-eval"}
    return folder / "config.yaml", [f"{key}={json.dumps(path, ensure_ascii=False)}" for key, path in paths.items()]


async def evaluate(run: Run) -> RunResult:
    config, settings = run.session.config, run.session.config.eval
    checkpoint = Checkpoints(run.folder.path, config.checkpointing).latest()
    if checkpoint:
        raise ConfigError(
            f"run_dir: {run.folder.path} holds a training run. Give the evaluation a run_dir of its own; to evaluate "
            f"the trained model, add policy.model_name={checkpoint.model_dir}, or for all its checkpoints, "
            f"eval.checkpoints={run.folder.path}"
        )
    checkpoints = _checkpoints(run, settings.checkpoints) if settings.checkpoints else []
    plan = _plan(run.session)
    if settings.gym_output:
        sources = [*(table.source for tables in plan.sets.values() for table in tables), *(config.data.train or ())]
        for path in gym_paths(settings.gym_output):
            files = (file for source in sources for file in source.files)
            check_output(path, "eval.gym_output", files, unless=None if settings.overwrite else "eval.overwrite=true")
    await start_servers(run.session, run.folder.path, run.stack, ordered=plan.ordered)
    if checkpoints:
        return await _evaluate_checkpoints(run, plan, checkpoints)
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


def _checkpoints(run: Run, trained: Path) -> list[Checkpoint]:
    generation = run.session.config.policy.generation
    if generation.backend == "openai" or generation.vllm_cfg.urls:
        raise ConfigError("eval.checkpoints: a server that is running already holds one model, and cannot load these")
    checkpoints = Checkpoints(trained, run.session.config.checkpointing).all()
    if not checkpoints:
        raise ConfigError(f"eval.checkpoints: {trained} is not the folder of a run with checkpoints")
    return checkpoints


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

    def begin() -> Commentary | None:
        setup, config = setup_of(run.session, model), as_runnable(run.session.config)
        setup.fingerprints[MODEL_FILES] = whole_fingerprint(model)
        if folder is not run.folder:
            config["policy"]["model_name"] = model
        is_same = [_decisive(each) for each in folder.setups()[-1:]] == [_decisive(setup)]
        if is_same and (keep or not _finished(folder)):
            folder.rewind(0, {"metrics.jsonl": 0, "ledger.jsonl": 0}, keep=False)
            folder.describe(config, [setup])
        else:
            folder.start(config, setup)
        return run.follow_metrics() if folder is run.folder else None

    return await _score(run, plan, model, folder, 0, begin)


async def _evaluate_checkpoints(run: Run, plan: ValidationPlan, checkpoints: list[Checkpoint]) -> RunResult:
    """One model at a time. A checkpoint that an earlier call has scored alike is not loaded again."""
    done = _resume_checkpoints(run, plan, checkpoints)
    run.follow_metrics(max(done, default=0) + 1)
    for checkpoint in checkpoints:
        if checkpoint.step in done:
            continue
        problem = checkpoint.damage(optimizer=False)
        if problem:
            logger.warning("%s is left out, as it is damaged or has been deleted: %s.", checkpoint.path, problem)
            continue
        done[checkpoint.step] = await _score(run, plan, str(checkpoint.model_dir), run.folder, checkpoint.step)
        gc.collect()
    if not done:
        raise ConfigError("eval.checkpoints: the run has no checkpoint that is whole")
    logger.info("\n%s", steps_table(done))
    return RunResult(run.folder.path, max(done), done[max(done)], None)


def _resume_checkpoints(run: Run, plan: ValidationPlan, checkpoints: list[Checkpoint]) -> dict[int, Metrics]:
    """Starts or resumes the folder, and returns the metrics of the steps that it has."""
    folder, config = run.folder, as_runnable(run.session.config)
    setup = setup_of(run.session, run.session.config.policy.model_name)
    _, *training = facts_of(RunFolder(checkpoints[0].path.parents[1]).setups() or [setup])
    rows = [table.checksum for table in plan.tables]
    scoring = [rows, plan.count, plan.limit, plan.takes_first, setup.config["shaping"]]
    setup.fingerprints[TRAINING_RUN] = f"{seed_of(dumps(training)):016x}"
    setup.fingerprints["the rows and their scoring"] = f"{seed_of(dumps(scoring)):016x}"
    weights = {f"{CHECKPOINT} {each.step}": whole_fingerprint(str(each.model_dir)) for each in checkpoints}
    setup.fingerprints.update(weights)
    for before in folder.setups()[-1:]:
        # The run may have saved and deleted checkpoints since, so each side is lent those that it lacks.
        scored = {name: value for name, value in before.fingerprints.items() if name.startswith(CHECKPOINT)}
        old = replace(before, fingerprints=weights | before.fingerprints)
        new = replace(setup, fingerprints=scored | setup.fingerprints)
        is_same_run = old.config["eval"].get("checkpoints") == new.config["eval"]["checkpoints"]
        if is_same_run and _decisive(old) == _decisive(new):
            lines = [line for line in folder.read_metrics() if main_metric(line) is not None]
            replace_file(folder.path / "metrics.jsonl", b"".join(dumps(line) + b"\n" for line in lines))
            folder.describe(config, [new])
            return {
                line["step"]: {name: line[name] for name in line if name not in ("step", "split")} for line in lines
            }
    folder.start(config, setup)
    return {}


async def _score(
    run: Run,
    plan: ValidationPlan,
    model: str,
    folder: RunFolder,
    step: int,
    begin: Callable[[], Commentary | None] = lambda: None,
) -> Metrics:
    """`begin` prepares the folder, once the model has loaded. The prompts that are done there are kept."""
    async with AsyncExitStack() as stack:
        stack.callback(gc.collect)
        run.display.working(f"loading {model}")
        models = await open_models(run.session, model, stack, ordered=plan.ordered)
        manager = build_manager(run.session, models.by_environment, stack, ordered=plan.ordered)
        commentary = begin()
        folder.write_tokenizer(models.tokenizer)
        (folder.path / "rollouts").mkdir(exist_ok=True)
        counts = {name: plan.count + -plan.count % each.environment.seats for name, each in manager.routes.items()}
        earlier = stack.enter_context(closing(FinishedGroups(folder.rollouts_path("validation", step), counts)))
        if len(earlier):
            logger.info("Resuming: %d of %d prompts are done.", len(earlier), plan.size)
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
        metrics = await validator.run(step)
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
    sections = [config[key] for key in ("seed", "judges", "data")]
    sections.append(config["grpo"] | dict.fromkeys(("max_num_steps", "max_num_epochs")))
    sections.append([(key, value) for key, value in flattened(config["env"], "env") if not PLACEMENT.fullmatch(key)])
    # A judge compares with the baseline's answers.
    sections += [config["policy"] | {"generation": generation}, config["judges"] and config["eval"]["baseline"]]
    ignored = ("the validation set", TRAINING_RUN)
    files = {name: value for name, value in setup.fingerprints.items() if not name.startswith(ignored)}
    return dumps([sections, sorted(files.items())])
