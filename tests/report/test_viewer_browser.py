"""The viewer's page in a real Chromium."""

import json
import re
import shutil

import pytest

from ramet.commands.view import view
from ramet.report.viewer.export import export
from ramet.report.viewer.runs import Runs
from support.browser import FIRST_GROUP, MINUS, cells, look_again, press
from support.viewer import HOSTILE, WrittenRun, answered, branching, pair, viewing, with_tools

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    return WrittenRun(tmp_path / "run")


@pytest.fixture
def url(run):
    with viewing(run.path) as viewer:
        yield viewer.url


def test_a_real_run_leads_by_keyboard_from_a_curve_to_verdicts_and_tokens(page, project, endpoint):
    endpoint.script = lambda request: f"<answer>{1 + sum(json.dumps(request['messages']).encode()) % 7}</answer>"
    project.configure(judges={"taste": {"type": "pairwise", "model": "scripted", "base_url": endpoint.url}})
    trained = project.train()
    saved = [line for line in trained.rollouts() if line["group_id"] == "train-1"]
    with viewing(trained.path) as viewer:
        page.goto(viewer.url)
        expect(page.locator('[data-metric="reward"] path.curve')).to_be_visible()
        press(page, "j", "ArrowLeft")
        expect(page.locator("#tip")).to_contain_text("Step 1")
        press(page, "Enter")
        expect(page.locator(".tally")).to_contain_text("3 groups12 rollouts")
        press(page, "j", "Enter", "o")
        expect(page.locator("h1")).to_have_text("train-1")

        headings, *rows = cells(page.locator("table.credit"))
        assert headings[3:] == ["own_reward", "taste", "Raw reward", f"{MINUS} Baseline", "÷ Deviation", "= Advantage"]
        shown = [float(row[-1].replace(MINUS, "-")) for row in rows]
        assert shown == pytest.approx([line["advantage"] for line in saved], rel=1e-2)
        verdict, matrix = saved[0]["details"]["verdicts"]["taste"][0], cells(page.locator(".verdicts table"))
        assert matrix[1 + verdict["response_i"]][1 + verdict["response_j"]] == str(verdict["score"])
        for width in (1100, 1300, 1500):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.locator(".scrolls:has(.credit)").evaluate("box => box.scrollWidth - box.clientWidth") == 0

        press(page, "t")
        page.locator('[data-index="0"] .token').first.hover()
        expect(page.locator("#tip")).to_contain_text(re.compile(rf"ids?{saved[0]['turns'][0]['token_ids'][0]}\D"))
        press(page, "j")
        expect(page.locator("h1")).to_have_text("train-2")
        press(page, "Escape")
        expect(page.locator("[aria-selected=true]")).to_contain_text("train-2")
        press(page, "3")
        expect(page.locator("a.row")).to_have_count(6)


@pytest.mark.parametrize("exported", [False, True], ids=["live", "exported"])
def test_html_and_script_are_shown_as_text(page, tmp_path, exported):
    run = WrittenRun(tmp_path / "<img src=x onerror=alert(1)>")
    run.config[HOSTILE] = HOSTILE
    run.resume((0, 0, {"metrics.jsonl": 0, "ledger.jsonl": 0}))
    marked_up = [answered(HOSTILE, HOSTILE, 1.0, {HOSTILE: 0.5}, note=HOSTILE), with_tools(HOSTILE, 0.0, HOSTILE)]
    failing = [answered(HOSTILE, "", None, error=HOSTILE)] * 2
    run.train((HOSTILE, marked_up), failing, **{f"metric/{HOSTILE}": 1})
    view([run.path], 0, tmp_path / "run.html")

    def shows(selector):
        expect(page.locator(selector).filter(has_text=HOSTILE).first).to_be_visible()
        assert page.evaluate("[window.ran ?? null, document.images.length, document.scripts.length]") == [None, 0, 2]

    with viewing(run.path) as viewer:
        page.goto((tmp_path / "run.html").as_uri() if exported else viewer.url)
        shows("figcaption")
        press(page, "4")
        shows(".settings td")
        press(page, "3")
        shows("a.row")
        press(page, "2", "/")
        page.keyboard.insert_text("RAIN IN </script>")
        expect(page.locator("a.row mark")).to_have_text(["rain in </script>"])
        press(page, "Enter", "Enter")
        for selector in (".prompt .text", ".credit th", ".reasoning", ".call", ".result", ".rollout .said > .text"):
            shows(selector)
        page.get_by_text("details", exact=True).click()
        shows(".facts td")
        press(page, "t")
        shows(".text.tokens")


def test_a_rollout_shows_calls_beside_results_and_branches_and_shaded_tokens(page, run, url):
    run.train([with_tools("Q", 1.0), branching("Q", 0.5), answered("Q", "a語", 0.0), answered("Q", "a語", 0.0)])
    page.goto(url + FIRST_GROUP)
    expect(page.locator(".rollout header > b")).to_have_text(["#0", "#1", "#2 #3"])
    expect(page.locator(".call b")).to_have_text(["weather", "clock"])
    expect(page.locator(".result .text")).to_have_text(["rain in Oslo", "noon"])
    call, result = (page.locator(selector).first.bounding_box() for selector in (".call", ".result"))
    assert call["y"] == result["y"] and call["x"] < result["x"]
    expect(page.locator("details.branch")).to_contain_text("A draft")

    press(page, "t")
    expect(page.locator("p.branch")).to_contain_text("keeps 1 token and drops 7")
    tokens = page.locator('[data-index="2"] .token')
    expect(tokens).to_have_text(["a", "語"])
    assert tokens.evaluate_all("all => all.map(token => token.style.getPropertyValue('--shade'))") == ["0%", "43%"]
    page.locator('[data-index="2"] .tokens').press("ArrowRight")
    expect(page.locator("#tip")).to_contain_text("probability22.3%")
    page.get_by_label("#1").check()
    expect(page.locator(".rollout header > b")).to_have_text(["#1"])


def test_the_credit_names_each_stage_a_clip_and_the_scores_of_a_genrm(page, tmp_path):
    run = WrittenRun(tmp_path / "run", advantage_clip_high=0.5)
    verdict = {"response_i": 1, "response_j": 0, "judge_idx": 0, "score_1": 2, "score_2": 5, "ranking": 6}
    tie = verdict | {"score_1": 5, "ranking": 4}
    rewards = {"good": (5.0, {"length_penalty": -1.0}), "poor": (2.0, {"length_penalty": 0.0})}
    run.train([answered("Q", answer, *each, verdicts={"genrm": [verdict, tie]}) for answer, each in rewards.items()])
    with viewing(run.path) as viewer:
        page.goto(viewer.url + FIRST_GROUP)
        expect(page.locator(".verdict")).to_have_text(["2:5, 5:5 (4)"])
        headings, best, _ = cells(page.locator("table.credit"))
        assert list(zip(headings, best, strict=True))[3:] == [
            ("Raw reward", "5"),
            ("+ length_penalty", f"{MINUS}1"),
            ("= Reward", "4"),
            (f"{MINUS} Baseline", "2"),
            ("÷ Deviation", "1.41"),
            ("= Estimate", "+1.41"),
            ("→ Advantage", "+0.5"),
        ]
        press(page, "p")
        expect(page.get_by_role("button", name="Row 0 of rows.jsonl")).to_be_visible()
        press(page, "?", "Enter")
        expect(page.locator("dialog")).to_be_hidden()


def test_close_rewards_are_told_apart_and_the_keyboard_keeps_its_place(page, run, url):
    close = [answered("Q", "a" * 1502, 100.25, verdicts={"tests": ["passed"]}), answered("Q", "b", 100.0)]
    run.train(close, [answered("Q", "a", 0.7)] * 3, pair("Q"))
    page.goto(f"{url}#view=groups&least=0.7")
    expect(page.locator(".tally b")).to_have_text("2 groups")
    page.get_by_role("link", name="Groups").click()
    press(page, "Home", "Enter")
    expect(page.locator(".credit tbody tr").first).to_contain_text("100.25" + "100" + "0.177" + "+1.41")
    page.get_by_text("details", exact=True).click()
    expect(page.locator(".facts")).to_contain_text("passed")
    press(page, "t")
    page.locator(".text.tokens").first.press("End")
    expect(page.locator(".token.current")).to_have_attribute("data-place", "1501")
    press(page, "t")

    page.get_by_text("The whole row").press("Enter")
    press(page, "j")
    expect(page.locator("h1")).to_have_text("train-1")
    expect(page.get_by_text("The whole row")).to_be_focused()
    expect(page.locator(".prompt .facts")).to_be_visible()
    expect(page.locator(".credit tbody tr").first).to_contain_text("0.70.7\N{EN DASH}0")

    page.route("**/api/*", lambda route: route.abort())
    look_again(page)
    expect(page.locator("#status")).to_have_text("Out of date")
    expect(page.locator(".rollout")).to_have_count(1)
    press(page, "k")
    expect(page.locator(".upper .empty")).to_be_visible()
    page.unroute_all()
    look_again(page)
    expect(page.locator(".rollout")).to_have_count(2)


def test_a_count_falls_to_0_and_a_fault_in_drawing_is_said_and_outlived(page, run, url):
    run.train([answered("Q", "no", 0.0)] * 2)
    run.train(pair("Q"))
    (comparison := run.path / "comparison.json").write_text('{"all": null}')
    page.goto(f"{url}#find=main/prompts/no_signal&scale=log")
    expect(page.locator("#notices")).to_contain_text("no longer up to date")
    press(page, "3")
    expect(page.locator("a.row")).to_have_count(2)
    comparison.unlink()
    press(page, "1")
    page.reload()
    expect(page.locator(".latest")).to_have_text("0")
    page.get_by_label("Steps").fill("1")
    expect(page.locator(".latest")).to_have_text("1 at step 1")


def test_the_page_follows_a_run_from_before_its_first_step_through_a_resume(page, run, url):
    with run.folder:
        page.goto(url)
        expect(page.get_by_text("No step or validation has finished yet")).to_be_visible()
    run.train(pair("Kept"), loss=None)
    checkpoint = run.checkpoint()
    run.train(pair("Lost"))
    expect(page.locator(".figures dd").first).to_contain_text("2")
    press(page, "2")
    expect(page.locator("a.row")).to_contain_text(["Lost", "Kept"])

    run.resume(checkpoint)
    run.train(pair("Anew"))
    (run.path / "rollouts" / "train_000001.jsonl").unlink()
    look_again(page)
    expect(page.locator("a.row")).to_have_text([re.compile("Anew")])
    page.get_by_label("Steps").fill("1")
    expect(page.locator(".list .empty")).to_contain_text("no longer in the run folder")


def test_a_key_right_after_a_link_goes_to_the_new_view(page, run, url):
    run.train(pair("Why?"))
    page.goto(url)
    expect(page.locator('[data-metric="reward"]')).to_be_visible()
    key = "new KeyboardEvent('keydown', {key: 't', bubbles: true})"
    page.evaluate(f"location.hash = '{FIRST_GROUP}'; document.body.dispatchEvent({key})")
    expect(page.locator(".token").first).to_be_visible()


def test_the_page_says_when_its_last_run_is_deleted_and_shows_the_next(page, run, url):
    run.train(pair("Why?"))
    page.goto(url)
    expect(page.locator("span.run")).to_have_count(1)
    shutil.rmtree(run.path)
    look_again(page)
    expect(page.locator("#notices")).to_have_text("There are no runs in these folders now.")
    expect(page.locator("span.run, figure")).to_have_count(0)
    WrittenRun(run.path).train(pair("Why?"))
    look_again(page)
    expect(page.locator('[data-metric="reward"]')).to_be_visible()
    expect(page.locator("#notices")).to_be_empty()


def test_runs_and_environments_are_compared_and_a_finding_leads_to_its_steps(page, tmp_path):
    runs = [WrittenRun(tmp_path / name, max_num_steps=steps) for name, steps in (("first", 8), ("second", 9))]
    for _ in range(8):
        runs[0].train(("a", pair("Fine")), *[("a/b", [answered("Hopeless", "no", 0.0)] * 2)] * 5)
        runs[1].train(("a", pair("Fine")))
    with viewing(tmp_path) as viewer:
        page.goto(viewer.url)
        expect(page.locator('[data-metric="env/a/reward"] path.curve')).to_have_count(2)
        page.locator('[data-metric="env/a/b/reward"] .area').click()
        expect(page.locator(".tally b")).to_have_text("5 groups")
        page.go_back()
        area = page.locator('[data-metric="env/a/reward"] .area')
        area.drag_to(area, source_position={"x": 10, "y": 50}, target_position={"x": 150, "y": 50})
        expect(page.get_by_label("Steps")).to_have_value(re.compile(r"1-[2-7]"))

        finding = page.locator(".warnings .finding", has_text="No reward spread")
        finding.get_by_text("Its curve").click()
        expect(page.locator('.enlarged [data-metric="env/a/b/prompts/no_signal"] .band')).to_be_visible()
        finding.get_by_text("Steps 4-8").click()
        expect(page.locator(".tally b")).to_have_text("25 groups")

        press(page, "4")
        expect(page.locator(".different tbody tr")).to_have_text(["grpo.max_num_steps89"])
        press(page, "1")
        page.get_by_label("Compare second").uncheck()
        page.get_by_label("All environments").select_option("a")
        expect(page.locator('[data-metric="env/a/reward"] path.curve')).to_have_count(1)
        expect(page.locator('.charts [data-metric^="env/a/b/"]')).to_have_count(0)


def test_filters_narrow_a_list_of_which_few_rows_exist(page, run, url):
    for _ in range(3):
        run.train(*(pair(f"Question {n}") for n in range(99)), [answered("Easy", "yes", 1.0)] * 2)
    page.goto(f"{url}#view=groups")
    expect(page.locator(".tally b")).to_have_text("300 groups")
    assert page.locator("a.row").count() < 40
    press(page, "End")
    expect(page.locator("[aria-selected=true]")).to_contain_text("train-99")
    expect(page.locator("[aria-selected=true]")).to_be_in_viewport()

    page.get_by_label("Reward ≥").fill("0.9")
    expect(page.locator(".tally b")).to_have_text("3 groups")
    press(page, "Enter", "Escape", "]", "]")
    page.get_by_label("Any group").select_option("mixed")
    page.reload()
    expect(page.locator(".tally b")).to_have_text("99 groups")
    expect(page.locator("a.row").first).to_contain_text("train-100")


def test_an_evaluation_of_an_endpoint_is_a_table_and_fits_a_narrow_dark_screen(page, project, endpoint):
    endpoint.script = lambda request: "abc" if request["model"] == "older" else "away" * 40
    project.ask(endpoint)
    project.configure(env={"main": {"reward": "rewards.py:letters"}}, data={"validation": "held-out.jsonl"})
    run = project.evaluate("eval.baseline=older")
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 60 ? 'dark' : 'light'"
    with viewing(run.path) as viewer:
        page.goto(viewer.url)
        expect(page.locator("table", has_text="beside its baseline")).to_contain_text("+39.3")
        page.locator(".scores tr", has_text="reward").first.get_by_text("40").click()
        page.locator("a.row", has_text="Held out 2").click()
        press(page, "t")
        expect(page.locator(".note")).to_contain_text("no token ids")
        expect(page.locator(".rollout")).to_contain_text("awayaway")
        assert (page.evaluate("document.documentElement.scrollWidth"), page.evaluate(background)) == (390, "dark")
        press(page, "d")
        assert page.evaluate(background) == "light"
    look_again(page)
    expect(page.locator("#notices")).to_contain_text("no longer up to date")


def test_an_export_says_what_it_left_out(page, run, tmp_path):
    run.train(pair("Short"), pair("Long " * 500))
    (tmp_path / "run.html").write_bytes(export(Runs([run.path]), budget=4000).html)
    page.goto((tmp_path / "run.html").as_uri() + FIRST_GROUP)
    expect(page.locator("#notices")).to_contain_text("holds 2 of 4 rollouts")
    expect(page.locator(".rollout")).to_have_count(2)
    expect(page.locator(".pager")).to_contain_text("1 of 2 groups")
    press(page, "j")
    expect(page.locator(".upper")).to_contain_text("left out of this file for size")
