"""Plays episodes against an OpenEnv server. The reward is the sum of the steps' rewards."""

import logging
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from ramet.envs.calling import call
from ramet.envs.openenv import translation
from ramet.envs.openenv.pool import SessionPool
from ramet.envs.openenv.session import InvalidAction, Session, StepRaised
from ramet.envs.runner import ManagedEpisode, Results, Runner
from ramet.errors import BadInput, Declined, NotScored
from ramet.records import Row, Score
from ramet.runtime.seeds import seed_of

logger = logging.getLogger(__name__)

_SEEDS = 2**31
"""Every common generator takes a seed below this."""
_NOTHING_SEEN = "(no observation)"


@dataclass(slots=True)
class _Progress:
    session: Session
    seed: Any = None
    opening: str = ""
    """A hash of the first observation, as the model was shown it."""
    observation: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    steps: int = 0
    done: bool = False
    is_over: bool = False


class OpenEnvRunner(Runner):
    """`show` and `parse` are the user's functions for observations and actions. `connect` comes before any episode."""

    def __init__(
        self, name: str, reset: Mapping[str, Any], show: Callable[..., Any] | None, parse: Callable[..., Any] | None
    ) -> None:
        self._name = name
        self._reset = reset
        self._show = show
        self._parse = parse
        self._warned: set[str] = set()

    def connect(self, pool: SessionPool, schema: translation.ActionSchema) -> None:
        self._pool = pool
        self._schema = schema
        self._style = "text" if self._parse else schema.style

    def check_row(self, row: Row) -> None:
        if not isinstance(row.get("reset"), dict | None):
            raise BadInput(f"reset should be an object with the reset's arguments, not {row['reset']!r:.60}")
        if row.get("tools") or (row.get("responses_create_params") or {}).get("tools"):
            raise BadInput("it has tools, but those of an OpenEnv environment come from its server")

    def recall(self, episode: ManagedEpisode, details: Mapping[str, Any]) -> None:
        episode.state["saved"] = details

    async def run_rollouts(self, episodes: Sequence[ManagedEpisode]) -> Results:
        results = await super().run_rollouts(episodes)
        if len({each.details["opening"] for each in results if isinstance(each, Score)}) > 1:
            self._warn_once(
                "begins a prompt's rollouts with different observations, though they have the same seed. If these are "
                "different problems, the advantages are noisier, and the rollouts cannot be rescored"
            )
        return results

    async def play(self, episode: ManagedEpisode) -> None:
        if episode.closed:
            return
        try:
            async with self._pool.session(episode) as session:
                episode.state["progress"] = _Progress(session)
                await super().play(episode)
        finally:
            episode.close()

    async def start(self, episode: ManagedEpisode) -> None:
        progress, saved = _progress(episode), episode.state.get("saved")
        seed = (saved or {}).get("seed", episode.group_seed % _SEEDS)
        # A table gives a row null for each argument that only other rows have.
        own = {name: value for name, value in (episode.row.get("reset") or {}).items() if value is not None}
        arguments = {"seed": seed, **self._reset, **own}
        progress.observation, _, done = await progress.session.reset(arguments)
        if done:
            raise NotScored(f"the episode was done at its reset: {progress.observation!r:.200}")
        progress.seed = arguments["seed"]
        text = await self._text(episode, translation.observation_text)
        progress.opening = f"{seed_of(text):x}"
        if saved is not None and saved.get("opening") != progress.opening:
            raise Declined("the environment does not begin with the observation that the saved rollout answered")
        _add_to_prompt(episode, text)
        if self._style == "fields":
            episode.tools = [self._schema.tool]
        elif self._style == "tools":
            episode.tools = translation.listed_tools((await progress.session.step(translation.LIST_TOOLS)).observation)

    async def rollout(self, episode: ManagedEpisode) -> None:
        progress = _progress(episode)
        while not progress.is_over and not episode.truncated:
            await episode.generate()
            # Text that was cut short is still played, or running into the limit would dodge every penalty.
            if episode.truncated and self._style != "text":
                return
            if self._style != "text" and episode.messages[-1].get("tool_calls"):
                await self.run_tools(episode)
            elif self._style == "tools":
                return
            else:
                await self._answer_text(episode)

    async def call_tool(self, episode: ManagedEpisode, name: str, arguments: dict[str, Any]) -> str:
        if _progress(episode).is_over:
            return "The episode is over."
        if self._style == "fields":
            await self._step(episode, arguments)
            return await self._text(episode, translation.observation_text)
        await self._step(episode, {"type": "call_tool", "tool_name": name, "arguments": arguments})
        failure = translation.tool_failure(_progress(episode).observation)
        if failure is not None:
            raise InvalidAction(failure)
        return await self._text(episode, translation.result_text)

    async def score(self, episode: ManagedEpisode) -> Score:
        progress = _progress(episode)
        metrics = {"steps": progress.steps, "done": progress.done}
        return Score(progress.reward, metrics=metrics, details={"seed": progress.seed, "opening": progress.opening})

    async def _answer_text(self, episode: ManagedEpisode) -> None:
        try:
            await self._step(episode, await self._action(episode))
            text = await self._text(episode, translation.observation_text)
        except InvalidAction as error:
            episode.tool_errors += 1
            text = error.for_model()
        if text or not _progress(episode).is_over:
            episode.messages.append({"role": "user", "content": text or _NOTHING_SEEN})

    async def _action(self, episode: ManagedEpisode) -> dict[str, Any]:
        if self._style == "fields":
            return translation.written_action(episode.answer)
        if self._parse is None:
            return dict.fromkeys(self._schema.fields, episode.answer)
        action = await call(self._parse, episode.answer, deepcopy(_progress(episode).observation))
        if isinstance(action, str):
            raise InvalidAction(action)
        if not isinstance(action, Mapping):
            raise NotScored(f"openenv.action gave {action!r:.60}, which is neither a mapping nor text")
        return dict(action)

    async def _step(self, episode: ManagedEpisode, action: dict[str, Any]) -> None:
        progress = _progress(episode)
        try:
            progress.observation, reward, progress.done = await progress.session.step(action)
        except InvalidAction as error:
            if isinstance(error, StepRaised):
                self._warn_once("raised in a step, which the model is told as an invalid action", f": {error}")
            progress.is_over = error.final
            raise
        progress.reward += reward
        progress.steps += 1
        progress.is_over = progress.done

    async def _text(self, episode: ManagedEpisode, default: Callable[[Mapping[str, Any]], str]) -> str:
        """Of the latest observation."""
        observation = _progress(episode).observation
        if self._show is None:
            return default(observation)
        text = await call(self._show, deepcopy(observation), episode.row)
        if not isinstance(text, str):
            raise NotScored(f"openenv.observation gave {text!r:.60}, which is not text")
        return text

    def _warn_once(self, finding: str, example: str = "") -> None:
        if finding not in self._warned:
            self._warned.add(finding)
            logger.warning("The environment %r %s%s.", self._name, finding, example)


def _progress(episode: ManagedEpisode) -> _Progress:
    progress: _Progress = episode.state["progress"]
    return progress


def _add_to_prompt(episode: ManagedEpisode, text: str) -> None:
    """Within the last user message, since many chat templates refuse two in a row."""
    if not text:
        return
    last = episode.messages[-1]
    if last["role"] == "user":
        episode.messages[-1] = last | {"content": f"{last['content']}\n\n{text}".lstrip()}
    else:
        episode.messages.append({"role": "user", "content": text})
