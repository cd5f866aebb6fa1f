"""A Gym agent as an environment, and the model calls that Gym's servers make without saying for whom.

An unmodified agent takes no base URL for a rollout, so the rollout's id rides in the request's `metadata`. If the agent
does not pass that on, its calls are sampled outside the rollout, and are tied to it by the token fields in its `/run`
reply. Only a call that the gateway has on record is ever trained on.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ramet.chat import responses
from ramet.chat.messages import TOKEN_FIELDS, without_token_fields
from ramet.envs.runner import ManagedEpisode, Runner
from ramet.errors import BadInput, NotScored
from ramet.gateway.callers import Caller, UnrecordedCaller
from ramet.gateway.server import ROLLOUT_KEY, Gateway
from ramet.integrations.gym.resources import check_unbroken, score_of
from ramet.integrations.gym.rollouts import group_fields
from ramet.records import Prompt, Reply, Sampling
from ramet.runtime.http.client import Client
from ramet.runtime.servers.launcher import Fleet

_CALLS_KEPT_PER_EPISODE = 64


class UnrecordedCallers:
    """Serves the calls that name no rollout, such as a verifier's that uses the policy as its judge."""

    def __init__(self) -> None:
        self._episodes: dict[int, ManagedEpisode] = {}
        self._record: OrderedDict[int, list[tuple[Reply, Sampling]]] = OrderedDict()

    @contextmanager
    def serving_for(self, episode: ManagedEpisode) -> Iterator[None]:
        self._episodes[id(episode)] = episode
        try:
            yield
        finally:
            del self._episodes[id(episode)]
            if not self._episodes:
                self._record.clear()

    async def caller(self, body: dict[str, Any]) -> Caller:
        if not self._episodes:
            raise BadInput("no rollout of a Gym environment is in progress")
        episode = next(reversed(self._episodes.values()))
        # A seed of the agent's own would make a prompt's rollouts all the same.
        caller = UnrecordedCaller.of(body | {"seed": None}, episode.unrecorded_client(), episode.sampling)
        return replace(caller, note=self._note)

    def _note(self, reply: Reply, sampling: Sampling) -> None:
        self._record.setdefault(hash((reply.turn.prompt_ids, reply.turn.token_ids)), []).append((reply, sampling))
        while len(self._record) > _CALLS_KEPT_PER_EPISODE * max(64, len(self._episodes)):
            self._record.popitem(last=False)

    def claim(self, item: Mapping[str, Any], episode: ManagedEpisode) -> None:
        """Make the call whose token fields are on the item one of the episode's."""
        ids: tuple[Sequence[int], Sequence[int]] = tuple(item[TOKEN_FIELDS[0]]), tuple(item.get(TOKEN_FIELDS[1]) or ())
        if any((reply.turn.prompt_ids, reply.turn.token_ids) == ids for reply in episode.replies):
            return
        calls = self._record.get(hash(ids))
        if not calls:
            raise NotScored("the agent's reply holds tokens that the gateway has no record of")
        reply, sampling = calls.pop()
        if sampling != episode.sampling:
            raise NotScored(f"the agent sampled with {sampling}, but the run needs {episode.sampling}")
        episode.adopt([reply])


class GymAgent(Runner):
    """`client`, `gateway` and `fleet` are set once they are known."""

    client: Client
    gateway: Gateway
    fleet: Fleet

    scores_again = False

    def __init__(self, unrecorded: UnrecordedCallers, slots: asyncio.Semaphore, *, verifies_groups: bool) -> None:
        self._unrecorded = unrecorded
        self._slots = slots
        self.scores_together = self.waits_for_siblings = verifies_groups

    async def rollout(self, episode: ManagedEpisode) -> None:
        opening = episode.prompt
        request = responses.request_of(episode.row, opening.messages, opening.tools)
        request = request | {"temperature": episode.sampling.temperature, "top_p": episode.sampling.top_p}
        async with episode.queued(self._slots):
            with self._unrecorded.serving_for(episode), self.gateway.admitting(episode) as rollout:
                deaths = self.fleet.deaths
                request["metadata"] = (request.get("metadata") or {}) | {ROLLOUT_KEY: rollout}
                body = episode.row | group_fields(episode) | {"responses_create_params": request}
                result = (await self.client.post("/run", body)).json()
                check_unbroken(self.fleet, deaths)
                episode.state["score"] = score_of(result, episode.row)
                self._take_over(episode, opening, result.get("response"))

    async def score(self, episode: ManagedEpisode) -> Any:
        return episode.state["score"]

    def _take_over(self, episode: ManagedEpisode, opening: Prompt, response: Any) -> None:
        added = responses.output_messages(response)
        for item in response["output"]:
            if item.get(TOKEN_FIELDS[0]):
                self._unrecorded.claim(item, episode)
        episode.messages = [*opening.messages, *map(without_token_fields, added)]
        if episode.end_reason == "completed" and added and added[-1]["role"] == "tool":
            episode.end_reason = "max_turns"
