"""The viewer on a made-up run of 100,000 rollouts, timed in Chromium from each action until the page shows it."""

import argparse
import shutil
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

import psutil
from playwright.sync_api import Page, sync_playwright
from tokenizers import Tokenizer, models

from ramet.records import (
    FORMAT_VERSION,
    Completion,
    Outcome,
    Prompt,
    PromptGroupRecord,
    Reply,
    Score,
    Shaped,
    Task,
    Turn,
)
from ramet.rollout.metrics import labelled, summarize
from ramet.runs.folder import RunFolder
from ramet.runs.saved_rollouts import rollout_lines
from ramet.runs.setups import Setup
from ramet.training.settings import GrpoSettings

GROUPS_PER_STEP = 20
ENVIRONMENTS = ("maths", "code", "chat")
RARE = "a needle"
FLAGS = [f"--disable-{flag}" for flag in ("background-networking", "component-update", "sync", "quic", "gpu")]


class Maker:
    """Random words, each of which is a token."""

    def __init__(self, tokens: int, group_size: int) -> None:
        self.random, self.group_size = Random(0), group_size
        self.words = list({"".join(self.random.choices(string.ascii_lowercase, k=4)): 0 for _ in range(30_000)})
        self.texts = [self._text(tokens) for _ in range(500)]

    def _text(self, tokens: int) -> tuple[str, tuple[int, ...], tuple[float, ...]]:
        ids = tuple(self.random.choices(range(len(self.words)), k=tokens))
        return " ".join(self.words[each] for each in ids), ids, tuple(-self.random.expovariate(1) for _ in ids)

    def group(self, number: int, skill: float) -> PromptGroupRecord:
        question, prompt_ids, _ = self.random.choice(self.texts)
        asked = {"role": "user", "content": question + f" {RARE}" * (number % 1000 == 0)}
        task = Task(
            f"train-{number}", ENVIRONMENTS[number % 3], Prompt((asked,)), {"messages": [asked]}, "rows", number
        )
        return PromptGroupRecord(task, tuple(self._rollout(asked, prompt_ids, skill) for _ in range(self.group_size)))

    def _rollout(self, asked: dict, prompt_ids: tuple[int, ...], skill: float) -> Completion:
        answer, ids, logprobs = self.random.choice(self.texts)
        said, reward = {"role": "assistant", "content": answer}, float(self.random.random() < skill)
        reply = Reply(said, Turn(prompt_ids, ids, logprobs, (0,) * len(ids), "end_token"))
        return Completion((asked, said), (reply,), Score(reward), shaped=Shaped(reward, {}))


def write_run(path: Path, steps: int, maker: Maker) -> None:
    with RunFolder(path) as folder:
        config = {"format_version": FORMAT_VERSION, "grpo": GrpoSettings(max_num_steps=steps).model_dump()}
        folder.start(config, Setup(config, {}))
        Tokenizer(models.WordLevel({word: n for n, word in enumerate(maker.words)})).save(str(path / "tokenizer.json"))
        for step in range(1, steps + 1):
            numbers = range((step - 1) * GROUPS_PER_STEP, step * GROUPS_PER_STEP)
            groups = [maker.group(number, 0.2 + 0.6 * step / steps) for number in numbers]
            lines = (line for each in groups for line in rollout_lines(each, lambda _: {"outcome": Outcome.TRAINED}))
            folder.write_rollouts("train", step, lines)
            folder.write_ledger(step, [(each.task, Outcome.TRAINED, None) for each in groups])
            parts = {name: summarize(each for each in groups if each.task.env == name) for name in ENVIRONMENTS}
            rest = {name: maker.random.random() for name in ("approx_entropy", "grad_norm", "seconds")}
            folder.write_metrics("train", step, summarize(groups) | labelled("env", parts) | rest)


def timer(page: Page) -> Callable[[str, Callable[[], object], str, str], None]:
    shows = "([selector, text]) => document.querySelector(selector)?.textContent.includes(text)"

    def measure(name: str, action: Callable[[], object], selector: str, text: str = "") -> None:
        started = time.perf_counter()
        action()
        page.wait_for_function(shows, arg=[selector, text], timeout=150_000)
        page.evaluate("new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)))")
        print(f"{name:<52}{time.perf_counter() - started:7.2f} s", flush=True)

    return measure


def browse(page: Page, url: str, groups: int) -> None:
    measure, whole = timer(page), ".tally[aria-busy=false]"

    def keys(*names: str) -> Callable[[], object]:
        return lambda: [page.keyboard.press(name) for name in names]

    def go(address: str) -> Callable[[], object]:
        return lambda: page.evaluate("(address) => void (location.hash = address)", address)

    measure("open the curves", lambda: page.goto(url), "path.curve")
    measure("from a point to its groups, with nothing read yet", keys("j", "Home", "Enter"), ".tally", "mean")
    measure("list every group, the first time", go("view=groups"), whole, f"{groups:,} groups")
    measure("scroll to the end", keys("End"), "[aria-selected=true]", f"train-{GROUPS_PER_STEP - 1}")
    measure("filter and sort", go("view=groups&env=code&order=lowest"), whole, "Show all")
    measure("open a group", keys("Enter"), ".rollout")
    measure("show its tokens", keys("t"), ".rollout .token")
    following = page.text_content("h1")
    page.keyboard.press("j")
    page.wait_for_function("(id) => document.querySelector('h1').textContent !== id", arg=following)
    measure("step to another group", keys("k"), "h1", following)
    measure("search: the first hit", go(f"view=groups&q={RARE}"), "a.row mark")
    measure("search: all the rest", lambda: None, whole, f"{len(range(0, groups, 1000))} group")
    measure("open the ledger", keys("3"), ".ledger a.row", f"train-{groups - 1}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt, and of each answer")
    options = parser.parse_args()
    steps = options.rollouts // options.group_size // GROUPS_PER_STEP
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        run, exported = Path(scratch, "run"), Path(scratch, "run.html")
        write_run(run, steps, Maker(options.tokens, options.group_size))
        size = sum(path.stat().st_size for path in run.glob("rollouts/*"))
        print(f"{steps * GROUPS_PER_STEP * options.group_size:,} rollouts in {steps} steps, {size / 1e6:,.0f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS).new_page()
        command = [sys.executable, "-m", "ramet", "view", run]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                browse(page, server.stdout.readline().split()[-1], steps * GROUPS_PER_STEP)
                print(f"the server holds {psutil.Process(server.pid).memory_info().rss / 1e6:.0f} MB", flush=True)
            finally:
                server.terminate()
        page.goto("about:blank")
        timer(page)("export", lambda: subprocess.run([*command, "--export", exported], check=True), "body")
        timer(page)("open the export", lambda: page.goto(exported.as_uri()), "path.curve")


if __name__ == "__main__":
    main()
