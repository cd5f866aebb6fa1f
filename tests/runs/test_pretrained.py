"""The packaged recipe on its real model."""

import pytest

from support.project import Run, run_command


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_quickstart_teaches_its_task(tmp_path):
    result = run_command("train", "quickstart", f"run_dir={tmp_path}", "policy.device=cpu", timeout=1200)
    assert result.returncode == 0, result.stderr
    run = Run(tmp_path)
    before, after = run.column("reward", "validation")
    assert before < 0.4 and after >= 0.9
    assert max(run.column("token_mult_prob_error")) < 1.001
