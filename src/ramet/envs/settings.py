from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from ramet.envs.builtin.settings import BUILT_IN
from ramet.settings import (
    AnyPath,
    CodeReference,
    Conflicts,
    FilePath,
    Keywords,
    Settings,
    Url,
    code_reference,
    near_config,
    unanchored,
)
from ramet.yaml_files import merge

ONE_SOURCE = "needs exactly one of reward, group_reward, type and url, unless an agent or a judge gives the reward"


def _type(value: object) -> str:
    if isinstance(value, str) and ":" not in value and not value.endswith(".py"):
        if value not in BUILT_IN:
            raise ValueError(f"should be 'file.py:Class' or one of {', '.join(BUILT_IN)}, not {value!r}")
        return str(value)
    return code_reference(value)


def _agent(value: object) -> object:
    return list(map(near_config, value)) if isinstance(value, list) else value and code_reference(value)


class RouteSettings(Settings):
    max_total_sequence_length: PositiveInt | None = None
    """Replaces `policy.max_total_sequence_length` in this environment."""
    max_rollout_turns: PositiveInt | None = None
    """Replaces `grpo.max_rollout_turns` in this environment."""
    chat_template_kwargs: Keywords = Field(default_factory=dict)
    """Laid over `policy.tokenizer.chat_template_kwargs` in this environment."""
    use_chat_template: bool | None = None
    """Replaces `policy.tokenizer.use_chat_template` in this environment."""
    timeout_s: PositiveFloat = 600.0
    """A rollout fails once the environment has held it this long since its last model call, playing or scoring."""
    group_timeout_s: PositiveFloat | None = None
    """The same for a whole group, with its group reward. Null is twice `timeout_s`."""
    max_concurrency: PositiveInt | None = None
    """The most episodes that an agent or a server is given at once. Null is 256, or 16 for an agent program. A low
    limit on open files lowers it."""


class EnvironmentSettings(RouteSettings):
    reward: CodeReference | None = None
    """A function `(answer, row)` that scores one answer, as `file.py:name` or `module:name`."""
    group_reward: CodeReference | None = None
    """A function `(answers, row)` that scores all answers to one prompt."""
    type: Annotated[str, BeforeValidator(_type)] | None = None
    """A subclass of `ramet.Environment`, or the name of a built-in one, whose options may stand beside this key."""
    url: Url | None = None
    """A running Gym resources server, which has the tools and scores the episodes."""
    api_key: str | None = None
    """The bearer token of that server."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the reward function or the class."""
    tools: list[CodeReference] = Field(default_factory=list)
    """Typed functions that the model may call before the reward function gets its answer."""
    agent: Annotated[str | list[str] | None, BeforeValidator(_agent)] = None
    """Plays the episodes through an OpenAI-style URL: a function `(base_url, row)`, or a command as a list."""
    grader_timeout_s: PositiveFloat | None = None
    """Run the reward function in worker processes, and kill a call after this long. Its answer is not scored."""
    server: bool = False
    """Run the environment in a process of its own."""
    requirements: FilePath | None = None
    """A `requirements.txt` or `pyproject.toml`, from which that process gets a venv of its own."""
    cohort_collection_timeout_s: PositiveFloat = 300.0
    """Under `ramet serve`, how long a group that is scored together waits for its last rollout."""

    @property
    def gives_reward(self) -> bool:
        return bool(self.changed("reward", "group_reward", "type", "url", "agent"))

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, values: Any) -> Any:
        if not isinstance(values, dict) or not isinstance(given := values.get("args", {}), dict):
            return values
        if not isinstance(kind := values.get("type"), str) or kind not in BUILT_IN:
            return values | {"args": unanchored(given)}
        model = BUILT_IN[kind][1]
        own = {key: value for key, value in values.items() if key in cls.model_fields and key not in model.model_fields}
        beside = {key: value for key, value in values.items() if key not in own}
        if beside.get("grader_timeout_s", 0) is None:  # As a saved config has it, beside the option in `args`.
            del beside["grader_timeout_s"]
        return own | {"args": model.model_validate(merge(given, beside)).model_dump(mode="json")}

    def conflicts(self) -> Conflicts:
        if len(self.changed("reward", "group_reward", "type", "url")) > 1:
            yield "", ONE_SOURCE
        elif not self.gives_reward:
            yield from self.without_effect("without a reward of its own", "args", "grader_timeout_s", "server")
        elif not (self.reward or self.group_reward):
            yield from self.without_effect("without a reward function", "tools", "grader_timeout_s")
        if self.type in BUILT_IN:
            yield from BUILT_IN[self.type][1].model_validate(self.args).conflicts()
        if self.agent:
            yield from self.without_effect("with an agent, which brings its own", "tools")
            yield from ((name, "cannot be combined with agent") for name in self.changed("type", "url", "server"))
        if self.url:
            yield from self.without_effect("with url", "server", "args")
        else:
            yield from self.without_effect("without url", "api_key")
        if not self.server:
            yield from self.without_effect("without server: true", "requirements")
        if not (self.agent or self.url or self.server):
            yield from self.without_effect("without an agent or a server", "max_concurrency")


class GymSettings(RouteSettings):
    """Any other key is laid over the Gym config, as on Gym's command line."""

    model_config = ConfigDict(extra="allow")

    config_paths: list[Annotated[str, BeforeValidator(near_config)]] = Field(default_factory=list)
    """Gym's YAML files: beside this config, or under a search root."""
    search_dirs: list[AnyPath] = Field(default_factory=list)
    """Roots for Gym's relative paths. They come before `NEMO_GYM_EXTRA_ROOTS`, the working directory and Gym itself."""
    venv: AnyPath | None = None
    """A venv that has `nemo-gym`, for all servers. Null builds venvs from their requirements."""
    python: Annotated[str, BeforeValidator(near_config)] | None = None
    """The version or the interpreter that venvs are built on. Null takes what Gym or the server asks for."""
    package: str = "nemo-gym==0.7.0"
    """What is installed in place of a server's reference to a Gym checkout that is not there."""
    launch_simple_agent: bool = False
    """Run Gym's `simple_agent` itself. By default Ramet plays that part in process, which is much faster."""
    attach: dict[str, Url] = Field(default_factory=dict)
    """Entries that are running already, as `name: URL`."""
    head_url: Url | None = None
    """The head server of a running Gym, which gives the config. Nothing is then launched."""

    def conflicts(self) -> Conflicts:
        if self.head_url:
            yield from self.without_effect("with head_url", "config_paths", "venv", "python", "package")
        elif not self.config_paths and not self.model_extra:
            yield "config_paths", "is required"
        if self.venv:
            yield from self.without_effect("with venv", "python", "package")


class Environments(Settings):
    """Every other key is the name of an environment."""

    model_config = ConfigDict(extra="allow")
    named_section: ClassVar[type[Settings] | None] = EnvironmentSettings
    __pydantic_extra__: dict[str, EnvironmentSettings]

    nemo_gym: GymSettings | None = None

    @property
    def named(self) -> dict[str, EnvironmentSettings]:
        return self.__pydantic_extra__

    def conflicts(self) -> Conflicts:
        if not self.named and self.nemo_gym is None:
            yield "", "needs at least one environment"
        if "vf" in self.named:
            yield "vf", "is reserved for verifiers environments, which are not supported"
