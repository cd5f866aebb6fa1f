"""Typed functions as tools: their schemas for the model, and checked calls."""

import inspect
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from ramet.envs.calling import call
from ramet.envs.tool_faults import Doubts, ToolFaults
from ramet.errors import ConfigError, Outage, describe
from ramet.records import Tool

logger = logging.getLogger(__name__)

_MAX_ERROR_LENGTH = 300


class ToolError(Exception):
    """A call went wrong in a way that the model should read about."""

    def for_model(self) -> str:
        return f"Error: {self}"


class ServerToolError(ToolError):
    """In a server's own words, which the model is shown as they are."""

    def for_model(self) -> str:
        return str(self)


class Toolbox:
    """Typed functions by their names."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.schemas: list[Tool] = []
        self._tools: dict[str, tuple[Callable[..., Any], type[BaseModel], bool]] = {}
        self._faults = ToolFaults()
        self._reported: set[tuple[str, type]] = set()
        for function in functions:
            name = getattr(function, "__name__", "")
            if not name.isidentifier() or name in self._tools:
                raise ConfigError(f"has a tool without a name of its own: {name or function}")
            documented = docstring_parser.parse(inspect.getdoc(function) or "")
            if not documented.description:
                raise ConfigError(f"has a tool {name} without a docstring, which is how the model learns its use")
            model = _arguments_model(function, {each.arg_name: each.description for each in documented.params})
            self._tools[name] = function, model, "episode" in inspect.signature(function).parameters
            parameters = model.model_json_schema(schema_generator=_WithoutTitles)
            parameters = {
                key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")
            }
            described = {"name": name, "description": documented.description.strip(), "parameters": parameters}
            self.schemas.append({"type": "function", "function": described})

    @property
    def has_async_tools(self) -> bool:
        return any(inspect.iscoroutinefunction(function) for function, _, _ in self._tools.values())

    async def run(self, name: str, arguments: Any, episode: object, doubts: Doubts) -> str:
        """The result as text. Raises `ToolError` for a fault of the model, and `Outage` for any other."""
        if name not in self._tools:
            raise ToolError(f"there is no tool {name!r:.60}; the tools are {', '.join(self._tools)}")
        function, model, takes_episode = self._tools[name]
        try:
            checked = model.model_validate(arguments)
        except ValidationError as failure:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in failure.errors())
            raise ToolError(f"wrong arguments for {name}: {'; '.join(problems)}"[:_MAX_ERROR_LENGTH]) from failure
        values = {str(model.model_fields[key].alias): getattr(checked, key) for key in checked.model_fields_set}
        try:
            result = await call(partial(function, **values, **({"episode": episode} if takes_episode else {})))
            text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
        except Exception as error:
            if not self._faults.shows_error(error, name, arguments, doubts):
                raise Outage(f"the tool {name} failed: {describe(error)}") from error
            if (name, type(error)) not in self._reported:
                self._reported.add((name, type(error)))
                logger.info("The tool %s raised %s, which the model is told.", name, describe(error), exc_info=error)
            raise ToolError(describe(error)[:_MAX_ERROR_LENGTH]) from error
        self._faults.succeeded(name)
        return text.encode(errors="replace").decode()


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _arguments_model(function: Callable[..., Any], descriptions: dict[str, str | None]) -> type[BaseModel]:
    hints = get_type_hints(function, localns={"Episode": Any}, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "episode":
            continue
        if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"has a tool {function.__name__} whose parameter {name} needs a type and a keyword")
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, so that a parameter may be called `json` or `copy` like an attribute of the model.
        described: dict[str, Any] = {"description": descriptions[name]} if descriptions.get(name) else {}
        fields[f"argument_{name}"] = hints[name], Field(default, alias=name, **described)
    return create_model(function.__name__, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
