"""One replica of a shard, as the run sees it: started, followed, and replaced when it dies.

An instance reports every second. It is given groups only while its latest report says that all its servers are up and
no call to it has been lost since. It relays nothing to a restarted server until the run has answered the report of that
death, so an episode whose session is gone always finds out.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ramet.envs.runner import ManagedEpisode, Results
from ramet.envs.settings import EnvironmentSettings
from ramet.errors import ConfigError, Outage, Unreachable
from ramet.gateway.services import Services
from ramet.integrations.gym.provider import GymProvider
from ramet.integrations.gym.settings import GymSettings
from ramet.integrations.verifiers.provider import Member, VerifiersProvider
from ramet.integrations.verifiers.settings import VerifiersSettings
from ramet.providers.base import Provider, Providers
from ramet.providers.python import PythonProvider
from ramet.runtime.coroutines import cancel, uninterrupted, within
from ramet.runtime.processes.child import Output
from ramet.runtime.servers.launcher import Fleet, log_file
from ramet.settings import Settings

logger = logging.getLogger(__name__)

REPORT_PERIOD_S = 1.0

_LONGEST_PAUSE_S = 30


class ShardContents(Settings):
    """Both ends build the same providers from this: the instance to launch the servers, and the run to call them."""

    gym: GymSettings | None
    python: dict[str, EnvironmentSettings]
    vf: dict[str, VerifiersSettings]
    tokenizer: str
    variables: dict[str, Any]
    """Gym's top-level keys, of which the launcher reads some."""

    def providers(self, gym: GymProvider | None, members: Mapping[str, Mapping[str, Member]]) -> Providers:
        """`members` are those of each `verifiers` package, and are needed only to call them."""
        providers: list[Provider] = [PythonProvider(name, settings, None) for name, settings in self.python.items()]
        for name, settings in self.vf.items():
            providers.append(VerifiersProvider(name, settings, self.tokenizer, members.get(name, {})))
        return Providers([*providers, gym] if gym else providers)


@dataclass(frozen=True, slots=True)
class Report:
    """`servers` gives each one's URL at the relay and its process id, once all have started."""

    node: str
    address: str
    servers: dict[str, tuple[str, int]]
    down: list[str]
    deaths: int
    lines: list[tuple[str, str]]
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class InstanceSpec:
    """How an instance comes about. `run` runs its process under a life's id, and says how that has ended."""

    job: dict[str, Any]
    run: Callable[[str, Output], Awaitable[str]]
    providers: Callable[[], Providers]
    services: Callable[[dict[str, str], Fleet], Services]
    log_dir: Path
    startup_timeout_s: float
    silence_timeout_s: float


@dataclass(slots=True)
class _Life:
    ended: "asyncio.Future[None]"
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    fleet: Fleet = field(default_factory=Fleet)
    report: Report | None = None
    heard: asyncio.Event = field(default_factory=asyncio.Event)
    providers: Providers | None = None
    suspect: bool = False


class Instance:
    """`changed` is called whenever it goes up or down, or may have."""

    def __init__(self, label: str, spec: InstanceSpec, changed: Callable[[], None]) -> None:
        self.label = label
        self.spec = spec
        self.in_flight = 0
        self.counts: Counter[str] = Counter()
        self.seconds = 0.0
        self.failed_starts = 0
        """How many starts in a row have failed. `cause` says why the last process ended."""
        self.cause = ""
        self._changed = changed
        self._life = _Life(asyncio.get_running_loop().create_future())
        self._outputs: dict[str, Output] = {}

    @property
    def life_id(self) -> str:
        return self._life.id

    @property
    def report(self) -> Report | None:
        return self._life.report

    @property
    def started(self) -> bool:
        return self._life.providers is not None and not self._life.ended.done()

    @property
    def up(self) -> bool:
        life = self._life
        return self.started and not life.suspect and life.report is not None and not life.report.down

    async def play(self, name: str, episodes: Sequence[ManagedEpisode]) -> tuple[Results, bool]:
        """The results, and whether they depend on each other. A lost node sends no word, so its death is raced."""
        life = self._life
        started = time.monotonic()
        assert life.providers is not None
        environment = life.providers.environments[name].runner
        playing = asyncio.ensure_future(environment.run_rollouts(episodes))
        self.in_flight += len(episodes)
        results: Results
        try:
            waited: list[asyncio.Future[Any]] = [playing, life.ended]
            await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
            if not playing.done():
                raise Outage(f"the instance {self.label} was lost")
            results = playing.result()
        except Exception as error:
            results = [error] * len(episodes)
        finally:
            self.in_flight -= len(episodes)
            if not playing.done():
                await cancel([playing])
        life.suspect |= any(isinstance(result, Unreachable) for result in results)
        self.counts.update(groups=1, outages=int(any(isinstance(result, Outage | Unreachable) for result in results)))
        self.seconds += time.monotonic() - started
        return results, environment.scores_together

    def hear(self, report: Report) -> None:
        life = self._life
        before = life.report
        for name, line in report.lines:
            self._output(name).write([line])
        if report.deaths > life.fleet.deaths:
            down = ", ".join(report.down) or "a server"
            logger.warning("In the instance %s, %s is being restarted.", self.label, down)
            self.counts["server_restarts"] += report.deaths - life.fleet.deaths
        news = life.suspect or before is None or (before.down, before.servers) != (report.down, report.servers)
        life.report = report
        life.fleet.deaths = report.deaths
        life.suspect = False
        life.heard.set()
        if news:
            self._changed()

    async def supervise(self) -> None:
        """Ends only by being cancelled, which stops the instance."""
        while True:
            life = self._life
            self.cause = await self._live(life)
            self.failed_starts = 0 if life.providers is not None else self.failed_starts + 1
            self.counts["replacements"] += not self.failed_starts
            self._changed()
            await asyncio.sleep(min(2**self.failed_starts - 1, _LONGEST_PAUSE_S))
            logger.warning("The instance %s is being replaced: it %s", self.label, self.cause)

    async def _live(self, life: _Life) -> str:
        output = self._output("instance")
        running = asyncio.ensure_future(self.spec.run(life.id, output))
        running.add_done_callback(lambda _: life.heard.set())
        providers = self.spec.providers()
        try:
            return await self._follow(life, running, providers, output)
        finally:
            life.ended.set_result(None)
            self._changed()
            await uninterrupted(cancel([running]))
            await uninterrupted(providers.close())
            self._life = _Life(asyncio.get_running_loop().create_future())

    async def _follow(self, life: _Life, running: "asyncio.Future[str]", providers: Providers, output: Output) -> str:
        spec = self.spec
        deadline = time.monotonic() + spec.startup_timeout_s
        # Periods are counted, not timed, so that a run that was itself held up does not blame its instances.
        silences = 0
        while not running.done():
            life.heard.clear()
            if life.providers is None and life.report and life.report.servers:
                try:
                    urls = {name: url for name, (url, _) in life.report.servers.items()}
                    await providers.connect(spec.services(urls, life.fleet))
                except ConfigError as error:
                    return f"cannot be reached: {error}"
                life.providers = providers
                self.failed_starts = 0
                self._changed()
            if life.providers is None and time.monotonic() > deadline:
                return f"did not start within {spec.startup_timeout_s:g} s. {output.tail()}"
            try:
                await within(2 * REPORT_PERIOD_S, life.heard.wait())
                silences = 0
            except TimeoutError:
                life.suspect = True
                silences += life.report is not None
                if 2 * silences * REPORT_PERIOD_S >= spec.silence_timeout_s:
                    return f"has not reported for {spec.silence_timeout_s:g} s"
        return f"failed: {life.report.failure}" if life.report and life.report.failure else running.result()

    def _output(self, server: str) -> Output:
        if server not in self._outputs:
            path = log_file(self.spec.log_dir, server)
            self._outputs[server] = Output(f"{self.label}:{server}", path)
        return self._outputs[server]
