"""What the viewer says in a real Chromium: its figures, its filters and its search."""

import json
import re
import subprocess
import threading

import pytest

from ramet.errors import RunError
from ramet.report.viewer.export import export
from ramet.report.viewer.runs import Runs
from support.browser import FIRST_GROUP, MINUS, cells, cut_off, figure, look_again, press
from support.project import command, eventually
from support.viewer import WrittenRun, answered, every_outcome, pair, viewing

expect = pytest.importorskip("playwright.sync_api").expect

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    return WrittenRun(tmp_path / "run", val_at_start=True)


@pytest.fixture
def url(run):
    with viewing(run.path) as viewer:
        yield viewer.url


def urls_of(viewer, path):
    """The server's and an export's, which search by different code."""
    (exported := path.with_suffix(".html")).write_bytes(export(Runs([path])).html)
    return viewer.url, exported.as_uri()


def test_charts_keep_their_sections_while_a_run_starts_and_a_reward_has_its_step(page, run, url):
    script = "all => all.map(chart => [chart.dataset.metric, chart.closest('details').firstChild.firstChild.data])"

    def sections():
        return dict(page.locator(".chart").evaluate_all(script))

    with run.folder:
        run.folder.write_metrics("validation", 0, {"reward": 0.25, "truncation_rate": 0, "pass@4": 0.5})
        page.goto(url + "#open=Outcomes")
        expect(figure(page, "Validation reward")).to_have_text("0.25" + "step 0")
        expect(figure(page, "State")).to_have_text("Running")
        before = sections()
        assert before.keys() == {"reward", "truncation_rate", "pass@4"}

        for _ in range(8):
            run.train(pair("Q"), truncation_rate=0.5)
        look_again(page)
        expect(figure(page, "Training reward")).to_have_text("0.5 → 0.5" + "steps 1-2 → steps 7-8")
        expect(figure(page, "Validation reward")).to_have_text("0.25" + "step 0")
        expect(page.locator('[data-metric="pass@4"] .latest')).to_have_text("0.5 at step 0")
        assert before.items() <= sections().items()
        run.folder.write_metrics("validation", 5, {"reward": 0.75})
    look_again(page)
    expect(figure(page, "Validation reward")).to_have_text("0.25 → 0.75" + "step 0 → step 5")
    expect(figure(page, "State")).to_have_text("Ended")


def test_a_real_run_is_running_until_it_is_killed_and_an_error_is_told_apart(page, project, endpoint):
    project.ask(endpoint)
    released = threading.Event()
    endpoint.script = lambda request: released.wait(200) and "Too late"
    with subprocess.Popen(command("eval", project.config)) as process:
        try:
            assert eventually(lambda: endpoint.requests, 120)
            with viewing(project.run.path) as viewer:
                page.goto(viewer.url)
                expect(page.locator("#status")).to_contain_text("Running")
                process.kill()
                look_again(page)
                expect(page.locator("#status")).to_contain_text("Ended ·")
                expect(page.locator("#view")).to_contain_text("had finished when the run ended")

                endpoint.script = lambda request: (400, "No")
                with pytest.raises(RunError):
                    project.evaluate()
                look_again(page)
                expect(page.locator("#status")).to_contain_text("Ended with an error")
                endpoint.script = lambda request: "Yes"
                project.evaluate()
                look_again(page)
                expect(page.locator("#status")).to_contain_text("Ended ·")
        finally:
            process.kill()
            released.set()


def test_a_log_scale_shows_zeros_and_draws_no_line_across_them(page, run, url):
    for value in (1, 10, 0, 100, 0, 0, 1000, 10):
        run.train(pair("Q"), grad_norm=value, approx_entropy=value - 1)
    page.goto(url + "#scale=log")
    chart = page.locator('[data-metric="grad_norm"]')
    expect(chart.locator("text.y").first).to_have_text("0")
    stretches = chart.locator("path.curve").get_attribute("d").split("M")[1:]
    heights = [[float(point.split()[1]) for point in stretch.split("L")] for stretch in stretches]
    (one, ten), [zero], [hundred], zeros, _ = heights
    assert zeros == [zero, zero] and zero > one and one - ten == pytest.approx(ten - hundred, abs=0.2)
    assert chart.locator("path.alone").get_attribute("d").count("M") == 2

    chart.locator(".area").press("Home")
    press(page, "ArrowRight", "ArrowRight")
    expect(page.locator("#tip")).to_contain_text("Step 3train0")
    expect(page.locator('[data-metric="approx_entropy"] figcaption')).to_contain_text("linear: has values below 0")


def test_a_filter_reads_what_is_typed_or_says_that_it_cannot(page, run, url):
    for reward in (-2, -0.5, 0.25, 0.75, 2, 1500):
        run.train([answered("Q", "A", reward)] * 2)
    page.goto(url + "#view=groups")
    accumulator, problem = page.locator(".tally b"), page.get_by_role("alert")
    readable = {
        "Steps": {"3..5": 3, f"2{MINUS}3": 2, "5-2": 4, "6 to 1,000": 1, "..2": 2},
        "Reward ≥": {"0,5": 3, f"{MINUS}1": 5, "1,500": 1, "+2e-1": 4},
        "Reward ≤": {f"{MINUS}0,5": 2},
    }
    for label, counts in readable.items():
        for text, count in counts.items():
            page.get_by_label(label).fill(text)
            press(page, "Enter")
            expect(accumulator).to_have_text(re.compile(f"^{count} group"))
        press(page, "Escape")

    for label, text in (("Steps", "3,5"), ("Reward ≥", "0.5x"), ("Reward ≤", "1,2,3")):
        page.get_by_label(label).fill(text)
        press(page, "Enter")
        expect(problem).to_contain_text(f"{label}: “{text}” cannot be read")
        expect(accumulator).to_have_text("0 groups")
        press(page, "Escape")
        expect(accumulator).to_have_text("6 groups")
    for address in ("#view=ledger&steps=last", "#view=curves&zoom=last"):
        page.goto(url + address)
        expect(problem).to_contain_text("“last” cannot be read")
        expect(page.locator("a.row, path.curve")).to_have_count(0)
    expect(page.locator("#notices")).to_be_empty()


def test_what_is_copied_from_the_list_is_found(page, run):
    question = "First line,\n\n  second line. " + "Filler. " * 500 + "Across\nthe middle. " + "More. " * 500
    run.train(pair(question, "one\ntwo"), pair("Other"), [answered("Q", "", None, error="it\nbroke")] * 2)
    with viewing(run.path) as viewer:
        for url in urls_of(viewer, run.path):
            page.goto(url + "#view=groups")
            copied = page.locator("a.row", has_text="train-0").locator(".two").last.locator("span")
            expect(copied).to_have_count(2)
            for phrase in (*copied.all_text_contents(), "line, second", "across the middle"):
                page.get_by_role("searchbox").fill(phrase)
                press(page, "Enter")
                expect(page.locator(".tally[aria-busy=false] b")).to_have_text("1 group")
            press(page, "Enter")
            assert page.locator(".prompt mark").text_content() == "Across\nthe middle"
            page.goto(url + "#view=ledger&q=it broke")
            expect(page.locator("a.row mark")).to_have_count(1)


def test_the_ledger_has_its_totals_its_columns_and_every_kind_of_failure(page, run, url):
    every_outcome(run)
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(url + "#view=ledger")
    expect(page.locator(".tally b")).to_have_text("2,400 prompts")
    assert cells(page.locator(".by-outcome"))[-1] == [
        *("Total", "1,200 (50%)", "1,100 (46%)", "40 (2%)", "30 (1%)", "20 (1%)", "10 (<1%)", "2,400")
    ]
    assert cut_off(page, ".scrolls, th, .headings > *") == []
    expect(page.locator(".total > *").last).to_be_in_viewport(ratio=0.9)

    assert cells(page.locator(".reasons"))[1:4] == [
        ["failed0 of 4 rollouts were scored: no answer in row …", "40"],
        ["skippedthe prompt has … tokens", "20"],
        ["no signalall rewards are 0", "300"],
    ]
    page.get_by_role("link", name="no answer in row …").click()
    expect(page.locator(".tally b")).to_have_text("40 prompts")
    page.get_by_role("button", name="no answer in row").click()
    expect(page.locator(".tally b")).to_have_text("2,400 prompts")


def test_long_names_keep_the_ends_in_which_they_differ(page, tmp_path):
    long = "qwen_sweep_with_a_long_shared_start_" * 2
    for seed in range(1, 5):
        WrittenRun(tmp_path / f"{long}seed_{seed}", max_num_steps=seed).train(pair("Q"), **{f"metric/{long}": 1})
    page.set_viewport_size({"width": 1280, "height": 720})
    with viewing(tmp_path) as viewer:
        page.goto(viewer.url + "#view=config")
        expect(page.locator(".different thead th")).to_have_count(5)
        assert cut_off(page, ".scrolls, th") == []
        press(page, "1")
        expect(page.locator(".chart .title", has_text=long)).to_be_visible()
        assert cut_off(page, ".scrolls, .chart .title") == []


def test_a_group_has_its_row_when_only_its_first_line_does(page, run, url):
    run.train(pair("One", "first"), pair("Two", "second"))
    lines = list(map(json.loads, (path := run.path / "rollouts" / "train_000001.jsonl").read_text().splitlines()))
    for line in lines[1::2]:
        line.pop("row", None)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    page.goto(url + FIRST_GROUP + "&pick=1")
    expect(page.locator(".fields")).to_have_text("note first")
    press(page, "j")
    expect(page.locator(".fields")).to_have_text("note second")


BROKEN = '<tool_call>{"name": "increment_counter",\n"arguments": {"count": zwölf}}</tool_call>'


def test_an_endpoints_reasoning_and_malformed_calls_are_shown_and_found(page, project, endpoint):
    replies = [
        {"role": "assistant", "content": BROKEN, "reasoning_content": "I should\ncount."},
        '<think>Another tool, then.</think><tool_call>{"name": "abacus", "arguments": {"beads": "größer"}}</tool_call>',
        "Done",
    ]
    endpoint.script = lambda request: replies[sum(each["role"] == "assistant" for each in request["messages"])]
    project.ask(endpoint)
    project.configure(env={"main": {"type": "counter"}})
    project.write_rows("train.jsonl", [{"prompt": "Count", "initial_count": 0, "expected_count": 2}])
    run = project.evaluate()
    with viewing(run.path) as viewer:
        for url in urls_of(viewer, run.path):
            page.goto(url + "#view=groups")
            for phrase in ("should count", '"beads": "größer"', '"arguments": {"count": zwölf'):
                page.get_by_role("searchbox").fill(phrase)
                expect(page.locator("a.row mark")).to_have_text(phrase)
            press(page, "Enter", "Enter")
            expect(page.locator(".reasoning .text")).to_have_text(["I should count.", "Another tool, then."])
            malformed, unknown = page.locator(".call").all()
            assert malformed.locator(".text").first.text_content() == BROKEN
            expect(malformed).to_contain_text("not valid JSON")
            expect(unknown).to_contain_text('abacus{"beads": "größer"}there is no tool')
            # The endpoint gives no ids, and says that each of the three calls had three tokens.
            assert cells(page.locator("table.credit"))[1][2:] == ["9", "0"]


AGENT = """
import json
import urllib.request

def custom(base_url, row):
    def say(*messages, **fields):
        body = json.dumps({"model": "policy", "messages": messages, **fields}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)["choices"][0]["message"]

    asked = {"role": "user", "content": row["prompt"]}
    if "tools" in row:
        say(asked, say(asked, tools=row["tools"]), {"role": "user", "content": "Again"})
    else:
        say(asked)
        say({"role": "user", "content": "A summary took its place"})
    return 1.0
"""


def test_a_history_that_an_agent_rewrote_shows_the_lost_call_and_the_branch(page, project):
    project.use(AGENT, "agent")
    run = project.train("grpo.max_num_steps=1", "checkpointing.enabled=false")
    first, second = run.rollouts()[0]["turns"]
    dropped = len(first["prompt_ids"]) + len(first["token_ids"]) - second["kept"]
    with viewing(run.path) as viewer:
        page.goto(viewer.url + "#view=groups&flag=branched")
        expect(page.locator(".tally b")).to_have_text("3 groups")
        page.goto(viewer.url + FIRST_GROUP + "&pick=0")
        expect(page.locator(".prompt")).to_contain_text("A summary took its place")
        expect(page.locator("details.branch summary")).to_contain_text("1 model call that the final conversation")
        assert page.locator("details.branch .text").text_content() == first["message"]["content"]
        press(page, "t")
        expect(page.locator("p.branch")).to_contain_text(f"keeps {second['kept']} tokens and drops {dropped}.")


def test_a_malformed_call_that_an_agent_hands_back_as_text_is_no_lost_call(page, project, endpoint):
    endpoint.script = lambda request: BROKEN if len(request["messages"]) == 1 else "Done"
    project.ask(endpoint)
    project.use(AGENT, "agent")
    project.write_rows("train.jsonl", [{"prompt": "Count", "tools": [{"type": "function", "function": {"name": "f"}}]}])
    with viewing(project.evaluate().path) as viewer:
        page.goto(viewer.url + "#view=groups")
        page.locator("a.row").click()
        expect(page.locator(".rollout .said")).to_have_text([BROKEN, "Again", "Done"])
        expect(page.locator("details.branch")).to_have_count(0)


def test_every_verdict_of_two_judges_stands_in_its_cell_in_the_winners_colour(page, project, endpoint):
    answers = iter(["Answer-1", "Answer-3", "Answer-2"])

    def script(request):
        if request["model"] == "scripted":
            return next(answers)
        first, second = map(int, re.findall(r"Answer-(\d)", json.dumps(request["messages"])))
        if request["model"] == "taste":
            return f"<answer>{4 + second - first}</answer>"
        return json.dumps({"score_1": first, "score_2": second, "ranking": 1 if first > second else 6})

    endpoint.script = script
    project.ask(endpoint)
    kinds = {"taste": "pairwise", "genrm": "genrm_compare"}
    shared = {"base_url": endpoint.url, "validation": "group"}
    project.configure(judges={name: {"type": kind, "model": name, **shared} for name, kind in kinds.items()})
    run = project.evaluate("eval={limit: 1, num_repeats: 3}")
    worth = [int(line["answer"][-1]) for line in run.rollouts("validation")]
    texts = {"taste": lambda a, b: f"{4 + b - a}", "genrm": lambda a, b: f"{a}:{b}"}
    tints = "all => all.map(cell => cell.style.getPropertyValue('--tint'))"
    with viewing(run.path) as viewer:
        page.goto(viewer.url + "#view=groups")
        page.locator("a.row").click()
        press(page, "o")
        for judge, text in texts.items():
            table = page.locator(".verdicts", has_text=f"Verdicts of {judge}").locator("table")
            assert [row[1:] for row in cells(table)[1:]] == [[text(a, b) * (a != b) for b in worth] for a in worth]
            wanted = ["var(--good)" if a > b else "var(--bad)" for a in worth for b in worth if a != b]
            assert table.locator(".verdict").evaluate_all(tints) == wanted
