"""A run's progress: a live panel on a terminal or in a notebook, and plain lines anywhere else."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import fmean

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ramet.records import Metrics, PromptGroupRecord, main_metric
from ramet.redaction import masked_error
from ramet.report.notebook import shown_in_cell
from ramet.report.text import duration, number, one_line, reward_of, sparkline, step_summary, validation_summary
from ramet.runtime.terminal import printable, without_secrets

logger = logging.getLogger(__name__)

_EXAMPLES = 3
_LINE_PERIOD_S = 10


class Display:
    """An `Observer`. It speaks through the `ramet` logger, so the log file has all that the terminal shows."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._started = time.monotonic()
        self._activity = "starting"
        self._step = self._total_steps = 0
        self._part = (0, 0)
        self._part_started = self._last_line = self._started
        self._rewards: list[float] = []
        self._seconds: deque[float] = deque(maxlen=20)
        self._latest: dict[str, str] = {}
        self._validations: list[tuple[int, Metrics, dict[str, PromptGroupRecord]]] = []

    @contextmanager
    def showing(self, *, panel: bool) -> Iterator[None]:
        console = self._console
        shown: AbstractContextManager[object] | None = None
        if panel and console.is_jupyter and not console.quiet:
            shown = shown_in_cell(self._panel)
        elif panel and console.is_terminal and not console.is_dumb_terminal:
            shown = Live(console=console, get_renderable=self._panel, refresh_per_second=2, transient=True)
        handler = _ConsoleHandler(console, live=shown is not None)
        handler.addFilter(without_secrets)
        root = logging.getLogger("ramet")
        root.addHandler(handler)
        try:
            with shown or nullcontext():
                try:
                    yield
                finally:
                    self._activity = "ended"
        finally:
            root.removeHandler(handler)

    def started(self, step: int, total_steps: int) -> None:
        self._step = step
        self._total_steps = total_steps

    def working(self, activity: str) -> None:
        self._activity = activity

    def progressed(self, activity: str, done: int, total: int) -> None:
        self._activity = f"{activity} {done}/{total}"
        if self._total_steps:
            return
        # Without training steps, this is the progress of the whole run.
        now = time.monotonic()
        if done <= 1:
            self._part_started = self._last_line = now
        self._part = done, total
        if done > 1:
            self._activity += f", {duration((now - self._part_started) / done * (total - done))} left"
        if now - self._last_line > _LINE_PERIOD_S:
            self._last_line = now
            logger.info("%s", self._activity, extra={"in_panel": True})

    def stepped(self, step: int, metrics: Metrics, records: Sequence[PromptGroupRecord]) -> None:
        self._step = step
        self._seconds.append(metrics["seconds"] or 0)
        if metrics["reward"] is not None:
            self._rewards.append(metrics["reward"])
        latest = {"step": step_summary(metrics)}
        record = next((record for record in records if record.completions), None)
        if record:
            completion = record.completions[0]
            latest["prompt"] = _question(record)
            reward = f"  (reward {number(completion.reward, 'g')})" if record.objective == "reward" else ""
            latest["answer"] = one_line(completion.answer, 200) + reward
        self._latest = self._latest | latest
        line = f"step {step}/{self._total_steps}  {latest['step']}  {self._remaining()}"
        logger.info("%s", line, extra={"in_panel": True})

    def validated(self, step: int, metrics: Metrics, records: Sequence[PromptGroupRecord]) -> None:
        scored = [record for record in records if record.rewards]
        self._validations[1:] = [(step, metrics, {record.task.group_id: record for record in scored})]
        logger.info("validation at step %d  %s", step, validation_summary(metrics))

    def compare_answers(self) -> None:
        """Show the first and the last validation side by side, on the first prompts whose answers changed."""
        if len(self._validations) < 2:
            return
        (first_step, first, before), (last_step, last, after) = self._validations
        pairs = [(record, after[name]) for name, record in before.items() if name in after]
        pairs.sort(key=lambda pair: pair[0].completions[0].answer == pair[1].completions[0].answer)
        lines = [""]
        for old, new in pairs[:_EXAMPLES]:
            lines.append(_question(old))
            for label, completion in (("before", old.completions[0]), ("after", new.completions[0])):
                answer = one_line(completion.answer, 100)
                lines.append(f"  {label + ':':<8}{answer}  [{number(completion.reward, 'g')}]")
        name = main_metric(last) or "reward"
        start, end = (reward_of(each) if name == "reward" else number(each.get(name)) for each in (first, last))
        change = f"Validation {name} went from {start} at step {first_step} to {end} at step {last_step}."
        logger.info("%s", "\n".join([*lines, "", change] if pairs else ["", change]))

    def _remaining(self) -> str:
        seconds = tuple(self._seconds)
        return f"{duration((self._total_steps - self._step) * fmean(seconds))} left" if seconds else ""

    def _panel(self) -> RenderableType:
        panel = Table.grid(padding=(0, 2))
        panel.add_column(style="bold", no_wrap=True, min_width=8)
        panel.add_column(no_wrap=True, overflow="ellipsis", max_width=max(20, self._console.width - 10))
        status = Text(f"{duration(time.monotonic() - self._started)}  {self._remaining()}  {printable(self._activity)}")
        done, total = (self._step, self._total_steps) if self._total_steps else self._part
        if total:
            bar = Table.grid(padding=(0, 2))
            bar.add_row(ProgressBar(total, done, 30), f"{done}/{total}", status)
            panel.add_row("progress", bar)
        else:
            panel.add_row("progress", status)
        rewards = self._rewards[:]
        if rewards:
            curve = Text(sparkline(rewards, max(10, min(60, self._console.width - 30))), style="green")
            panel.add_row("reward", curve + Text(f"  {rewards[0]:.3f} to {rewards[-1]:.3f}", style="default"))
        for label, text in self._latest.items():
            panel.add_row(label, Text(masked_error(text)))
        return panel


def _question(record: PromptGroupRecord) -> str:
    return one_line(record.task.prompt.messages[-1]["content"], 160)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console, *, live: bool) -> None:
        super().__init__(logging.INFO)
        self._console = console
        self._live = live

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR and not (self._live and getattr(record, "in_panel", False)):
            warning = record.levelno == logging.WARNING
            text = ("warning: " if warning else "") + printable(record.getMessage())
            self._console.print(Text(text, style="yellow" if warning else ""), soft_wrap=True)
