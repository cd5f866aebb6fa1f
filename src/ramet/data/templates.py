"""The text that a source puts around each of its prompts."""

from pathlib import Path
from string import Formatter

from ramet.errors import BadInput
from ramet.records import Row

_RULE = "Write {} where the prompt goes, and double every other brace, as in \\boxed{{}}"


def read_template(path: Path) -> str:
    """A format string that takes one text, whole."""
    try:
        template = path.read_text(encoding="utf-8-sig")
        fields = [field for _, *field in Formatter().parse(template) if field[0] is not None]
    except OSError as error:
        raise BadInput(f"the prompt_file {path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"the prompt_file {path} is not UTF-8; save it as that") from error
    except ValueError as error:
        raise BadInput(f"the prompt_file {path} has a stray brace. {_RULE}") from error
    slots = [f"{{{name}...}}" if any(options) else f"{{{name}}}" for name, *options in fields]
    if slots != ["{}"] and set(slots) != {"{0}"}:
        raise BadInput(f"the prompt_file {path} has {' and '.join(slots) or 'no {}'}. {_RULE}")
    return template


def with_template(row: Row, template: str) -> Row:
    if not isinstance(row.get("prompt"), str) or not row["prompt"] or row.get("responses_create_params") is not None:
        raise BadInput("prompt_file needs a `prompt` that is text, but this row's is a conversation")
    return row | {"prompt": template.format(row["prompt"])}
