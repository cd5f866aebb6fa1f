"""vLLM's side of `sampling.py`, run in vLLM's own interpreter. It prints the tokens and the seconds."""

import json
import sys
import time

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, prompts, rollouts, length = json.load(sys.stdin)
    llm = LLM(model, dtype="float32", max_model_len=1024, enforce_eager=True, enable_prefix_caching=True)
    llm.generate([{"prompt_token_ids": [5, 6, 7]}], SamplingParams(max_tokens=2), use_tqdm=False)
    sampling = SamplingParams(n=rollouts, max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False)
    started = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    tokens = sum(len(output.token_ids) for result in results for output in result.outputs)
    print("Sampled", tokens, time.perf_counter() - started, flush=True)
