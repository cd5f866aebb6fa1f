"""A user's folder with a config, data and rewards, and a reader for the run folders that it makes."""

import json
import re
import subprocess
import sys
import textwrap
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml
from safetensors.torch import load_file

import ramet
from support.models import flat

REWARDS = """
def letters(answer, row):
    return sum(character.isascii() and character.isalpha() for character in answer) / 4

def noise(answer, row):
    return sum(answer.encode()) % 97 / 97

def constant(answer, row):
    return 0.7
"""


def noise(answer, row):
    return sum(answer.encode()) % 97 / 97


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def command(*arguments):
    return [sys.executable, "-m", "ramet", *map(str, arguments)]


def run_command(*arguments, timeout=200):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=timeout)


@dataclass
class Run:
    path: Path

    def metrics(self, split="train"):
        return [line for line in read_lines(self.path / "metrics.jsonl") if line["split"] == split]

    def column(self, name, split="train"):
        return [line[name] for line in self.metrics(split)]

    def ledger(self):
        return read_lines(self.path / "ledger.jsonl")

    def accounted(self):
        """The ledger, which has each prompt that was drawn exactly once, as the run's last word on it says."""
        ledger = self.ledger()
        assert sorted(int(line["group_id"].removeprefix("train-")) for line in ledger) == list(range(len(ledger)))
        drawn, terms = re.findall(r"the ledger adds up: (\d+) prompts drawn = (.*)\.", self.log())[-1]
        said = {outcome: int(count) for count, outcome in map(str.split, terms.split(" + "))}
        assert (int(drawn), said) == (len(ledger), Counter(self.outcomes()))
        return ledger

    def outcomes(self):
        return [line["outcome"] for line in self.ledger()]

    def rollouts(self, split="train"):
        return [line for path in sorted(self.path.glob(f"rollouts/{split}_*.jsonl")) for line in read_lines(path)]

    def checkpoints(self):
        return sorted(path.name for path in self.path.glob("checkpoints/*"))

    def weights(self, step):
        return weights_in(self.path / "checkpoints" / f"step_{step}" / "model")

    def log(self):
        return (self.path / "logs" / "ramet.log").read_text(encoding="utf-8")

    def without_timing(self):
        """All that a seed should decide."""
        lines = read_lines(self.path / "metrics.jsonl")
        metrics = [{k: v for k, v in line.items() if not k.startswith(("seconds", "timing/"))} for line in lines]
        return metrics, self.ledger(), self.rollouts(), self.rollouts("validation")


def weights_in(model_dir):
    return flat(tensor for _, tensor in sorted(load_file(model_dir / "model.safetensors").items()))


class Project:
    """Two steps of three prompts with four rollouts each, until overrides say otherwise."""

    def __init__(self, path, model_dir):
        self.path = path
        self.model_dir = model_dir
        self.config = path / "config.yaml"
        self.run = Run(path / "run")
        self.write("rewards.py", REWARDS)
        self.write_rows("train.jsonl", [{"prompt": f"Row {index}", "id": index} for index in range(12)])
        self.write_rows("held-out.jsonl", [{"prompt": f"Held out {index}", "id": index} for index in range(4)])
        config = {
            "run_dir": "run",
            "policy": {
                "model_name": str(model_dir),
                "device": "cpu",
                "optimizer": {"lr": 1.0e-3},
                "generation": {"max_new_tokens": 4},
            },
            "data": {"train": "train.jsonl"},
            "env": {"main": {"reward": "rewards.py:noise"}},
            "rollout_failure": {"backoff_base_s": 0.01, "max_outage_s": 1},
            "grpo": {"num_prompts_per_step": 3, "num_generations_per_prompt": 4, "max_num_steps": 2},
        }
        self.write("config.yaml", yaml.safe_dump(config))

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def write_rows(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def use(self, source, kind="reward", name="custom"):
        """Make the function or class `name` in the source the only environment."""
        self.write("custom.py", source)
        self.configure(env={"main": {kind: f"custom.py:{name}"}})

    def configure(self, **sections):
        """Replace whole sections of the config."""
        self.write("config.yaml", yaml.safe_dump(yaml.safe_load(self.config.read_text()) | sections))

    def score_in_process(self):
        """With the same reward. It saves each run the start of a code host."""
        self.configure(env={"main": {"reward": "support.project:noise"}})

    def ask(self, endpoint, **generation):
        """Make a scripted endpoint the policy."""
        generation = {"backend": "openai", "base_url": endpoint.url, **generation}
        self.configure(policy={"model_name": "scripted", "generation": generation})

    def train(self, *overrides):
        return Run(ramet.train(self.config, overrides, quiet=True).run_dir)

    def rescore(self, rollouts, *overrides):
        ramet.rescore(
            self.config, overrides, rollouts=rollouts, output=self.path / "rescored.jsonl", force=True, quiet=True
        )
        return read_lines(self.path / "rescored.jsonl")

    @contextmanager
    def serving(self, *arguments, config=None):
        """`ramet serve`, as the URL of each server, with the head server's under `head`."""
        arguments = command("serve", config or self.config, "--port", 0, *arguments)
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
            try:
                urls = {}
                for line in process.stdout:
                    if found := re.fullmatch(r"(?:(\w+):|Ready.*) (http://\S+)\n", line):
                        urls[found[1] or "head"] = found[2]
                    if "head" in urls:
                        break
                assert "head" in urls
                yield urls | {"pid": process.pid, "output": process.stdout}
            finally:
                process.terminate()

    def evaluate(self, *overrides):
        return Run(ramet.evaluate(self.config, overrides, quiet=True).run_dir)
