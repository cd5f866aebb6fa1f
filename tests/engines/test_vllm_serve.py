"""The stand-in for vLLM on real Ray Serve: on the run's own cluster, and on three nodes that share no loopback."""

import asyncio
import json
import os
import re
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest

from ramet import RunError
from ramet.engines.vllm.replica import Replica
from ramet.model.source import Gpu
from ramet.training.batch import Batch
from support import vllm
from support.cluster import ADDRESSES, GPUS, HEAD, kill_tree, running_cluster
from support.project import command, eventually

pytestmark = [pytest.mark.slow, pytest.mark.ray]

FAST = "policy.optimizer.lr=0.01"

_SERVE = """
import json, sys, ray
from ray import serve
ray.init(%r, logging_level="ERROR", log_to_driver=False)
print(json.dumps(eval(sys.argv[1])))
"""


def listening():
    return {each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}


def starts(project, number):
    """Of each process that the server has been: its node, its GPUs and its id."""
    log = project.run.path / "logs" / f"vllm{number}.log"
    node, found = None, []
    for line in log.read_text().splitlines() if log.exists() else ():
        placed = re.fullmatch(r"Ray Serve has placed it on (.*)\.", line)
        started = re.fullmatch(r"serve .* on GPUs \[(.*)\] as (\d+)", line)
        if placed:
            node = placed[1]
        elif started:
            found.append((node, started[1], int(started[2])))
    return found


def when_learning(monkeypatch, acts):
    train = Batch.train

    async def after_act(batch, learner, step):
        await asyncio.to_thread(acts.get(step, lambda: None))
        return await train(batch, learner, step)

    monkeypatch.setattr(Batch, "train", after_act)


def test_the_runs_own_cluster_stays_on_loopback_and_shares_the_learners_gpus(project, monkeypatch):
    monkeypatch.setattr("ramet.model.source.gpus_at", lambda *_: [Gpu(None, "5")])
    vllm.install(project, ray_serve=True)
    before, during, urls, move = listening(), set(), [], Replica.move
    monkeypatch.setattr(Replica, "move", lambda replica, url: (urls.append(url), move(replica, url)))

    def call_without_the_token():
        during.update(listening() - before)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{urls[0]}/resume", b"{}", 10)

    when_learning(monkeypatch, {1: lambda: psutil.Process(starts(project, 0)[0][2]).kill(), 2: call_without_the_token})
    by_folder = "policy.generation.vllm_cfg.weight_transfer=folder"  # The learner has no real GPU to share.
    run = project.train(FAST, by_folder, "policy.generation.colocated.enabled=true", "grpo.max_num_steps=3")
    assert max(run.column("token_mult_prob_error")) < 1.001 and set(run.outcomes()) == {"trained"}
    assert [each[:2] for each in starts(project, 0)] == [("127.0.0.1", "5")] * 2
    assert (run.path / "logs" / "vllm0.log").read_text().count("/sleep?level=2") == 3
    assert {address.ip.removeprefix("::ffff:") for address in during} == {"127.0.0.1"}
    assert not psutil.Process().children(recursive=True) and listening() == before


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("ray")) as running:
        yield running


def on_serve(cluster, expression):
    arguments = [sys.executable, "-c", _SERVE % HEAD, expression]
    result = subprocess.run(arguments, env=os.environ | cluster.variables, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


STATE = "[{k: v.status for k, v in serve.status().applications.items()}, ray.available_resources().get('GPU')]"
OTHERS = "serve.run(serve.deployment(lambda: 1, name='d').bind(), name='theirs') and 1"


@pytest.fixture
def cluster(three_nodes, project, monkeypatch):
    for name, value in three_nodes.variables.items():
        monkeypatch.setenv(name, value)
    project.configure(cluster={"ray_address": HEAD})
    return three_nodes


@pytest.mark.thorough
@pytest.mark.parametrize("token", [None, "0" * 64], ids=["none", "another"])
def test_joining_a_cluster_without_its_token_says_where_to_get_it(cluster, project, monkeypatch, token):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    if token:
        monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    vllm.install(project, ray_serve=True)
    with pytest.raises(RunError, match=r"(?s)Ray could not be joined at .*ray get-auth-token"):
        project.train()


@pytest.mark.thorough
def test_a_placement_that_cannot_be_met_fails_at_its_deadline(cluster, project):
    vllm.install(project, ray_serve=True, tensor_parallel_size=GPUS + 1)
    with pytest.raises(RunError, match=r"could not place the vLLM servers within 1 s. Wanted: 1 replicas with 3 GPUs"):
        project.train("cluster.placement_timeout_s=1")
    assert on_serve(cluster, "ray.util.list_named_actors(all_namespaces=True)") == []


@pytest.mark.thorough
def test_a_run_that_is_killed_with_its_ray_client_leaves_nothing(cluster, project):
    vllm.install(project, ray_serve=True)
    with subprocess.Popen(command("train", project.config), stdout=subprocess.DEVNULL) as process:
        try:
            assert eventually(lambda: starts(project, 0), 100)
        finally:
            kill_tree(process.pid)
    assert eventually(lambda: on_serve(cluster, STATE) == [{}, 3 * GPUS], 60)
    assert not psutil.pid_exists(starts(project, 0)[0][2])


@pytest.mark.thorough
def test_a_replica_whose_node_dies_comes_back_on_another_with_the_current_weights(cluster, project, monkeypatch):
    on_serve(cluster, OTHERS)
    vllm.install(project, ray_serve=True, replicas=2, tensor_parallel_size=GPUS)
    when_learning(monkeypatch, {2: lambda: cluster.kill(max(starts(project, number)[0][0] for number in (0, 1)))})
    run = project.train(FAST, "grpo.max_num_steps=4")
    assert max(run.column("token_mult_prob_error")) < 1.001 and run.outcomes() == ["trained"] * 12
    lives = starts(project, 0) + starts(project, 1)
    assert sorted(each[:2] for each in lives) == [(address, "0,1") for address in ADDRESSES]
    assert on_serve(cluster, STATE) == [{"theirs": "RUNNING"}, 2 * GPUS]
    assert not any(psutil.pid_exists(each[2]) for each in lives)
