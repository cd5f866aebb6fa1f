"""A function's schema and checked arguments, from its types and its docstring."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from ramet.envs.calling import call
from ramet.errors import BadInput, ConfigError
from ramet.records import Tool


class TypedFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        name = function.__name__
        documented = docstring_parser.parse(inspect.getdoc(function) or "")
        if not documented.description:
            raise ConfigError(f"has a tool {name} without a docstring, which is how the model learns its use")
        self.is_async = inspect.iscoroutinefunction(function)
        self._function = function
        self._takes_episode = "episode" in inspect.signature(function).parameters
        self._model = _arguments_model(function, {each.arg_name: each.description for each in documented.params})
        parameters = self._model.model_json_schema(schema_generator=_WithoutTitles)
        parameters = {key: value for key, value in parameters.items() if key not in ("title", "additionalProperties")}
        described = {"name": name, "description": documented.description.strip(), "parameters": parameters}
        self.schema: Tool = {"type": "function", "function": described}

    def keywords(self, arguments: Any, episode: object) -> dict[str, Any]:
        """Raises `BadInput` if the arguments do not fit."""
        try:
            checked = self._model.model_validate(arguments)
        except ValidationError as failure:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in failure.errors())
            raise BadInput("; ".join(problems)) from failure
        values = {str(self._model.model_fields[key].alias): getattr(checked, key) for key in checked.model_fields_set}
        return values | {"episode": episode} if self._takes_episode else values

    async def text_for(self, keywords: dict[str, Any]) -> str:
        result = await call(partial(self._function, **keywords))
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()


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
