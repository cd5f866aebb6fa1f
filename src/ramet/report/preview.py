"""The report of `ramet check`: what a few small steps say about the whole run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from ramet.records import Metrics, PromptGroupRecord
from ramet.report.text import duration, number, one_line, table
from ramet.rewards.advantages import varies
from ramet.rollout.metrics import summarize
from ramet.training.settings import GrpoSettings


@dataclass(frozen=True, slots=True)
class DryRunStep:
    """A small step of `size` prompts: its seconds, and its rollouts' tokens, in all and `distinct`."""

    size: int
    sampling: float
    waiting: float
    learning: float
    tokens: int
    distinct: int
    metrics: Metrics

    @property
    def seconds(self) -> float:
        return self.sampling + self.waiting + self.learning


def overview(groups: Mapping[str, Sequence[PromptGroupRecord]]) -> str:
    """A row for each environment, and then its best and its worst answer to one prompt."""
    header = ["environment", "reward", "groups with spread", "spread", "tokens", "truncated", "unscored"]
    rows = [[*header, "failed tool calls", "failed comparisons"]]
    rows += [[name, *_cells(records)] for name, records in groups.items()]
    used = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    examples = [line for name, records in groups.items() for line in _example(name, records)]
    return "\n".join([table(list(zip(*used, strict=True))), *examples, ""])


def _cells(records: Sequence[PromptGroupRecord]) -> Iterator[str]:
    metrics = summarize(records)
    scored = [rewards for record in records if len(rewards := [each.reward for each in record.shaped]) > 1]
    rollouts = [completion for record in records for completion in record.completions]
    yield number(metrics["reward"])
    yield f"{sum(map(varies, scored))} of {len(records)}"
    yield number(fmean(map(pstdev, scored)) if scored else None)
    yield number(metrics["gen_tokens_per_sample/mean"], ".0f")
    yield number(metrics["truncation_rate"], ".0%")
    yield _share(metrics["num_unscored_rollouts"] or 0, len(rollouts))
    calls = sum(len(reply.message.get("tool_calls", ())) for each in rollouts for reply in each.replies)
    yield _share(sum(each.tool_errors for each in rollouts), calls)
    judged = {name: value or 0 for name, value in metrics.items() if name.startswith("judge/")}
    yield _share(
        *(sum(n for name, n in judged.items() if name.endswith(end)) for end in ("/num_failed", "/num_comparisons"))
    )


def _share(part: float, whole: float) -> str:
    return f"{part:.0f} of {whole:.0f}" if whole else "-"


def _example(name: str, records: Sequence[PromptGroupRecord]) -> Iterator[str]:
    if not (scored := [record for record in records if record.rewards]):
        return
    record = max(scored, key=lambda record: max(record.rewards) - min(record.rewards))
    ranked = sorted((each for each in record.completions if each.reward is not None), key=lambda each: each.reward or 0)
    yield f"\n{name}: {one_line(str(record.task.prompt.messages[-1]['content']), 160)}"
    for label, completion in (("best", ranked[-1]), ("worst", ranked[0])):
        yield f"  {label + ':':<7}{one_line(completion.answer, 100)}  [{number(completion.reward, 'g')}]"


def unanswered_lines(groups: Mapping[str, Sequence[PromptGroupRecord]]) -> Iterator[str]:
    """For each environment that reports what it extracts from a reply, and has extracted nothing."""
    for name, records in groups.items():
        scores = [each.score for record in records for each in record.completions if each.reward is not None]
        if scores and all(score.details.get("extracted_answer", True) is None for score in scores):
            yield (
                f"The grader of {name} found no answer in any of {len(scores)} replies. See that the prompts ask for "
                "the form that it reads, and that max_new_tokens leaves room for it.\n"
            )


def sharing_lines(rounds: Sequence[DryRunStep]) -> Iterator[str]:
    if gaps := [gap for each in rounds if (gap := each.metrics["token_mult_prob_error"]) is not None]:
        yield f"Sampler   token_mult_prob_error is at most {max(gaps):.5f}, where 1 is what the learner computes."
    if distinct := sum(each.distinct for each in rounds):
        tokens = sum(each.tokens for each in rounds)
        computed = sum(each.metrics["num_learner_tokens"] or 0 for each in rounds)
        yield (
            f"Tree      {distinct:,} of the rollouts' {tokens:,} tokens are distinct, a saving of "
            f"{tokens / distinct:.1f} times. The learner computed {computed:,.0f}."
        )


def time_line(rounds: Sequence[DryRunStep], settings: GrpoSettings, steps: int) -> str:
    """Computing is taken to grow with the prompts, and waiting as much as it has. The first round also warms up."""
    warm = rounds[1:] or rounds
    scale = settings.num_prompts_per_step / sum(each.size for each in warm)
    sampling, learning = (scale * sum(getattr(each, part) for each in warm) for part in ("sampling", "learning"))
    first, size = rounds[0], max(each.size for each in rounds)
    waiting = fmean(each.waiting for each in warm if each.size == size) if size > first.size else warm[-1].waiting
    if first.size < size < settings.num_prompts_per_step:
        waiting += max(0.0, waiting - first.waiting) / (size - first.size) * (settings.num_prompts_per_step - size)
    line = (
        f"Time      about {(step := sampling + waiting + learning):.1f} s for a step ({sampling:.1f} sampling, "
        f"{waiting:.1f} waiting, {learning:.1f} learning), and {duration(step * steps)} for the run."
    )
    if not any(each.metrics["num_updates"] for each in warm):
        return f"{line} Steps with a signal will take longer."
    if settings.use_dynamic_sampling:
        return f"{line} Dynamic sampling adds to that."
    return f"{line} The lag overlaps the parts." if settings.max_trajectory_age_steps else line


def memory_line(rounds: Sequence[DryRunStep], peak: float, machine: float, growth: float) -> str:
    """All in GiB. `growth` is what the sampler's cache needs more for a whole step."""
    on_gpu = max(each.metrics.get("max_gpu_memory_gib") or 0 for each in rounds)
    host = f"{peak + (0 if on_gpu else growth):.1f} GiB in this process, of the machine's {machine:.0f}"
    line = f"Memory    about {on_gpu + growth:.1f} GiB on a GPU, and {host}." if on_gpu else f"Memory    about {host}."
    updated = any(each.metrics["num_updates"] for each in rounds)
    return line if updated else f"{line} The gradients and the optimiser will add to that."
