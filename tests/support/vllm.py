"""A stand-in for vLLM on a real model, with the faults of the real one.

It is also a program, which takes the arguments of `vllm serve`.
"""

import base64
import copy
import hashlib
import io
import json
import math
import os
import pickle
import queue
import secrets
import shutil
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

WORKERS = 2

_LOADING = threading.Lock()


def _load(folder):
    """While it loads, transformers patches its own classes, and two threads at once would leave them so."""
    with _LOADING:
        return AutoModelForCausalLM.from_pretrained(folder)


def _adapted(model, folder, ignored):
    """A factor that fits no layer is dropped without a word."""
    model, factors = copy.deepcopy(model), load_file(Path(folder, "adapter_model.safetensors"))
    config = json.loads(Path(folder, "adapter_config.json").read_text())
    for name, layer in model.named_modules():
        a, b = (factors.get(f"base_model.model.{name}.lora_{part}.weight") for part in "AB")
        if a is not None and not name.endswith(ignored):
            layer.weight = torch.nn.Parameter(layer.weight + config["lora_alpha"] / config["r"] * b @ a)
    model.has_adapted_head = any("lm_head" in name for name in factors)
    return model


class Refused(Exception):
    """With the status, and the message."""


class Wire:
    """In place of NCCL, within one process. Like NCCL it is joined by all at once, and carries nothing but bytes."""

    groups: ClassVar = {}

    @classmethod
    def new_id(cls):
        made = secrets.token_bytes(128)
        cls.groups[made] = threading.Barrier(2), queue.Queue(1)
        return made

    def __init__(self, group_id, size, gpu=None, timeout_s=10):
        assert size == 1 + WORKERS
        self._id, self._timeout_s = group_id, timeout_s
        joined, self._queue = self.groups[group_id]
        joined.wait(timeout_s)

    def send(self, tensor):
        self._queue.put(tensor.detach().flatten().view(torch.uint8).clone(), timeout=self._timeout_s)

    def receive(self):
        return self._queue.get(timeout=self._timeout_s)

    def close(self):
        del self.groups[self._id]


class StandIn(ThreadingHTTPServer):
    """After a reload it samples from the old weights until its prefix cache is reset.

    It ignores `withheld` folders, and an adapter or new weights for the `ignored` layers.
    """

    request_queue_size = 256

    def __init__(self, model, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {"base": _load(model)}
        self.started_on, self.cached = str(model), self.models["base"]
        self.prompts, self.orders = [], []
        self.withheld, self.ignored, self.max_lora_rank = lambda folder: False, (), 16
        self.running, self.computing = threading.Event(), threading.Lock()
        self.running.set()
        self.asleep, self.wire, self.received = set(), None, []
        self.weight_version = "default"
        self.returns_routes, self.route_starts = "--enable-return-routed-experts" in sys.argv, []

    def restart(self):
        """As a new process on the same port."""
        self.cached = self.models["base"] = _load(self.started_on)
        self.wire, self.weight_version = None, "default"
        self.running.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.running.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A run that ends hangs up."""

    def answer(self, path, body):
        if path == "/v1/models":
            cards = [{"id": name, "parent": None if name == "base" else "base"} for name in self.models]
            return {"data": [cards[0] | {"max_model_len": 256, "root": self.started_on}, *cards[1:]]}
        if path == "/v1/completions":
            self.running.wait()
            with self.computing, torch.no_grad():
                return {"choices": [self._complete(body)]}
        if path == "/inference/v1/generate":
            self.running.wait()
            with self.computing, torch.no_grad():
                return {"choices": [self._generate(body)]}
        if path == "/tokenize":
            if body["model"] not in self.models:
                raise Refused(404, f"The model `{body['model']}` does not exist.")
            tokenizer = AutoTokenizer.from_pretrained(self.started_on)
            tokens = tokenizer.encode(body["prompt"], add_special_tokens=body["add_special_tokens"], verbose=False)
            return {"tokens": tokens, "count": len(tokens), "max_model_len": 256}
        if path in ("/update_weight_version", "/weight_info"):
            self.weight_version = body.get("new_version", self.weight_version)
            return {"weight_version": self.weight_version}
        if path == "/weight_checker":
            return self._check(**body)
        self.orders.append(path)
        if __name__ == "__main__":
            print(path, flush=True)
        with self.computing:
            return self._obey(path, body)

    def _check(self, action, baseline=None):
        weights = {f"tp0:{name}": each.data for name, each in self.models["base"].named_parameters()}
        checksums = {key: hashlib.sha256(each.float().numpy()).hexdigest() for key, each in weights.items()}
        if action == "reset":
            torch._foreach_zero_(list(weights.values()))
        return {
            "checksums": checksums,
            "mismatches": [key for key in baseline or () if baseline[key] != checksums[key]],
        }

    def _reload(self, folder):
        old, self.models["base"] = self.models["base"], _load(folder)
        if self.ignored:
            kept = {name: each for name, each in old.state_dict().items() if self.ignored in name}
            self.models["base"].load_state_dict(kept, strict=False)

    def _obey(self, path, body):
        match path.partition("?")[0]:
            case "/pause":
                self.running.clear()
            case "/resume":
                self.running.set()
            case "/is_sleeping":
                return {"is_sleeping": bool(self.asleep)}
            case "/sleep":
                self.running.clear()
                self.asleep = {"weights", "kv_cache"}
                if "level=2" in path:
                    self.cached = self.models["base"] = None
            case "/wake_up":
                self.asleep -= {path.partition("tags=")[2]} if "tags=" in path else self.asleep
                if not self.asleep:
                    self.running.set()
            case "/collective_rpc" | "/v1/load_lora_adapter" if "weights" in self.asleep:
                raise MemoryError
            case "/get_world_size":
                return {"world_size": WORKERS}
            case "/init_weight_transfer_engine":
                info = body["init_info"]
                assert info["packed"]
                if '--weight-transfer-config={"backend": "ipc"}' not in sys.argv:
                    assert info["rank_offset"] == 1
                    self.wire = Wire(base64.b64decode(info["nccl_unique_id_b64"], validate=True), info["world_size"])
                    self.wire.limit = info["packed_buffer_size_bytes"]
            case "/start_weight_update":
                self.received.append({})
            case "/update_weights":
                self.received[-1] |= self._unpacked(body["update_info"])
            case "/finish_weight_update" if not self.withheld(""):
                with tempfile.TemporaryDirectory() as folder:
                    shutil.copy(Path(self.started_on, "config.json"), folder)
                    save_file(self.received[-1], Path(folder, "model.safetensors"))
                    self._reload(folder)
            case "/collective_rpc" if not self.withheld(body["kwargs"]["weights_path"]):
                self._reload(body["kwargs"]["weights_path"])
            case "/reset_prefix_cache":
                self.cached = self.models["base"]
            case "/v1/load_lora_adapter":
                if json.loads(Path(body["lora_path"], "adapter_config.json").read_text())["r"] > self.max_lora_rank:
                    raise Refused(500, "LoRA rank is greater than max_lora_rank")
                folder = body["lora_path"]
                ignored = "" if self.withheld(folder) else self.ignored
                self.models[body["lora_name"]] = _adapted(self.models["base"], folder, ignored)
            case "/v1/unload_lora_adapter":
                del self.models[body["lora_name"]]
        return {"success": True}

    def _unpacked(self, info):
        dtypes = [getattr(torch, name) for name in info["dtype_names"]]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(info["shapes"], dtypes, strict=True)]
        if self.wire:
            assert sum(sizes) <= self.wire.limit
            packed = self.wire.receive()
        else:
            assert os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] == "1" and info["tensor_sizes"] == sizes
            data = pickle.loads(base64.b64decode(info["ipc_handles_pickled"]))["gpu"][0]
            packed = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        entries = zip(info["names"], packed.split(sizes), dtypes, info["shapes"], strict=True)
        return {name: piece.view(dtype).view(shape).clone() for name, piece, dtype, shape in entries}

    def _generate(self, body):
        """For Qwen3-MoE. As if by rounding, it passes over each token's best expert."""
        model = self.cached if body["model"] == "base" else self.models[body["model"]]
        settings, layers, chosen = body["sampling_params"], model.model.layers, {}

        def misroute(index, router, _, output):
            weights, experts = output[0].softmax(-1).topk(router.top_k + 1)
            chosen[index] = experts[:, 1:]
            return output[0], weights[:, 1:], experts[:, 1:]

        with ExitStack() as hooks:
            for index, layer in enumerate(layers):
                if hasattr(layer.mlp, "gate"):
                    hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(misroute, index)))
            choice = self._complete(settings | {"model": body["model"], "prompt": body["token_ids"]})
        dense, file = torch.zeros_like(chosen[0]), io.BytesIO()
        self.route_starts.append(settings["routed_experts_prompt_start"])
        routes = torch.stack([chosen.get(index, dense) for index in range(len(layers))], 1)
        np.save(file, routes[self.route_starts[-1] :].numpy().astype(np.uint8))
        return choice | {"routed_experts": base64.b64encode(file.getvalue()).decode() if self.returns_routes else None}

    def _complete(self, body):
        ids, model = list(body["prompt"]), self.models[body["model"]]
        if body.get("return_tokens_as_token_ids"):
            row = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
            tokens = body.get("logprob_token_ids") or row.topk(body["logprobs"]).indices.tolist()
            return {"logprobs": {"top_logprobs": [{f"token_id:{token}": float(row[token]) for token in tokens}]}}
        if "prompt_logprobs" in body:
            if getattr(model, "has_adapted_head", False):
                raise Refused(400, "prompt_logprobs are unsupported when lm_head LoRA is enabled")
            rows = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            found = [{token: {"logprob": float(row[token])}} for token, row in zip(ids[1:], rows, strict=False)]
            return {"prompt_logprobs": [None, *found]}
        self.prompts.append(tuple(ids))
        model, random = self.cached if body["model"] == "base" else model, torch.Generator().manual_seed(body["seed"])
        logprobs = []
        while len(logprobs) < body["max_tokens"] and not (logprobs and ids[-1] in body["stop_token_ids"]):
            row = (model(torch.tensor([ids])).logits[0, -1] / body["temperature"]).log_softmax(-1)
            ids.append(int(row.exp().multinomial(1, generator=random)))
            logprobs.append(float(row[ids[-1]]))
        reason = "stop" if ids[-1] in body["stop_token_ids"] else "length"
        return {"token_ids": ids[-len(logprobs) :], "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}


def events(choice):
    """The choice as a stream, a token at a time."""
    pairs = list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))
    for number, (token, logprob) in enumerate(pairs, 1):
        reason = choice["finish_reason"] if number == len(pairs) else None
        piece = {"token_ids": [token], "logprobs": {"token_logprobs": [logprob]}, "finish_reason": reason}
        if "routed_experts" in choice:
            piece["logprobs"] = {"content": [{"token_id": token, "logprob": logprob}]}
            piece["routed_experts"] = choice["routed_experts"] if reason else None
        yield f"data: {json.dumps({'choices': [piece]})}\n\n".encode()
    yield b"data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        try:
            key = os.environ.get("RAMET_VLLM_KEY")
            if key and self.command == "POST" and self.headers["Authorization"] != f"Bearer {key}":
                raise Refused(401, "")
            status, found = 200, self.server.answer(self.path, body) if self.path not in ("/", "/health") else {}
        except Refused as refusal:
            status, found = refusal.args[0], {"error": {"message": refusal.args[1]}}
        streams = status == 200 and body.get("stream")
        answer = b"".join(events(found["choices"][0])) if streams else json.dumps(found).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def install(project, **settings):
    """Make this program the project's vLLM."""
    project.write("vllm/bin/vllm", f"#!{sys.executable}\n{Path(__file__).read_text()}").chmod(0o755)
    generation = {"backend": "vllm_http", "max_new_tokens": 4, "vllm_cfg": {"venv": "vllm", **settings}}
    project.configure(policy={"model_name": str(project.model_dir), "device": "cpu", "generation": generation})


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("ninja is", shutil.which("ninja"))
    print(*sys.argv[1:], f"on GPUs [{os.environ.get('CUDA_VISIBLE_DEVICES', '')}] as {os.getpid()}", flush=True)
    StandIn(sys.argv[2], int(sys.argv[sys.argv.index("--port") + 1])).serve_forever()
