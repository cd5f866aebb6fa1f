"""A node agent's reports, with the run's end of them in the same process."""

import asyncio

import pytest

from ramet.errors import RequestFailed, RunError, Unreachable
from ramet.runtime.servers.agent import NodeAgent, Orphaned

LINES = list(map(str, range(2500)))


class Agent(NodeAgent):
    def __init__(self, errors, failure=None):
        super().__init__("agent", period_s=0.01, max_misses=3)
        self.errors = errors
        self.failure = failure
        self.reports = []

    async def serve(self):
        self.output("server").write(LINES)
        if self.failure:
            raise self.failure
        await asyncio.Event().wait()

    async def report(self, lines, failure):
        if self.errors:
            raise self.errors.pop(0)
        self.reports.append(([line for _, line in lines], failure))


def test_every_line_arrives_once_and_the_failure_comes_last():
    agent = Agent([Unreachable("lost")], RunError("it died"))
    with pytest.raises(RunError, match="it died"):
        asyncio.run(agent.host())
    assert [line for lines, _ in agent.reports for line in lines] == LINES
    assert [failure for _, failure in agent.reports] == [None, None, agent.failure]


def test_a_report_that_is_not_yet_answered_at_the_end_is_not_repeated():
    class Stopped(Agent):
        async def report(self, lines, failure):
            await super().report(lines, failure)
            if len(self.reports) == 1:
                self.hosting.cancel()
                await asyncio.sleep(0.05)

        async def main(self):
            self.hosting = asyncio.create_task(self.host())
            await asyncio.wait([self.hosting])

    agent = Stopped([])
    asyncio.run(agent.main())
    assert [line for lines, _ in agent.reports for line in lines] == LINES


@pytest.mark.parametrize(
    ("error", "ending"),
    [(Unreachable("lost"), Orphaned), (RequestFailed("", 401), Orphaned), (RequestFailed("", 410), RequestFailed)],
    ids=["gone", "another server", "replaced"],
)
def test_it_stops_once_the_run_has_gone_or_has_replaced_it(error, ending):
    with pytest.raises(ending):
        asyncio.run(Agent([error] * 10).host())
