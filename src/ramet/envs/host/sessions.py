"""Keeps an episode from being scored once the code host that held its state is lost."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ramet.envs.host.process import HostFailure, HostProcess
from ramet.envs.host.worker import HeldRow
from ramet.envs.runner import ManagedEpisode
from ramet.errors import Runaway
from ramet.records import Row

SESSION = "code host"


class HostSession:
    """Ties an episode to the host. It is kept in the episode's `state`, and the host forgets the episode with it."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.process: HostProcess | None = None
        """The first process that may hold state for the episode, if only in a module."""
        self.row: bytes | None = None
        """The copy of a row that the host holds."""

    @property
    def failure(self) -> HostFailure | None:
        return self.process.failure if self.process else None


def row_to_score(episode: ManagedEpisode) -> Row | HeldRow:
    session: HostSession | None = episode.state.get(SESSION)
    if session is None or session.row is None:
        return episode.row
    return HeldRow(session.key, session.row)


@contextmanager
def state_intact(episodes: Sequence[ManagedEpisode]) -> Iterator[None]:
    """The block's result counts only if nothing that playing these episodes has left in the host was lost."""
    _refuse_lost(episodes)
    try:
        yield
    except Runaway:
        raise
    except Exception:
        _refuse_lost(episodes)
        raise
    _refuse_lost(episodes)


def _refuse_lost(episodes: Sequence[ManagedEpisode]) -> None:
    lost = [episode for episode in episodes if SESSION in episode.state and episode.state[SESSION].failure]
    for episode in lost:
        episode.played = False  # So it is played anew, and not only scored again.
    if lost:
        failure: HostFailure = lost[0].state[SESSION].failure
        raise failure.error_for(None, f"the episode's state is lost, because {failure}")
