"""The classic API: `load_environment`, `rollout` and a rubric.

A rubric that scores groups is called with all the rollouts of one prompt, or not at all.
"""

import asyncio
import importlib
import json
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import aiohttp
import verifiers as vf
from aiohttp import web
from verifiers.clients import OpenAIChatCompletionsClient

from ramet import errors
from ramet.envs.tool_faults import SuspectCalls, ToolFaults
from ramet.errors import ConfigError, NotScored, Outage, RewardRaised, describe, is_outage
from ramet.integrations.verifiers.worker import rubrics
from ramet.integrations.verifiers.worker.base import (
    LIMIT_CODES,
    MODEL,
    Result,
    Rollout,
    WorkerGroup,
    WorkerJob,
    deadline,
    failed,
    scored,
    shown_as,
)
from ramet.records import Row
from ramet.runtime.clock import Clock

_ROUTE = "env_id"

_in_turn = ContextVar("in_turn", default=False)
_suspect_calls: ContextVar[SuspectCalls] = ContextVar("suspect_calls")


class _Client(OpenAIChatCompletionsClient):  # type: ignore[misc]
    """Only the turns of the episode are recorded. A judge or a simulated user that borrows the client is not."""

    def __init__(self, shared: Any, rollout: Rollout, clock: Clock) -> None:
        super().__init__(shared.copy(base_url=f"{rollout.aside_url}/v1"))
        self.recorded: Any = OpenAIChatCompletionsClient(shared.copy(base_url=f"{rollout.url}/v1"))
        self.was_cut_off = False
        self._clock = clock

    async def get_response(self, *arguments: Any, **keywords: Any) -> Any:
        with self._clock.paused():
            if self.recorded is None or not _in_turn.get():
                return await super().get_response(*arguments, **keywords)
            try:
                return await self.recorded.get_response(*arguments, **keywords)
            except asyncio.CancelledError:
                self.was_cut_off = True
                raise
            except vf.ModelError as error:
                if getattr(error.__cause__, "code", None) in LIMIT_CODES:
                    raise vf.OverlongPromptError from error  # Which ends the episode, to be scored as it stands.
                raise

    async def close(self) -> None:
        """The connections are shared."""


class Classic:
    def __init__(self, job: WorkerJob, module: str, factory: str) -> None:
        arguments = job.settings["environment_config"]
        self._job = job
        if factory:
            self._root = getattr(importlib.import_module(module), factory)(**arguments)
        else:
            self._root = vf.load_environment(module, **arguments)
        if not isinstance(self._root, vf.Environment):
            raise ConfigError(f"it gave a {type(self._root).__name__}, which is no classic environment")
        self._leaves = dict(_leaves(job.name, self._root))
        for leaf in set(self._leaves.values()):
            _watch(leaf)
        self.members = {
            name: {
                "together": rubrics.scores_groups(leaf.rubric),
                "required_fields": [],
                "reads_reasoning": rubrics.reads_reasoning(leaf),
            }
            for name, leaf in self._leaves.items()
        }

    def rows(self, split: str) -> Iterator[tuple[str, Row]]:
        dataset = self._root.build_dataset() if split == "train" else self._root.build_eval_dataset()
        limit = self._job.settings[f"max_{split}_rows"] or math.inf
        counts = Counter[str]()
        for row in dataset or ():
            member = "/".join([self._job.name, *(_route_of(row) if isinstance(self._root, vf.EnvGroup) else ())])
            counts[member] += 1
            if counts[member] > limit and len(self._leaves) == 1:
                return
            if counts[member] > limit:
                continue
            if "responses_create_params" not in row and (not row.get("prompt") or "tools" in row):
                prompt = row.get("prompt") or []
                row = row | shown_as([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
            yield member, row

    @asynccontextmanager
    async def serving(self, http: aiohttp.ClientSession, gateway_url: str) -> AsyncIterator[Sequence[web.RouteDef]]:
        config = vf.ClientConfig(api_base_url=gateway_url, api_key_var="RAMET_NO_KEY", max_retries=0)
        self._shared = OpenAIChatCompletionsClient(config).client.copy(timeout=None)
        async with self._shared:
            yield []

    async def run(self, group: WorkerGroup) -> list[Result]:
        leaf = self._leaves[group.member]
        given = _input(group, leaf, in_group=leaf is not self._root)
        parts = [group.rollouts] if self.members[group.member]["together"] else [[each] for each in group.rollouts]
        return [result for part in await asyncio.gather(*(self._run(leaf, given, p) for p in parts)) for result in part]

    async def _run(self, leaf: Any, given: Row, rollouts: Sequence[Rollout]) -> list[Result]:
        """Rollouts that are scored in one call."""
        clock = Clock()
        played = await asyncio.gather(*(self._play(leaf, given, r, clock) for r in rollouts), return_exceptions=True)
        states = [state for state in played if not isinstance(state, BaseException)]
        try:
            for outcome in played:
                error = outcome if isinstance(outcome, BaseException) else _fault(outcome)
                if error:
                    raise error
            with rubrics.watching(leaf.rubric) as failures:
                async with deadline(self._job, clock):
                    await rubrics.score(leaf.rubric, states)
        except Exception as error:
            return [failed(error)] * len(rollouts)
        finally:
            await asyncio.gather(*map(leaf.rubric.cleanup, states), return_exceptions=True)
        weights = rubrics.weights(leaf.rubric)
        return [_result(state, weights, [f for s, f in failures if s is None or s is state]) for state in states]

    async def _play(self, leaf: Any, given: Row, rollout: Rollout, clock: Clock) -> Any:
        client = _Client(self._shared, rollout, clock)
        suspect_calls = SuspectCalls()
        _suspect_calls.set(suspect_calls)
        try:
            async with deadline(self._job, clock):
                state = await leaf.rollout(deepcopy(given), client, MODEL, deepcopy(leaf.sampling_args))
        finally:
            client.recorded = None
            rollout.close()
        outage = suspect_calls.outage()
        if outage:
            state["error"] = vf.InfraError(str(outage))
        elif state.get("timed_out") and client.was_cut_off:
            state["error"] = vf.InfraError("the environment's timeout_seconds ran out while it waited for the model")
        elif state.get("timed_out") and getattr(leaf, "timeout_seconds", 0) is None:
            state["error"] = vf.InfraError("the environment raised a TimeoutError")
        return state


def _watch(leaf: Any) -> None:
    """Mark the calls that are an episode's turns, and note the outages that a tool would only show to the model."""
    respond, call_tool = leaf.get_model_response, getattr(leaf, "call_tool", None)

    async def take_turn(*arguments: Any, **keywords: Any) -> Any:
        token = _in_turn.set(True)
        try:
            return await respond(*arguments, **keywords)
        finally:
            _in_turn.reset(token)

    faults = ToolFaults()

    async def watched(tool_name: str, tool_args: Any, *more: Any, **keywords: Any) -> Any:
        assert call_tool is not None
        # A stateful environment adds arguments of its own, which differ from one episode to the next.
        hidden = getattr(leaf, "skipped_args", {}).get(tool_name, ())
        written = {key: value for key, value in tool_args.items() if key not in hidden} if hidden else tool_args
        try:
            result = await call_tool(tool_name, tool_args, *more, **keywords)
        except Exception as error:
            suspect_calls = _suspect_calls.get(SuspectCalls())
            if isinstance(error, vf.InfraError) or not faults.shows_error(error, tool_name, written, suspect_calls):
                suspect_calls.add_outage(f"the tool {tool_name} failed: {describe(error)}")
            raise
        faults.succeeded(tool_name)
        return result

    leaf.get_model_response = take_turn
    if isinstance(leaf, vf.ToolEnv):
        leaf.call_tool = watched


def _leaves(name: str, environment: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(environment, vf.EnvGroup):
        yield name, environment
        return
    for member, inner in environment.env_map.items():
        yield from _leaves(f"{name}/{member}", inner)


def _info(row: Row) -> dict[str, Any]:
    info = row.get("info") or {}
    return dict(json.loads(info) if isinstance(info, str) else info)


def _route_of(row: Row) -> list[str]:
    route = _info(row).get(_ROUTE) or []
    return [route] if isinstance(route, str) else list(map(str, route))


def _input(group: WorkerGroup, leaf: Any, *, in_group: bool) -> Row:
    """The row as the library would hand it over, also if it comes from a file of the user's."""
    row = {"example_id": 0} | {key: value for key, value in group.row.items() if key != "task_source"}
    if in_group and _info(row):
        row["info"] = {key: value for key, value in _info(row).items() if key != _ROUTE}
    prompt = row.get("prompt")
    if prompt or "prompt" not in row:
        system = [{"role": "system", "content": leaf.system_prompt}] if leaf.system_prompt else []
        system = group.messages[:1] if group.messages[0]["role"] == "system" else system
        messages = prompt if isinstance(prompt, list) else group.messages
        row["prompt"] = messages if messages[0].get("role") == "system" else [*system, *messages]
    return row


def _fault(state: Any) -> Exception | None:
    """What has ended the episode, unless that was the model's doing."""
    error = state.get("error")
    if error is None:
        return None
    causes = [error, *([error.__cause__] if getattr(error, "__cause__", None) else [])]
    by_the_model = isinstance(error, vf.EmptyModelResponseError | vf.ToolError)
    if any(isinstance(cause, vf.InfraError) for cause in causes) or (is_outage(error) and not _is_from_tool(error)):
        return Outage(", from ".join(map(describe, causes)))
    return None if by_the_model else NotScored(", from ".join(map(describe, causes)))


def _is_from_tool(error: BaseException) -> bool:
    """Its 500 has been judged where the tool was called."""
    return isinstance(error, vf.ToolError) and 500 in map(errors.status_of, errors.causes(error))


def _lacks_answer(state: Any) -> bool:
    """Whether the episode ends on an empty reply, on reasoning alone or on a tool call."""
    said = [message for message in state.get("completion") or () if message.get("role") == "assistant"]
    return state.get("error") is not None or not said or not said[-1].get("content")


def _result(state: Any, weights: dict[str, float], failures: Sequence[rubrics.Failure]) -> Result:
    for failure in failures:
        # Few functions expect that there is no answer, and without the library's 0, giving none would never cost.
        if failure.weight and (is_outage(failure.error) or not _lacks_answer(state)):
            message = f"{failure.name} raised {describe(failure.error)}"
            error: NotScored = RewardRaised(message, errors.own_traceback(failure.error))
            if is_outage(failure.error):
                error = Outage(message)
            error.__cause__ = failure.error
            return failed(error)
    metrics = state.get("metrics") or {}
    parts = {name: weight * float(metrics[name]) for name, weight in weights.items() if name in metrics}
    lost = {failure.name for failure in failures if not failure.weight}
    return scored(
        None if state.get("reward") is None else float(state["reward"]),
        parts,
        {name: value for name, value in metrics.items() if name not in lost},
        stop_condition=state.get("stop_condition"),
    )
