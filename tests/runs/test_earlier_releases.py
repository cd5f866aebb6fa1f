"""Run folders that the first release wrote still export and resume, whole."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ramet
from support.exports import (
    STOPPING,
    assert_stops_as_sampled,
    assert_towers_intact,
    logprob_gap,
    open_adapter,
    open_model,
    save_first_adapter,
    save_model,
    turns_of,
)
from support.models import tiny_tokenizer
from support.project import Project
from support.vision import VISION

RELEASE = "997eb37"
LORA = "policy.lora={dim: 4}"
COMMON = [STOPPING, "checkpointing={save_period: 1, keep_top_k: null}", "policy.optimizer.lr=0.02"]
# Each has its model, whether it starts on an adapter, and its settings.
RUNS = {
    "full": ("llama", False, []),
    "lora, tied head": ("qwen3 tied", False, ["policy.lora={dim: 4, target_modules: [q_proj, lm_head]}"]),
    "lora, from an adapter": ("llama", True, [LORA]),
    "qwen3_5": ("qwen3_5", False, []),
    "qwen3_5, lora": ("qwen3_5", False, [LORA]),
    "gemma3, lora": ("gemma3", False, [LORA]),
}
TRAIN_ALL = """
import json, sys, ramet
assert ramet.__file__.startswith(sys.argv[1])
for config, overrides in json.loads(sys.argv[2]):
    ramet.train(config, overrides, quiet=True)
"""


@pytest.fixture(scope="module")
def projects(tmp_path_factory):
    """Two steps of each run, by the release's own code."""
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE} in the repository's history")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)

    made = {}
    for name, (model, from_adapter, _) in RUNS.items():
        folder = tmp_path_factory.mktemp("project")
        save_model(model, folder / "base")
        if from_adapter:
            save_first_adapter(folder / "base", folder / "first")
            tiny_tokenizer().save_pretrained(folder / "first")
        made[name] = Project(folder, folder / ("first" if from_adapter else "base"))
        made[name].configure(rollout_failure={})  # The release lacks one of the tests' keys there.
    jobs = json.dumps([(str(made[name].config), [*COMMON, *RUNS[name][2]]) for name in RUNS])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(source / "src"), *sys.path])}
    subprocess.run([sys.executable, "-c", TRAIN_ALL, source, jobs], env=variables, check=True)
    return made


@pytest.mark.slow
def test_a_run_exports_and_resumes(projects):
    for name, project in projects.items():
        model, _, settings = RUNS[name]
        base = project.path / "base"
        run = project.train(*COMMON, *settings, "grpo.max_num_steps=4")
        assert "the optimiser starts anew" not in run.log()
        assert run.column("step") == [1, 2, 3, 4] and len(run.accounted()) == 12

        # The release wrote step 1 and sampled from it, and wrote step 2. Today's code sampled from that, and from 3.
        for step in (1, 2, 3):
            whole, alone = project.path / f"whole-{step}", project.path / f"alone-{step}"
            ramet.export(run.path, whole, checkpoint=step)
            opened = [(open_model(whole, base), whole)]
            if settings:
                ramet.export(run.path, alone, checkpoint=step, adapter=True)
                opened += [(module, alone) for module in open_adapter(alone, base)]
            for module, folder in opened:
                assert logprob_gap(module, turns_of(run, step + 1)) < 2e-4, (name, folder)
                assert_stops_as_sampled(module, folder, [line["turns"][0] for line in run.rollouts()])
            if model in VISION:
                assert_towers_intact(whole, base)
