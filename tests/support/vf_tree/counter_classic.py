"""The counting task for the classic API."""

import verifiers as vf
from datasets import Dataset


def increment_counter(count: int, state: dict) -> str:
    state["count"] += count
    return '{"success":true}'


class Counter(vf.StatefulToolEnv):
    async def setup_state(self, state):
        state["count"] = state["task"]["initial_count"]

    def update_tool_args(self, tool_name, tool_args, messages, state, **_):
        return tool_args | {"state": state}


def reached(state, expected_count):
    return state["count"] == expected_count


def load_environment():
    environment = Counter(dataset=Dataset.from_list([{"question": "unused"}]), rubric=vf.Rubric([reached]))
    environment.add_tool(increment_counter, args_to_skip=["state"])
    return environment
