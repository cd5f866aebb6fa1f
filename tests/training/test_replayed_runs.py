"""Whole runs of a mixture of experts, whose samplers route otherwise than the learner would."""

import pickle

import numpy as np
import pytest

from ramet import ConfigError, RunError
from ramet.learner.local import LocalLearner
from support import vllm
from support.models import tiny_tokenizer
from support.routing import inputs_of, routes_of, stock_routes, tiny_mixture

pytestmark = pytest.mark.slow

ON, OFF = "policy.router_replay.enabled=true", "policy.router_replay.enabled=false"
ONE_STEP = "grpo.max_num_steps=1"
THREE_TURNS = """
    import ramet

    class custom(ramet.Environment):
        async def play(self, episode):
            for _ in range(3):
                await episode.generate()
                episode.messages.append({"role": "user", "content": "More"})

        def score(self, episode):
            return sum(episode.answer.encode()) % 97 / 97
"""


@pytest.fixture
def mixture(project):
    folder = project.path / "mixture"
    tiny_mixture().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    project.model_dir = folder
    project.configure(policy={"model_name": str(folder), "device": "cpu", "generation": {"max_new_tokens": 4}})
    project.score_in_process()
    return folder


def test_it_is_the_default_and_a_rollout_holds_each_route_once(project, mixture, monkeypatch):
    train, samples = LocalLearner.train, []

    async def watched(learner, given, step):
        samples.extend(given)
        return await train(learner, given, step)

    monkeypatch.setattr(LocalLearner, "train", watched)
    project.use(THREE_TURNS, kind="type")
    run, module = project.train(ONE_STEP), tiny_mixture()
    turns = [turn for sample in samples for turn in sample.turns]
    nodes = {inputs_of(turn)[: depth + 1] for turn in turns for depth in range(len(inputs_of(turn)))}
    assert len(turns) == 36 and run.column("num_replayed_tokens") == [len(nodes)]
    assert run.column("num_route_conflicts") == [0] and "routes" not in run.rollouts()[0]["turns"][0]
    assert all(np.array_equal(np.sort(routes_of(turn)), stock_routes(module, turn)) for turn in turns[:6])
    sent = pickle.loads(pickle.dumps(samples))
    held = {id(span.experts): len(span.experts) for each in sent for turn in each.turns for span in turn.routes}
    assert sum(held.values()) == len(nodes)


def test_an_engine_with_its_own_weights_gives_routes_to_an_asynchronous_run(project, mixture):
    run = project.train("grpo={max_trajectory_age_steps: 1, max_num_steps: 3}")
    assert min(run.column("num_replayed_tokens")) > 0 and max(run.column("max_trajectory_age")) == 1


def test_it_can_be_switched_off_and_has_no_use_in_sft(project, mixture):
    assert "num_replayed_tokens" not in project.train(ONE_STEP, OFF).metrics()[0]
    project.configure(env={"main": {"type": "sft"}})
    with pytest.raises(ConfigError, match=r"policy\.router_replay\.enabled: has no effect on SFT"):
        project.train(ON)


def test_the_learner_follows_vllm_through_experts_that_it_would_not_choose(project, mixture):
    project.use(THREE_TURNS, kind="type")
    with vllm.StandIn(mixture) as server:
        server.returns_routes = True
        attached = f"policy.generation={{backend: vllm_http, vllm_cfg: {{urls: ['{server.url}']}}}}"
        run = project.train(attached, ON, "grpo.num_prompts_per_step=1", "policy.optimizer.lr=0.01")
    assert max(run.column("token_mult_prob_error")) < 1.001 and min(run.column("grad_norm")) > 0
    # It is asked for no route twice in a rollout.
    ends = [[len(inputs) for inputs in prompts(line)] for line in run.rollouts()]
    assert sorted(server.route_starts) == sorted(start for each in ends for start in [0, *each[:-1]])


def prompts(line):
    ids = []
    for turn in line["turns"]:
        ids = ids[: turn["kept"]] + turn["prompt_ids"] + turn["token_ids"]
        yield ids[:-1]


def test_with_vllm_it_must_be_asked_for_and_then_needs_a_server_that_gives_routes(project, mixture):
    with vllm.StandIn(mixture) as server:
        attached = f"policy.generation={{backend: vllm_http, vllm_cfg: {{urls: ['{server.url}']}}}}"
        run = project.train(attached, ONE_STEP)
        assert "num_replayed_tokens" not in run.metrics()[0] and "router_replay.enabled=true" in run.log()
        with pytest.raises(RunError, match=r"gave no routed experts\. Start it with --enable-return-routed-experts"):
            project.train(attached, ON, "run_dir=second")


@pytest.mark.thorough
def test_a_server_that_the_run_launches_is_told_to_give_routes(project, mixture):
    vllm.install(project)
    run = project.train(ONE_STEP, ON, "grpo.num_prompts_per_step=1")
    assert run.column("num_replayed_tokens")[0] > 0 and run.column("token_mult_prob_error")[0] < 1.001
    assert "--enable-scale-out" in (run.path / "logs" / "vllm0.log").read_text()
