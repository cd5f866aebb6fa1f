"""Reads the JSON file in which a host, such as Claude Desktop, Cursor or VS Code, lists its MCP servers."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ramet.settings import Anchored, map_leaves

SECTIONS = ("mcpServers", "servers")

_HOST_FOLDERS = (".vscode", ".cursor", ".roo", ".gemini")
_STRING = r'("(?:\\.|[^"\\\n])*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")
_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?:env:)?(\w+)(?::-(.*))?")


class HostFile(NamedTuple):
    entries: dict[str, Any]
    """The servers that are not disabled, with their placeholders filled in."""
    variables: dict[str, str]
    """The environment variables that went into them."""


def read_entries(path: Path) -> HostFile:
    """Raises `ValueError`. Paths are relative to the file, or to the project if the file is in a host's folder."""
    folder = path.parent.parent if path.parent.name in _HOST_FOLDERS else path.parent
    known = {"workspaceFolder": str(folder), "workspaceFolderBasename": folder.name, "userHome": str(Path.home())}
    known |= dict.fromkeys(("pathSeparator", "/"), os.sep)
    variables: dict[str, str] = {}

    def value_of(placeholder: re.Match[str]) -> str:
        if placeholder[1] in known:
            return known[placeholder[1]]
        variable = _VARIABLE.fullmatch(placeholder[1])
        if variable is None:
            raise ValueError(f"{path}: only a host can fill in {placeholder[0]}; write ${{env:NAME}} in its place")
        name, default = variable.groups()
        if name not in os.environ and default is None:
            raise ValueError(f"{path}: the environment variable {name} is not set")
        variables[name] = os.environ.get(name) or default or ""
        return variables[name]

    def filled(leaf: Any) -> Any:
        return Anchored.at(_PLACEHOLDER.sub(value_of, leaf), folder) if isinstance(leaf, str) else leaf

    enabled = {name: entry for name, entry in _section(path).items() if not _is_disabled(entry)}
    return HostFile(map_leaves(enabled, filled), variables)


def _is_disabled(entry: object) -> bool:
    return isinstance(entry, dict) and entry.get("disabled") is True


def _section(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(_plain_json(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save the file as UTF-8") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: line {error.lineno}, column {error.colno}: {error.msg}") from error
    sections = [document[key] for key in SECTIONS if key in document] if isinstance(document, dict) else []
    if len(sections) != 1 or not isinstance(sections[0], dict) or not sections[0]:
        raise ValueError(f"{path} should map names to servers, under one of the keys {' and '.join(SECTIONS)}")
    return sections[0]


def _plain_json(text: str) -> str:
    """VS Code allows comments and trailing commas. They become spaces, so that an error's position is still right."""

    def blanked(found: re.Match[str]) -> str:
        return found[1] or re.sub(r"[^\n]", " ", found[0])

    return _TRAILING_COMMA.sub(blanked, _COMMENT.sub(blanked, text))
