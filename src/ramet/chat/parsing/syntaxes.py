"""The ways to write a tool call's name and arguments. Each reads from a position, and raises `Malformed`."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ramet.chat.calls import Call, Malformed, read_json
from ramet.chat.parsing.delimiters import ANY_NAME, pattern, skip, skip_closing, skip_space
from ramet.chat.parsing.values import literal, python_expression, python_literal, value_by_schema
from ramet.records import Tool

_NAME = re.compile(ANY_NAME)
_PYTHON_PIECE = re.compile(r"""('{3}|"{3}|'|")(?:\\.|[^\\])*?\1|[^'"]""", re.DOTALL)
"""A string, or one character outside of strings."""


class Syntax(Protocol):
    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[list[Call], int]:
        """The calls that start there, and their end."""


@dataclass(frozen=True, slots=True)
class JsonObject:
    """`{"name": "f", "arguments": {"a": 1}}`, or a list of those."""

    name_key: str = "name"
    arguments_key: str = "arguments"

    @property
    def argument_keys(self) -> tuple[str, ...]:
        """Models mix these up, and a call must not lose its arguments to that."""
        return self.arguments_key, "arguments", "parameters"

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[list[Call], int]:
        value, end = read_json(text, start)
        objects = value if isinstance(value, list) and value else [value]
        return list(map(self._call, objects)), end

    def _call(self, value: Any) -> Call:
        if isinstance(value, dict) and isinstance(value.get(self.name_key), str):
            for key in self.argument_keys:
                if key in value:
                    return Call(value[self.name_key], value[key])
            if value.keys() <= {self.name_key, "type", "id"}:
                return Call(value[self.name_key], {})
        raise Malformed(f'a tool call should be a JSON object with a "{self.name_key}" and "{self.arguments_key}"')


@dataclass(frozen=True, slots=True)
class NameThenJson:
    """`f[ARGS]{"a": 1}`."""

    name_end: str

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[list[Call], int]:
        name, position = _read_name(text, start, tools, self.name_end)
        arguments, end = read_json(text, skip_space(text, position))
        return [Call(name, arguments)], end


@dataclass(frozen=True, slots=True)
class NameThenQuoted:
    """`f{a:1,b:<q>text<q>}`: JSON with bare keys, and with a `quote` of its own within which nothing is escaped."""

    name_end: str
    quote: str

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[list[Call], int]:
        name, position = _read_name(text, start, tools, self.name_end)
        quote = re.escape(self.quote)
        pieces = re.compile(rf"\s*(?:{quote}(.*?){quote}|([][{{}},:])|((?:(?!{quote})[^][{{}},:])++))", re.DOTALL)
        as_json = []
        depth = 0
        while piece := pieces.match(text, position):
            string, sign, word = piece.groups()
            position = piece.end()
            if word is None:
                as_json.append(sign or json.dumps(string))
            else:
                as_json.append(json.dumps(word.strip() if text.startswith(":", position) else _literal(word)))
            depth += (sign == "{") - (sign == "}")
            if depth <= 0:
                return [Call(name, "".join(as_json))], position
        raise Malformed("the arguments of the tool call are not closed")


@dataclass(frozen=True, slots=True)
class NameThenTags:
    """`f<key>a</key><value>1</value>`. Some templates end the key of a value that is no text in another way."""

    name_end: str
    key_start: str
    key_end: str
    literal_key_end: str
    value_end: str
    call_end: str

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[list[Call], int]:
        name, position = _read_name(text, start, tools, self.name_end)
        if skip_space(text, position) == len(text):
            raise Malformed("the tool call ends after its name")
        key_ends = f"({pattern(self.key_end).pattern})|{pattern(self.literal_key_end).pattern}"
        keys = re.compile(rf"{pattern(self.key_start).pattern}([^\n]{{1,256}}?)(?:{key_ends})")
        arguments: dict[str, Any] = {}
        while found := keys.match(text, skip_space(text, position)):
            key = found[1].strip()
            is_text = found[2] is not None
            value, position = self._read_value(text, found.end())
            if keys.search(value):
                raise Malformed(f"the argument {key!a:.60} is not closed with {self.value_end.strip()}")
            if self.key_end == self.literal_key_end:
                arguments[key] = value_by_schema(value, tools.get(name), key)
            else:
                arguments[key] = value if is_text else _literal(value)
        return [Call(name, arguments)], position

    def _read_value(self, text: str, start: int) -> tuple[str, int]:
        """It may hold its own end tag, so it goes on until another key or the call's end follows that."""
        padding_before = self.key_end[len(self.key_end.rstrip()) :]
        padding_after = self.value_end[: -len(self.value_end.lstrip())]
        for end in pattern(self.value_end).finditer(text, start):
            if skip(self.key_start, text, end.end()) or skip_closing(self.call_end, text, end.end()):
                return text[start : end.start()].removeprefix(padding_before).removesuffix(padding_after), end.end()
        raise Malformed(f"an argument of the tool call is not closed with {self.value_end.strip()}")


@dataclass(frozen=True, slots=True)
class PythonCall:
    """`f(a=1)`."""

    def read(self, text: str, start: int, tools: Mapping[str, Tool]) -> tuple[list[Call], int]:
        name, position = _read_name(text, start, tools, "(")
        source = ["f("]
        depth = 1
        while depth and (piece := _PYTHON_PIECE.match(text, position)):
            position = piece.end()
            is_string = len(piece[0]) > 1
            source.append(piece[0].replace("\n", "\\n") if is_string else piece[0])
            depth += (piece[0] == "(") - (piece[0] == ")")
        try:
            call = python_expression("".join(source))
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("not a call with keywords")
            return [Call(name, {each.arg: python_literal(each.value) for each in call.keywords})], position
        except ValueError:
            raise Malformed("a tool call should be written as name(key=value), with literal values") from None


def _read_name(text: str, start: int, tools: Mapping[str, Tool], name_end: str) -> tuple[str, int]:
    """A declared name may hold any character."""
    names = [name for name in tools if text.startswith(name, start)]
    word = _NAME.match(text, start)
    if word:
        names.append(word[0])
    name = max(names, key=len, default="")
    end = skip(name_end, text, start + len(name))
    if not name or end is None:
        raise Malformed(f"a tool call should start with a tool's name and {name_end.strip() or 'its arguments'}")
    return name, end


def _literal(text: str) -> Any:
    try:
        return literal(text)
    except ValueError:
        raise Malformed(f"the tool call has {text.strip()!a:.60} in place of a value") from None
