"""Reads the experts that vLLM has routed a request's tokens to."""

import base64
import io
from typing import Any

import numpy as np

from ramet.engines.base import Request
from ramet.errors import RunError, describe
from ramet.model.routing import Experts
from ramet.records import RouteSpan

FLAGS = ("--enable-return-routed-experts", "--enable-scale-out")
"""The second opens the only API that gives routes in a stream."""


def routes_in(choice: Any, request: Request, num_sampled: int, experts: Experts, server: str) -> RouteSpan:
    """A stream's last choice has them as an `.npy` file, with a row for every decoder layer, dense ones too."""
    if not choice.get("routed_experts"):
        raise RunError(
            f"{server} gave no routed experts. Start it with {' '.join(FLAGS)}, or set "
            "policy.router_replay.enabled=false"
        )
    try:
        found = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
    except (ValueError, TypeError, EOFError) as error:
        raise RunError(f"{server} gave routed experts that cannot be read ({describe(error)})") from error
    tokens = len(request.prompt_ids) + num_sampled - 1 - request.routes_from
    if found.ndim != 3 or len(found) != tokens or found.shape[1] <= max(experts.layers):
        raise RunError(
            f"{server} gave routed experts of shape {list(found.shape)}, for {tokens} tokens and a model that has "
            f"experts up to layer {max(experts.layers)}"
        )
    routes = found.take(experts.layers, axis=1)
    if routes.min() < 0 or routes.max() >= experts.count:
        raise RunError(f"{server} gave routed experts that are not among the model's {experts.count}")
    # A layer that it fails to record is left as zeros.
    if (routes[:, :, 1:] == routes[:, :, :1]).any():
        raise RunError(f"{server} gave the same expert twice for one token, so it does not record this model's routes")
    return RouteSpan(request.routes_from, routes.astype(experts.dtype, copy=False))
