"""Every example in the manual, found in its pages. CONTRIBUTING.md says how a page marks one."""

import json
import re
import runpy
import shlex
from pathlib import Path
from urllib.parse import unquote

import pytest
import typer
import yaml
from docs.markdown_pages import PAGES, ROOT, Page, blocks

import ramet
from ramet.commands.app import app
from ramet.config.load import RECIPES, read_config
from ramet.integrations.shards.plan import plan
from ramet.runtime.yaml_files import merge, read_mapping
from support.project import Run, read_lines

COMMANDS = typer.main.get_command(app).commands
FOREIGN = re.compile(r"#.*(NeMo RL|NeMo Gym|Kubernetes)")
CONFIGS = [block for block in blocks("yaml") if not FOREIGN.match(block.text)]
BASE = {"policy": {"model_name": "some-model"}, "data": {"train": "rows.jsonl", "validation": "rows.jsonl"}}
ENVIRONMENT = {"env": {"quiz": {"type": "mcqa"}}}
SHORT_RUN = [
    "run_dir=run",
    "policy={device: cpu, generation: {max_new_tokens: 2}}",
    "grpo={max_num_steps: 1, num_prompts_per_step: 2, num_generations_per_prompt: 2, max_val_samples: 1}",
]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Makes the working directory hold the files that a page shows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)

    def write_files(page):
        for name, text in PAGES[page].files().items():
            write(tmp_path / name, text)

    return write_files


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def shell_lines(page):
    text = "\n".join(block.text for block in page.blocks("sh", "bash", "console"))
    return [line.removeprefix("$ ") for line in text.replace("\\\n", " ").splitlines()]


def ramet_commands(lines):
    """The words after each `ramet`, up to a pipe, a redirection or the next command."""
    for line in lines:
        if found := re.search(r"(?:^|&& |-m |bin/|^(?:[A-Z_]+=\S* +)+)ramet (.*)", line):
            words = shlex.split(found[1], comments=True)
            yield words[: next((n for n, word in enumerate(words) if word[0] in "|&>;"), len(words))]


def config_problems(values, overrides=(), mode="train"):
    """Files that an example only names are made, empty, since the schema looks for them."""
    config, problems = read_config(values, overrides, mode)
    missing = [Path(path) for problem in problems for path in re.findall(r"there is no file (.*)", problem)]
    missing += [Path(*parts) for problem in problems for parts in re.findall(r": (.*) has no (bin/\w+)", problem)]
    if [write(path) for path in missing if path.is_relative_to(Path.cwd()) and not path.exists()]:
        return config_problems(values, overrides, mode)
    if config and (gym := config.env.nemo_gym):
        plan({**gym.model_extra, "config_paths": gym.config_paths})
    return problems


@pytest.mark.parametrize("block", CONFIGS, ids=str)
def test_a_config_or_a_part_of_one_fits_the_schema(block, enter, monkeypatch):
    enter(block.page)
    for variable in re.findall(r"oc\.env:(\w+)", block.text):
        monkeypatch.setenv(variable, "something")
    values = read_mapping(write(Path("example.yaml"), block.text))
    parents = values.get("defaults", [])
    for parent in map(Path, [parents] if isinstance(parents, str) else parents):
        parent.touch()
    values = merge(BASE if "env" in values else BASE | ENVIRONMENT, values)
    on_endpoint = values["policy"].get("generation", {}).get("backend") == "openai"
    assert config_problems(values, mode="eval" if on_endpoint else "train") == []


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_runs_and_uses_only_public_names(block, enter, roomy_model_dir):
    enter(block.page)
    text = re.sub(r"HuggingFaceTB/[\w.-]+", str(roomy_model_dir), block.text)
    runpy.run_path(str(write(Path(block.name or "example.py"), text)), run_name="__main__")
    assert set(re.findall(r"\bramet\.(\w+)", block.text)) <= set(ramet.__all__)


@pytest.mark.parametrize("block", blocks("json"), ids=str)
def test_json_is_one_value_or_one_on_each_line(block):
    texts = block.text.splitlines() if block.text.splitlines()[0].endswith("}") else [block.text]
    assert all(isinstance(json.loads(text), dict | list) for text in texts)


@pytest.mark.parametrize("page", PAGES.values(), ids=str)
def test_commands_have_real_names_options_and_keys(page, enter):
    enter(page.path)
    whole = list(ramet_commands(shell_lines(page)))
    for name, *arguments in whole:
        COMMANDS[name].make_context(name, list(arguments))
    for name, *arguments in [*whole, *ramet_commands(page.code_spans())]:
        if name == "--help":
            continue
        options = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        assert {word.partition("=")[0] for word in arguments if word.startswith("-")} <= {*options, "--help"}
        if COMMANDS[name].params[0].name == "config" and arguments:
            check_config_arguments(arguments)


def check_config_arguments(arguments):
    if re.fullmatch(r"[a-z][\w-]*", arguments[0]):
        assert (RECIPES / arguments[0]).is_dir()
    overrides = [word.replace("=...", "=") for word in arguments if re.match(r"(?!key=)[\w.]+=", word)]
    problems = config_problems(BASE | ENVIRONMENT, overrides) if overrides else []
    # Whether a setting suits the others depends on a config that the command only names.
    assert [problem for problem in problems if re.search(r": (unknown key|should|cannot read)", problem)] == []


@pytest.mark.parametrize("page", PAGES.values(), ids=str)
def test_links_lead_somewhere(page):
    def resolves(link):
        name, _, anchor = unquote(link).partition("#")
        path = (page.path.parent / name).resolve() if name else page.path
        return path.exists() and (not anchor or anchor in (PAGES.get(path) or Page(path)).anchors())

    assert [link for link in page.links() if not resolves(link)] == []


def is_whole(block):
    """Whether the page shows the config as a file, and shows its rows or a script that makes them."""
    if not block.name:
        return False
    files, values = PAGES[block.page].files(), yaml.safe_load(block.text)
    if parents := values.get("defaults"):
        return all(parent in files for parent in parents)
    rows = values.get("data", {}).get("train")
    scripts = [text for name, text in files.items() if name.endswith(".py")]
    return isinstance(rows, str) and (rows in files or any(rows in text for text in scripts))


WHOLE_CONFIGS = list(filter(is_whole, CONFIGS))


def run_scripts(page):
    for line in shell_lines(PAGES[page]):
        if found := re.fullmatch(r"python (\S+\.py)", line):
            runpy.run_path(found[1], run_name="__main__")


def test_each_guide_has_a_whole_example():
    guides = {"README.md", "first-environment.md", "environments.md", "judges.md", "shaping.md"}
    assert guides <= {block.page.name for block in WHOLE_CONFIGS}


@pytest.mark.parametrize("block", WHOLE_CONFIGS, ids=str)
@pytest.mark.slow
def test_a_whole_example_trains(block, enter, roomy_model_dir):
    enter(block.page)
    run_scripts(block.page)
    for path in Path().glob("*.yaml"):
        write(path, re.sub(r"HuggingFaceTB/[\w.-]+", str(roomy_model_dir), path.read_text(encoding="utf-8")))
    run = Run(ramet.train(block.name, SHORT_RUN, quiet=True).run_dir)
    assert run.column("num_unscored_rollouts") == [0]
    assert len(run.accounted()) == 2 and set(run.outcomes()) <= {"trained", "no_signal"}


def call(name, **arguments):
    request = {"type": "function_call", "call_id": "1", "name": name, "arguments": json.dumps(arguments)}
    return [request, {"type": "function_call_output", "call_id": "1", "output": ""}]


PRODUCT = {"prompt": "What is 3 times 4?", "product": 12}
ORDER = {"prompt": "Buy me some tea.", "wanted": ["tea"]}
CAPITAL = {"prompt": "Name the capital of Peru. {effort: low}", "city": "Lima"}


@pytest.mark.parametrize(
    ("page", "config", "row", "calls", "answer", "tokens", "reward"),
    [
        ("first-environment", "config", PRODUCT, call("multiply", a=3, b=4), "It is 12.", 8, 1.0),
        ("first-environment", "config", PRODUCT, call("multiply", a=3, b=4), "11 or 12.", 8, 0.3),
        ("first-environment", "config", PRODUCT, call("multiply", a=3, b=5), "It is 15.", 8, 0.0),
        ("environments", "shop", ORDER, call("buy", item="tea"), "Done.", 8, 1.0),
        ("environments", "shop", ORDER, call("buy", item="milk"), "Done.", 8, 0.0),
        ("shaping", "shaped", CAPITAL, [], "Lima.", 8, 1.375),
        ("shaping", "shaped", CAPITAL, [], "Lima.", 32, 1.0),
        ("shaping", "shaped", CAPITAL, [], "Lima.", 56, 0.125),
    ],
)
def test_replies_that_a_random_model_never_gives_earn_what_the_page_says(
    enter, page, config, row, calls, answer, tokens, reward
):
    enter(ROOT / "docs" / f"{page}.md")
    run_scripts(ROOT / "docs" / f"{page}.md")
    response = {"output": [*calls, {"role": "assistant", "content": answer}], "usage": {"output_tokens": tokens}}
    rollouts = write(Path("rollouts.jsonl"), json.dumps(row | {"response": response}))
    ramet.rescore(f"{config}.yaml", rollouts=rollouts, output="scored.jsonl", quiet=True)
    assert [line["reward"] for line in read_lines("scored.jsonl")] == [pytest.approx(reward)]
