"""Plays scripted episodes in real workspaces, through the rollout manager."""

import asyncio
import shutil
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from ramet.envs.loading import EnvironmentLoader
from ramet.envs.settings import EnvironmentSettings
from ramet.envs.user_code import LocalCode
from ramet.gateway.server import Gateway
from ramet.gateway.services import Services
from ramet.providers.python import PythonProvider
from ramet.records import Sampling
from ramet.rollout.manager import RolloutManager
from ramet.runtime.servers.launcher import Fleet
from support.engines import ScriptedEngine
from support.models import TOOL_TEMPLATE, tiny_tokenizer
from support.rollouts import manager_for, task, tool_call

needs_bubblewrap = pytest.mark.skipif(shutil.which("bwrap") is None, reason="needs bubblewrap")


def shell(command):
    return tool_call("shell", command=command)


def python(code):
    return tool_call("python", code=code)


def results(completion):
    return [message["content"] for message in completion.messages if message["role"] == "tool"]


def sandboxes():
    """The outermost process of each workspace."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] if "--as-pid-1" in child.cmdline() else []
    return found


@dataclass
class Player:
    manager: RolloutManager
    scripts: list

    async def group(self, *replies, count=1, attempts=1, **row):
        """The model gives these replies, and then says `Done`. A function is called for its reply."""
        self.scripts.append(replies)
        name = f"#{len(self.scripts) - 1}#"
        return await self.manager.run(task(name, name, **row), count, Sampling(), infra_attempts=attempts)

    async def play(self, *replies, **options):
        (completion,) = (await self.group(*replies, **options)).completions
        return completion


@asynccontextmanager
async def playing(section, **options):
    """Once it ends, no sandbox may be left."""
    scripts = []

    def reply(prompt, _):
        replies = iter(scripts[int(prompt.split("#")[1])][prompt.count("<turn>a:") - 1 :])
        said = next(replies, "Done")
        return said() if callable(said) else said

    async with AsyncExitStack() as stack:
        settings = EnvironmentSettings.model_validate(section)
        provider = PythonProvider("main", settings, EnvironmentLoader(stack, LocalCode()))
        gateway = Gateway()
        url = await stack.enter_async_context(gateway.serving())
        await provider.connect(Services(gateway, url, {}, True, Fleet(), Path("logs")))
        tokenizer = tiny_tokenizer(TOOL_TEMPLATE)
        options = {"context": 20_000, "max_new_tokens": 4000, "max_turns": 16, "timeout_s": 60.0} | options
        runner = provider.environments["main"].runner
        yield Player(manager_for(runner, ScriptedEngine(reply, tokenizer), tokenizer=tokenizer, **options), scripts)
        assert sandboxes() == []


def play(section, *replies, **row):
    async def main():
        async with playing(section) as player:
            return await player.play(*replies, **row)

    return asyncio.run(main())


def play_each(section, scripts, **row):
    async def main():
        async with playing(section) as player:
            return await asyncio.gather(*(player.play(*script, **row) for script in scripts))

    return asyncio.run(main())
