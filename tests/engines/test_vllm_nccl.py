"""Which NCCL the learner joins a server with. Two small C libraries stand for two of its versions."""

import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")]

# Like NCCL, it calls its own exported functions by name.
SOURCE = """
int ncclGetVersion(int *version) { *version = VERSION; return 0; }
int ncclGetUniqueId(int *id) { return ncclGetVersion(id); }
int ncclCommInitRank(void) { return 5; }
const char *ncclGetErrorString(int code) { return "invalid usage"; }
"""

LEARNER = """
import ctypes, sys
from pathlib import Path
from ramet.engines.vllm import nccl

torchs, venv, named = sys.argv[1:]
ctypes.CDLL(torchs, ctypes.RTLD_GLOBAL)
for choice in [(None, Path(venv)), (named, Path(venv)), (None, None)]:
    nccl.use_library(*choice)
    print(int.from_bytes(nccl.Nccl.new_id()[:4], sys.byteorder))
nccl._call("ncclCommInitRank")
"""


def library(folder, version):
    folder.mkdir(parents=True)
    options = ["-shared", "-fPIC", f"-DVERSION={version}", "-Wl,-soname,libnccl.so.2", "-xc", "-"]
    subprocess.run(["cc", *options, "-o", folder / "libnccl.so.2"], input=SOURCE, text=True, check=True)
    return folder / "libnccl.so.2"


def test_the_learner_takes_the_servers_library_although_torch_has_loaded_another(tmp_path):
    library(tmp_path / "venv/lib/python3.12/site-packages/nvidia/nccl/lib", 23007)
    places = library(tmp_path / "torch", 22907), tmp_path / "venv", library(tmp_path / "named", 23100)
    result = subprocess.run([sys.executable, "-c", LEARNER, *places], capture_output=True, text=True, timeout=100)
    assert result.stdout.split() == ["23007", "23100", "22907"], result.stderr
    assert "the learner has 2.29.7" in result.stderr and "Set VLLM_NCCL_SO_PATH" in result.stderr
