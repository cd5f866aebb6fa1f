from typing import Annotated

from pydantic import Field

from ramet.settings import Settings


class GatewaySettings(Settings):
    host: str = "127.0.0.1"
    """Where agents that Ramet has not launched reach the gateway. Beyond loopback it demands `RAMET_TOKEN`."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Its port there. Null is a free one, and the log says which."""
