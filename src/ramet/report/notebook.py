"""A panel that updates in place in a notebook's cell. It is plain HTML, so it needs no widgets."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from rich.console import RenderableType

_PERIOD_S = 1


@contextmanager
def shown_in_cell(panel: Callable[[], RenderableType]) -> Iterator[None]:
    """The last state stays in the cell."""
    output = import_module("IPython.display").display(panel(), display_id=True)
    stopped = threading.Event()

    def refresh() -> None:
        while not stopped.wait(_PERIOD_S):
            output.update(panel())

    thread = threading.Thread(target=refresh, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        output.update(panel())
