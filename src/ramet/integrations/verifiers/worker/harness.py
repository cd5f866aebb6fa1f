"""The library's `null` harness, run in this process.

As a program it takes a package index to install, and two seconds of CPU for each rollout.
"""

import ssl
from argparse import Namespace
from contextlib import AsyncExitStack
from functools import cache
from types import ModuleType
from typing import Any

import httpx
import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE

from ramet.errors import describe

__all__ = ["InProcessHarness"]

ID = "ramet_chat"


@cache
def _program() -> Any:
    """Its parts work only when they are bundled, so the library keeps them as one text."""
    module = ModuleType("chat_program")
    exec(compile(CHAT_PROGRAM_SOURCE, "<the null harness>", "exec"), vars(module))
    return module


@cache
def _no_tls() -> ssl.SSLContext:
    """Every call stays on loopback, and loading certificates takes longer than a rollout."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class InProcessHarness(NullHarness):  # type: ignore[misc]
    async def setup(self, runtime: Any) -> None:
        _program()

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        program = _program()
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or ())
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        options = Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        try:
            async with AsyncExitStack() as stack:
                http = httpx.AsyncClient(verify=_no_tls(), timeout=None, trust_env=False)
                await stack.enter_async_context(http)
                client = AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=http, timeout=None, max_retries=0)
                tools, dispatch, connections = await program.connect_mcp({"mcpServers": servers}, stack)
                model = program.Compactor(client, ctx.model, tools, False, None)
                await program.run_chat_loop(options, model, messages, dispatch, connections, http)
        except SystemExit as stop:
            return vf.ProgramResult(exit_code=stop.code, stdout="", stderr="")
        except Exception as error:
            return vf.ProgramResult(exit_code=1, stdout="", stderr=describe(error))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
