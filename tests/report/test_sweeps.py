"""Means over seeds, in the terminal's table and on the viewer's page."""

import re
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from typer.testing import CliRunner

from ramet.commands.app import app
from ramet.commands.view import view
from ramet.runs.setups import Setup
from support.browser import cells, figure, press
from support.viewer import HOSTILE, WrittenRun, answered, viewing


def written(path, seed, rewards, fingerprints=None, **settings):
    run = WrittenRun(path)
    run.config |= {"seed": seed, "run_dir": str(path), "logger": {"wandb": {"name": path.name}}, **settings}
    run.folder.describe(run.config, [Setup(run.config, fingerprints or {})])
    for reward in rewards:
        run.train([answered("Why?", "So.", reward)] * 2)
    return run


def without_reward(path, seed, name, values):
    run = written(path, seed, [], objective=name)
    for step, value in enumerate(values, 1):
        run.folder.write_metrics("train", step, {"reward": None, name: value, "seconds": 1.0})


def invoke(*arguments):
    return CliRunner().invoke(app, ["view", *map(str, arguments)])


def table_of(*arguments):
    """Each row by the names of its runs, and the notes below them."""
    result = invoke("--table", *arguments)
    assert result.exit_code == 0, result.output
    lines = [re.split(r"  +", line) for line in result.output.splitlines()[1:]]
    return {row[-1]: row[:-1] for row in lines if len(row) > 1}, [row[0] for row in lines if len(row) == 1]


@pytest.fixture
def sweep(tmp_path):
    for seed, rewards in enumerate([[0, 0.2, 0.9, 1], [0, 0.4, 0.7, 1], [0, 0.6]]):
        written(tmp_path / f"runs/slow{seed}", seed, rewards, lr=1, policy={"device": f"cuda:{seed}"})
    for seed in range(5):
        written(tmp_path / f"runs/fast{seed}", seed, [0, 0.5, 0.5, seed / 4], lr=2, policy={"device": "cuda"})
    shutil.copytree(tmp_path / "runs/slow2", tmp_path / "runs/slow2-copy")
    return tmp_path / "runs"


def test_a_row_has_the_last_step_of_all_its_seeds_and_counts_each_once(sweep):
    rows, notes = table_of(sweep)
    assert rows == {
        "fast0 fast1 fast2 fast3 fast4": ["lr=2", "5", "train:reward", "4", "0.5", "0.4"],
        "slow0 slow1 slow2": ["lr=1", "3", "train:reward", "2", "0.4", "0.2"],
    }
    assert "4 in slow1, 2 in slow2" in notes[0] and notes[1].startswith("slow2-copy has the settings and the seed of")
    assert table_of(sweep, "--metric", "num_rollouts")[0]["slow0 slow1 slow2"][2:5] == ["train:num_rollouts", "2", "2"]


def test_other_code_and_a_changed_resume_are_kept_apart(tmp_path):
    for seed, code in enumerate("aab"):
        written(tmp_path / f"{code}{seed}", seed, [1], {"reward.py": code}, lr=1)
    for seed, change in ((3, {"lr": 2}), (4, {"run_dir": "moved"})):
        run = written(tmp_path / f"resumed{seed}", seed, [1], {"reward.py": "a"}, lr=1)
        run.config |= change
        run.resume(run.checkpoint())
    assert {runs: row[0] for runs, row in table_of(tmp_path)[0].items()} == {
        "a0 a1 resumed4": "reward.py=a",
        "b2": "reward.py=b",
        "resumed3": "from step 2 lr=2, reward.py=a",
    }


@pytest.mark.slow
def test_real_runs_pool_by_seed_but_not_with_other_rows_or_an_evaluation(project):
    runs = [project.train(f"seed={seed}", f"run_dir=runs/seed{seed}") for seed in (1, 2)]
    project.evaluate("seed=3", "run_dir=runs/scores")
    project.write_rows("train.jsonl", [{"prompt": f"Other {index}"} for index in range(12)])
    project.train("seed=4", "run_dir=runs/rows")
    rows, _ = table_of(project.path / "runs")
    rewards = [run.column("reward")[-1] for run in runs]
    assert rows.keys() == {"seed1 seed2", "scores", "rows"} and rows["scores"][0].startswith("command=eval")
    assert rows["seed1 seed2"][1:] == ["2", "train:reward", "2", f"{fmean(rewards):.4g}", f"{stdev(rewards):.2g}"]


def test_runs_without_a_reward_show_their_own_metric(tmp_path):
    for seed in (1, 2):
        without_reward(tmp_path / f"sft{seed}", seed, "sft_loss", [3, seed])
    without_reward(tmp_path / "sft3", 3, "sft_loss", [])
    without_reward(tmp_path / "copy", 1, "teacher_kl", [0.25])
    rows, _ = table_of(tmp_path)
    assert rows["sft1 sft2 sft3"][1:] == ["2 of 3", "train:sft_loss", "2", "1.5", "0.71"]
    assert rows["copy"][1:] == ["1", "train:teacher_kl", "1", "0.25", "n/a"]


def test_a_setting_stays_text(tmp_path):
    written(tmp_path / "a", 1, [1], prompt="[red]x[/]\n\x1b[2J")
    written(tmp_path / "b", 1, [1], prompt="plain")
    label = table_of(tmp_path)[0]["a"][0]
    assert label.startswith("prompt=[red]x[/] ") and "\x1b" not in label


def test_folders_of_format_1_have_rows():
    rows, _ = table_of(Path(__file__).parents[1] / "runs/format-1/project")
    assert rows["lora"][0].startswith("policy.lora.dim=2") and rows["full"][1:4] == ["1", "val:reward", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--table", "--metric", "val:reward"], "no run has a value of 'val:reward'"),
        (["--metric", "reward"], "without --table"),
        (["--table", "--port", "8000"], "no use with --table"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(tmp_path, options, message):
    written(tmp_path / "run", 1, [1])
    result = invoke(tmp_path, *options)
    assert result.exit_code == 2 and message in result.output


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True], ids=["live", "exported"])
def test_the_page_draws_a_band_as_far_as_all_seeds_have_come(page, sweep, exported):
    from playwright.sync_api import expect

    written(sweep / "odd", 0, [1], lr=HOSTILE, policy={"device": "cuda"})
    view([sweep], 0, sweep.parent / "page.html")
    with viewing(sweep) as viewer:
        page.goto((sweep.parent / "page.html").as_uri() if exported else viewer.url)
        chart = page.locator('[data-metric="reward"]')
        expect(chart.locator("polygon.spread")).to_have_count(2)
        assert [len(each.get_attribute("points").split()) for each in chart.locator("polygon").all()] == [8, 4]
        expect(chart.locator(".rest")).to_have_count(2)
        assert cells(page.locator("table.pools"))[1:] == [
            ["lr=2fast0, fast1, fast2, fast3, fast4", "5", "0.5 ± 0.4step 4, n = 5"],
            [f"lr={HOSTILE}odd", "1", "1step 1, n = 1"],
            ["lr=1slow0, slow1, slow2", "3", "0.4 ± 0.2step 2, n = 3"],
            ["slow2-copyrepeats the seed of slow2, and is in no mean", "1", "0.6step 2, n = 1"],
        ]
        press(page, "j")
        expect(page.locator("#tip")).to_contain_text("lr=2, train, n = 50.5 ± 0.4")

        page.get_by_label("Compare slow2", exact=True).uncheck()
        expect(page.locator("table.pools")).to_contain_text("1 ± 0step 4, n = 2")
        page.get_by_label("Mean over seeds").select_option("each")
        expect(chart.locator("polygon")).to_have_count(0)
        expect(chart.locator("path.curve")).to_have_count(9)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "title"), [("sft_loss", "Training loss"), ("teacher_kl", "KL to the teacher")])
def test_the_page_leads_with_the_metric_of_a_run_without_a_reward(page, tmp_path, name, title):
    from playwright.sync_api import expect

    without_reward(tmp_path / "run", 1, name, [3, 2])
    with viewing(tmp_path) as viewer:
        page.goto(viewer.url)
        expect(page.locator(".chart").first).to_have_attribute("data-metric", name)
        expect(figure(page, title)).to_contain_text("3 → 2")
