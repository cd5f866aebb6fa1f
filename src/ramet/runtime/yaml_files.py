"""Reading and merging YAML mappings, with errors in words."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ramet.errors import ConfigError

_NO_BREAK = "\N{NO-BREAK SPACE}"
_FALSE_SPACES = {"\t": "a tab", _NO_BREAK: "a no-break space"}
_NOT_DECIMAL = re.compile(r"[-+]?(0+[1-7][0-7]+|[1-9]\d*(:[0-5]?\d)+(\.\d*)?)")


def read_mapping(path: Path, where: str | None = None, *, decimal: bool = False) -> dict[str, Any]:
    """Interpolations stay unresolved. `where` names the file in errors; `decimal` refuses `misread_numbers`."""
    where = where or str(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        line = _first_layout_no_break_space(text)
        if line:
            raise ConfigError(f"{where}: line {line} has a no-break space, where YAML needs plain spaces")
        if not isinstance(yaml.compose(text), yaml.MappingNode | None):
            raise ConfigError(f"{where}: a config should be a mapping of keys to values")
        misread = list(misread_numbers(text)) if decimal else []
        if misread:
            raise ConfigError(*(f"{where}: line {line}: {problem}" for line, problem in misread))
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except OSError as error:
        raise ConfigError(f"cannot read {where}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{where} is not UTF-8 text; save the file as UTF-8") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"{where}: {explain(error)}{_false_space(text, error)}") from error
    return dict(values)


def misread_numbers(text: str) -> Iterator[tuple[int, str]]:
    """Lines with a number that YAML reads in base 8 or 60, as a postcode or a time of day is not meant to be."""
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and token.plain and _NOT_DECIMAL.fullmatch(token.value):
            base = 60 if ":" in token.value else 8
            read = yaml.safe_load(token.value)
            advice = "put it in quotes, or write the number plainly"
            yield token.start_mark.line + 1, f"YAML reads {token.value} in base {base}, as {read}; {advice}"


def merge(base: Any, over: Any) -> Any:
    """Mappings merge key by key. Anything else is replaced, except by `???`, which only says that a value is needed."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return base if over == "???" and base is not None else over
    return base | {key: merge(base.get(key), value) for key, value in over.items()}


def explain(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = f"{error.context}, {error.problem}" if str(error.problem).startswith("but ") else error.problem
        return f"line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}: {problem}"
    key = getattr(error, "full_key", None)
    return (f"{key}: " if key else "") + str(error).splitlines()[0]


def _false_space(text: str, error: Exception) -> str:
    """These cannot be seen in an editor, and the parser may only stumble on the line after them."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return ""
    lines = list(enumerate(text.splitlines(), 1))[: error.problem_mark.line + 1]
    for number, line in reversed(lines[-2:]):
        for character, name in _FALSE_SPACES.items():
            if character in line:
                return f"; line {number} has {name}, where YAML needs plain spaces"
    return ""


def _first_layout_no_break_space(text: str) -> int | None:
    """Return its line. Text copied from a web page has them, and YAML reads them as letters of a key."""
    if _NO_BREAK not in text:
        return None
    for token in yaml.scan(text):
        unquoted = token.value if isinstance(token, yaml.ScalarToken) and token.plain else ""
        if unquoted.startswith(_NO_BREAK) or f":{_NO_BREAK}" in unquoted:
            return int(token.start_mark.line) + 1
    return None
