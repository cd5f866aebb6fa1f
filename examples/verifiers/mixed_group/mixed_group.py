"""An `EnvGroup` of three other examples, which must be installed beside it."""

import verifiers as vf

MEMBERS = {"reverse": "reverse_text", "sort": "alphabet_sort", "tools": "tool_selection"}


def load_environment(**sizes: int) -> vf.Environment:
    members = [vf.load_environment(module, **sizes) for module in MEMBERS.values()]
    return vf.EnvGroup(envs=members, env_names=list(MEMBERS))
