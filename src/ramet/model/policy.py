"""The policy's weights, which an engine and a learner may share, and the one thread that computes with them."""

import asyncio
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ramet.model.network import Network
from ramet.model.openmp import release_team
from ramet.model.trial import find_fast_paths

T = TypeVar("T")


class Policy:
    """A network that computes in `dtype`. With None its weights stay as they are, for FSDP2 to convert.

    `masters` maps parameter names to the float32 weights that updates go to. They are the parameters themselves unless
    those are rounded, and there are none if the policy is not `trainable`. With an `adapter`, which is the `peft`
    model around the network's module, only its weights ever change. On a GPU the network gets the fast paths that pass
    their trial, which include Triton's only with `kernels`.
    """

    def __init__(
        self,
        network: Network,
        dtype: torch.dtype | None = torch.float32,
        *,
        trainable: bool = True,
        adapter: Any = None,
        kernels: bool = True,
    ) -> None:
        self.network = network
        self.adapter = adapter
        self.calls = 0
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        # The current GPU is each thread's own, and collectives on Python objects go through it.
        on_device = partial(torch.cuda.set_device, network.device) if network.device.index is not None else None
        self._thread = ThreadPoolExecutor(1, "ramet-model", on_device)
        self._changing = {name for name, each in network.module.named_parameters() if each.requires_grad or not adapter}
        # Parameters only: buffers such as rotary frequencies must stay in float32.
        for name, parameter in network.module.named_parameters():
            master = parameter
            if dtype not in (None, parameter.dtype):
                master = parameter.data
                parameter.data = master.to(dtype)
            parameter.requires_grad_(trainable and name in self._changing)
            if parameter.requires_grad:
                self.masters[name] = master
                if master is not parameter:
                    self._copies.append((parameter, master))
                    parameter.register_post_accumulate_grad_hook(_accumulate_in(master))
        network.fast = find_fast_paths(network, kernels=kernels)

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run the function off the event loop. Calls never overlap, and they run in the order they were made."""
        if not self.calls:
            release_team()  # The one that loading has left.
        self.calls += 1
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def compute_now(self, function: Callable[..., T], *arguments: Any) -> T:
        """As `compute`, but blocking, for use at start-up."""
        return self._thread.submit(function, *arguments).result()

    def weights(self) -> dict[str, Tensor]:
        """The weights that training changes, in the compute dtype."""
        return {name: each.detach() for name, each in self.network.module.named_parameters() if name in self._changing}

    async def snapshot(self) -> Mapping[str, Tensor]:
        return self.weights()

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token after the first."""
        ids = self.network.tensor(token_ids)
        hidden = self.network.on_chain(token_ids)
        logprobs = self.network.logits(hidden[:-1]).float().log_softmax(-1)
        found: list[float] = logprobs.gather(-1, ids[1:, None])[:, 0].tolist()
        return found

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights().items():
            weight.copy_(weights[name])

    @torch.no_grad()
    def refresh(self) -> None:
        """Bring the network up to date with the masters."""
        for parameter, master in self._copies:
            parameter.copy_(master)

    @contextmanager
    def in_full_precision(self) -> Iterator[None]:
        """In the block the module has the masters as its weights, for saving."""
        rounded = [parameter.data for parameter, _ in self._copies]
        for parameter, master in self._copies:
            parameter.data = master
        try:
            yield
        finally:
            for (parameter, _), data in zip(self._copies, rounded, strict=True):
                parameter.data = data

    @property
    def summary(self) -> str:
        module = self.network.module
        precision = str(module.dtype).removeprefix("torch.")
        return f"{module.num_parameters() / 1e6:.1f}M parameters, {precision} on {self.network.device}"

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def checksum(weights: Mapping[str, Tensor]) -> int:
    """A checksum of about a thousand values from each tensor, which is the same on every device."""
    samples = (weight.flatten()[:: weight.numel() // 1021 + 1] for _, weight in sorted(weights.items()))
    return zlib.crc32(b"".join(sample.float().cpu().numpy().tobytes() for sample in samples))


def _accumulate_in(master: Tensor) -> Callable[[Tensor], None]:
    def hook(parameter: Tensor) -> None:
        if parameter.grad is not None:
            master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
            parameter.grad = None

    return hook
