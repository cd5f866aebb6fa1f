"""A secret in a config, a row or an error reaches no output, and no prompt."""

import base64
import gzip
import re
import sys
from contextlib import suppress
from random import Random

import pytest
import yaml
from typer.testing import CliRunner

import ramet
from ramet import ConfigError, RunError
from ramet.commands.app import app
from ramet.redaction import MASK, hiding, masked, masked_error, masked_json
from ramet.report.text import one_line
from ramet.runtime.encoding import dumps, loads
from support.engines import script_replies
from support.models import TOOL_TEMPLATE, tiny_module, tiny_tokenizer
from support.project import read_lines

PLACES = """key auth cookie header variable unnamed default flag joined assigned query password number issued row_key
row_header row_url in_code environment judge listed numbered any_key within"""
SECRETS = {place: f"Zq{number}x{place.replace('_', '')}9Wv" for number, place in enumerate(PLACES.split())}
SECRETS |= {"number": "86753091234", "issued": "sk-Zq77issuedByAProvider9Wv"}

ENVIRONMENT = f'''
import os, urllib.error, ramet

class Custom(ramet.Environment):
    def __init__(self, **settings):
        self.settings = settings
        self.tools = [self.look_up, self.show]

    def look_up(self, episode) -> str:
        """Fails as `raise_for_status` does."""
        url = "http://localhost/?q=1&api_key=" + "{SECRETS["in_code"][:5]}" + "{SECRETS["in_code"][5:]}"
        raise ValueError(f"404 for {{url}} with {{episode.row['service']}} {{self.settings['api_key']}}")

    def show(self) -> str:
        """Tells all that it knows."""
        return f"{{self.settings}} {{os.environ['GRADER_TOKEN']}}"

    def score(self, episode):
        if episode.row["id"] == 1:
            raise RuntimeError(f"{{self.settings}} {{episode.row}}")
        return ramet.Score(episode.index, details={{"request": self.settings, "row": episode.row}})
'''
AGENT = "import sys\nprint(sys.argv)\nsys.exit(f'failed with {sys.argv}')\n"
CALLS = "".join(f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in ("look_up", "show"))


def readable(path):
    """With what an export has packed."""
    text = path.read_bytes().decode(errors="replace")
    if path.suffix == ".html":
        text += gzip.decompress(base64.b64decode(max(re.findall(r"[\w+/=]+", text), key=len))).decode()
    return text


def test_no_output_and_no_prompt_has_a_secret(project, monkeypatch, caplog):
    s = SECRETS
    variables = {"MY_VARIABLE": "variable", "WHATEVER": "unnamed", "GRADER_TOKEN": "environment", "PART": "within"}
    for name, place in variables.items():
        monkeypatch.setenv(name, s[place])
    arguments = {
        "api_key": s["key"],
        "auth": ["me", s["auth"]],
        "headers": {"Cookie": f"theme=dark; session={s['cookie']}", "X-Custom": f"Bearer {s['header']}"},
        "access_token": "${oc.env:MY_VARIABLE}",
        "extra": "${oc.env:WHATEVER}",
        "client_secret": f"${{oc.env:NOT_SET,{s['default']}}}",
        "url": f"https://me:{s['password']}@localhost/v1?alt=json&key={s['query']}",
        "password": s["number"],
        "provider": s["issued"],
        "api_keys": [s["listed"]],
        "token_2": s["numbered"],
        "serper_key": s["any_key"],
        "hook": "http://localhost/hooks/${oc.env:PART}",
    }
    agent = ["env", f"SERVICE_TOKEN={s['assigned']}", sys.executable, "agent.py", "--api-key", s["flag"]]
    project.write("custom.py", ENVIRONMENT)
    project.write("agent.py", AGENT)
    project.configure(
        env={
            "main": {"type": "custom.py:Custom", "args": arguments, "on_error": "unscored"},
            "program": {"agent": [*agent, f"--token={s['joined']}"], "reward": "rewards.py:noise"},
        },
        data={"train": "train.jsonl", "shuffle": False},
        logger={"tensorboard_enabled": True},
    )
    service = {"api_key": s["row_key"], "Authorization": f"Bearer {s['row_header']}"}
    service["url"] = f"https://localhost/?token={s['row_url']}"
    routes = ["main", "main", "program"]
    rows = [{"prompt": "Go", "id": n, "task_source": name, "service": service} for n, name in enumerate(routes)]
    project.write_rows("train.jsonl", rows)
    project.write("long.yaml", yaml.safe_dump({"defaults": ["config.yaml"], "grpo": {"num_generations_per_prompt": 2}}))
    prompts = []
    script_replies(monkeypatch, [CALLS], lambda prompt: prompts.append(prompt) or "Done")
    model = long_model(project)
    common = "long.yaml", f"policy.model_name={model}", "policy.generation.max_new_tokens=200"
    inputs = set(project.path.rglob("*"))

    said = ""
    for command in (
        ("train", *common),
        ("eval", *common, "run_dir=eval", "eval.gym_output=gym.jsonl"),
        ("rescore", *common, "--rollouts", "run/rollouts/train_000001.jsonl", "--output", "again.jsonl"),
        ("view", "run", "eval", "--export", "shared.html"),
        ("export", "run", "--output", "exported"),
    ):
        result = CliRunner().invoke(app, list(command))
        assert result.exit_code == 0, result.output
        said += result.output
    wrong = f"judges.panel={{model: m, base_url: 'http://localhost/?key={s['judge']}'}}", f"seed={s['key']}"
    said += CliRunner().invoke(app, ["check", *common, *wrong]).output

    written = [path for path in project.path.rglob("*") if path.is_file() and path not in inputs]
    outputs = {path: readable(path) for path in written if path.suffix != ".pyc"}
    outputs |= {"the terminal": said, "the logger": caplog.text, "the prompts": "".join(prompts)}
    assert [(place, str(where)) for place in s for where, text in outputs.items() if s[place] in text] == []
    for where in ("the prompts", "the terminal", project.path / "shared.html", project.run.path / "ledger.jsonl"):
        assert MASK in outputs[where]
    assert "404 for http://localhost/?q=1&api_key=<secret>" in prompts[0] and "theme=dark" not in said
    assert [line["reward"] for line in read_lines("again.jsonl")[:2]] == [0, 1]


def long_model(project):
    folder = project.path / "long"
    tiny_module(max_position_embeddings=4096).save_pretrained(folder)
    tiny_tokenizer(TOOL_TEMPLATE).save_pretrained(folder)
    return folder


def test_the_saved_config_refers_to_variables_and_runs_again(project, monkeypatch, model_dir):
    for name, value in {"KEY": "hunter2-Hunter3", "MODEL": str(model_dir), "RATE": "0.002", "MODE": "a"}.items():
        monkeypatch.setenv(name, value)
    project.use("def custom(answer, row, key, headers, mode, other):\n    return len(key + headers['X']) + len(answer)")
    arguments = {
        "key": "${oc.env:KEY}",
        "headers": {"X": "Bearer ${oc.env:KEY}"},
        "mode": "${oc.env:MODE}",
        "other": "a",
    }
    project.configure(env={"main": {"reward": "custom.py:custom", "args": arguments}})
    run = project.train("policy.model_name=${oc.env:MODEL}", "policy.optimizer.lr=${oc.decode:${oc.env:RATE}}")

    saved = yaml.safe_load((run.path / "config.yaml").read_text())
    assert saved["env"]["main"]["args"] == arguments and saved["policy"]["model_name"] == "${oc.env:MODEL}"
    assert read_lines(run.path / "setups.jsonl")[0]["config"]["policy"]["optimizer"]["lr"] == 0.002
    ramet.train(run.path / "config.yaml", ["grpo.max_num_steps=3"], quiet=True)
    assert run.column("lr") == [0.002] * 3 and min(run.column("reward")) >= 15 + 22
    monkeypatch.delenv("MODEL")
    assert ramet.export(run.path, "model") == 3
    with pytest.raises(ConfigError, match="'MODEL' not found"):
        ramet.train(run.path / "config.yaml", quiet=True)


def test_what_only_looks_like_a_secret_stays(project, monkeypatch):
    monkeypatch.setenv("DATABASE_PASSWORD", "postgres")
    arguments = {"eos_token": "<|im_end|>", "cost_per_token": 0.5, "hint_prompt": "Run it with --token abc12345"}
    project.use("def custom(answer, row, **_):\n    return len(set(answer))")
    project.configure(env={"auth": {"reward": "custom.py:custom", "args": arguments}})
    row = {"prompt": "In postgres, guess <|im_end|> abc12345", "secret": "pineapple"}
    project.write_rows("train.jsonl", [row] * 3)
    run = project.train()
    assert yaml.safe_load((run.path / "config.yaml").read_text())["env"]["auth"]["args"] == arguments
    assert all(line["row"] == row and line["messages"][0]["content"] == row["prompt"] for line in run.rollouts())


def test_names_from_variables_folders_and_columns_are_no_secrets(project, endpoint, monkeypatch):
    variables = {"A": "basic_arithmetic", "B": "bfloat16", "C": "Qwen/Qwen3-0.6B", "D": "expectedAnswer"}
    for name, value in (variables | {"DATABASE_PASSWORD": "1234567"}).items():
        monkeypatch.setenv(name, value)
    project.ask(endpoint)
    project.write("hf_Qwen3_8B_Instruct/mine.py", "def reward(answer, row, **_):\n    return 1")
    arguments = {f"{name}_key": f"${{oc.env:{name}}}" for name in variables}
    project.configure(
        env={"main": {"reward": "hf_Qwen3_8B_Instruct/mine.py:reward", "args": arguments}},
        data={"train": {"path": "train.jsonl", "columns": {"secret": "word_to_guess"}}},
    )
    prompt = f"{' '.join(variables.values())}: is 0.1234567 or 123456789 the word_to_guess?"
    project.write_rows("train.jsonl", [{"prompt": prompt, "word_to_guess": "pear"}])
    run = project.evaluate()
    assert endpoint.requests[0]["messages"][0]["content"] == prompt
    assert [name for name in ("config.yaml", "setups.jsonl") if MASK in (run.path / name).read_text()] == []


@pytest.mark.parametrize("kind", ["pairwise", "genrm_compare"])
def test_a_judge_is_shown_no_secret(project, endpoint, kind):
    secret = SECRETS["judge"]
    project.ask(endpoint)
    judge = {"type": kind, "model": "m", "base_url": endpoint.url, "max_retries": 0}
    project.configure(judges={"panel": judge | {"api_key": secret}})
    project.write_rows("train.jsonl", [dict.fromkeys(("prompt", "principle", "reference_answer"), f"Use {secret}")])
    with suppress(RunError):  # It gives no verdict.
        project.evaluate()
    shown = str([request["messages"] for request in endpoint.requests if request["model"] == "m"])
    assert MASK in shown and secret not in shown


def test_a_secret_is_masked_before_its_line_is_cut_short():
    with hiding([SECRETS["key"]]):
        assert one_line(f"{SECRETS['key']} and more", 11) == f"{MASK}..."


def test_the_export_of_an_earlier_releases_folder_is_masked(project):
    run, secret = project.train(), "Zq1leftByARelease"
    (run.path / "setups.jsonl").unlink()
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config["env"]["main"]["args"] = {"Cookie": secret}
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    reason = f"{secret} at http://localhost/?key=Zq2inAnOldError"
    project.write_rows("run/ledger.jsonl", [line | {"reason": reason} for line in run.ledger()])
    assert CliRunner().invoke(app, ["view", "run", "--export", "shared.html"]).exit_code == 0
    shared = readable(project.path / "shared.html")
    assert f"{MASK} at http://localhost/?key={MASK}" in shared and secret not in shared


@pytest.mark.parametrize("seed", range(40))
def test_any_secret_is_masked_in_any_json_which_stays_json(seed):
    random = Random(seed)
    secret = "".join(random.choices('aZ019"\\/é \n{,', k=8)) + "7x"
    value = {f"k{secret}": [f"a{secret}b", {"n": 12345678.5}], "other": "".join(random.choices('ab"\\', k=9))}
    with hiding([secret, "12345678"]):
        found = loads(masked_json(dumps(value), loads, dumps))
        assert found == masked(value) == {f"k{MASK}": [f"a{MASK}b", {"n": 12345678.5}], "other": value["other"]}
        assert masked_error(repr(secret))[1:-1] == MASK
    assert masked(value) is value


def test_a_variable_that_reads_like_words_is_not_recorded_and_its_change_is_noticed(project, monkeypatch):
    monkeypatch.setenv("SETTING", "correct-horse-battery")
    project.use("def custom(answer, row, extra):\n    return len(extra)")
    from_variable = "env.main.args.extra=${oc.env:SETTING}"
    run = project.evaluate(from_variable)
    assert run.column("reward", "validation") == [21]
    assert not [path for path in run.path.rglob("*") if path.is_file() and "horse" in readable(path)]
    monkeypatch.setenv("SETTING", "another-horse-battery")
    with pytest.raises(ConfigError, match=r"env\.main\.args\.extra changed"):
        project.evaluate(from_variable, "run_dir=later", "eval.baseline=run")


def test_an_assistants_message_that_the_model_did_not_write_is_masked(project, endpoint, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", secret := "Zq1inAHistory9Wv")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": secret}]
    project.write_rows("train.jsonl", [{"messages": [*messages, messages[0]]}])
    project.ask(endpoint)
    project.evaluate()
    assert endpoint.requests[0]["messages"][1]["content"] == MASK
