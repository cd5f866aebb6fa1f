"""Opens the endpoint that `policy.generation` names."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from ramet.engines.endpoint.client import Endpoint
from ramet.engines.endpoint.served_template import ServedTemplate
from ramet.engines.settings import GenerationSettings
from ramet.runtime.http.client import Client


def open_endpoints(
    model: str, settings: GenerationSettings, stack: AsyncExitStack
) -> Callable[[dict[str, Any], ServedTemplate, bool], Endpoint]:
    """Environments differ in how they ask the model, and share the connections to it."""
    client = Client(
        str(settings.base_url),
        "the endpoint",
        token=settings.api_key,
        connections=settings.max_connections,
        timeout_s=settings.request_timeout_s,
    )
    stack.push_async_callback(client.close)

    def endpoint(variables: dict[str, Any], template: ServedTemplate, parse_reasoning: bool) -> Endpoint:
        own = settings.model_copy(update={"parse_reasoning": parse_reasoning})
        return Endpoint(client, model, own, variables, template=template)

    return endpoint
