"""The Python API in a real Jupyter kernel."""

import re

import pytest

from support.project import eventually

pytestmark = pytest.mark.slow

FIRST_CELL = """
import datasets, ramet, yaml

seen = []

def reward(answer, row):
    seen.append(row["id"])
    return len(set(answer)) / 4

config = yaml.safe_load(open("config.yaml"))
config["data"] = {"train": datasets.Dataset.from_list([{"prompt": f"Row {n}", "id": n} for n in range(12)])}
config["env"] = {"main": {"reward": reward}}
"""


class Kernel:
    def __init__(self, manager):
        self.manager = manager
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, on_output=lambda message: None):
        """The cell's outputs, as (kind, content)."""
        outputs = []

        def hear(message):
            outputs.append((message["msg_type"], message["content"]))
            on_output(message)

        self.client.execute_interactive(code, output_hook=hear, timeout=200)
        return [(kind, content) for kind, content in outputs if kind not in ("status", "execute_input")]

    def value(self, expression):
        ((_, content),) = self.run(expression)
        return content["data"]["text/plain"]


@pytest.fixture
def kernel(project, monkeypatch):
    from jupyter_client import KernelManager

    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(project.path / "jupyter"))
    manager = KernelManager()
    manager.start_kernel()
    try:
        yield Kernel(manager)
    finally:
        manager.shutdown_kernel(now=True)


def text_of(content):
    return re.sub(r"\x1b\[[\d;]*m", "", content["data"]["text/plain"])


def test_a_notebook_trains_shows_progress_and_resumes_after_an_interrupt(project, kernel):
    kernel.run(FIRST_CELL)
    interrupted = []

    def interrupt_once_a_step_shows(message):
        if message["msg_type"] == "update_display_data" and "answer" in text_of(message["content"]) and not interrupted:
            interrupted.append(kernel.manager.interrupt_kernel())

    endless = "ramet.train(config, 'grpo={max_num_steps: 9999, max_num_epochs: null}')"
    outputs = kernel.run(endless, interrupt_once_a_step_shows)
    assert [content["ename"] for kind, content in outputs if kind == "error"] == ["KeyboardInterrupt"]
    assert any("run the same program with run_dir=" in text_of(content) for _, content in outputs if "data" in content)
    assert eventually(project.run.checkpoints)
    steps = len(project.run.metrics()) + 1

    outputs = kernel.run(f"result = ramet.train(config, 'grpo={{max_num_steps: {steps}, max_num_epochs: null}}')")
    assert {kind for kind, _ in outputs} == {"display_data", "update_display_data"}
    panels = [content for _, content in outputs if content["transient"]]
    assert len({panel["transient"]["display_id"] for panel in panels}) == 1
    assert f"{steps}/{steps}" in panels[-1]["data"]["text/html"]
    assert kernel.value("[row['step'] for row in result.metrics] == list(range(1, result.steps + 1))") == "True"
    assert kernel.value("len(set(seen)) > 3") == "True" and "has changed;" not in project.run.log()

    assert kernel.run("_ = ramet.evaluate(config, 'run_dir=eval', quiet=True)") == []
    (*_, (_, error)) = kernel.run("ramet.train(config, 'env.main.server=true')")
    assert "<python function __main__.reward> exists only in this process" in error["evalue"]
