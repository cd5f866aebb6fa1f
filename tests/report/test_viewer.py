"""`ramet view` over HTTP, on run folders as runs leave them."""

import base64
import gzip
import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models

from ramet import ConfigError
from ramet.commands.view import view
from ramet.report.viewer.export import export
from ramet.report.viewer.runs import Runs
from support.endpoint import fetch
from support.viewer import (
    HOSTILE,
    Viewer,
    WrittenRun,
    answered,
    branching,
    from_endpoint,
    ids_of,
    pair,
    viewing,
    with_tools,
)

FIRST = "train_000001.jsonl"


@pytest.fixture
def run(tmp_path):
    return WrittenRun(tmp_path / "run")


@pytest.fixture
def viewer(run):
    with viewing(run.path) as running:
        yield running


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def snapshot_in(html):
    [packed] = re.findall(rb'<script id="snapshot"[^>]*>(.*?)</script>', html)
    return json.loads(gzip.decompress(base64.b64decode(packed, validate=True)))


def test_a_run_without_a_step_is_empty_and_then_gives_only_what_is_new(run, viewer):
    assert (viewer.ask("metrics")["rows"], viewer.groups(), viewer.ask("overview")["findings"]) == ([], {}, [])
    [before] = viewer.ask("runs")
    run.train(pair("One"), loss=None)
    generation, after = viewer.ask("metrics")["generation"], viewer.ask("groups")["after"]
    run.train(pair("Two"), pair("Three"), loss=0.5)

    assert viewer.ask("runs")[0]["stamp"] != before["stamp"]
    assert viewer.column("metrics", "loss") == [None, 0.5]
    assert viewer.column("metrics", "step", generation=generation, start=1) == [2]
    assert [group["prompt"] for group in viewer.groups(after=after).values()] == ["Two", "Three"]
    assert viewer.column("ledger", "outcome") == ["trained"] * 3


def test_a_torn_line_waits_for_its_end_and_a_damaged_one_is_counted(run, viewer):
    run.train(pair("One"))
    metrics, rollouts = run.path / "metrics.jsonl", run.path / "rollouts" / FIRST
    first, second = rollouts.read_bytes().splitlines(keepends=True)
    rollouts.write_bytes(first + second[:50])
    append(metrics, b'{"split": "train", "st')
    assert (viewer.column("metrics", "step"), viewer.ask("metrics")["damaged"]) == ([1], 0)
    assert viewer.groups()["train-0"]["rewards"] == [1]

    after = viewer.ask("groups")["after"]
    append(rollouts, second[50:] + b"\0\0\0\n")
    append(metrics, b'ep": 2}\nnonsense\n[]\n')
    assert (viewer.column("metrics", "step"), viewer.ask("metrics")["damaged"]) == ([1, 2], 2)
    assert (viewer.groups(after=after)["train-0"]["rewards"], viewer.ask("groups")["damaged"]) == ([1, 0], 1)


@pytest.mark.parametrize("steps_again", [0, 1, 2], ids=["shorter", "as long", "longer"])
def test_a_resumed_run_replaces_what_came_after_its_checkpoint(run, viewer, steps_again):
    run.train(pair("Kept"), loss=1)
    checkpoint = run.checkpoint()
    run.train(pair("Lost"), loss=2)
    generation = viewer.ask("metrics")["generation"]
    assert len(viewer.groups()) == 2

    run.resume(checkpoint)
    for _ in range(steps_again):
        run.train(pair("Anew"), loss=3)

    assert viewer.column("metrics", "loss", generation=generation, start=2) == [1] + [3] * steps_again
    assert sorted(group["prompt"] for group in viewer.groups().values()) == ["Anew"] * steps_again + ["Kept"]
    assert viewer.all_of("search", "hits", phrase="lost") == []


def test_the_diagnosis_follows_the_run_and_forgets_what_a_resume_cut_off(run, viewer):
    def topics():
        return [finding["topic"] for finding in viewer.ask("overview")["findings"] if finding["severity"] == "warning"]

    run.train(pair("Q"))
    checkpoint = run.checkpoint()
    assert topics() == []
    for _ in range(6):
        run.train(*[[answered("Q", "no", 0.0)] * 2] * 5)
    assert topics() == ["no_spread"]
    run.resume(checkpoint)
    assert topics() == []


def test_rotated_rollouts_leave_the_list_and_say_why(tmp_path):
    run = WrittenRun(tmp_path / "run", rollouts_limit=1)
    run.train(pair("One"))
    with viewing(run.path) as viewer:
        assert list(viewer.groups()) == ["train-0"]
        run.train(pair("Two"))
        status, body = viewer.get("group", file=FIRST, id="train-0")

        assert (status, list(viewer.groups())) == (404, ["train-1"])
        assert "max_saved_rollouts_gib" in body["error"]["message"]
        assert viewer.column("ledger", "group_id") == ["train-0", "train-1"]


def test_the_list_tells_what_is_odd_about_a_group(run, viewer):
    run.train(
        [with_tools("Weather?", 1.0), with_tools("Weather?", 0.0)],
        [branching("Write", 1.0), answered("Write", "", None)],
        ("a/b", [answered("Long", "x", 0.0), answered("Long", "xyz", 1.0, {"length_penalty": -0.5})]),
        [from_endpoint("Far", "away", 1.0), from_endpoint("Far", "off", 1.0)],
    )
    fields = ("env", "prompt", "answer", "rewards", "tokens", "flags", "outcome")
    assert [tuple(map(group.get, fields)) for group in viewer.groups().values()] == [
        ("main", "Weather?", "It rains.", [1, 0], 16, [], "trained"),
        ("main", "Again.", "The end", [1, None], 7, ["branched", "unscored"], "failed"),
        ("a/b", "Long", "xyz", [0, 1], 2, ["shaped"], "trained"),
        ("main", "Far", "away", [1, 1], 3, [], "no_signal"),
    ]


@pytest.mark.parametrize(
    "estimator",
    [{}, {"use_leave_one_out_baseline": False}, {"use_leave_one_out_std": True}, {"normalize_rewards": False}],
    ids=str,
)
def test_the_terms_of_an_advantage_lead_to_the_saved_one(tmp_path, estimator):
    run = WrittenRun(tmp_path / "run", adv_estimator=estimator)
    run.train([answered("Q", "A", reward, {"effort_levels": 0.25}) for reward in (0.0, 0.5, None, 2.0, 1.0)])
    with viewing(run.path) as viewer:
        rollouts = viewer.ask("group", file=FIRST, id="train-0")["rollouts"]

    assert "baseline" not in rollouts.pop(2)
    worked_out = [(each["reward"] - each["baseline"]) / each.get("deviation", 1) for each in rollouts]
    assert worked_out == pytest.approx([each["advantage"] for each in rollouts], rel=1e-4)


@pytest.mark.parametrize(
    "change", [{"adv_estimator": {"normalize_rewards": False}}, {"advantage_clip_high": 0}], ids=str
)
def test_an_advantages_terms_follow_the_settings_that_its_step_had(run, viewer, change):
    run.train(pair("Q"))
    run.config["grpo"] |= change
    run.resume(run.checkpoint())
    assert "deviation" in viewer.ask("group", file=FIRST, id="train-0")["rollouts"][0]

    (run.path / "setups.jsonl").unlink()  # As in format version 1.
    detail = viewer.ask("group", file=FIRST, id="train-0")
    assert (detail["estimator"], "baseline" in detail["rollouts"][0]) == (None, False)


def test_a_turns_own_advantage_leaves_the_terms_in_place(run, viewer):
    run.train(pair("Q", "ok"))
    first, second = map(json.loads, (path := run.path / "rollouts" / FIRST).read_text().splitlines())
    path.write_text(f"{json.dumps(first | {'turn_advantages': [-5], 'advantage': [-5, -5]})}\n{json.dumps(second)}\n")

    assert [each["baseline"] for each in viewer.ask("group", file=FIRST, id="train-0")["rollouts"]] == [0, 1]


def test_tokens_have_their_text_and_a_character_of_several_is_whole(run, viewer):
    run.train([answered("Q", "é語🙂!<|im_end|>", 1.0), branching("Q", 0.0)])
    plain, branched = viewer.ask("group", file=FIRST, id="train-0")["rollouts"]

    [turn] = plain["turns"]
    assert turn["pieces"][:10] == [None, "é", None, None, "語", None, None, None, "🙂", "!"]
    assert "".join(filter(None, turn["pieces"])) == plain["answer"]
    assert len(turn["pieces"]) == len(turn["logprobs"])
    assert [(each["added_text"], each["dropped"]) for each in branched["turns"]] == [("Q", 0), (" Again.", 7)]


def test_tokens_keep_a_leading_space_and_survive_bytes_that_form_no_character(run, viewer):
    vocabulary = dict(zip(("▁Q", "▁a", "<0xC3>", "<0xA9>"), ids_of("Qabc"), strict=True))
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(run.path / "tokenizer.json"))
    run.train([answered("Q", "abc", 1.0), answered("Q", "ab", 0.0), answered("Q", "bcca", 0.0)])
    whole, cut, broken = (each["turns"][0] for each in viewer.ask("group", file=FIRST, id="train-0")["rollouts"])

    assert (whole["pieces"], cut["pieces"]) == ([" a", None, "é"], [" a", "\ufffd"])
    assert (len(broken["pieces"]), broken["pieces"][-1][-1]) == (4, "a")


def test_without_a_tokenizer_tokens_are_ids_until_one_appears(run, viewer):
    run.train(pair("Q", "ok"))
    saved = (path := run.path / "tokenizer.json").read_bytes()
    path.unlink()
    missing = viewer.ask("group", file=FIRST, id="train-0")
    assert missing["tokenizer_problem"] == "is missing"
    assert missing["rollouts"][0]["turns"][0]["pieces"] == [f"{each} " for each in ids_of("ok")]

    path.write_bytes(saved[:100])
    assert "cannot be read" in viewer.ask("group", file=FIRST, id="train-0")["tokenizer_problem"]
    path.write_bytes(saved)
    assert viewer.ask("group", file=FIRST, id="train-0")["rollouts"][0]["turns"][0]["pieces"] == ["o", "k"]


def test_search_finds_what_was_said_and_nothing_of_the_files_own_words(run, viewer):
    run.train(
        pair("Wo liegt KÖLN?", 'It said "no"\nand left'),
        [with_tools("Weather?", 1.0), with_tools("Weather?", 0.0, "Bergen")],
        [branching("Write", 1.0), answered("Write", "", None, error="The grader crashed")],
    )
    assert len(viewer.groups()) == 3
    wanted = {"köln": [0], '"NO"\nand': [0], "about bergen": [1], '{"city"': [1], "a draft": [2], "crashed": [2]}
    wanted |= {
        '"no" and  left': [0],
        "it … left": [0],
        "left … it": [],
        "…": [],
        "train-1": [1],
        "w": [0, 1, 2],
        "logprobs": [],
        "assistant": [],
        ".*": [],
    }
    for phrase, numbers in wanted.items():
        hits = viewer.all_of("search", "hits", phrase=phrase)
        assert [group_id for _, group_id, *_ in hits] == [f"train-{number}" for number in numbers], phrase
        assert all(" ".join(phrase.lower().split("…")[0].split()) in excerpt.lower() for _, _, excerpt, _ in hits)


def test_a_long_ledger_comes_in_pages(run, viewer):
    (run.path / "ledger.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in range(20_005)))
    first = viewer.ask("ledger")
    second = viewer.ask("ledger", generation=first["generation"], start=len(first["rows"]))

    assert (first["more"], second["more"]) == (True, False)
    assert first["rows"] + second["rows"] == [[step] for step in range(20_005)]


def test_runs_in_folders_get_distinct_names_as_they_come_and_go(tmp_path):
    for name in ("sweep/low/run", "sweep/high/run", "sweep/eval", "sweep/eval/baseline", "alone"):
        WrittenRun(tmp_path / name, with_tokenizer=False)
    (tmp_path / "sweep" / "config.yaml").write_text("policy: {}")
    with viewing(tmp_path / "sweep", tmp_path / "alone", tmp_path / "alone") as viewer:
        names = ["eval", "eval/baseline", "high/run", "low/run", "alone"]
        assert [run["name"] for run in viewer.ask("runs")] == names
        (tmp_path / "sweep" / "alone" / "logs").mkdir(parents=True)
        (tmp_path / "sweep" / "alone" / "logs" / "ramet.log").touch()

        assert [run["name"] for run in viewer.ask("runs")] == [*names, "sweep/alone"]
        assert viewer.ask("overview", "sweep/alone")["config"] == {}
        shutil.rmtree(tmp_path / "sweep" / "eval")

        assert [run["name"] for run in viewer.ask("runs")] == [*names[2:], "sweep/alone"]


def test_only_loopback_names_are_answered_and_only_about_the_runs(run, viewer):
    run.train(pair("Q"))
    for url in (viewer.url, f"{viewer.origin}/api/runs?token={viewer.token}"):
        hosts = ("localhost:9000", "127.0.0.1", "example.invalid", "localhost.example.invalid", "")
        assert [fetch(url, Host=host)[0] for host in hosts] == [200, 200, 403, 403, 403]
    assert fetch(url, {})[0] == 405
    assert viewer.get("group", file="../ledger.jsonl", id="train-0")[0] == 404
    assert (viewer.get("metrics", run="..")[0], viewer.get("metrics", start="-1")[0]) == (404, 400)

    _, html, headers = fetch(viewer.url)
    policy = re.search(r'Content-Security-Policy" content="(.*?)"', html)[1]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    assert headers["Content-Security-Policy"] == "frame-ancestors 'none'"


def test_nothing_is_answered_without_the_token_of_this_start(run, viewer):
    run.train(pair("Private"))
    with viewing(run.path) as other:
        wrong = ["", other.token, viewer.token[:-1], "%C3%A9"]
    for path in ("/?", "/api/runs?", f"/api/group?run=run&file={FIRST}&id=train-0&"):
        url = viewer.origin + path
        refused = [fetch(url), *(fetch(f"{url}token={token}") for token in wrong)]
        refused += [fetch(url, Authorization=f"Bearer {token}") for token in wrong]
        assert {status for status, _, _ in refused} == {401}
        assert "the URL that `ramet view` printed" in refused[0][1]["error"]["message"]
        assert fetch(f"{url}token={viewer.token}")[0] == fetch(url, Authorization=f"Bearer {viewer.token}")[0] == 200


def test_wrong_input_is_refused_with_its_cause(run, tmp_path):
    (tmp_path / "empty").mkdir()
    newer = WrittenRun(tmp_path / "newer", with_tokenizer=False)
    (newer.path / "config.yaml").write_text("format_version: 99")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = [
            (tmp_path / "absent", 0, None, "there is no folder"),
            (run.path / "config.yaml", 0, None, "is not a folder"),
            (tmp_path / "empty", 0, None, "is not a run folder and holds none"),
            (newer.path, 0, None, "format version 99"),
            (run.path, taken.getsockname()[1], None, "cannot listen"),
            (run.path, 8000, tmp_path / "out.html", "--port has no use"),
            (run.path, 0, run.path / "metrics.jsonl", "lies in a run folder"),
            (run.path, 0, tmp_path / "absent" / "out.html", "there is no folder"),
            (run.path, 0, tmp_path / "empty", "is a folder"),
        ]
        for path, port, output, cause in cases:
            with pytest.raises(ConfigError, match=cause):
                view([path], port, output)


def test_an_export_holds_the_servers_answers_and_no_text_of_the_run_as_html(run, viewer, tmp_path, capsys):
    run.train(pair(HOSTILE, HOSTILE))
    before = {path: path.stat().st_mtime_ns for path in (run.path, *run.path.rglob("*"))}
    view([run.path], 0, tmp_path / "run.html")
    html = (tmp_path / "run.html").read_bytes()

    assert b"window.ran" not in html and b"connect-src" not in html
    [held] = snapshot_in(html)["runs"]
    assert held["details"] == [[FIRST, "train-0", viewer.ask("group", file=FIRST, id="train-0")]]
    assert "with 2 of 2 rollouts" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in (run.path, *run.path.rglob("*"))} == before


def test_an_export_that_is_too_large_keeps_some_of_every_step(run):
    for _ in range(3):
        run.train(*(pair("Q") for _ in range(4)))
    result = export(Runs([run.path]), budget=12_000)
    [held] = snapshot_in(result.html)["runs"]

    assert 0 < result.held == 2 * len(held["details"]) < result.total == 24
    assert (len({file for file, _, _ in held["details"]}), len(held["groups"]["groups"])) == (3, 12)


def test_the_command_prints_its_url_and_loads_no_model_library(run):
    run.train(pair("Q"))
    code = "import sys; sys.modules.update(torch=None, transformers=None); from ramet.commands.app import main; main()"
    with subprocess.Popen([sys.executable, "-c", code, "view", run.path], stdout=subprocess.PIPE, text=True) as process:
        try:
            printed = Viewer(process.stdout.readline().split()[-1])
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[0-9a-f]{48}", printed.url)
            assert printed.ask("group", file=FIRST, id="train-0")["tokenizer_problem"] is None
        finally:
            process.terminate()


def test_the_page_holds_every_static_file_and_none_of_them_parses_html(viewer):
    html = fetch(viewer.url)[1]
    static = Path(sys.modules[Runs.__module__].__file__).with_name("static")

    assert [path.name for path in static.glob("*s") if path.read_text(encoding="utf-8") not in html] == []
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser", html)
