"""A shard that hosts its own judge."""

import json
import os
import sys

import pytest

from ramet import ConfigError
from ramet.chat import responses
from support.models import tiny_module, tiny_tokenizer
from support.shards import leftovers, sharded

# It asks the model entry `judge` about each answer, in the Responses API as Gym's verifiers do.
JUDGED = """
import aiohttp
from aiohttp import web
from gym_style import fields, serve

async def seed_session(request):
    return web.json_response({})

async def verify(request):
    url, pair = "http://{host}:{port}/v1/responses".format(**fields("judge")), {"response_1": "x", "response_2": "yy"}
    ask = {"input": "Which?", "max_output_tokens": 3, "temperature": 0, "metadata": pair}
    async with aiohttp.request("POST", url, json=ask) as answer:
        body = await answer.json()
    return web.json_response({"reward": 1, "verdict": body["output"][-1]["content"][0]["text"], **body["usage"]})

serve(seed_session=seed_session, verify=verify)
"""
# In place of vLLM, which needs gigabytes: it answers with how it was started and what it was asked.
VLLM = """
import json, os, sys
from aiohttp import web

async def chat(request):
    seen = {"arguments": sys.argv[1:], "gpus": os.environ["CUDA_VISIBLE_DEVICES"], "knob": os.environ["KNOB"]}
    said = json.dumps(seen | {"roles": [message["role"] for message in (await request.json())["messages"]]})
    choice = {"index": 0, "message": {"role": "assistant", "content": said}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    head = {"id": "c", "object": "chat.completion", "created": 0, "model": "m"}
    return web.json_response(head | {"choices": [choice], "usage": usage})

app = web.Application()
app.add_routes([web.post("/v1/chat/completions", chat)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[sys.argv.index("--port") + 1]), print=None)
"""
FOR_GYM = {"api_key": "none", "return_token_id_information": False, "uses_reasoning_parser": False}
with_gym = [pytest.mark.slow, pytest.mark.peer]


def judged_by(project, implementation, fields, **settings):
    project.write("gym/resources_servers/judged/app.py", JUDGED)
    project.write("gym/judged.yaml", "judged: {resources_servers: {judged: {entrypoint: app.py, domain: other}}}")
    project.write_rows("train.jsonl", [{"prompt": "Hi"}] * 2)
    judge = {"responses_api_models": {implementation: {"entrypoint": "app.py", **fields}}}
    shard = {"name": "a", "config_paths": ["gym/judged.yaml"]}
    project.configure(env={"nemo_gym": sharded(shard, judge=judge, search_dirs=["gym"], **settings)})
    return [line["details"] for line in project.evaluate("eval.concurrency=1").rollouts("validation")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "fields", "prompt"),
    [
        ("vllm_model", {"spinup_server": True}, "<s><turn>u:Which?<end><turn>a:"),
        ("genrm_model", {}, "<s><turn>u:Which?<end><turn>r:x<end><turn>r:yy<end><turn>a:"),
    ],
    ids=["vllm_model", "genrm_model"],
)
def test_a_small_local_model_judges(counting, model_dir, implementation, fields, prompt):
    found = judged_by(counting, implementation, {"model": str(model_dir), **fields}, spinup_backend="local")
    tokenizer = tiny_tokenizer()
    ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")["input_ids"]
    greedy = tiny_module(scale=0.1).generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :]
    expected = (tokenizer.decode(greedy, skip_special_tokens=True), ids.shape[1])
    assert [(each["verdict"], each["input_tokens"]) for each in found] == [expected] * 2 and not leftovers(counting)


@pytest.mark.parametrize("implementation", ["genrm_model", pytest.param("vllm_model", marks=with_gym)])
@pytest.mark.slow
def test_engines_are_started_with_their_flags_and_gpus(counting, monkeypatch, implementation):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4")
    counting.write("vllm/bin/vllm", f"#!{sys.executable}{VLLM}").chmod(0o755)
    flags = {"tensor_parallel_size": 2, "enforce_eager": True, "use_tqdm": False, "seed": None, "limits": {"image": 0}}
    flags |= {"distributed_executor_backend": "ray", "data_parallel_backend": "ray", "data_parallel_size_local": 1}
    fields, settings = {"vllm_serve_kwargs": flags | {"data_parallel_size": 2}, "vllm_serve_env_vars": {"KNOB": 7}}, {}
    if implementation == "vllm_model":
        fields = {"spinup_server": True, "router_dp_size": 2, "server_args": flags, "server_env": {"KNOB": 7}} | FOR_GYM
        settings = {"venv": os.environ["RAMET_GYM_VENV"]}
    found = judged_by(counting, implementation, {"model": "big", **fields}, vllm_venv="vllm", **settings)

    seen = [json.loads(each["verdict"]) for each in found]
    words = " ".join(seen[0]["arguments"])
    assert words.startswith(
        'serve big --enforce-eager --limits {"image": 0} --tensor-parallel-size 2 --no-use-tqdm --host 127.0.0.1'
    )
    assert "ray" not in seen[0]["arguments"] and "--data-parallel" not in words
    assert {each["knob"] for each in seen} == {"7"} and {each["gpus"] for each in seen} <= {"1,2", "3,4"}
    if implementation == "genrm_model":
        assert seen[0]["gpus"] != seen[1]["gpus"] and seen[0]["roles"] == ["user", "response_1", "response_2"]


@pytest.mark.parametrize(
    "implementation",
    ["genrm_model", pytest.param("vllm_model", marks=with_gym), pytest.param("openai_model", marks=with_gym)],
)
@pytest.mark.slow
def test_an_entry_in_front_of_an_endpoint_starts_no_engine(counting, endpoint, implementation):
    fields = {"model": "far", "base_url": endpoint.url} | FOR_GYM
    settings = {} if implementation == "genrm_model" else {"venv": os.environ["RAMET_GYM_VENV"]}
    if implementation == "openai_model":
        fields = {"openai_model": "far", "openai_base_url": endpoint.url, "openai_api_key": "none"}
        said = responses.items_of([{"role": "assistant", "content": "Hello"}])
        endpoint.script = lambda _: (
            200,
            json.dumps(responses.response(said, (), model="far", tools=(), cut_short=False)),
        )
    assert [each["verdict"] for each in judged_by(counting, implementation, fields, **settings)] == ["Hello"] * 2
    assert [request["model"] for request in endpoint.requests] == ["far"] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"data_parallel_size": 2}, "router_dp_size starts several engines"),
        ({"port": 8000}, "server_args.port is set by the launcher"),
        ({"api_key": "sesame"}, "api_key would show on a command line"),
        ({"tensor_parallel_size": "two"}, "whole numbers above 0"),
    ],
)
def test_wrong_engine_arguments_are_refused(counting, arguments, words):
    with pytest.raises(ConfigError, match=words):
        judged_by(counting, "vllm_model", {"model": "m", "spinup_server": True, "server_args": arguments})
