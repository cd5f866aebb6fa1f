"""Shards on real Ray: embedded, and on three nodes that share no loopback. The last test kills one of them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ramet import ShardSetupError
from support.cluster import ADDRESSES, CPUS, GPUS, HEAD, running_cluster
from support.project import eventually
from support.sharded import SMOOTH, TWO_RANKS, assert_same
from support.shards import exit_code_after, held, leftovers, listed, meanwhile, sharded, use_where

pytestmark = [pytest.mark.slow, pytest.mark.ray]

ONE_CPU = {"actor_cpus": 1}


def details(run, name):
    return {line["details"][name] for line in run.rollouts()}


def rewards(run):
    return [line["reward"] for line in run.rollouts()]


def listening():
    return {each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}


def test_an_embedded_cluster_stays_on_loopback_and_ends_with_the_run(project):
    before = listening()
    reference = project.train("run_dir=reference", "data.shuffle=false")
    use_where(project, replicas=1, shard=ONE_CPU, strategy=None)
    run, during = meanwhile(project, lambda *_: listening() - before)
    assert rewards(run) == rewards(reference)
    assert {address.ip.removeprefix("::ffff:") for address in during} == {"127.0.0.1"}
    assert not psutil.Process().children(recursive=True) and listening() == before


def test_an_embedded_cluster_without_room_says_so_at_once(project):
    use_where(project, replicas=1, shard={"actor_cpus": 4096}, strategy=None, placement_timeout_s=3600)
    with pytest.raises(
        ShardSetupError, match=r"do not fit on this machine.*Free: 127.0.0.1 .*placement_strategy: LOCAL"
    ):
        project.train()
    assert not psutil.Process().children(recursive=True)


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("ray")) as running:
        yield running


@pytest.fixture
def cluster(three_nodes, project, monkeypatch):
    """However a test's run ends, it leaves no process, and no placement group or GPU is held."""
    for name, value in three_nodes.variables.items():
        monkeypatch.setenv(name, value)
    yield three_nodes

    def all_is_free():
        state = three_nodes.state()
        free = state["free"].get("CPU"), state["free"].get("GPU")
        return set(state["groups"]) <= {"REMOVED"} and free == (CPUS * state["nodes"], GPUS * state["nodes"])

    assert eventually(all_is_free, 60), three_nodes.state()
    assert eventually(lambda: not leftovers(project), 30), leftovers(project)


def on_cluster(project, **options):
    use_where(project, **{"shard": ONE_CPU, "strategy": None, "ray_head_node_address": HEAD} | options)


def test_replicas_are_spread_over_nodes_and_give_the_same_rewards(cluster, project):
    reference = project.train("run_dir=reference", "data.shuffle=false")
    on_cluster(project, replicas=3, routing="round_robin")
    run, servers = meanwhile(project, lambda *_: listed(project))
    assert rewards(run) == rewards(reference) and max(run.column("token_mult_prob_error")) < 1.001
    assert details(run, "RAMET_NODE_ADDRESS") == set(ADDRESSES) and len(details(run, "network")) == 3
    assert sorted(each["node"].split()[0] for each in servers) == ADDRESSES and details(
        run, "CUDA_VISIBLE_DEVICES"
    ) == {""}
    assert all("graded" in (run.path / "logs" / "pool" / name / "main.log").read_text() for name in "012")


def test_a_learners_ranks_span_nodes(cluster, project):
    expected = project.train("run_dir=reference", SMOOTH)
    ranks = f"policy.dtensor_v2_cfg.data_parallel_size={CPUS + 1}"
    assert_same(project.train(SMOOTH, TWO_RANKS, ranks, f"cluster.ray_address={HEAD}"), expected)


def test_packed_shards_share_the_node_whose_gpus_they_may_take(cluster, counting):
    """Gym's agent, on another node, reaches both its resources server and the run's gateway."""
    reference = counting.train("run_dir=reference", "data.shuffle=false")
    use_where(counting)
    ranges = [{"port_range_low": low, "port_range_high": low + 9, "actor_gpus": 1} | ONE_CPU for low in (21000, 21010)]
    shards = [
        {"name": "gym", "config_paths": ["gym/counter.yaml"]} | ranges[0],
        {"name": "own", "environments": ["main"]} | ranges[1],
    ]
    settings = {"ray_head_node_address": HEAD, "ray_gpu_nodes": [ADDRESSES[2]], "launch_simple_agent": True}
    counting.write_rows("plain.jsonl", [{"prompt": "Hi", "id": 0}])
    counting.configure(
        env={"main": {"reward": "custom.py:custom"}, "nemo_gym": sharded(*shards, strategy="STRICT_PACK", **settings)},
        data={
            "train": {"path": "train.jsonl", "env": "counter"},
            "validation": {"path": "plain.jsonl", "env": "main"},
            "shuffle": False,
        },
    )
    run, servers = meanwhile(counting, lambda *_: listed(counting), "grpo.val_at_end=true")
    assert rewards(run) == rewards(reference) and "may fail together" in run.log()
    assert [each["node"].split()[0] for each in servers] == [ADDRESSES[2]] * 3
    assert run.rollouts("validation")[0]["details"]["CUDA_VISIBLE_DEVICES"] in ("0", "1")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"replicas": 4},
            r"could not be placed as STRICT_SPREAD within 2 s.*Free: .*10.77.0.2 \(\w+\) 2 CPUs and 2 GPUs",
        ),
        (
            {"shard": ONE_CPU | {"actor_gpus": 1}, "ray_gpu_nodes": [ADDRESSES[1]]},
            r"pool/1 1 CPUs and 1 GPUs \(GPUs only on \['10.77.0.2'\]\). Free",
        ),
    ],
    ids=["nodes", "gpus"],
)
def test_a_placement_that_cannot_be_met_fails_at_its_deadline(cluster, project, options, words):
    on_cluster(project, placement_timeout_s=2, **options)
    with pytest.raises(ShardSetupError, match=words) as raised:
        project.train()
    assert raised.value.code == "placement_failed"


def test_a_failed_start_frees_everything(cluster, project):
    on_cluster(project)
    project.write("broken", "")
    with pytest.raises(ShardSetupError, match="the grader is missing"):
        project.train()
    assert not leftovers(project)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_frees_everything(cluster, project, number):
    on_cluster(project, shard=ONE_CPU | {"actor_gpus": 2})
    assert exit_code_after(project, number) == (130 if number == signal.SIGINT else -9)


def test_training_goes_on_when_a_node_dies(cluster, project):
    reference = project.train("run_dir=reference", "data.shuffle=false")
    on_cluster(project, routing="round_robin", silence_timeout_s=10)
    hold = project.write("hold", "0 1")

    def kill_and_wait_for_the_replacement():
        try:
            assert eventually(lambda: len(held(project)) == 2, 150)
            victim = max(address for address, _ in held(project))
            cluster.kill(victim)
            survivors = sorted(set(ADDRESSES) - {victim})
            assert eventually(
                lambda: sorted(each["node"].split()[0] for each in listed(project) if each["up"]) == survivors, 150
            )
            return victim
        finally:
            hold.unlink()

    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill_and_wait_for_the_replacement)
        run = project.train()
    assert killed.result() not in {
        line["details"]["RAMET_NODE_ADDRESS"] for line in run.rollouts() if line["row_index"] != 2
    }
    assert rewards(run) == rewards(reference) and [line["outcome"] for line in run.accounted()] == ["trained"] * 6
    assert sum(sum(run.column(f"shard/pool/{n}/num_replacements")) for n in (0, 1)) == 1
