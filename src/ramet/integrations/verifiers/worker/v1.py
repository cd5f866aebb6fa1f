"""The v1 API: tasksets, harnesses and `Env.finalize`.

Each trace of a trained agent is one rollout, whose role is the agent's name. The library keeps a client for every base
URL that it has seen, so all calls go to one URL of this worker, which passes each on by the id of its trace.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import aiohttp
import verifiers.v1 as vf
from aiohttp import web
from pydantic import ValidationError
from verifiers.v1.clients.client import SESSION_ID_HEADER
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.utils.compile import validate_pairing

from ramet.envs.tool_faults import SuspectCalls
from ramet.errors import ConfigError, NotScored, Outage, RewardRaised, is_outage, is_transient, own_traceback
from ramet.integrations.verifiers.worker.base import (
    LIMIT_CODES,
    MODEL,
    NO_HOSTED_MODEL,
    Result,
    Rollout,
    WorkerGroup,
    WorkerJob,
    deadline,
    failed,
    scored,
    shown_as,
)
from ramet.integrations.verifiers.worker.v1_config import resolve
from ramet.integrations.verifiers.worker.v1_tools import ToolWatch
from ramet.records import Row
from ramet.runtime.clock import Clock

_TASK_TYPE = "task_type"
_OUR_FIELDS = ("task_source", "responses_create_params", _TASK_TYPE)
# Of an error in a harness or in an `Env`'s own hooks, the library keeps only the text.
_OUTAGE = re.compile(
    r"\b(Sandbox|Interception|Tunnel|\w*Connect\w*|\w*Timeout|RateLimit|InternalServer|RemoteProtocol)Error\b"
    r"|\b(Read|Connect|Pool)Timeout\b|Server error '5"
)


@dataclass(slots=True)
class _Episode:
    """An episode of the library, and the rollouts that its trained traces take in the order in which they start."""

    rollouts: Sequence[Rollout]
    trained: list[Any] = field(default_factory=list)
    clock: Clock = field(default_factory=Clock)
    suspect_calls: SuspectCalls = field(default_factory=SuspectCalls)


class V1:
    def __init__(self, job: WorkerJob, module: str) -> None:
        settings = job.settings
        self._job = job
        self._module = module
        self._per_episode: int = settings["rollouts_per_episode"]
        self._env = vf.load_environment(resolve(module, settings["environment_config"]))
        self._task_type = type(self._env.taskset).task_type()
        self._destinations: dict[str, tuple[str, Any, Clock]] = {}
        self._tools = ToolWatch(job.own_url)
        self._exceptions = _kept_exceptions()
        client = {"base_url": f"{job.own_url}/model/v1", "api_key_var": "RAMET_NO_KEY"}
        try:
            self._client = (
                vf.TrainClientConfig(**client, renderer_model_name=job.tokenizer, renderer=settings["renderer"])
                if settings["client"] == "train"
                else vf.EvalClientConfig(**client)
            )
        except ValidationError as error:
            raise ConfigError(f"renderer: {error.errors()[0]['msg']}") from error
        for name, harness in self._env.config.agent_harnesses().items():
            validate_pairing(vf.load_harness(harness), vf.Task, getattr(self._env.config, name).runtime)
        required = [name for name, each in self._task_type.data_type().model_fields.items() if each.is_required()]
        self._agents = list(self._env.config.agent_harnesses())
        seats = self._per_episode if len(self._agents) > 1 else 1
        self.members = {job.name: {"together": self._per_episode > 1, "required_fields": required, "seats": seats}}

    def rows(self, split: str) -> Iterator[tuple[str, Row]]:
        settings = self._job.settings
        taskset = self._env.taskset
        start = 0
        limit = settings[f"max_{split}_rows"]
        if settings["eval_taskset"] is not None and split == "eval":
            config = resolve(self._module, settings["environment_config"], settings["eval_taskset"])
            taskset = vf.load_taskset(config.taskset)
        elif settings["eval_taskset"] is None and split == "train":  # The first tasks are held out.
            start = settings["max_eval_rows"] or 0
        elif settings["eval_taskset"] is None:
            limit = limit or 0
        if limit is None and not taskset.bounded:
            raise ConfigError(f"max_{split}_rows: is required, because the taskset has no end")
        for task in islice(taskset, start, None if limit is None else start + limit):
            yield self._job.name, self._row(task)

    def _row(self, task: Any) -> Row:
        data = task.data
        row: Row = data.model_dump(mode="json", exclude_defaults=True)
        row["prompt"] = data.model_dump(mode="json")["prompt"]
        if type(task) is not self._task_type:
            row[_TASK_TYPE] = type(task).__qualname__
        if self._task(row).data != data:
            raise ConfigError(f"the data of task {data.idx} changes when it is written as JSON and read back")
        if isinstance(data.prompt, str) and data.prompt and not data.system_prompt and "tools" not in row:
            return row
        opening = [vf.UserMessage(content=data.prompt)] if isinstance(data.prompt, str) else data.prompt or []
        system = [vf.SystemMessage(content=data.system_prompt)] if data.system_prompt else []
        return shown_as([message_to_wire(message) for message in [*system, *opening]]) | row

    def _task(self, row: Row) -> Any:
        kinds = {kind.__qualname__: kind for kind in _subclasses(self._task_type)}
        kind = kinds.get(row.get(_TASK_TYPE, ""), self._task_type)
        fields = kind.data_type().model_fields
        data = kind.data_type().model_validate({k: v for k, v in row.items() if k in fields or k not in _OUR_FIELDS})
        return kind(data, self._env.config.taskset.task)

    @asynccontextmanager
    async def serving(self, http: aiohttp.ClientSession, gateway_url: str) -> AsyncIterator[Sequence[web.RouteDef]]:
        self._http = http
        self._gateway_url = gateway_url
        async with self._env.serving():
            yield [
                web.route("*", "/model/{path:.*}", self._pass_on),
                web.post(f"{NO_HOSTED_MODEL}/{{_:.*}}", _refuse),
                self._tools.route,
            ]

    async def run(self, group: WorkerGroup) -> list[Result]:
        task = self._task(_with_prompt(group))
        starts = range(0, len(group.rollouts), self._per_episode)
        episodes = [_Episode(group.rollouts[start : start + self._per_episode]) for start in starts]
        return [result for part in await asyncio.gather(*(self._run(task, e) for e in episodes)) for result in part]

    async def _run(self, task: Any, episode: _Episode) -> list[Result]:
        known: list[str] = []

        def admit(trace: Any) -> None:
            known.append(trace.id)
            self._tools.suspect_calls[trace.id] = episode.suspect_calls
            self._destinations[trace.id] = self._url_for(trace, episode), trace, episode.clock

        try:
            async with deadline(self._job, episode.clock):
                played = await self._env.run_episode(task, vf.ModelContext(MODEL, self._client), on_trace=admit)
            outage = episode.suspect_calls.outage()
            if outage:
                raise outage
            if len(episode.trained) > self._per_episode:
                raise NotScored(
                    f"an episode has {len(episode.trained)} traces of trained agents, but rollouts_per_episode is "
                    f"{self._per_episode}"
                )
            if not self._env.complete(played):
                raise self._failure(played.traces, played.errors)
            results = [self._result(trace) for trace in episode.trained[: len(episode.rollouts)]]
        except Exception as error:
            return [failed(error)] * len(episode.rollouts)
        finally:
            for rollout in episode.rollouts:
                rollout.close()
            for trace_id in known:
                del self._destinations[trace_id], self._tools.suspect_calls[trace_id]
                self._exceptions.pop(trace_id, None)
        unused = {"error": f"the episode has only {len(results)} traces of trained agents that use the policy"}
        results += self._absent(played.traces) + [unused] * len(episode.rollouts)
        return results[: len(episode.rollouts)]

    def _absent(self, traces: Sequence[Any]) -> list[Result]:
        """The seats that the game has ended without. They have no trace, and so no reward."""
        present = {trace.agent.name for trace in traces}
        unpinned = [name for name in self._agents if getattr(self._env.config, name).client is None]
        return [{"error": None, "score": {"role": name}} for name in unpinned if name not in present]

    def _url_for(self, trace: Any, episode: _Episode) -> str:
        """A trace beyond the group's size is played aside, as an untrained agent's is."""
        if trace.agent.trainable and trace.agent.config.client == self._client:
            episode.trained.append(trace)
            if len(episode.trained) <= len(episode.rollouts):
                rollout = episode.rollouts[len(episode.trained) - 1]
                trace.watch(lambda _: rollout.close() if trace.timing.agent.end else None)
                return rollout.url
        return episode.rollouts[0].aside_url

    def _result(self, trace: Any) -> Result:
        if not trace.ok:
            return failed(self._failure([trace], []))
        # Time that ran out on the agent itself is a limit like any other, unless it was waiting for the model.
        was_waiting = any(call.error for call in trace.calls[-1:])
        if trace.is_timeout and (trace.stop_condition != "agent_timeout" or was_waiting):
            return failed(Outage(f"the episode has ended with {trace.stop_condition}"))
        missing = [name for name, reward in trace.rewards.items() if reward is None]
        if missing:
            return failed(NotScored(f"{missing[0]} has given no reward"))
        scores = {name: reward.score for name, reward in trace.rewards.items()}
        parts = {name: reward.value for name, reward in trace.rewards.items() if reward.weight}
        reward = trace.reward if trace.rewards else None
        result = scored(reward, parts, scores | trace.metrics, stop_condition=trace.stop_condition)
        if len(self._agents) > 1 or self._per_episode > 1:
            result["score"]["role"] = trace.agent.name
        if self._client.type == "train":  # The gateway has seen only ids.
            result["messages"] = [
                {**wire, "content": wire.get("content") or ""} for wire in map(message_to_wire, trace.messages)
            ]
        return result

    def _failure(self, traces: Sequence[Any], own_errors: Sequence[Any]) -> NotScored:
        errors = [*(error for trace in traces for error in trace.errors), *own_errors]
        texts = [f"{error.type}: {error.message}" for error in errors]
        message = "; ".join(dict.fromkeys(texts)) or "the episode is not complete"
        raised = [(trace, self._exceptions[trace.id]) for trace in traces if trace.id in self._exceptions]
        if any(is_outage(exception) for _, exception in raised):
            return Outage(message)
        if any(map(_OUTAGE.search, texts)) or any(is_transient(error.status_code or 0) for error in errors):
            return Outage(message)
        for trace, exception in raised:
            if trace.timing.scoring.start:
                return RewardRaised(message, own_traceback(exception.__cause__ or exception))
        return NotScored(message)

    async def _pass_on(self, request: web.Request) -> web.Response:
        session = request.headers.get(SESSION_ID_HEADER, "")
        url, trace, clock = self._destinations.get(session, (self._gateway_url, None, Clock()))
        with clock.paused():
            async with self._http.request(
                request.method, f"{url}/{request.match_info['path']}", data=await request.read()
            ) as answer:
                body = await answer.read()
        if trace is not None and answer.status == 400 and any(code.encode() in body for code in LIMIT_CODES):
            trace.stop("max_turns" if b"max_turns_exceeded" in body else "max_total_tokens")
        return web.Response(body=body, status=answer.status, content_type=answer.content_type)


async def _refuse(_: web.Request) -> web.Response:
    message = "this judge names no base_url, and hosted models are off; PRIME_INFERENCE_URL in `variables` gives it one"
    return web.json_response({"error": {"message": message}}, status=400)


def _with_prompt(group: WorkerGroup) -> Row:
    """A row of the user's may have its prompt in another field, a numeric id or its source's system prompt."""
    row = {"prompt": group.messages} | group.row
    if isinstance(row.get("id"), int):
        row["id"] = str(row["id"])
    own = row["prompt"][:1] if isinstance(row["prompt"], list) else []
    if group.messages[0]["role"] == "system" and not any(message.get("role") == "system" for message in own):
        row.setdefault("system_prompt", group.messages[0]["content"])
    return row


def _kept_exceptions() -> dict[str, BaseException]:
    """From now on, keep the first exception that each trace records, by the trace's id."""
    kept: dict[str, BaseException] = {}
    record_error = vf.Trace.record_error

    def keep(trace: Any, error: Exception) -> None:
        kept.setdefault(trace.id, error)
        record_error(trace, error)

    vf.Trace.record_error = keep
    return kept


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
