"""A full run and a LoRA run of format version 1, as commit 997eb37 wrote them, still serve every purpose."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

import ramet
from ramet.report.viewer.export import export
from ramet.report.viewer.runs import Runs
from support.exports import logprob_gap, open_model, turns_of
from support.project import Run, read_lines

FIXTURE = Path(__file__).parent / "format-1" / "project"
SETTINGS = {"full": [], "lora": ["policy.lora={dim: 2}"]}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """As if the runs had been made there."""
    folder = shutil.copytree(FIXTURE, tmp_path / "project")
    for path in (*folder.rglob("*.yaml"), *folder.rglob("*.json")):
        path.write_text(path.read_text().replace("/project", str(folder)))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize("name", SETTINGS)
def test_a_copy_resumes_in_its_own_folder_and_exports(folder, name):
    before = {path: path.read_bytes() for path in (folder / name).rglob("*") if path.is_file()}
    fork = Run(shutil.copytree(folder / name, folder / "fork"))
    ramet.train(fork.path / "config.yaml", ["grpo.max_num_steps=3"], quiet=True)

    assert {path: path.read_bytes() for path in (folder / name).rglob("*") if path.is_file()} == before
    assert fork.column("step") == [1, 2, 3] and len(fork.accounted()) == 6
    moments = load_file(fork.path / "checkpoints/step_3/optimizer.safetensors")
    assert {float(value) for key, value in moments.items() if key.endswith("/step")} == {3}
    assert [line["first_step"] for line in read_lines(fork.path / "setups.jsonl")] == [0, 3]
    assert "grpo.max_num_steps has changed from 2 to 3" in fork.log() and "changed from None" not in fork.log()
    for step in (1, 2):  # The release sampled from step 1, and today's code from step 2.
        ramet.export(fork.path, folder / f"model-{step}", checkpoint=step)
        assert logprob_gap(open_model(folder / f"model-{step}", folder / "base"), turns_of(fork, step + 1)) < 2e-4


@pytest.mark.parametrize("name", SETTINGS)
def test_it_resumes_where_its_whole_project_has_moved(tmp_path, name):
    moved = shutil.copytree(FIXTURE, tmp_path / "moved")
    overrides = [f"run_dir={moved / name}", f"policy.model_name={moved / 'base'}", "grpo.max_num_steps=3"]
    assert ramet.train(moved / "config.yaml", [*overrides, *SETTINGS[name]], quiet=True).steps == 3
    assert ramet.export(moved / name, tmp_path / "model", checkpoint=1) == 1


@pytest.mark.parametrize("name", SETTINGS)
def test_it_is_rescored_compared_with_and_shown(folder, name):
    ramet.rescore("config.yaml", rollouts=f"{name}/rollouts/train_000002.jsonl", output="again.jsonl", quiet=True)
    lines = read_lines("again.jsonl")
    assert len(lines) == 6 and all(line["reward"] == line["previous_reward"] for line in lines)

    rows = Path("held-out.jsonl").read_text().splitlines(keepends=True)
    Path("held-out.jsonl").write_text("".join(rows[1:]))
    result = ramet.evaluate("config.yaml", ["run_dir=eval", f"eval.baseline={name}"], quiet=True)
    comparison = json.loads((result.run_dir / "comparison.json").read_text())["all"]
    theirs = [line["reward"] for line in read_lines(f"{name}/rollouts/validation_000002.jsonl")[1:]]
    assert (comparison["num_prompts"], comparison["baseline_reward"]) == (3, pytest.approx(sum(theirs) / 3))

    Path("rewards.py").write_text("def noise(answer, row):\n    return 1\n")
    with pytest.raises(ramet.ConfigError, match=r"other rules, as env\.main\.reward changed"):
        ramet.evaluate("config.yaml", ["run_dir=other", f"eval.baseline={name}"], quiet=True)

    runs = Runs([folder / name])
    shown = export(runs)
    assert shown.held == shown.total == 2 * 6 + 2 * 4
    assert runs.named[name].overview()["config"] == yaml.safe_load((folder / name / "config.yaml").read_text())


@pytest.mark.parametrize("damage", ["zeroed", "without its template"])
def test_evident_damage_is_noticed_without_checksums(folder, damage):
    model = folder / "full/checkpoints/step_2/model"
    if damage == "zeroed":
        content = (model / "model.safetensors").read_bytes()
        header = 8 + int.from_bytes(content[:8], "little")
        (model / "model.safetensors").write_bytes(content[:header].ljust(len(content), b"\0"))
    else:
        (model / "chat_template.jinja").unlink()
    assert "Step 1 takes its place" in Run(ramet.train("full/config.yaml", quiet=True).run_dir).log()
