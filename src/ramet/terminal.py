"""Keeps a model's or a row's text from acting on the terminal."""

import logging


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot move the cursor or restyle the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def guard_library_logs() -> None:
    """Libraries such as asyncio and the graders' quote answers in their warnings, which reach stderr unhandled."""
    if logging.lastResort:
        logging.lastResort.setFormatter(_Printable())
