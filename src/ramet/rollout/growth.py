"""Decides how many more rollouts a group gets while none has succeeded.

Its prompt is still cached, and rollouts that repeat their siblings are computed once. So the budget is in distinct
tokens, and a model that keeps giving the same wrong answer gets many tries for little.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ramet.learner.sharing import count_nodes
from ramet.records import Completion
from ramet.rewards.group import varies


@dataclass(frozen=True, slots=True)
class Growth:
    max_size: int
    max_cost: float
    """The group's distinct tokens, as a multiple of those of its first round."""
    success_reward: float

    def next_round(self, rounds: Sequence[Sequence[Completion]]) -> int:
        """As many rollouts as the budget pays for at the last round's price, or 0 if the group is finished."""
        rollouts = [each for played in rounds for each in played]
        rewards = [each.reward for each in rollouts if each.reward is not None and each.turns]
        # More rollouts would not mend a fault.
        if len(rewards) < len(rollouts) or varies(rewards) or max(rewards) >= self.success_reward:
            return 0
        room = self.max_size - len(rollouts)
        spent = _cost(rounds)
        before = _cost(rounds[:-1]) or rollouts[0].turns[0].num_prompt
        affordable = (self.max_cost * _cost(rounds[:1]) - spent) * len(rounds[-1]) / max(1, spent - before)
        # A round takes as many decoding passes however small it is.
        is_worth_a_round = affordable >= min(room, len(rounds[0]) / 2)
        return min(room, int(affordable)) if is_worth_a_round else 0


def _cost(rounds: Sequence[Sequence[Completion]]) -> int:
    return count_nodes([turn for played in rounds for each in played for turn in each.turns])
