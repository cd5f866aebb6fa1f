"""An environment for each kind of action, on the real `openenv`. Run by its venv, it prints the port that it serves."""

import random
import socket
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import Field, field_validator


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    @property
    def state(self):
        return State()


class Guess(Action):
    guess: str


class Hint(Observation):
    hint: str


class Guessing(Game):
    def reset(self, seed=None, top=9):
        self.number = random.Random(seed).randint(0, top)
        return Hint(hint=f"Up to {top}, and it is {self.number}.", reward=100, metadata={"solution": self.number})

    def step(self, action):
        if int(action.guess) == self.number:
            return Hint(hint="Right.", reward=True, done=True)
        return Hint(hint="No.", reward=-0.25)


class Move(Action):
    """Walk along the corridor."""

    direction: Literal["left", "right"]
    paces: int = Field(1, le=3)

    @field_validator("paces")
    @classmethod
    def _moves(cls, paces):
        if not paces:
            raise ValueError("standing still is no move")
        return paces


class Place(Observation):
    position: int
    walls: list[str] = Field(default_factory=list)


class Corridor(Game):
    def reset(self):
        self.position = 0
        return Place(position=0, walls=["left"])

    def step(self, action):
        paces = action.paces if action.direction == "right" else -action.paces
        self.position += paces
        return Place(position=self.position, reward=paces, done=self.position >= 3)


class Till(MCPEnvironment):
    def __init__(self):
        server = FastMCP("till")
        self.total = 0

        @server.tool
        def add(amount: int) -> str:
            """Put coins in."""
            if amount < 0:
                raise ValueError("no refunds")
            self.total += amount
            return f"{self.total} coins"

        super().__init__(server)

    def reset(self):
        return Observation(metadata={"status": "ready"})

    async def step_async(self, action):
        before = self.total
        observation = await super().step_async(action)
        observation.reward = self.total - before if isinstance(action, CallToolAction) else 100
        return observation

    def _step_impl(self, action, **_):
        raise TypeError("only tools")

    state = Game.state


app = FastAPI()
app.mount("/guessing", create_app(Guessing, Guess, Hint))
app.mount("/guessing-in-threes", create_app(Guessing, Guess, Hint, max_concurrent_envs=3))
app.mount("/corridor", create_app(Corridor, Move, Place))
app.mount("/till", create_app(Till, CallToolAction, CallToolObservation))
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(app, log_level="error", ws_ping_interval=0.5, ws_ping_timeout=2)
    uvicorn.Server(config).run([listener])
