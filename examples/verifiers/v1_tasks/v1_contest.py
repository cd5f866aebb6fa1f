"""A reward that compares the traces of an episode: the shortest reply that names the subject wins.

Each trace is a rollout, so `rollouts_per_episode` must equal `entrants`.
"""

import asyncio

import verifiers.v1 as vf

__all__ = ["Contest", "Subjects"]


class Subjects(vf.Taskset[vf.Task]):
    def load(self):
        for name in ("tea", "snow", "owls", "maps", "salt", "jazz", "moss", "clay"):
            yield vf.Task(vf.TaskData(name=name, prompt=f"Say something about {name}."), self.config.task)


class ContestConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()
    entrants: int = 4


class Contest(vf.Env[ContestConfig]):
    async def run(self, task, agents):
        await asyncio.gather(*(agents.agent.run(task) for _ in range(self.config.entrants)))

    async def finalize(self, task, episode):
        lengths = {t.id: len(t.last_reply) for t in episode.traces if task.data.name in t.last_reply.lower()}
        for trace in episode.traces:
            trace.record_reward("shortest", float(trace.id in lengths and lengths[trace.id] == min(lengths.values())))
