"""Typed functions as tools: their schemas for the model, and checked calls."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ramet.envs.tool_faults import SuspectCalls, ToolFaults
from ramet.errors import BadInput, ConfigError, Outage, describe
from ramet.records import Tool

if TYPE_CHECKING:
    from ramet.envs.typed_functions import TypedFunction

logger = logging.getLogger(__name__)

_MAX_ERROR_LENGTH = 300


class ToolError(Exception):
    """A call went wrong in a way that the model should read about."""

    def for_model(self) -> str:
        return f"Error: {self}"


class ServerToolError(ToolError):
    """The model is shown the server's message unchanged."""

    def for_model(self) -> str:
        return str(self)


def no_such_tool(name: str, names: Iterable[str]) -> ToolError:
    return ToolError(f"there is no tool {name!r:.60}; the tools are {', '.join(names)}")


def names_of(schemas: Iterable[Tool]) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


class Toolbox:
    """Typed functions by their names."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.schemas: list[Tool] = []
        self._tools: dict[str, TypedFunction] = {}
        self._faults = ToolFaults()
        self._reported: set[tuple[str, type]] = set()
        for function in functions:
            # Imported late, since pydantic would double the start-up time of a code host that has no tool.
            from ramet.envs import typed_functions

            name = getattr(function, "__name__", "")
            if not name.isidentifier() or name in self._tools:
                raise ConfigError(f"has a tool without a name of its own: {name or function}")
            self._tools[name] = typed_functions.TypedFunction(function)
            self.schemas.append(self._tools[name].schema)

    @property
    def has_async_tools(self) -> bool:
        return any(tool.is_async for tool in self._tools.values())

    async def run(self, name: str, arguments: Any, episode: object, suspect_calls: SuspectCalls) -> str:
        """The result as text. Raises `ToolError` for a fault of the model, and `Outage` for any other."""
        if name not in self._tools:
            raise no_such_tool(name, self._tools)
        tool = self._tools[name]
        try:
            keywords = tool.keywords(arguments, episode)
        except BadInput as problems:
            raise ToolError(f"wrong arguments for {name}: {problems}"[:_MAX_ERROR_LENGTH]) from problems
        try:
            text = await tool.text_for(keywords)
        except Exception as error:
            if not self._faults.shows_error(error, name, arguments, suspect_calls):
                raise Outage(f"the tool {name} failed: {describe(error)}") from error
            if (name, type(error)) not in self._reported:
                self._reported.add((name, type(error)))
                logger.info("The tool %s raised %s, which the model is told.", name, describe(error), exc_info=error)
            raise ToolError(describe(error)[:_MAX_ERROR_LENGTH]) from error
        self._faults.succeeded(name)
        return text.encode(errors="replace").decode()
