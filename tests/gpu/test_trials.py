"""A fast path that is wrong or raises is switched off at start-up, and the run goes on with the right results."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from ramet.engines.local.graphs import Graphs
from ramet.model import flash, fusion
from ramet.model.attention import Reach
from ramet.model.kernels import paged, swiglu
from ramet.model.network import Network
from ramet.model.policy import Policy
from ramet.records import Sample
from support.engines import engine_for, generate, request
from support.models import plain_logprobs, relative_error, tiny_module
from support.samples import learner_for, plain_gradient, train

pytestmark = pytest.mark.slow


def off_in_one_row(function):
    def wrong(*arguments, **keywords):
        result = function(*arguments, **keywords)
        error = torch.zeros_like(result)
        error[(0,) * max(1, result.ndim - 1)] = 0.25
        return result * (1 + error)

    return wrong


def with_wrong_gradient(function):
    def wrong(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return result.detach() + 1.1 * (result - result.detach())

    return wrong


def raising(_):
    def wrong(*_, **__):
        raise RuntimeError("no kernel image is available")

    return wrong


def without_window(function):
    return lambda *arguments: function(*arguments[:-1], replace(arguments[-1], reach=Reach()))


@pytest.fixture
def assert_right(gpu, policy_on, sizes):
    def check():
        policy, module = policy_on(), tiny_module("qwen3", **sizes)
        turns = generate(engine_for(policy, max_batch_sequences=8), [request([5, 6, 7], 3, seed=n) for n in range(2)])
        for turn in turns:
            expected = plain_logprobs(module, turn.prompt_ids, turn.token_ids).tolist()
            assert turn.logprobs == pytest.approx(expected, abs=gpu.model_tolerance)
        samples = [Sample((turn,), 0.0, n - 0.3) for n, turn in enumerate(turns)]
        _, (found,) = train(learner_for(policy), samples)
        assert relative_error(found, plain_gradient(module, samples)) < gpu.model_tolerance

    return check


@pytest.mark.parametrize(
    ("where", "function", "fault", "name"),
    [
        ("flash", "_joined", off_in_one_row, "FlashAttention"),
        ("kernels.norm", "rms_norm", with_wrong_gradient, "The fused RMS norm"),
        ("kernels.rotary", "rotate", off_in_one_row, "The fused rotary embedding"),
        ("kernels.head", "target_logprobs", raising, "The fused log-probability head"),
        ("kernels.draw", "bucket_logsumexp", off_in_one_row, "The sampling kernel"),
        ("kernels.paged", "attend", without_window, "The decoding kernel"),
    ],
)
def test_a_planted_fault_costs_only_its_own_path(assert_right, switched_off, monkeypatch, where, function, fault, name):
    module = import_module(f"ramet.model.{where}")
    monkeypatch.setattr(module, function, fault(getattr(module, function)))
    assert_right()
    assert switched_off() == [name]


@pytest.mark.parametrize(
    ("architecture", "forget"),
    [
        ("gpt-oss", lambda options: replace(options, sinks=None)),
        ("gemma2", lambda options: replace(options, softcap=None)),
        ("llama4", lambda options: replace(options, reach=Reach(options.reach.window))),
    ],
    ids=["sinks", "cap", "chunks"],
)
def test_a_kernel_that_forgets_what_the_model_needs_is_caught(
    gpu, sizes, switched_off, monkeypatch, architecture, forget
):
    def forgetful(function):
        return lambda *arguments: function(*arguments[:-1], forget(arguments[-1]))

    monkeypatch.setattr(paged, "attend", forgetful(paged.attend))
    monkeypatch.setattr(flash.FlashAttention, "__call__", forgetful(flash.FlashAttention.__call__))
    policy = Policy(Network(tiny_module(architecture, **sizes).to(gpu.device)), gpu.dtype)
    generate(engine_for(policy, max_batch_sequences=8), [request([5, 6, 7], 2)])
    assert switched_off() == ["FlashAttention", "The decoding kernel"]


def test_a_wrong_triton_kernel_is_caught(assert_right, switched_off, monkeypatch):
    monkeypatch.setattr(swiglu, "_gate", triton.jit(without_the_sigmoid))
    assert_right()
    assert switched_off() == ["The fused gated MLP"]


def without_the_sigmoid(gates, ups, outputs, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < size
    tl.store(outputs + places, tl.maximum(tl.load(gates + places, inside), 0) * tl.load(ups + places, inside), inside)


def test_a_graph_that_misses_its_inputs_is_caught(assert_right, switched_off, monkeypatch):
    replay, first = Graphs.replay, []

    def with_the_first_inputs(self, inputs):
        first.append(inputs)
        return replay(self, first[0])

    monkeypatch.setattr(Graphs, "replay", with_the_first_inputs)
    assert_right()
    assert switched_off() == ["Decoding by CUDA graphs"]


def test_a_model_that_waits_for_the_device_decodes_without_graphs(gpu, policy_on, sizes, switched_off):
    policy = policy_on()
    policy.network.module.model.norm.register_forward_hook(lambda _, __, output: output if output.sum() < 1e9 else None)
    (turn,) = generate(engine_for(policy, max_batch_sequences=8), [request([5, 6, 7], 3)])
    expected = plain_logprobs(tiny_module("qwen3", **sizes), turn.prompt_ids, turn.token_ids).tolist()
    assert turn.logprobs == pytest.approx(expected, abs=gpu.model_tolerance)
    assert switched_off() == ["Decoding by CUDA graphs"]


def test_a_right_kernel_in_the_wrong_place_is_caught(assert_right, switched_off, monkeypatch):
    monkeypatch.setattr(fusion, "_norm", lambda layer, form, inputs: inputs)
    assert_right()
    assert switched_off() == ["Every fast path"]


def test_the_first_ids_which_are_special_in_many_models_take_no_part_in_a_trial(gpu, sizes, switched_off):
    module = tiny_module("qwen3", **sizes)
    module.get_input_embeddings().weight.data[5:20] = torch.nan
    policy = Policy(Network(module.to(gpu.device)), gpu.dtype)
    assert policy.network.runs_trees and policy.network.fast.flash and switched_off() == []
