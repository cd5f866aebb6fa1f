"""Several turns: find a digit from hints. The taskset has no end."""

import random
import re

import verifiers.v1 as vf

__all__ = ["Digits", "Guessing"]


class DigitData(vf.TaskData):
    digit: int


class DigitTask(vf.Task[DigitData]):
    pass


class Digits(vf.Taskset[DigitTask]):
    INFINITE = True

    def load(self):
        draw = random.Random(0)
        while True:
            yield DigitTask(DigitData(prompt="Guess my digit.", digit=draw.randrange(10)), self.config.task)


class GuessingConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()
    guesses: int = 4


class Guessing(vf.Env[GuessingConfig]):
    async def run(self, task, agents):
        hint, reward = None, 0.0
        async with agents.player.interaction(task) as game:
            for attempt in range(self.config.guesses):
                if (turn := await game.turn(hint)).terminated:
                    break
                guess = re.search(r"\d", turn.last_reply)
                if guess and int(guess[0]) == task.data.digit:
                    reward = 1 / (1 + attempt)
                    break
                hint = "Say a digit." if not guess else "Higher." if int(guess[0]) < task.data.digit else "Lower."
        game.trace.record_reward("found", reward)
