"""The viewer's address and history in a real Chromium: what a link holds, and where Back and Esc lead."""

import re
import shutil

import pytest

from support.browser import FIRST_GROUP, address_of, look_again, press
from support.viewer import WrittenRun, answered, pair, viewing, with_tools

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow

WAYS_BACK = pytest.mark.parametrize(
    "go_back", [lambda page: page.go_back(), lambda page: press(page, "Escape")], ids=["Back", "Esc"]
)
SELECTED = "[aria-selected=true]"


def written(path, steps=1, groups=1):
    run = WrittenRun(path)
    for _ in range(steps):
        run.train(*(pair(f"Of {path.name}") for _ in range(groups)))
    return run


def test_an_address_keeps_its_runs_when_the_folder_changes(page, tmp_path):
    written(tmp_path / "m")
    with viewing(tmp_path) as viewer:
        page.goto(viewer.url + "#view=groups")
        expect(page.locator("a.row")).to_contain_text("Of m")
        assert page.evaluate("location.hash") == "#run=m&runs=m&view=groups"
    written(tmp_path / "a")
    with viewing(tmp_path) as viewer:
        page.goto(viewer.url + page.evaluate("location.hash"))
        expect(page.locator("a.row")).to_contain_text("Of m")
        expect(page.get_by_label("Compare a")).not_to_be_checked()

        shutil.rmtree(tmp_path / "m")
        look_again(page)
        expect(page.locator("#notices")).to_contain_text("names the run m, which is not here")
        expect(page.locator("#view")).to_be_empty()
        page.get_by_role("button", name="a", exact=True).click()
        expect(page.locator("a.row")).to_contain_text("Of a")
        expect(page.locator("#notices")).to_be_empty()


def test_a_missing_run_is_named_and_none_stands_in_for_it(page, tmp_path):
    with viewing(written(tmp_path / "run").path) as viewer:
        page.goto(viewer.url + "#run=gone&view=ledger")
        expect(page.locator("#notices")).to_contain_text("names the run gone")
        expect(page.locator("#view")).to_be_empty()
        page.goto(viewer.url + "#runs=run//lost")
        expect(page.locator("#notices")).to_contain_text("names the run lost")
        expect(page.locator('[data-metric="reward"]')).to_be_visible()


def test_an_address_shows_the_same_to_a_reader_with_other_preferences(page, tmp_path):
    run = WrittenRun(tmp_path / "run")
    for _ in range(3):
        run.train([answered("Q", "a", 0.0), answered("Q", "b", 0.5), with_tools("Q", 1.0)])

    def open_as_another():
        seen = page.locator("#view").inner_text()
        page.evaluate("localStorage.ramet = JSON.stringify({show: 'tokens', by: 'reward', smoothing: 0})")
        address = page.evaluate("location.href")
        page.goto("about:blank")
        page.goto(address)
        expect(page.locator("#view")).to_have_text(seen, use_inner_text=True)

    with viewing(run.path) as viewer:
        page.goto(viewer.url + FIRST_GROUP)
        page.get_by_label("#0").check()
        page.get_by_label("#2").check()
        press(page, "o")
        page.get_by_text("The whole row").click()
        page.get_by_text("Reasoning").click()
        expect(page.locator(".rollout header > b")).to_have_text(["#0", "#2"])
        open_as_another()
        expect(page.get_by_label("#2")).to_be_checked()

        press(page, "1")
        page.get_by_label("Smoothing").fill("0.5")
        expect(page.locator('[data-metric="reward"] path.raw')).to_have_count(1)
        page.get_by_text("Outcomes").click()
        expect(page.locator('[data-metric="num_rollouts"] path.raw')).to_have_count(1)
        open_as_another()
        expect(page.locator('[data-metric="num_rollouts"] path.raw')).to_have_count(1)


@WAYS_BACK
def test_the_curves_come_back_as_they_were_left(page, tmp_path, go_back):
    with viewing(written(tmp_path / "run", steps=3).path) as viewer:
        page.goto(viewer.url)
        page.get_by_text("Lengths, turns and tools").click()
        area = page.locator('[data-metric="turns_per_sample/min"] .area')
        area.press("ArrowLeft")
        top = area.bounding_box()["y"]
        assert page.evaluate("scrollY") > 700
        for _ in range(2):
            press(page, "Enter")
            expect(page.locator(SELECTED)).to_contain_text("train-1")
            press(page, "Enter")
            expect(page.locator("h1")).to_have_text("train-1")
            go_back(page)
            expect(page.locator(SELECTED)).to_contain_text("train-1")
            go_back(page)
            expect(area).to_be_focused()
            expect(page.locator("#tip")).to_contain_text("Step 2")
            assert area.bounding_box()["y"] == pytest.approx(top, abs=1)


@WAYS_BACK
@pytest.mark.parametrize("view", ["ledger", "groups"])
def test_a_list_comes_back_as_it_was_left(page, tmp_path, view, go_back):
    with viewing(written(tmp_path / "run", steps=2, groups=40).path) as viewer:
        page.goto(f"{viewer.url}#view={view}&outcome=trained")
        expect(page.locator("a.row").first).to_have_attribute("aria-setsize", "80")
        page.locator(".scroller").evaluate("list => list.scrollTop = list.scrollHeight * 0.55")
        row = page.locator("#row-48")
        top, name = row.bounding_box()["y"], re.search(r"train-\d+", row.inner_text())[0]
        row.click()
        expect(page.locator("h1")).to_have_text(name)
        go_back(page)

        expect(page.locator(f".{view} .scroller")).to_be_focused()
        expect(page.locator(SELECTED)).to_contain_text(name)
        assert (row.bounding_box()["y"], address_of(page)["outcome"]) == (top, "trained")


@WAYS_BACK
def test_a_group_comes_back_as_it_was_left(page, tmp_path, go_back):
    run = WrittenRun(tmp_path / "run")
    run.train([answered("Q", f"{n}\n" * 100, n, note="kept") for n in range(2)])
    with viewing(run.path) as viewer:
        page.goto(viewer.url + FIRST_GROUP)
        summary = page.get_by_text("details", exact=True).last
        summary.press("Enter")
        scroll = page.evaluate("scrollY")
        press(page, "p")
        expect(page.locator("a.row")).to_have_count(1)
        go_back(page)

        expect(summary).to_be_focused()
        expect(page.locator(".facts")).to_contain_text("kept")
        assert page.evaluate("scrollY") == scroll > 0


def test_only_its_own_box_unticks_a_run(page, tmp_path):
    for name in "abc":
        written(tmp_path / name)
    ticked = page.locator("#runs input:checked")
    runs_in_links = "all => all.map(link => new URLSearchParams(link.hash.slice(1)).get('runs'))"
    with viewing(tmp_path) as viewer:
        for view in ("#view=groups&steps=1", "#view=ledger&steps=1", FIRST_GROUP, "#metric=reward"):
            page.goto(f"{viewer.url}{view}&run=a&runs=a")
            expect(page.locator("a.row, .rollout, .enlarged .close").first).to_be_visible()
            page.get_by_label("Compare b").check()
            assert set(page.locator('a[href^="#"]').evaluate_all(runs_in_links)) == {"a//b"}, view

        page.get_by_role("button", name="c", exact=True).click()
        press(page, "j", "Enter")
        expect(page.locator("a.row")).to_contain_text("Of a")
        page.locator("a.row").click()
        expect(ticked).to_have_count(3)
        page.get_by_label("Compare b").uncheck()
        press(page, "Escape")
        expect(page.locator("a.row")).to_be_visible()
        expect(ticked).to_have_count(2)


def test_a_page_left_open_says_that_the_token_has_changed(page, tmp_path):
    run = written(tmp_path / "run")
    with viewing(run.path) as viewer:
        page.goto(viewer.url)
        expect(page.locator('[data-metric="reward"]')).to_be_visible()
    with viewing(run.path, port=int(viewer.origin.rpartition(":")[2])):
        look_again(page)
        expect(page.locator("#notices")).to_contain_text("new token at every start")
        assert page.reload().status == 401
