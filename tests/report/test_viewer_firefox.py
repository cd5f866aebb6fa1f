"""The viewer in Firefox, where browsers differ: history, focus, layout, the policy and the export's unpacking."""

import shutil

import pytest

from ramet.report.viewer.export import export
from ramet.report.viewer.runs import Runs
from support.browser import MINUS
from support.firefox import firefox
from support.viewer import HOSTILE, WrittenRun, answered, branching, every_outcome, pair, viewing, with_tools

pytestmark = pytest.mark.slow

FOCUSED_CHART = "document.activeElement.closest('figure')?.dataset.metric"
SELECTED = "[aria-selected=true]"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if (executable := shutil.which("firefox-esr") or shutil.which("firefox")) is None:
        pytest.skip("needs `firefox-esr` or `firefox` on the PATH")
    with firefox(executable, tmp_path_factory.mktemp("profile")) as running:
        yield running


def test_back_and_escape_return_to_the_curve_and_to_the_ledgers_row(browser, tmp_path):
    run = WrittenRun(tmp_path / "run")
    for _ in range(3):
        run.train(*(pair(f"Question {n}") for n in range(20)))
    with viewing(run.path) as viewer:
        browser.goto(viewer.url)
        browser.click('[data-section="Lengths, turns and tools"] summary')
        browser.shows('[data-metric="turns_per_sample/min"] path.curve')
        browser.press(*"j" * 40, "ArrowLeft")
        browser.shows("#tip", "Step 2")
        place = f"[Math.round(scrollY), {FOCUSED_CHART}]"
        before = browser.evaluate(place)
        assert before[0] > 0 and before[1]
        for leave in (lambda: browser.send("WebDriver:Back"), lambda: browser.press("Escape")):
            browser.press("Enter")
            browser.shows(".tally", "20 groups")
            browser.shows(SELECTED, "train-20")
            leave()
            browser.expect(place, before)
            browser.shows("#tip:not([hidden])", "Step 2")

        browser.press("3")
        browser.shows(".tally", "60 prompts")
        browser.press("End", "k", "Enter")
        browser.shows("h1", "train-1")
        browser.press("Escape")
        browser.shows(f".ledger .scroller:focus {SELECTED}", "train-1")


def test_an_export_unpacks_filters_and_keeps_text_as_text(browser, tmp_path):
    run = WrittenRun(tmp_path / "run")
    run.train(
        [with_tools(HOSTILE, -1.0, "two\nlines"), branching(HOSTILE, -2.0), answered(HOSTILE, "a語", -3.0)], pair("Q")
    )
    (tmp_path / "run.html").write_bytes(export(Runs([run.path])).html)
    browser.goto((tmp_path / "run.html").as_uri() + "#view=groups")
    browser.shows(".tally", "2 groups")
    browser.click('[aria-label="Reward ≤"]')
    browser.press(*f"{MINUS}0,5", "Enter")
    browser.shows(".tally", "1 group3 rollouts")
    browser.press("/", *"about two lines", "Enter")
    browser.shows("a.row mark", "about two lines")
    browser.click("a.row")
    browser.shows(".reasoning mark", "about two\nlines")
    browser.shows(".prompt .text", HOSTILE)
    browser.shows("details.branch", "A draft")
    browser.press("t")
    browser.shows(".token", "語")
    assert browser.evaluate("[window.ran ?? null, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_the_ledger_and_the_config_fit_the_window(browser, tmp_path):
    for seed in (1, 2):
        every_outcome(WrittenRun(tmp_path / f"{'a_long_name_of_a_sweep_' * 4}{seed}", max_num_steps=seed))
    too_wide = "[...document.querySelectorAll('.scrolls, th')].filter((each) => each.scrollWidth > each.clientWidth)"
    with viewing(tmp_path) as viewer:
        browser.goto(viewer.url + "#view=ledger")
        browser.shows("tr.total", "2,400")
        assert browser.evaluate(too_wide) == []
        browser.press("4")
        browser.shows(".different")
        assert browser.evaluate(too_wide) == []
