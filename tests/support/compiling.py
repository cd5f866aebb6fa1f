"""Compiles every Triton launch of a training step for GPUs that are not here, and prints what each kernel uses.

It is run as a script, since a process that interprets kernels cannot compile them.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from ramet.model.kernels import states
from ramet.records import Sample
from support.counted_gpu import counted_gpu
from support.engines import engine_for, generate, request
from support.models import tiny_policy
from support.samples import learner_for, train

NAMES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"


def usage_of(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {name.lower(): int(size) for name, size in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    wide_copies = re.findall(r"cp\.async\.cg.*0x10", compiled.asm["ptx"])
    return {"name": compiled.name, "shared": compiled.metadata.shared, "wide_copies": len(wide_copies), **found}


def main(capability, sizes):
    target, compiled = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)

    def compile_launch(kernel, arguments, keywords):
        each = kernel.warmup(*arguments, grid=(1,), **keywords)
        compiled[each.hash] = each

    with pytest.MonkeyPatch.context() as patch, counted_gpu(patch, compile_launch):
        changes = dict(zip(NAMES, sizes, strict=True), num_hidden_layers=1, layer_types=None)
        with torch.device("meta"):
            policy = tiny_policy("qwen3", device="meta", dtype=torch.bfloat16, **changes)
        turns = generate(engine_for(policy, max_batch_sequences=512), [request([5, 6], 2, seed=n) for n in range(2)])
        train(learner_for(policy), [Sample((turn,), 1.0, 1.0) for turn in turns])
        rows, places = torch.empty(2, 32, 128, 128, device="meta"), torch.empty(2, dtype=torch.long, device="meta")
        states.write(states.read(rows, places[0], places), places[0], places)
    print(json.dumps(list(map(usage_of, compiled.values()))))


if __name__ == "__main__":
    main(int(sys.argv[1]), list(map(int, sys.argv[2:])))
