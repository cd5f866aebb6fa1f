"""Tries at start-up whether weight sync reaches every tensor of every server.

A server starts on the learner's weights, so a sync that did nothing would look right. And for some models, vLLM reloads
only some of the tensors, without an error. So each server zeroes its weights, and a sync must restore their checksums.
"""

import re
from collections.abc import Awaitable, Callable, Sequence

from ramet.engines.vllm.replica import Replica
from ramet.errors import RunError
from ramet.runtime.coroutines import all_of

_ROUTE = "/weight_checker"


async def try_sync(replicas: Sequence[Replica], sync_all: Callable[[], Awaitable[None]]) -> None:
    """A vLLM without the route is only synced."""
    await sync_all()  # The learner's weights may be rounded, or those of a checkpoint.
    checksums = await all_of(replica.post_if_served(_ROUTE, action="checksum") for replica in replicas)
    baselines = {replica: found["checksums"] for replica, found in zip(replicas, checksums, strict=True) if found}
    if not baselines:
        return
    await all_of(replica.post(_ROUTE, action="reset") for replica in baselines)
    await sync_all()
    await all_of(_compare(replica, baseline) for replica, baseline in baselines.items())


async def _compare(replica: Replica, baseline: dict[str, str]) -> None:
    missed = (await replica.post(_ROUTE, action="compare", baseline=baseline)).json()["mismatches"]
    if missed:
        kinds = sorted({re.sub(r"\.\d+\.", ".*.", key.rpartition(":")[2]) for key in missed})
        raise RunError(f"{replica.name} does not reload {len(missed)} of its tensors, such as {', '.join(kinds[:3])}")
