"""Runs with a sharded learner, beside plain ones."""

import pytest
from transformers import AutoModelForCausalLM

from support.models import flat, relative_error

TWO_RANKS = "policy.dtensor_v2_cfg={enabled: true, data_parallel_size: 2}"
SMOOTH = "policy.optimizer.eps=1e-4"

KILLING = """
    from pathlib import Path

    import psutil

    def is_rank(process):
        return process.cmdline()[1:] == ["-P", "-m", "ramet.learner.sharded.rank"]

    def custom(answer, row):
        # In the last of four steps, once.
        note = Path(__file__).with_name("listening")
        if row["id"] == 9 and not note.exists():
            run = psutil.Process().parents()[1]  # Beyond the code host's reaper.
            everyone = [run, *run.children(recursive=True)]
            listeners = [each for process in everyone for each in process.net_connections() if each.status == "LISTEN"]
            note.write_text(" ".join(each.laddr.ip for each in listeners))
            next(p for p in everyone if is_rank(p) and '"rank": 1' in p.environ()["RAMET_RANK_TICKET"]).kill()
        return sum(answer.encode()) % 97 / 97
"""


def assert_same(run, expected):
    assert run.ledger() == expected.ledger() and run.column("reward") == expected.column("reward")
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-3)
    assert max(run.column("token_mult_prob_error")) < 1.001
    found, wanted = (
        flat(
            AutoModelForCausalLM.from_pretrained(
                each.path / "checkpoints" / each.checkpoints()[-1] / "model"
            ).parameters()
        )
        for each in (run, expected)
    )
    assert relative_error(found, wanted) < 1e-5
