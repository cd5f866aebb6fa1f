"""The command that scores a workspace. It runs in `/check`, so that no name in it can mean a file of the model's."""

import math
from pathlib import Path

from ramet.envs.bubblewrap import always_readable, bare_python
from ramet.envs.workspace import untrusted
from ramet.envs.workspace.files import HIDDEN_FIELD, Files, files_in_row
from ramet.envs.workspace.output import Outcome
from ramet.envs.workspace.settings import WorkspaceSettings
from ramet.envs.workspace.supervisor import HIDDEN, OWN_FILES
from ramet.envs.workspace.workspace import Job
from ramet.errors import ConfigError, RewardRaised, Runaway
from ramet.records import Row, Score
from ramet.runtime.encoding import dumps

_ROW, _ANSWER, _UNTRUSTED = (f"{OWN_FILES}/{name}" for name in ("row.json", "answer.txt", "untrusted"))
_KEPT_CHARS = 2000


class Check:
    def __init__(self, key: str, settings: WorkspaceSettings, readable: list[Path], variables: dict[str, str]) -> None:
        assert settings.check
        self.key = key
        self._settings = settings
        self._files: dict[str, Path | bytes] = {".": settings.check_files} if settings.check_files else {}
        self._files[_UNTRUSTED] = _untrusted_script()
        if isinstance(settings.check, str):
            command = ["/bin/sh", "-c", settings.check]
        else:
            command = [self._inside(word, [*always_readable(), *readable]) for word in settings.check]
        variables = variables | {"RAMET_ROW": f"{HIDDEN}/{_ROW}", "RAMET_ANSWER": f"{HIDDEN}/{_ANSWER}"}
        variables["PATH"] = f"{HIDDEN}/{OWN_FILES}:{variables['PATH']}"
        self.job = Job(command, variables, settings.check_timeout_s, _KEPT_CHARS, is_check=True)

    def files(self, row: Row, answer: str) -> Files:
        given = {_ROW: dumps(row), _ANSWER: answer.encode(errors="replace")}
        return {**self._files, **files_in_row(row, HIDDEN_FIELD), **given}

    def score(self, outcome: Outcome) -> Score:
        said = f"{outcome.output}{outcome.errors}"
        if self._settings.reward_from == "status":
            reward = float(outcome.status == 0 and not outcome.exceeded)
        elif outcome.exceeded:
            raise Runaway(f"the check {outcome.ending}")
        elif outcome.status:
            raise RewardRaised(f"the check {outcome.ending}", said or outcome.ending)
        else:
            reward = _last_number(outcome.output)
        details = {"check_status": outcome.status, "check_output": said}
        return Score(reward, metrics={"grader_timeouts": outcome.exceeded == "time"}, details=details)

    def _inside(self, word: str, readable: list[Path]) -> str:
        """A file of this machine that the command names is copied to the hidden files."""
        path = Path(word)
        if not path.is_absolute() or not path.is_file() or any(map(path.is_relative_to, readable)):
            return word
        if self._files.setdefault(path.name, path) != path:
            raise ConfigError.at(self.key, f"names two files that are both called {path.name}")
        return f"{HIDDEN}/{path.name}"


def _untrusted_script() -> bytes:
    return f"#!{bare_python()[0]} -IS\n".encode() + Path(untrusted.__file__).read_bytes()


def _last_number(output: str) -> float:
    line = output.strip().rpartition("\n")[2]
    try:
        number = float(line)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        complaint = f"the check's last line should be a number, not {line!r:.60}"
        raise RewardRaised(complaint, output or complaint)
    return number
