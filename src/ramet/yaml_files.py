"""Reading and merging YAML mappings, with errors in words."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ramet.errors import ConfigError


def read_mapping(path: Path, where: str | None = None) -> dict[str, Any]:
    """With its interpolations unresolved. `where` stands for the file in errors."""
    where = where or str(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not isinstance(yaml.compose(text), yaml.MappingNode | None):
            raise ConfigError(f"{where}: a config should be a mapping of keys to values")
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except OSError as error:
        raise ConfigError(f"cannot read {where}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{where} is not UTF-8 text; save the file as UTF-8") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"{where}: {explain(error)}") from error
    return dict(values)


def merge(base: Any, over: Any) -> Any:
    """Mappings merge key by key. Anything else is replaced, except by `???`, which only says that a value is needed."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return base if over == "???" and base is not None else over
    return base | {key: merge(base.get(key), value) for key, value in over.items()}


def explain(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}: {error.problem}"
    key = getattr(error, "full_key", None)
    return (f"{key}: " if key else "") + str(error).splitlines()[0]
