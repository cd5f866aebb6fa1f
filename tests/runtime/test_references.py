import os
import sys

from ramet.runtime.references import Finder


def test_an_edit_that_keeps_the_files_size_and_time_takes_effect(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "edited_at_once.py"
    for value in (1, 2):
        path.write_text(f"value = {value}")
        os.utime(path, (1e9, 1e9))
        assert Finder().find(f"{path}:value") == value
