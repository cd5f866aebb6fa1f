"""The report of `ramet check`: what a few small steps say about the whole run."""

import logging
import os
import resource
import sys
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from ramet.learner.sharing import count_nodes
from ramet.records import Outcome, PromptGroupRecord
from ramet.report.commentary import summary
from ramet.report.diagnosis import RunHistory, findings
from ramet.report.sizing import sizing_lines
from ramet.report.text import duration, number, one_line, table
from ramet.rewards.group import Group, by_role, varies
from ramet.rollout.metrics import summarize
from ramet.training.dry_run import GROUPS_WITHOUT_SPREAD, DryRun
from ramet.training.settings import GrpoSettings
from ramet.training.step import Step

logger = logging.getLogger(__name__)


class _Measured:
    """A step's prompts, its seconds, and its rollouts' tokens, in all and `distinct`."""

    def __init__(self, step: Step) -> None:
        self.size = len(step.groups)
        self.metrics = step.metrics
        collecting = step.metrics["timing/rollouts"] or 0.0
        self.sampling = min(step.metrics["timing/sampling"] or 0.0, collecting)
        self.waiting = collecting - self.sampling
        self.learning = step.metrics["timing/learning"] or 0.0
        turns = [turn for group in step.groups for each in group.record.completions for turn in each.turns]
        self.tokens = count_nodes(turns, share=False)
        self.distinct = count_nodes(turns)


def preview(
    dry_run: DryRun, config: Mapping[str, Any], planned_steps: int, cache_tokens: int, bytes_per_token: int
) -> Iterator[str]:
    """The report's lines. The last two arguments describe the sampler's KV cache, and are 0 if it is not local."""
    steps = [_Measured(step) for step in dry_run.steps]
    records = {name: [group.record for group in dry_run.groups(name)] for name in dry_run.tasks}
    yield f"\nTried {len(dry_run.groups())} prompts in {len(steps)} small steps.\n"
    yield _overview(records)
    yield from _unanswered_lines(records)
    yield from _sharing_lines(steps)
    yield _time_line(steps, dry_run.settings, planned_steps)
    # Of all that a step holds, only the sampler's cache is not bounded by the micro-batch.
    largest = max(steps, key=lambda step: step.size)
    needed = min(largest.distinct * dry_run.settings.num_prompts_per_step / largest.size, cache_tokens)
    yield _memory_line(steps, max(0.0, needed - largest.distinct) * bytes_per_token / 2**30)
    yield from sizing_lines([group.record for group in dry_run.groups()], dry_run.settings)
    history = RunHistory(config, min_steps=1)
    for index, step in enumerate(steps, 1):
        untimed = {name: value for name, value in step.metrics.items() if not name.startswith("timing/")}
        history.add({"split": "train", "step": index, **untimed})
    yield summary(findings(history))
    for name in dry_run.tasks:
        outcomes = [group.outcome for group in dry_run.groups(name)]
        if len(outcomes) < GROUPS_WITHOUT_SPREAD and set(outcomes) == {Outcome.NO_SIGNAL}:
            logger.warning("No group of %s had a spread, but %d are too few to tell.", name, len(outcomes))


def _overview(groups: Mapping[str, Sequence[PromptGroupRecord]]) -> str:
    """A row for each environment, and then its best and its worst answer to one prompt."""
    header = ["environment", "reward", "groups with spread", "spread", "teacher_kl", "tokens", "truncated", "unscored"]
    rows = [[*header, "failed tool calls", "failed comparisons"]]
    rows += [[name, *_cells(records)] for name, records in groups.items()]
    used = [column for column in zip(*rows, strict=True) if set(column[1:]) - {"-", "n/a"}]
    examples = [line for name, records in groups.items() for line in _example(name, records)]
    return "\n".join([table(list(zip(*used, strict=True))), *examples, ""])


def _cells(records: Sequence[PromptGroupRecord]) -> Iterator[str]:
    metrics = summarize(records)
    compared = [[Group.of(record, role).rewards for role in by_role(record.completions)] for record in records]
    scored = [rewards for roles in compared for rewards in roles if len(rewards) > 1]
    rollouts = [completion for record in records for completion in record.completions]
    yield number(metrics["reward"])
    yield _share(
        sum(any(map(varies, roles)) for roles in compared), sum(record.objective == "reward" for record in records)
    )
    yield number(fmean(map(pstdev, scored)) if scored else None)
    yield number(metrics.get("teacher_kl"))
    yield number(metrics["gen_tokens_per_sample/mean"], ".0f")
    yield number(metrics["truncation_rate"], ".0%")
    yield _share(metrics["num_unscored_rollouts"] or 0, len(rollouts))
    calls = sum(len(reply.message.get("tool_calls", ())) for each in rollouts for reply in each.replies)
    yield _share(sum(each.tool_errors for each in rollouts), calls)
    judged = {name: value or 0 for name, value in metrics.items() if name.startswith("judge/")}
    failed = sum(count for name, count in judged.items() if name.endswith("/num_failed"))
    yield _share(failed, sum(count for name, count in judged.items() if name.endswith("/num_comparisons")))


def _share(part: float, whole: float) -> str:
    return f"{part:.0f} of {whole:.0f}" if whole else "-"


def _example(name: str, records: Sequence[PromptGroupRecord]) -> Iterator[str]:
    scored = [record for record in records if record.rewards]
    if not scored:
        return
    record = max(scored, key=lambda record: max(record.rewards) - min(record.rewards))
    answered = [each for each in record.completions if each.reward is not None and not each.is_idle]
    ranked = sorted(answered or record.completions, key=lambda each: each.reward or 0)
    yield f"\n{name}: {one_line(str(record.task.prompt.messages[-1]['content']), 160)}"
    for label, completion in (("best", ranked[-1]), ("worst", ranked[0])):
        yield f"  {label + ':':<7}{one_line(completion.answer, 100)}  [{number(completion.reward, 'g')}]"


def _unanswered_lines(groups: Mapping[str, Sequence[PromptGroupRecord]]) -> Iterator[str]:
    """For each environment that reports what it extracts from a reply, and has extracted nothing."""
    for name, records in groups.items():
        scores = [each.score for record in records for each in record.completions if each.reward is not None]
        if scores and all(score.details.get("extracted_answer", True) is None for score in scores):
            yield (
                f"The grader of {name} found no answer in any of {len(scores)} replies. See that the prompts ask for "
                "the form that it reads, and that max_new_tokens leaves room for it.\n"
            )


def _sharing_lines(steps: Sequence[_Measured]) -> Iterator[str]:
    errors = [each.metrics["token_mult_prob_error"] for each in steps]
    gaps = [error for error in errors if error is not None]
    if gaps:
        yield f"Sampler   token_mult_prob_error is at most {max(gaps):.5f}, where 1 is what the learner computes."
    distinct = sum(each.distinct for each in steps)
    if distinct:
        tokens = sum(each.tokens for each in steps)
        computed = sum(each.metrics["num_learner_tokens"] or 0 for each in steps)
        yield (
            f"Tree      {distinct:,} of the rollouts' {tokens:,} tokens are distinct, a saving of "
            f"{tokens / distinct:.1f} times. The learner computed {computed:,.0f}."
        )


def _time_line(steps: Sequence[_Measured], settings: GrpoSettings, planned_steps: int) -> str:
    """Compute is taken to scale with the prompts, and waiting to grow as it has so far. The first step warms up."""
    warm = steps[1:] or steps
    scale = settings.num_prompts_per_step / sum(each.size for each in warm)
    sampling = scale * sum(each.sampling for each in warm)
    learning = scale * sum(each.learning for each in warm)
    first = steps[0]
    size = max(each.size for each in steps)
    waiting = fmean(each.waiting for each in warm if each.size == size) if size > first.size else warm[-1].waiting
    if first.size < size < settings.num_prompts_per_step:
        waiting += max(0.0, waiting - first.waiting) / (size - first.size) * (settings.num_prompts_per_step - size)
    step = sampling + waiting + learning
    line = (
        f"Time      about {step:.1f} s for a step ({sampling:.1f} sampling, {waiting:.1f} waiting, "
        f"{learning:.1f} learning), and {duration(step * planned_steps)} for the run."
    )
    if not any(each.metrics["num_updates"] for each in warm):
        return f"{line} Steps with a signal will take longer."
    if settings.use_dynamic_sampling:
        return f"{line} Dynamic sampling adds to that."
    return f"{line} Off-policy training overlaps these parts." if settings.max_trajectory_age_steps else line


def _memory_line(steps: Sequence[_Measured], growth: float) -> str:
    """`growth` is how many GiB more the sampler's cache needs for a whole step."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    on_gpu = max(each.metrics.get("max_gpu_memory_gib") or 0 for each in steps)
    host = f"{peak + (0 if on_gpu else growth):.1f} GiB in this process, of the machine's {machine:.0f}"
    line = f"Memory    about {on_gpu + growth:.1f} GiB on a GPU, and {host}." if on_gpu else f"Memory    about {host}."
    updated = any(each.metrics["num_updates"] for each in steps)
    return line if updated else f"{line} The gradients and the optimiser will add to that."
