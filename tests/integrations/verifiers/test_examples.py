"""The examples on both releases of `verifiers`: known answers, training, and the library's own rewards."""

import json
import re
from pathlib import Path

import pytest

from ramet.config.load import read_config
from support import vf
from support.counting import teach
from support.endpoint import ScriptedEndpoint, last_text
from support.models import TOOL_TEMPLATE, tiny_tokenizer
from support.project import Project
from support.rollouts import tool_call

EXAMPLES = Path(__file__).parents[3] / "examples" / "verifiers"
ONE_ROW = {"num_train": 1, "num_eval": 1}
# For each: its config, and the replies of a good and of a bad rollout on its first training row, with their rewards.
KNOWN = {
    "classic": {
        "reverse_text": (ONE_ROW, (["Island bread"], 1), (["I cannot"], 0)),
        "alphabet_sort": (ONE_ROW | {"turns": 2}, (["mole, newt", "bee, ibis, mole, newt"], 1), (["no", "no"], 0)),
        "tool_selection": (ONE_ROW, ([tool_call("lamp") + tool_call("bell")], 1), ([tool_call("bell")], 0.5)),
        "maths_tools": (
            ONE_ROW,
            ([tool_call("calculate", expression="60*64+16"), "It is 3,856."], 1),
            ([tool_call("calculate", expression="2**9"), "512"], 0),
        ),
    },
    "v1": {
        "v1_spelling": ({}, (["Reward"], 1), (["no"], 0)),
        "v1_guessing": ({"guesses": 2}, (["4", "6"], 0.5), (["9", "hm"], 0)),
        "v1_warehouse": ({}, ([tool_call("stock", item="bolts"), "389"], 1), (["Plenty"], 0)),
    },
}


@pytest.mark.parametrize("folder", sorted(path.parent.name for path in EXAMPLES.glob("*/config.yaml")))
def test_each_example_has_a_sound_config_that_installs_it(folder):
    config, problems = read_config(EXAMPLES / folder / "config.yaml", (), "train")
    assert not problems
    for settings in config.env.vf.values():
        assert all(Path(package, "pyproject.toml").is_file() for package in settings.packages)
        assert Path(settings.packages[0], f"{settings.environment_name}.py").is_file()


def as_message(text):
    calls = [json.loads(call) for call in re.findall("<tool_call>(.*?)</tool_call>", text)]
    functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in calls]
    wired = [{"id": f"c{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return (
        {"role": "assistant", "content": "", "tool_calls": wired} if calls else {"role": "assistant", "content": text}
    )


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("classic", marks=vf.needs("classic")),
        pytest.param("v1", marks=[*vf.needs("v1"), pytest.mark.thorough]),
    ],
)
def known(request, tmp_path_factory, model_dir):
    """Each example's good and bad rollout, and the requests that they were."""
    api, project = request.param, Project(tmp_path_factory.mktemp("known"), model_dir)
    entries = {name: vf.entry(api, name, config, max_train_rows=1) for name, (config, *_) in KNOWN[api].items()}
    sources = [{"vf": name, "split": "train"} for name in entries]
    project.configure(env={"vf": entries}, data={"train": sources, "validation": sources})
    waiting = [[good[0], bad[0]] for _, good, bad in KNOWN[api].values()]
    playing, transcripts = [], []

    def script(request):
        if not vf.turn_of(request):
            playing[:] = list(next(each for each in waiting if each).pop(0))
            transcripts.append((request, list(playing)))
        return as_message(playing.pop(0))

    with ScriptedEndpoint() as endpoint:
        project.ask(endpoint, max_connections=1)
        endpoint.script = script
        twice = {"validation": [source for source in sources for _ in "gb"]}
        lines = project.evaluate(f"data={json.dumps(twice)}", "eval={concurrency: 1, num_repeats: 1}").rollouts(
            "validation"
        )
    return api, entries, lines, transcripts


def test_known_answers_get_their_rewards_as_in_the_librarys_own_evaluation(known, tmp_path):
    api, entries, lines, _ = known
    expected = [(name, reward) for name, (_, *rollouts) in KNOWN[api].items() for _, reward in rollouts]
    assert [(line["env"], line["reward"]) for line in lines] == expected
    for line, (reward, metrics) in zip(lines, vf.own_evaluation(api, entries, lines, tmp_path), strict=True):
        assert line["reward"] == reward and metrics.items() <= line["metrics"].items()


@pytest.mark.thorough
def test_a_real_model_trains_on_exact_tokens_and_the_librarys_rewards(known, project):
    """The model has learned each good and bad rollout, and so gives both."""
    api, entries, lines, transcripts = known
    tokenizer, texts = tiny_tokenizer(TOOL_TEMPLATE), []
    for line, (request, replies) in zip(lines, transcripts, strict=True):
        said = iter(replies)
        messages = [
            {"role": "assistant", "content": next(said)} if m["role"] == "assistant" else m for m in line["messages"]
        ]
        texts.append(tokenizer.apply_chat_template(messages, tools=request.get("tools"), tokenize=False))
    sources = [{"vf": name, "split": "train"} for name in entries]
    project.configure(
        policy={
            "model_name": str(teach(project.path / "taught", texts, steps=300)),
            "device": "cpu",
            "generation": {"max_new_tokens": 150, "top_p": 0.9},
        },
        env={"vf": entries},
        data={"train": sources, "validation": sources},
        grpo={"num_prompts_per_step": len(entries), "num_generations_per_prompt": 6, "max_num_steps": 2},
    )
    run = project.train("grpo={max_num_epochs: null, val_at_end: true, val_num_generations_per_prompt: 2}")

    assert max(run.column("token_mult_prob_error")) < 1.001 and run.column("branches_per_sample") == [0, 0]
    assert {line["env"] for line in run.rollouts() if line["advantage"]} == set(entries)
    assert all(f"env/{name}/reward" in run.metrics("validation")[0] for name in entries)
    assert "kept a batch waiting" not in run.log() and len(run.accounted()) == 2 * len(entries)
    played = run.rollouts() + run.rollouts("validation")
    assert sum(len(line["turns"]) > 1 and line["reward"] > 0 for line in played) >= 2
    theirs = vf.own_evaluation(api, entries, played, project.path)
    assert [line["reward"] for line in played] == [reward for reward, _ in theirs]


def judges_cheer(request):
    if "<poem_a>" in last_text(request):
        return "A" if "sun" in last_text(request).partition("</poem_a>")[0] else "So it is B"
    return None


@pytest.mark.slow
@pytest.mark.peer(vf.VARIABLES["classic"])
@pytest.mark.parametrize("name", ["pairwise_judge", "policy_judge"])
def test_the_judges_prefer_the_good_poem_and_their_calls_are_not_recorded(project, endpoint, name):
    poems = iter(["The sun is up", "All is grey"] * 2)
    endpoint.script = lambda request: judges_cheer(request) or next(poems)
    config = {"base_url": endpoint.url, "model": "judge"} if name == "pairwise_judge" else None
    project.ask(endpoint)
    project.configure(env={"vf": vf.entry("classic", name, config)}, data={})
    lines = project.evaluate("eval={limit: 1, num_repeats: 2}").rollouts("validation")
    assert {(line["answer"], line["reward"], len(line["turns"])) for line in lines} == {
        ("The sun is up", 1, 1),
        ("All is grey", 0, 1),
    }
    judge = "judge" if config else "scripted"
    assert [request["model"] for request in endpoint.requests] == ["scripted", "scripted", judge, judge]


@pytest.mark.slow
@pytest.mark.peer(vf.VARIABLES["classic"])
def test_the_members_of_a_group_keep_their_tools_rubrics_and_metrics(project, endpoint):
    def script(request):
        words = re.findall(r"\w+", last_text(request).partition(":")[2])
        if "reverse" in last_text(request):
            return " ".join(reversed(words))
        return as_message(tool_call(words[0])) if request.get("tools") else "No"

    endpoint.script = script
    project.ask(endpoint)
    entries = {"mixed_group": vf.entry("classic", "mixed_group", {"num_train": 1, "num_eval": 2})}
    project.configure(env={"vf": entries["mixed_group"]}, data={})
    run = project.evaluate()
    (metrics,), lines = run.metrics("validation"), run.rollouts("validation")
    rewards = {name: metrics[f"env/mixed_group/{name}/reward"] for name in ("reverse", "sort", "tools")}
    assert rewards["reverse"] == 1 and rewards["sort"] == 0 and 0 < rewards["tools"] < 1
    assert metrics["env/mixed_group/sort/metric/num_turns"] == 3
    assert all(bool(request.get("tools")) == ("tools" in last_text(request)) for request in endpoint.requests)
    theirs = vf.own_evaluation("classic", entries, lines, project.path)
    assert [line["reward"] for line in lines] == [reward for reward, _ in theirs]


@pytest.mark.slow
@pytest.mark.peer(vf.VARIABLES["v1"])
def test_finalize_compares_the_traces_that_are_one_groups_rollouts(project, endpoint):
    replies = iter(["Tea is hot", "Tea!", "Hm", "I do like tea"])
    endpoint.script = lambda _: next(replies)
    project.ask(endpoint)
    project.configure(env={"vf": vf.entry("v1", "v1_contest", rollouts_per_episode=4)}, data={})
    lines = project.evaluate("eval={limit: 1, num_repeats: 4}").rollouts("validation")
    assert {line["answer"]: line["reward"] for line in lines} == {
        "Tea is hot": 0,
        "Tea!": 1,
        "Hm": 0,
        "I do like tea": 0,
    }
