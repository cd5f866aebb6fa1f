import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PositiveInt

from ramet.envs.route_settings import RouteSettings
from ramet.settings import AnyPath, Conflicts, Keywords, folder_of, near_config


def _environment_name(value: object) -> object:
    if not isinstance(value, str):
        return value
    source = value.partition(":")[0]
    if not source.endswith(".py"):
        return str(value)
    path = (folder_of(value) / Path(source).expanduser()).resolve()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return f"{path}{value.removeprefix(source)}"


class VerifiersSettings(RouteSettings):
    environment_name: Annotated[str, Field(min_length=1), BeforeValidator(_environment_name)]
    """An installed module or a `file.py`, with a classic `load_environment` or a v1 taskset. `module:name` calls
    another function or class for a classic environment."""
    environment_config: Annotated[Keywords, BeforeValidator(lambda value: {} if value is None else value)] = Field(
        default_factory=dict
    )
    """Classic: the arguments of `load_environment`. v1: the environment's config, with `taskset`, `agent` and so on."""
    packages: list[Annotated[str, BeforeValidator(near_config)]] = Field(default_factory=list)
    """Requirements, or folders of projects, from which the worker's venv is built. Classic environments need
    `verifiers==0.3.1` among them."""
    python: Annotated[str, BeforeValidator(near_config)] | None = None
    """The version or the interpreter that this venv is built on. Null takes Ramet's."""
    venv: AnyPath | None = None
    """An existing venv, in place of `packages`. With neither, the worker runs on Ramet's own interpreter."""
    variables: dict[str, Annotated[str, BeforeValidator(str)]] = Field(default_factory=dict)
    """Environment variables for the worker, such as a judge's key."""
    max_train_rows: PositiveInt | None = None
    """Take only this many training rows, of each member of a group. An endless taskset needs it."""
    max_eval_rows: PositiveInt | None = None
    """Take only this many evaluation rows. Without `eval_taskset`, v1 holds out this many of its first tasks."""
    eval_taskset: Keywords | None = None
    """v1: laid over `environment_config.taskset` to get the evaluation rows; for example `{split: test}`."""
    rollouts_per_episode: PositiveInt = 1
    """v1: how many traces of trained agents an episode has. Each is one of its prompt's rollouts, and is compared
    with those of the same agent. See [Self-play](verifiers.md#self-play)."""
    client: Literal["eval", "train"] = "eval"
    """v1: with `train`, `verifiers` renders prompts and parses replies itself. Tokens are exact with both."""
    renderer: Keywords | None = None
    """v1: the `train` client's renderer config. Null lets it choose by the tokenizer's name."""

    def conflicts(self) -> Conflicts:
        if self.venv:
            yield from self.without_effect("with venv", "packages")
            if not (self.venv / "bin" / "python").exists():
                yield "venv", f"{self.venv} has no bin/python"
        if not self.packages:
            yield from self.without_effect("without packages", "python")
        if self.client == "eval":
            yield from self.without_effect("unless client is train", "renderer")
        else:
            yield from self.without_effect(
                "with client: train", "chat_template_kwargs", "use_chat_template", "parse_reasoning"
            )
        if "task" in (self.eval_taskset or ()):
            yield "eval_taskset.task", "has no effect, as all rows are scored by environment_config.taskset.task"


def _named(value: Any) -> Any:
    if not isinstance(value, dict) or all(isinstance(each, dict) for each in value.values()):
        return {} if value is None else value
    module = re.split("[:@]", str(value.get("environment_name", "")))[0].removesuffix(".py")
    return {re.split("[./]", module)[-1] or "vf": value}


NamedVerifiers: TypeAlias = Annotated[dict[str, VerifiersSettings], BeforeValidator(_named)]
