"""The counting task for the v1 API."""

import verifiers.v1 as vf

__all__ = ["Counting"]


class Count(vf.State):
    added: int = 0


class Counter(vf.Toolset[vf.SharedToolsetConfig, Count]):
    TOOL_PREFIX = None

    @vf.tool
    async def increment_counter(self, count: int) -> str:
        self.state.added += count
        return '{"success":true}'


class CountData(vf.TaskData):
    initial_count: int
    expected_count: int


class CountTask(vf.Task[CountData, Count]):
    @vf.reward
    async def reached(self, trace: vf.Trace) -> float:
        return self.data.initial_count + trace.state.added == self.data.expected_count


class Counting(vf.Taskset[CountTask]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(vf.SharedToolsetConfig())]

    def load(self):
        return []


if __name__ == "__main__":
    Counter.run()
