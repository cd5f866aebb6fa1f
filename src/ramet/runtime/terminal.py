"""Keeps a model's or a row's text from acting on the terminal."""

import logging

from ramet.redaction import masked_error


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot move the cursor or restyle the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def without_secrets(record: logging.LogRecord) -> bool:
    """A filter that changes the record itself, so that the handlers of the user's own program get no secret either."""
    record.msg, record.args = masked_error(record.getMessage()), None
    if record.exc_info:
        record.exc_text = logging.Formatter().formatException(record.exc_info)
    record.exc_text = record.exc_text and masked_error(record.exc_text)
    return True


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(masked_error(super().format(record)))


def guard_library_logs() -> None:
    """Libraries such as asyncio and the graders' quote answers in their warnings, which reach stderr unhandled."""
    if logging.lastResort:
        logging.lastResort.setFormatter(_Printable())
