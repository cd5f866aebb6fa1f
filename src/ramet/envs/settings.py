from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from ramet.envs.builtin.settings import BUILT_IN
from ramet.envs.mcp.settings import McpServers
from ramet.envs.openenv.settings import OpenEnvSettings
from ramet.envs.route_settings import RouteSettings
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.model.settings import RewardModelSettings
from ramet.runtime.yaml_files import merge
from ramet.settings import (
    CodeReference,
    Conflicts,
    FilePath,
    Settings,
    Url,
    code_reference,
    near_config,
    unanchored,
)

ONE_SOURCE = (
    "needs exactly one of reward, group_reward, reward_funcs (with or without reward_model), reward_model, type, "
    "url, openenv and workspace.check, unless it has a teacher, or an agent or a judge gives the reward"
)
_SOURCES = ("reward", "group_reward", "type", "url", "openenv")
_WEIGHTED = ("reward_funcs", "reward_model")


def _type(value: object) -> str:
    if isinstance(value, str) and ":" not in value and not value.endswith(".py"):
        if value not in BUILT_IN:
            raise ValueError(f"should be 'file.py:Class' or one of {', '.join(BUILT_IN)}, not {value!r}")
        return str(value)
    return code_reference(value)


def _agent(value: object) -> object:
    return list(map(near_config, value)) if isinstance(value, list) else value and code_reference(value)


def _reward_funcs(value: object) -> object:
    listed = value if isinstance(value, list) else [value]
    for each in listed:
        if isinstance(each, str) and ":" not in each:
            raise ValueError(f"{each!r} should look like 'file.py:name'; a model goes under reward_model")
    return listed


def _reward_model(value: object) -> object:
    return value if value is None or isinstance(value, dict | Settings) else {"model_name": value}


class EnvironmentSettings(RouteSettings):
    reward: CodeReference | None = None
    """A function `(answer, row)` that scores one answer, as `file.py:name` or `module:name`."""
    group_reward: CodeReference | None = None
    """A function `(answers, row)` that scores all answers to one prompt."""
    reward_funcs: Annotated[list[CodeReference], BeforeValidator(_reward_funcs)] = Field(default_factory=list)
    """Reward functions with [TRL's signature](trl.md#reward-functions). The reward is their weighted sum."""
    reward_weights: list[float] | None = None
    """One for each of `reward_funcs`. Null means 1 for each."""
    reward_model: Annotated[RewardModelSettings | None, BeforeValidator(_reward_model)] = None
    """[A sequence classifier](environments.md#reward-models) that scores the conversation, or just its name."""
    type: Annotated[str, BeforeValidator(_type)] | None = None
    """A subclass of `ramet.Environment`, or the name of a built-in one, whose options may stand beside this key."""
    url: Url | None = None
    """A running Gym resources server, which has the tools and scores the episodes."""
    api_key: str | None = None
    """The bearer token of that server."""
    openenv: OpenEnvSettings | None = None
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the reward function or the class."""
    tools: list[CodeReference] = Field(default_factory=list)
    """Typed functions that the model may call before the reward function gets its answer."""
    mcp_servers: McpServers = Field(default_factory=dict)
    """[MCP servers](mcp.md) whose tools the model may call, by name, or the path of a host's JSON file of them."""
    workspace: WorkspaceSettings | None = None
    """[A sandboxed folder](workspace.md) for each episode, with Python and shell tools."""
    agent: Annotated[str | list[str] | None, BeforeValidator(_agent)] = None
    """Plays the episodes through an OpenAI-style URL: a function `(base_url, row)`, or a command as a list."""
    grader_timeout_s: PositiveFloat | None = None
    """Run the reward function in up to eight worker processes, each with its own copy of the module, and kill a call
    after this long. Its answer is not scored."""
    server: bool = False
    """Run the environment in a process of its own."""
    requirements: FilePath | None = None
    """A `requirements.txt` or `pyproject.toml`, from which that process gets a venv of its own."""
    cohort_collection_timeout_s: PositiveFloat = 300.0
    """Under `ramet serve`, how long a group that is scored together waits for its last rollout."""

    @property
    def gives_reward(self) -> bool:
        return bool(self.changed(*_SOURCES, "agent", *_WEIGHTED)) or self.has_check

    @property
    def has_check(self) -> bool:
        return bool(self.workspace and self.workspace.check)

    @property
    def is_weighted(self) -> bool:
        return bool(self.changed(*_WEIGHTED))

    @property
    def references(self) -> list[str]:
        """The user's code that it names."""
        named = [self.reward, self.group_reward, self.type, self.agent, *self.tools, *self.reward_funcs]
        if self.openenv:
            named += [self.openenv.observation, self.openenv.action]
        return [each for each in named if isinstance(each, str) and each not in BUILT_IN]

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(values.get("args", {}), dict):
            return values
        given, kind = values.get("args", {}), values.get("type")
        if not isinstance(kind, str) or kind not in BUILT_IN:
            return values | {"args": unanchored(given)}
        model = BUILT_IN[kind][1]
        own = {key: value for key, value in values.items() if key in cls.model_fields and key not in model.model_fields}
        beside = {key: value for key, value in values.items() if key not in own}
        if beside.get("grader_timeout_s", 0) is None:  # As a saved config has it, beside the option in `args`.
            del beside["grader_timeout_s"]
        return own | {"args": model.model_validate(merge(given, beside)).model_dump(mode="json")}

    def conflicts(self) -> Conflicts:
        if len(self.changed(*_SOURCES)) + self.is_weighted + self.has_check > 1:
            yield "", ONE_SOURCE
        elif self.is_weighted:
            source = self.changed(*_WEIGHTED)[0]
            unusable = self.changed("args", "grader_timeout_s", "agent", "server")
            yield from ((name, f"cannot be combined with {source}") for name in unusable)
        elif not self.gives_reward:
            yield from self.without_effect("without a reward of its own", "args", "grader_timeout_s", "server")
        elif not (self.reward or self.group_reward):
            yield from self.without_effect("without a reward function", "grader_timeout_s")
            if not self.has_check:
                yield from self.without_effect("without a reward function", "tools")
            if self.has_check or self.openenv:
                yield from self.without_effect("without a reward function or a class", "args")
        if self.url or self.openenv:
            yield from self.without_effect("where the server has the tools", "mcp_servers", "workspace")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            yield "reward_weights", f"needs one weight for each of the {len(self.reward_funcs)} reward_funcs"
        if self.type in BUILT_IN:
            yield from BUILT_IN[self.type][1].model_validate(self.args).conflicts()
        if self.agent:
            yield from self.without_effect("with an agent, which brings its own", "tools", "mcp_servers")
            unusable = self.changed("type", "url", "openenv", "server")
            yield from ((name, "cannot be combined with agent") for name in unusable)
            if isinstance(self.agent, str):
                yield from self.without_effect("with an agent function: only a program can run in it", "workspace")
        if self.openenv:
            yield from self.without_effect("with openenv", "server", "on_error")
        if self.url:
            yield from self.without_effect("with url", "server", "args")
        else:
            yield from self.without_effect("without url", "api_key")

    def conflicts_outside_shards(self) -> Conflicts:
        if not self.server:
            yield from self.without_effect("without server: true", "requirements")
        if not (self.agent or self.url or self.openenv or self.server):
            yield from self.without_effect("without an agent or a server", "max_concurrency")
