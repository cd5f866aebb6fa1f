"""The planner and the dispatcher, which start nothing."""

import random
from collections import Counter

import pytest

from ramet import ShardConfigError
from ramet.integrations.shards.plan import plan
from ramet.integrations.shards.routing import Dispatcher, check_entries, route_map
from support.vectors import cases


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ShardConfigError as error:
        return {"error": error.codes[0]}


def planned(config):
    if (found := plan(config)) is None:
        return {"sharded": False}
    instances = {label: shard.config_of(label) for shard in found.shards for label in shard.labels}
    return {"sharded": True, "placement_strategy": found.strategy, "instances": instances}


def routed(given):
    check_entries(given["entries_by_shard"], given["allowed_duplicate_entries"])
    return {"routes": route_map(given["entries_by_shard"])}


def dispatched(given):
    dispatcher = Dispatcher(given["routes"], given["replicas"])
    return {"instances": list(map(dispatcher.pick, given["group_routes"]))}


OPERATIONS = {
    "plan": lambda given: planned(given["config"]),
    "plan_each": lambda given: [outcome(planned, config) for config in given["configs"]],
    "route_map": routed,
    "dispatch": dispatched,
}


@pytest.mark.vectors
@cases("shards.json")
def test_vectors(given, expected):
    assert outcome(OPERATIONS[given["op"]], given) == expected


def shard(name="a", **keys):
    return {"name": name, "config_paths": [f"{name}.yaml"], **keys}


TWO = [shard(inherited_overlays=["judge"]), shard("b")]


@pytest.mark.parametrize(
    ("config", "code", "words"),
    [
        ({"config_paths": ["a"], "common_overrides": {}}, "stray_sharding_key", "common_overrides: has no effect"),
        ({"shards": [shard(overrides={"shards": []})]}, "stray_sharding_key", "shards.0.overrides.shards"),
        ({"shards": [shard()], "config_paths": []}, "top_level_config_paths", "ambiguous"),
        ({"shards": [None]}, "not_mapping", "shards.0: is empty"),
        ({"shards": [shard(overrides={1: 2})]}, "not_mapping", "shards.0.overrides"),
        ({"shards": [shard(replica=2)]}, "unknown_shard_key", "did you mean replicas"),
        ({"shards": [shard(replicas=None)]}, "bad_replicas", "shard 'a'"),
        ({"shards": [shard(actor_cpus=float("nan"))]}, "bad_actor_cpus", "nan"),
        ({"shards": [shard(actor_cpus=True)]}, "bad_actor_cpus", "True"),
        ({"shards": [shard(actor_gpus=0.5)]}, "bad_actor_gpus", "0.5"),
        ({"shards": [shard(port_range_low=1, port_range_high=65536)]}, "bad_port_range", "65536"),
        ({"shards": [shard(environments="main")]}, "bad_string_list", "shards.0.environments"),
        ({"shards": [shard()], "placement_strategy": ["PACK"]}, "bad_placement", "LOCAL"),
        ({"shards": [shard(inherited_overlays=["judge"])], "judge": None}, "unknown_overlay", "the overlays are []"),
        ({"shards": [shard()], "common_overrides": {"config_paths": []}}, "config_paths_in_overrides", "common_"),
        ({"shards": [shard(overrides={"config_paths": []})]}, "config_paths_in_overrides", "shards.0.overrides"),
        ({"shards": TWO, "judge": {}, "common_overrides": {"judge": {}}}, "override_not_owned", "the shard 'a'"),
        ({"shards": [TWO[0], shard("b", overrides={"judge": {}})], "judge": {}}, "override_not_owned", "shards.1"),
        (
            {
                "shards": [
                    shard(port_range_low=1, port_range_high=9),
                    shard("b", port_range_low=9, port_range_high=20),
                ],
                "placement_strategy": "SPREAD",
            },
            "ports_overlap",
            "'a' and 'b'",
        ),
    ],
)
def test_the_rules_that_the_vectors_leave_out(config, code, words):
    with pytest.raises(ShardConfigError) as raised:
        plan(config)
    assert raised.value.codes == [code] and words in str(raised.value)


def test_all_problems_of_a_kind_are_told_together():
    with pytest.raises(ValueError, match="3 problems") as raised:
        plan({"shards": [shard("-", replicas=0), shard(port_range_high=5)]})
    assert raised.value.codes == ["bad_name", "bad_replicas", "half_port_range"]


def test_local_placement_needs_no_port_ranges_and_null_turns_shards_off():
    found = plan(
        {"shards": [shard(replicas=2), {"name": "b", "environments": ["main"]}], "placement_strategy": "LOCAL"}
    )
    assert [each.labels for each in found.shards] == [["a/0", "a/1"], ["b"]]
    assert plan({"shards": None, "placement_strategy": "PACK", "config_paths": ["a.yaml"]}) is None


@pytest.mark.parametrize("seed", range(20))
def test_a_group_goes_to_an_instance_that_is_up_and_least_loaded(seed):
    draw = random.Random(seed)
    dispatcher = Dispatcher({"route": "s"}, {"s": (count := draw.randint(2, 6))})
    labels = [f"s/{index}" for index in range(count)]
    for _ in range(100):
        loads = {label: draw.choice([None, 0, 1, 2]) for label in labels}
        picked, least = (
            dispatcher.pick("route", loads.get),
            min((n for n in loads.values() if n is not None), default=None),
        )
        assert loads.get(picked) == least and (picked is None) == (least is None)
    idle = dict.fromkeys(labels[1:], 0)
    assert Counter(dispatcher.pick("route", idle.get) for _ in range(3 * len(idle))) == dict.fromkeys(idle, 3)
