"""One vLLM server: sampling by token ids, and the routes that change its weights."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ramet.engines.base import Request
from ramet.engines.vllm.completions import choices_in, is_keep_alive, sampled
from ramet.engines.vllm.deadlines import Deadlines
from ramet.engines.vllm.routes import routes_in
from ramet.errors import RunError, Unreachable
from ramet.ids import Ids
from ramet.model.routing import Experts
from ramet.model.source import Gpu
from ramet.records import Turn
from ramet.runtime.coroutines import all_of, uninterrupted
from ramet.runtime.http.client import Client, HttpResponse

TRAINED = "ramet"
"""The weight version of a server that a run has given weights to. One that starts anew has another."""

_COMPLETIONS, _GENERATE = "/v1/completions", "/inference/v1/generate"
_LIKELIEST = 20
_TOKENS_PER_EVENT = 16
# What is left out, a server may fill in from the model's generation config.
_NEUTRAL: dict[str, Any] = {
    "max_tokens": 1,
    "temperature": 1,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
}


@dataclass(frozen=True, slots=True)
class Weights:
    """A version, in a folder that the servers can read unless it is sent to them."""

    version: int
    folder: Path
    is_adapter: bool
    has_fused_experts: bool = False


class Replica:
    """`deaths` counts the server's restarts, as far as they are known. `holds` is the version that it has confirmed.

    `silence_s` is how long a request may make no progress. `gpus` are known only if the run has chosen them.
    """

    def __init__(
        self, client: Client, control: Client, deaths: Callable[[], int] = lambda: 0, silence_s: float = 600
    ) -> None:
        self.name = client.name
        self.started_on = ""
        self.gpus: Sequence[Gpu] = ()
        self.lock = asyncio.Lock()
        self.is_asleep = False
        self.experts: Experts | None = None
        """The model's, with router replay."""
        self.deaths = deaths
        self._client = client
        self._control = control
        self._deadlines = Deadlines(self.name, silence_s)
        self._model = ""
        self._holds: tuple[int, int] | None = None
        self._adapters: set[str] = set()
        self._in_use: Counter[str] = Counter()
        self._calls: set[asyncio.Timeout] = set()
        self._is_marked = self._has_restarted = False
        self._asking = asyncio.Lock()

    @property
    def holds(self) -> int | None:
        return self._holds[0] if self._holds and self._holds[1] == self.deaths() else None

    def confirm(self, version: int, deaths: int) -> None:
        """Record the version of the process that ran after so many deaths."""
        self._holds = version, deaths

    def forget(self) -> None:
        """After a lost call it may be another process, with the weights that it was started on."""
        self._holds = None

    def move(self, url: str) -> None:
        """Turn to the server's replacement. Open calls fail now: a node that has died may never answer, and none may
        go on to a server that still has its initial weights."""
        self._client.url = self._control.url = url
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    async def wait_until_up(self, seconds: float) -> int | None:
        """Returns its context length."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                # The server outlives a crash of its engine for a moment, and lists its models all the same.
                health = await self._call(self._control.get("/health"))
                if health.status >= 500:
                    raise Unreachable(health.complaint())
                cards = (await self._call(self._control.get("/v1/models"))).json()["data"]
                break
            except Unreachable as error:
                if time.monotonic() > deadline:
                    raise RunError(f"{self.name} was not up within {seconds:g} s: {error}") from error
                await asyncio.sleep(0.5)
        self._adapters = {card["id"] for card in cards if card.get("parent")}
        if self._model not in self._adapters:
            self._model = cards[0]["id"]
        self.started_on = str(cards[0].get("root"))
        length: int | None = cards[0].get("max_model_len")
        return length

    async def generate(
        self, request: Request, end_ids: frozenset[int], on_tokens: Callable[[], None] = lambda: None
    ) -> Turn:
        """All its tokens count as of the version at its start, although an update may come in between."""
        await self._notice_a_restart()
        sampling = request.sampling
        version = self.holds or 0
        fields = {
            "max_tokens": request.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "seed": request.seed,
            "stop": sorted(set(request.stop_strings)),
            "stop_token_ids": sorted(end_ids | request.stop_token_ids),
            "logprobs": 0,
            "stream_interval": _TOKENS_PER_EVENT,
        }
        prompt = list(request.prompt_ids)
        if self.experts is None:
            path, body = _COMPLETIONS, _NEUTRAL | fields | {"prompt": prompt, "return_token_ids": True}
        else:  # A stream of completions has no routes.
            fields["routed_experts_prompt_start"] = request.routes_from
            path, body = _GENERATE, {"token_ids": prompt, "sampling_params": _NEUTRAL | fields}
        choices = await self._ask(self._client, path, body | {"stream": True}, on_tokens)
        ids, logprobs, reason = sampled(choices, self.name)
        if not ids or len(ids) != len(logprobs) or not all(map(math.isfinite, logprobs)):
            raise RunError(f"{self.name} gave {len(ids)} tokens with the log-probabilities {logprobs!r:.100}")
        routes = (routes_in(choices[-1], request, len(ids), self.experts, self.name),) if self.experts else ()
        return Turn(Ids(request.prompt_ids), Ids(ids), logprobs, (version,) * len(ids), reason, routes=routes)

    async def next_token_probs(self, prompt: tuple[int, ...], token_ids: Sequence[int]) -> list[float]:
        """A token that is not among the likeliest gets 0."""
        await self._notice_a_restart()
        likeliest = await self._next_token(prompt)
        return [math.exp(likeliest.get(f"token_id:{token}", -math.inf)) for token in token_ids]

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token after the first."""
        (choice,) = await self._complete(prompt=token_ids, prompt_logprobs=0, client=self._control)
        found = choice["prompt_logprobs"]
        return [each[str(token)]["logprob"] for token, each in zip(token_ids[1:], found[1:], strict=True)]

    async def logprobs_by_sampling(self, token_ids: Sequence[int]) -> list[float]:
        """The same with a request for each, as vLLM does not score a prompt with an adapter on the output head."""

        async def at(position: int) -> float:
            token = token_ids[position]
            found = await self._next_token(token_ids[:position], client=self._control, logprob_token_ids=[token])
            return found[f"token_id:{token}"]

        return await all_of(map(at, range(1, len(token_ids))))

    async def try_adapter(self, weights: Weights, prompt: Sequence[int]) -> list[float]:
        """The log-probabilities of the likeliest next tokens with an adapter that nothing else is sampled with."""
        await self._add_adapter(weights)
        found = await self._next_token(prompt, model=weights.folder.name)
        await self.post("/v1/unload_lora_adapter", lora_name=weights.folder.name)
        return sorted(found.values())[-_LIKELIEST:]

    async def _next_token(self, prompt: Sequence[int], **fields: Any) -> dict[str, float]:
        (choice,) = await self._complete(prompt=prompt, logprobs=_LIKELIEST, return_tokens_as_token_ids=True, **fields)
        found: dict[str, float] = choice["logprobs"]["top_logprobs"][0]
        return found

    async def weight_version(self) -> str | None:
        """None without development mode, where the weights cannot change either."""
        answer = await self._call(self._control.get("/weight_info"))
        return answer.json().get("weight_version") if answer.status == 200 else None

    async def _notice_a_restart(self) -> None:
        """One would have broken any open call. Between calls it only leaves the server with its first weights."""
        async with self._asking:
            if self._is_marked and not self._in_use.total():
                self._has_restarted = await self.weight_version() != TRAINED
            if self._has_restarted:
                raise Unreachable(f"{self.name} has been restarted")

    async def sleep(self, *, keep_weights: bool) -> None:
        """It gives up its GPU memory until the next `load`."""
        await self.post(f"/sleep?level={1 if keep_weights else 2}&mode=keep")
        self.is_asleep = True

    async def load(self, weights: Weights, send: Callable[[], Awaitable[None]] | None = None) -> None:
        """`send` takes the place of the folder."""
        with self._deadlines.paused():
            if weights.is_adapter:
                await uninterrupted(self._load_adapter(weights))
            else:
                await uninterrupted(self._load_model(send or partial(self._read, weights.folder)))

    async def _load_model(self, fill: Callable[[], Awaitable[None]]) -> None:
        answer = await self._call(self._control.post("/update_weight_version", {"new_version": TRAINED}))
        self._is_marked = answer.status == 200
        self._has_restarted = False
        if self.is_asleep:
            # The cache comes last, which leaves room for the loading. With it, the server resumes.
            await self.post("/wake_up?tags=weights")
            await fill()
            await self._empty_cache()
            await self.post("/wake_up?tags=kv_cache")
            self.is_asleep = False
            return
        # A plain pause would abort the running requests, which then come back cut short with the status 200.
        await self.post("/pause?mode=keep")
        try:
            await fill()
            await self._empty_cache()
        except (RunError, Unreachable):
            with suppress(RunError, Unreachable):
                await self.post("/resume")
            raise
        await self.post("/resume")

    async def _read(self, folder: Path) -> None:
        await self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})

    async def _empty_cache(self) -> None:
        """The prefix cache does not know which weights filled it."""
        if not (await self.post("/reset_prefix_cache?reset_running_requests=true")).json()["success"]:
            raise RunError(f"{self.name} could not empty its prefix cache, which holds state of the old weights")

    async def _load_adapter(self, weights: Weights) -> None:
        """Each version has a name of its own, so no request is paused and no cached state is mistaken."""
        if self.is_asleep:
            await self.post("/wake_up")
        name = weights.folder.name
        if name not in self._adapters:
            await self._add_adapter(weights)
        self._adapters.add(name)
        self._model = name
        run = name.rpartition("-")[0]
        for old in [each for each in self._adapters - {name} if each.startswith(run) and not self._in_use[each]]:
            self._adapters.remove(old)
            await self.post("/v1/unload_lora_adapter", lora_name=old)
        self.is_asleep = False

    async def _add_adapter(self, weights: Weights) -> None:
        place = {"lora_name": weights.folder.name, "lora_path": str(weights.folder)}
        await self.post("/v1/load_lora_adapter", **place, is_3d_lora_weight=weights.has_fused_experts)

    def uses(self, weights: Weights) -> bool:
        return weights.folder.name in self._adapters

    async def post(self, path: str, **body: Any) -> HttpResponse:
        return _accepted(path, await self._call(self._control.post(path, body)))

    async def post_if_served(self, path: str, **body: Any) -> Any:
        """None from a vLLM that lacks the route."""
        answer = await self._call(self._control.post(path, body))
        return None if answer.status == 404 else _accepted(path, answer).json()

    async def get(self, path: str) -> Any:
        return _accepted(path, await self._call(self._control.get(path))).json()

    async def _call(self, call: Awaitable[HttpResponse]) -> HttpResponse:
        try:
            async with asyncio.timeout(None) as limit:
                self._calls.add(limit)
                try:
                    return await call
                finally:
                    self._calls.remove(limit)
        except TimeoutError as error:
            raise Unreachable(f"{self.name} has been replaced") from error

    async def _complete(self, client: Client | None = None, **fields: Any) -> list[Any]:
        return await self._ask(client or self._client, _COMPLETIONS, _NEUTRAL | fields, lambda: None)

    async def _ask(self, client: Client, path: str, fields: dict[str, Any], on_tokens: Callable[[], None]) -> list[Any]:
        """Gives the choice, in pieces if it is streamed."""
        body = {"model": self._model} | fields
        self._in_use[body["model"]] += 1
        try:
            async with self._deadlines.request() as hear:

                def on_data(data: bytes) -> None:
                    if not is_keep_alive(data):
                        hear()
                        on_tokens()

                answer = await self._call(client.watched_post(path, body, on_data))
        finally:
            self._in_use[body["model"]] -= 1
        return choices_in(answer)


def _accepted(path: str, answer: HttpResponse) -> HttpResponse:
    if answer.status >= 500:
        raise Unreachable(answer.complaint())
    if answer.status >= 300:
        needs = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora" if "lora" in path else "VLLM_SERVER_DEV_MODE=1"
        raise RunError(answer.complaint() + f". Start it with {needs}" * (answer.status == 404))
    return answer
