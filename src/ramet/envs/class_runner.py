"""Runs a subclass of `ramet.Environment`, in whichever process holds it. Only its documented members are touched."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

from ramet.envs.base import Environment, Reward
from ramet.envs.calling import call
from ramet.envs.lifetime import Lifetime
from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.envs.tools import Toolbox
from ramet.errors import ConfigError
from ramet.records import Row

_ASYNC_METHODS = ("start", "rollout", "respond", "release", "run_rollouts", "close")
_REMEMBERED_DELEGATES = 256


class ClassRunner(Runner):
    """Calls the environment's methods. Those that it inherits come back to the `default_` ones here."""

    default_run_rollouts = Runner.run_rollouts
    default_play = Runner.play
    default_rollout = Runner.rollout
    default_run_tools = Runner.run_tools

    def __init__(self, environment: Environment, outer: "ClassRunner | None" = None) -> None:
        self.environment = environment
        self.toolbox = Toolbox([*environment.tools, *_marked_tools(environment)])
        self.overridden = {
            name
            for name in (*_ASYNC_METHODS, "check_row", "play", "run_tools")
            if getattr(getattr(environment, name), "__func__", None) is not getattr(Environment, name)
        }
        self.scores_together = "run_rollouts" in self.overridden
        self.needs_release = "release" in self.overridden
        self.lifetimes: dict[ManagedEpisode, Lifetime] = {}
        self.toolsets = outer.toolsets if outer else ()
        self._outer = outer or self
        self._delegates: dict[int, ClassRunner] = {}

    @classmethod
    def of_class(cls, target: Any, arguments: dict[str, Any]) -> Self:
        if not (isinstance(target, type) and issubclass(target, Environment)):
            raise ConfigError("is not a subclass of ramet.Environment")
        if target.score is Environment.score and target.run_rollouts is Environment.run_rollouts:
            raise ConfigError("defines neither score nor run_rollouts")
        for method in _ASYNC_METHODS:
            if not inspect.iscoroutinefunction(getattr(target, method)):
                raise ConfigError(f"should define {method} with `async def`")
        return cls(target(**arguments))

    def runner_of(self, environment: Environment) -> "ClassRunner":
        """An environment may delegate an episode to another instance, which plays it with its own toolbox."""
        if environment is self.environment:
            return self
        if id(environment) not in self._delegates:
            if len(self._delegates) >= _REMEMBERED_DELEGATES:
                self._delegates.clear()
            self._delegates[id(environment)] = ClassRunner(environment, self)
        return self._delegates[id(environment)]

    def check_row(self, row: Row) -> None:
        self.environment.check_row(row)

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        return await self.environment.run_rollouts(episodes)

    async def play(self, episode: ManagedEpisode) -> None:
        await self.environment.play(episode)

    async def start(self, episode: ManagedEpisode) -> None:
        outer = self._outer
        if "start" in self.overridden and outer.needs_release and episode not in outer.lifetimes:
            outer.lifetimes[episode] = Lifetime(episode, self.environment, outer.environment)
            await outer.lifetimes[episode].started()
        else:
            await self.environment.start(episode)

    async def rollout(self, episode: ManagedEpisode) -> None:
        await self.environment.rollout(episode)

    async def respond(self, episode: ManagedEpisode) -> str | None:
        return await self.environment.respond(episode)

    async def run_tools(self, episode: ManagedEpisode) -> None:
        await self.environment.run_tools(episode)

    async def score(self, episode: ManagedEpisode) -> Reward:
        reward: Reward = await call(self.environment.score, episode)
        return reward

    async def release(self, episode: ManagedEpisode) -> None:
        if episode in self.lifetimes:
            await self.lifetimes.pop(episode).release()
        else:
            await self.environment.release(episode)

    async def close(self) -> None:
        await self.environment.close()


def _marked_tools(environment: Environment) -> list[Any]:
    kind = type(environment)
    names = dict.fromkeys(name for owner in reversed(kind.__mro__) for name in vars(owner))
    marked = [name for name in names if getattr(getattr(kind, name, None), "_is_tool", None) is True]
    return [getattr(environment, name) for name in marked]
