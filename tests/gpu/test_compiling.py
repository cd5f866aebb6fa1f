"""Every kernel of a training step compiles for an A100 and an H100, with the arguments that it is really given."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from ramet.model import kernels

# The hidden size, the MLP's, heads, key heads, their width and the vocabulary.
MODELS = {
    "qwen3-0.6b": (1024, 3072, 16, 8, 128, 151_936),
    "qwen3-4b": (2560, 9728, 32, 8, 128, 151_936),
    "llama-70b": (8192, 28_672, 64, 8, 128, 128_256),
    "smollm2": (576, 1536, 9, 3, 64, 49_152),
    "phi3": (3072, 8192, 32, 32, 96, 32_064),
    "gemma3": (1152, 6912, 4, 1, 256, 262_144),
}
SMALLEST_SHARED_MEMORY = 99 * 1024
"""That of a program on sm86 and sm89."""


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[] if name == "qwen3-0.6b" else pytest.mark.thorough) for name in MODELS]
)
def test_no_kernel_spills(model, capability, tmp_path):
    variables = {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.compiling", str(capability), *map(str, MODELS[model])]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0 and "switched off" not in result.stderr, result.stderr
    compiled = json.loads(result.stdout)

    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    called_by_others = {"_gumbel", "_mix", "_pool"}
    assert len({each["name"] for each in compiled} | called_by_others) == source.count("@triton.jit")
    for each in compiled:
        assert each["stack"] == each["local"] == 0 and each["shared"] <= SMALLEST_SHARED_MEMORY, each
        # Through an address that is read at run time, the cache is still fetched ahead, 16 bytes at a time.
        assert each["wide_copies"] or each["name"] != "_attend"
