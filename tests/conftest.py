import gc
import os
import signal
import tempfile

# Before any Hugging Face library is imported. The slow tests' model is downloaded by `make test-slow`.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Tiny models gain nothing from more threads, and on a busy machine they lose much.
os.environ["OMP_NUM_THREADS"] = "1"

import psutil
import pytest
import torch

import support.interpreter  # noqa: F401
from ramet.runtime.garbage import collect_old_garbage_rarely, skip_collection_at_exit
from support.counting import teach_counting
from support.endpoint import ScriptedEndpoint
from support.families import set_up_counting
from support.models import END, END_OF_TURN, tiny_module, tiny_tokenizer
from support.project import Project

torch.set_num_threads(1)
collect_old_garbage_rarely()
skip_collection_at_exit()
# A shell starts background jobs with Ctrl-C ignored, and nohup ignores SIGHUP. Commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

IS_ISOLATED = [name for name, stats in psutil.net_if_stats().items() if stats.isup] == ["lo"] and os.geteuid() == 0


def pytest_collection_finish():
    gc.freeze()  # Each evaluation ends with a collection, which would walk all that has been imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if (item.get_closest_marker("ray") or item.get_closest_marker("isolated")) and not IS_ISOLATED:
        pytest.skip("needs a network of its own; `make test-ray` makes one")
    for marker in item.iter_markers("peer"):
        if (variable := next(iter(marker.args), "RAMET_GYM_VENV")) not in os.environ:
            pytest.skip(f"needs the venv that {variable} names; `make test-slow` installs it")


@pytest.fixture(scope="session", autouse=True)
def own_ray_folder():
    """Ray leaves a cluster's address there, for any later `ray.init()`. The path is short, as it holds sockets."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-llama")
    module = tiny_module(scale=0.1)
    module.generation_config.eos_token_id = [END, END_OF_TURN]
    module.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def project(tmp_path, model_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, model_dir)


@pytest.fixture(scope="session")
def counting_model_dir(tmp_path_factory):
    return teach_counting(tmp_path_factory.mktemp("counting-llama"))


@pytest.fixture
def counting(project, counting_model_dir):
    return set_up_counting(project, counting_model_dir)


@pytest.fixture
def endpoint():
    with ScriptedEndpoint() as running:
        yield running
