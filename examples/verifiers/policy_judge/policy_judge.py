"""The policy as its own judge. It needs the example `pairwise_judge` installed beside it.

A rubric reaches the policy through a state's client. Such calls are answered by the current weights, and are not
trained on.
"""

import verifiers as vf
from pairwise_judge import judged_by


def load_environment(quality: str = "more cheerful") -> vf.Environment:
    return judged_by(lambda state: (state["client"].client, state["model"]), quality)
