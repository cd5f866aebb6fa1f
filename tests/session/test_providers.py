"""Each provider is closed once, however the command ends."""

from collections import Counter

import pytest

from ramet import ConfigError
from ramet.integrations.verifiers.provider import VerifiersProvider
from ramet.providers.python import PythonProvider
from support.shards import sharded

REWARD = {"reward": "rewards.py:letters"}


@pytest.fixture
def closes(monkeypatch):
    counts = Counter()
    for kind in (PythonProvider, VerifiersProvider):

        async def counted(provider, close=kind.close):
            counts[provider] += 1
            await close(provider)

        monkeypatch.setattr(kind, "close", counted)
    return counts


@pytest.mark.parametrize(
    ("env", "providers"),
    [
        ({"main": REWARD}, 1),
        ({"main": REWARD | {"server": True}}, 1),
        # The run has one that checks rows, and one for each instance.
        ({"main": REWARD, "nemo_gym": sharded({"name": "a", "environments": ["main"]})}, 2),
    ],
    ids=["in process", "on a server", "on a shard"],
)
@pytest.mark.slow
def test_after_a_run(project, closes, env, providers):
    project.configure(env=env)
    project.train("grpo.max_num_steps=1")
    assert list(closes.values()) == [1] * providers


def test_after_one_has_failed_to_load(project, closes):
    with pytest.raises(ConfigError, match="has no verifiers"):
        project.train("env.vf={environment_name: a}")
    assert list(closes.values()) == [1, 1]
